"""A step of llama.cpp on the same weights and cores, if `llama-bench` is on the PATH."""

import json
import shutil
import subprocess
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from explorer.bench.measure import Row, milliseconds
from explorer.core.checked_model import Model


def rows(model: Model, ours: float) -> Iterator[Row]:
    """`ours` are the seconds of a step at cache 1,024."""
    program, work = shutil.which("llama-bench"), "One compiled step, against llama.cpp"
    if not (program and find_spec("gguf") and model.config.model_type == "llama"):
        yield Row(work, "not measured: it needs llama-bench, the gguf package and a Llama")
        return
    from gguf import GGUFWriter

    with TemporaryDirectory() as folder:
        file = GGUFWriter(path := Path(folder, "model.gguf"), "llama")
        file.add_tokenizer_model("none")
        file.add_vocab_size(model.config.vocab_size)
        write_llama(file, model.hf_model)
        options = f"-p 0 -n 32 -d 1024 -r 3 -t {torch.get_num_threads()} -o json".split()
        done = subprocess.run([program, "-m", path, *options], capture_output=True, check=True)
    theirs = 1 / json.loads(done.stdout)[0]["avg_ts"]
    yield Row(work, f"{ours / theirs:.2f}× its time: {milliseconds(ours, theirs)}")


def write_llama(file: Any, hf_model: Any) -> None:
    """Write a Llama's sizes and weights into a `GGUFWriter`, and close it."""
    from gguf import MODEL_ARCH, get_tensor_name_map

    config = hf_model.config
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_block_count(config.num_hidden_layers)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    for add in (file.add_key_length, file.add_value_length, file.add_rope_dimension_count):
        add(config.head_dim)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = get_tensor_name_map(MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in hf_model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:  # it rotates neighbouring channels together
            pairs = weight.unflatten(0, (-1, 2, config.head_dim // 2))
            weight = pairs.transpose(1, 2).flatten(0, 2)
        file.add_tensor(names.get_name(name, [".weight"]), weight.contiguous().numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
