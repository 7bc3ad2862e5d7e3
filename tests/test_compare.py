import csv
import json

import numpy as np
import pytest
from scipy import stats

import eval
from analysis import compare
from analysis.common import runs, style
from data_prep import InputError
from ilora_core.run.storage import write_json, write_text
from ilora_core.scoring.seeds import t_quantile


@pytest.fixture
def made_up(tmp_path):
    """A finished run's three files, around a random score matrix."""
    random = np.random.RandomState(0)

    def write(method, seed, tasks=("a", "b"), digest="same", R=None, **flags):
        folder = tmp_path / f"run-{len(list(tmp_path.iterdir()))}"
        stages = ["all"] if method == "mtl" else list(tasks)
        R, zero = R or random.uniform(0, 100, (len(stages), 2)).tolist(), [0] * len(tasks)
        config = dict.fromkeys(runs.DATA_FLAGS) | {"format": 1, "method": method, "seed": seed}
        config |= {
            "data": None,
            "lora_rank": 8,
            "tasks": tasks,
            "digests": {"a/train": digest},
        } | flags
        found = {
            "tasks": tasks,
            "metrics": ["exact"] * len(tasks),
            "stages": stages,
            "zero_shot": zero,
        }
        write_json(folder / "config.json", config)
        write_json(folder / "results.json", found | {"R": R} | eval.summarize(R, zero))
        write_text(folder / "log.jsonl", '{"tokens": 700, "seconds": 1.5}\n' * (2 + seed))
        return folder, np.mean(R[-1])

    return write


@pytest.fixture
def with_examples(made_up):
    """A made-up run with its predictions: scores by stage, by task (a, then b) and by example."""
    random = np.random.RandomState(1)

    def write(method, seed, tasks=("a", "b"), scores=None):
        folder, _ = made_up(method, seed, tasks)
        scores = 100.0 * (random.rand(2, 2, 30) < 0.6) if scores is None else scores
        in_order = scores[:, ["ab".index(task) for task in tasks]]
        for stage, task in np.ndindex(2, 2):
            text = "".join(f'{{"score": {score}}}\n' for score in in_order[stage, task])
            write_text(folder / f"predictions/{stage + 1}-{tasks[task]}.jsonl", text)
        R, stored = in_order.mean(2).tolist(), json.loads((folder / "results.json").read_text())
        write_json(folder / "results.json", stored | {"R": R} | eval.summarize(R, [0, 0]))
        return folder, scores

    return write


def compared(out, made, *flags):
    compare.main([*(str(folder) for folder, _ in made), *flags, "--out", str(out)])
    return json.loads((out / "compare.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("degrees", [1, 2, 4, 29, 300])
def test_the_t_quantile_is_scipys(degrees):
    assert t_quantile(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), rel=1e-6)


def test_intervals_and_paired_differences_are_scipys(made_up, tmp_path):
    ours, er = [made_up("ilora", s) for s in (2, 0, 1)], [made_up("er", s) for s in range(4)]
    tables = compared(tmp_path / "out", [*ours, *er, made_up("mtl", 0)])["tables"]
    a, b = [acc for _, acc in ours], [er[seed][1] for seed in (2, 0, 1)]
    for table, test in [
        ("summary", stats.ttest_1samp(a, 0)),
        ("difference", stats.ttest_rel(a, b)),
    ]:
        cell = tables[table]["ilora"]["Acc"]
        ends = cell["mean"] - cell["interval"], cell["mean"] + cell["interval"]
        assert ends == pytest.approx(tuple(test.confidence_interval()))
    assert tables["summary"]["ilora"]["training tokens"]["mean"] == 2100
    assert tables["summary"]["ilora"]["training seconds"]["mean"] == 4.5
    assert tables["acc"]["mtl"]["a"]["mean"] is None is tables["acc"]["mtl"]["b"]["interval"]
    for extension in ("md", "tex"):
        assert f"{np.mean(a):.1f} " in (tmp_path / f"out/compare.{extension}").read_text("utf-8")


def test_the_overall_interval_adds_orders_and_a_bootstrap_of_the_test_set(with_examples, tmp_path):
    orders = [("a", "b"), ("b", "a")]
    hard = 100.0 * (np.arange(30) % 3 > 0)  # all runs agree on most examples, as real ones do
    made = {}
    for method in ("er", "seq"):
        noise = np.random.RandomState(len(method)).rand(3, 2, 2, 2, 30) < 0.05
        scores = np.where(noise, 100 - hard, hard)
        made[method] = [
            with_examples(method, s, orders[o], scores[s, o]) for s, o in np.ndindex(3, 2)
        ]
    tables = compared(tmp_path / "out", made["er"] + made["seq"], "--average-orders")["tables"]
    er, seq = (np.reshape([s[-1] for _, s in made[m]], (3, 2, 2, 30)) for m in ("er", "seq"))
    for column, last in {"Acc": seq, "Acc - er": seq - er}.items():
        by_run, by_example = last.mean((2, 3)), last.mean((0, 1))
        parts = [stats.t.ppf(0.975, len(x) - 1) * stats.sem(x) for x in map(by_run.mean, (0, 1))]
        draws = [np.random.RandomState(j).choice(by_example[j], (4000, 30)) for j in (0, 1)]
        sampling = 1.96 * np.mean(draws, (0, 2)).std() * np.sqrt(30 / 29)
        cell = tables["overall"]["seq"][column]
        assert cell["mean"] == pytest.approx(last.mean())
        test_part = np.sqrt(cell["interval"] ** 2 - np.square(parts).sum())
        assert test_part == pytest.approx(sampling, rel=0.05)


def test_each_seed_may_have_an_order_of_its_own(with_examples, tmp_path):
    made = [
        with_examples(m, s, tuple(o)) for m in ("er", "seq") for s, o in enumerate(["ab", "ba"])
    ]
    tables = compared(tmp_path / "out", made, "--average-orders")["tables"]
    for column in ("Acc", "BWT", "forgetting"):
        overall, over_seeds = tables["overall"]["seq"][column], tables["summary"]["seq"][column]
        assert overall["values"] == pytest.approx(over_seeds["values"])
        assert over_seeds["interval"] < overall["interval"] < over_seeds["interval"] + 30
    with pytest.raises(InputError, match="seq has no run of seed 1 in the order b a"):
        compared(tmp_path / "other", made[:3], "--average-orders")


def test_forgetting_and_forward_transfer_come_from_the_matrices(made_up, tmp_path):
    matrices = {  # the first task peaks after the second is learned
        "seq": [[50, 99, 0], [70, 60, 0], [40, 55, 80]],
        "per_task": [[50, 0, 0], [50, 51, 0], [50, 51, 59]],
    }
    made = [made_up(method, 0, ("a", "b", "c"), R=R) for method, R in matrices.items()]
    assert (
        "forward transfer" not in compared(tmp_path / "seq", made[:1])["tables"]["summary"]["seq"]
    )
    row = compared(tmp_path / "out", made)["tables"]["summary"]["seq"]
    means = [row[column]["mean"] for column in ("BWT", "forgetting", "forward transfer")]
    assert means == pytest.approx([-7.5, 17.5, 10])


def test_other_flags_make_another_row(made_up, tmp_path):
    made = [made_up("ilora", 0, beta=0.25), made_up("ilora", 0, beta=0.9), made_up("seq", 0)]
    tables = compared(tmp_path / "out", made, "--against", "seq")["tables"]
    assert list(tables["difference"]) == ["ilora beta=0.25", "ilora beta=0.9"]


def test_orders_are_averaged_within_a_seed_on_request(made_up, tmp_path):
    made = [made_up("seq", seed, order) for seed in (0, 1) for order in (("a", "b"), ("b", "a"))]
    cell = compared(tmp_path / "out", made, "--average-orders")["tables"]["acc"]["seq"]["task 2"]
    assert cell["values"] == pytest.approx(np.reshape([acc for _, acc in made], (2, 2)).mean(1))
    with pytest.raises(InputError, match="no run of seed 1 in the order b a"):
        compared(tmp_path / "other", made[:3], "--average-orders")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tasks": ("a", "c")}, "differ in --tasks"),
        ({"tasks": ("b", "a")}, "differ in the order"),
        ({"digest": "other"}, "differ in the content of a/train"),
        ({"max_test": 5}, "differ in --max-test"),
        ({"split": "eval"}, "differ in --split"),
        ({}, "repeat one run"),
    ],
)
def test_runs_that_do_not_compare_are_refused(made_up, change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        compared(tmp_path / "out", [made_up("seq", 0), made_up("seq", 0, **change)])
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("error:Glyph")
@pytest.mark.usefixtures("pictures")
def test_names_stay_text(made_up, tmp_path):
    compared(tmp_path / "out", [made_up("=1+1|$_$", 0, ("50%&\\x", "法律,1"))])
    text = {p.suffix: p.read_text("utf-8-sig") for p in tmp_path.glob("out/compare.[cmt]*")}
    assert [row[1:3] for row in csv.reader(text[".csv"].splitlines())][-1] == [
        "'=1+1|$_$",
        "法律,1",
    ]
    latex = (tmp_path / "out/compare-acc.tex").read_text("utf-8")
    assert r"50\%\&\textbackslash{}x" in latex and r"\textbar{}\$\_\$" in latex
    assert r"=1+1\|" in text[".md"]


def test_a_method_keeps_its_colour_and_its_runs_differ_in_grey():
    first, other, second = style.looks(["ilora", "er", "ilora"])
    assert first["color"] == second["color"] != other["color"] == style.looks(["er"])[0]["color"]
    assert first["linestyle"] != second["linestyle"] and first["marker"] != other["marker"]
