import gc
import itertools
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from transformers import AttentionInterface

import explorer as ex
from explorer.core.probes import dense_layer, gradients
from explorer.studies.budgets.split import Split
from tests import own, tiny
from tests.studies.test_chats import chat

TEXTS = [tiny.ids(28), tiny.ids(22, seed=1)]


def signed_sum(logits, ids, first):
    """Σ ± √p log p, over the predictions of the tokens from `first` on."""
    steps = list(range(first - 1, len(ids) - 1))
    logs = logits[steps].log_softmax(-1)
    signs = gradients.random_signs(ids, steps, logs.shape[1])
    return (signs * (logs.detach() / 2).exp() * logs).sum()


def never_rising(harm):
    return np.maximum.accumulate(harm[..., ::-1], -1)[..., ::-1]


def by_position(logits, size):
    index, origins = torch.arange(logits.shape[1])[:, None], torch.arange(logits.shape[1])
    return (origins <= index) & ((origins < 4) | (origins >= index - (size - 4)))


def by_h2o(logits, size):
    seen = torch.zeros(logits.shape[1:], dtype=torch.bool)
    scores = torch.zeros(len(seen))
    held = []
    for token in range(len(seen)):
        held.append(token)
        seen[token, held] = True
        scores[held] += logits[:, token, held].softmax(-1).mean(0)
        if len(held) > size:
            held.remove(min(held[: size // 2 + 1], key=lambda key: scores[key]))
    return seen


def by_votes(logits, size):
    """SnapKV with two voters and no pooling."""
    length = logits.shape[1]
    prompt = length - length // 2 - 1
    seen = torch.ones(length, length, dtype=torch.bool).tril()
    votes = logits.masked_fill(~seen, -torch.inf).softmax(-1)[:, prompt - 2 : prompt].mean((0, 1))
    seen[prompt:, votes[: prompt - 2].argsort(descending=True)[size - 2 :]] = False
    return seen


def naive_harm(family, ids, sizes, sees):
    """Stock transformers and autograd, and a loop over the heads."""
    layers = []

    def attention(module, query, key, value, mask, scaling, **_):
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        logits = query @ key.mT * scaling
        causal = torch.ones(len(ids), len(ids), dtype=torch.bool).tril()
        output = logits.masked_fill(~causal, -torch.inf).softmax(-1) @ value
        output.retain_grad()
        layers.append((logits[0].detach(), value[0].detach(), output))
        return output.transpose(1, 2), None

    AttentionInterface.register("noting", attention)
    hf_model = tiny.build(family)
    hf_model.set_attn_implementation("noting")
    first = len(ids) // (2 if sees is by_votes else 3)
    signed_sum(hf_model(torch.tensor([ids])).logits[0], ids, first).backward()

    groups = tiny.model(family).anatomy.groups
    harm = np.zeros((len(layers), groups, len(sizes)))
    for layer, group, at in np.ndindex(harm.shape):
        logits, values, output = layers[layer]
        heads = torch.arange(len(logits)).view(groups, -1)[group]
        seen = sees(logits[heads], sizes[at])
        evicted = logits[heads].masked_fill(~seen, -torch.inf).softmax(-1) @ values[heads]
        effects = ((evicted - output.detach()[0, heads]) * output.grad[0, heads]).sum((0, 2))
        harm[layer, group, at] = effects.square().sum() / 2
    return harm


@pytest.mark.parametrize(
    ("family", "policy", "sees"),
    [
        ("llama", ex.H2O, by_h2o),
        ("gpt_neox", ex.Sink, by_position),
        ("gpt2", lambda size: ex.SnapKV(size, 2, 1), by_votes),
    ],
)
def test_harm_equals_a_naive_replay_with_stock_autograd(family, policy, sees, monkeypatch):
    monkeypatch.setattr(dense_layer, "_BLOCK", 12)
    monkeypatch.setattr(gradients, "_PIECE", 5 * tiny.VOCABULARY)
    result = ex.head_budgets(tiny.model(family), TEXTS, policy)
    measured = sum(naive_harm(family, ids, result.sizes, sees) for ids in TEXTS)
    measured /= 14 + 11 if sees is by_votes else 19 + 15
    expected = never_rising(measured)
    assert_allclose(result.harm, expected, rtol=2e-3, atol=1e-9)
    assert expected[..., 0].min() > 1e-6


QUICK = ("gemma2", "gpt_oss", "bloom", "gemma4", "lfm2", "llama4")


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in tiny.FAMILIES | tiny.KINDS
    ],
)
def test_gradients_equal_finite_differences_of_a_stream(family):
    """A stream's own attention, with its outputs moved, is the independent answer."""
    model, ids = tiny.model(family), TEXTS[0]
    steps = list(range(13, 27))
    layers = gradients.Gradients(model, model.hf_model).of(ids, steps, is_checked=True)

    class Moved:
        def __init__(self, attention, move):
            self.attention, self.move = attention, move

        def attend(self, *given):
            output, result = self.attention.attend(*given)
            return output + self.move, result

    def logs(moves):
        engine = ex.Stream(model, ex.Dense()).engine

        def network(given, attentions, *rest):
            tokens = slice(len(engine), len(engine) + given.shape[1])
            moved = [Moved(x, move[tokens]) for x, move in zip(attentions, moves, strict=True)]
            return model.runner.network.run(given, moved, *rest)

        passes = engine.read(ids, logits=len(ids), network=network)
        return torch.cat([each.logits for each in passes])[steps].double().log_softmax(-1)

    moves = [2e-3 * layer.gradient / layer.gradient.norm() for layer in layers]
    more, less = logs(moves), logs([-move for move in moves])
    roots = gradients.random_signs(ids, steps, tiny.VOCABULARY) * ((more + less) / 4).exp()
    expected = float((roots * (more - less)).sum() / 2)
    assert sum(2e-3 * float(x.gradient.norm()) for x in layers) == pytest.approx(expected, rel=0.02)

    result = ex.head_budgets(model, ids, ex.H2O)
    assert result.harm.shape[:2] == np.shape(model.head_grid)[:2]
    assert (result.harm.max() > 1e-6) == (family != "mistral")  # whose window holds only 8 keys
    assert len(tiny.run(model, result.policy(12), ids)) == len(ids)


def test_predicted_harm_is_near_the_divergence_of_a_head_that_evicts_alone():
    model = tiny.model()
    texts = [tiny.ids(28, seed) for seed in range(24)]
    result = ex.head_budgets(model, texts, ex.Sink)
    at = -3
    capacities = np.full((2, 2), 28)
    capacities[1, 0] = result.sizes[at]

    def logs(policy, ids):
        chunks = ex.Stream(model, policy).chunks(ids)
        return torch.cat([each.logits for each in chunks])[8:27].log_softmax(-1)

    pairs = [(logs(ex.Dense(), x), logs(ex.PerHead(ex.Sink, capacities), x)) for x in texts]
    real = np.mean([float((p.exp() * (p - q)).sum(-1).mean()) for p, q in pairs])
    assert result.harm[1, 0, at] == pytest.approx(real, rel=0.35)


def test_the_split_equals_brute_force():
    sizes, costs = np.array([2, 4, 7, 12]), np.array([1, 2, 1])
    every = np.array(list(itertools.product(range(2, 13), repeat=3)))
    for seed in range(10):
        scales, powers = np.random.default_rng(seed).uniform(0.2, 3, (2, 3))
        split = Split(sizes, scales[:, None] / sizes ** powers[:, None], costs)
        totals = (scales / every**powers).sum(1)
        for tokens in range(2, 13):
            found = split.capacities(tokens)
            assert 4 * tokens - 1 <= found @ costs <= 4 * tokens
            best = np.where(every @ costs <= found @ costs, totals, np.inf).argmin()
            assert_array_equal(found, every[best])


def test_the_split_sees_a_saving_beyond_a_plateau():
    harm = np.array([[9, 9, 9, 0], [3, 2, 1, 0]], float)
    split = Split(np.array([2, 4, 7, 12]), harm, np.ones(2, int))
    assert split.capacities(7).tolist() == [12, 2]


def test_nothing_of_a_text_is_held_when_the_next_begins(monkeypatch):
    made, alive = [], []
    of = gradients.Gradients.of

    def noting(*given):
        alive.append(sum(each() is not None for each in made))
        layers = of(*given)
        made.extend(
            weakref.ref(x) for layer in layers for x in (layer.gradient, layer.attended.key)
        )
        return layers

    monkeypatch.setattr(gradients.Gradients, "of", noting)
    gc.disable()
    try:
        ex.head_budgets(tiny.model(), [tiny.ids(20, seed) for seed in range(3)])
    finally:
        gc.enable()
    assert alive == [0] * 4


def test_policies_grow_with_the_budget_and_survive_pickling():
    model = tiny.model("gemma4")
    result = ex.head_budgets(model, TEXTS)
    policy = pickle.loads(pickle.dumps(result.policy))
    capacities = np.array([policy(tokens).capacities for tokens in range(1, 40)])
    assert (np.diff(capacities, axis=0) >= 0).all()
    assert (capacities.mean((1, 2)) <= np.arange(1, 40)).all()
    assert len(np.unique(capacities[15])) > 1 and (capacities[-1] == 39).all()
    assert_array_equal(result.harm[:2], result.harm[2:])  # the last two layers borrow their keys
    frame = result.to_frame()
    assert len(frame) == 3 * len(result.sizes)
    fitted, even = result.predicted(int(result.sizes[5]))
    assert fitted < even == pytest.approx(frame[frame["size"] == result.sizes[5]]["harm"].sum())
    assert_array_equal(result.figure(16).data[0].z, capacities[15].T)
    assert "mean capacity" in repr(result)
    with pytest.raises(ValueError, match="tokens"):
        result.policy(0)


@pytest.mark.parametrize("policy", [own.Loud, ex.RKV, ex.Window, lambda n: ex.H2O(n - 12, 12)])
def test_other_policies_fit_and_run(policy):
    result = ex.head_budgets(tiny.model(), TEXTS[0], policy)
    assert result.harm[..., 0].min() > 1e-6 and not result.harm[..., -1].any()
    assert len(tiny.run(tiny.model(), result.policy(18), TEXTS[0])) == 28


@dataclass(frozen=True)
class EverySecond(ex.Policy):
    """It evicts long before its budget is full."""

    keys: int = 8

    @classmethod
    def sized(cls, tokens):
        return cls(tokens)

    @property
    def budget(self):
        return self.keys

    def sees(self, index, origins):
        return (origins >= index - 1) | ((origins % 2 == 0) & (origins >= index - self.keys))


def test_a_users_position_policy_is_measured_at_every_size():
    def sees(logits, size):
        index = torch.arange(logits.shape[1])
        return EverySecond(size).sees(index[:, None], index) & (index <= index[:, None])

    result = ex.head_budgets(tiny.model(), TEXTS[0], EverySecond)
    measured = naive_harm("llama", TEXTS[0], result.sizes, sees) / 19
    assert_allclose(result.harm, never_rising(measured), rtol=2e-3)


def test_it_leaves_everything_as_it_was_in_any_mode():
    expected = ex.head_budgets(tiny.model(), TEXTS).harm
    hf_model = tiny.build().train()
    weights = list(hf_model.parameters())
    weights[0].requires_grad_(False)
    weights[1].grad = torch.ones_like(weights[1])
    model = ex.wrap(hf_model, compile=False)

    def state():
        flags = [(x.requires_grad, x.grad is None or x.grad.tolist()) for x in weights]
        generators = torch.get_rng_state().tolist(), random.getstate(), str(np.random.get_state())
        return flags, generators, hf_model.training, model.fingerprint(), model.revision()

    before = state()
    for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
        with mode:
            assert_array_equal(ex.head_budgets(model, TEXTS).harm, expected)
    assert state() == before

    with torch.inference_mode():
        made_there = ex.wrap(tiny.build(), compile=False)
    assert_array_equal(ex.head_budgets(made_there, TEXTS).harm, expected)


def test_half_precision_gives_nearly_the_same():
    expected = ex.head_budgets(tiny.model(), TEXTS, ex.Sink).harm
    for dtype in (torch.float16, torch.bfloat16):
        model = ex.wrap(tiny.build().to(dtype), compile=False)
        assert_allclose(ex.head_budgets(model, TEXTS, ex.Sink).harm, expected, rtol=0.3, atol=1e-4)


def test_progress_cancelling_and_an_executor():
    model, here, there = tiny.model(), [], []

    def cancel(share):
        if share > 0.3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ex.head_budgets(model, TEXTS, progress=cancel)
    expected = ex.head_budgets(model, TEXTS, progress=here.append)
    with ThreadPoolExecutor(2) as executor:
        result = ex.head_budgets(model, TEXTS, executor=executor, progress=there.append)
    assert_array_equal(result.harm, expected.harm)
    assert here == sorted(here) and len(set(here)) > 10 and here[-1] == there[-1] == 1


def test_only_replies_are_scored_and_other_rows_are_named():
    model = tiny.speaker()
    rows = [{"messages": chat(0)[:3]}, {"messages": chat(1)[:2]}]
    result = ex.head_budgets(model, rows, ex.Sink)
    reply = model.tokenizer(chat(0)[2]["content"])["input_ids"]
    assert f"from {len(reply)} tokens of 1 text" in result.summary
    assert list(result.skipped_rows) == ["texts[1]"] and "only the replies" in result.summary
    with pytest.raises(ValueError, match="no token can be scored"):
        ex.head_budgets(model, rows[1:])


@pytest.mark.parametrize(
    ("texts", "policy", "message"),
    [
        (TEXTS, ex.TOVA, "evict together"),
        (TEXTS, ex.H2O(4, 4), "must be a class"),
        (tiny.ids(8), ex.H2O, "too short"),
    ],
)
def test_refusals(texts, policy, message):
    with pytest.raises(ValueError, match=message):
        ex.head_budgets(tiny.model(), texts, policy)


def test_no_backward_pass_no_memory_and_other_logits_are_refused_before_any_progress(monkeypatch):
    class Forward(torch.autograd.Function):
        forward = staticmethod(lambda _, given: given.clone())

    def refused(model, message):
        shares = []
        with pytest.raises(ValueError, match=message):
            ex.head_budgets(model, TEXTS, progress=shares.append)
        assert not any(shares)

    for change, message in [
        (Forward.apply, "no backward pass"),
        (lambda x: 2 * x if x.requires_grad else x, "differ from a stream's"),
    ]:
        hf_model = tiny.build()
        hf_model.model.layers[1].mlp.register_forward_hook(lambda *x, f=change: f(x[2]))
        refused(ex.wrap(hf_model, compile=False), message)
    monkeypatch.setattr(gradients, "free_memory", lambda _: 50_000)
    refused(tiny.model(), r"28 tokens needs about .* enough for max_tokens=\d+")


def test_texts_may_be_a_column_or_a_generator():
    model, texts = tiny.speaker(), [ex.sample_text()[at : at + 60] for at in (0, 300)]
    expected = ex.head_budgets(model, texts, ex.Sink).harm
    for given in (pd.Series(texts, index=[7, 3]), (text for text in texts)):
        assert_array_equal(ex.head_budgets(model, given, ex.Sink).harm, expected)
