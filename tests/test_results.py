"""The figures of docs/results.md and the README, worked out again from the committed scores."""

import json
import re
import runpy

import numpy as np
import pytest
from matplotlib.image import imread
from scipy import stats
from support import ROOT

SCORES = ROOT / "docs/results"
PAGE = (ROOT / "docs/results.md").read_text("utf-8")


def runs_of(stream, method):
    lines = (SCORES / f"{stream}.jsonl").read_text("utf-8").splitlines()
    return [run for run in map(json.loads, lines) if run["run"] == method]


def scores(run, when):
    """A task has a digit for each example, 1 if it was right, or a list of the examples' scores."""
    return [
        100.0 * np.array(list(value), int) if isinstance(value, str) else np.array(value)
        for value in run[when].values()
    ]


def by_example(stream, method, measure):
    """For each seed and task, an array over test examples. Their means add up to the measure."""
    if measure.startswith("Acc − "):
        own, other = (by_example(stream, name, "Acc") for name in (method, measure[6:]))
        return {s: [x - y for x, y in zip(own[s], other[s], strict=True)] for s in own}
    found = {}
    for run in runs_of(stream, method):
        tasks = scores(run, "final")
        if measure == "BWT":
            tasks = [x - y for x, y in zip(tasks, scores(run, "learned"), strict=True)][:-1]
        found[run["seed"]] = [x / len(tasks) for x in tasks]
    return found


def measured(stream, method, measure):
    """The mean, and its 95% interval over the seeds and the test examples."""
    runs = by_example(stream, method, measure).values()
    values = [sum(x.mean() for x in run) for run in runs]
    tasks = [np.mean(task, axis=0) for task in zip(*runs, strict=True)]
    over_examples = 1.96 * np.linalg.norm([stats.sem(x) for x in tasks])
    over_seeds = stats.t.ppf(0.975, len(runs) - 1) * stats.sem(values)
    return np.mean(values), np.hypot(over_seeds, over_examples)


def relative_time(stream, method):
    """The runs come from several machines, so each stores the time of `seq` on its machine."""
    timed = [run for run in runs_of(stream, method) if "seconds" in run]
    return f"{min(run['seconds'] / run['seq_seconds'] for run in timed):.1f}"


def tuned(method):
    [run] = runs_of("tuning", method)
    return np.mean(scores(run, "final"))


def assert_shows(cell, expected):
    printed = cell.replace("−", "-").split("±")
    assert tuple(map(float, printed)) == pytest.approx(expected, abs=0.0501)


def table_of(first_column):
    [table] = re.findall(rf"^\| {first_column} \|.*\n(?:\|.*\n)+", PAGE, re.MULTILINE)
    (_, *columns), _, *body = (
        [cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines()
    )
    assert body
    return {name: dict(zip(columns, cells, strict=True)) for name, *cells in body}


@pytest.mark.parametrize("title", ["BANKING77", "CLINC150", "run", "five stored"])
def test_a_table_follows_from_the_committed_scores(title):
    stream = "clinc150" if title == "CLINC150" else "banking77"
    for method, row in table_of(title).items():
        assert int(row["seeds"]) == len(runs_of(stream, method))
        for measure, cell in row.items():
            if cell and measure.startswith(("Acc", "BWT")):
                assert_shows(cell, measured(stream, method, measure))
        if "time" in row:
            assert row["time"] == relative_time(stream, method)


def test_the_scored_settings_are_those_that_tuning_chose():
    for script, row in table_of("script").items():
        changed = f"{script} {row['one change']}"
        chosen = changed if tuned(changed) >= tuned(script) + 5 else script
        rate = "0.06" if script in ("l2p", "progressive_prompts") else "2e-3"
        falling = f"{chosen.removesuffix(' --lr 2e-3')} --schedule linear --lr {rate}"
        shown = [row["Acc by default"], row["with the change"], row["with a falling rate"]]
        assert shown == [f"{tuned(run):.1f}" for run in (script, changed, falling)]
        assert (falling if tuned(falling) >= tuned(chosen) + 5 else chosen) in table_of("BANKING77")


def test_the_lead_on_the_papers_tasks_follows_from_the_committed_scores():
    [lead] = re.findall(r"differs from `er` by\s+(\S+ ± [\d.]*\d)", PAGE)
    assert_shows(lead, measured("paper", "ilora --beta 0.25", "Acc − er"))


def figures_after(opening):
    [item] = re.findall(rf"^- \*\*{opening}.*\n(?:  .*\n)+", PAGE, re.MULTILINE)
    return re.findall(r"(?<!= )\d\.\d\d", item)


def test_the_path_follows_from_the_committed_losses():
    losses = np.array([run["loss"] for run in runs_of("analyses", "er")])
    assert figures_after("The path") == [f"{loss:.2f}" for loss in losses.mean(axis=0)]
    assert (losses[:, 1:-1].min(axis=1) < losses[:, [0, -1]].min(axis=1)).all()


def test_the_hidden_states_follow_from_the_committed_similarities():
    runs = [runs_of("analyses", f"ilora --no-logit-adjustment --beta {b}") for b in (0.25, 0.9)]
    means = [np.mean([run["cka"][k] for run in seeds]) for k in ("slow", "fast") for seeds in runs]
    assert figures_after("The hidden states") == [f"{mean:.2f}" for mean in means]


@pytest.mark.parametrize("method", ["seq", "er", "ilora", "mtl"])
def test_the_main_rows_have_enough_seeds_for_two_points(method):
    values = [np.mean(scores(run, "final")) for run in runs_of("banking77", method)]
    assert stats.t.ppf(0.975, len(values) - 1) * stats.sem(values) <= 2


def test_the_readme_repeats_the_scores():
    [sentence] = re.findall(
        r"\*\*What we found.*?\n\n", (ROOT / "README.md").read_text("utf-8"), re.DOTALL
    )
    expected = [measured("banking77", name, "Acc")[0] for name in ("seq", "er", "ilora", "mtl")]
    assert re.findall(r"(\d+)%", sentence) == [f"{score:.0f}" for score in expected]


@pytest.mark.usefixtures("pictures")
def test_the_picture_is_drawn_from_the_committed_scores(tmp_path):
    source = runpy.run_path(str(SCORES / "draw.py"))
    bars = source["mean_scores"]("er", "final")
    assert bars.mean() == pytest.approx(measured("banking77", "er", "Acc")[0])
    source["draw"](tmp_path / "banking77.png")
    assert imread(tmp_path / "banking77.png").shape == imread(SCORES / "banking77.png").shape
