"""The target's side of a round: `begin`, `prepare`, the host's verify, then `commit`."""

from collections.abc import Hashable, Iterable

from spectre.settings import MAX_WIDTH, Settings
from spectre.target.fleet import Fleet
from spectre.target.ledger import Recent
from spectre.target.policy import paper
from spectre.target.policy.auto import Auto
from spectre.target.policy.base import Policy
from spectre.target.policy.planner import PLAIN
from spectre.target.policy.ragged import Ragged
from spectre.target.requests import Request, Requests
from spectre.target.round import NO_DRAFT, Proposal, Verdict, find_copies, judge
from spectre.target.sources import Offers, Source, most_confident
from spectre.target.sources.lookup import Lookup
from spectre.target.sources.remote import Remote

POLICIES: dict[str, type[Policy]] = {**paper.MODES, "auto": Auto}


class Coordinator:
    def __init__(
        self, settings: Settings, widths: Iterable[int], fleet: Fleet, is_ragged: bool = False
    ) -> None:
        """With `is_ragged`, the host can verify a length for each request. Otherwise it pads."""
        self._is_ragged = is_ragged
        self.requests, self.fleet, self.totals = Requests(), fleet, fleet.totals
        self.remote = Remote(fleet, settings.max_batch_size)
        self._offering: list[Source] = []
        self._is_plain, self.is_on = False, True
        self.retune(settings, widths)

    def begin(self, batch: int, widest: int = MAX_WIDTH, may_draft: bool = True) -> bool:
        """Returns whether any source will be asked. If so, commit every earlier round before `prepare`."""
        may_draft = may_draft and self.is_on
        plan = self.policy.plan(self.remote.view(batch, widest))
        self._offering = [source for source in self.sources if source.begin(plan if may_draft else PLAIN)]
        self._is_plain = plan.is_plain or not may_draft
        return bool(self._offering)

    def prepare(self, requests: list[Request]) -> Proposal:
        offers: Offers = {}
        for source in self._offering:
            offers = most_confident(offers, source.offer(requests, offers))
        width, drafts = 1, [NO_DRAFT] * len(requests)
        if offers:
            width, drafts = self.policy.allot(requests, offers)
        census, copies = self.remote.census(requests, self.is_on), find_copies(drafts) if width > 1 else ()
        waited = self.remote.waited
        proposal = Proposal(requests, drafts, width, waited, census, self._is_plain, copies, self._is_ragged)
        for source in self.sources:
            source.anticipate(proposal)
        return proposal

    def commit(self, proposal: Proposal, samples: list[list[int]], counts: list[int], *times: float) -> None:
        """`advance` and `count`, for a host that delivers every token."""
        self.count(self.advance(proposal, samples, counts, *times), counts)

    def advance(
        self,
        proposal: Proposal,
        samples: list[list[int]],
        counts: list[int],
        seconds: float,
        exposed: float = 0.0,
    ) -> Verdict:
        """`exposed` is host time beyond `seconds`, which plain decoding would have hidden."""
        verdict = judge(proposal, samples, counts, seconds, exposed)
        self.requests.commit(proposal.requests, samples, counts)
        self.policy.observe(verdict)
        for source in self.sources:
            source.observe(verdict)
        return verdict

    def count(self, verdict: Verdict, delivered: list[int]) -> None:
        """A reply gets fewer tokens than passed if it ends in the round, and none if it had ended before."""
        kept = verdict
        if delivered != verdict.counts:
            kept = judge(verdict.proposal, verdict.samples, delivered, verdict.seconds, verdict.exposed)
        self.totals.observe(kept)
        self.recent.observe(verdict, kept, self.policy)

    def introduce(self, requests: list[Request]) -> None:
        for source in self.sources if self.is_on else ():
            source.introduce(requests)

    def close(self, *keys: Hashable) -> None:
        for request in self.requests.close(keys):
            for source in self.sources:
                source.close(request)

    def switch(self, is_on: bool) -> None:
        """While it is off every round is plain, and drafters hold and hear nothing of any request."""
        if is_on == self.is_on:
            return
        self.is_on = is_on
        self.recent.clear()
        self._choose_sources()
        if not is_on:
            self.fleet.recall()

    def retune(self, settings: Settings, widths: Iterable[int]) -> None:
        """Forgets all that was learned."""
        kind = POLICIES[settings.mode]
        self.mode, self.policy = settings.mode, (Ragged if kind is Auto and self._is_ragged else kind)(widths)
        self.recent = Recent(self.fleet.clock)
        self.remote.retune(self.policy, settings.context_keep, self.recent)
        self._has_lookup = not settings.no_lookup
        self._choose_sources()

    def _choose_sources(self) -> None:
        # A source that needs no wait goes first, so that nobody waits for what it has.
        self.sources: list[Source] = [self.remote]
        if isinstance(self.policy, Auto) and self._has_lookup and self.is_on:
            self.sources.insert(0, Lookup(self.policy))
