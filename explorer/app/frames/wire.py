"""How arrays travel to the browser: in one binary buffer beside the JSON. See static/wire.js."""

from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

Runs: TypeAlias = np.ndarray | dict[str, Any]  # what `runs` makes of whole numbers


def pack(value: Any, buffer: bytearray) -> Any:
    """Move the arrays inside `value` to `buffer`, and leave references in their place."""
    if isinstance(value, np.ndarray):
        kind = "f4" if value.dtype.kind == "f" else "u1" if value.itemsize == 1 else "i4"
        start = len(buffer)
        buffer += value.astype(f"<{kind}").tobytes()
        return {"$": kind, "from": start, "to": len(buffer)}
    if isinstance(value, bytes):
        return pack(np.frombuffer(value, np.uint8), buffer)
    if isinstance(value, dict):
        return {key: pack(item, buffer) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [pack(item, buffer) for item in value]
    if isinstance(value, float) and not np.isfinite(value):
        return None
    return value


def runs(numbers: np.ndarray) -> Runs:
    """Whole numbers as runs of equal differences, which shrinks a window to a few bytes."""
    # Few calls: a change of head makes hundreds of these, and each may wait for the interpreter.
    steps = numbers.copy()
    steps[1:] -= numbers[:-1]
    changes = (steps[1:] != steps[:-1]).nonzero()[0]
    if 2 * (len(changes) + 1) > len(numbers):
        return numbers
    ends = [-1, *changes.tolist(), len(numbers) - 1]
    counts = [end - before for before, end in pairwise(ends)]
    return {"$": "runs", "steps": [int(steps[end]) for end in ends[1:]], "counts": counts}
