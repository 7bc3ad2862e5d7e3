"""A run keeps the rows that it read, and needs the user's files no more."""

import json
import shutil

import pytest
from support import (
    file_bytes,
    predictions,
    read_lines,
    results,
    run_forked,
    run_until_killed,
    script,
    state,
    toy_rows,
    write_rows,
)

import eval
import export
from analysis import connectivity, forgetting, geometry
from data_prep import InputError


@pytest.fixture
def files(tmp_path):
    march = write_rows(tmp_path / "files/march.jsonl", toy_rows("copy", 20))
    return march, write_rows(tmp_path / "files/april.jsonl", toy_rows("count", 20))


def train(*argv, name="ilora"):
    return script(name).main([str(word) for word in argv])


def edit(path):
    write_rows(path, toy_rows("reverse", 12))


def move(path):
    path.rename(path.with_name("moved.jsonl"))


def delete(path):
    path.unlink()


@pytest.mark.parametrize("change", [edit, move, delete])
def test_a_run_resumes_and_continues_without_its_file(flags, files, change, tmp_path, capsys):
    (march, april), flags = files, [*flags, "--own-samples", "0", "--checkpoint-every", "1"]
    train(*flags, "--data", march, april, "--out", tmp_path / "both")
    argv = [*flags, "--data", str(march), "--out", str(tmp_path / "march")]
    assert run_forked(run_until_killed, "ilora", argv, 3).returncode == -9
    change(march)
    if change is edit:
        with pytest.raises(InputError, match="march.jsonl differs.*leave out --data.*--continue-f"):
            train(*argv)
        argv = argv[-2:]
    train(*argv)
    train("--continue-from", tmp_path / "march", "--data", april, "--out", tmp_path / "april")
    assert state(tmp_path / "april")["slow"].equal(state(tmp_path / "both")["slow"])

    shutil.rmtree(march.parent)
    shutil.rmtree(tmp_path / "march")
    capsys.readouterr()
    eval.main(["run", str(tmp_path / "april")])
    scores = json.loads(capsys.readouterr().out)["scores"]
    assert list(scores.values()) == results(tmp_path / "both")["R"][-1]


def test_the_analyses_and_other_splits_need_no_file_either(flags, toy_data, tmp_path, capsys):
    data, run = shutil.copytree(toy_data, tmp_path / "data"), tmp_path / "run"
    for task in ("copy", "count"):
        write_rows(data / task / "eval.jsonl", toy_rows(task, 24)[21:])
    tasks = ["--tasks", "copy:edit", "count:edit", "--max-test", "2"]
    train(*flags, "--data", data, *tasks, "--out", run)

    def measure(out):
        capsys.readouterr()
        eval.main(["run", str(run), "--split", "eval", "--max-test", "3", *read])
        eval.main(["run", str(run), "--max-test", "5", *read])
        scores = capsys.readouterr().out
        connectivity.main([str(run), "--points", "2", "--out", str(out)])
        geometry.main([str(run), "--points", "2", "--out", str(out)])
        brief = ["--samples", "4", "--answer-tokens", "2", "--scales", "1"]
        forgetting.main([str(run), *brief, "--out", str(out)])
        return scores, file_bytes(out, "*.json")

    read = ["--data", str(data)]
    before = measure(tmp_path / "before")
    shutil.rmtree(data)
    read = []
    assert measure(tmp_path / "after") == before


def test_the_stored_rows_are_those_trained_and_scored_and_no_export_has_any(flags, files, tmp_path):
    run = tmp_path / "run"
    train(*flags, "--data", files[0], "--max-train", 7, "--verdict", "--out", run, name="seq")
    trained, scored = (read_lines(run / f"data/march/{part}.jsonl") for part in ("train", "scored"))
    rows = read_lines(files[0])
    assert len(trained) == 7 and all(row in rows and row not in scored for row in trained)
    assert [row["prompt"] for row in predictions(run)["1-march.jsonl"]] == [
        row["prompt"] for row in scored
    ]
    export.main([str(run), "--out", str(tmp_path / "model")])
    written = b"".join(file_bytes(tmp_path / "model").values())
    assert not [row for row in rows if row["prompt"].split("\n")[0].encode() in written]


def test_the_same_rows_in_another_format_are_no_change_but_a_new_file_is(flags, files, tmp_path):
    argv = [*flags, "--data", files[0].parent, "--out", tmp_path / "run"]
    first = train(*argv, name="seq")
    files[0].write_text(json.dumps(read_lines(files[0]), indent=2))
    assert train(*argv, name="seq") == first
    write_rows(files[0].with_name("may.jsonl"), toy_rows("reverse", 20))
    with pytest.raises(InputError, match="may.jsonl differs.*--continue-from"):
        train(*argv, name="seq")


def test_a_new_file_of_the_old_name_is_a_new_task_though_the_old_is_gone(flags, tmp_path):
    march = write_rows(tmp_path / "march/chats.jsonl", toy_rows("copy", 20))
    april = write_rows(tmp_path / "april/chats.jsonl", toy_rows("count", 20))
    train(*flags, "--data", march, "--out", tmp_path / "first", name="seq")
    shutil.rmtree(march.parent)
    argv = ["--continue-from", tmp_path / "first", "--data", april, "--out", tmp_path / "second"]
    for _ in range(2):
        assert train(*argv, name="seq")["tasks"] == ["chats", "april-chats"]


def test_damaged_rows_are_named(trained, tmp_path):
    run = shutil.copytree(trained("seq"), tmp_path / "run")
    path = run / "data/copy/train.jsonl"
    write_rows(path, read_lines(path)[1:])
    with pytest.raises(InputError, match="copy/train.jsonl is missing or damaged"):
        eval.main(["run", str(run)])


def test_kept_prompts_are_half_of_iloras_samples_and_are_stored_too(flags, files, tmp_path):
    keep = tmp_path / "keep.txt"
    keep.write_text("one\ntwo\nthree\nfour\n")
    first, own = tmp_path / "first", ["--own-samples", 8, "--keep-prompts", keep]
    train(*flags, "--data", files[0], *own, "--out", first)
    [path] = first.glob("samples/own-*")
    assert {"one", "two", "three", "four"} & {row["prompt"] for row in read_lines(path)}
    keep.unlink()
    train("--continue-from", first, "--data", files[1], "--out", tmp_path / "second")
    assert file_bytes(tmp_path / "second/samples") == file_bytes(first / "samples")
