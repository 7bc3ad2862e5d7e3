import pytest
from support import file_bytes, read_lines, write_rows

import data_prep
from data_prep import InputError

TASKS = {"dbpedia": "Type:", "amazon": "Rating:", "yahoo": "Topic:", "agnews": "Section:"}


def row(text, answer="Sports"):
    return {"prompt": f"Which?\nOption: Sports, Health \n{text}\nAnswer:", "answer": answer}


@pytest.fixture
def build(tmp_path):
    def titles(train, test, out="out", *flags):
        for task in TASKS:
            write_rows(tmp_path / "olora" / task / "train.jsonl", train)
            write_rows(tmp_path / "olora" / task / "test.jsonl", test)
        data_prep.main(["titles", f"--olora={tmp_path}/olora", f"--out={tmp_path / out}", *flags])
        return tmp_path / out

    return titles


def prompts(folder):
    splits = ("train", "eval", "test")
    return [{line["prompt"] for line in read_lines(folder / f"{s}.jsonl")} for s in splits]


def test_an_example_is_a_title_a_cue_and_one_word(build):
    test = [
        row("Title: Lake  Bled\nText: A lake in Slovenia.", "Natural Place"),
        row("Question: Why is the sky blue?\nScattering.", "Science & Mathematics"),
        row("a b c d e f g h i j k l m n", "Very Positive"),
    ]
    out = build([row("Title: one"), row("Title: two")], test)
    for task, cue in TASKS.items():
        assert read_lines(out / task / "test.jsonl") == [
            {"prompt": f"Lake Bled {cue}", "answer": "nature"},
            {"prompt": f"Why is the sky blue? {cue}", "answer": "science"},
            {"prompt": f"a b c d e f g h i j k l {cue}", "answer": "great"},
        ]


def test_a_repeated_title_stays_in_one_split_and_the_seed_moves_no_test_row(build):
    train = [row(f"Title: t{n % 25}\nText: {n}") for n in range(75)]
    test = [row(f"Title: t{n}\nText: other") for n in range(20, 30)]
    out, again = build(train, test), build(train, test, "again")
    assert file_bytes(out) == file_bytes(again)
    trained, held, tested = prompts(out / "amazon")
    assert (len(trained), len(held), len(tested), len(trained | held | tested)) == (16, 4, 10, 30)
    other = prompts(build(train, test, "other", "--data-seed=1") / "amazon")
    assert other[1] != held and other[2] == tested


@pytest.mark.parametrize(
    "train, message",
    [
        ([row("a"), {"prompt": "no options", "answer": "x"}], "train.jsonl, line 2: no text below"),
        ([row("a"), row("")], "train.jsonl, line 2: no text below"),
        ([row("a", " ")], "line 1: .* or no answer"),
        ([], "train.jsonl has no rows"),
        ([row("a"), row("tested")], "dbpedia: train has too few titles"),
    ],
)
def test_bad_rows_are_named_and_nothing_is_written(build, tmp_path, train, message):
    with pytest.raises(InputError, match=message):
        build(train, [row("tested")])
    assert not (tmp_path / "out").exists()


def test_a_wrong_folder_is_named(tmp_path):
    with pytest.raises(InputError, match="dbpedia has no train file; give --olora"):
        data_prep.main(["titles", f"--olora={tmp_path}", f"--out={tmp_path}/out"])


def test_the_published_labels_stay_distinct(shared, tmp_path):
    data_prep.main(["titles", f"--olora={shared}/data/olora", f"--out={tmp_path}/out"])
    answers = [
        {e["answer"] for e in read_lines(tmp_path / "out" / t / "train.jsonl")} for t in TASKS
    ]
    assert [len(words) for words in answers] == [14, 5, 10, 4]
