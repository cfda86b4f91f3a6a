"""Measures verify and draft costs on one card, for the simulator. It needs no download.

    python -m benchmarks.costs --output h200.json
    python -m benchmarks.simulation --costs h200.json --context 2048

The models have the paper's shapes and random weights, and run through the graphs that a server would capture.
Sequences that together outgrow the KV pool share its slots, so a cache may flatter the longest contexts.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.forwards import batch_on, forward, load_runner
from benchmarks.simulation.measured import COSTS_VERSION

_PREFILL_TOKENS = (32, 128, 512, 2048)
_WARM_UPS = 2
_WIDEST = 8


def _shape(
    family: str, layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, vocab: int
) -> dict[str, Any]:
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
        "vocab_size": vocab,
        "max_position_embeddings": 131072,
        "torch_dtype": "bfloat16",
    }


# The paper's two pairs that fit one card, one that leaves room for KV in 80 GB, and one for a quick check.
PAIRS = {
    "qwen3-32b": (
        _shape("Qwen3", 64, 5120, 25600, 64, 8, 151936),
        _shape("Qwen3", 28, 1024, 3072, 16, 8, 151936),
    ),
    "r1-distill-32b": (
        _shape("Qwen2", 64, 5120, 27648, 40, 8, 152064),
        _shape("Qwen2", 28, 1536, 8960, 12, 2, 151936),
    ),
    "qwen3-14b": (
        _shape("Qwen3", 40, 5120, 17408, 40, 8, 151936),
        _shape("Qwen3", 28, 1024, 3072, 16, 8, 151936),
    ),
    "tiny": (_shape("Qwen3", 2, 256, 512, 2, 1, 512), _shape("Qwen3", 1, 128, 256, 1, 1, 512)),
}


def _slots(runner: Any, sequences: int, length: int) -> Any:
    """Whole pages in order, starting over when the pool is used up. The first page is padding."""
    import torch

    page = runner.page_size
    padded = -(-length // page) * page
    return (
        page
        + torch.arange(sequences * padded).view(sequences, padded)[:, :length] % runner.max_total_num_tokens
    )


def _round(runner: Any, batch_size: int, width: int, context: int) -> Any:
    import torch
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    from spectre.plugin.target.carry import Carry
    from spectre.plugin.target.verify import prepare_decode, prepare_verify

    tokens = torch.randint(runner.model_config.vocab_size, (batch_size, width), device=runner.device)
    slots, carry = _slots(runner, batch_size, context + width), Carry(tokens[:, 0].clone())
    batch = batch_on(runner, slots, context, forward_mode=ForwardMode.DECODE, spec_info=carry)
    if width > 1:
        prepare_verify(batch, tokens)
    else:
        prepare_decode(batch)
    return batch


def _prefill(runner: Any, tokens: int, context: int) -> Any:
    import torch
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    # On average a chunk follows half of its prompt.
    start = context // 2
    slots = _slots(runner, 1, start + tokens)
    return batch_on(
        *(runner, slots, start + tokens),
        forward_mode=ForwardMode.EXTEND,
        input_ids=torch.zeros(tokens, dtype=torch.int64, device=runner.device),
        out_cache_loc=slots[0, start:].to(runner.device),
        prefix_lens=[start],
        extend_lens=[tokens],
        extend_logprob_start_lens=[tokens],
        extend_num_tokens=tokens,
    )


def _time(runner: Any, batch: Any, repeats: int) -> dict[str, Any]:
    import torch

    from spectre.plugin.stopwatch import seconds_between, stamp

    device = torch.get_device_module(runner.device)
    stamps = []
    for _ in range(_WARM_UPS + repeats):
        with torch.inference_mode():
            output = forward(runner, batch)
            output.logits_output.next_token_logits.argmax(dim=-1)
        stamps.append(stamp(device))
        # As in a server, the host prepares one forward while the one before it runs.
        stamps[-min(len(stamps), 2)].synchronize()
    stamps[-1].synchronize()
    seconds = statistics.median(
        itertools.starmap(seconds_between, itertools.pairwise(stamps[_WARM_UPS - 1 :]))
    )
    return {"milliseconds": round(1e3 * seconds, 4), "graph": bool(output.can_run_graph)}


def measure(role: str, folder: str, options: argparse.Namespace) -> dict[str, Any]:
    import torch
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import get_schedule
    from sglang.srt.server_args import ServerArgs

    import spectre
    from spectre.plugin.target.graph_budget import captured_widths
    from spectre.plugin.target.widths import Widths

    longest, rows = max(options.contexts) + max(_PREFILL_TOKENS), max(options.batches)
    flags = {"load_format": "dummy", "context_length": longest, "max_running_requests": rows}
    load_plugins()
    # A drafter's forwards are a plain server's.
    args = (partial(spectre.server_args, "target") if role == "target" else ServerArgs)(
        model_path=folder, **flags
    )
    runner = load_runner(args)
    time, cells = partial(_time, runner, repeats=options.repeats), []
    widths = Widths(runner, captured_widths(_WIDEST, args._spectre)) if role == "target" else None
    for context, batch in itertools.product(options.contexts, options.batches):
        for width in captured_widths(_WIDEST, args._spectre) if widths else [1]:
            if widths is None or width <= widths.widest_at(batch):
                with widths.using(width) if widths else contextlib.nullcontext():
                    cell = {"context": context, "width": width, "batch": batch}
                    cells.append(cell | time(_round(runner, batch, width, context)))
                print(role, cells[-1], flush=True)
    prefills = [
        {"context": context, "tokens": tokens} | time(_prefill(runner, tokens, context))
        for context, tokens in itertools.product(options.contexts, _PREFILL_TOKENS if role == "draft" else ())
        if tokens <= get_schedule().chunked_prefill_size
    ]
    return {
        "device": torch.cuda.get_device_name() if runner.device == "cuda" else runner.device,
        "attention": runner.decode_attention_backend_str,
        "kv_tokens": runner.max_total_num_tokens,
        "forwards": cells,
        "prefills": prefills,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pair", choices=PAIRS, default="qwen3-32b")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4, 8, 16, 32, 64, 128, 256])
    parser.add_argument("--contexts", type=int, nargs="+", default=[256, 2048, 8192])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()
    if min(*options.batches, *options.contexts, options.repeats) < 1:
        parser.error("--batches, --contexts and --repeats must be positive")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    document = {"format_version": COSTS_VERSION, "pair": options.pair}
    for role, shape in zip(("target", "draft"), PAIRS[options.pair], strict=True):
        # A process for each, so that the first gives the card's memory back.
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child,
        ):
            Path(folder, "config.json").write_text(json.dumps(shape))
            document[role] = child.submit(measure, role, folder, options).result()
    options.output.write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    main()
