"""The names and shapes that data sets use: which fields make a prompt, and where the rows are."""

import itertools
import shlex
from collections.abc import Iterator, Sequence, Set
from pathlib import Path
from typing import NamedTuple

from ilora_core.cli import InputError
from ilora_core.data.spreadsheets import field_name
from ilora_core.data.tables import Row, checked_row, checked_rows, read_values
from ilora_core.data.turns import has_text, is_turns, parsed

# The rules by which files become rows and splits. A stored run goes on with the number that it has.
READER = 3
# Names that a prompt goes by. The fields of one entry are joined, in that order.
PROMPT_FIELDS = [
    ("prompt",), ("messages",), ("instruction",), ("instruction", "input"),
    ("instruction", "context"), ("question",), ("context", "question"), ("text",), ("input",),
    ("passage", "question"), ("instruction", "context", "input"),
]  # fmt: skip
ANSWER_FIELDS = ["answer", "output", "completion", "response", "target", "label"]
# Names that count only in a row that has none of those above.
_OTHER_PROMPTS = ("query", "problem", "inputs", "sentence", "source")
_OTHER_ANSWERS = ("chosen", "answers", "answerkey", "outputs", "targets", "references", "solution")
CHAT_FIELDS = ("messages", "conversations", "conversation")
SYSTEM_FIELDS = ("system", "system_prompt")
TOOL_FIELDS = ("tools", "functions")
OPTION_FIELDS = ("options", "choices")
MARK_FIELDS = ("label", "kto_tag")  # false there marks a bad answer
_PROMPT_PARTS = set(itertools.chain(*PROMPT_FIELDS))
_ANY_PROMPT = {*_PROMPT_PARTS, *_OTHER_PROMPTS, *CHAT_FIELDS}
_ANY_ANSWER = {*ANSWER_FIELDS, *_OTHER_ANSWERS}
SUPERNI_PROMPT = "Definition: {}\n\nNow complete the following example -\nInput: {}\nOutput: "


class Fields(NamedTuple):
    """How files are read: what --prompt-field, --answer-field and --encoding ask for."""

    prompt: tuple[str, ...]  # in place of those that would be found
    added: tuple[str, ...]  # beside them, written as +NAME
    answer: str
    encoding: str | None = None
    reader: int = READER

    @property
    def separates_splits(self) -> bool:
        return self.reader >= 3


def named_fields(
    prompt_fields: Sequence[str] | None,
    answer_field: str | None,
    encoding: str | None = None,
    reader: int = READER,
) -> Fields:
    names = [field_name(name) for name in prompt_fields or ()]
    prompt = tuple(name for name in names if not name.startswith("+"))
    added = tuple(name[1:] for name in names if name.startswith("+"))
    return Fields(prompt, added, field_name(answer_field or ""), encoding, reader)


# Fields


def prompt_fields(row: Row, place: str, has_answer: bool) -> Sequence[str]:
    """The fields that hold the prompt itself, without any system prompt, history or options."""
    if "prompt" in row and "answer" in row:
        return ["prompt"]
    if "messages" in row:
        return ["messages"]
    # Beside an instruction, `text` is the same example over again.
    repeat = "text" if "instruction" in row else None
    parts = [name for name in row if name in _PROMPT_PARTS and name != repeat]
    chats = [name for name in CHAT_FIELDS if name in row and is_turns(parsed(row[name]))]
    if chats and not (parts and has_answer):
        return chats[:1]
    if "prompt" in row:
        return ["prompt"]
    for fields in PROMPT_FIELDS:
        if set(fields) == set(parts):
            return fields
    others = [name for name in _OTHER_PROMPTS if name in row]
    if others and parts in ([], ["context"], ["passage"]):
        return [*parts, others[0]]
    if parts:
        cause = f"it is unclear how {', '.join(parts)} make a prompt"
        raise InputError(f"{place}: {cause}; pass --prompt-field {shlex.join(parts)}")
    raise InputError(f"{place}: no 'prompt' ({_found(row)}); name its fields with --prompt-field")


def answer_field(row: Row, place: str) -> str:
    names = [name for name in ANSWER_FIELDS if name in row]
    if "label" in names and len(names) > 1 and truth(row["label"]) is not None:
        names.remove("label")  # it marks the answer as good or bad
    names = names or [name for name in _OTHER_ANSWERS if name in row][:1]
    if not names:
        raise InputError(f"{place}: no 'answer' ({_found(row)}); name it with --answer-field")
    if len(names) > 1 and names[0] != "answer":
        cause = f"{' or '.join(names)} could be the answer"
        raise InputError(f"{place}: {cause}; choose, as in --answer-field {names[0]}")
    if row[names[0]] is None and len(names) > 1:
        fix = f"fill it in, or pass --answer-field {names[1]}"
        raise InputError(f"{place}: {names[0]!r} is null; {fix}")
    return names[0]


def has_answer_field(row: Row, named: str) -> bool:
    if named:
        return named in row
    return not _ANY_ANSWER.isdisjoint(row)


def _found(row: Row) -> str:
    return f"found: {', '.join(row)[:200] or 'nothing'}"


def truth(value: object) -> bool | None:
    """True or false as JSON or a table's cell has them, and None for anything else."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.strip().lower())
    return value if isinstance(value, bool) else None


# Rows


def find_rows(path: Path, fields: Fields, unused: dict[str, None]) -> Iterator[tuple[str, Row]]:
    """Each row of a file and its place. Text fields around the rows are added to `unused`."""

    def is_header(names: Set[str]) -> bool:
        has_prompt = names >= set(fields.prompt) if fields.prompt else bool(names & _ANY_PROMPT)
        answers = {fields.answer} if fields.answer else {*_ANY_ANSWER, *CHAT_FIELDS}
        return has_prompt and bool(names & answers)

    wanted = f"{', '.join(fields.prompt) or 'prompt'} and {fields.answer or 'answer'}"
    if not (fields.prompt and fields.answer):
        wanted += ", or the fields that --prompt-field and --answer-field give"
    for place, value in read_values(path, is_header, wanted):
        if not isinstance(value, dict):
            yield place, checked_row(value, place, wanted)
        elif key := _key_of_rows(value, place, fields):
            inner = checked_rows(path, value[key], wanted)
            yield from _rows_under(key, value, inner, fields, unused)
        elif rows := _rows_of_columns(value):
            yield from checked_rows(path, rows, wanted)
        else:
            yield place, checked_row(value, place, wanted)


def _key_of_rows(value: Row, place: str, fields: Fields) -> str:
    """The field that holds the rows, if this object is no row itself."""
    if isinstance(value.get("data"), list):
        return "data"
    if has_answer_field(value, fields.answer):
        return ""
    keys = [
        key
        for key, items in value.items()
        if isinstance(items, list) and items and isinstance(items[0], dict) and not is_turns(items)
    ]
    if not keys or any(map(is_turns, value.values())):
        return ""
    keys = [key for key in keys if key not in {*_ANY_PROMPT, *OPTION_FIELDS, *fields.prompt}]
    if "instances" in keys:  # SuperNI has worked examples beside them
        return "instances"
    if len(keys) > 1:
        cause = f"{' and '.join(keys)} both hold rows"
        raise InputError(f"{place}: {cause}; save each list as a file of its own")
    return keys[0] if keys else ""


def _rows_under(
    key: str, outer: Row, rows: Iterator[tuple[str, Row]], fields: Fields, unused: dict[str, None]
) -> Iterator[tuple[str, Row]]:
    shared = {name: outer[name] for name in (*fields.prompt, *fields.added) if name in outer}
    definition = outer.get("definition") if key == "instances" and not fields.prompt else None
    if isinstance(definition, list):
        definition = definition[0] if definition else None
    # The rest of a SuperNI file is its catalogue entry: authors, languages and the like.
    others = [name for name in outer if name.endswith("_examples") or not definition]
    unused |= {n: None for n in others if n != key and n not in shared and has_text(outer[n])}
    for place, row in rows:
        if definition and isinstance(row.get("input"), str):
            row = row | {"input": SUPERNI_PROMPT.format(str(definition).strip(), row["input"])}
        yield place, shared | row


def _rows_of_columns(columns: Row) -> list[Row]:
    """The rows of an object that holds a column under each name, as pandas writes by default."""
    values = list(columns.values())
    if len(values) < 2 or isinstance(values[0], str):
        return []
    first = values[0]
    if all(isinstance(column, dict) and column.keys() == first.keys() for column in values):
        return [{name: column[key] for name, column in columns.items()} for key in first]
    if all(isinstance(c, list) and len(c) == len(first) and not is_turns(c) for c in values):
        return [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]
    return []
