"""Loading costs the memory of the sample, not of the file, and imports nothing heavy."""

import json
import subprocess
import sys
import tracemalloc

import pytest

from spectre.bench.data import load

FILE_BYTES = 40_000_000


def peak_bytes(dataset, path, **options):
    tracemalloc.start()
    try:
        assert len(load(dataset, path, count=100, **options).requests) == 100
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("opening", "separator", "closing"), [("[", ",", "]"), ("", "\n", "")])
def test_a_large_chat_file_is_streamed(tmp_path, opening, separator, closing):
    row = json.dumps({"conversations": [{"from": "human", "value": "word " * 2000}]})
    path = tmp_path / "chats.json"
    path.write_text(opening + separator.join([row] * (FILE_BYTES // len(row))) + closing)
    assert peak_bytes("sharegpt", path) < FILE_BYTES / 4


def test_long_contexts_are_cut_before_they_are_kept(tmp_path):
    choices = {f"choice_{letter}": letter for letter in "ABCD"}
    path = tmp_path / "data.json"
    path.write_text(json.dumps([{"context": "x" * (FILE_BYTES // 100), "question": "?", **choices}] * 100))
    assert peak_bytes("longbench-v2", path, max_prompt_chars=1000) < FILE_BYTES / 4


def test_loading_imports_no_heavy_library():
    script = "import sys; from spectre.bench import data; data.load(None, count=1); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert not {"torch", "sglang", "transformers", "pyarrow", "huggingface_hub"} & set(modules.split())
