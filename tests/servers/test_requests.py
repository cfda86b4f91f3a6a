"""Every request feature against plain decoding, with a drafter that is always right or always wrong."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from rigs.servers import eventually, together
from rigs.tiny_models import EOS_ID, VOCAB_SIZE
from rigs.traffic import prompt_of, stream
from tests.conftest import CONTEXT
from tests.doubles.penalised import PENALTIES, penalised_reply

pytestmark = [pytest.mark.server, pytest.mark.main_job]

NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
PROMPT = prompt_of(1)
# A reference to SGLang's own class, in the form that its API takes. Importing it would cost ten seconds.
DISALLOW = b"csglang.srt.sampling.custom_logit_processor\nDisallowedTokensLogitsProcessor\n."


@pytest.fixture(scope="module")
def tokenizer(models):
    return Tokenizer.from_file(str(models.target / "tokenizer.json"))


class Pair:
    """Asks plain decoding and the target the same thing."""

    def __init__(self, plain, target, mock):
        self.plain, self.target, self.mock = plain, target, mock
        self._before = target.status()["totals"]

    def teach(self, prompt, count=48, **sampling):
        tokens = self.plain.tokens(prompt, count, **sampling)
        self.mock.learn(prompt + tokens)
        return tokens

    def same(self, prompt, count, request=None, **sampling):
        expected = self.plain.generate(prompt, count, request, **sampling)
        whole = self.target.generate(prompt, count, request, **sampling)
        *_, streamed = stream(self.target, prompt, count, request, **sampling)
        assert summary(whole) == summary(streamed) == summary(expected)
        assert_counts_only_what_it_delivered(whole)
        return expected, whole

    def gained(self, name):
        return self.target.total(name) - self._before[name]

    def check_drafts_were_used(self):
        if not self.mock.wrong:
            assert self.gained("accepted_tokens") > self.gained("lookup_accepted_tokens")
        elif self.target.status()["mode"] == "ordinary":
            assert self.gained("drafted_tokens") > 4 * self.gained("accepted_tokens")


def summary(reply):
    meta = reply["meta_info"]
    usage = [meta[name] for name in ("prompt_tokens", "completion_tokens", "reasoning_tokens")]
    return reply["text"], reply["output_ids"], meta["finish_reason"], usage


def assert_counts_only_what_it_delivered(reply):
    meta = reply["meta_info"]
    rounds, accepted = meta.get("spec_verify_ct", 0), meta.get("spec_num_correct_drafts", 0)
    assert rounds + accepted == len(reply["output_ids"][1:])
    assert sum(n * times for n, times in enumerate(meta.get("spec_correct_drafts_histogram", ()))) == accepted


@pytest.fixture(params=[f"{m}-{k}" for m in ("ordinary", "parallel", "auto") for k in ("right", "wrong")])
def pair(request, plain, target, mock):
    mode, kind = request.param.split("-")
    target.retune(mode=mode)
    mock.wrong = kind == "wrong"
    return Pair(plain, target, mock)


def assert_close(got, expected):
    """Nested lists of log-probabilities and token ids."""
    if isinstance(expected, list):
        assert len(got) == len(expected)
        for mine, theirs in zip(got, expected, strict=True):
            assert_close(mine, theirs)
    else:
        assert got == (pytest.approx(expected, abs=2e-3) if isinstance(expected, float) else expected)


def assert_same_logprobs(got, expected):
    names = [name for name in expected["meta_info"] if "logprobs" in name]
    assert "output_token_logprobs" in names
    for name in names:
        assert_close(got["meta_info"][name], expected["meta_info"][name])


def test_a_stop_string_in_any_slot_ends_text_ids_and_logprobs(pair, tokenizer):
    tokens = pair.teach(PROMPT)
    for slot in range(6, 16):
        stops = [tokenizer.decode(tokens[slot + 3 : slot + 6]), tokenizer.decode(tokens[slot : slot + 3])]
        expected, got = pair.same(PROMPT, 40, {"return_logprob": True, "top_logprobs_num": 2}, stop=stops)
        assert expected["meta_info"]["finish_reason"]["type"] == "stop"
        assert_same_logprobs(got, expected)
    pair.check_drafts_were_used()


def test_a_stop_token_and_the_length_cap_in_one_round(pair, tokenizer):
    tokens = pair.teach(PROMPT)
    slot = next(index for index in range(5, 40) if tokens[index] not in tokens[:index])
    later = tokenizer.decode(tokens[slot + 1 : slot + 4])
    for cap in range(1, slot + 10):
        pair.same(PROMPT, cap, stop_token_ids=[tokens[slot]], stop=[later])
    pair.check_drafts_were_used()


def test_every_total_counts_the_tokens_that_were_delivered(pair, tokenizer):
    def sglangs_total():
        return float(
            re.search(r'realtime_tokens_total{.*mode="decode".*} (.*)', pair.target.get("/metrics").text)[1]
        )

    tokens = pair.teach(PROMPT)
    endings = [{"stop": [tokenizer.decode(tokens[slot : slot + 2])]} for slot in range(4, 12)]
    endings += [{"stop_token_ids": [tokens[slot]]} for slot in (0, 1, 13)]
    endings += [{"max_new_tokens": count} for count in (1, 2, 14)]
    pair.target.tokens(PROMPT, 2)
    eventually(lambda: pair.gained("committed_tokens") == 1)
    pair, before = Pair(pair.plain, pair.target, pair.mock), sglangs_total()
    replies = together(lambda ending: pair.target.generate(PROMPT, 40, **ending), endings)
    delivered = sum(len(reply["output_ids"]) - 1 for reply in replies)
    pair.target.flush()  # It waits until the last round is over.
    assert pair.gained("committed_tokens") == sglangs_total() - before == delivered
    assert pair.target.status()["last_minute"]["tokens"] == delivered + 1
    for ours, theirs in (
        ("sequence_rounds", "spec_verify_ct"),
        ("accepted_tokens", "spec_num_correct_drafts"),
    ):
        assert pair.gained(ours) == sum(reply["meta_info"].get(theirs, 0) for reply in replies)


def test_eos_inside_an_accepted_run(pair):
    bias = {"logit_bias": {str(EOS_ID): 12.0}}
    lengths = []
    for prompt in map(prompt_of, range(6)):
        pair.teach(prompt, ignore_eos=True, **bias)
        lengths.append(len(pair.same(prompt, 48, **bias)[0]["output_ids"]))
    assert any(4 < length < 48 for length in lengths)
    pair.check_drafts_were_used()


def test_reasoning_and_completion_counts_stop_where_the_reply_does(pair, tokenizer):
    tokens = pair.teach(PROMPT)
    for cap in range(20, 28):
        stop = tokenizer.decode(tokens[22:25])
        _, got = pair.same(PROMPT, cap, {"require_reasoning": True}, stop=[stop])
        meta = got["meta_info"]
        assert 0 < meta["reasoning_tokens"] <= meta["completion_tokens"] == len(got["output_ids"]) <= cap
    pair.check_drafts_were_used()


def test_logprobs_of_several_kinds_in_one_batch(pair):
    prompts = [prompt_of(seed) for seed in range(4)]
    for prompt in prompts:
        pair.teach(prompt)
    request = {
        "return_logprob": [True, True, False, True],
        "top_logprobs_num": [5, 1, 0, 0],
        "token_ids_logprob": [[40], [41, 42], [43], [50, 60]],
    }
    got, expected = (server.generate(prompts, 30, request) for server in (pair.target, pair.plain))
    assert list(map(summary, got)) == list(map(summary, expected))
    for index in (0, 1, 3):
        assert len(got[index]["meta_info"]["output_token_logprobs"]) == 30
        assert_same_logprobs(got[index], expected[index])
    pair.check_drafts_were_used()


def test_a_request_for_no_tokens_has_no_output_logprob(pair):
    request = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
    expected, got = pair.same(PROMPT, 0, request)
    assert got["output_ids"] == got["meta_info"]["output_token_logprobs"] == []
    assert_same_logprobs(got, expected)


def test_sampling_masks_are_plain_decodings_beside_a_drafted_request(pair):
    prompts = [prompt_of(seed) for seed in range(3)]
    for prompt in prompts:
        pair.teach(prompt)
    # The bias leaves one likely token among the three of the mask, so the reply is known.
    settings = [{"temperature": 0}, {"temperature": 0}, {"top_k": 3, "logit_bias": {"70": 60}}]
    body = {
        "input_ids": prompts,
        "sampling_params": [{"max_new_tokens": 40, **setting} for setting in settings],
        "return_sampling_mask": [False, True, True],
    }
    got, expected = (server.post("/generate", body).json() for server in (pair.target, pair.plain))
    assert list(map(summary, got)) == list(map(summary, expected))
    for mine, theirs in zip(got[1:], expected[1:], strict=True):
        masks = mine["meta_info"]["output_token_sampling_mask"]
        assert len(masks) == 40 and masks == theirs["meta_info"]["output_token_sampling_mask"]
    pair.check_drafts_were_used()


def test_beam_search_is_refused_by_name(target, mock):
    body = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 4, "beam_width": 2}}
    reply = target.post("/generate", body)
    assert reply.status_code == 400 and "Beam search" in reply.text


def test_streamed_text_is_the_decoded_ids_when_rounds_end_inside_characters(pair, tokenizer):
    text = "你好，猫咪。睡觉，阳光🙂 привет"
    grammar = {"ebnf": f'root ::= "{text}"'}
    pair.teach(PROMPT, 80, **grammar)
    pair.mock.error_rate = 0.3
    for _ in range(3):
        *_, last = stream(pair.target, PROMPT, 80, **grammar)
        assert last["text"] == tokenizer.decode(last["output_ids"]) == text


def test_penalties_are_drafted_and_exact_beside_bias_and_a_grammar(pair, models):
    unpenalised = pair.teach(PROMPT)
    settings = [*PENALTIES, {"repetition_penalty": 1.3, "logit_bias": {str(unpenalised[9]): -50}}]
    expected = [penalised_reply(models.target, PROMPT, 48, **setting) for setting in settings]
    assert unpenalised not in expected
    grammar = {"regex": "[a-z]{40}"}
    expected += [unpenalised, pair.plain.tokens(PROMPT, 48, **grammar)]
    settings += [{}, grammar]
    assert together(lambda setting: pair.target.tokens(PROMPT, 48, **setting), settings) == expected
    pair = Pair(pair.plain, pair.target, pair.mock)
    for seed, setting in enumerate(PENALTIES, start=2):
        reply = penalised_reply(models.target, prompt_of(seed), 48, **setting)
        pair.mock.learn(prompt_of(seed) + reply)
        assert pair.target.tokens(prompt_of(seed), 48, **setting) == reply
    pair.check_drafts_were_used()


@pytest.mark.parametrize("least", [19, 20, 21])
def test_min_tokens_counts_tokens_not_rounds(pair, models, least):
    setting = {"min_new_tokens": least, "logit_bias": {str(EOS_ID): 100}}
    expected = penalised_reply(models.target, PROMPT, 200, **setting)
    pair.mock.learn([*PROMPT, *expected[:15], EOS_ID])
    assert pair.target.tokens(PROMPT, 200, **setting) == expected and len(expected) == least + 1


def test_a_custom_logit_processor_applies_to_every_token(pair):
    banned = pair.teach(PROMPT)[4:12]
    request = {"custom_logit_processor": json.dumps({"callable": DISALLOW.hex()})}
    expected, _ = pair.same(PROMPT, 30, request, custom_params={"token_ids": banned})
    assert not set(banned) & set(expected["output_ids"])


SCHEMA = {
    "type": "object",
    "properties": {"zq9": {"type": "string", "maxLength": 12}, "ok": {"type": "boolean"}},
    "required": ["zq9", "ok"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    "grammar",
    [{"json_schema": json.dumps(SCHEMA)}, {"regex": "[a-z]{30}[0-9]{5}"}, {"ebnf": 'root ::= [a-m]{24} "!"'}],
    ids=["json", "regex", "ebnf"],
)
def test_grammar_requests_are_exact_and_gain_from_drafts(pair, grammar):
    # The drafter goes on past the grammar's end.
    pair.mock.learn([*PROMPT, *pair.plain.tokens(PROMPT, 100, **grammar), *prompt_of(9)])
    pair.teach(prompt_of(2), 100)
    pair.target.tokens(prompt_of(2), 60)
    expected, got = pair.same(PROMPT, 100, **grammar)
    assert expected["meta_info"]["finish_reason"]["type"] == "stop"
    if not pair.mock.wrong:
        assert got["meta_info"]["spec_accept_length"] > 1.5
    jobs = [(PROMPT, grammar), (prompt_of(2), {}), (prompt_of(3), grammar)]
    assert together(lambda job: pair.target.tokens(job[0], 60, **job[1]), jobs) == [
        pair.plain.tokens(prompt, 60, **setting) for prompt, setting in jobs
    ]


def test_drafts_that_break_the_grammar_are_rejected(pair, tokenizer):
    pair.mock.learn(PROMPT + tokenizer.encode('{"other": 1} and more text').ids)
    expected, _ = pair.same(PROMPT, 100, json_schema=json.dumps(SCHEMA))
    assert "zq9" in json.loads(expected["text"])


TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": {}}}}
    for name in ("add", "go")
]


def test_streamed_tool_calls_keep_their_arguments(pair):
    # The filler moves the boundary between the calls through every slot of a round.
    for filler in range(1 if pair.mock.wrong else 8):
        calls = [("add", {"a": "x" * filler}), ("go", {"b": 2})]
        text = "\n".join(
            f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
            for name, arguments in calls
        )
        grammar = {"ebnf": f"root ::= {json.dumps(text)}"}
        request = {
            "model": "any",
            "messages": [{"role": "user", "content": "hi"}],
            "tools": TOOLS,
            "temperature": 0,
            "max_tokens": 200,
            "extra_body": {**NO_THINKING, **grammar, "return_token_ids": True},
        }
        (choice,) = pair.plain.client.chat.completions.create(**request).choices
        assert [
            (c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls
        ] == calls
        pair.mock.reset_script(choice.prompt_token_ids + choice.response_token_ids)
        request["extra_body"] = {**NO_THINKING, **grammar}
        joined = {}
        for chunk in pair.target.client.chat.completions.create(**request, stream=True):
            for call in chunk.choices[0].delta.tool_calls or ():
                name, arguments = joined.get(call.index, ("", ""))
                joined[call.index] = (
                    name + (call.function.name or ""),
                    arguments + (call.function.arguments or ""),
                )
        assert [(name, json.loads(arguments)) for name, arguments in joined.values()] == calls
    pair.check_drafts_were_used()


def test_chunked_prefill_keeps_prompt_logprobs_while_others_decode(pair):
    prompts = [prompt_of(length, length) for length in (5, 63, 64, 65, 129)]
    for prompt in prompts:
        pair.teach(prompt)
    pair.target.flush()
    request = {"return_logprob": True, "logprob_start_len": 0}
    replies = together(lambda prompt: pair.target.generate(prompt, 40, request), prompts)
    for prompt, got in zip(prompts, replies, strict=True):
        expected = pair.plain.generate(prompt, 40, request)
        assert summary(got) == summary(expected)
        assert_same_logprobs(got, expected)
    pair.check_drafts_were_used()


def test_a_chat_keeps_its_prefix_hits_and_the_drafter_gets_the_whole_prompt(pair):
    prompt = prompt_of(77, 30)
    for turn in range(5):
        pair.teach(prompt := prompt + prompt_of(turn, 7), 20)
        prompt += pair.plain.tokens(prompt, 20)
    for server in (pair.plain, pair.target):
        server.flush()
    for turn in range(5):
        start = prompt[: 37 + 27 * turn]
        pair.mock.asks.clear()
        expected, got = (server.generate(start, 20) for server in (pair.plain, pair.target))
        assert summary(got) == summary(expected)
        assert got["meta_info"]["cached_tokens"] >= expected["meta_info"]["cached_tokens"] >= 27 * turn
        assert pair.mock.seen()[: len(start)] == start
    pair.check_drafts_were_used()


def test_the_end_of_the_context(pair):
    whole = prompt_of(5, CONTEXT)
    for length in (CONTEXT - 40, *range(CONTEXT - 14, CONTEXT + 1)):
        body = {"input_ids": whole[:length], "sampling_params": {"temperature": 0, "max_new_tokens": None}}
        expected = pair.plain.post("/generate", body)
        if expected.ok:
            pair.mock.learn(whole[length - 48 : length] + expected.json()["output_ids"])
        got = pair.target.post("/generate", body)
        assert got.status_code == expected.status_code
        if expected.ok:
            assert summary(got.json()) == summary(expected.json())
    for spare in (0, 1, 2):
        body["input_ids"], body["sampling_params"]["max_new_tokens"] = whole[:-20], 20 - spare
        expected, got = (server.post("/generate", body) for server in (pair.plain, pair.target))
        assert got.status_code == expected.status_code
        assert got.json().get("output_ids") == expected.json().get("output_ids")


def test_aborts_with_replies_in_flight_and_a_reused_rid(pair):
    prompts = [prompt_of(seed) for seed in range(48)]
    expected = [reply["output_ids"] for reply in pair.plain.generate(prompts, 32)]
    for prompt, tokens in zip(prompts, expected, strict=True):
        pair.mock.learn(prompt + tokens)
    pair.mock.delay = lambda: 0.002

    def has_decoded(prompt):
        """An abort that overtook its request would rightly find nothing."""
        held = [tokens for peer in list(pair.mock.sequences.values()) for tokens in list(peer.values())]
        return any(tokens[: len(prompt)] == prompt for tokens in held)

    def run(index):
        request = {"rid": f"reused-{index:02}"}
        if index % 2:
            # Not streamed: two seconds after a stream ends, SGLang aborts whatever has its rid.
            with ThreadPoolExecutor(1) as pool:
                doomed = pool.submit(pair.target.generate, prompts[32 + index // 2], 900, request)
                eventually(lambda: has_decoded(prompts[32 + index // 2]))
                pair.target.post("/abort_request", request)
            assert doomed.result()["meta_info"]["finish_reason"]["type"] == "abort"
        return pair.target.generate(prompts[index], 32, request)["output_ids"]

    assert together(run, range(32)) == expected[:32]
    eventually(lambda: not any(pair.mock.sequences.values()))


def test_ids_that_only_the_target_has_never_reach_the_drafter(pair):
    prompt = [*PROMPT, VOCAB_SIZE + 20, 50]
    pair.teach(prompt)
    pair.same(prompt, 30)
    assert PROMPT[0] in pair.mock.seen() and max(pair.mock.seen()) < VOCAB_SIZE
