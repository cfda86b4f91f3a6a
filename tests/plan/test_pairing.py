import json

import pytest

from rigs.tiny_models import VOCAB_SIZE, build_tiny_model
from spectre.bench.endpoint import BenchError
from spectre.link.translation import FILLER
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


def assert_matched_by_text(pairing, size):
    """The target added `own` and `both`, and the drafter `both` and `theirs`."""
    assert pairing.to_drafter([7, size, size + 1, size + 50]) == [7, FILLER, size, FILLER]
    assert pairing.to_target([7, size, size + 1]) == [7, size + 1, size + 2]
    assert pairing.unmatched == ["own"]


def test_added_tokens_are_matched_in_the_files(tmp_path):
    servers = with_files(tmp_path / "a", ["own", "both"]), with_files(tmp_path / "b", ["both", "theirs"])
    assert_matched_by_text(pair_up(*servers), VOCAB_SIZE)


@pytest.mark.parametrize("id_limit", [None, WORDS + 2, 2048, 2049])
def test_added_tokens_are_matched_by_asking_servers_whose_files_are_elsewhere(id_limit):
    with MockPlainServer(added=["own", "both"]) as one, MockPlainServer(added=["both", "theirs"]) as other:
        one.id_limit = id_limit
        assert_matched_by_text(pair_up(*(Server.discover("--url", mock.url) for mock in (one, other))), WORDS)


def test_another_base_in_the_files_is_refused(tmp_path):
    with pytest.raises(BenchError, match="tokenizer mismatch"):
        pair_up(with_files(tmp_path / "a"), with_files(tmp_path / "b", variant=1))
