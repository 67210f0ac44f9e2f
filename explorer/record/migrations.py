"""Turns the members of an older saved run into today's. See docs/saved-runs.md."""

from typing import Any

import numpy as np


def from_format_1(header: dict[str, Any], folders: dict[str, dict[str, Any]]) -> None:
    header["info"]["policy_facts"] = None
    numbers = folders["numbers"] = folders.pop("figures")
    held = numbers["cache_tokens"]  # of the fullest head, which a prompt's cut may have spared
    numbers["evicted"] = held <= np.arange(len(held))
    if "selection" in folders and not (kept := folders["selection"]["kept"]).all():
        numbers["evicted"][kept.shape[-1] - 1 :] = True
    for name, step in folders.items():
        if name.startswith("steps/"):
            # In float64, so that the saved probabilities come back to the last bit.
            step["normalizer"] = step["normalizer"].astype(np.float64)
            with np.errstate(divide="ignore"):
                logs = np.log(step.pop("attention").astype(np.float64))
            step["logits"] = logs + step["normalizer"][..., None]
