"""The extension's index against a naive search, and what it learns of its own guesses."""

import random

import pytest

from spectre._lookup import Matcher, Text

LONGEST, DEPTH, BUDGET, ENDLESS = 32, 7, 10**6, 10**9


def length_before(tokens, place):
    most = min(place, LONGEST)
    return next((n for n in range(most) if tokens[place - 1 - n] != tokens[-1 - n]), most)


def continuation(tokens, place, count):
    tokens = list(tokens)
    for offset in range(count):
        tokens.append(tokens[place + offset])
    return tokens[-count:]


def draft(matcher, text, depth=DEPTH):
    matcher.scan([text], depth, BUDGET)
    return next((tokens for _, tokens, _ in matcher.draft([text], depth, 0.0)), [])


def distinct(count, start=100):
    return list(range(start, start + count))


def grow(tokens, draw, vocabulary):
    """By noise or by a piece of its own past, as a round would."""
    count = draw.randint(1, 16)
    if tokens and draw.random() < 0.4:
        tokens += continuation(tokens, draw.randrange(len(tokens)), count)
    else:
        tokens += [draw.randrange(vocabulary) for _ in range(draw.randint(1, count))]


@pytest.mark.parametrize("vocabulary", [1, 2, 5, 40, 150_000])
def test_it_finds_what_a_naive_search_does(vocabulary):
    draw, exact = random.Random(vocabulary), 0
    for _ in range(25):
        matcher, tokens = Matcher(), []
        text = Text(tokens, ENDLESS)
        for _ in range(30):
            grow(tokens, draw, vocabulary)
            drafts, (place, length) = draft(matcher, text), text.match
            lengths = [length_before(tokens, other) for other in range(len(tokens))]
            assert length == lengths[place]
            assert drafts == (continuation(tokens, place, DEPTH) if length else [])
            # It tries only the latest places that share a key, so a crowded key may hide a longer match.
            key = max((size for size in (1, 2, 4, 8) if size <= max(lengths)), default=0)
            is_crowded = sum(other >= key for other in lengths) > 12
            assert key <= length <= max(lengths) if is_crowded else length == max(lengths)
            exact += length == max(lengths)
    assert exact > 0.9 * 25 * 30


def test_the_latest_of_equal_matches_is_taken():
    assert draft(Matcher(), Text([1, 2, 3, 9, 1, 2, 4, 8, 1, 2], ENDLESS), 2) == [4, 8]


@pytest.mark.parametrize("edit", [[7, 5], [7, 8, 9, 7, 5], [5]], ids=["replaced", "added", "dropped"])
def test_a_copy_resumes_past_an_edit_on_one_common_token(edit):
    source = [*distinct(20), 6, 5, *distinct(20, 200), 5, 3, 5, 4]
    matcher, tokens = Matcher(), source + source[:20]
    text = Text(tokens, ENDLESS)
    assert draft(matcher, text, 2) == [6, 5]
    tokens += edit
    assert draft(matcher, text, 3) == [200, 201, 202]


def test_no_draft_passes_the_end_of_the_reply():
    tokens = distinct(30) + distinct(10)
    assert [len(draft(Matcher(), Text(tokens, 40 + left))) for left in (0, 1, 2, 5, 99)] == [0, 0, 1, 4, 7]


def test_a_text_knows_nothing_of_another():
    matcher, texts = Matcher(), [Text(distinct(50), ENDLESS), None, Text(distinct(20), ENDLESS)]
    assert matcher.scan(texts, DEPTH, BUDGET) == [0.0] * (DEPTH + 1)
    assert matcher.draft(texts, DEPTH, 0.0) == []


def test_long_prompts_share_a_budget_and_keep_no_running_request_waiting():
    draw = random.Random(0)
    prompt = [draw.randrange(500) for _ in range(100_000)]
    running = distinct(30)
    matcher, texts = Matcher(), [Text(t, ENDLESS) for t in (prompt + prompt[70:80], list(prompt), running)]
    for scans in range(1, 11):
        running.append(99 + scans)
        matcher.scan(texts, DEPTH, 10_000)
        assert [text.indexed for text in texts] == [10_000 * scans, 0, len(running)]
        assert [text.match for text in texts] == [(0, 0), (0, 0), (scans, scans)]
    assert draft(matcher, texts[0]) == prompt[80:87]


def test_a_reply_that_outgrows_its_index_is_still_found():
    matcher, tokens = Matcher(), [1]
    text = Text(tokens, ENDLESS)
    for start in range(100, 30_100, 10):
        tokens += distinct(10, start)
        matcher.scan([text], DEPTH, BUDGET)
    tokens += distinct(2, 150)
    assert draft(matcher, text) == distinct(DEPTH, 152)


@pytest.mark.parametrize("chance", [0.1, 0.9])
def test_confidence_becomes_the_share_of_such_matches_that_held(chance):
    draw, matcher = random.Random(0), Matcher()
    for _ in range(400):
        tokens = [1, 2, 3, 4, 1, 2]
        text = Text(tokens, ENDLESS)
        confidence = matcher.scan([text], 1, BUDGET)[1]
        tokens.append(3 if draw.random() < chance else 9)
        matcher.scan([text], 1, BUDGET)
    assert confidence == pytest.approx(chance, abs=0.06)


def test_what_is_no_token_is_an_error():
    with pytest.raises(TypeError):
        Matcher().scan([Text([1, "2"], ENDLESS)], DEPTH, BUDGET)
