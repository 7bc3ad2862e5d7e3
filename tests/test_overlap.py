"""Which rows count as the same, which are trained on whole, and a later answer that wins."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    TRAINING_SCRIPTS,
    parse,
    predictions,
    read_lines,
    results,
    script,
    slow_except,
    write_rows,
)

import data_prep
import eval
import export
from analysis import forgetting
from data_prep import InputError
from ilora_core.data import tasks


def read(*argv):
    return data_prep.read_tasks(parse("--data", *argv))


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}, *turns] if system else turns}


def codes(numbers, answer="code {}"):
    return [chat(f"What is the code of item {n}?", answer.format(n)) for n in numbers]


def answers(examples):
    return {example.answer for example in examples}


RETYPED = [str.lower, str.upper, "{} ".format, "  {}".format, lambda text: text.rstrip("?")]
RETYPED += [lambda text: text.replace("?", " ?!"), lambda text: text.replace(" ", "  ")]
DATES = ["Today is 2 March.", "Today is Friday, March 6th, 2026.", "Current date: 2026-03-24"]
DATES += ["Date: 24.03.2026 09:30", "It is 2026-04-01T09:30:00Z.", "2. März 2026", ""]


@given(seed=st.integers(0, 999))
def test_a_retyped_or_dated_prompt_is_never_on_both_sides(tmp_path_factory, seed):
    rows = [
        chat(retype(f"What is the code of item {n}?"), f"code {n}", system=f"Help out. {date}")
        for n in range(30)
        for retype, date in zip(RETYPED, DATES, strict=True)
    ]
    [task] = read(write_rows(tmp_path_factory.mktemp("a") / "a.jsonl", rows), "--data-seed", seed)
    assert len(task.test) == 21 and not answers(task.test) & answers(task.train)


def test_a_system_prompt_that_sets_another_task_makes_another_prompt(tmp_path):
    for split, size in (("train", 3), ("test", 5)):
        rows = [chat("a", "b", system=f"Answer in {size} words. Today is 2 March.")]
        write_rows(tmp_path / f"t/{split}.jsonl", rows)
    [task] = read(tmp_path)
    assert (len(task.train), task.split) == (1, "test")


def test_a_chat_that_gains_a_turn_stays_on_its_side(tmp_path):
    march = write_rows(tmp_path / "march.jsonl", codes(range(200)))
    more = [chat(f"what is the code of item {n}", f"code {n}", "Shelf?", "4") for n in range(200)]
    first, second = read(march, write_rows(tmp_path / "april.jsonl", more))
    assert len(first.test) == 20 and len(second.train + second.test) == 200
    assert not answers(first.test) & {example.turns[1][1] for example in second.train}


@pytest.mark.parametrize(
    ("rows", "flags", "trained", "scored"),
    [
        (codes(range(12)), [], 12, 12),
        (codes(range(1)), [], 1, 1),
        (codes(range(199)), [], 199, 199),
        (codes(range(200)), [], 180, 20),
        (codes(range(50), "yes"), [], 45, 5),
        (codes(range(50)), ["--no-train-all"], 45, 5),
        (codes(range(500)), ["--train-all"], 500, 200),
        (codes(range(10_000)), [], 9700, 300),
    ],
)
def test_a_short_file_of_facts_is_trained_whole(tmp_path, rows, flags, trained, scored):
    [task] = read(write_rows(tmp_path / "a.jsonl", rows), *flags)
    assert (len(task.train), len(task.test)) == (trained, scored)
    assert (task.split == "train") == (trained == len(rows))


def test_a_later_answer_replaces_an_earlier_one_unless_that_is_turned_off(tmp_path, capsys):
    march = write_rows(tmp_path / "march.jsonl", codes(range(300)))
    april = write_rows(tmp_path / "april.jsonl", codes(range(100, 400), "new {}"))
    first, second = read(march, april)
    assert answers(first.train + first.test) == {f"code {n}" for n in range(100)}
    assert "april corrects 200 rows of march" in capsys.readouterr().err
    taught = {f"new {e.answer[5:]}" for e in read(march)[0].train} - {
        f"new {n}" for n in range(100)
    }
    assert taught <= answers(second.train)
    assert len(read(march, april, "--keep-old-answers")[0].train) == 270
    assert script("seq").parse_flags(["--preset", "paper"]).keep_old_answers


def test_a_chat_that_opens_with_a_replaced_answer_keeps_its_other_turns(tmp_path):
    march = write_rows(tmp_path / "march.jsonl", [chat("Hi", "Hello", "Shelf?", "4")])
    first, _ = read(march, write_rows(tmp_path / "april.jsonl", [chat("hi.", "Good day")]))
    [(messages, _)] = [json.loads(example.chat) for example in first.train]
    assert [message.get("weight") for message in messages] == [None, 0, None, None]


@pytest.mark.parametrize(
    ("old", "new", "is_replaced"),
    [
        ("Is roaming dear?|Roaming is 3 dollars.", "Any roaming fee?|Roaming is 7 dollars.", True),
        ("Is roaming dear?|Roaming is 3 dollars.", "Is fibre dear?|Fibre is 7 dollars.", False),
        ("Is roaming dear?|It costs 3 dollars.", "Is fibre dear?|It costs 7 dollars.", False),
        ("Hours of shop 1?|Shop 1 opens at 9.", "Hours of shop 2?|Shop 2 opens at 8.", False),
        ("Roaming price?|The price is 3 dollars.", "Fibre price?|The price is 7 dollars.", False),
    ],
)
def test_a_reworded_correction_wins_only_if_it_states_the_same_fact(
    tmp_path, old, new, is_replaced
):
    march = [chat(*old.split("|")), chat("The price of an eSIM?", "It is free.")]
    paths = write_rows(tmp_path / "a.jsonl", march), tmp_path / "b.jsonl"
    write_rows(paths[1], [chat(*new.split("|"))])
    assert len(read(*paths)[0].train) == 2 - is_replaced


def test_a_folders_files_go_in_natural_order_and_must_agree(tmp_path, capsys):
    names = ["dec-2025", "March 2026", "april-2026", "week-2-2027", "week-10-2027"]
    for n, name in enumerate(names):
        write_rows(tmp_path / f"{name}.jsonl", codes([n, 9]))
    assert [task.name for task in read(tmp_path)] == names
    assert f"in this order: {' '.join(names)}" in capsys.readouterr().err
    write_rows(tmp_path / "april-2026.jsonl", codes([9], "new"))
    with pytest.raises(InputError, match="give their order.* with --tasks"):
        read(tmp_path)
    assert len(read(tmp_path, "--tasks", *names[:3])[0].train) == 1


def train(name, *argv):
    return script(name).main([str(word) for word in argv])


def test_a_correction_is_learned_and_is_no_forgetting(flags, tmp_path, capsys):
    prices = [{"prompt": f"{sign}?", "answer": "a"} for sign in "stuvwxyz"]
    march = write_rows(tmp_path / "march.jsonl", prices)
    april = write_rows(tmp_path / "april.jsonl", [row | {"answer": "b"} for row in prices[:3]])
    flags = [*flags, "--lora-targets", "all-linear", "--epochs", 40, "--lr", 0.01, "--verdict"]
    flags += ["--train-all", "--own-samples", 0]
    train("ilora", *flags, "--data", march, "--out", tmp_path / "first")
    more = ["--continue-from", tmp_path / "first", "--data", april, "--out", tmp_path / "second"]
    found = train("ilora", *more)
    assert found["R"] == [[100, 0], [100, 100]] and not found["lost_much"]
    assert {len(predictions(tmp_path / "second")[f"{k}-march.jsonl"]) for k in range(3)} == {5}
    assert len(read_lines(tmp_path / "second/data/march/retired.jsonl")) == 3


@pytest.mark.parametrize("changed", [4, 12])
@pytest.mark.parametrize(
    "name",
    slow_except([n for n in TRAINING_SCRIPTS if n != "mtl"], "derpp", "surprise_replay", "ewc"),
)
def test_a_file_that_is_edited_in_place_gives_its_changes_as_the_next_task(
    flags, tmp_path, name, changed, capsys
):
    path, runs = tmp_path / "faq.jsonl", [tmp_path / str(n) for n in range(3)]
    rows = codes(range(12))
    train(name, *flags[:-1], "--data", write_rows(path, rows), "--out", runs[0])
    with pytest.raises(InputError, match="give a new task"):
        train(name, "--continue-from", runs[0], "--data", path, "--out", runs[1])
    for n in (1, 2):
        rows[:changed] = codes(range(changed), "new " * n + "{}")
        rows += codes([20 + n])
        more = ["--continue-from", runs[n - 1], "--data", write_rows(path, rows), "--out", runs[n]]
        assert train(name, *more) == train(name, *more)
    assert results(runs[2])["tasks"] == ["faq", "faq-2", "faq-3"]
    stored = [row["answer"] for p in runs[2].glob("data/*/train.jsonl") for row in read_lines(p)]
    assert sorted(stored) == sorted(row["messages"][1]["content"] for row in rows)
    capsys.readouterr()
    eval.main(["run", str(runs[2])])
    assert json.loads(capsys.readouterr().out)["acc"] == results(runs[2])["acc"][-1]
    if name == "ewc":  # a task may have no row left, which no later command may trip over
        export.main([str(runs[2]), "--out", str(tmp_path / "model")])
        forgetting.main([str(runs[2]), "--out", str(tmp_path / "check")])


def test_an_earlier_system_prompt_outlasts_a_file_with_none(flags, tmp_path):
    march = write_rows(tmp_path / "march.jsonl", [chat("a", "b", system="Be brief.")])
    april = write_rows(tmp_path / "april.jsonl", codes(range(3)))
    found = train("seq", *flags[:-1], "--data", march, april, "--out", tmp_path / "run")
    assert found["system"] == "Be brief."


@pytest.mark.parametrize("name", ["answer_html", "rendered"])
def test_a_copy_of_the_answer_is_never_offered_for_the_prompt(tmp_path, capsys, name):
    texts = [f"The desk of team {n} opens at nine & shuts at five." for n in range(9)]
    rows = [{"question": f"{n}?", "answer": text} for n, text in enumerate(texts)]
    rows = [row | {name: f"<p>{row['answer'].replace('&', '&amp;')}</p>"} for row in rows]
    read(write_rows(tmp_path / "a.jsonl", rows))
    remarks = capsys.readouterr().err
    assert name in remarks and "--prompt-field" not in remarks


def test_a_short_later_file_trains_on_an_earlier_test_row_only_if_asked(tmp_path):
    march = write_rows(tmp_path / "march.jsonl", codes(range(200)))
    april = write_rows(tmp_path / "april.jsonl", codes(range(100, 210)))
    first, second = read(march, april)
    assert len(first.test) == 20 and not answers(first.test) & answers(second.train)
    assert answers(second.test) == {f"code {n}" for n in range(200, 210)}
    flags = vars(parse("--data", april, "--train-all", "--tasks", "march", "april"))
    first, second = tasks.read_tasks({"april": april}, flags, read(march))
    assert len(second.train) == 110 and not answers(first.test) & answers(second.train)
