"""The figures of docs/bert.md are those that the study and its pilot stored.

results.json is a part of the study's own file, and `lama_by_seed`: LAMA at every 50th step.
"""

import json
import re
import shlex
from statistics import fmean

import numpy as np
import pytest
from scipy import stats
from support import ROOT

from bert_forgetting import study
from bert_forgetting.common import corpus
from bert_forgetting.common.tables import TITLES

PAGE = (ROOT / "docs/bert.md").read_text("utf-8")
RESULTS = json.loads((ROOT / "docs/bert-study/results.json").read_bytes())
PILOT = json.loads((ROOT / "docs/bert-study/pilot.json").read_bytes())
MEASURES = {title: name for name, title in TITLES.items()}
TASKS = {"CoLA": "GLUE CoLA", "RTE": "GLUE RTE", "CB": "SuperGLUE CB"}


def rows_of(first_column):
    [table] = re.findall(rf"^\| {first_column} \|.*\n(?:\|.*\n)+", PAGE, re.MULTILINE)
    header, _, *body = (
        [cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines()
    )
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in body}


def assert_shows(cell, *values):
    for text, value in zip(cell.replace("−", "-").split(" ± "), values, strict=True):
        assert float(text) == pytest.approx(value, abs=0.51 * 10 ** -len(text.partition(".")[2]))


def over_seeds(gaps):
    low, high = stats.ttest_1samp(gaps, 0).confidence_interval()
    return (high - low) / 2


def assert_shows_change(cell, stored, title, model, reference="base"):
    """The cell is the stored change, which follows from each seed's score and covers the seeds."""
    assert_shows(cell, *stored)
    gaps = np.subtract(RESULTS["table"][title][model], RESULTS["table"][title][reference])
    assert stored[0] == pytest.approx(gaps.mean(), abs=1e-3) and stored[1] > over_seeds(gaps)


def test_the_changes_at_equal_steps():
    rows = rows_of("after 300 steps")
    base = rows.pop("base model")
    assert rows.keys() == study.METHODS.keys()
    for model, row in rows.items():
        lead = row.pop("LAMA, lead over mlm")
        if model != "mlm":
            assert_shows_change(lead, RESULTS["against_mlm"][model]["lama"], "LAMA", model, "mlm")
        for title, cell in row.items():
            assert_shows_change(cell, RESULTS["changes"][model][MEASURES[title]], title, model)
            assert_shows(base[title], fmean(RESULTS["table"][title]["base"]))


def test_the_controls_lead_over_all_measurements():
    gaps = np.subtract(RESULTS["lama_by_seed"]["control"], RESULTS["lama_by_seed"]["mlm"])
    assert gaps[:, -1].mean() == pytest.approx(RESULTS["against_mlm"]["control"]["lama"][0], 1e-3)
    assert f"by {gaps.min():.1f} points or more" in PAGE
    assert f"mean lead is {gaps.mean():.1f} ± {over_seeds(gaps.mean(1)):.1f}," in PAGE


def test_the_changes_at_equal_learning():
    rows = rows_of("at equal learning")
    assert f"caption loss of {RESULTS['equal_captions_loss']:.2f}" in PAGE
    assert len(rows) == len(RESULTS["ranking"])
    for rank in RESULTS["ranking"]:
        assert_shows(rows[rank["model"]].pop("step"), rank["step"])
        for title, cell in rows[rank["model"]].items():
            assert_shows(cell, *rank["changes"][MEASURES[title]])


def test_the_changes_after_fine_tuning():
    rows = rows_of("fine-tuned")
    base = rows.pop("base model")
    assert rows.keys() == study.METHODS.keys()
    for task, title in TASKS.items():
        assert_shows(base[task], fmean(RESULTS["table"][title]["base"]))
        for model, row in rows.items():
            stored = RESULTS["task_changes"][f"{model} − base"][title]
            assert_shows_change(row[task], stored, title, model)


def test_the_base_model_has_the_same_scores_beside_the_published_ones():
    for name, row in rows_of("the base model").items():
        assert_shows(row["here"], fmean(RESULTS["table"][TASKS.get(name, name)]["base"]))


def test_the_default_rate_had_the_pilots_lowest_held_out_losses():
    rates = ["5e-6", "1e-5", "2e-5", "5e-5"]
    for script, loss in {"control": "general_loss", "mlm": "captions_loss"}.items():
        best = min(rates, key=lambda rate: PILOT[f"{script} --lr {rate}"]["282"][loss])
        assert float(best) == corpus.LEARNING_RATE


def test_the_pilots_reason_for_the_large_batch():
    def lost(run, step):
        return f"{PILOT[run]['0']['lama'] - PILOT[run][step]['lama']:.1f}"

    small = lost("control --lr 5e-5 --batch-size 32", "751")
    large = lost("control --lr 5e-5", "96")
    assert f"{small} points of LAMA in batches of 32, and {large} in batches of 256" in PAGE


def test_the_pages_command_names_the_stored_methods_and_seeds():
    [flags] = re.findall(r"study\.py (--captions data/.*)", PAGE.replace("\\\n", ""))
    args = study.parse_flags(shlex.split(flags))
    assert set(args.methods) == RESULTS["changes"].keys() and args.seeds == RESULTS["seeds"]
