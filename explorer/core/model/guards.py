"""Keeps a stream usable: after Ctrl-C, after memory runs out, and over a long text."""

import ctypes
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch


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


def release_free_memory() -> None:
    """glibc often cannot reuse a chunk's freed logits, and would keep gigabytes of them."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
