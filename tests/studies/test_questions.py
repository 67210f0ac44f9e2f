"""One context and many questions in `choose`, against streams that are fed by hand."""

import csv
import json
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import torch

import explorer as ex
from explorer.studies.given import given_texts
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
TEMPLATE = "{% for message in messages %}[user]{{ message.content }}{% endfor %}[reply]"
CONTEXTS = [ex.sample_text()[at : at + 70].strip() for at in (100, 900, 2000)]
QUESTIONS = ["Who?", "Where was it?", "Why?"]
ROWS = [{"context": context, "questions": QUESTIONS} for context in CONTEXTS]
POLICIES = [ex.SnapKV(20, 4), ex.KVzip(20), ex.H2O(10, 10), ex.Sink(2, 18)]
REPLY = 6


def model():
    return tiny.speller(template=TEMPLATE)


def choose(rows=ROWS, policies=POLICIES, **options):
    return ex.choose(model(), rows, 1, policies=policies, race=False, reply_tokens=REPLY, **options)


def prompt(context, question):
    return f"[user]{context}\n\n", f"Question: {question}\nShort answer:[reply]"


def divergences(policy, context, question, cut):
    """Of each token of Dense's reply."""
    first, second = prompt(context, question)
    if cut == "question":
        first, second = first + second[:-1], second[-1]
    dense, ours = (tiny.run(model(), each, first, second) for each in (ex.Dense(), policy))
    found = []
    for _ in range(REPLY):
        theirs, own = (torch.tensor(each.logits).log_softmax(0) for each in (dense, ours))
        found.append(float(theirs.exp() @ (theirs - own)))
        [token] = tiny.written(dense, 1)
        ours.feed([token])
        if token == model().tokenizer.eos_token_id:
            break
    return found


@pytest.mark.parametrize("cut", [None, "question"])
def test_divergence_is_that_of_denses_replies_after_the_cut(cut):
    result = choose(cut=cut)
    table = result.to_frame().set_index("policy")
    for policy in POLICIES:
        found = [x for c in CONTEXTS for q in QUESTIONS for x in divergences(policy, c, q, cut)]
        assert table.divergence[policy.label] == pytest.approx(np.mean(found), rel=0.01)
    assert set(table.texts) == {3}
    assert "answers" not in table
    where = "9 questions, the cut fell after the question" if cut else "9 questions on 3 contexts"
    assert where in result.summary


@cache
def answered():
    """Each question's answer is what Dense replies."""
    rows = []
    for context in CONTEXTS:
        first, _ = prompt(context, "")
        stream = tiny.run(model(), ex.Dense(), first)
        replies = stream.ask([prompt(context, question)[1] for question in QUESTIONS], REPLY)
        pairs = zip(QUESTIONS, replies, strict=True)
        rows.append(
            {"context": context, "questions": [{"question": q, "answers": a} for q, a in pairs]}
        )
    return rows


def test_replies_are_those_of_forks_of_one_cut_cache():
    result = choose(answered())
    assert result.to_frame().answers[0] == 1
    replies = result.replies.set_index(["policy", "document"]).reply
    for policy in POLICIES:
        for row, context in enumerate(CONTEXTS):
            stream = tiny.run(model(), policy, prompt(context, "")[0])
            asked = stream.ask([prompt(context, question)[1] for question in QUESTIONS], REPLY)
            for number, [reply] in enumerate(asked, 1):
                name = f"texts[{row}], question {number}"
                assert replies[policy.label, name] == reply.lstrip().partition("\n")[0]


def test_rows_with_the_same_context_share_it_when_asked_to():
    flat = [{"context": row["context"], **x} for row in answered() for x in row["questions"]]
    shared, nested = choose(flat, cut="context"), choose(answered())
    columns = ["policy", "texts", "divergence", "answers", "answers_gap_low", "cache_bytes"]
    assert shared.to_frame()[columns].equals(nested.to_frame()[columns])
    assert "the cut fell after the question" in choose(flat).summary


def test_each_candidate_reads_and_cuts_a_context_once_and_its_questions_share_passes(monkeypatch):
    cuts, passes = [], []

    @dataclass(frozen=True)
    class Counting(ex.Scorer):
        def score(self, view):
            cuts.append(view.layer)
            return view.keys.norm(dim=-1)

    tiny.note_tokens(monkeypatch, model(), passes.append)
    questions = [{"question": f"{number}?", "answer": "yes"} for number in range(10)]
    choose(
        [{"context": CONTEXTS[0], "questions": questions}],
        [Counting(20, when="prompt")],
        by="divergence",
    )
    opening = model().tokenizer(CONTEXTS[0][:20])["input_ids"]
    readings = sum(opening == tokens[6:26] for tokens in passes)
    # A harmful budget is followed by a search for a larger one, which has nothing new to try.
    assert (readings, cuts) == (1, [0, 1])
    assert len(passes) < 40


def test_more_questions_on_the_same_contexts_are_no_more_evidence():
    def with_questions(count):
        questions = [{"question": f"{number}?", "answer": "never"} for number in range(count)]
        rows = [
            {"context": text, "questions": questions}
            for text in CONTEXTS + [x[::-1] for x in CONTEXTS]
        ]
        return choose(rows, [ex.Sink(2, 18)]).to_frame().iloc[1]

    few, many = with_questions(1), with_questions(4)
    assert few.answers_texts == many.answers_texts == 6
    assert many.answers_gap_low == few.answers_gap_low == pytest.approx(np.log(0.025) / 6)


def test_a_budget_holds_a_context_with_its_longest_question_and_reply(monkeypatch):
    monkeypatch.setattr("explorer.studies.choosing.harm.is_serious", lambda *_: False)
    result = ex.choose(model(), ROWS, 0.02, policies=[ex.KVzip], formats=[], reply_tokens=REPLY)
    policy = result.best
    stream = tiny.run(model(), policy, *prompt(CONTEXTS[0], QUESTIONS[1]), [5] * REPLY)
    assert f"KVzipPress(compression_ratio=max(0, 1 - {policy.capacity} / n))" in result.summary
    assert 20_000 - 256 < stream.last.cache_bytes <= 20_000


def test_a_context_that_is_too_long_is_shortened_alike_for_all_its_questions():
    row = {"context": ex.sample_text()[:250], "questions": ["Who?", "And then, where did he go?"]}
    summary = choose([row], POLICIES[:1]).summary
    assert "For 2 of the 2 questions the text had to be shortened" in summary
    assert "2 questions on 1 context" in summary


def test_kvzip_is_left_out_where_the_model_has_no_positions_for_its_repetition():
    texts = [tiny.ids(200, seed) for seed in range(2)]
    kinds = [ex.KVzip, ex.SnapKV]
    result = ex.choose(tiny.speller("gpt2"), texts, 0.02, policies=kinds, formats=[], new_tokens=8)
    assert "repeat the prompt" in result.left_out["KVzip"]


def test_kvzip_is_left_out_if_any_repetition_would_switch_the_rotary_frequencies():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 128}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    options = {"max_position_embeddings": 1024, "original_max_position_embeddings": 128}
    hf_model = tiny.build("phi3", partial_rotary_factor=1.0, rope_parameters=rope, **options)
    switching = ex.wrap(hf_model, model().tokenizer, compile=False)
    texts, kinds = [tiny.ids(300), tiny.ids(120, 1)], [ex.KVzip, ex.SnapKV]
    result = ex.choose(switching, texts, 0.015, policies=kinds, formats=[], new_tokens=8)
    assert "rotary frequencies" in result.left_out["KVzip"]
    with pytest.raises(ValueError, match="repeat the prompt"):
        ex.recall(tiny.speller("gpt2"), [ex.KVzip(9)], lengths=[100, 200], progress=pytest.fail)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "gemma4"])
def test_kvzip_stays_within_its_forecast_and_its_peak_has_the_repetition(family):
    texts, kinds = [tiny.ids(150, seed) for seed in range(2)], [ex.KVzip, ex.SnapKV]
    options = {"policies": kinds, "formats": [], "new_tokens": 20, "race": False}
    result = ex.choose(
        tiny.speller(family),
        texts,
        {"llama": 0.008, "gpt_oss": 0.0041, "gemma4": 0.0053}[family],
        **options,
    )
    assert not result.left_out
    if family == "llama":
        peaks = sorted(result.to_frame().peak_bytes[1:] // 256)
        assert peaks == [129, 129 + len("\n\nRepeat the previous context exactly.\n") + 129]
        assert "KVzip has the model repeat prompts past its trained length" in result.summary


def test_the_budget_has_room_for_a_whole_reply_however_little_of_it_is_scored():
    options = {"policies": [ex.SnapKV], "formats": [], "reply_tokens": 30, "new_tokens": 2}
    best = ex.choose(model(), ROWS[:1], 0.025, **options).best
    assert best.capacity == 25_000 // 256 - len(prompt("", QUESTIONS[1])[1]) - 30


def test_a_template_that_drops_the_question_is_refused():
    deaf = tiny.speller(template="{% for message in messages %}[user]{% endfor %}[reply]")
    with pytest.raises(ValueError, match="leaves out a message"):
        ex.choose(deaf, ROWS, 1)


def test_kvpress_rows_of_ruler_are_cut_before_their_question():
    row = {"context": CONTEXTS[0] + "\n", "question": "Which number?", "task": "niah_single_1"}
    row |= {"answer_prefix": "It is", "answer": ["7"]}
    first, second = f"[user]{CONTEXTS[0]}\n", "Which number?[reply] It is"
    [[expected]] = tiny.run(model(), POLICIES[0], first).ask([second], REPLY)
    replies = choose([row], POLICIES[:1], cut="context").replies
    assert replies.reply.iloc[-1] == expected.strip()


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ROWS, {"cut": "before"}, "cut must be one of 'question', 'context'"),
        (CONTEXTS, {"cut": "context"}, "cut applies only to rows with a question"),
        ([{"input": CONTEXTS[0], "outputs": ["7"]}], {"cut": "context"}, "is all one prompt"),
        ([{"question": "Why?"}], {"cut": "context"}, "is all one prompt"),
        (ROWS, {"by": "answers"}, "no question has answers"),
    ],
)
def test_what_cannot_be_honoured_is_refused(rows, options, message):
    with pytest.raises(ValueError, match=message):
        choose(rows, **options)


def read(rows):
    [text] = given_texts(rows)
    return text.text, [(each.question, each.answers) for each in text.questions]


def test_every_layout_of_several_questions_reads_alike(tmp_path):
    expected = "Some text.", [("Who?", ("wolf", "it")), ("When?", ())]
    objects = [{"question": "Who?", "answers": ["wolf", "it"]}, "When?"]
    turns = [{"input": "Who?", "answer": ["wolf", "it"], "options": None}, {"Input": "When?"}]
    beside = {"questions": ["Who?", "When?"], "answers": [["wolf", "it"], None]}
    for fields in {"questions": objects}, {"multi_turns": np.array(turns)}, beside:
        assert read([{"context": "Some text.", **fields}]) == expected
    assert read([{"context": "Some text.", "questions": 3}]) == ("Some text.", [])
    assert read([{"input": "Some text.", "multi_turns": turns}]) == expected
    for spell in json.dumps, repr:
        with (tmp_path / "rows.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["context", "questions"], ["Some text.", spell(objects)]])
        assert read(tmp_path / "rows.csv") == expected


def test_scbenchs_options_become_letters():
    turn = {"input": "Who?", "answer": "bear", "options": ["wolf", "bear"], "id": 3}
    [text] = given_texts([{"context": "Some text.", "multi_turns": [turn]}])
    assert read([text])[1] == [("Who?\n(A) wolf\n(B) bear", ("B",))]
    assert text.unused == ("multi_turns.id",)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"context": ""}, 'needs a "context" too'),
        ({"question": "Why?"}, 'both "questions" and "question"'),
        ({"questions": "Who? When?"}, 'needs a list as its "questions"'),
        ({"questions": ["Who?", " "]}, "question 2 is empty"),
        ({"questions": [{"q": "Who?"}]}, 'needs its words under "question"'),
        ({"answers": ["wolf"]}, "one for each question"),
        ({"questions": [{"question": "Who?", "passage": "Long " * 30}]}, '"questions.passage"'),
    ],
)
def test_a_row_that_is_unclear_is_refused_with_the_cause(fields, message):
    with pytest.raises(ValueError, match=message):
        list(given_texts([{"context": "Some text.", "questions": ["Who?", "When?"]} | fields]))
