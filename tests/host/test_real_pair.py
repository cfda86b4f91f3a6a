"""One target and one drafter against the model run by Hugging Face: all the servers that CI has time for."""

import re

import pytest

from rigs.servers import FORKING, Sglang, assert_whole, free_port, together
from rigs.traffic import prompt_of
from spectre.host.release import VERSION
from tests.doubles.penalised import PENALTIES, penalised_reply

pytestmark = [
    pytest.mark.server,
    pytest.mark.skipif(VERSION == "0.5.23", reason="CI runs all of tests/servers on this version"),
]


@pytest.fixture(scope="module")
def pair(models):
    link = ("--spectre-zmq-port", free_port())
    with (
        Sglang(
            "pair-drafter", models.draft, models.logs, "--spectre-role", "draft", *link, module=FORKING
        ) as drafter,
        Sglang(
            "pair-target",
            models.target,
            models.logs,
            "--speculative-algorithm",
            "SPECTRE",
            *link,
            module=FORKING,
        ) as target,
    ):
        drafter.ready()
        target.ready().await_drafters(1)
        yield target, drafter
        assert target.total("internal_errors") == 0, target.log[-4000:]
        assert_whole(drafter)


@pytest.mark.parametrize("mode", ["hybrid", "auto"])
def test_drafts_are_accepted_and_change_no_token_on_either_server(pair, models, mode):
    target, drafter = pair
    target.retune(mode=mode)
    settings = ({}, {"logit_bias": {"70": 3.0}}, {"min_new_tokens": 9}, *PENALTIES)
    jobs = [(target, models.target, prompt_of(seed), setting) for seed, setting in enumerate(settings)]
    jobs.append((drafter, models.draft, prompt_of(20), {}))
    with target.accepting_drafts():
        got = together(lambda job: job[0].tokens(job[2], 40, **job[3]), jobs)
    assert got == [penalised_reply(model, prompt, 40, **setting) for _, model, prompt, setting in jobs]


def test_a_stop_in_any_slot_ends_the_tokens_and_their_logprobs(pair, models):
    target, prompt = pair[0], prompt_of(0)
    target.retune(mode="ordinary")
    reply = penalised_reply(models.target, prompt, 16)
    with target.accepting_drafts():
        for stop in reply[4:]:
            got = target.generate(prompt, 16, {"return_logprob": True}, stop_token_ids=[stop])
            scored = [token for _, token, _ in got["meta_info"]["output_token_logprobs"]]
            assert got["output_ids"] == scored == reply[: reply.index(stop) + 1]


def test_a_grammar_holds_at_every_position(pair):
    target = pair[0]
    target.retune(mode="ordinary")
    with target.accepting_drafts():
        replies = target.generate([prompt_of(seed) for seed in range(8)], 50, regex="[ -~]{40}")
    assert all(re.fullmatch("[ -~]{40}", reply["text"]) for reply in replies)


def test_a_flush_takes_the_drafters_kv_and_it_drafts_on(pair, models):
    (target, drafter), prompt = pair, prompt_of(1, 80)
    target.retune(mode="ordinary")
    for _ in range(2):
        with target.accepting_drafts():
            assert target.tokens(prompt, 24) == penalised_reply(models.target, prompt, 24)
        assert drafter.status()["idle_kv_tokens"] > 0
        drafter.flush()
        assert drafter.status()["idle_kv_tokens"] == 0
