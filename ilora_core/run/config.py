"""A run's config.json: what defines a run, how two runs differ, and reading a finished one."""

import json
from collections.abc import Set
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ilora_core.cli import Flags, InputError
from ilora_core.data.tasks import epochs_per_task
from ilora_core.run.base_model import model_digests
from ilora_core.run.migration import FORMAT, upgrade
from ilora_core.run.processes import start_processes
from ilora_core.run.script import script_version
from ilora_core.run.storage import broadcast_json

# Free to change on a resume. The data and the model are held to their digests, not their paths.
PATH_FLAGS = {"data", "model", "init_adapter", "continue_from", "keep_prompts"}
PATH_FLAGS |= {"captions", "general", "general_test", "glue", "superglue"}
PATH_FLAGS |= {"memory_colors", "blimp", "lama"}
FREE_FLAGS = PATH_FLAGS | {"out", "preset", "order", "report", "checkpoint_every"}
FREE_FLAGS |= {"micro_batch_tokens", "gradient_checkpointing", "device", "shard", "compile"}
FREE_FLAGS |= {"prompt_field", "answer_field", "encoding", "max_probe", "verdict"}
FREE_FLAGS |= {"has_chats", "chosen", "takes_all_tasks", "inherited_tasks"}  # not flags
_OF_THE_COMMAND = ("given", "from_demo")  # these settings say how it was typed, and are not stored
# Where the run chose these itself, a run that continues it chooses them again for the new data.
FOLLOW_THE_DATA = {"max_prompt_tokens", "max_answer_tokens"}
# A run that continues another may change these, as that run's verdict may have advised.
GUARDS = {"own_samples", "kl_weight", "keep_prompts", "sample_tokens", "replay_share", "questions"}
GUARDS |= {"train_all", "keep_old_answers", "thinking"}


def make_config(settings: Flags, digests: dict[str, str]) -> Flags:
    """Every setting, with the `versions` of the code and the `digests` of the model and data."""
    paths = {name: _absolute(value) for name, value in settings.items() if name in PATH_FLAGS}
    versions = {name: version(name) for name in ("torch", "transformers", "peft")}
    stored = {name: value for name, value in settings.items() if name not in _OF_THE_COMMAND}
    config = {"format": FORMAT} | stored | paths
    config["versions"] = versions | script_version()
    config["digests"] = model_digests(settings["model"]) | digests
    return json.loads(json.dumps(config))  # as it will be read back: a tuple becomes a list


def read_config(folder: Path, must_be_continual: bool = False) -> Flags:
    """A stored run's config.json, on every process: empty if the folder has none."""
    config = broadcast_json(folder / "config.json", "format", "method", "digests")
    config = upgrade(config, folder) if config else {}
    if must_be_continual and not config:
        raise InputError(f"{folder} has no config.json; give the --out folder of a run")
    if must_be_continual and config["study"] == "bert":
        raise InputError(f"{folder} is a run of the BERT study; score it with its glue.py")
    return config


def _absolute(path: str | list[str] | None) -> object:
    """A path, or a list of them, as it can be found from anywhere. A hub name stays as it is."""
    if isinstance(path, list):
        return [_absolute(item) for item in path]
    return str(Path(path).resolve()) if path and Path(path).exists() else path


def kept_prompts_path(folder: Path, config: Flags) -> Path:
    """Where a run keeps its copy of the --keep-prompts file."""
    name = Path(config["keep_prompts"]).name
    return folder / "samples" / f"prompts-{config['digests']['keep_prompts'][:6]}" / name


def require_base_model(folder: Path | str, stored: Flags, given: Flags) -> None:
    base = Path(stored["model"])  # a folder is stored by its absolute path, unlike a Hub name
    if base.is_absolute() and not base.exists() and not given.get("model"):
        cause = f"the base model of {folder} is no longer at {base}"
        raise InputError(f"{cause}; pass its present place as --model")


def flag_name(key: str) -> str:
    return "--" + key.replace("_", "-")


def epochs_by_task(config: Flags) -> list[int]:
    learned = len(config.get("already_learned") or [])
    epochs = epochs_per_task(config.get("epochs"), len(config["tasks"]), learned)
    return [1] * learned + epochs[learned:]


def config_differences(stored: Flags, config: Flags, free: Set[str]) -> list[str]:
    """What makes `config` another run than `stored`, but for the flags in `free`."""
    if stored["method"] != config["method"]:
        return [f"its script is {stored['method']}, not {config['method']}"]
    flags = config.keys() - FREE_FLAGS - free - {"versions", "digests"}
    changed = [name for name in sorted(flags) if stored.get(name) != config[name]]
    if stored.get("revision") is None and "revision" in changed:  # it has yet to be pinned
        changed.remove("revision")
    if "epochs" in changed and config["study"] == "continual":
        earlier = epochs_by_task(stored)  # 2 and 2,2 are the same, and later tasks are free
        if epochs_by_task(config)[: len(earlier)] == earlier:
            changed.remove("epochs")
    differences = [f"{flag_name(n)} is {stored.get(n)} there, not {config[n]}" for n in changed]
    for name in sorted(stored.keys() - config.keys() - FREE_FLAGS):
        if stored[name] is not None and stored[name] is not False:  # a switch that was off
            differences.append(f"it has {flag_name(name)} {stored[name]}, which this script lacks")
    for name in sorted((stored["digests"].keys() | config["digests"].keys()) - free):
        # A digest of None was not recorded.
        if stored["digests"].get(name, "") in (None, config["digests"].get(name)):
            continue
        if name in PATH_FLAGS and stored.get(name) != config.get(name):
            used = stored.get(name)
            differences.append(f"{flag_name(name)} {config.get(name)} is not the {used} it used")
        elif name in PATH_FLAGS:
            differences.append(f"the content of {flag_name(name)} {config.get(name)} differs")
        elif not {"tasks", "split"} & set(changed):
            differences.append(f"the content of {name} differs")
    return differences


# A finished run, read back from its folder.


@dataclass
class Finished:
    folder: Path
    flags: Flags  # its config.json
    results: dict[str, Any]
    label: str = ""  # its method, and the flags that tell it from other runs of that method

    @property
    def order(self) -> tuple[str, ...]:
        return tuple(self.results["tasks"])

    @property
    def learners(self) -> list[Path]:
        """The saved learner of each stage."""
        stages = enumerate(self.results["stages"], 1)
        return [self.folder / "adapters" / f"{k}-{name}" for k, name in stages]


def read_finished(folder: Path) -> Finished:
    start_processes()
    flags = read_config(folder, must_be_continual=True)
    results = broadcast_json(folder / "results.json", "tasks", "stages", "R", "acc", "bwt")
    if not results:
        raise InputError(f"{folder} is not finished; repeat its command to resume it")
    return Finished(folder, flags, results)
