"""Text to tokens, and a chat to text by the model's own template."""

from __future__ import annotations

import bisect
import datetime
import re
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from ilora_core.cli import InputError
from ilora_core.data.turns import (
    Chat,
    Message,
    as_json,
    turn,
    with_calls_in_text,
    with_reasoning_in_text,
    with_tools_in_text,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Plain text to tokens.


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


# The marks that a model puts around its reasoning, and a reply's text with those made uniform.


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


# Turns to text, by the model's own chat template.

# What a template is told that today is, so that a run's tokens never change. Llama 3.1's default.
DATE = datetime.datetime(2024, 7, 26)
_THINKING_SWITCHES = {"enable_thinking": "false", "thinking": "false", "thinking_budget": "0"}
# Spells a chat out as a run with no chat template does. See `plain_prompt`.
PLAIN_TEMPLATE = (
    "{% if messages | length == 1 and messages[0]['role'] == 'user' %}{{ messages[0]['content'] }}"
    "{% else %}{% for m in messages %}{{ m['role'] + ': ' + m['content'] + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}{% endif %}"
)
_MARK = "zq7mark"  # put into a chat, to see whether and where the template writes it
_UNSEEN = "\ufdd1"  # a noncharacter that hides a word from the template, and is then removed


def _with_fixed_date(source: str) -> str:
    """A template whose `strftime_now` gives DATE. Only a macro can stand in for that function."""
    codes = [f"%{letter}" for letter in "aAbBdHIjmMpSyYFTzZ"]
    values = {"%-d": str(DATE.day), "%e": str(DATE.day), "%-m": str(DATE.month)}
    values |= {code: DATE.strftime(code) for code in codes}
    filters = "".join(f" | replace('{code}', '{value}')" for code, value in values.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}" + source


class ChatTemplate:
    """A tokenizer's template, with its date fixed. Control tokens in a chat's text stay text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, source: str | None = None) -> None:
        self.tokenizer, self.source = tokenizer, source  # which takes the place of its own
        self.controls = control_tokens(tokenizer)
        self.control = re.compile("|".join(map(re.escape, self.controls)) or "(?!)")
        self.spelled: dict[str, None] = {}  # the parts of chats that it has no place for
        # The template of a model that sees may take a turn's content only as a list of parts.
        self.takes_parts = False
        self.takes_parts = not self._shows_role([turn("user", "a")], "user")

    def render(self, chat: Chat, add_generation_prompt: bool = False) -> str:
        tools = chat.tools or None
        messages = [_for_template(message) for message in chat.messages]
        first = next((m for m in messages if m["role"] == "user"), messages[0])["content"]
        if self.takes_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        try:
            source = self.source or self.tokenizer.get_chat_template(tools=tools)
            text = self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=_with_fixed_date(source) if "strftime_now" in source else source,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
            )
        except Exception as error:  # a template raises what it likes
            cause = f"the model's chat template refuses {first[:40]!r} ({error})"
            raise InputError(f"{cause}; correct its turns") from None
        return str(text).replace(_UNSEEN, "")

    def prompt(self, chat: Chat) -> str:
        """The text that asks for the chat's last turn."""
        return self.render(Chat(chat.messages[:-1], chat.tools), add_generation_prompt=True)

    def end_of_turn(self) -> str:
        """The control token with which the template closes the assistant's turn."""
        text = self.render(Chat([turn("user", "a"), turn("assistant", _MARK)], []))
        after_answer = text.partition(_MARK)[2].lstrip()
        return next(filter(after_answer.startswith, self.controls), str(self.tokenizer.eos_token))

    @cached_property
    def marks(self) -> list[Marks]:
        """What may stand around reasoning: first what the template puts there, if it shows any."""
        question, answer = turn("user", "a"), turn("assistant", _MARK.upper())
        text = self._text_or_nothing([question, answer | {"reasoning_content": _MARK}])
        before, _, after = text.partition(_MARK)
        closing, is_shown, _ = after.partition(_MARK.upper())
        known = marks_of(self.tokenizer)
        if not is_shown or not closing.strip() or any(m.closing in closing for m in known):
            return known
        # The opening is what the prompt or an earlier answer, which has no reasoning, goes without.
        history = self._text_or_nothing([question, answer, question])
        others = self.prompt(Chat([question, answer], [])), history
        start = min(shared_length(before, other) for other in others)
        return [Marks(before[start:].strip(), closing.strip()), *known]

    def answered(self, chat: Chat) -> tuple[str, int]:
        """The chat's text up to the token that closes its last turn, and where that turn starts."""
        text, prompt = self.render(chat), self.prompt(chat)
        start = len(prompt)
        if not text.startswith(prompt):  # it may write a think block only when it generates
            marked = self.render(Chat([*chat.messages[:-1], turn("assistant", _MARK)], chat.tools))
            start = shared_length(text, marked.rpartition(_MARK)[0] or prompt)
            text, start = prompt + self._after(prompt, text, start), len(prompt)
        if left_open(prompt, self.marks):
            # Else the line break that ends the prompt and the one that starts an empty block of
            # reasoning would be trained as one token, which decoding never meets.
            text = prompt + BREAK + text[start:]
        end = self.tokenizer.eos_token
        closings = list(re.finditer(rf"({re.escape(end)}\s*)+", text[start:]))
        if closings:
            return text[: start + closings[-1].start() + len(end)], start
        return text[:start] + text[start:].rstrip(), start

    def _after(self, prompt: str, text: str, start: int) -> str:
        """The turn from `start` in `text`, as it follows a prompt that `text` does not begin with.

        A block of reasoning is opened once, and closed before the answer.
        """
        if opened := left_open(text[:start], self.marks):
            start = text.rindex(opened.opening, 0, start)
        answer, marks = text[start:], left_open(prompt, self.marks)
        if not marks:
            return answer
        if answer.lstrip().startswith(marks.opening):
            spacing = prompt.rpartition(marks.opening)[2]
            return answer.lstrip().removeprefix(marks.opening).removeprefix(spacing)
        return answer if marks.closing in answer else marks.closing + answer

    def is_closed(self, text: str) -> bool:
        return text.endswith((self.tokenizer.eos_token, *self.controls))

    def as_text(self, value: Any) -> Any:
        """A chat or a part of it, with a BREAK inside each control token."""
        if isinstance(value, str):
            return self.control.sub(lambda found: found[0][0] + BREAK + found[0][1:], value)
        if isinstance(value, dict):
            return {key: self.as_text(item) for key, item in value.items()}
        return [self.as_text(item) for item in value] if isinstance(value, list) else value

    def fit(self, chat: Chat) -> Chat:
        """The chat, with each part that the template drops or refuses written into a turn's text.

        Templates do not say what they support, so each part is marked, and looked for.
        """
        messages, tools = self.as_text(chat.messages), self.as_text(chat.tools)
        if any("tool_calls" in message for message in messages):
            messages = self._fit_calls(messages)
        if not self._shows_role(messages, "tool"):
            messages = _merged([_tool_result_as_user(message) for message in messages])
            self.spelled["tool results"] = None
        if tools and not self._shows_tools(messages, tools):
            messages, tools = with_tools_in_text(Chat(messages, tools))
            self.spelled["tools"] = None
        if not self._shows_role(messages, "system"):
            as_user = [turn("user", m["content"]) if m["role"] == "system" else m for m in messages]
            messages = _merged(as_user)
            self.spelled["system prompts"] = None
        return Chat(self._fit_reasoning(messages), tools)

    def _text_or_nothing(self, messages: list[Message], tools: Sequence[Any] = ()) -> str:
        try:
            return self.render(Chat(messages, list(tools)))
        except InputError:
            return ""

    def _shows_role(self, messages: list[Message], role: str) -> bool:
        count = sum(message["role"] == role for message in messages)
        marked = [m | {"content": _MARK} if m["role"] == role else m for m in messages]
        return not count or self._text_or_nothing(marked).count(_MARK) >= count

    def _shows_tools(self, messages: list[Message], tools: list[Any]) -> bool:
        return self._text_or_nothing(messages, tools) not in ("", self._text_or_nothing(messages))

    def _fit_calls(self, messages: list[Message]) -> list[Message]:
        """Most templates take a call's arguments as an object, and some as JSON text."""
        count = sum(len(message.get("tool_calls", [])) for message in messages)
        probe = {_MARK: "x"}
        for as_text in (False, True):
            text = self._text_or_nothing([_with_arguments(m, as_text, probe) for m in messages])
            fitted = [_with_arguments(message, as_text) for message in messages]
            is_shown = text.count(_MARK) >= count and str(probe) not in text
            if is_shown and self._text_or_nothing(fitted):
                return fitted
        self.spelled["tool calls"] = None
        return [with_calls_in_text(message) for message in messages]

    def _fit_reasoning(self, messages: list[Message]) -> list[Message]:
        """Templates drop earlier turns' reasoning on purpose, so only a last turn's must show."""
        thinking = [n for n, message in enumerate(messages) if "reasoning_content" in message]
        if thinking:
            marked = messages[thinking[-1]] | {"reasoning_content": _MARK}
            if _MARK not in self._text_or_nothing([*messages[: thinking[-1]], marked]):
                messages = [with_reasoning_in_text(message) for message in messages]
                self.spelled["reasoning"] = None
        *earlier, last = messages
        if "</think>" in last["content"]:
            marked = last | {"content": last["content"].replace("</think>", f"{_MARK}</think>")}
            if _MARK not in self._text_or_nothing([*earlier, marked]):
                last = last | {"content": last["content"].replace("</think>", f"</{_UNSEEN}think>")}
        return [*earlier, last]


def without_thinking(tokenizer: PreTrainedTokenizerBase) -> Any:
    """The tokenizer's chat template, changed so that the model answers without thinking first.

    An export takes this template too, so that a server asks as the run did.
    """
    if isinstance(tokenizer.chat_template, dict):  # some models have another one for tools
        return {
            name: _not_thinking(tokenizer, own) for name, own in tokenizer.chat_template.items()
        }
    return _not_thinking(tokenizer, tokenizer.chat_template)


def _not_thinking(tokenizer: PreTrainedTokenizerBase, source: str) -> str:
    chat = Chat([turn("user", "a"), turn("assistant", _MARK)], [])
    marks = ChatTemplate(tokenizer, source).marks
    try:
        for name, off in _THINKING_SWITCHES.items():  # a caller can still turn it on
            switched = f"{{% set {name} = {name} if {name} is defined else {off} %}}{source}"
            prompts = {ChatTemplate(tokenizer, own).prompt(chat) for own in (source, switched)}
            source = switched if len(prompts) > 1 else source
        template = ChatTemplate(tokenizer, source)
        prompt, text = template.prompt(chat), template.render(chat)
    except InputError:  # a row that the template refuses is named later
        return source
    # What a template puts between its prompt and a plain answer, as gpt-oss's final channel.
    closing = text.partition(_MARK)[0].removeprefix(prompt) if text.startswith(prompt) else ""
    if opened := left_open(prompt, marks):
        if opened.closing not in closing:
            closing = f"\n{opened.closing}\n\n" if prompt.endswith("\n") else opened.closing
    elif not any(mark in closing for mark in [*_CHANNEL_TOKENS, *(m.closing for m in marks)]):
        return source
    ending = f"{{% if add_generation_prompt %}}{{{{ {as_json(closing)} }}}}{{% endif %}}"
    return source.removesuffix("\n") + ending


def reasoning_marks(tokenizer: PreTrainedTokenizerBase) -> list[Marks]:
    return ChatTemplate(tokenizer).marks if tokenizer.chat_template else marks_of(tokenizer)


def reply_reader(tokenizer: PreTrainedTokenizerBase, ends: Collection[int]) -> Replies:
    """The reader of a model's replies, which knows the marks of its template if it has one."""
    return Replies(tokenizer, reasoning_marks(tokenizer), ends)


def _for_template(message: Message) -> Message:
    """Templates look for the reasoning under one of three names."""
    if reasoning := message.get("reasoning_content"):
        return message | {"thinking": reasoning, "reasoning": reasoning}
    return message


def _with_arguments(message: Message, as_text: bool, probe: object = None) -> Message:
    """A turn with its calls' arguments, or `probe` in their place, as objects or as JSON text."""
    calls = []
    for call in message.get("tool_calls", []):
        arguments = probe or call["function"]["arguments"]
        if as_text and not isinstance(arguments, str):
            arguments = as_json(arguments)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message


def _tool_result_as_user(message: Message) -> Message:
    if message["role"] != "tool":
        return message
    return turn("user", f"<tool_response>\n{message['content']}\n</tool_response>")


def _merged(messages: list[Message]) -> list[Message]:
    """The turns, with a user's successive ones joined, since many templates must alternate."""
    merged = messages[:1]
    for message in messages[1:]:
        if message["role"] == merged[-1]["role"] == "user":
            merged[-1] = turn("user", f"{merged[-1]['content']}\n\n{message['content']}")
        else:
            merged.append(message)
    return merged
