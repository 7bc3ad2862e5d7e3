"""The tables of docs/results.md and the README, worked out again from the committed scores."""

import json
import re
import shlex

import numpy as np
import pytest
from scipy import stats
from support import ROOT, SCRIPTS, script

SCORES = ROOT / "docs/results"
STREAMS = {"8 tasks": "paper", "4 tasks": "olora", "15 tasks": "olora-long", "titles": "titles"}


def stored(name):
    return [json.loads(line) for line in (SCORES / f"{name}.jsonl").read_text("utf-8").splitlines()]


def runs_of(stream, method):
    return [run for run in stored(STREAMS[stream]) if run["run"] == method]


def row_of(stream, name):
    """The stream's row of that script with the fewest flags."""
    methods = [run["run"] for run in stored(STREAMS[stream]) if run["run"].split()[0] == name]
    return min(methods, key=len)


def scores(run, when):
    """A task has a digit for each example, 1 if it was right, or a list of the examples' scores.

    Titles have only the task's score.
    """
    return {
        task: 100.0 * np.array(list(value), int) if isinstance(value, str) else np.ravel(value)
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


def table_of(first_column):
    text = (ROOT / "docs/results.md").read_text("utf-8")
    [table] = re.findall(rf"^\| {first_column} \|.*\n(?:\|.*\n)+", text, re.MULTILINE)
    (_, *columns), _, *body = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()
    )
    return {column: [float(row[n]) for row in body] for n, column in enumerate(columns, 1)}


def trained_on_the_papers_tasks():
    methods = dict.fromkeys(run["run"] for run in stored("paper") if run["run"] != "zero_shot")
    return {method: runs_of("8 tasks", method) for method in methods}


def mean_by_stage(runs_values):
    """The mean over the runs at each stage where the task was scored."""
    return np.mean([[x for x in values if x is not None] for values in runs_values], axis=0)


def test_the_table_of_letters_follows_from_the_committed_scores():
    methods = trained_on_the_papers_tasks()
    every_run = [run for runs in methods.values() for run in runs]
    for task, printed in table_of("multiple choice, in percent").items():
        j = list(every_run[0]["final"]).index(task)
        score, valid = {}, {}
        for method, runs in methods.items():
            score[method] = mean_by_stage([row[j] for row in run["R"]] for run in runs)
            formats = [run["answer_formats"][task] for run in runs]
            valid[method] = mean_by_stage(own["valid_by_stage"] for own in formats)
        letters = [run["letters"][task] for run in every_run]
        expected = [
            formats[0]["commonest"],
            max(map(max, score.values())),
            np.mean([100 * max(map(said.count, said)) / len(said) for said in letters]),
            min(valid["seq"]),
            min(min(shares) for method, shares in valid.items() if method != "seq"),
            min(shares[-1] for shares in valid.values()),
        ]
        assert printed == pytest.approx(expected, abs=0.501), task


def test_the_papers_tasks_ran_on_three_seeds_and_their_matrices_fit_the_examples():
    for runs in trained_on_the_papers_tasks().values():
        assert [run["seed"] for run in runs] == [0, 1, 2]
        for run in runs:
            final = [x.mean() for x in scores(run, "final").values()]
            assert run["R"][-1] == pytest.approx(final, abs=0.002)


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
    return vars(script(name).parse_flags([*shared, *flags])) | {"task_known": None, "given": None}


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
