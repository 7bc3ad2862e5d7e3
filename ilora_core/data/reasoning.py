"""The marks that a model puts around its reasoning, and a reply's text with those made uniform."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Marks(NamedTuple):
    opening: str  # empty if the model has none
    closing: str


THINK = Marks("<think>", "</think>")  # what the metrics skip
# Marks that no token's name gives away: Gemma 4's, Kimi's, and some that are written as plain text.
_KNOWN = [THINK, Marks("<|channel>thought", "<channel|>"), Marks("◁think▷", "◁/think▷")]
_KNOWN += [Marks("[THINK]", "[/THINK]"), Marks("<|begin_of_thought|>", "<|end_of_thought|>")]
# gpt-oss names a channel between these, by which the metrics find its answer.
_CHANNEL_TOKENS = ("<|channel|>", "<|message|>")


def marks_of(tokenizer: PreTrainedTokenizerBase) -> list[Marks]:
    """The known marks, and pairs of added tokens such as <seed:think> and </seed:think>."""
    added = [token.content for token in tokenizer.added_tokens_decoder.values()]
    tokens = {t.lower(): t for t in added if re.search("think|thought|reason", t, re.IGNORECASE)}
    marks = list(_KNOWN)
    for name, closing in tokens.items():
        for end, start in (("/", ""), ("end", "start"), ("end", "begin")):
            if end in name and name.replace(end, start) in tokens:
                marks.append(Marks(tokens[name.replace(end, start)], closing))
    return marks


def left_open(text: str, marks: Sequence[Marks]) -> Marks | None:
    """The marks of the block that a text has just opened, as some templates' prompts do."""
    return next((m for m in marks if m.opening and text.rstrip().endswith(m.opening)), None)


def with_think_tags(text: str, marks: Sequence[Marks]) -> str:
    for opening, closing in marks:
        text = text.replace(closing, THINK.closing)
        if opening:
            text = text.replace(opening, THINK.opening)
    return text


class Replies:
    """Turns a model's tokens into text with no control tokens, and its reasoning in <think> tags.

    So a saved prediction can be scored again without the model.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, marks: Sequence[Marks], ends: Collection[int]
    ) -> None:
        self.tokenizer, self.marks, self.ends = tokenizer, marks, ends
        spelled = " ".join([*(m.opening + " " + m.closing for m in marks), *_CHANNEL_TOKENS])
        added = tokenizer.added_tokens_decoder.items()
        controls = {number: token.content for number, token in added if token.special}
        self.in_marks = {number: text for number, text in controls.items() if text in spelled}
        self.silent = {*ends, *(controls.keys() - self.in_marks.keys())}

    def is_thinking(self, prompt: Sequence[int]) -> bool:
        """Whether a prompt ends by opening a block of reasoning."""
        tail = [token for token in prompt[-32:] if token >= 0]  # a soft token is negative
        return left_open(str(self.tokenizer.decode(tail)), self.marks) is not None

    def text(self, answer: Sequence[int], is_thinking: bool = False) -> str:
        text = str(self.tokenizer.decode([token for token in answer if token not in self.silent]))
        text = with_think_tags(text, self.marks)
        for number in self.in_marks.keys() & set(answer):  # where they were part of no mark
            if self.in_marks[number] not in (*THINK, *_CHANNEL_TOKENS):
                text = text.replace(self.in_marks[number], "")
        # Reasoning that the prompt opened, and that was cut short, must not pass for an answer.
        is_cut = THINK.closing not in text and not any(token in self.ends for token in answer[-1:])
        return THINK.opening + text if is_thinking and is_cut else text
