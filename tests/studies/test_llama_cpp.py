"""The real llama.cpp, with our flags. Run with -s for the figures of docs/serving.md."""

import json
import re
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import gguf
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

import explorer as ex
from explorer.bench.llama_cpp import write_llama
from tests import tiny

pytestmark = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")
WORDS = ["<unk>", "<s>", "</s>", "<0x0A>", *(f"w{n}" for n in range(4, tiny.VOCABULARY))]


def small_llama(adds_start, path):
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    if adds_start:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>")
    hf_model = tiny.build(head_dim=64, max_position_embeddings=1024, tie_word_embeddings=False)
    file = gguf.GGUFWriter(path, "llama")
    file.add_tokenizer_model("llama")
    file.add_token_list(WORDS)
    file.add_token_types([2, 3, 3, 6] + [1] * (len(WORDS) - 4))
    file.add_add_bos_token(adds_start)
    write_llama(file, hf_model)
    return ex.wrap(hf_model, tokenizer, compile=False)


def write_smol(path):
    tokenizer = tiny.real().tokenizer
    words = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    file = gguf.GGUFWriter(path, "llama")
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(words)
    file.add_token_types([3 if word in tokenizer.get_added_vocab() else 1 for word in words])
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    file.add_token_merges([" ".join(pair) for pair in merges])
    file.add_bos_token_id(tokenizer.bos_token_id)
    file.add_eos_token_id(tokenizer.eos_token_id)
    file.add_add_bos_token(False)
    write_llama(file, tiny.real().hf_model)


@contextmanager
def llama_server(path, flags):
    """Yields a function that posts a request. The server's log is beside the model."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(**fields):
        for _ in range(600):
            assert server.poll() is None
            with suppress(OSError), opener.open(f"http://127.0.0.1:{port}/health"):
                break
            time.sleep(0.05)
        with opener.open(f"http://127.0.0.1:{port}/completion", json.dumps(fields).encode()) as got:
            return json.load(got)

    command = ["llama-server", "-m", path, "-t", "1", "-v", "--host", "127.0.0.1", "--port"]
    with (
        path.with_suffix(".log").open("w") as log,
        subprocess.Popen([*command, str(port), *flags], stderr=log) as server,
    ):
        try:
            yield complete
        finally:
            server.kill()


@pytest.mark.parametrize(
    ("adds_start", "policy"),
    [
        (False, ex.Sink(4, 250)),
        (True, ex.Sink(4, 250)),
        (False, ex.Pinned(ex.Sink(2, 245), range(9))),
    ],
)
def test_the_server_evicts_as_we_say(adds_start, policy, tmp_path):
    model, prompt = small_llama(adds_start, tmp_path / "model.gguf"), [1, *tiny.ids(239)]
    options = ex.serving_options(policy, "llama.cpp", model)
    with llama_server(tmp_path / "model.gguf", options.flags) as complete:
        sampling = {"n_predict": 76, "n_probs": 1, "seed": 0, "ignore_eos": True}
        written = complete(prompt=prompt, **sampling, **options.request)["completion_probabilities"]
        with pytest.raises(OSError, match="400"):  # as `choose` says of such a prompt
            complete(prompt=tiny.ids(256), n_predict=1)
    ids = prompt + [each["id"] for each in written]
    theirs = -np.array([each["logprob"] for each in written])
    kept, window = policy.rules.leading, policy.unwrapped.window
    near = [ex.Sink(kept + a, window + b) for a, b in [(0, -1), (0, 1), (-1, 1), (1, -1)]]
    ours, *others = (
        np.abs(tiny.run(model, x, ids).nll[-76:] - theirs).mean() for x in (policy, *near)
    )
    print(f"\n{policy.label}: {ours:.3f} nats, and one token off {min(others):.3f}")
    assert ours < 0.015  # its cache is in float16
    assert ours < 0.3 * min(others)


@pytest.mark.slow
def test_its_divergence_and_its_bytes_are_ours_on_a_real_model(tmp_path):
    write_smol(path := tmp_path / "smol.gguf")
    text = ex.sample_text("essay") + ex.sample_text("story")
    (tmp_path / "text.txt").write_text(text)
    ids = tiny.real().vocabulary.ids(text, most=1024)

    def perplexity(*flags):
        command = ["llama-perplexity", "-m", path, "-f", tmp_path / "text.txt", "-c", "512"]
        command += ["--chunks", "2", "--kl-divergence-base", tmp_path / "dense", *flags]
        return subprocess.run(command, capture_output=True, check=True, text=True).stdout

    def divergence(*flags):
        printed = perplexity("--kl-divergence", *flags)
        return float(re.search(r"Mean\s+KLD:\s+(\S+)", printed)[1])

    def logs(policy):
        """Of the second half of each chunk, which is what it scores."""
        runs = (
            ex.Stream(tiny.real(), policy, memory_mb=0).chunks(ids[x : x + 512]) for x in (0, 512)
        )
        return torch.cat([torch.cat([x.logits for x in run])[256:511] for run in runs]).log_softmax(
            -1
        )

    perplexity()
    assert np.fromfile(tmp_path / "dense", np.int32, 1024, offset=20).tolist() == ids
    dense = logs(ex.Dense())
    for name in ("q8_0", "q4_0", "q8_0/q4_0"):
        policy = ex.Quantized(ex.Dense(), format=name)
        ours = float((dense.exp() * (dense - logs(policy))).sum(-1).mean())
        theirs = divergence(*ex.serving_options(policy, "llama.cpp").flags)
        with llama_server(path, ex.serving_options(policy, "llama.cpp", tokens=404).flags) as ask:
            ask(prompt=[5], n_predict=1)
        held = float(
            re.findall(r"llama_kv_cache: size =\s+(\S+) MiB", path.with_suffix(".log").read_text())[
                -1
            ]
        )
        forecast = tiny.run(tiny.real(), policy, [5]).last.cache_bytes * 512 / 2**20
        print(
            f"\n{name}: {theirs:.5f} against our {ours:.5f} nats; {held} against {forecast:.2f} MiB"
        )
        # On the CPU it also rounds the queries to 8 bits, which shows only beside q8_0's error.
        assert 0.8 < theirs / ours < (2 if name == "q8_0" else 1.25)
        assert held == pytest.approx(forecast, abs=0.006)
