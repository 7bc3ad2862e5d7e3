"""Blend the weights that a run had after two successive tasks, and score each blend.

    torchrun analysis/connectivity.py runs/seq runs/er --out figures

A blend is (1 − λ)·θ_old + λ·θ_new, for λ from 0 to 1, where θ_old and θ_new are the weights before
and after a task. If the loss stays low all along this path, an average of the weights may serve
both tasks. That is called mode connectivity, and it is the idea behind I-LoRA (its paper's Figure
1).

The results show the mean score on the earlier tasks (Acc-Pre), the score on the new task (Acc-Cur),
the mean over all of those tasks (Acc-All), and the loss. See docs/benchmarks.md.
"""

import argparse
import json
import math
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from matplotlib.figure import Figure
from safetensors import safe_open
from safetensors.torch import save_file

import causal_lm
import data_prep
import eval
from analysis.common import runs, style
from analysis.common.runs import Weights
from data_prep import InputError, Task, bounded, say
from ilora_core.cli import loading
from ilora_core.data.overlap import without_scored
from ilora_core.data.tasks import sample_rows
from ilora_core.model.plain import adapter_settings
from ilora_core.run.config import Finished
from ilora_core.run.report import drawable

SPACES = {"factor": "A and B mixed apart", "product": "the product B·A mixed"}


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    add = parser.add_argument
    about = "the folders of finished runs on the same data"
    add("runs", nargs="+", type=Path, metavar="RUN", help=about)
    about = "the data of a run that has no data/ folder, if it has moved (default: its place)"
    add("--data", nargs="+", metavar="PATH", help=about)
    about = "the number of blends to score on each path, including both ends"
    add("--points", type=bounded(int, 2), default=11, help=about)
    about = (
        "how to blend LoRA's change B·A: factor blends A and B separately, as the paper does, and "
        "product blends the products B·A"
    )
    add("--space", choices=SPACES, default="factor", help=about)
    about = "also save the blend with the best validation score on each path"
    add("--save-best", action="store_true", help=about)
    runs.add_flags(parser)
    return parser.parse_args(argv)


def interpolate(start: Weights, end: Weights, share: float, space: str) -> Weights:
    """Blend two learners' weights, with `share` as λ (the paper's Eq. 2).

    A blend of two products B·A is itself a product, of twice the rank: [(1 − λ)·B₀, λ·B₁]·[A₀; A₁].
    """
    mixed = {}
    for name, old in start.items():
        if space == "product" and (".lora_A." in name or name.endswith("lora_embedding_A")):
            mixed[name] = torch.cat([old, end[name]])
        elif space == "product" and (".lora_B." in name or name.endswith("lora_embedding_B")):
            mixed[name] = torch.cat([(1 - share) * old, share * end[name]], dim=1)
        else:  # an integer, such as the number of prompts to use, is a setting and is not blended
            mixed[name] = old.lerp(end[name], share) if old.is_floating_point() else old
    return mixed


def save_point(like: Path, weights: Weights, space: str, folder: Path) -> None:
    """Save blended weights in the same form as the saved learner `like`."""
    folder.mkdir()
    for path in filter(Path.is_file, like.iterdir()):
        if path.suffix == ".safetensors":
            part = {name: weights[name].contiguous() for name in shapes(path)}
            save_file(part, folder / path.name, {"format": "pt"})
        else:
            shutil.copyfile(path, folder / path.name)
    path = folder / "adapter_config.json"
    if space == "product" and path.exists():
        config = json.loads(path.read_text(encoding="utf-8"))
        growth = math.sqrt(2) if config["use_rslora"] else 2  # alpha keeps the update's scale
        for key, pattern, factor in [("r", "rank", 2), ("lora_alpha", "alpha", growth)]:
            config[key] *= factor
            layers = config[f"{pattern}_pattern"]
            layers.update({name: factor * value for name, value in layers.items()})
        path.write_text(json.dumps(config, indent=2), encoding="utf-8")


def shapes(path: Path) -> dict[str, list[int]]:
    with loading(str(path), "restore the file"), safe_open(path, "pt") as file:
        names = file.keys()
        return {name: file.get_slice(name).get_shape() for name in names}


def check_has_paths(run: Finished, space: str) -> None:
    if len(run.learners) < 2:
        raise InputError(f"{run.folder} has no two learners to join; give a run of several stages")
    runs.require_learners(run.learners)
    first, *later = ([*map(shapes, sorted(f.glob("*.safetensors")))] for f in run.learners)
    if any(other != first for other in later) or (run.learners[0] / "tasks").is_dir():
        raise InputError(
            f"{run.folder}: the learner of {run.flags['method']} grows with each task, so no line "
            "joins two of them; leave this run out"
        )
    if (run.learners[0] / "lora").is_dir():
        raise InputError(f"{run.folder} has a LoRA beside its prompts; give a run with only one")
    if space == "product" and (run.learners[0] / "adapter_config.json").exists():
        settings = adapter_settings(run.learners[0])
        if settings.get("use_dora") or settings.get("kasa_config") is not None:
            cause = "the update of DoRA or KaSA is no product B·A"
            raise InputError(f"{run.folder}: {cause}; pass --space factor")
        if settings.get("target_parameters"):
            cause = "it has LoRA on experts' weights, whose pairs are stacked in one matrix"
            raise InputError(f"{run.folder}: {cause}; pass --space factor")


def validation_tasks(args: argparse.Namespace, tasks: list[Task]) -> list[Task]:
    """Copy the tasks, and replace each `test` with the examples that λ is chosen on.

    None of them is a test example. A task with no eval file has to use its training examples.
    """
    if args.split == "eval":
        return tasks
    chosen = []
    for task in tasks:
        seed = (args.data_seed, task.name, "test")
        examples = sample_rows(task.held_out.get("eval", []), args.max_test, seed)
        examples = without_scored(examples, task.test)
        if not examples:
            say(f"{task.name} has no eval examples, so λ is chosen on a sample of its train file")
            examples = data_prep.draw(task.train, len(task.test), (args.data_seed, task.name))
        chosen.append(replace(task, test=examples))
    return chosen


def barrier(shares: Sequence[float], losses: Sequence[float]) -> float:
    """Return how far the loss rises above the straight line between its two ends."""
    line = [(1 - share) * losses[0] + share * losses[-1] for share in shares]
    return max(loss - level for loss, level in zip(losses, line, strict=True))


def summarize(shares: list[float], points: list[dict[str, list[float]]]) -> dict[str, Any]:
    path = {key: [point[key] for point in points] for key in points[0]}
    loss, validation = ([*map(fmean, path[key])] for key in ("losses", "validation_scores"))
    # Small sets often give equal scores. A tie goes to the blend that is nearest the new learner.
    best = max(range(len(shares)), key=lambda i: (round(validation[i], 9), i))
    return {
        "lambda": shares,
        "acc_pre": [fmean(scores[:-1]) for scores in path["scores"]],
        "acc_cur": [scores[-1] for scores in path["scores"]],
        "acc_all": [fmean(scores) for scores in path["scores"]],
        "loss": loss,
        "barrier": barrier(shares, loss),
        "best_lambda": shares[best],
        **path,
    }


def walk(
    run: Finished, number: int, given: argparse.Namespace, output: runs.Output
) -> list[dict[str, Any]]:
    """Score the path between each two successive learners of one run."""
    args, space = runs.flags_of(run, given), given.space
    tokenizer, tasks = causal_lm.load_tokenizer(args, run.learners[0]), runs.tasks_of(run, args)
    validation = data_prep.tokenize(validation_tasks(args, tasks), tokenizer, args)
    tasks = data_prep.tokenize(tasks, tokenizer, args)
    with tempfile.TemporaryDirectory() as scratch:  # a learner of the shape that all points have
        like = run.learners[0]
        if space == "product" and (like / "adapter_config.json").exists():
            first, like = runs.read_weights(like), Path(scratch, "point")
            save_point(run.learners[0], interpolate(first, first, 0, space), space, like)
        learner = causal_lm.load_saved_learner(args, tasks + validation, like)
    predict = learner.predictor(tokenizer, args)

    def measure(start: Weights, end: Weights, share: float, seen: int) -> dict[str, list[float]]:
        runs.set_weights(learner, interpolate(start, end, share, space))
        scores = [eval.task_score(task, predict) for task in tasks[:seen]]
        held = (eval.task_score(task, predict) for task in validation[:seen])
        return {
            "scores": scores,
            "losses": [predict.loss(task.test) for task in tasks[:seen]],
            "validation_scores": scores if args.split == "eval" else list(held),
        }

    paths, shares = [], [i / (given.points - 1) for i in range(given.points)]
    for t in range(1, len(tasks)):
        start, end = (runs.weights_for(learner, path) for path in run.learners[t - 1 : t + 1])
        label = f"{run.label}: {tasks[t - 1].name} to {tasks[t].name}"
        points = [
            output.part(f"{number}-{t}-{share}", partial(measure, start, end, share, t + 1))
            for share in eval.progress(label, len(shares), shares, unit="point")
        ]
        paths.append({"from": tasks[t - 1].name, "to": tasks[t].name, **summarize(shares, points)})
        if given.save_best:
            saved = f"connectivity-best/{number}-{run.flags['method']}/{run.learners[t].name}"
            best = interpolate(start, end, paths[-1]["best_lambda"], space)
            eval.write_once(given.out / saved, partial(save_point, run.learners[t], best, space))
            paths[-1]["saved"] = saved
    return paths


def draw(results: dict[str, Any]) -> Figure:
    rows = {"acc_pre": "Acc-Pre", "acc_cur": "Acc-Cur", "acc_all": "Acc-All"}
    rows["loss"] = "loss, all tasks (nats per token)"
    names = style.task_names(results["tasks"])
    figure = style.figure(max(5.5, 0.7 + 2.9 * (len(names) - 1)), 9.4)
    panels = figure.subplots(len(rows), len(names) - 1, sharex=True, squeeze=False)
    looks = style.looks([run["method"] for run in results["runs"]])
    for n, (run, look) in enumerate(zip(results["runs"], looks, strict=True), 1):
        for column, path in zip(panels.T, run["paths"], strict=True):
            for axes, key in zip(column, rows, strict=True):
                label = drawable(run["label"], f"run {n}")
                axes.plot(path["lambda"], path[key], label=label, markersize=5, **look)
            score = path["acc_all"][path["lambda"].index(path["best_lambda"])]
            column[2].plot(path["best_lambda"], score, "o", ms=13, mfc="none", mec=look["color"])
    for t, column in enumerate(panels.T):
        column[0].set_title(f"{names[t]} → {names[t + 1]}", fontsize=10)
        column[-1].set_xlabel("λ")
    for axes, label in zip(panels[:, 0], rows.values(), strict=True):
        axes.set_ylabel(label)
    mixed = SPACES[results["space"]] if results["has_lora"] else "all weights mixed"
    figure.suptitle(f"Linear paths, {mixed}\nA ring marks the chosen λ", fontsize=11)
    lines, labels = panels[0, 0].get_legend_handles_labels()
    figure.legend(lines, labels, loc="outside lower center", ncols=len(names), frameon=False)
    return figure


def table(results: dict[str, Any]) -> str:
    rows = [["run", "path", "Acc-All at 0", "at 1", "best λ", "at best", "loss barrier"]]
    for run in results["runs"]:
        for path in run["paths"]:
            best, scores = path["best_lambda"], [f"{score:.1f}" for score in path["acc_all"]]
            at_best = scores[path["lambda"].index(best)]
            figures = [scores[0], scores[-1], f"{best:.3g}", at_best, f"{path['barrier']:.3f}"]
            rows.append([run["label"], f"{path['from']} to {path['to']}", *figures])
    return style.markdown(rows)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    finished = runs.read_runs(args.runs)
    runs.require_same_data(finished)
    for run in finished:
        check_has_paths(run, args.space)
        runs.flags_of(run, args)
    output = runs.Output("connectivity", args, finished)
    if not output.results:
        results = {
            "tasks": finished[0].results["tasks"],
            "space": args.space,
            "has_lora": any((run.learners[0] / "adapter_config.json").exists() for run in finished),
            "runs": [
                {"run": str(run.folder), "label": run.label, "method": run.flags["method"]}
                | {"paths": walk(run, number, args, output)}
                for number, run in enumerate(finished, 1)
            ],
        }
        output.finish(results, draw(results))
    output.report(table(output.results), "", *map(runs.described, finished))


if __name__ == "__main__":
    eval.launch(main, runs.RESUMES)
