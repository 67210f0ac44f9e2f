import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import explorer as ex
from explorer.core.policies import POLICIES
from explorer.record import archive
from tests import tiny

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


@pytest.mark.parametrize("kind", POLICIES.values())
def test_a_saved_run_reopens_equal(kind, tmp_path):
    stream = tiny.run(
        tiny.speaker(), kind.sized(8), "今天 <b>x</b> and some more words to fill the cache"
    )
    tiny.written(stream, 6, ex.Greedy() if kind.no_guessing else ex.Lookahead())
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
    assert trace._details[len(trace) - 3].guesses.grid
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
                "trace.json", lambda old: json.dumps(json.loads(old) | {"version": 2})
            ),
            r"was saved by a newer Sink Explorer \(format 2",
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
