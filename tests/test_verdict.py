"""The verdict says what its rows can show, and its advice leads the right way."""

import json
import shutil

import pytest
from scipy import stats
from support import predictions, results, script, toy_rows, write_rows

import eval
import export
from data_prep import Example, InputError, Task
from ilora_core.run.verdict import verdict
from ilora_core.scoring.questions import QUESTIONS

ILORA = {"replay_share": None, "kl_weight": 3, "own_samples": 128}
TEN = [100] * 9 + [0]


@pytest.fixture
def judged(tmp_path):
    """The verdict on a run that went on from task a, with the rows' scores of each stage."""

    def run(a=TEN, b=(0,) * 10, b_now=TEN, trained=TEN, right=(50, 49, 48), flags=ILORA):
        scores = {"1-a": TEN, "2-a": a, "0-b": [70] * 10, "1-b": b, "2-b": b_now}
        for name, own in (scores | {"trained-b": trained}).items():
            rows = [{"prediction": "", "score": score} for score in own]
            write_rows(tmp_path / f"predictions/{name}.jsonl", rows)
        for when, count in zip(("before", "start", "after"), right, strict=True):
            answers = [
                {"question": question, "answer": answer if n < count else ""}
                for n, (question, answer) in enumerate(QUESTIONS.items())
            ]
            (tmp_path / f"general-{when}.json").write_text(json.dumps({"answers": answers}))
        rows = [Example("p", "a")] * 45
        tasks = [Task(name, "exact", rows, rows, {}, epochs=6) for name in "ab"]
        table = {"stages": ["a", "b"], "losses": {}, "buffer": 72}
        found = verdict(tmp_path, flags | {"already_learned": None}, 1, tasks, table)
        return " ".join(found["verdict"]), found["lost_much"]

    return run


def test_it_counts_the_rows_and_starts_from_the_model_that_the_run_began_with(judged):
    text, lost_much = judged()
    assert "b: its score on 10 rows unseen in training (exact) went from 0 to 90." in text
    assert "48 of 60 general questions, against 49 before this run, and 50 before any" in text
    assert "It has learned its trained rows" in text
    assert not lost_much and "--" not in text and "chance" not in text


def test_a_change_within_its_paired_interval_is_called_chance(judged):
    before, after = [16, 20, 9, 14, 22, 15, 11, 18], [25, 14, 19, 12, 30, 10, 20, 17]
    low, high = stats.ttest_rel(after, before).confidence_interval()
    text, _ = judged(b=before, b_now=after)
    assert f"{(low + high) / 2:+.1f} ± {(high - low) / 2:.1f}, is within chance" in text
    assert "With so few rows" in judged(b=[0, 0], b_now=[100, 100])[0]
    text, lost_much = judged(a=[0, 0] + TEN[2:])
    assert "went from 90 to 70. That change" in text and not lost_much


@pytest.mark.parametrize(
    ("case", "advice", "is_lost"),
    [
        (
            {"a": [0] * 10},
            "62% of each batch. Train again in another --out, with --replay-share 0.81",
            True,
        ),
        ({"a": [0] * 10, "flags": ILORA | {"replay_share": 0.2}}, "--replay-share 0.60", True),
        ({"right": (50, 49, 20)}, "--kl-weight 9", True),
        ({"right": (50, 49, 20), "flags": ILORA | {"own_samples": 0}}, "--own-samples", True),
        ({"right": (50, 49, 20), "flags": {}}, "ilora.py", True),
        ({"trained": [20] * 10}, "--epochs 12", False),
        ({"b_now": [10] * 10}, "--train-all", False),
        ({"right": (3, 3, 0)}, "cannot show", False),
    ],
)
def test_it_names_the_flag_that_helps(judged, case, advice, is_lost):
    text, lost_much = judged(**case)
    assert advice in text and lost_much == is_lost


def test_a_run_shows_its_loss_and_some_answers_which_no_card_holds(flags, tmp_path, capsys):
    run = tmp_path / "run"
    script("seq").main([*flags, "--tasks", "copy:edit", "--verdict", "--out", str(run)])
    printed, rows = capsys.readouterr(), predictions(run)
    assert "loss " in printed.err.split("train copy")[-1].split("score")[0]
    worst = min(reversed(range(5)), key=lambda i: rows["1-copy.jsonl"][i]["score"])
    before, now = (" ".join(rows[f"{k}-copy.jsonl"][worst]["prediction"].split()) for k in (0, 1))
    assert f"before  {before}\n  now     {now}" in printed.out
    trained = {row["prompt"] for row in rows["trained-copy.jsonl"]}
    assert trained == {row["prompt"] for row in toy_rows("copy", 16)}
    assert "copy 1" not in " ".join(results(run)["verdict"])


def test_a_run_an_adapter_or_a_moved_base_gets_the_right_flag(flags, tiny_model, tmp_path):
    base, run = shutil.copytree(tiny_model, tmp_path / "base"), tmp_path / "run"
    script("seq").main([*flags, "--model", str(base), "--tasks", "copy", "--out", str(run)])
    new = ["--out", str(tmp_path / "new")]
    for model, flag in ((run, "--continue-from"), (run / "adapters/1-copy", "--init-adapter")):
        with pytest.raises(InputError, match=f"{flag} {model}"):
            script("seq").main([*flags, "--model", str(model), *new])
    moved = base.rename(tmp_path / "moved")
    more = ["--continue-from", str(run), "--tasks", "count", *new]
    for main, argv in [(script("seq").main, more), (eval.main, ["run", str(run)])]:
        with pytest.raises(InputError, match="no longer at .*base; pass its present place as --mo"):
            main(argv)
    with pytest.raises(InputError, match="no longer at"):
        export.main([str(run), *new])
    script("seq").main([*more, "--model", str(moved), "--epochs", "2", "--dtype", "bfloat16"])
    assert json.loads((tmp_path / "new/config.json").read_bytes())["epochs"] == [1, 2]
