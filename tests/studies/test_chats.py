"""Chat logs, questions and benchmarks' rows, as people have them."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch

import explorer as ex
from explorer.cli import main
from explorer.studies import facts
from explorer.studies.choosing import formulas
from explorer.studies.choosing.marking import marked
from explorer.studies.given import given_texts
from explorer.studies.texts import tokenized
from tests import tiny

STORY, ESSAY = (" ".join(ex.sample_text(name).split()) for name in ("story", "essay"))
SYSTEM = "You keep the tide tables of a small harbour, and you answer briefly."
QUESTION = {"text": STORY[:300], "question": "What colour is the door?"}
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] | trim }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% else %}<think>{% endif %}{% endif %}"
)


def chat(number, system=SYSTEM):
    said = [
        (STORY, ESSAY)[turn % 2][600 * number + 150 * turn :][:140].strip() for turn in range(4)
    ]
    turns = [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(said)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def choose(texts, model=None, budget=0.012, **options):
    options = {"policies": [ex.Sink], "formats": []} | options
    return ex.choose(model or tiny.speaker(), texts, budget, **options)


def thinker():
    tokenizer = copy.deepcopy(tiny.speaker().tokenizer)
    tokenizer.chat_template = THINKING
    return ex.wrap(tiny.speaker().hf_model, tokenizer, compile=False)


def reply_losses(messages):
    """Stock's losses on the replies' tokens, which are found by tokenizing what comes before."""
    tokenizer, places = tiny.speaker().tokenizer, []
    ids = tokenizer.apply_chat_template(messages)["input_ids"]
    for at in (n for n, each in enumerate(messages) if each["role"] == "assistant"):
        start = len(
            tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True)["input_ids"]
        )
        places += range(start, start + len(tokenizer(messages[at]["content"])["input_ids"]))
    with torch.inference_mode():
        logs = tiny.speaker().hf_model(torch.tensor([ids])).logits[0].log_softmax(-1)
    return {at: -float(logs[at - 1, ids[at]]) for at in places}


def test_the_replies_of_a_chat_are_scored_in_the_models_template():
    chats = [chat(0), chat(1)]
    rows, losses = [{"messages": x} for x in chats], [reply_losses(x) for x in chats]
    every = [loss for own in losses for loss in own.values()]
    result = choose(rows)
    assert result.to_frame()["perplexity"][0] == pytest.approx(np.exp(np.mean(every)), rel=1e-3)
    assert f"on {len(every)} tokens of 2 texts" in result.summary
    late = np.exp(np.mean([loss for own in losses for at, loss in own.items() if at > 91]))
    assert ex.sweep(tiny.speaker(), rows, [1], [89]).dense_perplexity == pytest.approx(
        late, rel=1e-3
    )
    compared = ex.compare(tiny.speaker(), rows, [ex.Dense(), ex.Sink(1, 89)]).to_frame()
    assert compared["perplexity"][0] == pytest.approx(late, rel=1e-3)


def test_every_layout_of_a_chat_reads_alike():
    system, user, reply = (each["content"] for each in chat(0)[:3])
    parts = [
        {"role": "developer", "content": system},
        {"role": "user", "content": [{"type": "text", "text": user}]},
    ]
    turns = [{"from": "human", "value": user}, {"from": "gpt", "value": reply}]
    rows = [
        {"messages": chat(0)[:3]},
        {
            "Messages": [
                *parts,
                {"role": "assistant", "content": reply},
            ]
        },
        {"conversations": [{"from": "system", "value": system}, *turns]},
        {"system": system, "conversations": turns},
        {"system": system, "instruction": user, "input": "", "output": reply},
    ]
    first, *others = tokenized(tiny.speaker(), given_texts(rows), None)
    assert tiny.speaker().tokenizer.decode(np.take(first.ids, first.replies)) == reply
    for other in others:
        assert (other.ids, other.system, other.replies.tolist()) == (
            first.ids,
            first.system,
            first.replies.tolist(),
        )


@pytest.mark.parametrize("reply", ["a", "assistant", "🦆 鴨", "<think>Hm.</think> Yes"])
def test_a_reply_is_found_whatever_it_says(reply):
    model, turns = (
        thinker(),
        [{"role": "user", "content": reply}, {"role": "assistant", "content": reply}],
    )
    [read] = tokenized(model, given_texts([{"messages": turns}]), None)
    before = model.tokenizer.decode(read.ids[: read.replies[0]])
    assert before.endswith("<|im_start|>assistant\n<think></think>")  # the prompt's, closed
    assert model.tokenizer.decode(np.take(read.ids, read.replies)) == reply.split("</think> ")[-1]


def test_candidates_that_pin_the_system_prompt_are_tried_too():
    opening = tiny.speaker().tokenizer(f"<|im_start|>system\n{SYSTEM}<|im_end|>\n")["input_ids"]
    pinned = ex.Pinned(ex.Sink(4, 42 - len(opening) + 4), range(len(opening)))
    with_system, without = (choose([{"messages": chat(0, x)}]) for x in (SYSTEM, ""))
    assert set(with_system.policies) == {"Dense", "Sink(4, 42)", pinned.label}
    assert set(without.policies) == {"Dense", "Sink(4, 42)"}


def test_a_log_that_repeats_a_growing_chat_is_one_text_but_a_system_prompt_joins_none():
    long = ESSAY[-1500:]
    rows = [
        {"messages": chat(0, long)[:3]},
        {"messages": chat(0, long)},
        {"messages": chat(1, long)},
    ]
    assert "which leaves 2 of 3" in choose(rows, budget=0.05).summary


def test_chats_that_differ_only_in_their_system_prompts_documents_are_all_run():
    rows = [{"messages": chat(0, ESSAY[400 * n :][:400].strip())[:3]} for n in (*range(10), 9)]
    assert "which leaves 10 of 11" in choose(rows, new_tokens=4).summary


def test_a_last_turn_that_has_no_reply_gets_denses():
    model, messages = tiny.speaker(), chat(0)[:4]
    prompt = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    ids = model.hf_model.generate(torch.tensor([prompt]), max_new_tokens=9, do_sample=False)[0]
    written = tiny.run(model, ex.Dense(), ids.tolist()).nll[-9:]
    for options, losses in (
        ({"reply_tokens": 9}, [*reply_losses(messages).values(), *written]),
        ({"reply_tokens": 9, "new_tokens": 3}, written[:3]),
    ):
        table = choose([{"messages": messages}], **options).to_frame()
        assert table["perplexity"][0] == pytest.approx(np.exp(np.mean(losses)), rel=2e-3)


def test_periodic_policies_are_judged_on_a_long_reply_that_dense_writes():
    model, messages = tiny.speaker(), chat(0, "")[:1]
    options = {"policies": [ex.RKV, ex.TriAttention], "reply_tokens": 70, "budget": 0.02}
    result = choose([{"messages": messages}], **options)
    prompt = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    ids = model.hf_model.generate(torch.tensor([prompt]), max_new_tokens=70, do_sample=False)[
        0
    ].tolist()
    assert len(result.policies) == 3
    for label, row in result.to_frame().set_index("policy").iterrows():
        losses = tiny.run(model, result.policies[label], ids).nll[-70:]
        assert row["perplexity"] == pytest.approx(np.exp(losses.mean()), rel=2e-3)


def test_a_chat_that_cannot_be_read_is_refused_with_the_reason():
    bare = copy.deepcopy(tiny.speaker().tokenizer)
    bare.chat_template = None
    with pytest.raises(ValueError, match="has no chat template"):
        choose([{"messages": chat(0)}], ex.wrap(tiny.speaker().hf_model, bare, compile=False))
    with pytest.raises(ValueError, match="message 1 holds something other than text"):
        choose([{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}])
    with pytest.raises(ValueError, match="none that begins within max_tokens"):
        choose([{"messages": chat(0)}], max_tokens=20)


@pytest.mark.parametrize("awaits_reply", [False, True])
def test_a_text_that_is_in_a_template_keeps_its_role_tokens(awaits_reply, monkeypatch):
    model, messages = tiny.speaker(), chat(0) + chat(1, "")
    prompts = tiny.script(monkeypatch, model.tokenizer, "Green")
    text = model.tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=awaits_reply
    )
    choose([{"text": text, "question": "Why?", "answer": "green"}])
    asked = [*messages, {"role": "user", "content": "Question: Why?\nShort answer:"}]
    assert prompts[0] == model.tokenizer.apply_chat_template(
        asked, tokenize=False, add_generation_prompt=True
    )
    ids = model.tokenizer(text)["input_ids"]
    for number in range(5):
        trial, _ = facts.quiz(model.vocabulary, ids, number)
        before, after = (model.tokenizer.decode(x[: trial.prompt]) for x in (ids, trial.ids))
        for role in ("<|im_start|>user\n", "<|im_start|>assistant\n", "<|im_end|>\n"):
            assert after.count(role) == before.count(role) > 1


CHOICES = {
    f"choice_{x}": word for x, word in zip("ABCD", ["red", "green", "blue", "grey"], strict=True)
}
RULER = {
    "input": STORY[:300] + " Which numbers?",
    "outputs": ["1234", "5678"],
    "answer_prefix": " They are",
}
RULER_QA = {
    "input": f"Answer the question based on the given documents. {STORY[:300]} Question: Where?",
    "outputs": ["France", "Normandy", "Gaul"],
    "answer_prefix": " Answer:",
}
HARMONY = (
    "<|channel|>analysis<|message|>Red?<|end|><|start|>assistant<|channel|>final<|message|>Green"
)


@pytest.mark.parametrize(
    ("row", "reply", "score"),
    [
        (QUESTION | {"answers": ["green"]}, "<think>\nRed?\nNo.\n</think>\n\nGreen.", 1),
        (QUESTION | {"answers": ["green"]}, HARMONY, 1),
        (QUESTION | {"answers": ["绿色"]}, "绿色。", 1),
        (QUESTION | {"answers": ["绿色"]}, "是红色", 0.4),
        ({"problem": "What is 6 times 7?", "answer": 42}, "Let me see.\nIt is \\boxed{42}.", 1),
        ({"problem": "Sine?", "answer": r"\frac{\sqrt3}{2}"}, r"\boxed{\dfrac{\sqrt3 }{2}}", 1),
        ({"problem": "Sine?", "answer": r"\frac{1}{23}"}, r"\boxed{\frac{12}{3}}", 0),
        ({"problem": "Sum?", "answer": 5}, r"\boxed{-5}", 0),
        ({"problem": "Sum?", "answer": 15}, "1.5", 0),
        ({"problem": "Sum?", "answer": -5}, "Let me see.\nIt is -5.", 1),
        ({"question": "Eggs?", "answer": "9 * 2 = <<9*2=18>>18\n#### 18"}, r"\boxed{18}", 1),
        ({"question": "Eggs?", "answer": "9 * 2 = <<9*2=18>>18\n#### 18"}, r"\boxed{9}", 0),
        ({"problem": "Sum?", "answer": "025"}, r"\boxed{25}", 1),
        ({"problem": "Where?", "answer": "(3, 4)"}, "Solve both.\nSo it is $(3,4)$.", 1),
        ({"problem": "Where?", "answer": "(3, 4)"}, "Solve both.\nSo it is $(4,3)$.", 0),
        ({"problem": "Which?", "answer": "x^2+1"}, "Expand.\nWe get $1 + x^2$.", 1),
        ({"problem": "Sum?", "answer": 27.0}, r"\boxed{27}", 1),
        (QUESTION | {"answer": 27.0}, "27", 1),
        ({"problem": "Who?", "answer": "New York"}, r"\boxed{\text{new york}}", 1),
        ({"problem": "Who?", "answer": "team"}, r"\boxed{meat}", 0),
        (QUESTION | {"answer": "A"}, "A.", 1),
        (RULER, " 1234,\nand 5678.", 1),
        (RULER, " 91234", 0.5),
        (RULER_QA, " In France.", 1),
        (RULER_QA, " In Spain.", 0),
        (QUESTION | CHOICES | {"answer": "B"}, "A door.\nThe correct answer is **(B)**", 1),
        (QUESTION | CHOICES | {"answer": "B"}, "B is wrong. The correct answer is C", 0),
    ],
)
def test_answers_are_marked_as_their_kind_of_row_asks(row, reply, score, monkeypatch):
    prompts = tiny.script(monkeypatch, tiny.speaker().tokenizer, reply)
    most = 80 if reply == HARMONY else None  # this tokenizer spells its marks out
    assert choose([row], reply_tokens=most).replies["score"].tolist() == pytest.approx([score] * 2)
    assert ("(C) blue" in prompts[-1]) == ("choice_C" in row)
    assert prompts[-1].endswith("assistant\n" + row.get("answer_prefix", ""))


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("2020-05-03", r"\boxed{2020-05-03}", r"\boxed{2020-03-05}"),
        ("1914-1918", r"\boxed{1914–1918}", r"\boxed{1941-1945}"),
        ("555-1234", r"\boxed{\text{555-1234}}", r"\boxed{556-1235}"),
        ("3/4/2020", "3/4/2020.", "6/8/2020"),
        ("3/4", "0.75", "4/3"),
        ("18", "20\nNo wait, the answer is 18", "18\nNo wait, the answer is 20"),
        ("18", "She has 18 eggs.", "She has 18 eggs.\nShe sells 9, so the answer is 9."),
        ("St. Paul (Minnesota)", r"\boxed{\text{St. Paul (Minnesota)}}", r"\boxed{\text{Paul}}"),
        ("3 meters", r"\boxed{3}", r"\boxed{3 \text{ dogs}}"),
        ("sin(x)-1", r"\boxed{sin(x) - 1}", r"\boxed{sin(x-1)}"),
    ],
)
def test_only_numbers_and_formulas_are_worked_out(answer, right, wrong):
    [given] = given_texts([{"question": "Which?", "answer": answer}])
    assert [marked(reply, given)[1] for reply in (right, wrong)] == [1, 0]


def test_a_question_with_an_answer_prefix_is_rulers_only_by_its_task_or_wording():
    row = {"context": "A sky.", "question": "Red?", "answer_prefix": "So:", "answer": ["no", "nay"]}
    words = {"context": "Below is a numbered list of words. 1. no 2. nay"}
    plain, *rulers = given_texts([row, row | {"task": "vt"}, row | words])
    assert [marked(reply, plain)[1] for reply in ("Yes, as I know.", "Nay.")] == [0, 1]
    assert [marked("Yes, as I know.", each)[1] for each in rulers] == [0.5, 0.5]


def test_a_formula_that_cannot_be_worked_out_is_wrong_and_harms_no_other(monkeypatch):
    with monkeypatch.context() as patch, ThreadPoolExecutor() as thread:
        patch.setattr(formulas, "SECONDS", 0.5)
        assert not thread.submit(formulas.is_right, r"\boxed{9^{9^{9^9}}}", "5").result()
    assert formulas.is_right(r"\boxed{9^{1/2}}", "3")


def test_kvpresss_layout_of_ruler_gives_the_prompt_of_rulers_own(monkeypatch):
    prompts = tiny.script(monkeypatch, tiny.speaker().tokenizer, " 1234")
    theirs = {
        "context": STORY[:300] + " ",
        "question": "Which numbers? ",
        "answer_prefix": "They are",
        "answer": RULER["outputs"],
    }
    rows = [RULER, theirs | {"task": "niah_multivalue"}, theirs | {"task": "qa_1"}]
    assert [choose([row]).replies["score"][0] for row in rows] == [0.5, 0.5, 1]
    assert len(set(prompts)) == 1


def test_rulers_rows_share_their_filler_and_keep_their_request(monkeypatch):
    prompts = tiny.script(monkeypatch, tiny.speaker().tokenizer, "7")
    rows = [
        {"input": f"{STORY[:900]} The key is {n}. What is it?", "outputs": [str(n)]} for n in (7, 8)
    ]
    result = choose(rows, max_tokens=100, reply_tokens=500)
    assert result.to_frame()[["texts", "answers"]].to_numpy().tolist() == [[2, 0.5]] * 2
    assert all("What is it?<|im_end|>" in each and len(each) < 700 for each in prompts)


def test_a_needle_is_asked_for_at_every_depth(monkeypatch):
    prompts = tiny.script(monkeypatch, tiny.speaker().tokenizer, "7")
    texts = [f"{STORY[:at]} The key is 7. {STORY[at:700]}" for at in (100, 500)]
    rows = [{"text": x, "question": "The key?", "answer": 7} for x in (*texts, texts[0] + " ")]
    assert "leaves 1 of 3" in choose(rows).summary
    assert len(set(prompts)) == 2


def test_a_thought_gets_room_and_one_that_is_cut_off_is_reported(monkeypatch):
    model, rows = thinker(), [QUESTION | {"answer": "green"}]
    prompts = tiny.script(monkeypatch, model.tokenizer, "Hm,\n" * 20 + "</think>Green")
    assert choose(rows, model).replies["score"].tolist() == [1, 1]
    result = choose(rows, model, reply_tokens=20)
    assert result.replies[["score", "cut_off"]].to_numpy().tolist() == [[0, True]] * 2
    assert "2 of the 2 replies were cut off while the model was thinking" in result.summary
    choose(rows, model, template_options={"enable_thinking": False})
    assert prompts[0].endswith("\n<think>") and prompts[-1].endswith("<think></think>")


def test_longbench_sets_thoughts_apart_too(model_folder, tmp_path, monkeypatch, capsys):
    row = {"context": "A door.", "input": "Its colour?", "answers": ["green"], "length": 3}
    (tmp_path / "hotpotqa.jsonl").write_text(json.dumps(row))
    tiny.script(monkeypatch, tiny.speaker().tokenizer, "<think>It may be red.</think>Green")
    command = [
        "longbench",
        str(tmp_path / "hotpotqa.jsonl"),
        "--model",
        str(model_folder),
        "--own-prompts",
    ]
    assert main([*command, "--out", str(tmp_path / "a")]) == 0
    assert "100.00" in capsys.readouterr().out
    assert main([*command, "--out", str(tmp_path / "b"), "--reply-tokens", "5"]) == 0
    assert "0.00  (thoughts cut off: 1)" in capsys.readouterr().out
    (tmp_path / "hotpotqa.jsonl").write_text(
        json.dumps(row | {"pred": "analysisRed?assistantfinalGreen"})
    )
    assert main(["score", str(tmp_path)]) == 0
    assert "100.00" in capsys.readouterr().out


def test_near_copies_are_one_text():
    text = STORY[:900]
    copies = [text, text + ".", text + "\n", f" {text}", text.replace(". ", ".  ")]
    one, five = choose([text]), choose(copies)
    pd.testing.assert_frame_equal(five.to_frame(), one.to_frame())
    assert "one text is too few" in five.summary and "leaves 1 of 5" in five.summary


def test_texts_from_which_nothing_is_evicted_are_no_evidence():
    short = [ESSAY[at : at + 120] for at in range(0, 1600, 200)]
    alone, mixed = choose([STORY[:900]]), choose([STORY[:900], *short])
    pd.testing.assert_frame_equal(mixed.to_frame(), alone.to_frame())
    assert "Only 1 of the 9 texts tested the cache" in mixed.summary
    assert "too thin: one text" in mixed.summary
    both = choose([STORY[:900], *short], budget=[0.004, 0.012])
    assert "It evicted from only 1 of the 9 texts, which is too thin" in both.summary
