"""Measure how far one task moves I-LoRA's weights and hidden states, for several values of β.

    for beta in 0 0.25 0.9 0.99; do torchrun ilora.py --beta $beta --out runs/beta-$beta; done
    torchrun analysis/geometry.py runs/beta-* --out figures

I-LoRA trains a fast learner, and keeps a moving average of it, the slow learner. The higher β is,
the slower that one moves. The script compares each learner before and after a task, by the distance
between its weights and by the similarity of its embeddings. An embedding is the last hidden state
at a token of the previous task. The similarity is centred kernel alignment (CKA), where 1 means
alike.

It also draws a landscape: how much the embeddings change as the weights move towards either
learner. This is Figure 4 of the I-LoRA paper. See docs/benchmarks.md.
"""

import argparse
import math
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import Tensor

import causal_lm
import data_prep
import eval
from analysis.common import runs, style
from analysis.common.runs import Weights
from data_prep import InputError, bounded
from ilora_core.run.config import Finished
from ilora_core.run.report import drawable

LEARNERS = {"fast": r"fast learner, $\theta^w$", "slow": r"slow learner, $\theta^l$"}


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    add = parser.add_argument
    about = "the folders of finished runs of ilora.py on the same data"
    add("runs", nargs="+", type=Path, metavar="RUN", help=about)
    about = "the data of a run that has no data/ folder, if it has moved (default: its place)"
    add("--data", nargs="+", metavar="PATH", help=about)
    about = "compare the learners before and after this task, where the first task is 1"
    add("--stage", type=bounded(int, 2), default=2, help=about)
    about = "the number of the previous task's examples to take embeddings from"
    add("--examples", type=bounded(int, 1), default=16, help=about)
    about = "the number of points along each side of a landscape's grid"
    add("--points", type=bounded(int, 2), default=7, help=about)
    runs.add_flags(parser)
    return parser.parse_args(argv)


def weight_distance(before: Weights, after: Weights) -> float:
    """Return the Euclidean distance between two sets of weights (the paper's Eq. 7 and 8)."""
    changes = (causal_lm.in_float64(after[name] - before[name]) for name in before)
    return sum(change.square().sum().item() for change in changes) ** 0.5


def moments(x: Tensor, y: Tensor) -> Tensor:
    """Return Zᵀ·Z for Z = [1, x, y]. CKA needs only its sum over the batches."""
    z = causal_lm.in_float64(torch.cat([x.new_ones(len(x), 1), x, y], dim=1))
    return z.T @ z


def linear_cka(summed: Tensor) -> float:
    """Compute CKA from summed `moments`, for embeddings X and Y of the same width.

    It is ‖XᵀY‖² / (‖XᵀX‖·‖YᵀY‖) once X and Y are centred (Kornblith et al., 2019).
    """
    count, sums = summed[0, 0], summed[0, 1:]
    centred = summed[1:, 1:] - torch.outer(sums, sums) / count
    (xx, xy), (_, yy) = (half.chunk(2, dim=1) for half in centred.chunk(2))
    return float(xy.norm() ** 2 / (xx.norm() * yy.norm()))


def in_plane(origin: Weights, fast: Weights, slow: Weights, a: float, b: float) -> Weights:
    return {n: w + a * (fast[n] - w) + b * (slow[n] - w) for n, w in origin.items()}


@torch.no_grad()
def measure(
    run: Finished, number: int, given: argparse.Namespace, output: runs.Output
) -> dict[str, Any]:
    args, folders = runs.flags_of(run, given), run.learners[given.stage - 2 : given.stage]
    task = runs.tasks_of(run, args)[given.stage - 2]
    (task,) = data_prep.tokenize([task], causal_lm.load_tokenizer(args, folders[0]), args)
    learner = causal_lm.load_saved_learner(args, [task], folders[0])
    examples = data_prep.draw(task.test, given.examples, (args.data_seed, "embed"))
    batches = causal_lm.micro_batches(examples, causal_lm.micro_batch_tokens(learner.model, args))
    before, after = ({n: runs.read_weights(folder / n) for n in LEARNERS} for folder in folders)

    def embedded(weights: Weights) -> list[Tensor]:
        runs.set_weights(learner, weights)
        return [causal_lm.hidden_states(learner.model, batch).cpu() for batch in batches]

    def similarity(name: str) -> float:
        pairs = zip(embedded(before[name]), embedded(after[name]), strict=True)
        sums = [moments(x, y) for x, y in pairs]
        width = max(eval.gather(len(sums[0]) if sums else 0))  # a process may have no example
        summed = sum(sums, torch.zeros(width, width, dtype=torch.float64))
        dist.all_reduce(summed)
        return linear_cka(summed)

    def change(a: float, b: float) -> float:
        moved = embedded(in_plane(before["slow"], after["fast"], after["slow"], a, b))
        pairs = zip(moved, origin, strict=True)
        total = sum((new - old).square().mean(-1).sum().item() for new, old in pairs)
        return sum(eval.gather(total)) / data_prep.token_count(examples)

    origin, side = embedded(before["slow"]), np.linspace(-0.25, 1.25, given.points).tolist()
    grid = eval.progress(run.label, len(side) ** 2, product(side, side), unit="point")
    changes = [output.part(f"{number}-{a}-{b}", partial(change, a, b)) for b, a in grid]
    return {
        "run": str(run.folder),
        "label": run.label,
        "beta": args.beta,
        "weight_distance": {n: weight_distance(before[n], after[n]) for n in LEARNERS},
        "cka": {n: output.part(f"{number}-cka-{n}", partial(similarity, n)) for n in LEARNERS},
        "landscape": {"axis": side, "change": np.reshape(changes, (len(side), -1)).tolist()},
    }


def draw(results: dict[str, Any]) -> Figure:
    measured, (old, new) = results["runs"], style.task_names(results["tasks"])[-2:]
    columns = min(len(measured), 4)
    rows = math.ceil(len(measured) / columns)
    figure = style.figure(max(8, 1.5 + 2.7 * columns), 3.6 + 2.9 * rows)
    grid = figure.add_gridspec(2, height_ratios=[3.2, 2.9 * rows])
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    figure.suptitle(f"Learning {new}; embeddings are of {old}")

    betas = sorted({run["beta"] for run in measured})  # drawn evenly, as they crowd near 1
    labels = {"weight_distance": "weight distance", "cka": "CKA, before and after"}
    for axes, (key, label) in zip(top.subplots(1, 2), labels.items(), strict=True):
        for name, look in zip(LEARNERS, style.looks(["ilora"] * 2), strict=True):
            values = [[run[key][name] for run in measured if run["beta"] == b] for b in betas]
            axes.plot([np.mean(seeds) for seeds in values], label=LEARNERS[name], **look)
        axes.set_xticks(range(len(betas)), [f"{beta:g}" for beta in betas])
        axes.set(xlabel="β", ylabel=label)
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.legend(frameon=False)

    panels = bottom.subplots(rows, columns, squeeze=False, sharex=True, sharey=True).flatten()
    highest = max(np.max(run["landscape"]["change"]) for run in measured) ** 0.5 or 1
    for axes, run in zip(panels, measured, strict=False):
        side, change = run["landscape"]["axis"], np.sqrt(run["landscape"]["change"])
        levels = np.linspace(0, highest, 13)
        filled = axes.contourf(side, side, change, levels, cmap="cividis")
        axes.contour(filled, colors="white", linewidths=0.4)
        marks = {"before": (0, 0, "s"), r"$\theta^w$": (1, 0, "o"), r"$\theta^l$": (0, 1, "^")}
        for name, (a, b, marker) in marks.items():
            axes.plot(a, b, marker, color="white", markeredgecolor="black")
            box = {"facecolor": "white", "edgecolor": "none", "pad": 1, "alpha": 0.85}
            axes.annotate(name, (a, b), (5, 7), textcoords="offset points", bbox=box)
        title = run["label"].removeprefix("ilora").strip().replace("beta=", "β = ")
        axes.set(title=drawable(title, "") or f"β = {run['beta']:g}")
        axes.set(xlabel=r"towards $\theta^w$", ylabel=r"towards $\theta^l$")
        axes.label_outer()
    for axes in panels[len(measured) :]:
        axes.set_axis_off()
    bottom.colorbar(filled, ax=panels, label="embedding change (RMS)", format="%.2g")
    return figure


def table(results: dict[str, Any]) -> str:
    rows = [["run", "β", "distance, fast", "distance, slow", "CKA, fast", "CKA, slow"]]
    for run in results["runs"]:
        values = [*run["weight_distance"].values(), *run["cka"].values()]
        rows.append([run["run"], f"{run['beta']:g}", *(f"{value:.4f}" for value in values)])
    return style.markdown(rows)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    finished = runs.read_runs(args.runs)
    runs.require_same_data(finished)
    for run in finished:
        if "beta" not in run.flags or not any(run.folder.glob("adapters/*/slow")):
            fix = "give runs of ilora.py, where --beta 0 stands for plain replay"
            raise InputError(f"{run.folder} has no fast and slow learner; {fix}")
        if args.stage > len(run.learners):
            fix = "lower it, or train on more tasks"
            raise InputError(f"--stage {args.stage}: {run.folder} ends before that task; {fix}")
        pair = run.learners[args.stage - 2 : args.stage]
        runs.require_learners([folder / name for folder in pair for name in LEARNERS])
        runs.flags_of(run, args)
    finished.sort(key=lambda run: run.flags["beta"])
    output = runs.Output("geometry", args, finished)
    if not output.results:
        results = {
            "tasks": finished[0].results["tasks"][: args.stage],
            "runs": [measure(run, n, args, output) for n, run in enumerate(finished, 1)],
        }
        output.finish(results, draw(results))
    output.report(table(output.results), "", *map(runs.described, finished))


if __name__ == "__main__":
    eval.launch(main, runs.RESUMES)
