"""The experiments as their commands run them, against mock servers."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from rigs.tiny_datasets import write_datasets
from tests.doubles.mock_launches import MockLaunches, wait_until

ROOT = Path(__file__).parents[2]
TABULATED = ("gain", "reuse", "copying", "long_prompts", "penalties", "bad_drafters", "shared_drafter")
OTHERS = ("headline", "throughput", "threshold", "compression")


def python(*words):
    done = subprocess.run([sys.executable, *map(str, words)], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


@pytest.fixture
def results(tmp_path):
    return tmp_path / "results"


@pytest.fixture
def launches(tmp_path, results, monkeypatch):
    small = tmp_path / "small"
    small.mkdir()
    (small / "tokenizer.json").write_text("{}")
    save_file({"weight": np.eye(8, dtype=np.float32)}, small / "model.safetensors", metadata={"format": "pt"})
    launches = MockLaunches(tmp_path, monkeypatch)
    launches.flags += [*write_datasets(tmp_path), "--results-dir", results]
    launches.flags += ["--draft", small, "--scale-tokens", "0.1"]
    return launches


def test_every_experiment_runs_on_one_set_of_servers(launches, results, tmp_path):
    flags = [*launches.flags, "--trials", 1]
    python("-m", "benchmarks.all", *flags, "--only", *TABULATED, *OTHERS)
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

    page = shutil.copy(ROOT / "docs" / "benchmarks.md", tmp_path)
    written = python("-m", "benchmarks.tables", "--results-dir", results, "--write", page)
    assert written.endswith(f": {', '.join(TABULATED)}\n")
    for line in ("later turns of a chat | 1 | `auto` |", "edit | 1 | `auto`, absent drafter |", "mrcr | 1 |"):
        assert f"\n| {line}" in Path(page).read_text()

    text = python("-m", "benchmarks.tables", "--results-dir", results)
    for expected in (
        "| auto, wrong drafter |",
        "auto against hybrid",
        "prefilled again",
        "r* chose",
        "native p99",
        "p=0.1 against",
        "auto, native 25%, against taking turns",
    ):
        assert expected in text

    python("-m", "benchmarks.shared_drafter", *flags, "--full", "--resume", "--cells", "*25%*K=*")
    retunes = [event["settings"] for event in launches.events("retune")]
    assert {s.get("spectre_max_draft_priority_steps") for s in retunes} == {None, 0, 2, 40}


def test_reuse_pairs_six_trials_of_each_case(launches):
    text = python("-m", "benchmarks.reuse", *launches.flags)
    launches.assert_all_stopped()
    # The mock drafter reuses nothing.
    assert text.count("100.0%") == text.count("6/6") == 2 and "6 trials" in text


def test_an_interrupted_run_resumes_without_taking_in_older_results(launches, results):
    def saved(name):
        return json.loads((results / f"{name}.json").read_text())

    python("-m", "benchmarks.copying", *launches.flags)
    older = saved("copying") | {"started": "2020-01-01T00:00:00+00:00"}
    (results / "copying.json").write_text(json.dumps(older))
    words = ["-m", "benchmarks.all", *map(str, launches.flags), "--only", "reuse", "gain", "copying"]
    process = subprocess.Popen([sys.executable, *words], cwd=ROOT, stdout=subprocess.DEVNULL)
    try:
        wait_until((results / "gain.json").exists, 60)
    finally:
        process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 130
    launches.assert_all_stopped()
    before = {name: saved(name)["cells"] for name in ("reuse", "gain")}
    assert saved("copying") == older

    again = subprocess.run([sys.executable, *words], cwd=ROOT, capture_output=True, text=True)
    assert again.returncode == 1 and "add --resume" in again.stderr
    text = python(*words, "--resume")
    assert "reuse: 0 cells" in text and "copying: 6 cells" in text and "every cell is saved" in text
    assert saved("reuse")["cells"] == before["reuse"]
    cells = saved("gain")["cells"]
    assert len(before["gain"]) < len(cells) == 40 and cells[: len(before["gain"])] == before["gain"]
