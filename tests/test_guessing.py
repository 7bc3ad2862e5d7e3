"""A lost answer format, told from lost knowledge."""

import json

import pytest
from support import predictions, results

from analysis import compare
from ilora_core.run.report import score_table
from ilora_core.scoring.metrics import commonest_score, fixed_answers, valid_share


@pytest.mark.parametrize(
    ("metric", "answers", "labels"),
    [
        ("choice", ["B\nbecause", "A", "B"], ["A", "B"]),
        ("exact", ["yes", "no ", "no", "yes"], ["no", "yes"]),
        ("exact", ["12", "7", "7", "31"], []),
        ("rouge-l", ["the same text"] * 9, []),
    ],
)
def test_only_letters_and_labels_that_repeat_are_a_fixed_set(metric, answers, labels):
    assert fixed_answers(metric, answers) == labels


def test_guessing_and_valid_answers_are_counted_as_by_hand():
    assert commonest_score("choice", "ABC", [["B"], ["B. cork"], ["A"], ["C"], ["B"]]) == 60
    texts = {"The answer is A": 100, "b": 0, "F": 0, "42": 0, "": 0}
    rows = [{"prediction": text, "score": score} for text, score in texts.items()]
    assert valid_share("choice", "ABC", rows) == 40


def test_a_score_below_guessing_is_marked():
    found = {"tasks": ["a"], "metrics": ["choice"], "stages": ["a"], "zero_shot": [20], "R": [[40]]}
    found["answer_formats"] = {"a": {"commonest": 40, "valid_by_stage": [55, 100]}}
    table, notes = score_table(found)
    assert [row[1] for row in table[2:]] == ["20.0*", "40.0", "40.0", "100.0"] and "star" in notes[
        0
    ]


def test_a_run_and_a_comparison_report_both(trained, tmp_path):
    run = trained("seq", "--tasks", "count", "copy", "--epochs", 4, "--lr", 0.02)
    [(task, found)] = results(run)["answer_formats"].items()
    stages = [predictions(run)[f"{stage}-count.jsonl"] for stage in range(3)]
    answers = [row["answer"] for row in stages[0]]
    assert task == "count" and found["commonest"] == 20 * max(map(answers.count, answers))
    firsts = [[row["prediction"].split("\n")[0] for row in rows] for rows in stages]
    valid = [20 * sum(text in set("12345") for text in texts) for texts in firsts]
    assert found["valid_by_stage"] == valid and any(valid)
    compare.main([str(run), "--out", str(tmp_path)])
    matrix = json.loads((tmp_path / "compare.json").read_text())["matrices"]["seq"]
    assert matrix["answer_formats"] == {"count": found}
    assert "commonest answer" in (tmp_path / "compare.md").read_text()
    assert {path.read_text().count("begin{table}") for path in tmp_path.glob("*.tex")} == {1}
