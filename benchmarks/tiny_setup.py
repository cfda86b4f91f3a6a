"""What the benchmarks on tiny generated models share: a scratch pair of models."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rigs.servers import Sglang
from rigs.tiny_models import PARTLY_RIGHT_NOISE, build_tiny_model

NO_CHECKS = {"SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_BUSY": "0", "SGLANG_CHECK_KV_PAGE_INVARIANTS": "0"}


@dataclass(frozen=True)
class TinySetup:
    folder: Path
    stack: contextlib.ExitStack

    def start(self, name: str, model: str, *flags: object, **options: Any) -> Any:
        """`model` is "target" or "draft". The server stops with the set-up."""
        return self.stack.enter_context(Sglang(name, self.folder / model, self.folder, *flags, **options))


@contextlib.contextmanager
def tiny_setup() -> Iterator[TinySetup]:
    with tempfile.TemporaryDirectory(prefix="spectre-tiny-") as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        build_tiny_model(folder / "target", seed=1)
        build_tiny_model(folder / "draft", seed=1, noise=PARTLY_RIGHT_NOISE, layers=2)
        yield TinySetup(folder, stack)
