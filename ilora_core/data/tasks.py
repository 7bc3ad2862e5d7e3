"""Splits to tasks: which examples a run trains on and scores, and for how long."""

import contextlib
import hashlib
import io
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ilora_core.cli import Flags, InputError, say
from ilora_core.data import overlap
from ilora_core.data.examples import Example, Seed, Task, kept_count, shuffled_range
from ilora_core.data.layouts import Fields, named_fields
from ilora_core.data.overlap import hold_out, require_held_out, untrained, without, without_scored
from ilora_core.data.splits import SPLITS, Splits, read_splits, source_digest
from ilora_core.scoring.answers import (
    KNOWN_METRICS,
    TASK_METRICS,
    after_thinking,
    infer_metric,
    stated_letter,
)

Sources = dict[str, Path | Splits]  # for each task its file or folder, or else its examples
LOSS_WINDOWS = 100  # the loss on documents that are trained on is taken on this many windows
_EXAMPLES, _EXAMPLES_FOR_FACTS = 1_600, 8_000  # that a small task's passes add up to
_SHORT_FILE = 200  # rows; below this, a file of facts is trained on whole
# A text that opens with the mark of a chat's turn, and has the mark of the assistant's turn too.
_MARK = r"<[^<>\s]*[|｜_][^<>\s]*>"
_TEMPLATED = re.compile(
    rf"\s*(<s>|<bos>)?\s*({_MARK}|\[INST]|\[SYSTEM_PROMPT]).*?"
    rf"({_MARK}\s*(assistant|model)|<[|｜](assistant|chatbot)\w*[|｜]>|\[/INST])",
    re.DOTALL | re.IGNORECASE,
)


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
    train_all: bool | None = None  # hold no row out; None does so for a short file of facts

    @property
    def splits(self) -> set[str]:
        """The splits that are used beside train."""
        return {self.split, "eval"} if self.needs_validation else {self.split}


def sampling_of(flags: Flags) -> Sampling:
    limits = flags["max_train"], flags["max_test"]
    validates = bool(flags["eval_every"])
    return Sampling(flags["split"], *limits, flags["data_seed"], validates, flags["train_all"])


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
    new = {name: metric for name, metric in metrics.items() if name not in by_name}
    has_order = bool(flags["tasks"]) and not flags.get("takes_all_tasks")
    if flags["data"] and len(new) > 1 and not has_order:
        say(f"The tasks are learned in this order: {' '.join(new)}. --tasks gives another.")
    splits, sampling = _read_sources(sources, new, flags), sampling_of(flags)
    tasks: list[Task] = []
    for name, metric in metrics.items():
        if name in by_name:
            task = replace(by_name[name], metric=metric or by_name[name].metric)
        else:
            task = next_task(tasks, name, metric, splits.pop(name), sampling, sources[name])
            task = with_source(task, sources[name], fields_of(flags))
        if new and not flags["keep_old_answers"]:
            # The files of a folder have no order but that of their names, which may be wrong.
            folders = [] if has_order else [Path(path).resolve() for path in flags["data"] or []]
            tasks = [_corrected(old, task, old.name in by_name, folders) for old in tasks]
        if name in new and task.split == "train":
            tasks = [overlap.no_longer_scored(old, task.train) for old in tasks]
        tasks.append(task)
    return tasks


def _read_sources(sources: Sources, metrics: dict[str, str], flags: Flags) -> dict[str, Splits]:
    paths = {name: path for name in metrics if isinstance(path := sources[name], Path)}
    wanted = sampling_of(flags).splits
    read = read_splits(paths, {name: metrics[name] for name in paths}, wanted, fields_of(flags))
    return {name: own for name in metrics if isinstance(own := sources[name], dict)} | read


def read_alone(source: Path | Splits, name: str, metric: str, flags: Flags) -> Task:
    """One task, with no regard to any other."""
    splits = _read_sources({name: source}, {name: metric}, flags)[name]
    return make_task(name, metric, splits, sampling_of(flags))


def with_source(task: Task, source: Path | Splits, fields: Fields) -> Task:
    if not isinstance(source, Path):
        return task
    return replace(task, source=str(source.resolve()), source_digest=source_digest(source, fields))


def next_task(
    earlier: Sequence[Task],
    name: str,
    metric: str,
    splits: Splits,
    sampling: Sampling,
    source: Path | Splits,
) -> Task:
    """A task that follows others. It is scored on no row that they train on, and the reverse."""
    place = str(source.resolve()) if isinstance(source, Path) else None
    if any(old.source == place for old in earlier):  # a file that has grown or been edited
        with contextlib.redirect_stderr(io.StringIO()):
            digests = make_task(name, metric, splits, sampling).digests
        rows = overlap.without_repeats(splits["train"], earlier)
        if not rows:
            raise InputError(f"{source} has no new or changed row to train on; add some")
        say(f"{name}: {len(rows)} rows of {source} are new or changed")
        task = next_task(earlier, name, metric, splits | {"train": rows}, sampling, {})
        return replace(task, digests=digests)
    task = make_task(name, metric, splits, sampling)
    if not earlier or (task.is_text and task.split == "train"):
        return task
    if task.split == "train":
        return _whole_after(earlier, task, sampling)
    train, test = task.train, task.test
    leaking = overlap.giving_away(train, earlier)
    if task.split in splits or sampling.split == "eval" or task.is_text:
        seen = overlap.trained_in(earlier, test)
        train, test = without(train, leaking), without(test, seen)
        if not train or not test:
            raise InputError(f"{name}: its rows are an earlier task's, split otherwise; remove it")
    else:  # The rows were held out by us, so they can change sides. A correction must be trained.
        seen = overlap.trained_in(earlier, test, any_answer=True)
        train, test = train + seen, without(test, seen)
        leaking = overlap.giving_away(train, earlier)
        train = without(train, leaking)
        test = sample_rows(
            test + untrained(leaking, train), sampling.max_test, (sampling.seed, name)
        )
        if not train or not test:
            return _whole_after(
                earlier, _whole_task(name, metric, splits["train"], sampling), sampling
            )
    if count := len(seen) + len(leaking):
        say(f"{name}: {count} rows are kept to the split in which an earlier task has them")
    validation = without(task.validation, overlap.trained_in(earlier, task.validation))
    return replace(task, train=train, test=test, validation=validation or task.validation)


def _whole_after(earlier: Sequence[Task], task: Task, sampling: Sampling) -> Task:
    """A task with a training score leaves the earlier tasks' unseen rows unseen, by default."""
    leaking = [] if sampling.train_all else overlap.giving_away(task.train, earlier)
    train, test = without(task.train, leaking), without(task.test, leaking)
    left_out = (
        f"{task.name}: {len(leaking)} rows are left out, as an earlier task is scored on them"
    )
    if not train:
        raise InputError(f"{left_out}, and no other is left; pass --train-all to train on them")
    if leaking:
        say(f"{left_out}; pass --train-all to train on them")
    own = without(test, overlap.trained_in(earlier, test))  # what this task adds shows the most
    return replace(task, train=train, test=own or test or train[:_SHORT_FILE])


def _corrected(old: Task, later: Task, is_learned: bool, folders: Sequence[Path]) -> Task:
    task, count = overlap.corrected(old, later)
    if not count:
        return old
    keep = "if the tasks are meant to disagree, pass --keep-old-answers"
    folder = Path(old.source).parent
    if not is_learned and folder in folders and folder == Path(later.source).parent:
        cause = f"{old.name} and {later.name} answer {count} rows differently, and the later wins"
        raise InputError(f"{cause}; give their order, the oldest first, with --tasks; {keep}")
    if not task.train and not is_learned:
        cause = f"{later.name} replaces every answer of {old.name}"
        raise InputError(f"{cause}; leave {old.name} out or, {keep}")
    say(
        f"{later.name} corrects {count} rows of {old.name}, which are neither trained on nor scored"
    )
    return task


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


def has_reasoning(tasks: Sequence[Task]) -> bool:
    """Whether any answer that is trained on follows a block of reasoning."""
    return any(after_thinking(e.answer) != e.answer for task in tasks for e in task.train)


def usual_epochs(task: Task, earlier: Sequence[Task] = (), questions: int = 0) -> int:
    """The passes over a task that follows the `earlier` ones. A small task takes more of them.

    Every method gets the same number, whether or not it replays, so that a comparison is fair.
    """
    rows = len(task.train)
    if not rows or (task.is_text and not questions):
        return 1  # plain text is read once, as in pretraining
    if task.is_text:
        written = questions * sum(len(window.sentences) for window in task.train)
        return _passes(rows + written, _EXAMPLES_FOR_FACTS, most=10)
    replayed = sum(kept_count(len(old.train)) for old in earlier)
    alone, mixed = (_passes(count, _EXAMPLES, most=20) for count in (rows, rows + replayed))
    passes = max(mixed, math.ceil(alone / 2))  # a long history must not crowd the new rows out
    if task.split == "train":  # a long answer has to be seen about 25 times to be known by heart
        wanted = 25 * len({example.answer for example in task.train})
        passes = max(passes, math.ceil(min(wanted, _EXAMPLES_FOR_FACTS) / rows))
    return passes


def _passes(rows: int, examples: int, most: int) -> int:
    return min(math.ceil(examples / rows), most)


def usual_batch_size(tasks: Sequence[Task]) -> int:
    """Larger batches run faster, where even the smallest task still gets hundreds of steps."""
    fewest = min(len(task.train) for task in tasks if task.train)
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
    _refuse_templated(name, splits["train"])
    if splits["train"][0].is_text:
        return document_task(name, metric, splits, sampling)
    if "test" in splits:
        return _task_with_answers(name, metric, splits, sampling)
    # Test rows are held out under --split eval too, so that tuning never sees them.
    rows = splits["train"]
    train, test = hold_out(rows, "test", sampling.seed)
    is_facts = len(rows) < _SHORT_FILE and (not test or overlap.has_own_answer(test, train))
    if sampling.train_all or (sampling.train_all is None and is_facts):
        if sampling.splits == {"test"}:
            return _whole_task(name, metric, rows, sampling)
        if sampling.train_all:
            raise InputError("--split eval and --eval-every hold rows out; leave out --train-all")
    require_held_out(name, train, test, "test")
    return _task_with_answers(name, metric, splits | {"train": train, "test": test}, sampling)


def _refuse_templated(name: str, rows: Sequence[Example]) -> None:
    """The marks would stay text, and the model would learn to spell them out."""
    for example in rows:
        question = example.turns[-1][1] if example.turns else example.prompt
        text = example.answer if example.is_text else question + example.answer
        if _TEMPLATED.match(text):
            cause = f"the row {text[:40]!r} has already been put through a chat template"
            raise InputError(f"{name}: {cause}; remove that markup, and give the turns alone")


def _whole_task(name: str, metric: str, rows: list[Example], sampling: Sampling) -> Task:
    """A task that trains on all its rows, and so has only a training score."""
    say(f"{name}: all {len(rows)} rows are trained on, so its score is a training score")
    metric = metric or infer_metric([example.answer for example in rows])
    train = sample_rows(rows, sampling.max_train, (sampling.seed, name, "train"))
    test = sample_rows(train, sampling.max_test or _SHORT_FILE, (sampling.seed, name, "test"))
    check_answers(name, metric, test)
    digests = split_digests(name, {"train": rows}, sampling)
    return Task(name, metric, train, test, digests, split="train")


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
        require_held_out(name, train, held, "eval")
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
    if set(map(overlap.key_of, train)) <= set(map(overlap.key_of, scored)):
        say(f"{name}: {split} has all the prompts of train, so its score is a training score")
        return train, "train"
    kept = without_scored(train, scored)
    if not kept:
        raise InputError(f"{name}: every chat in train holds a prompt of {split}; keep them apart")
    if len(kept) < len(train):
        count = len(train) - len(kept)
        say(f"{name}: {count} rows of train are left out, as {split} has their prompt")
    return kept, split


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
