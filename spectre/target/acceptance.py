"""How often drafts pass and look-aheads survive, learned online."""

from __future__ import annotations

_MEMORY = 0.99  # per round
_PROBE_EVIDENCE = 64  # about what probes alone keep up


class _Rate:
    def __init__(self) -> None:
        self.passed = 0.0
        self.tried = 0.0

    def estimate(self, prior: float, weight: float) -> float:
        return (self.passed + prior * weight) / (self.tried + weight)


class Acceptance:
    """A chain's first draft follows a surprise, so it is counted apart from the later ones."""

    def __init__(self) -> None:
        self._first = _Rate()
        self._later = _Rate()
        # Misses fall as fanout ** -spread.
        self._spread = 0.6

    def age(self, is_probing: bool) -> None:
        """Probes are few, and would take long to outweigh what a large batch once showed."""
        for rate in (self._first, self._later):
            memory = _PROBE_EVIDENCE / rate.tried if is_probing and rate.tried > _PROBE_EVIDENCE else _MEMORY
            rate.passed *= memory
            rate.tried *= memory

    def observe_first(self, passed: int, tried: int) -> None:
        self._first.passed += passed
        self._first.tried += tried

    def observe_later(self, passed: int, tried: int) -> None:
        self._later.passed += passed
        self._later.tried += tried

    def observe_survival(self, width: int, fanout: int, survived: int, tried: int) -> None:
        if fanout > 1 and width > 1 and tried:
            surprise = survived / tried - self.survival(width, fanout)
            self._spread = min(max(self._spread + min(0.02 * tried, 0.3) * surprise, 0.1), 1.2)

    @property
    def first(self) -> float:
        return self._first.estimate(0.6, 1.0)

    @property
    def later(self) -> float:
        return self._later.estimate(self.first, 8.0)

    def length(self, width: int) -> float:
        """L: tokens that a round commits for a sequence with width - 1 valid drafts."""
        later = min(self.later, 0.9999)
        return 1 + self.first * (1 - later ** (width - 1)) / (1 - later)

    def worth(self, width: int, fanout: int) -> float:
        """The tokens that having drafts adds. Without them, the next look-ahead survives more often."""
        return (self.length(width) - 1) / (1 + self.survival(1, fanout) - self.survival(width, fanout))

    def survival(self, width: int, fanout: int) -> float:
        """The chance that one of `fanout` prepared outcomes of a verify of this width is the real one."""
        chain = self.first * self.later ** (width - 1)
        return 1 - (1 - chain) * float(fanout) ** -self._spread
