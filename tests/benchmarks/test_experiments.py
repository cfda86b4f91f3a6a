import shutil
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from benchmarks import tables
from benchmarks.meters import Sustained
from benchmarks.throttle import throttled
from benchmarks.wrong_model import write_wrong_model
from spectre.bench.client import Load
from spectre.bench.data import Request
from spectre.bench.endpoint import Endpoint
from spectre.launch.machine import Placement
from spectre.launch.servers import Server, ServerSpec, stop_servers
from tests.doubles.mock_launches import wait_until
from tests.doubles.mock_server import MockServer

WEIGHTS = np.arange(64, dtype=np.float32).reshape(8, 8)


@pytest.fixture
def small_model(tmp_path):
    folder = tmp_path / "small"
    folder.mkdir()
    (folder / "tokenizer.json").write_text("{}")
    save_file({"weight": WEIGHTS}, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.mark.parametrize("original", tables.PAGES, ids=lambda page: page.name)
def test_the_docs_show_the_saved_results(original, tmp_path, capsys):
    page = shutil.copy(original, tmp_path)
    assert tables.main(["--write", page]) == 0 and "nothing" not in capsys.readouterr().out
    assert Path(page).read_text() == original.read_text(), "run python -m benchmarks.tables --write"


def test_only_the_marked_tables_with_results_are_rewritten(tmp_path):
    def page(first):
        return f"A\n<!-- table: a -->\n{first}<!-- end -->\nB\n<!-- table: b -->\nkept\n<!-- end -->\n"

    (path := tmp_path / "page.md").write_text(page("old\n"))
    assert tables.write_tables(path, {"a": "new", "c": "unplaced"}) == ["a"]
    assert path.read_text() == page("\nnew\n\n")


def test_the_wrong_model_is_a_shuffled_copy(small_model, tmp_path):
    write_wrong_model(str(small_model), tmp_path / "wrong")
    shuffled = load_file(tmp_path / "wrong" / "model.safetensors")["weight"]
    assert (shuffled != WEIGHTS).mean() > 0.8
    assert sorted(shuffled.flat) == list(WEIGHTS.flat)
    assert (load_file(small_model / "model.safetensors")["weight"] == WEIGHTS).all()
    assert (tmp_path / "wrong" / "tokenizer.json").exists()


def test_a_throttled_server_runs_only_part_of_the_time(tmp_path):
    server = Server(ServerSpec("sleeper", ("sleep", "60"), 0, Placement()), tmp_path)
    process, states = psutil.Process(server.process.pid), []
    try:
        with throttled(server, slowdown=4):
            for _ in range(200):
                time.sleep(0.002)
                states.append(process.status())
        assert 0.4 < states.count(psutil.STATUS_STOPPED) / len(states) < 0.95
        wait_until(lambda: process.status() != psutil.STATUS_STOPPED, 2)
    finally:
        stop_servers([server])


def test_a_sustained_load_keeps_every_user_busy_and_times_only_their_first_requests():
    requests = [Request(text, [{"role": "user", "content": text}], n) for text, n in (("a", 2), ("b", 30))]
    with MockServer(step_seconds=0.01) as server:
        replies, _ = Sustained.send(Endpoint(server.url), requests, Load(2))
    sent = [body["messages"][0]["content"] for path, body in server.requests if "chat" in path]
    assert [reply.tokens for reply in replies] == [2, 30]
    assert sent.count("a") > 1 and sent.count("b") == 1 and server.most_in_flight == 2
    assert ("/abort_request", {"abort_all": True}) in server.requests
