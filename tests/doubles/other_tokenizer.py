"""The toy model under two tokenizers. The drafter's numbers its tokens otherwise, and has to split some."""

from spectre.draft.engine import Limits
from spectre.link.vocabulary import Vocabulary
from spectre.settings import Settings
from spectre.sim.drafter import DrafterNode
from tests.doubles.memory_fleet import ToyTarget
from tests.doubles.toy_engine import VOCAB, ToyEngine, target_model

LIMITS = Limits(sequences=48, tokens=10**6, length=10**5, step_rows=64)
# The drafter spells each of these as one to three dashes and a last piece.
LACKED = {token: 1 + token % 3 for token in range(5, VOCAB, 7)}
OURS = Vocabulary.of({b"-" * LACKED.get(token, 0) + bytes([128 + token]): token for token in range(VOCAB)})
DASH, THEIR_SIZE = 3, 200
_OUT = [THEIR_SIZE - 1 - token for token in range(VOCAB)]
THEIRS = Vocabulary.of({b"-": DASH} | {bytes([128 + token]): own for token, own in enumerate(_OUT)})


class _Dash(int):
    """KV that the model passes over."""


class SplittingEngine(ToyEngine):
    """It fails on any id that the drafter's tokenizer lacks."""

    _IN = {own: token for token, own in enumerate(_OUT)} | {DASH: _Dash()}

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.guides, self.samplings = {}, {}

    def set_guide(self, number, guide):
        if guide is None:
            del self.guides[number]
        else:
            self.guides[number] = guide

    def set_sampling(self, row, sampling):
        assert sampling.guide in self.guides
        self.samplings[row] = sampling

    def _write(self, row, position, token, fills=False):
        super()._write(row, position, self._IN[token], fills)

    def _rank(self, row, position):
        slots = self.rows[row]
        whole = [
            slot for slot in slots[max(position - 40, 0) : position + 1] if type(self.kv[slot]) is not _Dash
        ]
        self.rows[row] = whole or slots
        ranked = super()._rank(row, max(len(whole) - 1, 0))
        self.rows[row] = slots
        return [_OUT[token] for token in ranked]


def add_drafter(world, quality=1.0, limits=LIMITS, vocabulary=THEIRS):
    def engine(node):
        return SplittingEngine(node, quality, 0.002, limits, 112, 2**22)

    return DrafterNode(world, engine, limits, vocabulary, THEIR_SIZE)


def add_target(world, mode="ordinary", vocabulary=OURS, trees=(), **settings):
    settings = Settings("target", mode=mode, **{"no_lookup": True} | settings)
    target = ToyTarget(world, settings, (1, 2, 4), target_model, lambda *_: 0.02, vocabulary=vocabulary)
    target.trees = lambda batch: trees
    return target
