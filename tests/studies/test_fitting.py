"""`choose(…, fit=True)`."""

import pandas as pd
import pytest

import explorer as ex
from explorer.cli import main
from tests import tiny

TEXTS = [tiny.ids(60 - seed, seed) for seed in range(5)]
BUDGET = 0.0025  # 10 tokens of the tiny Llama, or 40 in 8 bits


def test_it_equals_fitting_on_some_texts_and_choosing_on_the_others():
    shares, options = [], {"bits": [8], "race": False}
    copies = [text[:-1] for text in TEXTS]
    result = ex.choose(
        tiny.model(),
        TEXTS + copies,
        BUDGET,
        policies=[ex.H2O],
        fit=True,
        progress=shares.append,
        **options,
    )
    assert set(result.by_text["document"]) == {"texts[0]", "texts[2]", "texts[4]"}
    budgets = ex.head_budgets(tiny.model(), TEXTS[1::2])
    by_hand = ex.choose(
        tiny.model(), TEXTS[::2], BUDGET, policies=[ex.H2O, budgets.policy], **options
    )
    assert result.policies == by_hand.policies
    pd.testing.assert_frame_equal(result.to_frame(), by_hand.to_frame())

    table = result.to_frame().set_index("policy")
    fitted = {x: y for x, y in result.policies.items() if isinstance(y.unwrapped, ex.PerHead)}
    assert {type(policy) for policy in fitted.values()} == {ex.PerHead, ex.Quantized}
    for label, policy in fitted.items():
        held = max(step.cache_bytes for step in tiny.run(tiny.model(), policy, TEXTS[0]).trace)
        assert 0.8 * BUDGET * 1e6 < held == table["cache_bytes"][label] <= BUDGET * 1e6
    assert any(len({*sum(x.unwrapped.capacities, ())}) > 1 for x in fitted.values())
    assert "fitted to 2 texts, and all candidates are judged only on the other 3" in result.summary
    assert "No serving engine runs such a policy; the drop-in model does." in result.summary
    assert shares == sorted(shares) and shares[-1] == 1


def test_prompts_without_replies_are_fitted_on_denses_by_the_command(
    model_folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    prompts = [ex.sample_text()[at : at + 150] for at in (0, 500)]
    rows = pd.DataFrame({"messages": [[{"role": "user", "content": x}] for x in prompts]})
    rows.to_json("log.jsonl", orient="records", lines=True)
    command = "choose log.jsonl --budget-mb 0.015 --fit --policies dense --bits --reply-tokens 6"
    assert main([*command.split(), "--save-best", "best.json", "--model", str(model_folder)]) == 0
    assert "fitted to 1 text, and all candidates are judged" in capsys.readouterr().out
    assert isinstance(ex.open_policy("best.json").unwrapped, ex.PerHead)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"texts": [TEXTS[0], TEXTS[0][:-1]]}, "two texts that are not near-copies"),
        ({"engine": "vLLM"}, "vLLM cannot give each head its own capacity"),
        ({"fit": "yes"}, "fit must be one of"),
    ],
)
def test_what_cannot_be_fitted_is_refused_before_any_work(changes, words):
    with pytest.raises(ValueError, match=words):
        given = {"texts": TEXTS, "budget_mb": BUDGET, "fit": True} | changes
        ex.choose(tiny.model(), **given, progress=pytest.fail)


def chats(systems, starts, roles=("user", "assistant")):
    def turns(at):
        texts = (ex.sample_text()[at + 80 * n :][:80] for n in range(2))
        return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]

    pairs = zip(systems, starts, strict=True)
    return [{"messages": [{"role": "system", "content": x}, *turns(at)]} for x, at in pairs]


def fit_and_choose(model, texts, **options):
    return ex.choose(model, texts, 0.01, policies=[ex.Sink], formats=[], fit=True, **options)


@pytest.mark.parametrize("roles", [("user", "assistant"), ("user",)])
def test_chats_that_differ_only_in_their_system_prompts_cannot_be_split(roles):
    rows = chats([f"Today is day {day}." for day in range(4)], [0] * 4, roles)
    with pytest.raises(ValueError, match="also occurs in the text that is fitted to"):
        fit_and_choose(tiny.speaker(), rows, progress=pytest.fail)


def test_chats_that_share_only_a_system_prompt_are_split():
    rows = chats([ex.sample_text()[1000:1200]] * 2, [0, 300])
    assert "fitted to 1 text, and all" in fit_and_choose(tiny.speaker(), rows).summary


def test_no_passage_is_judged_on_words_that_the_fit_has_read():
    ids = tiny.ids(90)
    passages = [ids[10 * n : 40 + 9 * n] for n in range(4)]
    result = fit_and_choose(tiny.model(), passages, race=False)
    # The fit reads tokens 10 to 48, and only the last passage is scored wholly beyond them.
    assert set(result.by_text["document"]) == {"texts[3]"}
    assert "leaves out 2 texts whose scored words the fit has read" in result.summary
