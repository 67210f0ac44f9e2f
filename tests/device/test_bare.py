"""`doctor`, and what a GPU machine has: a checkout, a few packages, and no network."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from explorer.bench import doctor
from explorer.core.attention.single import Single
from tests import tiny
from tests.device.simulated import simulating

CONFIG = {**tiny.FAMILIES["llama"][1], "vocab_size": 96}
TINY = doctor.Sizes(CONFIG, cache=64, steps=10, prompt=150)


@pytest.mark.parametrize(("kind", "how"), [("cuda", "replayed as a graph"), ("mps", "plain")])
def test_the_doctor_at_a_tiny_size(capsys, kind, how):
    with simulating(kind, capability=(7, 5)):
        assert doctor.report(None, "auto", False, TINY), capsys.readouterr().out
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].startswith("torch 2.")
    assert sum(f"stock's speed, {how}" in line for line in lines) == 3
    assert sum("Self-check in" in line for line in lines) == (2 if kind == "cuda" else 3)
    assert any("A step of 16 streams" in line for line in lines)
    assert "H2O" in lines[-2] and "SnapKV" in lines[-1]


def test_the_doctor_reports_wrong_logits_and_goes_on(monkeypatch, capsys):
    def wrong(self, *arguments):  # only past the self-check's few tokens
        output, result = attend(self, *arguments)
        return output * (
            1 if result.logits.softmax(-1).count_nonzero(-1).max() < 20 else -9
        ), result

    attend = Single.attend
    monkeypatch.setattr(Single, "attend", wrong)
    assert not doctor.report(None, "cpu", False, TINY)
    report = capsys.readouterr().out
    assert "FAILED: ValueError(\"the logits differ from stock's" in report and "SnapKV" in report


@pytest.mark.slow
def test_the_core_needs_none_of_the_screens_packages():
    absent = "anywidget chardet filetype IPython ipywidgets pandas playwright plotly voila"
    code = f"""
import sys
sys.modules.update(dict.fromkeys({absent.split()}))
from explorer.bench import doctor
from explorer.cli import main
doctor._SMALL = doctor.{TINY!r}
sys.exit(main(["doctor", "--device=cpu"]))
"""
    offline, root = {**os.environ, "HF_HUB_OFFLINE": "1"}, Path(__file__).parents[2]
    report = subprocess.check_output([sys.executable, "-c", code], cwd=root, env=offline)
    assert b"One step, H2O" in report
