"""Whether this process was meant to have a GPU, told without the driver, which may be what is broken."""

import os
from importlib.util import find_spec
from pathlib import Path

CPU_PLATFORM = "spectre_cpu"
ADVICE = f"repair the driver or torch, or set SGLANG_PLATFORM={CPU_PLATFORM} to serve on the CPU"

_ROOT = Path("/")
_NVIDIA, _AMD = "0x10de", "0x1002"
_DISPLAY, _ACCELERATOR = "0x03", "0x12"


def sign_of_gpu() -> str | None:
    """Names one thing that promises a GPU. None if nothing does, or if the user has hidden them."""
    if _hidden():
        return None
    return _granted_to_container() or _device_node() or _pci_card()


def _hidden() -> bool:
    names = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
    # A list ends at its first entry that is neither an index nor an id, so "", "-1" and "none" all hide.
    firsts = (os.environ[name].split(",")[0].strip() for name in names if name in os.environ)
    return any(not first.isdigit() and not first.startswith(("GPU-", "MIG-")) for first in firsts)


def _granted_to_container() -> str | None:
    for name in ("NVIDIA_VISIBLE_DEVICES", "AMD_VISIBLE_DEVICES"):
        # CUDA images set "all" themselves, wherever they run.
        if os.environ.get(name, "") not in ("", "none", "void", "all"):
            return f"{name}={os.environ[name]}"
    return None


def _device_node() -> str | None:
    nodes = sorted(_ROOT.glob("dev/nvidia[0-9]*"))
    if _torch_is_for_amd():
        nodes += _ROOT.glob("dev/kfd")
    return f"/dev/{nodes[0].name}" if nodes else None


def _pci_card() -> str | None:
    """A driver that failed to load leaves no device node."""
    if not _has_the_hosts_devices():
        return None
    kinds = {(_NVIDIA, _DISPLAY), (_AMD, _ACCELERATOR)}
    if _torch_is_for_amd():
        kinds.add((_AMD, _DISPLAY))
    for card in sorted(_ROOT.glob("sys/bus/pci/devices/*")):
        kind = (card / "vendor").read_text().strip(), (card / "class").read_text()[:4]
        lent_to_a_guest = (card / "driver").resolve().name == "vfio-pci"
        if kind in kinds and not lent_to_a_guest:
            return f"PCI device {card.name}"
    return None


def _has_the_hosts_devices() -> bool:
    """A container sees all of its host's PCI devices, but gets a /dev of its own."""
    table = _ROOT / "proc/self/mounts"
    mounts = [line.split() for line in table.read_bytes().splitlines()] if table.exists() else []
    return [kind for _, place, kind, *_ in mounts if place == b"/dev"][-1:] == [b"devtmpfs"]


def _torch_is_for_amd() -> bool:
    """AMD's integrated graphics look like its cards, so these count only if torch was installed for them."""
    torch = find_spec("torch")
    return bool(torch and torch.origin and (Path(torch.origin).parent / "lib/libtorch_hip.so").exists())
