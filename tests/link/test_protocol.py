"""The decoder accepts what the protocol allows, and raises only RemoteError for anything else."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import msgpack, structs

from spectre.link import protocol
from spectre.link.events import EventKind
from spectre.link.protocol import Ask, Decoder, Hello, Notice, Page, RemoteError, Reply, VersionError, Welcome
from spectre.link.vocabulary import Vocabulary
from spectre.settings import MAX_BATCH_SIZE, MAX_WIDTH, RELEASE
from tests.doubles.memory_fleet import SCOPE, World
from tests.doubles.mock_drafter import frame
from tests.doubles.toy_engine import VOCAB

QUICK = settings(derandomize=True, max_examples=400, deadline=None, database=None)
DECODER = Decoder(VOCAB)
EXAMPLES = [
    Hello("0" * 16, 3, [1, 2], 300, 1, "0.2.0"),
    Page(256, [b"a", b"", b"\xff"]),
    Welcome("0" * 16, VOCAB, 4096, 0.5, 0.25, True, 64, [30010], 256, "0.2.0"),
    Ask(
        7,
        [(1, 0, [5, 6, 7], [8])],
        4,
        2,
        [9],
        [(1, SCOPE)],
        lengths=[(1, 99)],
        ahead=True,
        branches=[(1, [3], b"\0")],
    ),
    Reply(
        7, [(1, 4, [1, 2, 3, 4])], [(1, 4, 0.01)], 2, chances=[bytes([255, 128, 1, 0])], parents=[bytes(4)]
    ),
    Notice([1], [2], [3], [(4, 0)], [5], 2.5, [(6, 700)]),
]


@pytest.mark.parametrize("message", EXAMPLES, ids=lambda message: type(message).__name__)
def test_a_message_survives_the_wire_and_no_truncation_of_it_does(message):
    encoded = protocol.encode(message)
    assert structs.astuple(DECODER.decode(encoded)) == structs.astuple(message)
    for length in range(len(encoded)):
        with pytest.raises(RemoteError):
            DECODER.decode(encoded[:length])


def test_frames_stay_readable_with_fields_added_but_not_in_another_version():
    message = DECODER.decode(frame("ask", round=1, entries=[[1, 0, [5], []]], later_field=1))
    assert (message.round, message.entries, message.depth) == (1, [(1, 0, [5], [])], 0)
    with pytest.raises(VersionError):
        DECODER.decode(b"\x01" + frame("ask", round=1, entries=[])[1:])


@pytest.mark.parametrize("scope", [b"", SCOPE[1:], SCOPE + b"s", 7, None])
def test_a_scope_has_one_size(scope):
    assert DECODER.decode(frame("ask", round=1, entries=[], scopes=[[1, SCOPE]])).scopes == [(1, SCOPE)]
    with pytest.raises(RemoteError):
        DECODER.decode(frame("ask", round=1, entries=[], scopes=[[1, scope]]))


@pytest.mark.parametrize("chances", [[0.5], 7, None, [bytes(65)]], ids=["list", "int", "nil", "long"])
def test_chances_are_optional_and_a_bounded_number_of_bytes(chances):
    assert DECODER.decode(frame("reply", round=1, drafts=[])).chances == []
    with pytest.raises(RemoteError):
        DECODER.decode(frame("reply", round=1, drafts=[], chances=chances))


@pytest.mark.parametrize(
    ("release", "named"), [("3.1.0rc1", "3.1.0rc1"), (None, None), ("1\nERROR forged", None), (7, None)]
)
def test_another_version_is_reported_with_both_releases(release, named):
    with pytest.raises(VersionError) as caught:
        DECODER.decode(b"\x03" + frame("greeting", release=release)[1:])
    peer = f" (SPECTRE {named})" if named else ""
    assert str(caught.value) == f"protocol version 3{peer}, where this side speaks 2 (SPECTRE {RELEASE})"
    assert caught.value.release == named


@pytest.mark.parametrize(
    "fields",
    [
        {"first": -1},
        {"first": protocol.MAX_VOCABULARY + 1},
        {"tokens": [1]},
        {"tokens": [bytes(protocol.MAX_TOKEN_BYTES + 1)]},
        {"tokens": [b"a"] * (protocol.PAGE_TOKENS + 1)},
    ],
    ids=["negative", "huge", "number", "long", "many"],
)
def test_a_page_of_tokens_is_bounded(fields):
    page = {
        "first": protocol.MAX_VOCABULARY,
        "tokens": [bytes(protocol.MAX_TOKEN_BYTES)] * protocol.PAGE_TOKENS,
    }
    assert DECODER.decode(frame("page", **page)) == Page(**page)
    with pytest.raises(RemoteError):
        DECODER.decode(frame("page", **page | fields))


@pytest.mark.parametrize(("sequences", "tokens"), [(MAX_BATCH_SIZE, MAX_WIDTH), (protocol.MAX_TREES, 64)])
def test_the_largest_reply_fits_a_frame(sequences, tokens):
    big, count = 2**53 - 1, sequences + protocol.MAX_BRANCHES
    each = [bytes(tokens)] * count
    reply = Reply(big, [(big, big, [2**31 - 2] * tokens)] * count, chances=each, parents=each)
    assert Decoder(2**31 - 1).decode(protocol.encode(reply)).chances == reply.chances


def test_the_largest_ask_fits_a_frame():
    big, token = 2**53 - 1, 2**31 - 2
    entries = [(big, big, [token] * 20, [token] * MAX_WIDTH)] * (MAX_BATCH_SIZE - 1)
    entries.append((big, 0, [token] * protocol.MAX_FEED_TOKENS, []))
    scopes = [(big, SCOPE)] * MAX_BATCH_SIZE
    opening = [(big, protocol.Sampling(0.1, 0.1, 1.1, big))] * MAX_BATCH_SIZE, [(big, big)] * MAX_BATCH_SIZE
    encoded = protocol.encode(Ask(big, entries, MAX_WIDTH, 1, [big] * MAX_BATCH_SIZE, scopes, *opening))
    assert len(Decoder(2**31 - 1).decode(encoded).entries) == MAX_BATCH_SIZE


@pytest.mark.parametrize(
    "payload",
    [b"\x02\xdd\xff\xff\xff\xff", b"\x02\x82\xa4type\xa3ask\xa1x" + b"\x91" * 100_000, b"\x02" * 2**22],
    ids=["claims 4e9 items", "deep nesting", "oversized"],
)
def test_absurd_frames_are_refused(payload):
    with pytest.raises(RemoteError):
        DECODER.decode(payload)


@QUICK
@given(st.sampled_from(EXAMPLES), st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), max_size=4))
def test_damaged_frames_never_yield_a_token_out_of_range(message, damage):
    payload = bytearray(protocol.encode(message))
    for position, byte in damage:
        payload[position % len(payload)] = byte
    with contextlib.suppress(RemoteError):
        decoded = DECODER.decode(bytes(payload))
        rows = getattr(decoded, "entries", []) + getattr(decoded, "drafts", [])
        assert all(0 <= token < VOCAB for row in rows for tokens in row[2:] for token in tokens)


small = st.integers(0, 6) | st.integers(0, 130) | st.just(2**53 - 1)
numbers = st.lists(small, max_size=4)
tokens = st.lists(st.integers(0, VOCAB - 1), max_size=MAX_WIDTH)
columns = st.lists(st.integers(0, 6), max_size=MAX_WIDTH).map(bytes)
asks = st.builds(
    Ask,
    st.just(0),
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3) | small, tokens, tokens), max_size=4),
    st.integers(0, MAX_WIDTH),
    st.integers(0, 32),
    numbers,
    least=st.integers(0, MAX_WIDTH),
    seconds=st.floats(0, 0.01),
    ahead=st.booleans(),
    nodes=st.integers(0, 63),
    floor=st.floats(0, 1),
    branches=st.lists(st.tuples(st.integers(0, 3), tokens, columns), max_size=2),
    lengths=st.lists(st.tuples(st.integers(0, 3), small), max_size=4),
)


@QUICK
@given(st.lists(st.tuples(asks, st.integers(0, 6)), max_size=12), st.booleans())
def test_no_run_of_legal_asks_raises_in_a_drafter_or_leaks(script, has_queue):
    world = World()
    drafter = world.add_drafter()
    drafter.interruptible = not has_queue
    target = world.add_target("hybrid")
    for round_, (ask, steps) in enumerate(script, 1):
        drafter.post(
            drafter.now, EventKind.MESSAGE, target.name, protocol.encode(structs.replace(ask, round=round_))
        )
        for _ in range(steps):
            drafter.service.read()
            drafter.service.step()
    drafter.post(drafter.now, EventKind.DOWN, target.name)
    drafter.service.read()
    assert not drafter.engine.rows and not drafter.engine.kv


timings = st.lists(st.tuples(st.integers(1, 2**30), st.integers(1, 9), st.floats(5e-324, 3600)), max_size=2)
pairs = st.lists(st.tuples(small, small), max_size=2)
answers = (
    st.builds(
        Reply,
        small,
        st.lists(st.tuples(small, small, tokens), max_size=4),
        timings,
        st.integers(1, 32),
        chances=st.lists(st.binary(max_size=8), max_size=4),
        parents=st.lists(columns, max_size=4),
    )
    | st.builds(Notice, numbers, numbers, numbers, pairs, overlong=pairs)
    | st.builds(
        Welcome,
        st.just("0123456789abcdef"),
        st.integers(1, 200),
        st.integers(1, 200),
        wants=st.none() | st.integers(0, 9),
    )
)


@settings(QUICK, max_examples=150)
@given(st.sampled_from(["serial", "hybrid", "auto"]), st.lists(answers, max_size=12), st.booleans())
def test_no_run_of_legal_answers_raises_in_a_target_or_changes_a_token(mode, script, is_ragged):
    world = World()
    drafter = world.add_drafter()
    target = world.add_target(mode, is_ragged=is_ragged, trees=(16,))
    for index, answer in enumerate(script):
        target.post(
            target.now + 0.05 + 0.02 * index, EventKind.MESSAGE, drafter.name, protocol.encode(answer)
        )
    assert target.generate(world.prompts(3, 5), 40) > 0


def test_the_fingerprint_depends_on_tokens_and_ids_alone():
    whole = Vocabulary.of({"a": 0, "b": 1}).whole
    assert Vocabulary.of({"b": 1, "a": 0}).whole == whole != Vocabulary.of({"a": 1, "b": 0}).whole
    assert msgpack.decode(protocol.encode(EXAMPLES[0])[1:])["type"] == "hello"
