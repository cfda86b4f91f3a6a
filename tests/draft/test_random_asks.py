"""Random asks from several targets to a small, perfect drafter."""

import random

import pytest

from spectre.link.protocol import Reply
from tests.doubles.memory_fleet import scripted
from tests.doubles.related_asks import RelatedAsks, assert_right_kv
from tests.doubles.toy_engine import VOCAB, reference


def continuation(draw, path):
    """Right tokens, of which the last may be wrong."""
    tokens = reference(path, draw.randint(0, 4))
    return [*tokens[:-1], draw.randrange(VOCAB)] if tokens and draw.random() < 0.3 else tokens


def ask_at_random(draw, target, texts):
    """Returns the tokens that each sequence's drafts must follow."""
    entries, paths = [], {}
    for number in draw.sample(range(4), draw.randint(0, 3)):
        text = texts.setdefault(number, [draw.randrange(VOCAB)])
        start = draw.choice([0, len(text)])
        text += continuation(draw, text)
        tested = continuation(draw, text)
        entries.append((number, start, text[start:], tested))
        paths[number] = text + tested
    closed = [number for number in list(texts) if number not in paths and draw.random() < 0.2]
    for number in closed:
        del texts[number]
    growth = draw.choice([{}, {"least": 1, "seconds": 0.007}])
    target.ask(entries, draw.choice([0, 1, 3, 6]), draw.choice([1, 2, 8]), closed, **growth)
    return paths


def count_right_drafts(reply, paths):
    chains = set()
    for number, position, tokens in reply.drafts:
        guess = tokens[:1] if number in chains else []
        assert guess or position == len(paths[number])
        assert tokens == guess + reference(paths[number][:position] + guess, len(tokens) - len(guess))
        chains.add(number)
    return len(reply.drafts)


@pytest.mark.parametrize("is_recurrent", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_every_draft_is_right_and_every_slot_counted(seed, is_recurrent):
    draw, tokens = random.Random(seed), (320, 4096)[seed % 2]
    limits = {"step_rows": (4, 16, 64)[seed % 3], "page": (1, 16)[seed // 6], "is_recurrent": is_recurrent}
    drafter, *targets = scripted(3, sequences=8, tokens=tokens, rows=20, **limits)
    drafter.interruptible = seed % 4 < 2
    service, texts, asked, checked = drafter.service, {target: {} for target in targets}, {}, 0
    for _ in range(250):
        target = draw.choice(targets)
        paths = ask_at_random(draw, target, texts[target])
        asked[target, target.round] = paths
        for _ in range(draw.randint(0, 4)):
            service.read()
            service.step()
            assert service.cache.tokens_held == len(drafter.engine.kv) <= tokens
            if draw.random() < 0.03:
                service.give_way()
    for target in targets:
        for reply in target.answers():
            if isinstance(reply, Reply):
                checked += count_right_drafts(reply, asked[target, reply.round])
        target.disconnect()
    service.read()
    assert checked > 20
    assert not drafter.engine.rows and not service.cache.tokens_held


@pytest.mark.parametrize("seed", range(24))
def test_sequences_that_share_blocks_have_their_own_kv_and_every_slot_is_counted(seed):
    draw, tokens = random.Random(seed), (480, 1024, 8192)[seed % 3]
    drafter, *targets = scripted(
        2, sequences=8, tokens=tokens, slots=2048, chunk=(24, 64)[seed % 2], page=(1, 16)[seed // 12], rows=20
    )
    service, cache, askers = drafter.service, drafter.service.cache, [RelatedAsks(draw, t) for t in targets]
    for _ in range(300):
        draw.choice(askers).ask()
        for _ in range(draw.randint(0, 5)):
            service.read()
            service.step()
            assert cache.tokens_held + cache.idle_tokens == len(drafter.engine.kv) <= tokens
            in_rows = {slot for row in drafter.engine.rows.values() for slot in row}
            assert cache.tokens_held == len(in_rows) + len(drafter.engine.branch_slots)
            assert_right_kv(service, drafter.engine.context)
            if draw.random() < 0.02:
                service.give_way()
    for target in targets:
        target.answers()
        assert not service.targets[target.name].prefilling.tokens
        target.disconnect()
    service.read()
    assert cache.reused_tokens > 500
    assert not (drafter.engine.kv or cache.tokens_held or cache.idle_tokens)
