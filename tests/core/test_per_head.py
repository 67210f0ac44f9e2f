"""A capacity for each head, against a naive cache in which each head keeps a list of its own."""

import math
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import explorer as ex
from tests import heads, own, tiny, whole
from tests.core.test_policies import pieces

# No token comes twice, since equal tokens tie in the first layer and rounding would part them.
IDS = (3 + np.random.default_rng(0).permutation(tiny.VOCABULARY - 3)[:56]).tolist()
PROMPT = 44
UNEVEN = [[3, 40], [21, 8]]  # they lie on different numbers of pages
cuts = st.lists(st.integers(0, len(IDS) - 1), max_size=4)
capacities = st.lists(st.lists(st.integers(2, 45), min_size=2, max_size=2), min_size=2, max_size=2)


@dataclass(frozen=True)
class Newest(ex.Policy):
    tokens: int = 8

    @classmethod
    def sized(cls, tokens):
        return cls(tokens)

    @property
    def budget(self):
        return self.tokens

    def sees(self, index, origins):
        return origins >= index - self.tokens


def by_age(sinks):
    def keep(run, layer, group, capacity):
        first = min(sinks, capacity - 1)
        held = run.layers[layer][group]
        return [k for k in held if k.origin < first or k.origin > run.index - (capacity - first)]

    return keep


def by_score(score, protected=lambda _: 0, every=lambda _: 1, prompt=None, older_wins=False):
    def keep(run, layer, group, capacity):
        held, newest = run.layers[layer][group], protected(capacity)
        if len(held) < capacity + every(capacity) or prompt not in (None, run.index + 1):
            return held
        worth = score(capacity)(run, layer, group)
        older = range(len(held) - newest)
        ranked = sorted(older, key=lambda at: (worth[at], -at if older_wins else at), reverse=True)
        return [held[at] for at in sorted(ranked[: capacity - newest])] + held[len(older) :]

    return keep


def loud(run, layer, group):
    return [
        sum(0.9 ** (run.index - at) * float(x.mean()) for at, x in key.attention.items())
        * float(key.value.norm())
        for key in run.layers[layer][group]
    ]


def a_quarter(capacity):
    return min(8, max(1, capacity // 4))


def snap_window(capacity):
    return max(1, capacity // 4)


H2O_HEAD = by_score(lambda _: heads.h2o, protected=lambda n: n - n // 2)
NAIVE = {
    "Sink": (ex.Sink, by_age(4)),
    "Window": (ex.Window, by_age(0)),
    "own sees": (Newest, by_age(0)),
    "H2O": (ex.H2O, H2O_HEAD),
    "function": (lambda n: ex.H2O(n - 1, 1), by_score(lambda _: heads.h2o, lambda _: 1)),
    "own scorer": (own.Loud, by_score(lambda _: loud)),
    "RKV": (
        ex.RKV,
        by_score(lambda n: heads.rkv(a_quarter(n), 7, 0.07), a_quarter, lambda n: n // 2),
    ),
    "SnapKV": (
        lambda n: ex.SnapKV(n, snap_window(n), 3, "avg"),
        by_score(
            lambda n: heads.votes(snap_window(n), 3, "avg"),
            snap_window,
            prompt=PROMPT,
            older_wins=True,
        ),
    ),
}


def evicting(keep, sizes):
    def evict(run, layer):
        for group, capacity in enumerate(sizes[layer]):
            run.layers[layer][group] = keep(run, layer, group, capacity)

    return evict


def check(name, sizes, places, family="llama"):
    kind, keep = NAIVE[name]
    prompt = PROMPT if name == "SnapKV" else 0
    model, policy = tiny.model(family), ex.PerHead(kind, sizes)
    stream = tiny.run(model, policy, IDS[:prompt], *pieces(IDS[prompt:], places))
    run = heads.Run(model.hf_model, IDS, evicting(keep, sizes))
    heads.assert_equal(stream, run)
    held = sum(len(head) for layer in run.layers for head in layer)
    channels = model.anatomy.layers[0].key_channels
    assert stream.last.cache_bytes == held * 2 * channels * 4


@pytest.mark.parametrize("name", NAIVE)
def test_each_head_behaves_as_under_its_own_policy(name):
    check(name, UNEVEN, [5, 6, 7, 8, 30, 31, 32, 33, 50, 51])


@pytest.mark.slow
@pytest.mark.parametrize("name", NAIVE)
@settings(max_examples=6)
@given(capacities, cuts, st.sampled_from(["llama", "qwen3", "olmo2"]))
def test_random_capacities_and_pieces(name, sizes, places, family):
    check(name, sizes, places, family)


@pytest.mark.parametrize("family", ["gemma4", "gpt_oss", "gpt_neox", "qwen3_5", "llama4"])
def test_other_kinds_of_model(family):
    model = tiny.model(family)
    size_of = {}
    for row in model.head_grid:
        for head in row:
            size_of.setdefault(head, [4, 35, 9, 20][len(size_of) % 4])

    def evict(head, index, held):
        capacity = size_of.get((head.layer, head.group), 99)  # a layer that borrows does not evict
        return whole.h2o(capacity // 2, capacity - capacity // 2)(head, index, held)

    policy = ex.PerHead(ex.H2O, [[size_of[head] for head in row] for row in model.head_grid])
    stream = tiny.run(model, policy, *pieces(IDS[:44], [20, 21, 22, 41, 42]))
    whole.assert_equal(stream, whole.Run(model.hf_model, IDS[:44], evict))


def test_it_works_inside_wrappers():
    knock = {"tokens": [1], "layers": [1], "heads": None, "start": 9, "stop": 20, "part": "key"}
    policy = ex.Quantized(ex.Knockout(ex.Pinned(ex.PerHead(ex.H2O, UNEVEN), [2, 30]), **knock))
    stream = tiny.run(tiny.model(), policy, *pieces(IDS, [25, 26, 27, 28, 45]))
    evict = evicting(H2O_HEAD, UNEVEN)
    run = heads.Run(tiny.model().hf_model, IDS, evict, bits=8, pins=[2, 30], knocks=[knock])
    assert_allclose(stream.nll, run.nll, atol=0.02)
    assert stream.last.cache_bytes == (72 + 4 * 2) * 2 * (8 + 2)


def test_shifted_numbers_each_heads_own_keys():
    stream = tiny.run(tiny.model(), ex.Shifted(ex.PerHead(ex.Sink, UNEVEN)), IDS)
    evict = evicting(by_age(4), UNEVEN)
    ids_of = lambda _, origins: list(range(len(origins)))  # noqa: E731
    heads.assert_equal(stream, heads.Run(tiny.model().hf_model, IDS, evict, ids_of=ids_of))


def test_memory_is_really_freed():
    sizes = [[16, 16], [16, 200]]
    stream = tiny.run(tiny.model(), ex.PerHead(ex.H2O, sizes), tiny.ids(250))
    cache = stream.engine.cache
    assert stream.last.cache_bytes == cache.forecast(250) == 248 * 64
    assert cache.allocated_bytes <= (248 + 4 * 16) * 64


def test_old_steps_saved_runs_and_the_drop_in(tmp_path, bare_folder):
    policy = ex.PerHead(lambda n: ex.H2O(n - 2, 2), UNEVEN)
    kept, thrifty = (tiny.run(tiny.model(), policy, IDS, memory_mb=size) for size in (512, 0))
    assert_allclose(thrifty.at(45).attention, kept.trace[45].attention, atol=1e-5)
    kept.trace.save(tmp_path / "run.sinktrace")
    assert ex.open_trace(tmp_path / "run.sinktrace") == kept.trace
    assert pickle.loads(pickle.dumps(policy)) == policy

    drop_in = ex.AutoModelForCausalLM.from_pretrained(bare_folder, policy=policy)
    written = drop_in.generate(torch.tensor([IDS]), max_new_tokens=9, eos_token_id=None)
    assert written[0, len(IDS) :].tolist() == tiny.written(kept, 9)


def test_a_view_says_which_heads_it_holds():
    seen = set()

    class Noting(ex.Scorer):
        def score(self, view):
            seen.add((view.layer, view.groups, self.capacity))
            return view.origins

    tiny.run(tiny.model(), ex.PerHead(Noting, [[4, 4], [3, 7]]), IDS[:12])
    assert seen == {(0, (0, 1), 4), (1, (0,), 3), (1, (1,), 7)}


@pytest.mark.parametrize(
    ("kind", "sizes", "words"),
    [
        (ex.TOVA, UNEVEN, "must evict together"),
        (ex.AdaKV, UNEVEN, "must evict together"),
        (ex.PyramidKV, UNEVEN, "must evict together"),
        (ex.DuoAttention, UNEVEN, "sizes its heads itself"),
        (ex.Recompute, UNEVEN, "afresh"),
        (ex.Dense, UNEVEN, "has no size"),
        (ex.H2O(), UNEVEN, "must be a class such as H2O"),
        ([ex.H2O(8, 8), ex.H2O(4, 4)], [[8, 16], [8, 16]], "must be a policy class"),
        ("H2O", UNEVEN, "must be a policy class"),
        (lambda n: ex.Quantized(ex.H2O.sized(n)), UNEVEN, "put Quantized around PerHead"),
        (lambda n: ex.Sink(1, n, "stale"), UNEVEN, "not the original ones"),
        (lambda n: ex.Knorm(n, when="step" if n < 9 else "prompt"), UNEVEN, "in the same way"),
        (ex.H2O, [3, 4], "a row for each layer"),
        (ex.H2O, [[3, 4], [5]], "a row for each layer"),
        (ex.H2O, [[3, 0]], "each of capacities"),
        (ex.H2O, [[3, math.nan]], "each of capacities"),
        (ex.H2O, [[3, 4]], "is for 1 layers of 2 key-value heads, but the model has 2 layers"),
    ],
)
def test_refusals(kind, sizes, words):
    with pytest.raises(ValueError, match=words):
        ex.Stream(tiny.model(), ex.PerHead(kind, sizes))


def test_its_budget_is_not_shared_out_again():
    for sharing in (ex.Pyramid, ex.Adaptive):
        with pytest.raises(ValueError, match="the same capacity"):
            sharing(ex.PerHead(ex.H2O, UNEVEN))
