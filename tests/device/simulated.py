"""A GPU on the CPU. It tags memory as a device's, and objects to what that device would."""

import threading
from collections import Counter
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from explorer.core.eviction.scan import can_scan, check
from explorer.core.speed import graphs
from tests import watch

CPU = torch.device("cpu")
_PLACES = {"is_cuda": "cuda", "is_mps": "mps", "is_cpu": "cpu"}
_TAKE_HOST_INDICES = ("__getitem__", "__setitem__", "index_put_")


def _memory(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def _is_there(value):
    return isinstance(value, Tensor) and getattr(_memory(value), "is_simulated", False)


def _tagged(value):
    if isinstance(value, Tensor) and not value.is_meta:
        _memory(value).is_simulated = True
    return value


class Device(TorchFunctionMode):
    def __init__(self, kind, copies):
        super().__init__()
        self.device, self.copies = torch.device(kind, 0), copies

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in ("to", "cpu", "cuda"):
            return self._moved(name, *args, **kwargs)
        if name in ("device", "_parse_to", "__set__", "_has_compatible_shallow_copy_type"):
            return func(*args, **kwargs)
        if name == "scaled_dot_product_attention" and isinstance(args[-1], CausalBias):
            shown = torch.ones(args[-1].seq_len_q, args[-1].seq_len_kv, dtype=torch.bool)
            args = (*args[:-1], _tagged(shown.tril(shown.shape[1] - len(shown))))
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        there = any(map(_is_there, tensors))
        if there and name in ("numpy", "__array__", "tolist", "item", "__bool__"):
            if name in ("numpy", "__array__") and not kwargs.get("force"):
                raise TypeError(f"can't convert {self.device} device type tensor to numpy")
            self.copies["out"] += 1
            return func(args[0].clone(), *args[1:], **kwargs)
        kwargs.pop("pin_memory", None)
        if name == "copy_":
            self.copies["in"] += there and not _is_there(args[1])
            return func(*args, **kwargs)
        if kwargs.get("device") is not None:
            there = self._means_it(kwargs["device"])
            kwargs["device"] = CPU if there else kwargs["device"]
        elif there:
            self._refuse_mixing(name, args, kwargs, tensors)
        self.copies["in"] += there and name in ("tensor", "new_tensor")
        if there and name in ("as_tensor", "new_tensor") and not _is_there(args[-1]):
            return self._placed(func(*args, **kwargs).clone())
        result = func(*args, **kwargs)
        if there:
            tree_map(self._placed, tuple(result) if isinstance(result, tuple) else result)
        return result

    def _attribute(self, getter, tensor):
        name = getter.__self__.__name__
        if _is_there(tensor) and name in ("device", *_PLACES):
            return self.device if name == "device" else _PLACES[name] == self.device.type
        return getter(tensor)

    def _means_it(self, device):
        return isinstance(device, int) or torch.device(device).type == self.device.type

    def _moved(self, name, tensor, *args, copy=False, **kwargs):
        dtype, device = None, {"cpu": CPU, "cuda": self.device}.get(name)
        if name == "to" and args and isinstance(args[0], Tensor):
            dtype, device = args[0].dtype, self.device if _is_there(args[0]) else CPU
        elif name == "to":
            device, dtype = torch._C._nn._parse_to(*args, **kwargs)[:2]
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        there = _is_there(tensor) if device is None else self._means_it(device)
        crosses = there != _is_there(tensor)
        self.copies["in" if there else "out"] += crosses
        result = tensor.to(dtype or tensor.dtype, copy=copy or crosses)
        return self._placed(result) if there else result

    def _refuse_mixing(self, name, args, kwargs, tensors):
        here = [x for x in tensors if not _is_there(x) and x.ndim and not x.is_meta]
        if name in _TAKE_HOST_INDICES and _is_there(args[0]):
            here = [x for x in here if x.is_floating_point()]
        if here and name not in ("expand_as", "view_as", "new_tensor"):
            raise RuntimeError(f"{name}: found two devices, {self.device} and cpu")
        out = kwargs.get("out")
        if self.device.type == "mps" and isinstance(out, Tensor) and not out.is_contiguous():
            raise RuntimeError(f"{name}: MPS cannot be trusted with an out that is not contiguous")

    def _placed(self, value):
        if self.device.type == "mps" and getattr(value, "dtype", None) == torch.float64:
            raise TypeError("MPS has no float64")
        return _tagged(value)


@contextmanager
def simulating(kind, free=16e9, capability=(8, 0)):
    """In this thread and any that it starts. It yields the counts of copies "in" and "out"."""
    copies, run = Counter(), threading.Thread.run

    def run_with_device(thread):
        with Device(kind, copies):
            run(thread)

    def has_efficient_kernel(params):
        return capability >= (8, 0) or params.query.dtype != torch.bfloat16

    def has_flash_kernel(params):
        return capability >= (8, 0) and params.query.dtype != torch.float32

    answers = {
        torch.cuda: {
            **{"is_available": kind == "cuda", "get_device_capability": capability},
            **{"mem_get_info": (int(free), int(free)), "get_device_name": "Simulated"},
            **{"memory_reserved": 0, "memory_allocated": 0, "current_device": 0},
            **{"is_current_stream_capturing": False, "manual_seed_all": None},
        },
        torch.mps: {
            **{"is_available": kind == "mps", "recommended_max_memory": int(free)},
            **{"current_allocated_memory": 0, "driver_allocated_memory": 0},
        },
    }
    with pytest.MonkeyPatch.context() as patch:
        for module, own in answers.items():
            for name, answer in own.items():
                patch.setattr(module, name, lambda *_, answer=answer, **__: answer)
        patch.setattr(torch.backends.cuda, "can_use_efficient_attention", has_efficient_kernel)
        patch.setattr(torch.backends.cuda, "can_use_flash_attention", has_flash_kernel)
        patch.setattr(torch, "Event", lambda **_: Mock())  # stock's generate waits on one
        patch.setitem(graphs.CAPTURES, "cuda", watch.trace)
        patch.setattr(check, "_works_on_cuda", lambda _: can_scan(CPU, 1, 1))  # the C code runs
        patch.setattr(threading.Thread, "run", run_with_device)
        with Device(kind, copies):
            yield copies
