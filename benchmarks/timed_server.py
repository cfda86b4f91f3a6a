"""SGLang's server, with the scheduler thread's CPU time split between SPECTRE, SGLang and the model.

SGLang's workers import the main module again, which is how the hooks reach the scheduler.
"""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

# The innermost of these owns the time. The rest of the scheduler's loop is SGLang's.
OWNERS = {
    "spectre.plugin.lifecycle.take_turn": "spectre",
    "spectre.plugin.lifecycle.close_request": "spectre",
    "spectre.plugin.lifecycle.add_records": "spectre",
    "spectre.plugin.target.finishing.cut_runs": "spectre",
    "spectre.plugin.target.stock_metrics.correct_accept_rate": "spectre",
    "spectre.plugin.target.worker.SpectreWorker.forward_batch_generation": "spectre",
    "sglang.srt.managers.tp_worker.TpModelWorker.forward_batch_generation": "sglang",
    "sglang.srt.model_executor.model_runner.ModelRunner.forward": "model",
    "sglang.srt.layers.sampler.Sampler.forward": "model",
    # On a GPU this is a kernel over the logits, like the sampler's.
    "spectre.plugin.draft.engine.rank_tokens": "model",
    # The benchmark's own polling would otherwise swell SGLang's share.
    "sglang.srt.managers.scheduler.Scheduler.get_internal_state": "polling",
}


class Ledger:
    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self._owner = "sglang"
        self._since = time.thread_time()

    def _hand_to(self, owner: str) -> str:
        now, previous = time.thread_time(), self._owner
        self.seconds[previous] += now - self._since  # type: ignore[assignment]
        self._owner, self._since = owner, now
        return previous

    def charge(self, owner: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        previous = self._hand_to(owner)
        try:
            return original(*args, **kwargs)
        finally:
            self._hand_to(previous)

    def report(self, output: Any, *args: Any, **kwargs: Any) -> None:
        output.internal_state["host_seconds"] = dict(self.seconds)


def register_hooks() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    ledger = Ledger()
    for target, owner in OWNERS.items():
        HookRegistry.register(target, partial(ledger.charge, owner), HookType.AROUND)
    HookRegistry.register("sglang.srt.managers.scheduler.Scheduler.get_internal_state", ledger.report)


if __name__ == "__mp_main__":
    register_hooks()
elif __name__ == "__main__":
    from sglang.launch_server import run_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args
    from sglang.srt.utils import kill_process_tree

    load_plugins()
    try:
        run_server(prepare_server_args(sys.argv[1:]))
    finally:
        kill_process_tree(os.getpid(), include_parent=False)
