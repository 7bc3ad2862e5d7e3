import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from support import lora_model, read_lines, stock_loss, tokenized_tasks, trainable

import data_prep


def pairs(run, stage):
    return load_file(run / f"adapters/{stage}/adapter_model.safetensors")


def test_the_second_pair_is_a_new_lora_on_the_merged_first_with_the_penalty(
    trained, flags, tiny_model
):
    run = trained("olora", "--warmup", 0, "--orthogonal-weight", 0.01)
    first, both = pairs(run, "1-copy"), pairs(run, "2-count")
    start = pairs(trained("olora", "--lr", 0), "2-count")  # a pair that has not moved
    merged = lora_model(tiny_model, run / "adapters/1-copy").merge_and_unload()
    model = get_peft_model(merged, LoraConfig(r=2, lora_alpha=16))
    new = {n.replace(".default", ""): w for n, w in model.named_parameters() if w.requires_grad}
    As = [name for name in new if "lora_A" in name]
    for name in As:
        new[name].data.copy_(start[name][2:])
    optimizer = torch.optim.AdamW(trainable(model), lr=2e-3, weight_decay=0)
    for step in range(4):
        batch = data_prep.batch_at(tokenized_tasks(*flags)[1].train, step, 5, (0, 1))
        loss = sum(stock_loss(model, e) for e in batch) / data_prep.answer_count(batch)
        optimizer.zero_grad()
        (loss + 0.01 * sum((first[n] @ new[n].T).abs().sum() for n in As)).backward()
        torch.nn.utils.clip_grad_norm_(trainable(model), 1.0)
        optimizer.step()
    for name, weight in new.items():
        old, ours = both[name].chunk(2, dim=0 if name in As else 1)
        assert torch.equal(old, first[name])
        torch.testing.assert_close(ours, weight, rtol=0, atol=1e-5)


def test_the_penalty_is_above_zero_and_falls(trained):
    def overlaps(*flags):
        log = read_lines(trained("olora", "--epochs", 3, *flags) / "log.jsonl")
        return [line["overlap"] for line in log if line["task"] == "count"]

    ours, free = overlaps(), overlaps("--orthogonal-weight", 0)
    assert ours[0] == pytest.approx(free[0]) and 0 < ours[-1] < ours[0] / 2 < free[-1]
