"""Provides a system to measure: from servers that we launch and keep, or from ones already running."""

import contextlib
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from spectre.bench.endpoint import ADMIN_KEY_VARIABLE, BenchError, Endpoint
from spectre.bench.systems import LLAMA_KINDS, Conditions, Setup, System, drafter_settings, target_settings
from spectre.bench.throttle import throttled
from spectre.launch import passthrough
from spectre.launch.servers import POLL_SECONDS, Server, ServerSpec, start_servers, stop_servers

LINK_TIMEOUT_SECONDS = 60
Need = tuple[System, Conditions]
Stage = tuple[int, str]


@dataclass(frozen=True)
class Deployment:
    target: Endpoint
    drafter: Endpoint | None
    devices: int | None
    can_flush: bool = True
    is_launched: bool = False


class Fleet(Protocol):
    keeps_plain_up: bool  # beside the systems of every stage

    def stage_of(self, system: System, conditions: Conditions) -> Stage:
        """Systems of one stage can be up together. Stages run in sorted order.

        A plain server that stays up comes last, for the runs that no other system's paired run included.
        """

    def prepare(self, needs: Sequence[Need], on_wait: Callable[[Sequence[Server]], None]) -> None: ...

    def deploy(
        self, system: System, conditions: Conditions
    ) -> contextlib.AbstractContextManager[Deployment]: ...

    def close(self) -> None: ...


class RunningFleet:
    """Someone else's servers: measured as they are, never retuned or stopped."""

    keeps_plain_up = True

    def __init__(self, deployments: dict[str, Deployment]) -> None:
        self._deployments = deployments

    def stage_of(self, system: System, conditions: Conditions) -> Stage:
        return int(system.kind == "plain"), ""

    def prepare(self, needs: Sequence[Need], on_wait: Callable[[Sequence[Server]], None]) -> None:
        """They are already up."""

    @contextlib.contextmanager
    def deploy(self, system: System, conditions: Conditions) -> Iterator[Deployment]:
        yield self._deployments[system.kind]

    def close(self) -> None:
        """They are not ours to stop."""


class LaunchedFleet:
    """A start takes minutes, so a server is retuned and kept for as long as the next stage needs it."""

    def __init__(self, setup: Setup, log_folder: Path, keep_plain_up: bool = True) -> None:
        self._setup = setup
        self._log_folder = log_folder
        # An idle CPU server sleeps, but an idle GPU server holds the card's memory.
        self.keeps_plain_up = keep_plain_up and not setup.gpus
        self._servers: dict[ServerSpec, Server] = {}
        self._settings: dict[Endpoint, dict[str, Any]] = {}
        flags = [*setup.target_flags, *setup.draft_flags]
        # SGLang 1.0 is retuned only with a key.
        has_key = any(passthrough.value_of(flags, flag) for flag in ("--api-key", "--admin-api-key"))
        self._variables = {} if has_key else {ADMIN_KEY_VARIABLE: secrets.token_hex()}

    def stage_of(self, system: System, conditions: Conditions) -> Stage:
        command = " ".join(self._setup.servers(system, conditions)[0].command)
        rank = ("real", "absent", "wrong").index(conditions.drafter)
        if system.is_spectre:
            usual = self._setup.servers(System("auto"), conditions)[0]
            return rank, "" if command == " ".join(usual.command) else command
        if system.kind == "plain":
            return (4 if self.keeps_plain_up else -1), ""
        return 3, f"{system.kind} {command}"

    def prepare(self, needs: Sequence[Need], on_wait: Callable[[Sequence[Server]], None]) -> None:
        self._settings.clear()
        wanted = list(dict.fromkeys(spec for need in needs for spec in self._setup.servers(*need)))
        unwanted = [spec for spec, s in self._servers.items() if spec not in wanted or not s.is_running()]
        stop_servers([self._servers.pop(spec) for spec in unwanted])
        missing = [spec for spec in wanted if spec not in self._servers]
        started = start_servers(missing, self._log_folder, on_wait, variables=self._variables)
        self._servers.update(zip(missing, started, strict=True))

    @contextlib.contextmanager
    def deploy(self, system: System, conditions: Conditions) -> Iterator[Deployment]:
        servers = [self._servers[spec] for spec in self._setup.servers(system, conditions)]
        self._check_alive(servers)
        target, *others = (self._endpoint(server.spec) for server in servers)
        drafter = others[0] if others else None
        if drafter:
            self._retune(drafter, drafter_settings(conditions))
        if system.is_spectre:
            self._retune(target, target_settings(system, conditions))
        if drafter:
            _await_link(target)
        devices = len(frozenset().union(*(server.spec.placement.devices for server in servers)))
        slowed = drafter is not None and conditions.slowdown > 1
        try:
            with throttled(servers[1], conditions.slowdown) if slowed else contextlib.nullcontext():
                yield Deployment(target, drafter, devices, system.kind not in LLAMA_KINDS, is_launched=True)
        except BenchError:
            self._check_alive(servers)
            raise
        # A target outlives its drafter without an error, and that run would be mislabelled.
        self._check_alive(servers)

    def close(self) -> None:
        stop_servers([self._servers.pop(spec) for spec in list(self._servers)])

    def _retune(self, endpoint: Endpoint, settings: dict[str, Any]) -> None:
        """Only on a change, or after `prepare`, since it makes `auto` forget what it has learned."""
        if self._settings.pop(endpoint, None) != settings:
            endpoint.retune(settings)
        self._settings[endpoint] = settings

    def _endpoint(self, spec: ServerSpec) -> Endpoint:
        flags = spec.command[spec.command.index("--host") :]
        admin_key = passthrough.value_of(flags, "--admin-api-key") or self._variables.get(ADMIN_KEY_VARIABLE)
        return Endpoint(spec.url, spec.name, passthrough.value_of(flags, "--api-key"), admin_key=admin_key)

    @staticmethod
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
