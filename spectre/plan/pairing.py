"""How two servers' tokens correspond, as a target and its drafter would find."""

import re
from typing import NamedTuple

from tokenizers import Tokenizer

from spectre.bench.endpoint import BenchError
from spectre.bench.prompt_limit import model_file
from spectre.link.translation import FILLER, Translation
from spectre.link.vocabulary import Vocabulary
from spectre.plan.server import Server

_IDS_A_CALL = 2048  # A server decodes them on its event loop, so its users wait that long.
_MOST_IDS = 2**20
# SGLang 1.0 refuses ids that the model lacks, and gives their limit only in that refusal.
_ID_LIMIT = re.compile(r"valid range is \[0, (\d+)\)")


class Pairing(NamedTuple):
    size: int  # of the target's tokenizer. Past it are only padding and images.
    translation: Translation | None  # Equal tokenizers need none.

    def to_drafter(self, tokens: list[int]) -> tuple[list[int], list[int]]:
        """A whole text's pieces, and how many there are up to the end of each token."""
        if self.translation:
            return self.translation.to_drafter(tokens, is_start=True)
        return [token if token < self.size else FILLER for token in tokens], list(range(1, len(tokens) + 1))

    def to_target(self, tokens: list[int]) -> list[int]:
        return self.translation.to_target(tokens) if self.translation else tokens


def pair_up(target: Server, drafter: Server) -> Pairing:
    """By their files if this machine has both, and otherwise by what each server decodes."""
    files = [_from_file(server) for server in (target, drafter)]
    own, theirs = (files[0], files[1]) if files[0] and files[1] else map(_from_server, (target, drafter))
    translation = None if own.whole == theirs.whole else Translation.between(own, theirs)
    if translation and not translation.shares_enough:
        raise BenchError(
            f"tokenizer mismatch: {target.name} and {drafter.name} share only {translation.share:.0%} of "
            "their tokens, too few for drafts; choose another drafter"
        )
    return Pairing(len(own.tokens), translation)


def _from_file(server: Server) -> Vocabulary | None:
    if not (path := model_file(server.tokenizer, "tokenizer.json")):
        return None
    tokenizer = Tokenizer.from_file(str(path))
    added = {entry.content: token for token, entry in tokenizer.get_added_tokens_decoder().items()}
    text = tokenizer.encode("a")
    start = text.ids[0] if text.special_tokens_mask[:1] == [1] else None
    return Vocabulary.of(tokenizer.get_vocab(), added, start)


def _from_server(server: Server) -> Vocabulary:
    """Each token is decoded after another, since some tokenizers drop a text's first space."""
    tokens: dict[bytes, int] = {}
    (opening,) = _decode(server, [[FILLER]])
    for first in range(0, _MOST_IDS, _IDS_A_CALL):
        shown = _decode(server, [[FILLER, token] for token in range(first, first + _IDS_A_CALL)])
        if not any(texts := [text.removeprefix(opening) for text in shown]):
            break
        for token, text in enumerate(texts, first):
            # Parts of characters all decode alike, so they are matched by their ids.
            key = b"\xff%d" % token if "\ufffd" in text else text.encode(errors="replace")
            tokens |= {key: token} if key and key not in tokens else {}
    if not tokens:
        raise server.error(f"{server.endpoint.url} decodes no token; start it with its model's tokenizer")
    return Vocabulary.of(tokens)


def _decode(server: Server, texts: list[list[int]]) -> list[str]:
    body = {"tokens": texts, "skip_special_tokens": False}
    try:
        return server.endpoint.call("/detokenize", body)["text"] if texts else []
    except BenchError as error:
        if (limit := _ID_LIMIT.search(str(error))) and int(limit[1]) <= texts[-1][-1]:
            return _decode(server, [text for text in texts if text[-1] < int(limit[1])])
        raise server.error(f"{error}; run this on a machine that has both models' tokenizer.json") from None
