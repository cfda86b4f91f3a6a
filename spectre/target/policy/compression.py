"""Turns context compression on when drafting long contexts holds rounds up, and off when it does not pay."""

from spectre.target.policy import tuning
from spectre.target.policy.base import Policy
from spectre.target.requests import Request
from spectre.target.round import Verdict


class Compression:
    """Scores windows of long-context rounds by their measured speed-up over plain decoding."""

    def __init__(self, keep: float | None, automatic: bool) -> None:
        self.keep = keep or 1.0
        self.automatic = automatic and keep is None
        self._rounds, self._plain_seconds, self._seconds = 0, 0.0, 0.0
        self._full_score, self._settling = 0.0, False
        self._hold, self._next_hold = 0, tuning.FIRST_HOLD_WINDOWS

    def keep_for(self, prompt_length: int) -> float:
        return 1.0 if self.automatic and prompt_length < tuning.LONG_CONTEXT else self.keep

    def review(self, verdict: Verdict, policy: Policy) -> list[Request]:
        """Returns the requests of which a drafter must now get another view."""
        proposal, batch = verdict.proposal, len(verdict.counts)
        long = [r for r in proposal.requests if r.prompt_length >= tuning.LONG_CONTEXT]
        if 2 * len(long) < batch:
            return []
        plain_seconds = (batch + verdict.accepted) / batch * policy.verify.seconds(batch, 1)
        headroom = policy.gain_with_free_drafts / policy.gain
        return long if self.observe(plain_seconds, verdict.seconds + proposal.waited, headroom) else []

    def observe(self, plain_seconds: float, seconds: float, headroom: float) -> bool:
        """Takes a round that plain decoding would have needed `plain_seconds` for. True if `keep` changed."""
        self._rounds += 1
        self._plain_seconds += plain_seconds
        self._seconds += seconds
        if self._rounds < tuning.WINDOW_ROUNDS:
            return False
        score = self._plain_seconds / self._seconds
        self._rounds, self._plain_seconds, self._seconds = 0, 0.0, 0.0
        self._hold -= 1
        if self._settling:
            # The drafter was prefilling the new views and the policy was learning their cost.
            self._settling = False
            return False
        if self.keep == 1.0:
            self._full_score = score
            if headroom < tuning.CRITICAL_HEADROOM or self._hold > 0:
                return False
            self.keep = tuning.AUTOMATIC_KEEP
        elif score > self._full_score * tuning.COMPRESSION_MARGIN:
            return False
        else:
            self.keep = 1.0
            self._hold, self._next_hold = self._next_hold, self._next_hold * 2
        self._settling = True
        return True
