"""Compares a short run with stock transformers, so that no model is ever drawn wrongly."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from explorer.core.model.anatomy import Anatomy, UnsupportedModelError, switch_length
from explorer.core.model.network import input_device, twin_of
from explorer.core.text.vocabulary import Vocabulary

_TEXT = "The river ran past the old mill, and the miller's daughter counted the sacks."
_TOKENS = 12
_SHIFT = 17

# Two pieces of a text → all logits, and the second's attention [layers, heads, queries, keys].
Read = Callable[[list[int], list[int]], tuple[Tensor, Tensor]]


def self_check(hf_model: Any, anatomy: Anatomy, vocabulary: Vocabulary, read: Read) -> str:
    """Say what was found, or raise UnsupportedModelError."""
    config = hf_model.config.get_text_config()
    room = switch_length(config) or anatomy.trained_length or _TOKENS + _SHIFT
    if vocabulary.tokenizer:
        ids = vocabulary.ids(_TEXT)
    else:
        ids = np.random.default_rng(0).integers(vocabulary.size, size=_TOKENS).tolist()
    ids = ids[: min(_TOKENS, room)]
    half = len(ids) // 2
    logits, attention = read(ids[:half], ids[half:])  # so that some keys come from the cache

    stock = twin_of(hf_model)
    if not anatomy.slopes:  # the faster implementations return no attention, and skip softcap
        stock.config._attn_implementation = "eager"
    exact = anatomy.dtype == torch.float32
    logit_limit, attention_limit = (2e-3, 5e-3) if exact else (0.1, 0.1)
    advice = "" if exact else "; try dtype='float32'"

    expected = _stock(stock, ids).logits[0].float().cpu()
    if not expected.isfinite().all():
        raise UnsupportedModelError(f"its attention overflows in stock transformers{advice}")
    centred = expected - expected.mean(-1, keepdim=True)
    gap = (logits - expected) - (logits - expected).mean(-1, keepdim=True)
    logit_error = float(gap.norm() / centred.norm())
    if not logit_error <= logit_limit:
        raise UnsupportedModelError(
            f"it failed the self-check: its logits differ from those of stock transformers by "
            f"{logit_error:.2%}, where rounding would explain {logit_limit:.1%}{advice}"
        )
    found = f"logits differ from stock transformers by {logit_error:.1e} of their spread"
    if anatomy.learned_positions:
        return f"{found}; its positions are learned, so they cannot be shifted"
    if anatomy.slopes:
        return f"{found}; ALiBi depends on distances alone, so a shift changes nothing"

    shift = min(_SHIFT, room - len(ids))
    moved = _stock_attention(stock, ids, shift)[:, :, half:]
    attention_error = float((attention - moved).abs().sum(-1).mean() / 2)
    if not attention_error <= attention_limit:
        raise UnsupportedModelError(
            f"it failed the self-check: shifting all positions by {shift} moves "
            f"{attention_error:.2%} of its attention{advice}"
        )
    return f"{found}; shifting positions moves {attention_error:.1e} of the attention"


@torch.inference_mode()
def _stock(stock: Any, ids: list[int], **options: Any) -> Any:
    inputs = torch.tensor([ids], device=input_device(stock))
    return stock(input_ids=inputs, use_cache=False, **options)


def _stock_attention(stock: Any, ids: list[int], shift: int) -> Tensor:
    """[layers, heads, queries, keys]"""
    positions = torch.arange(shift, shift + len(ids), device=input_device(stock))[None]
    output = _stock(stock, ids, position_ids=positions, output_attentions=True)
    return torch.stack([layer[0].float().cpu() for layer in output.attentions])
