"""The compiled scan on the CPU, against a naive version."""

from types import SimpleNamespace

import pytest
import torch

from explorer.core.eviction.scan import Keys, can_scan, scan
from tests import scans, watch

CPU = torch.device("cpu")

pytestmark = pytest.mark.compiled


def test_it_equals_the_naive_version():
    assert can_scan(CPU, team=3, columns=100_000)
    scans.check(range(150))
    scans.check(range(3), columns=300, tokens=40)


def test_it_is_one_operation_that_a_tape_replays():
    arguments = scans.case(1, tokens=9)
    operations = []
    with watch.Operations(lambda operation, *_: operations.append(operation)):
        scan(**arguments)
    assert len(operations) == 1

    with torch.inference_mode():
        replay = watch.trace(SimpleNamespace(compute=lambda: scan(**arguments)))
        arguments["logits"].mul_(0.3)
        scans.assert_is_naive(replay(), arguments)


def test_it_reads_views_and_writes_to_no_input():
    arguments = scans.case(2, columns=20, tokens=9, team=2)
    keys = Keys(*(field[:1].expand_as(field) for field in arguments["keys"]))
    capacity = torch.tensor(8).expand(len(keys.arrives))
    arguments |= {"keys": keys, "capacity": capacity, "floor": capacity // 2}
    logits = arguments["logits"].nan_to_num(0, 0, 0)
    for axes in ((1, 2), (0, 3)):
        arguments["logits"] = logits.transpose(*axes).contiguous().transpose(*axes)
        inputs = [arguments["logits"], *keys, capacity]
        before = [each.clone() for each in inputs]
        scans.assert_is_naive(scan(**arguments), arguments)
        assert all(map(torch.equal, inputs, before))
