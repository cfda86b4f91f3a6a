"""A graph as a card keeps it: operations on fixed memory, with every Python value frozen at capture."""

import functools

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

_HOST_READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__index__", "__float__"}
_SHAPED_BY_VALUES = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2"}


class HostReadError(RuntimeError):
    """A card has computed nothing yet during capture, so it refuses to hand over a value."""


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


class Graph:
    capturing = None

    def __init__(self, forward):
        self._operations = []
        Graph.capturing = self
        try:
            with _NoHostReads(), _Recorder():
                self.output = forward()
        finally:
            Graph.capturing = None

    @torch.inference_mode()
    def replay(self):
        for function, args, kwargs, outputs in self._operations:
            result = function(*args, **kwargs)
            for captured, fresh in zip(outputs, _tensors(result) if outputs else (), strict=True):
                captured.copy_(fresh)
        return self.output

    def add(self, function, args, kwargs, outputs=()):
        # Detached, a tensor keeps today's memory even if its owner is later pointed elsewhere.
        self._operations.append(
            (function, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs, outputs)))
        )


def as_kernel(function):
    """Makes `function`, which writes into its arguments, one operation whose insides are not recorded."""

    @functools.wraps(function)
    def launch(*args, **kwargs):
        graph, Graph.capturing = Graph.capturing, None
        if graph is None:
            return function(*args, **kwargs)
        try:
            with _disable_current_modes():
                graph.add(function, args, kwargs)
                return function(*args, **kwargs)
        finally:
            Graph.capturing = graph

    return launch


class _NoHostReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if Graph.capturing and getattr(function, "__name__", "") in _HOST_READS:
            raise HostReadError(f"{function.__name__} during capture")
        return function(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if name in _SHAPED_BY_VALUES:
            raise HostReadError(f"{name} during capture")
        graph, Graph.capturing = Graph.capturing, None
        try:
            result = operator(*args, **kwargs)
            inputs = set(map(_address, _tensors((args, kwargs))))
            outputs = _tensors(result)
            if any(_address(output) not in inputs for output in outputs):
                graph.add(operator, args, kwargs, outputs)
            elif operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags:
                graph.add(operator, args, kwargs)
        finally:
            Graph.capturing = graph
        return result
