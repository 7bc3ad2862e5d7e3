"""Files to tasks: splits, hold-outs and samples."""

import contextlib
import filecmp
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ilora_core.cli import InputError, say
from ilora_core.data.demo import demo_stream
from ilora_core.data.examples import Example, Seed, Task, draw_fraction, shuffled_range
from ilora_core.data.fields import Remarks, read_file
from ilora_core.data.layouts import Fields
from ilora_core.data.splits import available_tasks, folder_remarks, split_files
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
    data: Path | None,
    specs: Sequence[str] | None,
    learned: Sequence[str],
    epochs: int | list[int],
    fields: Fields,
    sampling: Sampling,
) -> list[Task]:
    """The named tasks in order, sampled but not yet tokenised. With no `data`, the demo's."""
    if data is None:
        demo = demo_stream()
        metrics = chosen_tasks(specs, learned, list(demo), "the demo stream (see --data)")
        say("Data: the generated demo stream (made-up word lists). Pass --data for your own.")
    else:
        metrics = chosen_tasks(specs, learned, available_tasks(data), str(data))
    counts = epochs_per_task(epochs, len(metrics), len(learned))
    if data is None:
        splits = {name: demo[name] for name in metrics}
    else:
        wanted = {sampling.split, "eval"} if sampling.needs_validation else {sampling.split}
        splits = read_splits(data, metrics, wanted, fields, sampling.seed)
    return [
        _make_task(name, metric, splits.pop(name), count, sampling)
        for (name, metric), count in zip(metrics.items(), counts, strict=True)
    ]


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


def epochs_per_task(epochs: int | list[int] | None, tasks: int, learned: int = 0) -> list[int]:
    """--epochs for each task. The first `learned` tasks are not trained, and need no number."""
    if not isinstance(epochs, list):
        return [epochs or 1] * tasks
    if len(epochs) not in (tasks, tasks - learned):
        cause = f"--epochs has {len(epochs)} numbers for {tasks} tasks"
        raise InputError(f"{cause}; give one number, or one for each task")
    return [1] * (tasks - len(epochs)) + epochs


def read_splits(
    data: Path, metrics: dict[str, str], wanted: set[str], fields: Fields, seed: int
) -> dict[str, Splits]:
    """Each task's train split and those `wanted`, whole. Says what it passes over."""
    tasks, found = {}, set()
    for name, metric in metrics.items():
        remarks = Remarks()
        splits = _read_folder(data, name, wanted, fields, remarks)
        if metric == "sari":
            remarks.unused.pop("source", None)
        for line in remarks.lines(fields):
            say(f"{name}: {line}")
        if not split_files(data / name, "test"):  # also for --split eval: tuning never sees it
            splits["train"], splits["test"] = hold_out(splits["train"], "test", seed)
        for split in wanted & splits.keys():
            if _is_unlabelled(splits[split], splits["train"]):
                fix = f"move the {split} file away, and a part of train is held out in its place"
                say(f"{name}: every {split} answer is -1, which means no label; {fix}")
        tasks[name] = splits
        found |= remarks.added
    if missing := [name for name in fields.added if name not in found]:
        raise InputError(f"--prompt-field +{missing[0]}: no row has that field; check its spelling")
    return tasks


def _read_folder(
    data: Path, name: str, wanted: set[str], fields: Fields, remarks: Remarks
) -> Splits:
    if data.is_file():
        return {"train": read_file(data, name, fields, remarks)}
    folder = data / name
    if not split_files(folder, "train"):
        fix = f"add train.jsonl, or another of {', '.join(SUFFIXES)}"
        raise InputError(f"{folder} has no train file; {fix}")
    files = {
        s: split_files(folder, s) for s in ("train", "test", "eval") if s in {"train", *wanted}
    }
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


def _make_task(name: str, metric: str, splits: Splits, epochs: int, sampling: Sampling) -> Task:
    needs_eval = sampling.split == "eval" or sampling.needs_validation
    read = splits | {"eval": splits["copy of test"]} if "copy of test" in splits else splits
    used = ("train", sampling.split, "eval") if needs_eval else ("train", sampling.split)
    digests = {f"{name}/{split}": digest(read[split]) for split in used if split in read}
    chats = [(e.turns, e.chat) for split in used for e in read.get(split, []) if e.turns or e.chat]
    if chats:  # what a prompt's text does not show, such as a turn's "weight": 0
        digests[f"{name}/turns"] = hashlib.sha256(json.dumps(chats).encode()).hexdigest()
    metric = metric or infer_metric([example.answer for example in splits["train"]])
    train, held = splits["train"], splits.get("eval", [])
    if needs_eval and not held:
        train, held = hold_out(train, "eval", sampling.seed)
    test = held if sampling.split == "eval" else splits["test"]
    check_answers(name, metric, test)
    validation = []
    if sampling.needs_validation:
        tested = {example.prompt for example in test} if sampling.split == "test" else set()
        validation = [example for example in held if example.prompt not in tested]
        if not validation:
            fix = "add an eval file with other prompts"
            raise InputError(f"--eval-every: every validation prompt of {name} is in test; {fix}")
        validation = _sample(validation, sampling.max_test, (sampling.seed, name, "test"))
    train = _sample(train, sampling.max_train, (sampling.seed, name, "train"))
    test = _sample(test, sampling.max_test, (sampling.seed, name, "test"))
    say_overlap(name, train, test, sampling.split)
    return Task(name, metric, train, test, digests, epochs, validation, sampling.split)


def check_answers(name: str, metric: str, scored: list[Example]) -> None:
    if metric == "choice" and (odd := [e for e in scored if not stated_letter(e.answer)]):
        fix = f"choose another metric, as in --tasks {name}:exact"
        raise InputError(f"{name}: the answer {odd[0].answer[:40]!r} is no option letter; {fix}")


def say_overlap(name: str, train: list[Example], scored: list[Example], split: str) -> None:
    trained = {example.prompt for example in train}
    if leaked := sum(example.prompt in trained for example in scored):
        say(f"{name}: {leaked} of {len(scored)} {split} prompts are also in train")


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


def held_prompts(train: list[Example], seed: int) -> set[str]:
    """A tenth of the distinct prompts, so that a repeated prompt stays on one side."""
    prompts = list(dict.fromkeys(example.prompt for example in train))
    return set(draw_fraction(prompts, 0.1, (seed, train[0].task, "hold-out")))


def hold_out(train: list[Example], split: str, seed: int) -> tuple[list[Example], list[Example]]:
    name, count = train[0].task, len({example.prompt for example in train})
    if count < 2:
        raise InputError(f"{name}: too few prompts in train to hold any out; add a {split} file")
    held = held_prompts(train, seed)
    say(f"{name}: no {split} file, so {len(held)} of its {count} prompts are held out")
    return [e for e in train if e.prompt not in held], [e for e in train if e.prompt in held]
