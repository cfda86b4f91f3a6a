"""`spectre keygen`: makes the keys of the link."""

import argparse
import sys
from pathlib import Path

from spectre.link.keys import ADMIN_FILE, DRAFTER, TARGET, KeyFileError, generate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory",
        nargs="?",
        type=Path,
        default=Path("spectre-keys"),
        metavar="DIR",
        help="where to write the keys (default: %(default)s); a drafter key already there is kept",
    )
    parser.add_argument(
        "--target",
        nargs="+",
        action="extend",
        metavar="NAME",
        help=f"write a key for each of these targets (default: one, named {TARGET})",
    )


def run(args: argparse.Namespace) -> int:
    names = args.target or [TARGET]
    try:
        written = generate(args.directory, names)
    except KeyFileError as error:
        print(f"spectre keygen: {error}", file=sys.stderr)
        return 1
    print("Copy each folder to its server alone, and pass it as --spectre-keys:")
    print(f"  {args.directory / DRAFTER}  ->  every drafter")
    for name in names:
        print(f"  {args.directory / name}  ->  the target {name!r}")
    print(f"To give a server an admin key too, pass its folder's {ADMIN_FILE} as --config.")
    if args.directory / DRAFTER / f"{DRAFTER}.secret" not in written:
        print("The drafter keeps its key. Restart it with the updated folder to admit the new targets.")
    return 0
