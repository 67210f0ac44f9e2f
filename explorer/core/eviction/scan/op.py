"""The scan as one PyTorch operation, which picks the kernel for its tensors' device."""

import torch
from torch import Tensor

from explorer.core.eviction.scan import cpu, cuda
from explorer.core.eviction.scan.keys import Keys

_DTYPES = (torch.int64, torch.int64, torch.int64, torch.bool, torch.float32)


def scan(
    logits: Tensor,
    keys: Keys,
    capacity: Tensor,
    floor: Tensor,
    decay: float,
    team: int,
    history: bool,
) -> tuple[Tensor, Tensor]:
    """Follow the keys through a pass, and return how long each lasts and what it scores.

    `logits` are float32 [rows, heads, tokens, columns], with one more column if the model has a
    learned sink. Those of keys that a token does not see may be anything. `capacity` and `floor`
    are int64 [rows]. Ask `can_scan` first.

    The results are `until` [rows, columns], the first token that does not see each key, and
    `scores` [rows, tokens, columns] after each token. Without `history`, `scores` is
    [rows, 1, columns], after the last token. For each token t in order:

    1. The token sees the keys with arrives <= t < until. Each head takes a softmax over them and
       any learned sink. The score of each seen, unpinned key becomes `decay` times itself, plus the
       mean of its shares over the heads.
    2. The seen, unpinned keys that the next token would see too are counted. Each `team`
       consecutive rows share their capacities, and evict one key after another until they fit or
       no candidate is left. A candidate is a counted key with opens <= t, in a row that counts more
       than its `floor`. Of the candidates that tie for the lowest score the oldest goes, and of
       equally old ones that of the last row.
    """
    return _OPERATION(logits, *keys, capacity, floor, decay, team, history)


def _run(
    logits: Tensor,
    arrives: Tensor,
    expiry: Tensor,
    opens: Tensor,
    is_pinned: Tensor,
    before: Tensor,
    capacity: Tensor,
    floor: Tensor,
    decay: float,
    team: int,
    history: bool,
) -> tuple[Tensor, Tensor]:
    keys = Keys(*(each.contiguous() for each in (arrives, expiry, opens, is_pinned, before)))
    _refuse_misfits(logits, keys, capacity, floor, team)
    if logits.stride(3) != 1:
        logits = logits.contiguous()
    rows, columns = arrives.shape
    until = torch.empty_like(keys.expiry)
    scores = before.new_empty((rows, logits.shape[2] if history else 1, columns))
    if until.numel():
        run = cuda.run if logits.is_cuda else cpu.run
        run(logits, keys, capacity.contiguous(), floor.contiguous(), decay, team, until, scores)
    return until, scores


def _refuse_misfits(logits: Tensor, keys: Keys, capacity: Tensor, floor: Tensor, team: int) -> None:
    """The kernels read raw memory, so a wrong shape or type would give wrong results silently."""
    rows, _, tokens, width = logits.shape
    columns = keys.arrives.shape[-1]
    if logits.dtype != torch.float32 or not tokens or width not in (columns, columns + 1):
        raise ValueError(f"The scan needs float32 logits of at least one token for {columns} keys.")
    if team < 1 or rows % team:
        raise ValueError(f"{rows} rows cannot form teams of {team}.")
    for field, dtype in zip(keys, _DTYPES, strict=True):
        _expect(field, dtype, (rows, columns), logits.device)
    for limit in (capacity, floor):
        _expect(limit, torch.int64, (rows,), logits.device)


def _expect(given: Tensor, dtype: torch.dtype, shape: tuple[int, ...], on: torch.device) -> None:
    if given.dtype != dtype or given.shape != shape or given.device != on:
        found = f"{given.dtype} {tuple(given.shape)} on {given.device}"
        raise ValueError(f"The scan needs {dtype} {shape} on {on}, but got {found}.")


# A call costs several times less this way than through `torch.library.custom_op`.
_LIBRARY = torch.library.Library("sink_explorer", "FRAGMENT")
_LIBRARY.define("scan" + torch.library.infer_schema(_run, mutates_args=()))
_LIBRARY.impl("scan", _run, "CPU")
_LIBRARY.impl("scan", _run, "CUDA")
_OPERATION = torch.ops.sink_explorer.scan.default
