"""Fine-tune a copy of BERT on each task of the GLUE benchmark, and print its scores.

    torchrun bert_forgetting/glue.py --data glue_data --tasks MRPC STS-B --out RUN

GLUE (Wang et al., 2018) has nine tasks of classifying or rating sentences. To score a model that
was trained on captions, pass its run folder as --model. Scores are on the development sets, and
predictions on any test sets are written as files for the leaderboard. The task AX has no training
set, and is scored by the model that was fine-tuned on MNLI.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import data_prep
import eval
from bert_forgetting.common import finetune
from bert_forgetting.common.finetune import Item, Scores, Split, Task, hub_files
from bert_forgetting.common.metrics import accuracy, f1, matthews, pearson, spearman
from bert_forgetting.common.text_files import is_quoted, stored_as, unquoted
from data_prep import InputError, say


class Layout(NamedTuple):
    texts: tuple[str, ...]  # the names of the columns that hold the input
    label: str
    classes: tuple[str, ...]  # in the order of Hugging Face's label numbers; none for regression
    metrics: tuple[Callable[[Any, Any], float], ...]


PAIR, BITS, ENTAILS = ("sentence1", "sentence2"), ("0", "1"), ("entailment", "not_entailment")
NLI = ("entailment", "neutral", "contradiction")
LAYOUTS = {
    "CoLA": Layout(("sentence",), "label", BITS, (matthews,)),
    "SST-2": Layout(("sentence",), "label", BITS, (accuracy,)),
    "MRPC": Layout(("#1 string", "#2 string"), "quality", BITS, (accuracy, f1)),
    "STS-B": Layout(PAIR, "score", (), (pearson, spearman)),
    "QQP": Layout(("question1", "question2"), "is_duplicate", BITS, (accuracy, f1)),
    "MNLI": Layout(PAIR, "gold_label", NLI, (accuracy,)),
    "QNLI": Layout(("question", "sentence"), "label", ENTAILS, (accuracy,)),
    "RTE": Layout(PAIR, "label", ENTAILS, (accuracy,)),
    "WNLI": Layout(PAIR, "label", BITS, (accuracy,)),
}
DIAGNOSTIC = Layout(("premise", "hypothesis"), "label", NLI, (matthews,))
TASKS = [*LAYOUTS, "AX"]
# Hugging Face's copy names some columns otherwise, and gives names to the classes 0 and 1.
HUB_TEXTS = {"MRPC": PAIR, "MNLI": DIAGNOSTIC.texts}
HUB_CLASSES = {
    "CoLA": ("unacceptable", "acceptable"),
    "SST-2": ("negative", "positive"),
    "MRPC": ("not_equivalent", "equivalent"),
    "QQP": ("not_duplicate", "duplicate"),
    "WNLI": ("not_entailment", "entailment"),
}


def _is_requoted(path: Path, cells: list[str]) -> bool:
    """Tell whether a spreadsheet or pandas has added quotes, which GLUE's own files do not use."""
    with_quotes = [cell for cell in cells if '"' in cell]
    quoted = [cell for cell in with_quotes if is_quoted(cell)]
    doubled = [cell for cell in quoted if '""' in cell[1:-1]]
    has_cause = doubled or any(map(is_quoted, cells[:1])) or all("," in cell for cell in quoted)
    if quoted and len(quoted) == len(with_quotes) and has_cause:
        say(f"{path}: took a spreadsheet's quotes off {len(quoted)} cells")
        return True
    if doubled:
        say(f"{path}: {len(doubled)} cells have doubled quotes; kept, as other quotes are plain")
    return False


def read_items(
    path: Path, layout: Layout, labelled: bool = True, encoding: str | None = None
) -> list[Item]:
    """Read the rows of a GLUE file. Only tabs separate cells, so a stray quote is plain text."""
    lines = enumerate(data_prep.read_text(path, encoding).split("\n"), 1)
    rows = [(n, line.split("\t")) for n, line in lines if line.strip()]
    plain = unquoted if _is_requoted(path, [cell for _, row in rows for cell in row]) else str
    wanted = [*layout.texts, layout.label] if labelled else list(layout.texts)
    names = [[plain(cell).strip().lower() for cell in cells] for _, cells in rows[:20]]
    start = next((i for i, header in enumerate(names) if set(wanted) <= set(header)), -1)
    if start < 0 and not (path.parent.name == "CoLA" and labelled):
        problem = f"no tab-separated header names {', '.join(wanted)}"
        raise InputError(f"{path}: {problem}; use GLUE's file")
    header = names[start] if start >= 0 else ["source", "label", "mark", "sentence"]
    items: list[Item] = []
    for n, cells in rows[start + 1 :]:
        place = f"{path}, line {n}"
        if len(cells) < len(header) or "".join(cells[len(header) :]).strip():
            raise InputError(f"{place}: {len(cells)} cells, not {len(header)}; correct the row")
        row = dict(zip(header, cells, strict=False))
        label = parse_label(plain(row[layout.label]), layout, place) if labelled else None
        written = tuple(row[name] for name in layout.texts)
        texts = tuple(map(plain, written))
        as_written = (written,) if written != texts else ()
        items.append(Item((texts,), label, len(items), as_written=as_written))
    if not items:
        raise InputError(f"{path} has no rows; use GLUE's file")
    return items


def read_parquet(paths: Sequence[Path], name: str, labelled: bool) -> list[Item]:
    layout = LAYOUTS[name]._replace(classes=HUB_CLASSES.get(name, LAYOUTS[name].classes))
    texts, items = HUB_TEXTS.get(name, layout.texts), list[Item]()
    for path in paths:
        for place, row in data_prep.read_rows(path, [*texts, "label"] if labelled else texts):
            label = parse_label(row["label"], layout, place) if labelled else None
            items.append(Item((tuple(row[text] for text in texts),), label, len(items)))
    return items


def read_split(data: Path, name: str, split: str, encoding: str | None) -> list[Item]:
    """Read GLUE's own file, or else Hugging Face's. A test set is optional, and has no labels."""
    path, labelled = stored_as(data / name / f"{split}.tsv"), not split.startswith("test")
    shards = hub_files(data, name, split.replace("dev", "validation"))
    if shards and not path.exists():
        return read_parquet(shards, name, labelled)
    return read_items(path, LAYOUTS[name], labelled, encoding) if labelled or path.exists() else []


def parse_label(text: str, layout: Layout, place: str) -> float:
    """Read a label: a class's name or number, or for STS-B a similarity from 0 to 5."""
    text = text.strip().lower()
    if text in layout.classes:
        return layout.classes.index(text)
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if value in range(len(layout.classes)):
        return int(value)
    if not layout.classes and 0 <= value <= 5:
        return value
    allowed = ", ".join(layout.classes) or "a number from 0 to 5"
    raise InputError(f"{place}: {text!r} is no label; write {allowed}")


def score(layout: Layout, suffix: str, items: list[Item], predictions: list[float]) -> Scores:
    labels = [item.label for item in items]
    return {metric.__name__ + suffix: metric(labels, predictions) for metric in layout.metrics}


def submission(layout: Layout, items: list[Item], predictions: list[float]) -> str:
    lines = ["index\tprediction\n"]
    for item, value in zip(items, predictions, strict=True):
        text = layout.classes[int(value)] if layout.classes else f"{min(max(value, 0), 5):.3f}"
        lines.append(f"{item.question}\t{text}\n")
    return "".join(lines)


def read_task(data: Path, name: str, encoding: str | None = None) -> Task:
    layout, read = LAYOUTS[name], partial(read_split, data, name, encoding=encoding)
    task = Task(name, len(layout.classes) or 1, read("train"))
    write = partial(submission, layout)
    parts = {"_matched": "-m", "_mismatched": "-mm"} if name == "MNLI" else {"": ""}
    for part, short in parts.items():
        task.splits.append(Split(name, read(f"dev{part}"), partial(score, layout, part)))
        if test := read(f"test{part}"):
            task.splits.append(Split(name, test, None, f"{name}{short}.tsv", write))
    if name == "MNLI":
        task.splits.extend(diagnostic_splits(data / "diagnostic", encoding))
    return task


def diagnostic_splits(folder: Path, encoding: str | None) -> Iterator[Split]:
    """Read AX. Only the full file has labels, but the leaderboard wants the plain file's rows."""
    read = partial(read_items, encoding=encoding)
    items = []
    if (path := stored_as(folder / "diagnostic-full.tsv")).exists():
        items = read(path, DIAGNOSTIC)
        yield Split("AX", items, partial(score, DIAGNOSTIC, ""))
    else:
        say(f"AX gets no score: its labels are in {path}, which is absent")
    if (path := stored_as(folder / "diagnostic.tsv")).exists():
        items = read(path, LAYOUTS["MNLI"], labelled=False)
    if items:
        yield Split("AX", items, None, "AX.tsv", partial(submission, DIAGNOSTIC))


def read_tasks(data: Path, names: Sequence[str], encoding: str | None = None) -> list[Task]:
    if "AX" in names and not any(data.glob("diagnostic/diagnostic*.tsv*")):
        raise InputError(f"AX needs {data / 'diagnostic/diagnostic-full.tsv'}; add the file")
    trained = dict.fromkeys("MNLI" if name == "AX" else name for name in names)
    return [read_task(data, name, encoding) for name in trained]


def main(argv: Sequence[str] | None = None) -> None:
    args = finetune.parse_flags(__doc__, "glue", TASKS, argv)
    tasks = read_tasks(Path(args.data), args.tasks, args.encoding or "utf-8")
    finetune.run_benchmark(args, tasks)


if __name__ == "__main__":
    eval.launch(main)
