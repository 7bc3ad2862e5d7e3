"""A run's stream of tasks: those that it or an earlier run has stored, and then the new ones."""

import contextlib
import itertools
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ilora_core.cli import Flags, InputError, say
from ilora_core.data.examples import Task, demo_stream
from ilora_core.data.overlap import trained_in, untrained, without
from ilora_core.data.splits import task_sources, unread_files
from ilora_core.data.tasks import (
    Sampling,
    Sources,
    chosen_tasks,
    read_alone,
    read_tasks,
    sample_rows,
    sampling_of,
    task_name,
)
from ilora_core.run.config import FOLLOW_THE_DATA, epochs_by_task, read_config
from ilora_core.run.settings import default_to_own_data
from ilora_core.run.stored_rows import holds, store_tasks, stored_tasks

_READING_FLAGS = {"data", "prompt_field", "answer_field"}


def read_stream(settings: Flags, examples: Sources | None) -> list[Task]:
    """The tasks of a new, resumed or continued run. `examples` take the place of --data.

    It completes the settings' `tasks`, `epochs` and `data` with those of the stored run.
    """
    if "continue_from" not in settings:  # a command that is no training script has no run
        return read_tasks(examples or new_sources(settings), settings)
    out = Path(settings["out"])
    is_resumed = read_config(out).get("method") == settings["method"]
    earlier = out if is_resumed else settings["continue_from"] and Path(settings["continue_from"])
    stored = stored_tasks(earlier, settings) if earlier else []
    config = read_config(earlier) if earlier else {}
    settings["takes_all_tasks"] = not settings["tasks"] or "tasks" not in settings["given"]
    if is_resumed:
        settings["takes_all_tasks"] = config["takes_all_tasks"]
    if examples is not None:
        _use_examples(settings, is_new=not earlier)
    if not stored:
        return read_tasks(examples or new_sources(settings), settings)

    if not is_resumed and all(task.source_digest for task in stored):
        with contextlib.suppress(OSError):  # a run that has no rows yet gets them, if it can
            store_tasks(earlier, stored)
    sources = examples or _present_sources(settings, config)
    new = _unread(sources, stored, settings, is_resumed)
    if is_resumed:
        _require_same_data(new, stored, settings, config)
        _require_own_tasks(sources, stored, settings)
    names = [task.name for task in stored]
    if "tasks" not in settings["given"] and not is_resumed:
        settings["tasks"] = config["tasks"] + list(new)
    if settings["continue_from"]:
        _add_earlier_tasks(settings, config)
        if settings["data"]:  # for a later --continue-from with --tasks alone
            settings["data"] = list(dict.fromkeys(config["data"] + _resolved(settings["data"])))
    unread = {name: source for name, source in (sources | new).items() if name not in names}
    return read_tasks(unread, settings, stored)


def new_sources(settings: Flags) -> Sources:
    """What --data holds or, without it, the demo's examples."""
    if not settings["data"]:
        say("Data: the generated demo stream (made-up word lists). Pass --data for your own.")
        return dict(demo_stream())
    for line in [] if settings["tasks"] else unread_files(settings["data"]):
        say(line)
    return dict(task_sources(settings["data"]))


def _use_examples(settings: Flags, is_new: bool) -> None:
    if settings["data"]:
        raise InputError("this script passes examples of its own; leave out --data")
    settings["data"] = []  # None would mean the demo
    if is_new and not settings["preset"]:
        settings |= dict.fromkeys(settings["from_demo"])
        default_to_own_data(settings, settings["given"])


def _resolved(paths: list[str]) -> list[str]:
    return [str(Path(path).resolve()) for path in paths]


def _present_sources(settings: Flags, config: Flags) -> Sources:
    """What --data holds now. A path that the stored run has read may be gone."""
    if not config["data"] and settings["data"]:
        run = settings["continue_from"] or settings["out"]
        fix = "leave out --data, or start a new run in another --out"
        raise InputError(f"{run} holds a run that read no files, such as the demo; {fix}")
    if config["data"] is None:
        return new_sources(settings)
    wanted = map(task_name, settings["tasks"] or [])
    has_new_task = not set(wanted) <= set(map(task_name, config["tasks"]))
    if not has_new_task and _READING_FLAGS.isdisjoint(settings["given"]):
        return {}
    paths = zip(settings["data"], _resolved(settings["data"]), strict=True)
    return dict(task_sources([p for p, full in paths if full not in config["data"] or _has(full)]))


def _has(path: str) -> bool:
    """Whether a file, or a folder with any file in it, is at this path."""
    return Path(path).is_file() or any(map(Path.is_file, Path(path).rglob("[!.]*")))


def _unread(sources: Sources, stored: list[Task], settings: Flags, is_resumed: bool) -> Sources:
    """The sources that no stored task was read from, each under a name that none of those has."""
    names, unread = {task.name for task in stored}, {}
    is_named = "tasks" in settings["given"]
    wanted = {task_name(spec) for spec in settings["tasks"]}
    for name, source in sources.items():
        if is_named and name not in (wanted if is_resumed else wanted - names):
            continue
        if _is_read(name, source, stored, settings):
            continue
        if isinstance(source, Path) and name in names:
            is_same_place = any(task.source == str(source.resolve()) for task in stored)
            name = name if is_same_place else f"{source.resolve().parent.name}-{name}"
        numbered = itertools.chain([name], (f"{name}-{k}" for k in itertools.count(2)))
        unread[next(own for own in numbered if own not in names)] = source
    return unread


def _is_read(name: str, source: Path | dict, stored: list[Task], settings: Flags) -> bool:
    namesakes = [task for task in stored if task.name == name]
    if isinstance(source, Path):
        namesakes += [task for task in stored if task.source == str(source.resolve())]
        namesakes += [task for task in stored if task.name.endswith(f"-{name}")]
        return any(holds(source, task, settings) for task in reversed(namesakes))
    if settings["data"] is None or not namesakes:  # the demo never changes
        return bool(namesakes)
    return read_alone(source, name, "", settings).digests == namesakes[0].digests


def _require_same_data(new: Sources, stored: list[Task], settings: Flags, config: Flags) -> None:
    """Refuse to resume or report a run on other data than its own: its scores would be stale."""
    out, read = settings["out"], {task.source for task in stored}
    if any(settings[name] != config[name] for name in ("split", "data_seed", "eval_every")):
        return  # other rows are held out then, and opening the run names that flag
    for name, source in new.items():
        is_own = isinstance(source, Path) and str(source.resolve()) in read
        is_beside = "tasks" not in settings["given"] and not config["takes_all_tasks"]
        if is_beside and not is_own and _resolved(settings["data"] or []) == config["data"]:
            continue  # a task of the same folder, which the run left out by --tasks
        what = source if isinstance(source, Path) else f"the examples of {name}"
        raise InputError(
            f"the content of {what} differs from the rows that {out} has read. To go on with "
            f"those rows, leave out --data; to teach a finished run the new ones, pass "
            f"--continue-from {out} and another --out; to start anew, just choose another --out"
        )


def _require_own_tasks(sources: Sources, stored: list[Task], settings: Flags) -> None:
    """A repeated command's --data must hold the run's tasks, or be the place where they were."""
    if "data" not in settings["given"]:
        return
    places = _resolved(settings["data"])
    for task in stored[-1:] if settings["continue_from"] else stored:
        is_there = any(f"-{task.name}".endswith(f"-{name}") for name in sources)
        if not is_there and not any(map(Path(task.source).is_relative_to, places)):
            cause = f"{settings['out']} holds another run: --data lacks its task {task.name}"
            raise InputError(f"{cause}; choose another --out, or repeat that run's command")


def _add_earlier_tasks(settings: Flags, earlier: Flags) -> None:
    """With --continue-from, --tasks and --epochs may cover the new tasks alone."""
    names, old_epochs = [task_name(spec) for spec in settings["tasks"]], epochs_by_task(earlier)
    if task_name(earlier["tasks"][0]) not in names:
        left_out = [spec for spec in earlier["tasks"] if task_name(spec) not in names]
        settings["tasks"] = left_out + settings["tasks"]
    added = len(settings["tasks"]) - len(old_epochs)
    epochs, is_given = settings["epochs"], "epochs" in settings["given"]
    if is_given and isinstance(epochs, list):
        settings["epochs"] = old_epochs[: max(len(settings["tasks"]) - len(epochs), 0)] + epochs
    elif is_given and (added or epochs == old_epochs[-1]):
        every = old_epochs + [epochs] * added
        settings["epochs"] = every if len(set(every)) > 1 else epochs
    elif "epochs" in earlier["chosen"] or isinstance(epochs, list):
        settings["epochs"] = epochs if is_given else old_epochs + [None] * added  # None is chosen


def tasks_to_score(folder: Path, flags: Flags) -> list[Task]:
    """The tasks to score a finished run on, without any row that it trained on.

    They are the run's own, unless the flags that were `given` ask for rows that it does not have.
    """
    config = read_config(folder)
    own = {task.name: task for task in stored_tasks(folder, flags)}
    flags |= {"already_learned": None, "eval_every": None}  # these matter only in training
    sampling = sampling_of(flags)
    names = [task_name(spec) for spec in flags["tasks"]]
    kept = {n: task for n in own if (task := _with_other_rows(own[n], sampling, config))}
    sources: Sources = {}
    if not _READING_FLAGS.isdisjoint(flags["given"]) or not kept.keys() >= set(names):
        if flags["data"] == []:
            raise InputError(f"{folder} read no files, and lacks these rows; pass them as --data")
        sources = new_sources(flags)
        if "tasks" not in flags["given"] and not sources.keys() >= set(names):
            flags["tasks"] = list(sources)
        as_run = flags | {name: config[name] for name in ("split", "eval_every")}
        for name in kept.keys() & sources.keys():
            source = sources[name]
            if isinstance(source, Path) and not holds(source, own[name], as_run):
                del kept[name]
        if "data" in flags["given"]:
            kept = {name: task for name, task in kept.items() if name in sources}
    tasks = []
    for name, metric in chosen_tasks(flags["tasks"], [], list(kept | sources), str(folder)).items():
        metric = metric or (own[name].metric if name in own and name in kept else "")
        if metric == "own":
            cause = f"{folder} scored {name} by a function in its script"
            raise InputError(f"{cause}; name a metric here, as in --tasks {name}:exact")
        if name in kept and flags["split"] == config["split"]:
            task, more = kept[name], without(kept[name].test, own[name].test)
            seen = [] if task.split == "train" else trained_in(list(own.values()), more)
            if task.test:  # a later task may have corrected them all
                tasks.append(replace(task, metric=metric, test=without(task.test, seen)))
            continue
        task = kept.get(name) or read_alone(
            sources[name], name, metric, flags | {"train_all": None}
        )
        task = replace(task, metric=metric or task.metric, split=flags["split"])
        tasks.append(_unseen(task, own.values(), folder))
        for limit in FOLLOW_THE_DATA.intersection(config["chosen"]) - {*flags["given"]}:
            flags[limit] = None  # it was chosen for other rows, so it is chosen again
    return tasks


def _with_other_rows(task: Task, sampling: Sampling, config: Flags) -> Task | None:
    """A stored task with the --split and --max-test that are asked for, if it has such rows."""
    if (sampling.split, sampling.max_test) == (config["split"], config["max_test"]):
        return task
    rows = task.held_out.get(sampling.split, [])
    if sampling.split == config["split"]:  # the run's own rows may have been kept from other tasks
        rows = task.test if not rows or config["max_test"] is None else rows
    test = sample_rows(rows, sampling.max_test, (sampling.seed, task.name, "test"))
    return replace(task, test=test) if test or task.retired else None


def _unseen(task: Task, trained: Iterable[Task], folder: Path) -> Task:
    test = untrained(task.test, (example for other in trained for example in other.train))
    if not test:
        fix = "give other rows, or tune on a run that was made with --split eval"
        raise InputError(f"{folder} was trained on every scored row of {task.name}; {fix}")
    if count := len(task.test) - len(test):
        say(f"{task.name}: {count} rows are not scored, since {folder} was trained on them")
    return replace(task, test=test)
