import json
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch

import explorer as ex
from explorer.cli import main
from explorer.policies import POLICIES
from tests import naive, tiny
from tests.own import Loud

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
TEXTS = [tiny.ids(length, seed) for seed, length in enumerate([70, 70, 60, 70, 50])]
TOKEN = 256  # bytes in the tiny Llama
KINDS = [kind for kind in POLICIES.values() if kind is not ex.Recompute]
PASSAGES = [ex.sample_text()[at : at + 1000] for at in range(0, 3000, 1000)]


@dataclass(frozen=True)
class Strided(ex.Policy):
    """It says nothing of its size."""

    def sees(self, index, origins):
        return (origins % 5 == 0) | (origins >= index - 2)


def choose(budget_tokens=20, model=None, **options):
    options = {"new_tokens": 8, "bits": [], "race": False} | options
    budget = np.multiply(budget_tokens, TOKEN / 1e6).tolist()
    return ex.choose(model or tiny.model(), TEXTS, budget, **options)


@cache
def everything():
    return choose(policies=[*KINDS, Loud, Strided], bits=[8, 4], budget_tokens=16)


def held(model, policy, ids, new_tokens=8):
    """The most bytes of a real run: after any cut, and before it."""
    prompt = (len(ids) - new_tokens - 1) * policy.rules.cuts_prompt
    sizes = [step.cache_bytes for step in tiny.run(model, policy, ids[:prompt], ids[prompt:]).trace]
    return max(sizes[max(prompt - 1, 0) :])


def test_every_kind_fills_the_budget_and_none_exceeds_it_in_a_real_run():
    result, budget = everything(), 16 * TOKEN
    table = result.to_frame().set_index("policy")
    measured = {type(policy.unwrapped) for policy in result.policies.values()}
    assert measured == {*KINDS, Loud, Strided} - {ex.TriAttention, ex.KVzip}
    assert all("no tokenizer" in result.left_out[kind] for kind in ("TriAttention", "KVzip"))
    assert {getattr(policy, "bits", None) for policy in result.policies.values()} == {None, 8, 4}
    for label, policy in result.policies.items():
        most = max(held(tiny.model(), policy, ids) for ids in TEXTS[::2])
        assert most == table["cache_bytes"][label]
        assert (most <= budget) == (label != "Dense")
        if type(policy.unwrapped) not in (ex.Dense, ex.DuoAttention, Strided):
            step = 2 if policy.rules.period else 1  # the period grows with the capacity
            assert most > budget - step * TOKEN, label
    assert table["peak_bytes"]["SnapKV(7, 1, 7)"] == 61 * TOKEN
    assert table["peak_bytes"]["Sink(4, 12)"] == budget
    assert result.left_out["Dense"] == "Dense needs 17.9 kB"


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "llama4", "qwen3_5", "deepseek", "gpt2"])
def test_no_candidate_exceeds_the_budget_on_other_kinds_of_model(family):
    model, kinds = tiny.model(family), [ex.Sink, ex.H2O, ex.PyramidKV, ex.AdaKV, ex.DuoAttention]
    ids = TEXTS[0][:44]
    budget = 0.7 * held(model, ex.Dense(), ids)
    result = ex.choose(model, [ids], budget / 1e6, policies=kinds, bits=[], new_tokens=4)
    sizes = [held(model, policy, ids, 4) for policy in list(result.policies.values())[1:]]
    assert len(sizes) == 5
    assert 0.85 * budget < max(sizes) <= budget


def test_perplexity_and_divergence_are_naives_on_the_same_tokens():
    stock, table = tiny.model().hf_model, everything().to_frame().set_index("policy")
    runs = {
        "Dense": lambda ids: naive.sink(stock, ids, 0, 99),
        "Sink(4, 12)": lambda ids: naive.sink(stock, ids, 4, 12),
        "H2O(8, 8)": lambda ids: naive.h2o(stock, ids, 8, 8),
        "SnapKV(7, 1, 7)": lambda ids: naive.snapkv(
            stock, ids, len(ids) - 9, capacity=7, window=1, kernel=7, pooling="max"
        ),
    }
    expected = {
        x: np.exp(np.mean([run(ids).nll(ids)[-8:] for ids in TEXTS])) for x, run in runs.items()
    }
    assert table["perplexity"][list(runs)].to_dict() == pytest.approx(expected, rel=1e-3)
    excess = expected["H2O(8, 8)"] / expected["Dense"] - 1
    assert table["excess"]["H2O(8, 8)"] == pytest.approx(excess, abs=1e-3)
    logs = {
        x: torch.cat([torch.stack(run(ids).logits[-9:-1]) for ids in TEXTS]).log_softmax(-1)
        for x, run in runs.items()
    }
    dense = logs["Dense"]
    expected = {x: float((dense.exp() * (dense - own)).sum(-1).mean()) for x, own in logs.items()}
    assert table["divergence"][list(runs)].to_dict() == pytest.approx(expected, rel=1e-3)
    assert everything().best == everything().policies[table["divergence"][1:].idxmin()]
    kinds = [ex.Sink, ex.H2O, ex.Knorm]
    result = choose(policies=kinds, by="perplexity")
    assert result.to_frame()["perplexity"][1:].is_monotonic_increasing


def test_bytes_are_counted_in_the_precision_of_serving():
    plain, half = (choose(policies=[ex.Sink], bits=[8], kv_dtype=x) for x in (None, "float16"))
    assert set(plain.policies) == {"Dense", "Sink(4, 16)", "Quantized(Sink(4, 60), 8)"}
    assert set(half.policies) == {"Dense", "Sink(4, 36)", "Quantized(Sink(4, 60), 8)"}
    assert half.to_frame()["cache_bytes"].tolist() == [70 * TOKEN / 2, 20 * TOKEN, 20 * TOKEN]
    assert "counted in float16, but the scores are from runs in float32" in half.summary


def test_two_equal_policies_are_a_tie():
    twins = [ex.Sink(0, 20), ex.Window(20)]
    result = choose(policies=twins)
    assert result.to_frame()["standing"].tolist() == ["", "best", "tie"]
    assert "It is a tie with Window(20)" in result.summary
    assert "Window(20) cannot be told apart" in ex.compare(tiny.model(), TEXTS, twins).summary


def test_one_text_with_five_questions_is_one_text():
    rows = [{"text": PASSAGES[0], "question": f"What is {n}?", "answer": n} for n in range(5)]
    asked, plain = (
        ex.choose(tiny.speaker(), x, 0.055, policies=[ex.Sink], bits=[], by="divergence")
        for x in (rows, PASSAGES[:1])
    )
    shared = ["perplexity", "excess_low", "excess_high", "recall_gap_low"]
    pd.testing.assert_frame_equal(asked.to_frame()[shared], plain.to_frame()[shared])
    assert len(asked.replies) == 10
    assert "one text is too few" in asked.summary


@pytest.mark.slow
def test_the_verdict_on_a_real_model():
    model, text = tiny.real(), ex.sample_text("essay") + ex.sample_text()
    question = {"question": "What colour is the door of the lighthouse?", "answers": ["Green"]}
    rows = [{"text": text[at : at + 1100]} for at in range(0, 5500, 1100)]
    rows[0] = {"text": "The door of the lighthouse is green. " + rows[0]["text"], **question}
    kinds = [ex.Sink, ex.Window]
    result = ex.choose(
        model, rows, 4.5, policies=kinds, bits=[], by="divergence", max_tokens=220, new_tokens=48
    )
    table = result.to_frame().set_index("policy")
    assert result.best == ex.Sink(4, 93)
    assert table["standing"]["Window(97)"] == "dropped"
    assert table["excess"]["Window(97)"] > 1 > 0.3 > table["excess_high"]["Sink(4, 93)"]
    facts = result.facts.set_index("policy")
    assert facts["recalled"]["Dense"].mean() > 0.7
    gone = facts.loc["Sink(4, 93)"].query("distance > 93")
    assert len(gone) > 10
    assert (
        gone["recalled"].mean()
        < 0.2
        < 0.6
        < facts.loc["Sink(4, 93)"].query("distance < 80")["recalled"].mean()
    )
    replies = result.replies.set_index("policy")
    assert replies["score"]["Dense"] > 0 == replies["score"]["Sink(4, 93)"]
    assert "too thin" not in result.summary


def test_the_verdict_names_a_prompts_peak_and_thin_evidence():
    result = ex.choose(tiny.model(), TEXTS[:2], 0.005, policies=[ex.Knorm], bits=[], new_tokens=8)
    assert "must first hold the whole prompt, which takes 15.6 kB" in result.summary
    assert "too thin: 2 texts are too few" in result.summary
    assert "too thin: only 40 tokens" in everything().summary


def test_several_budgets_and_one_in_which_everything_fits():
    result = choose([10, 30, 80], policies=[ex.Sink])
    assert list(result.policies) == ["Dense", "Sink(4, 6)", "Sink(4, 26)"]
    assert result.best == ex.Dense()
    assert next(iter(result.best_by_budget.values())) == ex.Sink(4, 6)
    points = {
        at[0]: x
        for each in result.figure().select_traces({"showlegend": False})
        for at, x in zip(each.customdata, each.x, strict=True)
    }
    assert points == {"Dense": 0.01792, "Sink(4, 6)": 0.00256, "Sink(4, 26)": 0.00768}


def test_a_function_is_sized_and_a_policy_that_outgrows_its_word_is_never_chosen():
    @dataclass(frozen=True)
    class Greedy(ex.Policy):
        budget = 3

    def sloped(tokens):
        return ex.Pyramid(Loud(tokens, decay=0.5))

    result = choose(policies=[sloped, Greedy()])
    assert result.best == sloped(20)
    assert result.left_out == {"Greedy": "it grew to 17.9 kB as it ran"}


def test_a_list_a_folder_a_file_and_the_command_give_one_result(model_folder, tmp_path, capsys):
    (folder := tmp_path / "texts").mkdir()
    for number, (text, encoding) in enumerate(
        zip(PASSAGES, ["utf-8", "utf-16", "utf-8-sig"], strict=True)
    ):
        (folder / f"{number}.txt").write_text(text, encoding, newline="\r\n")
    (folder / ".DS_Store").write_bytes(bytes(99))
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"text": x}) for x in PASSAGES))
    options = {"policies": [ex.Sink], "bits": [], "max_tokens": 200}
    first, *others = (
        ex.choose(tiny.speaker(), texts, 0.048, **options)
        for texts in (PASSAGES, folder, str(tmp_path / "rows.jsonl"), sorted(folder.glob("*.txt")))
    )
    for other in others:
        pd.testing.assert_frame_equal(other.to_frame(), first.to_frame())
    flags = f"--budget-mb 0.048 --policies Sink --bits --max-tokens 200 --csv {tmp_path}/a.csv"
    assert main(["choose", str(folder), "--model", str(model_folder), *flags.split()]) == 0
    assert first.summary in capsys.readouterr().out
    assert pd.read_csv(tmp_path / "a.csv")["recall"].tolist() == first.to_frame()["recall"].tolist()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"texts": []}, "holds no text"),
        ({"texts": ["Two words"]}, r"texts\[0\] is too short"),
        ({"texts": [{"body": "x"}]}, r"""needs a "text", .*; it has \['body'\]"""),
        ({"texts": [{"text": "x", "answer": "y"}]}, 'needs a "question" too'),
        ({"budget_mb": "200"}, "budget_mb must be a number"),
        ({"budget_mb": 1e-4}, r"^the least budget .* is 0.000256 MB, for Sink\(0, 1\)"),
        ({"budget_mb": 1e308}, "budget_mb must be a number from 1e-06 to 1000000000"),
        ({"policies": {1: ex.Sink}}, "each key of policies must be a name"),
        ({"policies": {"Dense": ex.Sink}}, "the name 'Dense', which is another policy's label"),
        ({"policies": [ex.H2O(4, 4)], "bits": None, "engine": "vllm"}, "any budget: vLLM cannot"),
        ({"policies": ["Sink"]}, "policies must be a list of policy classes"),
        ({"bits": 8}, "bits must be a list"),
        ({"formats": ["q3"]}, "each of formats must be one of"),
        ({"formats": ["q8_0"], "engine": "vllm"}, "vLLM has no format q8_0; it has fp8_e4m3"),
        ({"kv_dtype": "float32", "engine": "vllm"}, "vLLM holds half precision"),
        ({"reply_tokens": 9}, "reply_tokens applies only where a reply is written"),
        ({"template_options": {"enable_thinking": False}}, "no chat template with the option"),
        ({"kv_dtype": "fp8"}, "kv_dtype must be one of"),
        ({"engine": "ollama"}, "engine must be one of"),
        ({"engine": "vllm"}, "^the least budget .* for Dense.*vLLM can only keep everything"),
        ({"by": "answers"}, "no question has answers"),
        ({"texts": ["word " * 3000], "max_tokens": 2500}, "trained length of 2,048"),
    ],
)
def test_bad_input_is_refused_before_any_work(changes, words):
    given = {"texts": PASSAGES, "budget_mb": 0.01, "policies": [ex.Sink], "bits": []} | changes
    with pytest.raises(ValueError, match=words):
        ex.choose(tiny.speaker(), **given, progress=pytest.fail)
