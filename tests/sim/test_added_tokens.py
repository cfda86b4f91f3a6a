"""A target and a drafter whose tokenizers differ only in their added tokens, joined in memory."""

import pytest

from spectre.draft.engine import Limits
from spectre.link import protocol
from spectre.link.events import EventKind
from spectre.link.protocol import Ask, Hello, Reply, Welcome
from spectre.link.vocabulary import Vocabulary
from spectre.settings import MODES, Settings
from spectre.sim.drafter import DrafterNode
from spectre.sim.network import Wire
from spectre.target import fleet
from spectre.target.report import diagnose
from spectre.target.translation import FILLER, Translation
from tests.doubles.memory_fleet import ScriptedTarget, ToyTarget, World
from tests.doubles.toy_engine import VOCAB, ToyEngine, target_model

LIMITS = Limits(sequences=48, tokens=10**6, length=10**5, step_rows=64)
BASE = {f"w{token}": token for token in range(70)}
OURS = {f"<{token}>": token for token in range(len(BASE), VOCAB)}
# The same texts in another order. Some keep within the target's embedding, and some are beyond it.
THEIRS = {text: 180 - token for text, token in OURS.items()}
THEIR_SIZE = 120
DECODER = protocol.Decoder(THEIR_SIZE)


def vocabulary_with(added, base=BASE):
    return Vocabulary.of(base | added, added)


class RenumberedEngine(ToyEngine):
    """The toy model, with its added tokens at the ids of `THEIRS`. It fails on any other id."""

    OUT = {token: token for token in BASE.values()} | {OURS[text]: THEIRS[text] for text in OURS}
    IN = {their: own for own, their in OUT.items()}  # noqa: RUF012

    def _write(self, row, position, token, fills=False):
        super()._write(row, position, self.IN[token], fills)

    def _rank(self, row, position):
        return [self.OUT[token] for token in super()._rank(row, position)]


def add_drafter(world, quality=1.0, added=THEIRS, base=BASE):
    def engine(node):
        return RenumberedEngine(node, quality, 0.002, LIMITS, 112, 2**22)

    return DrafterNode(world, engine, LIMITS, vocabulary_with(added, base), THEIR_SIZE)


def add_target(world, mode="ordinary", vocabulary=None):
    settings, vocabulary = Settings("target", mode=mode, no_lookup=True), vocabulary or vocabulary_with(OURS)
    return ToyTarget(world, settings, (1, 2, 4), target_model, lambda *_: 0.02, vocabulary=vocabulary)


def run(world, target, count=150):
    """Returns the drafts that were tested, and those that were accepted. Every reply is checked."""
    tested, accepted, sample = [], [], target._sample

    def recording(proposal):
        samples = sample(proposal)
        for draft, sampled in zip(proposal.drafts, samples, strict=True):
            tested.extend(draft.tokens)
            accepted.append(sampled[:-1])
        return samples

    target._sample = recording
    target.generate(world.prompts(4), count)
    assert all(0 <= token < VOCAB for token in tested)
    return tested, accepted


def across_added(accepted):
    """How many accepted runs went on past an added token."""
    return sum(any(token >= len(BASE) for token in tokens[:-1]) for tokens in accepted)


def sent(node, kind):
    return [message for message in map(DECODER.decode, node.sent) if isinstance(message, kind)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("quality", "least", "most"), [(1.0, 1.0, 1.0), (0.8, 0.4, 0.9)])
def test_drafts_are_accepted_across_added_tokens(mode, quality, least, most):
    world = World()
    drafter = add_drafter(world, quality)
    target = add_target(world, mode)
    tested, accepted = run(world, target)
    assert least <= sum(map(len, accepted)) / len(tested) <= most
    assert across_added(accepted) > 10
    assert target.coordinator.totals.bad_messages == drafter.service.faults.bad_messages == 0


@pytest.mark.parametrize("mode", MODES)
def test_a_wrong_drafter_changes_nothing(mode):
    world = World()
    drafter = add_drafter(world, quality=0.0)
    target = add_target(world, mode)
    assert not any(run(world, target)[1])
    assert any(reply.drafts for reply in sent(drafter, Reply))
    assert target.coordinator.totals.bad_messages == 0


def test_tokens_that_one_side_lacks_cost_only_guesses():
    world = World()
    lacked = list(OURS)[::5]
    drafter = add_drafter(world, added={text + "!" * (text in lacked): t for text, t in THEIRS.items()})
    target = add_target(world)
    tested, accepted = run(world, target)
    assert across_added(accepted) > 10
    unmatched = {THEIRS[text] for text in lacked}
    assert unmatched & {t for reply in sent(drafter, Reply) for *_, tokens in reply.drafts for t in tokens}
    assert unmatched.isdisjoint(t for ask in sent(target, Ask) for e in ask.entries for t in e[2] + e[3])
    assert {OURS[text] for text in lacked}.isdisjoint(tested)
    assert target.coordinator.totals.bad_messages == 0


def test_ids_are_matched_by_text_filled_in_and_cut():
    # The embedding has 14 rows: 10 for the base, 3 for added tokens and 1 of padding.
    ours = {"<same>": 10, "<moved>": 11, "<ours>": 12, "<no row>": 14}
    theirs = {"<same>": 10, "<theirs>": 13, "<moved>": 20, "<no row>": 21}
    translation = Translation(ours, 14, Welcome("0" * 16, 30, 99, added=theirs))
    assert translation.outward([5, 10, 11, 12, 13]) == [5, 10, 20, FILLER, FILLER]
    chains = [[5, 10, 20], *([5, lacked, 6] for lacked in (11, 12, 13, 21, 29)), [13, 5], []]
    reply = translation.inward(Reply(1, [(1, 0, chain) for chain in chains]))
    assert [tokens for *_, tokens in reply.drafts] == [[5, 10, 11], *[[5]] * 5, [FILLER], []]


def test_a_drafter_that_lies_about_its_added_tokens_costs_only_speed():
    world = World()
    drafter = add_drafter(world)
    drafter.service._added = dict(zip(OURS, [*range(20), *range(2**31 - 7, 2**31)], strict=True))
    target = add_target(world)
    tested, accepted = run(world, target)
    assert 0 < sum(map(len, accepted)) < len(tested)
    assert drafter.service.faults.bad_messages == 0


def test_added_tokens_travel_once_a_connection():
    world = World()
    drafter = add_drafter(world)
    target = add_target(world)
    for connections in (1, 2):
        target.idle(5)
        welcomes = sent(drafter, Welcome)
        assert len(welcomes) > 3 * connections
        assert [welcome.added for welcome in welcomes if welcome.added] == [THEIRS] * connections
        assert across_added(run(world, target)[1])
        target.post(target.now, EventKind.UP, drafter.name)


@pytest.mark.parametrize("seed", range(3))
def test_a_link_that_loses_and_repeats_frames_only_delays_the_pairing(seed):
    world = World(seed, Wire(jitter=0.003, loss=0.3, duplication=0.3))
    add_drafter(world)
    target = add_target(world)
    target.idle(10)
    world.wire.loss = 0.02
    assert across_added(run(world, target)[1])


def test_one_fleet_holds_drafters_with_and_without_other_added_tokens():
    world = World()
    drafters = add_drafter(world), world.add_drafter(1.0, vocabulary=vocabulary_with(OURS))
    target = add_target(world)
    tested, accepted = run(world, target)
    assert sum(map(len, accepted)) == len(tested) > 0
    assert all(any(reply.drafts for reply in sent(drafter, Reply)) for drafter in drafters)
    # An equal tokenizer is neither sent nor translated.
    assert not any(welcome.added for welcome in sent(drafters[1], Welcome))
    assert target.coordinator.fleet.drafters[drafters[1].name].translation is None


def test_a_flood_of_welcomes_builds_one_table(monkeypatch):
    world = World()
    drafter = add_drafter(world)
    target, built = add_target(world), []
    monkeypatch.setattr(fleet, "Translation", lambda *args: built.append(args) or Translation(*args))
    drafter.paused = True
    target.idle(1)
    for number in range(50):
        welcome = Welcome(f"{number:016}", THEIR_SIZE, 999, base=vocabulary_with(OURS).base, added=THEIRS)
        target.post(target.now, EventKind.MESSAGE, drafter.name, protocol.encode(welcome))
    target.coordinator.fleet.poll()
    assert len(built) == 1
    drafter.paused = False
    target.idle(3)
    assert across_added(run(world, target)[1])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(BASE, BASE | {"w0": 1, "w1": 0}), (BASE, dict(list(BASE.items())[:-1])), ({}, {})],
    ids=["other ids", "a token fewer", "no base"],
)
def test_another_base_is_refused_on_both_sides_and_sees_no_token(ours, theirs, caplog):
    world = World()
    drafter = add_drafter(world, base=theirs)
    target = add_target(world, vocabulary=vocabulary_with(OURS, ours))
    run(world, target)
    assert diagnose(target.coordinator) == "tokenizer mismatch"
    assert not sent(target, Ask) and not any(welcome.added for welcome in sent(drafter, Welcome))
    assert sum("tokenizer differs" in record.message for record in caplog.records) == 2


def test_a_target_that_states_no_base_gets_no_drafts_in_ids_that_it_cannot_read():
    drafter = add_drafter(World())
    target = ScriptedTarget(drafter)
    for base, is_served in ((None, False), (vocabulary_with(OURS).base, True)):
        target.say(Hello(vocabulary_with(OURS).whole, target.round, [], base))
        target.ask([(1, 0, [5], [])], depth=1)
        assert any(isinstance(answer, Reply) for answer in target.answers()) == is_served
