import warnings

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose

import explorer as ex
from explorer.core.attention.weights import Weights
from tests import naive, tiny

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


def tolerance(family):
    return 2e-2 if family == "falcon-alibi" else 2e-4  # stock rounds that bias to bfloat16


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_dense_equals_stock(family):
    model, ids = tiny.model(family), tiny.ids(24)
    stream = tiny.run(model, ex.Dense(), ids[:5], ids[5:])
    expected = naive.stock(model.hf_model, ids).logits[0]
    assert_allclose(stream.logits, expected[-1], atol=tolerance(family))
    assert_allclose(stream.nll, naive.losses(expected, ids), atol=tolerance(family))
    if family != "falcon-alibi":
        attention = torch.cat(naive.stock(model.hf_model, ids, output_attentions=True).attentions)
        for step in stream.trace:
            keys = step.index + 1  # a native window has dropped the first of them
            ours = np.pad(step.attention, ((0, 0), (0, 0), (keys - step.attention.shape[-1], 0)))
            assert_allclose(ours, attention[:, :, step.index, :keys], atol=1e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_sink_equals_naive_after_eviction(family):
    model, ids = tiny.model(family), tiny.ids(40)
    positions = "stale" if family in ("gpt2", "opt", "gpt_neo") else "shifted"
    expected = naive.sink(model.hf_model, ids, 2, 6, positions)
    stream = tiny.run(model, ex.Sink(2, 6), ids[:17], ids[17:18], ids[18:])
    assert_allclose(stream.nll, expected.nll(ids), atol=tolerance(family))
    assert stream.last.origins[-1, -1].tolist() == expected.origins[-1]


@pytest.mark.parametrize("family", ["mpt", "bloom", "gptj", "gemma2", "gpt_oss", "gpt2"])
def test_lookahead_and_scoring_work_beyond_llama(family):
    model, ids = tiny.model(family), tiny.ids(20)
    greedy = tiny.written(tiny.run(model, ex.Sink(2, 9), ids), 25)
    assert tiny.written(tiny.run(model, ex.Sink(2, 9), ids), 25, ex.Lookahead()) == greedy
    whole = tiny.run(model, ex.H2O(3, 4), ids)
    assert_allclose(whole.nll, tiny.run(model, ex.H2O(3, 4), *([t] for t in ids)).nll, atol=2e-4)


@pytest.mark.parametrize(
    ("window", "binds"), [(3, "The cache"), (6, "The cache"), (12, "The model")]
)
def test_mistral_below_at_and_above_its_own_window(window, binds):
    model, ids = tiny.model("mistral"), tiny.ids(40)
    stream = tiny.run(model, ex.Sink(2, window), ids)
    assert_allclose(stream.nll, naive.sink(model.hf_model, ids, 2, window).nll(ids), atol=2e-4)
    assert [note for note in stream.trace.info.notes if note.startswith(binds) and "binds" in note]
    assert (stream.last.sink_mass.max() == 0) == (window == 12)


def test_mpt_reads_past_its_length_with_the_config_unchanged():
    model, passage = tiny.model("mpt"), tiny.ids(50)
    stream = tiny.run(model, ex.Sink(2, 10), passage * 45)
    assert len(stream) > 2048
    assert model.hf_model.config.max_seq_len == 32
    assert_allclose(
        stream.nll[-50:],
        naive.sink(model.hf_model, passage * 2, 2, 10).nll(passage * 2)[-50:],
        atol=2e-4,
    )


def test_learned_sink_takes_the_attention_that_keys_do_not():
    model, ids = tiny.model("gpt_oss"), tiny.ids(6)
    attention = torch.cat(naive.stock(model.hf_model, ids, output_attentions=True).attentions)
    mass = tiny.run(model, ex.Dense(), ids).last.learned_sink_mass
    assert_allclose(mass, 1 - attention[:, :, -1].sum(-1), atol=1e-5)
    assert mass.max() > 0.01
    assert tiny.run(tiny.model(), ex.Dense(), ids).last.learned_sink_mass is None


def test_a_cache_beyond_the_trained_length_warns_with_both_numbers():
    with pytest.warns(UserWarning, match="304 tokens.*256"):
        ex.Stream(tiny.model(), ex.Sink(4, 300))


def test_a_position_table_is_never_overrun():
    model = tiny.model("gpt2")
    with pytest.raises(ValueError, match=r"305 positions.*256"):
        ex.Stream(model, ex.Sink(4, 300))
    stream = tiny.run(model, ex.Dense(), tiny.ids(250))
    with pytest.raises(ValueError, match=r"260 positions.*256"):
        stream.feed(tiny.ids(10))
    assert len(stream) == 250
    assert len(tiny.written(stream, 6, ex.Lookahead())) == 6


def test_learned_positions_are_capped_and_the_user_is_told():
    stream = tiny.run(tiny.model("gpt2"), ex.Sink(2, 3), tiny.ids(300))
    assert stream.last.positions[0, 0].tolist() == [0, 1, 5, 5, 5, 5]
    assert "cannot be shifted" in stream.trace.info.notes[0]


ROPES = {
    "longrope": (
        "phi3",
        {
            "original_max_position_embeddings": 16,
            "short_factor": [1.0, 1.5],
            "long_factor": [3.0, 9.0],
        },
    ),
    "dynamic": ("llama", {"factor": 4.0}),
}


def switching(kind):
    """A model whose rotary frequencies change beyond 16 tokens."""
    family, rope = ROPES[kind]
    length = "max_position_embeddings" if kind == "dynamic" else "original_max_position_embeddings"
    rope = {"rope_type": kind, "rope_theta": 1e4, **rope}
    return tiny.build(family, rope_parameters=rope, **{length: 16})


def stock_losses(kind, ids):
    return naive.losses(naive.stock(switching(kind), ids).logits[0], ids)


@pytest.mark.parametrize("kind", ROPES)
def test_a_stream_equals_one_pass_of_stock_or_refuses_to_change_its_frequencies(kind):
    model, ids = ex.wrap(switching(kind)), tiny.ids(40)
    stream = tiny.run(model, ex.Dense(), ids[:12])
    with pytest.raises(ValueError, match=r"40 positions, but beyond 16 .* rotary frequencies"):
        stream.feed(ids[12:])
    stream.feed(ids[12:16])
    assert_allclose(stream.nll, stock_losses(kind, ids[:16]), atol=2e-4)
    with pytest.raises(ValueError, match="17 positions, but beyond 16"):
        tiny.written(stream, 1)

    expected = stock_losses(kind, ids)
    assert_allclose(tiny.run(model, ex.Dense(), ids).nll, expected, atol=2e-4)
    stream = tiny.run(model, ex.Dense(), ids[:20])
    if kind == "longrope":  # it has one set of long frequencies
        stream.feed(ids[20:])
        assert_allclose(stream.nll, expected, atol=2e-4)
    else:
        with pytest.raises(ValueError, match="40 positions, but beyond 20"):
            stream.feed(ids[20:])


@pytest.mark.filterwarnings("ignore:The cache's")
@pytest.mark.parametrize("kind", ROPES)
@pytest.mark.parametrize("window", [9, 20])
def test_a_bounded_stream_has_its_frequencies_however_it_is_cut(kind, window):
    model, ids, policy = ex.wrap(switching(kind)), tiny.ids(40), ex.Sink(2, window)
    stream = tiny.run(model, policy, ids[:5], ids[5:])
    assert_allclose(stream.nll, tiny.run(model, policy, ids).nll, atol=2e-4)
    assert_allclose(stream.nll[: window + 2], stock_losses(kind, ids[: window + 3]), atol=2e-4)


def test_studies_choose_the_frequencies_for_the_whole_text():
    model, ids = ex.wrap(switching("longrope")), tiny.ids(30)
    expected = stock_losses("longrope", ids)
    cost = ex.eviction_cost(model, ids, ex.SnapKV(30, window=4)).to_frame()
    for losses in (cost["loss"], cost["dense_loss"]):
        assert_allclose(losses[1:], expected, atol=2e-4)


def test_frequencies_that_change_in_only_some_layers_end_the_stream():
    plain = {"rope_type": "default", "rope_theta": 1e4}
    dynamic = plain | {"rope_type": "dynamic", "factor": 4.0}
    ropes = {"sliding_attention": plain, "full_attention": dynamic}
    hf_model, ids = (
        tiny.build("gemma3", rope_parameters=ropes, max_position_embeddings=32),
        tiny.ids(33),
    )
    stream = tiny.run(ex.wrap(hf_model), ex.Dense(), ids[:32])
    expected = naive.losses(naive.stock(hf_model, ids[:32]).logits[0], ids[:32])
    assert_allclose(stream.nll, expected, atol=2e-4)
    with pytest.raises(ValueError, match="beyond 32 some of its layers change"):
        stream.feed(ids[32:])


@pytest.mark.parametrize(
    ("kind", "auto", "words"),
    [
        ("bert", "AutoModelForMaskedLM", "an encoder,"),
        ("t5", "AutoModelForSeq2SeqLM", "encoder-decoder"),
        ("mamba", "AutoModelForCausalLM", "state-space"),
        ("llama", "AutoModel", "predicts no tokens"),
    ],
)
def test_other_kinds_of_model_get_a_plain_message(kind, auto, words):
    sizes = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 1}
    heads = {} if kind == "mamba" else {"num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(kind, **sizes, **heads)
    with pytest.raises(ValueError, match=words):
        ex.wrap(getattr(transformers, auto).from_config(config))


def test_a_model_whose_attention_we_get_wrong_is_refused(monkeypatch):
    attend = Weights.attend
    monkeypatch.setattr(
        Weights,
        "attend",
        lambda job, q, k, v, scaling, *_: attend(job, q, k, v, scaling, None, None),
    )
    with pytest.raises(ValueError, match="failed the self-check: its logits differ"):
        ex.wrap(tiny.build("gpt_oss"))


def test_a_model_whose_attention_depends_on_absolute_position_is_refused():
    def distort(_, args, kwargs):
        late = kwargs["position_ids"] > 23  # beyond the probe, within the shifted run
        return args, {**kwargs, "hidden_states": kwargs["hidden_states"] * (1 + late[..., None])}

    hf_model = tiny.build()
    hf_model.model.layers[0].self_attn.register_forward_pre_hook(distort, with_kwargs=True)
    with pytest.raises(ValueError, match="shifting all positions"):
        ex.wrap(hf_model)


def test_an_unsupported_transformers_is_named(monkeypatch):
    hf_model = tiny.build()
    monkeypatch.setattr("explorer.core.model.supported.transformers.__version__", "6.1.0")
    with pytest.raises(ValueError, match=r"6\.1\.0 is installed.*>=5\.17,<6"):
        ex.wrap(hf_model)


@pytest.mark.parametrize("family", ["llama", "mpt"])
def test_a_wrapped_model_stays_as_it_was(family):
    hf_model, ids = tiny.build(family), tiny.ids(10)
    before, config = naive.stock(hf_model, ids).logits, hf_model.config.to_dict()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tiny.run(ex.wrap(hf_model), ex.Sink(1, 3), ids)
    assert np.array_equal(naive.stock(hf_model, ids).logits, before)
    assert hf_model.config.to_dict() == config
    assert hf_model.config._attn_implementation == "eager"
