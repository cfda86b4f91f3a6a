"""`spectre control` on a busy pair. Traffic checks every token of every request."""

import os

import pytest
import requests

from rigs.servers import assert_whole, eventually, free_port
from rigs.traffic import Traffic
from spectre.cli import main
from spectre.link.orders import PATH

pytestmark = pytest.mark.server


@pytest.fixture
def spectre(capsys):
    """Runs the command, and returns what it printed."""

    def run(command, server, *flags, code=0):
        assert main([command, server.url, *flags]) == code, capsys.readouterr()
        printed = capsys.readouterr()
        return printed.err if code else printed.out

    return run


def addresses(target):
    return [drafter["address"] for drafter in target.status()["drafters"]]


def test_a_busy_target_is_switched_off_and_on_and_changes_mode(target, drafter, replies, spectre):
    assert "the mode is hybrid, with a width of up to 4" in spectre("control", target, "--mode", "hybrid")
    with Traffic(target, replies, 8) as traffic:
        traffic.await_drafts()
        assert "speculation is off" in spectre("control", target, "--speculation", "off")
        try:
            assert "Speculation is off" in spectre("status", target)
            assert_whole(drafter)
            assert "up to 8; speculation is still off" in spectre("control", target, "--mode", "auto")
            before = target.total("drafted_tokens"), drafter.total("steps")
            traffic.advance(8)
            assert (target.total("drafted_tokens"), drafter.total("steps")) == before
        finally:
            spectre("control", target, "--speculation", "on", "--mode", "ordinary")
        traffic.await_drafts()
    assert "Target in mode ordinary" in spectre("status", target)
    assert "SPECTRE control: speculation is off" in target.log


def test_a_busy_target_swaps_its_drafter(shared, target, drafter, replies, spectre):
    target.retune(mode="hybrid", width=4)
    before, proxied, direct = (
        addresses(target),
        *(f"127.0.0.1:{p}" for p in (shared.proxy.port, shared.link_port)),
    )
    with Traffic(target, replies, 8) as traffic:
        spectre("control", target, "--remove-drafter", proxied)
        try:
            assert_whole(drafter)
            traffic.advance(4)
            spectre("control", target, "--add-drafter", direct)
            traffic.await_drafts()
            assert f"drafter {direct}: up" in spectre("status", target)
            spectre("control", target, "--remove-drafter", direct)
        finally:
            spectre("control", target, "--add-drafter", proxied)
        traffic.await_drafts()
    assert sorted(addresses(target)) == sorted(before)
    assert f"SPECTRE control: drafter {direct} is added" in target.log


def test_a_drafter_is_drained_while_it_serves_its_own_users(target, drafter, replies, spectre):
    target.retune(mode="hybrid", width=4)
    own = [(prompt, drafter.tokens(prompt, 24)) for prompt, _ in replies[:4]]
    with Traffic(target, replies, 8) as traffic, Traffic(drafter, own, 2) as users:
        traffic.await_drafts()
        spectre("control", drafter, "--drain")
        try:
            eventually(lambda: "leaving" in spectre("status", target))
            assert "Drafter, drained" in spectre("status", drafter)
            assert drafter.status()["kv_tokens"] == drafter.status()["idle_kv_tokens"] == 0
            steps = drafter.total("steps")
            traffic.advance(4)
            users.advance(2)
            assert drafter.total("steps") == steps
        finally:
            spectre("control", drafter, "--resume")
        traffic.await_drafts()
    assert "SPECTRE control: the drafter is drained" in drafter.log
    assert drafter.total("internal_errors") == 0


def test_a_refusal_says_why_and_changes_nothing(plain, target, drafter, spectre):
    nobody = f"127.0.0.1:{free_port()}"
    for server, flags, reason in (
        (target, "--drain", "this server is a target"),
        (drafter, "--speculation off", "this server is a drafter"),
        (plain, "--speculation off", "no SPECTRE role"),
        (target, f"--speculation off --remove-drafter {nobody}", "is not a drafter of this target"),
    ):
        assert reason in spectre("control", server, *flags.split(), code=1)
    assert target.status()["speculation"] == "on"
    assert f"SPECTRE control refused: {nobody} is not" in target.log


def test_a_stranger_can_add_a_drafter_by_no_route(target):
    before, address = addresses(target), f"127.0.0.1:{free_port()}"
    relayed = {"X-Forwarded-For": "198.18.0.9"}
    reply = requests.post(target.url + PATH, json={"add_drafters": [address]}, headers=relayed, timeout=60)
    if os.environ.get("SGLANG_ADMIN_API_KEY"):  # On SGLang 1.0 the tests' servers have one.
        assert reply.status_code == 401
    else:
        assert reply.status_code == 403
        assert "--admin-api-key or --spectre-keys" in reply.json()["error"]
    for seal in ("", "None", "0" * 32, "é"):
        forged = {f'spectre_order {seal} {{"add_drafters":["{address}"]}}': 1}
        assert target.post("/set_internal_state", {"server_args": forged}).json() == [False]
    assert "_seal" not in target.get("/server_info").text
    assert addresses(target) == before
