"""Records the simulator's acceptance traces from a running pair, such as `spectre serve` starts.

The target answers each prompt, and the drafter scores that answer. No text is stored. With --sampled the
target answers at temperature 1, and scores its answer too. Traces of the other kind are kept.
"""

import argparse
import json
from pathlib import Path

from rich.console import Console

from benchmarks.experiment import SAMPLE_SIZE, SHORT_PROMPT_CHARS
from benchmarks.simulation.traces import DATASETS, FORMAT_VERSION, SAMPLED_DATASETS, TRACES
from spectre.bench import data
from spectre.bench.client import Load
from spectre.bench.progress import SweepProgress
from spectre.plan import recording
from spectre.plan.pairing import pair_up
from spectre.plan.server import Server
from spectre.sim.script import TOP
from spectre.sim.transcripts import Transcript

TOKENS = 96


def steps_of(transcript: Transcript) -> list[list[int]]:
    """For each token of the reply: its rank, then the drafter's top chances in thousandths."""
    steps = zip(transcript.ranks, transcript.chances, strict=True)
    return [[rank, *(round(1000 * chance) for chance in chances)] for rank, chances in steps]


def sampled_steps_of(drafts: Transcript, own: Transcript) -> list[list[int]]:
    """The drafter's top chances, the target's, and the rank that the drafter gave each of the target's."""
    return [
        [round(1000 * chance) for chance in (*stated, *chances)]
        + [guesses.index(token) if token in guesses else TOP for token in tokens]
        for guesses, stated, tokens, chances in zip(
            drafts.guesses, drafts.chances, own.guesses, own.chances, strict=True
        )
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target-url", default="127.0.0.1:30000")
    parser.add_argument("--draft-url", default="127.0.0.1:30001")
    parser.add_argument("--gsm8k", type=Path)
    parser.add_argument("--sharegpt", type=Path)
    parser.add_argument("--sampled", action="store_true")
    parser.add_argument("--output", type=Path, default=TRACES)
    args = parser.parse_args()
    target = Server.discover("--target-url", args.target_url)
    drafter = Server.discover("--draft-url", args.draft_url)
    pairing, datasets = pair_up(target, drafter), {}
    for name in SAMPLED_DATASETS if args.sampled else DATASETS:
        # The experiments' own sample, so that their runs can be replayed.
        workload = data.load(
            name,
            getattr(args, name),
            count=SAMPLE_SIZE,
            max_tokens=TOKENS,
            max_prompt_chars=SHORT_PROMPT_CHARS,
        )
        with SweepProgress(Console(stderr=True), (2 + args.sampled) * len(workload.requests)) as progress:
            progress.show(name)
            load = Load(SAMPLE_SIZE, temperature=float(args.sampled))
            answers, _ = recording.answer(target, workload.requests, load, progress)
            drafts = recording.score(drafter, pairing, answers, progress)
            if args.sampled:
                own = recording.score(target, pair_up(target, target), answers, progress)
                datasets[name] = list(map(sampled_steps_of, drafts, own))
            else:
                datasets[name] = list(map(steps_of, drafts))
    document = json.loads(args.output.read_text()) if args.output.exists() else {}
    document |= {"format_version": FORMAT_VERSION, "target": target.name, "draft": drafter.name}
    document["sampled" if args.sampled else "datasets"] = datasets
    args.output.write_text(json.dumps(document, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
