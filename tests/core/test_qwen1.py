"""First-generation Qwen, as a sharded checkpoint that is written here from a tiny Qwen2."""

import base64
import itertools
import json
import shutil

import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from safetensors.torch import save_file

import explorer as ex
from explorer.app.serve.models import open_model
from tests import naive, tiny

EOD = 151643
CONFIG = {
    **{"model_type": "qwen", "hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "seq_length": 64, "max_position_embeddings": 256},
    **{"vocab_size": 151936, "rotary_emb_base": 500, "layer_norm_epsilon": 0.01},
    "auto_map": {"AutoConfig": "configuration_qwen.QWenConfig"},
}
GENERATION = {"chat_format": "chatml", "max_window_size": 6144, "do_sample": True, "top_k": 0}
GENERATION |= {"eos_token_id": EOD, "pad_token_id": EOD, "max_new_tokens": 512, "top_p": 0.8}


@pytest.fixture(scope="module")
def qwen2():
    sizes = {"vocab_size": 151936, "num_key_value_heads": 4, "rms_norm_eps": 0.01}
    model = tiny.build("qwen2", **sizes, rope_parameters={"rope_theta": 500})
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn_like(weight)
    return model


@pytest.fixture(scope="module")
def folder(qwen2, tmp_path_factory):
    path, inner = tmp_path_factory.mktemp("qwen"), qwen2.model
    ends = {"wte.weight": inner.embed_tokens.weight, "ln_f.weight": inner.norm.weight}
    shards = [{f"transformer.{name}": weight for name, weight in ends.items()}]
    shards[0]["lm_head.weight"] = qwen2.lm_head.weight
    for number, layer in enumerate(inner.layers):
        attention, mlp = layer.self_attn, layer.mlp
        thirds = attention.q_proj, attention.k_proj, attention.v_proj
        own = {
            "ln_1.weight": layer.input_layernorm.weight,
            "ln_2.weight": layer.post_attention_layernorm.weight,
            "attn.c_attn.weight": torch.cat([each.weight for each in thirds]),
            "attn.c_attn.bias": torch.cat([each.bias for each in thirds]),
            "attn.c_proj.weight": attention.o_proj.weight,
            "mlp.w1.weight": mlp.up_proj.weight,
            "mlp.w2.weight": mlp.gate_proj.weight,
            "mlp.c_proj.weight": mlp.down_proj.weight,
        }
        shards.append({f"transformer.h.{number}.{name}": weight for name, weight in own.items()})
    places = {name: f"model-{at}.safetensors" for at, shard in enumerate(shards) for name in shard}
    for at, shard in enumerate(shards):
        save_file(shard, path / f"model-{at}.safetensors")
    for name, content in {
        "model.safetensors.index.json": {"weight_map": places},
        "config.json": CONFIG,
        "generation_config.json": GENERATION,
        "tokenizer_config.json": {"tokenizer_class": "QWenTokenizer"},
    }.items():
        (path / name).write_text(json.dumps(content))
    (path / "configuration_qwen.py").write_text("raise SystemExit('remote code ran')")
    tokens = [*(bytes([byte]) for byte in range(256)), b"bc", b"ab", b"abc", b"12"]
    filler = map(bytes, itertools.product(range(128, 192), repeat=3))
    tokens += itertools.islice(filler, EOD - len(tokens))
    lines = (f"{base64.b64encode(token).decode()} {rank}" for rank, token in enumerate(tokens))
    (path / "qwen.tiktoken").write_bytes("\r\n".join(["\ufeff", *lines, ""]).encode())
    return path


def test_the_page_loads_it_and_a_cache_past_its_length_is_refused(folder, qwen2):
    model = open_model(str(folder), "cpu", "auto", True, lambda *_: None)
    stream = tiny.run(model, ex.Dense(), "abc abd 12e\u0301<|im_end|><|extra_204|>")
    ids = [258, 32, 257, 100, 32, 49, 50, 195, 169, EOD + 2, EOD + 207]
    assert stream.trace.token_ids.tolist() == ids
    assert_allclose(stream.nll, naive.losses(naive.stock(qwen2, ids).logits[0], ids), atol=3e-4)
    assert len(tiny.run(model, ex.Sink(4, 59), tiny.ids(70), memory_mb=0)) == 70
    for refused in (lambda: ex.Stream(model, ex.Sink(4, 60)), lambda: stream.feed(tiny.ids(54))):
        with pytest.raises(ValueError, match="65 positions, but beyond 64 the model scales them"):
            refused()


def test_an_attention_sinks_script_runs(folder, qwen2):
    tokenizer = ex.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    tokenizer.pad_token_id = tokenizer.eod_id
    assert (tokenizer.pad_token, tokenizer.im_start_id) == ("<|endoftext|>", EOD + 1)
    model = ex.AutoModelForCausalLM.from_pretrained(
        folder,
        **{"trust_remote_code": True, "use_flash_attn": False, "device_map": "auto"},
        **{"torch_dtype": torch.float16, "attention_sink_window_size": 20},
        **{"use_cache": True, "use_dynamic_ntk": False, "use_logn_attn": False},
    )
    ids = tokenizer("abc abd", return_tensors="pt").input_ids
    config = transformers.GenerationConfig(
        **{"penalty_alpha": 0.6, "top_k": 5, "min_new_tokens": 10**5, "max_new_tokens": 10**6},
        **{"use_cache": True, "pad_token_id": tokenizer.eod_id, "eos_token_id": tokenizer.eod_id},
    )
    stop = [lambda ids, _, **__: torch.tensor([ids.shape[1] == 70])]
    written = model.generate(ids, generation_config=config, stopping_criteria=stop)[0].tolist()
    assert (model.dtype, len(written)) == (torch.float16, 70)
    assert written[4:7] == naive.contrastive(qwen2, ids[0].tolist(), 3, 5, 0.6)

    assert model.config.unscaled_positions is None

    own = transformers.GenerationConfig.from_pretrained(folder, trust_remote_code=True)
    model.generation_config, prompts, end = own, [], EOD + 2

    def reply(ids, scores):
        prompts.append(tokenizer.decode(ids[0]))
        return scores.where(torch.arange(151936) == (258, end)[len(prompts) - 1], -torch.inf)

    answer = model.chat(tokenizer, "q", history=[("a", "b")], logits_processor=[reply])
    assert answer == ("abc", [("a", "b"), ("q", "abc")])
    assert prompts[0] == (
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
        "<|im_start|>user\na<|im_end|>\n"
        "<|im_start|>assistant\nb<|im_end|>\n<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("qwen.tiktoken", "AA== 0\nAQ== 1\n", r"qwen\.tiktoken is cut off"),
        ("qwen.tiktoken", "AA== 0\nAQ", r"qwen\.tiktoken, line 2"),
        ("config.json", json.dumps(CONFIG | {"rotary_pct": 0.5}), "rotary_pct=0.5"),
    ],
)
def test_its_bad_files_are_named(folder, tmp_path, name, content, words):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=words):
        ex.load(tmp_path)
