"""The policies that a command's options describe."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from explorer import checks, reader
from explorer.policies import POLICIES, DuoAttention, Policy, Shifted
from explorer.policies.duo_pattern import Pattern, read_pattern
from explorer.policies.opening import open_policy
from explorer.policies.quantized import stored_in

if TYPE_CHECKING:
    from explorer.core.checked_model import Model

KINDS = {name.lower(): kind for name, kind in POLICIES.items()}
KNOBS = {name: knob for kind in POLICIES.values() for name, knob in kind.knobs().items()}
SPARSITY = 0.5  # as in the DuoAttention authors' own LongBench script


class PolicyOptions:
    """Checks the options and reads their files at once. Only a pattern's heads need the model."""

    def __init__(self, options: Namespace) -> None:
        from explorer.studies.longbench.inputs import read_snapkv

        given = {name: vars(options)[f"knob_{name}"] for name in KNOBS}
        fields = {name: value for name, value in given.items() if value is not None}
        self.files: list[Path] = []
        if calibration := fields.get("calibration"):
            self.files, fields["calibration"] = [calibration], reader.read_text(calibration)
        self._format, self._shifted = options.format, options.shifted
        self._by_pattern: tuple[Pattern, DuoAttention] | None = None
        self._policy: Policy
        self._path: Path | None = options.policy_path
        if self._path:
            if fields or options.policy or options.snapkv_config or self._format or self._shifted:
                raise ValueError("--policy-file sets the whole policy; leave out other settings")
            self._policy = open_policy(self._path)
            self.files = [self._path]
        elif options.snapkv_config:
            if fields or options.policy not in (None, "snapkv"):
                raise ValueError(
                    "--snapkv-config sets the whole policy; leave out the other settings"
                )
            self._policy, self.files = read_snapkv(options.snapkv_config), [options.snapkv_config]
        elif isinstance(fields.get("full_heads"), Path):
            if options.policy not in (None, "duoattention"):
                raise ValueError("--full-heads applies only to --policy duoattention")
            pattern = read_pattern(fields.pop("full_heads"))
            self._policy = duo = DuoAttention(**pattern.sizes | fields)
            self._by_pattern, self.files = (pattern, duo), pattern.files
        else:
            self._policy = KINDS[options.policy or "dense"](**fields)
        if options.sparsity is not None and not self._by_pattern:
            raise ValueError("--sparsity applies only to a pattern given as --full-heads")
        sparsity = SPARSITY if options.sparsity is None else options.sparsity
        self._full_share = 1 - checks.number("--sparsity", sparsity, 0, 1)

    def on(self, model: "Model") -> Policy:
        """Return the policy as it runs on `model`."""
        from explorer.core.retrieval import heads_of_pattern
        from explorer.studies.base import as_run

        policy = self._policy
        if self._path:
            require_suits(model, policy, self._path)
            return as_run(model, policy)
        if self._by_pattern:
            pattern, duo = self._by_pattern
            policy = replace(duo, full_heads=heads_of_pattern(model, pattern).top(self._full_share))
        policy = Shifted(policy) if self._shifted else policy
        return as_run(model, stored_in(policy, self._format))


def require_suits(model: "Model", policy: Policy, path: Path) -> None:
    """Refuse a file's policy if the model cannot run it, as when it is for another shape."""
    from explorer.core.stream import Stream

    try:
        Stream(model, policy, memory_mb=0)
    except ValueError as error:
        raise ValueError(f"{path} does not suit {model.name}: {error}") from error
