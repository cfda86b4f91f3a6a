"""The versioned JSON file of a sweep."""

import json
import platform
import re
from dataclasses import dataclass
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from spectre.bench.endpoint import BenchError
from spectre.launch import machine

FORMAT_VERSION = 1
_PACKAGES = ("sglang-spectre", "sglang", "torch")


def describe_machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    versions = {name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)}
    return {
        "hardware": {
            "cpu": model[1] if model else platform.machine(),
            "cores": len(machine.usable_cores()),
            "memory_gb": round(psutil.virtual_memory().total / machine.GB),
            "gpus": machine.gpu_names(),
        },
        "versions": {"python": platform.python_version(), **versions},
    }


@dataclass
class Results:
    path: Path
    document: dict[str, Any]

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            document = json.loads(path.read_bytes())
        except ValueError as error:
            raise BenchError(f"{path} is not JSON: {error}") from None
        if not isinstance(document, dict) or document.get("format_version") != FORMAT_VERSION:
            raise BenchError(f"{path} does not hold results of format version {FORMAT_VERSION}")
        return cls(path, document)

    @classmethod
    def open(cls, path: Path, name: str, setup: dict[str, Any], notes: list[str], resume: bool) -> "Results":
        """An existing file is left alone until the first new cell is saved."""
        path.parent.mkdir(parents=True, exist_ok=True)
        setup = json.loads(json.dumps(setup))
        if resume and path.exists():
            results = cls.load(path)
            saved = results.document["setup"]
            if changed := [key for key in setup if saved.get(key) != setup[key]]:
                raise BenchError(f"cannot resume {path}: it was measured with another {', '.join(changed)}")
            return results
        started = datetime.now(timezone.utc).isoformat(timespec="seconds")
        header = {"format_version": FORMAT_VERSION, "name": name, "started": started, **describe_machine()}
        return cls(path, header | {"setup": setup, "notes": notes, "cells": []})

    @property
    def cells(self) -> list[dict[str, Any]]:
        return self.document["cells"]

    def has(self, identity: dict[str, Any]) -> bool:
        return any(all(cell[key] == value for key, value in identity.items()) for cell in self.cells)

    def add_paired_run(self, records: list[dict[str, Any]]) -> None:
        """Runs that took turns share a number, by which their trials are paired."""
        self.cells.extend([record | {"heat": len(self.cells)} for record in records])
        self.save()

    def save(self) -> None:
        # An interruption must leave the old file or the new one, never half of either.
        partial = self.path.with_name(self.path.name + ".partial")
        partial.write_text(json.dumps(self.document, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
        partial.replace(self.path)
