"""The `spectre` command. Only the chosen subcommand's module is imported."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from spectre.settings import RELEASE

SUBCOMMANDS = {
    "serve": ("spectre.cli.serve", "start a target and its drafter on this machine"),
    "plan": ("spectre.cli.plan", "predict a pair's gain from two running plain servers"),
    "bench": ("spectre.cli.bench", "measure a running server, or launch systems and compare them"),
    "status": ("spectre.cli.status", "show what running servers are doing"),
    "control": ("spectre.cli.control", "change a running target or drafter"),
    "dashboard": ("spectre.cli.dashboard", "write the Grafana dashboard and the Prometheus alert rules"),
    "keygen": ("spectre.cli.keygen", "make keys for the link between target and drafter"),
}


class OneLineParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def printable(text: object) -> str:
    """One line, with whatever a terminal would act on spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def attach_flag_values(argv: Sequence[str]) -> list[str]:
    """Join `--draft-args --x` into one word, since argparse would take the value for a flag."""
    joined: list[str] = []
    for word in argv:
        if joined and joined[-1].startswith("--") and joined[-1].endswith("-args"):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def run_guarded(program: str, action: Callable[[], int]) -> int:
    """Run `action` so that a stop signal unwinds like Ctrl-C and an error is one line."""
    stops = [s for s in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(s) != signal.SIG_IGN]
    # A shell starts background jobs with SIGINT ignored, yet whoever sends one means it.
    previous = {s: signal.signal(s, signal.default_int_handler) for s in [signal.SIGINT, *stops]}
    try:
        return action()
    except KeyboardInterrupt:
        print(f"{program}: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:
        if os.environ.get("SPECTRE_TRACEBACK"):
            raise
        print(f"{program}: {' '.join(str(error).split()) or type(error).__name__}", file=sys.stderr)
        return 1
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _dispatch(name: str, argv: Sequence[str]) -> int:
    module_name, summary = SUBCOMMANDS[name]
    module = importlib.import_module(module_name)
    parser = OneLineParser(prog=f"spectre {name}", description=summary, allow_abbrev=False)
    module.add_arguments(parser)
    args, unknown = parser.parse_known_args(attach_flag_values(argv))
    if hasattr(args, "passthrough"):
        args.passthrough = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return int(module.run(args))


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = OneLineParser(
        prog="spectre",
        description="Speculative decoding for SGLang with a drafter borrowed from another server.",
        epilog="Set SPECTRE_TRACEBACK=1 to see where an error came from.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {RELEASE}")
    choices = parser.add_subparsers(dest="name", required=True)
    for name, (_, summary) in SUBCOMMANDS.items():
        choices.add_parser(name, help=summary)
    name = parser.parse_args(words[:1] or ["--help"]).name
    return run_guarded(f"spectre {name}", lambda: _dispatch(name, words[1:]))
