"""Watching what PyTorch is asked to do, so that the CPU can show what a GPU would meet."""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from explorer.core.speed.rehearsal import Rehearsal


class Reads(TorchFunctionMode):
    """Calls `note` when Python reads a tensor. On the CPU that is no operation."""

    def __init__(self, note):
        super().__init__()
        self.note = note

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in ("numpy", "tolist", "__array__"):
            self.note(args[0])
        return func(*args, **kwargs or {})


class Operations(TorchDispatchMode):
    """Calls `note` with each operation, its arguments and its result."""

    def __init__(self, note):
        super().__init__()
        self.note = note

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with self:
            result = func.decompose(*args, **kwargs or {})
        if result is NotImplemented:
            result = func(*args, **kwargs or {})
            self.note(func, args, result)
        return result


@contextmanager
def transfers():
    """The copies that would go to a device, and those that would come from it or wait for it."""
    found = {"in": 0, "out": 0}

    def note(func, args, result):
        name = func.overloadpacket.__name__
        found["in"] += name == "lift_fresh" and result.ndim > 0
        found["out"] += name in ("_local_scalar_dense", "nonzero", "equal", "masked_select")
        found["out"] += name == "index" and any(
            i is not None and i.dtype == torch.bool for i in args[1]
        )

    with Reads(lambda _: found.update(out=found["out"] + 1)), Operations(note):
        yield found


class Tape(Rehearsal):
    """Like a CUDA graph, it keeps the kernels and their addresses, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.matmul.default:  # taken apart, it may pick another kernel
            return self.run(func, args, {})
        return super().__torch_dispatch__(func, types, args, kwargs)

    def run(self, func, args, kwargs):
        result = func(*args, **kwargs)
        if not func.is_view:
            self.calls.append((func, args, kwargs, [] if func._schema.is_mutable else result))
        return result

    def replay(self):
        for func, args, kwargs, first in self.calls:
            for old, new in zip(
                tree_leaves(first), tree_leaves(func(*args, **kwargs)), strict=False
            ):
                old.copy_(new)


def trace(step):
    """The CPU's stand-in for capturing a step."""

    def refuse(_):
        raise RuntimeError("a tensor is read on the host")

    with Reads(refuse), Tape() as tape:
        outcome = step.compute(for_graph=True)
    return lambda: tape.replay() or outcome
