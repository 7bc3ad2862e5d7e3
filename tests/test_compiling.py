"""--compile: with Inductor through ilora.py, and other kinds of layer with a quicker backend."""

from functools import partial

import pytest
import torch
from support import (
    FAMILIES,
    generate,
    make_model,
    make_tokenizer,
    parse,
    predictions,
    read_lines,
    script,
    slow_except,
    state,
    stock_loss,
    stock_text,
)
from test_causal_lm import assert_same_value_and_gradient, awkward_batch, with_random_lora
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM

import causal_lm
import eval
from data_prep import InputError
from ilora_core.model import loading
from ilora_core.model.fast import kernels


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()
    counters.clear()


def graphs():
    return counters["stats"]["unique_graphs"]


def assert_one_graph_trains_as_no_graph_does(flags, folder, monkeypatch, *extra):
    """Two tasks on 12 layers, whose steps have micro-batches of one row and of several."""
    monkeypatch.setitem(FAMILIES, "llama", FAMILIES["llama"] | {"num_hidden_layers": 12})
    model = make_model("llama", folder / "model", speaks="abcd12345</s>")
    argv = [*flags, "--model", model, "--tasks", "copy", "count", "--epochs", 1, "--lr", 1e-3]
    argv += ["--memory-fraction", 0.5, "--micro-batch-tokens", 70, "--dtype", "float32", *extra]
    script("ilora").main([*map(str, argv), "--out", str(folder / "plain")])

    after_each_step, blocks, end_step, forward = [], set(), eval.end_step, kernels._forward

    def count_graphs(*args, **terms):
        after_each_step.append(graphs())
        end_step(*args, **terms)

    def watched(block, plain, compiled, *args, **named):
        def run(*args, **named):
            blocks.add(block)
            return compiled(*args, **named)

        return forward(block, plain, run, *args, **named)

    monkeypatch.setattr(eval, "end_step", count_graphs)
    monkeypatch.setattr(kernels, "_forward", watched)
    script("ilora").main([*map(str, argv), "--compile", "--out", str(folder / "compiled")])
    assert set(after_each_step) == {1} and graphs() == 1 and not counters["graph_break"]
    assert len(blocks) == 12 and counters["inductor"]
    log = read_lines(folder / "compiled/log.jsonl")
    assert len({line["tokens"] for line in log}) > 5 and log[-1]["mse"] > 0
    ours, plain = state(folder / "compiled"), state(folder / "plain")
    for learner in ("theta", "slow"):
        assert (ours[learner] - plain[learner]).norm() < 1e-4 * plain[learner].norm()
    assert predictions(folder / "compiled") == predictions(folder / "plain")


def test_inductor_makes_one_graph_for_every_layer_and_length(flags, tmp_path, monkeypatch):
    assert_one_graph_trains_as_no_graph_does(flags, tmp_path, monkeypatch)


def compiled_and_stock(family, folder, monkeypatch, backend, *flags):
    compile_layers = partial(kernels.compile_layers, backend=backend)
    monkeypatch.setattr(loading, "compile_layers", compile_layers)
    args = parse("--model", make_model(family, folder), "--compile", *flags)
    stock = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    return with_random_lora(causal_lm.load_base_model(args, [])), with_random_lora(stock)


KINDS = ["llama", "gemma2", "gpt_oss", "gpt_neo", "qwen3_5_text"]


@pytest.mark.parametrize("family", slow_except(KINDS))
def test_checkpointed_layers_of_either_path_compile_once_and_equal_stock(
    family, tmp_path, monkeypatch
):
    flag = "--gradient-checkpointing"
    ours, stock = compiled_and_stock(family, tmp_path, monkeypatch, "aot_eager", flag)
    batch = awkward_batch()
    for part in (batch[:3], batch[3:4]):
        causal_lm.answer_loss(ours, part).backward()
    warm = graphs()
    for part in (batch[:-1], batch[1:2], batch[2:6]):
        expected = sum(stock_loss(stock, example) for example in part)
        assert_same_value_and_gradient(causal_lm.answer_loss(ours, part), ours, expected, stock)
    texts = dict(generate(ours, make_tokenizer(), parse(), batch[:1]))
    assert texts == {0: stock_text(stock, make_tokenizer(), batch[0].prompt_ids, 8)}
    assert graphs() == warm > 0


def test_a_compiler_that_fails_is_named_with_the_way_out(tmp_path, monkeypatch):
    def absent(*_):
        raise OSError("No working C++ compiler found")

    ours, _ = compiled_and_stock("llama", tmp_path, monkeypatch, absent)
    with pytest.raises(InputError, match=r"--compile failed \(No working C.*--no-compile"):
        causal_lm.answer_loss(ours, awkward_batch())
