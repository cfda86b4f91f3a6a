"""What a simulated pair's two models say."""

from typing import Protocol

from spectre.draft import tuning

TOP = tuning.TOP_TOKENS  # A drafter never looks further down its ranking.


class Script(Protocol):
    """Each method is given a sequence's last token, and that token's position."""

    @property
    def vocab_size(self) -> int: ...

    def next_token(self, token: int, position: int) -> int:
        """The target's."""

    def guesses(self, token: int, position: int, top: int) -> tuple[list[int], list[float]]:
        """The drafter's `top` likeliest next tokens, and the chances that it gives them."""
