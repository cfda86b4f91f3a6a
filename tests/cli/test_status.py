"""`spectre status` and `spectre control` against servers that are down or say odd things."""

import contextlib
import json

import pytest

from rigs.servers import free_port
from spectre.cli import main
from tests.doubles.mock_server import Handler, MockServer
from tests.target.rig import OF_A_SERVER, Pair

DRAINED = {"role": "draft", "leaving": False, "drained": True, "targets": [], "native_load": 0.0}
DRAINED |= {"sequences": 0, "kv_tokens": 0, "limits": {"sequences": 256, "kv_tokens": 4096}}
DRAINED |= OF_A_SERVER | {"address": "127.0.0.1:30009", "link": {"auth_failures": 0}}
DRAINED |= {"totals": {"steps": 9, "valve_openings": 2, "refused_sequences": 0}}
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
    return pair.status | OF_A_SERVER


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


def test_the_table_says_why_a_drafter_is_unusable(serve, helping, capsys):
    mismatched = {"address": "a:1", "state": "tokenizer mismatch"}
    target = helping | {"drafters": [*helping["drafters"], mismatched]}
    refused = {"id": 1, "state": "refused", "reason": "its tokenizer differs; choose another"}
    awake = DRAINED | {"drained": False}
    drafters = awake | {"targets": [refused]}, awake | {"link": {"auth_failures": 3}}, awake
    assert main(["status", serve(target), serve(target), *map(serve, drafters)]) == 0
    targets, drafters, faults = (block.splitlines() for block in capsys.readouterr().out.split("\n\n"))
    assert "1 of 2 up, 1 tokenizer mismatch" in targets[1]
    assert [row.split("  ")[-1].strip() for row in drafters[1:]] == [
        "refuses 1 target: its tokenizer differs",
        "no target: 3 connections had no key or a wrong one",
        "up",
    ]
    assert faults[0].startswith("drafter a:1: tokenizer mismatch (its tokenizer differs")
    assert len(faults) == 2 and faults[1].endswith(refused["reason"])


def test_a_version_mismatch_names_both_releases(serve, helping, capsys):
    other = {"address": "a:1", "state": "version mismatch", "release": "9.1.0", "sequences": 0}
    assert main(["status", serve(helping | {"drafters": [other]})]) == 0
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "a:1" in line]
    assert "with SPECTRE 9.1.0" in line and f"has SPECTRE {helping['release']}" in line


def test_only_the_verbose_form_speaks_of_the_controller(serve, helping, capsys):
    terms, urls = (
        ("r*", "valve", "breaker", "fan-out", "self-check: passed"),
        [serve(helping), serve(DRAINED)],
    )
    for url in urls:
        assert main(["status", url]) == 0
    plain = capsys.readouterr().out
    assert plain.count("SPECTRE " + helping["release"]) == 2 and not [t for t in terms if t in plain]
    assert f"{helping['last_minute']['gain_with_prefill']:.2f}×" in plain
    assert main(["status", "--verbose", *urls]) == 0
    verbose = capsys.readouterr().out
    assert not [word for word in (*terms, *urls) if word not in verbose]


def test_a_failed_self_check_and_what_is_switched_off_have_a_line_each(serve, helping, capsys):
    outcome = "failed: width 8 gave other tokens, and was switched off"
    assert main(["status", serve(helping | {"self_check": outcome, "switched_off": ["graphs"]})]) == 0
    lines = [
        line for line in capsys.readouterr().out.splitlines() if line.startswith(("  self", "  switched"))
    ]
    assert lines == [f"  self-check: {outcome}", "  switched off: graphs"]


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


def test_ranks_are_listed_in_order_whichever_answers_first(serve, capsys):
    assert main(["status", serve(DRAINED | {"rank": 1}, DRAINED | {"rank": 0}), "--json"]) == 0
    assert [status["rank"] for status in json.loads(capsys.readouterr().out)] == [0, 1]
