"""What a model cannot do with a policy: refusals before any work, and notes."""

import warnings
from typing import Any

from explorer.core.cache.retention import widest
from explorer.core.cache.spec import Spec
from explorer.core.model.anatomy import Anatomy, stretched
from explorer.policies import Policy
from explorer.policies.base import ENDLESS
from explorer.policies.formats import Format
from explorer.policies.tokens import indices_text
from explorer.words import size_text


def review(spec: Spec, asked: Policy) -> list[str]:
    """Refuse a policy that cannot work on this model, and describe any limit that it meets."""
    notes = []
    anatomy = spec.anatomy
    budget = spec.policy.budget
    trained = anatomy.trained_length
    native = anatomy.native_window
    if spec.numbering.moves_keys and (obstacle := _fixes_positions(spec)):
        raise ValueError(f"{asked.label} cannot give out position ids on this model: {obstacle}")
    _check_knocks(spec)
    reach = positions_used(spec, ENDLESS)
    if budget:  # its cache must fit; positions that go on growing are refused when they get there
        check_reach(spec, ENDLESS if reach < ENDLESS else 0)
    if budget and trained and budget > trained:
        notes.append(
            f"The cache's {budget} tokens exceed the model's trained length of {trained}, "
            "so expect poor predictions once it fills."
        )
        warnings.warn(notes[-1], stacklevel=6)
    if spec.policy != asked.as_run(shiftable=True):
        notes.append(
            "This model's positions are learned and cannot be shifted. Position ids stop at the "
            "cache's length instead, as with stale positions, which hurts its predictions."
        )
    if native:
        sliding = sum(layer.native_window is not None for layer in anatomy.layers)
        kind = "chunk" if any(layer.chunked for layer in anatomy.layers) else "sliding window"
        where = f"{kind} of {native} tokens ({sliding} of {len(anatomy.layers)} layers)"
        if reach <= native:
            notes.append(f"The cache is the limit that binds: it fits in the model's own {where}.")
        else:
            notes.append(
                f"The model's own {where} is the limit that binds: there, keys further back "
                "are dropped whatever the policy, sinks and pinned tokens included."
            )
    return notes + describe(anatomy)


def format_misfit(anatomy: Anatomy, config: Any, stored: Format) -> str:
    """Return why no engine would hold this model's cache in a format as we would, or else ""."""
    reason = _misfit_reason(anatomy, config, stored)
    return f"the format {stored.name} {reason}" if reason else ""


def _misfit_reason(anatomy: Anatomy, config: Any, stored: Format) -> str:
    saved = getattr(config, "quantization_config", None) or {}
    saved = saved if isinstance(saved, dict) else saved.to_dict()
    has_own_scales = any(name.startswith("kv_cache") and saved[name] for name in saved)
    if stored.name == "fp8_e4m3" and has_own_scales:
        return "takes this checkpoint's own scales in an engine, which are not read here"
    if stored.engines and anatomy.latent_bytes:
        return "rounds this model's latents in an engine, and here they are held expanded"
    for layer in anatomy.layers:
        pairs = (stored.keys, layer.key_channels), (stored.values, layer.value_channels)
        for code, channels in pairs:
            if wanted := code.misfit(channels):
                return f"needs heads whose size is {wanted}, and these have {channels} channels"
    return ""


def describe(anatomy: Anatomy) -> list[str]:
    """Return what a reader must know of the model, to understand the size of its cache."""
    notes = []
    layers = anatomy.layers
    if anatomy.state_bytes:
        notes.append(
            f"This is a hybrid model, and the policy governs its {len(layers)} attention layers. "
            f"Its recurrent layers keep a fixed state of {size_text(anatomy.state_bytes)}, which "
            "still remembers evicted tokens."
        )
    if anatomy.reads_singly:
        notes.append(
            "In this version of transformers they take one token at a time, which is slow."
        )
    if borrowers := len(layers) - len(anatomy.owners):
        notes.append(
            f"{borrowers} of its {len(layers)} attention layers use the keys of an earlier one, "
            "which decides what stays. Those keys are counted once."
        )
    if anatomy.latent_bytes:
        width = sum(x.groups * (x.key_channels + x.value_channels) for x in layers)
        notes.append(
            "This model's latent keys and values are held expanded, at "
            f"{size_text(width * anatomy.dtype.itemsize)} a token. The latents alone would take "
            f"{size_text(anatomy.latent_bytes)}."
        )
    return notes


def overreach(spec: Spec, tokens: int) -> str:
    """Return why the model cannot be followed for so many tokens, or "" if it can."""
    most_positions = spec.anatomy.most_positions
    if most_positions and (positions := positions_used(spec, tokens)) > most_positions.size:
        return f"this needs {positions} positions, but {most_positions.reason}"
    most_keys = spec.anatomy.most_keys
    if most_keys and (keys := _keys_seen(spec, tokens)) > most_keys.size:
        return f"a query may see {keys} keys, but {most_keys.reason}"
    return ""


def check_reach(spec: Spec, tokens: int) -> None:
    if reason := overreach(spec, tokens):
        raise ValueError(f"{reason}; use a Sink policy whose sinks + window is smaller than that")


def ceiling(anatomy: Anatomy) -> int:
    """Return the most tokens that one query can see on this model, under any policy."""
    ceilings = [each.size for each in (anatomy.most_positions, anatomy.most_keys) if each]
    return min(ceilings, default=ENDLESS)


def longest_stream(spec: Spec) -> int:
    anatomy = spec.anatomy
    ceilings = sorted(each.size for each in (anatomy.most_positions, anatomy.most_keys) if each)
    return next((size for size in ceilings if overreach(spec, size + 1)), ENDLESS)


def positions_used(spec: Spec, tokens: int) -> int:
    """Return how many position ids a stream of this length needs."""
    return _keys_seen(spec, tokens) if spec.numbering.is_bounded or spec.rereads else tokens


def fitted_anatomy(spec: Spec, anatomy: Anatomy, config: Any, length: int) -> Anatomy:
    """Return the model's `anatomy` with the rotary frequencies for a stream of this length."""
    most_positions = positions_used(spec, ENDLESS)
    return stretched(anatomy, config, length if most_positions == ENDLESS else most_positions)


def _keys_seen(spec: Spec, tokens: int) -> int:
    """Return the most keys that any head could show to a query."""
    held = max(map(widest, spec.heads))
    return min(tokens, 1 + held + spec.extra_pins(tokens))


def _check_knocks(spec: Spec) -> None:
    anatomy = spec.anatomy
    numbers = [layer.number for layer in anatomy.layers]
    for knock in spec.knocks:
        unknown = next((number for number in knock.layers or () if number not in numbers), None)
        if unknown is not None:
            raise ValueError(
                f"layers lists {unknown}, but this model's layers with attention are "
                f"{indices_text(tuple(numbers))}"
            )
        if knock.heads and (head := knock.heads.indices[-1]) >= anatomy.heads:
            raise ValueError(
                f"heads lists {head}, but this model's query heads are 0–{anatomy.heads - 1}"
            )


def _fixes_positions(spec: Spec) -> str:
    """Return why keys cannot be moved to the policy's position ids, or "" if they can."""
    if spec.anatomy.learned_positions:
        return "its positions are learned, and so a key cannot be moved to another"
    heads = [head for layer in spec.heads for head in layer]
    sizes = {(head.limit, head.capacity) for head in heads}
    if spec.anatomy.scales_queries_by and (len(sizes) > 1 or any(x.competes for x in heads)):
        return "it scales a query by one position id, but heads would give it different ones"
    return ""
