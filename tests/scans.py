"""Random cases for the compiled scan, and a naive version of it on Python's lists."""

import math
import random

import torch

from explorer.core.eviction.scan import Keys, scan


def case(seed, columns=None, tokens=None, team=None):
    """The arguments of `scan`, by name. In a third of the cases many scores tie."""
    draw = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)
    team = team or draw.choice([1, 1, 2, 3])
    rows = team * draw.randint(1, 2)
    tokens = tokens or draw.choice([1, 2, 9, 14])
    columns = columns or tokens + draw.choice([0, 3, 20, 50])
    has_ties = seed % 3 == 0

    def chance(share):
        return torch.rand(rows, columns, generator=generator) < share

    arrives = torch.rand(rows, columns, generator=generator).argsort(1) + tokens - columns
    early = torch.randint(tokens + 1, (rows, columns), generator=generator)
    expiry = early.where(chance(draw.choice([0, 0.3])), tokens + 1)
    scores = torch.rand(rows, columns, generator=generator)
    scores = (scores.round() if has_ties else scores).where(arrives < 0, 0)
    keys = Keys(
        arrives, expiry, arrives + draw.choice([0, 3]), chance(draw.choice([0, 0.2])), scores
    )

    shape = rows, draw.choice([1, 3, 4]), tokens, columns + draw.randint(0, 1)
    logits = torch.randn(shape, generator=generator) * (0 if has_ties else 3)
    token = torch.arange(tokens)[:, None]
    is_seen = (arrives[:, None] <= token) & (token < expiry[:, None])
    hidden = draw.choice([math.nan, -math.inf, math.inf, 50.0])
    logits[..., :columns].masked_fill_(~is_seen[:, None], hidden)
    capacity = [draw.randint(max(0, columns - tokens - 20), columns) for _ in range(rows)]
    return {
        "logits": logits,
        "keys": keys,
        "capacity": torch.tensor(capacity),
        "floor": torch.tensor([draw.choice([0, each // 2, each]) for each in capacity]),
        "decay": draw.choice([0.0, 0.5, 1.0]),
        "team": team,
        "history": draw.random() < 0.5,
    }


def naive(logits, keys, capacity, floor, decay, team, history):
    arrives, until, opens, is_pinned, scores = (field.tolist() for field in keys)
    rows, columns = keys.arrives.shape
    steps = []
    for token in range(logits.shape[2]):
        counted = []
        for row in range(rows):
            seen = [c for c in range(columns) if arrives[row][c] <= token < until[row][c]]
            heads = logits[row, :, token].tolist()
            totals = [sum(map(math.exp, [h[c] for c in seen] + h[columns:])) for h in heads]
            scored = [c for c in seen if not is_pinned[row][c]]
            for c in scored:
                shares = [math.exp(h[c]) / total for h, total in zip(heads, totals, strict=True)]
                scores[row][c] = decay * scores[row][c] + sum(shares) / len(heads)
            counted.append([c for c in scored if until[row][c] > token + 1])
        steps.append(torch.tensor(scores))
        for first in range(0, rows, team):
            members = range(first, first + team)
            while sum(len(counted[row]) - int(capacity[row]) for row in members) > 0:
                roomy = [row for row in members if len(counted[row]) > floor[row]]
                candidates = [(r, c) for r in roomy for c in counted[r] if opens[r][c] <= token]
                if not candidates:
                    break
                least = min(scores[r][c] for r, c in candidates)
                tied = [(r, c) for r, c in candidates if scores[r][c] <= least * (1 + 2**-19)]
                row, column = min(tied, key=lambda key: (arrives[key[0]][key[1]], -key[0]))
                until[row][column] = token + 1
                counted[row].remove(column)
    return torch.tensor(until), torch.stack(steps if history else steps[-1:], 1)


def moved(arguments, device):
    tensors = {name: arguments[name].to(device) for name in ("logits", "capacity", "floor")}
    return arguments | tensors | {"keys": Keys(*(field.to(device) for field in arguments["keys"]))}


def assert_is_naive(result, arguments):
    until, scores = naive(**arguments)
    assert result[0].tolist() == until.tolist()
    torch.testing.assert_close(result[1].cpu(), scores, rtol=1e-5, atol=1e-30)


def check(seeds, device="cpu", **sizes):
    for seed in seeds:
        arguments = case(seed, **sizes)
        assert_is_naive(scan(**moved(arguments, device)), arguments)


def check_views(device):
    """Expanded and transposed inputs give the same result, and are not written to."""
    arguments = moved(case(2, columns=20, tokens=9, team=2), device)
    keys = Keys(*(field[:1].expand_as(field) for field in arguments["keys"]))
    capacity = torch.tensor(8, device=device).expand(len(keys.arrives))
    arguments |= {"keys": keys, "capacity": capacity, "floor": capacity // 2}
    logits = arguments["logits"].nan_to_num(0, 0, 0)
    for axes in ((1, 2), (0, 3)):
        arguments["logits"] = logits.transpose(*axes).contiguous().transpose(*axes)
        inputs = [arguments["logits"], *keys, capacity]
        before = [each.clone() for each in inputs]
        assert_is_naive(scan(**arguments), arguments)
        assert all(map(torch.equal, inputs, before))


def check_nan(device):
    """A model that overflows gives NaN scores, and then no key is a candidate."""
    for team, overflow in ((1, math.nan), (3, math.inf)):
        arguments = moved(case(1, columns=30, tokens=9, team=team), device)
        arguments["logits"].fill_(overflow)
        arguments["capacity"].zero_()
        arguments["floor"].zero_()
        until, scores = scan(**arguments)
        assert until.equal(arguments["keys"].expiry)
        assert scores.isnan().any()
