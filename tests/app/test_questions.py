"""Rows with several questions, from Open file to Choose's verdict."""

import json

import pandas as pd

import explorer as ex
from tests import tiny

CONTEXTS = [ex.sample_text()[at : at + 70].strip() for at in (100, 900)]
ROWS = [{"context": context, "questions": ["Who?", "Why?"]} for context in CONTEXTS]
TURNS = [{"input": "Who?", "answer": "Maren"}, {"input": "Why?", "answer": "tides"}]
SCBENCH = [{"context": context, "multi_turns": TURNS} for context in CONTEXTS]
CUT = "cut of rows"


def as_lines(rows):
    return "\n".join(map(json.dumps, rows)).encode()


def test_each_kind_of_file_is_listed_with_its_questions_and_read_as_its_contexts(view):
    view.use("Tab", "Studies")
    assert CUT not in view.controls()
    for number, rows in enumerate([ROWS, SCBENCH]):
        files = {
            f"{number}.jsonl": as_lines(rows),
            f"{number}.csv": pd.DataFrame(rows).to_csv().encode(),
            f"{number}.parquet": pd.DataFrame(rows).to_parquet(),
        }
        for name, data in files.items():
            label = view.upload(name, data).control(name)["label"]
            assert label == f"{name} (2 contexts, 4 questions)"
            assert view.use("Context", "2").rest().explorer.trace.text == CONTEXTS[1]


def test_choose_cuts_where_the_form_says_and_answers_in_its_words(show):
    view = show(model=tiny.speller(), text=CONTEXTS[0])

    def verdict():
        assert not view.use("Run study").error
        return view.parts["study"]["summary"]

    view.use("Tab", "Studies")
    view.upload("faq.jsonl", as_lines(ROWS))
    view.do("use", "formats.q8_0", False).use("Your text", False)
    view.do("use", "policies.Window", False).do("use", "policies.H2O", False)
    assert "4 questions on 2 contexts, the cut fell after the context" in verdict()
    view.use("Cut a prompt", "after the question")
    assert "share, set “Cut a prompt” to “before the question”." in verdict()

    view.upload(
        "bare.jsonl", as_lines([{"question": "Why is the sea so salty, and why is it blue?"}])
    )
    error = view.use("Cut a prompt", "before the question").use("Run study").error
    assert error.startswith("“Cut a prompt” before the question needs rows with")
    view.use("faq.jsonl", False)
    assert CUT not in view.controls()
    assert "cut fell" not in verdict()
