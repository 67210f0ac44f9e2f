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
        keys = [each.key for each in held]
        if run.ids_of:
            ids = run.ids_of(run.index, [each.origin for each in held])
            keys = [run.rotation(at - k.origin) @ k.key for at, k in zip(ids, held, strict=True)]
            queries = queries @ run.rotation(ids[-1] - run.index).T
        logits, origins = queries @ torch.stack(keys).T * scaling, [each.origin for each in held]
        own = range(group * len(queries), (group + 1) * len(queries))
        hidden, muted = (run.knocked(x, module.layer_idx, own, origins) for x in ("key", "value"))
        shares = logits.masked_fill(hidden, -math.inf).softmax(-1)
        for head, row in zip(own, shares, strict=True):
            run.attention[run.index, module.layer_idx, head] = origins, row
        for each, share in zip(held, shares.T, strict=True):
            each.attention[run.index] = share
        outputs.append(shares * ~muted @ torch.stack([each.value for each in held]))
    run.windows[module.layer_idx] = options.get("sliding_window")
    return torch.cat(outputs)[None, None], None


class Run:
    """`evict(run, layer)` may shorten `run.layers[layer][group]` after each token.

    `ids_of(index, origins)` gives a head's position ids, if they are not the stream indices.
    """

    @torch.no_grad()
    def __init__(self, model, ids, evict=None, bits=None, ids_of=None, pins=(), knocks=()):
        AttentionInterface.register("lists", _attend)
        self.model = model = copy.deepcopy(model)
        model.set_attn_implementation("lists")
        groups, layers = model.config.num_key_value_heads, model.model.layers
        self.layers = [[[] for _ in range(groups)] for _ in layers]
        self.tokens, self.ids_of, self.knocks, self.attention = ids, ids_of, knocks, {}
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
                pinned = [[k for k in head if k.origin in pins] for head in heads]
                heads[:] = [[k for k in head if k.origin not in pins] for head in heads]
                if evict:
                    evict(self, number)
                for head, more in zip(heads, pinned, strict=True):
                    head[:] = sorted(head + more, key=lambda k: k.origin)
        self.nll = naive.losses(torch.stack(logits), ids)

    def knocked(self, part, layer, heads, origins):
        """[heads, keys]. Each of `knocks` has the arguments of a Knockout."""
        found = torch.zeros(len(heads), len(origins), dtype=torch.bool)
        for knock in self.knocks:
            is_on = knock["start"] <= self.index < (knock["stop"] or math.inf)
            if is_on and knock["part"] == part and layer in (knock["layers"] or [layer]):
                rows = [head in (knock["heads"] or heads) for head in heads]
                keys = [at in knock["tokens"] and at != self.index for at in origins]
                found |= torch.tensor(rows)[:, None] & torch.tensor(keys)
        return found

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
        cast = [
            sum(k.attention.get(at, 0) for at in voters) for k in run.layers[layer][group][:-window]
        ]
        pooled = pool(torch.stack(cast).T, kernel, stride=1, padding=kernel // 2)
        return pooled.mean(0).tolist() + [0] * window

    return score


def rkv(window, kernel, mix):
    def score(run, layer, group):
        keys = torch.stack([each.key for each in run.layers[layer][group]])
        by_query = []
        for queries in run.queries[layer][-window:]:
            logits = queries.chunk(len(run.layers[layer]))[group] @ keys[:-window].T
            by_query.append((logits.max(0).values / keys.shape[1] ** 0.5).softmax(0))
        votes, near = torch.stack(by_query).mean(0).tolist(), kernel // 2
        importance = [max(votes[max(0, at - near) : at + near + 1]) for at in range(len(votes))]
        cosines = torch.cosine_similarity(keys[:, None], keys, -1).fill_diagonal_(0)
        for row in cosines:
            row[max((at for at, cosine in enumerate(row) if cosine > 0.5), default=0)] = 0
        pairs = zip(importance + [0] * window, cosines.mean(0).softmax(0).tolist(), strict=True)
        return [mix * important - (1 - mix) * redundant for important, redundant in pairs]

    return score


def triattention(model, calibration):
    """The paper's series, in complex numbers."""
    dense = Run(model, calibration)
    speeds = model.model.rotary_emb.inv_freq.double().numpy()

    def unrotated(vector, at):
        first, second = (vector @ dense.rotation(at)).double().chunk(2, -1)
        return (first + 1j * second).numpy()

    def score(run, layer, group):
        usual = np.stack([unrotated(q, at) for at, q in enumerate(dense.queries[layer])], 1)
        by_head, held = [], run.layers[layer][group]
        for queries in np.split(usual, len(run.layers[layer]))[group]:
            mean, modulus, scores = queries.mean(0), abs(queries).mean(0), []
            for each in held:
                key = unrotated(each.key, each.origin)
                distances = run.index + 1 - each.origin + 2.0 ** np.arange(17)[:, None]
                series = (mean * key.conj() * np.exp(1j * speeds * distances)).real.sum(1).mean()
                scores.append(series + ((modulus - abs(mean)) * abs(key)).sum())
            by_head.append((scores - np.mean(scores)) / np.std(scores))
        return np.max(by_head, 0).tolist()

    return score


def keep_best(score, capacities, protected=0, prompt=None, safeguard=1, older_wins=False, every=1):
    """Evicts whenever heads hold `every` keys too many, or once after `prompt` tokens."""

    def evict(run, layer):
        heads, capacity = run.layers[layer], capacities[layer]
        if safeguard == 1:  # then each head is cut in its own time
            groups = [at for at, head in enumerate(heads) if len(head) >= capacity + every]
        else:
            groups = range(len(heads)) if np.mean([*map(len, heads)]) > capacity + every - 1 else []
        if prompt not in (None, run.index + 1) or not groups:
            return

        newest = {id(key) for head in heads for key in head[::-1][:protected]}

        def rank(key):
            return id(key) in newest, key.score, key.origin * (-1) ** older_wins

        for group in groups:
            for key, worth in zip(heads[group], score(run, layer, group), strict=True):
                key.score = worth
        floor = max(protected, math.floor(safeguard * capacity))
        ranked = [sorted(head, key=rank, reverse=True) for head in (heads[at] for at in groups)]
        safe = [key for head in ranked for key in head[:floor]]
        rest = sorted((key for head in ranked for key in head[floor:]), key=rank, reverse=True)
        staying = set(map(id, safe + rest[: capacity * len(groups) - len(safe)]))
        for group in groups:
            heads[group] = [key for key in heads[group] if id(key) in staying]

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
