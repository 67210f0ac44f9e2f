"""Keeps a stream usable: across threads, after Ctrl-C or a lack of memory, and over a long text."""

import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")
# Threads take turns at all work on tensors. On MPS, two at once end the process. Compiling changes
# how any module is called while it lasts, and a twin's hooks hold one pass at a time.
TENSOR_LOCK = threading.RLock()
TRY_FLOAT32 = "; load it in float32, or cast a model of your own with .float()"


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the block has ended. Only the main thread ever receives it."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


def with_tensor_lock(function: Callable[P, T]) -> Callable[P, T]:
    @wraps(function)
    def waiting(*args: P.args, **kwargs: P.kwargs) -> T:
        with TENSOR_LOCK:
            return function(*args, **kwargs)

    return waiting


@contextmanager
def on_device() -> Iterator[None]:
    """Take the lock, and turn off gradients and autocast, as all work on a model's tensors must."""
    with TENSOR_LOCK, memory_advice(), torch.inference_mode(), without_autocast():
        yield


@contextmanager
def without_autocast() -> Iterator[None]:
    """Keep a model in the precision in which it was checked, and which its trace names."""
    with ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def is_exact(tensor: torch.Tensor) -> bool:
    """Whether products of such tensors keep all of float32's digits, which TF32 does not."""
    backend: Any = torch.backends.cuda if tensor.is_cuda else torch.backends.mkldnn
    return tensor.dtype == torch.float32 and backend.matmul.fp32_precision in ("none", "ieee")


@contextmanager
def memory_advice() -> Iterator[None]:
    """Turn each device's way of running out of memory into one MemoryError with a remedy."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        wording = ("out of memory", "can't allocate memory", "not enough memory")
        typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not typed and not any(words in str(error) for words in wording):
            raise
        torch.cuda.empty_cache()
        raise MemoryError(
            "Out of memory. Tokens that were read are kept. Try a smaller window, a smaller "
            "memory_mb, a smaller model, dtype='bfloat16', or device_map='auto' to offload layers."
        ) from error


def warn_of_plain_step(instead_of: str, error: Exception) -> None:
    cause = " ".join((str(error).strip() or repr(error)).splitlines()[:2])
    warnings.warn(f"The step is {instead_of}, so the plain one runs: {cause}", stacklevel=3)
