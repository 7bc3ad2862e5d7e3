"""No score is on rows that were trained on."""

import json
import random
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import parse, results, script, toy_rows, write_rows

import data_prep
import eval
from analysis import compare
from data_prep import InputError


def read(*paths):
    return data_prep.read_tasks(parse("--no-train-all", "--data", *paths))


def prompts(examples):
    return {example.prompt for example in examples}


def one_row_a_turn(*texts):
    turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return [{"messages": turns[:end]} for end in range(2, len(turns) + 1, 2)]


def test_the_hold_out_follows_the_content_and_not_the_order_or_the_files_name(tmp_path):
    rows = toy_rows("copy", 60)
    (task,) = read(write_rows(tmp_path / "a.jsonl", rows))
    (reversed_task,) = read(write_rows(tmp_path / "b.jsonl", rows[::-1]))
    (shorter,) = read(
        write_rows(tmp_path / "c.jsonl", [r for r in rows if r["prompt"] != task.train[0].prompt])
    )
    assert len(task.test) == 6
    assert prompts(task.test) == prompts(reversed_task.test) == prompts(shorter.test)


@given(seed=st.integers(0, 999), opens_alike=st.booleans())
def test_a_conversation_stays_on_one_side(tmp_path_factory, seed, opens_alike):
    rng, rows = random.Random(seed), []
    for n in range(20):
        texts = [f"{role}{n}.{t}" for t in range(rng.randint(1, 4)) for role in "ua"]
        rows += one_row_a_turn(*(["Hi", "Hello"] if opens_alike else []), *texts)
    rng.shuffle(rows)
    (task,) = read(write_rows(tmp_path_factory.mktemp("chats") / "chats.jsonl", rows))
    trained, scored = ({e.answer.split(".")[0] for e in part} for part in (task.train, task.test))
    assert scored and not trained & scored
    assert len(task.train) + len(task.test) == len(rows)


def test_rows_that_answer_a_test_prompt_are_left_out_and_counted(tmp_path, capsys):
    rows = toy_rows("copy", 8)
    later_turn = one_row_a_turn(rows[7]["prompt"], "yes", "Sure?", "yes")[-1]
    write_rows(tmp_path / "t/train.jsonl", [*rows[:5], later_turn])
    write_rows(tmp_path / "t/test.jsonl", rows[3:])
    (task,) = read(tmp_path)
    assert (prompts(task.train), len(task.test)) == ({row["prompt"] for row in rows[:3]}, 5)
    assert "3 rows of train are left out" in capsys.readouterr().err


def test_a_later_file_that_repeats_earlier_rows_leaks_none_and_keeps_new_answers(tmp_path):
    rows = toy_rows("copy", 90)
    for count in (30, 50, 70):
        march = write_rows(tmp_path / "march.jsonl", rows[:count])
        first, second = read(march, write_rows(tmp_path / "april.jsonl", rows))
        assert not prompts(first.train + second.train) & prompts(first.test + second.test)
    changed = write_rows(tmp_path / "april.jsonl", [row | {"answer": "new"} for row in rows])
    second = read(march, changed, "--keep-old-answers")[1]
    assert len(second.train) + len(second.test) == 90


def test_the_same_rows_in_both_files_give_a_score_that_is_called_a_training_score(
    flags, tmp_path, capsys
):
    for split in ("train", "test"):
        write_rows(tmp_path / f"data/t/{split}.jsonl", toy_rows("copy", 5))
    run = str(tmp_path / "run")
    found = script("seq").main([*flags, "--data", str(tmp_path / "data"), "--out", run])
    assert found["training_scores"] == ["t"] and "exact, training score" in capsys.readouterr().out
    eval.main(["run", run])
    assert json.loads(capsys.readouterr().out)["training_scores"] == ["t"]
    compare.main([run, "--out", str(tmp_path / "tables")])
    assert "These are training scores: t." in capsys.readouterr().out


def test_scoring_a_run_again_meets_no_row_that_it_trained_on(flags, tmp_path, capsys):
    rows, run = toy_rows("copy", 30), tmp_path / "run"
    path = write_rows(tmp_path / "mine.jsonl", rows)
    script("seq").main([*flags, "--data", str(path), "--tasks", "mine:edit", "--out", str(run)])
    with pytest.raises(InputError, match="trained on every scored row"):
        eval.main(["run", str(run), "--split", "eval"])

    write_rows(tmp_path / "other/mine/test.jsonl", rows)
    write_rows(tmp_path / "other/mine/train.jsonl", toy_rows("count", 3))
    capsys.readouterr()
    eval.main(["run", str(run), "--data", str(tmp_path / "other")])
    printed = capsys.readouterr()
    assert "27 rows are not scored" in printed.err
    assert json.loads(printed.out)["acc"] == results(run)["acc"][-1]

    moved = shutil.copy(path, tmp_path / "other")
    write_rows(path, rows[1:])
    eval.main(["run", str(run), "--data", moved])
    assert json.loads(capsys.readouterr().out)["acc"] == results(run)["acc"][-1]
