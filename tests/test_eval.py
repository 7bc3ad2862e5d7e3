"""The metrics and the commands of eval.py. The run folder is in test_scripts.py."""

import csv
import json
import shutil
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from support import make_model, read_lines, results, write_rows

import eval
from data_prep import Example, InputError
from ilora_core.data.examples import Task
from ilora_core.scoring.answers import METRIC_NAMES, complete_answer
from ilora_core.scoring.metrics import choice, edit, exact, rouge_l, sari, score


def command(capsys, *argv):
    eval.main([str(word) for word in argv])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("metric", ["choice", "exact", "rouge-l", "sari"])
def test_metrics_give_the_reference_values(shared, metric, capsys):
    path = shared / "expected" / f"{metric}.jsonl"
    rows = read_lines(path)
    scores = [score(metric, r["prediction"], [r["answer"]], r["prompt"]) for r in rows]
    assert scores == pytest.approx([row["expected"] for row in rows], abs=1e-5)
    printed = command(capsys, "predictions", path, "--metric", metric)
    assert printed == pytest.approx({"score": sum(scores) / len(rows), "count": len(rows)})


def test_the_papers_matrices_give_its_acc_and_bwt(shared, capsys):
    table = list(csv.DictReader((shared / "expected/matrices.csv").read_text().splitlines()))
    assert len(table) == 8
    for row in table:
        printed = command(capsys, "matrix", shared / f"expected/matrices/{row['method']}.csv")
        assert (
            f"{printed['acc']:.1f} {printed['bwt']:.1f}"
            == f"{row['printed_acc']} {row['printed_bwt']}"
        )


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        *[("D", "D"), ("d", "D"), ("**D**", "D"), ("D) Paris", "D"), ("D because", "D")],
        *[("The answer is D.", "D"), ("Answer: D", "D"), ("答案是D", "D"), ("D\nA reason", "D")],
        *[("Dovish", ""), ("A stone sinks", ""), ("I think so", ""), ("D.C. is it", ""), ("", "")],
    ],
)
def test_choice_reads_the_stated_letter(text, letter):
    assert "".join(option for option in "ABCDI" if choice(text, option)) == letter


@pytest.mark.parametrize(
    ("prediction", "answer", "expected"),
    [
        *[("0.3", "0.30000000000000004", 100), ("2,500.0", "2500", 100), ("Yes.\nNo", "yes", 100)],
        *[("2,5", "25", 0), ("0.33", "0.333", 0), ("", "0", 0), ("nan", "NaN", 100)],
        ("1234567890123456789", "1234567890123456788", 0),
    ],
)
def test_exact_compares_numbers_by_value(prediction, answer, expected):
    assert exact(prediction, answer) == expected


@given(st.text("abAB1 .-_'\n", max_size=40), st.text("abAB1 .-_'\n", max_size=40))
def test_rouge_l_equals_rouge_score_on_ascii(prediction, answer):
    expected = RougeScorer(["rougeL"]).score(answer, prediction)["rougeL"].fmeasure
    assert rouge_l(prediction, answer) == pytest.approx(100 * expected)


def test_rouge_l_keeps_other_scripts():
    assert rouge_l("今天下雨", "今天晴天") == 50
    assert rouge_l("grün", "grän") == 0
    assert rouge_l("Привет мир", "привет, мир") == rouge_l("हिन्दी", "हिन्दी") == 100


@given(st.text("abc", max_size=70), st.text("abc", min_size=1, max_size=70))
def test_edit_equals_the_recursive_definition(a, b):
    @cache
    def lcs(i, j):
        if i == len(a) or j == len(b):
            return 0
        return 1 + lcs(i + 1, j + 1) if a[i] == b[j] else max(lcs(i + 1, j), lcs(i, j + 1))

    assert edit(a, b) == pytest.approx(200 * lcs(0, 0) / (len(a) + len(b)))


def test_sari_of_a_case_worked_on_paper():
    # Words: keep F1 = 2/3, delete 1, add 0. Pairs: keep 1, delete 1, add 0. Longer: all 0/0 = 1.
    assert sari("a b", "a c", "a b") == pytest.approx(100 * (2 / 3 + 1 + 0 + 0 + 1 + 0 + 6) / 12)
    assert sari("A c", "a c", "a b") == 100


def test_sari_takes_the_source_field_or_the_paragraph():
    prompt = "Simplify.\n\nParagraph:\na b\n\nSimplification:"
    expected = sari("a b", "a c", "a b")
    assert score("sari", "a b", ["a c"], prompt) == expected
    assert score("sari", "a b", ["a c"], "a b") == expected


def test_acc_bwt_and_fwt_follow_the_equations():
    summary = eval.summarize([[80, 20, 5], [60, 90, 30], [40, 70, 100]], zero_shot=[0, 10, 10])
    assert summary.pop("forgetting") == [None, 20, 30]
    assert summary == {"acc": [80, 75, 70], "bwt": [None, -20, -30], "fwt": [None, 10, 15]}
    assert eval.summarize([[10, 20, 60]])["acc"] == [30]
    assert eval.summarize([[80, None], [60, 90]], [0, 0])["fwt"] == [None, None]


@pytest.mark.parametrize(
    "text", [",a,b\na,80,\nb,60.5,90\n", "Title\n\nx;a;b\r\na;80;-\r\nb;60,5;90"]
)
def test_matrix_command(text, tmp_path, capsys):
    (tmp_path / "R.csv").write_text(text)
    printed = command(capsys, "matrix", tmp_path / "R.csv")
    assert (printed["acc"], printed["bwt"]) == (75.25, -19.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (",a,b\na,1,2\nb,x,4", "line 3: 'x' is no score"),
        (",a,b\nb,1,2\na,3,4", "line 2: b is out of turn"),
        (",a,b\na,1,2\nb,3", "line 3: '' is no score"),
        (",a\na,1\nb,2", "2 rows for 1 tasks"),
        ("", "0 rows"),
    ],
)
def test_a_bad_matrix_is_named(text, message, tmp_path):
    (tmp_path / "R.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        eval.main(["matrix", str(tmp_path / "R.csv")])


def test_an_empty_prediction_counts_as_zero(tmp_path, capsys):
    rows = [{"answer": "A", "prediction": "A"}, {"answer": "A", "prediction": ""}]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    assert command(capsys, "predictions", path, "--metric", "choice") == {"score": 50, "count": 2}


pieces = st.sampled_from(
    ["A", "B", "(C)", " ", "\n", "Answer: ", "because", "stone", ".", "1", "'"]
)


@given(st.lists(pieces).map("".join), st.lists(pieces).map("".join), st.sampled_from(METRIC_NAMES))
@settings(max_examples=400)
def test_nothing_after_a_settled_text_changes_its_score(text, rest, metric):
    if (settled := complete_answer(metric, text)) is not None:
        for example in (Example("", answer) for answer in ("A", "B", "(C)", "1")):
            assert score(metric, settled, example.answers) == score(
                metric, text + rest, example.answers
            )
    assert (
        complete_answer("choice", " B\nSince") == "B" and complete_answer("choice", "Hm\n") is None
    )


def test_forgetting_is_the_best_earlier_score_minus_the_last():
    R = [[60, 99, 0], [80, 90, 0], [40, 95, 100]]  # the 99 came before that task was learned
    assert eval.summarize(R)["forgetting"] == [None, -20, (40 - 5) / 2]
    assert eval.summarize([[60, 0], [None, 9]])["forgetting"] == [None, None]


def test_a_run_is_not_scored_on_another_base_model(trained, tiny_model, tmp_path, capsys):
    run, other = trained("seq"), make_model("llama", tmp_path / "other")
    with pytest.raises(InputError, match="other is not the base model that .* was trained on"):
        eval.main(["run", str(run), "--model", str(other)])
    capsys.readouterr()
    moved = shutil.copytree(tiny_model, tmp_path / "moved")
    assert command(capsys, "run", run, "--model", moved)["acc"] == results(run)["acc"][-1]


def test_the_best_of_several_references_counts(tmp_path, capsys):
    rows = [
        {"answer": ["cat", "dog"], "prediction": "dog"},
        {"answer": "cat", "references": ["cat", 7], "prediction": "7"},
        {"references": ["cat", "dog"], "prediction": "dog"},
        {"answer": ["cat", "dog"], "prediction": "cow"},
    ]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    assert command(capsys, "predictions", path, "--metric", "exact") == {"score": 75, "count": 4}
    write_rows(path, [{"answer": [], "prediction": "dog"}])
    with pytest.raises(InputError, match="line 1: .*'answer'"):
        eval.main(["predictions", str(path), "--metric", "exact"])


def test_stored_predictions_keep_their_references(tmp_path, capsys):
    task = Task("a", "exact", [], [Example("p", "cat", references=("cat", "dog"))], {})
    rows = eval.predict_task(task, lambda *_: [(0, "dog")])
    path = write_rows(tmp_path / "rows.jsonl", rows)
    assert rows[0]["score"] == 100
    assert command(capsys, "predictions", path, "--metric", "exact")["score"] == 100
