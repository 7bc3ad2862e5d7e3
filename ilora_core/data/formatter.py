"""An example to the tokens of one or more forward passes, before any cut by length."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ilora_core.data.encoding import Encoder, Located, encode, start_tokens
from ilora_core.data.examples import Example
from ilora_core.data.reasoning import Replies, with_think_tags
from ilora_core.data.template import ChatTemplate, reasoning_marks
from ilora_core.data.turns import Chat, chat_of, example_of, plain_prompt, role_lines, spelled_out

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Pass(NamedTuple):
    example: Example
    prompt: list[int]
    answer: list[int]  # with its end token
    earlier: Sequence[int] = ()  # the positions in `prompt` of earlier answers that carry loss
    whole_prompt: int = 0  # the length of a chat's prompt before it lost its oldest turns


def answer_text(answer: str, before: str) -> str:
    """An answer as it follows a plain prompt: without outer white space, but with indentation."""
    if re.match(r"\s*?( {2,}|\t) *\S", answer):
        return answer.rstrip()
    return answer.strip() if not before or before[-1].isspace() else f" {answer.strip()}"


class Formatter:
    """Tokenises examples for one model: in its chat template, or else as plain text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, chat_template: bool) -> None:
        self.tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer) if chat_template else None
        self.marks = reasoning_marks(tokenizer)
        self.encoder = Encoder(tokenizer, reads_control_tokens=chat_template)
        self.is_encoder_decoder = getattr(tokenizer, "is_encoder_decoder", False)
        self.end = tokenizer.eos_token_id
        self.start = [] if chat_template else start_tokens(tokenizer)

    def passes(self, examples: Sequence[Example], limit: int, purpose: str) -> Iterator[Pass]:
        """`purpose` is "score", or which assistant turns to train: "last" or "all"."""
        for first in range(0, len(examples), 256):  # the tokenizer's records of a batch are large
            chunk = examples[first : first + 256]
            pairs = self._pairs([example for example in chunk if not self._is_chat(example)])
            for example in chunk:
                is_chat = self._is_chat(example)
                for one in self._chat_passes(example, limit, purpose) if is_chat else [next(pairs)]:
                    yield self._as_scored(one) if purpose == "score" else one

    def _as_scored(self, one: Pass) -> Pass:
        """With any reasoning in the right answers marked as it is in a prediction."""
        answer = with_think_tags(one.example.answer, self.marks)
        references = tuple(with_think_tags(text, self.marks) for text in one.example.references)
        return one._replace(example=replace(one.example, answer=answer, references=references))

    def _is_chat(self, example: Example) -> bool:
        return self.template is not None or _has_earlier_answer(example)

    def _pairs(self, examples: Sequence[Example]) -> Iterator[Pass]:
        """Prompt and answer are tokenised apart, so training sees the prompt that decoding sees."""
        prompts = [example.prompt for example in examples]
        if self.is_encoder_decoder:
            options = {"split_special_tokens": True, "verbose": False}
            texts = [answer_text(example.answer, "") for example in examples]
            prompt_ids = self.tokenizer(prompts, **options)["input_ids"]
            answer_ids = self.tokenizer(text_target=texts, **options)["input_ids"]
        else:
            texts = [answer_text(example.answer, example.prompt) for example in examples]
            prompt_ids = [self.start + ids for ids in encode(self.tokenizer, prompts)]
            answer_ids = self.encoder.continuations(texts)
        end = [self.end]
        for example, prompt, answer in zip(examples, prompt_ids, answer_ids, strict=True):
            is_closed = self.is_encoder_decoder and answer[-1:] == end
            yield Pass(example, prompt, answer if is_closed else answer + end)

    def _chat_passes(self, example: Example, limit: int, purpose: str) -> Iterator[Pass]:
        """One pass for all the turns that the whole chat shows as they would be generated.

        A template may rewrite earlier turns, as by dropping their think blocks. Those get passes of
        their own, and so do an encoder-decoder model's.
        """
        whole = chat_of(example)
        chat = self.template.fit(whole) if self.template else spelled_out(whole)
        is_apart = purpose == "score" or self.is_encoder_decoder
        last, located = self._last_turn(example, chat, is_apart)
        whole_prompt = len(last.prompt)
        if whole_prompt > limit and _has_earlier_answer(example):
            chat = self._without_oldest_turns(chat, limit)
            last, located = self._last_turn(example, chat, is_apart)
        last = last._replace(whole_prompt=whole_prompt)
        if self.template and "tool_calls" in chat.messages[-1]:  # scored in the template's spelling
            spelling = Replies(self.tokenizer, self.marks, [self.end]).text(last.answer).strip()
            last = last._replace(example=replace(example, answer=spelling))

        parts = _earlier_answers(chat) if purpose == "all" else []
        turns = [(part, *self._answered(part)) for part in parts]
        while True:
            earlier: list[int] = []
            left = []
            for part, text, start in turns:
                if located and len(last.prompt) <= limit and located.text.startswith(text):
                    earlier += self.encoder.span(located, start, len(text))
                else:
                    left.append((part, text, start))
            yield last._replace(earlier=[len(self.start) + position for position in earlier])
            if not left:
                return
            *turns, (part, _, _) = left
            last, located = self._last_turn(example_of(part, "", example.task), part, is_apart)

    def _answered(self, chat: Chat) -> tuple[str, int]:
        """The chat's text to the end of its last turn, and where that turn starts."""
        if self.template:
            return self.template.answered(chat)
        prompt = role_lines(chat.messages[:-1])
        return f"{prompt} {chat.messages[-1]['content']}", len(prompt)

    def _last_turn(
        self, example: Example, chat: Chat, is_apart: bool
    ) -> tuple[Pass, Located | None]:
        """The pass that trains the chat's last turn, and the text in which to find earlier ones."""
        if not self.template:
            prompt, content = plain_prompt(chat.messages[:-1]), chat.messages[-1]["content"]
            if is_apart:
                return next(self._pairs([Example(prompt, content)]))._replace(example=example), None
            located = self.encoder.locate(prompt)
            answer = self.encoder.continuation(answer_text(content, prompt))
            return Pass(example, self.start + located.ids, [*answer, self.end]), located
        text, start = self.template.answered(chat)
        end = [] if self.template.is_closed(text) else [self.end]
        if is_apart:  # no token of the prompt may depend on the answer
            answer = self.encoder.continuation(text[start:])
            return Pass(example, self.encoder.opening(text[:start]), answer + end), None
        located = self.encoder.locate(text)
        first = self.encoder.span(located, start, len(text)).start
        return Pass(example, located.ids[:first], located.ids[first:] + end), located

    def _without_oldest_turns(self, chat: Chat, limit: int) -> Chat:
        """The system prompt, and as many of the latest exchanges as fit, but at least one.

        Within that last one, the user's request stays, and the oldest tool calls go.
        """
        messages = chat.messages
        system = messages[:1] if messages[0]["role"] == "system" else []
        roles = [message["role"] for message in messages[:-1]]
        requests = [n for n, role in enumerate(roles) if role == "user"]
        if not requests:
            return chat
        last = requests[-1]
        openings = requests + [n for n in range(last + 2, len(roles)) if roles[n] == "assistant"]

        def since(opening: int) -> Chat:
            request = [messages[last]] if opening > last else []
            return Chat(system + request + messages[opening:], chat.tools)

        def fits(opening: int) -> bool:
            shortened, _ = self._last_turn(Example("", ""), since(opening), is_apart=True)
            return len(shortened.prompt) <= limit

        return since(openings[bisect.bisect_left(openings, True, hi=len(openings) - 1, key=fits)])


def _earlier_answers(chat: Chat) -> list[Chat]:
    """The chat up to each earlier turn that carries loss: the assistant's, if it answers any."""
    parts = []
    for number, message in enumerate(chat.messages[1:-1], 2):
        if message["role"] == "assistant" and message.get("weight") != 0:
            parts.append(Chat(chat.messages[:number], chat.tools))
    return parts


def _has_earlier_answer(example: Example) -> bool:
    return any(role == "assistant" for role, _ in example.turns)
