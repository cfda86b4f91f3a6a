"""A target that starts with no drafters, as a user would on a CPU, and is then given one."""

import pytest

from rigs.servers import FORKING, OVERLAP, Sglang, eventually, free_port
from spectre.cli import main
from spectre.settings import RELEASE

pytestmark = pytest.mark.server

PROMPT = list(range(40, 60))


def test_it_is_healthy_alone_and_takes_a_drafter_while_it_runs(models, capsys):
    port, as_a_user = free_port(), {"env": dict.fromkeys(OVERLAP, ""), "module": FORKING, "insecure": False}
    link = "--spectre-zmq-port", port
    flags = "--speculative-algorithm", "SPECTRE", "--spectre-drafters", "None", "--enable-metrics"
    with (
        Sglang("spare", models.draft, models.logs, *link, "--spectre-role", "draft", **as_a_user) as drafter,
        Sglang("alone", models.target, models.logs, *link, *flags, **as_a_user) as target,
    ):

        def says(command, *words):
            assert main([command, target.url, *words]) == 0
            return capsys.readouterr().out

        def is_exported(value):
            lines = target.get("/metrics").text.splitlines()
            return any(x.startswith("sglang:spectre_lookup_only") and x.endswith(value) for x in lines)

        assert drafter.ready().get("/server_info").json()["disable_overlap_schedule"]
        assert target.ready().get("/server_info").json()["disable_overlap_schedule"]
        assert f"SPECTRE {RELEASE} target in mode auto, lookup on, drafters: none" in target.log
        says("control", "--speculation", "off")
        plain = target.tokens(PROMPT, 120, ignore_eos=True)
        says("control", "--speculation", "on")
        with target.slowed(0.01):
            assert target.tokens(PROMPT, 120, ignore_eos=True) == plain
        assert target.status()["diagnosis"] in ("helping", "little to copy", "verify too costly")
        assert "drafters: none" in says("status") and drafter.status()["targets"] == []
        eventually(lambda: is_exported(" 1.0"))

        says("control", "--add-drafter", f"127.0.0.1:{port}", "--mode", "ordinary")
        target.await_drafters(1)
        with target.accepting_drafts():
            assert target.tokens(PROMPT, 120, ignore_eos=True) == plain
        eventually(lambda: is_exported(" 0.0"))

        says("control", "--remove-drafter", f"127.0.0.1:{port}", "--mode", "auto")
        assert target.status()["lookup_only"] and target.status()["diagnosis"] == "not measured"
        assert target.total("internal_errors") == 0
