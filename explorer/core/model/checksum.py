"""Checksums of a model's weights and settings, which are the same on every machine and device."""

import hashlib
import json
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor

_PIECE = 2**18  # words summed at once, which bounds the memory that their wider copy takes
_STRIDE = 509  # words; a prime, so that it does not line up with a weight's own shape


def weights_checksum(hf_model: Any) -> str:
    """Return a digest of the bits of every parameter, including those offloaded to disk."""
    digest = hashlib.sha256()
    seen = set()
    for module in hf_model.modules():
        parameters = module.named_parameters(recurse=False)
        unseen = [name for name, weight in parameters if weight not in seen]
        seen.update(module.parameters(recurse=False))
        with align_module_device(module):
            for name in unseen:
                digest.update(_sums(getattr(module, name).data).numpy(force=True).tobytes())
    return digest.hexdigest()[:32]


def settings_checksum(hf_model: Any) -> str:
    """Return a digest of the config, and of any adapters' configs, such as a LoRA's scale."""
    adapters = getattr(hf_model, "peft_config", {}).values()
    settings = [hf_model.config.to_diff_dict(), *(each.to_dict() for each in adapters)]
    for each in settings:
        for name in ("transformers_version", "peft_version"):
            each.pop(name, None)
    text = json.dumps(settings, default=lambda x: sorted(x) if isinstance(x, set) else str(x))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _sums(weight: Tensor) -> Tensor:
    """Lay a weight's bits out as a matrix, and sum both ways on its device. Integers are exact."""
    words = weight.flatten().view(torch.uint8)
    if len(words) % 4 == 0 and words.storage_offset() % 4 == 0:
        words = words.view(torch.int32)
    whole = len(words) - len(words) % _STRIDE
    sums = [words[whole:].long()]
    for piece in words[:whole].view(-1, _STRIDE).split(_PIECE // _STRIDE):
        wide = piece.long()
        sums += [wide.sum(0), wide.sum(1)]
    return torch.cat(sums)
