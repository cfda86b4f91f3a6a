"""The part of a request's text that a drafter sees."""

from dataclasses import dataclass

from msgspec.structs import replace

from spectre.link.protocol import Sampling
from spectre.target.requests import Request


@dataclass(eq=False, slots=True)
class Window:
    """The drafter sees `tokens[:head] + tokens[head + skip:]`."""

    request: Request
    head: int = 0
    skip: int = 0
    limit: int = 0  # the request's length at which the drafter is full
    due: int = 0  # and past which its cut is looked at again

    @property
    def length(self) -> int:
        return len(self.request.tokens) - self.skip

    @property
    def sampling(self) -> Sampling | None:
        """The request's, in the positions that the drafter sees."""
        if (own := self.request.sampling) is None:
            return None
        start = max(min(own.reply_start, self.head), own.reply_start - self.skip)
        return replace(own, reply_start=start, offset=own.offset + self.skip)

    def view(self, start: int, count: int) -> list[int]:
        """Up to `count` tokens of the drafter's view, from `start`."""
        tokens, stop, head, skip = self.request.tokens, start + count, self.head, self.skip
        return tokens[start : min(stop, head)] + tokens[max(start, head) + skip : stop + skip]
