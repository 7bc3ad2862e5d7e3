"""What a row may add to its prompt: a system prompt, a history, tools, context and options."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from ilora_core.data.layouts import OPTION_FIELDS, SYSTEM_FIELDS, TOOL_FIELDS, Fields
from ilora_core.data.options import Options, option_columns, option_lines, options_of
from ilora_core.data.spreadsheets import Unusable
from ilora_core.data.tables import Row, as_written, text_field
from ilora_core.data.turns import (
    Message,
    as_json,
    has_text,
    history_turns,
    is_text_part,
    parsed,
    part_text,
    turn,
)

_CONTEXT_FIELDS = ("input", "context", "passage")
_KNOWN = {*SYSTEM_FIELDS, *TOOL_FIELDS, *OPTION_FIELDS, *_CONTEXT_FIELDS, "history"}


@dataclass
class Parts:
    """A prompt, as it is gathered from the fields of one row."""

    fields: Fields
    used: list[str] = field(default_factory=list)
    system: str = ""
    turns: list[Message] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)  # the lines of the user's last turn
    tools: list[Any] = field(default_factory=list)
    options: Options = field(default_factory=list)
    option_columns: tuple[str, ...] = ()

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
        if self._add_in_role(row, name, place):
            return
        value = row[name]
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            if re.search("option|choice|ending|candidate", name):
                self.options = options_of(value)
                value = option_lines(self.options)
            text = "\n".join(value)
        elif isinstance(value, list | dict):
            text = as_json(as_written(value))
        else:
            text = "" if value is None else text_field(row, name, place)
        self.texts.insert(0 if first else len(self.texts), text)
        self.used.append(name)

    def add_others(self, row: Row, place: str, is_chat: bool, answer: str) -> None:
        """Add the fields that +NAME asks for and, without --prompt-field, those of a known role."""
        fields = self.fields
        wanted, columns = _wanted(tuple(row), fields)
        for name in [] if fields.is_older else [*wanted, *columns]:
            if isinstance(row[name], Unusable):
                text_field(row, name, place)  # which refuses it
        # Two or three columns named a, b and c may be anything, unless a letter is the answer.
        is_bare = len(columns) < 4 and columns[:1] == ("a",)
        is_free = columns and not is_chat and set(columns).isdisjoint(self.used)
        if is_free and (not is_bare or answer.strip().lower() in columns):
            self._add_options([row[name] for name in columns], columns)
            self.option_columns = columns
        for name in reversed(wanted):
            if name in self.used:
                continue
            value = row[name]
            is_options = name in OPTION_FIELDS or (name == "endings" and not fields.is_older)
            if is_options and not is_chat and not isinstance(parsed(value), str):
                self._add_options(parsed(value), (name,))
            elif name in (*OPTION_FIELDS, *_CONTEXT_FIELDS) and not is_chat:
                if isinstance(value, str) and value.strip() not in "\n".join(self.texts):
                    self.add(row, name, place, first=name in ("context", "passage"))
            else:
                self._add_in_role(row, name, place)
            if name in fields.added and name not in self.used:
                self.add(row, name, place, first=True)

    def _add_in_role(self, row: Row, name: str, place: str) -> bool:
        value = parsed(row[name])
        if name in SYSTEM_FIELDS and isinstance(row[name], str):
            self.system = "\n".join(filter(str.strip, [str(row[name]), self.system]))
        elif name in SYSTEM_FIELDS and isinstance(value, list) and all(map(self._is_text, value)):
            self.system = "\n".join(part_text(part, place) for part in value)
        elif name == "history" and (history := history_turns(value, self.fields.is_older)):
            self.turns[:0] = history
        elif name in TOOL_FIELDS and isinstance(value, list) and has_text(value):
            self.tools += [parsed(tool) for tool in as_written(value)]
        elif name in (*TOOL_FIELDS, "history") and value == []:
            pass
        elif name in OPTION_FIELDS and (lines := option_lines(options_of(value))):
            self.texts += lines
            self.options = options_of(value)
        else:
            return False
        self.used.append(name)
        return True

    def _is_text(self, part: object) -> bool:
        if isinstance(part, dict) and isinstance(part.get("text"), str):
            return True
        return is_text_part(part) and not self.fields.is_older

    def _add_options(self, value: object, names: tuple[str, ...]) -> None:
        options, prompt = options_of(value), "\n".join(self.texts)
        lines, self.options = option_lines(options), options or self.options
        texts = [re.sub(r"^\W*\w[).:]\s*", "", line) for line in lines]
        is_listed = re.search(r"\b[Bb][).:]", prompt) and all(text in prompt for text in texts)
        if lines and (not is_listed or names[0] in self.fields.added):
            self.texts += lines
            self.used += names


@lru_cache(maxsize=64)
def _wanted(names: tuple[str, ...], fields: Fields) -> tuple[list[str], tuple[str, ...]]:
    """The fields that may add to a prompt, and the columns that may be its options."""
    allowed = tuple(name for name in names if name in fields.added or not fields.prompt)
    known = _KNOWN if fields.is_older else {*_KNOWN, "endings"}
    wanted = [name for name in allowed if name in known or name in fields.added]
    return wanted, option_columns(allowed, fields.is_older)
