"""Tokens of two tokenizers, matched by their bytes."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from rigs.tiny_models import build_tiny_model
from rigs.tiny_tokenizers import OWN_SPECIAL_TOKENS, build_sentencepiece_model, sentencepiece_tokenizer
from spectre.link.translation import FILLER, MOST_PIECES, Speller, Translation
from spectre.link.vocabulary import Vocabulary
from tests.link.test_protocol import QUICK

TEXT = "the rain in 你好，世界\n\tمرحبا بالعالم 🙂 é<|im_end|>"


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    models = {
        "bytes": build_tiny_model(folder / "bytes", seed=1),
        "other bytes": build_tiny_model(folder / "other", seed=1, tokenizer_variant=1),
        "pieces": build_sentencepiece_model(folder / "pieces", seed=1),
        "scripts": build_sentencepiece_model(folder / "scripts", seed=1),
    }
    # As in Llama 2, every byte has a fallback, even one that is also an ordinary token.
    fallbacks = [f"<0x{byte:02X}>" for byte in range(256)]
    words = [*"▁thera你好مر🙂é", "你好", "مر", "▁t", "he"]
    tokenizer = sentencepiece_tokenizer([*OWN_SPECIAL_TOKENS, *fallbacks, *words])
    (models["scripts"] / "tokenizer.json").write_text(json.dumps(tokenizer))
    return {name: AutoTokenizer.from_pretrained(path) for name, path in models.items()}


@pytest.mark.parametrize("names", [*itertools.permutations(["bytes", "other bytes", "pieces", "scripts"], 2)])
def test_the_drafter_reads_the_targets_text_and_its_guesses_begin_with_the_same(tokenizers, names):
    target, drafter = map(tokenizers.get, names)
    ours, theirs = map(Vocabulary.of_tokenizer, (target, drafter))
    translation, tokens = Translation.between(ours, theirs), target.encode(TEXT)
    pieces, ends = translation.to_drafter(tokens, is_start=True)
    assert translation.shares_enough and drafter.decode(pieces) == TEXT
    for token, start, end in zip(tokens, [0, *ends], ends, strict=False):
        assert b"".join(theirs.tokens[piece] for piece in pieces[start:end]) == ours.tokens[token]
        assert (end - start == 1) == (ours.tokens[token] in theirs.tokens)
    guesses = drafter.encode(TEXT)
    for guess, token in zip(guesses, translation.to_target(guesses), strict=True):
        assert theirs.tokens[guess].startswith(ours.tokens[token]) and ours.tokens[token]
        assert (theirs.tokens[guess] == ours.tokens[token]) == (theirs.tokens[guess] in ours.tokens)


def test_a_text_begins_as_the_drafters_own_do(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(build_sentencepiece_model(tmp_path, seed=1))
    assert Vocabulary.of_tokenizer(tokenizer).start is None
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    a = tokenizer.convert_tokens_to_ids("a")
    translation = Translation.between(Vocabulary.of({"a": 0, "<s>": 1}), Vocabulary.of_tokenizer(tokenizer))
    assert translation.to_drafter([0, 0], is_start=True) == ([1, a, a], [2, 3])
    assert translation.to_drafter([1, 0], is_start=True) == ([1, a], [1, 2])
    assert translation.to_drafter([0]) == ([a], [1])


def test_added_tokens_are_matched_by_their_text_or_split():
    base = {"Ġ": 0, "<": 1, "a": 2, ">": 3}
    ours, theirs = {"<moved>": 4, "<a a>": 5, "é": 6}, {"<theirs>": 4, "é": 5, "<moved>": 7}
    translation = Translation.between(Vocabulary.of(base | ours, ours), Vocabulary.of(base | theirs, theirs))
    assert translation.to_drafter([2, 4, 5, 6, 7]) == ([2, 7, 1, 2, 0, 2, 3, 5, FILLER], [1, 2, 7, 8, 9])
    assert translation.to_target([2, 7, 5, 4, 6, 99]) == [2, 4, 6, 1, FILLER, FILLER]
    assert translation.heads.tolist() == [0, 1, 2, 3, 1, 5, -1, 7]


texts = st.lists(st.sampled_from([b"a", b"b", b"\xff", b"a" * 50]), max_size=5).map(b"".join)


@QUICK
@given(
    st.lists(texts, max_size=12),
    st.lists(texts, min_size=1, max_size=12),
    st.integers(1, 12),
    st.integers(0, 14),
)
def test_any_two_vocabularies_give_ids_within_both_embeddings(ours, theirs, rows, start):
    translation = Translation(Speller(Vocabulary("", theirs, start), rows), len(ours))
    for text in ours:
        translation.add([text])
    pieces, ends = translation.to_drafter(range(20), is_start=True)
    assert all(0 <= piece < rows for piece in pieces)
    assert all(0 < end - start <= MOST_PIECES for start, end in itertools.pairwise(ends))
    shared = set(ours) & set(theirs[:rows]) - {b""}
    for text, token in zip(theirs[:rows], translation.to_target(range(20)), strict=False):
        head = max(filter(text.startswith, shared), key=len, default=None)
        assert token == (ours.index(head) if head else FILLER)
