"""Token ids to and from a drafter whose tokenizer differs from the target's in its added tokens."""

from collections.abc import Mapping

from msgspec import structs

from spectre.link.protocol import Reply, Welcome

FILLER = 0  # stands for a token that the other side lacks, which costs at most wrong guesses


class Translation:
    """Added tokens are matched by their text. Every other id means the same on both sides."""

    def __init__(self, added: Mapping[str, int], vocab_size: int, welcome: Welcome) -> None:
        self.tokenizer, self._vocab_size = welcome.tokenizer, vocab_size
        theirs = welcome.added
        shared = [(token, theirs[text]) for text, token in added.items() if text in theirs]
        # An id that either side has added means something else on the other, unless their texts match.
        ids = (*added.values(), *theirs.values())
        self._outward = dict.fromkeys(ids, FILLER) | dict(shared)
        self._inward = dict.fromkeys(ids, vocab_size) | {their: own for own, their in shared}

    def outward(self, tokens: list[int]) -> list[int]:
        return _mapped(tokens, self._outward)

    def inward(self, reply: Reply) -> Reply:
        """Every id of the result is within the target's embedding, whatever the drafter claimed."""
        drafts = [(n, at, self._cut(_mapped(tokens, self._inward))) for n, at, tokens in reply.drafts]
        return structs.replace(reply, drafts=drafts)

    def _cut(self, tokens: list[int]) -> list[int]:
        for index, token in enumerate(tokens):
            if token >= self._vocab_size:
                # An empty draft would count as no answer, and the policy must learn that this one was wrong.
                return tokens[:index] or [FILLER]
        return tokens


def _mapped(tokens: list[int], table: dict[int, int]) -> list[int]:
    return tokens if table.keys().isdisjoint(tokens) else list(map(table.get, tokens, tokens))
