"""The scripted models and the emulated drafter must replay the same trace as the simulator."""

import time
from types import SimpleNamespace

import pytest
import torch

from benchmarks.card import emulated_drafter, scripted_server
from benchmarks.simulation.traces import Trace
from spectre.draft.engine import Feeds
from spectre.sim.machine import Machine
from spectre.sim.script import TOP

TRACE = Trace.load("gsm8k")
RIGHT = [TRACE.prompt(start, 1)[0] for start in range(1, 200)]


@pytest.fixture
def scripted(monkeypatch):
    def logits(role, inputs, lengths=None):
        monkeypatch.setenv(scripted_server.SCRIPT_VARIABLE, f"{role}:gsm8k")
        scripted_server._tables.cache_clear()
        output = SimpleNamespace(next_token_logits=torch.rand(len(lengths or inputs), TRACE.vocab_size))
        batch = SimpleNamespace(extend_seq_lens=lengths and torch.tensor(lengths))
        scripted_server._follow_script(output, None, torch.tensor(inputs), None, None, batch)
        return output.next_token_logits

    return logits


def test_the_drafter_ranks_the_targets_token_as_it_was_recorded(scripted):
    chosen = scripted("target", RIGHT).argmax(dim=1, keepdim=True)
    places = (scripted("draft", RIGHT).topk(TOP).indices == chosen).tolist()
    assert [[*row, True].index(True) for row in places] == TRACE.ranks[1:200]


def test_a_prefill_continues_from_the_end_of_each_prompt(scripted):
    assert scripted("target", RIGHT[:5], [2, 3]).argmax(dim=1).tolist() == [RIGHT[2], RIGHT[5]]


def test_an_emulated_chain_follows_the_trace_and_is_no_faster_than_its_steps():
    machine = Machine(lambda batch, width: 0.0, lambda rows: 0.01, lambda tokens: 0.0, (1,))
    engine, began = emulated_drafter._RealTime(TRACE, machine), time.monotonic()
    steps = engine.decode(Feeds([1, 1], [5, 6], RIGHT[:2]), 0, [1], lambda launched: launched < 3)
    assert time.monotonic() - began >= 0.03
    first = TRACE.ranked(RIGHT[1], 1)
    second = TRACE.ranked(*first, 1)
    assert [step.best[-1:] for step in steps] == [first, second, TRACE.ranked(*second, 1)]
