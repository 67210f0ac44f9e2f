"""How arrays travel to the browser: in one binary buffer beside the JSON. See static/wire.js."""

from typing import Any

import numpy as np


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


def runs(numbers: np.ndarray) -> Any:
    """Whole numbers as runs of equal differences, which shrinks a window to a few bytes."""
    steps = np.diff(numbers, prepend=0)
    starts = np.flatnonzero(np.diff(steps, prepend=steps[:1] - 1))
    if 2 * len(starts) > len(numbers):
        return numbers
    counts = np.diff(starts, append=len(numbers))
    return {"$": "runs", "steps": steps[starts].tolist(), "counts": counts.tolist()}
