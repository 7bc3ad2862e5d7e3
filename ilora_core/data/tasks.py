"""Files to tasks: splits, hold-outs and samples."""

import contextlib
import filecmp
import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ilora_core.cli import InputError, say
from ilora_core.data.demo import demo_stream
from ilora_core.data.examples import Example, Seed, Task, shuffled_range
from ilora_core.data.fields import Remarks, read_file
from ilora_core.data.holdout import hold_out, untrained, without_scored
from ilora_core.data.layouts import Fields
from ilora_core.data.splits import folder_remarks, require_whole, split_files, task_sources
from ilora_core.data.tables import SUFFIXES
from ilora_core.scoring.answers import KNOWN_METRICS, METRIC_NAMES, infer_metric, stated_letter

Splits = dict[str, list[Example]]


def task_name(spec: str) -> str:
    """The name in a NAME or a NAME:METRIC. A shell completes a folder's name with a slash."""
    name, _, metric = spec.rpartition(":")
    return (name if name and metric in METRIC_NAMES else spec).rstrip("/\\")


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
        wanted = {sampling.split, "eval"} if sampling.needs_validation else {sampling.split}
        splits = read_splits(sources, metrics, wanted, fields, sampling.seed)
    tasks: list[Task] = []
    for name, metric in metrics.items():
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
        if metric and metric not in METRIC_NAMES:
            raise InputError(f"--tasks {spec}: choose a metric from {', '.join(METRIC_NAMES)}")
        if name in metrics:
            raise InputError(f"--tasks names {name} twice; to repeat a task, copy its folder")
        metrics[name] = metric or KNOWN_METRICS.get(name, "")
    return metrics


def usual_epochs(task: Task) -> int:
    """A small task takes more passes, until the model has seen about 800 examples."""
    return min(math.ceil(800 / len(task.train)), 10)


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


def read_splits(
    sources: dict[str, Path], metrics: dict[str, str], wanted: set[str], fields: Fields, seed: int
) -> dict[str, Splits]:
    """Each task's train split and those `wanted`, whole. Says what it passes over."""
    tasks, found = {}, set()
    for name, metric in metrics.items():
        remarks = Remarks()
        splits = _read_task(sources[name], name, wanted, fields, remarks)
        if metric == "sari":
            remarks.unused.pop("source", None)
        for line in remarks.lines(fields):
            say(f"{name}: {line}")
        if not split_files(sources[name], "test"):  # also for --split eval: tuning never sees it
            splits["train"], splits["test"] = hold_out(
                splits["train"], "test", seed, fields.separates_splits
            )
        for split in wanted & splits.keys():
            if not fields.is_older and _is_unlabelled(splits[split], splits["train"]):
                fix = f"move the {split} file away, and a part of train is held out in its place"
                raise InputError(f"{name}: every {split} answer is -1, which means no label; {fix}")
        tasks[name] = splits
        found |= remarks.added
    if missing := [name for name in fields.added if name not in found]:
        raise InputError(f"--prompt-field +{missing[0]}: no row has that field; check its spelling")
    return tasks


def _read_task(
    folder: Path, name: str, wanted: set[str], fields: Fields, remarks: Remarks
) -> Splits:
    if folder.is_file():
        return {"train": read_file(folder, name, fields, remarks)}
    if not split_files(folder, "train"):
        fix = f"add train.jsonl, or another of {', '.join(SUFFIXES)}"
        raise InputError(f"{folder} has no train file; {fix}")
    files = {
        s: split_files(folder, s) for s in ("train", "test", "eval") if s in {"train", *wanted}
    }
    for split in [] if fields.is_older else files:
        require_whole(folder, split)
    for line in folder_remarks(folder):
        say(line)

    def read(paths: list[Path], remarks: Remarks) -> list[Example]:
        return [example for path in paths for example in read_file(path, name, fields, remarks)]

    splits: Splits = {split: read(paths, remarks) for split, paths in files.items() if paths}
    # A run that does not score the test file, or does not use eval, is not stopped by its faults.
    with contextlib.suppress(InputError, OSError):
        evals, tests = split_files(folder, "eval"), split_files(folder, "test")
        if "eval" in splits:
            is_copy = set(splits["eval"]) <= set(splits.get("test") or read(tests, Remarks()))
        else:
            is_copy = bool(evals and tests) and filecmp.cmp(evals[0], tests[0], shallow=False)
        if is_copy:
            say(f"{name}: {evals[0].name} is the same as {tests[0].name}, so it is never tuned on")
            if "eval" in splits:
                splits["copy of test"] = splits.pop("eval")
    return splits


def _is_unlabelled(examples: list[Example], train: list[Example]) -> bool:
    is_blank = all(example.answer.strip() in ("-1", "-1.0") for example in examples)
    return is_blank and not all(example.answer == examples[0].answer for example in train)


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
