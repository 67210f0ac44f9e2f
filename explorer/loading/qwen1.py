"""First-generation Qwen, with none of its remote code. Up to `seq_length` it is Qwen2, renamed."""

import base64
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor
from transformers import GenerationConfig, Qwen2Config, Qwen2Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

MODEL_TYPE, TOKENIZER, VOCABULARY = "qwen", "QWenTokenizer", "qwen.tiktoken"
_TOKENS = 151_643  # before the special ones
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{n}|>" for n in range(205))]
_CHATML = (
    "{% if messages[0].role != 'system' %}"
    "{{ '<|im_start|>system\\nYou are a helpful assistant.<|im_end|>\\n' }}{% endif %}"
    "{% for turn in messages %}"
    "{{ '<|im_start|>' + turn.role + '\\n' + turn.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_RENAMED = {
    r"^transformer\.wte\.": "model.embed_tokens.",
    r"^transformer\.ln_f\.": "model.norm.",
    r"^transformer\.h\.": "model.layers.",
    r"\.ln_1\.": ".input_layernorm.",
    r"\.ln_2\.": ".post_attention_layernorm.",
    r"\.attn\.c_proj\.": ".self_attn.o_proj.",
    r"\.mlp\.w1\.": ".mlp.up_proj.",
    r"\.mlp\.w2\.": ".mlp.gate_proj.",
    r"\.mlp\.c_proj\.": ".mlp.down_proj.",
}
SETTINGS = ("seq_length", "use_dynamic_ntk", "use_logn_attn", "rotary_emb_base")  # as keywords
_ONLY = {"rotary_pct": 1.0, "no_bias": True, "quantization_config": None, "visual": None}


def config_of(given: dict[str, Any]) -> Any:
    for name, only in _ONLY.items():
        if given.get(name, only) != only:
            raise ValueError(f"first-generation Qwen with {name}={given[name]!r} is not supported")
    length = given["seq_length"]
    scales = given.get("use_dynamic_ntk", True) or given.get("use_logn_attn", True)
    return Qwen2Config(
        vocab_size=given["vocab_size"],
        hidden_size=given["hidden_size"],
        intermediate_size=given["intermediate_size"] // 2,
        num_hidden_layers=given["num_hidden_layers"],
        num_attention_heads=given["num_attention_heads"],
        num_key_value_heads=given["num_attention_heads"],
        rms_norm_eps=given.get("layer_norm_epsilon", 1e-6),
        rope_parameters={"rope_type": "default", "rope_theta": given.get("rotary_emb_base", 1e4)},
        tie_word_embeddings=given.get("tie_word_embeddings", False),
        max_position_embeddings=length,
        unscaled_positions=length if scales else None,  # see `Anatomy.most_positions`
    )


def weights_of(files: Iterable[Path]) -> dict[str, Tensor]:
    weights = {}
    for name, tensor in (item for file in files for item in load_file(file).items()):
        for old, new in _RENAMED.items():
            name = re.sub(old, new, name)
        if ".attn.c_attn." in name:
            for part, third in zip("qkv", tensor.chunk(3), strict=True):
                weights[name.replace(".attn.c_attn.", f".self_attn.{part}_proj.")] = third
        else:
            weights[name] = tensor
    return weights


def generation_config_of(given: dict[str, Any]) -> Any:
    """A chat model's turns end at either of ChatML's marks, which its own code knew."""
    config = GenerationConfig.from_dict(given)
    if given.get("chat_format") == "chatml" and isinstance(end := config.eos_token_id, int):
        config.eos_token_id = [end, end + 1, end + 2]
    return config


def tokenizer_of(file: Path, options: dict[str, Any]) -> Any:
    """Its file has a token in Base64 and a rank on each line."""
    ranks, letters = {}, bytes_to_unicode()
    for number, line in enumerate(file.read_text("utf-8-sig", "replace").splitlines(), 1):
        try:
            if line.strip():
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True).decode("latin-1")] = int(rank)
        except ValueError:
            raise ValueError(f"{file}, line {number}: not a token and its rank") from None
    vocabulary = {token.translate(letters): rank for token, rank in ranks.items()}
    if sorted(vocabulary.values()) != list(range(_TOKENS)):
        raise ValueError(
            f"{file} is cut off or damaged: Qwen has {_TOKENS:,} tokens, ranked from 0"
        )
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=vocabulary.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    vocabulary |= {token: rank for rank, token in enumerate(_SPECIAL, _TOKENS)}
    settings = {"unk_token": None, "extra_special_tokens": _SPECIAL, "chat_template": _CHATML}
    tokenizer = Qwen2Tokenizer(vocab=vocabulary, merges=merges, **settings | options)
    tokenizer.eod_id, tokenizer.im_start_id, tokenizer.im_end_id = range(_TOKENS, _TOKENS + 3)
    return tokenizer
