"""The prefixes that a drafter was sent, and so may still have the KV of."""

from collections import OrderedDict
from itertools import takewhile

from spectre.target.requests import Request

# Prefixes are compared in strides. To prefill one again counts as much as one more sequence on that drafter.
STRIDE_TOKENS = 64
MOST_MARKS = 2**15  # For each drafter: two million tokens, which is more than most can keep.


def marks_of(request: Request) -> list[int]:
    """One for each whole stride, and equal only for equal scopes and equal tokens up to there."""
    if request.scope is None:
        return []
    tokens, mark, marks = request.tokens, hash(request.scope), []
    for end in range(STRIDE_TOKENS, len(tokens) + 1, STRIDE_TOKENS):
        marks.append(mark := hash((mark, *tokens[end - STRIDE_TOKENS : end])))
    return marks


class Seen:
    """Only a hint: a wrong one costs a prefill, and the drafter compares the tokens themselves."""

    def __init__(self) -> None:
        self._marks: OrderedDict[int, None] = OrderedDict()  # the longest unused first
        self.is_kept = False

    def count(self, marks: list[int]) -> int:
        """How many of them it has, from the first."""
        return len(list(takewhile(self._marks.__contains__, marks)))

    def add(self, marks: list[int]) -> None:
        self.is_kept = True
        # From the end, so that a prefix outlasts what follows it.
        for mark in reversed(marks):
            self._marks[mark] = None
            self._marks.move_to_end(mark)
        while len(self._marks) > MOST_MARKS:
            self._marks.popitem(last=False)

    def remove(self, marks: list[int]) -> None:
        for mark in marks:
            self._marks.pop(mark, None)

    def clear(self) -> None:
        self._marks.clear()
