"""The layouts that data sets come in: where a file keeps its rows, and what each field is for."""

import ast
import html
import itertools
import json
import os
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from ilora_core.cli import InputError
from ilora_core.data import layouts
from ilora_core.data.examples import Example
from ilora_core.data.tables import (
    EmptyField,
    Row,
    as_written,
    checked_row,
    field_name,
    file_format,
    read_values,
    spelled_exactly,
    text_field,
)
from ilora_core.data.turns import (
    Message,
    as_json,
    has_text,
    is_chat,
    is_turns,
    parsed,
    read_turns,
    role_of,
    turn,
)
from ilora_core.scoring.answers import word_count

# Names that a prompt goes by. The fields of one entry are joined, in that order.
PROMPT_FIELDS = [
    ("prompt",), ("messages",), ("instruction",), ("instruction", "input"),
    ("instruction", "context"), ("question",), ("context", "question"), ("text",), ("input",),
    ("passage", "question"), ("instruction", "context", "input"),
]  # fmt: skip
# Published layouts whose prompt has other names, or a second text. The first that fits is taken.
_KNOWN_LAYOUTS = [
    ("question", "sentence"),  # QNLI
    ("word", "sentence1", "sentence2"),  # WiC
    ("sentence1", "sentence2"),  # MRPC, RTE, STS-B and PAWS
    ("question1", "question2"),  # QQP
    ("premise", "hypothesis"),  # MNLI, SNLI and CB
    ("premise", "question"),  # COPA
    ("article", "question"),  # RACE
    ("story", "question"),
    ("evidence", "claim"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
    ("title", "text"),
    ("title", "content"),  # DBpedia, and Amazon's reviews
    ("ctx",),  # HellaSwag
    ("goal",),  # PIQA
    ("question_stem",),  # OpenBookQA
]
ANSWER_FIELDS = ["answer", "output", "completion", "response", "target", "label"]
# Names that count only in a row that has none of those above.
_OTHER_PROMPTS = ("query", "problem", "inputs", "sentence", "source")
_OTHER_ANSWERS = ("chosen", "answers", "answerkey", "outputs", "targets", "references", "solution")
_LAST_ANSWERS = ("answer_index", "answer_idx", "correct_answer", "gold", "cop", "labels")
CHAT_FIELDS = ("messages", "conversations", "conversation")
SYSTEM_FIELDS = ("system", "system_prompt")
TOOL_FIELDS = ("tools", "functions")
OPTION_FIELDS = ("options", "choices")
MARK_FIELDS = ("label", "kto_tag")  # false there marks a bad answer
_PROMPT_PARTS = set(itertools.chain(*PROMPT_FIELDS))
ANY_PROMPT = {*_PROMPT_PARTS, *_OTHER_PROMPTS, *CHAT_FIELDS}
_USUAL_ANSWERS = {*ANSWER_FIELDS, *_OTHER_ANSWERS}
ANY_ANSWER = {*_USUAL_ANSWERS, *_LAST_ANSWERS}
SUPERNI_PROMPT = "Definition: {}\n\nNow complete the following example -\nInput: {}\nOutput: "


class Fields(NamedTuple):
    """How files are read: what --prompt-field, --answer-field and --encoding ask for."""

    prompt: tuple[str, ...]  # in place of those that would be found
    added: tuple[str, ...]  # beside them, written as +NAME
    answer: str
    encoding: str | None = None
    spellings: tuple[tuple[str, str], ...] = ()  # each of those names, and how it was typed


def named_fields(
    prompt_fields: Sequence[str] | None, answer_field: str | None, encoding: str | None = None
) -> Fields:
    prompt = [name.strip() for name in prompt_fields or () if not name.startswith("+")]
    added = [name[1:].strip() for name in prompt_fields or () if name.startswith("+")]
    answer = (answer_field or "").strip()
    typed = sorted({*prompt, *added, answer})
    folded = [field_name(name) for name in typed]
    # Two flags that differ in case alone mean two columns, so those keep their case.
    names = {
        name: name if folded.count(field_name(name)) > 1 else field_name(name) for name in typed
    }
    return Fields(
        tuple(names[name] for name in prompt),
        tuple(names[name] for name in added),
        names[answer],
        encoding,
        tuple((names[name], name) for name in typed if name),
    )


def is_header(names: Set[str], fields: Fields) -> bool:
    """Whether a table with these columns, or an object with these fields, can be an example."""
    if fields.prompt:
        has_prompt = names >= set(map(field_name, fields.prompt))
    else:
        layouts = [*_KNOWN_LAYOUTS, ("chosen", "rejected")]
        has_prompt = bool(names & ANY_PROMPT) or any(names >= set(layout) for layout in layouts)
    answers = {field_name(fields.answer)} if fields.answer else {*ANY_ANSWER, *CHAT_FIELDS}
    return has_prompt and bool(names & answers)


def prompt_fields(row: Row, place: str, fields: Fields) -> Sequence[str]:
    """The fields that hold the prompt itself, without any system prompt, history or options."""
    has_answer = has_answer_field(row, fields.answer)
    is_text = isinstance(row.get(fields.answer), str) and fields.answer not in CHAT_FIELDS
    if is_text:  # an answer is never a part of its own prompt
        row = {name: value for name, value in row.items() if name != fields.answer}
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
    for layout in _KNOWN_LAYOUTS:
        if row.keys() >= set(layout) >= set(parts):
            return layout
    for layout in PROMPT_FIELDS:
        if set(layout) == set(parts):
            return layout
    others = [name for name in _OTHER_PROMPTS if name in row]
    if others and parts in ([], ["context"], ["passage"]):
        return [*parts, others[0]]
    if parts:
        cause = f"it is unclear how {', '.join(parts)} make a prompt"
        raise InputError(f"{place}: {cause}; pass --prompt-field {shlex.join(parts)}")
    raise EmptyField(f"{place}: no 'prompt' ({_found(row)}); name its fields with --prompt-field")


def answer_field(row: Row, place: str) -> str:
    names = [name for name in ANSWER_FIELDS if name in row]
    # WSC's `target` is an object that names the words in question, and its `label` is the answer.
    has_two = len(names) > 1 and not (names[0] == "target" and isinstance(row["target"], dict))
    if "label" in names and has_two and truth(row["label"]) is not None:
        names.remove("label")  # it marks the answer as good or bad
    names = names or [name for name in (*_OTHER_ANSWERS, *_LAST_ANSWERS) if name in row][:1]
    if not names:
        raise EmptyField(f"{place}: no 'answer' ({_found(row)}); name it with --answer-field")
    if len(names) > 1 and names[0] != "answer":
        cause = f"{' or '.join(names)} could be the answer"
        raise InputError(f"{place}: {cause}; choose, as in --answer-field {names[0]}")
    if row[names[0]] is None and len(names) > 1:
        fix = f"fill it in, or pass --answer-field {names[1]}"
        raise EmptyField(f"{place}: {names[0]!r} is null; {fix}")
    return names[0]


def has_answer_field(row: Row, named: str) -> bool:
    if named:
        return named in row
    return not _USUAL_ANSWERS.isdisjoint(row)


def _found(row: Row) -> str:
    return f"found: {', '.join(row)[:200] or 'nothing'}"


def truth(value: object) -> bool | None:
    """True or false as JSON or a table's cell has them, and None for anything else."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.strip().lower())
    return value if isinstance(value, bool) else None


# What an answer's field may hold: a text, turns, several references, or a JSON value.

# Objects that only wrap accepted answers: the fields with the texts, and those that may be beside.
_WRAPPERS = [
    (("text",), {"answer_start", "answer_end", "answer_id", "id"}),  # SQuAD
    (  # TriviaQA
        ("value", "aliases"),
        {"normalized_value", "normalized_aliases", "type", "matched_wiki_entity_name"}
        | {"normalized_matched_wiki_entity_name"},
    ),
]


def accepted_answers(value: object) -> list[object] | None:
    """The answers that a list or a published wrapper offers, or None if it is one value."""
    if isinstance(value, dict):
        for names, others in _WRAPPERS:
            # An object with nothing but a text may be the very answer that is wanted.
            is_wrapper = len(value) > 1 or isinstance(value.get(names[0]), list)
            if is_wrapper and set(names) <= value.keys() <= {*names, *others}:
                lists = [value[n] if isinstance(value[n], list) else [value[n]] for n in names]
                return [item for items in lists for item in items]
        return None
    if not isinstance(value, list):
        return None
    answers: list[object] = []
    for item in value:
        inner = accepted_answers(item) if isinstance(item, dict) else [item]
        if inner is None or isinstance(item, list):
            return None
        answers += inner
    return answers


def answer_turns(
    row: Row, name: str, place: str, unread: dict[str, None]
) -> tuple[list[Message], tuple[str, ...]]:
    """The turns that a field adds to the chat, and its references if it has several."""
    value = row.get(name)
    if not isinstance(value, list | dict):
        return [turn("assistant", text_field(row, name, place))], ()
    items = [value] if isinstance(value, dict) else value
    if is_chat(items):
        turns = read_turns(items, place, unread)
        repeats_prompt = name == "chosen" and turns[0]["role"] in ("system", "user")
        turns[-1]["role"] = "assistant"
        return turns[-1:] if repeats_prompt else turns, ()
    answers = accepted_answers(value)
    if answers is None:
        return [turn("assistant", as_json(as_written(value)))], ()
    texts = [text_field({name: item}, name, place) for item in answers]
    references = tuple(dict.fromkeys(filter(str.strip, texts)))
    if not references:
        return [], ()
    return [turn("assistant", references[0])], references if len(references) > 1 else ()


# Whether the answers may depend on a field that is no part of the prompt.

# The last word in the name of a field that describes a row, or follows from its answer.
_ASIDES = {
    "id", "ids", "idx", "index", "uid", "uuid", "key", "hash", "url", "link", "file", "filename",
    "path", "source", "origin", "dataset", "subset", "split", "version", "license", "citation",
    "name", "title", "author", "annotator", "publisher", "model", "generator", "date", "time",
    "timestamp", "at", "by", "category", "subcategory", "subject", "topic", "domain", "type", "tag",
    "tags", "level", "difficulty", "meta", "metadata", "info", "score", "scores", "rating",
    "explanation", "exp", "rationale", "reasoning", "thinking", "cot", "feedback", "critique",
    "rejected", "responses", "completions", "prediction", *ANY_ANSWER,
}  # fmt: skip
_SAMPLE = 1000  # rows that are looked at, for each field


class UnusedField(InputError):
    """The answers may depend on a field that the prompt lacks."""

    def __init__(self, message: str, prompt_fields: Sequence[str]) -> None:
        super().__init__(message)
        self.prompt_fields = prompt_fields  # those that the prompt has


def is_aside(name: str) -> bool:
    words = re.split(r"[\W_]+", name)
    return not name or words[-1] in _ASIDES or words[0] in ("rejected", "label", "unnamed")


def is_other_answer(name: str, value: object, answer_field: str, answer: str) -> bool:
    """Whether a field holds the answer over again, as `answer_html` does. A prompt must lack it."""
    words = set(re.split(r"[\W_]+", name))
    is_of_answer = not words.isdisjoint({"answer", "answers", answer_field} - {"target", "label"})
    asks_for_it = any(re.match("option|choice|candidate|format|lang|style|len", w) for w in words)
    text = re.sub(r"<[^<>]*>", " ", html.unescape(value)) if isinstance(value, str) else ""
    is_copy = re.findall(r"\w+", text.casefold()) == re.findall(r"\w+", answer.casefold())
    return (is_of_answer and not asks_for_it) or (is_copy and bool(text))


@dataclass
class UnusedFields:
    """The texts of one file that no prompt holds, by their field."""

    texts: dict[str, list[tuple[str, Example]]] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    rows: int = 0
    prompt_fields: dict[str, None] = field(default_factory=dict)  # an ordered set

    def note(self, row: Row, used: list[str], example: Example) -> None:
        self.rows += 1
        for name in row.keys() - used:
            # Beside a `target`, the `source` is the text to rewrite, and not where the row is from.
            is_candidate = not is_aside(name) or (name, used[-1]) == ("source", "target")
            if not is_candidate or not has_text(row[name]):
                continue
            if is_other_answer(name, row[name], used[-1], example.answer):
                continue
            self.counts[name] += 1
            if self.counts[name] <= _SAMPLE:
                self.texts.setdefault(name, []).append((_joined(row[name]), example))
                self.prompt_fields |= dict.fromkeys(
                    n for n in used if n != used[-1] or n == used[0]
                )

    def require_none_needed(self, path: Path, added: Sequence[str]) -> None:
        usual = sorted(name for name, count in self.counts.items() if 10 * count >= self.rows)
        needed = [name for name in usual if _may_matter(self.texts[name])]
        if needed:
            without = shlex.join(self.prompt_fields)
            plus = shlex.join(f"+{name}" for name in (*added, *needed))
            raise UnusedField(
                f"{path}: the answers may depend on {' and '.join(needed)}, which the prompt "
                f"lacks; if they do not, name the prompt's fields (--prompt-field {without}), "
                f"and if they do, pass --prompt-field {plus}",
                list(self.prompt_fields),
            )


def _joined(value: object) -> str:
    if isinstance(value, dict | list):
        return " ".join(map(_joined, value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, str) else ""


def _may_matter(found: list[tuple[str, Example]]) -> bool:
    """Whether a field holds prose that changes from row to row, or tells like prompts apart."""
    new = [(text, example) for text, example in found if not _repeats(text, example)]
    texts = {text for text, _ in new}
    if 2 * len(new) < len(found) or (len(texts) < 2 and len(found) > 1):
        return False
    words = fmean(map(word_count, texts))
    if words >= 6 or (words >= 3 and 2 * len(texts) > len(new) > 1):
        return True
    prompts = {example.prompt for _, example in new}
    answered = {(example.prompt, example.answer) for _, example in new}
    with_field = {(example.prompt, text) for text, example in new}
    is_id = all(re.fullmatch(r"\S*\d\S*", text) for text in texts)
    return not is_id and 2 * len(prompts) <= len(answered) <= len(with_field)


def _repeats(text: str, example: Example) -> bool:
    """Whether a text is a part of the example, or the whole example over again."""
    text, prompt, answer = (
        " ".join(x.casefold().split()) for x in (text, example.prompt, example.answer)
    )
    question = example.turns[-1][1] if example.turns else example.prompt
    opening = " ".join(question.strip().split("\n")[0].casefold().split())
    return text in prompt or text == answer or (opening in text and answer in text)


# Where a file keeps its rows, and the layouts that are first rewritten as ordinary rows.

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
    has_cells = file_format(path) in (".csv", ".tsv", ".xlsx")

    def within(value: object, place: str, shared: Row, depth: int) -> Rows:
        if not isinstance(value, dict):
            yield place, checked_row(value, place, wanted)
            return
        value = _as_spelled(value, fields)
        if depth < _MAX_NESTING and (key := _key_of_rows(value, place, fields)):
            shared = shared | _shared_fields(value, key, fields, unused)
            for n, item in enumerate(_rows_under(value, key, fields), 1):
                yield from within(item, f"{place}, item {n} of {key}", shared, depth + 1)
        elif not depth and (rows := _rows_of_columns(value)):
            for n, item in enumerate(rows, 1):
                yield from within(item, f"{path}, row {n}", shared, _MAX_NESTING)
        else:
            row = _with_lists_in_cells(value, fields) if has_cells else value
            row = checked_row(shared | row if shared else row, place, wanted)
            yield place, _rewritten(row, fields)

    is_header, encoding = partial(layouts.is_header, fields=fields), fields.encoding or "utf-8"
    for place, value in read_values(path, is_header, wanted, encoding):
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
        is_row = layouts.is_header(value.keys(), fields)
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
    else:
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
