"""A pair with default settings for its link, beside another local user."""

import subprocess
import sys

import pytest

from rigs.servers import FORKING, Sglang, eventually, free_port
from rigs.traffic import prompt_of
from spectre.cli import main
from spectre.link import keys
from spectre.link.endpoints import bind_endpoints
from tests.doubles.other_user import needs_root, other_user

pytestmark = [pytest.mark.server, needs_root]

ADD_AS_ANOTHER_USER = """
import encodings.idna, os, sys
from spectre.cli import control, main
os.setuid(65534)
sys.exit(main(["control", sys.argv[1], "--add-drafter", sys.argv[2]]))
"""


def test_another_user_can_be_neither_end_of_the_link(models, tmp_path, capsys):
    port, second_port, prompt = free_port(), free_port(), prompt_of(1)
    keys.generate(tmp_path)

    def start(role, model, *flags):
        flags += (f"--spectre-role={role}", f"--spectre-zmq-port={port}")
        return Sglang(role, model, tmp_path, *flags, module=FORKING, insecure=False)

    def states():
        return [drafter["state"] for drafter in target.status()["drafters"]]

    # The drafter has its admin key as the manifests give it.
    admin = "--config", tmp_path / keys.DRAFTER / keys.ADMIN_FILE, "--enable-metrics"
    with (
        start("target", models.target, "--spectre-mode=hybrid") as target,
        start("draft", models.draft, *admin) as drafter,
    ):
        drafter.ready()
        target.ready().await_drafters(1)
        with other_user("target", *bind_endpoints("127.0.0.1", port)) as is_answered:
            with target.accepting_drafts():
                reply = target.tokens(prompt, 40)
            assert not is_answered() and len(drafter.status()["targets"]) == 1
        assert all(drafter.get(path).ok for path in ("/ready", "/health", "/metrics"))
        assert drafter.post("/flush_cache", headers={}).status_code == 401
        assert admin[1].read_text().split()[1] not in drafter.get("/server_info").text

        drafter.kill()
        eventually(lambda: states() == ["down"])
        with other_user(
            "drafter", *(f"tcp://127.0.0.1:{taken}" for taken in (port, second_port))
        ) as has_heard:
            command = [sys.executable, "-c", ADD_AS_ANOTHER_USER, target.url, f"127.0.0.1:{second_port}"]
            subprocess.run(command, check=True)
            eventually(lambda: states() == ["not authorised"] * 2)
            assert target.tokens(prompt, 40) == reply and not has_heard()
            assert main(["status", target.url]) == 0
        for told in (capsys.readouterr().out, target.log):
            assert "another user" in told and "--spectre-keys" in told
        assert main(["control", target.url, "--add-drafter", "drafter.test:30009"]) == 1
        assert "beyond loopback" in capsys.readouterr().err
