"""The key files and benchmark results that each release wrote."""

import json
import re
import shutil

import pytest
from rich.console import Console

from spectre.bench.compare import group_by_case
from spectre.bench.plots import plot_throughput
from spectre.bench.report import print_report
from spectre.bench.results import Results
from spectre.cli import main
from spectre.link.events import EventKind
from spectre.link.keys import load_drafter_keys, load_target_keys
from spectre.link.transport import Dealer, Router
from tests.doubles.mock_server import MockServer
from tests.link.rig import Inbox, free_port
from tests.released import RELEASES, recorded

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def exchange(drafter_folder, target_folder):
    endpoint = f"tcp://127.0.0.1:{free_port()}"
    with (
        Router([endpoint], load_drafter_keys(drafter_folder)) as router,
        Dealer(load_target_keys(target_folder)) as dealer,
    ):
        at_drafter, at_target, peer = Inbox(router), Inbox(dealer), dealer.connect(endpoint)
        at_target.expect(EventKind.UP)
        dealer.send(peer, b"ask")
        ask = at_drafter.skip_to(EventKind.MESSAGE)
        router.send(ask.peer, b"reply")
        return ask.payload, at_target.payload()


@pytest.mark.parametrize(("drafter", "target"), [(".", "."), ("drafter", "east")])
def test_its_keys_connect_a_target_to_a_drafter(release, drafter, target):
    assert exchange(release / "keys" / drafter, release / "keys" / target) == (b"ask", b"reply")


def test_todays_keygen_adds_a_target_to_its_keys(release, tmp_path):
    keys = shutil.copytree(release / "keys", tmp_path / "keys")
    assert main(["keygen", str(keys), "--target", "west"]) == 0
    for target in (keys / "west", release / "keys" / "east"):
        assert exchange(keys, target) == (b"ask", b"reply")


def figures(report):
    """Each system's numbers, in whichever table and column they stand."""
    rows = [line.split() for line in re.sub(r"[│|]", " ", report).splitlines()]
    rows = [row for row in rows if row and re.match(r"plain|server|auto|ordinary", row[0])]
    return {(row[0], number) for row in rows for number in re.findall(r"\d[\d./]*", " ".join(row[1:]))}


POOLED = {("69396f1", "launched"): {("plain", "460.46"), ("plain", "453.03")}}


def released_figures(release, name):
    released = figures((release / f"results/{name}.txt").read_text())
    assert len(released) > 10
    return released


@pytest.mark.parametrize("name", ["running", "launched"])
def test_its_results_open_whole_and_report_the_same_figures(release, name, tmp_path):
    results, console = Results.load(release / f"results/{name}.json"), Console(width=160, record=True)
    assert results.document == recorded(release, f"results/{name}")
    print_report(results, console)
    text = console.export_text()
    lost = released_figures(release, name) - figures(text)
    # Over several passes a speed was their median, and is now all their tokens over all their time.
    assert lost == POOLED.get((release.name, name), set())
    for _, speed in lost:
        assert any(
            float(now) == pytest.approx(float(speed), rel=0.001) for now in re.findall(r"\d+\.\d+", text)
        )
    plot_throughput(group_by_case(results.cells), tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_its_sweep_resumes_and_measures_only_what_is_new(release, tmp_path):
    saved, output = recorded(release, "results/running"), tmp_path / "running.json"
    with MockServer(role="target") as target, MockServer() as plain:
        saved["setup"]["base_url"] = target.url  # The recorded port may be taken.
        output.write_text(json.dumps(saved))
        flags = ["--base-url", target.url, "--baseline-url", plain.url, "--output", str(output), "--resume"]
        flags += ["--num-prompts", "2", "--max-tokens", "24", "--price", "1", "2", "--repeats", "2"]
        assert main(["bench", *flags]) == 0
    cells = json.loads(output.read_text())["cells"]
    assert cells[:2] == saved["cells"]
    assert sorted((cell["system"], cell["repeat"]) for cell in cells[2:]) == [("plain", 1), ("server", 1)]
