"""Time one forward of a model on the CPU platform, by the number of rows.

    taskset -c 0 python -m benchmarks.cpu_forward --model HuggingFaceTB/SmolLM2-1.7B-Instruct

`verify` is one sequence checking that many tokens, `branches` that many rows decoding from one prefix,
and `batch` that many unrelated sequences decoding. Each figure is the fastest of several runs.
"""

import argparse
import json
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.forwards import batch_on, forward, load_runner
from spectre.cpu.startup import prepare_worker_environment

SCHEMA_VERSION = 1
SHAPES = ("verify", "branches", "batch")


def load_on_cpu(model: str) -> Any:
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    load_plugins()
    runner = load_runner(ServerArgs(model_path=model))
    if runner.device != "cpu":
        raise SystemExit("This benchmark measures the CPU platform: set SGLANG_PLATFORM=spectre_cpu")
    return runner


def make_forward(runner: Any, shape: str, rows: int, context: int) -> Callable[[], Any]:
    """A forward of `rows` tokens in one of SHAPES, each after `context` cached tokens."""
    import torch
    from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode, ForwardMode
    from sglang.srt.speculative.dflash_info import DFlashVerifyInput

    sequences, width = (1, rows) if shape == "verify" else (rows, 1)
    length = context + width
    if sequences * length > runner.max_total_num_tokens or sequences >= runner.req_to_token_pool.size:
        raise SystemExit(f"{rows} rows of {context} tokens do not fit the default pools")
    slots = 1 + torch.arange(sequences * length).view(sequences, length)
    if shape == "branches":
        slots[:, :context] = slots[0, :context].clone()
        slots[:, context] = 1 + context + torch.arange(rows)
    tokens = torch.arange(rows)
    chain = DFlashVerifyInput(tokens, context + tokens, rows, capture_hidden_mode=CaptureHiddenMode.NULL)
    batch = batch_on(
        *(runner, slots, context if shape == "verify" else length),
        forward_mode=ForwardMode.TARGET_VERIFY if shape == "verify" else ForwardMode.DECODE,
        spec_info=chain if shape == "verify" else None,
        input_ids=tokens,
        out_cache_loc=slots[:, context:].flatten(),
    )
    return lambda: forward(runner, batch)


def measure(options: argparse.Namespace) -> dict[str, Any]:
    import torch

    runner = load_on_cpu(options.model)
    cells = [(shape, rows) for shape in SHAPES for rows in options.rows]
    fastest = dict.fromkeys(cells, float("inf"))
    # Whole passes, so that a noisy stretch does not spoil every run of one cell.
    for _ in range(options.repeats):
        for shape, rows in cells:
            run = make_forward(runner, shape, rows, options.context)
            start = time.perf_counter()
            run()
            fastest[shape, rows] = min(fastest[shape, rows], time.perf_counter() - start)
    return {
        "schema_version": SCHEMA_VERSION,
        "model": options.model,
        "context": options.context,
        "repeats": options.repeats,
        "threads": torch.get_num_threads(),
        "instruction_set": torch.backends.cpu.get_cpu_capability(),
        "torch": str(torch.__version__),
        "milliseconds": {
            shape: {rows: round(fastest[shape, rows] * 1e3, 2) for rows in options.rows} for shape in SHAPES
        },
        "verify_4_over_decode_1": round(fastest["verify", 4] / fastest["batch", 1], 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[8, 14, 16], help="measured besides 1 and 4")
    parser.add_argument("--context", type=int, default=192, help="cached tokens per sequence")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--output", type=Path, help="where to write the result as JSON")
    options = parser.parse_args()
    if min(*options.rows, options.context, options.repeats) < 1:
        parser.error("--rows, --context and --repeats must be positive")
    options.rows = sorted({1, 4, *options.rows})

    # Like a server's scheduler, the model runs in a child, which starts with the platform's environment.
    prepare_worker_environment()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        result = child.submit(measure, options).result()

    print(f"{options.model}, {result['threads']} thread(s), milliseconds per forward")
    print("    rows" + "".join(f"{shape:>10}" for shape in SHAPES))
    for rows in options.rows:
        print(f"{rows:8}" + "".join(f"{result['milliseconds'][shape][rows]:10.1f}" for shape in SHAPES))
    print(f"Verifying 4 tokens costs {result['verify_4_over_decode_1']:.2f}x decoding one.")
    if options.output:
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
