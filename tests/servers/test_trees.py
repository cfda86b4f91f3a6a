"""Trees whose right drafts lie among decoys, against plain decoding, in each way that a target runs them."""

import contextlib
from types import SimpleNamespace

import pytest

from rigs.servers import FORKING, Sglang, free_port, together
from rigs.traffic import prompt_of
from tests.conftest import CONTEXT, FEATURES
from tests.doubles.mock_drafter import MockDrafter
from tests.graphs.controls import Controls
from tests.servers.comparisons import compare_field, fields_on

pytestmark = pytest.mark.server

GRAPHS = ("--disable-prefill-cuda-graph", "--cuda-graph-bs-decode", 1, 2, 6)
SEEDS = ("--enable-deterministic-inference",)
POOL = 768
# Flags, and the fields that every run compares. The others are exhaustive, and so are the servers with
# graphs: those of test_graphs.py verify such trees in their self-check.
SETUPS = {
    "cpu": (
        SEEDS,
        """
        frequency_penalty repetition_penalty min_new_tokens sampling_seed regex stop session_params
        top_logprobs_num token_ids_logprob return_hidden_states
        """,
    ),
    "fa3": (("--attention-backend=fa3", *GRAPHS), ""),
    "fa3-pages": (("--attention-backend=fa3", "--page-size=4", *GRAPHS), ""),
    "triton": (("--attention-backend=triton", *GRAPHS), ""),
    "two-ranks": (("--tp-size=2", "--page-size=16", f"--max-total-tokens={POOL}"), ""),
}
# SGLang's own sampler stops a server with seeds at a request with min_p.
FIELDS = [name for name in fields_on("shared", "experts") if "routed" not in name and name != "min_p"]


@pytest.fixture(scope="module")
def servers(models, tmp_path_factory):
    """Starts a target when it is first asked for, in place of the last."""
    folder, running = tmp_path_factory.mktemp("trees"), {}

    def start(name):
        port, flags = free_port(), (*SETUPS[name][0], *FEATURES, "--spectre-role=target")
        controls = Controls.create(folder / name) if GRAPHS[0] in flags else None
        options = {"module": "tests.doubles.tree_server", "env": controls and controls.environment}
        mock = stack.enter_context(MockDrafter(port))
        server = Sglang(name, models.target, folder, *flags, f"--spectre-zmq-port={port}", **options)
        stack.enter_context(server).ready().await_drafters(1)
        server.retune(mode="ordinary")
        server.mock, server.graphs = mock, controls
        return server

    def target(name):
        if name not in running:
            running.clear()
            stack.close()
            running[name] = start(name)
        plain.ready()
        return running[name]

    # Under overlap, plain decoding counts a token late for its penalties.
    flags = (*FEATURES, *SEEDS, "--disable-overlap-schedule")
    with (
        Sglang("plain", models.target, folder, *flags, module=FORKING) as plain,
        contextlib.ExitStack() as stack,
    ):
        yield SimpleNamespace(plain=plain, target=target)


def check_field(plain, target, name):
    compare_field(plain, target, target.mock, name)


def check_batches(plain, target, _):
    """Requests join and leave, so that trees, chains and plain steps follow one another."""
    jobs = [(prompt_of(seed, 3 + 5 * seed), 12 + 9 * seed) for seed in range(6)]
    expected = taught(plain, target, jobs, error_rate=0.15)
    assert together(lambda job: target.tokens(*job, ignore_eos=True), jobs) == expected
    # What the prefix cache kept of them is right too.
    longer = [(prompt + reply, 4) for (prompt, _), reply in zip(jobs, expected, strict=True)]
    assert [target.tokens(*job) for job in longer] == [plain.tokens(*job) for job in longer]


def check_the_contexts_end(plain, target, _):
    jobs = [(prompt_of(1, CONTEXT - 150), 148)]
    assert taught(plain, target, jobs) == [target.tokens(*jobs[0], ignore_eos=True)]


def check_retraction(plain, target, _):
    """Together they outgrow the pool. SGLang admits them all, since it expects most replies to end early."""
    prompts, count = [prompt_of(seed, 8) for seed in range(4)], POOL // 4 + 8
    expected = [reply["output_ids"] for reply in plain.generate(prompts, count)]
    for prompt, reply in zip(prompts, expected, strict=True):
        target.mock.learn(prompt + reply)
    replies = target.generate(prompts, count)
    assert [reply["output_ids"] for reply in replies] == expected
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)


def check_real_kernels(plain, target, _):
    jobs = [(prompt_of(7), 16)]
    expected = taught(plain, target, jobs)
    with target.graphs.set(real_kernels=True):
        assert [target.tokens(*jobs[0], ignore_eos=True)] == expected


def check_metrics(plain, target, _):
    """SGLang counts every node as proposed, as it does for its own trees."""
    jobs = [(prompt_of(8), 60)]
    taught(plain, target, jobs)
    meta = target.generate(*jobs[0], ignore_eos=True)["meta_info"]
    accepted, rounds = meta["spec_num_correct_drafts"], meta["spec_verify_ct"]
    assert 1 + accepted + rounds == 60 and accepted > 40
    assert accepted < meta["spec_num_proposed_drafts"] <= 15 * rounds
    assert meta["spec_accept_rate"] == pytest.approx(accepted / meta["spec_num_proposed_drafts"])


def taught(plain, target, jobs, error_rate=0.0):
    replies = [plain.tokens(*job, ignore_eos=True) for job in jobs]
    for (prompt, _), reply in zip(jobs, replies, strict=True):
        target.mock.learn(prompt + reply)
    target.mock.error_rate = error_rate
    return replies


def cases():
    own = {
        "cpu": [check_the_contexts_end, check_metrics],
        "fa3": [],
        "fa3-pages": [check_the_contexts_end],
        "triton": [check_real_kernels],
        "two-ranks": [check_retraction],
    }
    for setup, (flags, usual) in SETUPS.items():
        for check in (check_batches, *own[setup]):
            marks = [pytest.mark.exhaustive] * (GRAPHS[0] in flags)
            yield pytest.param(setup, check, None, id=f"{setup}-{check.__name__}", marks=marks)
        # With pages, a reply counts other cached tokens than the plain server's.
        has_pages = any("--page-size" in str(flag) for flag in flags)
        for name in dict.fromkeys([*usual.split(), *(() if has_pages else FIELDS)]):
            marks = [pytest.mark.exhaustive] * (name not in usual.split())
            yield pytest.param(setup, check_field, name, id=f"{setup}-{name}", marks=marks)


@pytest.mark.parametrize(("setup", "check", "field"), list(cases()))
def test_replies_are_plain_decodings(servers, setup, check, field):
    target = servers.target(setup)
    target.mock.reset()
    before = target.status()
    with target.accepting_drafts():
        check(servers.plain, target, field)
    after = target.status()
    assert after["tree_rounds"] > before["tree_rounds"]
    assert after["self_check"] == "passed" and not after["totals"]["internal_errors"]
    assert not any("trees" in notice for notice in after["switched_off"])
    assert not (target.graphs and after["eager_rounds"])
