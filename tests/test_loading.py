"""Loading: precisions, 4 bits, encoder-decoders, LoRA's targets, and faulty models or adapters."""

import copy
import json
import runpy
import shutil
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from support import (
    GRADED,
    make_model,
    make_tokenizer,
    parse,
    predictions,
    read_lines,
    script,
    stock_loss,
    tokenized_tasks,
)
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    BartConfig,
    PreTrainedModel,
)

import causal_lm
import data_prep
import eval
from data_prep import Example, InputError
from ilora_core.model.adapters import check_base
from ilora_core.model.checks import is_trained_token
from ilora_core.model.loading import read_head
from ilora_core.model.plain import is_plain_lora
from ilora_core.run import base_model

BATCH = [Example("", "", prompt_ids=(0, 70, 71, 72), answer_ids=(70, 1))]
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def load(model, *flags, tasks=()):
    return causal_lm.load_base_model(parse("--model", model, *flags), tasks)


def train(name, folder, *flags):
    script(name).main([str(word) for word in (*flags, "--out", folder)])
    return folder


def save_lora(model, folder, **options):
    torch.manual_seed(1)
    model = get_peft_model(model, LoraConfig(r=2, task_type="CAUSAL_LM", **options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def change_weights(folder, change, file="model.safetensors"):
    weights = {name: weight.clone() for name, weight in load_file(folder / file).items()}
    change(weights)
    save_file(weights, folder / file, {"format": "pt"})


def test_no_load_fetches_kernels_or_reads_an_adapter_onto_a_gpu(trained, tiny_model, monkeypatch):
    adapter, seen = trained("seq") / "adapters/1-copy", {}
    for kind in (PreTrainedModel, PeftModel):

        def spy(cls, *args, read=kind.from_pretrained.__func__, **options):
            seen.update(options)
            return read(cls, *args, **options)

        monkeypatch.setattr(kind, "from_pretrained", classmethod(spy))
    load(tiny_model, "--init-adapter", adapter)
    assert seen["use_kernels"] is False and seen["torch_device"] == "cpu"


def test_loading_leaves_the_flags_alone(trained, tiny_model):
    whole = trained("seq", "--lora-rank", 0) / "adapters/1-copy"
    args = parse("--model", tiny_model, "--lr", 1)
    args.micro_batch_tokens = None
    before = copy.copy(args)
    causal_lm.load_base_model(args, [])
    causal_lm.load_saved_learner(args, [], whole).predictor(make_tokenizer(), args)
    assert args == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shard --quantize nf4", "--shard cannot split 4-bit weights"),
        ("--shard --lora-rank 0", "--shard is for frozen weights"),
        ("--quantize nf4 --lora-rank 0", "--quantize is for frozen weights"),
        ("--lora-targets q_proj v_prj", "v_prj is no linear layer.*down_proj gate_proj k_proj"),
        ("--lora-targets mlp", "mlp is no linear layer"),
        ("--device tpu", "--device tpu"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tiny_model, flags, message, capsys):
    with pytest.raises(InputError, match=message):
        load(tiny_model, *flags.split())
    assert "Loading" not in capsys.readouterr().err


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox"])
def test_all_linear_is_what_peft_means_by_it(family, tmp_path):
    model = stock(make_model(family, tmp_path))
    ours = LoraConfig(**causal_lm.lora_targets(model, ["all-linear"]))
    theirs = LoraConfig(target_modules="all-linear", fan_in_fan_out=family == "gpt2")
    names = [get_peft_model(stock(tmp_path), lora).targeted_module_names for lora in (ours, theirs)]
    assert names[0] == names[1] and len(names[0]) >= 8


def test_all_weights_train_in_float32_and_compute_in_16_bits(tiny_model):
    args = parse("--model", tiny_model, "--lora-rank", 0, "--dtype", "bfloat16")
    model = causal_lm.load_base_model(args, [])
    assert (model.dtype, causal_lm.answer_logits(model, BATCH).dtype) == (
        torch.float32,
        torch.bfloat16,
    )


def test_an_adapter_with_its_own_head_has_mixed_precision_when_scored_too(tiny_model, tmp_path):
    save_lora(stock(tiny_model), tmp_path, modules_to_save=["lm_head"])
    args = parse("--model", tiny_model, "--dtype", "bfloat16")
    model = causal_lm.load_saved_learner(args, [], tmp_path).model
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert causal_lm.answer_logits(model, BATCH).dtype == torch.bfloat16


def test_a_model_learns_in_4_bits_and_peft_loads_its_adapter(
    flags, tiny_model, tmp_path, monkeypatch
):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: True)  # it would repack
    steps = ["--tasks", "copy", "--max-train", 4, "--epochs", 15, "--lr", 0.01, "--max-test", 1]
    run = train("seq", tmp_path, *flags, *steps, "--quantize", "nf4")
    losses = [line["loss"] for line in read_lines(run / "log.jsonl")]
    assert losses[-1] < 0.6 * losses[0]

    args = parse("--model", tiny_model, "--quantize", "nf4")
    ours = causal_lm.load_saved_learner(args, [], run / "adapters/1-copy").model
    assert isinstance(ours.get_decoder().layers[0].mlp.up_proj, bitsandbytes.nn.Linear4bit)
    examples = tokenized_tasks(*flags, "--max-train", 4)[0].train
    before = sum(stock_loss(stock(tiny_model), example) for example in examples)
    adapted = PeftModel.from_pretrained(stock(tiny_model), run / "adapters/1-copy")
    assert sum(stock_loss(adapted, example) for example in examples) < 0.8 * before


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    """With a head of its own, as Flan-T5 has, which writes letters alone."""
    folder = make_model("t5", tmp_path_factory.mktemp("t5"))
    head = torch.zeros(264, 32)
    head[65:91] = torch.randn(26, 32)
    change_weights(folder, lambda weights: weights.update({"lm_head.weight": head}))
    return folder


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bart")
    stack = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
    sizes = {f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in stack.items()}
    tokens = {"eos_token_id": 1, "pad_token_id": 263, "decoder_start_token_id": 1}
    config = BartConfig(vocab_size=264, d_model=32, max_position_embeddings=40, **sizes, **tokens)
    config.init_std = 0.2
    torch.manual_seed(0)
    AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "method"),
    [
        *[("t5", name) for name in ("ilora", "olora", "routed_lora", "l2p", "progressive_prompts")],
        ("t5", "seq --lora-rank 0"),
        ("t5", "seq --gradient-checkpointing --quantize nf4"),
        ("bart", "seq"),
    ],
)
def test_an_encoder_decoders_saved_learner_gives_its_predictions_again(
    family, method, flags, request, tmp_path
):
    if "nf4" in method:
        pytest.importorskip("bitsandbytes")
    name, *extra = method.split()
    small = ["--max-train", 5, "--max-test", 3, "--lr", 0.02, "--skip-untrained", *GRADED[:3]]
    run = train(name, tmp_path, *flags, "--model", request.getfixturevalue(family), *small, *extra)
    args = script(name).parse_flags(["--out", str(run)])
    tokenizer = causal_lm.load_tokenizer(args)
    copy_task, _ = tasks = data_prep.tokenize(data_prep.read_tasks(args), tokenizer, args)
    learner = causal_lm.load_saved_learner(args, tasks, run / "adapters/2-count")
    rows = eval.predict_task(copy_task, learner.predictor(tokenizer, args))
    assert rows == predictions(run)["2-copy.jsonl"] and any(row["prediction"] for row in rows)
    assert all(line["grad_norm"] > 0 for line in read_lines(run / "log.jsonl"))


@pytest.mark.parametrize("form", ["lora", "prompt"])
def test_peft_gives_our_loss_with_what_was_saved_for_t5(t5, form, tmp_path):
    model, soft, batch = load(t5), None, BATCH
    if form == "lora":
        lora = LoraConfig(init_lora_weights=False, **causal_lm.lora_targets(model))
        assert lora.target_modules == {"q", "v"}
        model = causal_lm.make_trainable(model, lora)
        causal_lm.save_adapter(model, tmp_path)
    else:
        soft = causal_lm.random_embeddings(model, 3)
        batch = [causal_lm.with_soft_prompt(BATCH[0], range(3))]
        causal_lm.save_prompt(model, soft, {}, tmp_path)
    theirs = PeftModel.from_pretrained(AutoModelForSeq2SeqLM.from_pretrained(t5), tmp_path)
    ids, labels = torch.tensor([BATCH[0].prompt_ids]), torch.tensor([BATCH[0].answer_ids])
    expected = theirs(input_ids=ids, attention_mask=torch.ones_like(ids), labels=labels).loss
    torch.testing.assert_close(causal_lm.answer_loss(model, batch, soft), 2 * expected)


def test_an_encoder_and_a_decoder_each_have_all_the_positions(bart, flags):
    tasks = tokenized_tasks(*flags, "--model", bart)
    assert load(bart, "--max-answer-tokens", 39, tasks=tasks).config.is_encoder_decoder
    with pytest.raises(InputError, match="has 40 positions.*may need 41"):
        load(bart, "--max-answer-tokens", 40, tasks=tasks)


@pytest.mark.parametrize("flags", [[], ["--quantize", "nf4"]])
def test_nan_in_the_weights_is_named(flags, tmp_path):
    if flags:
        pytest.importorskip("bitsandbytes")
    name = "model.layers.1.mlp.up_proj.weight"
    change_weights(make_model("llama", tmp_path), lambda w: w[name][3, 5].fill_(torch.nan))
    with pytest.raises(InputError, match=f"NaN.*{name}"):
        load(tmp_path, *flags)


def test_nan_in_an_adapter_is_named(tiny_model, tmp_path):
    save_lora(stock(tiny_model), tmp_path)
    file = "adapter_model.safetensors"
    change_weights(tmp_path, lambda w: w[max(w)][0, 0].fill_(torch.nan), file)
    with pytest.raises(InputError, match="the adapter .* has NaN.*lora_B"):
        load(tiny_model, "--init-adapter", tmp_path)


def tokenizer_with(words):
    """Its 259 tokens and these, where the tiny models have 264 embeddings."""
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([*(f"<unused{n}>" for n in range(5)), *words])
    return tokenizer


def test_a_token_with_no_embedding_is_refused_where_the_data_uses_it(flags, tmp_path):
    tokenizer_with(["reverse"]).save_pretrained(make_model("llama", tmp_path))
    tasks = tokenized_tasks(*flags, "--model", tmp_path)
    load(tmp_path, tasks=tasks[:2])
    with pytest.raises(InputError, match="more tokens than the model's 264 embeddings.*reverse"):
        load(tmp_path, tasks=tasks)


@pytest.mark.parametrize(
    "options",
    [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [264]}],
    ids=["frozen", "whole", "rows"],
)
def test_an_adapter_with_added_tokens_trains_and_is_saved_whole(
    options, flags, tiny_model, tmp_path
):
    base, mine = stock(tiny_model), tmp_path / "mine"
    base.resize_token_embeddings(265, mean_resizing=False)
    theirs = save_lora(base, mine, **options)
    tokenizer_with(["copy"]).save_pretrained(mine)
    given = [*flags, "--init-adapter", mine, "--tasks", "copy", "--max-test", 1]
    example = tokenized_tasks(*given)[0].train[0]
    assert 264 in example.prompt_ids

    saved = train("seq", tmp_path / "run", *given, "--lr", 0) / "adapters/1-copy"
    args = parse("--model", tiny_model)
    ours = causal_lm.load_saved_learner(args, [], saved).model
    torch.testing.assert_close(causal_lm.answer_loss(ours, [example]), stock_loss(theirs, example))
    assert len(causal_lm.load_tokenizer(args, saved)) == 265


def test_an_adapter_of_another_base_is_refused_and_a_moved_base_is_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_lora(stock(make_model("llama", Path("base"))), tmp_path / "adapter")
    monkeypatch.chdir(tmp_path / "adapter")  # where the relative path to its base is wrong
    with pytest.raises(InputError, match="other is not the base model .* pass --model .*base,"):
        load(make_model("llama", tmp_path / "other", speaks="a"), "--init-adapter", ".")
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    assert isinstance(load(moved, "--init-adapter", "."), PeftModel)


def test_an_adapter_of_a_hub_model_needs_a_model_of_that_name(tiny_model, tmp_path):
    save_lora(stock(tiny_model), tmp_path / "adapter")
    path = tmp_path / "adapter/adapter_config.json"
    named = {"base_model_name_or_path": "someone/Model-7B"}
    path.write_text(json.dumps(json.loads(path.read_bytes()) | named))
    for other in (tiny_model, shutil.copytree(tiny_model, tmp_path / "Model-7B-Instruct")):
        with pytest.raises(InputError, match="name its folder Model-7B"):
            load(other, "--init-adapter", tmp_path / "adapter")
    named = shutil.copytree(tiny_model, tmp_path / "model-7b")
    assert isinstance(load(named, "--init-adapter", tmp_path / "adapter"), PeftModel)


def test_an_adapter_of_another_commit_is_refused_unless_the_weights_are_equal(
    tiny_model, tmp_path, monkeypatch
):
    old, same, new = (digit * 40 for digit in "123")
    folders = {old: tiny_model, same: tiny_model, new: make_model("llama", tmp_path / "new")}
    monkeypatch.setattr(base_model, "local_folder", lambda _, commit=None: folders.get(commit))
    config = {"base_model_name_or_path": "someone/model", "revision": old}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    check_base(tmp_path, "someone/model", same)
    with pytest.raises(InputError, match=f"another commit .* pass --revision {old}"):
        check_base(tmp_path, "someone/model", new)


def test_a_copy_of_a_saved_adapter_knows_its_base_even_if_that_is_gone(tmp_path):
    model = load(make_model("llama", tmp_path / "base"))
    causal_lm.save_adapter(causal_lm.make_trainable(model, LoraConfig()), tmp_path / "adapter")
    moved, given = (tmp_path / "base").rename(tmp_path / "moved"), tmp_path / "adapter"
    assert isinstance(load(moved, "--init-adapter", given), PeftModel)
    with pytest.raises(InputError, match="other is not the base model"):
        load(make_model("llama", tmp_path / "other", speaks="a"), "--init-adapter", given)


def test_a_randomised_pissa_adapter_is_refused_but_for_a_run_that_began_on_it(tiny_model, tmp_path):
    save_lora(stock(tiny_model), tmp_path, init_lora_weights="pissa_niter_1")
    args, logits = parse("--model", tiny_model, "--init-adapter", tmp_path), []
    with pytest.raises(InputError, match="pissa_niter_1 .* convert it to plain LoRA"):
        causal_lm.load_base_model(args, [])
    args.continue_from = "a run that began on it"
    for seed in (1, 2):
        torch.manual_seed(seed)
        logits.append(causal_lm.answer_logits(causal_lm.load_base_model(args, []), BATCH))
    assert torch.equal(*logits)


@pytest.mark.parametrize("kind", ["pissa", "KaSA"])
def test_an_adapter_that_changes_the_base_is_known_for_that(kind, tiny_model, tmp_path):
    options = {"init_lora_weights": kind}
    if kind == "KaSA":
        options = {"kasa_config": peft.KasaConfig()}
    theirs = save_lora(stock(tiny_model), tmp_path, **options)
    with theirs.disable_adapter():  # which is why scale 0 is not the base
        assert abs(stock_loss(theirs, BATCH[0]) - stock_loss(stock(tiny_model), BATCH[0])) > 1e-3
    ours = load(tiny_model, "--init-adapter", tmp_path)
    torch.testing.assert_close(causal_lm.answer_loss(ours, BATCH), stock_loss(theirs, BATCH[0]))
    assert not is_plain_lora(ours)
    for flags in (["--quantize", "nf4"], ["--shard"]):
        with pytest.raises(InputError, match=f"changes the base .{kind}.; leave out {flags[0]}"):
            load(tiny_model, "--init-adapter", tmp_path, *flags)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}])
def test_an_adapter_that_needs_whole_weights_refuses_shards(options, tiny_model, tmp_path):
    save_lora(stock(tiny_model), tmp_path, **options)
    with pytest.raises(InputError, match="leave out --shard"):
        load(tiny_model, "--init-adapter", tmp_path, "--shard")


@pytest.mark.parametrize("fault", ["zero", "like an unused token"])
def test_an_untrained_end_of_turn_token_is_remarked_on(fault, tmp_path, capsys):
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|start|>", "<|end|>"]})
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained(make_model("llama", tmp_path))

    def remarks(*flags):
        load(tmp_path, *flags)
        return "<|end|>, which closes a turn, is untrained" in capsys.readouterr().err

    def untrain(weights):
        head = weights["lm_head.weight"]
        head[260] = 0 if fault == "zero" else 1.01 * head[263]

    assert not remarks("--chat-template")
    change_weights(tmp_path, untrain)
    assert remarks("--chat-template") and not remarks()
    assert not remarks("--chat-template", "--lora-targets", "all-linear", "lm_head")


@pytest.mark.network
def test_smollm2s_end_of_turn_is_untrained_in_the_base_model_alone():
    end = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").eos_token_id
    for name in ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        assert is_trained_token(read_head(name, None), end) == name.endswith("Instruct")


@pytest.mark.network
@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("adapter-added-tokens", "Loading"),
        ("adapter-wrong-base", "is not the base model .*its-real-base"),
        ("adapter-fast-pissa", "convert it to plain LoRA"),
        ("unresized-vocabulary", "has more tokens than the model's 49152 embeddings"),
    ],
)
@pytest.mark.slow
def test_the_reported_faults_of_models_and_adapters(shared, case, message, tmp_path, capsys):
    folder = shutil.copytree(shared / "cases" / case, tmp_path / case)
    folder.chmod(0o755)
    runpy.run_path(str(folder / "make.py"))
    flags = ["--data", folder, "--model", folder / ".model", "--max-answer-tokens", 4]
    if case.startswith("adapter"):
        flags += ["--init-adapter", folder / ".adapter"]
    if case == "adapter-added-tokens":
        train("seq", tmp_path / "run", *flags)
        assert message in capsys.readouterr().err
    else:
        with pytest.raises(InputError, match=message):
            train("seq", tmp_path / "run", *flags)


@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError("CUDA out of memory."), OSError("Cannot allocate memory")]
)
def test_running_out_of_memory_while_loading_is_called_that(tiny_model, error, monkeypatch):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", mock.Mock(side_effect=error))
    with pytest.raises(InputError, match="out of memory; .* smaller --model$"):
        causal_lm.load_base_model(parse("--model", tiny_model), [])
