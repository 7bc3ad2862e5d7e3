"""`pytest -m gpu`: the checks that need a real card. They make their own models and data."""

import importlib.util
import json
import math
import multiprocessing
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from support import (
    GRADED,
    MLM_SCRIPTS,
    SCRIPTS,
    TORCHRUN,
    flat,
    generate,
    lora_model,
    make_model,
    make_tokenizer,
    parse,
    predictions,
    read_lines,
    results,
    run_command,
    run_until_killed,
    script,
    script_path,
    state,
    trainable,
    write_rows,
)
from test_causal_lm import awkward_batch, with_random_lora
from test_compiling import assert_one_graph_trains_as_no_graph_does
from transformers import AutoConfig, AutoModelForCausalLM

import causal_lm
import eval
from analysis.common import peers, workloads
from ilora_core.model import defaults, loading, memory
from ilora_core.model.fast import cache
from ilora_core.model.fast.packing import is_fast
from ilora_core.model.loading import read_weights

pytestmark = pytest.mark.gpu
DTYPES = ["float32", "bfloat16", "float16"]
EXACT = (*GRADED, "--dtype", "float32")


def long_batch():
    """The awkward rows behind one instruction, so that some span several blocks of a kernel."""
    instruction = tuple(range(2, 150))
    return [replace(e, prompt_ids=instruction + 5 * e.prompt_ids) for e in awkward_batch()]


def ours_on_card(folder, dtype, *flags):
    model = causal_lm.load_base_model(parse("--model", folder, "--dtype", dtype, *flags), [])
    assert model.device.type == "cuda"
    return with_random_lora(model)


def stock_on_card(folder, dtype, ours):
    stock = with_random_lora(read_weights(str(folder), None, dtype, device_map="cuda"))
    for theirs, own in zip(trainable(stock), trainable(ours), strict=True):
        theirs.data = own.detach().float().clone()
    return stock


def our_losses_and_gradient(model, batch):
    _, grad = causal_lm.flatten_trainable(model.parameters())
    causal_lm.add_gradient(
        model, grad, 4096, lambda part: causal_lm.answer_loss(model, part), batch, 1
    )
    return causal_lm.token_losses(model, batch).detach(), grad


def stock_losses_and_gradient(model, batch):
    losses = []
    for example in batch:
        logits = model(**peers._labelled(model, [example])).logits[0].float()
        count = len(example.answer_ids)
        logits = logits if model.config.is_encoder_decoder else logits[-count - 1 : -1]
        targets = torch.tensor(example.answer_ids, device="cuda")
        losses.append(torch.nn.functional.cross_entropy(logits, targets, reduction="none"))
    losses = torch.cat(losses)
    return losses.detach(), flat(torch.autograd.grad(losses.sum(), trainable(model)))


def assert_as_exact_as_stock(ours, folder, dtype):
    """In 16 bits the two round differently, so each is measured against float32."""
    batch = long_batch()
    truth = stock_losses_and_gradient(stock_on_card(folder, "float32", ours), batch)
    stock = stock_losses_and_gradient(stock_on_card(folder, dtype, ours), batch)
    for own, theirs, exact in zip(our_losses_and_gradient(ours, batch), stock, truth, strict=True):
        assert (own - exact).norm() <= 2 * (theirs - exact).norm() + 2e-4 * exact.norm()


def assert_text_as_stock(ours, folder, dtype, *flags):
    batch, tokenizer = long_batch(), make_tokenizer()
    stock = stock_on_card(folder, dtype, ours)
    if not ours.config.is_encoder_decoder:  # a token that it does produce, so that rows end apart
        prompt = torch.tensor([batch[2].prompt_ids], device="cuda")
        end = int(stock.generate(prompt, max_new_tokens=7)[0, -1])
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(end) or "a"
    args = parse("--max-answer-tokens", 16, *flags)
    texts = dict(generate(ours, tokenizer, args, batch))
    expected = [peers.stock_texts(stock, tokenizer, [e], 16)[0].strip() for e in batch]
    if dtype == "float32":
        assert texts == dict(enumerate(expected))
    else:  # a random model has near ties, after which the texts part for good
        assert sum(texts[i][:3] == text[:3] for i, text in enumerate(expected)) > len(batch) / 2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "gpt_oss", "qwen3_5_text", "t5"])
def test_loss_gradient_and_text_equal_stock(family, dtype, tmp_path):
    ours = ours_on_card(make_model(family, tmp_path), dtype)
    assert is_fast(ours) == (family not in ("qwen3_5_text", "t5"))
    assert_as_exact_as_stock(ours, tmp_path, dtype)
    assert_text_as_stock(ours, tmp_path, dtype)
    assert_text_as_stock(ours, tmp_path, dtype, "--micro-batch-tokens", 400)  # a prefix, read apart


def test_a_training_pass_never_waits_for_the_card(tiny_model):
    model = ours_on_card(tiny_model, "float16")
    torch.cuda.set_sync_debug_mode("error")
    try:
        causal_lm.answer_loss(model, long_batch()).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert flat(weight.grad for weight in trainable(model)).norm() > 0


def test_ilora_compiles_one_graph_and_trains_as_without_it(flags, tmp_path, monkeypatch):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    assert_one_graph_trains_as_no_graph_does(flags, tmp_path, monkeypatch)


def test_compiled_layers_and_replayed_decoding_equal_stock_in_16_bits(tmp_path, monkeypatch):
    ours, recorded = ours_on_card(make_model("llama", tmp_path), "float16", "--compile"), []
    assert_as_exact_as_stock(ours, tmp_path, "float16")
    record = cache.GraphedCache._record
    monkeypatch.setattr(cache.GraphedCache, "_record", lambda *x: recorded.append(record(*x)))
    assert_text_as_stock(ours, tmp_path, "float16")
    assert recorded


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_gives_the_cpus_predictions_and_runs_in_16_bits(name, trained):
    small = (*GRADED[:3], "--max-train", 10)
    on_card = trained(name, *small, "--dtype", "float32")
    assert predictions(on_card) == predictions(trained(name, *small, "--device", "cpu"))
    for dtype in DTYPES[1:] if name != "zero_shot" else []:
        logs = [
            read_lines(run / "log.jsonl")
            for run in (trained(name, *small, "--dtype", dtype), on_card)
        ]
        half, full = ([line["loss"] for line in log] for log in logs)
        assert half != full and half == pytest.approx(full, rel=0.1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", MLM_SCRIPTS)
def test_a_bert_script_gives_the_cpus_losses(name, dtype, trained):
    expected = results(trained(name, "--device", "cpu", "--dtype", "float32"))["after"]
    tolerance = 1e-3 if dtype == "float32" else 3e-2
    assert results(trained(name, "--dtype", dtype))["after"] == pytest.approx(expected, tolerance)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_all_weights_learn_in_mixed_precision(dtype, trained):
    run = trained("ilora", "--tasks", "copy", "--lora-rank", 0, "--epochs", 6, "--dtype", dtype)
    losses = [line["loss"] for line in read_lines(run / "log.jsonl")]
    assert state(run)["theta"].dtype == torch.float32 and sum(losses[-4:]) < sum(losses[:4])


def test_a_killed_run_resumes(flags, trained, tmp_path):
    argv = [*flags, *EXACT, "--checkpoint-every", "2", "--out", str(tmp_path)]
    spawn = multiprocessing.get_context("spawn")  # a fork cannot use CUDA once an import has
    child = spawn.Process(target=run_until_killed, args=("ilora", argv, 7))
    child.start()
    child.join()
    assert child.exitcode == -9 and (tmp_path / "checkpoint.pt").exists()
    script("ilora").main(argv)
    assert predictions(tmp_path) == predictions(trained("ilora", *EXACT))
    torch.testing.assert_close(state(tmp_path), state(trained("ilora", *EXACT)), rtol=0, atol=1e-4)


@pytest.mark.skipif(not importlib.util.find_spec("bitsandbytes"), reason="needs the quantize extra")
@pytest.mark.parametrize("extra", [(), ("--compile", "--gradient-checkpointing")])
def test_four_bits_learn_an_adapter_that_peft_loads(trained, tiny_model, extra):
    run = trained("ilora", "--tasks", "copy", "--quantize", "nf4", "--epochs", 12, *extra)
    losses = [line["loss"] for line in read_lines(run / "log.jsonl")]
    assert all(map(math.isfinite, losses)) and sum(losses[-4:]) < 0.9 * sum(losses[:4])
    reloaded = flat(trainable(lora_model(tiny_model, run / "adapters/1-copy")))
    torch.testing.assert_close(reloaded.cpu(), state(run)["slow"].cpu())


def write_random_model(shape, folder):
    """A file for each weight, so that no whole model is ever in memory."""
    config = AutoConfig.for_model(max_position_embeddings=4096, **workloads.SHAPES[shape])
    config.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config).state_dict()
    for name, weight in weights.items():
        values = torch.randn(weight.shape, device="cuda") * 0.02 + (weight.dim() == 1)
        save_file({name: values.half().cpu()}, folder / f"{name}.safetensors")
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in weights}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.skipif(not importlib.util.find_spec("bitsandbytes"), reason="needs the quantize extra")
def test_7b_weights_in_four_bits_train_on_the_papers_longest_rows_in_12_gib(tmp_path, monkeypatch):
    write_random_model("llama-2-7b", tmp_path / "model")
    for task in "ab":
        rows = [{"prompt": f"{n}{task * 1022}", "answer": str(n) * 511} for n in range(3)]
        write_rows(tmp_path / f"data/{task}/train.jsonl", rows)
        write_rows(tmp_path / f"data/{task}/test.jsonl", [{"prompt": "p" * 1023, "answer": "1"}])
    for module in (causal_lm, loading, memory, defaults):
        monkeypatch.setattr(module, "device_memory", lambda _: 12 * 2**30)
    monkeypatch.setattr(eval, "score_stage", lambda *_: None)  # random weights never stop
    argv = ["--model", tmp_path / "model", "--data", tmp_path / "data", "--epochs", 1]
    argv += ["--quantize", "nf4", "--gradient-checkpointing", "--own-samples", 2, "--no-verdict"]
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    script("ilora").main([*map(str, argv), "--out", str(tmp_path / "run")])
    log = read_lines(tmp_path / "run/log.jsonl")
    assert log[-1]["tokens"] > 4 * 1536 and math.isfinite(log[-1]["loss"])
    assert 3 * 2**30 < torch.cuda.max_memory_reserved() < 12 * 2**30


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_two_cards_give_one_cards_weights_whole_or_sharded(flags, trained, tmp_path):
    one = trained("ilora", *EXACT)
    for way, extra in {"whole": [], "sharded": ["--shard"]}.items():
        argv = [script_path("ilora"), *flags, *EXACT, *extra, "--out", tmp_path / way]
        done = run_command(*TORCHRUN, "--standalone", "--nproc-per-node", 2, *argv)
        assert done.returncode == 0, done.stderr
        assert predictions(tmp_path / way) == predictions(one)
        ours, expected = (state(run)["theta"].cpu() for run in (tmp_path / way, one))
        torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)
