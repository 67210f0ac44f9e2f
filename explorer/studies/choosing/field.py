"""The candidates of a choice, and how they become the entries of a race."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from explorer.core.checked_model import Model
from explorer.policies import Dense
from explorer.studies import base
from explorer.studies.choosing import verdict
from explorer.studies.choosing.candidates import WHOLE, Candidate, Finder, Spec
from explorer.studies.choosing.ranking import Entry
from explorer.studies.choosing.sizing import Sizer

_MOST_REASONS = 2  # in an error


@dataclass
class Field:
    model: Model
    sizer: Sizer
    finder: Finder
    specs: list[Spec]
    formats: list[str]
    _spec_of: dict[Entry, Spec] = field(default_factory=dict)

    def entries(self, budgets: Sequence[int]) -> list[Entry]:
        """Return Dense, and then the largest of each kind and format in each budget."""
        found = [x for most in budgets for x in self.finder.within(most, self.specs, self.formats)]
        if not found:
            raise self.nothing_fits()
        return self._entered(found)

    def larger(self, most: int, ranked: Sequence[Entry]) -> list[Entry]:
        """Return Dense, and the few entries that are worth trying in a budget that was not given.

        They are the whole cache in each format, the policies that came with their size, and the
        best evicting kind among `ranked`, both in its format and unrounded.
        """
        given = [spec for spec in self.specs if not spec.is_sized]
        found = list(self.finder.within(most, given, []))
        if len(given) < len(self.specs):
            found += self.finder.within(most, [WHOLE], self.formats)
        for entry in ranked:
            spec, stored = self._spec_of[entry], entry.policy.rules.format
            if spec.is_sized and not spec.is_dense:
                found += self.finder.within(most, [spec], [stored.name] if stored else [])
                break
        return self._entered(found)

    def least_budget(self) -> str:
        """Return the clause that names the least budget, or "" if no policy runs in any."""
        smallest = self.finder.smallest(self.specs, self.formats)
        return verdict.least_budget(smallest, self.sizer.bytes(smallest)) if smallest else ""

    def nothing_fits(self) -> ValueError:
        if not (least := self.least_budget()):
            reasons = list(dict.fromkeys(self.finder.left_out.values()))[:_MOST_REASONS]
            return ValueError(f"no policy can run, in any budget: {'; '.join(reasons)}")
        engine = self.sizer.engine
        why = f", as {engine.name} can only {engine.can}" if engine else ""
        return ValueError(f"{least}. Nothing fits in budget_mb{why}")

    def _entered(self, candidates: list[Candidate]) -> list[Entry]:
        dense = Candidate(Dense(), next((spec for spec in self.specs if spec.is_dense), WHOLE))
        distinct = _distinct([dense, *candidates])
        entries = []
        for candidate, label in zip(distinct, _labels(distinct), strict=True):
            held = self.sizer.bytes(candidate.policy)
            peak = max(held, self.sizer.peak(candidate.policy))
            entries.append(Entry(label, candidate.policy, candidate.kind, held, peak))
            self._spec_of[entries[-1]] = candidate.spec
        return entries


def _distinct(candidates: list[Candidate]) -> list[Candidate]:
    """Return each policy once, or once for each name that the user has given it."""
    named = [each.policy for each in candidates if each.spec.name]
    kept = candidates[:1]
    for candidate in candidates[1:]:
        # Not by hashing, since a user's policy may have a list for a field.
        names = [each.spec.name for each in kept if each.policy == candidate.policy]
        if candidate.spec.name:
            is_new = candidate.spec.name not in names
        else:
            is_new = not names and candidate.policy not in named
        if is_new:
            kept.append(candidate)
    return kept


def _labels(candidates: list[Candidate]) -> list[str]:
    """A name stands alone if it has one candidate, and else before each one's own label."""
    counts = Counter(candidate.spec.name for candidate in candidates)
    labels = base.labels_of([candidate.policy for candidate in candidates])
    for number, candidate in enumerate(candidates):
        if name := candidate.spec.name:
            labels[number] = name if counts[name] == 1 else f"{name}: {labels[number]}"
    if twice := [label for label, count in Counter(labels).items() if count > 1]:
        raise ValueError(f"policies has the name {twice[0]!r}, which is another policy's label")
    return labels
