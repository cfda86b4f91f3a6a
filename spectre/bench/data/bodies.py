"""Turns OpenAI request bodies, bare or in a batch file, into requests that replay them."""

from dataclasses import replace
from typing import Any

from spectre.bench.data.row import Row, kind_of
from spectre.bench.data.workload import LIMIT_FIELDS, Request, Skip, user_message


def openai_request(row: Row) -> Request | Skip:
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
