"""The script, the emulated device and its log, and then real servers on them."""

import json
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.card import __main__ as card
from benchmarks.card import device, log, tables
from benchmarks.card.script import VOCAB_SIZE, WINDOW, Player, Script
from benchmarks.simulation import on_the_card, traces
from benchmarks.simulation.cards import Cards
from benchmarks.simulation.measured import COSTS_VERSION
from benchmarks.simulation.traces import Trace
from spectre.plugin.target.trees import Trees
from spectre.plugin.uploads import Uploads
from spectre.sim.script import TOP

GREEDY, SAMPLED = Trace.load("gsm8k"), Trace.load("sharegpt", 0.7)
SCRIPT = Script([GREEDY, SAMPLED])
DECODE = SimpleNamespace(is_decode=lambda: True)


def logits_after(role, text, player=None):
    """After each of its tokens, as the rows of one decode step on scattered slots."""
    slots = torch.randperm(len(text), generator=torch.Generator().manual_seed(0))
    batch = SimpleNamespace(
        forward_mode=DECODE,
        spec_info=None,
        input_ids=torch.tensor(text),
        positions=torch.arange(len(text)),
        req_pool_indices=torch.zeros(len(text), dtype=torch.int64),
        out_cache_loc=slots,
    )
    logits = torch.empty(len(text), VOCAB_SIZE)
    (player or PLAYERS[role]).write_logits(logits, batch, slots[None], torch.zeros(len(text)))
    return logits[WINDOW - 1 :]


PLAYERS = {role: Player(SCRIPT, role, VOCAB_SIZE, "cpu") for role in ("target", "draft")}


def written(trace, step, count):
    """A prompt and its reply, each token of which saw only the few before it."""
    text = SCRIPT.prompt(trace, step, WINDOW, seed=0)
    for _ in range(count):
        text.append(int(logits_after("target", text[-WINDOW:])[0].argmax()))
    return text


def test_the_drafter_ranks_the_targets_tokens_as_recorded_and_no_passage_repeats():
    text = written(0, 1400, 1800)
    stated, guesses = logits_after("draft", text[:-1]).softmax(dim=1).topk(TOP)
    places = (guesses == torch.tensor(text[WINDOW:])[:, None]).tolist()
    assert [[*row, True].index(True) for row in places] == (3 * GREEDY.ranks)[1400:3200]
    assert stated[:100].numpy() == pytest.approx(np.array(GREEDY.chances[1400:1500]), abs=0.03)
    assert len({tuple(text[at : at + WINDOW]) for at in range(1800)}) == 1800


def test_a_sampled_target_draws_the_drafters_guesses_as_often_as_recorded():
    text = written(1, 0, 200)
    guesses = logits_after("draft", text[:-1]).topk(TOP).indices
    chances = (logits_after("target", text[:-1]) / 0.7).softmax(dim=1).gather(1, guesses)
    assert chances.numpy() == pytest.approx(SAMPLED.draws[:200, :TOP], abs=1e-4)
    assert SCRIPT.first_wrong("target", text[:WINDOW], text[WINDOW:]) is None


def test_a_drafter_guesses_as_under_the_least_budget_that_holds_its_view(tmp_path, monkeypatch):
    def replies(shift):
        return [[[(step + shift) % (TOP + 1), *range(100 + shift, 20, -10)][: TOP + 1] for step in range(40)]]

    recorded = {"whole": replies(0), "8": replies(1), "16": replies(2), "64": replies(3)}
    (path := tmp_path / "budgets.json").write_text(json.dumps({"traces": {"mrcr": recorded}}))
    monkeypatch.setattr(traces, "BUDGETS", path)
    trace = Trace.load("mrcr", prompt=30)
    script = Script([trace, GREEDY])
    target, drafter = (Player(script, role, VOCAB_SIZE, "cpu", in_numpy=True) for role in ("target", "draft"))
    text = script.prompt(0, 0, WINDOW, seed=0)
    for _ in range(40):
        text.append(int(logits_after("target", text[-WINDOW:], target)[0].argmax()))
    assert script.first_wrong("target", text[:WINDOW], text[WINDOW:]) is None
    guesses = logits_after("draft", text[:-1], drafter).topk(TOP).indices.tolist()
    for step, (token, row) in enumerate(zip(text[WINDOW:], guesses, strict=True)):
        seen, last = WINDOW + step, trace.prompt(step, 1)[0]
        rank = (step + (1 if seen <= 8 else 2 if seen < 30 else 0)) % (TOP + 1)
        simulated, right = trace.guesses(last, seen - 1, TOP)[0], trace.next_token(last)
        assert [*row, token].index(token) == [*simulated, right].index(right) == rank


@pytest.mark.parametrize("has_mask", [True, False])
def test_each_row_of_a_tree_follows_its_own_ancestors(has_mask):
    parents, lengths = np.array([[0, 0, 0, 2, 1, 3, 5, 6], [0, 0, 1, 1, 0, 4, 2, 0]]), torch.tensor([5, 9])
    tokens = torch.randint(VOCAB_SIZE, (2, 20), generator=torch.Generator().manual_seed(0))
    table, fed = torch.arange(40).view(2, 20), lengths[:, None] + torch.arange(8)
    trees = Trees(tokens.gather(1, fed).numpy(), parents, Uploads("cpu"))
    layout = SimpleNamespace(verify_lens_cpu=[8, 8], qo_indptr_device=torch.tensor([0, 8, 16]))
    verify = SimpleNamespace(tree_topk=-1, trees=trees, custom_mask=None, ragged_verify_layout=layout)
    if has_mask:
        verify.custom_mask, verify.ragged_verify_layout = trees.mask(lengths, 300), None
    batch = SimpleNamespace(
        forward_mode=SimpleNamespace(is_decode=lambda: False, is_target_verify=lambda: True),
        return_logprob=False,
        spec_info=verify,
        seq_lens=lengths,
        input_ids=tokens.gather(1, fed).view(-1),
        positions=(lengths[:, None] + torch.tensor(trees.depths)).view(-1),
        req_pool_indices=torch.arange(2),
        out_cache_loc=table.gather(1, fed).view(-1),
    )
    PLAYERS["target"].read_trees(batch)
    PLAYERS["target"].write_logits(
        logits := torch.empty(16, VOCAB_SIZE), batch, table, tokens.view(-1).float()
    )
    for row, (request, node) in enumerate(np.ndindex(2, 8)):
        seen = [*range(lengths[request]), *fed[request][trees.ancestors[request, node]]]
        assert torch.equal(logits[row], logits_after("target", tokens[request, seen].tolist())[-1])


def test_a_changed_a_missing_and_a_miscached_token_are_each_found():
    text = written(0, 7, 40)
    prompt, reply = text[:WINDOW], text[WINDOW:]
    assert SCRIPT.first_wrong("target", prompt, reply) is None
    assert SCRIPT.first_wrong("target", prompt, [*reply[:9], reply[9] ^ 1, *reply[10:]]) == 9
    assert SCRIPT.first_wrong("target", prompt, reply[:9] + reply[10:]) == 9
    # As if a rejected draft had stayed in the cache
    after = int(logits_after("target", [reply[5], reply[6] ^ 1, *reply[7:9]])[0].argmax())
    assert SCRIPT.first_wrong("target", prompt, [*reply[:9], after]) == 9


@pytest.fixture
def forward(monkeypatch):
    """Launches 50 ms of work on the current stream, and returns its result."""
    monkeypatch.setattr(device, "DEVICE", device._Device())
    monkeypatch.setattr(torch.cpu, "_current_stream", device.Stream())

    def launch():
        device.DEVICE.launch(time.monotonic(), 0.05, 1, 0, 1)
        return torch.eye(3).as_subclass(device.OnDevice).argmax(dim=1)

    return launch


def test_a_copy_may_be_read_only_after_an_event_behind_it(forward):
    (before := device.Event()).record()
    copy = forward().to("cpu", non_blocking=True)
    (after := device.Event()).record()
    before.synchronize()
    time.sleep(0.06)  # Being late by luck is no excuse.
    with pytest.raises(device.EarlyRead):
        copy.tolist()
    after.synchronize()
    assert copy.tolist() == [0, 1, 2] and before.elapsed_time(after) >= 50
    assert device.DEVICE.blocking_reads == 0


def test_a_blocking_read_waits_and_is_counted_even_through_a_buffer(forward):
    buffer = torch.zeros(3, dtype=torch.int64)
    buffer[:] = forward() + 1
    device.DEVICE.launch(time.monotonic(), 0.2, 1, 0, 1)
    assert buffer[1:].cpu().tolist() == [2, 3]
    assert time.monotonic() >= device.DEVICE.free_at and device.DEVICE.blocking_reads == 1


def test_another_stream_waits_for_a_forward_only_if_it_is_told_to(forward):
    device.DEVICE.launch(time.monotonic(), 60, 1, 0, 1)
    other, event = device.Stream(), device.Event()
    event.record(other)
    assert event.query()
    other.wait_stream(torch.cpu.current_stream())
    event.record(other)
    assert not event.query()


def test_the_timed_stretch_has_a_full_batch_throughout(tmp_path):
    def forwards(requests):
        entries = [(at, at + 0.75, count, 10 * at, 8, 0.1, at, 0, 0) for at, count in enumerate(requests)]
        (tmp_path / "log").write_bytes(b"".join(log.ENTRY.pack(*entry) for entry in entries) + b"half")
        return log.read(tmp_path / "log")

    part = log.steady_part(forwards([0, 1, 2, 2, 2, 2, 2, 1]), 2, 25, 30)
    assert part["start"].tolist() == [3, 4, 5, 6]
    figures = log.figures(part)
    assert [figures[name] for name in ("tokens_per_second", "accepted_length", "idle_ms")] == [10, 5, 250]
    assert not len(log.steady_part(forwards([2, 2, 2, 2, 1, 2, 2]), 2, 25, 30))


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("", "give --costs to run on a real card, or --emulate h200"),
        ("--emulate h200 --temperatures 2", "from 0 to 1"),
        ("--emulate h200 --contexts 300000", "no request fits"),
        ("--emulate h200 --targets 0", "must be positive"),
        ("--costs costs.json --delays-ms 2", "--delays-ms needs --emulate"),
    ],
)
def test_bad_flags_are_refused_before_a_server_starts(flags, advice, tmp_path, capsys):
    assert card.main([*flags.split(), "--output", str(tmp_path / "card.json")]) == 1
    assert advice in capsys.readouterr().err


def write_costs(path):
    """In the form of benchmarks.costs, which times no prefill on a target."""
    sheet, document = Cards.load("h200", "qwen3-32b"), {"format_version": COSTS_VERSION, "pair": "qwen3-32b"}
    for role, model, widths in (("target", sheet.target, (1, 4, 8)), ("draft", sheet.drafter, (1,))):
        forwards = [
            {"context": 256, "width": w, "batch": b, "milliseconds": 1e3 * model.forward(b, w, 256)}
            for w in widths
            for b in (1, 16, 64, 256)
        ]
        prefills = [{"context": 256, "tokens": 2048, "milliseconds": 5}] * (role == "draft")
        document[role] = {"kv_tokens": model.kv_tokens, "forwards": forwards, "prefills": prefills}
    path.write_text(json.dumps(document))
    return path


@pytest.mark.server
def test_real_servers_speculate_on_an_emulated_card(tmp_path):
    path, flags = (
        tmp_path / "card.json",
        "--batches 4 --temperatures 0 1 --warm-up 60 --tokens 30 --trials 1",
    )
    costs = write_costs(tmp_path / "costs.json")
    assert card.main(["--emulate=h200", f"--costs={costs}", *flags.split(), f"--output={path}"]) == 0
    cells = json.loads(path.read_text())["cells"]
    assert [cell["system"] for cell in cells] == ["plain", "auto", "standalone"] * 2
    for plain, auto in (cells[:2], cells[3:5]):
        assert plain["accepted_length"] == 1 and plain["blocking_reads"] == 0
        assert auto["totals"]["accepted_tokens"] > auto["totals"]["lookup_accepted_tokens"]
        assert auto["eager_rounds"] == 0
    assert cells[1]["tree_rounds"]
    on_the_card.compare(path)
    assert "| 4 users, chat, temperature 1 | 4 |" in (table := tables.tables(path, against=path))
    assert table.count("| 1.00× |\n") >= 2
    assert "| Gain in status | Its error |" in table
