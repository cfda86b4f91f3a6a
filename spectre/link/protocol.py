"""The messages between a target and a drafter, and their limits. docs/protocol.md is the reference."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Annotated, Any, Union

import msgspec
from msgspec import Meta

from spectre.settings import MAX_BATCH_SIZE, MAX_TREE_WIDTH, MAX_WIDTH, RELEASE

VERSION = 2
MAX_FRAME_BYTES = 2 * 2**20
MAX_REPLICAS = 63
MAX_VOCABULARY = 2**20  # tokens, of a target whose drafter has another tokenizer
MAX_TOKEN_BYTES = 256
PAGE_TOKENS = 256  # A drafter takes in a page in a millisecond or two.
MAX_FEED_TOKENS = 65536  # A longer prompt travels in pieces, one a round.
# A drafter holds the drafts under test and a look-ahead beyond the committed tokens.
DRAFT_HEADROOM = 3 * MAX_WIDTH
MAX_ROWS = 256  # that an ask wants in a draft step
MAX_BRANCHES = 1024  # drafts in a reply, beyond one for each sequence
MAX_TREES = 64  # under test at once
MAX_TIMINGS = 64
MAX_ASK_SECONDS = 2
SCOPE_BYTES = 16
MAX_BUSY_SECONDS = 60
MAX_TEMPERATURE = 100

_VERSION_BYTE = bytes([VERSION])

_Number = Annotated[int, Meta(ge=0, lt=2**53)]
_Size = Annotated[int, Meta(ge=1, lt=2**31)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Seconds = Annotated[float, Meta(gt=0, le=3600)]
_Fingerprint = Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]
_Release = Annotated[str, Meta(pattern=r"\A[0-9][0-9a-z.+]{0,31}\Z")]
_TokenCount = Annotated[int, Meta(ge=0, le=MAX_VOCABULARY)]
_Scope = Annotated[bytes, Meta(min_length=SCOPE_BYTES, max_length=SCOPE_BYTES)]
_Numbers = Annotated[list[_Number], Meta(max_length=MAX_BATCH_SIZE)]
_Depth = Annotated[int, Meta(ge=0, le=MAX_WIDTH)]
_Bytes = Annotated[bytes, Meta(max_length=MAX_TREE_WIDTH)]
_BytesOfDrafts = Annotated[list[_Bytes], Meta(max_length=MAX_BATCH_SIZE + MAX_BRANCHES)]

# (sequence, start, committed tokens from start on, the chain under test)
Entry = tuple[int, int, list[int], list[int]]
# (sequence, the other tokens of a tree under test, the column of each one's parent)
Branches = tuple[int, list[int], bytes]
# (sequence, position of the first token, tokens)
Draft = tuple[int, int, list[int]]


class RemoteError(Exception):
    """The peer sent something unusable. The message never quotes it."""


class VersionError(RemoteError):
    """The peer speaks another version of the protocol."""

    def __init__(self, version: int, release: str | None) -> None:
        peer = f"protocol version {version}" + (f" (SPECTRE {release})" if release else "")
        super().__init__(f"{peer}, where this side speaks {VERSION} (SPECTRE {RELEASE})")
        self.release = release


class _AnyGreeting(msgspec.Struct):
    """What the `Hello` and the `Welcome` of every later version keep."""

    release: _Release | None = None


class Sampling(msgspec.Struct, frozen=True, array_like=True):
    """How the target chooses a sequence's tokens. The penalties count those from `reply_start` on."""

    frequency: Annotated[float, Meta(ge=-2, le=2)]
    presence: Annotated[float, Meta(ge=-2, le=2)]
    repetition: Annotated[float, Meta(gt=0, le=2)]
    reply_start: _Number
    # At a temperature, the noise for the token after position p comes from `key` and p + `offset`.
    temperature: Annotated[float, Meta(ge=0, le=MAX_TEMPERATURE)] = 0.0
    key: _Number = 0
    offset: _Number = 0


class Hello(msgspec.Struct, frozen=True, tag="hello"):
    """Target to drafter, once a second: the handshake, the breaker's probe, and the cure for a lost close."""

    tokenizer: _Fingerprint
    round: _Number
    sequences: _Numbers
    tokens: _TokenCount = 0  # in its vocabulary, which it will send to a drafter that wants it
    flushes: _Number = 0  # When this rises, the drafter frees the idle KV of this target's prompts.
    release: _Release | None = None


class Page(msgspec.Struct, frozen=True, tag="page"):
    """Target to drafter: the bytes of its tokens, from that id on."""

    first: _TokenCount
    tokens: Annotated[list[Annotated[bytes, Meta(max_length=MAX_TOKEN_BYTES)]], Meta(max_length=PAGE_TOKENS)]


class Welcome(msgspec.Struct, frozen=True, tag="welcome"):
    """Drafter to target: the answer to a Hello, and unasked when `leaving` changes."""

    tokenizer: _Fingerprint  # the target's own, if the drafter has that or can translate it
    vocab_size: _Size
    max_length: _Size
    occupancy: _Share = 0.0
    native_load: _Share = 0.0
    leaving: bool = False
    step_rows: _Size = MAX_ROWS  # It splits a larger step.
    # The link ports of the server's other replicas, on the same host.
    replicas: Annotated[list[Annotated[int, Meta(gt=0, lt=65536)]], Meta(max_length=MAX_REPLICAS)] = []
    wants: _TokenCount | None = None  # the first of the target's tokens that it lacks the bytes of
    release: _Release | None = None


class Ask(msgspec.Struct, frozen=True, tag="ask", omit_defaults=True):
    """Target to drafter. With depth 0 it only feeds and closes sequences, and gets no Reply."""

    round: _Number
    entries: list[Entry]
    depth: _Depth = 0  # of a draft, at most
    rows: Annotated[int, Meta(ge=0, le=MAX_ROWS)] = 0  # A step may be filled up to so many with likely nodes.
    closed: _Numbers = []
    # (sequence, scope) for entries that start at 0. Only sequences of one scope share KV.
    scopes: Annotated[list[tuple[_Number, _Scope]], Meta(max_length=MAX_BATCH_SIZE)] = []
    # (sequence, sampling), for the same entries
    sampling: Annotated[list[tuple[_Number, Sampling]], Meta(max_length=MAX_BATCH_SIZE)] = []
    # (sequence, tokens that it needs room for), for the same entries. One with no tokens only reserves it.
    lengths: Annotated[list[tuple[_Number, _Number]], Meta(max_length=MAX_BATCH_SIZE)] = []
    least: _Depth = 0  # the depth that each sequence's first draft must have, if that is less than `depth`
    seconds: Annotated[float, Meta(ge=0, le=MAX_ASK_SECONDS)] = 0.0  # of steps, for which trees go on growing
    ahead: bool = False  # A verify is running, so each draft begins with a guess at its last token.
    nodes: Annotated[int, Meta(ge=0, lt=MAX_TREE_WIDTH)] = 0  # Drafts may be trees of so many tokens.
    floor: _Share = 0.0  # A token that is less likely to be accepted will not be verified.
    branches: list[Branches] = []


class Reply(msgspec.Struct, frozen=True, tag="reply"):
    """Drafter to target: one for each Ask with a depth, empty if a newer Ask superseded it."""

    round: _Number
    drafts: list[Draft]
    # (rows, steps, seconds) for each run of equal draft steps
    timings: Annotated[list[tuple[_Size, _Size, _Seconds]], Meta(max_length=MAX_TIMINGS)] = []
    fanout: _Size = 1  # the rows for each sequence in its largest step
    superseded: bool = False
    shared: bool = False  # The drafter has requests of its own just now.
    # These have an item for each draft, or none, and that a byte for each token.
    chances: _BytesOfDrafts = []  # that the token passes after its parent, in 255ths, or 0 if unknown
    parents: _BytesOfDrafts = []


class Notice(msgspec.Struct, frozen=True, tag="notice"):
    """Drafter to target: sequences whose standing changed, or a slow forward that begins."""

    ready: _Numbers = []
    prefilling: _Numbers = []
    refused: _Numbers = []
    # (sequence, tokens held): send the rest again
    missing: Annotated[list[tuple[_Number, _Number]], Meta(max_length=MAX_BATCH_SIZE)] = []
    reserved: _Numbers = []  # There is room: send the tokens.
    busy: Annotated[float, Meta(ge=0, le=MAX_BUSY_SECONDS)] = 0.0  # seconds in which it will answer nothing
    # (sequence, the `max_length` for its text): with its tokens split it was too long, and was closed
    overlong: Annotated[list[tuple[_Number, _Number]], Meta(max_length=MAX_BATCH_SIZE)] = []


Message = Hello | Page | Welcome | Ask | Reply | Notice

_encoder = msgspec.msgpack.Encoder()


def encode(message: Message) -> bytes:
    return _VERSION_BYTE + _encoder.encode(message)


class Decoder:
    """Decodes frames for one model. Token ids are range-checked here, so none can reach an embedding."""

    def __init__(self, vocab_size: int) -> None:
        token = Annotated[int, Meta(ge=0, lt=vocab_size)]
        chain, tree = _bounded(token, MAX_WIDTH), _bounded(token, MAX_TREE_WIDTH)
        entries = _bounded(tuple[_Number, _Number, _bounded(token, MAX_FEED_TOKENS), chain], MAX_BATCH_SIZE)  # type: ignore[misc,valid-type]
        drafts = _bounded(tuple[_Number, _Number, tree], MAX_BATCH_SIZE + MAX_BRANCHES)  # type: ignore[valid-type]
        branches = _bounded(tuple[_Number, tree, _Bytes], MAX_TREES)  # type: ignore[valid-type]
        ask = msgspec.defstruct(
            "Ask", [("entries", entries), ("branches", branches, [])], bases=(Ask,), tag="ask"
        )
        reply = msgspec.defstruct("Reply", [("drafts", drafts)], bases=(Reply,), tag="reply")
        self._decoder = msgspec.msgpack.Decoder(Union[Hello, Page, Welcome, Notice, ask, reply])  # noqa: UP007

    def decode(self, frame: bytes) -> Message:
        if not 1 < len(frame) <= MAX_FRAME_BYTES:
            raise RemoteError("a frame of impossible size")
        if frame[0] != VERSION:
            raise VersionError(frame[0], _release_in(frame))
        try:
            return self._decoder.decode(memoryview(frame)[1:])
        except (ValueError, RecursionError, msgspec.MsgspecError):
            raise RemoteError("a malformed frame") from None


def _release_in(frame: bytes) -> str | None:
    try:
        return msgspec.msgpack.decode(memoryview(frame)[1:], type=_AnyGreeting).release
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return None


def _bounded(item: Any, length: int) -> Any:
    return Annotated[list[item], Meta(max_length=length)]


def fingerprint(tokens: Sequence[bytes]) -> str:
    """Identifies a tokenizer by its tokens and their ids, so padding of the embedding does not count."""
    return hashlib.sha256(_encoder.encode(tokens)).hexdigest()[:16]
