"""What a model cannot do with a policy: refusals before any work, and notes."""

import warnings
from typing import Any

from explorer.core.cache.cache import allowances
from explorer.core.model.anatomy import Anatomy
from explorer.policies import Policy
from explorer.policies.base import ENDLESS
from explorer.policies.formats import Format
from explorer.policies.tokens import indices_text
from explorer.words import size_text


def review(anatomy: Anatomy, asked: Policy, run: Policy) -> list[str]:
    """Refuse a policy that cannot work on this model, and describe any limit that it meets."""
    notes = []
    budget, trained, native = run.budget, anatomy.trained_length, anatomy.native_window
    if run.rules.moves_keys and (obstacle := _fixes_positions(anatomy, run)):
        raise ValueError(f"{asked.label} cannot give out position ids on this model: {obstacle}")
    _check_knocks(anatomy, run)
    reach = positions_used(anatomy, run, ENDLESS)
    if budget:  # its cache must fit; positions that go on growing are refused when they get there
        check_reach(anatomy, run, ENDLESS if reach < ENDLESS else 0)
    if budget and trained and budget > trained:
        notes.append(
            f"The cache's {budget} tokens exceed the model's trained length of {trained}, "
            "so expect poor predictions once it fills."
        )
        warnings.warn(notes[-1], stacklevel=6)
    if run != asked.as_run(shiftable=True):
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
    """Why no engine would hold this model's cache in a format as we would, if there is a reason."""
    widths = {(x.key_channels, x.value_channels) for x in anatomy.layers}
    misfits = (
        f"needs heads whose size is {wanted}, and these have {width} channels"
        for pair in widths
        for code, width in zip((stored.keys, stored.values), pair, strict=True)
        if (wanted := code.misfit(width))
    )
    reason, saved = next(misfits, ""), getattr(config, "quantization_config", None) or {}
    saved = saved if isinstance(saved, dict) else saved.to_dict()
    if stored.engines and anatomy.latent_bytes:
        reason = "rounds this model's latents in an engine, and here they are held expanded"
    if stored.name == "fp8_e4m3" and any(x.startswith("kv_cache") and saved[x] for x in saved):
        reason = "takes this checkpoint's own scales in an engine, which are not read here"
    return reason and f"the format {stored.name} {reason}"


def describe(anatomy: Anatomy) -> list[str]:
    """What a reader must know of the model, to understand the size of its cache."""
    notes, layers = [], anatomy.layers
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


def overreach(anatomy: Anatomy, policy: Policy, tokens: int) -> str:
    """Why the model cannot be followed for so many tokens, or "" if it can."""
    if (most := anatomy.most_positions) and (
        positions := positions_used(anatomy, policy, tokens)
    ) > most.size:
        return f"this needs {positions} positions, but {most.reason}"
    if (most := anatomy.most_keys) and (keys := _widest(anatomy, policy, tokens)) > most.size:
        return f"a query may see {keys} keys, but {most.reason}"
    return ""


def check_reach(anatomy: Anatomy, policy: Policy, tokens: int) -> None:
    if reason := overreach(anatomy, policy, tokens):
        raise ValueError(f"{reason}; use a Sink policy whose sinks + window is smaller than that")


def longest_stream(anatomy: Anatomy, policy: Policy) -> int:
    ceilings = sorted(each.size for each in (anatomy.most_positions, anatomy.most_keys) if each)
    return next((size for size in ceilings if overreach(anatomy, policy, size + 1)), ENDLESS)


def positions_used(anatomy: Anatomy, policy: Policy, tokens: int) -> int:
    return (
        _widest(anatomy, policy, tokens) if policy.rules.renumbers else policy.rules.reach(tokens)
    )


def _widest(anatomy: Anatomy, policy: Policy, tokens: int) -> int:
    """The most keys that any head could show to a query."""
    rules = policy.rules
    shares, more = [] if rules.cuts_prompt else allowances(rules, anatomy), rules.period or 1
    sizes = [(each.capacity + more - 1) * (1 if each.even else anatomy.groups) for each in shares]
    own = max(sizes, default=rules.inner.budget or tokens)
    return min(tokens, 1 + own + rules.extra_pins(tokens))


def _check_knocks(anatomy: Anatomy, policy: Policy) -> None:
    numbers = [layer.number for layer in anatomy.layers]
    for knock in policy.rules.knocks:
        if (layer := next((x for x in knock.layers or () if x not in numbers), None)) is not None:
            raise ValueError(
                f"layers lists {layer}, but this model's layers with attention are "
                f"{indices_text(tuple(numbers))}"
            )
        if knock.heads and (head := knock.heads.indices[-1]) >= anatomy.heads:
            raise ValueError(
                f"heads lists {head}, but this model's query heads are 0–{anatomy.heads - 1}"
            )


def _fixes_positions(anatomy: Anatomy, policy: Policy) -> str:
    """Why keys cannot be moved to the policy's position ids, or "" if they can."""
    if anatomy.learned_positions:
        return "its positions are learned, and so a key cannot be moved to another"
    shares = set(allowances(policy.rules, anatomy))
    is_ragged = len(shares) > 1 or not all(each.even for each in shares) or policy.rules.full_heads
    if anatomy.scales_queries_by and is_ragged:
        return "it scales a query by one position id, but heads would give it different ones"
    return ""
