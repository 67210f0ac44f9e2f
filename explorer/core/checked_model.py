"""A transformers model, examined and checked, ready for streams."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from explorer import checks
from explorer.core import limits
from explorer.core.engine import Engine
from explorer.core.model.anatomy import Anatomy, UnsupportedModelError
from explorer.core.model.changes import ModelChange, ModelSnapshot
from explorer.core.model.checksum import settings_checksum, weights_checksum
from explorer.core.model.guards import TENSOR_LOCK, TRY_FLOAT32, memory_advice, without_autocast
from explorer.core.model.selfcheck import self_check
from explorer.core.model.supported import (
    SUPPORTED_TRANSFORMERS,
    check_kind,
    check_version,
    without_wrapper,
)
from explorer.core.probes.cache_check import check_cache
from explorer.core.probes.calibration import query_totals
from explorer.core.probes.copying import copying_scores
from explorer.core.speed.runner import Runner
from explorer.policies import Dense
from explorer.policies.base import Head, ScoreBasedPolicy
from explorer.policies.formats import Format
from explorer.text.vocabulary import Vocabulary


class Model:
    """What `load` and `wrap` return; use those to make one.

    It follows what is done to `hf_model`, and can be pickled, for executors in other processes.
    """

    runner: Runner
    self_check: str

    def __init__(self, hf_model: Any, tokenizer: Any = None, compile: bool | str = "auto") -> None:
        self._compile = compile
        self.hf_model = hf_model
        self.tokenizer = tokenizer
        self.last_change = ""
        self.notes: list[str] = []  # on how it was loaded
        self._snapshot: ModelSnapshot | None = None
        self._by_name: Callable[[str], Model] | None = None
        self._checking = False  # its own self-check is running
        self._refused = False  # the last examination failed
        self._changes = 0
        self._calibrated_for: object = None
        self._calibration: Sequence[Tensor] = ()
        self.refresh()

    def __repr__(self) -> str:
        return f"Model({self.name}, {self.device}, {self.dtype})"

    def __reduce__(self) -> tuple[Callable[..., "Model"], tuple[Any, ...]]:
        self.refresh()
        if self._by_name and self._loaded == self.fingerprint():
            return self._by_name, (self._loaded,)
        return Model, (self.hf_model, self.tokenizer, self._compile)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        return Model(copy.deepcopy(self.hf_model, memo), self.tokenizer, self._compile)

    def travel_by_name(self, load: Callable[[str], "Model"]) -> None:
        """Pickle `load` instead of the weights, for as long as the model is not changed.

        It is called with the fingerprint that the model it returns must have.
        """
        self._by_name = load
        self._loaded = self.fingerprint()

    @property
    def anatomy(self) -> Anatomy:
        return self.runner.anatomy

    @property
    def config(self) -> Any:
        return self.runner.network.config

    @property
    def device(self) -> str:
        return "+".join(dict.fromkeys(str(layer.device) for layer in self.anatomy.layers))

    @property
    def dtype(self) -> str:
        return str(self.anatomy.dtype).removeprefix("torch.")

    @property
    def trained_length(self) -> int | None:
        return self.anatomy.trained_length

    @property
    def head_grid(self) -> list[list[Head]]:
        """[layers, groups]: the key-value head whose keys lie behind each entry of an array."""
        anatomy = self.anatomy
        grid = []
        for layer in anatomy.layers:
            owner = layer if layer.borrows_from is None else anatomy.layers[layer.borrows_from]
            repeats = anatomy.groups // owner.groups
            grid.append([(owner.number, group // repeats) for group in range(anatomy.groups)])
        return grid

    @cached_property
    def copying_by_head(self) -> np.ndarray:
        with TENSOR_LOCK:
            return copying_scores(self, self.vocabulary)

    @property
    def copying_scores(self) -> np.ndarray:
        """[layers, groups]: how well each group's best head copies from far back."""
        by_group = self.copying_by_head.reshape(len(self.anatomy.layers), self.anatomy.groups, -1)
        return by_group.max(-1)

    def format_misfit(self, stored: Format) -> str:
        return limits.format_misfit(self.anatomy, self.hf_model.config, stored)

    def calibration(self, scorer: ScoreBasedPolicy) -> Sequence[Tensor]:
        """Return by layer the totals of a scorer's calibration text. A built-in one's are kept."""
        if (text := scorer.calibration_text()) is None:
            return ()
        key = type(scorer), text, self.revision()
        if not scorer.is_built_in() or self._calibrated_for != key:
            ids = self.vocabulary.ids(text, "calibration", self.trained_length)
            self._calibration = query_totals(self, scorer, ids)
            self._calibrated_for = key
        return self._calibration

    def weights_checksum(self) -> str:
        """Read all weights, and return a digest that differs if any of them does."""
        with TENSOR_LOCK:
            return weights_checksum(self.hf_model)

    def fingerprint(self) -> str:
        """Return a digest of the weights, and of the config and the adapters' settings."""
        return self.weights_checksum() + settings_checksum(self.hf_model)

    def revision(self) -> tuple[int, int]:
        """Return a value that differs once `hf_model` has changed. It is quick.

        It misses only an edit through a weight's `.data`, which PyTorch does not count.
        """
        self.refresh()
        weights = (each for each in self.hf_model.parameters() if not each.is_inference())
        return self._changes, sum(each._version for each in weights)  # noqa: SLF001

    def refresh(self) -> None:
        """Take up any change to `hf_model`."""
        with TENSOR_LOCK:
            if self._checking:
                return
            hf_model = without_wrapper(self.hf_model)
            snapshot = self._snapshot
            change: ModelChange | None = ModelChange("hf_model", may_move_attention=True)
            if snapshot and snapshot.model is hf_model:
                change = snapshot.change()
            if self._refused:  # even if the change has been undone, our passes are still of it
                where = change.where if change else self.last_change
                change = ModelChange(where, may_move_attention=True)
            if change is None:
                return
            self.last_change = change.where
            self._by_name = None
            self._changes += 1
            vars(self).pop("copying_by_head", None)
            if change.may_move_attention:
                self._refused = True
                self._examine(hf_model)
                self._refused = False
            else:
                self.runner = Runner(hf_model, self.anatomy)
            self._snapshot = ModelSnapshot(hf_model)
            if self._compile:
                self.runner.speed_up(hf_model, self._compile)

    def _examine(self, hf_model: Any) -> None:
        if not isinstance(hf_model, transformers.PreTrainedModel):
            kind = type(hf_model).__name__
            raise ValueError(f"hf_model must be a transformers model, not {kind}")
        self.name: str = hf_model.name_or_path or type(hf_model).__name__
        check_version()
        check_kind(self.name, hf_model.config)
        if hf_model.get_output_embeddings() is None:
            raise ValueError(f"{self.name} predicts no tokens; load it with AutoModelForCausalLM")
        embedding = hf_model.get_input_embeddings().weight
        self.vocabulary = Vocabulary(self.tokenizer, len(embedding), self.name)
        changed = f" since its change ({self.last_change})" if hasattr(self, "runner") else ""
        refusal = f"{self.name} cannot be run{changed}"
        self._checking = True
        try:
            with memory_advice(), without_autocast():
                self.runner = Runner(hf_model)
                against_stock = self_check(hf_model, self.anatomy, self.vocabulary, self._read)
                self.self_check = f"{against_stock}; {check_cache(self.anatomy)}"
        except UnsupportedModelError as error:
            advice = "" if embedding.dtype == torch.float32 else TRY_FLOAT32
            raise UnsupportedModelError(f"{refusal}: {error}{advice}") from None
        except (RuntimeError, TypeError, AttributeError, LookupError, ValueError) as error:
            raise UnsupportedModelError(
                f"{refusal}: a trial with our attention function raised {error!r}, on transformers "
                f"{transformers.__version__} (supported: {SUPPORTED_TRANSFORMERS})"
            ) from error
        finally:
            self._checking = False

    def _read(self, pieces: list[list[int]], start: int) -> tuple[Tensor, Tensor]:
        """Read for the self-check, as its `Read` describes.

        Three pieces take the three forms of attention: fused, single, and with weights.
        """
        *earlier, last = pieces
        count = sum(map(len, pieces))
        engine = Engine(self, Dense())
        engine.skip(start, count)
        if self.anatomy.reads_singly:
            earlier.append(last[:-1])
            last = last[-1:]
        logits = [each.logits for part in earlier for each in engine.read(part, logits=len(part))]
        tried = engine.attempt(last)
        layers = []
        for layer in range(len(self.anatomy.layers)):
            origins, by_column = tried.attention(layer)
            by_token = by_column.new_zeros(*by_column.shape[:2], count)
            layers.append(by_token.index_add(2, (origins - start).clamp(min=0), by_column).cpu())
        self.logits_device = tried.logits.device
        return torch.cat([*logits, tried.logits]).cpu(), torch.stack(layers)


@checks.known_keywords
def wrap(hf_model: Any, tokenizer: Any = None, *, compile: bool | str = "auto") -> Model:
    """Use a transformers or PEFT model that you have. It is not changed, nor a weight copied."""
    return Model(hf_model, tokenizer, checks.one_of("compile", compile, ("auto", True, False)))


def require_model(model: Any) -> Model:
    if not isinstance(model, Model):
        raise ValueError(f"model must come from load() or wrap(), not be a {type(model).__name__}")
    model.refresh()
    return model
