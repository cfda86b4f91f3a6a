"""A run on one real card. The drafter shares it, then has an emulated card of its own, then is absent."""

from __future__ import annotations

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

from benchmarks.card.script import Script
from benchmarks.card.stage import TARGET_FLAGS, Stage, since
from benchmarks.costs import PAIRS
from benchmarks.simulation.cards import Cards
from benchmarks.simulation.traces import Trace
from rigs.servers import free_port
from spectre.bench.systems import System
from spectre.link.orders import PATH

_WARM_UP_TOKENS = 96
_CONTEXT = 8192


class RealRun:
    def __init__(self, options: argparse.Namespace, cards: Cards, folder: Path) -> None:
        self._options, self._cards = options, cards
        self._trace = Trace.load(options.dataset, prompt=options.prompt)
        self._script = Script([self._trace])
        vocab_size = min(shape["vocab_size"] for shape in PAIRS[options.pair])
        self._stage = Stage(options, folder, self._script, vocab_size)

    def run(self) -> None:
        link = f"--spectre-zmq-port={free_port()}"
        rows, drafts = f"--max-running-requests={max(self._options.batches)}", (link, "--spectre-role=draft")
        with self._start("drafter", "draft", *drafts) as drafter:
            with self._start("plain", "target", rows) as plain:
                drafter.ready()
                self._measure(plain.ready(), "plain", None)
            with self._start("target", "target", link, rows, *TARGET_FLAGS) as target:
                self._measure_systems(target.ready(), "sharing the card")
                drafter.kill()
                target.await_drafters(0)
                second_card = self._cards, _CONTEXT
                with self._stage.start_emulated("emulated", "draft", *second_card, *drafts) as emulated:
                    emulated.ready()
                    self._measure_systems(target, "emulated")
                target.await_drafters(0)
                self._stage.retune(target, System.parse("auto"), self._trace)
                self._measure(target, "auto", "absent")

    def _start(self, name: str, role: str, *flags: str) -> Any:
        options = self._options
        # Drafts may use half of the drafter's pool, and its branches need room too.
        kv_tokens = (3 if role == "draft" else 2) * max(options.batches) * (options.prompt + options.tokens)
        limits = f"--context-length={_CONTEXT}", f"--max-total-tokens={kv_tokens}"
        return self._stage.start_real(name, role, *flags, *limits)

    def _measure_systems(self, target: Any, drafter: str) -> None:
        target.await_drafters(1)
        for name in self._options.systems:
            self._stage.retune(target, System.parse(name), self._trace)
            self._measure(target, name, drafter)

    def _measure(self, server: Any, system: str, drafter: str | None) -> None:
        options, cells = self._options, self._stage.cells
        for batch in options.batches:
            self._decode(server, batch, 0, min(_WARM_UP_TOKENS, options.tokens) if drafter else 8)
            for is_on in (False, True) if drafter else ():  # Its status then covers this batch alone.
                server.post(PATH, {"speculation": is_on}).raise_for_status()
            before = server.status() if drafter else None
            rates = [self._decode(server, batch, trial, options.tokens) for trial in range(options.trials)]
            cell = {"system": system, "drafter": drafter, "batch": batch, "tokens_per_second": rates}
            cells.append(cell | (since(before, server) if before else {}))
            plain = next(other for other in cells if other["batch"] == batch)["tokens_per_second"]
            gain = cells[-1]["last_minute"]["gain_with_prefill"] if before else None
            ratios = [rate / base for rate, base in zip(rates, plain, strict=True)]
            print(
                f"{system:9} {drafter or '':17} batch {batch:3}: {statistics.median(rates):7.1f} tokens/s, "
                f"{statistics.median(ratios):.2f}× plain ({min(ratios):.2f}–{max(ratios):.2f})"
                + (f"; status says {gain:.2f}×" if gain else ""),
                flush=True,
            )
            self._stage.save()

    def _decode(self, server: Any, batch: int, trial: int, tokens: int) -> float:
        """Tokens a second, from one batch's arrival to its last reply. All but a prompt's end is cached."""
        steps, trials = len(self._trace.ranks), self._options.trials
        starts = [(index * trials + trial) * steps // (batch * trials) for index in range(batch)]
        prompts = [self._script.prompt(0, at, self._options.prompt, seed) for seed, at in enumerate(starts)]
        began = time.monotonic()
        replies = server.generate(prompts, tokens, ignore_eos=True)
        seconds = time.monotonic() - began
        for prompt, reply in zip(prompts, replies, strict=True):
            self._stage.check("target", prompt, reply["output_ids"])
        return round(sum(len(reply["output_ids"]) for reply in replies) / seconds, 2)
