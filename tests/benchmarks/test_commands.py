"""The experiments as their commands run them, against mock servers."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from benchmarks import all as experiments
from benchmarks import tables
from benchmarks.experiments import EXPERIMENTS
from rigs.tiny_datasets import write_datasets
from tests.doubles.mock_launches import MockLaunches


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
    assert (roles.count("target"), roles.count("draft"), roles.count(None)) == (3, 5, 3)
    assert [Path(start["argv"][1]).name for start in starts[-2:]] == ["wrong-drafter", "gpt2"]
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
