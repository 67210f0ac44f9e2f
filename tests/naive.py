"""Slow, plain versions of each method, built on stock transformers and nothing of ours.

Each feeds one token at a time and cuts the library's own cache by hand.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from transformers import DynamicCache


@dataclass
class Outcome:
    logits: list = field(default_factory=list)
    attention: list = field(default_factory=list)  # per token: [layers, heads, keys]
    origins: list = field(default_factory=list)

    def nll(self, ids):
        return losses(torch.stack(self.logits), ids)


def losses(logits, ids):
    targets = torch.tensor(ids[1:])
    return torch.nn.functional.cross_entropy(logits[:-1].float(), targets, reduction="none").numpy()


@torch.no_grad()
def stock(model, ids, **options):
    return model(torch.tensor([ids], device=model.device), use_cache=False, **options)


@torch.no_grad()
def _forward(model, ids, first_position, layers):
    """Run `ids` after the (keys, values) of `layers`."""
    cache = DynamicCache()
    for number, (keys, values) in enumerate(layers):
        cache.update(keys, values, number)
    options = {"output_attentions": model.config._attn_implementation == "eager"}
    if model.config.model_type not in ("mpt", "bloom"):
        options["position_ids"] = torch.arange(first_position, first_position + len(ids))[None]
    output = model(torch.tensor([ids]), past_key_values=cache, use_cache=True, **options)
    attention = torch.cat(output.attentions).numpy() if output.attentions else None
    return output.logits[0], attention, [(layer.keys, layer.values) for layer in cache.layers]


def _step(outcome, model, token, position, layers, origins):
    logits, attention, layers = _forward(model, [token], position, layers)
    outcome.logits.append(logits[0])
    outcome.attention.append(None if attention is None else attention[:, :, 0])
    outcome.origins.append(origins)
    return layers


def _keep(layers, places):
    """`places[layer][group]` lists the places in the cache that stay."""
    return [
        tuple(torch.stack([part[0, g, list(p)] for g, p in enumerate(kept)])[None] for part in pair)
        for pair, kept in zip(layers, places, strict=True)
    ]


def sink(model, ids, sinks, window, positions="shifted"):
    """To shift, the sinks are read again at positions just before the window."""
    outcome, layers, held = Outcome(), [], []
    for index, token in enumerate(ids):
        if len(held) > sinks + window:
            places = [place for place in range(len(held)) if place != sinks]
            layers = [(keys[:, :, places], values[:, :, places]) for keys, values in layers]
            del held[sinks]
            if sinks and positions == "shifted":
                moved = _forward(model, ids[:sinks], index - window - sinks, [])[2]
                for (keys, _), (sink_keys, _) in zip(layers, moved, strict=True):
                    keys[:, :, :sinks] = sink_keys
        held.append(index)
        position = len(held) - 1 if positions == "stale" else index
        layers = _step(outcome, model, token, position, layers, list(held))
    return outcome


def recompute(model, ids, window):
    return Outcome(
        [stock(model, ids[max(0, t - window) : t + 1]).logits[0, -1] for t in range(len(ids))]
    )


def scored(model, ids, budget, victim):
    """`victim(attention, sums, group)` names the place to evict; `attention` is [heads, keys]."""
    config, outcome, layers = model.config, Outcome(), []
    groups = config.num_key_value_heads
    held = [[{} for _ in range(groups)] for _ in range(config.num_hidden_layers)]
    for index, token in enumerate(ids):
        origins = [[[*sums, index] for sums in layer] for layer in held]
        layers = _step(outcome, model, token, index, layers, origins)
        places = [[] for _ in held]
        for number, attention in enumerate(outcome.attention[-1]):
            for group, sums in enumerate(held[number]):
                sums[index] = 0.0
                shares = np.split(attention, groups)[group].mean(0)
                for origin, share in zip(list(sums), shares, strict=True):
                    sums[origin] += float(share)
                stay = list(range(len(sums)))
                if len(sums) > budget:
                    place = victim(attention, list(sums.values()))
                    del sums[list(sums)[place]], stay[place]
                places[number].append(stay)
        layers = _keep(layers, places)
    return outcome


def h2o(model, ids, heavy, window):
    return scored(model, ids, heavy + window, lambda _, sums: int(np.argmin(sums[:-window])))


def tova(model, ids, capacity):
    return scored(model, ids, capacity, lambda attention, _: int(attention.mean(0).argmin()))


def snapkv_choice(attention, groups, capacity, window, kernel, pooling):
    """One layer's [heads, queries, keys] → the stream indices that each group keeps."""
    prompt = attention.shape[-1]
    votes = torch.tensor(attention[:, -window:, :-window]).sum(1)
    pool = torch.nn.functional.max_pool1d if pooling == "max" else torch.nn.functional.avg_pool1d
    pooled = pool(votes, kernel, stride=1, padding=kernel // 2).view(groups, -1, prompt - window)
    chosen = []
    for scores in pooled.mean(1).tolist():
        best = sorted(range(len(scores)), key=lambda key: (-scores[key], key))[: capacity - window]
        chosen.append([*sorted(best), *range(prompt - window, prompt)])
    return chosen


def snapkv(model, ids, prompt, **settings):
    logits, attention, layers = _forward(model, ids[:prompt], 0, [])
    groups = model.config.num_key_value_heads
    kept = [snapkv_choice(layer, groups, **settings) for layer in attention]
    outcome, layers = Outcome(list(logits)), _keep(layers, kept)
    for index in range(prompt, len(ids)):
        origins = [[[*group, *range(prompt, index + 1)] for group in layer] for layer in kept]
        layers = _step(outcome, model, ids[index], index, layers, origins)
    return outcome


def contrastive(model, ids, count, top_k, alpha, window=None):
    """With a `window`, each token is run afresh with only so many before it."""
    ids, window = list(ids), window or len(ids) + count
    for _ in range(count):
        chances, tokens = stock(model, ids[-window - 1 :]).logits[0, -1].softmax(-1).topk(top_k)
        worth = []
        for chance, token in zip(chances, tokens.tolist(), strict=True):
            output = stock(model, [*ids[-window:], token], output_hidden_states=True)
            hidden = output.hidden_states[-1][0]
            likeness = torch.cosine_similarity(hidden[:-1], hidden[-1:]).max()
            worth.append((1 - alpha) * chance - alpha * likeness)
        ids.append(int(tokens[np.argmax(worth)]))
    return ids[-count:]
