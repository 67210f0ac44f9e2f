"""Calls a policy's methods, so that a user's mistake is refused by the policy's name."""

import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from explorer.policies.base import Rules

T = TypeVar("T")
_FIRST_CHECKED, _LAST_CHECKED = 256, 4096  # tokens of a stream on which a user's `sees` is checked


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


def sees(rules: Rules, index: Tensor, origins: Tensor) -> Tensor:
    if rules.has_users_sees:
        seen = _answer(rules, "sees", rules.inner.sees, "true or false", index, origins).bool()
    else:
        seen = rules.inner.sees(index, origins)
    return seen | rules.pins.has(origins) if rules.pins else seen


def position_ids(rules: Rules, index: Tensor, origins: Tensor) -> Tensor:
    if rules.renumbers or not rules.moves_keys:
        return rules.position_ids(index, origins)
    ids = _answer(
        rules, "position_ids", rules.position_ids, "a whole number", index, origins
    ).long()
    if ((ids < 0) & (origins >= 0)).any():
        raise ValueError(f"{rules.inner.label}: position_ids returned a negative id")
    return ids


def check_sees(rules: Rules, first: int, last: int, device: torch.device) -> None:
    """Refuse a `sees` that a cache cannot follow, for the queries from `first` to `last`."""
    index = torch.arange(first, last + 1, device=device)[:, None]
    head = min(_FIRST_CHECKED, last)
    spans = (0, head), (max(head, first - _LAST_CHECKED), last)
    origins = torch.cat([torch.arange(*span, device=device) for span in spans])[None]
    seen, half = sees(rules, index, origins[None])[0], origins.shape[1] // 2 + 1
    for queries, keys in ((slice(1), slice(half)), (slice(-1, None), slice(half - 1, None))):
        if not sees(rules, index[queries], origins[None, :, keys])[0].equal(seen[queries, keys]):
            raise ValueError(
                f"{rules.inner.label}: what sees says of a query and a key must depend on those "
                "two alone, and not on the others that it is given. Use index for the newest token"
            )
    if (back := seen[1:] & ~seen[:-1] & (origins < index[:-1])).any():
        query, key = back.nonzero()[0].tolist()
        raise ValueError(
            f"{rules.inner.label}: sees hides token {int(origins[0, key])} and shows it again to "
            f"token {first + query + 1}, but a hidden token is evicted for good. To hide one for "
            "a while, use Knockout with start and stop"
        )


def _answer(
    rules: Rules, name: str, method: Any, wanted: str, index: Tensor, origins: Tensor
) -> Tensor:
    """The method gets copies, which it may change."""
    where = f"{rules.inner.label}: {name}"
    given = call_policy(lambda: where, method, index.clone(), origins.clone())
    shape = torch.broadcast_shapes(index.shape, origins.shape)
    try:
        answer = torch.as_tensor(given, device=index.device)
        if not (answer.is_floating_point() or answer.is_complex()):
            return answer.expand(shape)
    except (TypeError, RuntimeError, ValueError):
        pass
    found = (
        f"{given.dtype} of shape {list(given.shape)}" if hasattr(given, "dtype") else repr(given)
    )
    raise ValueError(
        f"{where} must return {wanted} for each query and key, here of shape {list(shape)}, but "
        f"returned {found:.80}"
    )


def _is_ours(names: dict[str, Any]) -> bool:
    return str(names.get("__name__")).startswith(("explorer.core.", "explorer.policies."))
