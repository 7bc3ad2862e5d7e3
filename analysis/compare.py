"""Compare finished runs in tables and heatmaps: what each method learned, forgot and cost.

    python analysis/compare.py runs/* --out figures

The main measures are Acc, the mean score on the tasks learned so far, and backward transfer (BWT),
the mean change in a task's score since it was learned. docs/scores.md defines them all. Runs that
differ only in --seed share a row, which shows their mean and its 95% interval.

The script writes compare.md, .csv, .json and .png. Each LaTeX table has a file of its own: the
summary is compare.tex, and the others are compare-NAME.tex. They correspond to Tables 1 and 2 and
Figure 3 of the I-LoRA paper.
"""

import argparse
import csv
import io
import json
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

import data_prep
import eval
from analysis.common import intervals, runs, style
from analysis.common.intervals import Estimate, estimate, terms_of, total
from data_prep import InputError
from ilora_core.run.config import Finished
from ilora_core.run.report import draw_scores, drawable, score_table
from ilora_core.run.storage import write_text

Figures = dict[tuple[str, str], float | None]  # by table and column
Table = dict[str, dict[str, Estimate]]  # by row and column
Groups = dict[str, dict[int, list[Finished]]]  # by row and seed
TITLES = {
    "summary": "After the last task",
    "difference": "Paired difference from {against}",
    "overall": "After the last task, with the uncertainty of orders and test examples too",
    "acc": "Acc after each task (the paper's Table 1)",
    "bwt": "BWT after each task (the paper's Table 2)",
}
NOTE = (
    "± gives the 95% interval, over seeds unless the title says more. A single run has none. "
    "The buffer is the number of old examples that were kept for replay during the last task."
)


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    add = parser.add_argument
    about = "the folders of finished runs on the same data"
    add("runs", nargs="+", type=Path, metavar="RUN", help=about)
    about = "the folder to write the tables and the picture to"
    add("--out", type=Path, required=True, metavar="DIR", help=about)
    about = (
        "the row that the others are compared with, seed by seed (default: er if it is there, else "
        "the first row)"
    )
    add("--against", metavar="ROW", help=about)
    about = (
        "accept runs that learned the same tasks in different orders, and average over the orders"
    )
    add("--average-orders", action="store_true", help=about)
    return parser.parse_args(argv)


def mean_or_none(values: Iterable[float | None]) -> float | None:
    values = list(values)
    known = [value for value in values if value is not None]
    return fmean(known) if len(known) == len(values) else None


def figures(run: Finished, columns: Sequence[str], per_task: Sequence[Finished] = ()) -> Figures:
    path = run.folder / "log.jsonl"
    try:
        steps = [json.loads(line) for line in path.read_bytes().splitlines()]
        tokens, seconds = (sum(step[key] for step in steps) for key in ("tokens", "seconds"))
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged; restore it") from None
    last = {name: run.results[name.lower()][-1] for name in ("Acc", "BWT", "FWT")}
    for measure in _from_matrix(per_task):
        last[measure] = total(terms_of(measure, run, per_task))
    last |= {"training tokens": tokens, "training seconds": seconds}
    found: Figures = {("summary", name): value for name, value in last.items()}
    for name in ("acc", "bwt"):  # a run of one stage has the last column alone
        values = [None] * (len(columns) - len(run.results[name])) + run.results[name]
        found |= {(name, column): value for column, value in zip(columns, values, strict=True)}
    return found


def _from_matrix(per_task: Sequence[Finished]) -> list[str]:
    """Name the measures that are computed here, since a stored run may not have them."""
    return ["forgetting", "forward transfer"] if per_task else ["forgetting"]


def grouped(finished: Sequence[Finished]) -> Groups:
    """Group the runs by row and seed. Each seed must have every order, or one of its own."""
    groups: Groups = {}
    orders: dict[int, set[tuple[str, ...]]] = {}
    for run in finished:
        groups.setdefault(run.label, {}).setdefault(run.flags["seed"], []).append(run)
        orders.setdefault(run.flags["seed"], set()).add(run.order)
    has_own_order = all(len(own) == 1 for own in orders.values())
    every_order = set.union(*orders.values())
    for label, seeds in groups.items():
        if has_own_order and len(every_order) > 1:
            needed = [(seed, order) for seed in orders for order in orders[seed]]
        else:
            needed = [(seed, order) for seed in seeds for order in sorted(every_order)]
        for seed, order in needed:
            found = [str(run.folder) for run in seeds.get(seed, []) if run.order == order]
            if len(found) > 1:
                raise InputError(f"{' and '.join(found)} repeat one run; give one of them")
            if not found:
                missing = f"{label} has no run of seed {seed} in the order {' '.join(order)}"
                raise InputError(f"{missing}; add it, or leave that order out")
    return groups


def tabulate(groups: Groups, columns: Sequence[str], against: str) -> dict[str, Table]:
    """Estimate every cell of every table. A seed counts once, as its mean over the orders."""
    rows = {n: [run for own in seeds.values() for run in own] for n, seeds in groups.items()}
    per_task = next((row for row in rows.values() if row[0].flags["method"] == "per_task"), [])
    by_seed: dict[str, dict[int, Figures]] = {label: {} for label in groups}
    for label, seeds in groups.items():
        for seed, group in sorted(seeds.items()):
            orders = [figures(run, columns, per_task) for run in group]
            by_seed[label][seed] = {k: mean_or_none(o[k] for o in orders) for k in orders[0]}
    tables: dict[str, Table] = {name: {} for name in TITLES}
    for label, own in by_seed.items():
        for table, column in next(iter(own.values())):
            cell = estimate(found[table, column] for found in own.values())
            tables[table].setdefault(label, {})[column] = cell
        if label == against:
            continue
        for column in ("Acc", "BWT", "forgetting"):
            key, other = ("summary", column), by_seed[against]
            pairs = [(own[seed][key], other[seed][key]) for seed in own if seed in other]
            cell = estimate(None if a is None or b is None else a - b for a, b in pairs)
            tables["difference"].setdefault(label, {})[column] = cell
    if all(any(run.folder.glob("predictions/*")) for row in rows.values() for run in row):
        tables["overall"] = {label: _overall(label, rows, against, per_task) for label in rows}
    return {name: table for name, table in tables.items() if table}


def _overall(
    label: str, rows: dict[str, list[Finished]], against: str, per_task: Sequence[Finished]
) -> dict[str, Estimate]:
    row = sorted(rows[label], key=lambda run: run.flags["seed"])
    cells = {
        measure: intervals.overall([(run, terms_of(measure, run, per_task)) for run in row])
        for measure in ["Acc", "BWT", *_from_matrix(per_task)]
    }
    differences = [
        (run, terms_of("Acc", run) + intervals.scaled(terms_of("Acc", other), -1))
        for run in row
        for other in rows[against]
        if other is not run and (other.flags["seed"], other.order) == (run.flags["seed"], run.order)
    ]
    return cells | {f"Acc - {against}": intervals.overall(differences)}


def row_facts(row: Sequence[Finished]) -> dict[str, Any]:
    """Say what a row's runs add to their method, and how many examples their buffers held."""
    size = mean_or_none(map(runs.buffer_size, row))  # it may depend on the order of the tasks
    return {"adds": runs.additions(row[0]), "buffer": None if size is None else round(size)}


def as_rows(results: dict[str, Any], name: str) -> list[list[str]]:
    def text(column: str, cell: Estimate) -> str:
        if cell["mean"] is None:
            return "-"
        if name == "summary" and column.startswith("training"):
            return f"{cell['mean']:,.0f}"
        is_difference = name == "difference" or column.startswith("Acc - ")
        mean = f"{cell['mean']:+.1f}" if is_difference else f"{cell['mean']:.1f}"
        return mean if cell["interval"] is None else f"{mean} ± {cell['interval']:.1f}"

    table: Table = results["tables"][name]
    rows = [["method", "seeds", *next(iter(table.values())), "buffer", "adds"]]
    for label, row in table.items():
        seeds = max(len(cell["values"]) for cell in row.values())
        cells, facts = [text(column, cell) for column, cell in row.items()], results["rows"][label]
        buffer = "unknown" if facts["buffer"] is None else str(facts["buffer"])
        rows.append([label, str(seeds), *cells, buffer, facts["adds"] or "-"])
    return rows


def _note(results: dict[str, Any]) -> str:
    trained = next(iter(results["matrices"].values()))["training_scores"]
    return f"{NOTE} These are training scores: {', '.join(trained)}." if trained else NOTE


def as_markdown(results: dict[str, Any]) -> str:
    parts = [
        f"## {TITLES[name].format(**results)}\n\n{style.markdown(as_rows(results, name))}\n"
        for name in results["tables"]
    ]
    parts.append(_note(results) + "\n")
    for label, matrix in results["matrices"].items():
        if matrix["answer_formats"]:
            table, notes = score_table(matrix)
            table[1][0], table[0][0] = "metric", label
            parts.append("\n\n".join(["## Mean scores", style.markdown(table), *notes]) + "\n")
    return "\n".join(parts)


def as_csv(results: dict[str, Any]) -> str:
    def text(name: str) -> str:  # stops a spreadsheet from reading a name as a formula or number
        return f"'{name}" if re.match(r"\s*[=+\-@]|[\d\s.,:/eE+\-]+$", name) else name

    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["table", "method", "column", "mean", "interval", "seeds", "buffer", "adds"])
    for name, table in results["tables"].items():
        for label, row in table.items():
            for column, cell in row.items():
                numbers = [cell["mean"], cell["interval"], len(cell["values"])]
                facts = [results["rows"][label][key] for key in ("buffer", "adds")]
                writer.writerow([name, text(label), text(column), *numbers, *facts])
    content = file.getvalue()
    return content if content.isascii() else "\ufeff" + content  # tells Excel it is UTF-8


def as_latex(results: dict[str, Any], name: str) -> str:
    signs = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    signs |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
    signs |= {sign: "\\" + sign for sign in "&%$#_{}"} | {"[": "{[}", "*": "{*}"}
    escapes = str.maketrans(signs)
    rows = [[cell.translate(escapes) for cell in row] for row in as_rows(results, name)]
    header, *body = (" & ".join(row) + r" \\" for row in rows)
    caption = f"{TITLES[name].format(**results)}. {_note(results)}".translate(escapes)
    lines = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
    lines += [rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}", r"\hline", header]
    lines += [r"\hline", *body, r"\hline", r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(lines)


def mean_matrix(group: Sequence[Finished]) -> dict[str, Any]:
    """Return the runs' score matrix, with each score averaged over all of them."""

    def mean_row(rows: Iterable[Sequence[float | None]]) -> list[float | None]:
        return [mean_or_none(cells) for cells in zip(*rows, strict=True)]

    R = [mean_row(rows) for rows in zip(*(run.results["R"] for run in group), strict=True)]
    names = {key: group[0].results[key] for key in ("tasks", "metrics", "stages")}
    names["training_scores"] = group[0].results.get("training_scores", [])
    formats = [run.results.get("answer_formats", {}) for run in group]
    names["answer_formats"] = {
        task: own | {"valid_by_stage": mean_row(f[task]["valid_by_stage"] for f in formats)}
        for task, own in formats[0].items()
        if all(task in other for other in formats)
    }
    return names | {"zero_shot": mean_row(run.results["zero_shot"] for run in group), "R": R}


def draw(results: dict[str, Any]) -> Figure:
    matrices, tasks = results["matrices"], len(results["tasks"])
    rows = math.ceil(len(matrices) / (3 if tasks > 5 else 4))
    columns = math.ceil(len(matrices) / rows)
    figure = style.figure(0.9 + (1.7 + 0.55 * tasks) * columns, (2.1 + 0.4 * tasks) * rows)
    panels = figure.subplots(rows, columns, squeeze=False).flatten()
    for n, (axes, (label, matrix)) in enumerate(zip(panels, matrices.items(), strict=False), 1):
        image = draw_scores(axes, matrix)
        axes.set_title(drawable(label, f"row {n}"), fontsize=11)
    for axes in panels[len(matrices) :]:
        axes.set_axis_off()
    figure.colorbar(image, ax=panels, label="score, mean over seeds", aspect=20 * rows)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    finished = runs.read_runs(args.runs, unlabelled={"seed", "tasks"})
    runs.require_same_data(finished, any_order=args.average_orders)
    groups, tasks = grouped(finished), finished[0].results["tasks"]
    against = args.against or ("er" if "er" in groups else next(iter(groups)))
    if against not in groups:
        raise InputError(f"--against {against}: choose from {', '.join(map(repr, groups))}")
    in_order = [run for run in finished if run.results["tasks"] == tasks]
    for label in groups:
        scripts = {run.flags["versions"].get("script") for run in finished if run.label == label}
        if len(scripts - {None, ""}) > 1:
            data_prep.say(f"The runs of {label} came from {len(scripts)} versions of its script")
    numbered = [f"task {k}" for k in range(1, len(tasks) + 1)]
    results: dict[str, Any] = {
        "tasks": tasks,
        "against": against,
        "runs": {n: [str(run.folder) for run in finished if run.label == n] for n in groups},
        "rows": {n: row_facts([run for run in finished if run.label == n]) for n in groups},
        "tables": tabulate(groups, tasks if in_order == finished else numbered, against),
        "matrices": {n: mean_matrix([run for run in in_order if run.label == n]) for n in groups},
    }
    output = runs.Output("compare", args, finished)
    if not output.results:
        texts = {
            "md": as_markdown(results),
            "csv": as_csv(results),
            "tex": as_latex(results, "summary"),
        }
        for name in results["tables"].keys() - {"summary"}:
            write_text(args.out / f"compare-{name}.tex", as_latex(results, name))
        output.finish(results, draw(results), **texts)
    output.report(as_markdown(results).rstrip())


if __name__ == "__main__":
    eval.launch(main, runs.RESUMES)
