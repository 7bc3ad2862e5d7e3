"""Data sets as they are published: nested rows, preferences, and what an answer may be."""

import csv
import json
import re
import shlex

import pytest
from support import parse, write_rows

import data_prep
from data_prep import InputError
from ilora_core.data.fields import Remarks, read_file
from ilora_core.data.layouts import named_fields


@pytest.fixture
def read(tmp_path):
    """The examples of rows, saved as JSON Lines or as a table."""

    def run(*rows, prompt=None, answer=None, as_table=False):
        path = tmp_path / ("a.csv" if as_table else "a.jsonl")
        if as_table:
            with path.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        else:
            write_rows(path, rows)
        run.remarks = Remarks()
        return read_file(path, "", named_fields(prompt, answer), run.remarks)

    return run


def pairs(examples):
    return [(example.prompt, example.answer) for example in examples]


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


# Preferences and content parts

SO_FAR = chat("Tea?", "Yes.", "Milk?")
GOOD, BAD = ([*SO_FAR, {"role": "assistant", "content": text}] for text in ("No.", "Go."))
TRANSCRIPT = "\n\nHuman: Tea?\n\nAssistant: Yes.\n\nHuman: Milk?\n\nAssistant: "
TALK = [("user: Tea?\nassistant: Yes.\nuser: Milk?\nassistant:", "No.")]


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": GOOD, "rejected": BAD},
        {"chosen": GOOD, "rejected": BAD, "source": "a forum"},
        {"prompt": "Tea?", "chosen": GOOD, "rejected": BAD},
        {"question": "Milk?", "chosen": GOOD, "rejected": BAD},
        {"prompt": "Tea?", "chosen": GOOD, "rejected": BAD, "messages": GOOD},
        {"prompt": SO_FAR, "chosen": GOOD, "rejected": BAD},
        {"prompt": SO_FAR[:1], "chosen": GOOD, "rejected": BAD},
        {"prompt": SO_FAR[:1], "chosen": GOOD[1:], "rejected": BAD[1:]},
        {"messages": SO_FAR, "chosen": GOOD[-1], "rejected": BAD[-1]},
        {"chosen": TRANSCRIPT + "No.", "rejected": TRANSCRIPT + "Go."},
        {"input": {"messages": SO_FAR}, "preferred_output": GOOD[-1:], "non_preferred_output": BAD},
    ],
)
def test_a_preference_gives_the_chosen_answer_after_every_earlier_turn(read, row):
    assert pairs(read(row)) == TALK
    assert not read.remarks.unused.keys() - {"source"}
    if "input" not in row:
        assert pairs(read(row, as_table=True)) == TALK


def test_a_preference_follows_the_flags(read):
    row = {"prompt": "Tea?", "chosen": GOOD, "rejected": BAD}
    assert pairs(read(row, prompt=["prompt"], answer="chosen")) == TALK
    assert pairs(read(row, answer="rejected")) == [(TALK[0][0], "Go.")]


def test_two_texts_with_no_prompt_share_it_as_their_opening(read):
    row = {"chosen": "The sky is blue.", "rejected": "The sky is black."}
    assert pairs(read(row, row | {"prompt": "The sky is"})) == [("The sky is", " blue.")] * 2


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "text", "content": "Tea?"}],
        [{"type": "text", "text": None, "value": "Tea?"}],
        [{"type": "input_text", "input_text": "Tea?"}],
        [{"type": "text", "text": {"value": "Tea?", "annotations": []}}],
        [{"type": "text", "body": "Tea?"}],
        {"type": "text", "text": "Tea?"},
    ],
)
def test_a_content_part_keeps_its_text_under_any_key(read, content):
    assert pairs(read({"messages": chat(content, content)})) == [("Tea?", "Tea?")]


# Answers


def quiz(*answers, options=("ice", "fire", "sand")):
    return [{"question": f"Q{n}", "choices": options, "answer": a} for n, a in enumerate(answers)]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (quiz(0, 2, 1), "ACB"),
        (quiz(1, 3, 2), "ACB"),
        (quiz("1", "3.0"), "AC"),
        (quiz(0, 1, 2, options=("2", "5", "1")), "ABC"),
        (quiz(2, 5, 1, options=("2", "5", "1")), "251"),  # the options' own texts
        (quiz("1", "2", options={"label": ["1", "2"], "text": ["a", "b"]}), "12"),
        ([{"sentence": "_ is hot", "option1": "a", "option2": "b", "answer": "1"}], "A"),
        ([{"goal": "Warm up", "sol1": "a", "sol2": "b", "label": n} for n in (1, 0)], "BA"),
        ([{"ctx": "He sat", "endings": ["a", "b"], "label": n} for n in ("1", "0")], "BA"),
        ([{"question": "Hot?", "opa": "a", "opb": "b", "cop": n} for n in (2, 1)], "BA"),
    ],
)
@pytest.mark.parametrize("as_table", [False, True])
def test_an_options_number_becomes_its_letter(read, rows, expected, as_table):
    examples = read(*json.loads(json.dumps(rows)), as_table=as_table)
    assert "".join(example.answer for example in examples) == expected
    assert all(re.search(r"\n[B2]\. ", example.prompt) for example in examples)


@pytest.mark.parametrize(
    ("answers", "message"), [((1, 2), "from 0 or from 1"), ((0, 3), "line 2: the answer 3 is none")]
)
def test_numbers_that_fit_both_ways_of_counting_or_neither_are_refused(read, answers, message):
    with pytest.raises(InputError, match=message):
        read(*quiz(*answers))


def test_one_damaged_number_does_not_turn_the_others_into_texts(read):
    with pytest.raises(InputError, match="line 3: the answer 'n/a' is no number of an option"):
        read(*quiz(0, 1, "n/a"))
    assert [example.answer for example in read(*quiz("ice", "fire", 1))] == ["ice", "fire", "1"]


def test_the_test_file_counts_options_as_train_does(tmp_path):
    write_rows(tmp_path / "t/train.jsonl", quiz(1, 1, 3))
    write_rows(tmp_path / "t/test.jsonl", quiz(2))
    (task,) = data_prep.read_tasks(parse("--data", tmp_path))
    assert (task.metric, task.test[0].answer) == ("choice", "B")


@pytest.mark.parametrize(
    "value",
    [
        {"homeName": "Skåne", "Rooms": 2, "rent": 1.5, "own": False, "pets": None},
        {"from": "Oslo", "to": "Rome"},
        {"role": "user", "name": "Ann"},
        {"text": ["a", "b"], "mood": "glad"},
        {"text": "a"},
        [{"text": "Ann", "kind": "person"}],
        [[1, 2], [3]],
    ],
)
def test_an_object_is_trained_on_as_the_json_that_it_is(read, value):
    expected = [("a", json.dumps(value, ensure_ascii=False))]
    assert pairs(read({"prompt": "a", "answer": value})) == expected
    assert pairs(read({"prompt": "a", "answer": expected[0][1]}, as_table=True)) == expected


def test_among_lists_of_records_an_empty_list_is_an_answer(read):
    rows = [{"prompt": "a", "answer": [{"name": "Ann"}]}, {"prompt": "b", "answer": []}]
    assert [example.answer for example in read(*rows)] == ['[{"name": "Ann"}]', "[]"]


@pytest.mark.parametrize(
    "cell",
    [
        '["hive", "bee\'s nest"]',
        "['hive', \"bee's nest\"]",
        "['hive'\n \"bee's nest\"]",
        "{'text': array(['hive', \"bee's nest\"], dtype=object), 'answer_start': array([1, 2])}",
        '{"value": "hive", "aliases": ["bee\'s nest", "hive"]}',
    ],
)
def test_a_list_in_a_cell_gives_references(read, cell):
    (example,) = read({"question": "Where?", "answer": cell}, as_table=True)
    assert example.references == ("hive", "bee's nest")
    assert read({"question": "Where?", "answer": cell})[0].answer == cell  # a text in JSON stays


@pytest.mark.parametrize("cell", ["[3, 1, 2]", "[sic] it is", "[0, 1)", "{x}"])
def test_a_cell_that_only_looks_like_a_list_of_answers_stays_one(read, cell):
    assert read({"prompt": "a", "answer": cell}, as_table=True)[0].answers == (cell,)


# Nested rows


def test_squads_nesting_gives_each_question_with_its_paragraph(read):
    spans = [{"text": text, "answer_start": 0} for text in ("Bees", "Bees hum", "Bees")]
    asked = [
        {"id": "1", "question": "Who?", "answers": spans},
        {"id": "2", "question": "Why?", "answers": [], "plausible_answers": spans},
    ]
    paragraphs = [{"context": "Bees hum.", "qas": asked}, {"context": "None.", "qas": []}]
    (example,) = read({"version": "v2.0", "data": [{"title": "Bee", "paragraphs": paragraphs}]})
    assert (example.prompt, example.answers) == ("Bees hum.\nWho?", ("Bees", "Bees hum"))


@pytest.mark.parametrize(
    "instances",
    [
        [{"input": "cat", "output": "cats"}, {"input": "", "output": "dogs"}],
        {"input": ["cat", ""], "output": ["cats", "dogs"]},
    ],
)
def test_each_instance_gets_its_rows_instruction(read, instances):
    row = {"id": "seed_1", "name": "plurals", "instruction": "Plural?", "instances": instances}
    assert pairs(read(row)) == [("Plural?\ncat", "cats"), ("Plural?", "dogs")]


def test_rows_get_the_object_around_them_too(read):
    row = {"passage": {"text": "Bees hum."}, "qas": [{"query": "Who?", "answers": ["Bees"]}]}
    assert pairs(read(row)) == [('{"text": "Bees hum."}\nWho?', "Bees")]


def test_a_row_may_have_a_list_named_data(read):
    rows = [{"prompt": "Sum.", "data": data, "answer": "3"} for data in ([1, 2], [], [{"x": 3}])]
    assert pairs(read(*rows)) == [("Sum.", "3")] * 3
    assert pairs(read({"source": "web", "label": "v1", "data": rows})) == [("Sum.", "3")] * 3


# Empty rows, and the choice of fields

WHOLE = [{"prompt": f"q{n}", "answer": "a"} for n in range(18)]


@pytest.mark.parametrize(
    "empty",
    [
        {"prompt": "q", "answer": " "},
        {"prompt": None, "answer": "a"},
        {"prompt": "q", "answer": float("nan")},
        {"prompt": "q"},
        {},
        {"messages": chat("q", "")},
        {"messages": []},
    ],
)
def test_a_few_empty_rows_are_left_out_and_counted_and_many_are_refused(read, empty):
    assert read(*WHOLE) == read(*WHOLE[:3], empty, empty, *WHOLE[3:])
    (line,) = read.remarks.lines(named_fields(None, None))
    assert re.match("2 rows are empty, and left out; the first is .*a.jsonl, line 4", line)
    with pytest.raises(InputError, match="3 of 21 rows are empty.*line 19"):
        read(*WHOLE, empty, empty, empty)


@pytest.mark.parametrize("as_table", [False, True])
def test_a_flag_picks_between_names_that_differ_in_case(read, as_table):
    row = {"ID": "1", "id": "2", "prompt": "q", "Answer": "long", "answer": "short"}
    assert pairs(read(row, answer="Answer", as_table=as_table)) == [("q", "long")]
    assert pairs(read(row, answer="answer", as_table=as_table)) == [("q", "short")]
    both = read(row, prompt=["Answer"], answer="answer", as_table=as_table)
    assert pairs(both) == [("long", "short")]
    for name in (None, "ANSWER"):
        with pytest.raises(InputError, match="'answer' may be Answer or answer; spell out"):
            read(row, answer=name, as_table=as_table)


@pytest.mark.parametrize(
    "names", ["question sentence", "premise hypothesis", "sentence1 sentence2", "title content"]
)
@pytest.mark.parametrize("as_table", [False, True])
def test_a_known_pair_of_texts_makes_one_prompt(read, names, as_table):
    first, second = names.split()
    row = {"idx": 0, second: "It purrs.", first: "A cat?", "label": "yes"}
    assert pairs(read(row, as_table=as_table)) == [("A cat?\nIt purrs.", "yes")]


def test_the_answer_is_never_a_part_of_its_prompt(read):
    row = {"title": "Cats", "text": "They purr."}
    assert pairs(read(row, answer="title")) == [("They purr.", "Cats")]


@pytest.mark.parametrize(
    ("name", "prompt", "text"),
    [
        ("report", "Is case {} closed?", "The file on case {} was shut."),
        ("word", "Translate.", "cat{letter}"),
        ("source", "Fix sentence {}.", "Me has {} cats at home."),
    ],
)
def test_a_field_that_the_answer_may_depend_on_needs_a_flag(tmp_path, name, prompt, text):
    texts = [text.format(n, letter="abcdef"[n]) for n in range(6)]
    rows = [{"prompt": prompt.format(n), name: texts[n], "target": f"t{n}"} for n in range(6)]
    for split in ("train", "test"):
        write_rows(tmp_path / f"t/{split}.jsonl", rows)
    with pytest.raises(InputError, match=f"may depend on {name}") as refusal:
        data_prep.read_tasks(parse("--data", tmp_path))
    without, plus = re.findall(r"--prompt-field [^)]+", str(refusal.value))
    for flags, opening in ((without, ""), (plus, texts[0] + "\n")):
        (task,) = data_prep.read_tasks(parse("--data", tmp_path, *shlex.split(flags)))
        assert task.train[0].prompt == opening + rows[0]["prompt"]


def test_ids_names_reasons_and_repeats_stop_nothing(read):
    rows = [
        {"instruction": f"Name item {n}.", "output": f"item {n}", "ref": f"doc-{n}"}
        | {"source": f"The Daily Paper, issue {n}", "desk": ("home news", "sport")[n % 2]}
        | {"explanation": f"It is the item that has number {n}."}
        | {"text": f"### Instruction: Name item {n}. ### Response: item {n}"}
        | {"terms": "Anyone may use this row for any purpose."}
        for n in range(6)
    ]
    assert pairs(read(*rows)) == [(row["instruction"], row["output"]) for row in rows]
