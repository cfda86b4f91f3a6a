"""The systems that only experiments run, and the servers behind them."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.throttle import throttled
from benchmarks.wrong_model import write_wrong_model
from rigs import forking_server
from spectre.bench.fleet import Deployment, LaunchedFleet
from spectre.bench.systems import Setup, System
from spectre.launch.servers import Server, ServerSpec

_ROOT = Path(__file__).parents[1]
_STOCK_LAUNCH = (sys.executable, "-m", "sglang.launch_server")


@dataclass(frozen=True)
class Variant(System):
    drafter: str = "real"  # or "wrong", or the name of another model
    has_lookup: bool = True
    slowdown: float = 1.0  # of the drafter
    take_turns: bool = False
    is_checkout: bool = False  # It runs the other checkout's package, on a pair of its own.

    @property
    def variant(self) -> str:
        parts = {
            super().variant: self.local_qps,
            "wrong drafter": self.drafter == "wrong",
            f"{Path(self.drafter).name} drafting": self.drafter not in ("real", "wrong"),
            "no lookup": not self.has_lookup,
            f"drafter {self.slowdown:g}× slower": self.slowdown != 1,
            "taking turns": self.take_turns,
            "checkout": self.is_checkout,
        }
        return ", ".join(part for part, applies in parts.items() if applies)


PLAIN, AUTO, CHECKOUT = Variant("plain"), Variant("auto"), Variant("auto", is_checkout=True)


def _forked(spec: ServerSpec, checkout: Path) -> ServerSpec:
    """Forked workers start sooner and share their imports, so that five servers fit in memory."""
    if spec.command[:3] != _STOCK_LAUNCH:
        return spec
    path = os.pathsep.join(filter(None, (str(checkout), os.environ.get("PYTHONPATH"))))
    # Run as a module, it would find the working directory's package first.
    launch = ("env", f"PYTHONPATH={path}", sys.executable, forking_server.__file__)
    return replace(spec, command=(*launch, *spec.command[3:]))


class VariantFleet(LaunchedFleet):
    def __init__(self, setup: Setup, log_folder: Path, scratch: Path, checkout: Path | None) -> None:
        super().__init__(setup, log_folder)
        self._wrong_model, self._checkout = scratch / "wrong-drafter", checkout

    def servers_of(self, system: System) -> tuple[ServerSpec, ...]:
        assert isinstance(system, Variant)
        if system.is_checkout and self._checkout:
            pair = replace(self.setup, port=self.setup.port + 10).servers(system)
            return tuple(_forked(replace(s, name=f"checkout-{s.name}"), self._checkout) for s in pair)
        models = {"real": self.setup.draft, "wrong": str(self._wrong_model)}
        setup = replace(self.setup, draft=models.get(system.drafter, system.drafter))
        specs = setup.servers(system)
        if system.local_qps and not system.is_spectre:
            specs += setup.servers(AUTO)[1:]  # Its users then have the drafter to themselves.
        return tuple(_forked(spec, _ROOT) for spec in specs)

    def settings_of(self, system: System) -> list[dict[str, Any]]:
        assert isinstance(system, Variant)
        if system.is_checkout or not system.is_spectre:
            return []
        (target,) = super().settings_of(system)
        return [
            target | {"spectre_lookup": int(system.has_lookup)},
            {"spectre_take_turns": int(system.take_turns)},
        ]

    def prepare(self, systems: Sequence[System], on_wait: Callable[[Sequence[Server]], None]) -> None:
        is_wrong = any(isinstance(system, Variant) and system.drafter == "wrong" for system in systems)
        if is_wrong and not self._wrong_model.exists():
            write_wrong_model(self.setup.draft, self._wrong_model)
        # Plain decoding stays up, since the next case would only start it again.
        super().prepare([PLAIN, *systems], on_wait)

    @contextlib.contextmanager
    def deploy(self, system: System) -> Iterator[Deployment]:
        assert isinstance(system, Variant)
        with super().deploy(system) as deployment, contextlib.ExitStack() as stack:
            if system.slowdown > 1:
                stack.enter_context(throttled(self._servers[self.servers_of(system)[1]], system.slowdown))
            yield deployment
