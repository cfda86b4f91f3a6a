"""Linear layers over weights packed once, so that a few rows cost little more than one."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn.functional import linear

from spectre.cpu import matmul

Linear = Callable[[torch.Tensor], torch.Tensor]

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# bfloat16 weights lose only bits below 2**-24 in float16; true float32 weights lose about 2e-4.
_MAX_RELATIVE_ERROR = 1e-5
# With AVX-512, FBGEMM passes over 512 inputs of every output once per 14 rows. With 1,024 outputs to a
# thread, later passes hit the L2 cache: a fifth faster above 14 rows, and 3% slower below. With AVX2,
# small panels only cost, so there a panel just bounds the memory for packing.
_PANEL_OUTPUTS = 1024 if _HAS_AVX512 else 16384
# Smaller weights stay in cache anyway.
_SPLIT_ELEMENTS = 1 << 22


def pack_linear(weight: torch.Tensor, bias: torch.Tensor | None = None) -> Linear:
    """The fastest available float32 `rows @ weight.T + bias` that keeps the weight's precision."""
    weight = weight.detach()
    bias = None if bias is None else bias.detach().float()
    if matmul.is_available() and matmul.fits(weight):
        return matmul.pack(weight, bias)
    if has_fbgemm() and survives_float16(weight):
        return _fbgemm_linear(weight, bias)
    weight = weight.float().contiguous()
    if torch.backends.mkldnn.is_available():
        return _onednn_linear(weight, bias)
    return lambda rows: linear(rows, weight, bias)


def has_fbgemm() -> bool:
    return "fbgemm" in torch.backends.quantized.supported_engines


def survives_float16(weight: torch.Tensor) -> bool:
    if weight.dtype == torch.float16:
        return True
    error = size = 0.0
    for part in weight.flatten().split(1 << 16):  # Parts that stay in cache.
        exact = part.float()
        lost = exact.half().float().sub_(exact)
        error += float(lost.dot(lost))
        size += float(exact.dot(exact))
    return error <= _MAX_RELATIVE_ERROR**2 * size


def _fbgemm_linear(weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
    threads = torch.get_num_threads()
    step = len(weight) if weight.numel() < _SPLIT_ELEMENTS else _PANEL_OUTPUTS * threads

    starts = range(0, len(weight), step)
    # One buffer to a thread: a fresh one for each panel leaves the heap full of holes.
    scratch = threading.local()

    def pack(start: int) -> torch.ScriptObject:
        if not hasattr(scratch, "panel"):
            scratch.panel = torch.empty(min(step, len(weight)), weight.shape[1], dtype=torch.float32)
        outputs = slice(start, start + step)
        panel = scratch.panel[: len(weight) - start].copy_(weight[outputs])
        return torch.ops.quantized.linear_prepack_fp16(panel, None if bias is None else bias[outputs])

    if threads == 1:
        panels = [pack(start) for start in starts]
    else:
        with ThreadPoolExecutor(threads) as pool:
            panels = list(pool.map(pack, starts))
    # The operator's Python wrapper inspects the packed argument anew on every call.
    multiply = torch.ops.quantized.linear_dynamic_fp16.default._op
    if len(panels) == 1:
        return lambda rows: multiply(rows, panels[0])
    return lambda rows: torch.cat([multiply(rows, panel) for panel in panels], dim=-1)


def _onednn_linear(weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 4)  # The layout tuned for four rows.
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda rows: multiply(rows, packed, bias, "none", [], "")
