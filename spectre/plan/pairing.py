"""Whether two servers' tokenizers pair up, and how their added tokens correspond."""

import re
from dataclasses import dataclass

from tokenizers import Tokenizer

from spectre.bench.endpoint import BenchError
from spectre.bench.prompt_limit import model_file
from spectre.link.translation import FILLER
from spectre.plan.server import Server

_IDS_A_CALL = 2048  # A server decodes them on its event loop, so its users wait that long.
_MOST_IDS = 2**20
# SGLang 1.0 refuses ids that the model lacks, and gives their limit only in that refusal.
_ID_LIMIT = re.compile(r"valid range is \[0, (\d+)\)")
_MARKER = re.compile(r"<\S{3,}>|\[[A-Z_/]{3,}\]")  # such as <think>, which is added but not special
_Tokens = tuple[dict[str, int], dict[str, int]]  # all of them, and the added ones


@dataclass(frozen=True)
class Pairing:
    """Ids that the tables lack mean the same on both sides."""

    outward: dict[int, int]
    inward: dict[int, int]
    target_size: int
    unmatched: list[str]  # the target's added tokens that the drafter lacks

    def to_drafter(self, tokens: list[int]) -> list[int]:
        """Past the tokenizer's ids are only padding and images."""
        return [self.outward.get(token, token) if token < self.target_size else FILLER for token in tokens]

    def to_target(self, tokens: list[int]) -> list[int]:
        return [self.inward.get(token, token) for token in tokens]


def pair_up(target: Server, drafter: Server) -> Pairing:
    """By their files if this machine has both, and otherwise by what each server decodes."""
    files = [_from_file(server) for server in (target, drafter)]
    own, theirs = (files[0], files[1]) if files[0] and files[1] else map(_from_server, (target, drafter))
    bases = [
        {text: token for text, token in each.items() if text not in added} for each, added in (own, theirs)
    ]
    if bases[0] != bases[1]:
        raise BenchError(
            f"tokenizer mismatch: {target.name} and {drafter.name} have different base vocabularies, so one "
            "cannot draft for the other; choose a drafter from the target's family"
        )
    (tokens, added), (_, their_added) = own, theirs
    shared = {token: their_added[text] for text, token in added.items() if text in their_added}
    ids, size = (*added.values(), *their_added.values()), max(tokens.values()) + 1
    return Pairing(
        dict.fromkeys(ids, FILLER) | shared,
        dict.fromkeys(ids, size) | {their: token for token, their in shared.items()},
        size,
        [text for text in added if text not in their_added],
    )


def _from_file(server: Server) -> _Tokens | None:
    if not (path := model_file(server.tokenizer, "tokenizer.json")):
        return None
    tokenizer = Tokenizer.from_file(str(path))
    added = {entry.content: token for token, entry in tokenizer.get_added_tokens_decoder().items()}
    return tokenizer.get_vocab(), added


def _from_server(server: Server) -> _Tokens:
    """A server does not say which are added. Those that are special or look like markers are taken to be."""
    tokens: dict[str, int] = {}
    added: dict[str, int] = {}
    for first in range(0, _MOST_IDS, _IDS_A_CALL):
        ids = range(first, first + _IDS_A_CALL)
        shown = _decode(server, ids, skips_special=False)
        if not any(shown):
            break
        for token, text, plain in zip(ids, shown, _decode(server, ids, skips_special=True), strict=False):
            if text != plain or _MARKER.fullmatch(text):
                tokens[text] = added[text] = token
            elif text:  # Parts of characters all decode alike, so the id keeps them apart.
                tokens[f"{token} {text}"] = token
    if not tokens:
        raise server.error(f"{server.endpoint.url} decodes no token; start it with its model's tokenizer")
    return tokens, added


def _decode(server: Server, ids: range, skips_special: bool) -> list[str]:
    body = {"tokens": [[token] for token in ids], "skip_special_tokens": skips_special}
    try:
        return server.endpoint.call("/detokenize", body)["text"] if ids else []
    except BenchError as error:
        if (limit := _ID_LIMIT.search(str(error))) and int(limit[1]) < ids.stop:
            return _decode(server, range(ids.start, int(limit[1])), skips_special)
        raise server.error(f"{error}; run this on a machine that has both models' tokenizer.json") from None
