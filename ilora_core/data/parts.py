"""What a row may add to its prompt: a system prompt, a history, tools, context and options."""

import itertools
import re
import string
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from ilora_core.data.layouts import OPTION_FIELDS, SYSTEM_FIELDS, TOOL_FIELDS, Fields
from ilora_core.data.tables import Row, as_written, text_field
from ilora_core.data.turns import (
    Message,
    as_json,
    has_text,
    history_turns,
    parsed,
    turn,
)

_CONTEXT_FIELDS = ("input", "context", "passage")
_KNOWN = {*SYSTEM_FIELDS, *TOOL_FIELDS, *OPTION_FIELDS, *_CONTEXT_FIELDS, "history"}


@dataclass
class Parts:
    """A prompt, as it is gathered from the fields of one row."""

    used: list[str] = field(default_factory=list)
    system: str = ""
    turns: list[Message] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)  # the lines of the user's last turn
    tools: list[Any] = field(default_factory=list)

    def prompt_turns(self) -> list[Message]:
        turns, text = self.turns, "\n".join(filter(str.strip, self.texts))
        if text and turns and turns[-1]["role"] == "user":
            turns[-1]["content"] = f"{text}\n{turns[-1]['content']}"
        elif text or not turns:
            turns.append(turn("user", text))
        if self.system and turns[0]["role"] != "system":
            turns.insert(0, turn("system", self.system))
        elif self.system and self.system != turns[0]["content"]:
            turns[0]["content"] = f"{self.system}\n{turns[0]['content']}"
        return turns

    def add(self, row: Row, name: str, place: str, first: bool = False) -> None:
        """Add a field that a flag names: in its role if it has one, and else as text."""
        if self._add_in_role(row, name):
            return
        value = row[name]
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            is_options = re.search("option|choice|ending|candidate", name)
            text = "\n".join(_option_lines(value) if is_options else value)
        elif isinstance(value, list | dict):
            text = as_json(as_written(value))
        else:
            text = "" if value is None else text_field(row, name, place)
        self.texts.insert(0 if first else len(self.texts), text)
        self.used.append(name)

    def add_others(self, row: Row, place: str, fields: Fields, is_chat: bool, answer: str) -> None:
        """Add the fields that +NAME asks for and, without --prompt-field, those of a known role."""
        wanted, columns = _wanted(tuple(row), fields)
        # Two or three columns named a, b and c may be anything, unless a letter is the answer.
        is_bare = len(columns) < 4 and columns[:1] == ("a",)
        is_free = columns and not is_chat and set(columns).isdisjoint(self.used)
        if is_free and (not is_bare or answer.strip().lower() in columns):
            self._add_options([row[name] for name in columns], columns, fields)
        for name in reversed(wanted):
            if name in self.used:
                continue
            value = row[name]
            if name in OPTION_FIELDS and not is_chat and not isinstance(parsed(value), str):
                self._add_options(parsed(value), (name,), fields)
            elif name in (*OPTION_FIELDS, *_CONTEXT_FIELDS) and not is_chat:
                if isinstance(value, str) and value.strip() not in "\n".join(self.texts):
                    self.add(row, name, place, first=name in ("context", "passage"))
            else:
                self._add_in_role(row, name)
            if name in fields.added and name not in self.used:
                self.add(row, name, place, first=True)

    def _add_in_role(self, row: Row, name: str) -> bool:
        value = parsed(row[name])
        if name in SYSTEM_FIELDS and isinstance(row[name], str):
            self.system = "\n".join(filter(str.strip, [str(row[name]), self.system]))
        elif name in SYSTEM_FIELDS and isinstance(value, list) and _is_text_parts(value):
            self.system = "\n".join(part["text"] for part in value)
        elif name == "history" and (history := history_turns(value)):
            self.turns[:0] = history
        elif name in TOOL_FIELDS and isinstance(value, list) and has_text(value):
            self.tools += [parsed(tool) for tool in as_written(value)]
        elif name in (*TOOL_FIELDS, "history") and value == []:
            pass
        elif name in OPTION_FIELDS and (lines := _option_lines(value)):
            self.texts += lines
        else:
            return False
        self.used.append(name)
        return True

    def _add_options(self, value: object, names: tuple[str, ...], fields: Fields) -> None:
        lines, prompt = _option_lines(value), "\n".join(self.texts)
        texts = [re.sub(r"^\W*\w[).:]\s*", "", line) for line in lines]
        is_listed = re.search(r"\b[Bb][).:]", prompt) and all(text in prompt for text in texts)
        if lines and (not is_listed or names[0] in fields.added):
            self.texts += lines
            self.used += names


def _is_text_parts(value: list[object]) -> bool:
    return all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value)


def _letter(number: int) -> str:
    return string.ascii_uppercase[number] if number < 26 else str(number + 1)


@lru_cache(maxsize=64)
def _wanted(names: tuple[str, ...], fields: Fields) -> tuple[list[str], tuple[str, ...]]:
    """The fields that may add to a prompt, and the columns that may be its options."""
    allowed = tuple(name for name in names if name in fields.added or not fields.prompt)
    wanted = [name for name in allowed if name in _KNOWN or name in fields.added]
    return wanted, _option_columns(allowed)


def _option_columns(names: tuple[str, ...]) -> tuple[str, ...]:
    """Columns such as A, B, C, D, or option_a, opa, choice1 or ending0 and those that follow."""
    for prefix in ("option_", "option", "choice_", "choice", "answer_", "ending", "op", ""):
        for labels in (string.ascii_lowercase, string.digits, string.digits[1:]):
            columns = tuple(itertools.takewhile(names.__contains__, (prefix + x for x in labels)))
            if len(columns) > 1 and not columns[0].isdigit():
                return columns
    return ()


def _option_lines(value: object) -> list[str]:
    """A line such as "A. text" for each option, or none if the value is no set of options."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = {key: [item.get(key) for item in value] for key in ("label", "text")}
    if isinstance(value, dict) and all(isinstance(value.get(k), list) for k in ("label", "text")):
        labels, texts = value["label"], value["text"]
    elif isinstance(value, dict):
        labels, texts = [name.upper() for name in value], list(value.values())
    elif isinstance(value, list):
        labels, texts = [], value
    else:
        return []
    if not all(isinstance(text, str | int | float | None) for text in texts):
        return []
    if len(labels) != len(texts) or None in labels:
        labels = [_letter(n) for n in range(len(texts))]
    pairs = zip(labels, texts, strict=True)
    options = [(str(label), str(text)) for label, text in pairs if text not in (None, "")]
    if all(re.match(rf"\s*\(?{re.escape(x)}[).:]", text, re.I) for x, text in options):
        return [text for _, text in options]  # they bring their own letters
    return [f"{label}. {text}" for label, text in options]
