"""The compiled scan on the CPU, against a naive version."""

import math
from types import SimpleNamespace

import pytest
import torch

from explorer.core.eviction.scan import Keys, can_scan, check, cpu, scan
from tests import scans, watch

CPU = torch.device("cpu")

pytestmark = pytest.mark.compiled


@pytest.fixture
def first_use():
    """Forgets the loaded library and its check, before and after the test."""

    def forget():
        cpu.library.cache_clear()
        check._passes_check.cache_clear()

    forget()
    yield forget
    forget()


def test_it_equals_the_naive_version():
    assert can_scan(CPU, team=3, columns=100_000)
    scans.check(range(150))
    scans.check(range(3), columns=300, tokens=40)
    scans.check_views(CPU)
    scans.check_nan(CPU)


def one_token(logits, scores, capacity):
    """Scan a single head whose keys are listed oldest first."""
    arrives = torch.arange(len(logits))[None] - len(logits)
    is_pinned = torch.zeros_like(arrives, dtype=torch.bool)
    keys = Keys(arrives, torch.full_like(arrives, 2), arrives, is_pinned, scores[None])
    capacity = torch.tensor([capacity])
    until, after = scan(logits[None, None, None], keys, capacity, capacity, 1.0, 1, False)
    return until[0].tolist(), after[0, 0]


def test_its_softmax_is_exact_over_the_whole_range():
    logits = torch.cat([torch.linspace(-80, 0, 500), torch.tensor([-200, -3e38, -math.inf])])
    _, shares = one_token(logits, torch.zeros_like(logits), len(logits))
    torch.testing.assert_close(shares, logits.double().softmax(0).float(), rtol=5e-7, atol=0)


@pytest.mark.parametrize(("gap", "until"), [(2**-20, [1, 2, 2]), (2**-18, [2, 1, 2])])
def test_scores_within_rounding_tie_and_the_oldest_goes(gap, until):
    logits = torch.tensor([-math.inf, -math.inf, 0])
    assert one_token(logits, torch.tensor([1 + gap, 1, 5]), capacity=2)[0] == until


def test_it_is_one_operation_that_a_tape_replays():
    arguments = scans.case(1, tokens=9)
    operations = []
    with watch.Operations(lambda operation, *_: operations.append(operation)):
        scan(**arguments)
    assert len(operations) == 1

    with torch.inference_mode():
        replay = watch.trace(SimpleNamespace(compute=lambda **_: scan(**arguments)))
        arguments["logits"].mul_(0.3)
        scans.assert_is_naive(replay(), arguments)


def test_arguments_that_do_not_fit_are_refused():
    arguments = scans.case(1, columns=20, tokens=2, team=2)
    logits, keys = arguments["logits"], arguments["keys"]
    for misfit in (
        {"logits": logits.half()},
        {"logits": logits[..., :19]},
        {"keys": keys._replace(opens=keys.opens.int())},
        {"floor": arguments["floor"][:1]},
        {"team": 3},
    ):
        with pytest.raises(ValueError, match=r"The scan needs|teams of 3"):
            scan(**arguments | misfit)


def test_it_is_compiled_once_and_is_quietly_off_where_it_cannot_be(
    first_use, tmp_path, monkeypatch, recwarn
):
    def can_scan_with(compiler, cache):
        first_use()
        monkeypatch.setenv("CC", compiler)
        monkeypatch.setattr(torch.hub, "get_dir", lambda: str(cache))
        return can_scan(CPU, 1, 10)

    (tmp_path / "a file").touch()
    random_state = torch.get_rng_state()
    assert not can_scan_with("no-such-compiler", tmp_path)
    assert not can_scan_with("cc --no-such-flag", tmp_path)
    assert not can_scan_with("cc", tmp_path / "a file")
    assert can_scan_with("cc", tmp_path)
    assert can_scan_with("no-such-compiler", tmp_path)
    assert len(list((tmp_path / "sink-explorer").iterdir())) == 1
    assert not can_scan(torch.device("mps"), 1, 10)
    assert torch.get_rng_state().equal(random_state)
    assert not recwarn


@pytest.mark.parametrize(
    ("argument", "fault", "cause"),
    [
        (0, lambda logits: logits * 1.001, "other scores"),
        (0, lambda logits: logits[..., : check._COLUMNS], "other"),
        (1, lambda keys: keys._replace(is_pinned=keys.is_pinned & False), "other keys"),
        (1, lambda keys: keys._replace(opens=keys.arrives), "other keys"),
        (3, torch.zeros_like, "other keys"),
        (5, lambda team: 1, "other keys"),
        (5, lambda team: team / 0, "division by zero"),
    ],
    ids=["logits", "learned sink", "pins", "protection", "floor", "teams", "crash"],
)
def test_a_faulty_kernel_is_not_used(first_use, monkeypatch, argument, fault, cause):
    run = cpu.run

    def faulty(*arguments):
        run(*(fault(each) if at == argument else each for at, each in enumerate(arguments)))

    monkeypatch.setattr(cpu, "run", faulty)
    with pytest.warns(UserWarning, match=f"failed its check on cpu.*{cause}") as caught:
        assert not can_scan(CPU, 1, 10)
        assert not can_scan(CPU, 2, 20)
    assert len(caught) == 1
