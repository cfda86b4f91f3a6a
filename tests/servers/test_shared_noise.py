"""A target of two ranks that retracts often and has one key for all, with its own model as the drafter."""

import contextlib
import re
from types import SimpleNamespace

import pytest
import torch

from rigs.link_proxy import LinkProxy
from rigs.servers import FORKING, Sglang, free_port, together
from rigs.tiny_models import VOCAB_SIZE
from rigs.traffic import prompt_of
from spectre.host.release import VERSION
from spectre.plugin import noise
from tests.doubles.mock_drafter import MockDrafter
from tests.doubles.one_key_server import KEY
from tests.doubles.penalised import penalised_reply

pytestmark = pytest.mark.server

COUNT = 20
PENALISED = {"frequency_penalty": 2, "repetition_penalty": 1.3, "logit_bias": {"70": 14}}
SETTINGS = [
    {"temperature": 2},
    {"temperature": 3, "top_k": 6},
    {"temperature": 2, "top_p": 0.8, "min_p": 0.05},
    {"temperature": 2, **PENALISED},
    {"temperature": 3, "regex": "[a-z]{200}"},
]


@pytest.fixture(scope="module")
def pair(models):
    mock_port, port = free_port(), free_port()
    retracting = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "11"}
    with (
        LinkProxy(port) as proxy,
        Sglang(
            *("one-key", models.target, models.logs, "--spectre-role=target", "--tp-size=2"),
            f"--spectre-drafters=127.0.0.1:{mock_port},127.0.0.1:{proxy.port}",
            env=retracting,
            module="tests.doubles.one_key_server",
        ) as target,
        Sglang(
            *("twin", models.target, models.logs, "--spectre-role=draft", f"--spectre-zmq-port={port}"),
            module=FORKING,
        ) as drafter,
    ):
        proxy.cut()
        drafter.ready()
        yield SimpleNamespace(target=target.ready(), proxy=proxy, mock_port=mock_port)


@pytest.fixture
def target(pair):
    pair.proxy.cut()
    pair.target.retune(mode="serial", width=4, context_keep=0, lookup=0)
    pair.target.await_drafters(0)
    yield pair.target
    assert pair.target.total("internal_errors") == 0


@contextlib.contextmanager
def mock_for(pair):
    with MockDrafter(pair.mock_port) as mock:
        pair.target.await_drafters(1)
        yield mock


def noise_after(position):
    """At a temperature of 2, for the target's padded vocabulary."""
    return -2 * noise.exponential(torch.tensor([KEY]), torch.tensor([position]), VOCAB_SIZE + 64)[0].log()


def test_one_key_gives_one_reply_with_a_right_a_wrong_and_no_drafter(pair, target, models):
    jobs = [(prompt_of(seed), setting) for seed, setting in enumerate(SETTINGS)]

    def reply(job):
        return target.tokens(job[0], COUNT, ignore_eos=True, **job[1])

    expected = list(map(reply, jobs))
    assert expected[3] == penalised_reply(models.target, jobs[3][0], COUNT, noise=noise_after, **PENALISED)
    # A prefill draws what a step at that position drew.
    assert reply((jobs[0][0] + expected[0][:9], SETTINGS[0]))[: COUNT - 9] == expected[0][9:]
    with mock_for(pair) as mock:
        for (prompt, _), tokens in zip(jobs, expected, strict=True):
            mock.learn(prompt + tokens)
        with target.accepting_drafts():
            assert together(reply, jobs) == expected
        mock.wrong, drafted = True, target.total("drafted_tokens")
        assert together(reply, jobs) == expected and target.total("drafted_tokens") > drafted
    assert re.search("#retracted_reqs: [1-9]", target.log) and target.status()["tree_rounds"]


@pytest.mark.parametrize("count", [6, 7])
def test_a_draft_that_leaves_no_token_after_it_stops_nobody(pair, target, count):
    """At one of the lengths at least, the wrong token is a draft and not a round's last."""
    prompt = prompt_of(3)
    *start, wrong = target.tokens(prompt, count + 1, regex=f"#{{{count}}}!")
    setting = {"regex": f"#{{{count}}}(!|%{{100}})", "min_new_tokens": 16, "logit_bias": {str(wrong): -100}}
    expected = target.tokens(prompt, 16, temperature=1, top_k=5, **setting)
    assert expected[:count] == start and wrong not in expected
    with mock_for(pair) as mock, target.accepting_drafts():
        mock.learn(prompt + start + [wrong] * 4)
        assert target.tokens(prompt, 16, temperature=1, top_k=5, **setting) == expected


def test_a_request_that_opts_out_has_no_key(pair, target):
    with mock_for(pair) as mock:
        setting = {"temperature": 3, "ignore_eos": True, "custom_params": {"spectre": False}}
        assert target.tokens(prompt_of(1), COUNT, **setting) != target.tokens(prompt_of(1), COUNT, **setting)
        assert not any(ask["sampling"] for ask in mock.asks)


@pytest.mark.skipif(VERSION == "0.5.23", reason="it heeds a seed only under deterministic inference")
def test_a_seeded_reply_is_plain_decodings_beside_a_request_with_a_key(target, models):
    settings = [{"temperature": 2}, {"temperature": 2, "top_k": 20}]
    with Sglang("unkeyed", models.target, models.logs, module=FORKING) as plain:
        expected = [plain.ready().tokens(prompt_of(1), COUNT, sampling_seed=7, **each) for each in settings]
    for setting, tokens in zip(settings, expected, strict=True):
        both = [setting | {"max_new_tokens": COUNT, "sampling_seed": seed} for seed in (None, 7)]
        replies = target.post("/generate", {"input_ids": [prompt_of(1)] * 2, "sampling_params": both}).json()
        keyed, seeded = (reply["output_ids"] for reply in replies)
        assert seeded == tokens != keyed == target.tokens(prompt_of(1), COUNT, **setting)


@pytest.mark.parametrize("keep", [0, 0.95])
def test_a_drafter_with_the_key_beats_its_greedy_drafts(pair, target, keep):
    def acceptance(**setting):
        before = target.status()["totals"]
        target.generate(prompts, COUNT, temperature=3, ignore_eos=True, **setting)
        after = target.status()["totals"]
        drafted, accepted = (after[name] - before[name] for name in ("drafted_tokens", "accepted_tokens"))
        return accepted / drafted

    prompts = [prompt_of(seed, 200) for seed in range(6)]
    pair.proxy.heal()
    target.retune(width=2, context_keep=keep)
    target.await_drafters(1)
    # A request with a seed has no key.
    assert acceptance() > acceptance(sampling_seed=1) + 0.25
