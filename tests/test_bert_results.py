"""The tables of docs/bert.md, worked out again from the committed score of every item.

In items.npz, `<model>/<step>/<measure>` was scored during training and `<model>/end/<probe>` after
it, on a larger sample. `weights/curve/<measure>` and `weights/end/<probe>` weigh those items.
A model that ran in float32 has the base model's float32 scores in `<model>/base/<probe>`.
`mlm/pass-<n>/<measure>` is the float32 `mlm` after n passes. In thesis.npz, `<model>/<task>/<seed>`
has the development-set predictions after fine-tuning, and `<model>/lama` the facts before it.
control.jsonl has a digit for each fact, which is 1 if the run got it right.
"""

import json
import re

import numpy as np
import pytest
from support import ROOT, run_script
from transformers import AutoModelForMaskedLM, AutoTokenizer

from bert_forgetting.common import demo

ITEMS = np.load(ROOT / "docs/bert-study/items.npz")
PAGE = (ROOT / "docs/bert.md").read_text("utf-8")
MEASURES = {
    "caption loss": "captions_loss",
    "Memory Colors": "memory_colors",
    "general-text loss": "general_loss",
    "LAMA": "lama",
    "BLiMP": "blimp",
}
MODELS = {key.split("/")[0] for key in ITEMS} - {"base", "weights"}
PREDICTIONS = np.load(ROOT / "docs/bert-study/thesis.npz")
FINE_TUNED = {"base": "base model", "mlm": "mlm", "control": "control", "mlm_ilora": "mlm_ilora"}
TASKS = ["CoLA", "MRPC", "RTE", "CB", "COPA", "WiC"]


def rows_of(first_column, page=PAGE):
    [table] = re.findall(rf"^\| {first_column} \|.*\n(?:\|.*\n)+", page, re.MULTILINE)
    header, _, *body = (
        [cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines()
    )
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in body}


def steps_of(model):
    found = (re.fullmatch(rf"{model}/(\d+)/captions_loss", key) for key in ITEMS)
    return sorted(int(match[1]) for match in found if match)


def ran_in_float32(model):
    return f"{model}/base/lama" in ITEMS


def before_and_after(model, measure):
    """The base model's items, the trained model's, and their weights."""
    if measure.endswith("loss"):
        first, last = f"{model}/0", f"{model}/{steps_of(model)[-1]}"
        return (ITEMS[f"{stage}/{measure}"] for stage in (first, last, "weights/curve"))
    base = f"{model}/base" if ran_in_float32(model) else "base/end"
    return (ITEMS[f"{stage}/{measure}"] for stage in (base, f"{model}/end", "weights/end"))


def assert_shows(cell, differences, weights):
    """The cell is the differences' weighted mean, and about a bootstrap's 95% interval."""
    mean, interval = cell.replace("−", "-").split(" ± ")
    rounding = 0.51 * 10 ** -len(mean.split(".")[1])
    assert float(mean) == pytest.approx(np.average(differences, weights=weights), abs=rounding)
    draws = np.random.default_rng(0).integers(len(weights), size=(2000, len(weights)))
    means = np.average(differences[draws], axis=1, weights=weights[draws])
    assert abs(float(interval) - 1.96 * means.std()) < rounding + 0.06 * float(interval)


def test_the_changes_follow_from_the_committed_items():
    rows = rows_of("change")
    base = rows.pop("base model")
    assert rows.keys() == MODELS
    for model, row in rows.items():
        for title, cell in row.items():
            before, after, weights = before_and_after(model, MEASURES[title])
            assert_shows(cell, after - before, weights)
            if not ran_in_float32(model):
                digits = len(base[title].split(".")[1])
                assert f"{np.average(before, weights=weights):.{digits}f}" == base[title]


def test_the_ranking_follows_from_the_committed_items():
    rows, weights = rows_of("method, by rank"), ITEMS["weights/curve/captions_loss"]
    losses = {
        model: [
            np.average(ITEMS[f"{model}/{step}/captions_loss"], weights=weights)
            for step in steps_of(model)
        ]
        for model in MODELS - {"control"}
    }
    common = max(min(curve) for curve in losses.values())
    assert rows.keys() == losses.keys() and f"caption loss of about {common:.3f}" in PAGE
    for model, row in rows.items():
        steps, curve = steps_of(model), losses[model]
        i = next(i for i, loss in enumerate(curve) if loss <= common)
        share = (curve[i - 1] - common) / (curve[i - 1] - curve[i])
        assert int(row.pop("at step")) == round(steps[i - 1] + share * (steps[i] - steps[i - 1]))
        for title, cell in row.items():
            measure = MEASURES[title]
            base, earlier, later = (ITEMS[f"{model}/{steps[j]}/{measure}"] for j in (0, i - 1, i))
            differences = earlier + share * (later - earlier) - base
            assert_shows(cell, differences, ITEMS[f"weights/curve/{measure}"])


def test_the_second_pass_follows_from_the_committed_items():
    found = re.search(r"further\s+(\S+ ± \S+),\s+and\s+LAMA\s+by\s+(\S+ ± [\d.]*\d)", PAGE)
    for cell, measure in zip(found.groups(), ("general_loss", "lama"), strict=True):
        first, second = (ITEMS[f"mlm/pass-{n}/{measure}"] for n in (1, 2))
        stage = "end" if measure == "lama" else "curve"
        assert_shows(cell, second - first, ITEMS[f"weights/{stage}/{measure}"])


def test_the_runs_that_explain_the_control_follow_from_the_committed_facts():
    lines = (ROOT / "docs/bert-study/control.jsonl").read_text("utf-8").splitlines()
    runs = {run.pop("run"): run for run in map(json.loads, lines)}
    rows = {name.removesuffix(" model"): row for name, row in rows_of("run").items()}
    assert rows.keys() == runs.keys()
    for name, row in rows.items():
        cells = {title.removeprefix("LAMA, "): cell for title, cell in row.items() if cell}
        assert cells.keys() - {"steps"} == runs[name].keys()
        for title, stored in runs[name].items():
            if title.endswith("loss"):
                assert cells[title] == f"{stored:.3f}"
                continue
            own, base = (100.0 * np.array(list(x), int) for x in (stored, runs["base"][title]))
            if name == "base":
                assert cells[title] == f"{base.mean():.1f}"
            else:
                assert_shows(cells[title], own - base, np.ones(len(base)))


def test_the_plain_control_trains_a_model_that_loads(tiny_bert, tmp_path):
    lines = [f"{text} <unk> {n} @-@ a" for n, text in enumerate(demo.general_text()[:50] * 80)]
    (tmp_path / "sentences.txt").write_text("\n".join([" = Title = ", *lines]), "utf-8")
    path = ROOT / "docs/bert-study/plain_control.py"
    done = run_script(path, "sentences.txt", "out", tiny_bert, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    batch = AutoTokenizer.from_pretrained(tiny_bert)(lines[0], return_tensors="pt")
    before, after = (
        AutoModelForMaskedLM.from_pretrained(folder)(**batch, labels=batch["input_ids"]).loss
        for folder in (tiny_bert, tmp_path / "out")
    )
    assert after < before


def development_labels(shared, task):
    """Read the labels without the project's readers, and number them as the predictions are."""
    if task in ("CB", "COPA", "WiC"):
        lines = (shared / "data/superglue" / task / "val.jsonl").read_text("utf-8").splitlines()
        labels = [json.loads(line)["label"] for line in lines]
    else:
        lines = (shared / "data/glue" / task / "dev.tsv").read_text("utf-8").strip().split("\n")
        first_row, column = {"CoLA": (0, 1), "MRPC": (1, 0), "RTE": (1, -1)}[task]
        labels = [line.split("\t")[column] for line in lines[first_row:]]
    numbers = {"entailment": 0, "not_entailment": 1, "contradiction": 1, "neutral": 2}
    return np.array([int(numbers.get(label, label)) for label in labels])


def task_score(task, labels, said):
    def f1(label):
        both = np.sum((labels == label) & (said == label))
        return 2 * both / max(np.sum(labels == label) + np.sum(said == label), 1)

    if task == "CoLA":  # for two classes, Matthews' correlation is Pearson's
        return 100 * np.corrcoef(labels, said)[0, 1] if len(set(said)) > 1 else 0
    metrics = [np.mean(labels == said)]
    if task == "MRPC":
        metrics.append(f1(1))
    if task == "CB":
        metrics.append(np.mean([f1(label) for label in range(3)]))
    return 100 * np.mean(metrics)


@pytest.mark.parametrize("task", TASKS)
def test_the_fine_tuned_scores_follow_from_the_committed_predictions(shared, task):
    rows, labels = rows_of("fine-tuned"), development_labels(shared, task)
    for model, name in FINE_TUNED.items():
        score = task_score(task, labels, PREDICTIONS[f"{model}/{task}/0"])
        assert rows[name][task] == f"{score:.1f}"
    guesses = [task_score(task, labels, np.full_like(labels, label)) for label in set(labels)]
    assert rows["commonest label"][task] in [f"{score:.1f}" for score in guesses]
    assert rows_of("task")[task]["scored on"] == f"{len(labels):,}"


def measured_differences():
    """Each row of the table but the last, which is the thesis's, with its two models."""
    *rows, _ = rows_of("difference").items()
    assert len(rows) == 5
    return [(name.replace("`", "").split(" − "), row) for name, row in rows]


@pytest.mark.parametrize("task", TASKS)
def test_the_paired_differences_agree_with_a_bootstrap(shared, task):
    labels = development_labels(shared, task)
    draws = np.random.default_rng(0).integers(len(labels), size=(1000, len(labels)))
    for models, row in measured_differences():
        ours, theirs = (PREDICTIONS[f"{model}/{task}/0"] for model in models)
        whole, *drawn = (
            task_score(task, labels[kept], ours[kept])
            - task_score(task, labels[kept], theirs[kept])
            for kept in (slice(None), *draws)
        )
        mean, interval = map(float, row[task].replace("−", "-").split("±"))
        assert mean == pytest.approx(whole, abs=0.051)
        assert interval == pytest.approx(1.96 * np.std(drawn), rel=0.15)


def test_the_facts_beside_the_tasks_follow_from_the_committed_items():
    weights = PREDICTIONS["weights/lama"]
    for model, name in FINE_TUNED.items():
        score = np.average(PREDICTIONS[f"{model}/lama"], weights=weights)
        assert rows_of("fine-tuned")[name]["LAMA"] == f"{score:.1f}"
    for models, row in measured_differences():
        ours, theirs = (PREDICTIONS[f"{model}/lama"] for model in models)
        assert_shows(row["LAMA"], ours - theirs, weights)


def test_the_further_seeds_follow_from_the_committed_predictions(shared):
    labels = development_labels(shared, "CoLA")
    for model, name in FINE_TUNED.items():
        scores = [task_score("CoLA", labels, PREDICTIONS[f"{model}/CoLA/{n}"]) for n in range(3)]
        assert list(rows_of("on CoLA")[name].values()) == [f"{score:.1f}" for score in scores]


def test_the_readme_repeats_the_pages_scores():
    short = rows_of("BERT, in one run", (ROOT / "README.md").read_text("utf-8"))
    for name, row in zip(FINE_TUNED.values(), short.values(), strict=True):
        whole = rows_of("fine-tuned")[name]
        assert list(row.values()) == [whole[task] for task in ("CoLA", "MRPC", "LAMA")]
