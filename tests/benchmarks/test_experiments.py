"""The experiments as their commands run them, against mock servers."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from rigs.tiny_datasets import write_datasets
from tests.doubles.mock_launches import MockLaunches

ROOT = Path(__file__).parents[2]


def python(*words):
    done = subprocess.run([sys.executable, *map(str, words)], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


def test_every_experiment_runs_on_one_set_of_servers(tmp_path, monkeypatch):
    small, results = tmp_path / "small", tmp_path / "results"
    small.mkdir()
    (small / "tokenizer.json").write_text("{}")
    save_file({"weight": np.eye(8, dtype=np.float32)}, small / "model.safetensors", metadata={"format": "pt"})
    launches = MockLaunches(tmp_path, monkeypatch)
    flags = [*launches.flags, *write_datasets(tmp_path), "--results-dir", results]
    flags += ["--draft", small, "--scale-tokens", "0.1"]
    python("-m", "benchmarks.all", *flags)
    launches.assert_all_stopped()
    roles = [start["role"] for start in launches.events("start")]
    assert (roles.count("target"), roles.count("draft"), roles.count(None)) == (1, 2, 2)
    assert Path(launches.events("start")[3]["argv"][1]).name == "wrong-drafter"
    retunes = [event["settings"] for event in launches.events("retune")]
    assert {s.get("spectre_context_keep") for s in retunes} == {None, 0, 1, 0.5, 0.1}
    assert {s.get("spectre_take_turns") for s in retunes} == {None, 0, 1}
    names = python("-c", "from benchmarks.all import EXPERIMENTS; print(*(e.name for e in EXPERIMENTS))")
    assert sorted(plot.stem for plot in results.glob("*.png")) == sorted(names.split())

    python("-m", "benchmarks.all", *flags, "--only", "bad_drafters", "--resume")
    assert len(launches.events("start")) == len(roles)

    text = python("-m", "benchmarks.tables", "--results-dir", results)
    for expected in (
        "| auto, wrong drafter |",
        "auto against hybrid",
        "r* chose",
        "native p99",
        "p=0.1 against",
        "auto, native 25%, against taking turns",
    ):
        assert expected in text

    python("-m", "benchmarks.shared_drafter", *flags, "--full", "--resume", "--cells", "*25%*K=*")
    retunes = [event["settings"] for event in launches.events("retune")]
    assert {s.get("spectre_max_draft_priority_steps") for s in retunes} == {None, 0, 2, 40}


def test_reuse_pairs_six_trials_of_each_case(tmp_path, monkeypatch):
    launches = MockLaunches(tmp_path, monkeypatch)
    write_datasets(tmp_path)
    flags = ["--spec-bench", tmp_path / "spec-bench.jsonl", "--results-dir", tmp_path, "--max-tokens", 6]
    text = python("-m", "benchmarks.reuse", *launches.flags, *flags)
    launches.assert_all_stopped()
    # The mock drafter reuses nothing.
    assert text.count("100.0%") == text.count("6/6") == 2 and "6 trials" in text
