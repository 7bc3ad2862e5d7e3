import json

import pytest
import torch
from peft import PeftModel
from plain_loop import assert_saved_as, fresh_lora
from safetensors.torch import load_file
from support import (
    flat,
    make_tokenizer,
    predictions,
    results,
    script,
    stock_text,
    tokenized_tasks,
    trainable,
)
from transformers import AutoModelForCausalLM

import causal_lm
import eval
from data_prep import answer_count, batch_at

KNOWN = (
    "progressive_prompts",
    "--task-known",
    "--tasks",
    "copy:edit",
    "count:edit",
    "reverse:edit",
)


def prompts(run):
    files = sorted(run.glob("adapters/*/adapter_model.safetensors"))
    return [load_file(path)["prompt_embeddings"] for path in files]


def test_each_task_trains_a_new_prompt_and_earlier_ones_keep_their_bits(trained):
    first, second, third = prompts(trained("progressive_prompts"))
    assert third.shape == (60, 32)
    assert torch.equal(second[20:], first) and torch.equal(third[20:], second)
    untrained = prompts(trained("progressive_prompts", "--lr", 0))[-1]
    assert (third != untrained).any(dim=1).all()


def test_the_base_model_keeps_its_bits(flags, tiny_model, tmp_path, monkeypatch):
    models, load = [], causal_lm.load_base_model
    monkeypatch.setattr(
        causal_lm, "load_base_model", lambda *a, **k: models.append(load(*a, **k)) or models[0]
    )
    script("progressive_prompts").main([*flags, "--out", str(tmp_path)])
    stock = AutoModelForCausalLM.from_pretrained(tiny_model)
    assert torch.equal(flat(models[0].parameters()), flat(stock.parameters()))


def test_a_lora_alongside_trains_at_its_own_rate_as_in_a_plain_loop(trained, flags, tiny_model):
    settings = (KNOWN[0], "--with-lora", "--tasks", "copy", "--lr", 0.03)
    run, start = trained(*settings), prompts(trained(*settings, "--lr", 0))[0].requires_grad_()
    model, examples = fresh_lora(tiny_model), tokenized_tasks(*flags)[0].train
    groups = [{"params": [start], "lr": 0.03}, {"params": trainable(model), "lr": 2e-3}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0)
    for step in range(4):
        optimizer.zero_grad()
        batch = batch_at(examples, step, 5, (0, 0))
        for e in batch:
            embedded = torch.cat([start, model.get_input_embeddings()(torch.tensor(e.ids))])
            labels = torch.tensor([[-100] * (20 + len(e.prompt_ids)) + list(e.answer_ids)])
            loss = model(inputs_embeds=embedded[None], labels=labels).loss
            (loss * len(e.answer_ids) / answer_count(batch)).backward()
        torch.nn.utils.clip_grad_norm_([start, *trainable(model)], 1.0)
        optimizer.step()
    assert_saved_as(model, tiny_model, run / "adapters/1-copy/lora")
    torch.testing.assert_close(prompts(run)[0], start.detach(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["progressive_prompts", "l2p"])
def test_prompts_with_a_lora_are_scored_again_from_their_folder(trained, name, capsys):
    run = trained(name, "--with-lora", "--lora-lr-ratio", 1, *KNOWN[2:])
    assert (run / "adapters/3-reverse/lora/adapter_config.json").exists()
    capsys.readouterr()
    eval.main(["run", str(run)])
    assert list(json.loads(capsys.readouterr().out)["scores"].values()) == results(run)["R"][-1]


def test_with_the_task_known_bwt_is_exactly_zero(trained, capsys):
    run = trained(*KNOWN)
    assert results(run)["bwt"] == [None, 0, 0] and results(run)["R"][0][0] > 0
    assert predictions(run)["1-copy.jsonl"] == predictions(run)["3-copy.jsonl"]
    assert results(trained(KNOWN[0], *KNOWN[2:]))["bwt"][-1] != 0
    capsys.readouterr()
    eval.main(["run", str(run)])
    assert list(json.loads(capsys.readouterr().out)["scores"].values()) == results(run)["R"][-1]


def test_peft_loads_the_prompts_to_the_recorded_predictions(trained, flags, tiny_model):
    examples = tokenized_tasks(*flags)[0].test
    for run, inner in [(trained(KNOWN[0]), "."), (trained(*KNOWN), "tasks/copy")]:
        base = AutoModelForCausalLM.from_pretrained(tiny_model)
        model = PeftModel.from_pretrained(base, run / "adapters/3-reverse" / inner)
        texts = [stock_text(model, make_tokenizer(), e.prompt_ids, 6) for e in examples]
        assert texts == [row["prediction"] for row in predictions(run)["3-copy.jsonl"]]
