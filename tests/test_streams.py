import itertools

import pytest
from support import file_bytes, read_lines, results, script, toy_rows, write_rows

import data_prep
from data_prep import InputError
from ilora_core.data.fields import read_examples
from ilora_core.datasets import streams
from ilora_core.run.settings import PAPER


def medical(n, base=1, **changes):
    options = {f"op{letter}": f"{letter}{n}" for letter in "abcd"}
    return {"question": f"Q{n}?", **options, "cop": n % 4 + base, "choice_type": "single"} | changes


def legal(n, answer=("B",)):
    return {"statement": f"问{n}", "option_list": {c: f"{c}{n}" for c in "ABCD"}, "answer": answer}


@pytest.fixture
def build(tmp_path):
    for name in streams.TRACE_TASKS:
        write_rows(tmp_path / name / "train.json", toy_rows("copy", 12))
        write_rows(tmp_path / name / "test.json", toy_rows("copy", 15)[10:])

    def paper(out, medmcqa, jecqa, *flags):
        files = {"trace": tmp_path, "out": tmp_path / out}
        files |= {"medmcqa": write_rows(tmp_path / "m.json", medmcqa)}
        files |= {"jecqa": write_rows(tmp_path / "j.json", jecqa)}
        data_prep.main(["paper", *(f"--{name}={path}" for name, path in files.items()), *flags])
        return tmp_path / out

    return paper


def assert_apart(folder):
    for task in folder.iterdir():
        splits = [{row["prompt"] for row in read_lines(path)} for path in task.iterdir()]
        assert len(splits) > 1 and not any(a & b for a, b in itertools.combinations(splits, 2))


def test_what_is_kept_and_left_out_is_counted(build, capsys):
    odd = [medical(40, choice_type="multi"), medical(41, cop=None), medical(0, question=" q0? ")]
    jecqa = [*map(legal, range(20)), legal(20, ["A", "C"]), legal(21, [])]
    folder = build("out", [*map(medical, range(40)), *odd], jecqa, "--max-test", "5")
    lines = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())
    assert lines["MedMCQA"] == (
        "kept 31 train, 5 test, 4 eval; left out 1 not single-choice, 1 without an answer, "
        "1 repeating an earlier question; fewer than the 5000 train, 5 eval asked for"
    )
    assert "14 train, 4 test, 2 eval; left out 1 not single-choice, 1 without" in lines["JEC-QA"]
    assert lines["FOMC"].startswith("kept 10 train, 5 test, 0 eval; left out 2 also in another")
    assert {path.name for path in folder.iterdir()} == set(PAPER["tasks"])
    assert_apart(folder)
    for row in read_lines(folder / "MedMCQA/train.jsonl"):
        n = int(row["prompt"].split("\nQ")[2].split("?")[0])
        assert row["answer"] == "ABCD"[n % 4] and f"\nC. c{n}\n" in row["prompt"]


def test_the_seed_alone_decides_and_cop_may_count_from_0(build):
    jecqa = [*map(legal, range(20))]
    one, zero = ([medical(n, base) for n in range(20)] for base in (1, 0))
    first = file_bytes(build("a", one, jecqa))
    assert first == file_bytes(build("b", zero, jecqa))
    assert first != file_bytes(build("c", one, jecqa, "--data-seed", "1"))


def test_unclear_or_unlabelled_files_write_nothing(build, tmp_path):
    with pytest.raises(InputError, match="pass --cop-base"):
        build("out", [medical(n, cop=2) for n in range(20)], [])
    with pytest.raises(InputError, match="JEC-QA: only 0 usable questions, 1 without an answer"):
        build("out", [*map(medical, range(20))], [legal(0, None)])
    assert not list(tmp_path.glob("*out*"))


def test_olora_gets_its_instruction_and_options(tmp_path):
    for task in ("TC/dbpedia", "SC/amazon", "TC/yahoo", "TC/agnews"):
        write_rows(tmp_path / task / "labels.json", [["good", "bad"]])
        for split in ("train", "test"):
            write_rows(tmp_path / task / f"{split}.json", [[{"sentence": split, "label": "bad"}]])
    data_prep.main(["olora", "--benchmark", str(tmp_path), "--out", str(tmp_path / "out")])
    question = "What is the sentiment of the following paragraph? Choose one from the option."
    assert read_lines(tmp_path / "out/amazon/test.jsonl") == [
        {"prompt": f"{question}\nOption: good, bad \ntest\nAnswer:", "answer": "bad"}
    ]


def test_olora_converts_what_it_finds_and_can_name_the_data_set(tmp_path, capsys):
    for task in ("COPA/COPA", "NLI/CB", "TC/yahoo"):
        write_rows(tmp_path / task / "labels.json", [["A", "B"]])
        for split in ("dev", "test") if "yahoo" in task else ("train", "dev", "test"):
            write_rows(tmp_path / task / f"{split}.json", [[{"sentence": split, "label": "B"}]])
    data_prep.main(["olora", f"--benchmark={tmp_path}", f"--out={tmp_path}/out", "--name-dataset"])
    files = [f"{task}/{split}.jsonl" for task in ("CB", "COPA") for split in ("test", "train")]
    assert sorted(file_bytes(tmp_path / "out")) == files
    assert "yahoo (no train.json), agnews," in capsys.readouterr().err
    nli, copa = (read_lines(tmp_path / "out" / file)[0]["prompt"] for file in files[::2])
    assert copa == "Task:COPA\nDataset:COPA\ntest\nAnswer:"
    assert nli.startswith("Task:NLI\nDataset:CB\nWhat is the logical relationship")
    with pytest.raises(InputError, match="holds no whole task"):
        data_prep.main(["olora", f"--benchmark={tmp_path}/TC", f"--out={tmp_path}/none"])


def test_oloras_own_files_give_the_prompts_of_its_published_samples(shared, tmp_path):
    data_prep.main(["olora", f"--benchmark={shared}/data/olora_official", f"--out={tmp_path}"])
    for task in ("CB", "COPA", "RTE", "SST-2", "WiC"):
        published = read_examples(shared / "data/olora_long" / task / "test.json")
        ours = {
            (row["prompt"], row["answer"]) for row in read_lines(tmp_path / task / "test.jsonl")
        }
        assert sum((e.prompt, e.answer) in ours for e in published) >= len(published) / 3


def test_superni_gets_its_prompt_and_every_reference_but_no_dev_split(tmp_path):
    for split in ("train", "dev", "test"):
        rows = [{"input": f"{split}{n}", "output": ["a", "b"] if n else "c"} for n in range(20)]
        task = {"Definition": ["Guess."], "Instances": [*rows, {"input": "x", "output": [""]}]}
        write_rows(tmp_path / "task1_x" / f"{split}.json", [task])
    data_prep.main(["superni", f"--superni={tmp_path}", f"--out={tmp_path}/out"])
    assert sorted(file_bytes(tmp_path / "out")) == ["task1_x/test.jsonl", "task1_x/train.jsonl"]
    test, train = map(read_lines, sorted(tmp_path.glob("out/*/*")))
    example = "Now complete the following example -\nInput: test1\nOutput: "
    assert test[1]["prompt"] == f"Definition: Guess.\n\n{example}"
    assert (test[0]["answer"], test[1]["answer"]) == ("c", ["a", "b"])
    assert {row["answer"][0] for row in train} == {"a", "b", "c"} and len(train) == 20
    (tmp_path / "task1_x/test.json").write_text('{"Instances": []}')
    with pytest.raises(InputError, match="test.json is no SuperNI task"):
        data_prep.main(["superni", f"--superni={tmp_path}", f"--out={tmp_path}/other"])


@pytest.mark.slow
def test_ilora_runs_on_the_eight_published_tasks(shared, tiny_model, tmp_path):
    paths = {"trace": "trace", "medmcqa": "medmcqa/dev.json", "jecqa": "jecqa/0_train.json"}
    files = [f"--{name}={shared / 'data' / path}" for name, path in paths.items()]
    data_prep.main(["paper", *files, "--out", str(tmp_path / "data")])
    assert_apart(tmp_path / "data")
    small = "--max-train 4 --max-test 1 --epochs 1 --max-prompt-tokens 40 --max-answer-tokens 2"
    where = f"--model {tiny_model} --data {tmp_path}/data --out {tmp_path}/run"
    script("ilora").main(f"--preset paper {small} {where}".split())
    metrics = "choice choice rouge-l choice exact sari choice choice"
    assert results(tmp_path / "run")["metrics"] == metrics.split()
