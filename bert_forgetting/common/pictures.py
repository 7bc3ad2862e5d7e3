"""Draw a study's pictures. They need only its results.json, so they can be drawn again later."""

from pathlib import Path
from statistics import fmean

from matplotlib.artist import Artist
from matplotlib.figure import Figure

from bert_forgetting.common.comparison import Comparison
from bert_forgetting.common.tables import LEARNED, LOST, TITLES, Column

_COLOURS = {
    "base": "black",
    "mlm": "C3",
    "mlm_rehearsal": "C0",
    "mlm_ewc": "C2",
    "mlm_adapters": "C1",
    "mlm_ilora": "C4",
    "mlm_averaging": "C9",
    "control": "C7",
}


def _better(name: str) -> str:
    return "lower is better" if name.endswith("loss") else "higher is better"


def _save(figure: Figure, title: str, path: Path) -> None:
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, format="png", dpi=120)


def _add_legend(figure: Figure) -> None:
    lines: dict[str, Artist] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        lines |= dict(zip(labels, handles, strict=True))
    columns = min(len(lines), int(figure.get_figwidth() / 1.7))
    handles = list(lines.values())
    figure.legend(handles=handles, loc="outside lower center", ncols=columns, frameon=False)


def draw(columns: dict[str, Column], title: str, path: Path) -> None:
    """Draw a panel for each score, with a dot for each model and seed, and a line at the base."""
    models = list(next(iter(columns.values())))
    width = min(len(columns), 3 if len(columns) < 10 else 5)
    height = -(-len(columns) // width)
    size = (max(6, 1.5 + 2.8 * width), 0.5 + (1 + 0.3 * len(models)) * height)
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(height, width, sharey=True, squeeze=False).flatten()
    for axes, (heading, column) in zip(panels, columns.items(), strict=False):
        axes.axvline(fmean(column["base"]), color="grey", linestyle=":")
        for y, (model, values) in enumerate(column.items()):
            axes.plot(values, [y] * len(values), "o", color=_COLOURS.get(model, "black"))
        axes.set_yticks(range(len(models)), models)
        axes.set(title=heading, xlabel=_better(heading), ylim=(len(models) - 0.5, -0.5))
        axes.margins(x=0.15)
    for axes in panels[len(columns) :]:
        axes.set_axis_off()
    _save(figure, title, path)


def draw_curves(comparison: Comparison, title: str, path: Path) -> None:
    """Draw a panel for each measure, with a line for each method, against the training step."""
    curves = comparison["curves"]
    scored = {name for points in curves.values() for point in points for name in point}
    names = [name for name in LEARNED + LOST if name in scored]
    figure = Figure(figsize=(max(6, 2.9 * len(names)), 3.9), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for model, curve in curves.items():
            if points := [point for point in curve if name in point]:
                steps, values = [p["step"] for p in points], [p[name] for p in points]
                style = "--" if model == "control" else "-"
                axes.plot(steps, values, style, color=_COLOURS.get(model), label=model)
                if steps[0] == 0:
                    axes.axhline(values[0], color="black", linestyle=":", linewidth=0.6)
        kind = "To learn" if name in LEARNED else "To keep"
        axes.set(title=f"{kind}: {TITLES[name]}", xlabel="step", ylabel=_better(name))
        axes.spines[["top", "right"]].set_visible(False)
    _add_legend(figure)
    _save(figure, title, path)


def draw_tradeoff(comparison: Comparison, title: str, path: Path) -> None:
    """Draw forgetting against learning, with a point and its 95% intervals for each method."""
    changes = comparison["changes"]
    names = [name for name in LOST if any(name in row for row in changes.values())]
    figure = Figure(figsize=(max(6, 3.9 * len(names)), 4.3), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        sign, word = (1, "rise") if name.endswith("loss") else (-1, "fall")
        axes.axhline(0, color="black", linestyle=":", linewidth=0.6)
        axes.plot(0, 0, "s", color="black", label="base")
        for model, row in changes.items():
            if name in row and "captions_loss" in row:
                (x, x_interval), (y, y_interval) = row["captions_loss"], row[name]
                colour = _COLOURS.get(model)
                axes.errorbar(-x, sign * y, y_interval, x_interval, "o", color=colour, label=model)
        axes.set_xlabel("learned: fall in caption loss")
        axes.set_ylabel(f"forgotten: {word} in {TITLES[name]}")
        axes.spines[["top", "right"]].set_visible(False)
    _add_legend(figure)
    _save(figure, title, path)
