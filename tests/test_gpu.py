"""`pytest -m gpu`: the checks that need a real card. They make their own models and data."""

import importlib.util
import math
import multiprocessing
from dataclasses import replace

import pytest
import torch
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
)
from test_causal_lm import awkward_batch, with_random_lora

import causal_lm
from analysis.common import peers, workloads
from ilora_core.model.fast import cuda_graphs
from ilora_core.model.fast.packing import is_fast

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
    stock = with_random_lora(workloads.stock_model(folder, dtype))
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


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_compiled_layers_and_replayed_decoding_equal_stock(dtype, tmp_path, monkeypatch):
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    ours, recorded = ours_on_card(make_model("llama", tmp_path), dtype, "--compile"), []
    assert_as_exact_as_stock(ours, tmp_path, dtype)
    graphs = counters["stats"]["unique_graphs"]
    for batch in (long_batch()[:1], awkward_batch()[:3]):
        causal_lm.answer_loss(ours, batch).backward()
    assert counters["stats"]["unique_graphs"] == graphs > 0 and not counters["graph_break"]
    record = cuda_graphs.GraphedCache._record
    monkeypatch.setattr(cuda_graphs.GraphedCache, "_record", lambda *x: recorded.append(record(*x)))
    assert_text_as_stock(ours, tmp_path, dtype)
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
