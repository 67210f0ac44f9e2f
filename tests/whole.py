"""A naive cache for any kind of model: one stock pass, whose attention goes query by query.

It uses nothing of ours. Positions, masks and recurrent layers are left to stock transformers.
"""

import copy

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface

from tests import naive


class Head:
    def __init__(self, layer, group, keys):
        self.layer, self.group, self.keys = layer, group, keys
        self.held, self.seen, self.attention = [], [], []  # the last: [heads, tokens] by query


def _attend(module, query, key, value, attention_mask, scaling, s_aux=None, **_):
    run, number, (query, key, value) = module.run, module.layer_idx, (query[0], key[0], value[0])
    run.keys[number] = key
    lenders = [at for at, keys in run.keys.items() if keys.data_ptr() == key.data_ptr()]
    run.layers[number] = [Head(number, group, keys) for group, keys in enumerate(key)]
    allowed, output = attention_mask[0, 0] == 0, torch.zeros(*query.shape[:2], value.shape[-1])
    for head, rows in zip(
        run.layers[number], torch.arange(len(query)).chunk(len(key)), strict=True
    ):
        for index in range(run.length):
            lent = run.layers[lenders[0]][head.group].seen
            head.held = lent[index] if lenders[0] != number else [*head.held, index]
            keys = head.keys[head.held]
            if sinks := run.moved_sinks(index):
                keys[: run.sinks] = sinks[number][head.group, : run.sinks]
            logits = query[rows, index] @ keys.T * scaling
            learned = [] if s_aux is None else [s_aux[rows, None]]
            shares = torch.cat([logits, *learned], 1).softmax(1)[:, : len(keys)]
            output[rows, index] = shares @ value[head.group, head.held]
            head.seen.append(head.held)
            head.attention.append(torch.zeros(len(rows), run.length))
            head.attention[-1][:, head.held] = shares
            head.held = run.evict(head, index, [j for j in head.held if allowed[index + 1, j]])
    return output.transpose(0, 1)[None], None


class Run:
    """`evict(head, index, held)` says which stay of those that the model's own mask still shows."""

    def __init__(self, model, ids, evict=lambda _, __, held: held, shift=None, start=0):
        """With `shift`, (sinks, window), the sinks are read again just before the window."""
        AttentionInterface.register("whole", _attend)
        AttentionMaskInterface.register("whole", AttentionMaskInterface()["eager"])
        self.model, self.ids, self.evict, self.length = model, ids, evict, len(ids)
        self.sinks, self.window = shift or (0, 0)
        self.keys, self.layers, self._moved = {}, {}, {}
        own = copy.deepcopy(model)
        own.set_attn_implementation("whole")
        for module in own.modules():
            module.run = self
        positions = start + torch.arange(len(ids) + 1)[None]
        logits = naive.stock(own, [*ids, 5], position_ids=positions, attention_mask=positions >= 0)
        self.nll = naive.losses(logits.logits[0, :-1], ids)

    def moved_sinks(self, index):
        if not self.sinks or (start := index - self.window - self.sinks) <= 0:
            return None
        if start not in self._moved:
            self._moved[start] = Run(self.model, self.ids[: self.sinks], start=start).keys
        return self._moved[start]


def sink(sinks, window, full=()):
    def evict(head, index, held):
        keeps_all = (head.layer, head.group) in full
        return [j for j in held if keeps_all or j < sinks or j > index - window]

    return evict


def h2o(heavy, window):
    def evict(head, index, held):
        if len(held) <= heavy + window:
            return held
        sums = sum(head.attention).mean(0)
        victim = min(held[:-window], key=lambda j: sums[j])
        return [j for j in held if j != victim]

    return evict


def snapkv(prompt, capacity, window):
    """With no pooling."""

    def evict(head, index, held):
        if index + 1 != prompt:
            return held
        votes = sum(head.attention[-window:]).mean(0)
        return sorted(sorted(held, key=lambda j: (j < prompt - window, -votes[j]))[:capacity])

    return evict


def assert_equal(stream, run):
    np.testing.assert_allclose(stream.nll, run.nll, atol=5e-4)
    info = stream.trace.info
    assert info.layer_numbers == list(run.layers)
    for row, (number, heads) in enumerate(run.layers.items()):
        expected = torch.cat([torch.stack(head.attention, 1) for head in heads])
        ours = [stream.trace.attention_map(number, head) for head in range(info.heads)]
        np.testing.assert_allclose(ours, expected, atol=5e-4)
        for step in stream.trace:
            origins = step.origins[row, :: info.heads // len(heads)]
            assert [x[x >= 0].tolist() for x in origins] == [x.seen[step.index] for x in heads]
        norms = run.keys[number][:, run.length - 1].norm(dim=-1)
        last = stream.last.key_norms[row, :, -1]
        np.testing.assert_allclose(last, norms.repeat_interleave(info.heads // len(heads)), 1e-3)
