"""Read finished runs for an analysis, and keep its output in a folder that it can resume from."""

import argparse
import contextlib
import hashlib
import io
import json
import shutil
from collections.abc import Callable, Sequence, Set
from pathlib import Path
from typing import Any, TypeVar

import torch
from matplotlib.figure import Figure
from peft import PeftModel, set_peft_model_state_dict

import causal_lm
import data_prep
import eval
from data_prep import InputError, Task, bounded
from ilora_core.cli import Flags, show
from ilora_core.files import lock, unlock
from ilora_core.model.saving import read_tensors
from ilora_core.model.weights import as_named_in, unwrapped
from ilora_core.run.config import FREE_FLAGS, Finished, read_finished
from ilora_core.run.migration import FORMAT
from ilora_core.run.processes import rank
from ilora_core.run.storage import broadcast_json, write_atomically, write_json, write_text
from ilora_core.run.stored_rows import stored_tasks

Weights = dict[str, torch.Tensor]
_Value = TypeVar("_Value")
# The flags that decide which examples a run meets, beside its tasks and their files.
DATA_FLAGS = [
    "split", "data_seed", "max_train", "max_test", "max_prompt_tokens", "max_answer_tokens",
    "already_learned", "keep_old_answers",
]  # fmt: skip
RESUMES = "the same command goes on from what it has measured"
_MOVABLE = ["model", "data", "device", "dtype", "micro_batch_tokens"]


def flags_of(run: Finished, given: argparse.Namespace, **changes: Any) -> argparse.Namespace:
    """Return a run's stored flags, with any paths and device settings that were given again."""
    moved = {name: getattr(given, name, None) for name in _MOVABLE}
    args = eval.stored_flags(run.folder, moved)
    return argparse.Namespace(**vars(args) | changes)


def tasks_of(run: Finished, args: argparse.Namespace) -> list[Task]:
    """Return the tasks that a run has stored. `args` are from `flags_of`."""
    tasks = stored_tasks(run.folder, vars(args))
    if any(task.metric == "own" for task in tasks):
        fix = "train with one of the metrics in docs/scores.md"
        raise InputError(f"{run.folder} was scored by a function in its script; {fix}")
    return tasks


def default_flags() -> Flags:
    """Return the default values of the training scripts' data flags and model flags."""
    parser = data_prep.FlagParser()
    for shared in (data_prep, causal_lm):
        shared.add_flags(parser)
    return vars(parser.parse_args([]))


def known_digests(run: Finished) -> dict[str, str]:
    """Return the hashes of a run's weights and of its examples' text, which every run has."""
    digests = run.flags["digests"].items()
    return {name: digest for name, digest in digests if not name.endswith(("/turns", "tokenizer"))}


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of every analysis that runs a model."""
    add = parser.add_argument
    about = (
        "the folder to write the results to; if the command is interrupted, run it again to resume"
    )
    add("--out", type=Path, required=True, metavar="DIR", help=about)
    about = (
        "the base model's Hugging Face name or folder (default: the one that the run was trained "
        "from)"
    )
    add("--model", help=about)
    about = (
        "the torch device to run on, such as cuda or cpu (default: a CUDA GPU if there is one, "
        "else Apple's MPS, else the CPU)"
    )
    add("--device", metavar="NAME", help=about)
    about = "the precision to run the model in (default: as in each run)"
    add("--dtype", choices=["float32", "bfloat16", "float16"], help=about)
    about = (
        "the most tokens in one forward pass; lower it if you run out of memory (default: as in "
        "the run, or else what fits the device)"
    )
    add("--micro-batch-tokens", type=bounded(int, 1), help=about)


def read_runs(folders: Sequence[Path], unlabelled: Set[str] = frozenset()) -> list[Finished]:
    """Read finished runs, and label each with its method and the flags that set it apart.

    The flags in `unlabelled` never appear in a label.
    """
    runs: list[Finished] = []
    for folder in folders:
        finished = read_finished(folder)
        if any(folder.samefile(run.folder) for run in runs):
            raise InputError(f"{folder} is given twice; name each run once")
        finished.flags["lora_targets"] = finished.flags["lora_targets"] or ["query-value"]
        runs.append(finished)
    ignored = FREE_FLAGS | unlabelled | {"versions", "digests", "revision", "thinking"}
    ignored |= {"skip_between"}  # it changes no score
    if not any(run.flags.get("has_chats") for run in runs):
        ignored |= {"train_turns"}  # it changes nothing then, and its default has changed
    for run in runs:
        peers = [other.flags for other in runs if other.flags["method"] == run.flags["method"]]
        names = [n for n, value in run.flags.items() if any(p.get(n) != value for p in peers)]
        names = [name for name in names if name not in ignored and run.flags[name] is not None]
        words = [f"{name.replace('_', '-')}={run.flags[name]}" for name in names]
        for name in ("model", "init_adapter"):  # compared by content, but labelled by path
            if run.flags.get(name) and len({r.flags["digests"].get(name) for r in runs}) > 1:
                words.append(Path(run.flags[name]).name)
        run.label = " ".join([run.flags["method"], *words])
    return runs


def additions(run: Finished) -> str:
    """Say what a run adds to its published method, which helps it against the other rows."""
    flags, added = run.flags, []
    if flags["own_samples"]:
        added.append(f"{flags['own_samples']} own samples")
    if flags.get("keep_prompts"):
        added.append("kept prompts")
    if flags.get("replay_share"):
        added.append(f"replay share {flags['replay_share']:g}")
    if flags.get("balanced_memory"):
        added.append("balanced buffer")
    if flags.get("logit_adjustment"):
        added.append("logit adjustment")
    return ", ".join(added)


def buffer_size(run: Finished) -> int | None:
    """Return how many examples a run's replay buffer held during its last task, if known."""
    if "buffer" in run.results:
        return run.results["buffer"]
    if "memory_fraction" not in run.flags or run.flags["method"] == "gpm":  # which keeps no example
        return 0
    try:  # the script did not report it, so it follows from the sizes of the tasks
        with contextlib.redirect_stderr(io.StringIO()):
            earlier = stored_tasks(run.folder, run.flags)[:-1]
    except InputError:
        return None
    fraction, size = run.flags["memory_fraction"], run.flags.get("memory_size")
    return sum(len(data_prep.draw_fraction(task.train, fraction, (), size)) for task in earlier)


def described(run: Finished) -> str:
    """Return a line with a run's label, what it adds and the size of its buffer."""
    size = buffer_size(run)
    buffer = "a buffer of unknown size" if size is None else f"{size} examples in its buffer"
    return (
        f"{run.label}: {buffer if size != 0 else 'no buffer'}; adds {additions(run) or 'nothing'}"
    )


def require_same_data(runs: Sequence[Finished], any_order: bool = False) -> None:
    def data_of(run: Finished) -> dict[str, Any]:
        flags = {f"--{name.replace('_', '-')}": run.flags[name] for name in DATA_FLAGS}
        order = {} if any_order else {"the order of --tasks": run.results["tasks"]}
        files = {f"the content of {n}": d[:8] for n, d in known_digests(run).items() if "/" in n}
        return {"--tasks": sorted(run.flags["tasks"])} | order | flags | files

    if "loss" in runs[0].results["metrics"]:
        fix = "put a test.jsonl with questions beside its documents, and train again"
        raise InputError(f"a task of {runs[0].folder} has a loss and no score; {fix}")
    if None in runs[0].results["R"][-1]:
        raise InputError(f"a task of {runs[0].folder} has no scored row left; give other runs")
    first = data_of(runs[0])
    for run in runs[1:]:
        for name, value in data_of(run).items():
            if value != first.get(name):
                raise InputError(
                    f"{runs[0].folder} and {run.folder} differ in {name} ({first.get(name)} and "
                    f"{value}); give runs on the same data and tasks"
                )


def require_learners(folders: Sequence[Path]) -> None:
    for folder in folders:
        if not any(folder.glob("*.safetensors")):
            raise InputError(f"{folder} has no saved weights; restore that folder")


def read_weights(folder: Path) -> Weights:
    """Read all the tensors of a saved learner, whether it is an adapter or a whole model."""
    files = map(read_tensors, sorted(folder.glob("*.safetensors")))
    return {name: tensor for file in files for name, tensor in file.items()}


def weights_for(learner: causal_lm.Learner, folder: Path) -> Weights:
    """Read a saved learner's tensors, under the names that they have in this learner's model."""
    return as_named_in(unwrapped(learner.model), read_weights(folder))


def set_weights(learner: causal_lm.Learner, weights: Weights) -> None:
    weights = as_named_in(unwrapped(learner.model), weights)
    if isinstance(learner.pool, causal_lm.PromptPool):
        learner.pool.prompts, learner.pool.selector = weights["prompts"], weights["weight"]
    elif isinstance(learner.model, PeftModel):
        set_peft_model_state_dict(learner.model, dict(weights))
    else:  # Transformers may rename or fuse a file's weights as it loads them
        unknown = learner.model.load_state_dict(weights, strict=False).unexpected_keys
        if unknown:
            fix = "analyse a LoRA run of it"
            raise InputError(f"this model stores {unknown[0]} under another name; {fix}")


class Output:
    """The files of one analysis in --out.

    Each measurement is saved as soon as it is made, so that an interrupted analysis can resume.
    """

    def __init__(
        self, name: str, args: argparse.Namespace, runs: Sequence[Finished], data: object = None
    ) -> None:
        paths = FREE_FLAGS | {"runs", "mmlu", "bbh", "piqa"}  # `data` covers their content
        flags = {flag: value for flag, value in vars(args).items() if flag not in paths}
        logs = [(run.folder / "log.jsonl").read_text(encoding="utf-8") for run in runs]
        content = [flags, data, logs, [(known_digests(run), run.results) for run in runs]]
        digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
        self.name, self.folder, self._parts = name, args.out, args.out / f".{name}-{digest}"
        self._header = {"format": FORMAT, "digest": digest, "flags": flags}
        self.results = broadcast_json(self.folder / f"{name}.json")
        is_taken = any(self.folder.glob(f"{name}[.-]*")) and not self._parts.exists()
        if self.results.get("digest") != digest and eval.gather(is_taken or self.results)[0]:
            fix = "choose another --out, or remove them"
            raise InputError(f"{self.folder} holds {name} files of other runs or flags; {fix}")
        if not self.results and rank() == 0:
            self._parts.mkdir(parents=True, exist_ok=True)
            lock(self._parts)

    def part(self, key: str, measure: Callable[[], _Value]) -> _Value:
        """Call `measure` and save its value, or read the value that an interrupted run saved."""
        path = self._parts / f"{key}.json"
        stored = broadcast_json(path, "value")
        if stored:
            return stored["value"]
        value = measure()
        write_json(path, {"value": value})
        return value

    def finish(self, results: dict[str, Any], figure: Figure, **texts: str) -> None:
        """Write the figure, each text under its file extension, and last of all the JSON file."""
        self.results = self._header | results
        stem = self.folder / self.name
        write_atomically(stem.with_suffix(".png"), lambda p: figure.savefig(p, format="png"))
        for extension, text in texts.items():
            write_text(stem.with_suffix(f".{extension}"), text)
        write_json(stem.with_suffix(".json"), self.results)
        if rank() == 0:
            unlock(self._parts)
            shutil.rmtree(self._parts)

    def report(self, *lines: str) -> None:
        names = ", ".join(sorted(path.name for path in self.folder.glob(f"{self.name}[.-]*")))
        show("", *lines, "", f"Files in {self.folder}: {names}")
