"""Splits to tasks: which examples a run trains on and scores, and for how long."""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ilora_core.cli import Flags, InputError, say
from ilora_core.data.examples import Example, Seed, Task, shuffled_range
from ilora_core.data.layouts import Fields, named_fields
from ilora_core.data.splits import SPLITS, Splits, read_splits, source_digest
from ilora_core.data.turns import plain_prompt, turn
from ilora_core.scoring.answers import KNOWN_METRICS, TASK_METRICS, infer_metric, stated_letter

# Keeping the examples that are scored apart from those that are trained on.
#
# A chat is trained on its earlier answers too. So one chat may hold the prompt of another row, as
# when a conversation is saved with one row for each turn.

Examples = list[Example]


def prompts_in(example: Example) -> list[str]:
    """Every prompt whose answer an example holds: those of its earlier turns, and its own."""
    if example.is_text:  # it has no prompt, and is known by its text
        return [example.answer]
    turns = [turn(role, text) for role, text in example.turns]
    answers = [n for n, message in enumerate(turns) if n and message["role"] == "assistant"]
    return [*(plain_prompt(turns[:n]) for n in answers), example.prompt]


def untrained(scored: Sequence[Example], train: Iterable[Example]) -> Examples:
    """The scored examples whose prompt is answered nowhere in `train`."""
    keys = [example.answer if example.is_text else example.prompt for example in scored]
    unseen = set(keys)
    for example in train:
        unseen.difference_update(prompts_in(example))
    return [example for example, key in zip(scored, keys, strict=True) if key in unseen]


def without_scored(train: Examples, scored: Sequence[Example]) -> Examples:
    """The training examples that answer no scored prompt."""
    prompts = {example.prompt for example in scored}
    return [example for example in train if prompts.isdisjoint(prompts_in(example))]


def hold_out(rows: Examples, split: str, seed: int) -> tuple[Examples, Examples]:
    """The rows to train on, and about a tenth that is held out as `split`."""
    name = rows[0].task
    held = _held_by_content(rows, (seed, split))
    train = [example for example in rows if example.prompt not in held]
    if not train or not held:
        fix = f"add more, or put it in a folder as train, beside a {split} file"
        raise InputError(f"{name}: too few prompts to hold any out; {fix}")
    count = len({example.prompt for example in rows})
    say(f"{name}: no {split} file, so {len(held)} of its {count} prompts are held out")
    return train, [example for example in rows if example.prompt in held]


def _held_by_content(rows: Examples, seed: tuple[int, str]) -> set[str]:
    """The prompts of a tenth of the conversations. The order of the rows plays no part."""
    conversation = {}  # for each prompt, the longest one that goes on from it
    for example in sorted(rows, key=lambda example: (len(example.prompt), example.prompt)):
        for prompt in prompts_in(example):
            conversation[_digest(prompt, seed)] = _digest(example.prompt, seed)
    own = [conversation[_digest(example.prompt, seed)] for example in rows]
    distinct = sorted(set(own))
    lowest = set(distinct[: max(round(len(distinct) / 10), 1)])
    held = [example for example, key in zip(rows, own, strict=True) if key in lowest]
    others = (example for example, key in zip(rows, own, strict=True) if key not in lowest)
    return {example.prompt for example in untrained(held, others)}  # chats may open alike


def _digest(prompt: str, seed: tuple[int, str]) -> bytes:
    return hashlib.sha256(f"{seed}{prompt}".encode()).digest()


# Splits to tasks: which examples a run trains on and scores, and for how long.

Sources = dict[str, Path | Splits]  # for each task its file or folder, or else its examples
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

    @property
    def splits(self) -> set[str]:
        """The splits that are used beside train."""
        return {self.split, "eval"} if self.needs_validation else {self.split}


def sampling_of(flags: Flags) -> Sampling:
    limits = flags["max_train"], flags["max_test"]
    return Sampling(flags["split"], *limits, flags["data_seed"], bool(flags["eval_every"]))


def fields_of(flags: Flags) -> Fields:
    return named_fields(flags["prompt_field"], flags["answer_field"], flags["encoding"])


def read_tasks(sources: Sources, flags: Flags, stored: Sequence[Task] = ()) -> list[Task]:
    """The tasks that the flags name, in order, sampled but not yet tokenised.

    One that a run has `stored` is taken as it is, and its source is not read.
    """
    by_name = {task.name: task for task in stored}
    where = " ".join(flags["data"] or []) or "the demo stream (see --data)"
    learned = flags["already_learned"] or []
    metrics = chosen_tasks(flags["tasks"], learned, list(by_name | sources), where)
    new = read_sources(sources, {n: m for n, m in metrics.items() if n not in by_name}, flags)
    tasks: list[Task] = []
    for name, metric in metrics.items():
        if name in by_name:
            tasks.append(replace(by_name[name], metric=metric or by_name[name].metric))
        else:
            tasks.append(apart_from(tasks, new[name]))
    return tasks


def read_sources(sources: Sources, metrics: dict[str, str], flags: Flags) -> dict[str, Task]:
    """Each task of `metrics` by itself, with no regard to the others."""
    fields, sampling = fields_of(flags), sampling_of(flags)
    paths = {name: path for name in metrics if isinstance(path := sources[name], Path)}
    read = read_splits(paths, {name: metrics[name] for name in paths}, sampling.splits, fields)
    tasks = {}
    for name, metric in metrics.items():
        source = sources[name]
        if isinstance(source, Path):
            task = make_task(name, metric, read.pop(name), sampling)
            tasks[name] = with_source(task, source, fields)
        else:
            tasks[name] = make_task(name, metric, source, sampling)
    return tasks


def with_source(task: Task, source: Path, fields: Fields) -> Task:
    return replace(task, source=str(source.resolve()), source_digest=source_digest(source, fields))


def own_sources(examples: Mapping[str, Mapping[str, Sequence[Example]]]) -> Sources:
    """Check the examples that a script passes in place of --data, and give each its task's name."""
    sources: Sources = {}
    for name, splits in examples.items():
        if not re.fullmatch(r"\w[\w .+-]*", str(name)):
            raise InputError(f"the task name {name!r} names files too; use letters, digits and -")
        if not isinstance(splits, Mapping) or not splits.get("train") or splits.keys() - {*SPLITS}:
            form = '{"train": [...], "test": [...]}, in which "test" and "eval" are optional'
            raise InputError(f"the examples of {name} must have the form {form}")
        for e in (example for rows in splits.values() for example in rows):
            if not (isinstance(e, Example) and type(e.prompt) is type(e.answer) is str):
                fix = "give each as data_prep.Example(prompt, answer), with two strings"
                raise InputError(f"{name} has the example {repr(e)[:60]}; {fix}")
        sources[name] = {s: [replace(e, task=name) for e in splits[s]] for s in splits if splits[s]}
    return sources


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


def make_task(name: str, metric: str, splits: Splits, sampling: Sampling) -> Task:
    if splits["train"][0].is_text:
        return document_task(name, metric, splits, sampling)
    return _task_with_answers(name, metric, with_test(splits, sampling.seed), sampling)


def with_test(splits: Splits, seed: int) -> Splits:
    """Without a test file, a part of train is held out: under --split eval too, to stay unseen."""
    if "test" in splits:
        return splits
    train, test = hold_out(splits["train"], "test", seed)
    return splits | {"train": train, "test": test}


def document_task(name: str, metric: str, splits: Splits, sampling: Sampling) -> Task:
    """Documents are learned whole. They are scored on a file of questions, or else by the loss."""
    split, seed = sampling.split, sampling.seed
    if (split == "eval" or sampling.needs_validation) and "eval" not in splits:
        fix = "put an eval.jsonl with questions or other text in their folder"
        raise InputError(f"{name}: no document is held out for --split eval or --eval-every; {fix}")
    digests = split_digests(name, splits, sampling)
    held = {e.answer for part in sampling.splits for e in splits.get(part, []) if e.is_text}
    train = [window for window in splits["train"] if window.answer not in held]
    is_held_out = bool(train) and split in splits  # no text is left if the files are the same
    train = sample_rows(train or splits["train"], sampling.max_train, (seed, name, "train"))
    if is_held_out:
        test = sample_rows(splits[split], sampling.max_test, (seed, name, "test"))
    else:
        split, test = "train", sample_rows(train, sampling.max_test or LOSS_WINDOWS, (seed, name))
    if test[0].is_text and metric not in ("", "loss"):
        fix = "put a test.jsonl with questions and answers in their folder"
        raise InputError(f"--tasks {name}:{metric} needs answers, and documents have none; {fix}")
    metric = metric or ("loss" if test[0].is_text else "contains")
    validation = splits["eval"] if sampling.needs_validation else []
    task = Task(name, metric, train, test, digests, validation=validation, split=split)
    return replace(task, held_out=held_out_splits(splits))


def _task_with_answers(name: str, metric: str, splits: Splits, sampling: Sampling) -> Task:
    split, seed = sampling.split, sampling.seed
    metric = metric or infer_metric([example.answer for example in splits["train"]])
    train, held = splits["train"], splits.get("eval", [])
    if "eval" in sampling.splits and not held:
        train, held = hold_out(train, "eval", seed)
    test = held if split == "eval" else splits["test"]
    check_answers(name, metric, test)
    validation = without_scored(held, test) if split == "test" else held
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
        sample_rows(train, sampling.max_train, (seed, name, "train")),
        sample_rows(test, sampling.max_test, (seed, name, "test")),
        split_digests(name, splits, sampling),
        validation=sample_rows(validation, sampling.max_test, (seed, name, "test")),
        split=split,
        held_out=held_out_splits(splits | {"eval": held}),
    )


def held_out_splits(splits: Splits) -> Splits:
    return {split: splits[split] for split in ("test", "eval") if splits.get(split)}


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


def apart_from(earlier: Sequence[Task], task: Task) -> Task:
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


def split_digests(name: str, splits: Splits, sampling: Sampling) -> dict[str, str]:
    """A digest of each split that the run uses."""
    used = ["train", sampling.split, "eval"] if "eval" in sampling.splits else ["train", "test"]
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


def sample_rows(examples: list[Example], limit: int | None, seed: Seed) -> list[Example]:
    """At most `limit` examples, in the file's order. A smaller sample is part of a larger one."""
    return [examples[i] for i in sorted(shuffled_range(len(examples), seed)[:limit])]
