"""Where a file keeps its rows, and the layouts that are first rewritten as ordinary rows."""

import ast
import json
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from ilora_core.cli import InputError
from ilora_core.data import layouts
from ilora_core.data.answer_values import accepted_answers
from ilora_core.data.layouts import ANY_ANSWER, ANY_PROMPT, CHAT_FIELDS, OPTION_FIELDS, Fields
from ilora_core.data.tables import Row, checked_row, file_format, read_values, spelled_exactly
from ilora_core.data.turns import has_text, is_chat, is_turns, parsed, role_of, turn
from ilora_core.data.unused import is_aside

Rows = Iterator[tuple[str, Row]]
# Fields that hold rows, even if none: those of SQuAD, and of Self-Instruct and SuperNI.
_NESTED = ("data", "paragraphs", "qas", "instances")
_MAX_NESTING = 5
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""


def find_rows(path: Path, fields: Fields, unused: dict[str, None]) -> Rows:
    """Each row of a file and its place. Text fields around the rows are added to `unused`."""
    wanted = f"{', '.join(fields.prompt) or 'prompt'} and {fields.answer or 'answer'}"
    if not (fields.prompt and fields.answer):
        wanted += ", or the fields that --prompt-field and --answer-field give"
    has_cells = file_format(path) in (".csv", ".tsv", ".xlsx") and not fields.is_older

    def within(value: object, place: str, shared: Row, depth: int) -> Rows:
        if not isinstance(value, dict):
            yield place, checked_row(value, place, wanted)
            return
        value = _as_spelled(value, fields)
        is_open = depth < (1 if fields.is_older else _MAX_NESTING)
        if is_open and (key := _key_of_rows(value, place, fields)):
            shared = shared | _shared_fields(value, key, fields, unused)
            for n, item in enumerate(_rows_under(value, key, fields), 1):
                yield from within(item, f"{place}, item {n} of {key}", shared, depth + 1)
        elif not depth and (rows := _rows_of_columns(value)):
            for n, item in enumerate(rows, 1):
                yield from within(item, f"{path}, row {n}", shared, _MAX_NESTING)
        else:
            row = _with_lists_in_cells(value, fields) if has_cells else value
            row = checked_row(shared | row if shared else row, place, wanted)
            yield place, row if fields.is_older else _rewritten(row, fields)

    is_header, encoding = partial(layouts.is_header, fields=fields), fields.encoding or "utf-8"
    for place, value in read_values(path, is_header, wanted, encoding, fields.is_older):
        yield from within(value, place, {}, 0)


def _as_spelled(row: Row, fields: Fields) -> Row:
    """Of fields whose names differ in case alone, take those that the flags spell."""
    for name, spelling in fields.spellings:
        if len(values := spelled_exactly(row, spelling)) == 1:
            row[name] = values[0]
    return row


# Rows inside an object


def _key_of_rows(value: Row, place: str, fields: Fields) -> str:
    """The field that holds the rows, if this object is no row itself."""
    data = value.get("data")
    if isinstance(data, list):
        is_row = layouts.is_header(value.keys(), fields) and not fields.is_older
        first = data[0] if data else None
        if not is_row or (isinstance(first, dict) and layouts.is_header(first.keys(), fields)):
            return "data"
    if layouts.has_answer_field(value, fields.answer) or any(map(is_turns, value.values())):
        return ""
    keys = [
        key
        for key, items in value.items()
        if isinstance(items, list) and items and isinstance(items[0], dict)
        if key not in {*ANY_PROMPT, *OPTION_FIELDS, *fields.prompt}
    ]
    if "instances" in keys:  # SuperNI has worked examples beside them
        return "instances"
    if len(keys) > 1:
        cause = f"{' and '.join(keys)} both hold rows"
        raise InputError(f"{place}: {cause}; save each list as a file of its own")
    # Hugging Face turns a list of objects into an object of lists.
    keys += [k for k in _NESTED if value.get(k) == [] or _rows_of_columns(value.get(k))]
    return keys[0] if keys else ""


def _rows_under(outer: Row, key: str, fields: Fields) -> list[object]:
    rows = outer[key] if isinstance(outer[key], list) else _rows_of_columns(outer[key])
    definition = outer.get("definition") if key == "instances" and not fields.prompt else None
    if isinstance(definition, list):
        definition = definition[0] if definition else None
    for row in rows if definition else []:
        if isinstance(row, dict) and isinstance(row.get("input"), str):
            row["input"] = layouts.SUPERNI_PROMPT.format(str(definition).strip(), row["input"])
    return list(rows)


def _shared_fields(outer: Row, key: str, fields: Fields, unused: dict[str, None]) -> Row:
    """The fields of an object that each row inside it gets, such as SQuAD's `context`."""
    shared = {name: outer[name] for name in (*fields.prompt, *fields.added) if name in outer}
    others = [name for name in outer if name != key and name not in shared]
    if key == "instances" and not fields.prompt and outer.get("definition"):
        # The rest of a SuperNI file is its catalogue entry: authors, languages and the like.
        others = [name for name in others if name.endswith("_examples")]
    elif not fields.is_older:
        shared |= {n: outer[n] for n in others if has_text(outer[n]) and not is_aside(n)}
    unused |= {name: None for name in others if name not in shared and has_text(outer[name])}
    return shared


def _rows_of_columns(columns: object) -> list[Row]:
    """The rows of an object that holds a column under each name, as pandas writes by default."""
    if not isinstance(columns, dict) or len(columns) < 2:
        return []
    values = list(columns.values())
    first = values[0]
    if all(isinstance(column, dict) and column.keys() == first.keys() for column in values):
        return [{name: column[key] for name, column in columns.items()} for key in first]
    if all(isinstance(c, list) and len(c) == len(first) and not is_turns(c) for c in values):
        return [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]
    return []


# Lists in a table's cells


def _with_lists_in_cells(row: Row, fields: Fields) -> Row:
    """A table's row, with the chats, options and accepted answers that its cells spell out."""
    for name, cell in row.items():
        if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
            continue
        if name in (*OPTION_FIELDS, "endings", "history"):
            row[name] = _cell_value(cell)
        elif name in (*CHAT_FIELDS, "prompt", "rejected", fields.answer) or name in ANY_ANSWER:
            value = _cell_value(cell)
            is_answer = name == fields.answer or name in ANY_ANSWER
            answers = accepted_answers(value) if is_answer else None
            # Under a name in the singular, [3, 1, 2] is more likely one answer than three.
            is_one = not name.endswith("s") and not has_text(answers)
            if is_chat(value) or is_chat([value]) or (answers is not None and not is_one):
                row[name] = value
    return row


def _cell_value(cell: str) -> object:
    """The list or object in a cell, as JSON, Python or NumPy writes it; else the cell."""
    if not isinstance(value := parsed(cell), str):
        return value
    text = re.sub(r"array\((\[.*?\])(?:,\s*dtype=\w+)?\)", r"\1", cell.strip(), flags=re.DOTALL)
    if re.fullmatch(rf"\[\s*(?:(?:{_QUOTED})\s*)+\]", text):  # NumPy puts no commas between texts
        text = f"[{', '.join(re.findall(_QUOTED, text))}]"
    try:
        return json.loads(json.dumps(ast.literal_eval(text)))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return cell


# Layouts that are rewritten


def _openai_preference(row: Row, fields: Fields) -> Row:
    if not isinstance(row["input"], dict) or fields.prompt or fields.answer:
        return row
    others = {k: v for k, v in row.items() if k != "input" and not k.endswith("preferred_output")}
    return others | row["input"] | {"chosen": row["preferred_output"]}


def _preference(row: Row, fields: Fields) -> Row:
    """A pair of a better and a worse answer, each of which may hold the chat so far."""
    name = fields.answer or "chosen"
    has_other_answer = not fields.answer and not row.keys().isdisjoint(layouts.ANSWER_FIELDS)
    if name not in ("chosen", "rejected") or has_other_answer or len(fields.prompt) > 1:
        return row
    answer, other = row.get(name), row.get("rejected" if name == "chosen" else "chosen")
    rest = {key: value for key, value in row.items() if key not in ("chosen", "rejected")}
    if isinstance(answer, str):
        answer = _transcript(answer) or answer
    if is_chat(answer) and role_of(answer[0]) not in ("assistant", "tool"):
        return _with_whole_chat(rest, answer, name, fields)
    if not isinstance(answer, str):
        return rest | {name: answer}
    prompt = rest.get("prompt")
    has_prompt = fields.prompt or layouts.is_header(rest.keys() - {"source"} | {name}, fields)
    if not has_prompt and isinstance(other, str):  # the prompt is the words that both open with
        prompt = re.sub(r"\S*\Z", "", os.path.commonprefix([answer, other])).rstrip()
        rest["prompt"] = prompt
    if isinstance(prompt, str) and isinstance(other, str) and other.startswith(prompt):
        answer = answer.removeprefix(prompt)
    return rest | {name: answer}


def _with_whole_chat(row: Row, chat: list[Row], answer_name: str, fields: Fields) -> Row:
    names = [n for n in fields.prompt or ("prompt", *CHAT_FIELDS) if is_chat(row.get(n))]
    given = row[names[0]] if names else []
    awaits_answer = given and role_of(given[-1]) != "assistant"
    if awaits_answer and len(given) >= len(chat) - 1:  # the prompt's own turns tell as much
        return row | {answer_name: chat[-1:]}
    if given and role_of(given[0]) == "system" and role_of(chat[0]) != "system":
        chat = [given[0], *chat]
    said = [value for message in chat for value in message.values()]
    repeats = {*names, "prompt", *(n for n in row if n in ANY_PROMPT and row[n] in said)}
    others = {name: value for name, value in row.items() if name not in repeats}
    return others | {fields.prompt[0] if fields.prompt else "messages": chat}


def _transcript(text: str) -> list[Row]:
    """The turns of a chat as Anthropic's HH-RLHF writes it, or none."""
    before, *pieces = re.split(r"(?:\A|\n\n)(Human|Assistant): ?", text.strip())
    if before or len(pieces) < 4:
        return []
    return [turn(role, said) for role, said in zip(pieces[::2], pieces[1::2], strict=True)]


# The fields that mark each layout, and what makes an ordinary row of it.
_REWRITES: dict[frozenset[str], Callable[[Row, Fields], Row]] = {
    frozenset({"input", "preferred_output"}): _openai_preference,
    frozenset({"chosen"}): _preference,
}


def _rewritten(row: Row, fields: Fields) -> Row:
    for names, rewrite in _REWRITES.items():
        if row.keys() >= names:
            row = rewrite(row, fields)
    return row
