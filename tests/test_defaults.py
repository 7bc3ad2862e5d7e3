"""The defaults that are chosen from the model and the data."""

import json
from unittest import mock

import pytest
import torch
from support import (
    make_model,
    make_tokenizer,
    parse,
    read_lines,
    script,
    toy_rows,
    write_rows,
)
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

import causal_lm
import data_prep
import eval
from data_prep import InputError
from ilora_core.model import decoding, defaults

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def config(run):
    return json.loads((run / "config.json").read_text())


def chat_model(folder, speaks="abcd</s>"):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(make_model("llama", folder, speaks))
    return folder


def tokenized(model, data):
    args = script("seq").parse_flags(["--model", str(model), "--data", str(data)])
    tasks = data_prep.read_tasks(args)
    return args, data_prep.tokenize(tasks, causal_lm.load_tokenizer(args), args)[0]


@pytest.mark.parametrize(("speaks", "is_chat"), [("abcd</s>", True), ("abcd", False)])
def test_the_template_is_used_where_the_model_can_close_a_turn(toy_data, tmp_path, speaks, is_chat):
    args, task = tokenized(chat_model(tmp_path, speaks), toy_data)
    text = make_tokenizer().decode(task.train[0].prompt_ids)
    assert args.chat_template == text.endswith("assistant: ") == is_chat


def test_long_rows_are_whole_and_a_freak_row_sets_no_other_rows_cost(tiny_model, tmp_path):
    rows = toy_rows("copy", 30)
    long = {"prompt": "p" * 700, "answer": "a" * 900}
    write_rows(tmp_path / "t/train.jsonl", [*rows[5:], long])
    write_rows(tmp_path / "t/test.jsonl", rows[:5])
    args, task = tokenized(tiny_model, tmp_path)
    assert make_tokenizer().decode(task.train[-1].ids) == f"<s>{'p' * 700} {'a' * 900}</s>"
    predict = causal_lm.load_saved_learner(args, [], None).predictor(make_tokenizer(), args)
    with mock.patch.object(decoding, "_answers", wraps=decoding._answers) as answers:
        list(predict(task.test))
    assert [call.args[2] for call in answers.call_args_list] == [128]


@pytest.mark.parametrize("name", ["seq", "progressive_prompts"])
def test_a_row_beyond_the_models_context_is_cut_to_fit_it(name, tmp_path):
    model, rows = make_model("gpt2", tmp_path / "model"), toy_rows("copy", 4)
    write_rows(tmp_path / "data/t/train.jsonl", [{"prompt": "p" * 5000, "answer": "1"}])
    write_rows(tmp_path / "data/t/test.jsonl", rows[:1])
    argv = ["--model", model, "--data", tmp_path / "data", "--epochs", 1, "--out", tmp_path / "run"]
    script(name).main([*map(str, argv)])
    [step] = read_lines(tmp_path / "run/log.jsonl")
    assert step["tokens"] == 1024 - (128 + 1) + len(" a") + 1


def test_what_was_chosen_is_printed_stored_and_kept_on_a_resume(
    tiny_model, toy_data, tmp_path, capsys
):
    argv = ["--model", tiny_model, "--data", toy_data, "--tasks", "copy", "--out", tmp_path]
    script("seq").main([*map(str, argv), "--epochs", "1", "--skip-untrained", "--max-test", "1"])
    [line] = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Chosen")]
    stored = config(tmp_path)
    assert f"--lr {stored['lr']}" in line and "--no-chat-template" in line and "epochs" not in line
    (tmp_path / "results.json").unlink()
    with mock.patch.object(defaults, "lora_rate", return_value=0.5):
        script("seq").main(["--out", str(tmp_path)])
    assert config(tmp_path) == stored


def test_the_rate_falls_with_the_width_to_the_papers_at_7b(tmp_path):
    def rate(width):
        with torch.device("meta"):
            shape = LlamaConfig(hidden_size=width, num_hidden_layers=1)
            return defaults.lora_rate(AutoModelForCausalLM.from_config(shape))

    assert (rate(576), rate(4096)) == (2e-3, 1e-4)
    preset = ["--preset", "olora", "--data", str(tmp_path)]
    assert script("seq").parse_flags(preset).lr == 1e-3
    assert script("seq").parse_flags([*preset, "--lora-rank", "0"]).lr is None


def test_a_soft_prompts_rate_follows_the_size_of_the_embeddings(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    usual = defaults.prompt_rate(model)
    model.get_input_embeddings().weight.data *= 100
    assert defaults.prompt_rate(model) == pytest.approx(100 * usual)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_logits_that_overflow_float16_are_never_scored(family, flags, tmp_path):
    model = causal_lm.load_base_model(parse("--model", make_model(family, tmp_path / "model")), [])
    norm = model.decoder.final_layer_norm if family == "t5" else model.model.norm
    norm.weight.data.fill_(6e4)
    model.save_pretrained(tmp_path / "model")
    argv = [*flags, "--model", str(tmp_path / "model"), "--dtype", "float16"]
    with pytest.raises(InputError, match="logits are not finite.*float16"):
        script("zero_shot").main([*argv, "--out", str(tmp_path / "run")])


@pytest.mark.network
def test_a_hub_models_commit_is_stored_and_every_later_load_asks_for_it(toy_data, tmp_path):
    argv = ["--model", "HuggingFaceTB/SmolLM2-135M", "--data", toy_data, "--tasks", "copy"]
    argv += ["--max-train", 1, "--max-test", 1, "--max-answer-tokens", 1, "--epochs", 1]
    argv += ["--no-verdict"]
    script("seq").main([*map(str, argv), "--out", str(tmp_path)])
    commit = config(tmp_path)["revision"]
    adapter = json.loads((tmp_path / "adapters/1-copy/adapter_config.json").read_text())
    assert len(commit) == 40 and adapter["revision"] == commit
    real = AutoModelForCausalLM.from_pretrained
    with mock.patch.object(AutoModelForCausalLM, "from_pretrained", wraps=real) as load:
        eval.main(["run", str(tmp_path)])
    assert [call.kwargs["revision"] for call in load.call_args_list] == [commit]


@pytest.mark.parametrize(
    ("published", "width", "has_bfloat16", "typed", "dtype"),
    [
        ("bfloat16", 512, True, [], "bfloat16"),
        ("bfloat16", 512, True, ["--dtype", "float32"], "float32"),
        ("bfloat16", 512, False, [], "float32"),
        ("bfloat16", 64, True, [], "float32"),
        ("float32", 512, True, [], "float32"),
    ],
)
def test_a_cpu_computes_in_bfloat16_only_where_that_is_fast_and_harmless(
    flags, tmp_path, monkeypatch, published, width, has_bfloat16, typed, dtype
):
    folder = make_model("llama", tmp_path / "model")
    sizes = AutoConfig.from_pretrained(folder, hidden_size=width)
    AutoModelForCausalLM.from_config(sizes, dtype=published).save_pretrained(folder)
    monkeypatch.setattr(defaults, "cpu_has_bfloat16", lambda: has_bfloat16)
    run = [*flags, "--model", str(folder), "--tasks", "copy", "--max-train", "2", "--max-test", "2"]
    script("seq").main([*run, *typed, "--out", str(tmp_path / "run")])
    assert config(tmp_path / "run")["dtype"] == dtype
    # Moved to any other machine, the run is scored in the type that it was trained in.
    monkeypatch.setattr(defaults, "cpu_has_bfloat16", lambda: True)
    args = eval.stored_flags((tmp_path / "run").rename(tmp_path / "moved"), {})
    causal_lm.load_tokenizer(args)
    assert args.dtype == dtype
