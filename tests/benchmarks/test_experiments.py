import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from benchmarks import manual, tables
from benchmarks.all import EXPERIMENTS
from benchmarks.runner import main
from benchmarks.threshold import Point, crossover
from benchmarks.wrong_model import write_wrong_model
from rigs.tiny_datasets import write_datasets
from spectre.launch import machine

WEIGHTS = np.arange(64, dtype=np.float32).reshape(8, 8)


@pytest.fixture
def small_model(tmp_path):
    folder = tmp_path / "small"
    folder.mkdir()
    (folder / "tokenizer.json").write_text("{}")
    save_file({"weight": WEIGHTS}, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def test_gpu_profiles_add_sglangs_own_speculation(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(machine, "visible_gpus", lambda: tuple("012345678"))
    flags = [*write_datasets(tmp_path), "--results-dir", str(tmp_path / "results")]
    assert main(EXPERIMENTS, [*flags, "--profile", "qwen3-235b", "--dry-run"]) == 0
    listing = capsys.readouterr().out
    for expected in ("standalone", "eagle3", "hybrid, p=0.1"):
        assert f"longbench, concurrency 128, {expected}\n" in listing
    assert "mrcr, concurrency 64, auto, p=0.1\n" in listing


def test_the_docs_show_the_saved_results(tmp_path):
    page = shutil.copy(manual.PAGE, tmp_path)
    assert tables.main(["--write", page]) == 0
    assert Path(page).read_text() == manual.PAGE.read_text(), "run python -m benchmarks.tables --write"


def test_only_the_marked_tables_with_results_are_rewritten(tmp_path):
    def page(first):
        return f"A\n<!-- table: a -->\n{first}<!-- end -->\nB\n<!-- table: b -->\nkept\n<!-- end -->\n"

    (path := tmp_path / "page.md").write_text(page("old\n"))
    assert manual.write_tables(path, {"a": "new", "c": "unplaced"}) == ["a"]
    assert path.read_text() == page("\nnew\n\n")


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
