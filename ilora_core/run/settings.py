"""A run's flags, and where each one's value comes from."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from ilora_core.cli import Flags, InputError
from ilora_core.data.splits import available_tasks
from ilora_core.data.tasks import task_name
from ilora_core.run.config import FREE_FLAGS, PATH_FLAGS, epochs_by_task, read_config
from ilora_core.run.presets import PAPER, PRESETS, preset_flags
from ilora_core.run.processes import default_dtype, device


def resolve(method: str, flags: Flags, given: Flags) -> Flags:
    """Each setting as it was `given`, else as the run's folder has it, else as in `flags`."""
    given = {"out": _default_folder(method, given)} | given
    stored = read_config(Path(given["out"]))
    if "continue_from" in given and not stored:
        stored = read_config(Path(given["continue_from"]), must_be_continual=True)
        if stored["method"] != method:
            fix = "go on with that script, or pass its last adapter as --init-adapter"
            raise InputError(f"--continue-from gives a run of {stored['method']}; {fix}")
    if stored.get("method") == method:
        flags = flags | {name: stored[name] for name in flags if name in stored}
    return flags | given | {"method": method}


def continual_settings(method: str, flags: Flags, typed: Flags, paper: Flags) -> Flags:
    """`resolve`, with presets and --continue-from. `paper` is a method's part of that preset."""
    flags = flags | {"study": "continual"}
    if flags["device"]:
        flags["dtype"] = default_dtype(device(flags["device"]))
    if flags["lora_rank"] == 0:
        flags["lr"] = 1e-4  # LoRA's rate would wreck the pretrained weights
    preset = PAPER | paper if flags["preset"] else {}
    is_benchmark = flags["preset"] in PRESETS or flags["order"] is not None
    if is_benchmark:
        preset = preset_flags(flags["preset"], flags["order"], flags["tasks"])
    settings = resolve(method, flags, preset | typed)
    if is_benchmark:
        settings["tasks"] = preset["tasks"]  # any that were given, with the benchmark's metric
        if not settings["data"]:
            raise InputError(f"--preset {settings['preset']} needs --data; see docs/datasets.md")
    if not settings["max_answer_tokens"]:
        settings["max_answer_tokens"] = 128 if settings["data"] else 8
    if settings["patience"] and not settings["eval_every"]:
        raise InputError("--patience counts validation losses; add --eval-every N")

    stored, tasks = read_config(Path(settings["out"])), settings["tasks"]
    if settings["continue_from"] and tasks:
        if "tasks" not in stored:
            stored = read_config(Path(settings["continue_from"]), must_be_continual=True)
        _add_earlier_tasks(settings, stored)
    elif settings["data"] and tasks and tasks == stored.get("tasks"):
        settings["tasks"] = tasks_if_present(tasks, settings["data"])  # other data is then refused
    elif tasks and stored.get("method") == method:
        settings["tasks"] = with_metrics(tasks, stored["tasks"])
    return settings


def _add_earlier_tasks(settings: Flags, earlier: Flags) -> None:
    """With --continue-from, --tasks and --epochs may cover the earlier tasks, or only the new."""
    names, epochs = [task_name(spec) for spec in settings["tasks"]], settings["epochs"]
    settings["tasks"] = with_metrics(settings["tasks"], earlier["tasks"])
    if task_name(earlier["tasks"][0]) in names:
        return
    left_out = [spec for spec in earlier["tasks"] if task_name(spec) not in names]
    settings["tasks"] = left_out + settings["tasks"]
    if isinstance(epochs, int) and isinstance(earlier["epochs"], int):
        return
    if epochs == earlier["epochs"] and len(settings["tasks"]) > len(earlier["tasks"]):
        every = ",".join(map(str, [*epochs, *["N"] * len(names)]))
        raise InputError(f"--continue-from: that run has epochs by task; pass --epochs {every}")
    epochs = [epochs] * len(names) if isinstance(epochs, int) else epochs
    if len(epochs) == len(names):
        settings["epochs"] = epochs_by_task(earlier)[: len(left_out)] + epochs


def with_metrics(tasks: Sequence[str], stored_tasks: Sequence[str]) -> list[str]:
    """A task that is named with no metric keeps the one that the run gave it."""
    stored = {task_name(spec): spec for spec in stored_tasks}
    return [stored.get(spec.rstrip("/"), spec) for spec in tasks]


def tasks_if_present(stored_tasks: list[str], data: str) -> list[str] | None:
    """A run's tasks if --data has them all; else None, which means its own."""
    present = available_tasks(Path(data)) if Path(data).exists() else []
    return stored_tasks if all(task_name(spec) in present for spec in stored_tasks) else None


def _default_folder(method: str, given: Flags) -> str:
    """A name from the script, the data and a digest of the other flags that define the run."""
    parts = [method]
    if "data" in given:
        data = Path(given["data"]).resolve()
        parts.append(data.name.split(".")[0] if data.is_file() else data.name)
    unnamed = FREE_FLAGS - PATH_FLAGS | {"data"}
    defining = {name: value for name, value in given.items() if name not in unnamed}
    if defining:
        digest = hashlib.sha256(json.dumps(defining, sort_keys=True).encode())
        parts.append(digest.hexdigest()[:6])
    return "runs/" + "-".join(parts)
