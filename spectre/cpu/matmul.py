"""The typed face of the matrix product in csrc/cpu/matmul.cpp, and the layout of its weights."""

from collections.abc import Callable
from importlib.util import find_spec

import torch

_LANES = {"AVX2": 8, "AVX512": 16}.get(torch.backends.cpu.get_cpu_capability(), 0)
_STREAMS_BY_LANES = {8: 4, 16: 8}
_GROUP_INPUTS = 8  # One cache line from each stream holds a panel's weights for this many.
_STREAM_GAP = 17 * 32  # weights


def is_available() -> bool:
    return _LANES > 0 and find_spec("spectre.cpu._matmul") is not None


def fits(weight: torch.Tensor) -> bool:
    """Whether the weight fills whole cache lines, and bfloat16 holds it exactly."""
    outputs, inputs = weight.shape
    if outputs % (2 * _LANES) or inputs % _GROUP_INPUTS:
        return False
    return weight.dtype == torch.bfloat16 or all(
        torch.equal(part.bfloat16().to(part.dtype), part) for part in weight.flatten().split(1 << 16)
    )


def pack(weight: torch.Tensor, bias: torch.Tensor | None) -> Callable[[torch.Tensor], torch.Tensor]:
    # Its build is optional.
    from spectre.cpu._matmul import multiply

    outputs, inputs = weight.shape
    streams = _STREAMS_BY_LANES[_LANES]
    # [stream, panel, line, input, lane, half]: a lane's 32 bits hold the weights of two outputs.
    parts = weight.bfloat16().reshape(
        outputs // (2 * _LANES), 2, _LANES, -1, streams, _GROUP_INPUTS // streams
    )
    parts = parts.permute(4, 0, 3, 5, 2, 1)
    weights = parts.new_empty(streams, weight.numel() // streams + _STREAM_GAP)
    weights[:, :-_STREAM_GAP].view(parts.shape).copy_(parts)

    def linear(rows: torch.Tensor) -> torch.Tensor:
        *batch, width = rows.shape
        if width != inputs or rows.dtype != torch.float32:
            raise ValueError(f"expected float32 rows of {inputs} inputs, not {rows.dtype} rows of {width}")
        rows = rows.contiguous()
        product = rows.new_empty((*batch, outputs))
        count, threads = rows.numel() // inputs, torch.get_num_threads()
        multiply(
            _LANES, rows.data_ptr(), count, weights.data_ptr(), inputs, outputs, product.data_ptr(), threads
        )
        return product if bias is None else product.add_(bias)

    return linear
