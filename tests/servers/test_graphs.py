"""Both roles on SGLang's graph runner and Triton backend, with overlap on. See tests/graphs."""

import re
from collections import Counter
from types import SimpleNamespace

import pytest

from rigs.servers import Sglang, eventually, free_port
from rigs.traffic import prompt_of
from tests.doubles.raw_target import (
    RawTarget,
    assert_branches_continue_as_the_drafter_would,
    assert_drafts_are_penalised,
)
from tests.graphs.checks import Judge, serve_from_graphs, stream_mixed_traffic
from tests.graphs.controls import Controls
from tests.servers.merging import merge_in_graphs

pytestmark = pytest.mark.server

SIZES = (1, 2, 4, 8)
CAPTURES = {1: 4, 4: 4, 8: 3, 16: 4, 32: 3, 64: 2}  # by width. From 16 on they are trees.
# A forward of a large model hardly depends on the width, and outlasts the drafter's chain.
LARGE_MODEL = {"replay_seconds": 0.25}


@pytest.fixture(scope="module")
def pair(models, tmp_path_factory):
    folder, link = tmp_path_factory.mktemp("graphs"), free_port()
    flags = ("--spectre-zmq-port", link, "--disable-prefill-cuda-graph", "--cuda-graph-bs-decode", *SIZES)

    def launch(role, model, *more, backend="triton"):
        name, controls = f"graph-{role}-{backend}", Controls.create(folder / f"{role}-{backend}")
        more += (f"--spectre-role={role}", f"--attention-backend={backend}")
        server = Sglang(name, model, models.logs, *flags, *more, **controls.options)
        server.graphs = controls
        return server

    with (
        launch("target", models.target) as target,
        launch("draft", models.draft, "--page-size", 4) as drafter,
        launch("target", models.target, backend="fa3") as compact,
    ):
        judge = Judge(models.target, slack=1e-4)
        servers = {"target": target.ready(), "drafter": drafter.ready(), "compact": compact.ready()}
        yield SimpleNamespace(**servers, judge=judge, link=link)


@pytest.fixture(scope="module")
def draft_judge(models):
    return Judge(models.draft, slack=1e-4)


def by_width(events, kind):
    counts = Counter()
    for (happened, width, _), count in events.items():
        counts[width] += count * (happened == kind)
    return dict(+counts)


def recapture(server, model):
    reply = server.post("/update_weights_from_disk", {"model_path": str(model), "recapture_cuda_graph": True})
    assert reply.json()["success"], reply.text


def test_the_warm_up_is_no_evidence(pair):
    pair.target.await_drafters(1)
    status = pair.target.status()
    assert status["self_check"] == pair.compact.status()["self_check"] == "passed"
    assert status["totals"]["sequence_rounds"] and status["diagnosis"] == "not measured"
    assert status["last_minute"]["held_back"] == status["without_drafts"] == {}


@pytest.mark.parametrize(("mode", "width"), [("auto", 8), ("hybrid", 8), ("hybrid", 4)])
def test_mixed_traffic_is_exact_and_every_forward_is_a_replay(pair, mode, width):
    target, drafter = pair.target, pair.drafter
    before = target.graphs.events()
    with target.graphs.set(**LARGE_MODEL if mode == "auto" else {}):
        replays = serve_from_graphs(target, drafter, pair.judge, streams=7, tokens=20, mode=mode, width=width)
    events = target.graphs.events() - before
    assert by_width(events, "replay") == replays
    # Which wide one `auto` takes depends on this machine's speed.
    assert replays.keys() > {1} if mode == "auto" else replays.keys() == {1, 4, width}
    assert {rows for _, _, rows in events} - set(SIZES), "no batch was padded"
    assert not by_width(events, "eager") and not by_width(drafter.graphs.events(), "eager")


@pytest.mark.parametrize(("mode", "width"), [("auto", 8), ("parallel", 8), ("hybrid", 3)])
def test_fa3_replays_a_length_for_each_request_by_default(pair, mode, width):
    target = pair.compact
    before = target.graphs.events()
    with target.graphs.set(**LARGE_MODEL if mode == "auto" else {}):
        serve_from_graphs(target, pair.drafter, pair.judge, streams=8, tokens=12, mode=mode, width=width)
    events = target.graphs.events() - before
    assert by_width(target.graphs.events(), "capture") == CAPTURES
    assert not by_width(events, "eager")
    if mode != "auto":
        assert by_width(events, "ragged"), "no verify ran in fewer rows than the widest would have"


def test_the_backends_own_kernels_replay_too(pair):
    with pair.target.graphs.set(real_kernels=True), pair.drafter.graphs.set(real_kernels=True):
        replays = serve_from_graphs(
            pair.target, pair.drafter, pair.judge, streams=2, tokens=8, mode="serial", width=4
        )
    assert replays.keys() == {1, 4}


def test_no_draft_step_outgrows_the_largest_graph(pair):
    pair.target.retune(mode="ordinary", width=4)
    before = pair.drafter.graphs.events()
    prompts = [prompt_of(seed) for seed in range(8)]
    for prompt, reply in zip(prompts, pair.target.generate(prompts, 30), strict=True):
        pair.judge.check(prompt, reply["output_ids"])
    # Those only fill the largest graph. These branches are more than it holds, so some are left out.
    prompt, branches = prompt_of(9, 16), SIZES[-1] + 4
    with RawTarget(pair.link) as target:
        target.prefill(0, prompt)
        target.ask([[0, len(prompt), [], prompt_of(10, 3)]], depth=4, rows=branches, ahead=True)
        assert max(target.receive("reply")["timings"])[0] == SIZES[-1]
    events = pair.drafter.graphs.events() - before
    assert events["replay", 1, SIZES[-1]] and not by_width(events, "eager")


@pytest.mark.parametrize(("streams", "sequences"), [(2, 1), (7, 3)])
def test_drafts_ride_in_the_graphs_of_the_drafters_users(pair, draft_judge, streams, sequences):
    """Seven users leave too few rows of the largest graph for three sequences, which then share them out."""
    pair.drafter.retune(draft_priority=0)
    try:
        merge_in_graphs(pair.drafter, pair.link, draft_judge, streams=streams, sequences=sequences, tokens=32)
    finally:
        pair.drafter.retune(draft_priority=1)
    assert not by_width(pair.drafter.graphs.events(), "eager")


def test_a_slow_prefill_of_the_drafters_own_is_cut_only_while_it_serves_a_target(pair, draft_judge):
    drafter = pair.drafter

    def chunks(seed):
        logged, prompt = len(drafter.log), prompt_of(seed, 160)
        # Interpreted, the kernels take far longer than four steps did.
        with drafter.graphs.set(real_kernels=True):
            tokens = drafter.tokens(prompt, 1)
        draft_judge.check(prompt, tokens)
        drafter.flush()
        return list(map(int, re.findall(r"#new-token: (\d+)", drafter.log[logged:])))

    assert chunks(1) == [160]
    with RawTarget(pair.link) as target:
        target.prefill(0, prompt_of(2, 44))
        cut = chunks(3)
    assert len(cut) > 1 and sum(cut) == 160
    eventually(lambda: drafter.status()["sequences"] == 0)
    assert chunks(4) == [160]


def test_branches_copy_the_page_that_they_begin_in(pair):
    assert_branches_continue_as_the_drafter_would(pair.drafter, pair.link, lengths=(16, 17, 19))
    assert pair.drafter.status()["switched_off"] == []


def test_drafts_and_their_branches_are_penalised(pair, models):
    assert_drafts_are_penalised(pair.link, models.draft)


def test_the_widest_graphs_stop_early_and_the_log_and_status_say_so_once(pair):
    captured = {(width, rows) for kind, width, rows in pair.target.graphs.events() if kind == "capture"}
    assert captured == {(width, rows) for width, count in CAPTURES.items() for rows in SIZES[:count]}
    (notice,) = pair.target.status()["switched_off"]
    assert "width 8 above batch 4" in notice and pair.target.log.count(notice) == 1


def test_every_width_is_captured_again_when_the_weights_move(pair, models):
    before = pair.target.graphs.events()
    recapture(pair.target, models.target)
    assert by_width(pair.target.graphs.events() - before, "capture") == CAPTURES
    replays = serve_from_graphs(
        pair.target, pair.drafter, pair.judge, streams=6, tokens=16, mode="hybrid", width=8
    )
    assert replays.keys() == {1, 4, 8}


@pytest.mark.parametrize("mistake", ["stale buffer", "frozen value", "wrong padding", "wrong width"])
def test_a_planted_mistake_gives_wrong_tokens(pair, models, mistake):
    target = pair.target
    target.retune(mode="hybrid", width=4)
    with target.graphs.set(mistake=mistake):
        if mistake == "frozen value":
            recapture(target, models.target)
        prompts = [prompt_of(seed) for seed in range(3)]
        outputs = [reply["output_ids"] for reply in target.generate(prompts, 16)]
    if mistake == "frozen value":
        recapture(target, models.target)
    target.flush()
    with pytest.raises(AssertionError, match="wrong tokens"):
        for prompt, output in zip(prompts, outputs, strict=True):
            pair.judge.check(prompt, output)
    stream_mixed_traffic(target, pair.judge, streams=3, tokens=8)


def test_a_bug_in_either_policy_stops_no_server_and_changes_no_token(pair):
    """It comes last, since the others allow no internal error."""
    target, drafter = pair.target, pair.drafter
    target.retune(mode="ordinary", width=4)
    for server in (target, drafter):
        errors = server.total("internal_errors")
        with server.graphs.set(broken_link=True):
            stream_mixed_traffic(target, pair.judge, streams=3, tokens=8)
        assert server.total("internal_errors") > errors and "internal error" in server.log
        target.await_drafters(1)
        with target.accepting_drafts():
            stream_mixed_traffic(target, pair.judge, streams=1, tokens=30)
    eventually(lambda: drafter.status()["rows"] == 0)
