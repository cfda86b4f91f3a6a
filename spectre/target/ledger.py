"""What a target counts: since its start, and for users' requests in about the last minute."""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields

from spectre.target import causes
from spectre.target.policy import tuning
from spectre.target.policy.base import Policy
from spectre.target.round import Verdict

WINDOW_SECONDS = 60.0
_SLICE_SECONDS = 5.0


@dataclass
class Totals:
    """Status and metrics both read these names."""

    sequence_rounds: int = 0
    committed_tokens: int = 0
    drafted_rounds: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    lookup_drafted_tokens: int = 0
    lookup_accepted_tokens: int = 0
    lookaheads: int = 0
    rollbacks: int = 0
    late_lookaheads: int = 0
    timeouts: int = 0
    stale_replies: int = 0
    bad_messages: int = 0
    breaker_trips: int = 0
    refused_sequences: int = 0
    draft_wait_seconds: float = 0.0
    verify_seconds: float = 0.0
    longest_wait_seconds: float = 0.0

    def observe(self, verdict: Verdict) -> None:
        rounds = len(verdict.counts) - verdict.counts.count(0)
        self.sequence_rounds += rounds
        self.committed_tokens += rounds + verdict.accepted
        self.drafted_rounds += verdict.drafted
        self.drafted_tokens += verdict.proposed
        self.accepted_tokens += verdict.accepted
        self.lookup_drafted_tokens += verdict.copied.proposed
        self.lookup_accepted_tokens += verdict.copied.accepted
        self.verify_seconds += verdict.seconds


@dataclass
class Tally:
    """Counts are of requests in rounds. Seconds are summed over the requests that spent them."""

    held_back: Counter[str] = field(default_factory=Counter)
    # The rest could have had drafts. They are counted by what limited the gain of their round.
    served: Counter[str] = field(default_factory=Counter)
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    guesses: int = 0  # a drafter's first drafts and probes
    right_guesses: int = 0
    # Only rounds at a batch whose plain step has been timed are priced, and have their seconds counted.
    priced: int = 0
    unpriced: int = 0
    seconds: float = 0.0
    plain_seconds: float = 0.0  # that plain decoding would have needed for the same tokens
    served_seconds: float = 0.0
    served_plain_seconds: float = 0.0

    @property
    def is_priced(self) -> bool:
        return self.priced > self.unpriced

    @property
    def tokens(self) -> int:
        return self.rounds + self.accepted

    def price(self, traffic: int, served: int, gained: int, seconds: float, plain_seconds: float) -> None:
        """`gained` is the tokens beyond one for each request."""
        self.priced += traffic
        self.seconds += traffic * seconds
        self.plain_seconds += (traffic + gained) * plain_seconds
        if served:
            self.served_seconds += served * seconds
            self.served_plain_seconds += max(served + gained, 0) * plain_seconds


class Recent:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._slices: deque[tuple[float, Tally]] = deque(maxlen=round(WINDOW_SECONDS / _SLICE_SECONDS) + 1)

    def total(self) -> Tally:
        oldest = self._clock() - WINDOW_SECONDS
        tallies, empty = [tally for started, tally in self._slices if started > oldest], Tally()
        names = [f.name for f in fields(Tally)]
        return Tally(*(sum((getattr(t, name) for t in tallies), getattr(empty, name)) for name in names))

    def clear(self) -> None:
        self._slices.clear()

    def count_excuses(self, excuses: Iterable[str]) -> None:
        self._present().held_back.update(causes.UNDRAFTED + excuse for excuse in excuses)

    def count_guesses(self, tried: int, right: int) -> None:
        tally = self._present()
        tally.guesses += tried
        tally.right_guesses += right

    def observe(self, verdict: Verdict, kept: Verdict, policy: Policy) -> None:
        """`kept` is the verdict less its tokens past a stop, which tell only how well a drafter guesses."""
        proposal, counts, census = verdict.proposal, verdict.counts, verdict.proposal.census
        if len(census.bystanders) == len(counts):
            return
        tally, traffic = self._present(), census.served + census.held_back.total()
        if not traffic:
            return
        drafted, accepted, ended = kept.drafted, kept.accepted, kept.counts.count(0)
        guesses = verdict.drafted - verdict.copied.drafted
        right = verdict.first_passed - verdict.copied.first_passed
        for index in census.bystanders:
            has_draft, is_guess = bool(proposal.drafts[index].tokens), index not in proposal.copies
            if kept.counts[index]:
                drafted -= has_draft
                accepted -= kept.counts[index] - 1
            else:
                ended -= 1
            guesses -= has_draft and is_guess
            right -= counts[index] > 1 and is_guess
        if not census.is_outage:
            self.count_guesses(guesses, right)
            tally.served[_limit(policy, drafted > 0 or guesses > 0, proposal.is_plain)] += census.served
            tally.held_back.update(census.held_back)
        tally.rounds += traffic - ended
        tally.drafted += drafted
        tally.accepted += accepted
        if proposal.width > 1 and not policy.plain_steps.is_timed(len(counts)):
            tally.unpriced += traffic
            return
        # The round's own time, short of a stall, which would have struck plain decoding too.
        seconds = min(verdict.seconds, tuning.ODD_RATIO * policy.seconds_of(proposal))
        plain, gained = seconds, 0  # At width 1 it is plain decoding's own step, with the same waste.
        if proposal.width > 1:
            plain, gained = policy.verify.seconds(len(counts), 1), accepted - ended
        tally.price(traffic, census.served, gained, seconds + proposal.waited + verdict.exposed, plain)

    def _present(self) -> Tally:
        now = self._clock()
        if not self._slices or now - self._slices[-1][0] >= _SLICE_SECONDS:
            self._slices.append((now, Tally()))
        return self._slices[-1][1]


def _limit(policy: Policy, has_drafts: bool, is_plain: bool) -> str:
    """Drafts that were planned for and did not come are late, whatever the estimates say."""
    limit = policy.limit
    is_late = limit == causes.UNMEASURED and policy.current.width > 1 and not (has_drafts or is_plain)
    return causes.TOO_SLOW if is_late else limit
