import io
import json
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import explorer as ex
from explorer.policies import POLICIES
from explorer.record import archive
from tests import own, tiny

FIXTURE = Path(__file__).parent / "fixtures" / "format-1.sinktrace"
ARRAYS = [
    "attention",
    "attention_logits",
    "origins",
    "positions",
    "key_norms",
    "value_norms",
    "scores",
    "sink_mass",
]


@pytest.mark.parametrize(
    "policy",
    [*(kind.sized(8) for kind in POLICIES.values()), ex.Quantized(ex.Adaptive(own.Loud(8)), 4)],
    ids=lambda policy: policy.label,
)
def test_a_saved_run_reopens_equal(policy, tmp_path):
    stream = tiny.run(tiny.speaker(), policy, "今天 <b>x</b> and some more words to fill the cache")
    tiny.written(stream, 6, ex.Greedy() if policy.rules.no_guessing else ex.Lookahead())
    stream.trace.save(tmp_path / "run")
    again = ex.open_trace(tmp_path / "run")
    assert again == stream.trace
    assert again.info == stream.trace.info
    assert again.text == stream.trace.text
    for ours, theirs in zip(again, stream.trace, strict=True):
        assert (ours.label, ours.likeliest, ours.cache_bytes) == (
            theirs.label,
            theirs.likeliest,
            theirs.cache_bytes,
        )
        for name in ARRAYS:
            assert_array_equal(getattr(ours, name), getattr(theirs, name))
    stream.feed(" more")
    assert again != stream.trace


def test_the_first_format_still_opens_with_no_torch():
    trace = ex.open_trace(FIXTURE)
    assert trace.info.model == "EleutherAI/pythia-70m"
    assert trace.info.policy == {
        "name": "SnapKV",
        "capacity": 6,
        "window": 2,
        "kernel": 3,
        "pooling": "avg",
    }
    assert trace.info.versions["transformers"] == "5.27.1"
    assert trace.text.startswith("The tide came in 🙂 and the tide went out")
    assert trace.records.details[len(trace) - 3].guesses.grid
    fresh = tiny.run(
        tiny.real(tiny.PYTHIA),
        ex.SnapKV(6, 2, 3, "avg"),
        trace.token_ids[:-3],
        trace.token_ids[-3:],
    ).trace
    assert_allclose(trace.nll, fresh.nll, atol=0.05)
    assert_allclose(trace[8].attention, fresh[8].attention, atol=0.02)
    assert_allclose(trace.selection.pooled, fresh.selection.pooled, atol=0.02)
    code = """
import sys, explorer as ex
ex.Explorer(trace=ex.open_trace(sys.argv[1]))
assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", code, FIXTURE]).returncode == 0


@pytest.mark.parametrize("name", ["format-1", "format-1-own-policy"])
def test_the_first_format_opens_whole_and_can_be_saved_again(name, tmp_path):
    path = FIXTURE.with_stem(name)
    ex.open_trace(path).save(tmp_path / "again")
    with zipfile.ZipFile(path) as file:
        saved = {n[:-4]: np.load(file.open(n)) for n in file.namelist() if n.endswith(".npy")}
    for trace in map(ex.open_trace, (path, tmp_path / "again")):
        assert trace.records.first_eviction == (len(trace) - 3 if trace.selection else 5)
        for member, array in saved.items():
            match member.split("/"):
                case "figures", field:
                    assert_array_equal(trace.records.numbers[field], array)
                case "selection", field:
                    assert_array_equal(getattr(trace.selection, field), array)
                case "steps", index, "attention":
                    assert_array_equal(trace[int(index)].attention, array)
                case _, index, field:
                    assert_array_equal(getattr(trace.records.details[int(index)], field), array)


def test_the_second_format_still_opens():
    trace = ex.open_trace(FIXTURE.with_stem("format-2"))
    policy = ex.Quantized(ex.Adaptive(own.Loud(4, 1), 0.5))
    fresh = tiny.run(tiny.model(), policy, tiny.ids(10)).trace
    assert trace.info.policy | {"format": None} == policy.describe()
    # A file keeps the words that it was saved with, however the policy puts it now.
    summary = (
        "Keeps the tokens whose values the heads draw on most. "
        "The heads of a layer compete for its budget. Keys and values are stored rounded."
    )
    assert trace.info.policy_facts == replace(fresh.info.policy_facts, summary=summary, format=None)
    assert trace.records.first_eviction == 5
    assert_array_equal(trace.records.details[9].stays, fresh.records.details[9].stays)
    for ours, theirs in zip(trace, fresh, strict=True):
        assert ours.cache_bytes == theirs.cache_bytes
        for name in ARRAYS:
            assert_allclose(getattr(ours, name), getattr(theirs, name), 0.02, 0.02)


def rewritten(name, change):
    file = io.BytesIO()
    with zipfile.ZipFile(FIXTURE) as old, zipfile.ZipFile(file, "w") as new:
        for member in old.namelist():
            new.writestr(member, change(old.read(member)) if member == name else old.read(member))
    return file.getvalue()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: FIXTURE.read_bytes()[:5000], "is cut off or damaged"),
        (
            lambda: FIXTURE.read_bytes().replace(b"windows.npy", b"windows.npx"),
            "is cut off or damaged .it holds .* of its .* arrays",
        ),
        (lambda: b"", "is not a Sink Explorer run"),
        (lambda: npy(np.arange(9)), "is not a Sink Explorer run"),
        (
            lambda: rewritten("trace.json", lambda _: b'{"format": "other"}'),
            "is not a Sink Explorer run",
        ),
        (
            lambda: rewritten(
                "trace.json", lambda old: json.dumps(json.loads(old) | {"version": 3})
            ),
            r"was saved by a newer Sink Explorer \(format 3",
        ),
        (
            lambda: rewritten("figures/loss.npy", lambda _: npy(np.zeros(1))),
            "is cut off or damaged .loss has shape",
        ),
        (
            lambda: rewritten("figures/loss.npy", lambda _: npy(np.array([print], object))),
            "is cut off or damaged .*pickle",
        ),
    ],
)
def test_a_bad_file_is_refused_for_what_it_is(tmp_path, make, words):
    (tmp_path / "bad").write_bytes(make())
    with pytest.raises(ValueError, match=f"bad {words}"):
        ex.open_trace(tmp_path / "bad")


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def fill_the_disk(_, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    (tmp_path / "run").write_text("old")
    monkeypatch.setattr(archive, "write", fill_the_disk)
    with pytest.raises(ValueError, match=r"cannot write .*run: No space"):
        ex.open_trace(FIXTURE).save(tmp_path / "run")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("run", "old")]


def test_csv_has_a_row_for_each_token(tmp_path):
    trace = ex.open_trace(FIXTURE)
    trace.to_csv(tmp_path / "run.csv")
    table = pd.read_csv(tmp_path / "run.csv", keep_default_na=False)
    assert "".join(table["text"]) == trace.text
    assert_allclose(table["loss"][1:].astype(float), trace.nll, rtol=1e-6)


@pytest.mark.parametrize("name", ["stray.npy", "steps/3/stray.npy", "figures/loss.npy"])
def test_a_stray_array_is_refused_before_anything_is_unpacked(name, monkeypatch):
    file = io.BytesIO()
    with zipfile.ZipFile(FIXTURE) as old, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as new:
        for member in {*old.namelist()} - {name}:
            new.writestr(member, old.read(member), zipfile.ZIP_STORED)
        new.writestr(name, bytes(100 * FIXTURE.stat().st_size))
    monkeypatch.setattr(np, "load", pytest.fail)
    with pytest.raises(ValueError, match=f"holds {name}, which is no array of this run"):
        ex.open_trace(file)


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("{here}/clients/mine", "mine"),
        ("clients/mine", "mine"),
        (r"C:\clients\mine", "mine"),
        ("owner/model", "owner/model"),
    ],
)
def test_a_saved_run_holds_no_local_path(name, saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clients" / "mine").mkdir(parents=True)
    monkeypatch.setattr(tiny.model(), "name", name.format(here=tmp_path))
    trace = tiny.run(tiny.model(), ex.Sink(2, 4), tiny.ids(9)).trace
    trace.save("run.sinktrace")
    assert b"clients" not in (tmp_path / "run.sinktrace").read_bytes()
    assert ex.open_trace("run.sinktrace").info.model == saved
    assert ex.open_trace("run.sinktrace") == trace
