"""Turns the rows of each data set, LongBench aside, into requests."""

import json
from dataclasses import replace
from typing import Any

from spectre.bench.data.row import Row, kind_of
from spectre.bench.data.workload import LIMIT_FIELDS, Messages, Request, Skip, user_message

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_TOOL_ROLES = ("tool", "function", "function_call", "observation")
_BYTES_PER_TOKEN = 4
_SHAREGPT_MIN_TOKENS = 16
_SHAREGPT_MAX_TOKENS = 1024
_SHAREGPT_UNANSWERED_TOKENS = 256
_MRCR_MIN_TOKENS = 64
_MRCR_UNANSWERED_TOKENS = 1024
_GSM8K_INSTRUCTION = "\n\nWork through the problem, then write the final number on a line of its own."
_MATH500_INSTRUCTION = "\n\nShow your working, then give the result inside \\boxed{}."


def gsm8k_request(row: Row) -> Request | Skip:
    return _question_request(row.identifier("id"), row.text("question"), _GSM8K_INSTRUCTION, 512)


def math500_request(row: Row) -> Request | Skip:
    return _question_request(row.identifier("unique_id"), row.text("problem"), _MATH500_INSTRUCTION, 1024)


def spec_bench_request(row: Row) -> Request | Skip:
    """Sends the first turn only: a second would depend on each system's own reply."""
    turns = row.required("turns")
    if not isinstance(turns, list) or not all(isinstance(turn, str) for turn in turns):
        raise row.error("'turns' should be a list of strings")
    return _question_request(row.identifier("question_id"), turns[0] if turns else "", "", 1024)


def _question_request(identifier: str, question: str, instruction: str, max_tokens: int) -> Request | Skip:
    if not question.strip():
        return Skip("empty prompt")
    return Request(identifier, user_message(question + instruction), max_tokens)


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
    max_tokens = _SHAREGPT_UNANSWERED_TOKENS
    if reply is not None:
        max_tokens = min(max(_estimate_tokens(reply), _SHAREGPT_MIN_TOKENS), _SHAREGPT_MAX_TOKENS)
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
        return Request("", turns, _MRCR_UNANSWERED_TOKENS)
    # Half as much again, so that a rough estimate does not cut a correct copy short.
    return Request("", turns, max(_estimate_tokens(row.text("answer")) * 3 // 2, _MRCR_MIN_TOKENS))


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
        url = str(row.optional("url") or "/completions")
        if not url.partition("?")[0].endswith("/completions"):
            return Skip("not a completion request")
        if not isinstance(body, dict):
            raise row.error(f"'body' should be an object, but is {kind_of(body)}")
        row = replace(row, fields=body)
    prompt = row.required("messages", "prompt")
    if row.optional("messages") is not None:
        _check_messages(row, prompt)
        prompt = [message.get("content") for message in prompt]
    return Request(identifier, user_message(_text_of(prompt)), _limit(row), row.fields)


def _check_messages(row: Row, messages: Any) -> None:
    if not isinstance(messages, list) or not messages:
        found = "empty" if messages == [] else kind_of(messages)
        raise row.error(f"'messages' should be a list of messages, but is {found}")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or "role" not in message:
            raise row.error(f"message {number} should be an object with a 'role'")


def _limit(row: Row) -> int | None:
    limit = row.optional(*LIMIT_FIELDS)
    if limit is not None and not (type(limit) in (int, float) and limit >= 1 and limit % 1 == 0):
        raise row.error(f"its output limit should be a positive whole number, but is {limit!r}")
    return limit and int(limit)


def _text_of(value: Any) -> str:
    """Images and token ids have none."""
    if isinstance(value, list):
        return "".join(map(_text_of, value))
    if isinstance(value, dict):
        return _text_of(value.get("text"))
    return value if isinstance(value, str) else ""
