"""Tiny random models, one or more for each family."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

import explorer as ex

SMOL = "HuggingFaceTB/SmolLM2-135M"
PYTHIA = "EleutherAI/pythia-70m"
VOCABULARY = 96

_PLAIN = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2}
_COMMON = {**_PLAIN, "intermediate_size": 48, "max_position_embeddings": 256}
_GROUPED = {**_COMMON, "num_key_value_heads": 2}
_ALTERNATING = {
    **_GROUPED,
    "head_dim": 8,
    "sliding_window": 7,
    "layer_types": ["sliding_attention", "full_attention"],
}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
_FALCON = {**_PLAIN, "max_position_embeddings": 256}

FAMILIES = {
    "llama": ("llama", _GROUPED),
    "mistral": ("mistral", {**_GROUPED, "sliding_window": 9}),
    "mixtral": ("mixtral", {**_GROUPED, **_EXPERTS}),
    "qwen2": ("qwen2", _GROUPED),
    "qwen3": ("qwen3", {**_GROUPED, "head_dim": 16}),
    "olmo2": ("olmo2", _GROUPED),
    "falcon": ("falcon", _FALCON),
    "falcon-grouped": ("falcon", {**_FALCON, "new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon-alibi": ("falcon", {**_FALCON, "alibi": True, "multi_query": False}),
    "gpt_neox": ("gpt_neox", {**_COMMON, "rotary_pct": 0.5}),
    "phi": ("phi", _COMMON),
    "phi3": ("phi3", {**_GROUPED, "partial_rotary_factor": 0.5}),
    "stablelm": ("stablelm", {**_GROUPED, "partial_rotary_factor": 0.5}),
    "gptj": ("gptj", {**_FALCON, "rotary_dim": 4}),
    "cohere": ("cohere", {**_GROUPED, "logit_scale": 1.0}),
    "gemma2": ("gemma2", {**_ALTERNATING, "attn_logit_softcapping": 0.5}),
    "gemma3": ("gemma3_text", {**_ALTERNATING, "query_pre_attn_scalar": 8}),
    "smollm3": ("smollm3", {**_GROUPED, "num_hidden_layers": 4}),
    "gpt_oss": ("gpt_oss", {**_ALTERNATING, **_EXPERTS, "max_position_embeddings": 131072}),
    "gpt2": ("gpt2", _FALCON),
    "mpt": ("mpt", {**_PLAIN, "hidden_size": 48, "num_attention_heads": 6, "max_seq_len": 32}),
    "bloom": ("bloom", {**_PLAIN, "hidden_size": 48, "num_attention_heads": 6}),
    "codegen": ("codegen", {**_FALCON, "hidden_size": 64, "n_head": 8, "rotary_dim": 4}),
    "gpt_neo": (
        "gpt_neo",
        {**_FALCON, "attention_types": [[["local", "global"], 1]], "window_size": 7},
    ),
    # Named nowhere in the package: these work by detection alone.
    "granite": ("granite", _GROUPED),
    "glm": ("glm", {**_GROUPED, "head_dim": 8}),
    "opt": ("opt", {**_FALCON, "ffn_dim": 48, "word_embed_proj_dim": 32}),
}

_DEEP = {**_GROUPED, "num_hidden_layers": 4}
_DELTA = {
    **_DEEP,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
_SHARING = {
    **_DEEP,
    **{"head_dim": 8, "sliding_window": 13, "num_kv_shared_layers": 2},
    **{"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8},
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0}

# These need a naive version that knows nothing of their caches: see whole.py.
KINDS = {
    "qwen3_5": ("qwen3_5_text", _DELTA),
    "qwen4": ("qwen4_text", {**_DELTA, "indexer_budget": 48, "indexer_head_dim": 16}),
    "lfm2": ("lfm2", {**_DEEP, "layer_types": ["conv", "full_attention"] * 2}),
    "falcon_h1": ("falcon_h1", {**_GROUPED, **_MAMBA, "mamba_d_ssm": 64, "head_dim": 8}),
    "jamba": (
        "jamba",
        {**_DEEP, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}
        | {"use_mamba_kernels": False},
    ),
    "gemma4": (
        "gemma4_text",
        {**_SHARING, "global_head_dim": 16, "num_global_key_value_heads": 1}
        | {"attention_k_eq_v": True},
    ),
    "mimo": (
        "mimo_v2_flash",
        {**_ALTERNATING, "head_dim": 12, "v_head_dim": 8, "sliding_window": 13}
        | {"mlp_layer_types": ["dense"] * 2},
    ),
    "deepseek": (
        "deepseek_v3",
        {**_COMMON, "num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8}
        | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
    ),
    "ministral3": (
        "ministral3",
        {**_GROUPED, "head_dim": 8}
        | {
            "rope_parameters": _YARN
            | {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.5}
        },
    ),
    "llama4": (
        "llama4_text",
        {**_GROUPED, "head_dim": 8, "intermediate_size_mlp": 48, "moe_layers": []}
        | {
            "no_rope_layers": [1, 0],
            "attention_chunk_size": 14,
            "floor_scale": 5,
            "attn_scale": 0.5,
        },
    ),
    "nanochat": ("nanochat", _GROUPED),
    "granite_swa": ("granite_swa", {**_ALTERNATING, "sliding_window": 13}),
}


def build(family="llama", **changes):
    kind, sizes = (FAMILIES | KINDS)[family]
    if kind not in CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {kind}")
    special = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(kind, **copy.deepcopy(special | sizes | changes))
    torch.manual_seed(0)
    # Falcon's eager attention adds ALiBi twice in some versions of transformers.
    attention = "sdpa" if family == "falcon-alibi" else "eager"
    return sharpened(AutoModelForCausalLM.from_config(config, attn_implementation=attention))


def sharpened(model):
    """With the usual small weights attention is almost even, and would hide a wrong position."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1 or name.endswith("sinks"):
                weight.normal_(std=0.25)
    return model.eval()


@cache
def model(family="llama"):
    return ex.wrap(build(family), compile=False)


@cache
def speaker(**sizes):
    """A tiny model with a real tokenizer and chat template, for anything that handles text."""
    tokenizer = speaker().tokenizer if sizes else AutoTokenizer.from_pretrained(f"{SMOL}-Instruct")
    hf_model = build(vocab_size=len(tokenizer), max_position_embeddings=2048, **sizes)
    return ex.wrap(hf_model, tokenizer, compile=False)


@cache
def speller(family="llama", template=None):
    """A model like `model`, with a tokenizer that has a token for each of the usual characters."""
    characters = ["<pad>", "<s>", "</s>", "\n", *map(chr, range(32, 28 + VOCABULARY))]
    letters = Tokenizer(models.BPE({each: at for at, each in enumerate(characters)}, merges=[]))
    letters.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=letters, eos_token="</s>", chat_template=template
    )
    return ex.wrap(build(family), tokenizer, compile=False)


@cache
def terse():
    """A speaker whose replies end at one token in eight."""
    model = speaker(family="llama")
    model.hf_model.generation_config.eos_token_id = list(range(2, len(model.tokenizer), 8))
    return model


@cache
def real(name=SMOL):
    return ex.load(name, device="cpu", compile=False)


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(3, VOCABULARY, count).tolist()


def run(model, policy, *pieces, **options):
    stream = ex.Stream(model, policy, **options)
    for piece in pieces:
        stream.feed(piece)
    return stream


def written(stream, count, decoder=None):
    return [step.token_id for step in stream.generate(count, decoder or ex.Greedy())]


def note_tokens(monkeypatch, model, note):
    """Calls `note` with the tokens of each pass."""
    network = model.runner.network
    run = network.run
    monkeypatch.setattr(network, "run", lambda ids, *rest: note(ids[0].tolist()) or run(ids, *rest))


def script(monkeypatch, tokenizer, reply):
    """Every reply is `reply`, whatever the weights say. Returns a list that gathers the prompts."""
    ids = [*tokenizer(reply, add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
    prompts = []

    def scripted(_, engine):
        prompts.append(tokenizer.decode(engine.tokens.tolist()))
        words = iter(ids)
        return lambda _: next(words)

    for decoder in (ex.Greedy, ex.Sample):
        monkeypatch.setattr(decoder, "begin", scripted)
    return prompts
