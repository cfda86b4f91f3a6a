import json

import pytest
from rich.console import Console

from rigs.tiny_models import VOCAB_SIZE, build_tiny_model
from spectre.bench.progress import SweepProgress
from spectre.link.translation import FILLER
from spectre.plan import recording
from spectre.plan.pairing import pair_up
from spectre.plan.server import Server
from tests.doubles.mock_plain_server import WORDS, MockPlainServer
from tests.plan.rig import described


def with_files(folder, added=(), variant=0):
    path = build_tiny_model(folder, seed=1, tokenizer_variant=variant) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    plain = tokenizer["added_tokens"][0] | {"special": False}
    tokenizer["added_tokens"] += [
        plain | {"id": VOCAB_SIZE + n, "content": text} for n, text in enumerate(added)
    ]
    path.write_text(json.dumps(tokenizer))
    return described(str(folder))


def discovered(*mocks):
    return [Server.discover("--url", mock.url) for mock in mocks]


def assert_matched_by_text(pairing, size):
    """The target added `own` and `both`, and the drafter `both` and `theirs`."""
    assert pairing.to_drafter([7, size + 1, size + 50]) == ([7, size, FILLER], [1, 2, 3])
    assert pairing.to_target([7, size]) == [7, size + 1]


def test_tokens_are_matched_in_the_files(tmp_path):
    servers = with_files(tmp_path / "a", ["own", "both"]), with_files(tmp_path / "b", ["both", "theirs"])
    assert_matched_by_text(pair_up(*servers), VOCAB_SIZE)


@pytest.mark.parametrize("id_limit", [None, WORDS + 2, 2048, 2049])
def test_tokens_are_matched_by_asking_servers_whose_files_are_elsewhere(id_limit):
    with MockPlainServer(added=["own", "both"]) as one, MockPlainServer(added=["both", "theirs"]) as other:
        one.id_limit = id_limit
        assert_matched_by_text(pair_up(*discovered(one, other)), WORDS)


def test_a_servers_tokens_keep_their_spaces_and_their_parts_of_characters():
    with (
        MockPlainServer(added=["a", " a", "\ufffd", "\ufffd"]) as one,
        MockPlainServer(added=[" a", "a", "\ufffd", "\ufffd"]) as other,
    ):
        pieces, _ = pair_up(*discovered(one, other)).to_drafter(list(range(WORDS, WORDS + 4)))
    assert [piece - WORDS for piece in pieces] == [1, 0, 2, 3]


def test_a_drafter_with_another_tokenizer_guesses_at_the_start_of_each_of_the_targets_tokens():
    with MockPlainServer(added=["ab", "a"]) as one, MockPlainServer(wrong_every=10**6) as other:
        other.texts = ["z", "a", "b", *other.texts[:WORDS], "w50!"]
        other.texts[3 + 51] = "w50?"
        target, drafter = discovered(one, other)
        answer = recording.Answer([5, WORDS], [6, WORDS, 7, 50], 3)
        with SweepProgress(Console(quiet=True), 1) as progress:
            (found,) = recording.score(drafter, pair_up(target, drafter), [answer], progress)
    assert found.seen == other.bodies("/generate")[0]["input_ids"] == [8, 1, 2, 9, 1, 2, 10, 53]
    assert [guesses[0] for guesses in found.guesses] == [6, WORDS + 1, 7, 50]
    # Its second choice, "w50?", is a guess at the same token as its first.
    assert [chances[0] for chances in found.chances] == pytest.approx([0.9, 0.9, 0.9, 0.99])


def test_a_drafter_sees_only_the_ends_of_a_prompt_that_it_cannot_hold():
    with MockPlainServer(context=160, wrong_every=10**6) as mock:
        (drafter,) = discovered(mock)
        answer = recording.Answer(list(range(1, 290)), [7, 8, 9], 2)
        with SweepProgress(Console(quiet=True), 1) as progress:
            (found,) = recording.score(drafter, pair_up(drafter, drafter), [answer], progress)
    assert len(found.seen) <= drafter.draft_room and found.ranks == [0, 0, 0]
    assert (found.seen[0], found.seen[-4:]) == (1, [289, 7, 8, 9])
