"""Compares short runs with stock transformers, so that no model is ever drawn wrongly."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from explorer.core.model.anatomy import Anatomy, UnsupportedModelError, switch_length
from explorer.core.model.families import family_of
from explorer.core.model.guards import is_exact
from explorer.core.model.network import input_device
from explorer.core.model.state_cache import StateCache, cache_keyword
from explorer.core.model.twin import twin_of
from explorer.text.vocabulary import Vocabulary

_TEXT = "The river ran past the old mill, and the miller's daughter counted the sacks."
_TOKENS = 12
_FARTHEST = 2**15  # unless the config names a length beyond it
_LENGTHS = ("original_max_position_embeddings", "floor_scale")

# Pieces of a text, and the position of its first token → all logits, and the attention
# [layers, heads, the last few queries, tokens].
Read = Callable[[list[list[int]], int], tuple[Tensor, Tensor]]


def self_check(hf_model: Any, anatomy: Anatomy, vocabulary: Vocabulary, read: Read) -> str:
    """Compare `read` with stock, and return a line on the result or raise UnsupportedModelError."""
    stock = _Stock(hf_model, anatomy)
    if vocabulary.tokenizer:
        ids = vocabulary.ids(_TEXT)
    else:
        ids = np.random.default_rng(0).integers(vocabulary.size, size=_TOKENS).tolist()
    ceilings = [each.size for each in (anatomy.most_positions, anatomy.most_keys) if each]
    ids = ids[: min([_TOKENS, switch_length(stock.config) or _TOKENS, *ceilings])]
    limit = rounding_limit(anatomy)
    cut = max(1, len(ids) // 2 - 1)

    def failure(what: str, error: float) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"it failed the self-check: {what} differ from those of stock transformers by "
            f"{error:.2%}, where rounding would explain {limit:.1%}"
        )

    expected = stock.logits(ids, 0)
    logits, _ = read([ids[:cut], ids[cut : cut + 1], ids[cut + 1 :]], 0)
    error = logits_error(logits, expected)
    if not error <= limit:  # written so, here and below, that NaN fails
        if _runs_exactly(anatomy) and logits_error(logits[:cut], expected[:cut]) <= limit:
            raise failure("it loses state between passes, so that its later logits", error)
        raise failure("its logits", error)
    found = f"logits differ from stock transformers by {error:.1e} of their spread"
    if anatomy.learned_positions:
        return f"{found}; its positions are learned, so they cannot be shifted"
    if anatomy.slopes:
        return f"{found}; ALiBi depends on distances alone, so a shift changes nothing"

    worst = 0.0
    starts = _starts(stock.config, anatomy, len(ids), min(ceilings, default=None))
    for start in starts:
        expected = stock.logits(ids, start)
        logits, attention = read([ids], start)
        error = logits_error(logits, expected)
        # Stock's angles are float32. What that costs far out shows when it starts one earlier.
        if not error <= limit and not error <= 3 * stock.noise(ids, start, expected):
            raise failure(f"after shifting all positions by {start}, its logits", error)
        worst = max(worst, error)
        # In half precision the attention can be far out while the logits are not.
        if anatomy.dtype != torch.float32 and not (moved := stock.moved(attention)) <= limit:
            raise UnsupportedModelError(
                f"it failed the self-check: rounding moves {moved:.0%} of its attention"
            )
    return f"{found}, and by {worst:.1e} from positions {', '.join(map(str, starts))} on"


def _starts(config: Any, anatomy: Anatomy, tokens: int, ceiling: int | None) -> list[int]:
    """Return where runs must begin to cross each length at which the config changes behaviour."""
    rope = getattr(config, "rope_parameters", None) or {}
    ropes = [rope, *(each for each in rope.values() if isinstance(each, dict))]  # by layer type
    lengths = [each.get(name) for each in (vars(config), *ropes) for name in _LENGTHS]
    lengths += [layer.native_window for layer in anatomy.layers]
    end = ceiling or anatomy.trained_length or _FARTHEST
    crossed = [length for length in lengths if length and length + tokens <= end]
    starts = [length - tokens // 3 for length in (*crossed, switch_length(config)) if length]
    return sorted({max(0, start) for start in (*starts, min(end, _FARTHEST) - tokens)})


def _runs_exactly(anatomy: Anatomy) -> bool:
    return is_exact(torch.empty(0, dtype=anatomy.dtype, device=anatomy.layers[0].device))


def rounding_limit(anatomy: Anatomy) -> float:
    """Return the largest `logits_error` that rounding can explain."""
    return 2e-3 if _runs_exactly(anatomy) else 0.1


def logits_error(logits: Tensor, expected: Tensor) -> float:
    """Return how far `logits` lie from those expected, as a share of the spread of those."""
    gap = logits - expected
    spread = (expected - expected.mean(-1, keepdim=True)).norm()
    return float((gap - gap.mean(-1, keepdim=True)).norm() / spread)


class _Stock:
    """Runs a twin of the model with transformers' own attention."""

    def __init__(self, hf_model: Any, anatomy: Anatomy) -> None:
        self._twin = twin_of(hf_model)
        self._anatomy = anatomy
        self.config = self._twin.config.get_text_config()
        if not anatomy.slopes:  # the faster implementations skip softcap
            self._twin.config._attn_implementation = "eager"

    @torch.inference_mode()
    def logits(self, ids: list[int], start: int) -> Tensor:
        device = input_device(self._twin)
        options: dict[str, Any] = {"use_cache": False}
        if start:
            options["position_ids"] = torch.arange(start, start + len(ids), device=device)[None]
        # Masks, and some models, ask the cache instead. An indexer would look for its keys there.
        if start and not family_of(self.config) and not self._anatomy.most_keys:
            state_cache = StateCache(self.config, start)
            options |= {"use_cache": True, cache_keyword(self._twin): state_cache}
        if start and self._anatomy.dtype != torch.float32:
            options["output_attentions"] = True
        self._output = self._twin(input_ids=torch.tensor([ids], device=device), **options)
        logits = self._output.logits[0]
        if not logits.isfinite().all():
            dtype = str(self._anatomy.dtype).removeprefix("torch.")
            raise UnsupportedModelError(f"stock transformers' eager attention overflows in {dtype}")
        return logits.float().cpu()

    def moved(self, attention: Tensor) -> float:
        """Return the share of `attention` on keys that stock's last pass put on other keys."""
        layers = [each[0].float().cpu() for each in self._output.attentions if each is not None]
        theirs = torch.stack(layers)[:, :, -attention.shape[2] :]
        ours, theirs = (normalize(each, p=1, dim=-1) for each in (attention, theirs))
        return float((ours - theirs).abs().sum(-1).mean() / 2)

    def noise(self, ids: list[int], start: int, logits: Tensor) -> float:
        """Return how far stock's own `logits` move when the text starts one position earlier.

        It is capped at what rounded angles could explain, since a moved boundary counts too.
        """
        if self._anatomy.dtype != torch.float32 or not start:
            return 0
        bound = start * (1e-6 if is_exact(logits.to(self._anatomy.layers[0].device)) else 1e-2)
        return min(bound, logits_error(self.logits(ids, start - 1), logits))
