"""The scan on CUDA: on this machine's GPU, on a simulated one, and with none."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from explorer.core.eviction.scan import can_scan, scan
from tests import scans
from tests.device.simulated import simulating

CUDA = torch.device("cuda", 0)
# PyTorch's CUDA builds pin their own Triton, so CI installs a newer one into a folder apart.
TRITON_FOLDER = os.environ.get("TRITON_FOLDER")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available() or not find_spec("triton"), reason="no CUDA")
def test_it_equals_the_naive_version_on_a_gpu_and_in_a_graph():
    assert can_scan(CUDA, team=8, columns=4096)
    scans.check(range(100), CUDA)
    scans.check([1], CUDA, team=8, columns=4096, tokens=5)
    scans.check_views(CUDA)
    scans.check_nan(CUDA)

    arguments = scans.case(1, tokens=9)
    there = scans.moved(arguments, CUDA)
    scan(**there)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = scan(**there)
    there["logits"].copy_(arguments["logits"].mul_(0.3))
    graph.replay()
    scans.assert_is_naive(result, arguments)


@pytest.mark.compiled
def test_on_a_simulated_gpu_it_copies_nothing_and_has_a_largest_tile():
    arguments = scans.case(1)
    with simulating("cuda") as copies:
        there = scans.moved(arguments, CUDA)
        copies.clear()
        assert can_scan(CUDA, team=8, columns=4096)
        assert not can_scan(CUDA, team=5, columns=4097)
        result = scan(**there)
        assert all(each.is_cuda for each in result)
        assert not copies.total()
    scans.assert_is_naive(result, arguments)


@pytest.mark.slow
@pytest.mark.skipif(not TRITON_FOLDER, reason="TRITON_FOLDER names no folder that holds Triton")
@pytest.mark.parametrize("job", ["interpret", "compile"])
def test_the_kernel_without_a_gpu(job, tmp_path):
    settings = {
        "PYTHONPATH": TRITON_FOLDER,
        "TRITON_INTERPRET": str(int(job == "interpret")),
        "TRITON_HOME": str(tmp_path),
    }
    command = [sys.executable, "-m", "tests.device.without_gpu", job]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | settings, check=True)
