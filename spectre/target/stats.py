"""What a target counts: since its start, and for users' requests in about the last minute."""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields

from spectre.policy.base import Policy
from spectre.policy.tuning import WORTHWHILE_GAIN
from spectre.policy.values import Price
from spectre.target import causes, tuning
from spectre.target.placements import Placements
from spectre.target.requests import Request
from spectre.target.round import LOOKUP, REMOTE, BatchStats, VerifyResult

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

    def observe(self, result: VerifyResult) -> None:
        rounds, total, copied = len(result.counts) - result.counts.count(0), result.total, result.of(LOOKUP)
        self.sequence_rounds += rounds
        self.committed_tokens += rounds + total.accepted
        self.drafted_rounds += total.drafted
        self.drafted_tokens += total.proposed
        self.accepted_tokens += total.accepted
        self.lookup_drafted_tokens += copied.proposed
        self.lookup_accepted_tokens += copied.accepted
        self.verify_seconds += result.seconds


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
    # Only rounds at a batch whose plain step is known well are priced, and have their seconds counted.
    priced: int = 0
    unpriced: int = 0
    seconds: float = 0.0
    plain_seconds: float = 0.0  # that plain decoding would have needed for the same tokens
    served_seconds: float = 0.0
    served_plain_seconds: float = 0.0
    stalls: list[tuple[float, float]] = field(default_factory=list)  # their parts of the two kinds of seconds
    prefill_seconds: float = 0.0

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
        total = Tally(*(sum((getattr(t, name) for t in tallies), getattr(empty, name)) for name in names))
        # One stall may be the machine's, and would have struck plain decoding too. More may well be ours.
        stall, served_stall = max(total.stalls, default=(0.0, 0.0))
        total.seconds -= stall
        total.served_seconds -= served_stall
        return total

    def clear(self) -> None:
        self._slices.clear()

    def count_skipped(self, reasons: Iterable[str]) -> None:
        self._present().held_back.update(causes.UNDRAFTED + reason for reason in reasons)

    def count_prefill(self, seconds: float) -> None:
        self._present().prefill_seconds += seconds

    def observe(self, result: VerifyResult, kept: VerifyResult, price: Price, limit: str) -> None:
        """`kept` is the result less its tokens past a stop, which tell only how well a drafter guesses."""
        proposal, batch = result.proposal, result.proposal.batch
        if not (traffic := batch.served + batch.held_back.total()):
            return
        drafted, accepted, ended = kept.total.drafted, kept.total.accepted, kept.counts.count(0)
        guesses, right = result.of(REMOTE).drafted, result.of(REMOTE).first_passed
        for index in batch.warm_ups:
            draft = proposal.drafts[index]
            if kept.counts[index]:
                drafted -= bool(draft.tokens)
                accepted -= kept.counts[index] - 1
            else:
                ended -= 1
            guesses -= draft.source == REMOTE
            right -= draft.source == REMOTE and result.counts[index] > 1
        tally = self._present()
        if not batch.is_outage:
            # Drafts that were planned for and did not come are late, whatever the estimates say.
            is_late = limit == causes.UNMEASURED and proposal.plan.width > 1 and not (drafted or guesses)
            tally.served[causes.TOO_SLOW if is_late else limit] += batch.served
            tally.held_back.update(batch.held_back)
            if batch.served and (lone := proposal.guesses).width == 1:
                guesses, right = guesses + len(lone.right + lone.wrong), right + len(lone.right)
            tally.guesses += guesses
            tally.right_guesses += right
        tally.rounds += traffic - ended
        tally.drafted += drafted
        tally.accepted += accepted
        seconds, plain = result.seconds, price.baseline
        usual = min(seconds, tuning.STALL_RATIO * price.seconds)
        if price.is_plain_step:
            seconds = plain = usual
        elif plain is None:
            tally.unpriced += traffic
            return
        elif seconds > usual:
            tally.stalls.append((traffic * (seconds - usual), batch.served * (seconds - usual)))
        # Plain decoding wastes a step on a request that has ended, too.
        gained = accepted - ended if proposal.width > 1 else 0
        tally.price(traffic, batch.served, gained, seconds + proposal.waited + result.exposed, plain)

    def _present(self) -> Tally:
        now = self._clock()
        if not self._slices or now - self._slices[-1][0] >= _SLICE_SECONDS:
            self._slices.append((now, Tally()))
        return self._slices[-1][1]


def batch_stats(requests: list[Request], placements: Placements, outage: str | None) -> BatchStats:
    """`outage` is why no drafter can be asked just now."""
    obstacles = {r: placements.obstacle(r, outage) for r in requests if r.max_length or r.skip_reason}
    traffic = [obstacle for request, obstacle in obstacles.items() if request.is_traffic]
    held_back, warm_ups = Counter(filter(None, traffic)), tuple[int, ...]()
    if len(traffic) < len(requests):
        warm_ups = tuple([i for i, r in enumerate(requests) if not (r.is_traffic and r in obstacles)])
    takers, full = (
        [request for request in requests if request.max_length],
        causes.UNDRAFTED + causes.DRAFTER_FULL,
    )
    return BatchStats(
        len(traffic) - held_back.total(),
        held_back,
        warm_ups,
        is_outage=outage not in (None, causes.OFF, *causes.WHILE_RESTING),
        kv_tokens=sum([len(request.tokens) + request.untracked for request in requests]),
        eligible=max(len(takers) - held_back[full], bool(takers)),  # or nobody would ask for room again
        lengths=[(request.prompt_length, len(request.tokens)) for request in takers],
    )


def limit_of(policy: Policy, is_lookup_only: bool) -> str:
    """What keeps the gain from being higher."""
    forecast, state = policy.forecast, policy.state
    if is_lookup_only:
        if not state.has_copies:
            return causes.FEW_COPIES
        return causes.BATCH_TOO_LARGE if state.batch > 1 else causes.VERIFY_TOO_COSTLY
    if not policy.is_measured:
        return causes.UNMEASURED
    if policy.acceptance.rate < tuning.POOR_ACCEPTANCE:
        return causes.LOW_ACCEPTANCE
    if forecast.gain_with_free_drafts >= WORTHWHILE_GAIN * max(forecast.gain, 1.0):
        return causes.TOO_SLOW
    if forecast.gain >= WORTHWHILE_GAIN:
        return causes.UNMEASURED
    return causes.BATCH_TOO_LARGE if state.batch > 1 and forecast.pays_alone else causes.VERIFY_TOO_COSTLY
