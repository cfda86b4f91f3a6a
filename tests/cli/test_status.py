"""`spectre status` and `spectre control` against servers that are down or say odd things."""

import contextlib
import json

import pytest

from rigs.servers import free_port
from spectre.cli import main
from tests.doubles.mock_server import Handler, MockServer
from tests.target.rig import Pair

DRAINED = {"role": "draft", "leaving": False, "drained": True, "targets": [], "native_load": 0.0}
DRAINED |= {"sequences": 0, "kv_tokens": 0, "limits": {"sequences": 256, "kv_tokens": 4096}}
ODD = "[bold]\x1b[2J\nforged"


class Telling(Handler):
    def do_GET(self):
        self.answer({"internal_states": [{"spectre": status} for status in self.server.statuses]})

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(*self.server.statuses)


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:

        def start(*statuses):
            server = stack.enter_context(MockServer())
            server.RequestHandlerClass, server.statuses = Telling, statuses
            return server.url

        yield start


@pytest.fixture(scope="module")
def helping():
    pair = Pair()
    pair.serve(300)
    return pair.status | {"without_drafts": {}}


def test_a_fleet_has_a_row_for_each_rank_and_names_who_did_not_answer(serve, helping, capsys):
    down = f"http://127.0.0.1:{free_port()}"
    urls = [serve(helping, helping), serve(Pair().status), serve(DRAINED), serve({"role": "?"}), serve()]
    assert main(["status", *urls, down]) == 1
    targets, drafters, failures = (block.splitlines() for block in capsys.readouterr().out.split("\n\n"))
    gain = f"{helping['last_minute']['gain']:.2f}×"
    assert [row.split()[:5] for row in targets[1:3]] == [[urls[0][7:], "rank", n, "auto", gain] for n in "01"]
    assert targets[3].split()[2:5] == ["-"] * 3 and targets[3].endswith("not measured")
    assert drafters[1].startswith(urls[2][7:]) and drafters[1].endswith("drained")
    for line, cause in zip(failures, ("cannot read", "no SPECTRE role", f"cannot reach {down}"), strict=True):
        assert cause in line


def test_a_status_that_cannot_be_read_is_an_error(serve, capsys):
    assert main(["status", serve({"role": "target"})]) == 1
    assert "cannot read" in capsys.readouterr().err


@pytest.mark.parametrize("outcome", [None, "passed", "Width 8 gave other tokens, and was switched off."])
def test_the_self_check_and_what_is_switched_off_have_a_line_each(serve, helping, capsys, outcome):
    extra = {"self_check": outcome, "switched_off": ["graphs"]} if outcome else {}
    assert main(["status", serve(helping | extra)]) == 0
    lines = [
        line for line in capsys.readouterr().out.splitlines() if line.startswith(("  self", "  switched"))
    ]
    assert lines == ([f"  self-check: {outcome}", "  switched off: graphs"] if outcome else [])


def test_json_is_a_list_for_one_server_and_a_map_for_several(serve, helping, capsys):
    url, down = serve(helping), f"http://127.0.0.1:{free_port()}"
    assert main(["status", "--json", url]) == 0
    assert json.loads(capsys.readouterr().out) == [helping]
    assert main(["status", "--json", url, down]) == 1
    fleet = json.loads(capsys.readouterr().out)
    assert fleet[url] == [helping] and "cannot reach" in fleet[down]["error"]


def test_what_a_server_says_stays_text(serve, helping, capsys):
    url = serve(helping | {"diagnosis": ODD})
    for words in (
        ["status", url],
        ["status", url, serve(helping)],
        ["control", serve({"ranks": [ODD]}), "--drain"],
        ["control", serve({"error": ODD}, 409), "--drain"],
    ):
        main(words)
        assert r"[bold]\x1b[2J\nforged" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("answer", "cause"), [(("<html>", 200), "takes no admin commands"), (({}, 502), "HTTP 502")]
)
def test_a_command_that_nobody_confirmed_is_a_failure(serve, capsys, answer, cause):
    assert main(["control", serve(*answer), "--speculation", "off"]) == 1
    assert cause in capsys.readouterr().err
