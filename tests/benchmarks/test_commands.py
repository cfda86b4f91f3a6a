"""The experiments as their commands run them, against mock servers."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from benchmarks import all as experiments
from benchmarks import prediction, runner, tables
from benchmarks.experiments import EXPERIMENTS
from rigs.tiny_datasets import write_datasets
from spectre.bench.endpoint import Endpoint
from spectre.bench.fleet import Deployment, RunningFleet
from spectre.plan import replay, timing
from tests.doubles.mock_launches import MockLaunches
from tests.doubles.mock_plain_server import MockPlainServer, PlainHandler


@pytest.fixture
def results(tmp_path):
    return tmp_path / "results"


@pytest.fixture
def flags(tmp_path, results):
    return [
        *write_datasets(tmp_path),
        "--results-dir",
        str(results),
        "--scale-tokens",
        "0.1",
        "--trials",
        "1",
    ]


@pytest.fixture
def launches(tmp_path, flags, monkeypatch):
    small = tmp_path / "small"
    small.mkdir()
    (small / "tokenizer.json").write_text("{}")
    save_file({"weight": np.eye(8, dtype=np.float32)}, small / "model.safetensors", metadata={"format": "pt"})
    launches = MockLaunches(tmp_path, monkeypatch)
    launches.flags += [*flags, "--draft", str(small)]
    return launches


def test_the_whole_set_starts_each_server_once_and_fills_the_docs(launches, results, tmp_path, capsys):
    checkout = tmp_path / "checkout" / "spectre"
    checkout.mkdir(parents=True)
    (checkout / "_link.so").touch()
    (checkout / "__init__.py").write_text("open(__file__ + '.imports', 'a').write('x')")
    (checkout / "settings.py").write_text("MODES = ()")
    llama = ["--llama-server", str(launches.llama_server), "--llama-target", "a", "--llama-draft", "b"]
    assert experiments.main([*launches.flags, *llama, "--checkout", str(checkout.parent)]) == 0
    launches.assert_all_stopped()
    starts = launches.events("start")
    roles = [start["role"] for start in starts]
    assert (roles.count("target"), roles.count("draft"), roles.count(None)) == (3, 4, 3)
    assert Path(starts[-1]["argv"][1]).name == "wrong-drafter"
    assert (checkout / "__init__.py.imports").read_text() == "xx"
    retunes = [event["settings"] for event in launches.events("retune")]
    assert {settings.get("spectre_take_turns") for settings in retunes} == {None, 0, 1}
    printed = capsys.readouterr().out.partition("Against the other checkout")[2].partition("## llama")[0]
    assert printed.count("| auto |") == 3

    (page := tmp_path / "page.md").write_text("<!-- table: cpu -->\n<!-- end -->\n")
    assert tables.main(["--results-dir", str(results), "--write", str(page)]) == 0
    text = page.read_text()
    assert [experiment.name for experiment in EXPERIMENTS if f"| `{experiment.name}`: " not in text] == []
    assert "gsm8k, 1 user | auto, wrong drafter |" in text and "auto, checkout" not in text


def test_only_results_of_the_same_code_are_resumed(launches, results):
    def starts_after_resuming():
        assert experiments.main([*launches.flags, "--only", "copying", "--resume"]) == 0
        return len(launches.events("start"))

    assert starts_after_resuming() == starts_after_resuming() == 3
    saved = json.loads((results / "copying.json").read_text())
    saved["setup"]["code"] = "older"
    (results / "copying.json").write_text(json.dumps(saved))
    assert starts_after_resuming() == 6
    assert len(json.loads((results / "copying.json").read_text())["cells"]) == len(saved["cells"])


@pytest.mark.parametrize(
    ("words", "cause"), [("--checkout .git", "no built `spectre`"), ("--llama-server a", "--llama-target")]
)
def test_a_mistake_is_named_before_any_server_starts(launches, words, cause, capsys):
    assert experiments.main([*launches.flags, *words.split()]) == 1
    assert cause in capsys.readouterr().err and not launches.events("start")


def test_both_pairs_are_planned_measured_and_tabulated(flags, monkeypatch, capsys):
    monkeypatch.setattr(timing, "MOST_STEPS", timing.FEWEST_STEPS)
    monkeypatch.setattr(timing, "PASSES", 1)
    monkeypatch.setattr(replay, "_WARM_UP_ROUNDS", 4)
    monkeypatch.setattr(replay, "_FEWEST_ROUNDS", 4)
    reply = PlainHandler.reply
    monkeypatch.setattr(
        PlainHandler,
        "reply",
        lambda mock, body: mock.answer("") if "abort_all" in body else reply(mock, body),
    )
    with MockPlainServer() as plain, MockPlainServer() as target, MockPlainServer() as drafter:
        pair = Deployment(Endpoint(target.url), Endpoint(drafter.url), 2)
        fleet = RunningFleet({"plain": Deployment(Endpoint(plain.url), None, 1), "auto": pair})
        monkeypatch.setattr(runner, "VariantFleet", lambda *arguments: fleet)
        assert prediction.main([*flags, "--target", "large", "--draft", "small"]) == 0
    rows = [line.split(" | ")[:2] for line in capsys.readouterr().out.splitlines() if " for " in line]
    pairs = ("small for large, gsm8k", "small for small, sharegpt")
    assert rows[:6] == [[f"| {pair}", users] for pair in pairs for users in ("1", "4", "16")]
