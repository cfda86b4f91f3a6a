"""A target and a drafter with different tokenizers, joined in memory."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from spectre.link import protocol
from spectre.link.events import EventKind
from spectre.link.protocol import PAGE_TOKENS, Ask, Hello, Notice, Page, Reply, Sampling, Welcome
from spectre.link.vocabulary import Vocabulary
from spectre.settings import MODES
from spectre.sim.network import Wire
from spectre.target.report import diagnose
from tests.doubles.memory_fleet import SCOPE, ScriptedTarget, World
from tests.doubles.other_tokenizer import LACKED, LIMITS, OURS, THEIR_SIZE, THEIRS, add_drafter, add_target
from tests.doubles.toy_engine import VOCAB, reference
from tests.link.test_protocol import QUICK, asks

DECODER = protocol.Decoder(VOCAB)


def run(target, prompts, count=120, scope=None):
    """Returns each draft that was tested, with the tokens that its round committed. Replies are checked."""
    rounds, sample = [], target._sample

    def recording(proposal):
        samples = sample(proposal)
        rounds.extend(pair for pair in zip(proposal.drafts, samples, strict=True) if pair[0].tokens)
        return samples

    target._sample = recording
    target.generate(prompts, count, scope)
    target._sample = sample
    assert target.coordinator.totals.bad_messages == 0
    return rounds


def accepted(rounds):
    return sum(len(sampled) - 1 for _, sampled in rounds)


def assert_perfect(rounds, least=100):
    """Only a token that the drafter lacks ends a run early. A shift by one position would end any."""
    assert accepted(rounds) >= least and any(sampled[-1] in LACKED for _, sampled in rounds)
    for draft, sampled in rounds:
        assert draft.source != "remote" or len(sampled) > draft.trunk or sampled[-1] in LACKED


def sent(node, kind):
    return [message for message in map(DECODER.decode, node.sent) if isinstance(message, kind)]


def greeted(drafter, tokens=OURS.tokens):
    target = ScriptedTarget(drafter)
    hello = Hello(OURS.whole, 0, [], len(tokens))
    for message in (hello, Page(0, tokens), hello):
        target.say(message)
    target.answers()
    return target


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", range(3))
def test_a_right_drafter_is_wrong_only_about_tokens_that_it_lacks(mode, seed):
    world = World(seed)
    drafter = add_drafter(world)
    target = add_target(world, mode)
    assert_perfect(run(target, world.prompts(4)))
    assert (
        mode == "serial" or target.coordinator.totals.lookaheads > 1.5 * target.coordinator.totals.rollbacks
    )
    target.post(target.now, EventKind.DOWN, drafter.name)
    drafter.post(drafter.now, EventKind.DOWN, target.name)
    drafter.service.read()
    assert not (drafter.service.faults.bad_messages or drafter.engine.kv or drafter.engine.guides)


@pytest.mark.parametrize("mode", MODES)
def test_a_wrong_drafter_changes_nothing(mode):
    world = World()
    drafter = add_drafter(world, quality=0.0)
    assert accepted(run(add_target(world, mode), world.prompts(4))) < 5  # The filler is right now and then.
    assert any(reply.drafts for reply in sent(drafter, Reply))


@pytest.mark.parametrize("has_queue", [False, True])
def test_trees_are_accepted_off_their_trunks(has_queue):
    world = World()
    add_drafter(world, quality=0.6).interruptible = not has_queue
    target = add_target(world, "auto", trees=(16,))
    rounds = run(target, world.prompts(1), 400)
    assert sum(draft.path(own[:-1])[-1] > draft.trunk for draft, own in rounds if draft.parents) > 5
    assert any(ask.branches for ask in sent(target, Ask))


def test_it_looks_ahead_past_a_copy_with_tokens_that_it_lacks():
    target = greeted(add_drafter(World()))
    lacked = [*LACKED][:3]
    prompt, copy = [1, *lacked, 2], [lacked[0], 3, lacked[2]]
    target.ask([(1, 0, prompt, copy)])
    assert target.answers()[-1].drafts == [
        (1, 8, [t * (t not in LACKED) for t in reference(prompt + copy, 4)])
    ]
    target.ask([(1, 5, [*copy, 4], [])], depth=1)
    assert target.answers()[-1].drafts == [(1, 9, reference([*copy, 4], 1))]


def test_noise_and_penalties_keep_to_the_targets_positions():
    drafter = add_drafter(World())
    target, text, draw = greeted(drafter), [], random.Random(0)
    sampling = Sampling(0.5, 0, 1, reply_start=10, temperature=1.0, key=7, offset=1000)
    for round_ in range(1, 30):
        start = max(len(text) - draw.randrange(3), 1) if text else 0  # It may take tokens back.
        text[start:] = delta = [draw.randrange(VOCAB) for _ in range(draw.randint(1, 6))]
        target.say(Ask(round_, [(1, start, delta, [])], 1, sampling=[(1, sampling)] * (not start)))
        assert target.answers()[-1].drafts[0][1] == len(text)
        (own,), (sequence,) = (
            drafter.engine.samplings.values(),
            drafter.service.targets[1].held.sequences.values(),
        )
        assert sequence.committed + own.offset == len(text) + 1000
        assert own.reply_start == 10 + sum(LACKED.get(token, 0) for token in text[:10])
        assert (own.frequency, own.temperature, own.key) == (0.5, 1.0, 7)
    assert sequence.committed > len(text) + 10


@pytest.mark.parametrize("mode", ["ordinary", "auto"])
@pytest.mark.parametrize("length", [60, 200, 3000])
def test_a_text_is_cut_to_what_a_short_context_holds_of_its_pieces(mode, length):
    world = World()
    drafter = add_drafter(world, limits=LIMITS._replace(length=256))
    prompts = [[world.random.choice([*LACKED]) for _ in range(length)], *world.prompts(1, length)]
    assert_perfect(run(add_target(world, mode), prompts, 400), least=350)
    assert 0 < sum(len(notice.overlong) for notice in sent(drafter, Notice)) < 12
    assert drafter.service.faults.refused_sequences == 0


def test_a_compressed_prompt_and_one_that_travels_in_pieces_are_drafted_for():
    for length, settings in ((2000, {"context_keep": 0.1}), (protocol.MAX_FEED_TOKENS + 500, {})):
        world = World()
        add_drafter(world).engine.prefill_seconds = lambda tokens: 1e-4
        assert_perfect(run(add_target(world, **settings), world.prompts(1, length), 400))


def test_a_prefix_with_split_tokens_is_reused():
    world = World()
    drafter = add_drafter(world)
    target, (document,) = add_target(world), world.prompts(1, 500)
    for question in (1, 2):
        assert_perfect(run(target, [[*document, question]], 200, SCOPE))
    assert drafter.service.cache.reused_tokens > 500


@pytest.mark.parametrize("seed", range(4))
def test_a_bad_link_and_a_full_drafter_never_shift_a_draft(seed):
    world = World(seed, Wire(jitter=0.003, loss=0.3, duplication=0.3))
    drafter = add_drafter(world, limits=LIMITS._replace(tokens=800, length=800))
    target = add_target(world)
    target.idle(15)
    world.wire.loss = 0.05
    assert_perfect(run(target, world.prompts(6), 200))
    notices = sent(drafter, Notice)
    assert any(notice.missing for notice in notices) and any(notice.refused for notice in notices)


def test_one_drafter_serves_two_tokenizers_and_one_target_has_drafters_of_two():
    world = World()
    drafters = add_drafter(world), world.add_drafter(1.0, vocabulary=OURS)
    target = add_target(world)
    assert_perfect(run(target, world.prompts(4)))
    assert all(any(reply.drafts for reply in sent(drafter, Reply)) for drafter in drafters)
    # An equal tokenizer is neither sent nor translated.
    assert len(sent(target, Page)) == 1 and drafters[1].service.targets[target.name].translator is None
    reversed_ = greeted(drafters[0], OURS.tokens[::-1])
    reversed_.ask([(1, 0, [VOCAB - 1 - token for token in (1, 2, 3)], [])], depth=1)
    assert reversed_.answers()[-1].drafts == [(1, 3, [VOCAB - 1 - reference([1, 2, 3], 1)[0]])]
    assert_perfect(run(target, world.prompts(4)))


def test_a_large_vocabulary_travels_once_a_connection_in_small_frames_and_before_any_prompt():
    world, size = World(), 262_144
    add_drafter(world)
    world.vocab_size = size
    tokens = [*OURS.tokens, *(b"%d" % token for token in range(VOCAB, size))]
    target = add_target(world, vocabulary=Vocabulary(OURS.whole, tokens))
    assert_perfect(run(target, world.prompts(2), 200))
    target.idle(5)
    messages = list(map(DECODER.decode, target.sent))
    pages = [index for index, message in enumerate(messages) if isinstance(message, Page)]
    assert len(pages) == size // PAGE_TOKENS and max(map(len, target.sent)) < 4096
    assert not any(isinstance(message, Ask) for message in messages[: pages[-1]])


def test_a_flood_of_welcomes_gets_the_vocabulary_once_for_each_hello():
    world = World()
    drafter = add_drafter(world)
    target = add_target(world)
    drafter.paused = True
    target.idle(1)
    target.sent.clear()
    for _ in range(50):
        welcome = Welcome(THEIRS.whole, THEIR_SIZE, 999, wants=0)
        target.post(target.now, EventKind.MESSAGE, drafter.name, protocol.encode(welcome))
    target.coordinator.fleet.poll()
    assert len(sent(target, Page)) == 1 and not target.coordinator.fleet.usable
    drafter.paused = False
    target.idle(3)
    assert_perfect(run(target, world.prompts(4)))


@pytest.mark.parametrize(("shared", "is_refused"), [(0, True), (9, True), (10, False)])
def test_a_pair_that_shares_too_little_is_refused_on_both_sides_and_sees_no_token(shared, is_refused, caplog):
    world = World()
    add_drafter(world)
    texts = {bytes([128 + token]) + b"?" * (token >= shared): token for token in range(VOCAB)}
    target = add_target(world, vocabulary=Vocabulary.of(texts))
    run(target, world.prompts(1), 200)
    target.idle(5)
    assert (diagnose(target.coordinator) == "tokenizer mismatch") == is_refused == (not sent(target, Ask))
    assert sum("tokenizer differs" in record.message for record in caplog.records) == 2 * is_refused
    assert len(sent(target, Page)) == 1


def test_no_ask_is_served_before_the_vocabulary_is_whole():
    target = ScriptedTarget(add_drafter(World()))
    hello = Hello(OURS.whole, 0, [], VOCAB)
    for page, is_served in (
        (Page(0, OURS.tokens[:50]), False),
        (Page(51, [b"x"]), False),
        (Page(50, OURS.tokens[50:]), True),
    ):
        for message in (hello, page, hello):
            target.say(message)
        target.ask([(1, 0, [4], [])], depth=1)
        assert any(isinstance(answer, Reply) for answer in target.answers()) == is_served


def test_only_so_many_tokens_of_one_ask_are_split():
    target = greeted(add_drafter(World()))
    target.ask([(number, 0, [1] * protocol.MAX_FEED_TOKENS, []) for number in range(5)], depth=0)
    assert target.answers()[0].missing == [(3, 0), (4, 0)]


texts = st.lists(st.sampled_from([b"-", b"\x80", b"\x85", b"?", b"-" * 60]), max_size=4).map(b"".join)
hellos = st.builds(
    Hello, st.sampled_from([OURS.whole, "f" * 16]), st.just(0), st.just([0, 1]), st.integers(0, 3)
)
pages = st.builds(Page, st.integers(0, 3), st.lists(texts, max_size=3))


@QUICK
@given(
    st.lists(texts, min_size=5, max_size=40),
    st.lists(st.tuples(asks, st.integers(0, 6)), max_size=8),
    st.lists(hellos | pages, max_size=3),
)
def test_no_vocabulary_and_no_run_of_legal_asks_raises_or_leaves_either_embedding(lies, script, last):
    drafter = add_drafter(World(), limits=LIMITS._replace(length=128))
    drafter.engine._IN = drafter.engine._IN | {0: 0}  # the filler
    tokens = [*lies, *OURS.tokens[len(lies) : 80]]
    target = greeted(drafter, tokens)
    for round_, (ask, steps) in enumerate(script, 1):
        target.say(replace(ask, round=round_))
        for _ in range(steps):
            drafter.service.read()
            drafter.service.step()
    for message in last:
        target.say(message)
    drafts = [draft for answer in target.answers() if isinstance(answer, Reply) for draft in answer.drafts]
    assert all(token < len(tokens) for *_, guesses in drafts for token in guesses)
    target.disconnect()
    drafter.service.read()
    assert not (drafter.engine.rows or drafter.engine.kv or drafter.engine.guides)
