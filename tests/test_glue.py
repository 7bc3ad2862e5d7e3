import csv
import gzip
import json
import shutil

import pyarrow.parquet
import pytest
from support import file_bytes, read_lines, results

from bert_forgetting import glue
from bert_forgetting.common import encoder, finetune
from data_prep import InputError


@pytest.fixture(scope="module")
def made_up(tmp_path_factory):
    """Every task in the official layout, with quotes that a CSV reader would trip over."""
    folder = tmp_path_factory.mktemp("glue")

    def write(name, layout, labelled):
        rows = [["index", *layout.texts, layout.label]]
        for n in range(6):
            label = layout.classes[n % len(layout.classes)] if layout.classes else str(n / 2)
            rows.append([str(n), *[f'"a dog {n}'] * len(layout.texts), label])
        rows = [row if labelled else row[:-1] for row in rows]
        if name.startswith("CoLA") and labelled:
            rows = [["source", label, "", text] for _, text, label in rows[1:]]
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(
            "".join("\t".join(row) + "\n" for row in rows), encoding="utf-8-sig"
        )

    for task, layout in glue.LAYOUTS.items():
        write(f"{task}/train.tsv", layout, True)
        for part in ("_matched", "_mismatched") if task == "MNLI" else ("",):
            write(f"{task}/dev{part}.tsv", layout, True)
            write(f"{task}/test{part}.tsv", layout, False)
    write("diagnostic/diagnostic-full.tsv", glue.DIAGNOSTIC, True)
    return folder


def run(model, data, out, *extra):
    glue.main(
        ["--model", str(model), "--data", str(data), "--out", str(out), "--epochs", "1", *extra]
    )
    return results(out)


def test_every_task_is_scored_and_submitted(tiny_bert, made_up, tmp_path):
    scores = run(tiny_bert, made_up, tmp_path)
    assert set(scores["scores"]) == set(glue.TASKS)
    assert list(scores["scores"]["MNLI"]) == ["accuracy_matched", "accuracy_mismatched"]
    assert scores["majority"]["RTE"] == {"accuracy": 50}
    files = {path.stem: path.read_text().splitlines() for path in tmp_path.glob("submission/*.tsv")}
    assert set(files) == set(glue.TASKS) - {"MNLI"} | {"MNLI-m", "MNLI-mm"}
    for lines in files.values():
        assert [line.split("\t")[0] for line in lines] == ["index", *"012345"]
    assert files["AX"][1].split("\t")[1] in glue.NLI and files["QNLI"][1].endswith("entailment")
    assert 0 <= float(files["STS-B"][1].split("\t")[1]) <= 5


def test_finished_tasks_are_kept_and_changed_data_is_refused(
    tiny_bert, made_up, tmp_path, monkeypatch
):
    data, out = shutil.copytree(made_up, tmp_path / "data"), tmp_path / "run"
    run(tiny_bert, data, out, "--tasks", "RTE")
    first = file_bytes(out / "RTE")
    assert list(run(tiny_bert, data, out, "--tasks", "RTE", "WNLI")["scores"]) == ["RTE", "WNLI"]
    assert file_bytes(out / "RTE") == first
    monkeypatch.delattr(encoder, "load_model")
    with pytest.raises(InputError, match="--seed is 0 there"):
        run(tiny_bert, data, out, "--seed", "1")
    (data / "RTE/dev.tsv").write_text("sentence1\tsentence2\tlabel\na\tb\tentailment")
    with pytest.raises(InputError, match="the content of RTE differs"):
        run(tiny_bert, data, out)


def steps_taken(model, data, out, flags=""):
    glue.main(
        f"--model {model} --data {data} --tasks RTE --batch-size 4 --out {out} {flags}".split()
    )
    return len(read_lines(out / "RTE/log.jsonl"))


@pytest.mark.parametrize(
    ("flags", "steps"),  # an epoch of these six rows has two steps
    [
        ("", 400),
        ("--min-steps 7", 8),
        ("--min-steps 7 --max-train 4", 7),
        ("--min-steps 0", 6),
        ("--epochs 1", 2),
    ],
)
def test_a_small_task_gets_whole_epochs_until_it_has_enough_steps(
    tiny_bert, made_up, tmp_path, flags, steps
):
    assert steps_taken(tiny_bert, made_up, tmp_path, flags) == steps


def test_a_run_of_format_2_keeps_its_three_epochs(tiny_bert, made_up, tmp_path):
    steps_taken(tiny_bert, made_up, tmp_path, "--min-steps 0")
    config = json.loads((tmp_path / "config.json").read_bytes()) | {"format": 2}
    del config["min_steps"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    shutil.rmtree(tmp_path / "RTE")  # as if it had stopped before this task
    assert steps_taken(tiny_bert, made_up, tmp_path) == 6


def test_a_constant_predictor_is_flagged(tiny_bert, made_up, tmp_path, capsys):
    scores = run(
        tiny_bert, made_up, tmp_path, "--tasks", "WNLI", "--max-train", "1", "--lr", "0.05"
    )
    assert scores["constant"] == ["WNLI"] and "constant predictor" in capsys.readouterr().out


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_spreadsheets_quotes_come_off_and_a_packed_file_is_found(quoting, tmp_path, capsys):
    texts = ['a "fine" film', '"dull"', "plain, long"]
    (tmp_path / "SST-2").mkdir()
    for split in ("train", "dev"):
        with gzip.open(tmp_path / f"SST-2/{split}.tsv.gz", "wt", newline="") as file:
            rows = [("sentence", "label"), *((text, 1) for text in texts)]
            csv.writer(file, delimiter="\t", quoting=quoting).writerows(rows)
    task = glue.read_task(tmp_path, "SST-2")
    assert [(item.pairs, item.label) for item in task.train] == [(((t,),), 1) for t in texts]
    assert "took a spreadsheet's quotes off" in capsys.readouterr().err


def test_glues_own_quotes_stay_and_a_stored_runs_digest_is_of_the_cells_as_written(tmp_path):
    def read(*texts):
        (tmp_path / "a.tsv").write_text("sentence\tlabel\n" + "".join(f"{t}\t1\n" for t in texts))
        return glue.read_items(tmp_path / "a.tsv", glue.LAYOUTS["SST-2"])

    assert read('"Stop."', '"No," he said')[0].pairs == (('"Stop."',),)
    cell = '"a ""fine"" film"'
    tasks = [finetune.Task("t", 2, x) for x in (read(cell), [finetune.Item(((cell,),), 1, 0)])]
    assert tasks[0].train != tasks[1].train and len(set(map(finetune._digest, tasks))) == 1


def test_labels_as_names_or_numbers_are_the_same():
    layout = glue.LAYOUTS["MNLI"]
    assert [
        glue.parse_label(text, layout, "") for text in ("contradiction", "2", " Contradiction")
    ] == [2] * 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sentence\tlabel\na\t1\nb\t2", "line 3: '2' is no label"),
        ("sentence\tlabel\na\t1\nb", "line 3: 1 cells, not 2"),
        ("sentence,label\na,1", "no tab-separated header"),
        ("sentence\tlabel\n", "has no rows"),
    ],
)
def test_a_bad_file_is_named(text, message, tmp_path):
    (tmp_path / "train.tsv").write_text(text)
    with pytest.raises(InputError, match=f"train.tsv.*{message}"):
        glue.read_items(tmp_path / "train.tsv", glue.LAYOUTS["SST-2"])


def test_the_published_files_give_their_row_counts_and_run(shared, tiny_bert, tmp_path):
    tasks = glue.read_tasks(shared / "data/glue", glue.TASKS)
    assert {task.name: (len(task.train), len(task.splits[0].items)) for task in tasks} == {
        **{"CoLA": (8551, 1043), "SST-2": (2000, 872), "MRPC": (3668, 408), "STS-B": (5749, 1500)},
        **{
            "QQP": (2000, 500),
            "MNLI": (2000, 500),
            "QNLI": (2000, 500),
            "RTE": (2490, 277),
            "WNLI": (635, 71),
        },
    }
    scores = run(tiny_bert, shared / "data/glue", tmp_path, "--max-train", "8", "--max-test", "8")
    assert set(scores["scores"]) == set(glue.TASKS)


@pytest.mark.parametrize(
    ("name", "texts", "classes"),
    [
        ("SST-2", ["sentence"], ["negative", "positive"]),
        ("MRPC", ["sentence1", "sentence2"], ["not_equivalent", "equivalent"]),
        ("RTE", ["sentence1", "sentence2"], ["entailment", "not_entailment"]),
        ("WNLI", ["sentence1", "sentence2"], ["not_entailment", "entailment"]),
        ("MNLI", ["premise", "hypothesis"], ["entailment", "neutral", "contradiction"]),
    ],
)
def test_hugging_faces_parquet_files_give_the_same_items(made_up, tmp_path, name, texts, classes):
    folder = tmp_path / name.lower().replace("-", "")
    folder.mkdir()
    features = {"label": {"_type": "ClassLabel", "names": classes}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    columns = {text: [f'"a dog {n}' for n in range(6)] for text in texts}
    parts = ["_matched", "_mismatched"] if name == "MNLI" else [""]
    for split in ["train", *(kind + part for kind in ("validation", "test") for part in parts)]:
        labels = [-1 if "test" in split else n % len(classes) for n in range(6)]
        table = pyarrow.table(columns | {"label": labels}, metadata=metadata)
        pyarrow.parquet.write_table(table, folder / f"{split}-00000-of-00001.parquet")
    assert finetune.present_tasks(tmp_path, glue.TASKS) == [name]
    ours, official = (glue.read_task(data, name) for data in (tmp_path, made_up))
    assert ours.train == official.train and len(ours.splits) == 2 * len(parts)
    assert all(a.items == b.items for a, b in zip(ours.splits, official.splits, strict=False))
