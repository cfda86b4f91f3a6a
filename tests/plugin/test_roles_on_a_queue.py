"""Both roles' device code on a device with a queue, which a CPU's servers cannot show."""

import contextlib
import dataclasses
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from rigs.servers import free_port
from spectre.draft.engine import Feeds, stand_ins
from spectre.link.vocabulary import Vocabulary
from spectre.settings import Settings
from spectre.target.sources.lookup import Lookup
from tests.doubles.queued_device import QueuedDevice
from tests.doubles.ranks import one_rank

PREFILL, VERIFY, STEP, HOST = 0.2, 0.025, 0.002, 0.0005


@pytest.fixture
def device():
    return QueuedDevice()


@pytest.fixture
def target(device):
    from spectre.plugin.target import role as target_role

    widths = mock.Mock(
        switched_off=[], is_ragged=False, token_buckets=(), up_to=lambda _: [1, 4], widest_at=lambda _: 4
    )
    widths.longest_sequence, widths.trees = 999, SimpleNamespace(offered=(), widest=0, why_none="")
    scheduler = SimpleNamespace(
        draft_worker=SimpleNamespace(widest=4, widths=widths),
        device_module=device,
        enable_overlap=True,
        disable_radix_cache=False,
        model_config=SimpleNamespace(context_len=999, vocab_size=99),
    )
    with mock.patch.object(target_role, "get_serving"):
        role = target_role.TargetRole(
            scheduler, Settings("target", zmq_port=free_port()), Vocabulary("0" * 16), "passed"
        )
    with role.link:
        yield role
    role._connections.directory.close()


def new_request():
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.sampling.sampling_params import SamplingParams

    return Req("id", "", [1, 2, 3], SamplingParams(temperature=0, max_new_tokens=50))


def prefill(target, device, req):
    batch = SimpleNamespace(reqs=[req], chunked_req=None)
    target.before_prefill(batch)
    device.launch(PREFILL)
    target.after_prefill(batch, torch.tensor([7]))


def verify(target, device, reqs, delivered=None):
    ones = torch.ones(len(reqs), dtype=torch.int64)
    assert target.before_verify(reqs, True).width == 1
    device.now += HOST
    device.launch(VERIFY)
    result = SimpleNamespace(next_token_ids=ones, accept_lens=ones, can_run_cuda_graph=True)
    target.after_verify(result)
    target.after_delivery(result, delivered or [1] * len(reqs))


def drain(target):
    target.take_turn(SimpleNamespace(is_empty=lambda: True), None)


def test_a_verify_is_never_booked_the_time_of_the_prefill_before_it(target, device):
    reqs = []
    for _ in range(3):
        reqs.append(new_request())
        prefill(target, device, reqs[-1])
        for _ in range(2):
            verify(target, device, reqs)
    drain(target)
    assert target.status()["totals"]["verify_seconds"] == pytest.approx(6 * VERIFY)


@pytest.mark.parametrize(("gap", "booked"), [(0.004, 0.004), (5.0, 0.0)], ids=["host work", "a pause"])
def test_a_round_costs_the_host_work_that_idles_the_device(target, device, gap, booked):
    req = new_request()
    prefill(target, device, req)
    verify(target, device, [req])
    device.now = device.free_at + gap
    verify(target, device, [req])
    drain(target)
    assert target.status()["totals"]["verify_seconds"] == pytest.approx(2 * VERIFY + HOST + booked)


def test_the_round_after_a_prefill_does_not_look_cheaper_than_the_others(target, device):
    reqs = [new_request(), new_request()]
    prefill(target, device, reqs[0])
    verify(target, device, reqs[:1])
    device.now = device.free_at + 0.004
    verify(target, device, reqs[:1])
    prefill(target, device, reqs[1])
    verify(target, device, reqs)
    drain(target)
    assert target.status()["totals"]["verify_seconds"] == pytest.approx(3 * VERIFY + HOST + 2 * 0.004)


def test_a_probe_is_not_booked_the_host_work_that_plain_decoding_would_hide(target, device):
    req = new_request()
    prefill(target, device, req)
    with mock.patch.object(Lookup, "is_wanted", return_value=True):
        for _ in range(3):
            device.now = device.free_at + 0.01
            verify(target, device, [req])
    drain(target)
    assert target.status()["totals"]["verify_seconds"] == pytest.approx(3 * (VERIFY + HOST))


def test_the_gain_counts_the_host_work_that_a_wait_for_tokens_exposed(target, device):
    req = new_request()
    prefill(target, device, req)
    with (
        mock.patch.multiple(Lookup, is_wanted=lambda *_: True, offer=lambda *_: {}),
        mock.patch.object(target.coordinator.fleet, "outage", return_value=None),
    ):
        for _ in range(40):
            device.now = device.free_at + 0.01
            verify(target, device, [req])
    assert target.status()["last_minute"]["gain"] == pytest.approx(VERIFY / (VERIFY + 0.01), rel=0.03)


def test_the_round_that_overlap_runs_after_a_stop_commits_nothing_and_is_no_loss(target, device):
    reqs = [new_request(), new_request()]
    for req in reqs:
        prefill(target, device, req)
    verify(target, device, reqs)
    verify(target, device, reqs, delivered=[0, 1])
    drain(target)
    totals, recent = target.status()["totals"], target.status()["last_minute"]
    assert totals["committed_tokens"] == totals["sequence_rounds"] == recent["tokens"] == 3
    assert recent["gain"] == recent["accepted_length"] == 1


def test_lookup_can_be_switched_while_a_request_runs(target, device):
    def is_drafted():
        """The model says 1 for ever, and accepts no draft."""
        widths = []
        for _ in range(10):
            widths.append(target.before_verify([req], True).width)
            device.launch(VERIFY)
            ones = torch.ones(widths[-1], dtype=torch.int64)
            result = SimpleNamespace(next_token_ids=ones, accept_lens=ones[:1], can_run_cuda_graph=True)
            target.after_verify(result)
            target.after_delivery(result, [1])
        return max(widths) > 1

    req = new_request()
    prefill(target, device, req)
    for lookup in (0, 1, 0):
        target.retune({"lookup": lookup})
        assert is_drafted() == bool(lookup)
    assert target.status()["totals"]["internal_errors"] == 0


@pytest.mark.parametrize("broken", ["introduce", "propose", "advance", "count", "close"])
def test_a_bug_anywhere_in_the_targets_policy_is_contained(target, device, broken):
    req = new_request()
    with mock.patch.object(target.coordinator, broken, side_effect=KeyError):
        for _ in range(10):
            prefill(target, device, new_request())
        prefill(target, device, req)
        for _ in range(3):
            verify(target, device, [req])
        for _ in range(10):
            prefill(target, device, new_request())
        target.close(req)
    assert target.status()["totals"]["internal_errors"] > 0


class HostReads(TorchFunctionMode):
    def __init__(self, device):
        self._device, self.count = device, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("tolist", "item", "cpu"):
            self.count += 1
            self._device.now = max(self._device.now, self._device.free_at)
        return function(*args, **(kwargs or {}))


@pytest.fixture
def drafter(device):
    """Its model follows each token with the next id."""
    from spectre.plugin.draft.engine import DraftEngine

    def forward(batch, is_verify):
        device.now += HOST
        seen.idle.append(device.launch(STEP))
        seen.ahead.append(device.free_at - device.now)
        inputs = batch.input_ids, batch.req_pool_indices, batch.seq_lens, batch.out_cache_loc
        seen.offsets |= {tensor.data_ptr() % 16 for tensor in inputs}
        seen.slots.append(batch.out_cache_loc.numpy().tolist())
        logits = torch.nn.functional.one_hot(batch.input_ids + 1, 99).float()
        return SimpleNamespace(
            can_run_cuda_graph=True, logits_output=SimpleNamespace(next_token_logits=logits)
        )

    seen = SimpleNamespace(idle=[], ahead=[], offsets=set(), slots=[])
    scheduler = mock.Mock(page_size=1, device_module=device, forward_stream_ctx=contextlib.nullcontext())
    scheduler.req_to_token_pool.req_to_token = (100 * torch.arange(4)[:, None] + torch.arange(64)).int()
    scheduler.tp_worker.forward_batch_generation = forward
    scheduler.tp_worker.model_runner.lora_manager = None
    seen.engine, seen.scheduler = (
        DraftEngine(scheduler, mock.Mock(sampling=mock.Mock(by_row={}), is_recurrent=False), 99, one_rank()),
        scheduler,
    )
    return seen


FEEDS = Feeds(rows=[1, 1, 2, 2, 3], positions=[4, 5, 8, 9, 2], tokens=[10, 20, 30, 40, 50], forks=[])


def following(step):
    """Each row goes on from its best token in the step before, which has not been read."""
    places = (1, 3, 4) if step == 1 else range(3)
    return Feeds([1, 2, 3], [5 + step, 9 + step, 2 + step], [stand_ins(p, 1)[0] for p in places], [])


def best_of(steps):
    return [[tokens[0] for tokens in step.tokens] for step in steps]


def run_steps(engine, count, top):
    engine.launch(FEEDS, top)
    steps = [engine.launch(following(step), top) or engine.read() for step in range(1, count)]
    return [*steps, engine.read()]


@pytest.mark.parametrize("top", [1, 8])
def test_steps_that_are_launched_one_ahead_keep_the_device_busy(drafter, device, top):
    steps = run_steps(drafter.engine, 4, top)
    assert best_of(steps) == [[11, 21, 31, 41, 51], [22, 42, 52], [23, 43, 53], [24, 44, 54]]
    assert drafter.slots[1:] == [[106, 210, 303], [107, 211, 304], [108, 212, 305]]
    assert drafter.engine.lag == 1 and not any(drafter.idle[1:]) and max(drafter.ahead) < 2 * STEP
    assert drafter.offsets == {0}


def test_a_launch_reads_nothing_from_the_device(drafter, device):
    with HostReads(device) as reads:
        for feeds in (FEEDS, following(1)):
            drafter.engine.launch(feeds, 8)
    assert reads.count == 0 and device.now == pytest.approx(2 * HOST)


def test_a_draft_forward_is_never_booked_the_local_batch_before_it(drafter, device):
    device.launch(PREFILL)
    assert [step.seconds for step in run_steps(drafter.engine, 3, 2)] == pytest.approx([STEP] * 3)
    assert max(drafter.ahead[1:]) < 2 * STEP
    device.launch(PREFILL)
    assert drafter.engine.prefill([(1, 0, [5, 6]), (2, 0, [7]), (3, 0, [8])]) == pytest.approx(STEP)
    assert drafter.offsets == {0}


def test_a_step_that_failed_is_waited_for_before_its_rows_are_freed(drafter, device):
    device.launch(PREFILL)
    drafter.scheduler.tp_worker.forward_batch_generation = mock.Mock(side_effect=MemoryError)
    with pytest.raises(MemoryError):
        drafter.engine.launch(FEEDS, 1)
    drafter.engine.abandon()
    assert device.now == device.free_at


@dataclasses.dataclass
class Logits:
    next_token_logits: torch.Tensor


@pytest.fixture
def users(drafter, device):
    """`decode` runs a batch of two requests through the mixer, and returns their next tokens."""
    from spectre.host import CaptureHiddenMode, ForwardMode
    from spectre.plugin.draft import mixer

    def run(batch):
        if len(batch.input_ids) > seen.most_rows:
            raise MemoryError
        seen.sizes.append(len(batch.input_ids))
        result = drafter.scheduler.tp_worker.forward_batch_generation(batch, False)
        return SimpleNamespace(
            can_run_graph=True, logits_output=Logits(result.logits_output.next_token_logits)
        )

    def decode(**fields):
        pair = torch.tensor([70, 80])
        batch = SimpleNamespace(
            **dict.fromkeys(
                ("input_ids", "req_pool_indices", "out_cache_loc", "seq_lens", "seq_lens_cpu"), pair
            ),
            **dict.fromkeys(
                ("input_embeds", "replace_embeds", "ngram_embedding_info", "engram_history", "mm_inputs")
            ),
            **{"forward_mode": ForwardMode.DECODE, "capture_hidden_mode": CaptureHiddenMode.NULL},
            **{"batch_size": 2, "rids": "ab", "seq_lens_sum": 150},
        )
        vars(batch).update(fields)
        return seen.mixer.forward(run, batch).logits_output.next_token_logits.argmax(1).numpy().tolist()

    def update():
        seen.mixer.update(SimpleNamespace(reqs="ab"), None)
        return seen.mixer.spare_tokens

    drafter.scheduler.configure_mock(
        is_mixed_chunk=False, chunked_prefill_size=8192, truncation_align_size=None
    )
    features = SimpleNamespace(enable_return_routed_experts=False, enable_return_indexer_topk=False)
    with (
        mock.patch.object(mixer, "get_exec", return_value=SimpleNamespace(features=features)),
        mock.patch.object(mixer.ForwardBatch, "init_new", lambda batch, *_, **__: batch),
    ):
        seen = SimpleNamespace(decode=decode, update=update, sizes=[], most_rows=99)
        seen.mixer = mixer.BatchMixer(drafter.scheduler, drafter.engine, step_rows=10, ranks=one_rank())
        yield seen


def test_mixed_steps_never_wait_for_the_device(users, drafter, device):
    with HostReads(device) as reads:
        for feeds, chunks in ((FEEDS, [(3, 20, [7, 8])]), (following(1), []), (following(2), [])):
            users.mixer.add_step(feeds, 1, chunks)
            assert users.decode() == [71, 81] and not users.mixer.is_waiting
    assert reads.count == 0 and device.now == pytest.approx(3 * HOST)
    steps = [drafter.engine.read() for _ in range(3)]
    assert best_of(steps) == [[11, 21, 31, 41, 51], [22, 42, 52], [23, 43, 53]]
    assert all(step.probabilities.shape == (len(step.tokens), 1) for step in steps)
    assert drafter.slots[:2] == [[70, 80, 104, 105, 208, 209, 302, 320, 321], [70, 80, 106, 210, 303]]


def test_batches_are_timed_without_waiting_for_the_one_in_flight(users, device):
    users.decode()
    users.mixer.add_step(FEEDS, 1, [])
    users.decode()
    device.now = device.free_at
    users.decode()
    assert [timing[:2] for timing in users.mixer.take_timings()] == [(0, 0), (0, 5)]
    assert device.now < device.free_at


@pytest.mark.parametrize("unusual", [{"capture_hidden_mode": 2}, {"input_embeds": 1}, {"batch_size": 6}])
def test_a_batch_that_needs_more_than_tokens_or_has_no_room_runs_alone(users, drafter, unusual):
    assert users.update() == 8
    users.mixer.add_step(FEEDS, 1, [])
    assert users.decode(**unusual) == [71, 81] and users.sizes == [2]
    assert users.update() < len(FEEDS.rows)
    users.mixer.run_alone()
    assert best_of([drafter.engine.read()]) == [[11, 21, 31, 41, 51]]
    users.decode()
    assert users.update() == 8


def test_users_keep_their_adapters_when_a_merged_forward_fails(users):
    pool = SimpleNamespace(uid_to_buffer_id={"a": 0, "b": 1}, buffer_id_to_uid=["a", "b"])
    manager = users.mixer._adapters = mock.Mock(memory_pool=pool)
    users.most_rows = 2
    users.mixer.add_step(FEEDS, 1, [])
    assert users.decode(lora_ids=["a", "b"]) == [71, 81] and users.mixer.is_waiting  # No slot is left.
    assert users.decode(lora_ids=["a", "a"]) == [71, 81] and not users.mixer.is_waiting
    assert [call.args[0].lora_ids for call in manager.prepare_lora_batch.call_args_list] == [["a", "a"]]


def test_an_error_in_choosing_tokens_waits_for_their_reader_and_runs_no_forward_again(users, drafter):
    drafter.engine.pool.sampling = mock.Mock(by_row={1: None}, **{"apply.side_effect": MemoryError})
    for feeds in (FEEDS, following(1)):
        users.mixer.add_step(feeds, 1, [])
        assert users.decode() == [71, 81]
    assert users.sizes == [7, 5]
    with pytest.raises(MemoryError):
        drafter.engine.read()


def test_users_get_their_tokens_when_a_merged_forward_fails(users):
    users.most_rows = 2
    users.mixer.add_step(FEEDS, 1, [])
    assert users.decode() == users.decode() == [71, 81]
    with pytest.raises(MemoryError):
        users.update()
    assert users.update() == 8


@pytest.mark.parametrize(
    ("page", "align", "limit", "size"), [(16, None, 40, 32), (64, None, 40, 64), (1, 4096, 40, 4096)]
)
def test_a_cut_prefill_is_never_rounded_down_to_nothing(users, drafter, page, align, limit, size):
    drafter.scheduler.configure_mock(page_size=page, truncation_align_size=align)
    for tokens, expected in ((limit, size), (0, 8192), (10**6, 8192)):
        users.mixer.limit_prefill(tokens)
        assert drafter.scheduler.chunked_prefill_size == expected
