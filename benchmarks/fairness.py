"""Two targets on one saturated drafter, one with ten times the other's load."""

import argparse
import time

from benchmarks.tiny_setup import NO_CHECKS, save, tiny_setup
from rigs.servers import free_port
from rigs.traffic import Traffic, prompt_of

STREAMS = {"light": 8, "heavy": 80}
# Sixteen rows hold twelve sequences, so even the light target wants more than half.
DRAFTER_ROWS = 16
DRAFTER_LAYERS = 48  # makes it the bottleneck
WINDOWS, WINDOW_SECONDS = 5, 8


def main() -> None:
    argparse.ArgumentParser(prog="benchmarks.fairness", description=__doc__).parse_args()
    link = f"--spectre-zmq-port={free_port()}"
    with tiny_setup(DRAFTER_LAYERS) as setup:
        rows = f"--max-running-requests={DRAFTER_ROWS}"
        on_core = [{"prefix": ("taskset", "-c", str(core)), "env": NO_CHECKS} for core in (0, 1)]
        drafter = setup.start("drafter", "draft", "--spectre-role=draft", link, rows, **on_core[1])
        flags = (
            "--speculative-algorithm=SPECTRE",
            "--spectre-mode=ordinary",
            "--max-running-requests=80",
            link,
        )
        targets = {name: setup.start(name, "target", *flags, **on_core[0]) for name in STREAMS}
        drafter.ready()
        prompts = [prompt_of(seed) for seed in range(16)]
        outputs = targets["light"].ready().generate(prompts, 150)
        replies = [(prompt, output["output_ids"]) for prompt, output in zip(prompts, outputs, strict=True)]
        light = max(drafter.status()["targets"], key=lambda target: target["rows"])["id"]
        for name in ("heavy", "light"):
            setup.stack.enter_context(Traffic(targets[name].ready(), replies, STREAMS[name]))
        snapshots = []
        for _ in range(WINDOWS + 1):
            snapshots.append(
                {"light" if t["id"] == light else "heavy": t for t in drafter.status()["targets"]}
            )
            time.sleep(WINDOW_SECONDS)

        def ratio(count: str, first: int, last: int) -> float:
            gains = {name: snapshots[last][name][count] - snapshots[first][name][count] for name in STREAMS}
            return round(gains["light"] / gains["heavy"], 3)

        figures = {
            f"light_over_heavy_{count}": {
                "overall": ratio(count, 0, WINDOWS),
                "windows": [ratio(count, index, index + 1) for index in range(WINDOWS)],
            }
            for count in ("steps", "rows")
        }
    save("fairness", {"streams": STREAMS, **figures})


if __name__ == "__main__":
    main()
