"""What a finished run reports: its scores and pictures, and what to do next."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict, cast

from ilora_core.cli import show, table_lines
from ilora_core.run.folder import Run, last_learner, release
from ilora_core.run.storage import write_atomically
from ilora_core.run.verdict import some_answers

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage

Scores = list[float | None]


class Results(TypedDict):
    """A continual-learning run's results.json. R and each measure have an entry a stage."""

    format: int
    method: str
    generated_data: bool
    split: str
    tasks: list[str]
    metrics: list[str]
    training_scores: list[str]  # the tasks whose scored rows were trained on
    stages: list[str]
    zero_shot: Scores
    R: list[Scores]
    acc: Scores
    bwt: Scores
    fwt: Scores
    forgetting: Scores
    # The next two are by task, and their lists start with the model before training.
    losses: NotRequired[dict[str, dict[str, Any]]]  # on documents: "kind" and "by_stage"
    answer_formats: NotRequired[dict[str, dict[str, Any]]]  # "commonest" and "valid_by_stage"
    buffer: NotRequired[int]  # the examples in the replay buffer, during the last task
    system: NotRequired[str]  # the data's system prompt
    verdict: NotRequired[list[str]]
    lost_much: NotRequired[bool]


MEASURES = {"acc": "Acc", "bwt": "BWT", "fwt": "FWT", "forgetting": "Forgetting"}


def _labelled_rows(results: Mapping[str, Any]) -> list[tuple[str, Scores]]:
    trained = zip([f"after {stage}" for stage in results["stages"]], results["R"], strict=False)
    return [("zero-shot", results["zero_shot"]), *trained]


def metric_labels(results: Mapping[str, Any]) -> list[str]:
    labels = []
    for task, metric in zip(results["tasks"], results["metrics"], strict=True):
        if task in results.get("training_scores", []):
            metric = "training loss" if metric == "loss" else f"{metric}, training score"
        labels.append(metric)
    return labels


def score_table(results: Mapping[str, Any]) -> tuple[list[list[str]], list[str]]:
    """The score matrix as rows of text, and the notes that explain it."""
    tasks, formats = results["tasks"], results.get("answer_formats", {})
    commonest = [formats.get(task, {}).get("commonest") for task in tasks]

    def cell(value: float | None, guessing: float | None = None) -> str:
        if value is None:
            return "-"
        return f"{value:.1f}" + ("*" if guessing and value < guessing - 1e-6 else "")

    table = [["", *tasks], ["", *metric_labels(results)]]
    table += [[label, *map(cell, row, commonest)] for label, row in _labelled_rows(results)]
    notes = []
    if any(text.endswith("*") for row in table[2:] for text in row[1:]):
        notes.append("A score with a star is below that of always giving the commonest answer.")
    if formats:
        valid = [formats[task]["valid_by_stage"][-1] if task in formats else None for task in tasks]
        table.append(["commonest answer", *map(cell, commonest)])
        table.append(["% valid at the end", *map(cell, valid)])
        notes.append("A valid answer is any of the task's labels, whether right or wrong.")
    for task, loss in results.get("losses", {}).items():
        values = ", ".join("-" if value is None else f"{value:.2f}" for value in loss["by_stage"])
        notes.append(
            f"The {loss['kind']} on {task}, before training and after each stage: {values}"
        )
    return table, notes


def _headline(results: Mapping[str, Any]) -> tuple[str, str]:
    data = f"{results['split']} split"
    if results["generated_data"]:
        data = f"generated demo stream, {data}"
    figures = {label: results[name][-1] for name, label in MEASURES.items()}
    summary = "   ".join(f"{k} {v:.1f}" for k, v in figures.items() if v is not None)
    return f"{results['method']} ({data})", summary


def print_results(run: Run) -> Results:
    release(run)
    table, notes = score_table(run.results)
    title, summary = _headline(run.results)
    names = [f"{p.name}/" if p.is_dir() else p.name for p in sorted(run.folder.glob("[!.]*"))]
    files = f"Files in {run.folder}: {', '.join(names)}"
    show("", title, "", *table_lines(table), *notes, "", summary, files)
    if "verdict" in run.results:
        show("", *run.results["verdict"], *some_answers(run.folder, run.config, run.results), "")
    for command in _next_commands(run.folder, run.results.get("lost_much", False)):
        show(command)
    return cast(Results, run.results)


def _next_commands(folder: Path, lost_much: bool) -> list[str]:
    """How to check and export a run whose learner is one LoRA adapter or one whole model."""
    learner = last_learner(folder)
    if learner is None or (learner / "tasks").exists():  # which holds a learner a task
        return []
    adapter = learner / "adapter_config.json"
    is_lora = adapter.exists() and b'"LORA"' in adapter.read_bytes()
    if not is_lora and not (learner / "config.json").exists():
        return []

    def command(script: str, suffix: str = "") -> str:
        path = Path(__file__).resolve().parents[2] / script
        words = ["ilora", script]  # where the project is installed, and is no checkout
        if path.exists():
            words = ["python", os.path.relpath(path) if Path.cwd() in path.parents else str(path)]
        out = ["--out", f"{folder if folder.name else folder.resolve()}-{suffix}"] if suffix else []
        return shlex.join([*words, str(folder), *out])

    commands = [
        f"Talk to it:             {command('analysis/chat.py')}",
        f"Check what it forgot:   {command('analysis/forgetting.py', 'check')}",
    ]
    if not lost_much:
        commands.append(f"Export it as one model: {command('export.py', 'model')}")
    return commands


def drawable(name: str, fallback: str) -> str:
    """A name as matplotlib's text, or the fallback where the font would draw empty boxes."""
    from matplotlib.font_manager import FontProperties, findfont, get_font

    glyphs = get_font(findfont(FontProperties())).get_charmap()
    return name.replace("$", r"\$") if all(ord(c) in glyphs for c in name) else fallback


def draw_scores(axes: Axes, results: Mapping[str, Any]) -> AxesImage:
    """Draw a score matrix, and return its image for a colour bar."""
    shown = {n: drawable(n, f"task {k}") for k, n in enumerate(results["tasks"], 1)}
    stages = [shown.get(stage, stage) for stage in results["stages"]]
    labels, rows = zip(*_labelled_rows({**results, "stages": stages}), strict=True)
    columns = [f"{n} ({m})" for n, m in zip(shown.values(), metric_labels(results), strict=True)]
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


def draw_losses(axes: Axes, log: Sequence[Mapping[str, Any]]) -> None:
    """Draw each task's training loss, and its validation loss where that was taken."""
    by_task = itertools.groupby(enumerate(log, 1), lambda pair: pair[1]["task"])
    for k, (task, group) in enumerate(by_task):
        lines, colour = dict(group), f"C{k % 10}"
        losses = [line["loss"] for line in lines.values()]
        marker = "." if len(lines) == 1 else ""
        axes.plot(list(lines), losses, color=colour, alpha=0.7, linewidth=1, marker=marker)
        held = {
            n: line["validation_loss"] for n, line in lines.items() if "validation_loss" in line
        }
        axes.plot(list(held), list(held.values()), "o--", color=colour, markersize=4)
        above = axes.get_xaxis_transform()
        name = drawable(task, f"task {k + 1}")[:18]
        axes.text(min(lines), 1.02, name, color=colour, rotation=30, transform=above, fontsize=9)
    axes.plot([], [], color="grey", linewidth=1, label="training")
    if any("validation_loss" in line for line in log):
        axes.plot([], [], "o--", color="grey", markersize=4, label="validation")
    axes.legend(loc="upper right")
    axes.locator_params("x", integer=True)
    axes.set(xlabel="step", ylabel="loss per answer token", ylim=(0, None))


def read_log(folder: Path) -> list[dict[str, Any]]:
    log = []
    path = folder / "log.jsonl"
    for text in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):  # a damaged line is not worth the run's results
            log.append(json.loads(text))
    return [line for line in log if "loss" in line]


def write_pictures(folder: Path, results: Mapping[str, Any]) -> None:
    from matplotlib.figure import Figure

    size = (max(7, 3.5 + 0.8 * len(results["tasks"])), 2.9 + 0.5 * len(results["stages"]))
    heatmap = Figure(figsize=size, layout="constrained")
    axes = heatmap.subplots()
    heatmap.colorbar(draw_scores(axes, results), label="score")
    axes.set_title("\n".join(_headline(results)))
    write_atomically(
        folder / "heatmap.png", lambda png: heatmap.savefig(png, format="png", dpi=130)
    )

    if log := read_log(folder):
        curves = Figure(figsize=(size[0] + 1, 4.2))
        draw_losses(curves.add_axes((0.09, 0.12, 0.84, 0.68)), log)
        write_atomically(
            folder / "loss.png", lambda png: curves.savefig(png, format="png", dpi=110)
        )
