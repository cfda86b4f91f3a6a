"""What a run on a real card and one on an emulated card share: scripted servers, and the result file."""

from __future__ import annotations

import argparse
import json
import os
import pickle
import secrets
import shlex
import string
from pathlib import Path
from typing import Any

import psutil

from benchmarks.card.script import VOCAB_SIZE, Script
from benchmarks.card.scripted_server import PART_VARIABLE, Part
from benchmarks.costs import PAIRS
from benchmarks.simulation.cards import Cards
from benchmarks.simulation.traces import Trace
from benchmarks.tiny_setup import NO_CHECKS
from rigs.servers import Sglang
from rigs.tiny_models import build_tiny_model
from spectre.bench.endpoint import ADMIN_KEY_VARIABLE, BenchError
from spectre.bench.results import describe_machine
from spectre.bench.systems import System
from spectre.host.release import VERSION
from spectre.sim.machine import GRAPH_BATCHES

FORMAT_VERSION = 1
_TOTALS = (
    *("sequence_rounds", "committed_tokens", "accepted_tokens", "lookup_accepted_tokens"),
    *("verify_seconds", "draft_wait_seconds", "timeouts"),
)
TARGET_FLAGS = ("--spectre-role=target", "--spectre-no-self-check")
MOST_RUNNING = GRAPH_BATCHES[-1]
# It only has to load. Its KV is a few bytes a token, so that a card's whole pool fits.
_STAND_IN = PAIRS["tiny"][1] | {"head_dim": 8, "vocab_size": VOCAB_SIZE}
# An H200's defaults, where the CPU platform has others
_CARD_FLAGS = (
    *("--attention-backend=fa3", "--chunked-prefill-size=8192"),
    *("--cuda-graph-bs-decode", *GRAPH_BATCHES),
)
_CARD_VARIABLES = {
    "SGLANG_PLATFORM": "spectre_cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "SGLANG_ENABLE_WAR_BARRIER": "1",
    # Requests are stopped long before their limit, so no memory need be set aside for it.
    "SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "16",
}


class Stage:
    def __init__(self, options: argparse.Namespace, folder: Path, script: Script, vocab_size: int) -> None:
        self._options, self._folder, self._script = options, folder, script
        self.cells: list[dict[str, Any]] = []
        if VERSION != "0.5.23":  # These servers would refuse a change of mode without a key.
            os.environ.setdefault(ADMIN_KEY_VARIABLE, secrets.token_hex())
        # As large as the model's vocabulary, since a drafter ranks only tokens that exist.
        path = build_tiny_model(folder / "tokenizer", seed=0, context=2**20) / "tokenizer.json"
        tokenizer = json.loads(path.read_text())
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary |= {f"w{token}": token for token in range(len(vocabulary), vocab_size)}
        tokenizer["model"]["merges"] = []  # So the warm-up's text is within any model's vocabulary.
        path.write_text(json.dumps(tokenizer))

    def start_real(self, name: str, role: str, *flags: object) -> Any:
        shape = PAIRS[self._options.pair][role == "draft"]
        return self._start(
            name, shape, Part(role, self._script, shape["vocab_size"]), "scripted_server", {}, flags
        )

    def start_emulated(
        self, name: str, role: str, cards: Cards, context: int, *flags: object, shares_core: bool = False
    ) -> Any:
        cores, is_drafter = sorted(os.sched_getaffinity(0)), role == "draft"
        log = self.log_of(name)
        log.write_bytes(b"")
        costs = cards.drafter if is_drafter else cards.target
        part = Part(
            role, self._script, VOCAB_SIZE, costs, cards.tree_seconds, log, cores[-is_drafter], shares_core
        )
        # A drafter on a card has thousands of rows, and uses at most these.
        rows = 4 * MOST_RUNNING if is_drafter else MOST_RUNNING
        limits = f"--max-total-tokens={costs.kv_tokens}", f"--max-running-requests={rows}"
        flags = (*_CARD_FLAGS, *limits, f"--context-length={context}", *flags)
        shape = _STAND_IN | {"max_position_embeddings": context}
        return self._start(name, shape, part, "emulated_server", _CARD_VARIABLES, flags)

    def retune(self, target: Any, system: System, trace: Trace) -> None:
        """Its controller then starts with nothing learned."""
        is_given = "--spectre-context-keep" in self._options.target_args
        keep = {} if is_given else {"context_keep": trace.context_keep or 0}
        target.retune(mode=system.kind, width=system.width, **keep)

    def log_of(self, name: str) -> Path:
        return self._folder / f"{name}.forwards"

    def check(self, role: str, prompt: list[int], reply: list[int]) -> None:
        if (place := self._script.first_wrong(role, prompt, reply)) is not None:
            raise BenchError(f"a reply of the {role} is wrong from its token {place}: {reply[: place + 8]}")

    def save(self, **setup: Any) -> None:
        setup = {
            name: getattr(self._options, name) for name in ("pair", "dataset", "prompt", "tokens")
        } | setup
        document = {"format_version": FORMAT_VERSION, **describe_machine(), **setup, "cells": self.cells}
        self._options.output.write_text(json.dumps(document, indent=1) + "\n")

    def _start(
        self, name: str, shape: dict[str, Any], part: Part, module: str, variables: dict[str, str], flags: Any
    ) -> Any:
        (model := self._folder / name).mkdir(exist_ok=True)
        (model / "config.json").write_text(json.dumps(shape))
        (model / "part").write_bytes(pickle.dumps(part))
        kind = name.rstrip(string.digits)
        own_flags = {"target": self._options.target_args, "drafter": self._options.draft_args}.get(kind, "")
        return Sglang(
            *(name, model, self._options.output.with_suffix(".logs")),
            *("--load-format=dummy", f"--tokenizer-path={self._folder / 'tokenizer'}"),
            *("--disable-prefill-cuda-graph", *flags, *shlex.split(own_flags)),
            module=f"benchmarks.card.{module}",
            env=NO_CHECKS | variables | {PART_VARIABLE: str(model / "part")},
        )


def give_way(server: Any) -> Any:
    """Once it is ready, its HTTP server and detokenizer run only while no scheduler wants the core."""
    launcher, schedulers = psutil.Process(server.ready().server.process.pid), server.schedulers()
    for process in {launcher, *launcher.children(recursive=True)}.difference(schedulers):
        os.sched_setscheduler(process.pid, os.SCHED_IDLE, os.sched_param(0))
    return server


def status_of(server: Any) -> dict[str, Any]:
    """An error that the server contained, such as an early read, fails the run."""
    if (status := server.status())["totals"]["internal_errors"]:
        raise BenchError(f"the {status['role']} had an internal error; see {server.server.log_path}")
    return status


def since(before: dict[str, Any], target: Any) -> dict[str, Any]:
    """A cell's part of the status."""
    after = status_of(target)
    totals = {name: after["totals"][name] - before["totals"][name] for name in _TOTALS}
    return {"totals": totals, "tree_rounds": after["tree_rounds"] - before["tree_rounds"]} | {
        key: after[key] for key in ("live", "last_minute", "diagnosis", "eager_rounds")
    }
