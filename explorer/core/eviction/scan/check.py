"""Decides whether a device can scan, by trying its kernel against a plain loop."""

import warnings
from functools import cache

import torch
from torch import Tensor

from explorer.core.eviction.scan import cpu, cuda
from explorer.core.eviction.scan.keys import TIE, Keys
from explorer.core.eviction.scan.op import scan

_ROWS = 4
_HEADS = 3
_TOKENS = 6
_COLUMNS = 21
_DECAY = 0.9


def can_scan(device: torch.device, team: int, columns: int) -> bool:
    """Return whether `scan` can run there, for teams of so many rows of so many columns.

    The first call for a device compiles and checks its kernel, so make it before a graph's capture.
    """
    if device.type == "cuda":
        return cuda.fits(team, columns) and _works_on_cuda(device)
    return device.type == "cpu" and cpu.library() is not None and _passes_check(device)


def _works_on_cuda(device: torch.device) -> bool:
    return cuda.has_triton() and _passes_check(device)


@cache
def _passes_check(device: torch.device) -> bool:
    try:
        _compare(device, team=1, has_sink=False, history=False)
        _compare(device, team=2, has_sink=True, history=True)
    except Exception as error:
        warnings.warn(
            f"The compiled scan failed its check on {device}, so a slower loop runs: {error}",
            stacklevel=3,
        )
        return False
    return True


def _compare(device: torch.device, team: int, has_sink: bool, history: bool) -> None:
    with torch.device("cpu"):
        logits, keys = _random_case(has_sink)
        capacity = torch.arange(_ROWS) + 8
        floor = capacity - torch.tensor([0, 3, 3, 0])
        expected_until, expected_scores = _plain_scan(logits, keys, capacity, floor, team)

    moved = Keys(*(field.to(device) for field in keys))
    until, scores = scan(
        logits.to(device), moved, capacity.to(device), floor.to(device), _DECAY, team, history
    )
    if not until.cpu().equal(expected_until):
        raise ValueError("it evicts other keys")
    if not scores.cpu().allclose(expected_scores if history else expected_scores[:, -1:]):
        raise ValueError("it gives other scores")


def _random_case(has_sink: bool) -> tuple[Tensor, Keys]:
    generator = torch.Generator().manual_seed(0)
    shape = (_ROWS, _HEADS, _TOKENS, _COLUMNS + has_sink)
    logits = torch.randn(shape, generator=generator, dtype=torch.float32)
    lots = torch.rand((4, _ROWS, _COLUMNS), generator=generator, dtype=torch.float32)
    order, lifetime, pinning, worth = lots
    arrives = order.argsort(1) + _TOKENS - _COLUMNS
    keys = Keys(
        arrives=arrives,
        expiry=(lifetime * 4 * _TOKENS).long().clamp(max=_TOKENS + 1),
        opens=arrives + 2,
        is_pinned=pinning < 0.1,
        scores=worth.where(arrives < 0, 0),
    )
    return logits, keys


def _plain_scan(
    logits: Tensor, keys: Keys, capacity: Tensor, floor: Tensor, team: int
) -> tuple[Tensor, Tensor]:
    until = keys.expiry.clone()
    scores = keys.scores
    history = []
    for token in range(_TOKENS):
        is_seen = (keys.arrives <= token) & (token < until)
        masked = logits[:, :, token].clone()
        masked[..., :_COLUMNS].masked_fill_(~is_seen[:, None], -torch.inf)
        shares = masked.softmax(-1).mean(1)[:, :_COLUMNS]
        is_scored = is_seen & ~keys.is_pinned
        scores = torch.where(is_scored, _DECAY * scores + shares, scores)
        history.append(scores)

        for in_team in torch.arange(_ROWS) // team == torch.arange(_ROWS // team)[:, None]:
            while True:
                counts = in_team[:, None] & is_scored & (until > token + 1)
                is_above_floor = counts.sum(1) > floor
                is_candidate = counts & (keys.opens <= token) & is_above_floor[:, None]
                if counts.sum() <= capacity[in_team].sum() or not is_candidate.any():
                    break
                until[_victim(scores, keys.arrives, is_candidate)] = token + 1
    return until, torch.stack(history, 1)


def _victim(scores: Tensor, arrives: Tensor, is_candidate: Tensor) -> tuple[int, int]:
    ties = is_candidate & (scores <= scores[is_candidate].min() * TIE)
    oldest = ties & (arrives == arrives[ties].min())
    row, column = oldest.nonzero()[-1].tolist()
    return row, column
