"""A request for each field and route that spectre/host/features.py calls drafted, and how it is compared."""

import base64
import io
import json
import uuid
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from PIL import Image

from rigs.tiny_models import EOS_ID
from rigs.traffic import prompt_of
from tests.servers.ragged import assert_alike, ragged_rounds

COUNT = 40
PROMPT = prompt_of(1)


def posted(server, path, body):
    reply = server.post(path, body)
    assert reply.ok, reply.text
    return reply


def once(server, body):
    return posted(server, "/generate", body).json()


def streamed(server, body):
    *_, last, _done = posted(server, "/generate", body).text.split("\n\n")[:-1]
    return json.loads(last.removeprefix("data: "))


def after_its_prompt_is_cached(server, body):
    server.generate(PROMPT, 1)
    return once(server, body)


def in_two_turns(server, body):
    session = {"session_id": uuid.uuid4().hex}
    posted(server, "/open_session", session | {"capacity_of_str_len": 1000})
    turn = {"id": session["session_id"]}
    first = once(server, body | {"session_params": turn})
    second = once(server, body | {"session_params": turn | {"rid": first["meta_info"]["id"]}})
    posted(server, "/close_session", session)
    return first, second


def _picture():
    file = io.BytesIO()
    Image.radial_gradient("L").convert("RGB").save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


class Case(NamedTuple):
    """A `value` that is a function gets plain decoding's reply without the field."""

    value: Any
    beside: Mapping = MappingProxyType({})
    servers: str = "shared"
    ask: Callable = once
    shows: bool = True  # in a plain server's reply, or the comparison would prove nothing


HOT = {"temperature": 5.0}
LOGPROBS = {"return_logprob": True}
TOP = LOGPROBS | {"top_logprobs_num": 2, "logprob_start_len": 0}
ENDS = {"logit_bias": {str(EOS_ID): 100}}
STOP = {"stop": lambda reply: [reply["text"][25:29]]}
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 6}
TAG = {"type": "structural_tag", "format": {"type": "regex", "pattern": "[a-z]{60}"}}

SAMPLING_CASES = {
    "max_new_tokens": Case(21),
    "n": Case(2),
    # Each leaves one token to draw, so the reply is known.
    "temperature": Case(0.5, LOGPROBS | {"top_p": 1e-6}),
    "top_p": Case(1e-6, HOT),
    "top_k": Case(1, HOT),
    "min_p": Case(1.0, HOT, "experts"),
    "sampling_seed": Case(7, {"temperature": 2.0, "top_k": 20, "top_p": 0.9}, "seeded"),
    "logit_bias": Case(lambda reply: {str(reply["output_ids"][9]): -50}),
    "custom_params": Case({"spectre": True}, shows=False),
    "frequency_penalty": Case(-2.0, {}, "experts"),
    "presence_penalty": Case(-2.0, {}, "experts"),
    "repetition_penalty": Case(0.5, {}, "experts"),
    "min_new_tokens": Case(20, ENDS, "experts"),
    "stop": Case(STOP["stop"]),
    "stop_regex": Case(lambda reply: "".join(f"\\x{ord(each):02x}" for each in reply["text"][25:29])),
    "stop_token_ids": Case(lambda reply: [reply["output_ids"][19]]),
    "no_stop_trim": Case(True, STOP),
    "ignore_eos": Case(True, ENDS),
    "skip_special_tokens": Case(False, ENDS | {"ignore_eos": True}),
    "stream_interval": Case(5, {"stream": True}, ask=streamed, shows=False),
    "json_schema": Case(json.dumps(SCHEMA)),
    "regex": Case("[a-z]{30}[0-9]{5}"),
    "ebnf": Case('root ::= [a-m]{24} "!"'),
    "structural_tag": Case(json.dumps(TAG)),
}
FIELD_CASES = SAMPLING_CASES | {
    "input_ids": Case(prompt_of(2)),
    "text": Case("Why do boats float?"),
    "image_data": Case(_picture(), {"text": "What is <|image|> a picture of?"}, "vision"),
    "lora_path": Case("a", {}, "adapted"),
    "session_params": Case({}, ask=in_two_turns, shows=False),
    "cache_salt": Case("salt", ask=after_its_prompt_is_cached),
    "extra_key": Case("key", ask=after_its_prompt_is_cached),
    "stream": Case(True, ask=streamed, shows=False),
    "require_reasoning": Case(True),
    "max_thinking_tokens": Case(13, {"require_reasoning": True}, "seeded"),
    "return_logprob": Case(True),
    "logprob_start_len": Case(3, LOGPROBS),
    "top_logprobs_num": Case(3, LOGPROBS),
    "token_ids_logprob": Case([40, 41], LOGPROBS),
    "return_text_in_logprobs": Case(True, TOP),
    "return_flat_raw_top_logprobs": Case(True, TOP),
    "return_flat_raw_output_top_logprobs": Case(True, TOP),
    "return_flat_raw_top_logprobs_b64": Case(True, TOP | {"return_flat_raw_output_top_logprobs": True}),
    "return_hidden_states": Case(True),
    "return_routed_experts": Case(True, {}, "experts"),
    "routed_experts_start_len": Case(7, {"return_routed_experts": True}, "experts"),
}

_CHAT = {"messages": [{"role": "user", "content": "Why do boats float?"}]}
_OPENAI = {"temperature": 0, "max_tokens": COUNT}
_OLLAMA = {"stream": False, "options": {"temperature": 0, "num_predict": COUNT}}
ROUTE_CASES = {
    "/generate": {"text": "Why?", "sampling_params": {"temperature": 0, "max_new_tokens": COUNT}},
    "/v1/completions": _OPENAI | {"prompt": "Why?", "logprobs": 2, "return_hidden_states": "last"},
    "/v1/chat/completions": _CHAT | _OPENAI | {"logprobs": True, "top_logprobs": 2},
    "/v1/responses": {"input": "Why?", "temperature": 0, "max_output_tokens": COUNT},
    "/v1/messages": _CHAT | _OPENAI,
    "/api/generate": _OLLAMA | {"prompt": "Why?"},
    "/api/chat": _CHAT | _OLLAMA,
}


def fields_on(*servers):
    return [name for name, case in FIELD_CASES.items() if case.servers in servers]


def compare(plain, target, mock, ask):
    """The drafter knows nothing the first time, and the second time the reply that it then saw."""
    mock.reset()
    plain.flush()
    target.flush()
    expected = ask(plain)
    assert_alike(ask(target), expected)
    seen = {}
    for number, start, tokens, _ in (entry for each in list(mock.asks) for entry in each["entries"]):
        seen.setdefault(number, [])[start:] = tokens
    for tokens in seen.values():
        mock.learn(tokens)
    target.flush()
    with ragged_rounds(target):
        got = ask(target)
    assert_alike(got, expected)
    return expected


def compare_field(plain, target, mock, name):
    case, usual = FIELD_CASES[name], once(plain, _body({}))
    fields = {key: value(usual) if callable(value) else value for key, value in case.beside.items()}
    body = _body(fields | {name: case.value(usual) if callable(case.value) else case.value})
    expected = compare(plain, target, mock, lambda server: case.ask(server, body))
    if case.shows:
        plain.flush()
        without = case.ask(plain, _body(fields))
        try:
            assert_alike(without, expected)
        except AssertionError:
            return
        raise AssertionError(f"{name} makes no difference to this request")


def _body(fields):
    sampling = {name: value for name, value in fields.items() if name in SAMPLING_CASES}
    body = {name: value for name, value in fields.items() if name not in sampling}
    prompt = {} if "text" in body else {"input_ids": PROMPT}
    return prompt | body | {"sampling_params": {"temperature": 0, "max_new_tokens": COUNT} | sampling}
