"""Calling a user's code, so that a failure points at it."""

import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def call_policy(where: Callable[[], str], method: Callable[..., T], *arguments: Any) -> T:
    """`where` names the method. The message holds the traceback, since the page shows no other."""
    try:
        return method(*arguments)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        own = (each for each in frames if not _is_ours(each[0].f_globals))
        lines = "".join(traceback.StackSummary.extract(own).format())
        raise ValueError(
            f"{where()} raised {type(error).__name__}: {error}\n{lines}".strip()
        ) from error


def _is_ours(names: dict[str, Any]) -> bool:
    return str(names.get("__name__")).startswith(("explorer.core.", "explorer.policies."))
