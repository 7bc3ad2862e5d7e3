"""The tables of docs/results.md and the README, worked out again from the committed scores."""

import json
import re
import shlex

import numpy as np
import pytest
from scipy import stats
from support import ROOT, SCRIPTS, script

SCORES = ROOT / "docs/results"
STREAMS = {"4 tasks": "olora", "15 tasks": "olora-long", "titles": "titles"}


def stored(name):
    return [json.loads(line) for line in (SCORES / f"{name}.jsonl").read_text("utf-8").splitlines()]


def runs_of(stream, method):
    return [run for run in stored(STREAMS[stream]) if run["run"] == method]


def row_of(stream, name):
    """The stream's row of that script with the fewest flags."""
    methods = [run["run"] for run in stored(STREAMS[stream]) if run["run"].split()[0] == name]
    return min(methods, key=len)


def scores(run, when):
    """A task has a digit for each example, 1 if it was right. Titles have only the task's score."""
    return {
        task: 100.0 * np.array(list(value), int) if isinstance(value, str) else np.array([value])
        for task, value in run[when].items()
    }


def by_example(stream, method, column):
    """For each run and task, an array over test examples. The sum of their means is the measure."""
    runs = runs_of(stream, method)
    if column == "BWT":
        return [
            {
                task: (j < len(final) - 1) * (final[task] - learned[task]) / (len(final) - 1)
                for j, task in enumerate(final)
            }
            for final, learned in ((scores(run, "final"), scores(run, "learned")) for run in runs)
        ]
    if column.startswith("Acc − "):
        other = row_of(stream, column.removeprefix("Acc − "))
        pairs = zip(
            by_example(stream, method, "Acc"), by_example(stream, other, "Acc"), strict=True
        )
        return [{task: ours[task] - theirs[task] for task in ours} for ours, theirs in pairs]
    when = {"Acc": "final", "learned": "learned"}[column]
    return [{task: x / len(run[when]) for task, x in scores(run, when).items()} for run in runs]


def mean_and_interval(runs):
    values = [sum(x.mean() for x in run.values()) for run in runs]
    tasks = [np.mean([run[task] for run in runs], axis=0) for task in runs[0]]
    over_examples = 1.96 * np.linalg.norm([stats.sem(x) for x in tasks if len(x) > 1])
    over_runs = stats.t.ppf(0.975, len(runs) - 1) * stats.sem(values) if len(runs) > 1 else 0
    return [np.mean(values), np.hypot(over_runs, over_examples)]


def measured(stream, method, column):
    return mean_and_interval(by_example(stream, method, column))


def rows_of(page):
    """The stream, method and other cells of each row of the tables that a stream's name heads."""
    text = (ROOT / page).read_text("utf-8")
    for table in re.findall(r"^\| .* \| Acc \|.*\n(?:\|.*\n)+", text, re.MULTILINE):
        (stream, *columns), _, *body = (
            [cell.strip(" `*") for cell in line.split("|")[1:-1]] for line in table.splitlines()
        )
        for method, *cells in body if stream in STREAMS else []:
            yield stream, method, dict(zip(columns, cells, strict=True))


@pytest.mark.parametrize("page", ["README.md", "docs/results.md"])
def test_the_tables_follow_from_the_committed_scores(page):
    rows = list(rows_of(page))
    assert rows
    for stream, method, cells in rows:
        for column, cell in cells.items():
            if cell and re.fullmatch("Acc.*|BWT|learned", column):
                printed = cell.replace("−", "-").split("±")
                expected = measured(stream, method, column)[: len(printed)]
                assert list(map(float, printed)) == pytest.approx(expected, abs=0.0501), cell


def test_every_committed_run_has_a_row():
    rows = {(stream, method) for stream, method, _ in rows_of("docs/results.md")}
    assert rows == {(s, run["run"]) for s, name in STREAMS.items() for run in stored(name)}


def test_every_measured_script_ran_the_three_published_orders():
    measured_scripts = set(SCRIPTS) - {"self_replay", "surprise_replay"}
    orders = {name: set() for name in measured_scripts}
    for run in stored("olora"):
        orders[run["run"].split()[0]].add(run["order"])
    assert orders == {name: {1} if name == "zero_shot" else {1, 2, 3} for name in measured_scripts}


def settings(method, out):
    name, *flags = shlex.split(method)
    shared = ["--preset", "olora", "--data", str(out), "--out", str(out)]
    return vars(script(name).parse_flags([*shared, *flags])) | {"task_known": None}


def test_each_row_on_the_published_streams_has_its_best_validated_settings(tmp_path):
    trials = stored("validation")
    runs = stored("olora") + stored("olora-long")
    for method in {run["run"] for run in runs}:
        name = method.split()[0]
        own = [trial for trial in trials if trial["run"].split()[0] == name]
        if name not in ("zero_shot", "per_task", "gem"):
            best = max(trial["Acc"] for trial in own)
            winners = [settings(trial["run"], tmp_path) for trial in own if trial["Acc"] == best]
            assert len(own) > 1 and settings(method, tmp_path) in winners, method
