"""Tasks to tokens: each example becomes one or more forward passes, cut to the length limits."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from ilora_core.cli import InputError, say
from ilora_core.data.documents import with_title
from ilora_core.data.examples import Example, Task, draw
from ilora_core.data.template import (
    ChatTemplate,
    Encoder,
    Located,
    Replies,
    control_tokens,
    cut_middle,
    encode,
    reasoning_marks,
    start_tokens,
    text_start,
    with_think_tags,
    without_thinking,
)
from ilora_core.data.turns import (
    Chat,
    chat_of,
    example_of,
    plain_prompt,
    role_lines,
    spelled_out,
    turn,
)
from ilora_core.scoring.questions import ANSWER_TOKENS, QUESTIONS, as_asked

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# An example to the tokens of one or more forward passes, before any cut by length.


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

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, chat_template: bool, may_think: bool = True
    ) -> None:
        self.tokenizer = tokenizer
        source = without_thinking(tokenizer) if chat_template and not may_think else None
        source = source["default"] if isinstance(source, dict) else source
        self.template = ChatTemplate(tokenizer, source) if chat_template else None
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


# Tasks to tokens, cut to the limits on length.

_LEAST_PROMPT, _LEAST_ANSWER = 512, 128  # no limit that is chosen from the data is lower
_NO_LIMIT = 10**9
_Passes = dict[str, list[Pass]]  # a task's, for "train", "test" and "validation"


@dataclass(frozen=True)
class TokenRules:
    """How examples become tokens. A limit of None is chosen from the data."""

    chat_template: bool
    train_turns: str
    max_prompt_tokens: int | None
    max_answer_tokens: int | None
    room: int  # the longest example that the model's context and the memory allow
    seed: int  # picks the reference that is trained on
    stops_early: bool = False  # decode no further than the task's usual answers need


def tokenize(
    tasks: Sequence[Task], tokenizer: PreTrainedTokenizerBase, rules: TokenRules
) -> tuple[list[Task], int, int]:
    """The tasks with their tokens, and the limits on prompts and on answers that were applied."""
    formatter = Formatter(tokenizer, rules.chat_template)
    for task in tasks:
        if task.is_text and formatter.is_encoder_decoder:
            fix = "choose a causal model, or give rows with a prompt and an answer"
            cause = f"{task.name} is plain text, which an encoder-decoder model cannot learn from"
            raise InputError(f"{cause}; {fix}")
    passes = [_passes(t, formatter, rules, rules.max_prompt_tokens or _NO_LIMIT) for t in tasks]
    everything = [one for own in passes for part in own.values() for one in part]
    limits = _limits(everything, rules, formatter.is_encoder_decoder)
    if not rules.max_prompt_tokens and any(len(one.prompt) > limits[0] for one in everything):
        passes = [_passes(task, formatter, rules, limits[0]) for task in tasks]  # chats lose turns
    tokenized = []
    for task, own in zip(tasks, passes, strict=True):
        _warn_of_control_tokens(task, tokenizer)
        say(_summary(task, own, *limits))
        train, test, validation = ([_cut(one, *limits) for one in part] for part in own.values())
        if rules.stops_early and test:
            test = _with_answer_limits(test, train)
        train += _windows(task.train, tokenizer, rules.room)
        test += _windows(task.test, tokenizer, rules.room)
        validation += _windows(task.validation, tokenizer, rules.room)
        tokenized.append(replace(task, train=train, test=test, validation=validation))
    if formatter.template and formatter.template.spelled:
        parts = ", ".join(formatter.template.spelled)
        say(f"Written into the turns' text, since the chat template has no place for them: {parts}")
    return tokenized, *limits


def _passes(task: Task, formatter: Formatter, rules: TokenRules, limit: int) -> _Passes:
    parts = task.train, task.test, task.validation
    train, test, validation = ([e for e in part if not e.is_text] for part in parts)
    drawn = [_with_one_reference(example, rules.seed) for example in train]
    try:
        return {
            "train": list(formatter.passes(drawn, limit, rules.train_turns)),
            "test": list(formatter.passes(test, limit, "score")),
            "validation": list(formatter.passes(validation, limit, rules.train_turns)),
        }
    except InputError as error:
        raise InputError(f"{task.name}: {error}") from None


def _windows(
    examples: Sequence[Example], tokenizer: PreTrainedTokenizerBase, room: int
) -> list[Example]:
    """The windows among these, with loss on every token. One that does not fit becomes several."""
    windows, start = [e for e in examples if e.is_text], (text_start(tokenizer),)
    tokenized = []
    for window, ids in zip(windows, encode(tokenizer, [*map(with_title, windows)]), strict=True):
        if window.ends_text:  # as in pretraining
            ids.append(tokenizer.eos_token_id)
        for first in range(0, len(ids), room - 1):
            own = tuple(ids[first : first + room - 1])
            tokenized.append(replace(window, prompt_ids=start, answer_ids=own))
    return tokenized


def _limits(passes: Sequence[Pass], rules: TokenRules, has_encoder: bool) -> tuple[int, int]:
    """Limits that fit the longest prompt and answer or, where both cannot fit, share the room."""
    longest = max((len(one.prompt) for one in passes), default=0)
    prompt, answer = rules.max_prompt_tokens, rules.max_answer_tokens
    if not answer:
        answer = max([_LEAST_ANSWER, *(len(one.answer) for one in passes)])
        left = rules.room - 1 - (0 if has_encoder else min(longest, prompt or longest))
        answer = min(answer, max(left, rules.room // 2))
    if not prompt:
        left = rules.room - (0 if has_encoder else answer + 1)
        prompt = max(min(max(longest, _LEAST_PROMPT), left), 2)
    return prompt, answer


def _with_answer_limits(test: Sequence[Example], train: Sequence[Example]) -> list[Example]:
    """One very long answer must not make a model that rambles do so for long on every example."""
    lengths = sorted(len(example.answer_ids) for example in train or test)
    usual = max(2 * lengths[len(lengths) * 9 // 10], _LEAST_ANSWER)
    return [replace(e, answer_limit=max(usual, len(e.answer_ids))) for e in test]


def encode_prompts(
    tokenizer: PreTrainedTokenizerBase, texts: Sequence[str], chat_template: bool, system: str = ""
) -> list[list[int]]:
    """Each text's tokens as a run's prompt, uncut, and after any `system` prompt.

    Only the first words of a reply to these are read, so the model is asked not to think.
    """
    before = [turn("system", system)] if system else []
    chats = [Chat([*before, turn("user", text), turn("assistant", "a")], []) for text in texts]
    examples = [example_of(chat, "", "") for chat in chats]
    passes = Formatter(tokenizer, chat_template, may_think=False).passes(
        examples, _NO_LIMIT, "score"
    )
    return [one.prompt for one in passes]


def prompt_examples(
    tokenizer: PreTrainedTokenizerBase,
    texts: Sequence[str],
    chat_template: bool,
    limit: int,
    system: str = "",
) -> list[Example]:
    """Texts as prompts with no answer, tokenised and cut as a run's are."""
    pairs = zip(texts, encode_prompts(tokenizer, texts, chat_template, system), strict=True)
    return [Example(text, "", prompt_ids=cut_middle(ids, limit)) for text, ids in pairs]


def general_questions(
    tokenizer: PreTrainedTokenizerBase, rules: TokenRules, system: str
) -> list[Example]:
    """The built-in questions as the tuned model would be asked them, under its system prompt."""
    texts = [as_asked(question, rules.chat_template) for question in QUESTIONS]
    limit = max(rules.room - ANSWER_TOKENS, 2)
    return prompt_examples(tokenizer, texts, rules.chat_template, limit, system)


def as_scored(
    rows: Sequence[Example], tokenizer: PreTrainedTokenizerBase, chat: bool, limits: Sequence[int]
) -> list[Example]:
    """Rows of any split, tokenised for decoding as the scored ones are."""
    passes = Formatter(tokenizer, chat).passes(rows, limits[0], "score")
    return _with_answer_limits([_cut(one, *limits) for one in passes], [])


def answered_examples(
    tokenizer: PreTrainedTokenizerBase, pairs: Sequence[Example], limit: int
) -> list[Example]:
    """Prompts and answers as chats, each within `limit` tokens."""
    passes = Formatter(tokenizer, True, may_think=False).passes(pairs, limit // 2, "last")
    return [_cut(one, limit // 2, limit // 2 - 1) for one in passes]


def _with_one_reference(example: Example, seed: int) -> Example:
    if not example.references:
        return example
    return replace(example, answer=draw(example.references, 1, (seed, example.prompt))[0])


def _cut(one: Pass, prompt_limit: int, answer_limit: int) -> Example:
    is_cut = len(one.answer) - 1 > answer_limit  # an end token there would teach it to stop
    return replace(
        one.example,
        prompt_ids=cut_middle(one.prompt, prompt_limit),
        answer_ids=tuple(one.answer[:answer_limit] if is_cut else one.answer),
        earlier_answers=tuple(position - len(one.prompt) for position in one.earlier),
    )


def _summary(task: Task, passes: _Passes, prompt_limit: int, answer_limit: int) -> str:
    counts = [f"{len(task.train)} train", f"{len(task.test)} {task.split}"]
    if task.is_text:
        counts[0] = f"{len(task.train)} windows of text"
        if task.split == "train":
            counts[1] = "none held out"
    if (count := len(passes["train"])) > len(task.train):
        counts[0] += f" (as {count} examples, since some turns need a pass of their own)"
    if task.validation:
        counts.append(f"{len(task.validation)} validation")
    clauses = [f"{task.name}: {', '.join(counts)}, scored by {task.metric}"]
    everything = [one for part in passes.values() for one in part]
    for part, lengths, limit in (
        ("prompt", [max(len(one.prompt), one.whole_prompt) for one in everything], prompt_limit),
        ("answer", [len(one.answer) - 1 for one in everything], answer_limit),
    ):
        if cut := sum(length > limit for length in lengths):
            fix = f"--max-{part}-tokens {max(lengths)} fits all"
            clauses.append(f"{cut} {part}s cut to {limit} tokens ({fix})")
    return "; ".join(clauses)


def _warn_of_control_tokens(task: Task, tokenizer: PreTrainedTokenizerBase) -> None:
    control = re.compile("|".join(map(re.escape, control_tokens(tokenizer))) or "(?!)")
    examples = [*task.train, *task.test]
    matches = (control.search(e.prompt) or control.search(e.answer) for e in examples)
    if found := [match[0] for match in matches if match]:
        cause = f"{len(found)} rows hold control tokens such as {found[0]}, which stay plain text"
        say(f"{task.name}: {cause}")
