"""SGLang's server, whose model runs in full and then has its logits set from a script.

SGLang's workers import the main module again, which is how the hook reaches the scheduler.
"""

import functools
import os
import pickle
import runpy
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.card.script import Player, Script, is_tree

PART_VARIABLE = "CARD_PART"  # the file that holds a server's `Part`
FORWARD = "sglang.srt.model_executor.model_runner.ModelRunner.forward"


class Part(NamedTuple):
    role: str  # "target" or "draft"
    script: Script
    vocab_size: int
    # Only on an emulated card:
    costs: Any = None
    tree_seconds: float = 0.0
    log: Path | None = None
    core: int | None = None
    shares_core: bool = False  # with other schedulers that are at work


@functools.cache
def own_part() -> Part:
    return pickle.loads(Path(os.environ[PART_VARIABLE]).read_bytes())


@functools.cache
def _player(device: Any) -> Player:
    part = own_part()
    return Player(part.script, part.role, part.vocab_size, device, in_numpy=part.log is not None)


def before_forward(_runner: Any, batch: Any, *_: Any, **__: Any) -> None:
    """A graph's replay does not see this round's trees."""
    import torch

    if is_tree(batch):
        with torch._C.DisableTorchFunctionSubclass():
            _player(batch.input_ids.device).read_trees(batch)


def follow_script(logits: Any, batch: Any) -> None:
    from sglang.srt.model_executor.forward_context import get_attn_backend

    backend = get_attn_backend()
    # In the KV pool itself, so that a token goes wherever its KV is copied.
    cache = backend.token_to_kv_pool.get_value_buffer(0)[:, 0, 0]
    _player(logits.device).write_logits(logits, batch, backend.req_to_token_pool.req_to_token, cache)


def _after_logits(
    output: Any, _self: Any, _tokens: Any, _states: Any, _head: Any, batch: Any, *_: Any
) -> None:
    follow_script(output.next_token_logits, batch)


if __name__ == "__mp_main__":
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.layers.logits_processor.LogitsProcessor.forward", _after_logits)
    HookRegistry.register(FORWARD, before_forward, HookType.BEFORE)
elif __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
