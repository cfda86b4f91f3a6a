"""Frames as release 3d0a501 reads them, with none of today's protocol code."""

import base64
import json
from pathlib import Path

import jsonschema
from msgspec import msgpack

RECORDED = Path(__file__).with_name("3d0a501")


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text())


_SCHEMA = recorded("schema")
# JSON takes 1.0 for an integer, and that release does not.
_TYPES = jsonschema.Draft202012Validator.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int)
_Validator = jsonschema.validators.extend(jsonschema.Draft202012Validator, type_checker=_TYPES)
_KINDS = {kind["properties"]["type"]["enum"][0]: kind for kind in _SCHEMA["messages"]["$defs"].values()}


def frame_of(text):
    return base64.b64decode(text)


def write(message):
    return bytes([_SCHEMA["version"]]) + msgpack.encode(message)


def read(frame):
    """Fails where the release would drop the frame. Like it, fills in defaults and ignores newer keys."""
    assert frame[0] == _SCHEMA["version"], "another version"
    assert len(frame) <= _SCHEMA["max_frame_bytes"], "too large"
    message = msgpack.decode(frame[1:])
    assert message["type"] in _KINDS, "an unknown type"
    kind = _KINDS[message["type"]]
    _Validator(kind).validate(message)
    return {key: message.get(key, field.get("default")) for key, field in kind["properties"].items()}


class Sequences:
    """What a drafter knows from a target's messages, by the rules in docs/protocol.md."""

    def __init__(self):
        self.committed = {}

    def take_hello(self, hello):
        self.committed = {n: tokens for n, tokens in self.committed.items() if n in hello["sequences"]}

    def take_ask(self, ask):
        """Returns the tokens to continue for each sequence, and the `missing` that the rest are due."""
        for number in ask["closed"]:
            self.committed.pop(number, None)
        contexts, missing = {}, []
        for number, start, new, tested in ask["entries"]:
            held = self.committed.get(number, [])
            if start > len(held):
                missing.append([number, len(held)])
            else:
                self.committed[number] = held[:start] + new
                contexts[number] = held[:start] + new + tested
        return contexts, missing
