"""Flags for serving engines, and verdicts that describe them. test_llama_cpp.py runs one."""

import re
from dataclasses import replace
from functools import cache

import pytest

import explorer as ex
from tests import tiny

TOKEN = 2 * 2 * 2 * 64 * 2  # bytes in half precision: layers, heads, key and value, channels


def stored(name, policy=None):
    return ex.Quantized(policy or ex.Dense(), format=name)


@cache
def wide(family="llama"):
    return ex.wrap(tiny.build(family, head_dim=64, max_position_embeddings=1024), compile=False)


def choose(length, tokens, engine, model=None, **options):
    """The budget is that of so many tokens in half precision."""
    budgets = [each * TOKEN / 1e6 for each in tokens]
    options = {"policies": [ex.Sink, ex.H2O], "formats": [], "new_tokens": 8} | options
    return ex.choose(model or wide(), [tiny.ids(length)], budgets, engine=engine, **options)


@pytest.mark.parametrize(
    ("policy", "engine", "flags"),
    [
        (ex.Sink(4, 250), "llama.cpp", "-c 256 -np 1 --context-shift --keep 4"),
        (
            ex.Pinned(ex.Sink(4, 470), range(40)),
            "llamacpp",
            "-c 512 -np 1 --context-shift --keep 40",
        ),
        (stored("q8_0/q4_0"), "llama.cpp", "-ctk q8_0 -ctv q4_0"),
        (ex.Sink(4, 95, "original"), "MLX-LM", "--max-kv-size 100 --prefill-step-size 1"),
        (stored("mlx_8bit"), "mlx_lm", "--kv-bits 8 --quantized-kv-start 0"),
        (stored("fp8_e4m3"), "SGLang", "--kv-cache-dtype fp8_e4m3"),
        (stored("turboquant_k8v4"), "vllm", "--kv-cache-dtype turboquant_k8v4"),
        (ex.Dense(), "SGLang", ""),
        (ex.Knorm(64), "kvpress", "KnormPress(compression_ratio=max(0, 1 - 64 / n))"),
    ],
)
def test_flags(policy, engine, flags):
    options = ex.serving_options(policy, engine)
    assert (" ".join(options.flags), options.policy) == (flags, policy)
    assert options.version in str(options)


def test_kvpress_keeps_the_pyramids_slope_at_every_length_of_prompt():
    with pytest.raises(ValueError, match=r"the nearest that it runs is PyramidKV\(.*7\.99\)"):
        ex.serving_options(ex.PyramidKV(256, 32, 7, "avg", beta=8), "kvpress")
    options = ex.serving_options(ex.PyramidKV(256, 32, 7, "avg", beta=7.99), "kvpress")
    beta = float(re.search(r"beta=([\d.]+)", options.flags[0])[1])
    assert options.flags[1] == 'attn_implementation="flash_attention_2"'
    # The capacity as kvpress gets it back from our ratio. It needs capacity ÷ β ≥ window.
    capacities = [32 + n * (1 - (1 - 256 / n)) - 32 for n in range(600, 9000)]
    assert min(capacities) / 8 < 32 <= min(capacities) / beta


def test_triattention_on_tensorrt():
    options = ex.serving_options(ex.Pinned(ex.TriAttention(512, 128), "prompt"), "TensorRT-LLM")
    assert "budget=512, beta=128" in str(options)


@pytest.mark.parametrize(
    ("policy", "engine", "nearest"),
    [
        (ex.Sink(4, 1020), "llama.cpp", ex.Sink(4, 1018)),
        (ex.Quantized(ex.Dense(), 4), "llama.cpp", stored("q4_0")),
        (ex.Quantized(ex.Dense()), "vLLM", stored("fp8_e4m3")),
        (stored("turboquant_3bit_nc"), "SGLang", stored("fp8_e4m3")),
        (ex.H2O(), "llama.cpp", ex.Sink(4, 250)),
        (ex.Quantized(ex.Sink(4, 60)), "llama.cpp", ex.Sink(4, 250)),
        (ex.Quantized(ex.H2O()), "vLLM", stored("fp8_e4m3")),
        (ex.Sink(1, 98), "MLX-LM", ex.Sink(4, 95, "original")),
        (ex.AdaKV(64, 8, 5), "kvpress", ex.AdaKV(64, 8, 5, "avg")),
        (ex.TriAttention(300), "TensorRT-LLM", ex.Pinned(ex.TriAttention(256), "prompt")),
    ],
)
def test_a_policy_that_is_only_near_is_refused_and_the_nearest_named(policy, engine, nearest):
    words = f"cannot run {policy.label}: ", f"the nearest that it runs is {nearest.label}"
    with pytest.raises(ValueError, match=".*".join(map(re.escape, words))):
        ex.serving_options(policy, engine)
    assert ex.serving_options(nearest, engine).policy == nearest


@pytest.mark.parametrize(
    ("policy", "engine", "family", "words"),
    [
        (ex.H2O(), "llama.cpp", "llama", "can only keep everything, or the first tokens"),
        (ex.Sink(4, 250, "stale"), "llama.cpp", "llama", "shifted positions"),
        (type("Sink", (ex.Sink,), {})(), "llama.cpp", "llama", "can only"),
        (stored("q8_0", ex.Sink(4, 250)), "llama.cpp", "llama", "rounds the window's keys again"),
        (ex.Sink(4, 250), "llama.cpp", "lfm2", "turns --context-shift off for a hybrid"),
        (ex.Sink(4, 506), "llama.cpp", "llama", "caps its context at the model's trained length"),
        (ex.Quantized(ex.Dense(), 4), "llama.cpp", "llama", "multiple of 32.*it runs is Dense$"),
        (ex.Knorm(4), "kvpress", "gpt_neox", "cuts all layers only of Llama"),
        (stored("q8_0", ex.PerHead(ex.Sink, [[9, 5]] * 2)), "llama.cpp", "llama", "the drop-in"),
        (ex.PerHead(ex.SnapKV, [[9, 9]] * 2), "kvpress", "llama", "no serving engine gives each"),
        (ex.Sink(), "vLLM", "llama", "can only keep everything"),
        (stored("turboquant_k8v4"), "vLLM", "gemma3", "no sliding window"),
        (stored("turboquant_k8v4"), "vLLM", "gpt_oss", "no learned sinks"),
        (stored("mlx_8bit"), "MLX-LM", "gemma3", "raises an error on the rotating cache"),
        (ex.Sink(4, 9, "original"), "MLX-LM", "llama", "ignores --max-kv-size"),
        (ex.Knorm(when="step"), "kvpress", "llama", "cut a prompt once"),
        (ex.Pyramid(ex.Knorm()), "kvpress", "llama", "one capacity"),
    ],
)
def test_what_an_engine_cannot_run_is_refused(policy, engine, family, words):
    with pytest.raises(ValueError, match=f"{engine} cannot run .*{words}"):
        ex.serving_options(policy, engine, tiny.model(family))


def test_llama_cpp_holds_half_precision_and_whole_contexts():
    result = choose(404, [520], "llama.cpp")
    assert result.best == ex.Dense()
    assert result.to_frame()["cache_bytes"].tolist() == [512 * TOKEN]
    assert "-c 512 -np 1." in result.summary
    assert choose(404, [520], None).best != ex.Dense()


def test_a_text_of_the_trained_length_needs_no_larger_context():
    assert "run Dense" in (summary := choose(1024, [1024], "llama.cpp").summary)
    assert "-c 1024 " in summary


def test_mlx_holds_its_scales_in_half_precision_too():
    table = choose(200, [75], "MLX-LM", formats=["mlx_4bit"], policies=[ex.Dense]).to_frame()
    assert table["cache_bytes"].tolist() == [256 * TOKEN, 256 * TOKEN * (32 + 2 + 2) // 128]


def test_a_servers_prompt_is_all_that_comes_before_a_chats_last_reply():
    def left_out(*said):
        turns = [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(said)]
        options = {"engine": "llama.cpp", "policies": [ex.Sink, ex.Dense], "formats": ["q4_0"]}
        return ex.choose(model, [{"messages": turns}], 0.14, **options).left_out.get("Sink", "")

    model, story = tiny.speaker(head_dim=64, num_key_value_heads=1), ex.sample_text()[:1700]
    assert not left_out("Write.", story)
    assert "would refuse a prompt" in left_out("Write.", story, "More.", "No.")


def test_formats_that_no_candidate_would_take_are_refused():
    with pytest.raises(ValueError, match="only to policies that are sized"):
        choose(60, [40], None, policies=[ex.Sink(2, 8)], formats=["q8_0"])
    assert ex.Quantized(ex.Dense(), "q8_0") == stored("q8_0")


def test_a_context_that_would_refuse_the_prompts_is_left_out():
    result = choose(480, [300], "llama.cpp", formats=["q8_0"], new_tokens=128)
    assert result.best == stored("q8_0")
    assert "with -c 256 it would refuse a prompt of 351 tokens" in result.left_out["Sink"]
    assert "llama.cpp cannot run H2O" in result.left_out["H2O"]
    result = choose(480, [300], "llama.cpp", new_tokens=240)
    assert result.best == ex.Sink(4, 250)
    assert result.to_frame()["cache_bytes"][1] == 256 * TOKEN


def test_every_budgets_winner_has_its_own_flags_in_the_engines_own_formats():
    result = choose(200, [75, 140, 260], "llama.cpp", formats=None)
    lines = result.summary.split("\n")
    assert "q4_0)" in lines[0] and "-c 256 -np 1 -ctk q4_0 -ctv q4_0." in lines[1]
    assert "q8_0)" in lines[2] and "-ctk q8_0 -ctv q8_0." in lines[3]
    assert "run Dense" in lines[4] and lines[5].endswith("-c 256 -np 1.")
    assert len(result.policies) == 10
    assert choose(60, [40], "vLLM", formats=None, bits=[8]).best == stored("fp8_e4m3")


def test_an_engine_holds_latents():
    result = ex.choose(tiny.model("deepseek"), [tiny.ids(200)], 0.02, engine="vLLM")
    assert result.best == ex.Dense()
    assert result.to_frame()["cache_bytes"][0] == 200 * 2 * (8 + 4) * 2


def test_with_no_engine_the_verdict_says_which_can_run_the_winner():
    assert (
        "served by vLLM, SGLang;" in choose(60, [40], None, policies=[stored("fp8_e4m3")]).summary
    )
    assert "No serving engine runs just this" in choose(60, [116], None, policies=[ex.H2O]).summary


def test_kvpress():
    kinds = [ex.SnapKV, ex.AdaKV, ex.SnapKV(9, 2), ex.Sink]
    result = choose(70, [130], "kvpress", policies=kinds)
    assert "does not free them" in result.left_out["AdaKV"]
    assert list(result.left_out) == ["AdaKV", "SnapKV(9, 2, 7)", "Sink"]
    assert result.best == replace(ex.SnapKV.sized(56), pooling="avg")
    assert "kvpress 0.5.5 needs transformers below 5.3" in result.summary


def test_tensorrts_bytes_count_the_pinned_prompt():
    hf_model = tiny.build(head_dim=64, num_key_value_heads=1)
    model, policy = (
        ex.wrap(hf_model, compile=False),
        ex.TriAttention(8, 4, calibration=tiny.ids(20)),
    )
    options = {"policies": [ex.Pinned(policy, "prompt")], "new_tokens": 30}
    result = choose(80, [35], "TensorRT-LLM", model, **options)
    assert result.to_frame()["cache_bytes"][1] == (49 + 11) * TOKEN // 2
