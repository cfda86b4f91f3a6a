import argparse
import json
import subprocess
import sys

import pytest

from spectre.bench import options
from spectre.cli import bench, main
from spectre.settings import RELEASE


def test_help_imports_no_subcommand():
    code = "import sys, spectre.cli\ntry: spectre.cli.main([])\nfinally: print(sorted(sys.modules))"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "keygen" in output
    assert not any(f"'{name}'" in output for name in ("spectre.cli.serve", "rich", "aiohttp", "sglang"))


def test_the_version(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["--version"])
    assert (stop.value.code, capsys.readouterr().out) == (0, f"spectre {RELEASE}\n")


def test_a_repeated_bench_flag_keeps_every_value():
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    flags = "--systems plain --systems auto --concurrency 1 --concurrency 4 8 --draft-qps 2 --draft-qps 3"
    drafters = ["--spectre-args=--spectre-drafters a:1,b:2", "--spectre-args=--spectre-drafters=c:3"]
    args = parser.parse_args([*flags.split(), *drafters, "--target-args=--device cpu"])
    assert (args.systems, args.concurrency) == (["plain", "auto"], [1, 4, 8])
    assert (args.draft_qps, args.request_rate) == ([2, 3], [0])
    passed_on = options.setup_from(args, 1).spectre_flags
    assert passed_on == ("--spectre-drafters", "a:1,b:2", "--spectre-drafters", "c:3")


def test_printing_requests_needs_no_server_or_model():
    code = (
        "import sys, spectre.cli\n"
        "spectre.cli.main('bench --print-requests --num-prompts 3 --max-tokens 5'.split())\n"
        "assert not {'sglang', 'torch', 'matplotlib'} & set(sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    requests = [json.loads(line) for line in output.splitlines()]
    assert [(r["messages"][-1]["role"], r["max_tokens"]) for r in requests] == [("user", 5)] * 3


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("launch", "invalid choice"),
        ("bench --frobnicate", "--frobnicate"),
        ("bench --concurrency 0", "positive whole number"),
        ("bench --temperature nan", "at least 0"),
        ("bench --systems fastest", "unknown system 'fastest'"),
        ("bench --systems plain:4", "takes a width"),
        ("bench --dataset gsm8k --dataset-path missing.jsonl --print-requests", "missing.jsonl"),
        ("control 127.0.0.1:1", "nothing to change"),
        ("control 127.0.0.1:1 --mode fastest", "invalid choice"),
        ("control 127.0.0.1:1 --drain --resume", "not allowed with"),
        ("control 127.0.0.1:1 --drain --mode auto", "for a drafter"),
        ("control 127.0.0.1:1 --add-drafter http://a:1", "HOST:PORT"),
        ("control 127.0.0.1:1 --remove-drafter a\x1b[2J:1", "'a\\x1b[2J:1'"),
        ("serve --tp many", "--tp must be"),
        ("serve some-model", "--target"),
    ],
)
def test_a_mistake_gets_one_line(command, cause, capsys):
    try:
        status = main(command.split())
    except SystemExit as stop:
        status = stop.code
    (line,) = capsys.readouterr().err.splitlines()
    assert status != 0
    assert cause in line
