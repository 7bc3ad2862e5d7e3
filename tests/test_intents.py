"""The streams of BANKING77 and CLINC150, and their presets."""

import csv
import json
from collections import Counter

import pytest
from support import SCRIPTS, read_lines, results, script

import data_prep
from data_prep import InputError


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Both data sets as they are published, with 77 or 150 made-up classes of 10 training rows."""
    folder = tmp_path_factory.mktemp("intents")
    names = [f"Class_{n}" for n in reversed(range(150))]

    def rows(split, count, classes):
        return [[f"{split} {name}\n{n}?", name] for name in classes for n in range(count)]

    for split, count in (("train", 10), ("test", 2)):
        leaked = [["TEST Class_149 0", "Class_149"]] if split == "train" else []
        with open(folder / f"{split}.csv", "w", newline="") as file:
            csv.writer(file).writerows(
                [["text", "category"], *rows(split, count, names[:77]), *leaked]
            )
    (folder / "categories.json").write_text(json.dumps(names[:77]))
    whole = {split: rows(split, 10, names) for split in ("train", "val", "test")}
    (folder / "data_full.json").write_text(json.dumps(whole | {"oos_train": [["hm", "oos"]]}))
    places = {"oos": 150} | {name: names.index(name) for name in sorted(names)}
    (folder / "class_order.json").write_text(json.dumps(places))
    return folder


def converted(name, source, out, *flags):
    data_prep.main([name, "--source", str(source), "--out", str(out), *flags])
    folders = sorted(out.iterdir(), key=lambda path: int(path.name.split("-")[1]))
    return [{path.stem: read_lines(path) for path in folder.iterdir()} for folder in folders]


@pytest.mark.parametrize(
    ("name", "tasks", "classes", "counts"),
    [("banking77", 7, 11, (4, 6, 2)), ("clinc150", 15, 10, (10, 6, 10))],
)
def test_classes_come_in_their_published_order(source, tmp_path, name, tasks, classes, counts):
    stream = converted(name, source, tmp_path)
    assert len(stream) == tasks
    for t, task in enumerate(stream):
        labels = [f"class {149 - t * classes - n}" for n in range(classes)]
        for split, count in zip(("train", "eval", "test"), counts, strict=True):
            assert Counter(row["answer"] for row in task[split]) == dict.fromkeys(labels, count)
    assert stream[0]["test"][0]["prompt"] == "test Class_149 0?\nIntent:"
    prompts = [row["prompt"] for task in stream for rows in task.values() for row in rows]
    assert len(set(prompts)) == len(prompts) and not any("TEST" in text for text in prompts)


def test_another_layout_is_named(tmp_path):
    for name in ("data_full.json", "class_order.json"):
        (tmp_path / name).write_text("[]")
    with pytest.raises(InputError, match="not laid out as clinc150 is.*download clinc150"):
        converted("clinc150", tmp_path, tmp_path / "out")


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_preset_gives_every_buffer_one_example_of_each_class(name):
    args = script(name).parse_flags(["--preset", "banking77", "--data", ".", "--out", "absent"])
    if "memory_size" in args:
        assert args.memory_size == 11 and args.balanced_memory
    else:
        assert "balanced_memory" not in args
    assert not args.chat_template and not vars(args).get("own_samples")


def test_a_preset_run_replays_every_earlier_class(source, tiny_model, tmp_path):
    converted("banking77", source, tmp_path / "data", "--train-rows", "2")
    flags = f"--preset banking77 --data {tmp_path}/data --model {tiny_model} --max-answer-tokens 1"
    script("er").main([*flags.split(), "--epochs", "1", "--out", str(tmp_path / "run")])
    found = results(tmp_path / "run")
    assert found["buffer"] == 66 and sum(x is not None for row in found["R"] for x in row) == 13


def test_a_typed_fraction_replaces_the_presets_size():
    flags = ["--preset", "clinc150", "--data", ".", "--memory-fraction", "0.5"]
    assert script("er").parse_flags(flags).memory_size is None


@pytest.mark.parametrize(("name", "tested"), [("banking77", 3080), ("clinc150", 4500)])
def test_the_published_files_keep_all_their_test_rows(shared, tmp_path, name, tested):
    stream = converted(name, shared / "data" / name, tmp_path)
    assert sum(len(task["test"]) for task in stream) == tested
