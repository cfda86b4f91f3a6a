"""Sets `spectre plan`'s range, and the gain that a target's status reports, against the measured gain.

Each pair is planned from its plain server and its idle drafter. It is then measured on the same text, with
its batch full, and a server of its own decodes plainly. Prefills count in neither.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console

from benchmarks.card import log
from benchmarks.card.script import VOCAB_SIZE, Script
from benchmarks.card.stage import TARGET_FLAGS, Stage, give_way, status_of
from benchmarks.costs import PAIRS
from benchmarks.experiment import SAMPLE_SIZE, Inputs
from benchmarks.runner import launched, parser_of
from benchmarks.simulation import loads
from benchmarks.simulation.cards import Cards
from benchmarks.simulation.data_sheet import CARDS
from benchmarks.variants import AUTO, PLAIN
from rigs.servers import free_port
from spectre.bench.client import SILENCE_LIMIT_SECONDS, Load
from spectre.bench.data import Request, Workload
from spectre.bench.endpoint import BenchError, Endpoint
from spectre.bench.report import Grid, markdown
from spectre.bench.results import describe_machine
from spectre.bench.systems import System
from spectre.cli import attach_flag_values, run_guarded
from spectre.plan import report
from spectre.plan.forecast import Forecast, connect, forecast
from spectre.plan.server import Server
from spectre.target.stats import WINDOW_SECONDS

NAME, FORMAT_VERSION = "prediction", 1
CPU_USERS, CARD_USERS = (4, 1), (1, 16, 64)
_CPU_TOKENS, _PLAIN_TOKENS = 48, 6  # A plain step takes as long whatever it writes.
_CARD_TOKENS, _CARD_CONTEXT = 300, 40960  # for each request: to warm up, and again to be timed
_Part = dict[str, Any]


class _Stretch(NamedTuple):
    tokens: int
    seconds: float  # summed over the users
    began: float


def _plan(servers: tuple[Server, Server], workload: Workload, users: Sequence[int]) -> Forecast:
    found = forecast(servers, lambda limit: workload, Load(), sorted(users), Console(stderr=True))
    report.print_forecast(found, Console(stderr=True))
    return found


def _cell(users: int, measured: float, in_window: float, status: dict[str, Any]) -> _Part:
    """Status tells of its last minute, so that stretch is also measured by itself."""
    window = status["last_minute"]
    cell = {"users": users, "measured": measured, "measured_in_window": in_window, "status": window["gain"]}
    print(f"At concurrency {users}, decoding was {measured:.2f}× as fast.", file=sys.stderr)
    return cell | {"accepted_length_in_window": window["accepted_length"]}


def _on_the_cpu(args: argparse.Namespace) -> _Part:
    workload, cells = Inputs(args).workload("gsm8k", SAMPLE_SIZE, _CPU_TOKENS), []
    with launched(args) as fleet:
        fleet.prepare([PLAIN, AUTO], lambda waiting: None)
        with fleet.deploy(PLAIN) as plain, fleet.deploy(AUTO) as pair:
            assert pair.drafter
            plan = _plan(connect(plain.target.url, pair.drafter.url), workload, CPU_USERS)
            prompts, tokens = [each.prompt for each in plan.pair.recordings], workload.requests[0].max_tokens
            for users in CPU_USERS:
                batches = [prompts[first : first + users] for first in range(0, len(prompts), users)]
                cells.append(_take_turns(plain.target, pair.target, batches, tokens or 0))
    name = " with ".join(Path(model).name for model in (fleet.setup.target, fleet.setup.draft))
    return {"name": f"{name}, measured", "plan": report.as_json(plan), "cells": cells}


def _take_turns(plain: Endpoint, target: Endpoint, batches: list[list[list[int]]], tokens: int) -> _Part:
    """In whole passes over the batches, until the warm-up has left the window of the target's status."""
    _decode(target, batches[-1], tokens)
    began, trials = time.monotonic(), []
    for batch in cycle(batches):
        trials.append((_decode(plain, batch, _PLAIN_TOKENS), _decode(target, batch, tokens)))
        if len(trials) % len(batches) == 0 and (oldest := time.monotonic() - WINDOW_SECONDS) > began:
            break
    recent = [trial for trial in trials if trial[1].began > oldest] or trials[-1:]
    return _cell(len(batches[0]), _gain(trials), _gain(recent), target.spectre_states()[0])


def _gain(trials: Sequence[tuple[_Stretch, _Stretch]]) -> float:
    plain, ours = (sum(s.tokens for s in of) / sum(s.seconds for s in of) for of in zip(*trials, strict=True))
    return ours / plain


def _decode(server: Endpoint, prompts: list[list[int]], tokens: int) -> _Stretch:
    """From when every request has a token, until they have so many on average or one of them ends."""
    sampling = {"temperature": 0, "max_new_tokens": tokens * min(len(prompts), 2), "stream_interval": 1}
    body, began = {"input_ids": prompts, "sampling_params": sampling, "stream": True}, time.monotonic()
    counts: dict[int, int] = {}
    marks: dict[int, list[Any]] = defaultdict(list)
    with server.open("/generate", body, SILENCE_LIMIT_SECONDS) as response:
        for event in (json.loads(line[5:]) for line in response if line.startswith(b"data: {")):
            counts[index := event.get("index", 0)] = event["meta_info"]["completion_tokens"]
            if len(counts) == len(prompts):
                marks[index].append((counts[index], time.monotonic()))
            if event["meta_info"].get("finish_reason") or sum(counts.values()) >= tokens * len(prompts):
                break
        # Hanging up would leave them running for seconds, into the other server's turn.
        server.as_admin().call("/abort_request", {"abort_all": True})
        list(response)
    gained, seconds = (sum(own[-1][part] - own[0][part] for own in marks.values()) for part in (0, 1))
    if not gained:
        raise BenchError("a reply ended before its batch had run a step; choose another --seed")
    return _Stretch(gained, seconds, began)


def _on_the_card(args: argparse.Namespace) -> _Part:
    cards = Cards.load(args.card, "qwen3-32b")
    runs = [
        loads.Run.of(loads.Load(n), cards.target.kv_tokens, _CARD_TOKENS, _CARD_TOKENS) for n in CARD_USERS
    ]
    script, steps, cells = Script([runs[0].trace]), len(runs[0].trace.ranks), []
    length, starts = runs[-1].mean_context - _CARD_TOKENS // 2, range(0, steps, -(-steps // SAMPLE_SIZE))
    bodies = [{"prompt": script.prompt(0, at, length, at), "temperature": 0} for at in starts]
    workload = Workload(
        "scripted", [Request(str(n), [], _CARD_TOKENS, b) for n, b in enumerate(bodies)], {}, 0
    )
    with _emulated(cards, script, args.log_dir) as (stage, (plain, target, drafter)):
        # The stand-ins describe themselves as tiny models on a CPU.
        large, small = (
            replace(server, info=server.info | {"device": "cuda"}, config=config)
            for server, config in zip(connect(plain.url, drafter.url), PAIRS[cards.pair], strict=True)
        )
        plan = _plan((large, small), workload, CARD_USERS)
        for run in runs:
            stage.retune(target, System("auto"), run.trace)  # That also empties the window of its status.
            drafter.flush()
            forwards = _run_on_card(stage, script, target, run)
            status, cached = status_of(target), run.batch * (run.prompt + run.warm_up)
            whole, gains = forwards[forwards["requests"] == run.batch], []
            for ours in map(log.figures, (log.steady_part(forwards, run.batch, cached, run.tokens), whole)):
                # A plain step's cost is linear in the context, so it runs only at the stretch's middle.
                middle = replace(
                    run, prompt=round(ours["mean_context"]) - 20, warm_up=8, tokens=24 * run.batch
                )
                base = _run_on_card(stage, script, plain, middle)
                base = log.steady_part(base, run.batch, run.batch * (middle.prompt + 8), middle.tokens)
                gains.append(ours["tokens_per_second"] / log.figures(base)["tokens_per_second"])
            cells.append(_cell(run.batch, gains[0], gains[1], status))
    return {
        "name": f"Qwen3-32B with 0.6B, emulated `{args.card}`",
        "plan": report.as_json(plan),
        "cells": cells,
    }


@contextlib.contextmanager
def _emulated(cards: Cards, script: Script, logs: Path | None) -> Iterator[tuple[Stage, list[Any]]]:
    link = f"--spectre-zmq-port={free_port()}"
    roles = {"plain": (), "target": (link, *TARGET_FLAGS), "drafter": (link, "--spectre-role=draft")}
    output = (logs or Path(tempfile.mkdtemp(prefix="spectre-bench-"))) / "card"
    options = argparse.Namespace(target_args="", draft_args="", output=output)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stage, servers = Stage(options, Path(folder), script, VOCAB_SIZE), []
        for name, flags in roles.items():
            role = "draft" if name == "drafter" else "target"
            servers.append(
                stack.enter_context(stage.start_emulated(name, role, cards, _CARD_CONTEXT, *flags))
            )
        list(map(give_way, servers))[1].await_drafters(1)
        yield stage, servers


def _run_on_card(stage: Stage, script: Script, server: Any, run: loads.Run) -> Any:
    """The device's own log of it, since a client that streamed would take a core from the servers."""
    server.flush()
    path, prompts = (
        stage.log_of(server.spec.name),
        [script.prompt(0, at, run.prompt, at) for at in run.starts()],
    )
    earlier, cached = len(log.read(path)), run.batch * (run.prompt + run.warm_up)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(server.generate, prompts, run.most_tokens, ignore_eos=True)
        while not len(log.steady_part(forwards := log.read(path, earlier), run.batch, cached, run.tokens)):
            if call.done():
                raise BenchError(f"{run.load}: the batch ran short; see {server.server.log_path}")
            time.sleep(0.1)
        server.post("/abort_request", {"abort_all": True})
    return forwards


_PARTS: dict[str, Callable[[argparse.Namespace], _Part]] = {"cpu": _on_the_cpu, "card": _on_the_card}


def tables(path: Path) -> str:
    lines, sources = [], []
    for part in json.loads(path.read_text())["parts"].values():
        predictions = {each["concurrency"]: each for each in part["plan"]["predictions"]}
        for cell in sorted(part["cells"], key=lambda cell: cell["users"]):
            plan = predictions[cell["users"]]
            planned = f"{plan['speedup']:.2f}× ({plan['speedup_low']:.2f}–{plan['speedup_high']:.2f})"
            gains = (cell[name] for name in ("measured", "measured_in_window", "status"))
            measured, *recent = (f"{gain:.2f}×" if gain else "none" for gain in gains)
            lines.append([part["name"], str(cell["users"]), planned, measured, *reversed(recent)])
        sources.append(f"{part['hardware']['cpu']}, {part['date']}")
    header = ["Pair", "Users", "Plan (its range)", "Gain", "Status", "Gain in the minute of that status"]
    return f"{markdown(Grid('', header, lines))}\n\nRun on {' and '.join(dict.fromkeys(sources))}."


def _run(args: argparse.Namespace) -> int:
    path = args.results_dir / f"{NAME}.json"
    parts = json.loads(path.read_text()).get("parts", {}) if path.exists() else {}
    for name in args.only:
        parts[name] = _PARTS[name](args) | {"date": date.today().isoformat(), **describe_machine()}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"format_version": FORMAT_VERSION, "parts": parts}, indent=1) + "\n")
    print(tables(path))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = parser_of(__doc__)
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=list(_PARTS), help="(default: both)")
    parser.add_argument("--card", choices=CARDS, default="h200", help="to emulate (default: %(default)s)")
    args = parser.parse_args(attach_flag_values(sys.argv[1:] if argv is None else argv))
    if args.trials or args.resume or args.dry_run:
        parser.error("--trials, --resume and --dry-run are for benchmarks.all; choose a part with --only")
    return run_guarded("benchmarks.prediction", lambda: _run(args))


if __name__ == "__main__":
    sys.exit(main())
