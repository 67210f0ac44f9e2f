"""Compiles `scan.c` on its first use, keeps the result on disk, and calls it."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import sysconfig
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from explorer.core.eviction.scan.keys import TIE, Keys

_SOURCE = Path(__file__).with_name("scan.c")
# Not -ffast-math: loading such a library changes the floating-point mode of the whole process.
_FLAGS = ["-O3", "-funroll-loops", "-shared", "-fPIC", "-fopenmp-simd", "-fno-trapping-math"]
# Not -march=native: machines that share a cache may have different processors.
_VECTOR_FLAGS = {
    "AVX2": ["-mavx2", "-mfma"],
    "AVX512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"],
}


class _Pass(ctypes.Structure):
    """The `Pass` of `scan.c`."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("logits", *Keys._fields, "capacity", "floor")),
        *((name, ctypes.c_void_p) for name in ("until", "history")),
        *((name, ctypes.c_int64) for name in ("rows", "heads", "tokens", "width")),
        *((name, ctypes.c_int64) for name in ("row_stride", "head_stride", "token_stride")),
        *((name, ctypes.c_int64) for name in ("columns", "steps", "team")),
        *((name, ctypes.c_float) for name in ("decay", "tie")),
    )


def run(
    logits: Tensor,
    keys: Keys,
    capacity: Tensor,
    floor: Tensor,
    decay: float,
    team: int,
    until: Tensor,
    scores: Tensor,
) -> None:
    """Fill `until` and `scores`. All tensors are contiguous, but `logits` only in its columns."""
    compiled = library()
    if compiled is None:
        raise RuntimeError("The scan needs a C compiler, and a cache that it can write to.")
    addresses = (each.data_ptr() for each in (logits, *keys, capacity, floor, until, scores))
    _, steps, columns = scores.shape
    work = _Pass(*addresses, *logits.shape, *logits.stride()[:3], columns, steps, team, decay, TIE)
    if not compiled.scan(ctypes.byref(work)):
        raise MemoryError("The scan ran out of memory.")


@cache
def library() -> ctypes.CDLL | None:
    """Return the compiled code, or None if this machine cannot compile, keep or load it."""
    flags = _FLAGS + _VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])
    recipe = repr((_SOURCE.read_bytes(), flags, sysconfig.get_platform()))
    name = hashlib.sha256(recipe.encode()).hexdigest()
    path = Path(torch.hub.get_dir(), "sink-explorer", f"scan-{name}.so").absolute()
    try:
        if not path.exists():
            _compile(flags, path)
        return ctypes.CDLL(str(path))
    except (OSError, subprocess.CalledProcessError):
        return None


def _compile(flags: list[str], path: Path) -> None:
    """The file appears whole or not at all, so several processes may compile at once."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as scratch:
        built = Path(scratch, path.name)
        command = [*compiler, *flags, str(_SOURCE), "-o", str(built)]
        subprocess.run(command, check=True, capture_output=True)
        built.replace(path)
