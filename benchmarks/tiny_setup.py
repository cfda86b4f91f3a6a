"""What the benchmarks on tiny generated models share: a scratch pair of models, and the result file."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from rigs.servers import Sglang
from rigs.tiny_models import PARTLY_RIGHT_NOISE, build_tiny_model
from spectre.bench.results import describe_machine

FORMAT_VERSION = 1
RESULTS = Path(__file__).parent / "results"
NO_CHECKS = {"SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_BUSY": "0", "SGLANG_CHECK_KV_PAGE_INVARIANTS": "0"}


@dataclass(frozen=True)
class TinySetup:
    folder: Path
    stack: contextlib.ExitStack

    def start(self, name: str, model: str, *flags: object, **options: Any) -> Any:
        """`model` is "target" or "draft". The server stops with the set-up."""
        return self.stack.enter_context(Sglang(name, self.folder / model, self.folder, *flags, **options))


@contextlib.contextmanager
def tiny_setup(draft_layers: int = 2) -> Iterator[TinySetup]:
    with tempfile.TemporaryDirectory(prefix="spectre-tiny-") as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        build_tiny_model(folder / "target", seed=1)
        build_tiny_model(folder / "draft", seed=1, noise=PARTLY_RIGHT_NOISE, layers=draft_layers)
        yield TinySetup(folder, stack)


def save(name: str, figures: dict[str, Any], folder: Path = RESULTS) -> None:
    print(json.dumps(figures, indent=1))
    saved = datetime.now(timezone.utc).isoformat(timespec="seconds")
    document = {"format_version": FORMAT_VERSION, "saved": saved, **describe_machine(), **figures}
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(document, indent=1) + "\n")
