"""One layer's attention with a dense cache, in a form that autograd can differentiate."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from explorer.core.attention.kernels import finished
from explorer.core.attention.operands import by_token, logits_of
from explorer.core.model.anatomy import Layer

_BLOCK = 128  # queries whose weights are held at once


class Settings(NamedTuple):
    """What a model hands to attention beside its vectors."""

    scaling: float
    softcap: float | None
    sink_logit: Tensor | None


class Attended(NamedTuple):
    """What one layer was given, and what it made of it."""

    query: Tensor  # [heads, tokens, channels], unrotated
    key: Tensor  # [groups, tokens, channels], unrotated
    value: Tensor
    settings: Settings
    output: Tensor  # [tokens, heads, channels]
    offset: Tensor  # zeros that were added to the output, so their gradient is the output's


class DenseLayer:
    """It reads a whole text in one pass, from position 0."""

    def __init__(self, layer: Layer, slopes: tuple[float, ...]) -> None:
        self._layer = layer
        self._slopes = slopes

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scaling: float,
        softcap: float | None,
        sink_logit: Tensor | None,
    ) -> tuple[Tensor, Attended]:
        """Unrotated [heads or groups, tokens, channels] → output [tokens, heads, channels]."""
        settings = Settings(scaling, softcap, sink_logit)
        tokens = query.shape[1]
        # A copy, since the layer's own has made its tensors in inference mode.
        rotation = replace(self._layer.rotary).rotation(torch.arange(tokens, device=query.device))
        queries = rotation.apply(query.float()).unflatten(0, (len(key), -1))
        keys = rotation.apply(key.float()).to(value.dtype).float()  # as a cache rounds them
        values = value.float()

        # The backward pass works out each block's weights again, or their memory would grow with
        # the square of the text's length.
        blocks = [
            checkpoint(
                self._mixed,
                queries[:, :, start : start + _BLOCK],
                keys[:, : start + _BLOCK],
                values[:, : start + _BLOCK],
                settings,
                use_reentrant=False,
                preserve_rng_state=False,
            )
            for start in range(0, tokens, _BLOCK)
        ]
        output = by_token(torch.cat(blocks, 2)).to(value.dtype)
        offset = torch.zeros_like(output, requires_grad=True)
        attended = Attended(
            query.detach(), key.detach(), value.detach(), settings, output.detach(), offset
        )
        return output + offset, attended

    def _mixed(self, queries: Tensor, keys: Tensor, values: Tensor, settings: Settings) -> Tensor:
        """`queries` [groups, heads of a group, tokens, channels] are those of the last `keys`."""
        origins = torch.arange(keys.shape[1], device=keys.device)
        index = origins[-queries.shape[2] :, None]
        distances = index - origins
        is_hidden = distances < 0
        if window := self._layer.native_window:
            is_hidden |= distances >= (index % window + 1 if self._layer.chunked else window)
        bias = torch.where(is_hidden, -torch.inf, 0.0).to(keys.dtype)
        if self._slopes:
            slopes = keys.new_tensor(self._slopes).view(len(keys), -1, 1, 1)
            bias = bias - slopes * distances

        logits = logits_of(queries, keys, settings.scaling)
        shares = finished(logits, bias, settings.softcap, settings.sink_logit).softmax(-1)
        of_keys = shares[..., : len(origins)].flatten(1, 2)
        return torch.bmm(of_keys, values).view(*queries.shape[:3], -1)
