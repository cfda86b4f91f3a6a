"""`spectre plan`: predict a pair's gain from two running servers."""

import argparse
import json
from dataclasses import replace

from rich.console import Console

from spectre.bench import data
from spectre.bench.client import Load
from spectre.bench.options import non_negative, positive_int
from spectre.plan import report
from spectre.plan.forecast import LEAST_IN_FLIGHT, connect, forecast
from spectre.repeated_flags import Gather
from spectre.settings import MAX_BATCH_SIZE

CONCURRENCIES = (1, 4, 16)
PROMPTS, REPLY_TOKENS = 16, 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "running SGLang servers; their key is read from OPENAI_API_KEY"
    ).add_argument
    add(
        "--base-url",
        metavar="URL",
        required=True,
        help="the large model's, plain or with the speculation to beat",
    )
    add("--draft-url", metavar="URL", required=True, help="the small model's")
    data.add_arguments(parser, PROMPTS, f"the data set's own, up to {REPLY_TOKENS}")
    add = parser.add_argument_group("load").add_argument
    add(
        "--concurrency",
        nargs="+",
        action=Gather,
        type=_users,
        help=f"the requests in flight to predict for (default: {' '.join(map(str, CONCURRENCIES))}). "
        f"The largest, or {LEAST_IN_FLIGHT}, is also the most that are sent at once",
    )
    add("--temperature", type=non_negative, help="(default: 0, or each replayed request's own)")
    add("--ignore-eos", action="store_true", help="always generate --max-tokens")
    add("--seed", type=int, default=0, help="for the prompts")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def _users(text: str) -> int:
    if (users := positive_int(text)) > MAX_BATCH_SIZE:
        raise argparse.ArgumentTypeError(
            f"{users} is more than a target drafts for; give {MAX_BATCH_SIZE} or less"
        )
    return users


def _workload(args: argparse.Namespace, limit: data.PromptLimit | None) -> data.Workload:
    workload = data.load_from_arguments(args, seed=args.seed, fit=limit).sampled_at(args.temperature)
    most = args.max_tokens or REPLY_TOKENS
    requests = [replace(each, max_tokens=min(each.max_tokens or most, most)) for each in workload.requests]
    return replace(workload, requests=requests)


def run(args: argparse.Namespace) -> int:
    found = forecast(
        connect(args.base_url, args.draft_url),
        lambda limit: _workload(args, limit),
        Load(temperature=args.temperature or 0.0, seed=args.seed, ignore_eos=args.ignore_eos),
        sorted(set(args.concurrency or CONCURRENCIES)),
        Console(stderr=True, highlight=False, soft_wrap=True, emoji=False),
    )
    if args.json:
        print(json.dumps(report.as_json(found), indent=1))
    else:
        report.print_forecast(found, Console())
    return 0
