"""Between text and tokens, without losing a character either way."""

import operator
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress, pairwise
from typing import Any

import numpy as np

from explorer import reader

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_LONGEST_WAIT = 8  # tokens; bytes that make no character by then never will
_UNSURE = 256  # tokens before a cut in a text, which the rest of it might have changed
_PIECE, _OVERLAP = 200_000, 8_000  # characters that are tokenized at a time
_AGREEING = 32  # tokens
_MOST_IDS = 50_000_000  # at a time
# Byte-level tokenizers write printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int, model: str = "the model") -> None:
        self.tokenizer, self._model = tokenizer, model
        self.size = size
        self._labels: dict[int, str] = {}

    def ids(
        self, text: str | Iterable[int], name: str = "text", most: int | None = None
    ) -> list[int]:
        """A whole text's token ids, or the first `most`, at the cost of about that many."""
        if not isinstance(text, str):
            return self.check(text, name)[:most]
        end = len(text) if most is None else 8 * (most + _UNSURE)
        while True:
            ids = self.encode(text[:end], starts_stream=True)[0]
            if end >= len(text) or len(ids) >= (most or 0) + _UNSURE:
                break
            end *= 2
        return ids[:most]

    def check(self, tokens: Any, name: str) -> list[int]:
        """Token ids from a list, or from what a tokenizer returns for one text."""
        if isinstance(tokens, list | range) and tokens[_MOST_IDS:][:1]:
            raise ValueError(f"{name} has more than {_MOST_IDS:,} token ids; give them in parts")
        try:
            if isinstance(tokens, Mapping):
                _refuse_unused_keys(tokens, name)
                ids, mask = _one_row(tokens["input_ids"]), tokens.get("attention_mask")
                tokens = ids if mask is None else list(compress(ids, _one_row(mask)))
            items = _one_row(tokens)
            if any(isinstance(item, bool) for item in items):
                raise TypeError
            ids = [operator.index(item) for item in items]
        except (TypeError, KeyError):
            raise ValueError(
                f"{name} must be a string or a flat list of token ids, or a batch of one such list"
            ) from None
        for token in ids:
            if not 0 <= token < self.size:
                raise ValueError(
                    f"{name} holds token id {token}, outside the vocabulary (0 to {self.size - 1})"
                )
        return ids

    def encode(self, text: str, starts_stream: bool) -> tuple[list[int], list[str]]:
        """Token ids, and the part of `text` that each completes. The parts join to `text`."""
        if self.tokenizer is None:
            raise ValueError(
                f"text needs a tokenizer, but {self._model} came with none (no tokenizer.json). "
                "Add its files, pass one to wrap(), or feed token ids"
            )
        reader.check_length(text)
        if not text:
            return [], []
        found, spans = self._tokens(text, starts_stream and not self._has_start(text))
        ids = self.check(found, "text")
        if not ids or spans is None:
            return ids, Detokenizer(self).texts(ids)
        starts, ends = spans.T
        # Tokens that share a character overlap, and the character goes to the last of them.
        shares = (starts[1:] < ends[:-1]) & (ends[1:] > 0)
        cuts = np.maximum.accumulate(np.where(shares, starts[1:], ends[:-1])).tolist()
        return ids, [sys.intern(text[start:end]) for start, end in pairwise([0, *cuts, len(text)])]

    def _tokens(self, text: str, special: bool) -> tuple[np.ndarray, np.ndarray | None]:
        """Token ids, and their spans [tokens, 2] if the tokenizer has them.

        A tokenizer takes 200 bytes a character, so a long text is given to it in overlapping
        pieces. Two are joined where they agree for a stretch, and made into one if they do not.
        """
        options = {"add_special_tokens": special, "return_offsets_mapping": True, "verbose": False}

        def piece(start: int, end: int) -> np.ndarray:
            """[tokens, 3]: the id, and where the token starts and ends."""
            encoded = self.tokenizer(text[start:end], **options)
            spans = np.reshape(encoded["offset_mapping"], (-1, 2))
            return np.column_stack([encoded["input_ids"], spans + start * (spans[:, 1:] > 0)])

        if not getattr(self.tokenizer, "is_fast", True):
            return np.array(self.tokenizer(text, **options)["input_ids"], int), None
        start, end, skip, done = 0, _PIECE, 0, []
        tokens = piece(start, end)
        while end < len(text):
            later, join = piece(end - _OVERLAP, end + _PIECE), end - _OVERLAP // 2
            ours, theirs = (int((x[:, 1] >= join).argmax()) for x in (tokens, later))
            stretch = tokens[ours : ours + _AGREEING]
            if ours > skip and np.array_equal(stretch, later[theirs : theirs + _AGREEING]):
                done.append(tokens[skip:ours])
                start, tokens, skip, end = end - _OVERLAP, later, theirs, end + _PIECE
            else:
                end += end - start
                tokens = piece(start, end)
        tokens = np.concatenate([*done, tokens[skip:]]).astype(int)
        return tokens[:, 0], tokens[:, 1:]

    def _has_start(self, text: str) -> bool:
        """Whether `text` spells out the tokens that the tokenizer puts first, as templates do."""
        encoded = self.tokenizer(text[:_UNSURE], return_special_tokens_mask=True, verbose=False)
        ids, added = encoded["input_ids"], [*encoded["special_tokens_mask"], 0].index(0)
        return added > 0 and ids[:added] == ids[added : 2 * added]

    def decode(self, ids: list[int]) -> str:
        if self.tokenizer is None:
            return ""
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def label(self, token: int) -> str:
        if token not in self._labels:
            self._labels[token] = self._make_label(token)
        return self._labels[token]

    def _make_label(self, token: int) -> str:
        piece = self.tokenizer.convert_ids_to_tokens(token) if self.tokenizer else None
        if piece is None:
            return f"#{token}"
        text = self.decode([token])
        if _BROKEN not in text:
            # SentencePiece drops the space of a first token.
            return f" {text}" if piece.startswith("▁") and not text.startswith(" ") else text
        if lone := re.fullmatch(r"<0x(\w\w)>", piece):
            return f"‹{lone[1]}›"
        if all(character in _BYTE_OF for character in piece):
            return f"‹{bytes(_BYTE_OF[character] for character in piece).hex(' ').upper()}›"
        return str(piece)


def common_start(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return with how many equal tokens, or characters, two texts begin."""
    pairs = enumerate(zip(first, second, strict=False))
    return next(
        (at for at, (ours, theirs) in pairs if ours != theirs), min(len(first), len(second))
    )


def _refuse_unused_keys(encoded: Mapping[str, Any], name: str) -> None:
    """Refuse what a processor gives beside the ids, such as a picture, which would be ignored."""
    unused = [key for key in encoded if key not in ("input_ids", "attention_mask")]
    if "token_type_ids" in unused and not any(_one_row(encoded["token_type_ids"])):
        unused.remove("token_type_ids")  # many tokenizers give zeros, which say nothing
    if unused and "input_ids" in encoded:
        raise ValueError(
            f"{name} has {', '.join(map(str, unused))}, which would not be used. Only text is "
            "read, from input_ids and attention_mask"
        )


def _one_row(tokens: Any) -> list[Any]:
    if isinstance(tokens, bytes | bytearray):
        raise TypeError
    items = list(tokens.tolist() if hasattr(tokens, "tolist") else tokens)
    return items[0] if len(items) == 1 and isinstance(items[0], list) else items


class Detokenizer:
    """Gives each token of a stream the text that it completes."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._recent: list[int] = []  # a token for context, then those still waiting
        self._said = 0  # characters of `_recent` that have been given out

    def texts(self, ids: list[int]) -> list[str]:
        if self.vocabulary.tokenizer is None:
            return [""] * len(ids)
        return [sys.intern(self._text(token)) for token in ids]

    def copy(self) -> "Detokenizer":
        twin = Detokenizer(self.vocabulary)
        twin._recent, twin._said = list(self._recent), self._said
        return twin

    def follow(self, ids: list[int]) -> None:
        """Take note of tokens whose text is known already."""
        self._recent = ids[-1:]
        self._said = len(self.vocabulary.decode(self._recent))
        if _BROKEN in self.vocabulary.decode(self._recent):
            # Half a character is no context: it could merge with the bytes that follow.
            self._recent, self._said = [], 0

    def _text(self, token: int) -> str:
        self._recent.append(token)
        text, said = self.vocabulary.decode(self._recent), self._said
        if text.endswith(_BROKEN) and len(self._recent) < _LONGEST_WAIT:
            self._said = max(said, len(text.rstrip(_BROKEN)))
            return text[said : self._said]
        if text.endswith(_BROKEN) and len(text.rstrip(_BROKEN)) > said:
            self._said = len(text.rstrip(_BROKEN))  # a run of tokens that straddle characters
            return text[said : self._said]
        self.follow([token])
        return text[said:]
