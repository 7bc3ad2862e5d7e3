"""Score predictions, and keep the run folder: settings, log, checkpoint and results.

    python eval.py matrix FILE.csv                     Acc and BWT of a score matrix
    python eval.py predictions FILE.jsonl --metric M   the mean score of saved predictions
    python eval.py run RUN [--data DIR --tasks A B]    a run's last learner, scored again

Each prints JSON. docs/scores.md defines the metrics, and docs/runs.md the folder.
"""

from __future__ import annotations

import argparse
import atexit
import contextlib
import hashlib
import io
import json
import math
import os
import re
import shutil
import signal
import sys
import threading
import time
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from torch import Tensor
from tqdm import tqdm

import data_prep
from data_prep import Example, FlagParser, InputError, Task, bounded, say, settled_text, task_name

FORMAT = 1
# The I-LoRA paper's setting, as far as all methods share it. docs/methods.md gives the sources.
PAPER = {
    "model": "meta-llama/Llama-2-7b-hf",
    "tasks": ["C-STANCE", "FOMC", "MeetingBank", "ScienceQA",
              "NumGLUE-cm", "20Minuten", "MedMCQA", "JEC-QA"],
    "lora_rank": 8,
    "lora_alpha": 16,
    "lr": 1e-4,
    "warmup": 0.2,
    "schedule": "constant",
    "batch_size": 16,
    "epochs": 5,
    "max_train": 5000,
    "max_test": 500,
    "max_prompt_tokens": 1024,
    "max_answer_tokens": 512,
}  # fmt: skip
# Free to change on a resume. The data and the model are held to their digests, not their paths.
_PATH_FLAGS = {"data", "model", "init_adapter", "continue_from"}
_PATH_FLAGS |= {"captions", "general", "glue", "superglue", "memory_colors"}
FREE_FLAGS = _PATH_FLAGS | {"out", "preset", "report", "checkpoint_every"}
FREE_FLAGS |= {"micro_batch_tokens", "gradient_checkpointing", "prompt_field", "answer_field"}

Terms = dict[str, float | Tensor]
Matrix = Sequence[Sequence[float | None]]
_Predict = Callable[..., Iterable[tuple[int, str]]]  # as from causal_lm.Learner.predictor


# Metrics, each from 0 to 100


def score(metric: str, example: Example, prediction: str) -> float:
    if metric == "sari":
        paragraph = re.search(r"Paragraph:\n(.*)\n\nSimplification:", example.prompt, re.DOTALL)
        source = example.source or (paragraph[1] if paragraph else example.prompt)
        return sari(prediction, example.answer, source)
    compare = {"choice": choice, "exact": exact, "rouge-l": rouge_l, "edit": edit}[metric]
    return compare(prediction, example.answer)


def choice(prediction: str, answer: str) -> float:
    letter = data_prep.stated_letter(prediction)
    return 100.0 * (letter is not None and letter == data_prep.stated_letter(answer))


def exact(prediction: str, answer: str) -> float:
    lines = [text.strip().split("\n")[0].strip() for text in (prediction, answer)]
    ours, theirs = (line.removesuffix(".").removesuffix("。").strip().casefold() for line in lines)
    number = r"[-+]?((\d{1,3}(,\d{3})+|\d+)(\.\d+)?|\.\d+)(e[-+]?\d{1,3})?"
    if re.fullmatch(number, ours) and re.fullmatch(number, theirs):
        a, b = (Decimal(text.replace(",", "")) for text in (ours, theirs))
        # Only a fraction can carry a float's rounding: long whole numbers must match exactly.
        slack = 0 if (ours + theirs).isdigit() else abs(b) * Decimal("1e-14")
        return 100.0 * (abs(a - b) <= slack)
    return 100.0 * (bool(lines[0]) and ours == theirs)


def rouge_l(prediction: str, answer: str) -> float:
    return _overlap(_rouge_words(prediction), _rouge_words(answer))


def _rouge_words(text: str) -> list[str]:
    """Runs of letters, marks and digits. Chinese and Japanese split by character."""
    text = unicodedata.normalize("NFC", text).lower()
    kept = "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in text)
    return re.sub("([\u3040-\u30ff\u3400-\u9fff])", r" \1 ", kept).split()


def edit(prediction: str, answer: str) -> float:
    return _overlap(prediction.strip(), answer.strip())


def _overlap(a: Sequence[str], b: Sequence[str]) -> float:
    """100 · 2·LCS / (sum of lengths), which is the F1 of the longest common subsequence."""
    # The usual table, a row at a time in one integer: a 0 bit marks where the row steps up.
    places: dict[str, int] = {}
    for i, item in enumerate(a):
        places[item] = places.get(item, 0) | 1 << i
    row = ones = (1 << len(a)) - 1
    for item in b:
        matches = row & places.get(item, 0)
        row = ((row + matches) | (row - matches)) & ones
    return 200 * (len(a) - row.bit_count()) / max(len(a) + len(b), 1)


def sari(prediction: str, answer: str, source: str) -> float:
    """SARI (Xu et al., 2016) as Hugging Face `evaluate` defines it, for one reference."""

    def ratio(part: float, whole: float) -> float:
        return part / whole if whole else 1.0

    def f1(precision: float, recall: float) -> float:
        return 2 * precision * recall / (precision + recall) if precision + recall else 0.0

    def precision(done: Counter[Any], right: Counter[Any]) -> float:
        return ratio(sum(right[gram] / done[gram] for gram in done), len(done))

    texts, parts = [_13a_tokens(text) for text in (source, prediction, answer)], []
    for n in (1, 2, 3, 4):
        old, new, wanted = (
            Counter(tuple(words[i : i + n]) for i in range(len(words) - n + 1)) for words in texts
        )
        kept, deleted = old & new, old - new
        keep_recall = ratio((kept & wanted).total(), (old & wanted).total())
        added, to_add = new.keys() - old.keys(), wanted.keys() - old.keys()
        well_added = len(added & to_add)
        parts += [
            f1(precision(kept, kept & wanted), keep_recall),
            precision(deleted, deleted - wanted),
            f1(ratio(well_added, len(added)), ratio(well_added, len(to_add))),
        ]
    return 100 * fmean(parts)


def _13a_tokens(text: str) -> list[str]:
    """Lower-case tokens by the rules of NIST's mteval-v13a. An empty text is one empty token."""
    text = text.lower().replace("<skipped>", "").replace("-\n", "").replace("\n", " ")
    for entity, sign in {"&quot;": '"', "&amp;": "&", "&lt;": "<", "&gt;": ">"}.items():
        text = text.replace(entity, sign)
    text = re.sub(r"([!-&(-+/:-@\[-`{-~])", r" \1 ", f" {text} ")
    text = re.sub(r"([^0-9])([.,])", r"\1 \2 ", text)  # these stay inside a number
    text = re.sub(r"([.,])([^0-9])", r" \1 \2", text)
    return re.sub(r"([0-9])-", r"\1 - ", text).split() or [""]


def summarize(
    R: Matrix, zero_shot: Sequence[float | None] | None = None
) -> dict[str, list[float | None]]:
    """Acc (Eq. 5), BWT (Eq. 6) and FWT after each row. A single row's Acc spans all tasks."""

    def mean_change(pairs: Iterable[tuple[float | None, float | None]]) -> float | None:
        changes = [math.nan if a is None or b is None else a - b for a, b in pairs]
        return None if not changes or math.isnan(fmean(changes)) else fmean(changes)

    rows, base = range(len(R)), zero_shot or [None] * len(R)
    return {
        "acc": [mean_change((s, 0) for s in R[t][: t + 1 if len(R) > 1 else None]) for t in rows],
        "bwt": [mean_change((R[t][j], R[j][j]) for j in range(t)) for t in rows],
        "fwt": [mean_change((R[j - 1][j], base[j]) for j in range(1, t + 1)) for t in rows],
    }


# Processes


def launch(main: Callable[[], object]) -> None:
    """Run a script's `main`, and end in one message where a user can do something about it."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=_exit_with_parent, args=[os.getppid()], daemon=True).start()
    again, is_shared = "the same command resumes from the last checkpoint", True
    stopped = f"error: stopped from outside, as when another process dies; {again}"
    handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit(stopped))
    try:
        main()
        if dist.is_initialized():
            dist.destroy_process_group()
        return
    except KeyboardInterrupt:
        say(f"\nInterrupted; {again}.")
        sys.exit(130)
    except InputError as error:
        message = str(error)
    except OSError as error:
        message = f"{error}; once that is mended, {again}"
    except (MemoryError, RuntimeError) as error:
        is_shared = False
        if isinstance(error, MemoryError) or re.search("out of memory|allocate memory", str(error)):
            less = "a lower --micro-batch-tokens or --gradient-checkpointing"
            message = f"out of memory; with {less}, {again}"
        elif isinstance(error, dist.DistError) or "gloo" in str(error):
            message = f"lost contact with another process, whose output may say why; {again}"
        else:
            raise
    finally:
        signal.signal(signal.SIGTERM, handler)
    if is_shared and os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(10)  # if the first process has the same to say, torchrun ends this one meanwhile
    sys.exit(f"error: {message}")


def _exit_with_parent(parent: int) -> None:
    """A killed torchrun leaves its workers running, and they would keep the run folder busy."""
    init = Path("/proc/1/cmdline")  # killed while this one was starting, it left it to init
    is_orphan = parent == 1 and not (init.exists() and b"torch" in init.read_bytes())
    while os.getppid() == parent and not is_orphan:
        time.sleep(0.1)
    os._exit(1)


def start_processes() -> None:
    """Join torchrun's group of processes, or make a group of one."""
    if dist.is_initialized():
        return
    backend = "gloo"
    if torch.cuda.is_available():
        local_rank, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if local_rank >= gpus:
            raise InputError(f"this machine has {gpus} GPUs; pass torchrun --nproc-per-node {gpus}")
        torch.cuda.set_device(local_rank)
        backend = "cpu:gloo,cuda:nccl" if dist.is_nccl_available() else backend
    if "RANK" in os.environ and "MASTER_ADDR" in os.environ:
        dist.init_process_group(backend, timeout=timedelta(hours=2))  # one may decode for long
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def _broadcast(payload: bytes, sender: int = 0) -> bytes:
    """The sender's bytes, on every process. torch's object collectives would unpickle them."""
    if dist.get_world_size() == 1:
        return payload
    size = torch.tensor(len(payload))
    dist.broadcast(size, sender)
    buffer = bytearray(payload if dist.get_rank() == sender else int(size))
    if buffer:
        dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), sender)
    return bytes(buffer)


def gather(value: Any) -> list[Any]:
    """Every process's JSON value, on every process."""
    payload = json.dumps(value).encode()
    return [json.loads(_broadcast(payload, rank)) for rank in range(dist.get_world_size())]


# Files. Only the first process touches the run folder, so machines need share no disk.


def _read_shared(path: Path) -> bytes:
    """A file's bytes on every process: none if it is absent."""
    return _broadcast(path.read_bytes() if dist.get_rank() == 0 and path.is_file() else b"")


def read_json(path: Path, *keys: str) -> dict[str, Any]:
    """The object in a file, which must have these keys: empty if the file is absent."""
    if not (raw := _read_shared(path)):
        return {}
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(raw), dict) and value.keys() >= set(keys):
            return value
    raise InputError(f"{path} is damaged or is not a run's; restore it, or use another folder")


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """Have `write` make a file or folder beside its place, then rename it: all or nothing."""
    if dist.is_initialized() and dist.get_rank() > 0:
        return
    draft = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(draft, ignore_errors=True)
    try:
        write(draft)
        for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
    except (OSError, RuntimeError, SafetensorError) as error:  # a full disk comes as any of these
        shutil.rmtree(draft, ignore_errors=True)
        draft.unlink(missing_ok=True)
        cause: BaseException = error
        while cause.__context__ and not isinstance(cause, OSError):
            cause = cause.__context__
        raise OSError(f"cannot write {path}: {cause}") from None
    draft.replace(path)


def write_once(path: Path, write: Callable[[Path], object]) -> None:
    """`write_whole`, unless it was done before a resume."""
    if not path.exists():
        write_whole(path, write)


def write_text(path: Path, text: str) -> None:
    write_whole(path, lambda draft: draft.write_bytes(text.encode()))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def show(*lines: str) -> None:
    """Print a result once, however many processes there are."""
    if os.environ.get("RANK", "0") == "0":
        print(*lines, sep="\n", flush=True)


_locks: dict[Path, int] = {}


def lock(folder: Path) -> None:
    """Keep other runs out of a folder. The system lifts the lock when this process dies."""
    if sys.platform != "win32":
        import fcntl

        unlock(folder)
        _locks[folder] = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(_locks[folder], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            unlock(folder)
            fix = "wait for it, or choose another --out"
            raise InputError(f"another run is writing to {folder}; {fix}") from None
        except OSError:
            pass  # some network file systems have no locks


def unlock(folder: Path) -> None:
    if folder in _locks:
        os.close(_locks.pop(folder))


@atexit.register
def _remove_unused_folders() -> None:
    for folder in _locks:
        with contextlib.suppress(OSError):
            folder.rmdir()  # only if empty, as after bad input


# Settings


def add_folder_flags(parser: argparse.ArgumentParser, checkpoint_every: int) -> None:
    add = parser.add_argument_group("run folder").add_argument
    add("--out", metavar="DIR", help="the same command resumes it (default: one under runs/)")
    add("--checkpoint-every", type=bounded(int, 1), default=checkpoint_every, help="steps")
    add("--report", choices=["none", "tensorboard", "wandb"], default="none", help="log there too")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_folder_flags(parser, checkpoint_every=50)
    add = parser.add_argument
    add("--preset", choices=["paper"], help="the paper's setting; a flag given wins")
    add("--continue-from", metavar="RUN", help="go on from that finished run, with more --tasks")
    add("--skip-untrained", action="store_true", help="score a task only once it is trained")


def parse_flags(
    parser: argparse.ArgumentParser,
    method: str,
    argv: Sequence[str] | None,
    paper: dict[str, Any] | None = None,
) -> argparse.Namespace:
    """The flags of a continual-learning script. `paper` is its own part of `--preset paper`."""
    if parser.parse_args(argv).lora_rank == 0:
        parser.set_defaults(lr=1e-4)  # LoRA's rate would wreck the pretrained weights
    args = resolve_flags(parser, method, argv, PAPER | (paper or {}))
    args.max_answer_tokens = args.max_answer_tokens or (128 if args.data else 8)
    stored = _read_config(Path(args.out)).get("tasks")
    if args.continue_from and args.tasks:  # which may name the earlier tasks too, or only the new
        earlier = stored or run_flags(Path(args.continue_from))["tasks"]
        names = [task_name(spec) for spec in args.tasks]
        known = {task_name(spec): spec for spec in earlier}
        if task_name(earlier[0]) not in names:
            args.tasks = [spec for name, spec in known.items() if name not in names] + args.tasks
        args.tasks = [known.get(spec, spec) for spec in args.tasks]
    elif args.data and args.tasks and args.tasks == stored:
        args.tasks = _if_present(args.tasks, args.data)  # other data is then refused as such
    return args


def _if_present(stored_tasks: list[str], data: str) -> list[str] | None:
    """A run's tasks if the data folder has them all; else None, which means the folder's own."""
    is_present = all(Path(data, spec.rpartition(":")[0]).is_dir() for spec in stored_tasks)
    return stored_tasks if is_present else None


def resolve_flags(
    parser: argparse.ArgumentParser,
    method: str,
    argv: Sequence[str] | None,
    preset: dict[str, Any] | None = None,
) -> argparse.Namespace:
    """Each flag as given, else from the preset, else as the run folder has it, else its default."""
    flags = vars(parser.parse_args(argv))
    unset = argparse.Namespace(**dict.fromkeys(flags))
    given = {k: v for k, v in vars(parser.parse_args(argv, unset)).items() if v is not None}
    if given.get("preset"):
        given = (preset or {}) | given
    if "out" not in given:
        defining = {
            k: v for k, v in given.items() if k not in FREE_FLAGS - _PATH_FLAGS and k != "data"
        }
        label = hashlib.sha256(json.dumps(defining, sort_keys=True).encode()).hexdigest()[:6]
        data = [Path(given["data"]).resolve().name] if "data" in given else []
        given["out"] = "runs/" + "-".join([method, *data, *[label] * bool(defining)])
    start_processes()
    stored = _read_config(Path(given["out"]))
    if "continue_from" in given and not stored:
        stored = run_flags(Path(given["continue_from"]))
        if stored["method"] != method:
            fix = "go on with that script, or pass its last adapter as --init-adapter"
            raise InputError(f"--continue-from gives a run of {stored['method']}; {fix}")
    if stored.get("method") == method:
        flags |= {name: stored[name] for name in flags if name in stored}
    return argparse.Namespace(**flags | given, method=method)


def _read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json", "format", "method", "digests")
    if config and config["format"] != FORMAT:
        found = f"{folder} has format {config['format']}, and this version reads format {FORMAT}"
        raise InputError(f"{found}; upgrade, or use another folder")
    return config


def _absolute(path: Any) -> Any:
    """A path, or a list of them, as it can be found from anywhere. A hub name stays as it is."""
    if isinstance(path, list):
        return [_absolute(item) for item in path]
    return str(Path(path).resolve()) if path and Path(path).exists() else path


def model_digest(model: str) -> str:
    """A hub model's name, or a digest of a folder's files from 64 evenly spaced blocks of each."""
    if not Path(model).is_dir():
        return model
    digest = hashlib.sha256()
    folder = Path(model, "model") if Path(model, "model").is_dir() else Path(model)  # in a run
    for pattern in (
        "config.json",
        "adapter_config.json",
        "tokenizer.json",
        "*.safetensors",
        "*model*.bin",
    ):
        for path in sorted([*folder.glob(pattern), *folder.glob(f"base/{pattern}")]):
            with path.open("rb") as file:
                for start in range(0, size := path.stat().st_size, max(size // 64, 65536)):
                    file.seek(start)
                    digest.update(file.read(65536))
    return digest.hexdigest()


def _differences(stored: dict[str, Any], config: dict[str, Any], free: Set[str]) -> list[str]:
    if stored["method"] != config["method"]:
        return [f"its script is {stored['method']}, not {config['method']}"]
    flags = (stored.keys() & config.keys()) - FREE_FLAGS - free - {"versions", "digests"}
    changed = [name for name in sorted(flags) if stored[name] != config[name]]
    differences = [
        f"--{n.replace('_', '-')} is {stored[n]} there, not {config[n]}" for n in changed
    ]
    for name in sorted(stored["digests"].keys() | config["digests"].keys()):
        if stored["digests"].get(name) == config["digests"].get(name):
            continue
        if name == "model":
            differences.append(f"--model {config['model']} is not the {stored['model']} it used")
        elif name == "init_adapter":
            differences.append(f"--init-adapter {config[name]} is not the {stored[name]} it used")
        elif not {"tasks", "split"} & set(changed):
            differences.append(f"the content of {name} differs")
    return differences


# The run folder


@dataclass
class Run:
    args: argparse.Namespace
    folder: Path
    config: dict[str, Any]
    results: dict[str, Any]  # empty until the run is finished
    checkpoint: dict[str, Any]  # the one to resume from, until it is restored
    first_task: int  # the task that it is in
    _task: str = ""  # the name that the last steps were taken under
    _lines: int = 0  # in the log
    _tracker: Any = None
    _step_started: float = field(default_factory=time.perf_counter)


def open_run(args: argparse.Namespace, tasks: Sequence[Task]) -> Run:
    """`open_folder` for a continual-learning script."""
    specs = {"tasks": [f"{task.name}:{task.metric}" for task in tasks]}
    digests = {name: digest for task in tasks for name, digest in task.digests.items()}
    digests |= {"init_adapter": model_digest(args.init_adapter)} if args.init_adapter else {}
    run = open_folder(argparse.Namespace(**vars(args) | specs), digests)
    if args.continue_from and not (run.results or run.checkpoint):
        _continue(run, Path(args.continue_from))
    return run


def _continue(run: Run, earlier: Path) -> None:
    """Resume at the end of an earlier run's last task, as a run of all the tasks would stand."""
    stored, results = run_flags(earlier), read_json(earlier / "results.json", "tasks", "stages")
    old, fix = stored["tasks"], "leave out the flag, and it is taken from that run"
    if not results:
        raise InputError(f"--continue-from {earlier} is not finished; repeat its command first")
    if results["stages"] != results["tasks"]:
        raise InputError(f"--continue-from: {stored['method']} learns no task in turn; start anew")
    if run.args.tasks[: len(old)] != old or run.args.tasks == old:
        raise InputError(
            f"--continue-from {earlier}: pass --tasks {' '.join(old)} and then new ones"
        )
    added = {task_name(spec) for spec in run.args.tasks[len(old) :]}
    digests = {n: d for n, d in run.config["digests"].items() if n.rpartition("/")[0] not in added}
    if differences := _differences(stored, run.config | {"digests": digests}, {"tasks"}):
        raise InputError(f"--continue-from {earlier}: {'; '.join(differences)}; {fix}")
    run.checkpoint = _read_checkpoint(earlier) | {"inherited": True}
    if run.checkpoint.get("task") != len(old) - 1:
        raise InputError(f"--continue-from needs {earlier / 'checkpoint.pt'}; restore it")
    run.first_task = len(old) - 1


def open_folder(
    args: argparse.Namespace, digests: dict[str, str], free: Set[str] = frozenset()
) -> Run:
    """Claim the folder for this run, new or resumed. One that holds anything else is refused.

    `digests` stand for the data, and `free` names further flags that may change on a resume.
    """
    folder = Path(args.out)
    if getattr(args, "report", "none") != "none" and not find_spec(args.report):
        raise InputError(f"--report {args.report} needs that extra: pip install {args.report}")
    paths = _PATH_FLAGS & vars(args).keys()
    config = {
        "format": FORMAT,
        **vars(args),
        **{name: _absolute(getattr(args, name)) for name in paths},
        "versions": {name: version(name) for name in ("torch", "transformers", "peft")},
        "digests": {"model": model_digest(args.model)} | digests,
    }
    if differences := _differences(gather(config)[0], config, free):
        raise InputError(f"the first machine has another run: {'; '.join(differences)}")
    if dist.get_rank() == 0:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"--out {folder}: {error.strerror}; choose another folder") from None
        lock(folder)
    stored = _read_config(folder)
    if stored and (differences := _differences(stored, config, free)):
        fix = "choose another --out, or repeat that run's command"
        raise InputError(f"{folder} holds another run: {'; '.join(differences)}; {fix}")
    if not stored and gather(any(path.is_file() for path in folder.rglob("[!.]*")))[0]:
        raise InputError(f"--out {folder} holds files but no run; choose a new or empty folder")
    results = read_json(folder / "results.json", "format", "method")
    checkpoint = {} if results else _read_checkpoint(folder)
    if stored and not results:
        say(f"Resuming {folder}")
    return Run(args, folder, config, results, checkpoint, checkpoint.get("task", 0))


def release(run: Run) -> None:
    """Close the tracker, and let other runs into the folder. The process's end does so too."""
    if tracker := run._tracker:
        tracker.finish() if run.args.report == "wandb" else tracker.close()
        run._tracker = None
    unlock(run.folder)


def finish_with(run: Run, results: dict[str, Any]) -> None:
    """Finish a run of the BERT study. Its checkpoint goes, being three times the model's size."""
    run.results = {"format": FORMAT, "method": run.args.method} | results
    write_json(run.folder / "results.json", run.results)
    track(run, "result", results)
    for path in run.folder.glob("checkpoint*.pt") if dist.get_rank() == 0 else []:
        path.unlink()


def _read_checkpoint(folder: Path) -> dict[str, Any]:
    """The last checkpoint or, where that is gone, the one before it."""
    paths = [folder / "checkpoint.pt", folder / "checkpoint.previous.pt"]
    if not (path := next((path for path in paths if gather(path.exists())[0]), None)):
        return {}
    file = io.BytesIO(_read_shared(path))
    with contextlib.suppress(Exception):  # a cut or foreign file fails in many ways
        if zipfile.ZipFile(file).testzip() is None and file.seek(0) == 0:  # torch checks no sums
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
            if checkpoint.keys() >= {"task", "step", "state", "optimizer"}:
                return checkpoint
    fix = "restore it, or delete it to go on from the checkpoint before it, if there is one"
    raise InputError(f"{path} is damaged; {fix}")


def save_checkpoint(
    run: Run, task: int, step: int, state: dict[str, Tensor], optimizer: torch.optim.Optimizer
) -> None:
    """Store all that it takes to go on from `step` of task number `task`, both counted from 0."""
    if not all(tensor.isfinite().all() for tensor in state.values()):
        raise InputError(f"the weights are no longer finite; {_DIVERGED}")

    def write(path: Path) -> None:
        log_bytes = (run.folder / "log.jsonl").stat().st_size
        place = {"format": FORMAT, "task": task, "step": step, "log_bytes": log_bytes}
        with path.open("wb") as file:  # so that a full disk is an OSError
            torch.save(place | {"state": state, "optimizer": optimizer.state_dict()}, file)
        with contextlib.suppress(FileNotFoundError):
            os.replace(run.folder / "checkpoint.pt", run.folder / "checkpoint.previous.pt")

    write_whole(run.folder / "checkpoint.pt", write)


def restore(run: Run, state: dict[str, Tensor]) -> None:
    """On a resume, fill in the state. `steps_left` does so too, which is soon enough for most."""
    for key, saved in run.checkpoint.get("state", {}).items():
        state[key].resize_(saved.shape).copy_(saved)  # in place: the model has views of it


def steps_left(
    run: Run, name: str, steps: int, state: dict[str, Tensor], optimizer: torch.optim.Optimizer
) -> Iterator[int]:
    """A task's steps, with a progress bar. On a resume it first restores state and optimiser."""
    restore(run, state)
    checkpoint, run.checkpoint, run._task = run.checkpoint, {}, name
    if checkpoint:
        optimizer.load_state_dict(checkpoint["optimizer"])
    first = checkpoint.get("step", 0)
    if first == steps or _is_already_learned(run):
        return
    for step in progress(f"train {name}", steps, range(first, steps), initial=first, unit="step"):
        run._step_started = time.perf_counter()
        yield step


def _is_already_learned(run: Run) -> bool:
    return run._task in map(task_name, getattr(run.args, "already_learned", None) or [])


def progress(label: str, total: int, items: Iterable[Any] | None = None, **options: Any) -> Any:
    """A bar with the time left, from the first process alone."""
    interval = 0.2 if sys.stderr.isatty() else 5  # keeps a log file short
    return tqdm(items, label, total, disable=dist.get_rank() > 0, mininterval=interval, **options)


_DIVERGED = "the last good checkpoint stays; start a run with a lower --lr in another --out"


def log_step(run: Run, task: str, step: int, terms: Terms) -> None:
    """Add a line to log.jsonl. A tensor is this process's share of a sum; a number is whole."""
    shares = {name: term.item() for name, term in terms.items() if isinstance(term, Tensor)}
    sums = torch.tensor(list(shares.values()), dtype=torch.float64)
    dist.all_reduce(sums)
    values = terms | dict(zip(shares, sums.tolist(), strict=True))
    for name, value in values.items():
        if not math.isfinite(value):
            raise InputError(f"{name} is not finite at step {step} of {task}; {_DIVERGED}")
    if dist.get_rank() == 0:
        seconds = round(time.perf_counter() - run._step_started, 4)
        line = {"task": task, "step": step, **values, "seconds": seconds}
        with (run.folder / "log.jsonl").open("a", encoding="utf-8") as log:
            log.write(json.dumps(line, ensure_ascii=False) + "\n")
        run._lines += 1
        track(run, "train", values)


def track(run: Run, group: str, values: dict[str, Any]) -> None:
    """Send the numbers among these values to --report, at the count of steps so far."""
    for name, value in values.items() if run._tracker else []:
        if isinstance(value, dict):
            track(run, f"{group}/{name}", value)
        elif isinstance(value, int | float) and run.args.report == "wandb":
            run._tracker.log({f"{group}/{name}": value}, step=run._lines)
        elif isinstance(value, int | float):
            run._tracker.add_scalar(f"{group}/{name}", value, run._lines)


def _open_tracker(run: Run) -> Any:
    if run.args.report == "tensorboard":
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(str(run.folder / "tensorboard"), purge_step=run._lines + 1)
    import wandb

    project, name = os.environ.get("WANDB_PROJECT", "ilora"), str(run.folder)
    try:  # each resume is a run of its own, in the folder's group
        return wandb.init(project=project, name=name, group=name, dir=run.folder, config=run.config)
    except wandb.Error as error:
        fix = "run `wandb login`, set WANDB_MODE=offline, or pass --report none"
        raise InputError(f"--report wandb: {str(error).splitlines()[0]}; {fix}") from None


def begin(run: Run) -> None:
    """Write the settings, and drop the log's lines that came after the checkpoint.

    Call it once the model has loaded, so that bad input leaves no run behind.
    """
    if dist.get_rank() > 0:
        return
    write_json(run.folder / "config.json", run.config)
    if run.checkpoint.get("inherited"):
        earlier = Path(run.args.continue_from)
        for pattern in ("adapters/[!.]*", "predictions/[!.]*", "log.jsonl", "checkpoint.pt"):
            for path in earlier.glob(pattern):
                copy = shutil.copytree if path.is_dir() else shutil.copyfile
                write_once(run.folder / path.relative_to(earlier), partial(copy, path))
    with (run.folder / "log.jsonl").open("ab+") as log:
        log.truncate(min(log.tell(), run.checkpoint.get("log_bytes", 0)))
        log.seek(0)
        run._lines = sum(1 for _ in log)
    if run.args.report != "none":
        run._tracker = _open_tracker(run)


def save_learner(run: Run, stage: int, name: str, write: Callable[[Path], object]) -> None:
    """Have `write` fill adapters/<stage>-<name>."""
    write_once(run.folder / "adapters" / f"{stage}-{name}", write)


def predict_task(task: Task, predict: _Predict) -> list[dict[str, Any]]:
    """Score a task's test examples, each on one process, and gather the rows in order."""
    by_length = sorted(range(len(task.test)), key=lambda i: len(task.test[i].prompt_ids))
    share, rows = by_length[dist.get_rank() :: dist.get_world_size()], []
    predictions = predict([task.test[i] for i in share], partial(settled_text, task.metric))
    label = f"score {task.name}"
    for i, text in progress(label, len(share), predictions, unit="example", leave=False):
        example = task.test[share[i]]
        row = {"prompt": example.prompt, "answer": example.answer, "prediction": text}
        row |= {"source": example.source} if example.source else {}
        rows.append((share[i], row | {"score": score(task.metric, example, text)}))
    gathered = dict(pair for part in gather(rows) for pair in part)
    return [gathered[i] for i in range(len(task.test))]


def task_score(task: Task, predict: _Predict) -> float:
    return fmean(row["score"] for row in predict_task(task, predict))


def _stored_score(run: Run, stage: int, task: Task) -> float | None:
    path = run.folder / "predictions" / f"{stage}-{task.name}.jsonl"
    try:
        lines = _read_shared(path).splitlines()
        return fmean(json.loads(line)["score"] for line in lines) if lines else None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged; restore it, or use another --out") from None


def score_stage(run: Run, stage: int, tasks: Sequence[Task], predict: _Predict) -> None:
    """Score every task after `stage` tasks, but for those that were scored before a resume."""
    if run.args.skip_untrained and (not stage or run._task in [task.name for task in tasks]):
        tasks = tasks[:stage]
    for task in tasks:
        if _stored_score(run, stage, task) is None:
            # Through tasks that are already learned, the weights stay those of the start.
            start = run.folder / "predictions" / f"0-{task.name}.jsonl"
            if not (text := _read_shared(start).decode() if _is_already_learned(run) else ""):
                rows = predict_task(task, predict)
                text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            write_text(run.folder / "predictions" / f"{stage}-{task.name}.jsonl", text)
    if scores := {task.name: _stored_score(run, stage, task) for task in tasks}:
        track(run, "score", scores)
        line = ", ".join(f"{name} {value:.1f}" for name, value in scores.items())
        say(f"{f'stage {stage}' if stage else 'zero-shot'}: {line}")


def finish(run: Run, tasks: Sequence[Task], stages: Sequence[str]) -> None:
    """Write and print the results. `stages` names what was learned at stage 1, 2 and so on."""
    scores = [[_stored_score(run, k, task) for task in tasks] for k in range(len(stages) + 1)]
    R = scores[1:] or scores
    run.results = {
        "format": FORMAT,
        "method": run.args.method,
        "generated_data": run.args.data is None,
        "split": run.args.split,
        "tasks": [task.name for task in tasks],
        "metrics": [task.metric for task in tasks],
        "stages": list(stages),
        "zero_shot": scores[0],
        "R": R,
        **summarize(R, scores[0]),
    }
    write_whole(run.folder / "heatmap.png", lambda path: _draw_heatmap(run.results, path))
    write_json(run.folder / "results.json", run.results)  # last: it marks the run as finished
    track(run, "result", {name: run.results[name][-1] for name in ("acc", "bwt", "fwt")})
    if dist.get_rank() == 0:
        (run.folder / "checkpoint.previous.pt").unlink(missing_ok=True)
    report(run)


# Results


def _labelled_rows(results: dict[str, Any]) -> list[tuple[str, list[float | None]]]:
    trained = zip([f"after {stage}" for stage in results["stages"]], results["R"], strict=False)
    return [("zero-shot", results["zero_shot"]), *trained]


def _headline(results: dict[str, Any]) -> tuple[str, str]:
    data = "generated demo stream, " * results["generated_data"]
    figures = {"Acc": results["acc"][-1], "BWT": results["bwt"][-1], "FWT": results["fwt"][-1]}
    summary = "   ".join(f"{k} {v:.1f}" for k, v in figures.items() if v is not None)
    return f"{results['method']} ({data}{results['split']} split)", summary


def report(run: Run) -> None:
    """Print a finished run's score matrix, Acc and BWT, and where its files are."""
    release(run)
    table = [["", *run.results["tasks"]], ["", *run.results["metrics"]]]
    for label, scores in _labelled_rows(run.results):
        table.append([label, *("-" if s is None else f"{s:.1f}" for s in scores)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    title, summary = _headline(run.results)
    lines = ["  ".join([a.ljust(widths[0]), *map(str.rjust, b, widths[1:])]) for a, *b in table]
    names = sorted(path.name + "/" * path.is_dir() for path in run.folder.glob("[!.]*"))
    show("", title, "", *lines, "", summary, f"Files in {run.folder}: {', '.join(names)}")


def drawable(name: str, fallback: str) -> str:
    """A name as matplotlib's text, or the fallback where the font would draw empty boxes."""
    from matplotlib.font_manager import FontProperties, findfont, get_font

    glyphs = get_font(findfont(FontProperties())).get_charmap()
    return name.replace("$", r"\$") if all(ord(c) in glyphs for c in name) else fallback


def draw_scores(axes: Any, results: dict[str, Any]) -> Any:
    """Draw a score matrix, and return its image for a colour bar."""
    shown = {n: drawable(n, f"task {k}") for k, n in enumerate(results["tasks"], 1)}
    stages = [shown.get(stage, stage) for stage in results["stages"]]
    labels, rows = zip(*_labelled_rows(results | {"stages": stages}), strict=True)
    columns = [f"{n} ({m})" for n, m in zip(shown.values(), results["metrics"], strict=True)]
    cells = [[math.nan if value is None else value for value in row] for row in rows]
    for i, row in enumerate(rows):
        for j, value in enumerate(row):
            if value is not None:
                colour = "white" if value > 60 else "black"
                axes.text(j, i, f"{value:.1f}", ha="center", va="center", color=colour)
    image = axes.imshow(cells, cmap="Blues", vmin=0, vmax=100, aspect="auto")
    axes.set_xticks(range(len(columns)), columns, rotation=30, ha="right")
    axes.set_yticks(range(len(rows)), labels)
    axes.set(xlabel="scored on")
    return image


def _draw_heatmap(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    size = (max(6, 3.5 + 0.8 * len(results["tasks"])), 2.9 + 0.5 * len(results["stages"]))
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    figure.colorbar(draw_scores(axes, results), label="score")
    axes.set_title("\n".join(_headline(results)))
    figure.savefig(path, format="png", dpi=130)


# The commands


def _score_matrix(path: Path) -> dict[str, Any]:
    by_row = summarize(data_prep.read_matrix(path))
    final = {name: by_row[name][-1] for name in ("acc", "bwt")}
    return final | {"acc_by_row": by_row["acc"], "bwt_by_row": by_row["bwt"]}


def _score_predictions(path: Path, metric: str) -> dict[str, Any]:
    scores = []
    for place, row in data_prep.read_rows(path, ["answer", "prediction"], ["prompt", "source"]):
        example = Example(row.get("prompt", ""), row["answer"], row.get("source", ""))
        if metric == "sari" and not (example.source or example.prompt):
            raise InputError(f"{place}: sari needs the original text; add 'source' or 'prompt'")
        scores.append(score(metric, example, row["prediction"]))
    if not scores:
        raise InputError(f"{path} has no rows; add some with an answer and a prediction")
    return {"score": fmean(scores), "count": len(scores)}


def run_flags(folder: Path) -> dict[str, Any]:
    """The flags that a continual-learning run was made with."""
    start_processes()
    if not (config := _read_config(folder)):
        raise InputError(f"{folder} has no config.json; give the --out folder of a run")
    if "lora_rank" not in config:
        raise InputError(f"{folder} is a run of the BERT study; score it with its glue.py")
    return config


def _score_run(folder: Path, given: dict[str, Any]) -> dict[str, Any]:
    import causal_lm  # slow to import, and only this command runs a model

    config = run_flags(folder)
    args = argparse.Namespace(**config | given)
    args.already_learned = None  # they are among the run's tasks
    if "data" in given and "tasks" not in given:
        args.tasks = _if_present(args.tasks, args.data)
    elif "tasks" in given and "data" not in given:  # a task keeps the metric that the run gave it
        specs = {spec.rpartition(":")[0]: spec for spec in config["tasks"]}
        args.tasks = [specs.get(name, name) for name in args.tasks]
    saved = {int(p.name.split("-")[0]): p for p in folder.glob("adapters/[0-9]*-*")}
    learner = saved[max(saved)] if saved else None
    if learner is None and read_json(folder / "results.json").get("stages") != []:
        raise InputError(f"{folder} has no saved learner; resume the run until a task ends")
    tasks = data_prep.read_tasks(args)
    tokenizer = causal_lm.load_tokenizer(args)
    tasks = data_prep.tokenize(tasks, tokenizer, args)
    predict = causal_lm.load_learner(args, tasks, learner).predictor(tokenizer, args)
    scores = {task.name: task_score(task, predict) for task in tasks}
    return {
        "learner": learner and str(learner),
        "metrics": {task.name: task.metric for task in tasks},
        "scores": scores,
        "acc": fmean(scores.values()),
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = FlagParser(__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("matrix", help="Acc and BWT of a score matrix").add_argument
    add("path", type=Path, metavar="FILE.csv", help="task names in the first row and column")
    add = commands.add_parser("predictions", help="the mean score of predictions").add_argument
    add("path", type=Path, metavar="FILE.jsonl", help="rows with an answer and a prediction")
    add("--metric", choices=data_prep.METRIC_NAMES, required=True)
    add = commands.add_parser("run", help="score a run's last learner again").add_argument
    add("path", type=Path, metavar="RUN", help="a run folder, which gives the flags left out")
    add("--data", metavar="DIR")
    add("--tasks", nargs="+", metavar="NAME[:METRIC]")
    add("--split", choices=["test", "eval"])
    data_prep.add_field_flags(add)
    add("--model", help="where the base model is now")
    add("--dtype", choices=["float32", "bfloat16"])
    for flag in ("--max-test", "--max-answer-tokens", "--micro-batch-tokens"):
        add(flag, type=bounded(int, 1))
    args = parser.parse_args(argv)
    if args.command == "matrix":
        output = _score_matrix(args.path)
    elif args.command == "predictions":
        output = _score_predictions(args.path, args.metric)
    else:
        output = _score_run(args.path, {k: v for k, v in vars(args).items() if v is not None})
    show(json.dumps(output, indent=2, ensure_ascii=False))


if __name__ == "__main__":
    launch(main)
