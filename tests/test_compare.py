import csv
import json

import numpy as np
import pytest
from scipy import stats

import eval
from analysis import compare, runs, style
from data_prep import InputError


@pytest.fixture
def made_up(tmp_path):
    """A finished run's three files, around a random score matrix."""
    random = np.random.RandomState(0)

    def write(method, seed, tasks=("a", "b"), digest="same", **flags):
        folder = tmp_path / f"run-{len(list(tmp_path.iterdir()))}"
        stages = ["all"] if method == "mtl" else list(tasks)
        R = random.uniform(0, 100, (len(stages), 2)).tolist()
        config = dict.fromkeys(runs.DATA_FLAGS) | {"format": 1, "method": method, "seed": seed}
        config |= {"lora_rank": 8, "tasks": tasks, "digests": {"a/train": digest}} | flags
        found = {"tasks": tasks, "metrics": ["exact"] * 2, "stages": stages, "zero_shot": [0, 0]}
        eval.write_json(folder / "config.json", config)
        eval.write_json(folder / "results.json", found | {"R": R} | eval.summarize(R, [0, 0]))
        eval.write_text(folder / "log.jsonl", '{"tokens": 700, "seconds": 1.5}\n' * (2 + seed))
        return folder, np.mean(R[-1])

    return write


def compared(out, made, *flags):
    compare.main([*(str(folder) for folder, _ in made), *flags, "--out", str(out)])
    return json.loads((out / "compare.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("degrees", [1, 2, 4, 29, 300])
def test_the_t_quantile_is_scipys(degrees):
    assert compare.t_quantile(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), rel=1e-6)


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
def test_names_stay_text(made_up, tmp_path):
    compared(tmp_path / "out", [made_up("=1+1|$_$", 0, ("50%&\\x", "法律,1"))])
    text = {p.suffix: p.read_text("utf-8-sig") for p in tmp_path.glob("out/compare.[cmt]*")}
    assert [row[1:3] for row in csv.reader(text[".csv"].splitlines())][-1] == [
        "'=1+1|$_$",
        "法律,1",
    ]
    assert r"50\%\&\textbackslash{}x" in text[".tex"] and r"\textbar{}\$\_\$" in text[".tex"]
    assert r"=1+1\|" in text[".md"]


def test_a_method_keeps_its_colour_and_its_runs_differ_in_grey():
    first, other, second = style.looks(["ilora", "er", "ilora"])
    assert first["color"] == second["color"] != other["color"] == style.looks(["er"])[0]["color"]
    assert first["linestyle"] != second["linestyle"] and first["marker"] != other["marker"]
