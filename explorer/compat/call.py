"""Reads a `generate` call's settings into a decoder and the library's own processors."""

from functools import partial
from typing import Any

import torch
import transformers as hf
from torch import Tensor
from torch.nn.functional import pad

from explorer import checks
from explorer.decoders import Contrastive, Decoder, Greedy, Sample
from explorer.policies.base import ENDLESS

_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(["max_new_tokens", "max_length", "min_new_tokens", "min_length", "max_time"]),
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id", "stop_strings"]),
    **dict.fromkeys(["bad_words_ids", "suppress_tokens", "no_repeat_ngram_size", "min_p"]),
    **dict.fromkeys(["return_dict_in_generate", "output_scores", "output_logits"]),
    **dict.fromkeys(["do_sample", "penalty_alpha", "renormalize_logits", "stop_words_ids"]),
    **dict.fromkeys(["temperature", "top_p", "typical_p", "repetition_penalty"], 1.0),
    "top_k": 50,
    "num_return_sequences": 1,
    "prefill_chunk_size": None,
}
# Settings that only tell transformers how to cache or compile, or where a config came from.
_IRRELEVANT = {"use_cache", "cache_implementation", "disable_compile", "transformers_version"}
# Those that act only in beam search, which is refused, or in Qwen's own `chat`.
_IRRELEVANT |= {"early_stopping", "length_penalty", "chat_format", "max_window_size"}
_IRRELEVANT |= {"trust_remote_code"}  # `GenerationConfig.from_pretrained` leaves it on the config
# Settings that say how a token is chosen, which a `decoder=` says for itself.
_OF_DECODERS = ("do_sample", "penalty_alpha", "temperature", "top_k", "top_p", "min_p", "typical_p")
# Settings for which 1, rather than 0 or None, means "off".
_OFF_AT_ONE = {"num_beams", "num_beam_groups", "encoder_repetition_penalty", "guidance_scale"}


class GenerateCall:
    """The settings of one `generate` call: its keywords, over its config, over the model's."""

    def __init__(self, model_config: Any, given_config: Any, keywords: dict[str, Any]) -> None:
        self._asked = _set_in(given_config) | keywords  # in this call
        merged = _set_in(model_config) | self._asked
        known = {*vars(hf.GenerationConfig()), "synced_gpus"}
        if merged.get("cache_implementation") == "quantized":
            raise ValueError("for a quantized cache, use policy=Quantized(Sink())")
        for name, value in merged.items():
            if name in _DEFAULTS or name in _IRRELEVANT or name.startswith("_"):
                continue
            off = value in (None, 1) if name in _OFF_AT_ONE else value is None or _is_off(value)
            if name.startswith("forced_"):  # 0 is a token
                off = value is None
            if not off or (name in keywords and name not in known and value is not None):
                what = f"beam search ({name}={value})" if "beam" in name else name
                raise checks.UnknownKeywordError(
                    f"generate does not support {what}; it takes {', '.join(_DEFAULTS)}"
                )
        self._settings = _DEFAULTS | merged
        eos = self["eos_token_id"]
        self.eos: list[int] = [] if eos is None else torch.as_tensor(eos).flatten().tolist()
        for word in self["stop_words_ids"] or ():  # Qwen's own
            if len(word) != 1:
                raise ValueError("stop_words_ids takes single tokens; for more, use stop_strings")
            self.eos += word

    def __getitem__(self, name: str) -> Any:
        return self._settings[name]

    @property
    def filler(self) -> int:
        """The token that pads a row once it has ended."""
        padding = self["pad_token_id"]
        return int(padding) if padding is not None else next(iter(self.eos), 0)

    def inputs(
        self, ids: Tensor | None, mask: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Fill in the ids and the mask as transformers does, where they are not given."""
        padding = self["pad_token_id"]
        if ids is None and self["bos_token_id"] is not None:
            ids = torch.tensor([[self["bos_token_id"]]])
        if mask is None and isinstance(ids, Tensor) and padding not in (None, *self.eos):
            mask = ids != padding
        return ids, mask

    def kept_outputs(self) -> list[str]:
        names = ("scores", "logits") if self["return_dict_in_generate"] else ()
        return [name for name in names if self[f"output_{name}"]]

    def longest_chunk(self) -> int:
        size = self["prefill_chunk_size"]
        return ENDLESS if size is None else checks.whole("prefill_chunk_size", size, 1)

    def sequences(self, decoder: Decoder | None) -> int:
        """Return how many are written for each prompt."""
        given = self["num_return_sequences"]
        count = 1 if given is None else checks.whole("num_return_sequences", given, 1)
        is_random = decoder is None or (isinstance(decoder, Sample) and decoder.seed is None)
        if count > 1 and not is_random:
            raise ValueError(
                f"num_return_sequences={count} would give the same text each time; add "
                "do_sample=True, or use decoder=Sample() with no seed"
            )
        return count

    def new_tokens(self, prompt: int) -> int:
        if self["max_new_tokens"] is not None:
            return checks.whole("max_new_tokens", self["max_new_tokens"], 1)
        if self["max_length"] is not None:
            return checks.whole("max_length", self["max_length"], prompt + 1) - prompt
        return 20

    def decoder(self, given: Any) -> Any:
        """Return the decoder, or None for transformers' own sampling.

        What the call asks for goes before what the model's own config says.
        """
        if given is not None:
            self._refuse_beside(f"decoder={type(given).__name__}(…)", *_OF_DECODERS)
            if isinstance(given, Sample) and self._asked.get("do_sample") is False:
                raise ValueError("do_sample=False contradicts decoder=Sample(…); give only one")
            return given
        contrasts = self["penalty_alpha"] and (self["top_k"] or 0) > 1
        if self["do_sample"] and (not contrasts or self._asked.get("do_sample")):
            self._refuse_beside("do_sample=True", "penalty_alpha")
            return None
        return Contrastive(self["top_k"], self["penalty_alpha"]) if contrasts else Greedy()

    def _refuse_beside(self, chosen: str, *names: str) -> None:
        for name in names:
            if (value := self._asked.get(name)) and value != _DEFAULTS[name]:
                raise ValueError(
                    f"{name}={value} would have no effect beside {chosen}; give only one"
                )

    def processors(
        self, is_real: Tensor, own: list[Any], decoder: Decoder | None, device: torch.device
    ) -> list[Any]:
        """Return logits processors in transformers' order: penalties, the script's, then warpers.

        `is_real` [rows, tokens] is false where the prompts are padded.
        """
        prompt = is_real.shape[1]
        eos = self.eos
        found = []
        if self["repetition_penalty"] not in (None, 1):
            penalty = hf.RepetitionPenaltyLogitsProcessor(float(self["repetition_penalty"]))
            found.append(partial(_without_padding, penalty, is_real.to(device)))
        if self["no_repeat_ngram_size"]:
            found.append(hf.NoRepeatNGramLogitsProcessor(self["no_repeat_ngram_size"]))
        if self["bad_words_ids"]:
            found.append(hf.NoBadWordsLogitsProcessor(self["bad_words_ids"], eos or None))
        if self["min_new_tokens"] and eos:
            found.append(
                hf.MinNewTokensLengthLogitsProcessor(prompt, self["min_new_tokens"], eos, device)
            )
        elif self["min_length"] and eos:
            found.append(hf.MinLengthLogitsProcessor(self["min_length"], eos, device))
        if self["suppress_tokens"]:
            found.append(hf.SuppressTokensLogitsProcessor(self["suppress_tokens"], device))
        found += own
        warpers = (
            ("temperature", 1, lambda value: hf.TemperatureLogitsWarper(float(value))),
            ("top_k", 0, hf.TopKLogitsWarper),
            ("top_p", 1, hf.TopPLogitsWarper),
            ("min_p", 0, hf.MinPLogitsWarper),
            ("typical_p", 1, hf.TypicalLogitsWarper),
        )
        if decoder is None:
            found += [make(self[key]) for key, off, make in warpers if self[key] not in (None, off)]
        if self["renormalize_logits"]:
            found.append(hf.LogitNormalization())
        return found

    def criteria(self, own: list[Any], tokenizer: Any) -> Any:
        found = hf.StoppingCriteriaList(own)
        if self["max_time"]:
            found.append(hf.MaxTimeCriteria(self["max_time"]))
        if self["stop_strings"]:
            if tokenizer is None:
                raise ValueError("stop_strings needs tokenizer= as well")
            found.append(hf.StopStringCriteria(tokenizer, self["stop_strings"]))
        return found


def _without_padding(penalty: Any, is_real: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
    """Padding is no repetition, so it is shown as a token that the row holds anyway."""
    first_real = ids.gather(1, is_real.int().argmax(1, keepdim=True))
    is_padding = pad(~is_real, (0, ids.shape[1] - is_real.shape[1]))
    return penalty(torch.where(is_padding, first_real, ids), scores)


def _set_in(config: Any) -> dict[str, Any]:
    values = {} if config is None else vars(config)
    return {name: value for name, value in values.items() if value is not None}


def _is_off(value: Any) -> bool:
    return isinstance(value, int | float | list | tuple) and not value
