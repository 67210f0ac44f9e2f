"""How a model's predictions depend on each head's output: a dense pass and a backward pass."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import torch
from torch import Tensor, nn

from explorer.core.cache.memory import free_memory
from explorer.core.engine import Engine
from explorer.core.model.anatomy import Anatomy, UnsupportedModelError
from explorer.core.model.guards import TRY_FLOAT32, on_device
from explorer.core.model.network import Network
from explorer.core.model.selfcheck import logits_error, rounding_limit
from explorer.core.preparation import Runnable
from explorer.core.probes.dense_layer import Attended, DenseLayer
from explorer.policies import Dense
from explorer.words import size_text

_PIECE = 2**23  # logits that are held at once
_TRIAL_TOKENS = 64  # a hybrid's recurrent layers pad a text to a multiple of this
_CHECKED_TOKENS = 8  # at the end of a text
_WORKING_SHARE = 2  # of what the forward pass saves, to leave room for the gradients


class Sensitivity(NamedTuple):
    """One layer's part in a dense reading of a text."""

    attended: Attended
    gradient: Tensor  # [tokens, heads, channels], at the layer's output


class Gradients:
    """Passes on a twin of their own, in which no weight takes a gradient."""

    def __init__(self, model: Runnable, hf_model: Any) -> None:
        self._model = model
        with _with_autograd():
            self._network = Network(hf_model, differentiable=True)
            self._network.attend_in(model.runner.anatomy)
            _freeze(self._network.twin)

    def require_backward(self, ids: list[int]) -> None:
        """Refuse a model that has no backward pass, or no memory for one over `ids`.

        Passes over the first few tokens show both.
        """
        if any(weight.is_meta for weight in self._network.twin.parameters()):
            raise UnsupportedModelError(
                "this model's layers are offloaded, and a backward pass would hold them all on "
                "the device; load it where it fits whole"
            )
        try:
            self.of(ids[:2], [1])
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            raise UnsupportedModelError(f"this model has no backward pass: {cause}") from error

        # What is saved of the weights is the same in both passes, and so drops out.
        count = min(_TRIAL_TOKENS, len(ids) // 2)
        growth = self._saved_bytes(ids[: 2 * count]) - self._saved_bytes(ids[:count])
        for device, size in growth.items():
            _require_memory(device, _WORKING_SHARE * size / count, len(ids))

    def of(
        self,
        ids: list[int],
        steps: Sequence[int],
        checkpoint: Callable[[], None] | None = None,
        is_checked: bool = False,
    ) -> list[Sensitivity]:
        """Return by layer the gradient of Σ ± √p log p, over `steps` and the vocabulary.

        The mean of its square, over the random signs, is the Fisher information of the predictions
        after those steps.

        is_checked: the last logits must be those of an engine under `Dense`.
        """
        engine = Engine(self._model, Dense())
        engine.expect(len(ids))
        anatomy = engine.anatomy
        with _with_autograd():
            logits, states, layers = self._run(anatomy, ids, checkpoint, _CHECKED_TOKENS)
            if is_checked:
                _require_same_logits(engine, ids, logits.detach())
            scored = states[list(steps)]
            at_states = torch.cat(list(self._at_states(anatomy, scored.detach(), ids, steps)))
            offsets = [layer.offset for layer in layers]
            gradients = torch.autograd.grad(scored, offsets, at_states)
        if not all(gradient.isfinite().all() for gradient in gradients):
            advice = "" if anatomy.dtype == torch.float32 else TRY_FLOAT32
            raise UnsupportedModelError(f"this model's backward pass overflows{advice}")
        return list(map(Sensitivity, layers, gradients))

    def _saved_bytes(self, ids: list[int]) -> Counter[torch.device]:
        """Return by device what a forward pass keeps for the backward pass."""
        saved: dict[tuple[torch.device, int], torch.UntypedStorage] = {}

        def note(tensor: Tensor) -> None:
            if type(tensor) is Tensor:  # a quantized weight may have no storage
                storage = tensor.untyped_storage()
                saved[tensor.device, storage.data_ptr()] = storage

        with _with_autograd(), torch.autograd.graph.saved_tensors_hooks(note, torch.as_tensor):
            self._run(self._model.runner.anatomy, ids, None, 1)
        sizes: Counter[torch.device] = Counter()
        for (device, _), storage in saved.items():
            sizes[device] += storage.nbytes()
        return sizes

    def _run(
        self, anatomy: Anatomy, ids: list[int], checkpoint: Callable[[], None] | None, logits: int
    ) -> tuple[Tensor, Tensor, list[Attended]]:
        index = torch.arange(len(ids))
        given = torch.stack([torch.tensor(ids), anatomy.told_positions(index, index)])
        layers = [DenseLayer(layer, anatomy.slopes) for layer in anatomy.layers]
        return self._network.run(given, layers, checkpoint, logits)

    def _at_states(
        self, anatomy: Anatomy, states: Tensor, ids: list[int], steps: Sequence[int]
    ) -> Iterator[Tensor]:
        """Yield the gradient at the last hidden `states` [steps, width], a few steps at a time."""
        size = max(1, _PIECE // self._model.config.vocab_size)
        for start in range(0, len(steps), size):
            piece = states[start : start + size].requires_grad_()
            logits = self._logits_of(anatomy, piece)
            chances = logits.detach().softmax(-1)
            signs = random_signs(ids, steps[start : start + size], logits.shape[1])
            at_logits = chances.sqrt().mul_(signs.to(logits.device))
            at_logits.addcmul_(chances, at_logits.sum(-1, keepdim=True), value=-1)
            yield torch.autograd.grad(logits, piece, at_logits)[0]

    def _logits_of(self, anatomy: Anatomy, states: Tensor) -> Tensor:
        """A model may cap or scale its logits, so it runs, on a token whose state is replaced."""
        head = self._network.twin.get_output_embeddings()
        with head.register_forward_pre_hook(lambda *_: (states[None],)):
            return self._run(anatomy, [0], None, 1)[0]


def random_signs(ids: list[int], steps: Sequence[int], vocabulary: int) -> Tensor:
    """Return [steps, vocabulary] of ±1, which depend on nothing but the text and the step."""
    seed = crc32(np.array(ids, "<i4").tobytes())
    drawn = [np.random.default_rng([seed, step]).bytes(vocabulary // 8 + 1) for step in steps]
    bits = np.stack([np.unpackbits(np.frombuffer(each, np.uint8)) for each in drawn])
    return torch.from_numpy(bits[:, :vocabulary].astype(np.int8) * 2 - 1)


@contextmanager
def _with_autograd() -> Iterator[None]:
    """Autograd works in here, whatever mode the caller is in."""
    with on_device(), torch.inference_mode(False), torch.enable_grad():
        yield


def _freeze(twin: nn.Module) -> None:
    """Give a twin views of its weights that take no gradient, and that autograd may save."""
    for module in twin.modules():
        for tensors in (vars(module)["_parameters"], vars(module)["_buffers"]):
            for name, tensor in tensors.items():
                if type(tensor) in (Tensor, nn.Parameter):
                    tensors[name] = _constant(tensor)


def _constant(tensor: Tensor) -> Tensor:
    if not tensor.is_inference():
        return tensor.detach() if tensor.requires_grad else tensor
    # Autograd refuses a tensor that was made in inference mode, but not another over its memory.
    view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    storage: Any = tensor.untyped_storage()
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _require_memory(device: torch.device, token_bytes: float, tokens: int) -> None:
    free = free_memory(device)
    if token_bytes * tokens > free:
        raise ValueError(
            f"a backward pass over {tokens:,} tokens needs about {size_text(token_bytes * tokens)} "
            f"on {device}, where {size_text(free)} is free; that is enough for "
            f"max_tokens={int(free // token_bytes)}"
        )


def _require_same_logits(engine: Engine, ids: list[int], logits: Tensor) -> None:
    passes = engine.read(ids, logits=len(logits))
    expected = torch.cat([tried.logits for tried in passes])[-len(logits) :]
    anatomy = engine.anatomy
    limit = rounding_limit(anatomy)
    if not (error := logits_error(logits, expected)) <= limit:
        advice = "" if anatomy.dtype == torch.float32 else TRY_FLOAT32
        raise UnsupportedModelError(
            f"this model's logits in the pass that takes gradients differ from a stream's by "
            f"{error:.2%}, where rounding would explain {limit:.1%}{advice}"
        )
