"""Times a real target of the paper's size against plain decoding, on one card. It needs no download.

    python -m benchmarks.costs --output costs.json
    python -m benchmarks.card --costs costs.json --output card.json

The weights are random, and drafts pass as they did in the recorded traces. The drafter is first a real server
that shares the card, then an emulation of one on a second card, and then absent.
"""

import argparse
import contextlib
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.card import emulated_drafter
from benchmarks.card.scripted_server import SCRIPT_VARIABLE
from benchmarks.costs import PAIRS
from benchmarks.simulation.machines import measured_card
from benchmarks.simulation.traces import DATASETS, Trace
from benchmarks.tiny_setup import NO_CHECKS
from rigs.servers import Sglang, free_port
from rigs.tiny_models import build_tiny_model
from spectre.bench.results import describe_machine
from spectre.bench.systems import System
from spectre.link.protocol import fingerprint

FORMAT_VERSION = 1
_WARM_UP_TOKENS = 96
_LEAST_VOCABULARY = 2**15  # A trace's tokens, and others for the prompts.
_TOTALS = ("sequence_rounds", "committed_tokens", "verify_seconds", "draft_wait_seconds", "timeouts")


class Card:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self._options, self._folder, self._port = options, folder, free_port()
        self._trace = Trace.load(options.dataset)
        sizes = [max(shape["vocab_size"], _LEAST_VOCABULARY) for shape in PAIRS[options.pair]]
        for role, shape, size in zip(("target", "draft"), PAIRS[options.pair], sizes, strict=True):
            (folder / role).mkdir()
            (folder / role / "config.json").write_text(json.dumps(shape | {"vocab_size": size}))
        self._vocabulary = _write_tokenizer(folder / "tokenizer", min(sizes))
        self.cells: list[dict[str, Any]] = []

    def start(self, name: str, model: str, *flags: str) -> Any:
        options = self._options
        # Drafts may use half of the drafter's pool, and its branches need room too.
        kv_tokens = (3 if model == "draft" else 2) * max(options.batches) * (options.prompt + options.tokens)
        return Sglang(
            *(name, self._folder / model, options.output.with_suffix(".logs"), *flags),
            *("--load-format=dummy", f"--tokenizer-path={self._folder / 'tokenizer'}"),
            *("--context-length=8192", "--disable-prefill-cuda-graph"),
            f"--max-total-tokens={kv_tokens}",
            module="benchmarks.card.scripted_server",
            env=NO_CHECKS | {SCRIPT_VARIABLE: f"{model}:{options.dataset}"},
        )

    def run(self) -> None:
        link, rows = (
            f"--spectre-zmq-port={self._port}",
            f"--max-running-requests={max(self._options.batches)}",
        )
        with self.start("drafter", "draft", link, "--spectre-role=draft") as drafter:
            with self.start("plain", "target", rows) as plain:
                drafter.ready()
                self.measure(plain.ready(), "plain", None)
            with self.start("target", "target", link, rows, "--spectre-role=target") as target:
                self.measure_systems(target.ready(), "sharing the card")
                drafter.kill()
                target.await_drafters(0)
                with self.emulated_drafter():
                    self.measure_systems(target, "emulated")
                target.await_drafters(0)
                target.retune(mode="auto", width=System.parse("auto").width)
                self.measure(target, "auto", "absent")

    @contextlib.contextmanager
    def emulated_drafter(self) -> Iterator[None]:
        machine = measured_card(self._options.costs, self._options.prompt)
        arguments = self._port, self._trace, machine, fingerprint(self._vocabulary), len(self._vocabulary)
        process = multiprocessing.get_context("fork").Process(target=emulated_drafter.serve, args=arguments)
        process.start()
        try:
            yield
        finally:
            process.kill()

    def measure_systems(self, target: Any, drafter: str) -> None:
        target.await_drafters(1)
        for name in self._options.systems:
            system = System.parse(name)
            target.retune(mode=system.kind, width=system.width)
            self.measure(target, name, drafter)

    def measure(self, server: Any, system: str, drafter: str | None) -> None:
        options = self._options
        for batch in options.batches:
            self.decode(server, batch, 0, min(_WARM_UP_TOKENS, options.tokens) if drafter else 8)
            before = server.status() if drafter else None
            rates = [self.decode(server, batch, trial, options.tokens) for trial in range(options.trials)]
            cell = {"system": system, "drafter": drafter, "batch": batch, "tokens_per_second": rates}
            if before:
                after = server.status()
                cell["totals"] = {name: after["totals"][name] - before["totals"][name] for name in _TOTALS}
                cell |= {key: after[key] for key in ("live", "diagnosis", "eager_rounds")}
            self.cells.append(cell)
            plain = next(other for other in self.cells if other["batch"] == batch)["tokens_per_second"]
            ratios = [rate / base for rate, base in zip(rates, plain, strict=True)]
            print(
                f"{system:9} {drafter or '':17} batch {batch:3}: {statistics.median(rates):7.1f} tokens/s, "
                f"{statistics.median(ratios):.2f}× plain ({min(ratios):.2f}–{max(ratios):.2f})",
                flush=True,
            )
            self.save()

    def decode(self, server: Any, batch: int, trial: int, tokens: int) -> float:
        """Tokens a second, from one batch's arrival to its last reply. All but a prompt's end is cached."""
        trace, trials = self._trace, self._options.trials
        starts = [(index * trials + trial) * len(trace.ranks) // (batch * trials) for index in range(batch)]
        prompts = [self._filler(index) + trace.prompt(start, 1) for index, start in enumerate(starts)]
        began = time.monotonic()
        replies = server.generate(prompts, tokens, ignore_eos=True)
        seconds = time.monotonic() - began
        for prompt, reply in zip(prompts, replies, strict=True):
            expected = [trace.next_token(token) for token in (prompt[-1], *reply["output_ids"])][:tokens]
            if reply["output_ids"] != expected:
                raise SystemExit(f"a reply is wrong: {reply['output_ids']}, and not {expected}")
        return round(batch * tokens / seconds, 2)

    def _filler(self, seed: int) -> list[int]:
        return random.Random(seed).choices(
            range(self._trace.vocab_size, len(self._vocabulary)), k=self._options.prompt - 1
        )

    def save(self) -> None:
        setup = {name: getattr(self._options, name) for name in ("pair", "dataset", "prompt", "tokens")}
        document = {"format_version": FORMAT_VERSION, **describe_machine(), **setup, "cells": self.cells}
        self._options.output.write_text(json.dumps(document, indent=1) + "\n")


def _write_tokenizer(folder: Path, size: int) -> dict[str, int]:
    """As large as the model's vocabulary, since a drafter ranks only tokens that exist."""
    path = build_tiny_model(folder, seed=0, context=2**17) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"w{token}": token for token in range(len(vocabulary), size)}
    path.write_text(json.dumps(tokenizer))
    return vocabulary


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="benchmarks.card", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--pair", choices=PAIRS, default="qwen3-32b")
    parser.add_argument("--costs", type=Path, required=True, help="from benchmarks.costs, for this pair")
    parser.add_argument("--dataset", choices=DATASETS, default="gsm8k", help="whose trace to replay")
    parser.add_argument("--systems", nargs="+", default=["auto", "hybrid"])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64, 128])
    parser.add_argument("--prompt", type=int, default=256, help="tokens; one of the contexts in --costs")
    parser.add_argument("--tokens", type=int, default=192)
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()
    if min(*options.batches, options.tokens, options.trials) < 1:
        parser.error("--batches, --tokens and --trials must be positive")
    try:
        measured_card(options.costs, options.prompt)
        for name in options.systems:
            if not System.parse(name).is_spectre:
                parser.error(f"--systems takes SPECTRE's modes, such as auto or hybrid:8, not {name}")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    with tempfile.TemporaryDirectory() as folder:
        Card(options, Path(folder)).run()


if __name__ == "__main__":
    main()
