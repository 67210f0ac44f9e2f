"""`bench gpu`, and what a GPU machine has: a checkout, a few packages, and no network."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from explorer.bench import gpu
from explorer.cli import main
from explorer.core.attention.single import Single
from tests import tiny

TINY = gpu.Sizes({**tiny.FAMILIES["llama"][1], "vocab_size": 96}, cache=32, steps=20, prompt=150)


def test_the_gpu_benchmark_runs_at_a_tiny_size():
    rows = list(gpu.measure("cpu", TINY))
    assert [row.work for row in rows] == [
        "Logits in bfloat16",
        "One step, Sink(4, 28)",
        "Memory over 20 steps, Sink(4, 28)",
        "One step, H2O(16, 16)",
        "Memory over 20 steps, H2O(16, 16)",
        "A prompt of 150 tokens, SnapKV(32, 8, 7)",
    ]
    assert "stock's speed, plain" in rows[1].measured


def test_the_gpu_benchmark_stops_at_wrong_logits(monkeypatch):
    def wrong(self, *arguments):  # only past the self-check's few tokens
        output, result = attend(self, *arguments)
        return output * (
            1 if result.logits[0].softmax(-1).count_nonzero(-1).max() < 20 else -9
        ), result

    attend = Single.attend
    monkeypatch.setattr(Single, "attend", wrong)
    with pytest.raises(ValueError, match="the logits differ from stock's"):
        list(gpu.measure("cpu", TINY))


@pytest.mark.parametrize(
    ("option", "words"), [("--device=cpu", "needs CUDA or MPS"), ("--model=gpt2", "does not apply")]
)
def test_what_the_gpu_benchmark_cannot_honour_is_refused(capsys, option, words):
    assert main(["bench", "gpu", option]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.slow
def test_the_core_needs_none_of_the_screens_packages():
    absent = "anywidget chardet filetype IPython ipywidgets pandas playwright plotly voila"
    code = f"""
import sys
sys.modules.update(dict.fromkeys({absent.split()}))
from explorer.bench import gpu
from explorer.cli import main
assert main(["bench", "gpu", "--device=cpu"]) == 2
print(len(list(gpu.measure("cpu", gpu.{TINY!r}))))
"""
    offline, root = {**os.environ, "HF_HUB_OFFLINE": "1"}, Path(__file__).parents[2]
    assert int(subprocess.check_output([sys.executable, "-c", code], cwd=root, env=offline)) == 6
