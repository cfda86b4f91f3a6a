"""A drafter as if on a card of its own: the real link and policy, and forwards that only take their time."""

import select
import time
from collections.abc import Callable

from benchmarks.simulation.traces import Trace
from spectre.draft.engine import Feeds, Step
from spectre.draft.service import Service
from spectre.link.endpoints import bind_endpoints
from spectre.link.transport import Router
from spectre.link.vocabulary import Vocabulary
from spectre.settings import MAX_WIDTH, Settings
from spectre.sim.engine import ScriptedEngine
from spectre.sim.machine import Machine
from spectre.sim.pair import LIMITS


class _RealTime(ScriptedEngine):
    """Like the real engine, it launches one step ahead of the device."""

    def __init__(self, trace: Trace, machine: Machine) -> None:
        super().__init__(None, trace, machine.step, machine.prefill)  # type: ignore[arg-type]

    def prefill(self, chunks: list[tuple[int, int, list[int]]]) -> float:
        seconds = self._prefill(sum(len(tokens) for _, _, tokens in chunks))
        _spin_until(time.monotonic() + seconds)
        return seconds

    def decode(self, feeds: Feeds, top: int, lanes: list[int], goes_on: Callable[[int], bool]) -> list[Step]:
        ends = [time.monotonic()]
        steps = [self._forward(feeds, top)]
        tokens = [steps[0].best[lane] for lane in lanes]
        while True:
            ends.append(ends[-1] + steps[-1].seconds)
            _spin_until(ends[-2])
            if len(steps) == MAX_WIDTH or not goes_on(len(steps)):
                _spin_until(ends[-1])
                return steps
            steps.append(self._forward(Feeds(lanes, lanes, tokens), 0))
            tokens = steps[-1].best


def _spin_until(moment: float) -> None:
    """A sleep would overshoot by a good part of a step."""
    while time.monotonic() < moment:
        pass


def serve(port: int, trace: Trace, machine: Machine, tokenizer: str, vocab_size: int) -> None:
    with Router(bind_endpoints("127.0.0.1", port), None) as link:
        engine = _RealTime(trace, machine)
        service = Service(
            Settings("draft"), engine, LIMITS, link, time.monotonic, Vocabulary(tokenizer), vocab_size
        )
        while True:
            service.run(native_present=False)
            if not service.turns.has_work:
                select.select([link.fileno()], [], [], 1.0)
