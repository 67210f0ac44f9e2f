"""Timing that a busy machine cannot bias: the contenders take turns, and medians are reported."""

import platform
import time
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple


class Row(NamedTuple):
    work: str
    measured: str
    target: str = ""
    met: bool | None = None

    def __str__(self) -> str:
        met = "" if self.met is None else "yes" if self.met else "no"
        return f"| {self.work} | {self.measured} | {self.target} | {met} |"


def machine(device: Any) -> str:
    import torch

    if device.type == "cuda":
        capability = "{}.{}".format(*torch.cuda.get_device_capability(device))
        return f"{torch.cuda.get_device_name(device)}, compute capability {capability}"
    known = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    processor = known.get("cpu_name", platform.machine())
    return f"{processor} {device.type}, {torch.get_num_threads()} threads"


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def interleaved(rounds: int, *works: Callable[[], object]) -> list[float]:
    """Median seconds of each work, after one round to warm up."""
    times = [[seconds(work) for work in works] for _ in range(rounds + 1)]
    return [median(column) for column in zip(*times[1:], strict=True)]


def milliseconds(*times: float) -> str:
    return " against ".join(f"{1000 * each:,.{1 if each < 0.1 else 0}f}" for each in times) + " ms"


def ratio(work: str, against: str, ours: float, theirs: float, most: float) -> Row:
    figures = f"{ours / theirs:.2f}× {against}: {milliseconds(ours, theirs)}"
    return Row(work, figures, f"at most {most}×", ours / theirs <= most)
