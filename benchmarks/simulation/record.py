"""Records the simulator's acceptance traces from a running pair, such as `spectre serve` starts.

The target answers each prompt greedily, and the drafter scores that answer. No text is stored.
"""

import argparse
import json
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.experiment import SAMPLE_SIZE, SHORT_PROMPT_CHARS
from benchmarks.simulation.traces import DATASETS, FORMAT_VERSION, TOP, TRACES
from spectre.bench import data
from spectre.bench.endpoint import Endpoint

TOKENS = 96


def record(target: Endpoint, drafter: Endpoint, request: data.Request) -> list[list[int]]:
    """For each token of the reply: its rank, then the drafter's top chances in thousandths."""
    chat = {"model": target.model, "messages": list(request.messages), "max_tokens": TOKENS}
    reply = target.call("/v1/chat/completions", chat | {"temperature": 0, "return_token_ids": True}, 1800)
    prompt, answer = (reply["choices"][0][name] for name in ("prompt_token_ids", "response_token_ids"))
    scoring = {"return_logprob": True, "top_logprobs_num": TOP, "logprob_start_len": len(prompt) - 1}
    body = {"input_ids": prompt + answer, "sampling_params": {"max_new_tokens": 1}, **scoring}
    tops = drafter.call("/generate", body)["meta_info"]["input_top_logprobs"][-len(answer) :]
    steps = []
    for token, top in zip(answer, tops, strict=True):
        rank = next((place for place, entry in enumerate(top) if entry[1] == token), TOP)
        steps.append([rank, *(round(1000 * math.exp(entry[0])) for entry in top)])
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target-url", default="127.0.0.1:30000")
    parser.add_argument("--draft-url", default="127.0.0.1:30001")
    parser.add_argument("--gsm8k", type=Path)
    parser.add_argument("--sharegpt", type=Path)
    parser.add_argument("--output", type=Path, default=TRACES)
    args = parser.parse_args()
    target, drafter = Endpoint.discover(args.target_url), Endpoint.discover(args.draft_url)
    datasets = {}
    for name in DATASETS:
        # The experiments' own sample, so that their runs can be replayed.
        workload = data.load(
            name,
            getattr(args, name),
            count=SAMPLE_SIZE,
            max_tokens=TOKENS,
            max_prompt_chars=SHORT_PROMPT_CHARS,
        )
        with ThreadPoolExecutor(SAMPLE_SIZE) as pool:
            datasets[name] = list(pool.map(partial(record, target, drafter), workload.requests))
    document = {"format_version": FORMAT_VERSION, "target": target.model, "draft": drafter.model}
    args.output.write_text(json.dumps(document | {"datasets": datasets}, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
