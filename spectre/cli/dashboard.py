"""`spectre dashboard`: writes out this release's Grafana dashboard and alert rules."""

import argparse
from importlib.resources import files
from pathlib import Path

from spectre.cli import printable

_USES = {
    "grafana-dashboard.json": "import it in Grafana",
    "prometheus-alerts.yaml": "add it to Prometheus's rule_files",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory",
        nargs="?",
        type=Path,
        default=Path(),
        metavar="DIR",
        help="where to write the two files (default: here); a file that differs is never overwritten",
    )


def run(args: argparse.Namespace) -> int:
    shipped = files("spectre.cli") / "monitoring"
    contents = {args.directory / name: (shipped / name).read_bytes() for name in _USES}
    try:
        for path, content in contents.items():
            if path.exists() and path.read_bytes() != content:
                raise ValueError(
                    f"{printable(path)} exists and differs; move it away, or name another folder"
                )
        args.directory.mkdir(parents=True, exist_ok=True)
        for path, content in contents.items():
            path.write_bytes(content)
    except OSError as error:
        raise ValueError(
            f"cannot write {printable(error.filename)}: {error.strerror}; name another folder"
        ) from None
    for path in contents:
        print(f"{printable(path)}: {_USES[path.name]}")
    return 0
