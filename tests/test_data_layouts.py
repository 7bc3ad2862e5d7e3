"""Other people's layouts, files and folders, and what is said about them."""

import hashlib
import json
import re
import shlex

import pytest
from support import parse, toy_rows, write_rows

import data_prep
from data_prep import Example, InputError
from ilora_core.data.fields import read_examples
from ilora_core.data.tasks import digest


def chat(*turns, role="role", content="content"):
    return [{role: name, content: text} for name, text in turns]


def read(folder, *rows, fields=()):
    return read_examples(write_rows(folder / "a.jsonl", rows), prompt_fields=fields)


def tasks(data, *flags, **others):
    args = parse("--data", data, *flags)
    vars(args).update(others)
    return data_prep.read_tasks(args)


def advice(message):
    return shlex.split(re.search(r"(?:pass|as in) (--.*)", message)[1])


TURNS = (("system", "Be brief."), ("user", "Tea?"), ("assistant", "Yes."), ("user", "Milk?"))
ANSWER = ("assistant", "No.")
SHARE_GPT = [("human", "Tea?"), ("gpt", "Yes."), ("human", "Milk?"), ("gpt", "No.")]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat(*TURNS, ANSWER)},
        {"messages": chat(("developer", "Be brief."), *TURNS[1:], ANSWER)},
        {"messages": chat(*[(r, [{"type": "text", "text": t}]) for r, t in (*TURNS, ANSWER)])},
        {"messages": chat(*TURNS, ANSWER, ("user", "Thanks."))},
        {"system": "Be brief.", "messages": chat(*TURNS[1:], ANSWER)},
        {"system": "Be brief.", "messages": json.dumps(chat(*TURNS[1:], ANSWER))},
        {"system": "Be brief.", "conversations": chat(*SHARE_GPT, role="from", content="value")},
        {"system": "Be brief.", "history": [["Tea?", "Yes."]], "prompt": "Milk?", "answer": "No."},
        {"instruction": "Milk?", "input": "", "output": "No.", "system": "Be brief.",
         "history": [["Tea?", "Yes."]]},
        {"prompt": chat(*TURNS), "chosen": chat(ANSWER), "rejected": chat(("assistant", "Go."))},
    ],
)  # fmt: skip
def test_every_layout_of_a_chat_gives_the_same_turns(tmp_path, row):
    prompt = "system: Be brief.\nuser: Tea?\nassistant: Yes.\nuser: Milk?\nassistant:"
    assert read(tmp_path, row) == [Example(prompt, "No.", turns=TURNS)]


@pytest.mark.parametrize(
    "options",
    [
        {"options": ["ice", "fire"]},
        {"choices": ["A. ice", "B. fire"]},
        {"choices": '["ice", "fire"]'},
        {"choices": {"text": ["ice", "fire"], "label": ["A", "B"]}},
        {"choices": [{"label": "A", "text": "ice"}, {"label": "B", "text": "fire"}]},
        {"options": {"A": "ice", "B": "fire"}},
        {"A": "ice", "B": "fire"},
        {"option_a": "ice", "option_b": "fire", "option_c": ""},
        {"choice1": "ice", "choice2": "fire"},
    ],
)
@pytest.mark.parametrize("name", ["question", "prompt"])
def test_options_follow_the_question_with_their_letters(tmp_path, name, options):
    examples = read(tmp_path, options | {name: "Which is hot?", "answer": "B"})
    assert examples == [Example("Which is hot?\nA. ice\nB. fire", "B")]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hot? A) ice B) fire", "choices": ["ice", "fire"], "answer": "B"},
        {"prompt": "Add three and four.", "a": "three", "b": "four", "answer": "7"},
        {"prompt": "Translate: cat", "input": "cat", "answer": "chat"},
        {"prompt": "Diagnose.", "history": "smokes", "tools": "scalpel", "answer": "cough"},
    ],
)
def test_a_field_that_only_looks_like_a_part_of_the_prompt_is_named_instead(tmp_path, capsys, row):
    assert read(tmp_path, row) == [Example(row["prompt"], row["answer"])]
    assert f"fields not used: {', '.join(list(row)[1:-1])};" in capsys.readouterr().err


def test_tools_calls_and_reasoning_keep_their_names_and_numbers(tmp_path):
    tool = {"name": "setHeat", "parameters": {"properties": {"roomId": {"maximum": 9}}}}
    function = {"name": "setHeat", "arguments": {"roomId": 3}}
    as_text = function | {"arguments": json.dumps(function["arguments"])}
    asked, thought = chat(("user", "Warm room 3.")), {"role": "assistant", "reasoning": "It is 3."}
    blocks = [
        {"type": "thinking", "thinking": "It is 3."},
        {"type": "tool_use", "name": "setHeat", "input": {"roomId": 3}},
    ]
    calls = [
        thought | {"content": None, "tool_calls": [{"type": "function", "function": function}]},
        thought | {"tool_calls": [{"function": as_text}]},
        thought | {"role": "function_call", "content": json.dumps(function)},
        {"role": "assistant", "content": blocks},
    ]
    (example,) = set(read(tmp_path, *[{"messages": [*asked, c], "tools": [tool]} for c in calls]))
    assert example.prompt == f"system: Tools: {json.dumps([tool])}\nuser: Warm room 3.\nassistant:"
    call = f"<tool_call>\n{json.dumps(function)}\n</tool_call>"
    assert example.answer == f"<think>\nIt is 3.\n</think>\n\n{call}"


def test_a_superni_file_gives_its_definition_and_every_reference(tmp_path, capsys):
    task = {
        "Definition": ["Give a synonym."],
        "Positive Examples": [{"input": "big", "output": "large"}],
        "Instances": [
            {"input": "quick", "output": ["fast", "swift", "fast"]},
            {"input": "x", "output": [""]},
        ],
    }
    (example,) = read(tmp_path, task)
    assert example.prompt.startswith("Definition: Give a synonym.\n")
    assert example.prompt.endswith("\nInput: quick\nOutput: ")
    assert (example.answer, example.references) == ("fast", ("fast", "swift"))
    said = capsys.readouterr().err
    assert "1 rows have a list of answers with no text" in said and "+positive_examples" in said


def test_rows_marked_as_bad_are_left_out_and_counted(tmp_path, capsys):
    bad_turn = {"role": "assistant", "content": "Go.", "weight": 0}
    examples = read(
        tmp_path,
        {"prompt": "a", "completion": "Here.", "label": True},
        {"prompt": "b", "completion": "Go.", "label": False},
        {"messages": chat(("user", "c"), ("assistant", "Go.")), "kto_tag": "False"},
        {"messages": [*chat(("user", "d")), bad_turn]},
    )
    assert examples == [Example("a", "Here.")]
    assert "3 rows are marked as bad answers, and left out" in capsys.readouterr().err


def test_a_label_that_is_a_class_marks_no_row_as_bad(tmp_path):
    rows = [{"text": "a", "label": False}, {"text": "b", "label": True}]
    assert [example.answer for example in read(tmp_path, *rows)] == ["false", "true"]
    rows = [row | {"answer": "spam" if row["label"] else "ham"} for row in rows]
    assert [example.answer for example in read(tmp_path, *rows)] == ["ham", "spam"]


@pytest.mark.parametrize("flags", [[], ["--prompt-field", "prompt"]])
def test_unused_fields_are_named_once_and_the_advice_uses_them(tmp_path, capsys, flags):
    rows = [row | {"id": n} for n, row in enumerate(toy_rows("copy", 6))]
    rows[1] |= {"Buyer's note": "urgent", "tags": ["red", "old"]}
    for split in ("train", "test", "eval"):
        write_rows(tmp_path / f"first/{split}.jsonl", rows)
    write_rows(tmp_path / "second/train.jsonl", toy_rows("count", 6))
    data_prep.main(["check", "--data", str(tmp_path), *flags])
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "not used" in line]
    assert line.startswith("first: fields not used: buyer's_note, tags;")
    first, _ = tasks(tmp_path, *advice(line))
    assert first.train[1].prompt == "urgent\nred\nold\n" + rows[1]["prompt"]
    assert "not used" not in capsys.readouterr().err
    with pytest.raises(InputError, match=r"\+tagz: no row has that field"):
        tasks(tmp_path, "--prompt-field", "+tagz")


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"question": "Why?", "text": "So.", "answer": "x"}, "x"),
        ({"prompt": "Why?", "output": "x", "response": "y"}, "x"),
        ({"prompt": "Why?", "answer": None, "label": "x"}, "x"),
    ],
)
def test_the_advice_for_an_unclear_row_works(tmp_path, row, answer):
    for split in ("train", "test"):
        write_rows(tmp_path / f"t/{split}.jsonl", [row])
    with pytest.raises(InputError) as refusal:
        tasks(tmp_path)
    (example,) = tasks(tmp_path, *advice(str(refusal.value)))[0].train
    assert example.prompt.startswith("Why?") and example.answer == answer


def test_one_file_is_one_task_with_a_tenth_held_out(tmp_path):
    path = write_rows(tmp_path / "v1.2.jsonl", toy_rows("copy", 40))
    (task,) = tasks(path, "--tasks", "v1.2:edit", "--no-train-all")
    assert (task.name, task.metric, len(task.train), len(task.test)) == ("v1.2", "edit", 36, 4)


def test_a_task_may_end_in_a_slash(toy_data):
    assert tasks(
        toy_data, "--tasks", "count/", "copy/:edit", "--already-learned", "count"
    ) == tasks(toy_data, "--tasks", "count", "copy:edit")


@pytest.mark.parametrize(
    ("names", "remark"),
    [
        (["train", "train_old"], "train_old.jsonl is not read; to use it, move its rows into"),
        (["train", "my_test"], "my_test.jsonl is not read; to use it, name it test"),
        (["train", "test", "dev"], "dev.jsonl is the same as test.jsonl"),
    ],
)
def test_what_is_odd_in_a_folder_is_named(tmp_path, capsys, names, remark):
    for name in names:
        write_rows(tmp_path / f"t/{name}.jsonl", toy_rows("copy", 5))
    tasks(tmp_path)
    assert capsys.readouterr().err.count(remark) == 1


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train-00000-of-00003", "train-00002-of-00003"], "lacks the shard train-00001-of-00003;"),
        (["train", "test-1-of-4", "test-4-of-4"], "lacks the shard test-2-of-4 and 1 more;"),
        (["train-0-of-1", "train-0-of-2", "train-1-of-2"], "two sets of train shards"),
        (["train", "train_2"], "train_2.jsonl is not read, because of its name; move its rows"),
    ],
)
def test_a_part_of_a_split_is_refused(tmp_path, names, message):
    for name in names:
        write_rows(tmp_path / f"t/{name}.jsonl", toy_rows("copy", 5))
    with pytest.raises(InputError, match=message):
        tasks(tmp_path)


def test_other_files_beside_the_splits_stop_nothing(tmp_path):
    write_rows(tmp_path / "t/train.jsonl", toy_rows("copy", 30))
    expected = tasks(tmp_path, "--split", "eval")
    for name in ("values.txt", "devices.csv", "testimony.txt", "train.xlsx", "train.jsonl.gz"):
        (tmp_path / "t" / name).write_text("x")
    assert tasks(tmp_path, "--split", "eval") == expected


def test_a_misnamed_file_is_told_its_name(tmp_path):
    write_rows(tmp_path / "t/train_data.jsonl", toy_rows("copy", 5))
    with pytest.raises(InputError, match="because of its name; rename it to train.jsonl"):
        tasks(tmp_path)


def test_test_labels_that_are_all_minus_one_are_refused(tmp_path):
    write_rows(tmp_path / "t/train.jsonl", [{"text": f"a{n}", "label": n % 2} for n in range(4)])
    write_rows(tmp_path / "t/test.jsonl", [{"text": f"b{n}", "label": -1} for n in range(4)])
    with pytest.raises(InputError, match="every test answer is -1.*move the test file away"):
        tasks(tmp_path)


@pytest.mark.parametrize("eval_rows", [slice(40, 46), slice(30, 40), slice(39, 29, -1), None])
def test_validation_is_never_trained_on_or_tested_on(tmp_path, eval_rows):
    rows = toy_rows("copy", 46)
    write_rows(tmp_path / "t/train.jsonl", rows[:30])
    write_rows(tmp_path / "t/test.jsonl", rows[30:40])
    if eval_rows:
        write_rows(tmp_path / "t/eval.jsonl", rows[eval_rows])
    (plain,), (task,) = tasks(tmp_path), tasks(tmp_path, eval_every=5)
    assert (len(plain.train), plain.validation) == (30, [])
    assert (len(task.train), len(task.validation)) == (
        (30, 6) if eval_rows == slice(40, 46) else (27, 3)
    )
    assert not set(task.validation) & {*task.train, *task.test}
    assert task.validation == tasks(tmp_path, "--split", "eval")[0].test


def test_epochs_are_one_number_or_one_a_task(toy_data):
    def epochs(*flags):
        return [task.epochs for task in tasks(toy_data, "--epochs", *flags)]

    assert parse("--epochs", 2).epochs == 2
    assert (epochs(2), epochs("5,3,7")) == ([2, 2, 2], [5, 3, 7])
    assert epochs("3,7", "--already-learned", "reverse")[1:] == [3, 7]
    for flag, message in (("5,3", "2 numbers for 3 tasks"), ("5,0,1", "at least 1"), ("5,", "''")):
        with pytest.raises(InputError, match=message):
            epochs(flag)


def test_the_digest_of_plain_rows_is_that_of_their_json():
    expected = hashlib.sha256(b'["a", "b", ""]').hexdigest()
    assert digest([Example("a", "b")]) == expected


def test_a_balanced_draw_covers_every_answer_that_it_has_room_for():
    examples = [Example(str(n), str(n % 14 if n < 28 else 0)) for n in range(140)]
    drawn = data_prep.draw_balanced(examples, 0.1, (0,))
    assert len(drawn) == len({example.answer for example in drawn}) == 14
    assert drawn != data_prep.draw_balanced(examples, 0.1, (1,))


def test_the_shared_cases_are_read_as_expected(shared, capsys):
    paths = sorted(shared.glob("cases/*/expected.json"))
    cases = {p.parent: c for p in paths if (c := json.loads(p.read_text()))["check"] == "read"}
    assert len(cases) >= 10
    for folder, case in cases.items():
        data_prep.main(["check", "--data", str(folder), "--show", "9", *case["flags"]])
        examples = json.loads(capsys.readouterr().out)["task"]["examples"]
        for example, expected in zip(examples, case["examples"], strict=True):
            assert all(text in example["prompt"] for text in expected["prompt_has"]), folder
            assert all(text in example["answer"] for text in expected.get("answer_has", [])), folder
            assert example["answer"] == expected.get("answer", example["answer"]), folder
