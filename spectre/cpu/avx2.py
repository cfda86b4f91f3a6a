"""The typed face of the AVX2 matrix product in csrc/cpu/matmul.cpp, and the layout of its weights."""

from collections.abc import Callable
from importlib.util import find_spec

import torch

_STREAMS = 4
_STREAM_GAP = 17 * 32  # weights
_LINE_INPUTS = 2
_LANES = 8


def is_available() -> bool:
    built = find_spec("spectre.cpu._matmul") is not None
    return built and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def fits(weight: torch.Tensor) -> bool:
    """Whether the weight fills whole cache lines, and bfloat16 holds it exactly."""
    outputs, inputs = weight.shape
    if outputs % (2 * _LANES) or inputs % (_STREAMS * _LINE_INPUTS):
        return False
    return weight.dtype == torch.bfloat16 or all(
        torch.equal(part.bfloat16().to(part.dtype), part) for part in weight.flatten().split(1 << 16)
    )


def pack(weight: torch.Tensor, bias: torch.Tensor | None) -> Callable[[torch.Tensor], torch.Tensor]:
    # Importing it already runs AVX2 instructions.
    from spectre.cpu._matmul import multiply

    outputs, inputs = weight.shape
    # [stream, panel, line, input, lane, half]: a lane's 32 bits hold the weights of outputs 8 apart.
    parts = weight.bfloat16().reshape(outputs // (2 * _LANES), 2, _LANES, -1, _STREAMS, _LINE_INPUTS)
    parts = parts.permute(4, 0, 3, 5, 2, 1)
    packed = parts.new_empty(_STREAMS, weight.numel() // _STREAMS + _STREAM_GAP)
    packed[:, :-_STREAM_GAP].view(parts.shape).copy_(parts)

    def linear(rows: torch.Tensor) -> torch.Tensor:
        *batch, width = rows.shape
        if width != inputs or rows.dtype != torch.float32:
            raise ValueError(f"expected float32 rows of {inputs} inputs, not {rows.dtype} rows of {width}")
        rows = rows.contiguous()
        product = rows.new_empty((*batch, outputs))
        count, threads = rows.numel() // inputs, torch.get_num_threads()
        multiply(rows.data_ptr(), count, packed.data_ptr(), inputs, outputs, product.data_ptr(), threads)
        return product if bias is None else product.add_(bias)

    return linear
