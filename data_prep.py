"""Turn files into examples, and decide which examples a step gets.

    python data_prep.py check --data DIR           what a run would read there, as JSON
    python data_prep.py demo --out DIR             write the generated demo stream, as a model
    python data_prep.py download NAME --out DIR    fetch a published data set
    python data_prep.py paper --trace DIR --medmcqa FILE --jecqa FILE --out DIR
    python data_prep.py titles --olora DIR --out DIR

A data folder holds one folder per task, each with `train` and perhaps `test` and `eval` as .json,
.jsonl, .csv, .tsv or .parquet, with a prompt and an answer in each row. See docs/data.md.
"""

from __future__ import annotations

import argparse
import codecs
import csv
import hashlib
import io
import itertools
import json
import math
import os
import random
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence, Set, Sized
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_Item = TypeVar("_Item")
Row = dict[str, Any]
Seed = tuple[int | str, ...]  # names one random choice, such as (args.seed, task, step)

METRIC_NAMES = ("choice", "exact", "rouge-l", "sari", "edit")
KNOWN_METRICS = {
    "C-STANCE": "choice",
    "FOMC": "choice",
    "MeetingBank": "rouge-l",
    "ScienceQA": "choice",
    "NumGLUE-cm": "exact",
    "NumGLUE-ds": "exact",
    "20Minuten": "sari",
    "Py150": "edit",
    "MedMCQA": "choice",
    "JEC-QA": "choice",
}


class HasIds(Protocol):
    @property
    def ids(self) -> Sequence[int]: ...


@dataclass(frozen=True)
class Example:
    prompt: str
    answer: str
    source: str = ""  # the text that SARI compares with, where that is not the prompt
    task: str = ""
    turns: tuple[tuple[str, str], ...] = ()  # a chat's roles and texts, which `prompt` spells out
    prompt_ids: tuple[int, ...] = ()
    answer_ids: tuple[int, ...] = ()  # ends with the end-of-text token

    @property
    def ids(self) -> tuple[int, ...]:
        return self.prompt_ids + self.answer_ids


@dataclass(frozen=True)
class Task:
    name: str
    metric: str
    train: list[Example]
    test: list[Example]  # the split that --split names
    digests: dict[str, str]  # of each file's examples, by "<task>/<split>"


# Messages and flags


class InputError(Exception):
    """A fault that the user can mend. Its text names the place and the fix, in one line."""

    def __str__(self) -> str:
        return " ".join(super().__str__().splitlines())


class FlagParser(argparse.ArgumentParser):
    """An argument parser that takes no abbreviation and reports a bad flag in one line."""

    def __init__(self, description: str | None = None, **options: Any) -> None:
        options |= {"allow_abbrev": False, "formatter_class": _HelpFormatter}
        super().__init__(description=description, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see --help")


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        unstated = action.default in (None, argparse.SUPPRESS) or action.nargs == 0
        return (action.help or "") + ("" if unstated else " (default: %(default)s)")


def bounded(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """An argparse type: a finite int or float from `low` to `high`."""

    def parse(text: str) -> Any:
        try:
            if low <= (value := kind(text)) <= high and abs(value) < 2**63:
                return value
        except ValueError:
            pass
        noun = "a whole number" if kind is int else "a number"
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise argparse.ArgumentTypeError(f"give {noun} {span}, not {text!r}")

    return parse


def say(message: str) -> None:
    """Print a remark once, however many processes there are."""
    if os.environ.get("RANK", "0") == "0":
        print(message, file=sys.stderr, flush=True)


def add_field_flags(add: Callable[..., object]) -> None:
    add("--prompt-field", nargs="+", metavar="NAME", help="joined by line breaks (default: found)")
    add("--answer-field", metavar="NAME", help="(default: found by its name)")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    count, natural = bounded(int, 1), bounded(int, 0)
    add("--data", metavar="DIR", help="one folder per task (default: the generated demo stream)")
    add("--tasks", nargs="+", metavar="NAME[:METRIC]", help="in order (default: all, by name)")
    add("--already-learned", nargs="+", metavar="NAME", help="score and remember, but do not train")
    add_field_flags(add)
    add("--chat-template", action="store_true", help="wrap prompts in the model's own template")
    add("--split", choices=["test", "eval"], default="test", help="score on this; tune on eval")
    add("--max-train", type=count, help="training examples per task (default: all)")
    add("--max-test", type=count, help="scored examples per task (default: all)")
    add("--max-prompt-tokens", type=bounded(int, 2), default=512, help="longer: the middle is cut")
    add("--max-answer-tokens", type=count, help="trained or decoded (default: 128; 8 in the demo)")
    add("--data-seed", type=natural, default=0, help="picks samples and hold-outs")
    add("--seed", type=natural, default=0, help="picks first weights, batches and memory")
    add("--epochs", type=count, default=1, help="passes over each task")
    add("--batch-size", type=count, default=8, help="examples a step, over all processes")


# Which examples a step gets. Each choice is a pure function of its seed, so every process makes
# the same one, and a resumed run needs no random state.


def draw(items: Sequence[_Item], count: int, seed: Seed) -> list[_Item]:
    """`count` of the items without repeats, or all of them if there are fewer."""
    return random.Random(repr(seed)).sample(items, min(count, len(items)))


def draw_fraction(items: Sequence[_Item], fraction: float, seed: Seed) -> list[_Item]:
    """That fraction of the items, and at least one unless the fraction is 0."""
    return draw(items, max(round(fraction * len(items)), fraction > 0), seed)


def step_count(examples: Sized, batch_size: int, epochs: int) -> int:
    return epochs * math.ceil(len(examples) / batch_size)


def batch_at(items: Sequence[_Item], step: int, batch_size: int, seed: Seed) -> list[_Item]:
    """A step's batch. Each epoch is a new shuffle, whose last batch may be short."""
    epoch, batch = divmod(step, math.ceil(len(items) / batch_size))
    order = _shuffled_range(len(items), (*seed, "epoch", epoch))
    return [items[i] for i in order[batch * batch_size : (batch + 1) * batch_size]]


@lru_cache(maxsize=2)
def _shuffled_range(length: int, seed: Seed) -> list[int]:
    return draw(range(length), length, seed)


def token_count(examples: Sequence[HasIds]) -> int:
    return sum(len(example.ids) for example in examples)


def answer_count(examples: Sequence[Example]) -> int:
    return sum(len(example.answer_ids) for example in examples)


# Files to rows

MAX_ROW_CHARACTERS, MAX_ROW_DEPTH = 2_000_000, 32
_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet")
_TWICE = object()  # the value of a field that a row names twice


def read_text(path: Path) -> str:
    """A file's text, from UTF-8, UTF-16 or Windows-1252, with every line ending as \\n."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in raw[:4]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    elif raw.decode("utf-8", "ignore").isascii() and not re.search(rb"[\x80-\xff]{4}", raw):
        encoding = "cp1252"  # no UTF-8 beyond ASCII, and no long run as in GBK or Shift JIS
    else:
        encoding = "utf-8-sig"
    try:
        return re.sub(r"\r\n?", "\n", raw.decode(encoding))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not readable text; save it as UTF-8") from None


def read_records(
    path: Path, is_header: Callable[[Set[str]], bool], wanted: str, inside: str = ""
) -> Iterator[tuple[str, Row]]:
    """Each row of a file, with its place. Names are in lower case, and numbers are text.

    A table starts below the line that `is_header`, which should name `wanted`. In a JSON object the
    rows may be `inside` a field.
    """
    rows: Iterable[tuple[str, Any]]
    if path.suffix.lower() == ".parquet":
        rows = _parquet_rows(path)
    elif path.suffix.lower() in (".csv", ".tsv"):
        rows = _table_rows(path, read_text(path), is_header, wanted)
    else:  # numbers keep their spelling
        text = read_text(path)
        rows = json_rows(path, text, parse_int=str, parse_float=str, object_pairs_hook=_record)
    for place, row in rows:
        is_wrapper = isinstance(row, dict) and isinstance(row.get(inside), list)
        for n, inner in enumerate(row[inside] if is_wrapper else [row], 1):
            where = f"{path}, row {n}" if is_wrapper else place
            if not isinstance(inner, dict):
                raise InputError(f"{where}: write each row as an object with {wanted}")
            if _size(inner, where) > MAX_ROW_CHARACTERS:
                raise InputError(f"{where}: over {MAX_ROW_CHARACTERS:,} characters; split the row")
            yield where, inner


@lru_cache(maxsize=256)
def _field_name(name: str) -> str:
    return "_".join(name.lower().split())


def _record(pairs: Iterable[tuple[str, Any]]) -> Row:
    row: Row = {}
    for key, value in pairs:
        name = _field_name(key)
        row[name] = _TWICE if name in row else value
    return row


def _size(value: object, place: str, depth: int = 1) -> int:
    if not isinstance(value, dict | list):
        return len(value) if isinstance(value, str) else 1
    if depth > MAX_ROW_DEPTH:
        raise InputError(f"{place}: nested too deeply (over {MAX_ROW_DEPTH}); write flat rows")
    items = value.values() if isinstance(value, dict) else value
    return 1 + sum(_size(item, place, depth + 1) for item in items)


def text_field(row: Row, name: str, place: str) -> str:
    value = row.get(name)
    if value is None:
        found = ", ".join(key for key in row if row[key] is not None)[:200] or "nothing"
        raise InputError(f"{place}: no {name!r} (found: {found}); add or rename the field")
    if value is _TWICE:
        raise InputError(f"{place}: the field {name!r} is there twice; remove one")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float) and math.isfinite(value):  # from Parquet
        return str(value)
    if not isinstance(value, str):
        raise InputError(f"{place}: {name!r} is a list, an object or NaN; write it as text")
    if re.search("[\ud800-\udfff]", value):
        raise InputError(f"{place}: {name!r} holds half of a Unicode pair (\\ud800); remove it")
    return value


def read_rows(
    path: Path, required: Sequence[str], optional: Sequence[str] = (), inside: str = ""
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row of a file: its place, and the named fields as text."""
    for place, row in read_records(path, set(required).issubset, " and ".join(required), inside):
        names = [*required, *(name for name in optional if row.get(name) is not None)]
        yield place, {name: text_field(row, name, place) for name in names}


def _parquet_rows(path: Path) -> Iterator[tuple[str, Row]]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"{path} needs the parquet extra: pip install pyarrow") from None
    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(256)
        tables = ((b.schema.names, [column.to_pylist() for column in b]) for b in batches)
        rows = (zip(names, row) for names, columns in tables for row in zip(*columns))  # noqa: B905
        yield from ((f"{path}, row {n}", _record(row)) for n, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = " ".join(str(error).split())[:100]
        raise InputError(f"{path} is no readable Parquet ({cause}); save it again") from None


def json_rows(path: Path, text: str, line: int = 1, **options: Any) -> Iterator[tuple[str, Any]]:
    """Each row and its place, from one array or a row a line, whatever the extension."""
    decoder, visible, counted, end = json.JSONDecoder(**options), re.compile(r"\S"), 0, 0
    lines_before = line - 1
    while start := visible.search(text, end):
        line += text.count("\n", counted, start.start())
        counted = start.start()
        try:
            value, end = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            place = f"{path}, line {lines_before + error.lineno}, column {error.colno}"
            raise InputError(f"{place}: broken JSON ({error.msg}); mend it there") from None
        except RecursionError:
            raise InputError(f"{path}, line {line}: nested too deeply; write flat rows") from None
        if isinstance(value, list):
            yield from ((f"{path}, row {n}", row) for n, row in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def _table_rows(
    path: Path, text: str, is_header: Callable[[Set[str]], bool], wanted: str
) -> Iterator[tuple[str, Row]]:
    csv.field_size_limit(2**31 - 1)
    lines = io.StringIO(text).readlines()
    for (start, line), delimiter in itertools.product(enumerate(lines[:20]), ",\t;|"):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if is_header(set(header := [_field_name(name) for name in cells])):
            for number, cells in _split_cells(path, lines, start + 1, delimiter, len(header)):
                # Files that were joined repeat the header.
                if any(_field_name(c[:99]) != name for c, name in zip(cells, header, strict=True)):
                    yield f"{path}, line {number}", _record(zip(header, cells, strict=True))
            return
    if text.strip():
        first = text.strip().split("\n")[0][:80]
        raise InputError(f"{path}: no header names {wanted} (it starts {first!r}); add one")


def _split_cells(
    path: Path, lines: list[str], start: int, delimiter: str, width: int
) -> list[tuple[int, list[str]]]:
    # A TSV may have no quoting at all, and then a stray quote must not swallow the rows below it.
    bare = [(n, line.rstrip("\n").split("\t")) for n, line in enumerate(lines[start:], start + 1)]
    bare = [(n, cells) for n, cells in bare if "".join(cells).strip()]
    may_be_bare = delimiter == "\t" and all(len(cells) == width for _, cells in bare)
    rows, number = [], start + 1
    is_spaced = f"{delimiter} " in lines[start - 1]  # as in "prompt, answer"
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    try:
        for cells in reader:
            if "".join(cells).strip():
                if len(cells) < width or "".join(cells[width:]).strip():
                    raise csv.Error(f"{len(cells)} cells under a header of {width}")
                if may_be_bare and start + reader.line_num > number:
                    return bare
                rows.append((number, cells[:width]))
            number = start + reader.line_num + 1
    except csv.Error as error:
        if may_be_bare:
            return bare
        fix = f'give each row every cell, in "quotes" (doubled inside) if it holds {delimiter!r}'
        raise InputError(f"{path}, line {number}: {error}; {fix}") from None
    return rows


def read_matrix(path: Path) -> list[list[float | None]]:
    """A score matrix from a table. A cell above the diagonal may be blank."""
    lines = read_text(path).split("\n")
    delimiter = max("\t;,", key=lambda sign: sum(sign in line for line in lines))
    table = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter)]
    rows = [(n, row) for n, row in enumerate(table, 1) if any(row[1:])]  # no titles, no blanks
    layout = "put the task names in the first row and column, and one row after each task"
    tasks = [name.casefold() for name in rows[0][1][1:] if name] if rows else []
    if not 1 < len(rows) <= len(tasks) + 1:
        raise InputError(
            f"{path} has {max(len(rows) - 1, 0)} rows for {len(tasks)} tasks; {layout}"
        )
    R: list[list[float | None]] = []
    for t, (n, (label, *cells)) in enumerate(rows[1:]):
        if label.casefold() in tasks and label.casefold() != tasks[t] and len(rows) > 2:
            raise InputError(f"{path}, line {n}: {label} is out of turn; order rows as the columns")
        if any(cells[len(tasks) :]):
            raise InputError(f"{path}, line {n}: more scores than tasks; {layout}")
        R.append([None] * len(tasks))
        for j, cell in enumerate((cells + [""] * len(tasks))[: len(tasks)]):
            if cell not in ("", "-", "null") or j <= t:
                if not re.fullmatch(r"\d*[.,]?\d+([eE][-+]?\d+)?", cell):
                    raise InputError(
                        f"{path}, line {n}: {cell!r} is no score; write a plain number"
                    )
                R[t][j] = float(cell.replace(",", "."))
    return R


# Rows to examples

# Names that a prompt goes by. The fields of one entry are joined, in that order.
PROMPT_FIELDS = [
    ("prompt",), ("messages",), ("instruction",), ("instruction", "input"),
    ("instruction", "context"), ("question",), ("context", "question"), ("text",), ("input",),
]  # fmt: skip
ANSWER_FIELDS = ["answer", "output", "completion", "response", "target", "label"]
# A row with one of these has more to its prompt than an entry above would take.
_PROMPT_PARTS = {"system", "passage", "choices", "options", *itertools.chain(*PROMPT_FIELDS)}


def read_examples(
    path: Path, task: str = "", prompt_fields: Sequence[str] = (), answer_field: str = ""
) -> list[Example]:
    """A file's examples. Fields that are not named are found by the usual names."""
    named = [_field_name(name) for name in prompt_fields], _field_name(answer_field)

    def is_header(names: Set[str]) -> bool:
        has_prompt = names >= set(named[0]) if named[0] else not names.isdisjoint(_PROMPT_PARTS)
        return has_prompt and not names.isdisjoint([named[1]] if named[1] else ANSWER_FIELDS)

    wanted = f"{', '.join(named[0]) or 'prompt'} and {named[1] or 'answer'}"
    wanted += ", or the fields that --prompt-field and --answer-field give" * (not all(named))
    records = read_records(path, is_header, wanted, inside="data")
    if not (examples := [_example(row, place, task, *named) for place, row in records]):
        raise InputError(f"{path} has no examples; add rows with a prompt and an answer")
    return examples


def _example(row: Row, place: str, task: str, fields: Sequence[str], answer_field: str) -> Example:
    fields = fields or _prompt_fields(row, place)
    is_chat = len(fields) == 1 and isinstance(row.get(fields[0]), list)
    turns = _turns(row, fields[0], place) if is_chat else []
    if turns and turns[-1][0] == "assistant":
        answer_field, answer = fields[0], turns.pop()[1]
    elif (
        isinstance(row.get(answer_field := answer_field or _answer_field(row, place)), list)
        and turns
    ):
        *earlier, (_, answer) = _turns(row, answer_field, place)
        turns += earlier
    else:
        answer = text_field(row, answer_field, place)
    if not is_chat:  # a null beside other parts is an empty one, as an instruction's input often is
        present = [name for name in fields if row.get(name, "") is not None] or fields
        prompt = "\n".join(filter(str.strip, (text_field(row, name, place) for name in present)))
    elif [role for role, _ in turns] in ([], ["user"]):
        prompt, turns = "".join(text for _, text in turns), []
    else:
        prompt = "".join(f"{role}: {text}\n" for role, text in turns) + "assistant:"
    for name, text in ((fields[0], prompt), (answer_field, answer)):
        if not text.strip():
            raise InputError(f"{place}: {name!r} is empty; fill it in or remove the row")
    source = text_field(row, "source", place) if isinstance(row.get("source"), str) else ""
    return Example(prompt, answer, source, task, tuple(turns))


def _prompt_fields(row: Row, place: str) -> Sequence[str]:
    if "prompt" in row and ("answer" in row or "messages" not in row):
        return ["prompt"]
    # Beside a chat or an instruction, these two are the same example over again.
    repeats = {"prompt", "text"} if row.keys() & {"messages", "instruction"} else set()
    parts = [name for name in row if name in _PROMPT_PARTS and name not in repeats]
    for fields in PROMPT_FIELDS:
        if set(fields) == set(parts):
            return fields
    cause = f"it is unclear how {', '.join(parts)} make a prompt" if parts else "no 'prompt'"
    found = ", ".join(row)[:200] or "nothing"
    raise InputError(f"{place}: {cause} (found: {found}); name its fields with --prompt-field")


def _answer_field(row: Row, place: str) -> str:
    names = [name for name in ANSWER_FIELDS if name in row]
    if len(names) == 1 or "answer" in names:
        return names[0]
    cause = f"{' or '.join(names)} could be the answer" if names else "no 'answer'"
    raise InputError(f"{place}: {cause} (found: {', '.join(row)[:200]}); pass --answer-field")


def _turns(row: Row, name: str, place: str) -> list[tuple[str, str]]:
    if not row[name] or not all(isinstance(turn, dict) for turn in row[name]):
        raise InputError(f"{place}: {name!r} is a list; write text, or turns with role and content")
    roles = [text_field(turn, "role", place).strip().lower() for turn in row[name]]
    if odd := set(roles) - {"system", "user", "assistant", "tool"}:
        raise InputError(f"{place}: {min(odd)!r} is no role; write system, user, assistant or tool")
    return [(r, text_field(t, "content", place)) for r, t in zip(roles, row[name], strict=True)]


# Examples to tasks


def task_name(spec: str) -> str:
    """The name in a NAME or a NAME:METRIC."""
    name, _, metric = spec.rpartition(":")
    return name if name and metric in METRIC_NAMES else spec


def read_tasks(args: argparse.Namespace) -> list[Task]:
    """The tasks that the flags name, in order, sampled but not yet tokenised."""
    if args.data is None:
        demo = demo_stream()
        available = list(demo)
        say("Data: the generated demo stream (made-up word lists). Pass --data DIR for your own.")
    else:
        available = _task_folders(Path(args.data))
    specs, learned = list(args.tasks or available), args.already_learned or []
    for spec in reversed(learned):  # these come first, whether or not --tasks has them
        given = [own for own in specs if task_name(own) == task_name(spec)]
        specs = [max([*given, spec], key=len), *(own for own in specs if own not in given)]
    tasks: list[Task] = []
    for spec in specs:
        is_bare = spec in available or ":" not in spec
        name, _, metric = (spec, "", "") if is_bare else spec.rpartition(":")
        if name not in available:
            flag = "--already-learned" if spec in learned else "--tasks"
            where = args.data or "the demo stream (--data DIR gives other data)"
            raise InputError(f"{flag}: no {name!r} in {where}; choose from {', '.join(available)}")
        if metric and metric not in METRIC_NAMES:
            raise InputError(f"--tasks {spec}: choose a metric from {', '.join(METRIC_NAMES)}")
        if any(task.name == name for task in tasks):
            raise InputError(f"--tasks names {name} twice; to repeat a task, copy its folder")
        splits = demo[name] if args.data is None else _read_splits(Path(args.data, name), args)
        tasks.append(_make_task(name, metric, splits, args))
    return tasks


def _task_folders(folder: Path) -> list[str]:
    layout = "give the folder that holds one folder per task, each with train and test files"
    if not folder.is_dir():
        raise InputError(f"--data {folder}: no such folder; {layout}")
    names = [p.name for p in folder.iterdir() if p.is_dir() and not p.name.startswith((".", "__"))]
    if not names:
        is_task = any(folder.glob("train*"))
        fix = f"pass --data {folder.resolve().parent} --tasks {folder.resolve().name}"
        raise InputError(f"--data {folder} holds no task folder; {fix if is_task else layout}")
    return sorted(names)


def split_files(folder: Path, split: str) -> list[Path]:
    """A split's file, or its shards as Hugging Face names them, or none."""
    stem = "(eval|validation|valid|val|dev)" if split == "eval" else split
    named = [path for path in sorted(folder.iterdir()) if re.match(stem, path.name.lower())]
    exact = [p for p in named if re.fullmatch(rf"{stem}(-\d+-of-\d+.*)?", p.stem.lower())]
    files = [path for path in exact if path.suffix.lower() in _SUFFIXES]
    if named and not files:
        fix = f"save it as {split} with one of {', '.join(_SUFFIXES)}, or move it away"
        raise InputError(f"{named[0]} is not a file that a run can read; {fix}")
    if len(files) > 1 and len({re.sub(r"-\d+-of-\d+[^.]*", "-", p.name) for p in files}) > 1:
        raise InputError(f"{folder} has both {files[0].name} and {files[-1].name}; keep one")
    return files


def _read_splits(folder: Path, args: argparse.Namespace) -> dict[str, list[Example]]:
    if not split_files(folder, "train"):
        raise InputError(f"{folder} has no train file; add train.jsonl, or another of {_SUFFIXES}")
    fields = args.prompt_field or (), args.answer_field or ""
    splits = {
        split: [e for path in files for e in read_examples(path, folder.name, *fields)]
        for split in ("train", args.split)
        if (files := split_files(folder, split))
    }
    if not split_files(folder, "test"):  # also under --split eval, so that tuning never sees it
        splits["train"], splits["test"] = _hold_out(splits["train"], "test", args.data_seed)
    return splits


def _make_task(
    name: str, metric: str, splits: dict[str, list[Example]], args: argparse.Namespace
) -> Task:
    digests = {f"{name}/{s}": _digest(splits[s]) for s in ("train", args.split) if s in splits}
    train, test = splits["train"], splits.get(args.split)
    metric = metric or KNOWN_METRICS.get(name) or infer_metric(train)
    if test is None:
        train, test = _hold_out(train, "eval", args.data_seed)
    if metric == "choice" and (odd := [e for e in test if not stated_letter(e.answer)]):
        fix = f"choose another metric, as in --tasks {name}:exact"
        raise InputError(f"{name}: the answer {odd[0].answer[:40]!r} is no option letter; {fix}")
    train = _sample(train, args.max_train, (args.data_seed, name, "train"))
    test = _sample(test, args.max_test, (args.data_seed, name, "test"))
    trained = {example.prompt for example in train}
    if leaked := sum(example.prompt in trained for example in test):
        say(f"{name}: {leaked} of {len(test)} {args.split} prompts are also in train")
    return Task(name, metric, train, test, digests)


def _digest(examples: Sequence[Example]) -> str:
    """A digest of the content, which survives saving the file in another format."""
    digest = hashlib.sha256()
    for example in examples:
        digest.update(json.dumps([example.prompt, example.answer, example.source]).encode())
    return digest.hexdigest()


def _sample(examples: list[Example], limit: int | None, seed: Seed) -> list[Example]:
    """At most `limit` examples, in the file's order. A smaller sample is part of a larger one."""
    return [examples[i] for i in sorted(_shuffled_range(len(examples), seed)[:limit])]


def _hold_out(train: list[Example], split: str, seed: int) -> tuple[list[Example], list[Example]]:
    """Split off a tenth of the prompts, so that a repeated prompt stays on one side."""
    name, prompts = train[0].task, list(dict.fromkeys(example.prompt for example in train))
    if len(prompts) < 2:
        raise InputError(f"{name}: too few prompts in train to hold any out; add a {split} file")
    held = set(draw_fraction(prompts, 0.1, (seed, name, "hold-out")))
    say(f"{name}: no {split} file, so {len(held)} of its {len(prompts)} prompts are held out")
    return [e for e in train if e.prompt not in held], [e for e in train if e.prompt in held]


def stated_letter(text: str) -> str | None:
    """The option letter that a text states: "B", "(B)", "B. hawkish" or "The answer is B"."""
    first_line = text.strip().split("\n")[0].strip()
    if lone := re.fullmatch(r"[\W_]*([A-Za-z])[\W_]*", first_line):
        return lone[1].upper()
    cue = r"(?i:\b(?:answer|option|choice|stance)(?: is)?|答案[是为]?|选项|选择?|态度)"
    # "A stone sinks" and "I think" open a sentence; "B hawkish" and "A because" name an option.
    letter = r"[\W_]*(?![AI] +(?!because\b|is\b)[a-z])([A-Z])(?![A-Za-z0-9]|['’.\-][A-Za-z])"
    found = re.match(letter, first_line) or re.search(cue + letter, text.strip())
    return found[1] if found else None


def settled_text(metric: str, text: str) -> str | None:
    """The first line of a growing prediction, once nothing after it can change the score."""
    line, newline, _ = text.lstrip().partition("\n")
    is_read = newline and (metric == "exact" or (metric == "choice" and stated_letter(line)))
    return line if is_read else None


def infer_metric(examples: Sequence[Example]) -> str:
    """Option letters get `choice`, other short answers `exact`, and longer ones `rouge-l`."""
    answers = [example.answer.strip() for example in examples]
    if all(re.match(r"\(?[A-Z](\)|\.?$|[.:]?\s*\n|[.:] )", answer) for answer in answers):
        return "choice"
    # Chinese has no spaces, and about two characters a word.
    lengths = [len(a.split()) + len(re.findall("[\u4e00-\u9fff]", a)) / 2 for a in answers]
    is_short = sum(lengths) <= 4 * len(answers) and not any("\n" in a for a in answers)
    return "exact" if is_short else "rouge-l"


# Text to tokens


def tokenize(
    tasks: Sequence[Task], tokenizer: PreTrainedTokenizerBase, args: argparse.Namespace
) -> list[Task]:
    """Fill in each example's tokens, cut to the flags' limits, and report the cuts."""
    tokenized = []
    for task in tasks:
        examples = task.train + task.test
        # Prompt and answer are tokenised apart, so that training sees the prompt tokens that
        # decoding sees. A space joins them unless the prompt ends in white space.
        if args.chat_template:
            start, (texts, prompts) = [], zip(*(_chat(tokenizer, e) for e in examples), strict=True)
        else:
            start, texts = start_tokens(tokenizer), tuple(example.prompt for example in examples)
            prompts = tuple(encode(tokenizer, texts))
        pairs = zip(texts, examples, strict=True)
        spaced = [" " * (not text[-1].isspace()) + e.answer.strip() for text, e in pairs]
        answers, end = encode(tokenizer, spaced), tokenizer.eos_token_id
        examples = [
            replace(
                example,
                prompt_ids=cut_middle(start + prompt, args.max_prompt_tokens),
                answer_ids=(*answer[: args.max_answer_tokens], end),
            )
            for example, prompt, answer in zip(examples, prompts, answers, strict=True)
        ]
        cut_prompts = sum(len(start + prompt) > args.max_prompt_tokens for prompt in prompts)
        cut_answers = sum(len(answer) > args.max_answer_tokens for answer in answers)
        train, test = examples[: len(task.train)], examples[len(task.train) :]
        say(
            f"{task.name}: {len(train)} train, {len(test)} {args.split}, scored by {task.metric}"
            + f"; {cut_prompts} prompts cut to {args.max_prompt_tokens} tokens" * bool(cut_prompts)
            + f"; {cut_answers} answers cut to {args.max_answer_tokens} tokens" * bool(cut_answers)
        )
        tokenized.append(replace(task, train=train, test=test))
    return tokenized


def _chat(tokenizer: PreTrainedTokenizerBase, example: Example) -> tuple[str, list[int]]:
    """A prompt in the model's template, as text and as tokens.

    The template's control tokens are real. Any in the data hide behind a mark, and return as text.
    """
    signs = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    control = re.compile("|".join(map(re.escape, ["\uffff", *signs])))
    turns = example.turns or [("user", example.prompt)]
    messages = [{"role": role, "content": control.sub("\uffff", text)} for role, text in turns]
    hidden = iter(
        encode(tokenizer, [found for _, text in turns for found in control.findall(text)])
    )
    try:
        text = str(
            tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        )
    except Exception as error:  # a template raises what it likes
        cause = f"{example.task}: the model's chat template refuses {example.prompt[:40]!r}"
        raise InputError(f"{cause} ({error}); mend its turns") from None
    pieces = tokenizer(text.split("\uffff"), add_special_tokens=False, verbose=False)["input_ids"]
    return text, [token for piece in pieces for token in piece + next(hidden, [])]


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


def cut_middle(ids: list[int], limit: int) -> tuple[int, ...]:
    """Keep both ends of a long prompt: the instruction, and the cue for the answer."""
    if len(ids) <= limit:
        return tuple(ids)
    return (*ids[: limit // 2], *ids[limit // 2 - limit :])


# The demo stream

_DEMO_WORDS = {
    "animal": ["dog", "cat", "horse", "lion", "sheep", "tiger", "rabbit", "wolf"],
    "color": ["red", "blue", "green", "yellow", "purple", "black", "white", "brown"],
    "fruit": ["apple", "banana", "lemon", "cherry", "grape", "peach", "pear", "mango"],
    "country": ["France", "Japan", "Brazil", "Canada", "Egypt", "India", "Spain", "Kenya"],
}
_DEMO_SIZES = {"train": 320, "test": 50, "eval": 50}


def demo_stream() -> dict[str, dict[str, list[Example]]]:
    """Three generated tasks that ask different things about the same lists of four words.

    With shared inputs only the instruction tells the tasks apart, so each overwrites the last.
    """
    category = {word: name for name, words in _DEMO_WORDS.items() for word in words}
    questions: dict[str, tuple[str, Callable[[list[str]], str]]] = {
        "last-word": ("Repeat the last word.", lambda words: words[-1]),
        "first-category": ("Name the category of the first word.", lambda w: category[w[0]]),
        "second-word": ("Repeat the second word.", lambda words: words[1]),
    }
    # No set of words comes twice, so no list is in two splits.
    sets = draw(
        list(itertools.product(*_DEMO_WORDS.values())), sum(_DEMO_SIZES.values()), ("demo",)
    )
    lists = (draw(words, len(words), ("demo", n)) for n, words in enumerate(sets))
    splits = {split: list(itertools.islice(lists, size)) for split, size in _DEMO_SIZES.items()}
    return {
        name: {
            split: [
                Example(f"{question}\nWords: {' '.join(words)}\nAnswer:", answer(words), task=name)
                for words in word_lists
            ]
            for split, word_lists in splits.items()
        }
        for name, (question, answer) in questions.items()
    }


if __name__ == "__main__":
    if not Path(__file__).with_name("data_tools").is_dir():
        sys.exit("error: these commands need the data_tools folder; copy it beside this file")
    from data_tools.commands import launch

    launch()
