"""Runs that start from all the weights, from another run, or from a user's adapter."""

import re
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import (
    GRADED,
    ROOT,
    TRAINING_SCRIPTS,
    file_bytes,
    flat,
    lora_model,
    make_model,
    make_tokenizer,
    parse,
    predictions,
    read_lines,
    results,
    script,
    slow_except,
    state,
    stock_loss,
    stock_text,
    tokenized_tasks,
    toy_rows,
    trainable,
    write_rows,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

import data_prep
from data_prep import InputError


def run(name, out, *argv):
    script(name).main([*map(str, argv), "--out", str(out)])
    return out


def train_plainly(model, examples, seed, lr):
    optimizer = torch.optim.AdamW(trainable(model), lr=lr, weight_decay=0)
    for step in range(data_prep.step_count(examples, 5, 1)):
        batch = data_prep.batch_at(examples, step, 5, seed)
        optimizer.zero_grad()
        (sum(stock_loss(model, e) for e in batch) / data_prep.answer_count(batch)).backward()
        torch.nn.utils.clip_grad_norm_(trainable(model), 1.0)
        optimizer.step()


@pytest.mark.parametrize("family", ["llama", "gpt2"])  # GPT-2's head is tied to its embeddings
def test_rank_0_trains_and_saves_all_weights_as_a_plain_loop_does(flags, family, tmp_path):
    flags = [*flags, "--model", make_model(family, tmp_path / "model"), "--tasks", "copy"]
    saved = (
        run("seq", tmp_path / "run", *flags, "--lora-rank", 0, "--warmup", 0) / "adapters/1-copy"
    )
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    start = flat(model.parameters())
    train_plainly(model, tokenized_tasks(*flags)[0].train, (0, 0), lr=1e-4)
    ours, expected = (flat(m.parameters()) for m in (model.from_pretrained(saved), model))
    assert torch.dist(ours, expected) < 0.01 * torch.dist(start, expected)
    assert AutoTokenizer.from_pretrained(saved).eos_token == "</s>"


def test_at_rank_0_ilora_without_its_loss_is_still_er(trained):
    ours = trained("ilora", "--lora-rank", 0, "--gamma", 0, "--no-logit-adjustment")
    er = trained("er", "--lora-rank", 0)
    assert torch.equal(state(ours)["theta"], state(er)["theta"])
    assert not torch.equal(state(ours)["slow"], state(er)["theta"])


@pytest.mark.parametrize("name", ["gpm", "l2p"])
def test_rank_0_is_refused_where_it_has_no_meaning(flags, name, tmp_path):
    with pytest.raises(InputError, match="leave out --lora-rank 0"):
        run(name, tmp_path, *flags, "--lora-rank", 0)


@pytest.mark.parametrize(
    "name", slow_except(sorted({*TRAINING_SCRIPTS} - {"mtl"}), "ilora", "inflora")
)
def test_two_tasks_and_then_a_third_are_three_in_one_go(trained, name, tmp_path):
    first, whole = trained(name, "--tasks", "copy", "count"), trained(name)
    before = file_bytes(first)
    run(name, tmp_path, "--continue-from", first, "--tasks", "copy", "count", "reverse")
    assert file_bytes(tmp_path, "adapters/**/*") == file_bytes(whole, "adapters/**/*")
    assert predictions(whole).keys() - predictions(tmp_path).keys() == {"1-reverse.jsonl"}
    assert predictions(tmp_path).items() <= predictions(whole).items()
    assert all(results(tmp_path)[key] == results(whole)[key] for key in ("acc", "bwt", "fwt"))
    log = (tmp_path / "log.jsonl").read_bytes()
    assert log.startswith(before["log.jsonl"]) and file_bytes(first) == before  # times and all
    assert len(log.splitlines()) == len(read_lines(whole / "log.jsonl"))


def test_continuing_twice_needs_only_the_new_names_and_outlives_the_old_runs(trained, tmp_path):
    first = shutil.copytree(trained("ilora", "--tasks", "copy", "--own-samples", 0), tmp_path / "1")
    second = run("ilora", tmp_path / "2", "--continue-from", first, "--tasks", "count")
    shutil.rmtree(first)
    third = run("ilora", tmp_path / "3", "--continue-from", second, "--tasks", "reverse")
    shutil.rmtree(second)
    (third / "results.json").unlink()
    run("ilora", third, "--continue-from", second, "--tasks", "reverse")
    assert file_bytes(third, "adapters/**/*") == file_bytes(trained("ilora"), "adapters/**/*")


@pytest.mark.parametrize(
    ("name", "source", "extra", "message"),
    [
        ("er", "er", "", "give a new task after copy:exact count:exact"),
        ("er", "er", "--tasks count copy reverse", "give a new task"),
        ("er", "er", "--tasks reverse --seed 2", "--seed is 0 there, not 2"),
        ("seq", "er", "--tasks reverse", "gives a run of er"),
        ("mtl", "mtl", "--tasks reverse", "learns no task in turn"),
    ],
)
def test_a_run_that_cannot_be_continued_so_is_refused(
    trained, name, source, extra, message, tmp_path
):
    first = trained(source, "--tasks", "copy", "count")
    with pytest.raises(InputError, match=f"--continue-from.*{message}"):
        run(name, tmp_path, "--continue-from", first, *extra.split())
    assert not file_bytes(tmp_path)


def foreign_adapter(model_folder, folder, **options):
    torch.manual_seed(3)
    config = {"r": 3, "lora_dropout": 0.5, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    get_peft_model(base, LoraConfig(**config | options)).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "use_rslora": True},
        {"target_modules": r".*(o|down)_proj", "use_dora": True, "modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
    ],
)
def test_any_lora_goes_on_training_with_the_old_task_in_memory(
    flags, tiny_model, options, tmp_path
):
    adapter = foreign_adapter(tiny_model, tmp_path / "mine", **options)
    given = ["--init-adapter", adapter, "--already-learned", "reverse", "--tasks", "copy"]
    out = run("er", tmp_path / "run", *flags, *given, "--memory-fraction", 0.5, "--warmup", 0)
    model, (copy, _, old) = lora_model(tiny_model, adapter).eval(), tokenized_tasks(*flags)
    texts = [stock_text(model, make_tokenizer(), e.prompt_ids, 6) for e in old.test]
    assert [row["prediction"] for row in predictions(out)["1-reverse.jsonl"]] == texts
    assert results(out)["tasks"] == ["reverse", "copy"]
    assert {line["task"] for line in read_lines(out / "log.jsonl")} == {"copy"}

    start = flat(trainable(model))
    memory = data_prep.draw_fraction(old.train, 0.5, (0, "keep", "reverse"))
    train_plainly(model, copy.train + memory, (0, 1), lr=1e-3 if "use_rslora" in options else 2e-3)
    ours, expected = (
        flat(trainable(lora_model(tiny_model, out / "adapters/2-copy"))),
        flat(trainable(model)),
    )
    assert torch.dist(ours, expected) < 0.01 * torch.dist(start, expected)


def test_an_adapter_with_a_head_of_its_own_trains_in_float32(flags, tiny_model, tmp_path, capsys):
    adapter = foreign_adapter(tiny_model, tmp_path / "mine", modules_to_save=["lm_head"])
    run("seq", tmp_path / "run", *flags, "--init-adapter", adapter, "--dtype", "bfloat16")
    assert "in float32" in capsys.readouterr().err


def test_an_adapter_that_does_not_fit_is_refused(flags, tiny_model, tmp_path):
    other = foreign_adapter(make_model("qwen3", tmp_path / "qwen"), tmp_path / "other")
    shutil.rmtree(tmp_path / "qwen")  # so that only its weights can tell
    for adapter in (other, tiny_model):
        with pytest.raises(InputError, match=f"cannot load .*adapter {adapter}"):
            run("ilora", tmp_path / "run", *flags, "--init-adapter", adapter)
    assert not file_bytes(tmp_path / "run")


def test_the_page_ends_by_loading_the_result(trained, tiny_model, capsys):
    page = (ROOT / "docs/fine-tune.md").read_text(encoding="utf-8")
    code = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1]
    adapter = trained("ilora", *GRADED) / "adapters/3-reverse"
    code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model))
    exec(re.sub(r"runs/[\w/-]+", str(adapter), code), scope := {})
    expected = flat(lora_model(tiny_model, adapter).parameters())
    assert torch.equal(flat(scope["model"].parameters()), expected)


@pytest.mark.parametrize("april", ["april.jsonl", "april/march.jsonl"])
def test_next_months_file_alone_continues_a_run_as_both_files_in_one_go(
    tiny_model, april, tmp_path
):
    march = write_rows(tmp_path / "march.jsonl", toy_rows("copy", 12))
    april = write_rows(tmp_path / april, toy_rows("count", 20))
    quick = ["--model", tiny_model, "--max-answer-tokens", 4, "--epochs", 1, "--own-samples", 4]
    run("ilora", tmp_path / "whole", *quick, "--data", march, april)
    run("ilora", tmp_path / "first", *quick, "--data", march)
    for _ in range(2):  # the same command again finds its run
        run("ilora", tmp_path / "second", "--continue-from", tmp_path / "first", "--data", april)
    adapters = [file_bytes(tmp_path / n, "adapters/**/*") for n in ("whole", "second")]
    assert adapters[0] == adapters[1] and len(list(tmp_path.glob("second/adapters/*"))) == 2


def test_a_folder_of_files_is_tasks_in_turn_and_a_test_file_is_never_one(tmp_path):
    def names(*paths):
        return [task.name for task in data_prep.read_tasks(parse("--data", *paths))]

    for name, kind in {"week-10": "copy", "week-2": "count"}.items():
        write_rows(tmp_path / f"weeks/{name}.jsonl", toy_rows(kind, 9))
    assert names(tmp_path / "weeks") == ["week-2", "week-10"]
    files = [
        write_rows(tmp_path / f"one/{s}.jsonl", toy_rows("copy", 9)) for s in ("train", "test")
    ]
    assert names(tmp_path / "one") == ["one"]
    with pytest.raises(InputError, match="test.jsonl would be trained on"):
        names(*files)
