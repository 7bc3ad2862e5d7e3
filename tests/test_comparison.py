"""Paired intervals, and the ranking of the BERT study's methods at equal caption loss."""

from functools import partial

import numpy as np
import pytest
from scipy import stats

from bert_forgetting import glue
from bert_forgetting.common import comparison, finetune, tables
from bert_forgetting.common.finetune import Item, Split
from bert_forgetting.common.scoring import Items


def items(values, digest="same"):
    """The items of one seed."""
    return [Items(list(values), [1.0] * len(values), digest)]


def test_a_paired_interval_is_the_paired_t_tests_and_other_items_are_not_paired():
    random = np.random.RandomState(0)
    before = random.normal(size=2000)
    after = before + random.normal(0.1, 0.2, size=2000)
    point = {"a": items(after), "b": items(after, "other items")}
    changes = comparison.changes(point, {"a": items(before), "b": items(before)})
    low, high = stats.ttest_rel(after, before).confidence_interval()
    assert changes == {"a": pytest.approx([(low + high) / 2, (high - low) / 2], rel=1e-3)}


def test_an_interval_covers_the_seeds_too_and_pairs_them():
    random = np.random.RandomState(0)
    before = random.normal(size=(3, 500)) + [[0], [10], [20]]
    gaps = random.normal(size=(3, 500)) + [[0.1], [0.3], [0.2]]
    point, reference = (
        {"a": [items(row)[0] for row in seeds]} for seeds in (before + gaps, before)
    )
    low, high = stats.ttest_1samp(gaps.mean(1), 0).confidence_interval()
    expected = [gaps.mean(), np.hypot((high - low) / 2, 1.96 * stats.sem(gaps.mean(0)))]
    assert comparison.changes(point, reference)["a"] == pytest.approx(expected, rel=1e-4)


def test_a_weighted_interval_covers_the_truth_19_times_in_20():
    random, covered = np.random.RandomState(0), 0
    for _ in range(1000):
        masks = random.randint(1, 20, size=200)
        sample = Items(random.normal(3, 1, size=200).tolist(), masks.tolist(), "")
        covered += abs(sample.mean() - 3) <= sample.interval()
    assert 930 <= covered <= 970


def curve(*points):
    return {
        10 * n: {"captions_loss": items([captions] * 2), "general_loss": items([general] * 2)}
        for n, (captions, general) in enumerate(points)
    }


def test_methods_are_ranked_where_each_first_reaches_the_loss_that_all_reach():
    common, ranking = comparison.rank_methods(
        {
            "slow": curve((3, 1), (2.5, 1.1), (2, 1.3)),
            "mlm": curve((3, 1), (1, 1.4), (0.5, 2)),  # the worst at the end, but not at loss 2
            "diverged": curve((3, 1), (9, 9)),
            "control": curve((3, 1), (2.9, 0.9)),
        }
    )
    assert common == 2 and [(r["model"], r["step"]) for r in ranking] == [("mlm", 5), ("slow", 20)]
    assert [r["changes"]["general_loss"][0] for r in ranking] == pytest.approx([0.2, 0.3])


def test_forgetting_is_claimed_only_beyond_its_interval_and_for_the_worse():
    def findings(plain, other):
        return tables.findings({"changes": {"mlm": plain}, "against_mlm": {"mlm_ewc": other}})

    assert "lost nothing" in findings({"general_loss": [0.1, 0.2], "lama": [5, 1]}, {})[0]
    plain = {"general_loss": [0.3, 0.2], "lama": [-5, 1], "blimp": [-1, 2]}
    assert findings(plain, {"general_loss": [-0.1, 0.2], "lama": [3, 1]}) == [
        "mlm forgets: general-text loss +0.300 ± 0.200, LAMA -5.0 ± 1.0 against the base model.",
        "mlm_ewc forgets less: LAMA +3.0 ± 1.0 against mlm.",
    ]
    assert "keeps no more" in findings(plain, {"general_loss": [0.1, 0.2]})[1]
    assert "forgets more: BLiMP -9.0" in findings(plain, {"blimp": [-9, 2]})[1]


def fine_tuned(predictions, labels):
    """A model's record in a study, from its predictions on two tasks."""
    scores, parts = {}, {}
    for task, said in predictions.items():
        items = [Item((), label, n) for n, label in enumerate(labels[task])]
        split = Split(task, items, partial(glue.score, glue.LAYOUTS[task], ""))
        scores[task], parts[task] = split.metric(items, said), finetune.jackknife(split, said)
    results = {"scores": scores, "majority": scores, "constant": [], "jackknife": parts}
    return [{"held_out": {}, "glue": results | {"overall": finetune.overall(scores)}}]


def test_the_interval_of_a_fine_tuned_difference_also_covers_the_seeds():
    random = np.random.default_rng(0)
    labels = random.integers(2, size=200)
    mistakes = random.random((2, 3, 200)) < np.array([[0.2, 0.2, 0.2], [0.1, 0.3, 0.5]])[..., None]
    records = {
        model: [fine_tuned({"RTE": list(labels ^ row)}, {"RTE": list(labels)})[0] for row in seeds]
        for model, seeds in zip(("base", "mlm"), mistakes, strict=True)
    }
    gaps = 100.0 * mistakes[0] - 100 * mistakes[1]  # by seed and question
    low, high = stats.ttest_1samp(gaps.mean(1), 0).confidence_interval()
    expected = [gaps.mean(), np.hypot((high - low) / 2, 1.96 * stats.sem(gaps.mean(0)))]
    assert tables.task_changes(records)["mlm − base"]["GLUE RTE"] == pytest.approx(expected, 1e-5)


def test_fine_tuned_differences_have_the_paired_t_tests_interval_or_the_bootstraps():
    random = np.random.default_rng(0)
    labels = {"RTE": random.integers(2, size=200), "CoLA": random.integers(2, size=1000)}
    base = {task: row ^ (random.random(len(row)) < 0.2) for task, row in labels.items()}
    mlm = {task: row ^ (random.random(len(row)) < 0.1) for task, row in base.items()}
    as_lists = [{task: row.tolist() for task, row in x.items()} for x in (labels, base, mlm)]
    records = {"base": fine_tuned(as_lists[1], as_lists[0])}
    records["mlm"] = records["control"] = fine_tuned(as_lists[2], as_lists[0])
    found = tables.task_changes(records)

    gaps = 100.0 * (mlm["RTE"] == labels["RTE"]) - 100 * (base["RTE"] == labels["RTE"])
    assert found["mlm − base"]["GLUE RTE"] == pytest.approx([gaps.mean(), 1.96 * stats.sem(gaps)])

    def gap(truth, before, after):  # for two classes, Matthews' correlation is Pearson's
        return 100 * (np.corrcoef(truth, after)[0, 1] - np.corrcoef(truth, before)[0, 1])

    cola = [x["CoLA"] for x in (labels, base, mlm)]
    spread = stats.bootstrap(cola, gap, paired=True, n_resamples=1000, method="basic", rng=random)
    difference, interval = found["mlm − base"]["GLUE CoLA"]
    assert difference == pytest.approx(gap(*cola))
    assert interval == pytest.approx(1.96 * spread.standard_error, rel=0.12)
    both = np.hypot(stats.sem(gaps), spread.standard_error) / 2
    assert found["mlm − base"]["GLUE overall"][1] == pytest.approx(1.96 * both, rel=0.12)
    assert found["control − mlm"]["GLUE overall"] == [0, 0]
    assert f"{difference:+.1f} ± {interval:.1f}" in tables.tasks_markdown(found)

    del records["base"][0]["glue"]["jackknife"]  # as in a study of format 1
    assert list(tables.task_changes(records)) == ["control − mlm"]
