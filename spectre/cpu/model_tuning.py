"""Rebuilds an SGLang model around packed weights. A model that is not plain float32 is left as it is."""

import ctypes
from typing import Any

import torch

from spectre.cpu.linear import pack_linear
from spectre.cpu.llama import LeanDecoder, is_llama_like
from spectre.host import (
    LinearBase,
    UnquantizedLinearMethod,
    VocabParallelEmbedding,
    get_lora,
    require_mlp_sync,
)


class PackedMethod:
    """Takes the place of a layer's quantization method, which is how SGLang multiplies by its weight."""

    def __init__(self, layer: Any) -> None:
        self._multiply = pack_linear(layer.weight)
        self._original = layer.quant_method

    def embedding(self, layer: Any, token_ids: torch.Tensor) -> torch.Tensor:
        """A tied LM head is also the embedding table."""
        return self._original.embedding(layer, token_ids)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        with torch._C.DisableTorchFunction():
            output = self._multiply(x)
        return output if bias is None else output.add_(bias)


def narrow_weights(model: Any, checkpoint_dtype: Any) -> None:
    """Before loading, hold the weights that will be packed in the checkpoint's type: half the peak memory."""
    if checkpoint_dtype in (torch.float16, torch.bfloat16) and _takes_lean_decoder(model):
        for layer in _linear_layers(model.model):
            layer.weight.data = torch.empty(layer.weight.shape, dtype=checkpoint_dtype)


def tune_model(model: Any) -> None:
    if _takes_lean_decoder(model):
        model.model.forward = LeanDecoder(model.model)
    elif _is_plain_float32(model):
        # An unknown architecture may also read a weight directly, so the original stays.
        for layer in _linear_layers(model):
            if layer.weight.ndim == 2:  # A recurrent layer keeps its convolution in one too.
                layer.quant_method = PackedMethod(layer)
    head = getattr(model, "lm_head", None)
    if isinstance(head, VocabParallelEmbedding) and _is_plain_float32(model):
        head.quant_method = PackedMethod(head)
    _return_freed_memory()


def _return_freed_memory() -> None:
    """The original weights leave holes between the packed ones, which glibc would keep."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _linear_layers(model: Any) -> list[Any]:
    return [layer for layer in model.modules() if isinstance(layer, LinearBase)]


def _is_plain_float32(model: Any) -> bool:
    return all(
        type(layer.quant_method) is UnquantizedLinearMethod and layer.params_dtype == torch.float32
        for layer in _linear_layers(model)
    ) and all(
        layer.weight.dtype == torch.float32
        for layer in model.modules()
        if isinstance(layer, VocabParallelEmbedding)
    )


def _takes_lean_decoder(model: Any) -> bool:
    # LoRA wraps the layers that the lean decoder bypasses, and DP attention exchanges rows between them.
    return (
        is_llama_like(getattr(model, "model", None))
        and _is_plain_float32(model)
        and not (get_lora().enable_lora or require_mlp_sync())
    )
