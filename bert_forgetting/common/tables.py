"""Write a study's results as text: the scores, the paired changes, the ranking and a summary."""

import math
from statistics import fmean, stdev
from typing import Any

import numpy as np

from bert_forgetting.common.comparison import PROBES, Changes, Comparison
from ilora_core.cli import table_lines
from ilora_core.scoring.seeds import t_interval

TITLES = {
    "glue": "GLUE",
    "superglue": "SuperGLUE",
    "captions_loss": "caption loss",
    "memory_colors": "Memory Colors",
    "general_loss": "general-text loss",
    "lama": "LAMA",
    "blimp": "BLiMP",
}
LEARNED, LOST = ("captions_loss", "memory_colors"), ("general_loss", "lama", "blimp")
_INTERVAL_NOTE = "± gives the 95% interval over the items, and over the seeds if there are several."
Column = dict[str, list[float]]  # by model, a value for each seed
Records = dict[str, list[dict[str, Any]]]  # by model, the stages' results for each seed


def tabulate(records: Records) -> tuple[dict[str, Column], dict[str, float], set[tuple[str, str]]]:
    """Return the table's columns, each column's majority baseline, and the constant predictors.

    The majority baseline is the score of always answering the commonest label. A constant predictor
    is a model that gave the same answer to every question of a task.
    """
    columns: dict[str, Column] = {}
    majority, constant = {}, set()
    for model, seeds in records.items():
        for record in seeds:
            values = {TITLES[name]: loss for name, loss in record["held_out"].items()}
            for name in filter(record.get, PROBES):
                values[TITLES[name]] = record[name]["mean"]
                if "majority" in record[name]:
                    majority[TITLES[name]] = record[name]["majority"]
            for name in filter(record.get, ("glue", "superglue")):
                title, results = TITLES[name], record[name]
                for task, scores in results["scores"].items():
                    values[f"{title} {task}"] = fmean(scores.values())
                    majority[f"{title} {task}"] = fmean(results["majority"][task].values())
                values[f"{title} overall"] = results["overall"]
                constant |= {(model, f"{title} {task}") for task in results["constant"]}
            for heading, value in values.items():
                columns.setdefault(heading, {}).setdefault(model, []).append(value)
    return columns, majority, constant


def _jackknife_scores(record: dict[str, Any]) -> dict[str, np.ndarray]:
    """For each column of a task, return its scores with one part of the questions left out."""
    columns: dict[str, np.ndarray] = {}
    for name in filter(record.get, ("glue", "superglue")):
        tasks = record[name].get("jackknife", {})
        columns |= {f"{TITLES[name]} {task}": np.array(row) for task, row in tasks.items()}
        if tasks.keys() == record[name]["scores"].keys():
            counted = [row for task, row in tasks.items() if not task.startswith("AX")]
            columns[f"{TITLES[name]} overall"] = np.mean(counted, 0)
    return columns


def task_changes(records: Records) -> dict[str, Changes]:
    """Compare each model's fine-tuned scores with the base model's, and with those of mlm.

    Both models answer the same questions with the same seeds, so the differences are paired. The
    interval is √(a² + b²), where a is the interval over the questions and b that over the seeds.
    """
    columns = tabulate(records)[0]
    parts = {model: [_jackknife_scores(r) for r in seeds] for model, seeds in records.items()}
    pairs = [(model, "base") for model in records if model != "base"]
    pairs += [(model, "mlm") for model in records if model not in ("base", "mlm")]
    found: dict[str, Changes] = {}
    for model, other in pairs:
        for heading, column in columns.items():
            if all(heading in seed for seed in parts[model] + parts[other]):
                seeds = zip(parts[model], parts[other], strict=True)
                gaps = np.mean([ours[heading] - theirs[heading] for ours, theirs in seeds], 0)
                error = np.sqrt((len(gaps) - 1) * gaps.var())  # the jackknife's standard error
                by_seed = np.subtract(column[model], column[other]).tolist()
                over_seeds = t_interval(by_seed) if len(by_seed) > 1 else 0
                change = [fmean(by_seed), math.hypot(1.96 * error, over_seeds)]
                found.setdefault(f"{model} − {other}", {})[heading] = change
    return found


def _digits(name: str) -> int:
    return 3 if name.endswith("loss") else 1


def markdown(records: Records, title: str) -> str:
    columns, majority, constant = tabulate(records)

    def cell(model: str, heading: str) -> str:
        values, digits = columns[heading][model], _digits(heading)
        text = f"{fmean(values):.{digits}f}"
        if len(values) > 1:
            text += f" ± {stdev(values):.{digits}f}"
        if model != "base":
            text += f" ({fmean(values) - fmean(columns[heading]['base']):+.{digits}f})"
        if (model, heading) in constant:
            text += " †"
        return text

    rows = [["model", *columns]]
    rows += [[model, *(cell(model, heading) for heading in columns)] for model in records]
    if majority:
        rows.append(["majority", *(f"{majority[h]:.1f}" if h in majority else "" for h in columns)])
    notes = ["In brackets is the change from the base model."]
    if len(records["base"]) > 1:
        notes.append("± is the standard deviation over seeds.")
    if any("overall" in heading for heading in columns):
        notes.append("A task's score is the mean of its metrics on the development set.")
    if majority:
        notes.append("The row majority is the score of always answering the commonest label.")
    if constant:
        notes.append("† marks a constant predictor: on some seed, it always gave the same answer.")
    return "\n".join([f"# {title}", "", *table_lines(rows, markdown=True), "", *notes, ""])


def _change(changes: Changes, name: str) -> str:
    if name not in changes:
        return ""
    difference, interval = changes[name]
    return f"{difference:+.{_digits(name)}f} ± {interval:.{_digits(name)}f}"


def _harm(changes: Changes, name: str) -> int:
    """Return 1 if a change is clearly for the worse, -1 if for the better, and else 0."""
    difference, interval = changes.get(name, (0, 0))
    if abs(difference) <= interval:
        return 0
    return 1 if (difference > 0) == name.endswith("loss") else -1


def change_table(by_model: dict[str, Changes]) -> list[str]:
    names = [name for name in LEARNED + LOST if any(name in row for row in by_model.values())]
    rows = [["model", *(TITLES[name] for name in names)]]
    rows += [[model, *(_change(row, name) for name in names)] for model, row in by_model.items()]
    return table_lines(rows, markdown=True)


def ranking_table(comparison: Comparison) -> list[str]:
    ranking = comparison["ranking"]
    names = [name for name in LOST if any(name in rank["changes"] for rank in ranking)]
    rows = [["model", "at step", *(TITLES[name] for name in names)]]
    for rank in ranking:
        cells = [_change(rank["changes"], name) for name in names]
        rows.append([rank["model"], f"{rank['step']:.0f}", *cells])
    return table_lines(rows, markdown=True)


def tasks_markdown(by_pair: dict[str, Changes]) -> str:
    if not by_pair:
        return ""
    headings = list(dict.fromkeys(heading for row in by_pair.values() for heading in row))
    rows = [["models", *headings]]
    rows += [[pair, *(_change(row, name) for name in headings)] for pair, row in by_pair.items()]
    lines = ["", "## Differences after fine-tuning", "", *table_lines(rows, markdown=True)]
    return "\n".join([*lines, "", _INTERVAL_NOTE, ""])


def findings(comparison: Comparison) -> list[str]:
    """Say what mlm clearly lost, and which of the other methods lost less or more."""

    def listed(changes: Changes, names: list[str]) -> str:
        return ", ".join(f"{TITLES[name]} {_change(changes, name)}" for name in names)

    plain = comparison["changes"]["mlm"]
    if not plain.keys() & LOST:
        return ["Nothing measures forgetting item by item: pass --general, --lama or --blimp."]
    lost = [name for name in LOST if _harm(plain, name) > 0]
    if not lost:
        return ["mlm has lost nothing beyond its interval. More steps or captions may show it."]
    lines = [f"mlm forgets: {listed(plain, lost)} against the base model."]
    for model, changes in comparison["against_mlm"].items():
        less = [name for name in lost if _harm(changes, name) < 0]
        more = [name for name in LOST if _harm(changes, name) > 0]
        if less:
            lines.append(f"{model} forgets less: {listed(changes, less)} against mlm.")
        if more:
            lines.append(f"{model} forgets more: {listed(changes, more)} against mlm.")
        if not (less or more):
            lines.append(f"{model} keeps no more of that than mlm, beyond the interval.")
    return lines


def paired_markdown(comparison: Comparison) -> str:
    if not any(comparison["changes"].values()):
        return ""
    lines = ["", "## Change from the base model", "", *change_table(comparison["changes"]), ""]
    lines += [_INTERVAL_NOTE, ""]
    if comparison["ranking"]:
        title = (
            f"## Least forgetting first, at caption loss {comparison['equal_captions_loss']:.3f}"
        )
        lines += [title, "", *ranking_table(comparison), ""]
    lines += ["## What to look at", "", *(f"- {line}" for line in findings(comparison))]
    lines.append("- curves.png shows what each run learns (left) beside what it loses (right).")
    if any(row.keys() & LOST for row in comparison["changes"].values()):
        lines.append("- tradeoff.png has a point for each method. The best are low and far right.")
    return "\n".join([*lines, ""])
