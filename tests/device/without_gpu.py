"""Runs or compiles the scan's Triton kernel with no GPU. Triton reads its mode when it is imported,
so each job takes a process: `python -m tests.device.without_gpu interpret`, or `compile`.
"""

import sys
from unittest.mock import Mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from explorer.core.eviction.scan import can_scan, cpu, cuda, scan
from explorer.core.eviction.scan.kernel import scan_team
from tests import scans

# Each GPU's compute capability, and the kilobytes of shared memory that it gives a program.
GPUS = {"T4": (75, 64), "A100": (80, 163), "H100": (90, 227)}


def interpret():
    assert can_scan(torch.device("cpu"), 1, 1)
    scans.check(range(12))
    scans.check([1, 4], team=5, columns=300, tokens=2)  # its heads take several turns
    scans.check_views("cpu")
    scans.check_nan("cpu")


def compile_for_each_gpu():
    built = []
    launch = scan_team.run

    def only_compile(*args, **options):
        built.append(launch(*args, **options | {"warmup": True}))

    scan_team.run = only_compile
    for name, (capability, kilobytes) in GPUS.items():
        driver = Mock()
        driver.get_current_device.return_value = name
        driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
        triton.runtime.driver.set_active(driver)

        built.clear()
        for columns, tokens in ((1, 1), (100, 1), (128, 16), (255, 37)):
            arguments = scans.case(1, columns, tokens, team=1)
            scan(**arguments | {"logits": arguments["logits"][:, -1:], "history": tokens > 20})
        assert len({each.hash for each in built}) == 1

        scan(**scans.case(1, columns=600, tokens=2, team=3))
        if name == "T4":  # the largest tile, on the smallest GPU
            scan(**scans.case(1, columns=4096, tokens=2, team=8))
        for each in built:
            assert f".target sm_{capability}" in each.asm["ptx"]
            assert each.asm["cubin"]
            assert each.metadata.shared <= kilobytes * 1024


if __name__ == "__main__":
    cpu.run = cuda.run
    {"interpret": interpret, "compile": compile_for_each_gpu}[sys.argv[1]]()
