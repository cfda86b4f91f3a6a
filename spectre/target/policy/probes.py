"""When a plan of width 1 asks for lone guesses of the next token, which track acceptance."""

from spectre.target.policy import tuning


class Probes:
    """A round with a probe cannot overlap the next. Where that exposes much host time, bursts are rarer."""

    def __init__(self) -> None:
        self._phase = 0

    @property
    def is_due(self) -> bool:
        return self._phase < tuning.PROBE_ROUNDS

    @property
    def has_ended(self) -> bool:
        """Both the last probe's reply and its verdict are in by now."""
        return self._phase == tuning.PROBE_ROUNDS

    @property
    def is_put_off(self) -> bool:
        return self._phase >= tuning.PROBE_PERIOD

    def restart(self) -> None:
        self._phase = 0

    def pass_round(self, price: float) -> None:
        """`price` is what a probe adds to its round, as a share of a plain one."""
        self._phase += 1
        if self.is_put_off and self._phase * tuning.PROBE_BUDGET >= (tuning.PROBE_ROUNDS + 1) * price:
            self._phase = 0
