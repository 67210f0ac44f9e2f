"""A naive cache in which every key-value head keeps a list of its own, and the methods on it.

It uses nothing of ours. Stock transformers rotates each token at its stream index, one at a time.
"""

import copy
import math
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch
from transformers import AttentionInterface

from tests import naive


@dataclass
class Key:
    origin: int
    key: torch.Tensor
    value: torch.Tensor
    attention: dict = field(default_factory=dict)  # by query: [heads of the group]
    score: float = 0.0


def _attend(module, query, key, value, attention_mask, scaling, **options):
    run, outputs = module.run, []
    heads = run.layers[module.layer_idx]
    run.queries[module.layer_idx].append(query[0, :, 0])
    for group, queries in enumerate(query[0, :, 0].chunk(len(heads))):
        held = heads[group]
        held.append(Key(run.index, run.round(key[0, group, 0]), run.round(value[0, group, 0])))
        shares = (queries @ torch.stack([each.key for each in held]).T * scaling).softmax(-1)
        for each, share in zip(held, shares.T, strict=True):
            each.attention[run.index] = share
        outputs.append(shares @ torch.stack([each.value for each in held]))
    run.windows[module.layer_idx] = options.get("sliding_window")
    return torch.cat(outputs)[None, None], None


class Run:
    """`evict(run, layer)` may shorten `run.layers[layer][group]` after each token."""

    @torch.no_grad()
    def __init__(self, model, ids, evict=None, bits=None):
        AttentionInterface.register("lists", _attend)
        self.model = model = copy.deepcopy(model)
        model.set_attn_implementation("lists")
        groups, layers = model.config.num_key_value_heads, model.model.layers
        self.layers = [[[] for _ in range(groups)] for _ in layers]
        self.queries, self.windows = [[] for _ in layers], {}
        self.round = (lambda vector: rounded(vector, bits)) if bits else lambda vector: vector
        self.origins, logits, self.rotation = [], [], cache(self._rotation)
        for layer in layers:
            layer.self_attn.run = self
        for self.index, token in enumerate(ids):
            place = torch.tensor([[self.index]])
            output = model(torch.tensor([[token]]), position_ids=place, use_cache=False)
            logits.append(output.logits[0, 0])
            self.origins.append([[[k.origin for k in head] for head in x] for x in self.layers])
            for number, heads in enumerate(self.layers):
                oldest = self.index + 2 - (self.windows[number] or math.inf)
                heads[:] = [[k for k in head if k.origin >= oldest] for head in heads]
                if evict:
                    evict(self, number)
        self.nll = naive.losses(torch.stack(logits), ids)

    def _rotation(self, position):
        """[channels, channels], from the model's own rotary embedding."""
        cos, sin = self.model.model.rotary_emb(torch.zeros(1), torch.tensor([[position]]))
        half = torch.eye(cos.shape[-1] // 2)
        turn = torch.cat([torch.cat([0 * half, -half], 1), torch.cat([half, 0 * half], 1)])
        return torch.diag(cos[0, 0]) + sin[0, 0, :, None] * turn


def rounded(vector, bits):
    runs = []
    for run in vector.split(32):
        largest = max(run.tolist(), key=abs)
        scale = torch.tensor(abs(largest)) / 127 if bits == 8 else torch.tensor(largest) / -8
        levels = (run / scale).round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        runs.append(levels * scale.half().float())
    return torch.cat(runs)


def knorm(run, layer, group):
    return [-float(each.key.norm()) for each in run.layers[layer][group]]


def keydiff(run, layer, group):
    keys = [each.key for each in run.layers[layer][group]]
    anchor = sum(key / key.norm() for key in keys) / len(keys)
    return [-float(torch.cosine_similarity(key, anchor, 0)) for key in keys]


def h2o(run, layer, group):
    return [float(sum(k.attention.values()).mean()) for k in run.layers[layer][group]]


def expected(run, layer, group):
    held, n = run.layers[layer][group], run.index + 1
    unrotated = torch.stack([q @ run.rotation(at) for at, q in enumerate(run.queries[layer])][4:])
    turn, shares = sum(run.rotation(at) for at in range(n, n + 512)) / 512, []
    for queries in unrotated.transpose(0, 1).chunk(len(run.layers[layer]))[group]:
        mean, spread = turn @ queries.mean(0), turn @ queries.T.cov(correction=0) @ turn.T
        d, keys = len(mean), [each.key for each in held[4:]]
        logits = [mean @ k / d**0.5 + k @ spread @ k / (2 * d) for k in keys]
        shares.append(torch.stack(logits).softmax(0))
    pairs = zip(torch.stack(shares).mean(0), held[4:], strict=True)
    return [math.inf] * 4 + [float(share * each.value.norm()) for share, each in pairs]


def votes(window, kernel, pooling):
    pool = torch.nn.functional.max_pool1d if pooling == "max" else torch.nn.functional.avg_pool1d

    def score(run, layer, group):
        voters = range(run.index + 1 - window, run.index + 1)
        cast = [sum(k.attention[at] for at in voters) for k in run.layers[layer][group][:-window]]
        pooled = pool(torch.stack(cast).T, kernel, stride=1, padding=kernel // 2)
        return pooled.mean(0).tolist() + [0] * window

    return score


def keep_best(score, capacities, protected=0, prompt=None, safeguard=1, older_wins=False):
    """Evicts after every token, or once after `prompt` of them."""

    def evict(run, layer):
        heads, capacity = run.layers[layer], capacities[layer]
        if prompt not in (None, run.index + 1) or sum(map(len, heads)) <= capacity * len(heads):
            return

        def rank(key):
            return key.origin > run.index - protected, key.score, key.origin * (-1) ** older_wins

        for group, head in enumerate(heads):
            for key, worth in zip(head, score(run, layer, group), strict=True):
                key.score = worth
        floor = max(protected, math.floor(safeguard * capacity))
        ranked = [sorted(head, key=rank, reverse=True) for head in heads]
        safe = [key for head in ranked for key in head[:floor]]
        rest = sorted((key for head in ranked for key in head[floor:]), key=rank, reverse=True)
        staying = set(map(id, safe + rest[: capacity * len(heads) - len(safe)]))
        heads[:] = [[key for key in head if id(key) in staying] for head in heads]

    return evict


def pyramid(capacity, beta, layers, window, prompt=math.inf):
    least, most = capacity / beta, 2 * capacity - capacity / beta
    over = max(0, max(window, 1) - least, most - (prompt - window))
    least, most = min(least + over, capacity), max(most - over, capacity)
    return [round(most + (least - most) * layer / (layers - 1)) for layer in range(layers)]


def duo(full_heads, sinks, window):
    def evict(run, layer):
        for group, head in enumerate(run.layers[layer]):
            if (layer, group) not in full_heads:
                head[:] = [k for k in head if k.origin < sinks or k.origin > run.index - window]

    return evict


def assert_equal(stream, run):
    np.testing.assert_allclose(stream.nll, run.nll, atol=3e-4)
    per_group = stream.trace.info.heads // stream.trace.info.groups
    for step, origins in zip(stream.trace, run.origins, strict=True):
        ours = [[head[head >= 0].tolist() for head in x[::per_group]] for x in step.origins]
        assert ours == origins, f"step {step.index}"
