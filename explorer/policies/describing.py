"""Between a policy and what a trace records of it."""

from typing import Any

from explorer.policies import DuoAttention, PerHead, Sink, Window
from explorer.policies.base import Knock, ModelHeads, Policy
from explorer.policies.opening import policy_from
from explorer.policies.tokens import Indices, Tokens, spans_of
from explorer.policies.wrapper import wrappers
from explorer.record.info import PolicyFacts


def facts_of(policy: Policy, shiftable: bool, model: ModelHeads | None = None) -> PolicyFacts:
    """Return what a trace records of a policy. Its full heads are known only with a `model`."""
    scorer = policy.rules.scorer
    stored = policy.rules.format
    inner = policy.unwrapped
    full = inner.full_heads_in(model) if model and isinstance(inner, DuoAttention) else None
    summarized = Window() if type(inner) is Sink and not inner.sinks else inner
    return PolicyFacts(
        label=policy.label,
        summary=" ".join(dict.fromkeys(x.summary for x in (summarized, *wrappers(policy)))).strip(),
        built_in=not policy.has_users_code,
        sinks=policy.rules.sinks,
        budget=policy.budget,
        positions=policy.as_run(shiftable).rules.positions,
        score_name=scorer.score_name if scorer else None,
        period=policy.rules.period,
        protected=scorer.protected if scorer else 0,
        by_votes=bool(scorer and scorer.by_votes),
        repeats_prompt=bool(scorer and scorer.repeats_prompt),
        one_budget=bool(scorer and scorer.shares_across_layers),
        full_heads=None if full is None else full.entries,
        head_scores=None if full is None or full.scores is None else full.scores.tolist(),
        by_head=_facts_by_head(inner) if isinstance(inner, PerHead) else None,
        format=stored and f"{stored.name}: {stored.summary}",
        pins=_spans(policy.rules.pins),
        knockouts=[_knock_facts(knock) for knock in policy.rules.knocks],
    )


def _facts_by_head(policy: PerHead) -> list[list[dict[str, Any]]]:
    """Return [layers, groups]: those of the facts that depend on a head's capacity."""

    def facts(part: Policy) -> dict[str, Any]:
        scorer = part.rules.scorer
        protected = scorer.allowances(layers=1, prompt=None)[0].protected if scorer else 0
        return {"protected": protected, "period": part.rules.period}

    known = {capacity: facts(part) for capacity, part in policy.by_capacity.items()}
    return [[known[capacity] for capacity in layer] for layer in policy.capacities]


def _knock_facts(knock: Knock) -> dict[str, Any]:
    spans = {name: _spans(getattr(knock, name)) for name in ("tokens", "layers", "heads")}
    return knock._asdict() | spans


def _spans(indices: Tokens | Indices | None) -> Any:
    indices = indices.indices if isinstance(indices, Tokens) else indices
    return None if indices is None else [list(span) for span in spans_of(indices)]


def built_in(description: dict[str, Any]) -> Policy | None:
    """Return the built-in policy of which this is `describe()`, if there is one."""
    try:
        return policy_from(description)
    except (ValueError, TypeError, OverflowError):
        return None
