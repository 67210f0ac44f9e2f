"""A second face on a transformers model's own submodules, whose calls go through the core."""

import copy
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from explorer import checks
from explorer.compat import generation
from explorer.compat.batch import drop_token_types, require_shown, rows_of, take_cache
from explorer.core import batching
from explorer.core.checked_model import Model
from explorer.core.engine import Engine
from explorer.core.model.anatomy import UnsupportedModelError
from explorer.core.model.guards import with_tensor_lock
from explorer.core.speed.runner import GRAPHS_ONLY
from explorer.core.tried import Pass
from explorer.policies import Policy

_NO_LABEL = -100


def streaming(
    stock: Any, policy: Policy, compile: bool | None = None, tokenizer: Any = None
) -> Any:
    """Return a model like `stock`, whose `forward` and `generate` run under `policy`."""
    return _face(stock, _Writing, _model(stock, tokenizer, compile), policy)


def streaming_base(
    stock: Any, policy: Policy, compile: bool | None = None, tokenizer: Any = None
) -> Any:
    """Return the model under the head of `stock`, whose `forward` runs under `policy`."""
    base = next(each for each in stock.children() if isinstance(each, PreTrainedModel))
    face = _face(base, _Reading, _model(stock, tokenizer, compile), policy)
    ids = torch.tensor([[face.sink_model.vocabulary.size // 2]], device=stock.device)
    with torch.no_grad():
        ours = face(ids).last_hidden_state.float()
        theirs = base(ids).last_hidden_state.float()
    if ours.shape != theirs.shape or not (ours - theirs).norm() <= 0.05 * theirs.norm():
        raise UnsupportedModelError(
            f"{face.sink_model.name} changes its hidden states on their way to the head, so "
            "AutoModel cannot give them; use AutoModelForCausalLM"
        )
    return face


def _model(stock: Any, tokenizer: Any, compile: bool | None) -> Model:
    return Model(stock, tokenizer, GRAPHS_ONLY if compile is None else compile)


def _face(stock: Any, calls: type, model: Model, policy: Policy) -> Any:
    Engine(model, policy)  # so that a refusal or a warning comes now
    face = copy.copy(stock)
    face.__class__ = _face_class(calls, stock.__class__)
    vars(face).pop("forward", None)  # Accelerate's, which is bound to the stock face
    face.sink_model = model
    face.sink_policy = policy
    return face


@cache
def _face_class(calls: type, stock: type) -> type:
    # The name stays, because save_pretrained writes it into the config.
    return type(stock.__name__, (calls, stock), {"__module__": stock.__module__})


class _Face:
    """The base of a *face*: a second object with a model's submodules, but with our methods."""

    sink_model: Model
    sink_policy: Policy
    forward: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Both faces share their hooks, which run in the core's passes, and so not here."""
        return self.forward(*args, **kwargs)

    @torch.no_grad()
    @with_tensor_lock
    def _read(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        options: dict[str, Any],
        wanted: Callable[[Engine, Pass | None], Tensor],
        last: int,
        may_be_prompt: bool,
    ) -> tuple[Tensor, Tensor, Any]:
        """Return what is `wanted` of the `last` tokens (0 is all), the mask, and the cache.

        `may_be_prompt` says that the call fills a cache for later ones, and scores no text.
        """
        model = self.sink_model
        model.refresh()
        given, past = take_cache(options, model)
        drop_token_types(options)
        for name, value in options.items():
            if value is not None and value is not False:
                raise ValueError(f"{name} is not supported with a sink cache")
        ids, mask, texts = rows_of(model, input_ids, attention_mask)
        if not any(texts):
            raise ValueError("attention_mask hides every token of input_ids")
        rows = past.resume(model, self.sink_policy, len(texts))
        require_shown(rows, attention_mask, ids)
        if not may_be_prompt:
            for row, tokens in zip(rows, texts, strict=True):
                _refuse_prompt(row.engine, len(tokens))
        past.spread(len(texts))

        kept = min(last or ids.shape[1], ids.shape[1])
        found: Any = None  # [rows, kept, …], once a chunk has shown its width and precision

        def note(number: int, done: int, tried: Pass | None) -> None:
            nonlocal found
            chunk = wanted(past.rows[number].engine, tried).to(ids.device)
            if found is None:
                found = torch.zeros(
                    (len(texts), kept, chunk.shape[1]), dtype=chunk.dtype, device=ids.device
                )
            in_ids = mask[number].nonzero()[done - len(chunk) : done, 0]
            in_found = in_ids - (ids.shape[1] - kept)
            is_kept = in_found >= 0
            found[number, in_found[is_kept]] = chunk[is_kept]

        jobs = (
            row.read(texts[number], kept, note=partial(note, number))
            for number, row in enumerate(past.rows)
        )
        deque(batching.run(jobs), maxlen=0)
        return found, mask, given


def _refuse_prompt(engine: Engine, length: int) -> None:
    """Refuse a feed that the policy would cut only after its last output has been computed."""
    policy = engine.policy
    if len(engine) or not policy.rules.needs_prompt:
        return
    if policy.rules.pins_prompt:
        sizes = [policy.size or length]
    else:
        sizes = [head.capacity for layer in engine.spec.for_prompt(length).heads for head in layer]
    if min(sizes) < length:
        raise ValueError(
            f"{policy.label} evicts nothing until its prompt has ended, so the outputs and the "
            "loss of this first call (labels=, log-likelihoods) would be Dense's. Read the "
            "prompt with use_cache=True and no labels, and score what follows it with that "
            "cache; or use generate, as lm-eval's generate_until tasks do"
        )


def _asks_for_cache(use_cache: bool | None, options: dict[str, Any]) -> bool:
    return bool(use_cache) or "past_key_values" in options or "cache" in options


def _output(
    kind: type, past: Any, use_cache: bool | None, as_dict: bool | None, **fields: Any
) -> Any:
    if use_cache is not False:
        fields[generation.cache_field(kind)] = past
    return kind(**fields).to_tuple() if as_dict is False else kind(**fields)


class _Reading(_Face):
    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """`to`, `half` and the like must reach the head too, which this face does not show."""
        self.sink_model.hf_model._apply(*args, **kwargs)  # noqa: SLF001
        return self

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
        **options: Any,
    ) -> Any:
        """Read `input_ids` after the cache given as `past_key_values=` or `cache=`, if any."""

        def states_of(_: Engine, tried: Pass | None) -> Tensor:
            assert tried is not None  # only `generate` runs ahead
            return tried.states

        fills = _asks_for_cache(use_cache, options)
        states, _, past = self._read(input_ids, attention_mask, options, states_of, 0, fills)
        return _output(
            BaseModelOutputWithPast, past, use_cache, return_dict, last_hidden_state=states
        )


class _Writing(_Face):
    generation_config: Any
    loss_function: Any
    prepare_inputs_for_generation: Any

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        return_dict: bool | None = None,
        **options: Any,
    ) -> Any:
        """Read `input_ids` after the cache given as `past_key_values=` or `cache=`, if any."""

        def logits_of(engine: Engine, tried: Pass | None) -> Tensor:
            return engine.logits[None] if tried is None else tried.logits

        last = checks.whole("logits_to_keep", logits_to_keep, 0)
        loss = None
        fills = labels is None and (last == 1 or _asks_for_cache(use_cache, options))
        logits, real, past = self._read(input_ids, attention_mask, options, logits_of, last, fills)
        if labels is not None:  # padding predicts nothing, and is not predicted
            scored = (real & pad(real[:, :-1], (1, 0)))[:, -labels.shape[1] :].to(labels.device)
            loss = self.loss_function(logits, labels.where(scored, _NO_LABEL), logits.shape[-1])
        return _output(
            CausalLMOutputWithPast, past, use_cache, return_dict, loss=loss, logits=logits
        )

    def generate(
        self, inputs: Tensor | None = None, generation_config: Any = None, **options: Any
    ) -> Any:
        """Generate as transformers does, also with `policy=` and `decoder=`: see docs/moving.md."""
        if getattr(self.prepare_inputs_for_generation, "__self__", None) is not self:
            raise ValueError(
                "prepare_inputs_for_generation has been replaced, as prompt and prefix tuning do, "
                "which is not supported with a sink cache"
            )
        return generation.generate(
            self.sink_model,
            self.sink_policy,
            self.generation_config,
            options.pop("input_ids", inputs),
            generation_config,
            options,
        )

    def chat(
        self,
        tokenizer: Any,
        query: str,
        history: list[tuple[str, str]] | None = None,
        system: str | None = None,
        **options: Any,
    ) -> tuple[str, list[tuple[str, str]]]:
        """Return the reply and the history with this turn, as first-generation Qwen does."""
        turns = [] if system is None else [("system", system)]
        for asked, answered in history or ():
            turns += [("user", asked), ("assistant", answered)]
        messages = [{"role": role, "content": text} for role, text in (*turns, ("user", query))]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        marks = (getattr(tokenizer, name, None) for name in ("im_end_id", "im_start_id"))
        stops = [[mark] for mark in marks if mark is not None]
        options["stop_words_ids"] = [*(options.get("stop_words_ids") or ()), *stops]
        written = self.generate(torch.tensor([ids]), **options)[0, len(ids) :]
        reply = tokenizer.decode(written, skip_special_tokens=True)
        return reply, [*(history or ()), (query, reply)]
