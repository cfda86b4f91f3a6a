"""Turns the rows of each data set, LongBench aside, into requests."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from spectre.bench.data.row import Row, kind_of
from spectre.bench.data.traces import TRACE, trace_request
from spectre.bench.data.workload import Messages, Request, Skip, user_message

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_TOOL_ROLES = ("tool", "function", "function_call", "observation")
_OTHER_ROUTE = Skip("not a completion request")
_BYTES_PER_TOKEN = 4
_END_WITH_NUMBER = "\n\nWork through the problem, then write the final number on a line of its own."
_SHOW_WORKING = "\n\nShow your working, then give the result inside \\boxed{}."


def _question(identifier: str, question: str, instruction: str, limit: int) -> Request | Skip:
    request = Request(identifier, user_message(question + instruction), limit)
    return request if question.strip() else Skip("empty prompt")


def spec_bench_request(row: Row) -> Request | Skip:
    """Sends the first turn only: a second would depend on each system's own reply."""
    turns = row.required("turns")
    if not isinstance(turns, list) or not all(isinstance(turn, str) for turn in turns):
        raise row.error("'turns' should be a list of strings")
    return _question(row.identifier("question_id"), turns[0] if turns else "", "", 1024)


def sharegpt_request(row: Row) -> Request | Skip:
    """Sends the first user turn, and allows about as much output as the recorded reply had."""
    turns = [t for t in _turns(row, "conversations", "conversation", "messages") if t["content"].strip()]
    first = next((index for index, turn in enumerate(turns) if turn["role"] == "user"), None)
    # An unknown speaker ahead of the first user turn may be the user under another name.
    if any(turn["role"] not in _ROLES and turn["role"] not in _TOOL_ROLES for turn in turns[:first]):
        return Skip("unknown role")
    if first is None:
        return Skip("no user turn")
    system = [turn for turn in turns[:first] if turn["role"] == "system"][:1]
    reply = next((turn["content"] for turn in turns[first:] if turn["role"] == "assistant"), None)
    max_tokens = 256 if reply is None else min(max(_estimate_tokens(reply), 16), 1024)
    return Request(row.identifier("id", "conversation_id"), [*system, turns[first]], max_tokens)


def mrcr_request(row: Row) -> Request | Skip:
    """Sends the whole conversation as it is; its roles need not alternate."""
    turns = _turns(row, "prompt")
    for number, turn in enumerate(turns, 1):
        if turn["role"] not in _ROLES:
            raise row.error(f"turn {number} has the unknown role {turn['role']!r}")
    if not any(turn["role"] == "user" and turn["content"] for turn in turns):
        return Skip("no user turn")
    if row.optional("answer") is None:
        return Request("", turns, 1024)
    # Half as much again, so that a rough estimate does not cut a correct copy short.
    return Request("", turns, max(_estimate_tokens(row.text("answer")) * 3 // 2, 64))


def _estimate_tokens(text: str) -> int:
    """Needs no tokenizer, so every model gets the same limit. Bytes suit non-Latin text better."""
    return -(-len(text.encode(errors="replace")) // _BYTES_PER_TOKEN)


def _turns(row: Row, *names: str) -> Messages:
    entries = row.required(*names)
    if isinstance(entries, str):
        try:
            entries = json.loads(entries, strict=False)
        except json.JSONDecodeError as error:
            raise row.error(f"{names[0]!r} is not a JSON list of messages ({error.msg})") from None
    if not isinstance(entries, list):
        raise row.error(f"{names[0]!r} should be a list of messages, but is {kind_of(entries)}")
    return [turn for number, entry in enumerate(entries, 1) for turn in _entry_turns(row, entry, number)]


def _entry_turns(row: Row, entry: Any, number: int) -> Messages:
    if not isinstance(entry, dict):
        raise row.error(f"turn {number} should be an object, but is {kind_of(entry)}")
    speaker = entry.get("from") or entry.get("role")
    if isinstance(speaker, str) and ("value" in entry or "content" in entry or "tool_calls" in entry):
        speaker = speaker.strip().lower()
        content = _content(row, entry.get("value") or entry.get("content"), number)
        return [{"role": _ROLES.get(speaker, speaker), "content": content}]
    # swift/sharegpt keeps a question and its reply in one entry.
    paired = [name for name in ("system", "human", "user", "assistant", "gpt") if name in entry]
    if not paired:
        raise row.error(f"turn {number} needs 'from' and 'value', or 'role' and 'content'")
    return [{"role": _ROLES[name], "content": _content(row, entry[name], number)} for name in paired]


def _content(row: Row, value: Any, number: int) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        return "\n".join(part["text"] for part in value if isinstance(part.get("text"), str))
    raise row.error(f"turn {number} should hold text, but holds {kind_of(value)}")


def openai_request(row: Row) -> Request | Skip:
    """Replays a request body, bare or from a batch file."""
    identifier = row.identifier("custom_id")
    if (body := row.optional("body")) is not None:
        url = str(row.optional("url") or "/completions").partition("?")[0]
        if not url.endswith(("/completions", "/responses")):
            return _OTHER_ROUTE
        if not isinstance(body, dict):
            raise row.error(f"'body' should be an object, but is {kind_of(body)}")
        row = replace(row, fields=body)
    prompt = row.required("messages", "prompt", "input")
    continues = row.optional("input") is not None and row.optional("previous_response_id", "conversation")
    if continues or isinstance(row.optional("prompt"), dict):
        return Skip("needs what a server has stored")
    if row.optional("messages") is not None:
        _check_list(row, "messages", "message", "role")
    elif row.optional("prompt") is None:
        if row.optional("encoding_format", "dimensions"):
            return _OTHER_ROUTE
        if not isinstance(prompt, str):
            _check_list(row, "input", "item", "role", "type")
    limit = row.limit("output_tokens", "max_output_tokens", "max_completion_tokens", "max_tokens")
    body = {name: value for name, value in row.fields.items() if name not in ("output_tokens", "background")}
    return Request(identifier, user_message(_text_of([row.optional("instructions"), prompt])), limit, body)


def _check_list(row: Row, name: str, noun: str, *keys: str) -> None:
    if not isinstance(entries := row.fields[name], list) or not entries:
        found = "empty" if entries == [] else kind_of(entries)
        raise row.error(f"{name!r} should be a list of {noun}s, but is {found}")
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict) or entry.keys().isdisjoint(keys):
            raise row.error(f"{noun} {number} should be an object with a {' or a '.join(map(repr, keys))}")


def _text_of(value: Any) -> str:
    """Images and token ids have none."""
    if isinstance(value, dict):
        value = [value.get(name) for name in ("text", "content", "output")]
    if isinstance(value, list):
        return "".join(map(_text_of, value))
    return value if isinstance(value, str) else ""


CONVERTERS: dict[str, Callable[[Row], Request | Skip]] = {
    "sharegpt": sharegpt_request,
    "mrcr": mrcr_request,
    "gsm8k": lambda row: _question(row.identifier("id"), row.text("question"), _END_WITH_NUMBER, 512),
    "math500": lambda row: _question(row.identifier("unique_id"), row.text("problem"), _SHOW_WORKING, 1024),
    "spec-bench": spec_bench_request,
    "openai": openai_request,
    TRACE: trace_request,
}
