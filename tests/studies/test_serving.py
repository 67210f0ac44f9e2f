import json
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import gguf
import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

import explorer as ex
from explorer.bench.llama_cpp import write_llama
from tests import tiny

WORDS = ["<unk>", "<s>", "</s>", "<0x0A>", *(f"w{n}" for n in range(4, tiny.VOCABULARY))]


@pytest.mark.parametrize(
    ("policy", "engine", "flags", "runs"),
    [
        (ex.Sink(4, 250), "llama.cpp", "-c 256 -np 1 --context-shift --keep 4", None),
        (ex.Sink(4, 1020), "llamacpp", "-c 1024 -np 1 --context-shift --keep 4", ex.Sink(4, 1018)),
        (ex.Quantized(ex.Dense(), 4), "llama.cpp", "-ctk q4_0 -ctv q4_0", None),
        (ex.Sink(4, 95, "original"), "MLX-LM", "--max-kv-size 100", None),
        (ex.Sink(1, 98), "mlx_lm", "--max-kv-size 100", ex.Sink(4, 95, "original")),
        (ex.Quantized(ex.Dense()), "MLX-LM", "--kv-bits 8 --quantized-kv-start 0", None),
        (ex.Quantized(ex.Dense()), "vllm", "--kv-cache-dtype fp8_e4m3", None),
        (ex.Dense(), "SGLang", "", None),
        (ex.Knorm(64), "kvpress", "KnormPress(compression_ratio=max(0, 1 - 64 / n))", None),
        (
            ex.AdaKV(64, 8, 5),
            "kvpress",
            "AdaKVPress(SnapKVPress(compression_ratio=max(0, 1 - 64 / n), window_size=8, "
            "kernel_size=5), alpha_safeguard=0.2)",
            ex.AdaKV(64, 8, 5, "avg"),
        ),
    ],
)
def test_flags_and_what_they_really_run(policy, engine, flags, runs):
    options = ex.serving_options(policy, engine)
    assert (" ".join(options.flags), options.policy) == (flags, runs or policy)
    assert ("exactly" in str(options)) == bool(runs)


@pytest.mark.parametrize(
    ("policy", "engine", "words"),
    [
        (ex.H2O(), "llama.cpp", "can only keep everything, or sinks"),
        (ex.Sink(4, 250, "stale"), "llama.cpp", "shifted positions"),
        (ex.Sink(), "vLLM", "can only keep everything"),
        (ex.Quantized(ex.Dense(), 4), "SGLang", "in 8 bits"),
        (ex.Quantized(ex.Sink()), "MLX-LM", "does not combine"),
        (ex.Sink(), "MLX-LM", "ignores --max-kv-size"),
        (ex.Knorm(when="step"), "kvpress", "cut a prompt once"),
        (ex.Pyramid(ex.Knorm()), "kvpress", "one capacity"),
        (type("Sink", (ex.Sink,), {})(), "llama.cpp", "can only"),
    ],
)
def test_what_an_engine_cannot_run_is_refused(policy, engine, words):
    with pytest.raises(ValueError, match=f"{engine} cannot run .*{words}"):
        ex.serving_options(policy, engine, tiny.model())


def small_llama(adds_start):
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    if adds_start:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>")
    hf_model = tiny.build(head_dim=64, max_position_embeddings=1024, tie_word_embeddings=False)
    return ex.wrap(hf_model, tokenizer, compile=False)


def write_gguf(hf_model, adds_start, path):
    file = gguf.GGUFWriter(path, "llama")
    file.add_tokenizer_model("llama")
    file.add_token_list(WORDS)
    file.add_token_types([2, 3, 3, 6] + [1] * (len(WORDS) - 4))
    file.add_add_bos_token(adds_start)
    write_llama(file, hf_model)


@contextmanager
def llama_server(path, flags):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(**fields):
        for _ in range(300):
            assert server.poll() is None
            with suppress(OSError), opener.open(f"http://127.0.0.1:{port}/health"):
                break
            time.sleep(0.1)
        with opener.open(f"http://127.0.0.1:{port}/completion", json.dumps(fields).encode()) as got:
            return json.load(got)["completion_probabilities"]

    address = ["--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(["llama-server", "-m", path, "-t", "1", *address, *flags]) as server:
        try:
            yield complete
        finally:
            server.kill()


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")
@pytest.mark.parametrize(("adds_start", "bits"), [(False, None), (True, None), (False, 8)])
def test_the_real_llama_server_runs_the_policy_that_we_say(adds_start, bits, tmp_path):
    model, prompt = small_llama(adds_start), [1, *tiny.ids(239)]
    policy = ex.Quantized(ex.Sink(4, 250), bits) if bits else ex.Sink(4, 250)
    options = ex.serving_options(policy, "llama.cpp", model)
    write_gguf(model.hf_model, adds_start, tmp_path / "model.gguf")
    with llama_server(tmp_path / "model.gguf", options.flags) as complete:
        sampling = {"n_predict": 76, "n_probs": 1, "seed": 0, "ignore_eos": True}
        written = complete(prompt=prompt, **sampling, **options.request)
    ids = prompt + [each["id"] for each in written]
    theirs = -np.array([each["logprob"] for each in written])

    def error(policy):
        return np.abs(tiny.run(model, policy, ids).nll[-76:] - theirs).mean()

    near = [ex.Sink(4, 249), ex.Sink(4, 251), ex.Sink(3, 251), ex.Sink(5, 249)]
    ours, *others = (error(ex.Quantized(x, bits) if bits else x) for x in (policy.unwrapped, *near))
    # Its cache is in float16, or is rounded again at every shift.
    assert ours < (0.06 if bits else 0.015)
    assert ours < (0.8 if bits else 0.3) * min(others)
