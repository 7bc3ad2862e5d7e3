"""Run the whole BERT study: train on captions by each method, and compare what each forgets.

    torchrun bert_forgetting/study.py --captions captions.json --general wiki.txt \\
        --lama lama --glue glue_data --methods control mlm_ilora --out RUN

The study scores the base model, trains it by each method, scores each result, and writes tables and
pictures. Each of those stages is another script of this folder, and has its own folder inside
--out. A finished stage is not run again, so you can add to --methods, --tasks and --seeds later.

With no flags, it runs a short demo on generated text. The demo's defaults are --methods
mlm_averaging --max-captions 768 --batch-size 16 --lr 5e-5 --held-out 100 --eval-every 8
--max-probe 40. With --tasks but no files, it fine-tunes on generated tasks too.

The study follows Peng and Tayefeh (2025), "Catastrophic Forgetting in Language Models".
docs/bert.md has the results.
"""

import argparse
import contextlib
import io
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import data_prep
import eval
from bert_forgetting import (
    blimp,
    control,
    glue,
    lama,
    memory_colors,
    mlm,
    mlm_adapters,
    mlm_averaging,
    mlm_ewc,
    mlm_ilora,
    mlm_rehearsal,
    superglue,
)
from bert_forgetting.common import comparison, corpus, demo, encoder, pictures, probes, tables
from bert_forgetting.common.finetune import present_tasks
from bert_forgetting.common.flags import MIN_STEPS, MIN_STEPS_HELP
from bert_forgetting.common.tables import Records, markdown, tabulate
from data_prep import InputError, bounded, say
from ilora_core.cli import show
from ilora_core.run.folder import Run, open_folder, release, write_config
from ilora_core.run.storage import broadcast_json, write_atomically, write_text

METHODS = {
    "mlm": mlm.main,
    "mlm_rehearsal": mlm_rehearsal.main,
    "mlm_ewc": mlm_ewc.main,
    "mlm_adapters": mlm_adapters.main,
    "mlm_ilora": mlm_ilora.main,
    "mlm_averaging": mlm_averaging.main,
    "control": control.main,
}
BENCHMARKS = {"glue": glue, "superglue": superglue}
_PROBES = {"memory_colors": memory_colors.main, "lama": lama.main, "blimp": blimp.main}
# The flags that the study passes on to every training script, to one of them, or to the benchmarks.
_MODEL_FLAGS = ["micro_batch_tokens", "device", "dtype"]
TRAINING_FLAGS = [
    "captions", "general", "general_test", "max_captions", "held_out", "max_tokens", "data_seed",
    "epochs", "steps", "eval_every", "batch_size", "warmup", "schedule", "checkpoint_every",
    "report", "max_probe", "encoding", *_PROBES, *_MODEL_FLAGS,
]  # fmt: skip
METHOD_FLAGS = {"mlm_rehearsal": ["rehearsal_share"], "mlm_ewc": ["ewc_weight", "fisher_examples"]}
_OWN_RATES = {"mlm_adapters": "adapters_lr", "mlm_ilora": "ilora_lr"}
BENCHMARK_FLAGS = [
    "min_steps",
    "max_train",
    "max_test",
    "data_seed",
    "checkpoint_every",
    "report",
    *_MODEL_FLAGS,
]
# The defaults for generated tasks. They last only a few steps, so they need a high learning rate.
DEMO = {"max_captions": 384, "max_train": 128, "task_epochs": 2, "task_lr": 1e-4}
_NOT_IN_THE_DEMO = ["captions", *BENCHMARKS, "tasks", "max_train", "task_epochs", "task_lr"]
# The defaults with no files and no tasks. The generated captions are so alike that they cause
# forgetting within minutes, where COCO's take an hour.
_DEMO_DEFAULTS = {
    "methods": ["mlm_averaging"],  # rehearsal needs more varied general text than the demo has
    "max_captions": 768,
    "batch_size": 16,
    "default_lr": 5e-5,
    "held_out": 100,
    "eval_every": 8,
    "max_probe": 40,
}


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    add = parser.add_argument_group("study").add_argument  # first, so that --help lists it early
    encoder.add_flags(parser)
    corpus.add_flags(parser)
    probes.add_flags(parser)
    count, names = bounded(int, 1), list(dict.fromkeys(glue.TASKS + superglue.TASKS))
    about = (
        "the folder of GLUE's tasks, to fine-tune and score every model on them (default: skip "
        "GLUE)"
    )
    add("--glue", metavar="DIR", help=about)
    about = (
        "the folder of SuperGLUE's tasks, to fine-tune and score every model on them (default: "
        "skip SuperGLUE)"
    )
    add("--superglue", metavar="DIR", help=about)
    about = (
        "the training scripts to run, out of %(choices)s. The others are compared with mlm, so it "
        "always runs (default: mlm alone)"
    )
    add("--methods", nargs="+", type=_script_name, choices=METHODS, metavar="METHOD", help=about)
    about = (
        "the tasks of GLUE and SuperGLUE to fine-tune on, out of %(choices)s (default: all whose "
        "folder is there)"
    )
    add("--tasks", nargs="+", choices=names, metavar="TASK", help=about)
    about = "the random seeds; training and fine-tuning are repeated for each"
    add("--seeds", "--seed", nargs="+", type=bounded(int, 0), default=[0], help=about)
    about = (
        "the learning rate for training on captions (default: 2e-5, but 3e-4 for mlm_adapters and "
        "1e-3 for mlm_ilora)"
    )
    add("--lr", type=bounded(float, 0), help=about)
    about = (
        "the number of epochs of fine-tuning on each task (default: 3, but 10 for CB, COPA and "
        "WSC, and more where --min-steps needs them)"
    )
    add("--task-epochs", type=count, help=about)
    add("--min-steps", type=bounded(int, 0), default=MIN_STEPS, help=MIN_STEPS_HELP)
    about = "the learning rate for fine-tuning on each task (default: 2e-5)"
    add("--task-lr", type=bounded(float, 0), help=about)
    about = "fine-tune on at most this many questions of each task (default: all)"
    add("--max-train", type=count, help=about)
    about = (
        "score each finished model on at most this many questions of each task, facts of each LAMA "
        "relation and pairs of each BLiMP paradigm (default: all)"
    )
    add("--max-test", type=count, help=about)
    about = (
        "score each finished model on at most this many sentence pairs of each BLiMP paradigm "
        "(default: --max-test)"
    )
    add("--max-pairs", type=count, help=about)
    about = (
        "score each finished model on at most this many facts of each LAMA relation (default: "
        "--max-test)"
    )
    add("--max-facts", type=count, help=about)
    about = "the fraction of each batch that is general text in mlm_rehearsal (default: 0.25)"
    add("--rehearsal-share", type=bounded(float, 0, 0.9), help=about)
    about = "the strength of mlm_ewc's penalty for changing important weights (default: 100)"
    add("--ewc-weight", type=bounded(float, 0), help=about)
    about = (
        "the number of general texts on which mlm_ewc measures each weight's importance (default: "
        "256)"
    )
    add("--fisher-examples", type=count, help=about)
    about = "the learning rate of mlm_adapters alone (default: --lr if it is given, else 3e-4)"
    add("--adapters-lr", type=bounded(float, 0), help=about)
    about = "the learning rate of mlm_ilora alone (default: --lr if it is given, else 1e-3)"
    add("--ilora-lr", type=bounded(float, 0), help=about)
    flags, typed = parser.parse_flags(argv)
    flags["demo"] = not any(flags[name] for name in _NOT_IN_THE_DEMO)  # a resumed run keeps its own
    flags["default_lr"] = corpus.LEARNING_RATE  # stored, so that a seed added later gets the same
    args = encoder.resolved("study", flags | _DEMO_DEFAULTS if flags["demo"] else flags, typed)
    args.methods = list(dict.fromkeys(["mlm", *(args.methods or [])]))
    args.seeds = list(dict.fromkeys(args.seeds))
    return args


def _script_name(name: str) -> str:
    return name if name.startswith("mlm") or name in METHODS else f"mlm_{name}"


def chosen_tasks(args: argparse.Namespace) -> dict[str, list[str]]:
    """List each benchmark's tasks, and read their files so that a fault shows before training."""
    chosen = {}
    for name, benchmark in BENCHMARKS.items():
        if folder := getattr(args, name):
            present = present_tasks(Path(folder), benchmark.TASKS)
            if not present:
                problem = f"has no task folder, such as {benchmark.TASKS[0]}"
                raise InputError(f"--{name} {folder} {problem}; check it")
            if tasks := [task for task in args.tasks or present if task in benchmark.TASKS]:
                benchmark.read_tasks(Path(folder), tasks)
                chosen[name] = tasks
    for task in args.tasks or []:
        if not any(task in tasks for tasks in chosen.values()):
            raise InputError(f"--tasks {task}: pass --glue or --superglue with its folder")
    return chosen


def run_stage(main: Callable[[list[str]], None], out: Path, **flags: Any) -> dict[str, Any]:
    """Run a script with these flags and return its results. A finished run is only read."""
    say(f"\n== {out}")
    argv = ["--out", str(out)]
    for name, value in flags.items():
        if value is not None:
            values = value if isinstance(value, list) else [value]
            argv += ["--" + name.replace("_", "-"), *map(str, values)]
    with contextlib.redirect_stdout(io.StringIO()):  # the final table repeats these scores
        main(argv)
    return broadcast_json(out / "results.json")


def _given(args: argparse.Namespace, names: Sequence[str]) -> dict[str, Any]:
    return {name: getattr(args, name, None) for name in names}


def _train(args: argparse.Namespace, name: str, seed: int) -> dict[str, Any]:
    flags = _given(args, [*TRAINING_FLAGS, "lr", *METHOD_FLAGS.get(name, [])])
    if name in _OWN_RATES:
        flags["lr"] = getattr(args, _OWN_RATES[name], None) or args.lr
    elif args.lr is None:
        flags["lr"] = args.default_lr
    out = Path(args.out, name, f"seed-{seed}", "train")
    return run_stage(
        METHODS[name], out, model=args.model, revision=args.revision, seed=seed, **flags
    )


def _score(
    args: argparse.Namespace, name: str, seed: int, tasks: dict[str, list[str]]
) -> dict[str, Any]:
    """Score one model on each probe and benchmark that was asked for."""
    folder, results = Path(args.out, name, f"seed-{seed}"), {}
    model = args.model if name == "base" else folder / "train/model"
    source = {"model": model, "revision": args.revision if name == "base" else None}
    for probe, main in _PROBES.items():
        if data := getattr(args, probe, None):
            sample = [] if probe == "memory_colors" else ["max_test", "data_seed"]
            out = (folder.parent if name == "base" else folder) / probe  # the base needs no seeds
            flags = _given(args, _MODEL_FLAGS + sample)
            if probe == "blimp":
                flags["max_test"] = args.max_pairs or args.max_test
            if probe == "lama":
                flags["max_test"] = args.max_facts or args.max_test
            results[probe] = run_stage(main, out, data=data, **source, **flags)
    for suite, names in tasks.items():
        flags = _given(args, BENCHMARK_FLAGS) | {"epochs": args.task_epochs, "lr": args.task_lr}
        flags |= source | {"data": getattr(args, suite), "tasks": names}
        results[suite] = run_stage(BENCHMARKS[suite].main, folder / suite, seed=seed, **flags)
    return results


def run_stages(args: argparse.Namespace, tasks: dict[str, list[str]]) -> Records:
    """Run every stage. Returns the results of the base model and of each method, seed by seed."""
    records: Records = {name: [] for name in ["base", *args.methods]}
    for seed in args.seeds:
        base = {"seed": seed} | _score(args, "base", seed, tasks)
        records["base"].append(base)
        for name in args.methods:
            training = _train(args, name, seed)
            base["held_out"] = training["before"]
            record = {"seed": seed, "held_out": training["after"]}
            records[name].append(record | _score(args, name, seed, tasks))
    return records


def _write_files(folder: Path, files: dict[str, str]) -> str:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return str(folder)


def _with_generated_files(
    args: argparse.Namespace, tokenizer: encoder.Tokenizer, scratch: Path
) -> argparse.Namespace:
    """Copy the flags, and point them to generated tasks or facts if the user gave none."""
    located = argparse.Namespace(**vars(args))
    if _has_generated_tasks(args):
        say("Tasks: generated, in GLUE's layout. Pass --glue DIR for the real ones.")
        located.glue = _write_files(scratch / "glue", demo.glue_files())
        vars(located).update({k: v for k, v in DEMO.items() if getattr(args, k) is None})
    if args.demo and not args.lama:
        facts = _write_files(scratch / "facts", demo.fact_files())
        with contextlib.suppress(InputError):  # raised if no answer is a single token
            probes.read_lama(Path(facts), tokenizer)
            located.lama = facts
            say("LAMA: a few built-in facts about countries. Pass --lama DIR for the real ones.")
    return located


def _has_generated_tasks(args: argparse.Namespace) -> bool:
    has_files = args.captions or args.glue or args.superglue
    return not has_files and (bool(args.tasks) or not args.demo)


def _report(args: argparse.Namespace, run: Run, records: Records) -> None:
    title = f"{Path(args.model).name} before and after caption training"
    if _has_generated_tasks(args):
        title += " (generated text and tasks)"
    elif not args.captions:
        title += " (generated text)"
    columns = tabulate(records)[0]
    paired = comparison.compare(run.folder, args.methods, args.seeds)
    task_changes = tables.task_changes(records)
    text = markdown(records, title) + tables.tasks_markdown(task_changes)
    text += tables.paired_markdown(paired)
    write_text(run.folder / "results.md", text)
    drawings = {"results.png": partial(pictures.draw, columns, title)}
    if any(paired["curves"].values()):
        drawings["curves.png"] = partial(pictures.draw_curves, paired, title)
    if any(row.keys() & tables.LOST for row in paired["changes"].values()):
        drawings["tradeoff.png"] = partial(pictures.draw_tradeoff, paired, title)
    for name, drawing in drawings.items():
        write_atomically(run.folder / name, drawing)
    summary = {"generated_data": not args.captions, "seeds": args.seeds, "table": columns}
    eval.finish_with(run, {**summary, **paired, "task_changes": task_changes, "models": records})
    release(run)
    show("", text, f"Files in {run.folder}: results.md, results.json, {', '.join(drawings)}")


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    needs_general = bool({"mlm_rehearsal", "mlm_ewc", "mlm_ilora", "control"} & set(args.methods))
    digests = {f"--{n}": c.digest for n, c in corpus.read_corpora(args, needs_general).items()}
    tokenizer = encoder.load_tokenizer(args, args.max_tokens)
    probes.read_probes(tokenizer, args)  # so that a fault in their files shows before training
    with tempfile.TemporaryDirectory() as scratch:  # every process writes its own copy
        located = _with_generated_files(args, tokenizer, Path(scratch))
        tasks = chosen_tasks(located)
        guarded_by_stages = {flag for flags in METHOD_FLAGS.values() for flag in flags}
        free = guarded_by_stages | {*_OWN_RATES.values(), "methods", "tasks", "seeds"}
        run = open_folder(vars(args), digests, free)
        write_config(run)
        records = run_stages(located, tasks)
    _report(args, run, records)


if __name__ == "__main__":
    eval.launch(main)
