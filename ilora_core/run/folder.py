"""The run folder: claiming it for a new, resumed or continued run, and letting it go."""

import json
import os
import time
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from ilora_core.cli import Flags, InputError, as_typed, say
from ilora_core.data.examples import Task
from ilora_core.data.tasks import digest, task_name
from ilora_core.files import copy, lock, unlock
from ilora_core.run.base_model import model_digest
from ilora_core.run.config import (
    FOLLOW_THE_DATA,
    GUARDS,
    config_differences,
    kept_prompts_path,
    make_config,
    read_config,
)
from ilora_core.run.migration import FORMAT, upgrade_checkpoint
from ilora_core.run.processes import gather, rank, start_processes
from ilora_core.run.script import file_digest, is_other_code
from ilora_core.run.storage import (
    Checkpoint,
    broadcast_checkpoint,
    broadcast_json,
    write_json,
    write_once,
)
from ilora_core.run.stored_rows import store_tasks
from ilora_core.scoring.answers import TASK_METRICS

# --report: a run's numbers, sent to TensorBoard or to Weights & Biases.


class Tracker:
    def __init__(self, name: str, folder: Path, config: Mapping[str, object], steps: int) -> None:
        self.name = name
        if name == "tensorboard":
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=steps + 1)
            return
        import wandb

        project, label = os.environ.get("WANDB_PROJECT", "ilora"), str(folder)
        try:  # each resume is a run of its own, in the folder's group
            self._wandb = wandb.init(
                project=project, name=label, group=label, dir=folder, config=dict(config)
            )
        except wandb.Error as error:
            fix = "run `wandb login`, set WANDB_MODE=offline, or pass --report none"
            raise InputError(f"--report wandb: {str(error).splitlines()[0]}; {fix}") from None

    def send(self, group: str, values: Mapping[str, object], step: int) -> None:
        for name, value in values.items():
            if isinstance(value, dict):
                self.send(f"{group}/{name}", value, step)
            elif isinstance(value, int | float) and self.name == "wandb":
                self._wandb.log({f"{group}/{name}": value}, step=step)
            elif isinstance(value, int | float):
                self._writer.add_scalar(f"{group}/{name}", value, step)

    def close(self) -> None:
        if self.name == "wandb":
            self._wandb.finish()
        else:
            self._writer.close()


# The run folder: claiming it for a new, resumed or continued run, and letting it go.

_INHERITED = ("adapters/[!.]*", "predictions/[!.]*", "samples/[!.]*", "log.jsonl", "checkpoint.pt")


@dataclass
class Run:
    folder: Path
    settings: Flags  # the script's own, in which defaults are chosen until training begins
    config: Flags  # config.json: every setting
    results: dict[str, Any]  # results.json, of either study: empty until the run is finished
    checkpoint: Checkpoint  # the one to resume from, until it is restored
    first_task: int  # the task that it is in
    _tasks: Sequence[Task] = ()  # as they were read, until `begin` has stored them
    _task: str = ""  # the name that the last steps were taken under
    _lines: int = 0  # in the log
    _tracker: Tracker | None = None
    _step_started: float = field(default_factory=time.perf_counter)
    _step: int = 0
    _bar: Any = None  # the progress of this task
    _theta: Tensor | None = None
    _validation_due: Callable[[], float] | None = None  # at the end of this step
    _validation_losses: list[float] = field(default_factory=list)  # of this task
    _best: dict[str, Tensor] = field(default_factory=dict)  # the state at the lowest of those


def open_run(settings: Flags, tasks: Sequence[Task]) -> Run:
    """`open_folder` for a continual-learning script."""
    for task in tasks:
        if task.metric not in TASK_METRICS or (task.metric == "own" and not task.own_metric):
            fix = (
                "give it a function with data_prep.with_metric, or name one in --tasks NAME:METRIC"
            )
            raise InputError(f"{task.name} has the metric {task.metric!r}, which is unknown; {fix}")
    found: Flags = {"tasks": [f"{task.name}:{task.metric}" for task in tasks]}
    found["own_samples"] = settings.get("own_samples", 0)  # so that every run says it
    found["inherited_tasks"] = 0  # how many tasks the run of --continue-from has learned
    roles = (role for task in tasks for example in task.train for role, _ in example.turns)
    if "assistant" in roles:  # only then does --train-turns tell two runs apart
        found["has_chats"] = True
    tasks = [_as_read(task) for task in tasks]
    digests = {name: value for task in tasks for name, value in task.digests.items()}
    if settings["init_adapter"]:
        digests["init_adapter"] = model_digest(settings["init_adapter"])
    if settings.get("keep_prompts"):
        digests["keep_prompts"] = file_digest(Path(settings["keep_prompts"]))
    run = open_folder(settings | found, digests)
    run.settings, run._tasks = settings, tasks
    if run.results:
        return run
    if gather((run.folder / "config.json").exists())[0]:
        store_tasks(run.folder, tasks)  # a run that has no rows yet gets them before its new config
    if run.checkpoint:
        _require_scores(run, run.folder, "delete its checkpoint files to train again")
    elif settings["continue_from"]:
        _continue(run, Path(settings["continue_from"]))
    if run.checkpoint:
        upgrade_checkpoint(cast(dict[str, Any], run.checkpoint), run.config)
    return run


def _as_read(task: Task) -> Task:
    """A task as the run stores it. One that a script made by itself is known by its examples."""
    if task.as_read and task.as_read.name == task.name:
        return replace(task.as_read, metric=task.metric)
    splits = {"train": task.train, "test": task.test}
    return replace(task, digests={f"{task.name}/{s}": digest(rows) for s, rows in splits.items()})


def _require_scores(run: Run, folder: Path, otherwise: str) -> None:
    """The stages before the checkpoint's cannot be scored again, since their weights are gone."""
    past = range(1, run.first_task + 1)
    stages = enumerate(run._tasks[: run.first_task], 1)
    learned = [
        f"{k}-{task.name}.jsonl" for k, task in stages if task.test and task.metric != "loss"
    ]
    for name in [*run.checkpoint.get("predictions", []), *learned]:
        path = folder / "predictions" / name
        if name.split("-")[0] in map(str, past) and not gather(path.exists())[0]:
            raise InputError(f"{path} is missing; restore it, or {otherwise}")


def _continue(run: Run, earlier: Path) -> None:
    """Resume at the end of an earlier run's last task, as a run of all the tasks would stand."""
    stored = read_config(earlier, must_be_continual=True)
    results = broadcast_json(earlier / "results.json", "tasks", "stages")
    old, tasks = stored["tasks"], run.config["tasks"]
    if not results:
        raise InputError(f"--continue-from {earlier} is not finished; repeat its command first")
    if results["stages"] != results["tasks"]:
        raise InputError(f"--continue-from: {stored['method']} learns no task in turn; start anew")
    if tasks[: len(old)] != old or tasks == old:
        fix = f"give a new task after {' '.join(old)}, with --data NEW_FILE or --tasks NAME"
        raise InputError(f"--continue-from {earlier}: {fix}")
    added = {task_name(spec) for spec in tasks[len(old) :]}
    digests = {n: d for n, d in run.config["digests"].items() if n.rpartition("/")[0] not in added}
    free = {"tasks", "dtype", *GUARDS, *FOLLOW_THE_DATA.intersection(stored["chosen"])}
    differences = config_differences(stored, run.config | {"digests": digests}, free)
    if differences:
        fix = "leave out the flag, and it is taken from that run"
        raise InputError(f"--continue-from {earlier}: {'; '.join(differences)}; {fix}")
    run.checkpoint = broadcast_checkpoint(earlier) | {"inherited": True}
    if run.checkpoint.get("task") != len(old) - 1:
        raise InputError(f"--continue-from needs {earlier / 'checkpoint.pt'}; restore it")
    run.first_task = len(old) - 1
    _require_scores(run, earlier, "pass that run's last adapter as --init-adapter")
    run.config["inherited_tasks"] = len(old)


def open_folder(settings: Flags, digests: dict[str, str], free: Set[str] = frozenset()) -> Run:
    """Claim the folder for this run, new or resumed. One that holds anything else is refused.

    `digests` stand for the data, and `free` names further flags that may change on a resume.
    """
    start_processes()
    folder, config = Path(settings["out"]), make_config(settings, digests)
    tracker = settings.get("report", "none")
    if tracker != "none" and not find_spec(tracker):
        raise InputError(f"--report {tracker} needs that extra: pip install {tracker}")
    if differences := config_differences(gather(config)[0], config, free):
        raise InputError(f"the first machine has another run: {'; '.join(differences)}")
    if rank() == 0:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"--out {folder}: {error.strerror}; choose another folder") from None
        lock(folder)

    stored = read_config(folder)
    if not stored:
        if gather(any(path.is_file() for path in folder.rglob("[!.]*")))[0]:
            raise InputError(f"--out {folder} holds files but no run; choose a new or empty folder")
        return Run(folder, settings, config, {}, {}, 0)
    if differences := config_differences(stored, config, free):
        fix = "choose another --out, or repeat that run's command"
        raise InputError(f"{folder} holds another run: {'; '.join(differences)}; {fix}")
    if is_other_code(stored):
        fix = "choose another --out, or undo the edit"
        raise InputError(f"{folder} holds a run from before this script was edited; {fix}")
    results = broadcast_json(folder / "results.json", "format", "method")
    if "inherited_tasks" in config:
        config["inherited_tasks"] = stored["inherited_tasks"]
    if results:
        config["versions"] = stored["versions"]
        return Run(folder, settings, config, results, {}, 0)
    checkpoint = broadcast_checkpoint(folder)
    say(f"Resuming {folder}")
    return Run(folder, settings, config, {}, checkpoint, checkpoint.get("task", 0))


def write_config(run: Run) -> None:
    """Write config.json, with the defaults that were chosen from the model and the data."""
    chosen = {name: run.settings[name] for name in run.settings["chosen"]}
    run.config |= chosen | {"chosen": list(chosen)}
    if chosen.keys() - {"revision"}:
        say(f"Chosen for this model and data: {as_typed(chosen)}")
    write_json(run.folder / "config.json", run.config)


def begin(run: Run) -> None:
    """Write the settings and the rows, and drop the log's lines that came after the checkpoint.

    Call it once the model has loaded, so that bad input leaves no run behind.
    """
    write_config(run)
    tasks, run._tasks = run._tasks, ()
    if rank() > 0:
        return
    if tasks:
        store_tasks(run.folder, tasks)
    if prompts := run.config.get("keep_prompts"):
        write_once(kept_prompts_path(run.folder, run.config), partial(copy, Path(prompts)))
    if run.checkpoint.get("inherited"):
        earlier = Path(run.config["continue_from"])
        for task in tasks:
            _inherit_predictions(earlier, run.folder, task)
        for pattern in _INHERITED:
            for path in earlier.glob(pattern):
                write_once(run.folder / path.relative_to(earlier), partial(copy, path))
    with (run.folder / "log.jsonl").open("ab+") as log:
        log.truncate(min(log.tell(), run.checkpoint.get("log_bytes", 0)))
        log.seek(0)
        run._lines = sum(1 for _ in log)
    if run.config["report"] != "none":
        run._tracker = Tracker(run.config["report"], run.folder, run.config, run._lines)


def _inherit_predictions(earlier: Path, folder: Path, task: Task) -> None:
    """Copy a task's predictions less its retired rows, so that all stages score the same rows."""
    retired = {e.prompt for e in task.retired} - {e.prompt for e in task.test}
    for path in earlier.glob("predictions/*.jsonl") if retired else []:
        if path.stem.partition("-")[2] == task.name:
            lines = path.read_bytes().splitlines(keepends=True)
            kept = b"".join(line for line in lines if json.loads(line)["prompt"] not in retired)
            write_once(folder / "predictions" / path.name, partial(Path.write_bytes, data=kept))


def track(run: Run, group: str, values: Mapping[str, object]) -> None:
    """Send the numbers among these values to --report, at the count of steps so far."""
    if run._tracker:
        run._tracker.send(group, values, run._lines)


def save_learner(run: Run, stage: int, name: str, write: Callable[[Path], object]) -> None:
    """Have `write` fill adapters/<stage>-<name>."""
    write_once(run.folder / "adapters" / f"{stage}-{name}", write)


def last_learner(folder: Path) -> Path | None:
    by_stage = {path.name.split("-")[0]: path for path in folder.glob("adapters/*-*")}
    return by_stage.get(max(filter(str.isdecimal, by_stage), key=int, default=""))


def finish_with(run: Run, results: dict[str, Any]) -> None:
    """Finish a run of the BERT study. Its checkpoint goes, being three times the model's size."""
    run.results = {"format": FORMAT, "method": run.config["method"]} | results
    write_json(run.folder / "results.json", run.results)
    track(run, "result", results)
    if rank() == 0:
        for path in run.folder.glob("checkpoint*.pt"):
            path.unlink()


def release(run: Run) -> None:
    """Close the tracker, and let other runs into the folder. The process's end does so too."""
    if run._tracker:
        run._tracker.close()
        run._tracker = None
    unlock(run.folder)
