"""--skip-between takes the scores that Acc and BWT need, and reports no measure that needs more."""

import json

import pytest
from support import GRADED, results, script

from analysis import compare


def test_it_gives_the_diagonal_and_the_last_row_of_a_whole_run(trained):
    whole, quick = (results(trained("seq", *GRADED, *more)) for more in ([], ["--skip-between"]))
    R = whole["R"]
    assert quick["R"] == [[R[0][0], None, None], [None, R[1][1], None], R[2]]
    assert [quick[key][-1] for key in ("acc", "bwt")] == [whole[key][-1] for key in ("acc", "bwt")]
    assert quick["zero_shot"] == whole["zero_shot"]
    assert quick["forgetting"][-1] is quick["fwt"][-1] is None is not whole["forgetting"][-1]


def test_the_tables_show_such_runs_with_no_forgetting(trained, tmp_path):
    quick = ["--skip-between", "--skip-untrained"]
    runs = [trained("seq", *GRADED, *quick, "--seed", seed) for seed in (0, 1)]
    compare.main([*map(str, runs), "--out", str(tmp_path)])
    tables = json.loads((tmp_path / "compare.json").read_bytes())["tables"]
    bwt = sum(results(run)["bwt"][-1] for run in runs) / 2
    for row in (tables["summary"]["seq"], tables["overall"]["seq"]):
        assert row["BWT"]["mean"] == pytest.approx(bwt) and row["forgetting"]["mean"] is None


def test_such_a_run_continues(trained, tmp_path):
    first = trained("seq", *GRADED[:3], "--skip-between")
    more = ["--continue-from", str(first), "--tasks", GRADED[3], "--out", str(tmp_path)]
    assert script("seq").main(more)["bwt"][-1] == results(trained("seq", *GRADED))["bwt"][-1]
