"""Draw the README's picture from the stored scores: python docs/results/draw.py"""

import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

FOLDER = Path(__file__).parent
TITLES = {"seq": "plain fine-tuning", "er": "replay", "ilora": "our I-LoRA"}
BARS = {"learned": ("just after it was learned", "#cccccc"), "final": ("at the end", "#0b62a4")}


def mean_scores(method: str, when: str) -> np.ndarray:
    """Each task's score, as a mean over the seeds. A stored digit is 1 for a right answer."""
    runs = map(json.loads, (FOLDER / "banking77.jsonl").read_bytes().splitlines())
    digits = [list(map(list, run[when].values())) for run in runs if run["run"] == method]
    return 100 * np.array(digits, int).mean(axis=(0, 2))


def draw(path: Path) -> None:
    figure = Figure(figsize=(9, 3), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(TITLES), sharey=True)
    best = mean_scores("mtl", "final").mean()
    for axes, (method, title) in zip(panels, TITLES.items(), strict=True):
        for when, (label, colour) in BARS.items():
            scores = mean_scores(method, when)
            tasks = range(1, len(scores) + 1)
            axes.bar(tasks, scores, 0.8 if when == "learned" else 0.55, color=colour, label=label)
        axes.axhline(best, color="black", linestyle=":", label="mean of all tasks, trained at once")
        axes.set_title(f"{title}: {mean_scores(method, 'final').mean():.0f}%")
        axes.set(xticks=tasks, xlabel="task, in the order learned", ylim=(0, 100))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("BANKING77, % right")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path)


if __name__ == "__main__":
    draw(FOLDER / "banking77.png")
