"""Training in stock Transformers and PEFT calls, at the settings of the `flags` fixture."""

import torch
from peft import LoraConfig, get_peft_model
from support import flat, lora_model, stock_loss, trainable
from transformers import AutoModelForCausalLM

from data_prep import batch_at


def fresh_lora(model_folder):
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    torch.manual_seed(0)
    return get_peft_model(base, LoraConfig(r=2, lora_alpha=16, target_modules=["q_proj", "v_proj"]))


def plain_logits(model, example):
    """The logits that predict the answer's tokens."""
    return model(torch.tensor([example.ids])).logits[0, len(example.prompt_ids) - 1 : -1]


def mean_cross_entropy(model, batch):
    return sum(stock_loss(model, e) for e in batch) / sum(len(e.answer_ids) for e in batch)


def train(model, task, t, extra_loss=lambda batch, step: 0):
    """Task number `t`, in four steps. Only the choice of examples is the project's."""
    optimizer = torch.optim.AdamW(trainable(model), lr=2e-3, weight_decay=0)
    for step in range(4):
        batch = batch_at(task.train, step, 5, (0, t))
        optimizer.zero_grad()
        (mean_cross_entropy(model, batch) + extra_loss(batch, step)).backward()
        torch.nn.utils.clip_grad_norm_(trainable(model), 1.0)
        optimizer.step()


def assert_saved_as(model, model_folder, adapter):
    saved = flat(trainable(lora_model(model_folder, adapter)))
    torch.testing.assert_close(saved, flat(trainable(model)), rtol=0, atol=1e-5)
