"""Splits to tasks: which examples a run trains on and scores, and for how long."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ilora_core.cli import InputError, say
from ilora_core.data.demo import demo_stream
from ilora_core.data.examples import Example, Seed, Task, shuffled_range
from ilora_core.data.holdout import hold_out, untrained, without_scored
from ilora_core.data.layouts import Fields
from ilora_core.data.reading import Splits, read_splits
from ilora_core.data.splits import task_sources, unread_files
from ilora_core.scoring.answers import KNOWN_METRICS, TASK_METRICS, infer_metric, stated_letter

LOSS_WINDOWS = 100  # the loss on documents that are trained on is taken on this many windows


def task_name(spec: str) -> str:
    """The name in a NAME or a NAME:METRIC. A shell completes a folder's name with a slash."""
    name, _, metric = spec.rpartition(":")
    return (name if name and metric in TASK_METRICS else spec).rstrip("/\\")


@dataclass(frozen=True)
class Sampling:
    """Which of a task's examples a run uses."""

    split: str = "test"  # the one that is scored
    max_train: int | None = None
    max_test: int | None = None
    seed: int = 0
    needs_validation: bool = False


def read_tasks(
    data: Sequence[str] | None,
    specs: Sequence[str] | None,
    learned: Sequence[str],
    fields: Fields,
    sampling: Sampling,
) -> list[Task]:
    """The named tasks in order, sampled but not yet tokenised. With no `data`, the demo's."""
    if not data:
        demo = demo_stream()
        metrics = chosen_tasks(specs, learned, list(demo), "the demo stream (see --data)")
        say("Data: the generated demo stream (made-up word lists). Pass --data for your own.")
        splits = {name: demo[name] for name in metrics}
    else:
        sources = task_sources(data)
        metrics = chosen_tasks(specs, learned, list(sources), " ".join(data))
        for line in [] if specs else unread_files(data):
            say(line)
        wanted = {sampling.split, "eval"} if sampling.needs_validation else {sampling.split}
        splits = read_splits(sources, metrics, wanted, fields, sampling.seed)
    tasks: list[Task] = []
    for name, metric in metrics.items():
        if splits[name]["train"][0].is_text:
            task = document_task(name, metric, splits.pop(name), sampling)
        else:
            task = _make_task(name, metric, splits.pop(name), sampling, fields.separates_splits)
        tasks.append(_apart_from(tasks, task) if fields.separates_splits else task)
    return tasks


def chosen_tasks(
    specs: Sequence[str] | None, learned: Sequence[str], available: list[str], where: str
) -> dict[str, str]:
    """The tasks in order, each with its metric where that is given or known."""
    specs = list(specs or available)
    for spec in reversed(learned):  # these come first, whether or not --tasks has them
        given = [own for own in specs if task_name(own) == task_name(spec)]
        specs = [max([*given, spec], key=len), *(own for own in specs if own not in given)]
    metrics: dict[str, str] = {}
    for spec in specs:
        is_bare = spec in available or ":" not in spec
        name, _, metric = (spec, "", "") if is_bare else spec.rpartition(":")
        name = name.rstrip("/\\")
        if name not in available:
            flag = "--already-learned" if spec in learned else "--tasks"
            raise InputError(f"{flag}: no {name!r} in {where}; choose from {', '.join(available)}")
        if metric and metric not in TASK_METRICS:
            raise InputError(f"--tasks {spec}: choose a metric from {', '.join(TASK_METRICS)}")
        if name in metrics:
            raise InputError(f"--tasks names {name} twice; to repeat a task, copy its folder")
        metrics[name] = metric or KNOWN_METRICS.get(name, "")
    return metrics


def usual_epochs(task: Task, has_questions: bool = False) -> int:
    """A small task takes more passes, until the model has seen about 800 examples.

    Plain text is read once, as in pretraining, or up to three times if it gets questions.
    """
    most = 10
    if task.train[0].is_text:
        most = 3 if has_questions else 1
    return min(math.ceil(800 / len(task.train)), most)


def usual_batch_size(tasks: Sequence[Task]) -> int:
    """Larger batches run faster, where even the smallest task still gets hundreds of steps."""
    fewest = min(len(task.train) for task in tasks)
    if fewest < 4_000:
        return 8
    return 16 if fewest < 16_000 else 32


def epochs_per_task(epochs: Any, tasks: int, learned: int = 0) -> list[Any]:
    """--epochs for each task. The first `learned` tasks are not trained, and need no number."""
    if not isinstance(epochs, list):
        return [epochs] * tasks
    if len(epochs) not in (tasks, tasks - learned):
        cause = f"--epochs has {len(epochs)} numbers for {tasks} tasks"
        raise InputError(f"{cause}; give one number, or one for each task")
    return [1] * (tasks - len(epochs)) + epochs


def document_task(name: str, metric: str, splits: Splits, sampling: Sampling) -> Task:
    """Documents are learned whole. They are scored on a file of questions, or else by the loss."""
    split, seed = sampling.split, sampling.seed
    if (split == "eval" or sampling.needs_validation) and "eval" not in splits:
        fix = "put an eval.jsonl with questions or other text in their folder"
        raise InputError(f"{name}: no document is held out for --split eval or --eval-every; {fix}")
    digests = _digests(name, splits, ["train", "test", "eval"])
    held = {e.answer for part in ("test", "eval") for e in splits.get(part, []) if e.is_text}
    train = [window for window in splits["train"] if window.answer not in held]
    is_held_out = bool(train) and split in splits  # no text is left if the files are the same
    train = _sample(train or splits["train"], sampling.max_train, (seed, name, "train"))
    if is_held_out:
        test = _sample(splits[split], sampling.max_test, (seed, name, "test"))
    else:
        split, test = "train", _sample(train, sampling.max_test or LOSS_WINDOWS, (seed, name))
    if test[0].is_text and metric not in ("", "loss"):
        fix = "put a test.jsonl with questions and answers in their folder"
        raise InputError(f"--tasks {name}:{metric} needs answers, and documents have none; {fix}")
    metric = metric or ("loss" if test[0].is_text else "contains")
    validation = splits["eval"] if sampling.needs_validation else []
    return Task(name, metric, train, test, digests, validation=validation, split=split)


def _make_task(name: str, metric: str, splits: Splits, sampling: Sampling, separates: bool) -> Task:
    split, seed = sampling.split, sampling.seed
    needs_eval = split == "eval" or sampling.needs_validation
    digests = _digests(name, splits, ["train", split, "eval"] if needs_eval else ["train", split])
    metric = metric or infer_metric([example.answer for example in splits["train"]])
    train, held = splits["train"], splits.get("eval", [])
    if needs_eval and not held:
        train, held = hold_out(train, "eval", seed, separates)
    test = held if split == "eval" else splits["test"]
    check_answers(name, metric, test)
    validation = without_scored(held, test) if split == "test" else held
    if separates:
        train, split = training_rows(name, train, test, split)
        validation = untrained(validation, train)
    if not sampling.needs_validation:
        validation = []
    elif not validation:
        fix = "add an eval file with other prompts"
        raise InputError(
            f"--eval-every: each validation prompt of {name} is in test or train; {fix}"
        )
    return Task(
        name,
        metric,
        _sample(train, sampling.max_train, (seed, name, "train")),
        _sample(test, sampling.max_test, (seed, name, "test")),
        digests,
        validation=_sample(validation, sampling.max_test, (seed, name, "test")),
        split=split,
    )


def training_rows(
    name: str, train: list[Example], scored: list[Example], split: str
) -> tuple[list[Example], str]:
    """The rows that answer no scored prompt, and the name of the split that is scored.

    That name is "train" where both files hold the same prompts, which can only be on purpose.
    """
    if {example.prompt for example in train} <= {example.prompt for example in scored}:
        say(f"{name}: {split} has all the prompts of train, so its score is a training score")
        return train, "train"
    kept = without_scored(train, scored)
    if not kept:
        raise InputError(f"{name}: every chat in train holds a prompt of {split}; keep them apart")
    if len(kept) < len(train):
        count = len(train) - len(kept)
        say(f"{name}: {count} rows of train are left out, as {split} has their prompt")
    return kept, split


def _apart_from(earlier: Sequence[Task], task: Task) -> Task:
    """The task, less any row that an earlier task has on its other side.

    A later file often repeats the rows of an earlier one. The same prompt with a new answer stays.
    """
    trained = {(e.prompt, e.answer) for old in earlier for e in old.train}
    scored = {(e.prompt, e.answer) for old in earlier if old.split != "train" for e in old.test}
    train = [e for e in task.train if (e.prompt, e.answer) not in scored]
    test = [e for e in task.test if (e.prompt, e.answer) not in trained or task.split == "train"]
    if not train or not test:
        raise InputError(f"{task.name}: its rows are an earlier task's, split otherwise; remove it")
    if count := len(task.train) + len(task.test) - len(train) - len(test):
        say(f"{task.name}: {count} rows are left out, as an earlier task has them in another split")
    return replace(task, train=train, test=test)


def _digests(name: str, splits: Splits, used: Sequence[str]) -> dict[str, str]:
    read = splits | {"eval": splits["copy of test"]} if "copy of test" in splits else splits
    digests = {f"{name}/{split}": digest(read[split]) for split in used if split in read}
    chats = [(e.turns, e.chat) for split in used for e in read.get(split, []) if e.turns or e.chat]
    if chats:  # what a prompt's text does not show, such as a turn's "weight": 0
        digests[f"{name}/turns"] = hashlib.sha256(json.dumps(chats).encode()).hexdigest()
    return digests


def check_answers(name: str, metric: str, scored: list[Example]) -> None:
    if metric == "choice" and (odd := [e for e in scored if not stated_letter(e.answer)]):
        fix = f"choose another metric, as in --tasks {name}:exact"
        raise InputError(f"{name}: the answer {odd[0].answer[:40]!r} is no option letter; {fix}")


def digest(examples: Sequence[Example]) -> str:
    """A digest of the content, which survives saving the file in another format."""
    content = hashlib.sha256()
    for example in examples:
        texts = [example.prompt, example.answer, example.source, *example.references]
        content.update(json.dumps(texts).encode())
    return content.hexdigest()


def _sample(examples: list[Example], limit: int | None, seed: Seed) -> list[Example]:
    """At most `limit` examples, in the file's order. A smaller sample is part of a larger one."""
    return [examples[i] for i in sorted(shuffled_range(len(examples), seed)[:limit])]
