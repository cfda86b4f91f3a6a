"""SGLang asks for pinned memory in places without checking for a GPU, and torch has none without one."""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode


class _Unpinned(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **{name: value for name, value in (kwargs or {}).items() if name != "pin_memory"})


def run(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _Unpinned():
        return original(*args, **kwargs)
