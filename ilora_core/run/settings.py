"""A run's flags, and where each one's value comes from."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from ilora_core.cli import Flags, InputError, choose
from ilora_core.data.splits import task_sources
from ilora_core.data.tasks import task_name
from ilora_core.run.config import (
    FOLLOW_THE_DATA,
    FREE_FLAGS,
    PATH_FLAGS,
    epochs_by_task,
    read_config,
)
from ilora_core.run.presets import DEMO, PAPER, PRESETS, preset_flags
from ilora_core.run.processes import default_dtype, device
from ilora_core.run.script import is_other_code, own_name, script_version


def resolve(method: str, flags: Flags, given: Flags) -> Flags:
    """Each setting as it was `given`, else as the run's folder has it, else as in `flags`."""
    name = own_name(method)
    out = given.get("out") or _default_folder(name, given)
    stored = read_config(Path(out))
    if "out" not in given and stored and is_other_code(stored):  # an edited script starts anew
        out += "-" + script_version()["script"][:6]
        stored = read_config(Path(out))
    continues = "continue_from" in given and not stored
    if continues:
        stored = read_config(Path(given["continue_from"]), must_be_continual=True)
        if stored["method"] not in (name, method):
            fix = "go on with that script, or pass its last adapter as --init-adapter"
            raise InputError(f"--continue-from gives a run of {stored['method']}; {fix}")
    if stored.get("method") in (name, method):
        name = stored["method"]
        flags = flags | {key: stored[key] for key in flags if key in stored}
    if continues:
        flags |= dict.fromkeys(FOLLOW_THE_DATA.intersection(stored["chosen"]))
        flags["chosen"] = [key for key in stored["chosen"] if key not in FOLLOW_THE_DATA]
    if given.get("model", flags["model"]) != flags["model"]:
        flags = flags | {"revision": None}  # which was another model's
    return flags | given | {"method": name, "out": out}


def continual_settings(method: str, flags: Flags, typed: Flags, paper: Flags) -> Flags:
    """`resolve`, with presets and --continue-from. `paper` is a method's part of that preset."""
    flags = flags | {"study": "continual"}
    if flags["device"]:
        flags["dtype"] = default_dtype(device(flags["device"]))
    preset = PAPER | paper if flags["preset"] else {}
    is_benchmark = flags["preset"] in PRESETS or flags["order"] is not None
    if is_benchmark:
        preset = preset_flags(flags["preset"], flags["order"], flags["tasks"])
    if preset or not (flags["data"] or flags["continue_from"]):
        flags |= {name: value for name, value in DEMO.items() if flags.get(name, "") is None}
    if preset:
        flags["chat_template"] = False  # no benchmark uses one
        flags |= {"own_samples": 0} if "own_samples" in flags else {}
    elif flags["data"] and flags["lora_rank"] and not flags["init_adapter"]:
        choose(flags, lora_targets=["all-linear"])
    if flags["verdict"] is None:
        flags["verdict"] = bool(flags["data"]) and not preset
    if flags["lora_rank"] == 0:  # a rate for LoRA would wreck the pretrained weights
        preset.pop("lr", None)
    settings = resolve(method, flags, preset | typed)
    if is_benchmark:
        settings["tasks"] = preset["tasks"]  # any that were given, with the benchmark's metric
        if not settings["data"]:
            raise InputError(f"--preset {settings['preset']} needs --data; see docs/datasets.md")
    if settings["patience"] and not settings["eval_every"]:
        raise InputError("--patience counts validation losses; add --eval-every N")

    stored, tasks = read_config(Path(settings["out"])), settings["tasks"]
    if settings["continue_from"] and tasks:
        if "tasks" not in stored:
            stored = read_config(Path(settings["continue_from"]), must_be_continual=True)
        if "data" in typed:
            _add_earlier_data(settings, stored, names_tasks="tasks" in preset | typed)
        _add_earlier_tasks(settings, stored, typed.get("epochs"))
    elif settings["data"] and tasks and tasks == stored.get("tasks"):
        settings["tasks"] = tasks_if_present(tasks, settings["data"])  # other data is then refused
    elif tasks and stored.get("method") == settings["method"]:
        settings["tasks"] = with_metrics(tasks, stored["tasks"])
    return settings


def _add_earlier_data(settings: Flags, earlier: Flags, names_tasks: bool) -> None:
    """With --continue-from, --data may hold the new tasks alone, or the earlier ones too."""
    old, given = [task_name(spec) for spec in earlier["tasks"]], task_sources(settings["data"])
    has_all = given.keys() >= set(old) and (names_tasks or len(given) > 1)
    if not has_all and not earlier["data"]:
        raise InputError("--continue-from gives a run on the demo stream; leave out --data")
    if not has_all:
        settings["data"] = [*earlier["data"], *settings["data"]]
    if not names_tasks:
        sources = task_sources(settings["data"]).items()
        new = [n for n, path in sources if n not in old and any(map(path.samefile, given.values()))]
        settings["tasks"] = earlier["tasks"] + new


def _add_earlier_tasks(settings: Flags, earlier: Flags, typed: int | list[int] | None) -> None:
    """With --continue-from, --tasks and the `typed` --epochs may cover the new tasks alone."""
    names, old_epochs = [task_name(spec) for spec in settings["tasks"]], epochs_by_task(earlier)
    left_out = [spec for spec in earlier["tasks"] if task_name(spec) not in names]
    if task_name(earlier["tasks"][0]) in names:
        left_out = []
    settings["tasks"] = left_out + with_metrics(settings["tasks"], earlier["tasks"])
    added = len(settings["tasks"]) - len(old_epochs)
    is_by_task = "epochs" in earlier["chosen"] or isinstance(earlier["epochs"], list)
    if isinstance(typed, list):
        if len(typed) == len(names):
            settings["epochs"] = old_epochs[: len(left_out)] + typed
    elif is_by_task and (added or typed in (None, old_epochs[-1])):
        settings["epochs"] = old_epochs + [typed] * added  # None is chosen from the data


def with_metrics(tasks: Sequence[str], stored_tasks: Sequence[str]) -> list[str]:
    """A task that is named with no metric keeps the one that the run gave it."""
    stored = {task_name(spec): spec for spec in stored_tasks}
    return [stored.get(spec.rstrip("/"), spec) for spec in tasks]


def tasks_if_present(stored_tasks: list[str], data: list[str]) -> list[str] | None:
    """A run's tasks if --data has them all; else None, which means its own."""
    present = task_sources(data) if all(Path(path).exists() for path in data) else {}
    return stored_tasks if all(task_name(spec) in present for spec in stored_tasks) else None


def _default_folder(method: str, given: Flags) -> str:
    """A name from the script, the data and a digest of the other flags that define the run."""
    parts = [method]
    paths = given.get("data", [])
    for path in [paths] if isinstance(paths, str) else paths[-2:]:  # BERT's commands take just one
        data = Path(path).resolve()
        parts.append(data.name.split(".")[0] if data.is_file() else data.name)
    unnamed = FREE_FLAGS - PATH_FLAGS | {"data"}
    defining = {name: value for name, value in given.items() if name not in unnamed}
    if defining:
        digest = hashlib.sha256(json.dumps(defining, sort_keys=True).encode())
        parts.append(digest.hexdigest()[:6])
    return "runs/" + "-".join(parts)
