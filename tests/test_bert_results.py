"""The table of docs/bert.md, worked out again from the committed score of every item.

In items.npz, `<model>/<step>/<measure>` was scored during training and `<model>/end/<probe>` after
it, on a larger sample. `weights/curve/<measure>` and `weights/end/<probe>` weigh those items.
A model that ran in float32 has the base model's float32 scores in `<model>/base/<probe>`.
"""

import re

import numpy as np
import pytest
from support import ROOT

ITEMS = np.load(ROOT / "docs/bert-study/items.npz")
PAGE = (ROOT / "docs/bert.md").read_text("utf-8")
MEASURES = {
    "caption loss": "captions_loss",
    "general-text loss": "general_loss",
    "LAMA": "lama",
}
MODELS = {key.split("/")[0] for key in ITEMS} - {"base", "weights"}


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
