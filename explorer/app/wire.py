"""How arrays travel to the browser: as binary buffers beside the JSON. See static/wire.js."""

from typing import Any

import numpy as np


def pack(value: Any, buffers: list[bytes]) -> Any:
    """Move the arrays inside `value` to `buffers`, and leave references in their place."""
    if isinstance(value, np.ndarray):
        kind = "f4" if value.dtype.kind == "f" else "u1" if value.itemsize == 1 else "i4"
        buffers.append(value.astype(f"<{kind}").tobytes())
        return {"$": kind, "at": len(buffers) - 1}
    if isinstance(value, bytes):
        return pack(np.frombuffer(value, np.uint8), buffers)
    if isinstance(value, dict):
        return {key: pack(item, buffers) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [pack(item, buffers) for item in value]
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
