"""The check of plans and of status, against mock servers."""

import contextlib
import json
from types import SimpleNamespace

import pytest

from benchmarks import prediction, runner
from rigs.tiny_datasets import write_datasets
from spectre.bench.endpoint import Endpoint
from spectre.bench.fleet import Deployment, RunningFleet
from spectre.plan import replay, timing
from tests.doubles.mock_plain_server import MockPlainServer


def test_a_pair_is_planned_measured_and_tabulated_beside_the_other_part(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(timing, "MOST_STEPS", timing.FEWEST_STEPS)
    monkeypatch.setattr(replay, "_WARM_UP_ROUNDS", 4)
    monkeypatch.setattr(prediction, "WINDOW_SECONDS", 0.01)
    flags = [*write_datasets(tmp_path), "--results-dir", str(tmp_path), "--scale-tokens", "0.2"]
    states = [{"spectre": {"last_minute": {"gain": 2.5, "accepted_length": 3}}}]
    with (
        MockPlainServer() as plain,
        MockPlainServer(internal_states=states) as target,
        MockPlainServer() as drafter,
    ):
        pair = Deployment(Endpoint(target.url), Endpoint(drafter.url), 2)
        fleet = RunningFleet({"plain": Deployment(Endpoint(plain.url), None, 1), "auto": pair})
        fleet.setup = SimpleNamespace(target="models/large", draft="models/small")
        monkeypatch.setattr(runner, "VariantFleet", lambda *arguments: fleet)
        assert prediction.main([*flags, "--only", "cpu"]) == 0
    part = json.loads((tmp_path / "prediction.json").read_text())["parts"]["cpu"]
    monkeypatch.setitem(prediction._PARTS, "card", lambda args: part | {"name": "card"})
    capsys.readouterr()
    assert prediction.main([*flags, "--only", "card"]) == 0
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:6]]
    names = "large with small, measured", "card"
    assert [(*row[:2], row[4]) for row in rows] == [(name, n, "2.50×") for name in names for n in "14"]


@pytest.mark.parametrize(
    ("rounds", "expected"),
    [
        ([(1, 1), (4, 2), (7, 3), (9, 4), (12, 5)], (5 + 2, 4 + 4)),
        ([(1, 1), (4, 2), (-5, 3), (None, 4)], (1 + 1, 2 + 2)),
        ([(1, None), (3, 1), (5, 2), (8, 4)], (3 + 3, 2 + 4)),
    ],
    ids=["enough tokens", "a reply ends", "one starts late"],
)
def test_each_user_is_timed_only_while_the_batch_is_full(rounds, expected, monkeypatch):
    """Each round has the two requests' tokens so far, negative for one that ends. An event takes a second."""
    events = [
        {"index": index, "meta_info": {"completion_tokens": abs(count), "finish_reason": count < 0}}
        for counts in rounds
        for index, count in enumerate(counts)
        if count
    ]
    lines = iter([f"data: {json.dumps(event)}".encode() for event in events])
    monkeypatch.setattr(Endpoint, "open", lambda *_: contextlib.nullcontext(lines))
    monkeypatch.setattr(Endpoint, "call", lambda *_: None)
    monkeypatch.setattr(prediction, "time", SimpleNamespace(monotonic=iter(range(99)).__next__))
    assert prediction._decode(Endpoint("mock"), [[1], [2]], 6)[:2] == expected
