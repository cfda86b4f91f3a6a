"""One request as the target's policy sees it, and the part of it that a drafter sees."""

from __future__ import annotations

from typing import TYPE_CHECKING

from spectre.settings import MAX_WIDTH

if TYPE_CHECKING:
    from spectre.target.drafter import Drafter

# A drafter holds the drafts under test and a look-ahead beyond the committed tokens.
DRAFT_HEADROOM = 3 * MAX_WIDTH
SHORTEST_CONTEXT = DRAFT_HEADROOM + 16
_SHORTEST_CUT = 128

NO_DRAFTS: list[int] = []


class Sequence:
    """`tokens` holds committed tokens only. The drafter sees `tokens[:head] + tokens[head + skip:]`.

    `excuse` is why a request gets no drafts. What is not traffic, such as warm-up, bears on no verdict.
    """

    __slots__ = (
        "candidate",
        "drafter",
        "excuse",
        "head",
        "is_traffic",
        "limit",
        "max_length",
        "number",
        "prompt_length",
        "ready",
        "retry_round",
        "sent",
        "skip",
        "tokens",
        "turned_away",
    )

    def __init__(
        self, tokens: list[int], max_new_tokens: int, excuse: str | None = None, is_traffic: bool = True
    ) -> None:
        self.tokens = tokens
        self.excuse = excuse
        self.is_traffic = is_traffic
        self.turned_away: str | None = None  # why there was no room for it, until a drafter takes it
        self.prompt_length = len(tokens)
        self.max_length = len(tokens) + max_new_tokens
        self.candidate = NO_DRAFTS
        self.retry_round = 0
        # The rest describes its placement on a drafter, which gets a fresh number each time.
        self.drafter: Drafter | None = None
        self.number = 0
        self.ready = False
        self.sent = 0
        self.head = 0
        self.skip = 0
        self.limit = 0

    @property
    def missed(self) -> int:
        """Tokens that the drafter was not sent, beyond the one that any round adds."""
        return max(len(self.tokens) - self.skip - self.sent - 1, 0)

    def drafts_for(self, width: int) -> list[int]:
        remaining = self.max_length - len(self.tokens)
        if remaining < width:
            # Under overlap, a sequence that has all its tokens can be in one more batch.
            return self.candidate[: max(remaining - 1, 0)]
        return self.candidate if len(self.candidate) < width else self.candidate[: width - 1]

    def cut(self, keep: float, drafter_length: int) -> None:
        """Chooses the drafter's view: the ends of the prompt, and never more than the drafter can hold."""
        kept = min(self.prompt_length, max(round(self.prompt_length * keep), _SHORTEST_CUT))
        self.head, self.skip = kept // 2, self.prompt_length - kept
        room = drafter_length - DRAFT_HEADROOM
        if len(self.tokens) - self.skip > room:
            # A quarter stays free, so that the next cut is far off.
            kept = room * 3 // 4
            self.head, self.skip = min(self.head, kept // 2), len(self.tokens) - kept
        self.limit = room + self.skip

    def view(self, start: int, count: int) -> list[int]:
        """Up to `count` tokens of the drafter's view, from `start`."""
        stop, head, skip = start + count, self.head, self.skip
        if start >= head:
            return self.tokens[start + skip : stop + skip]
        return self.tokens[start : min(stop, head)] + self.tokens[head + skip : stop + skip]
