"""Provides a system to measure: from servers that we launch and keep, or from ones already running."""

import contextlib
import secrets
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spectre.bench.endpoint import ADMIN_KEY_VARIABLE, BenchError, Endpoint
from spectre.bench.systems import LLAMA_KINDS, Setup, System
from spectre.launch import passthrough
from spectre.launch.servers import POLL_SECONDS, Server, ServerSpec, start_servers, stop_servers
from spectre.settings import MODES

LINK_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Deployment:
    target: Endpoint
    drafter: Endpoint | None
    devices: int | None
    can_flush: bool = True
    is_launched: bool = False


@dataclass
class RunningFleet:
    """Someone else's servers: measured as they are, never retuned or stopped."""

    deployments: dict[str, Deployment]
    keeps_plain_up = True  # beside every other system

    def servers_of(self, system: System) -> Hashable:
        return system.kind

    def prepare(self, systems: Sequence[System], on_wait: Callable[[Sequence[Server]], None]) -> None:
        """They are already up."""

    def deploy(self, system: System) -> contextlib.nullcontext[Deployment]:
        return contextlib.nullcontext(self.deployments[system.kind])

    def close(self) -> None:
        """They are not ours to stop."""


class LaunchedFleet:
    """A start takes minutes, so a server is retuned and kept for as long as the next run needs it."""

    def __init__(self, setup: Setup, log_folder: Path, keep_plain_up: bool = True) -> None:
        self.setup, self._log_folder = setup, log_folder
        # An idle CPU server sleeps, but an idle GPU server holds the card's memory.
        self.keeps_plain_up = keep_plain_up and not setup.gpus
        self._servers: dict[ServerSpec, Server] = {}
        self._settings: dict[Server, dict[str, Any]] = {}
        flags = [*setup.target_flags, *setup.draft_flags]
        # SGLang 1.0 is retuned only with a key.
        has_key = any(passthrough.value_of(flags, flag) for flag in ("--api-key", "--admin-api-key"))
        self._variables = {} if has_key else {ADMIN_KEY_VARIABLE: secrets.token_hex()}

    def servers_of(self, system: System) -> tuple[ServerSpec, ...]:
        return self.setup.servers(system)

    def settings_of(self, system: System) -> list[dict[str, Any]]:
        """What each of its servers is retuned to. SGLang lets only numbers through."""
        if not system.is_spectre:
            return []
        width = system.width
        if system.kind == "auto" and not system.chosen_width:
            target = self._endpoint(self._servers[self.servers_of(system)[0]])
            width = target.server_info().get("speculative_num_draft_tokens") or width
        return [{"spectre_mode": MODES.index(system.kind), "spectre_width": width}]

    def prepare(self, systems: Sequence[System], on_wait: Callable[[Sequence[Server]], None]) -> None:
        wanted = list(dict.fromkeys(spec for system in systems for spec in self.servers_of(system)))
        unwanted = [spec for spec, s in self._servers.items() if spec not in wanted or not s.is_running()]
        stop_servers([self._servers.pop(spec) for spec in unwanted])
        missing = [spec for spec in wanted if spec not in self._servers]
        started = start_servers(missing, self._log_folder, on_wait, variables=self._variables)
        self._servers.update(zip(missing, started, strict=True))

    @contextlib.contextmanager
    def deploy(self, system: System) -> Iterator[Deployment]:
        servers = [self._servers[spec] for spec in self.servers_of(system)]
        _check_alive(servers)
        for server, settings in zip(servers, self.settings_of(system), strict=False):
            # Only on a change, since it makes `auto` forget what it has learned.
            if self._settings.pop(server, None) != settings:
                self._endpoint(server).retune(settings)
            self._settings[server] = settings
        target, *others = map(self._endpoint, servers)
        drafter = others[0] if others else None
        if drafter and system.is_spectre:
            _await_link(target)
        devices = len(frozenset().union(*(server.spec.placement.devices for server in servers)))
        try:
            yield Deployment(target, drafter, devices, system.kind not in LLAMA_KINDS, is_launched=True)
        except BenchError:
            _check_alive(servers)
            raise
        _check_alive(servers)  # A target outlives its drafter without an error, and would be mislabelled.

    def close(self) -> None:
        stop_servers([self._servers.pop(spec) for spec in list(self._servers)])

    def _endpoint(self, server: Server) -> Endpoint:
        spec = server.spec
        flags = spec.command[spec.command.index("--host") :]
        admin_key = passthrough.value_of(flags, "--admin-api-key") or self._variables.get(ADMIN_KEY_VARIABLE)
        return Endpoint(spec.url, spec.name, passthrough.value_of(flags, "--api-key"), admin_key=admin_key)


Fleet = RunningFleet | LaunchedFleet


def _check_alive(servers: Sequence[Server]) -> None:
    for server in servers:
        if not server.is_running():
            raise BenchError(f"the {server.spec.name} stopped: {server.cause_of_exit()}")


def _await_link(target: Endpoint) -> None:
    """Without this a pair that never connected would be reported as slow speculation."""
    deadline = time.monotonic() + LINK_TIMEOUT_SECONDS
    while True:
        states = [drafter["state"] for rank in target.spectre_states() for drafter in rank["drafters"]]
        # An open breaker closes only once rounds run again, which the warm-up provides.
        if states and all(state in ("up", "unresponsive") for state in states):
            return
        if time.monotonic() > deadline:
            raise BenchError(f"the target's drafter did not come up; its state is {states or 'unknown'}")
        time.sleep(POLL_SECONDS)
