"""Finds out whether some work could be replayed as a graph, before a capture fails half way."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_ATEN = torch.ops.aten
_COPIES = (_ATEN.copy_, _ATEN._to_copy)
_INDEXING = (_ATEN.index, _ATEN.index_put, _ATEN.index_put_)
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class NeedsHostError(RuntimeError):
    pass


class Rehearsal(TorchDispatchMode):
    """Raises at any operation of this thread that needs the host. Other threads see nothing."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:  # such as `item` and `to` show what they do only once they are taken apart
            result = func.decompose(*args, **kwargs or {})
        if result is NotImplemented:
            result = self.run(func, args, kwargs or {})
            if _needs_host(func, args, result):
                raise NeedsHostError(f"{func.overloadpacket.__name__} needs the host")
        return result

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


def _needs_host(func: Any, args: Any, result: Any) -> bool:
    kind = func.overloadpacket
    if kind is _ATEN.lift_fresh:  # a tensor made of Python's numbers
        return result.ndim > 0 or not result.is_cpu
    if kind in _COPIES:
        return any(each.device != result.device for each in args if isinstance(each, Tensor))
    if kind in _INDEXING:
        indices = (each for each in args[1] if each is not None)
        return any(each.dtype == torch.bool or each.device != result.device for each in indices)
    return not _WAITING.isdisjoint(func.tags)
