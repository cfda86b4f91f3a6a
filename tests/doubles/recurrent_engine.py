"""The toy model with a recurrent state, which holds every token that has gone into it."""

from spectre.draft.states import BLANK, StateCopies
from spectre.draft.tuning import STATE_COPIES
from tests.doubles.toy_engine import ToyEngine


class RecurrentToyEngine(ToyEngine):
    def __init__(self, *args):
        super().__init__(*args)
        self.copies, self.states = {}, {}

    def open_row(self):
        if (row := super().open_row()) is not None:
            self.copies[row], self.states[row] = StateCopies(STATE_COPIES), {BLANK: []}
        return row

    def roll_back_row(self, row, length, settled):
        return self.copies[row].roll_back(length, settled)

    def grow_branches(self, rows, cells):
        raise AssertionError("a branch would have no state")

    def make_blocks(self, row, count):
        raise AssertionError("a shared block would have no state")

    def prefill(self, chunks):
        self._advance(chunks)
        return super().prefill(chunks)

    def _forward(self, feeds, top):
        self._advance([(row, position, [token]) for row, position, token in zip(*feeds[:3], strict=True)])
        return super()._forward(feeds, top)

    def _advance(self, chunks):
        assert len({row for row, _, _ in chunks}) == len(chunks), "fed a row twice in one forward"
        for row, start, tokens in chunks:
            source, place = self.copies[row].advance(start, start + len(tokens))
            assert tokens and source != place
            assert self.states[row][source] == self.context(row, start), "went on from another text's state"
            self.states[row][place] = self.states[row][source] + tokens
