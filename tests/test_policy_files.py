import json
import re
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest

import explorer as ex
from explorer.app.launch import dashboard
from explorer.cli import main
from explorer.policies import POLICIES, WRAPPERS
from explorer.policies.files import policy_bytes
from explorer.policies.opening import is_policy_file
from tests import own, tiny

FIXTURES = Path(__file__).parent / "fixtures" / "policy-format-1"
# What each of those files holds. They were saved by a release, and must never be written again.
SAVED = {
    "wrapped": ex.Quantized(
        ex.Knockout(
            ex.Pinned(ex.Shifted(ex.Adaptive(ex.Pyramid(ex.H2O(12, 4), 2.5), 0.5)), range(3, 9)),
            [0, 7],
            layers=[1],
            start=9,
            part="value",
        ),
        format="q8_0/q5_0",
    ),
    "calibrated": ex.Pinned(ex.TriAttention(16, 4, "Größe, 大小\nand size."), "prompt"),
    "heads": ex.Quantized(ex.DuoAttention([(0, 1), (1, 0)], 2, 14), 4),
    "per-head": ex.Quantized(ex.PerHead(ex.H2O, [[9, 30], [16, 9]]), format="q5_0"),
    "layers": ex.SnapKV([24, 12], 4, 3, "avg"),
}
MORE = [
    ex.TriAttention(8, 4, tiny.ids(20)),
    ex.PerHead(ex.Window, [[3, 4]]),
    ex.PerHead(lambda size: ex.TriAttention(size, 2, "A text."), [[3], [8]]),
    ex.Sink(2, 5, "stale"),
    ex.Knorm(9, 2, when=3),
    ex.Pinned(ex.Sink(), []),
]
PART = {"capacity": 16, "policy": {"name": "H2O", "heavy": 8, "window": 8}}


def holding(policy, **changes):
    return json.dumps({"format": "sink-explorer-policy", "version": 1, "policy": policy} | changes)


def test_every_built_in_policy_comes_back_equal(tmp_path):
    policies = [*(kind.sized(33) for kind in POLICIES.values()), *SAVED.values(), *MORE]
    for policy in policies:
        policy.save(path := tmp_path / "policy.json")
        assert ex.open_policy(path) == policy
        assert is_policy_file(path.read_text())
    written = b"".join(map(policy_bytes, policies)).decode()
    assert [name for name in WRAPPERS if f'"{name}"' not in written] == []
    assert not is_policy_file('{"text": "A row of a log."}')


@pytest.mark.parametrize("name", SAVED)
def test_files_of_format_1_still_open(name):
    assert ex.open_policy(FIXTURES / f"{name}.json") == SAVED[name]


def test_a_users_own_policy_is_refused_and_an_old_file_stays(tmp_path):
    @dataclass(frozen=True)
    class H2O(ex.H2O):
        """It has the name and the fields of a built-in one."""

    (path := tmp_path / "policy.json").write_text("old")
    by_head = (ex.PerHead(each, [[4, 5]]) for each in (H2O, own.Loud.sized))
    for policy in (own.Loud(9), ex.Quantized(ex.Pinned(H2O(), [3])), *by_head):
        with pytest.raises(ValueError, match=r"(Loud|H2O) is a policy of your own"):
            policy.save(path)
    assert path.read_text() == "old"


def test_an_edited_file_is_labelled_by_what_its_heads_run(tmp_path):
    ex.PerHead(ex.H2O, [[8, 16]]).save(path := tmp_path / "policy.json")
    path.write_text(path.read_text().replace("16", "64"))
    policy = ex.open_policy(path)
    assert (policy.label, policy.size) == ("PerHead(H2O, 8–16, mean 12)", 12)


def nested(depth):
    inner = nested(depth - 1) if depth else {"name": "Dense"}
    return {"name": "Pinned", "policy": inner, "tokens": [1]}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (holding({"name": "Sink"})[:-9], "line 1: not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", "is not a policy file"),
        ('{"name": "Sink"}', "is not a policy file"),
        (holding({"name": "Novel"}, version=2), "saved by a newer Sink Explorer"),
        (holding({"name": "Sink"}, version="1"), "its version must be a whole number"),
        (holding({"name": "Sink"}, window=3), "each key must be one of"),
        (holding(None), 'must be an object with a "name"'),
        (holding({"name": "Loud"}), "a policy's name must be one of"),
        (holding({"name": "Sink", "windows": 3}), "Sink has no argument 'windows'"),
        (holding({"name": "Sink", "window": -3}), "window must be a whole number"),
        (holding({"name": "RKV", "mix": 10**400}), "is damaged"),
        (holding({"name": "Pinned", "policy": {"name": "Sink"}}), "missing .* 'tokens'"),
        (holding({"name": "TriAttention", "calibration": {"range": [9**12]}}), "must be a text"),
        (holding(nested(0) | {"tokens": {"range": [9**99]}}), "must be a whole number"),
        (holding({"name": "PerHead", "policy": [], "capacities": [[3]]}), r"capacities \[\], but"),
        (holding({"name": "PerHead", "policy": [PART], "capacities": 3}), "a row for"),
        (holding({"name": "PerHead", "policy": [PART], "capacities": [[64]]}), r"\[16\], but"),
        (holding({"name": "PerHead", "policy": [PART] * 2, "capacities": [[16]]}), "two policies"),
        (holding({"name": "PerHead", "policy": [{"name": "H2O"}]}), 'with a "capacity"'),
        (holding(nested(300)), "more than 100 wrappers"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_damaged_file_is_refused_by_name(text, words, tmp_path):
    (path := tmp_path / "policy.json").write_text(text)
    with pytest.raises(ValueError, match=f"policy.json.*{words}"):
        ex.open_policy(path)


def test_choose_and_longbench_take_a_file(model_folder, tmp_path, monkeypatch, capsys):
    def run(command):
        return main([*command.split(), "--model", str(model_folder)])

    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(ex.sample_text()[:200])
    Path("lcc.jsonl").write_text('{"context": "a = 1", "input": "", "answers": ["b"]}')
    (policy := ex.Quantized(ex.DuoAttention([(0, 1), (1, 0), (1, 1)], 2, 30))).save("mine.json")
    ex.PerHead(ex.H2O, [[9, 9, 9]] * 30).save("other.json")
    choose = "choose text.txt --budget-mb 0.01 --csv table.csv --policy-file"
    longbench = "longbench lcc.jsonl --own-prompts --reply-tokens 2 --policy-file"

    assert run(f"{choose} mine.json --policies --save-best best.json") == 0
    assert pd.read_csv("table.csv")["policy"].tolist() == ["Dense", policy.label]
    assert ex.open_policy("best.json") == policy
    assert run(f"{longbench} mine.json") == 0
    assert policy.label in capsys.readouterr().out
    for command, words in [
        (f"{choose} other.json", "other.json does not suit"),
        (f"{longbench} other.json --out other", "is for 30 layers of 3 .* has 2 layers of 2"),
        (f"{longbench} mine.json --format q8_0", "sets the whole policy"),
        (f"{choose} mine.json --save-best mine.json", "would overwrite the input"),
        (f"{choose} mine.json --save-best table.csv", "cannot write two results"),
        ("--policy-file mine.json --window 9", "sets the whole policy"),
        ("--policy-file text.txt", "text.txt, line 1: not valid JSON"),
    ]:
        assert run(command) == 2
        assert re.search(words, capsys.readouterr().err)


def test_the_dashboard_starts_with_a_file(model_folder, monkeypatch):
    monkeypatch.setenv("SINK_EXPLORER_LAUNCH", "{}")  # so that it is put back
    monkeypatch.setattr("explorer.app.serve.server.serve", lambda *_: None)
    monkeypatch.setattr("explorer.app.launch.atexit.register", lambda *_: None)
    assert main(["--model", str(model_folder), "--policy-file", str(FIXTURES / "heads.json")]) == 0
    explorer = dashboard()
    try:
        assert explorer.policy == SAVED["heads"]
    finally:
        explorer.close()
