"""SGLang's server on an emulated card. Its workers are forked, and so get the platform too."""

import os
from typing import Any

from benchmarks.card.scripted_server import FORWARD, before_forward, own_part
from rigs import forking_server, graphs


def _prepare(*_: Any, **__: Any) -> None:
    from benchmarks.card.platform import prepare_scheduler

    prepare_scheduler()


def _start_trial(*_: Any, **__: Any) -> None:
    from benchmarks.card.device import DEVICE
    from benchmarks.card.platform import KEYS

    DEVICE.write_log()
    KEYS.seed(0)


def _pin(*_: Any, **__: Any) -> None:
    """Only the scheduler's own thread. The link's run wherever there is room."""
    if (core := own_part().core) is not None:
        os.sched_setaffinity(0, {core})


def main() -> None:
    import spectre.cpu

    spectre.cpu.PLATFORM_CLASS = "benchmarks.card.platform:EmulatedPlatform"
    graphs.keep_graphs_on()
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    hooks = {"init_model_worker": _prepare, "flush_cache": _start_trial, "run_event_loop": _pin}
    for method, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.managers.scheduler.Scheduler.{method}", hook, HookType.BEFORE)
    HookRegistry.register(FORWARD, before_forward, HookType.BEFORE)
    forking_server.run()


if __name__ == "__main__":
    main()
