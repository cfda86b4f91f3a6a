"""What goes into a policy, and what comes out. Nobody changes one, or a list in it."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from spectre.policy.cost import CostModel, Shape
from spectre.policy.tuning import COPY_GAIN


class Draft(Struct, frozen=True, gc=False):
    """Its tokens follow the request's last one. It has one of the two kinds of probabilities."""

    tokens: list[int]
    source: str | None = None
    stated: bytes = b""  # the chance that a drafter gives each token after its parent, in 255ths
    expected: Sequence[float] = ()  # Item d is the tokens that d of them should add.
    # Empty for a chain. In a tree, token i follows token `parents[i] - 1`, which comes earlier, or with 0 the
    # request's last. No two children of one token are equal.
    parents: bytes = b""

    @property
    def trunk(self) -> int:
        """How many of its tokens, from the first, are a chain."""
        return next((i for i, parent in enumerate(self.parents) if parent != i), len(self.tokens))

    def first(self, count: int) -> "Draft":
        """So many tokens of its trunk."""
        if count == len(self.tokens) or not count:
            return self if count else NO_DRAFT
        return Draft(self.tokens[:count], self.source, self.stated[:count], self.expected)

    def only(self, places: list[int]) -> "Draft":
        """The tokens at those places, which are in order and include each one's parent."""
        if not places or places[-1] == len(places) - 1 < self.trunk:
            return self.first(len(places))
        columns = {0: 0} | {place + 1: column for column, place in enumerate(places, 1)}
        stated, parents = [self.stated[i] for i in places], [columns[self.parents[i]] for i in places]
        return Draft([self.tokens[i] for i in places], self.source, bytes(stated), (), bytes(parents))

    def path(self, accepted: list[int]) -> list[int]:
        """The columns of the request's last token, which is 0, and of those tokens after it."""
        columns = [0]
        for column, pair in enumerate(
            zip(self.parents or range(len(self.tokens)), self.tokens, strict=True), 1
        ):
            if len(columns) <= len(accepted) and pair == (columns[-1], accepted[len(columns) - 1]):
                columns.append(column)
        return columns


NO_DRAFT = Draft([])


class Layout(NamedTuple):
    """How a host runs a verify."""

    widths: Sequence[int]
    is_ragged: bool = False  # Each request has a length of its own. Otherwise all are padded to one width.
    token_buckets: Sequence[int] = ()  # A ragged verify is padded to the next of these, if there is one.

    def tokens(self, batch: int, width: int, drafts: int) -> int:
        """Those that it computes."""
        if width == 1 or not self.is_ragged:
            return batch * width
        place = bisect_left(self.token_buckets, batch + drafts)
        return self.token_buckets[place] if place < len(self.token_buckets) else batch + drafts

    def for_trees(self, widths: Sequence[int]) -> "Layout":
        """Their graphs are padded."""
        return Layout((1, *widths), self.is_ragged and not self.token_buckets)


class DrafterState(NamedTuple):
    steps: CostModel
    max_rows: int = 0  # in one step
    delay: float = 0.0  # of a reply beyond its steps: the link, and the drafter's other work
    prefill_delay: float = 0.0  # and behind our own prompts
    max_length: int = 2**31
    sequences: int = 0
    is_shared: bool = False  # It has users of its own just now.

    def step(self, rows: int, context: int) -> float:
        """The seconds of a draft step."""
        full, rest = divmod(rows, self.max_rows) if self.max_rows else (0, rows)
        seconds = self.steps.seconds(Shape(rest, 0, rest * context)) if rest else 0.0
        if full:
            seconds += full * self.steps.seconds(Shape(self.max_rows, 0, self.max_rows * context))
        return seconds


class State(NamedTuple):
    batch: int
    kv_tokens: int
    widest: int  # that the host can verify at this batch
    eligible: int = 0  # requests that a drafter could serve
    lengths: Sequence[tuple[int, int]] = ()  # of their prompts, and of their whole texts
    drafters: Sequence[DrafterState] = ()
    copies: Sequence[float] = ()  # Item d is the tokens that lookup's d drafts should add, a round ago.
    trees: Sequence[int] = ()  # the widths at which the host can verify trees at this batch

    @property
    def has_copies(self) -> bool:
        """Whether lookup's matches would be worth a round's overlap, if a wider verify cost nothing."""
        return bool(self.copies) and self.copies[-1] - self.copies[1] >= (COPY_GAIN - 1) * self.batch


class Plan(NamedTuple):
    width: int = 1  # A drafter's drafts are shorter than this.
    fanout: int = 1
    rate: float = 0.0  # tokens a second
    drafts: float = 0.0  # that are verified for a request, on average
    accepted: float = 0.0  # of those
    busy: float = 0.0  # the share of a verify in which a drafter works
    work: float = 0.0  # the seconds of a look-ahead's steps
    floor: float = 0.0  # the least cumulative acceptance that earns a draft its verify
    looks_ahead: bool = True
    copies: int = 0  # the most tokens that lookup may draft for a request
    probes: int = 0  # With 1 a few placed requests get a guess, and with 2 one more request may be placed.
    is_plain: bool = False  # No source may draft.


PLAIN = Plan(is_plain=True)
GUESS, PLACE = 1, 2


class Growth(NamedTuple):
    """What a drafter is asked to do, as in the protocol's `Ask`. By default that is one chain each."""

    depth: int
    least: int = 0
    fanout: int = 0  # rows in a step, for each request
    seconds: float = 0.0
    nodes: int = 0
    floor: float = 0.0


class Late(NamedTuple):
    """A look-ahead that is still on its way."""

    requests: int
    seconds: float  # until it should be here
    fanout: int
    width: float  # of the verify that it looks past, on average
    passed: float  # the share of that verify's requests that had no draft rejected


class Guesses(NamedTuple):
    """What a drafter stated for its guesses at tokens that no verify tested: bonus tokens, and probes."""

    right: bytes = b""
    wrong: bytes = b""
    width: int = 1  # of the verify before those tokens
    # Of look-aheads: how many there were, how many survived, and how many would have without branches.
    fanout: int = 1
    tried: int = 0
    survived: int = 0
    by_chain: int = 0


class Outcome(NamedTuple):
    plan: Plan
    shape: Shape
    drafts: list[Draft]
    counts: list[int]  # the tokens that each request gained
    copied: int  # the drafts from lookup that were accepted
    guesses: Guesses
    seconds: float
    waited: float  # for drafts, before those seconds
    drafter_seconds: float  # of work during the verify, which is endless while it prefills
    paths: Sequence[list[int]] = ()  # in a verify of trees, each request's `Draft.path`


class Price(NamedTuple):
    """By the cost model: a round's seconds, and a plain step's at its batch."""

    seconds: float
    plain: float
    baseline: float | None  # For the reported gain: what such plain steps really took, if any were timed.
    is_plain_step: bool  # The round was one itself, with the drafters at rest.


class Forecast(NamedTuple):
    """What the plan rests on. Gains are over plain decoding."""

    gain: float = 1.0
    gain_with_free_drafts: float = 1.0
    pays_alone: bool = True  # Free drafts might gain at a batch of one.
    length: float = 1.0  # L
    step: float = 0.0  # T_D, with the link's delay spread over a chain
    verify: float = 0.0  # T_T
    width: int = 1  # γ

    @property
    def terms(self) -> tuple[float, float, float, int]:
        """Those of r*."""
        return self.length, self.step, self.verify, self.width
