"""Turn files into examples, and decide which examples a step gets.

    python data_prep.py demo --out DIR    write the generated demo stream, as a layout to copy

A data folder holds one folder per task, each with `train`, `test` and perhaps `eval` as .json,
.jsonl, .csv or .tsv, with the fields `prompt` and `answer`. See docs/data.md.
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
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_Item = TypeVar("_Item")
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
    """A fault that the user can mend. Its text names the place and the fix."""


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


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    count, natural = bounded(int, 1), bounded(int, 0)
    add("--data", metavar="DIR", help="one folder per task (default: the generated demo stream)")
    add("--tasks", nargs="+", metavar="NAME[:METRIC]", help="in order (default: all, by name)")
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

_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv")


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


def read_rows(
    path: Path, required: Sequence[str], optional: Sequence[str] = ()
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row of a JSON, JSON Lines, CSV or TSV file: its place, and the named fields as text."""
    text = read_text(path)
    is_table = path.suffix.lower() in (".csv", ".tsv")
    # Numbers keep their spelling, and a row as a tuple of pairs keeps a repeated key in sight.
    literal: dict[str, Any] = {"parse_int": str, "parse_float": str, "object_pairs_hook": tuple}
    rows = _table_rows(path, text, required) if is_table else json_rows(path, text, **literal)
    for place, row in rows:
        if not isinstance(row, tuple):
            raise InputError(f"{place}: write each row as an object with {' and '.join(required)}")
        fields = {}
        for name in (*required, *optional):
            values = [value for key, value in row if key.strip().lower() == name]
            if len(values) > 1:
                raise InputError(f"{place}: the field {name!r} is there twice; remove one")
            if values and values[0] is not None:
                fields[name] = _as_text(values[0], f"{place}: {name!r}")
            elif name in required:
                found = ", ".join(key for key, value in row if value is not None) or "nothing"
                raise InputError(f"{place}: no {name!r} (found: {found}); add or rename the field")
        yield place, fields


def _as_text(value: object, place: str) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        raise InputError(f"{place} is a list, an object or NaN; write it as text")
    if re.search("[\ud800-\udfff]", value):
        raise InputError(f"{place} holds half of a Unicode pair (\\ud800 to \\udfff); remove it")
    return value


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


def _table_rows(path: Path, text: str, required: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Read the rows under the header: the first line that names every required field."""
    csv.field_size_limit(2**31 - 1)
    lines = io.StringIO(text).readlines()
    for (start, line), delimiter in itertools.product(enumerate(lines[:20]), ",\t;|"):
        header = [name.strip().lower() for name in next(csv.reader([line], delimiter=delimiter))]
        if set(required) <= set(header):
            for number, cells in _split_cells(path, lines, start + 1, delimiter, len(header)):
                if [cell.strip().lower() for cell in cells] != header:  # joined files repeat it
                    yield f"{path}, line {number}", tuple(zip(header, cells, strict=True))
            return
    if text.strip():
        names, first = " and ".join(required), text.strip().split("\n")[0][:80]
        raise InputError(f"{path}: no header names {names} (it starts {first!r}); add one")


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


# Rows to tasks


def read_tasks(args: argparse.Namespace) -> list[Task]:
    """The tasks that the flags name, in order, sampled but not yet tokenised."""
    if args.data is None:
        demo = demo_stream()
        available = list(demo)
        say("Data: the generated demo stream (made-up word lists). Pass --data DIR for your own.")
    else:
        available = _task_folders(Path(args.data))
    tasks: list[Task] = []
    for spec in args.tasks or available:
        is_bare = spec in available or ":" not in spec
        name, _, metric = (spec, "", "") if is_bare else spec.rpartition(":")
        if name not in available:
            where = args.data or "the demo stream (--data DIR gives other data)"
            raise InputError(f"--tasks: no {name!r} in {where}; choose from {', '.join(available)}")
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
        raise InputError(f"--data {folder} holds no task folder; {layout}")
    return sorted(names)


def _read_splits(folder: Path, args: argparse.Namespace) -> dict[str, list[Example]]:
    splits = {}
    for split in ("train", args.split):
        names = [split + suffix for suffix in _SUFFIXES]
        files = sorted(path for path in folder.iterdir() if path.name.lower() in names)
        if len(files) > 1:
            raise InputError(f"{folder} has both {files[0].name} and {files[1].name}; keep one")
        if files:
            splits[split] = read_examples(files[0], folder.name)
        elif split != "eval":
            raise InputError(f"{folder} has no {split} file; add one of {', '.join(names)}")
    return splits


def read_examples(path: Path, task: str = "") -> list[Example]:
    examples = []
    for place, row in read_rows(path, ["prompt", "answer"], ["source"]):
        for name in ("prompt", "answer"):
            if not row[name].strip():
                raise InputError(f"{place}: {name!r} is empty; fill it in or remove the row")
        examples.append(Example(row["prompt"], row["answer"], row.get("source", ""), task))
    if not examples:
        raise InputError(f"{path} has no examples; add rows with a prompt and an answer")
    return examples


def _make_task(
    name: str, metric: str, splits: dict[str, list[Example]], args: argparse.Namespace
) -> Task:
    digests = {f"{name}/{s}": _digest(splits[s]) for s in ("train", args.split) if s in splits}
    train, test = splits["train"], splits.get(args.split)
    metric = metric or KNOWN_METRICS.get(name) or infer_metric(train)
    if test is None:
        train, test = _hold_out(train, name, args.data_seed)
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
    rows = [[example.prompt, example.answer, example.source] for example in examples]
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()


def _sample(examples: list[Example], limit: int | None, seed: Seed) -> list[Example]:
    """At most `limit` examples, in the file's order. A smaller sample is part of a larger one."""
    return [examples[i] for i in sorted(_shuffled_range(len(examples), seed)[:limit])]


def _hold_out(train: list[Example], name: str, seed: int) -> tuple[list[Example], list[Example]]:
    """Split off a tenth of the prompts, so that a repeated prompt stays on one side."""
    prompts = list(dict.fromkeys(example.prompt for example in train))
    if len(prompts) < 2:
        raise InputError(f"{name}: too few prompts in train to hold any out; add an eval file")
    held = set(draw_fraction(prompts, 0.1, (seed, name, "hold-out")))
    say(f"{name}: no eval file, so {len(held)} of its {len(prompts)} prompts are held out")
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
        prompts = _encode(tokenizer, [e.prompt for e in examples])
        spaced = [" " * (not e.prompt[-1].isspace()) + e.answer.strip() for e in examples]
        answers = _encode(tokenizer, spaced)
        start, end = _start_tokens(tokenizer), tokenizer.eos_token_id
        examples = [
            replace(
                example,
                prompt_ids=_cut_middle(start + prompt, args.max_prompt_tokens),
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


def _encode(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
    """Tokens of plain text: an "<s>" or "<|endoftext|>" in the data is no control token."""
    ids: list[list[int]] = []
    for start in range(0, len(texts), 256):  # the tokenizer's records of a batch are large
        chunk = texts[start : start + 256]
        encoded = tokenizer(
            chunk, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        ids += encoded["input_ids"]
    return ids


def _start_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The start-of-text token, for a tokenizer that puts one before every text."""
    first = tokenizer("a")["input_ids"][:1]
    return first if first == [tokenizer.bos_token_id] else []


def _cut_middle(ids: list[int], limit: int) -> tuple[int, ...]:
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


def _write_demo(folder: Path) -> None:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"--out {folder} is not empty; choose a new folder")
    stream = demo_stream()
    for name, splits in stream.items():
        (folder / name).mkdir(parents=True)
        for split, examples in splits.items():
            rows = [json.dumps({"prompt": e.prompt, "answer": e.answer}) + "\n" for e in examples]
            (folder / name / f"{split}.jsonl").write_text("".join(rows), encoding="utf-8")
    print(f"Wrote the generated demo stream. Use it with: --data {folder} --tasks", *stream)


def main(argv: Sequence[str] | None = None) -> None:
    parser = FlagParser(__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="write the generated demo stream")
    demo.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    _write_demo(parser.parse_args(argv).out)


if __name__ == "__main__":
    try:
        main()
    except (InputError, OSError) as problem:
        sys.exit(f"error: {problem}")
