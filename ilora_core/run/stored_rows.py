"""A run's own copy of its examples, in RUN/data/.

The user's files are read once. Resuming, continuing, scoring and the analyses use this copy, so
they depend neither on those files nor on how a later version would read them.

    tasks.json                the tasks in order, each with its metric and where it came from
    TASK/train.jsonl          the rows that are trained on
    TASK/scored.jsonl         the rows that are scored
    TASK/validation.jsonl     the rows for --eval-every
    TASK/retired.jsonl        the rows that a later task has corrected, or has to train on
    TASK/test.jsonl           the whole test split, for scoring more rows later; eval.jsonl likewise
"""

import contextlib
import io
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ilora_core.cli import Flags, InputError
from ilora_core.data.examples import Example, Task
from ilora_core.data.splits import source_digest
from ilora_core.data.tasks import fields_of, read_alone
from ilora_core.run import migration
from ilora_core.run.config import read_config
from ilora_core.run.processes import gather
from ilora_core.run.storage import broadcast_file, broadcast_json, write_once

_TASK_KEYS = ("name", "metric", "split", "digests", "source", "source_digest")
_OPTIONAL_KEYS = ("source", "turns", "references", "chat", "is_text", "sentences", "ends_text")


def store_tasks(folder: Path, tasks: Sequence[Task]) -> None:
    """Write the run's data/ folder, unless it has one."""
    write_once(folder / "data", partial(_write, tasks))


def _write(tasks: Sequence[Task], data: Path) -> None:
    index = []
    for task in tasks:
        (data / task.name).mkdir(parents=True)
        files = {"train": task.train, "scored": task.test, "validation": task.validation}
        files |= {"retired": task.retired} | task.held_out
        files = {name: rows for name, rows in files.items() if rows}
        for name, examples in files.items():
            with (data / task.name / f"{name}.jsonl").open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(_row(e), ensure_ascii=False) + "\n" for e in examples)
        counts = {name: len(examples) for name, examples in files.items()}
        index.append({key: getattr(task, key) for key in _TASK_KEYS} | {"rows": counts})
    (data / "tasks.json").write_text(json.dumps({"tasks": index}, indent=2), encoding="utf-8")


def _row(example: Example) -> dict[str, Any]:
    others = {key: value for key in _OPTIONAL_KEYS if (value := getattr(example, key))}
    return {"prompt": example.prompt, "answer": example.answer} | others


def stored_tasks(folder: Path, flags: Flags) -> list[Task]:
    """The tasks of the run in this folder. The `flags` matter only to a run with no data/ yet."""
    index = broadcast_json(folder / "data" / "tasks.json", "tasks")
    if index:
        return [_read(folder / "data", entry) for entry in index["tasks"]]
    tasks = migration.tasks_from_files(folder, read_config(folder), flags)
    # A run with no log was stopped as it began, before it had stored anything.
    if not tasks and gather((folder / "log.jsonl").exists())[0]:
        raise InputError(f"{folder / 'data'} is missing; restore it, since it has the run's rows")
    return tasks


def _read(data: Path, entry: dict[str, Any]) -> Task:
    files, name = {}, entry["name"]
    for part, count in entry["rows"].items():
        path = data / name / f"{part}.jsonl"
        try:
            rows = map(json.loads, broadcast_file(path).splitlines())
            files[part] = [_example(row, name) for row in rows]
        except (ValueError, TypeError, AttributeError):
            files[part] = []
        if len(files[part]) != count:
            raise InputError(f"{path} is missing or damaged; restore it")
    train, test, validation = (files.pop(part, []) for part in ("train", "scored", "validation"))
    keys = {key: entry[key] for key in _TASK_KEYS}
    keys["retired"] = files.pop("retired", [])
    return Task(train=train, test=test, validation=validation, held_out=files, **keys)


def _example(row: dict[str, Any], task: str) -> Example:
    lists: dict[str, Any] = {key: tuple(row.pop(key, [])) for key in ("references", "sentences")}
    lists["turns"] = tuple((role, text) for role, text in row.pop("turns", []))
    return Example(**row, **lists, task=task)


def holds(source: Path, task: Task, flags: Flags) -> bool:
    """Whether a file or folder has the examples that a stored task was read from.

    One with the same bytes is not read. Any other may be the same rows, saved in another way.
    """
    if task.source_digest == source_digest(source, fields_of(flags)):
        return True
    with contextlib.redirect_stderr(io.StringIO()):  # the run's remarks come when it reads the file
        return read_alone(source, task.name, task.metric, flags).digests == task.digests
