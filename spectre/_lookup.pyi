from collections.abc import Sequence

class Text:
    """An index of one request's tokens. It reads the list itself, which may only grow."""

    def __init__(self, tokens: list[int], max_length: int) -> None: ...
    @property
    def indexed(self) -> int: ...
    @property
    def match(self) -> tuple[int, int]:
        """Where the text's end occurred before: the position that follows, and the length, up to 32."""

class Matcher:
    """Learns how often matches hold. In `gains`, item d is the tokens that d drafts should add."""

    def scan(self, texts: Sequence[Text | None], depth: int, budget: int) -> list[float]:
        """Takes in each text's new tokens, and up to `budget` of any backlog. Returns the summed gains."""

    def draft(
        self, texts: Sequence[Text | None], depth: int, least: float
    ) -> list[tuple[int, list[int], list[float]]]:
        """The place, drafts and gains of each text that should gain more than `least`."""
