"""The whole BERT forgetting study: score the base model, train on captions, and score again.

Each stage is another script of this folder, with a run folder of its own inside --out. A finished
stage is not run again, so --methods, --tasks and --seeds can grow later. With no files it runs a
small study on generated text and tasks.

Peng and Tayefeh (2025), "Catastrophic Forgetting in Language Models".

    torchrun bert_forgetting/study.py
    torchrun bert_forgetting/study.py --captions FILE... --glue DIR --superglue DIR --out RUN
    torchrun bert_forgetting/study.py --out RUN --methods mlm_ewc mlm_adapters --seeds 0 1 2
"""

import argparse
import contextlib
import io
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import data_prep
import eval
from bert_forgetting import (
    corpus,
    demo,
    encoder,
    glue,
    memory_colors,
    mlm,
    mlm_adapters,
    mlm_ewc,
    mlm_ilora,
    mlm_rehearsal,
    superglue,
)
from data_prep import InputError, bounded, say

METHODS = {
    "mlm": mlm.main,
    "mlm_rehearsal": mlm_rehearsal.main,
    "mlm_ewc": mlm_ewc.main,
    "mlm_adapters": mlm_adapters.main,
    "mlm_ilora": mlm_ilora.main,
}
BENCHMARKS = {"glue": glue, "superglue": superglue}
TITLES = {
    "glue": "GLUE",
    "superglue": "SuperGLUE",
    "captions_loss": "caption loss",
    "general_loss": "general-text loss",
}
# What the study passes on: to every training script, to one of them, and to the benchmarks.
TRAINING_FLAGS = [
    "captions", "general", "max_captions", "held_out", "max_tokens", "data_seed", "epochs", "steps",
    "eval_every", "batch_size", "warmup", "schedule", "micro_batch_tokens", "checkpoint_every",
    "report",
]  # fmt: skip
METHOD_FLAGS = {"mlm_rehearsal": ["rehearsal_share"], "mlm_ewc": ["ewc_weight", "fisher_examples"]}
BENCHMARK_FLAGS = ["max_train", "max_test", "data_seed", "micro_batch_tokens", "checkpoint_every"]
BENCHMARK_FLAGS += ["report"]
# The generated study is a few steps long, which takes a higher rate than GLUE's.
DEMO = {"max_captions": 384, "max_train": 128, "task_epochs": 2, "task_lr": 1e-4}

Column = dict[str, list[float]]  # by model, a value for each seed


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__, conflict_handler="resolve")
    encoder.add_flags(parser)
    corpus.add_flags(parser)
    add = parser.add_argument_group("study").add_argument
    count, names = bounded(int, 1), list(dict.fromkeys(glue.TASKS + superglue.TASKS))
    add("--glue", metavar="DIR", help="GLUE's official folders")
    add("--superglue", metavar="DIR", help="SuperGLUE's official folders")
    add("--memory-colors", metavar="DIR", help="also score Memory Colors")
    add("--methods", nargs="+", type=_script_name, choices=METHODS, help="further rows beside mlm")
    add("--tasks", nargs="+", choices=names, help="(default: all whose folder is there)")
    add("--seeds", "--seed", nargs="+", type=bounded(int, 0), default=[0], help="of every stage")
    add("--lr", type=bounded(float, 0), help="for caption training (default: each script's own)")
    add("--task-epochs", type=count, help="for the benchmarks (default: each task's own)")
    add("--task-lr", type=bounded(float, 0), help="for the benchmarks (default: 2e-5)")
    add("--max-train", type=count, help="training questions per task (default: all)")
    add("--max-test", type=count, help="questions per development and test set (default: all)")
    add("--rehearsal-share", type=bounded(float, 0, 0.9), help="for mlm_rehearsal")
    add("--ewc-weight", type=bounded(float, 0), help="for mlm_ewc")
    add("--fisher-examples", type=count, help="for mlm_ewc")
    args = eval.resolve_flags(parser, "study", argv)
    args.methods = list(dict.fromkeys(["mlm", *(args.methods or [])]))
    args.seeds = list(dict.fromkeys(args.seeds))
    return args


def _script_name(name: str) -> str:
    return name if name.startswith("mlm") else f"mlm_{name}"


def chosen_tasks(args: argparse.Namespace) -> dict[str, list[str]]:
    """Each benchmark's tasks. Their files are read here, so that a fault shows before training."""
    chosen = {}
    for name, benchmark in BENCHMARKS.items():
        if folder := getattr(args, name):
            present = [task for task in benchmark.TASKS if Path(folder, task).is_dir()]
            if not present:
                raise InputError(
                    f"--{name} {folder} has no task folder, such as {benchmark.TASKS[0]}; check it"
                )
            if tasks := [task for task in args.tasks or present if task in benchmark.TASKS]:
                benchmark.read_tasks(Path(folder), tasks)
                chosen[name] = tasks
    for task in args.tasks or []:
        if not any(task in tasks for tasks in chosen.values()):
            raise InputError(f"--tasks {task}: pass --glue or --superglue with its folder")
    return chosen


def run_stage(main: Callable[[list[str]], None], out: Path, **flags: Any) -> dict[str, Any]:
    """Run a script, or let it find its run finished, and return its results."""
    say(f"\n== {out}")
    argv = ["--out", str(out)]
    for name, value in flags.items():
        if value is not None:
            values = value if isinstance(value, list) else [value]
            argv += ["--" + name.replace("_", "-"), *map(str, values)]
    with contextlib.redirect_stdout(io.StringIO()):  # the table at the end has it all
        main(argv)
    return eval.read_json(out / "results.json")


def run_stages(
    args: argparse.Namespace, tasks: dict[str, list[str]]
) -> dict[str, list[dict[str, Any]]]:
    """For the base model and each method, a record of every stage's results for each seed."""

    def given(names: Sequence[str]) -> dict[str, Any]:
        return {name: getattr(args, name) for name in names}

    records: dict[str, list[dict[str, Any]]] = {name: [] for name in ["base", *args.methods]}
    for seed in args.seeds:
        for name, seeds in records.items():
            folder, model = Path(args.out, name, f"seed-{seed}"), args.model
            seeds.append(record := {"seed": seed})
            if name in METHODS:
                flags = given([*TRAINING_FLAGS, "lr", *METHOD_FLAGS.get(name, [])])
                stage = run_stage(METHODS[name], folder / "train", model=model, seed=seed, **flags)
                records["base"][-1]["held_out"] = stage["before"]
                record["held_out"], model = stage["after"], folder / "train/model"
            for suite, names in tasks.items():
                flags = given(BENCHMARK_FLAGS) | {"epochs": args.task_epochs, "lr": args.task_lr}
                flags |= {"model": model, "data": getattr(args, suite), "tasks": names}
                record[suite] = run_stage(
                    BENCHMARKS[suite].main, folder / suite, seed=seed, **flags
                )
            if data := args.memory_colors:  # no seed changes the base model's score
                out = (folder.parent if name == "base" else folder) / "memory_colors"
                record["memory_colors"] = run_stage(memory_colors.main, out, model=model, data=data)
    return records


def tabulate(
    records: dict[str, list[dict[str, Any]]],
) -> tuple[dict[str, Column], dict[str, float], set[tuple[str, str]]]:
    """The table's columns, each one's majority baseline, and the cells of constant predictors."""
    columns: dict[str, Column] = {}
    majority, constant = {}, set()
    for model, seeds in records.items():
        for record in seeds:
            values = {TITLES[name]: loss for name, loss in record["held_out"].items()}
            if colors := record.get("memory_colors"):
                values["Memory Colors"], majority["Memory Colors"] = (
                    colors["mean"],
                    colors["majority"],
                )
            for name in filter(record.get, BENCHMARKS):
                title, results = TITLES[name], record[name]
                for task, scores in results["scores"].items():
                    values[f"{title} {task}"] = fmean(scores.values())
                    majority[f"{title} {task}"] = fmean(results["majority"][task].values())
                values[f"{title} overall"] = results["overall"]
                constant |= {(model, f"{title} {task}") for task in results["constant"]}
            for heading, value in values.items():
                columns.setdefault(heading, {}).setdefault(model, []).append(value)
    return columns, majority, constant


def markdown(records: dict[str, list[dict[str, Any]]], title: str) -> str:
    columns, majority, constant = tabulate(records)

    def cell(model: str, heading: str) -> str:
        values, digits = columns[heading][model], 3 if heading.endswith("loss") else 1
        text = f"{fmean(values):.{digits}f}"
        text += f" ± {stdev(values):.{digits}f}" if len(values) > 1 else ""
        change = fmean(values) - fmean(columns[heading]["base"])
        text += f" ({change:+.{digits}f})" if model != "base" else ""
        return text + " †" * ((model, heading) in constant)

    rows = [["model", *columns], ["---"] * (len(columns) + 1)]
    rows += [[model, *(cell(model, heading) for heading in columns)] for model in records]
    if majority:
        rows.append(["majority", *(f"{majority[h]:.1f}" if h in majority else "" for h in columns)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
    notes = [
        "A task's score is the mean of its metrics on the development set.",
        "In brackets is the change from the base model; ± is the standard deviation over seeds.",
        "† marks a constant predictor, on any seed.",
    ]
    return "\n".join([f"# {title}", "", table, "", *notes, ""])


def draw(columns: dict[str, Column], title: str, path: Path) -> None:
    """A panel per column: a dot for each model and seed, and a line at the base model's mean."""
    from matplotlib.figure import Figure

    models = list(next(iter(columns.values())))
    width = min(len(columns), 3 if len(columns) < 10 else 5)
    height = -(-len(columns) // width)
    size = (max(6, 1.5 + 2.8 * width), 0.5 + (1 + 0.3 * len(models)) * height)
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(height, width, sharey=True, squeeze=False).flatten()
    for axes, (heading, column) in zip(panels, columns.items(), strict=False):
        axes.axvline(fmean(column["base"]), color="grey", linestyle=":")
        for y, (model, values) in enumerate(column.items()):
            colour = f"C{list(METHODS).index(model)}" if model in METHODS else "black"
            axes.plot(values, [y] * len(values), "o", color=colour)
        axes.set_yticks(range(len(models)), models)
        better = "lower" if heading.endswith("loss") else "higher"
        axes.set(title=heading, xlabel=f"{better} is better", ylim=(len(models) - 0.5, -0.5))
        axes.margins(x=0.15)
    for axes in panels[len(columns) :]:
        axes.set_axis_off()
    figure.suptitle(title)
    figure.savefig(path, format="png", dpi=120)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    needs_general = bool({"mlm_rehearsal", "mlm_ewc", "mlm_ilora"} & set(args.methods))
    corpora = corpus.read_corpora(args, needs_general)
    digests = {f"--{name}": corpora.pop(name).digest for name in list(corpora)}
    encoder.load_tokenizer(args, args.max_tokens)
    if args.memory_colors:
        memory_colors.read_questions(Path(args.memory_colors))
    made_up_tasks = not (args.captions or args.glue or args.superglue)
    with tempfile.TemporaryDirectory() as scratch:  # every process writes its own copy
        located = argparse.Namespace(**vars(args))
        if made_up_tasks:
            say("Tasks: generated, in GLUE's layout. Pass --glue DIR for the real ones.")
            for name, text in demo.glue_files().items():
                Path(scratch, name).parent.mkdir(exist_ok=True)
                Path(scratch, name).write_text(text, encoding="utf-8")
            located.glue = scratch
            vars(located).update({k: v for k, v in DEMO.items() if getattr(args, k) is None})
        tasks = chosen_tasks(located)
        own_flags = {
            flag for flags in METHOD_FLAGS.values() for flag in flags
        }  # stages guard these
        run = eval.open_folder(args, digests, free=own_flags | {"methods", "tasks", "seeds"})
        eval.write_json(run.folder / "config.json", run.config)
        records = run_stages(located, tasks)

    title = f"{Path(args.model).name} before and after caption training"
    title += (
        ""
        if args.captions
        else " (generated text and tasks)"
        if made_up_tasks
        else " (generated text)"
    )
    columns, table = tabulate(records)[0], markdown(records, title)
    eval.write_text(run.folder / "results.md", table)
    eval.write_whole(run.folder / "results.png", partial(draw, columns, title))
    summary = {"generated_data": not args.captions, "seeds": args.seeds, "table": columns}
    eval.finish_with(run, summary | {"models": records})
    eval.release(run)
    eval.show("", table, f"Files in {run.folder}: results.md, results.json, results.png")


if __name__ == "__main__":
    eval.launch(main)
