"""Two targets, one of them data-parallel, on two drafters."""

import contextlib
from types import SimpleNamespace

import pytest
import requests

from rigs.servers import FORKING, LAUNCHER, Sglang, assert_whole, eventually, free_port
from rigs.traffic import Traffic
from spectre.cli import main

pytestmark = pytest.mark.server
ADMIN_KEY = "only-for-operators"


@pytest.fixture(scope="module")
def fleet(models, plain):
    ports = free_port(), free_port()
    flags = ("--speculative-algorithm", "SPECTRE", "--spectre-mode", "hybrid")
    flags += ("--spectre-drafters", *(f"localhost:{port}" for port in ports))
    with contextlib.ExitStack() as stack:

        def start(name, model, *flags):
            module = LAUNCHER if name == "dp" else FORKING
            return stack.enter_context(Sglang(name, model, models.logs, *flags, module=module))

        targets = (
            start("single", models.target, *flags),
            start("dp", models.target, *flags, "--dp-size", 2, "--admin-api-key", ADMIN_KEY),
        )
        drafters = [
            start(f"drafter-{port}", models.draft, "--spectre-role", "draft", "--spectre-zmq-port", port)
            for port in ports
        ]
        for server in (*targets, *drafters):
            server.ready()
        yield SimpleNamespace(targets=targets, drafters=drafters, ports=ports)


@contextlib.contextmanager
def load(fleet, replies):
    # The same prompts go to both, so sequences that were mixed up would look alike.
    with Traffic(fleet.targets[0], replies, 16) as first, Traffic(fleet.targets[1], replies, 16) as second:
        await_everyone(fleet)
        yield first, second


def await_everyone(fleet):
    """Until each drafter works for all three ranks."""
    for drafter in fleet.drafters:
        eventually(lambda: sum(t["steps"] > 0 for t in drafter.status()["targets"]) == 3, 120)  # noqa: B023


def terminate(drafter):
    drafter.server.process.terminate()
    eventually(lambda: "drafter is leaving" in drafter.log)
    drafter.server.process.wait(60)
    drafter.kill()


def test_orders_need_the_admin_key_and_reach_every_rank(fleet, replies, capsys):
    target, address = fleet.targets[1], f"localhost:{fleet.ports[0]}"

    def order(*flags):
        assert main(["control", target.url, "--admin-api-key", ADMIN_KEY, *flags]) == 0
        assert "(2 of 2 ranks)" in capsys.readouterr().out
        return [(s["speculation"], s["mode"], len(s["drafters"])) for s in target.statuses()]

    assert ADMIN_KEY not in target.get("/server_info").text
    for key in ([], ["--admin-api-key", "another"]):
        assert main(["control", target.url, "--speculation", "off", *key]) == 1
        assert "--admin-api-key" in capsys.readouterr().err
    with Traffic(target, replies, 4) as traffic:
        assert order("--mode", "serial", "--remove-drafter", address) == [("on", "serial", 1)] * 2
        assert order("--speculation", "off", "--mode", "hybrid") == [("off", "hybrid", 1)] * 2
        traffic.advance(4)
        relayed = {"Authorization": f"Bearer {ADMIN_KEY}", "X-Forwarded-For": "198.18.0.9"}
        body = {"add_drafters": [address]}
        assert requests.post(f"{target.url}/spectre/control", json=body, headers=relayed, timeout=60).ok
        assert order("--speculation", "on") == [("on", "hybrid", 2)] * 2
        target.await_drafters(2)


def test_restarts_under_load_fail_no_request_and_change_no_token(fleet, replies):
    """Each drafter is killed once and stopped gracefully once. One test, since each restart takes a while."""
    for drafter, stop in zip(fleet.drafters, (Sglang.kill, terminate), strict=True):
        with load(fleet, replies) as streams:
            stop(drafter)
            for traffic in streams:
                traffic.await_drafts()
        # Two cores would need minutes for SGLang's imports beside 32 streams, so those run first.
        drafter.start()
        eventually(lambda: "Load weight begin" in drafter.log, 300)  # noqa: B023
        with Traffic(fleet.targets[0], replies, 32):
            drafter.ready()
            eventually(lambda: drafter.total("drafted_tokens") > 100)  # noqa: B023
    assert all(": leaving (" in target.log for target in fleet.targets)
    ranks = [status["totals"] for status in fleet.targets[1].statuses()]
    assert all(totals["accepted_tokens"] > totals["lookup_accepted_tokens"] for totals in ranks)

    survivor, victim = fleet.targets
    with Traffic(survivor, replies, 16) as traffic:
        with (
            pytest.raises(AssertionError, match=r"Connection|Chunked"),
            Traffic(victim, replies, 16) as doomed,
        ):
            await_everyone(fleet)
            victim.kill()
            doomed.advance()
        traffic.await_drafts()
    for drafter in fleet.drafters:
        assert_whole(drafter)
        assert len(drafter.status()["targets"]) == 1

    with Traffic(survivor, replies, 16) as traffic:
        terminate(fleet.drafters[0])
        traffic.await_drafts()
        fleet.drafters[1].kill()
        traffic.advance(16)
