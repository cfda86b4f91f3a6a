"""Remembers when a run of many experiments began, so that resuming it takes in no older results."""

import json
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from spectre.bench.endpoint import BenchError
from spectre.bench.results import Results


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    started: str
    is_resumed: bool

    @classmethod
    def open(cls, folder: Path, resume: bool) -> "Checkpoint":
        path = folder / ".last-run.json"
        last = json.loads(path.read_text()) if path.exists() else None
        if last and resume:
            return cls(path, last["started"], True)
        if last and not last["is_finished"]:
            raise BenchError(
                f"the run of {last['started']} is unfinished; add --resume, or delete {path} to start again"
            )
        return cls(path, datetime.now(timezone.utc).isoformat(timespec="seconds"), False)

    def covers(self, results: Path) -> bool:
        """Whether this run wrote them. A file is replaced only when its first new cell is saved."""
        if not (self.is_resumed and results.exists()):
            return False
        document = Results.load(results).document
        return document.get("started", document.get("saved", "")) >= self.started

    def save(self, is_finished: bool) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps({"started": self.started, "is_finished": is_finished}))
