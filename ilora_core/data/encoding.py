"""Plain text to tokens."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def encode(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[list[int]]:
    """Tokens of plain text: an "<s>" or "<|endoftext|>" in the data is no control token."""
    ids: list[list[int]] = []
    for start in range(0, len(texts), 256):  # the tokenizer's records of a batch are large
        chunk = list(texts[start : start + 256])
        encoded = tokenizer(
            chunk, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        ids += encoded["input_ids"]
    return ids


def start_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The start-of-text token, for a tokenizer that puts one before every text."""
    first = tokenizer("a")["input_ids"][:1]
    return first if first == [tokenizer.bos_token_id] else []


def text_start(tokenizer: PreTrainedTokenizerBase) -> int:
    """The token that a text follows. A model with no start token has the last text's end there."""
    return int(tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id)


def control_tokens(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """The special tokens, as text, the longest first."""
    tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return sorted(tokens, key=len, reverse=True)


def cut_middle(ids: list[int], limit: int) -> tuple[int, ...]:
    """Keep both ends of a long prompt: the instruction, and the cue for the answer."""
    if len(ids) <= limit:
        return tuple(ids)
    return (*ids[: limit // 2], *ids[limit // 2 - limit :])


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the longest common prefix."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(first), len(second)))


# A Unicode noncharacter, at which a text is tokenised in two. Inside a control token, it makes
# that token plain text.
BREAK = "\ufdd0"


class Located(NamedTuple):
    """A text's tokens, and the characters at which each starts and ends, where those are known."""

    text: str
    ids: list[int]
    starts: Sequence[int] = ()
    ends: Sequence[int] = ()


class Encoder:
    """Tokenises texts and their continuations, with or without reading control tokens in them."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, reads_control_tokens: bool) -> None:
        self.tokenizer = tokenizer
        self.options = {"add_special_tokens": False, "verbose": False}
        self.options["split_special_tokens"] = not reads_control_tokens
        # SentencePiece puts a space before every text. Behind a line break, it does not.
        self.line_break, alone, behind = self._ids(["\n", "a", "\na"])
        self.adds_space = self.line_break + alone != behind

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        return list(self.tokenizer(list(texts), **self.options)["input_ids"]) if texts else []

    def opening(self, text: str) -> list[int]:
        first, *rest = text.split(BREAK)
        return self._ids([first])[0] + [token for ids in self.continuations(rest) for token in ids]

    def continuation(self, text: str) -> list[int]:
        """The tokens of a text that goes on from another, with no space put before it."""
        return [token for ids in self.continuations(text.split(BREAK)) for token in ids]

    def continuations(self, texts: Sequence[str]) -> list[list[int]]:
        if not self.adds_space:
            return self._ids(texts)
        size, behind = len(self.line_break), self._ids([f"\n{text}" for text in texts])
        return [
            ids[size:] if ids[:size] == self.line_break else self._ids([text])[0]
            for text, ids in zip(texts, behind, strict=True)
        ]

    def locate(self, text: str) -> Located:
        if BREAK in text or not self.tokenizer.is_fast:
            return Located(text, self.opening(text))
        encoded = self.tokenizer(text, return_offsets_mapping=True, **self.options)
        offsets = encoded["offset_mapping"]
        return Located(text, encoded["input_ids"], [s for s, _ in offsets], [e for _, e in offsets])

    def span(self, located: Located, start: int, end: int) -> range:
        """The positions of the tokens that hold any of the characters from `start` to `end`."""
        if located.ends:
            first = bisect.bisect_right(located.ends, start)
            return range(first, bisect.bisect_left(located.starts, end))
        first = shared_length(self.opening(located.text[:start]), located.ids)
        return range(first, len(self.opening(located.text[:end])))
