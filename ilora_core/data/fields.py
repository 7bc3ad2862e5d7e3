"""Rows to examples. Whatever its layout, a row becomes a list of turns that ends in the answer."""

import itertools
import re
import shlex
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ilora_core.cli import InputError, say
from ilora_core.data import layouts
from ilora_core.data.documents import DOCUMENT_SUFFIXES, has_text_rows, read_document, text_rows
from ilora_core.data.examples import Example
from ilora_core.data.layouts import (
    OPTION_FIELDS,
    SYSTEM_FIELDS,
    TOOL_FIELDS,
    Fields,
    UnusedFields,
    answer_turns,
    find_rows,
)
from ilora_core.data.tables import EmptyField, Row, Unusable, as_written, file_format, text_field
from ilora_core.data.turns import (
    Chat,
    Message,
    as_json,
    example_of,
    has_text,
    history_turns,
    is_text_part,
    is_turns,
    parsed,
    part_text,
    read_turns,
    turn,
)

# A question's options: where a row keeps them, their lines, and answers that give their number.

Options = list[tuple[str, str]]  # each one's label and text; a blank one keeps its place
_COLUMN_PREFIXES = ["option_", "option", "choice_", "choice", "answer_", "ending", "op", ""]
_COLUMN_PREFIXES += ["answer", "ending_", "sol"]


def option_columns(names: tuple[str, ...]) -> tuple[str, ...]:
    """Columns such as A, B, C, D, or option_a, opa, choice1 or ending0 and those that follow."""
    for prefix in _COLUMN_PREFIXES:
        for labels in (string.ascii_lowercase, string.digits, string.digits[1:]):
            columns = tuple(itertools.takewhile(names.__contains__, (prefix + x for x in labels)))
            if len(columns) > 1 and not columns[0].isdigit():
                return columns
    return ()


def options_of(value: object) -> Options:
    """The options in a list or an object, or none if the value is no set of options."""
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
        labels = [string.ascii_uppercase[n] if n < 26 else n + 1 for n in range(len(texts))]
    pairs = zip(labels, texts, strict=True)
    options = [(str(label), "" if text is None else str(text)) for label, text in pairs]
    while options and not options[-1][1]:
        options.pop()
    return options


def option_lines(options: Options) -> list[str]:
    """A line such as "A. text" for each option."""
    options = [(label, text) for label, text in options if text]
    if all(re.match(rf"\s*\(?{re.escape(x)}[).:]", text, re.I) for x, text in options):
        return [text for _, text in options]  # they bring their own letters
    return [f"{label}. {text}" for label, text in options]


class Numbered(NamedTuple):
    """An answer that is a whole number, beside a set of options."""

    place: str
    number: int
    labels: tuple[str, ...]
    is_written: bool  # whether it is also the text of an option, or its label
    first_column: int | None  # the number in the name of the first column, as in option1

    def label(self, first: int) -> str:
        if self.number - first not in range(len(self.labels)):
            cause = f"the answer {self.number} is none of {len(self.labels)} options, from {first}"
            fix = "correct it, or write every answer as its option's letter"
            raise InputError(f"{self.place}: {cause}; {fix}")
        return self.labels[self.number - first]


def numbered(
    answer: str, options: Options, columns: tuple[str, ...], place: str
) -> Numbered | None:
    answer = answer.strip()
    if columns and answer.lower() in columns and answer[-1].isdigit():  # COPA's class names
        labels = tuple(label for label, _ in options)
        return Numbered(place, columns.index(answer.lower()), labels, False, 0)
    if not re.fullmatch(r"-?\d{1,9}(\.0)?", answer):
        return None
    is_written = any(answer in (label, text.strip()) for label, text in options)
    first_column = int(columns[0][-1]) if columns and columns[0][-1].isdigit() else None
    labels = tuple(label for label, _ in options)
    return Numbered(place, int(float(answer)), labels, is_written, first_column)


def first_number(answers: list[Numbered], known: int | None) -> int | None:
    """Whether a file counts options from 0 or from 1, or None if its answers are their texts.

    `known` is what an earlier file of the task has shown.
    """
    if known is not None:
        return known
    if all(answer.is_written for answer in answers):
        return None
    if any(answer.number == 0 for answer in answers):
        return 0
    if any(answer.number >= len(answer.labels) for answer in answers):
        return 1
    if answers[0].first_column is not None:
        return answers[0].first_column
    cause = "no answer is the first or the last number, so options may count from 0 or from 1"
    raise InputError(f"{answers[0].place}: {cause}; write each answer as its option's letter")


# What a row may add to its prompt: a system prompt, a history, tools, context and options.

_CONTEXT_FIELDS = ("input", "context", "passage")
_KNOWN = {*SYSTEM_FIELDS, *TOOL_FIELDS, *OPTION_FIELDS, *_CONTEXT_FIELDS, "history", "endings"}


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
        for name in [*wanted, *columns]:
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
            is_options = name in (*OPTION_FIELDS, "endings")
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
        elif name == "history" and (history := history_turns(value)):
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
        return is_text_part(part)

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
    wanted = [name for name in allowed if name in _KNOWN or name in fields.added]
    return wanted, option_columns(allowed)


# Rows to examples. Whatever its layout, a row becomes a list of turns that ends in the answer.

MAX_EMPTY_SHARE = 0.1  # of a file's rows; more than that is a fault of the file, or a wrong field
_BAD_ANSWER = "are marked as bad answers, and left out"
_NO_REFERENCE = "have a list of answers with no text in it, and are left out"


@dataclass
class Remarks:
    """What reading passed over, gathered so that it is said once. The dicts are ordered sets."""

    unused: dict[str, None] = field(default_factory=dict)
    other_answers: dict[str, None] = field(default_factory=dict)  # unused, and not for the prompt
    unused_in_turns: dict[str, None] = field(default_factory=dict)
    rows: Counter[str] = field(default_factory=Counter)  # counts, by what is said of them
    added: set[str] = field(default_factory=set)  # the +NAME fields that some row has
    first_option: int | None = None  # 0 or 1, once a file of the task has shown how it counts

    def lines(self, fields: Fields) -> list[str]:
        lines = [f"{count} rows {what}" for what, count in self.rows.items() if count]
        if self.unused:
            names = [*fields.prompt, *(f"+{name}" for name in (*fields.added, *self.unused))]
            fix = f"to put them in the prompt, pass --prompt-field {shlex.join(names)}"
            lines.append(f"fields not used: {', '.join(self.unused)}; {fix}")
        if names := [name for name in self.other_answers if name not in self.unused]:
            lines.append(f"fields not used, as they seem to hold the answer: {', '.join(names)}")
        if self.unused_in_turns:
            names = list(self.unused_in_turns)
            lines.append(f"fields of turns not used: {', '.join(names)}; move them into 'content'")
        return lines


def read_examples(
    path: Path, task: str = "", prompt_fields: Sequence[str] = (), answer_field: str = ""
) -> list[Example]:
    """A file's examples. Fields that are not named are found by the usual names."""
    fields, remarks = layouts.named_fields(prompt_fields, answer_field), Remarks()
    examples = _read_pairs(path, task, fields, remarks)
    for line in remarks.lines(fields):
        say(f"{path}: {line}")
    return examples


class _Read(NamedTuple):
    """What one row gives."""

    place: str
    example: Example
    used: list[str]  # the fields that were read, the answer's last
    is_bad: bool
    has_no_reference: bool
    has_options: bool
    number: Numbered | None  # its answer, if that may be the number of an option


def read_file(path: Path, task: str, fields: Fields, remarks: Remarks) -> list[Example]:
    """A file's prompts with their answers or, if it holds plain text, the windows of that."""
    if file_format(path) in DOCUMENT_SUFFIXES:
        return read_document(path, task, fields.encoding)
    try:
        return _read_pairs(path, task, fields, remarks)
    except InputError:
        if fields.answer not in ("", "text") or not has_text_rows(path, fields.encoding):
            raise
    return text_rows(path, task, fields.encoding)


def _read_pairs(path: Path, task: str, fields: Fields, remarks: Remarks) -> list[Example]:
    rows: list[_Read] = []
    empty: list[str] = []
    unused = UnusedFields()
    for place, row in find_rows(path, fields, remarks.unused):
        try:
            rows.append(_read_row(row, place, task, fields, remarks))
        except EmptyField as error:
            empty.append(str(error))
        else:
            unused.note(row, rows[-1].used, rows[-1].example)
    if empty:
        _require_few(path, empty, len(rows) + len(empty))
        remarks.rows[f"are empty, and left out; the first is {empty[0].split('; ')[0]}"] += len(
            empty
        )
    if not fields.prompt:
        unused.require_none_needed(path, fields.added)
    rows = _with_good_answers(path, rows, fields, remarks)
    return _with_letters(rows, remarks)


def _require_few(path: Path, empty: list[str], total: int) -> None:
    if len(empty) <= MAX_EMPTY_SHARE * total:
        return
    if len(empty) < total:
        cause = f"{len(empty)} of {total} rows are empty, too many to leave out"
        raise InputError(f"{cause}. The first is {empty[0]}")
    if total > 1 and (path.name.startswith("test") or path.parent.name == "test"):
        fix = "move the test file away, and a part of train is held out in its place"
        raise InputError(f"no test row has both a prompt and a label; {fix}. See {empty[0]}")
    raise InputError(empty[0])


def _with_good_answers(
    path: Path, rows: list[_Read], fields: Fields, remarks: Remarks
) -> list[_Read]:
    # Among lists of records, an empty list is an answer like any other.
    if not any(row.example.answer.startswith(("[{", "[[")) for row in rows):
        remarks.rows[_NO_REFERENCE] += sum(row.has_no_reference for row in rows)
        rows = [row for row in rows if not row.has_no_reference]
    good = [row for row in rows if not row.is_bad]
    # Beside an `answer` with two values, true and false only name its two classes again.
    if all(row.used[-1] == "answer" for row in rows) and len({r.example.answer for r in rows}) <= 2:
        good = rows
    remarks.rows[_BAD_ANSWER] += len(rows) - len(good)
    if not good:
        cause = "only rows that are marked as bad answers" if rows else "no examples"
        raise InputError(f"{path} has {cause}; add rows with a prompt and an answer")
    return good


def _with_letters(rows: list[_Read], remarks: Remarks) -> list[Example]:
    """The examples, with an option's letter where the answers are the numbers of options."""
    numbers = [row.number for row in rows if row.number]
    others = [row for row in rows if row.has_options and not row.number]
    if len(numbers) <= len(others):  # among letters or texts, a number is an option's text too
        return [row.example for row in rows]
    remarks.first_option = first = first_number(numbers, remarks.first_option)
    if first is None:
        return [row.example for row in rows]
    if others:
        cause = f"the answer {others[0].example.answer[:40]!r} is no number of an option"
        raise InputError(f"{others[0].place}: {cause}, as most others are; correct it")
    remarks.rows[f"give an option's number, from {first}, and get its letter"] += len(numbers)
    return [
        replace(r.example, answer=r.number.label(first)) if r.number else r.example for r in rows
    ]


def _read_row(row: Row, place: str, task: str, fields: Fields, remarks: Remarks) -> _Read:
    parts, answer, references, holder = _chat(row, place, fields, remarks)
    chat = Chat(parts.prompt_turns() + (answer or [turn("assistant", "[]")]), parts.tools)
    used = [*parts.used, holder]
    source = text_field(row, "source", place) if isinstance(row.get("source"), str) else ""
    example = example_of(chat, source, task, references)
    for name, text in ((used[0], example.prompt), (holder, example.answer)):
        if not text.strip():
            raise EmptyField(f"{place}: {name!r} is empty; fill it in or remove the row")
    text_field({used[0]: example.prompt + example.answer}, used[0], place)  # for text within JSON
    is_bad = (
        _note_other_fields(row, used, example.answer, remarks)
        or chat.messages[-1].get("weight") == 0
    )
    options = [] if references or example.chat else parts.options
    number = numbered(example.answer, options, parts.option_columns, place) if options else None
    if number and number.number == -1 and not number.is_written:
        raise EmptyField(f"{place}: {holder!r} is -1, which means no label; fill it in")
    return _Read(place, example, used, is_bad, not answer, bool(options), number)


def _note_other_fields(row: Row, used: list[str], answer: str, remarks: Remarks) -> bool:
    """Note the row's unused text fields, and return whether one marks its answer as bad."""
    is_bad = False
    for name, value in row.items():
        if name in used or not name:
            continue
        if name in layouts.MARK_FIELDS and layouts.truth(value) is not None:
            is_bad |= not layouts.truth(value)
        elif name not in remarks.unused and has_text(value):
            is_answer = layouts.is_other_answer(name, value, used[-1], answer)
            (remarks.other_answers if is_answer else remarks.unused)[name] = None
    return is_bad


def _chat(
    row: Row, place: str, fields: Fields, remarks: Remarks
) -> tuple[Parts, list[Message], tuple[str, ...], str]:
    """A row's prompt, the turns that answer it, any further references, and the answer's field."""
    has_answer = layouts.has_answer_field(row, fields.answer)
    main = fields.prompt or layouts.prompt_fields(row, place, fields)
    parts, is_chat = Parts(fields), False
    for name in main:
        value = row.get(name)
        if name in layouts.CHAT_FIELDS and not has_answer:
            value = parsed(value)
        if is_turns(value):
            parts.turns += read_turns(value, place, remarks.unused_in_turns)
            parts.used.append(name)
            is_chat = True
        elif value == [] or (len(main) > 1 and name in row and value is None):
            parts.used.append(name)  # an instruction's input is often null
        elif len(main) > 1 and isinstance(value, list | dict):
            parts.add(row, name, place)
        else:
            parts.texts.append(text_field(row, name, place))
            parts.used.append(name)
    if not is_chat and not "".join(parts.texts).strip():
        raise EmptyField(f"{place}: {main[0]!r} is empty; fill it in or remove the row")

    answer = _pop_answer(parts.turns, has_answer, remarks) if is_chat else []
    references: tuple[str, ...] = ()
    holder = main[0]
    if not answer:
        holder = fields.answer or layouts.answer_field(row, place)
        unread = remarks.unused_in_turns
        answer, references = answer_turns(row, holder, place, unread)
    if references:
        remarks.rows["have several references: one is trained on, and the best one scores"] += 1
    parts.used.append(holder)
    if len(row) > len(main) + (holder not in main):
        parts.add_others(row, place, is_chat, answer[-1]["content"] if answer else "")
        remarks.added |= row.keys() & fields.added
    return parts, answer, references, holder


def _pop_answer(turns: list[Message], has_answer: bool, remarks: Remarks) -> list[Message]:
    """Take a chat's last assistant turn out of it, unless another field answers the chat."""
    if has_answer and turns[-1]["role"] != "assistant":
        return []
    answers = [n for n, message in enumerate(turns) if message["role"] == "assistant"]
    answers = [n for n in answers if turns[n].get("weight") != 0] or answers
    if not answers:
        return []
    answer, *rest = turns[answers[-1] :]
    del turns[answers[-1] :]
    if rest:
        remarks.rows["go on after their last answer, and are cut there"] += 1
    return [answer]
