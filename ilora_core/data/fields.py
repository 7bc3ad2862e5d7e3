"""Rows to examples. Whatever its layout, a row becomes a list of turns that ends in the answer."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ilora_core.cli import InputError, say
from ilora_core.data import layouts
from ilora_core.data.answer_values import answer_turns
from ilora_core.data.documents import DOCUMENT_SUFFIXES, has_text_rows, read_document, text_rows
from ilora_core.data.examples import Example
from ilora_core.data.layouts import Fields
from ilora_core.data.options import Numbered, first_number, numbered
from ilora_core.data.parts import Parts
from ilora_core.data.rows import find_rows
from ilora_core.data.tables import EmptyField, Row, file_format, text_field
from ilora_core.data.turns import (
    Chat,
    Message,
    example_of,
    has_text,
    is_turns,
    parsed,
    read_turns,
    turn,
)
from ilora_core.data.unused import UnusedFields

MAX_EMPTY_SHARE = 0.1  # of a file's rows; more than that is a fault of the file, or a wrong field
_BAD_ANSWER = "are marked as bad answers, and left out"
_NO_REFERENCE = "have a list of answers with no text in it, and are left out"


@dataclass
class Remarks:
    """What reading passed over, gathered so that it is said once. The dicts are ordered sets."""

    unused: dict[str, None] = field(default_factory=dict)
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
    if not (fields.prompt or fields.is_older):
        unused.require_none_needed(path, fields.added)
    rows = _with_good_answers(path, rows, fields, remarks)
    return [row.example for row in rows] if fields.is_older else _with_letters(rows, remarks)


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
    if fields.is_older or not any(row.example.answer.startswith(("[{", "[[")) for row in rows):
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
    is_bad = _note_other_fields(row, used, remarks) or chat.messages[-1].get("weight") == 0
    options = [] if references or example.chat else parts.options
    number = numbered(example.answer, options, parts.option_columns, place) if options else None
    if number and number.number == -1 and not (number.is_written or fields.is_older):
        raise EmptyField(f"{place}: {holder!r} is -1, which means no label; fill it in")
    return _Read(place, example, used, is_bad, not answer, bool(options), number)


def _note_other_fields(row: Row, used: list[str], remarks: Remarks) -> bool:
    """Note the row's unused text fields, and return whether one marks its answer as bad."""
    is_bad = False
    for name, value in row.items():
        if name in used or not name:
            continue
        if name in layouts.MARK_FIELDS and layouts.truth(value) is not None:
            is_bad |= not layouts.truth(value)
        elif name not in remarks.unused and has_text(value):
            remarks.unused[name] = None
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
            parts.turns += read_turns(value, place, remarks.unused_in_turns, fields.is_older)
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
        answer, references = answer_turns(row, holder, place, unread, fields.is_older)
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
