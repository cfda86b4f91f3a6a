"""This machine's devices and memory, and how a target and a drafter divide them."""

import itertools
import os
import re
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from spectre.cpu.gpu_signs import ADVICE, CPU_PLATFORM, sign_of_gpu

GB = 1e9
SERVER_OVERHEAD_BYTES = 3.5 * GB
SMALLEST_KV_BYTES = 0.5 * GB
# SGLang takes its fraction from what is free when it starts, so the target goes first.
SHARED_TARGET_FRACTION = 0.7
SHARED_DRAFT_FRACTION = 0.5


@dataclass(frozen=True)
class Placement:
    """Where one server runs: on `gpus`, or on `cores` if it has none."""

    gpus: tuple[str, ...] = ()
    cores: tuple[int, ...] = ()
    ranks: int = 1
    memory_fraction: float | None = None

    @property
    def devices(self) -> frozenset[str | int]:
        return frozenset(self.gpus or self.cores)

    def environment(self) -> dict[str, str]:
        environment = dict.fromkeys(("CUDA_VISIBLE_DEVICES", _gpu_list_variable()), ",".join(self.gpus))
        if self.cores:
            environment["OMP_NUM_THREADS"] = str(max(1, len(self.cores) // self.ranks))
        return environment

    def sglang_flags(self) -> list[str]:
        if not self.gpus:
            # Our CPU platform would choose the same, but SGLang's own does not.
            return ["--disable-overlap-schedule"]
        return ["--mem-fraction-static", str(self.memory_fraction)] if self.memory_fraction else []

    def __str__(self) -> str:
        kind, names = ("GPU", self.gpus) if self.gpus else ("core", self.cores)
        return f"{kind}{'s' * (len(names) > 1)} {','.join(map(str, names))}"


def gpu_names() -> list[str]:
    """The model name of every NVIDIA GPU. Asking torch would cost seconds and a CUDA context."""
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return listing.stdout.strip().splitlines()


def visible_gpus() -> tuple[str, ...]:
    """The GPUs to place servers on. Where a server would refuse to use the CPU, so does this."""
    if os.environ.get("SGLANG_PLATFORM") == CPU_PLATFORM or os.environ.get("SGLANG_USE_CPU_ENGINE") == "1":
        return ()
    gpus = _listed_gpus(len(gpu_names()))
    if not gpus and (sign := sign_of_gpu()):
        gpus = _gpus_that_torch_finds()
        if not gpus:
            raise RuntimeError(f"there is a GPU here ({sign}), but torch cannot use it; {ADVICE}")
    return gpus


def _gpu_list_variable() -> str:
    """AMD's runtime reads CUDA's variable, unless its own is set."""
    return "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"


def _chosen_gpus() -> list[str] | None:
    chosen = os.environ.get(_gpu_list_variable())
    return None if chosen is None else [name.strip() for name in chosen.split(",")]


def _listed_gpus(count: int) -> tuple[str, ...]:
    chosen = _chosen_gpus()
    if chosen is None or count == 0:
        return tuple(map(str, range(count)))
    # CUDA itself stops reading at the first entry that names no device.
    ids = ("GPU-", "MIG-")
    return tuple(itertools.takewhile(lambda n: int(n) < count if n.isdigit() else n.startswith(ids), chosen))


def _gpus_that_torch_finds() -> tuple[str, ...]:
    """For AMD's cards, and for containers without nvidia-smi."""
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return tuple((_chosen_gpus() or list(map(str, range(count))))[:count])


def usable_cores() -> tuple[int, ...]:
    return tuple(sorted(os.sched_getaffinity(0)))


def place_alone(gpus: tuple[str, ...], cores: tuple[int, ...], ranks: int = 1) -> Placement:
    if gpus and len(gpus) < ranks:
        raise ValueError(f"the target needs {ranks} GPUs, but only {len(gpus)} are visible")
    return Placement(gpus[:ranks], () if gpus else cores, ranks)


def place_pair(
    gpus: tuple[str, ...], cores: tuple[int, ...], ranks: int = 1, draft_ranks: int = 1
) -> tuple[Placement, Placement]:
    """The target's and the drafter's placement. They overlap only if nothing is left for the drafter."""
    if not gpus:
        split = len(cores) - max(1, len(cores) // 4)
        return Placement(cores=cores[:split] or cores, ranks=ranks), Placement(
            cores=cores[split:], ranks=draft_ranks
        )
    target = place_alone(gpus, cores, ranks)
    if len(gpus) >= ranks + draft_ranks:
        return target, Placement(gpus[ranks : ranks + draft_ranks], ranks=draft_ranks)
    if draft_ranks > 1:
        raise ValueError(f"the two servers need {ranks + draft_ranks} GPUs, but only {len(gpus)} are visible")
    return (
        replace(target, memory_fraction=SHARED_TARGET_FRACTION),
        Placement(gpus[-1:], memory_fraction=SHARED_DRAFT_FRACTION),
    )


def available_memory_bytes() -> float:
    available = float(psutil.virtual_memory().available)
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        path = Path("/sys/fs/cgroup", name)
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            available = min(available, float(limit))
    return available


def cpu_server_bytes(model: str) -> float:
    """Roughly the least a CPU server needs. Weights count only if a folder or the name gives their size."""
    weights = float(sum(file.stat().st_size for file in Path(model).glob("*.safetensors")))
    size = re.search(r"(?<![A-Za-z\d.])(\d+(?:\.\d+)?)([MB])(?![A-Z])", Path(model).name, re.IGNORECASE)
    if not weights and size:
        weights = 2 * float(size[1]) * (1e9 if size[2] in "Bb" else 1e6)
    return SERVER_OVERHEAD_BYTES + SMALLEST_KV_BYTES + weights
