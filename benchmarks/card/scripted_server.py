"""SGLang's server, whose model runs in full and then has its top logits set from a recorded trace.

SGLang's workers import the main module again, which is how the hook reaches the scheduler.
"""

import functools
import math
import os
import runpy
from typing import Any

from benchmarks.simulation.traces import Trace
from spectre.sim.script import TOP

SCRIPT_VARIABLE = "SCRIPTED_AS"  # "target:gsm8k", say
_LEAD = 30.0  # over the logits of random weights, which are near 0


@functools.cache
def _tables(device: Any) -> tuple[Any, Any]:
    """By input token, the tokens that come next and their logits."""
    import torch

    role, dataset = os.environ[SCRIPT_VARIABLE].split(":")
    trace = Trace.load(dataset)
    inputs = range(trace.vocab_size)
    if role == "target":
        tokens, logits = [[trace.next_token(token)] for token in inputs], [[_LEAD]] * len(inputs)
    else:
        tokens = [trace.ranked(token, TOP) for token in inputs]
        # Chances were rounded, so the place breaks their ties.
        logits = [
            [_LEAD + math.log(chance + 1e-4) - 1e-3 * place for place, chance in enumerate(trace.odds(token))]
            for token in inputs
        ]
    return torch.tensor(tokens, device=device), torch.tensor(logits, device=device)


def _follow_script(
    output: Any, _self: Any, inputs: Any, _states: Any, _head: Any, batch: Any, *_: Any
) -> None:
    logits = output.next_token_logits
    tokens, values = _tables(logits.device)
    if len(inputs) != len(logits):
        inputs = inputs[batch.extend_seq_lens.cumsum(0) - 1]
    inputs = inputs % len(tokens)
    logits.scatter_(1, tokens[inputs], values[inputs].to(logits.dtype))


if __name__ == "__mp_main__":
    from sglang.srt.plugins.hook_registry import HookRegistry

    HookRegistry.register("sglang.srt.layers.logits_processor.LogitsProcessor.forward", _follow_script)
elif __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
