"""The products of attention, in the forms that keep them exact on every device and precision."""

import torch
from torch import Tensor

# On Apple's M1 and M2, bmm is silently wrong once it sums 32,767 terms.
_MPS_PIECE = 4096
_HEADROOM = 64  # float16 ends at 65,504, which Pythia's logits pass


def products(queries: Tensor, keys: Tensor) -> Tensor:
    """[groups, queries, channels] in float32, [groups, keys, channels] → [groups, queries, keys].

    The result is float32, since some models' logits lose all their digits in half precision.
    """
    if keys.dtype == torch.float32:
        return torch.bmm(queries, keys.mT)
    if keys.is_mps:
        return torch.cat([queries.bmm(part.float().mT) for part in keys.split(_MPS_PIECE, 1)], 2)
    if queries.shape[1] > queries.shape[2]:  # then the result outweighs a copy of the keys
        return torch.bmm(queries, keys.float().mT)
    # The sums run in float32 and are rounded last, so a second product can give what rounding
    # took from the first. That doubles the digits, and the keys stay as they are.
    narrow = keys.dtype == torch.float16
    queries = (queries / _HEADROOM if narrow else queries).to(keys.dtype)
    keys = keys.mT
    rounded = torch.bmm(queries, keys)
    logits = rounded.float().add_(torch.baddbmm(rounded, queries, keys, beta=-1))
    return logits.mul_(_HEADROOM) if narrow else logits


def mixed(shares: Tensor, values: Tensor) -> Tensor:
    """[groups, queries, keys] and [groups, keys, channels] → [groups, queries, channels]."""
    shares = cast(shares, values.dtype)
    if values.is_mps and values.shape[1] > _MPS_PIECE:
        pieces = map(torch.bmm, shares.split(_MPS_PIECE, 2), values.split(_MPS_PIECE, 1))
        return torch.stack(list(pieces)).sum(0)
    return torch.bmm(shares, values)


def cast(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """`Tensor.to`, which costs a call into PyTorch even if it has nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def finished(
    logits: Tensor, bias: Tensor | None, softcap: float | None, sink_logit: Tensor | None
) -> Tensor:
    """Cap and bias `logits` [groups, heads of a group, …], and append a model's learned sink."""
    if softcap:
        logits = torch.tanh(logits / softcap) * softcap
    if bias is not None:
        logits += bias
    if sink_logit is None:
        return logits
    by_head = cast(sink_logit).view(*logits.shape[:2], *[1] * (logits.ndim - 2))
    return torch.cat([logits, by_head.expand(*logits.shape[:-1], 1)], -1)
