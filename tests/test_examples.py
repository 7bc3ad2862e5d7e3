"""The examples take the steps of ilora.py, and the lesson and the walkthrough fit today's code."""

import itertools
import json
import math
import re
import runpy
from types import SimpleNamespace

import matplotlib
import pytest
import torch
from matplotlib.image import imread
from peft import LoraConfig, get_peft_model
from support import (
    ROOT,
    flat,
    make_tokenizer,
    run_forked,
    script,
    state,
    stock_text,
    tokenized_tasks,
    toy_rows,
    trainable,
    write_rows,
)
from test_ilora import algorithm_1
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq, Trainer, TrainingArguments

import eval
from data_prep import batch_at, draw
from examples import minimal
from examples.trainer import ILoRA


@pytest.mark.parametrize(
    ("method", "name", "weights"),
    [("I-LoRA", "ilora", "slow"), ("replay", "er", "theta"), ("plain-tuning", "seq", "theta")],
)
def test_minimal_takes_the_steps_of_the_script(tiny_model, method, name, weights, tmp_path):
    stream = minimal.make_stream(size=40)
    for task, splits in stream.items():
        for split, pairs in zip(("train", "test"), splits, strict=True):
            rows = [{"prompt": prompt, "answer": answer} for prompt, answer in pairs]
            write_rows(tmp_path / "data" / task / f"{split}.jsonl", rows)
    assert minimal.read_stream(tmp_path / "data", list(stream)) == stream
    data = ["--data", str(tmp_path / "data"), "--tasks", *stream, "--max-answer-tokens", "9"]
    data += ["--epochs", "1", "--lora-targets", "query-value", "--no-verdict", "--max-test", "1"]
    data += ["--memory-fraction", "0.1"] if name != "seq" else []
    data += ["--no-logit-adjustment"] if name == "ilora" else []
    script(name).main(["--model", str(tiny_model), *data, "--out", str(tmp_path / "run")])
    tasks = {task: minimal.tokenize(make_tokenizer(), rows) for task, (rows, _) in stream.items()}
    *_, slow = minimal.learn(str(tiny_model), tasks, *minimal.METHODS[method])
    expected = state(tmp_path / "run")[weights]
    torch.testing.assert_close(flat(trainable(slow)), expected, rtol=0, atol=2e-5)


def test_minimal_answers_in_a_batch_as_generate_does_for_each_prompt_alone(tiny_model):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny_model), make_tokenizer()
    rows = [(prompt, "abc") for prompt in ("a", "a longer prompt", "12 3")]
    alone = [stock_text(model, tokenizer, tokenizer.encode(prompt), 5) for prompt, _ in rows]
    assert minimal.predict(model, tokenizer, rows) == alone and any(alone)


def test_minimal_writes_what_eval_scores(tiny_model, tmp_path, capsys):
    for task, answers in {"one": "aaaaaaaaab", "two": "a"}.items():
        rows = [{"prompt": f"{task} {n}", "answer": "a"} for n in range(24)]
        write_rows(tmp_path / "data" / task / "train.jsonl", rows)
        rows = [{"prompt": f"{task} {n}0", "answer": a} for n, a in enumerate(answers)]
        write_rows(tmp_path / "data" / task / "test.jsonl", rows)
    argv = [str(tiny_model), "--data", str(tmp_path / "data"), "--out", str(tmp_path / "out")]
    minimal.main(argv)
    assert len(re.findall(r"^after \w+( +\d+){2}$", capsys.readouterr().out, re.MULTILINE)) == 6
    for method in ("plain-tuning", "replay", "I-LoRA"):
        scores = []
        for task in ("one", "two"):
            path = tmp_path / "out" / method / f"2-{task}.jsonl"
            eval.main(["predictions", str(path), "--metric", "exact"])
            scores.append(json.loads(capsys.readouterr().out)["score"])
        eval.main(["matrix", str(tmp_path / "out" / method / "scores.csv")])
        assert json.loads(capsys.readouterr().out)["acc"] == pytest.approx(sum(scores) / 2)
    with pytest.raises(SystemExit, match="not an empty folder"):
        minimal.main(argv)


def test_minimal_holds_rows_out_of_a_single_file_and_names_a_bad_line(tmp_path):
    path = write_rows(tmp_path / "copy.jsonl", 2 * toy_rows("copy", 20))
    [(train, test)] = minimal.read_stream(tmp_path, None).values()
    assert len(test) == 4 and len({*train, *test}) == 20 and not set(train) & set(test)
    path.write_text(path.read_text() + '{"question": "a"}')
    with pytest.raises(SystemExit, match="copy.jsonl, line 41"):
        minimal.read_stream(tmp_path, None)


def test_minimal_marks_every_line_of_algorithm_1():
    source = (ROOT / "examples/minimal.py").read_text(encoding="utf-8")
    assert re.findall(r"# (\d+):", source) == [str(line) for line in range(1, 18)]


def with_lora(folder):
    base = AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(0)
    return get_peft_model(base, LoraConfig(r=2, lora_alpha=16, task_type="CAUSAL_LM"))


class OraclesOrder(torch.utils.data.Sampler):
    def __init__(self, size, t):
        self.size, self.t, self.epochs = size, t, itertools.count()

    def __len__(self):
        return self.size

    def __iter__(self):
        yield from batch_at(range(self.size), next(self.epochs), self.size, (0, self.t))


def learn_as_the_oracle(trainer_class, arguments, make_options, model, tasks, accumulation):
    """Only the choice of examples and the schedule are set here. Returns both learners."""
    ilora = ILoRA(model, gamma=30, beta=0.8, memory_fraction=0.25, memory_batch_size=3)
    sizes = {"per_device_train_batch_size": 5 // accumulation, "num_train_epochs": 2}
    for t, task in enumerate(tasks):
        size = len(task.train) + len(ilora.replay_buffer)
        steps = 2 * math.ceil(size / 5)
        seeds = iter([*((0, "recall", t, step) for step in range(steps)), (0, "keep", task.name)])
        ilora.random = SimpleNamespace(sample=lambda *args, seeds=seeds: draw(*args, next(seeds)))
        optimizer = torch.optim.AdamW(trainable(model), lr=2e-3, weight_decay=0)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step, steps=steps: min(1, (step + 1) / round(0.2 * steps))
        )
        rows = [
            {"input_ids": list(e.ids), "labels": [-100] * len(e.prompt_ids) + list(e.answer_ids)}
            for e in task.train
        ]
        args = arguments(gradient_accumulation_steps=accumulation, **sizes)
        options = make_options(rows) | {"optimizers": (optimizer, schedule)}
        trainer = trainer_class(model=model, args=args, **options)
        trainer._get_train_sampler = lambda *_, size=size, t=t: OraclesOrder(size, t)
        ilora.train(trainer)
    fast = flat(trainable(model))
    ilora.load_slow_learner()
    return fast, flat(trainable(model))


@pytest.fixture(scope="module")
def oracle(tiny_model, flags):
    return algorithm_1(tiny_model, tokenized_tasks(*flags), 30, 0.8, 1, 3)[:2]


@pytest.mark.parametrize(("library", "accumulation"), [("stock", 1), ("stock", 5), ("trl", 1)])
def test_the_trainer_is_algorithm_1(oracle, tiny_model, flags, library, accumulation, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    plain = {"output_dir": tmp_path, "use_cpu": True, "bf16": False, "save_strategy": "no"}
    if library == "trl":
        trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
        trainer_class, config = trl.SFTTrainer, trl.SFTConfig
        options, as_dataset = {"processing_class": tokenizer}, datasets.Dataset.from_list
    else:
        trainer_class, config = Trainer, TrainingArguments
        options, as_dataset = {"data_collator": DataCollatorForSeq2Seq(tokenizer)}, list
    learners = learn_as_the_oracle(
        trainer_class,
        lambda **sizes: config(**plain, **sizes),
        lambda rows: options | {"train_dataset": as_dataset(rows)},
        with_lora(tiny_model),
        tokenized_tasks(*flags),
        accumulation,
    )
    torch.testing.assert_close(learners, oracle, rtol=0, atol=2e-5)


def print_slow_learner(model_folder, batch_size):
    model = with_lora(model_folder)
    ilora = ILoRA(model, gamma=30, memory_fraction=0.5)
    sizes = {"per_device_train_batch_size": batch_size, "num_train_epochs": 1}
    for t in range(2):
        rows = [{"input_ids": [0, 5 + n, t, 1], "labels": [-100, -100, t, 1]} for n in range(16)]
        args = TrainingArguments(use_cpu=True, learning_rate=2e-3, save_strategy="no", **sizes)
        ilora.train(Trainer(model, args, train_dataset=rows))
    print(json.dumps(flat(ilora.slow.values()).tolist()))


@pytest.mark.slow
def test_the_trainer_on_two_processes_matches_one(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    print_slow_learner(tiny_model, 8)
    done = run_forked(print_slow_learner, tiny_model, 4, processes=2)
    assert done.returncode == 0, done.stderr
    lines = (capsys.readouterr().out + done.stdout).splitlines()
    one, *two = (json.loads(line) for line in lines if line.startswith("["))
    torch.testing.assert_close(two, [one, one], rtol=0, atol=2e-5)


def test_sft_trainer_replays_the_text_that_it_tokenised(tiny_model, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    model = with_lora(tiny_model)
    ilora = ILoRA(model, memory_fraction=0.5)
    for task in ("copy", "count"):
        rows = [
            {"prompt": row["prompt"], "completion": row["answer"]} for row in toy_rows(task, 16)
        ]
        args = trl.SFTConfig(tmp_path, use_cpu=True, num_train_epochs=1, save_strategy="no")
        ilora.train(trl.SFTTrainer(model, args, train_dataset=datasets.Dataset.from_list(rows)))
    fast = flat(trainable(model))
    ilora.load_slow_learner()
    assert ilora.steps == 2 + 3 and len(ilora.replay_buffer) == 16
    assert 0 < torch.dist(flat(trainable(model)), fast) < 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")
def test_the_tutorial_runs_from_top_to_bottom(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    notebook, names = json.loads((ROOT / "examples/tutorial.ipynb").read_bytes()), {}
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
        if "parameters" in cell["metadata"].get("tags", []):
            names["FLAGS"] += ["--model", str(tiny_model), "--max-train", "10", "--max-test", "2"]
    printed = capsys.readouterr().out
    assert [names[run]["method"] for run in ("plain", "replay", "both")] == ["seq", "er", "ilora"]
    assert printed.count("Repeat the last word.") == 4 and "last-word ends at" in printed
    assert [len(axes.lines) for axes in names["panels"]] == [2, 2, 2]
    names["plt"].close("all")


def test_the_walkthrough_quotes_ilora_py():
    page = (ROOT / "docs/walkthrough.md").read_text(encoding="utf-8")
    source = (ROOT / "ilora.py").read_text(encoding="utf-8")
    quoted = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)).splitlines()
    assert quoted and [line for line in quoted if line.strip() not in source] == []


@pytest.mark.usefixtures("pictures")
def test_the_diagrams_source_draws_a_picture_of_the_stored_size(tmp_path):
    runpy.run_path(str(ROOT / "docs/diagram.py"))["draw"](tmp_path / "diagram.png")
    drawn, stored = (imread(folder / "diagram.png") for folder in (tmp_path, ROOT / "docs"))
    assert drawn.shape == stored.shape and drawn.std() > 0.05
