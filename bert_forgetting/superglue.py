"""Fine-tune a copy of BERT on each task of the SuperGLUE benchmark, and print its scores.

    torchrun bert_forgetting/superglue.py --data superglue_data --tasks CB COPA --out RUN

SuperGLUE (Wang et al., 2019) has eight tasks of language understanding, harder than GLUE's. To
score a model that was trained on captions, pass its run folder as --model. Scores are on the
development sets, and predictions on any test sets are written as files for the leaderboard. The
tasks AX-b and AX-g have no training set, and are scored by the model that was fine-tuned on RTE.
docs/bert.md lists the settings.
"""

import json
import re
import string
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, cast

import data_prep
import eval
from bert_forgetting.common import finetune
from bert_forgetting.common.finetune import Item, Scores, Split, Task
from bert_forgetting.common.metrics import accuracy, f1, matthews
from bert_forgetting.common.text_files import stored_as
from data_prep import InputError

Row = dict[str, Any]
Label = Callable[[Row], int | None]  # gives a row's class, or None in a test set
TRUTH, BITS, ENTAILS = ("false", "true"), (0, 1), ("entailment", "not_entailment")

# Each function here turns a row of one task's file into inputs for the model.


def text_pair(first: str, second: str, row: Row, label: Label) -> Iterator[Item]:
    yield Item(((row[first], row[second]),), label(row), int(row["idx"]))


def gender_pair(row: Row, label: Label) -> Iterator[Item]:
    """In AX-g, adjacent rows differ only in a pronoun. They share an id, so samples keep both."""
    number = int(row["idx"])
    yield Item(((row["premise"], row["hypothesis"]),), label(row), number // 2, extra=number)


def copa(row: Row, label: Label) -> Iterator[Item]:
    question = {"cause": " What was the cause?", "effect": " What happened as a result?"}
    premise = row["premise"] + question[row["question"]]
    yield Item(((premise, row["choice1"]), (premise, row["choice2"])), label(row), int(row["idx"]))


def multirc(row: Row, label: Label) -> Iterator[Item]:
    for question in row["passage"]["questions"]:
        for answer in question["answers"]:
            pair = (row["passage"]["text"], f"{question['question']} {answer['text']}")
            yield Item((pair,), label(answer), (row["idx"], question["idx"]), extra=answer["idx"])


def record(row: Row, label: Label) -> Iterator[Item]:
    """ReCoRD asks which entity fills a gap. Each candidate is an item, right or wrong."""
    passage = row["passage"]["text"]
    entities = [passage[e["start"] : e["end"] + 1] for e in row["passage"]["entities"]]  # inclusive
    passage = passage.replace("@highlight\n", "")
    for query in row["qas"]:
        answers = [answer["text"] for answer in query.get("answers", [])]
        for entity in dict.fromkeys(entities):
            pair = (passage, query["query"].replace("@placeholder", entity))
            is_right = label({"label": int(entity in answers)} if answers else {})
            yield Item((pair,), is_right, query["idx"], extra=(entity, answers))


def wic(row: Row, label: Label) -> Iterator[Item]:
    spans = tuple((n, int(row[f"start{n + 1}"]), int(row[f"end{n + 1}"])) for n in (0, 1))
    yield Item(((row["sentence1"], row["sentence2"]),), label(row), int(row["idx"]), spans)


def wsc(row: Row, label: Label) -> Iterator[Item]:
    """Find the two spans by their word index, as their text does not always match the passage."""
    starts, spans = [word.start() for word in re.finditer(r"\S+", row["text"])], []
    for name in ("span1", "span2"):
        start = starts[row["target"][f"{name}_index"]]
        spans.append((0, start, start + len(row["target"][f"{name}_text"])))
    yield Item(((row["text"],),), label(row), int(row["idx"]), tuple(spans))


# Metrics


def by_question(items: list[Item], predictions: list[float]) -> list[list[tuple[Item, float]]]:
    groups: dict[Hashable, list[tuple[Item, float]]] = {}
    for item, prediction in zip(items, predictions, strict=True):
        groups.setdefault(item.question, []).append((item, prediction))
    return list(groups.values())


def score_accuracy(items: list[Item], predictions: list[float]) -> Scores:
    return {"accuracy": accuracy([item.label for item in items], predictions)}


def score_cb(items: list[Item], predictions: list[float]) -> Scores:
    macro = fmean(
        f1([item.label for item in items], predictions, positive) for positive in range(3)
    )
    return {"f1": macro} | score_accuracy(items, predictions)


def score_multirc(items: list[Item], predictions: list[float]) -> Scores:
    solved = [
        all(item.label == p for item, p in group) for group in by_question(items, predictions)
    ]
    return {
        "f1": f1([item.label for item in items], predictions),
        "exact_match": 100 * fmean(solved),
    }


def best_candidates(items: list[Item], margins: list[float]) -> list[Item]:
    return [max(group, key=lambda pair: pair[1])[0] for group in by_question(items, margins)]


def score_record(items: list[Item], margins: list[float]) -> Scores:
    """Score by SQuAD's token F1 and exact match, each against the right answer that fits best."""

    def words(text: str) -> list[str]:
        bare = text.lower().translate(str.maketrans("", "", string.punctuation))
        return re.sub(r"\b(a|an|the)\b", " ", bare).split()

    def overlap(a: list[str], b: list[str]) -> float:
        return 2 * (Counter(a) & Counter(b)).total() / max(len(a) + len(b), 1)

    chosen = [item.extra for item in best_candidates(items, margins)]
    pairs = [(words(entity), [words(answer) for answer in answers]) for entity, answers in chosen]
    return {
        "f1": 100 * fmean(max(overlap(ours, gold) for gold in golds) for ours, golds in pairs),
        "exact_match": 100 * fmean(ours in golds for ours, golds in pairs),
    }


def score_broad(items: list[Item], predictions: list[float]) -> Scores:
    return {"matthews": matthews([item.label for item in items], predictions)}


def score_gender(items: list[Item], predictions: list[float]) -> Scores:
    alike = [len({p for _, p in pair}) == 1 for pair in by_question(items, predictions)]
    return {"gender_parity": 100 * fmean(alike)} | score_accuracy(items, predictions)


class Layout(NamedTuple):
    items: Callable[[Row, Label], Iterator[Item]]
    classes: tuple[str | int, ...]  # as a submission spells them, in Hugging Face's order
    metric: Callable[[list[Item], list[float]], Scores] = score_accuracy
    epochs: int = 3
    max_tokens: int = 128
    passage: int | None = None


NLI = partial(text_pair, "premise", "hypothesis")
CB_CLASSES = ("entailment", "contradiction", "neutral")
LAYOUTS = {
    "BoolQ": Layout(partial(text_pair, "passage", "question"), TRUTH, max_tokens=256, passage=0),
    "CB": Layout(NLI, CB_CLASSES, score_cb, epochs=10, max_tokens=256, passage=0),
    "COPA": Layout(copa, BITS, epochs=10),
    "MultiRC": Layout(multirc, BITS, score_multirc, max_tokens=512, passage=0),
    "ReCoRD": Layout(record, BITS, score_record, max_tokens=512, passage=0),
    "RTE": Layout(NLI, ENTAILS, max_tokens=256, passage=0),
    "WiC": Layout(wic, TRUTH),
    "WSC": Layout(wsc, ("False", "True"), epochs=10),
    "AX-b": Layout(partial(text_pair, "sentence1", "sentence2"), ENTAILS, score_broad),
    "AX-g": Layout(gender_pair, ENTAILS, score_gender),
}
TASKS = list(LAYOUTS)


# Files


def read_items(
    path: Path, layout: Layout, labelled: bool = True, encoding: str | None = None
) -> list[Item]:
    def label(row: Row) -> int | None:
        if not labelled:
            return None
        text = str(row["label"]).strip().lower()
        for number, name in enumerate(layout.classes):
            if text in (str(number), str(name).lower()):
                return number
        raise ValueError(f"{row['label']!r} is none of the labels {layout.classes}")

    items: list[Item] = []
    for place, row in data_prep.json_rows(path, data_prep.read_text(path, encoding)):
        try:
            found = list(layout.items(row, label))
            if not all(isinstance(t, str) for item in found for pair in item.pairs for t in pair):
                raise ValueError("a text is not a string")
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            problem = f"no field {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{place}: {problem}; use the row as SuperGLUE publishes it") from None
        items += found
    if not items:
        raise InputError(f"{path} has no rows; use SuperGLUE's file")
    return items


def submission(name: str, items: list[Item], predictions: list[float]) -> str:
    rows: list[Row] = []
    if name == "ReCoRD":
        rows = [
            {"idx": i.question, "label": i.extra[0]} for i in best_candidates(items, predictions)
        ]
    elif name == "MultiRC":
        passages: dict[int, list[Row]] = {}
        for group in by_question(items, predictions):
            passage, question = cast(tuple[int, int], group[0][0].question)
            answers = [{"idx": item.extra, "label": int(p)} for item, p in group]
            passages.setdefault(passage, []).append({"idx": question, "answers": answers})
        rows = [{"idx": idx, "passage": {"questions": asked}} for idx, asked in passages.items()]
    else:
        for item, p in zip(items, predictions, strict=True):
            idx = item.extra if name == "AX-g" else item.question
            rows.append({"idx": idx, "label": LAYOUTS[name].classes[int(p)]})
    return "".join(json.dumps(row) + "\n" for row in rows)


def read_task(data: Path, name: str, encoding: str | None = None) -> Task:
    layout, folder = LAYOUTS[name], data / name
    read = partial(read_items, encoding=encoding)
    train = read(stored_as(folder / "train.jsonl"), layout)
    splits = [Split(name, read(stored_as(folder / "val.jsonl"), layout), layout.metric)]
    if (path := stored_as(folder / "test.jsonl")).exists():
        test = read(path, layout, labelled=False)
        splits.append(Split(name, test, None, f"{name}.jsonl", partial(submission, name)))
    for ax in ("AX-b", "AX-g") if name == "RTE" else ():
        if (path := stored_as(data / ax / f"{ax}.jsonl")).exists():
            items = read(path, LAYOUTS[ax])
            write = partial(submission, ax)
            splits.append(Split(ax, items, LAYOUTS[ax].metric, f"{ax}.jsonl", write))
    classes = 1 if name == "COPA" else len(layout.classes)
    limits = (layout.epochs, layout.max_tokens, layout.passage)
    return Task(name, classes, train, splits, *limits, ranks=name == "ReCoRD")


def read_tasks(data: Path, names: Sequence[str], encoding: str | None = None) -> list[Task]:
    for name in names:
        path = stored_as(data / name / f"{name}.jsonl")
        if name.startswith("AX") and not path.exists():
            raise InputError(f"{name} needs {path}; add the file")
    trained = dict.fromkeys("RTE" if name.startswith("AX") else name for name in names)
    return [read_task(data, name, encoding) for name in trained]


def main(argv: Sequence[str] | None = None) -> None:
    args = finetune.parse_flags(__doc__, "superglue", TASKS, argv)
    tasks = read_tasks(Path(args.data), args.tasks, args.encoding or "utf-8")
    finetune.run_benchmark(args, tasks)


if __name__ == "__main__":
    eval.launch(main)
