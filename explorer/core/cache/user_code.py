"""Calls a policy's methods, so that a user's mistake is refused by the policy's name."""

import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from explorer.policies.base import Policy
from explorer.policies.numbering import Numbering, OwnIds

T = TypeVar("T")
# A user's `sees` is checked on so many of a stream's first tokens, and of its last.
_FIRST_CHECKED = 256
_LAST_CHECKED = 4096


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


def sees(policy: Policy, index: Tensor, origins: Tensor) -> Tensor:
    """Return whether the queries at `index` may attend to the keys at `origins`."""
    if not policy.has_users_sees:
        return policy.sees(index, origins)
    return _answer(f"{policy.label}: sees", policy.sees, "true or false", index, origins).bool()


def position_ids(policy: Policy, numbering: Numbering, index: Tensor, origins: Tensor) -> Tensor:
    if not isinstance(numbering, OwnIds):
        return numbering.ids(index, origins)
    where = f"{policy.unwrapped.label}: position_ids"
    ids = _answer(where, numbering.ids, "a whole number", index, origins).long()
    if ((ids < 0) & (origins >= 0)).any():
        raise ValueError(f"{where} returned a negative id")
    return ids


def check_sees(policy: Policy, first: int, last: int, device: torch.device) -> None:
    """Refuse a `sees` that a cache cannot follow, for the queries from `first` to `last`."""
    index = torch.arange(first, last + 1, device=device)[:, None]
    opening = min(_FIRST_CHECKED, last)
    spans = (0, opening), (max(opening, first - _LAST_CHECKED), last)
    origins = torch.cat([torch.arange(*span, device=device) for span in spans])[None]
    seen = sees(policy, index, origins[None])[0]

    half = origins.shape[1] // 2 + 1
    for queries, keys in ((slice(1), slice(half)), (slice(-1, None), slice(half - 1, None))):
        seen_apart = sees(policy, index[queries], origins[None, :, keys])[0]
        if not seen_apart.equal(seen[queries, keys]):
            raise ValueError(
                f"{policy.label}: what sees says of a query and a key must depend on those "
                "two alone, and not on the others that it is given. Use index for the newest token"
            )

    comes_back = seen[1:] & ~seen[:-1] & (origins < index[:-1])
    if comes_back.any():
        query, key = comes_back.nonzero()[0].tolist()
        raise ValueError(
            f"{policy.label}: sees hides token {int(origins[0, key])} and shows it again to "
            f"token {first + query + 1}, but a hidden token is evicted for good. To hide one for "
            "a while, use Knockout with start and stop"
        )


def _answer(where: str, method: Any, wanted: str, index: Tensor, origins: Tensor) -> Tensor:
    """The method gets copies, which it may change."""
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
