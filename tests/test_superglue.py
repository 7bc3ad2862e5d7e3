import shutil

import pytest
from sklearn.metrics import f1_score
from support import read_lines, results, write_rows
from transformers import AutoTokenizer

from bert_forgetting import superglue
from bert_forgetting.common.finetune import Item
from data_prep import InputError

NLI = {"premise": "a dog", "hypothesis": "a cat", "label": "entailment"}
ANSWERS = [{"text": "a dog", "idx": 7, "label": 1}, {"text": "a cow", "idx": 8, "label": 0}]
ROWS = {
    "BoolQ": {"question": "is it", "passage": "a dog", "label": True},
    "CB": NLI,
    "COPA": {"premise": "a", "choice1": "b", "choice2": "c d", "question": "cause", "label": 1},
    "MultiRC": {
        "passage": {"text": "a", "questions": [{"question": "who", "idx": 3, "answers": ANSWERS}]}
    },
    "ReCoRD": {
        "passage": {
            "text": "Ann met Bo Li",
            "entities": [{"start": 0, "end": 2}, {"start": 8, "end": 12}],
        },
        "qas": [{"query": "@placeholder left", "idx": 5, "answers": [{"text": "Bo Li"}]}],
    },
    "RTE": NLI,
    "WiC": {
        "sentence1": "a dog",
        "sentence2": "dogs",
        "start1": 2,
        "end1": 5,
        "start2": 0,
        "end2": 4,
        "label": False,
    },
    "WSC": {
        "text": "The  cat ate, as it does",
        "label": True,
        "target": {
            "span1_index": 0,
            "span1_text": "the  cat",
            "span2_index": 4,
            "span2_text": "it",
        },
    },
    "AX-b": {"sentence1": "a dog", "sentence2": "a cat", "label": "not_entailment"},
    "AX-g": NLI,
}


@pytest.fixture(scope="module")
def made_up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("superglue")
    for task, row in ROWS.items():
        for split in [task] if task.startswith("AX") else ["train", "val", "test"]:
            write_rows(folder / task / f"{split}.jsonl", [row | {"idx": n} for n in range(2)])
    return folder


def test_rows_become_the_right_inputs(made_up):
    items = {task.name: task.train for task in superglue.read_tasks(made_up, superglue.TASKS)}
    assert [(i.pairs[0][1], i.label) for i in items["ReCoRD"][:2]] == [
        ("Ann left", 0),
        ("Bo Li left", 1),
    ]
    assert [(i.pairs[0][1], i.label) for i in items["MultiRC"][:2]] == [
        ("who a dog", 1),
        ("who a cow", 0),
    ]
    assert [pair[1] for pair in items["COPA"][0].pairs] == ["b", "c d"]
    for task, words in {"WiC": ["dog", "dogs"], "WSC": ["The  cat", "it"]}.items():
        item = items[task][0]
        assert [item.pairs[0][n][start:end] for n, start, end in item.spans] == words


def test_every_task_is_scored_and_submitted(tiny_bert, made_up, tmp_path):
    superglue.main(
        f"--model {tiny_bert} --data {made_up} --epochs 12 --lr 0.01 --out {tmp_path}".split()
    )
    assert set(results(tmp_path)["scores"]) == set(superglue.TASKS)
    first = {path.stem: read_lines(path)[0] for path in tmp_path.glob("submission/*.jsonl")}
    # The model has learned its one row by heart, so each file holds that row's label.
    labels = {
        "BoolQ": "true",
        "CB": "entailment",
        "COPA": 1,
        "WiC": "false",
        "WSC": "True",
        "AX-g": "entailment",
    }
    assert all(first[task] == {"idx": 0, "label": label} for task, label in labels.items())
    assert first["ReCoRD"] == {"idx": 5, "label": "Bo Li"}
    answers = [{"idx": 7, "label": 1}, {"idx": 8, "label": 0}]
    assert first["MultiRC"] == {
        "idx": 0,
        "passage": {"questions": [{"idx": 3, "answers": answers}]},
    }


def test_a_long_passage_is_cut_to_the_models_own_limit(tiny_bert, tmp_path):
    model = shutil.copytree(tiny_bert, tmp_path / "model")
    AutoTokenizer.from_pretrained(model, model_max_length=40).save_pretrained(model)
    for split in ("train", "val"):
        write_rows(tmp_path / f"RTE/{split}.jsonl", [NLI | {"premise": "a dog " * 400, "idx": 0}])
    superglue.main(f"--model {model} --data {tmp_path} --epochs 1 --out {tmp_path}/run".split())
    assert read_lines(tmp_path / "run/RTE/log.jsonl")[0]["tokens"] == 40


def items(labels, questions, extras=None):
    extras = extras or [None] * len(labels)
    return [Item((), y, q, extra=e) for y, q, e in zip(labels, questions, extras, strict=True)]


def test_the_grouped_metrics_on_cases_worked_on_paper():
    labels, predictions = [0, 1, 2, 2, 1, 0], [0, 2, 2, 2, 1, 1]
    macro = f1_score(labels, predictions, average="macro")
    assert superglue.score_cb(items(labels, range(6)), predictions)["f1"] == pytest.approx(
        100 * macro
    )
    pairs = items([1, 0, 1, 1], [0, 0, 1, 1])
    assert superglue.score_multirc(pairs, [1, 0, 1, 0]) == {"f1": 80, "exact_match": 50}
    assert superglue.score_gender(pairs, [0, 0, 1, 0]) == {"gender_parity": 50, "accuracy": 50}
    candidates = [
        ("Ann", ["Bo"]),
        ("the Bo.", ["Bo"]),
        ("New York City", ["Ann", "York"]),
        ("Ann", ["Ann", "York"]),
    ]
    scores = superglue.score_record(items([0] * 4, [0, 0, 1, 1], candidates), [-2, -1, 5, 4])
    assert scores == {"f1": (100 + 50) / 2, "exact_match": 50}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": "maybe"}, "'maybe' is none of the labels"),
        ({"premise": 3}, "not a string"),
        ({"idx": None}, ""),
    ],
)
def test_a_bad_row_is_named(change, message, tmp_path):
    path = write_rows(tmp_path / "val.jsonl", [NLI | {"idx": 0}, NLI | {"idx": 1} | change])
    with pytest.raises(InputError, match=f"val.jsonl, line 2: .*{message}"):
        superglue.read_items(path, superglue.LAYOUTS["RTE"])


@pytest.mark.slow
def test_every_published_task_runs(shared, tiny_bert, tmp_path):
    small = "--epochs 1 --max-train 2 --max-test 2"
    superglue.main(
        f"--model {tiny_bert} --data {shared}/data/superglue {small} --out {tmp_path}".split()
    )
    assert set(results(tmp_path)["scores"]) == set(superglue.TASKS)
    rte = superglue.read_task(shared / "data/superglue", "RTE")
    assert [len(split.items) for split in rte.splits] == [277, 50, 1104, 356]
