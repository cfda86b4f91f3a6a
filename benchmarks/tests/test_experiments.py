import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from benchmarks import tables
from benchmarks.all import EXPERIMENTS
from benchmarks.runner import main
from benchmarks.threshold import Point, crossover
from benchmarks.wrong_model import write_wrong_model
from spectre.launch import machine
from tests.doubles.mock_launches import MockLaunches

WEIGHTS = np.arange(64, dtype=np.float32).reshape(8, 8)


@pytest.fixture
def small_model(tmp_path):
    folder = tmp_path / "small"
    folder.mkdir()
    (folder / "tokenizer.json").write_text("{}")
    save_file({"weight": WEIGHTS}, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.fixture
def data_flags(tmp_path):
    turns = [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Hi"}]
    rows = {
        "gsm8k": {"question": "What is 2 + 2?", "answer": "#### 4"},
        "sharegpt": {"id": "a", "conversations": turns},
        "spec-bench": {
            "question_id": 1,
            "category": "summarization",
            "turns": ["News of the day. " * 140],
        },
        "longbench": {"input": "", "context": "A report.", "dataset": "gov_report", "_id": "a"},
    }
    flags = ["--results-dir", str(tmp_path / "results")]
    for name, row in rows.items():
        (tmp_path / f"{name}.jsonl").write_text((json.dumps(row) + "\n") * 128)
        flags += [f"--{name}", str(tmp_path / f"{name}.jsonl")]
    return flags


def test_every_experiment_runs_on_one_set_of_servers(tmp_path, monkeypatch, small_model, data_flags, capsys):
    launches = MockLaunches(tmp_path, monkeypatch)
    flags = [*launches.flags, *data_flags, "--draft", str(small_model), "--scale-tokens", "0.1"]
    assert main(EXPERIMENTS, flags) == 0
    launches.assert_all_stopped()
    roles = [start["role"] for start in launches.events("start")]
    assert (roles.count("target"), roles.count("draft"), roles.count(None)) == (1, 2, 2)
    assert Path(launches.events("start")[3]["argv"][1]).name == "wrong-drafter"
    retunes = [event["settings"] for event in launches.events("retune")]
    assert {s.get("spectre_context_keep") for s in retunes} == {None, 0, 1, 0.5, 0.1}
    assert {s.get("spectre_max_draft_priority_steps") for s in retunes} == {None, 0, 2, 40}
    assert len(list((tmp_path / "results").glob("*.png"))) == len(EXPERIMENTS)

    assert main(EXPERIMENTS, [*flags, "--only", "bad_drafters", "--resume"]) == 0
    assert len(launches.events("start")) == len(roles)

    capsys.readouterr()
    assert tables.main(["--results-dir", str(tmp_path / "results")]) == 0
    text = capsys.readouterr().out
    for expected in (
        "| auto, wrong drafter |",
        "auto against hybrid",
        "r* chose",
        "native p99",
        "p=0.1 against",
    ):
        assert expected in text


def test_gpu_profiles_add_sglangs_own_speculation(data_flags, monkeypatch, capsys):
    monkeypatch.setattr(machine, "visible_gpus", lambda: tuple("012345678"))
    assert main(EXPERIMENTS, [*data_flags, "--profile", "qwen3-235b", "--dry-run"]) == 0
    listing = capsys.readouterr().out
    for expected in ("standalone", "eagle3", "hybrid, p=0.1"):
        assert f"longbench, concurrency 128, {expected}\n" in listing


def test_the_wrong_model_is_a_shuffled_copy(small_model, tmp_path):
    write_wrong_model(str(small_model), tmp_path / "wrong")
    shuffled = load_file(tmp_path / "wrong" / "model.safetensors")["weight"]
    assert (shuffled != WEIGHTS).mean() > 0.8
    assert sorted(shuffled.flat) == list(WEIGHTS.flat)
    assert (load_file(small_model / "model.safetensors")["weight"] == WEIGHTS).all()
    assert (tmp_path / "wrong" / "tokenizer.json").exists()


def test_the_crossover_is_interpolated():
    points = [Point(1, 0.5, 0.2, 0.7), Point(2, 0.5, 0.4, 0.9), Point(3, 0.6, 0.8, 1.3)]
    assert crossover(points) == pytest.approx((0.525, 0.5))
    assert crossover(points[:2]) is None
