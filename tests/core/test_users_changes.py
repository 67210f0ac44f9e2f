"""What a user does to their model counts, and what we do to it does not."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from torch.nn.utils import prune

import explorer as ex
from tests import naive, tiny

IDS = tiny.ids(20)
LORA = {"r": 4, "target_modules": ["q_proj", "v_proj", "down_proj"], "init_lora_weights": False}


def assert_follows(model, hf_model=None, atol=3e-4):
    """It returns the losses."""
    ours = tiny.run(model, ex.Dense(), IDS[:15], IDS[15:16], IDS[16:]).nll
    logits = naive.stock(hf_model or model.hf_model, IDS).logits[0]
    assert_allclose(ours, naive.losses(logits, IDS), atol=atol)
    return ours


def differ(one, other):
    return abs(one - other).max() > 0.05


@pytest.fixture(scope="module")
def adapter(bare_folder, tmp_path_factory):
    base = transformers.AutoModelForCausalLM.from_pretrained(bare_folder)
    torch.manual_seed(0)
    peft.get_peft_model(base, peft.LoraConfig(**LORA)).save_pretrained(
        path := tmp_path_factory.mktemp("adapter")
    )
    return path


@pytest.mark.parametrize("way", ["from_pretrained", "get_peft_model", "load_adapter", "assigned"])
def test_a_lora_added_after_loading(bare_folder, adapter, way):
    model = ex.load(bare_folder, "cpu")
    before, hf_model = assert_follows(model), model.hf_model
    if way == "load_adapter":
        hf_model.load_adapter(str(adapter))
    elif way == "get_peft_model":
        peft.get_peft_model(hf_model, peft.LoraConfig(**LORA))
    elif way == "from_pretrained":
        peft.PeftModel.from_pretrained(hf_model, adapter)
    else:
        model.hf_model = peft.PeftModel.from_pretrained(hf_model, adapter)
    after = assert_follows(model)
    assert differ(before, after)
    assert_allclose(assert_follows(pickle.loads(pickle.dumps(model))), after, atol=1e-5)


def test_a_wrapped_lora_is_switched_off_scaled_and_merged(adapter):
    wrapper = peft.PeftModel.from_pretrained(tiny.build(), adapter)
    model = ex.wrap(wrapper)
    on = assert_follows(model, wrapper)
    assert_allclose(assert_follows(ex.load(adapter, "cpu")), on, atol=1e-4)
    with wrapper.disable_adapter():
        assert_allclose(assert_follows(model, wrapper), assert_follows(tiny.model()), atol=1e-5)
    wrapper.base_model.model.model.layers[0].self_attn.v_proj.set_scale("default", 5)
    scaled = assert_follows(model, wrapper)
    assert differ(on, scaled)
    assert_allclose(assert_follows(model, wrapper.merge_and_unload()), scaled, atol=1e-3)


def test_a_lora_on_the_drop_in(bare_folder, adapter):
    ours = ex.AutoModelForCausalLM.from_pretrained(bare_folder, attention_sink_window_size=60)
    ours, theirs = (peft.PeftModel.from_pretrained(x, adapter) for x in (ours, tiny.build()))
    ids = torch.tensor([IDS])
    assert_allclose(ours(ids).logits, theirs(ids).logits, atol=3e-4)
    assert torch.equal(*(x.generate(input_ids=ids, max_new_tokens=9) for x in (ours, theirs)))


def test_adapters_that_change_the_inputs_are_refused(bare_folder):
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    with pytest.raises(ValueError, match=r"PREFIX_TUNING.*changes the model's inputs"):
        ex.wrap(peft.get_peft_model(tiny.build(), config))
    model = ex.wrap(tiny.build())
    on_cue = peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=IDS[4:6], **LORA)
    peft.get_peft_model(model.hf_model, on_cue)
    with pytest.raises(ValueError, match="changes the model's inputs"):
        ex.Stream(model)
    drop_in = ex.AutoModelForCausalLM.from_pretrained(bare_folder, attention_sink_window_size=60)
    with pytest.raises(ValueError, match="prefix tuning"):
        peft.get_peft_model(drop_in, config).generate(input_ids=torch.tensor([IDS]))


class Steering:
    def __init__(self):
        self.seen = []

    def __call__(self, module, _, output):
        self.seen.append((module, output.shape[1]))
        module.saved = output
        return output + 1


def test_a_hook_acts_as_on_the_stock_model_until_it_is_removed():
    hf_model, hook = tiny.build(), Steering()
    model, layer = ex.wrap(hf_model), hf_model.model.layers[0].mlp
    plain, handle = assert_follows(model), layer.register_forward_hook(hook)
    tiny.run(model, ex.Dense(), IDS[:5], IDS[5:6], IDS[6:7])
    assert hook.seen == [(layer, 5), (layer, 1), (layer, 1)]  # and no tokens of a check
    assert differ(assert_follows(model), plain)
    wrapped_with_it = ex.wrap(hf_model)
    handle.remove()
    assert_allclose(assert_follows(wrapped_with_it), plain)


@pytest.mark.parametrize(("family", "name"), [("gptj", "out_proj"), ("bloom", "dense")])
def test_hooks_on_a_family_with_attention_of_its_own_see_one_row(family, name):
    def steer(_, inputs):
        return torch.cat([inputs[0][:, :-1], inputs[0][:, -1:] + 1], 1)

    model = ex.wrap(tiny.build(family))
    [*_, output] = (x for path, x in model.hf_model.named_modules() if path.endswith(name))
    output.register_forward_pre_hook(steer)
    stream, expected = tiny.run(model, ex.Dense(), IDS), naive.stock(model.hf_model, IDS).logits[0]
    assert_allclose(stream.nll, naive.losses(expected, IDS), atol=3e-4)
    assert_allclose(stream.logits, expected[-1], atol=3e-4)


def test_pruning_and_a_hook_on_a_wrapper(adapter):
    model = ex.wrap(tiny.build())
    before, linear = assert_follows(model), model.hf_model.model.layers[0].mlp.up_proj
    prune.l1_unstructured(linear, "weight", 0.7)
    assert differ(assert_follows(model), before)
    wrapper = peft.PeftModel.from_pretrained(tiny.build(), adapter)
    wrapper.register_forward_hook(Steering())
    with pytest.raises(ValueError, match="a hook on the PeftModel itself"):
        ex.wrap(wrapper)


def test_a_hook_on_the_drop_in_runs_once(bare_folder):
    model = ex.AutoModelForCausalLM.from_pretrained(bare_folder, attention_sink_window_size=60)
    ids = torch.tensor([IDS])
    plain = model(ids).logits
    model.register_forward_hook(lambda _, __, out: type(out)(logits=-out.logits))
    assert_allclose(model(ids).logits, -plain)
    assert model.generate(ids, max_new_tokens=1)[0, -1] == plain[0, -1].argmin()


def test_a_stream_under_way_goes_on_as_stock_would_with_its_cache():
    hf_model, cache = tiny.build(), transformers.DynamicCache()
    stream = tiny.run(ex.wrap(hf_model), ex.Dense(), IDS[:10], IDS[10:11])
    with torch.no_grad():
        hf_model(torch.tensor([IDS[:11]]), past_key_values=cache)
        hf_model.model.layers[0].mlp = torch.nn.Identity()
        expected = hf_model(torch.tensor([IDS[11:12]]), past_key_values=cache).logits[0, 0]
    stream.feed(IDS[11:12])
    assert_allclose(stream.logits, expected, atol=3e-4)
    hf_model.to(torch.bfloat16)
    with pytest.raises(ValueError, match=r"changed \(its device, precision.*start a new stream"):
        stream.feed(IDS[12:])
    assert ex.Stream(stream.model).trace.info.dtype == "bfloat16"


def test_changes_that_we_cannot_follow_are_refused_by_name_until_undone():
    hf_model = tiny.build()
    model, layer = ex.wrap(hf_model), hf_model.model.layers[1]
    forward = layer.forward
    layer.forward = lambda *args, **kwargs: forward(*args, **kwargs)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"\(model\.layers\.1\).*forward has been replaced"):
            ex.Stream(model)
    del layer.forward
    assert_follows(model)


def test_settings_copies_and_edited_weights_count(bare_folder):
    model = ex.wrap(tiny.build("mistral"))
    before, model.hf_model.config.sliding_window = assert_follows(model), 4
    assert differ(windowed := assert_follows(model), before)
    model.hf_model.model.rotary_emb.inv_freq /= 4
    assert differ(assert_follows(model), windowed)

    loaded = ex.load(bare_folder, "cpu")
    loaded.hf_model.lm_head.weight.data[IDS[3], 7] += 5
    assert copy.deepcopy(loaded).hf_model is not copy.deepcopy(loaded).hf_model
    assert_follows(pickle.loads(pickle.dumps(loaded)), loaded.hf_model)

    first = ex.AutoModelForCausalLM.from_pretrained(bare_folder, attention_sink_window_size=60)
    second, ids = copy.deepcopy(first), torch.tensor([IDS])
    second.lm_head.weight.data *= 2
    assert_allclose(second(ids).logits, 2 * first(ids).logits, atol=1e-4)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
def test_a_fresh_bitsandbytes_model_is_neither_harmed_nor_copied(tmp_path, bits):
    hf_model = tiny.build(hidden_size=64, intermediate_size=64)
    with torch.no_grad():
        for weight in hf_model.model.layers.parameters():
            weight.mul_(0.4 if weight.ndim > 1 else 1)
    hf_model.save_pretrained(tmp_path)
    settings = {f"load_in_{bits}bit": True, "device_map": "cpu"}
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    ours, untouched = (
        transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=config, device_map="cpu"
        )
        for _ in range(2)
    )
    model = ex.wrap(ours)
    assert_follows(model, untouched, atol=0.1)
    expected = naive.stock(untouched, IDS).logits
    assert torch.equal(naive.stock(ours, IDS).logits, expected)
    twin, own = (x.model.layers[0].mlp.up_proj for x in (model.runner.network.twin, ours))
    assert twin.weight is own.weight
    assert twin.state is own.state if bits == 8 else twin.quant_state is own.quant_state
    drop_in = ex.AutoModelForCausalLM.from_pretrained(tmp_path, policy=ex.Dense(), **settings)
    assert type(drop_in.model.layers[0].mlp.up_proj) is type(own)
    assert_allclose(drop_in(torch.tensor([IDS])).logits, expected, atol=0.1)


def test_weights_in_plain_attributes_are_shared():
    class Packed:  # as MXFP4's are
        def __init__(self, data):
            self.data = data

    hf_model = tiny.build()
    mlp = hf_model.model.layers[0].mlp
    mlp.blocks, mlp.scales = Packed(torch.ones(3)), torch.ones(3)
    twin = ex.wrap(hf_model).runner.network.twin.model.layers[0].mlp
    assert twin is not mlp
    assert twin.blocks is mlp.blocks
    assert twin.scales is mlp.scales


def test_autocast_and_reduced_products_run(request):
    def run():
        stream = tiny.run(ex.wrap(tiny.build()), ex.Sink(2, 9), IDS)
        return tiny.written(stream, 4, ex.Contrastive()), tiny.written(stream, 4), stream.nll

    expected = run()
    with torch.autocast("cpu", torch.bfloat16):
        found = run()
        assert torch.is_autocast_enabled("cpu")
    assert found[:2] == expected[:2]
    assert_allclose(found[2], expected[2])

    noisy = tiny.build()  # few processors have TF32, so a hook rounds as it would
    noisy.lm_head.register_forward_hook(lambda _, __, out: out * (1 + 0.01 * torch.randn_like(out)))
    with pytest.raises(ValueError, match="self-check"):
        ex.wrap(noisy)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert ex.wrap(noisy).dtype == "float32"
