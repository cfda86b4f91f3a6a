"""Decides whether this process runs on our platform."""

import functools
import logging
import os
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec

from spectre.cpu.gpu_signs import ADVICE, CPU_PLATFORM, sign_of_gpu

logger = logging.getLogger(__name__)

_TORCH_ACCELERATORS = ("cuda", "xpu", "mps", "npu", "musa", "hpu", "mlu")
# These add their device to torch only once imported, which may happen after we are asked.
_VENDOR_PACKAGES = ("torch_npu", "torch_musa", "torch_mlu", "habana_frameworks")


def is_wanted() -> bool:
    """True if the user named this platform, or if SGLang has, and should have, nothing else to run on."""
    if chosen := os.environ.get("SGLANG_PLATFORM"):
        return chosen == CPU_PLATFORM
    if os.environ.get("SGLANG_USE_CPU_ENGINE") == "1" or _is_sglangs_cpu_build():
        return False
    if _has_accelerator() or _has_other_platform():
        return False
    # A GPU node that served from its CPU would look healthy, and be far too slow.
    if sign := sign_of_gpu():
        _explain_once(sign)
    return sign is None


@functools.cache
def _explain_once(sign: str) -> None:
    logger.warning("SPECTRE: there is a GPU here (%s), but torch cannot use it; %s", sign, ADVICE)


def _is_sglangs_cpu_build() -> bool:
    from spectre.host.release import DISTRIBUTION, tables

    return DISTRIBUTION == tables.OWN_CPU_BUILD


def _has_accelerator() -> bool:
    import torch

    backends = (getattr(torch, name, None) for name in _TORCH_ACCELERATORS)
    if any(backend is not None and backend.is_available() for backend in backends):
        return True
    return any(find_spec(package) is not None for package in _VENDOR_PACKAGES)


def _has_other_platform() -> bool:
    allowed = {name.strip() for name in os.environ.get("SGLANG_PLUGINS", "").split(",")} - {""}
    return any(
        _activates(plugin)
        for plugin in entry_points(group="sglang.srt.platforms")
        if plugin.name != CPU_PLATFORM and (not allowed or plugin.name in allowed)
    )


def _activates(plugin: EntryPoint) -> bool:
    try:
        return plugin.load()() is not None
    except Exception:  # SGLang logs a broken platform plugin and goes on without it.
        return False
