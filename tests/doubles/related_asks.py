"""Random asks whose texts share prefixes, and the check that every sequence has the KV of its own tokens."""

from tests.doubles.memory_fleet import OTHER, SCOPE, VOCAB

SCOPES = (SCOPE, SCOPE, SCOPE, OTHER, None)


class RelatedAsks:
    """Reserves, opens, rewrites, closes and flushes one target's sequences, heedless of the answers."""

    def __init__(self, draw, target, longest=200):
        self._draw, self._target, self._longest = draw, target, longest
        self._texts, self._past = {}, [self._tokens(longest // 2)]

    def ask(self):
        draw, texts = self._draw, self._texts
        if draw.random() < 0.03:
            self._target.hello(texts, flushes=self._target.round)
        if draw.random() < 0.15 and (number := draw.randrange(5)) not in texts:
            lengths = [(number, draw.randint(1, self._longest))]
            self._target.ask([(number, 0, [], [])], depth=0, scope=SCOPES.__getitem__, lengths=lengths)
        closed = [number for number in texts if draw.random() < 0.15]
        self._past = [*self._past, *map(texts.pop, closed)][-4:]
        entries = [self._entry(number) for number in draw.sample(range(5), draw.randint(0, 4))]
        shape = draw.choice([0, 0, 1, 4]), draw.choice([1, 4])
        self._target.ask(entries, *shape, closed, scope=SCOPES.__getitem__)

    def _entry(self, number):
        draw, old = self._draw, self._texts.get(number, [])
        if old and len(old) < self._longest - 45 and draw.random() < 0.7:
            start = len(old) if draw.random() < 0.8 else draw.randint(0, len(old))
            text = old[:start] + self._tokens(draw.choice([0, 1, 5, 45]))
        else:
            like = draw.choice([*self._past, *self._texts.values()])
            start, kept = 0, draw.choice([len(like), len(like), 64, draw.randint(0, len(like))])
            text = (like[:kept] + self._tokens(draw.choice([0, 1, 40])))[: self._longest]
        self._texts[number] = text
        return number, start, text[start:], self._tokens(draw.randint(0, 3))

    def _tokens(self, count):
        return self._draw.choices(range(VOCAB), k=count)


def assert_right_kv(service, context):
    """`context(row, length)` gives the tokens whose KV a row has."""
    owners = {}
    for target in service.targets.values():
        for sequence in target.held.sequences.values():
            known = min(sequence.computed, sequence.committed)
            assert context(sequence.row, known) == sequence.tokens[:known]
            assert sequence.computed >= sequence.shared or sequence.number in target.prefilling.waiting
            for block in sequence.blocks:
                assert owners.setdefault(block, (target, sequence.scope)) == (target, sequence.scope)
