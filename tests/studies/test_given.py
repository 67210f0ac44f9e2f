"""One rule for what a study takes as its text."""

import bz2
import gzip
import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import explorer as ex
from explorer.rows import as_text
from explorer.studies.given import from_upload, given_texts
from tests import tiny

TEXT = ex.sample_text()[:330]
STUDIES = {
    "compare": partial(ex.compare, policies=[ex.Sink(1, 9)]),
    "eviction_cost": partial(ex.eviction_cost, policy=ex.Sink(1, 9)),
    "sweep": partial(ex.sweep, sinks=[1], windows=[9]),
    "sink_profile": partial(ex.sink_profile, policy=ex.Sink(1, 9)),
    "recall": lambda model, text, **options: ex.recall(
        model, [ex.Sink(1, 9)], [16], haystack=text, trials=1, **options
    ),
    "choose": partial(ex.choose, budget_mb=0.01, policies=[ex.Sink(1, 9)]),
}


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_every_study_reads_a_path_and_refuses_a_mistyped_one(study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.txt").write_text(TEXT, "utf-16")
    expected, *others = (
        study(tiny.speaker(), text).to_frame().drop(columns="ms_per_token", errors="ignore")
        for text in (TEXT, "mine.txt", Path("mine.txt"))
    )
    for other in others:
        pd.testing.assert_frame_equal(other, expected)
    for typo in ("mien.txt", Path("mien.txt"), ["mine.txt", "mien.txt"]):
        with pytest.raises(ValueError, match=r"there is no file or folder 'mien\.txt'"):
            study(tiny.speaker(), typo, progress=pytest.fail)


@pytest.mark.parametrize(
    "path",
    ["txets", "data/txets/", "mine.txxt", "My Notes.TXT", "~/My Texts", r"C:\My Texts", "été.md"],
)
def test_a_string_shaped_like_a_path_is_studied_only_as_a_row(path):
    with pytest.raises(ValueError, match="there is no file or folder"):
        list(given_texts(path))
    assert [each.text for each in given_texts([{"text": path}])] == [path]


@pytest.mark.parametrize(
    "text",
    ["Use and/or here.", "// a comment", "x = a.b", "See\nmine.txt", "今天天气很好", "ab" * 99],
)
def test_other_strings_are_texts(text):
    assert [each.text for each in given_texts(text)] == [text]


def test_a_study_of_one_text_refuses_several(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(TEXT)
    with pytest.raises(ValueError, match=r"text must be one text, but .*a is followed by .*b"):
        ex.eviction_cost(tiny.speaker(), tmp_path)


ROW = {
    "text": 'A "door", of oak;\nit is green.',
    "question": "Its colour?",
    "answers": ["green", "vert"],
}
SQUAD = {"text": ROW["answers"], "answer_start": [24, 24]}
CELLS = '"A ""door"", of oak;\nit is green."', "Its colour?", "\"['green', 'vert']\""


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.csv", "Text,Question,Answers\r\n" + ",".join(CELLS)),
        ("rows.CSV", "\ufefftext;question;answers\n" + ";".join(CELLS) + "\n;;\n"),
        ("typed.csv", "sep=;\ntext; question; answers\n" + "; ".join(CELLS)),
        ("rows.tsv", "text\tquery\ttarget\n" + "\t".join(CELLS)),
        ("pandas.csv", pd.DataFrame([ROW]).to_csv()),
        ("title.csv", "Our questions, 2031\n\ntext;question;answers\n" + ";".join(CELLS)),
        ("keyed.csv", "Text, question and answers\ntext;question;answers\n" + ";".join(CELLS)),
        ("tuple.csv", pd.DataFrame([ROW | {"answers": ("green", "vert")}]).to_csv()),
        ("fenced.csv", "```csv\ntext,question,answers\n" + ",".join(CELLS) + "\n```\n"),
        ("fenced.json", f"```json\n{json.dumps([ROW], indent=2)}\n```\n"),
        ("squad.csv", pd.DataFrame([ROW | {"answers": SQUAD}]).to_csv()),
        ("squad.jsonl", json.dumps(ROW | {"answers": SQUAD})),
        ("rows.parquet", pd.DataFrame([ROW | {"answers": SQUAD}]).to_parquet()),
        ("rows.jsonl.gz", gzip.compress(json.dumps(ROW).encode())),
        ("rows.csv.bz2", bz2.compress(pd.DataFrame([ROW]).to_csv().encode())),
        *((name, json.dumps(ROW) + "\n") for name in ("app.log", "rows.txt", "rows.jsonl.1")),
        ("rows.jsonl.txt", json.dumps({key.title(): value for key, value in ROW.items()})),
        ("one.json", json.dumps(ROW, indent=2)),
        ("list.json", json.dumps([ROW], indent=2)),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_rows_as_people_save_them(name, content, tmp_path):
    data = content.encode() if isinstance(content, str) else content
    (tmp_path / name).write_bytes(data)
    for litter in ("desktop.ini", "Thumbs.db", "~$notes.docx"):
        (tmp_path / litter).write_text("[.ShellClassInfo]")
    for [read] in (given_texts(tmp_path), from_upload(name, as_text(data, name).text)):
        assert (read.text, read.question, list(read.answers), read.unused) == (*ROW.values(), ())


def test_two_tables_that_were_joined_give_the_rows_of_both(tmp_path):
    joined = 'question,answer\nOne?,1\n\ufeff"Answer","Question"\n2,Two?\nanswer,question\n3,Three?'
    (tmp_path / "rows.csv").write_text(joined)
    read = [(each.question, *each.answers) for each in given_texts(tmp_path)]
    assert read == [("One?", "1"), ("Two?", "2"), ("Three?", "3")]


def test_a_second_table_may_have_other_columns(tmp_path):
    lines = ["id,question,answer", "1,One?,a", "qid,question,answer", "2,Two?,b"]
    lines += ["question,answer,source", "Three?,c,wiki", "Which key is it?,text,question"]
    (tmp_path / "rows.csv").write_text("\n".join(lines))
    assert [each.answers for each in given_texts(tmp_path)] == [("a",), ("b",), ("c",), ("text",)]


@pytest.mark.parametrize("texts", [['"Hello," she said.', '"Bye"'], ['"Hello.', "So.", 'Bye"']])
def test_a_tsv_may_leave_its_quotes_bare(texts, tmp_path):
    (tmp_path / "rows.tsv").write_text("text\tid\n" + "".join(f"{x}\t1\n" for x in texts))
    assert [each.text for each in given_texts(tmp_path)] == texts


@pytest.mark.parametrize(
    "first",
    ["Logging began", "[INFO] began", '{"text": "A b",', "a b " * 9000 + '"}'],
    ids=["banner", "bracket", "comma", "cut"],
)
def test_a_log_with_bad_first_and_last_lines_loses_only_those(first, tmp_path):
    log = f"{first}\n" + '{"text": "Un café"}\n' * 3 + '{"text": "Un café'
    (path := tmp_path / "app.log").write_bytes(log.encode()[:-1])
    read = list(given_texts(path))
    assert [each.text for each in read] == ["", *["Un café"] * 3, ""]
    assert read[0].fault.startswith(f"{path}, line 1") and "line 5" in read[-1].fault


def test_prose_that_quotes_an_object_is_prose():
    prose = 'Send this:\n{"text": "A b"}\nThen wait.'
    assert [each.text for each in from_upload("notes.md", prose)] == [prose]


def test_a_log_whose_rows_are_not_ours_says_how_to_mean_prose(tmp_path):
    (tmp_path / "app.log").write_text('{"level": "info"}\n{"level": "debug"}\n')
    with pytest.raises(ValueError, match=r'as prose, give \[\{"text": ex\.read_text'):
        list(given_texts(tmp_path))


def test_a_damaged_line_costs_only_its_own_row(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"text": "A b"}\n{"text": "C",\n{"text": "D e"}')
    first, damaged, last = given_texts(path)
    assert (first.text, last.text) == ("A b", "D e")
    assert damaged.fault.startswith(f"{path}, line 2: not valid JSON")


def test_a_list_holds_paths_or_prose(tmp_path):
    (private := tmp_path / "private.txt").write_text("A secret.")
    with pytest.raises(ValueError, match=r"mixes paths and prose: texts\[1\]"):
        next(given_texts(["Please reply.", str(private)]))
    assert [x.text for x in given_texts(["Please reply.", private])] == [
        "Please reply.",
        "A secret.",
    ]
    texts = ["Thanks", "See you at nine."]
    assert [each.text for each in given_texts(texts)] == texts


def test_retrieved_passages_are_read_and_text_that_is_not_refuses_its_row():
    asked = {"question": "Its colour?", "answers": ["green"]}
    passages = [{"title": "Doors", "text": TEXT, "score": 0.5}, {"text": "It is green."}]
    [read] = given_texts([asked | {"ctxs": passages}])
    assert read.text == f"Doors\n{TEXT}\n\nIt is green."
    with pytest.raises(ValueError, match='most of its text under "evidence"'):
        list(given_texts([asked | {"id": 7, "evidence": passages}]))
    assert next(given_texts([asked | {"solution": TEXT}])).unused == ("solution",)


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_a_picture_beside_the_token_ids_is_refused(study):
    encoded = {**tiny.speaker().tokenizer(TEXT), "pixel_values": np.zeros((1, 3, 4, 4))}
    with pytest.raises(ValueError, match="has pixel_values, which would not be used"):
        study(tiny.speaker(), [encoded] if study is STUDIES["choose"] else encoded)


@pytest.mark.parametrize("answer", ["[0, 1)", "[sic] it's 'a' 'b'", "[" * 300])
def test_a_cell_in_brackets_that_lists_no_texts_is_a_text(answer, tmp_path):
    pd.DataFrame([ROW | {"answers": answer}]).to_csv(tmp_path / "rows.csv")
    assert next(given_texts(tmp_path)).answers == (answer,)


def test_cells_that_pandas_wrote_from_lists(tmp_path):
    turns = [{"role": "user", "content": "It's {} {}"}, {"role": "assistant", "content": "'a' 'b'"}]
    rows = [{"messages": turns}, {"question": "Which?", "answers": [3, 12]}]
    pd.DataFrame(rows).to_csv(tmp_path / "rows.csv")
    chat, asked = given_texts(tmp_path)
    assert (list(chat.messages), asked.answers) == (turns, ("3", "12"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("text\nOne, and two", "needs quotes around it"),
        ("text,question\nOne, and two,Why?", "line 2: 3 cells under 2 headings"),
        ('id,text\n1,"Open\n2,Next', "line 2: a quote is out of place"),
        ("Text,text\na,b", "has the key 'text' twice"),
        ('question,answer\nWhere?,"[3, 12]"', r"\[3, 12\] may be one answer or several"),
        ("question,answers\nWhich?,['green' 'vert']", "begins like JSON, but is not"),
        ("question,answers\nWhich?,{'text': array(['green'])}", "begins like JSON, but is not"),
        ("question,answers\nWhich?,array(['green'])", "begins like JSON, but is not"),
        ("text,id\nExported today", "line 2: one cell under 2 headings"),
        ("question,choices,answer\nWhich?,red or blue,1", 'needs its choices under "choice_A"'),
        ("text,id", "holds no rows"),
        ("It was a dark night\nand stormy", 'needs a "text"'),
    ],
)
def test_a_table_that_is_ambiguous_is_refused(content, words, tmp_path):
    (tmp_path / "rows.csv").write_text(content)
    with pytest.raises(ValueError, match=words):
        list(given_texts(tmp_path / "rows.csv"))


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_every_study_names_the_keys_that_it_does_not_use(study):
    summary = study(tiny.speaker(), [{"text": TEXT, "Frage": "Warum?", "id": 7}]).summary
    assert "These keys of the rows are not used: frage, id." in summary


@pytest.mark.parametrize("name", ["compare", "sweep", "choose"])
def test_bad_rows_are_left_out_counted_and_named(name):
    rows = [{"messages": []}, {"text": TEXT}, {"messages": [{"role": "user", "content": "\ud83e"}]}]
    result = STUDIES[name](tiny.speaker(), rows)
    assert list(result.skipped_rows) == ["texts[0]", "texts[2]"]
    assert "2 rows had to be left out: texts[0]" in result.summary
    with pytest.raises(ValueError, match=r"none of the 2 rows can be used\. texts\[0\]"):
        STUDIES[name](tiny.speaker(), rows[::2])
