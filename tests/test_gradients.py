"""A step's gradient in float16, and the learning rate."""

import argparse

import pytest
import torch
from peft import LoraConfig
from support import parse, tokenized_tasks
from transformers import get_cosine_schedule_with_warmup

import causal_lm


def learner(tiny_model, dtype, rank):
    model = causal_lm.load_base_model(parse("--model", tiny_model, "--dtype", dtype, *rank), [])
    torch.manual_seed(0)
    lora = LoraConfig(r=2, init_lora_weights=False, **causal_lm.lora_targets(model))
    model = model.requires_grad_() if rank else causal_lm.make_trainable(model, lora)
    _, grad = causal_lm.flatten_trainable(model.parameters())
    return model, grad, lambda batch: causal_lm.answer_loss(model, batch)


def error(grad, exact):
    return ((grad - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("rank", [(), ("--lora-rank", 0)], ids=["lora", "all-weights"])
def test_loss_scaling_keeps_small_float16_gradients_near_float32(tiny_model, flags, rank):
    examples, count = tokenized_tasks(*flags)[0].train[:3], 10**7
    model, exact, loss_of = learner(tiny_model, "float32", rank)
    causal_lm.add_gradient(model, exact, 999, loss_of, examples, count)
    model, grad, loss_of = learner(tiny_model, "float16", rank)
    causal_lm.add_gradient(model, grad, 999, loss_of, examples, count)
    assert error(grad, exact) < 0.02
    grad.zero_()
    (loss_of(examples) / count).backward()
    assert error(grad, exact) > 0.1


def test_after_an_overflow_a_lower_scale_adds_to_the_gradient_so_far(tiny_model, flags):
    examples, sums, passes = tokenized_tasks(*flags)[0].train[:3], [], []
    for dtype in ("float32", "float16"):
        model, grad, loss_of = learner(tiny_model, dtype, ())
        model.lm_head.register_forward_hook(lambda *_, dtype=dtype: passes.append(dtype))
        causal_lm.add_gradient(model, grad.fill_(100), 999, loss_of, examples, 1, weight=100)
        sums.append(grad)
    assert passes.count("float16") > passes.count("float32") == 1
    assert error(sums[1], sums[0]) < 0.02


def test_the_cosine_schedule_is_that_of_transformers_after_the_warm_up():
    args = argparse.Namespace(lr=0.5, warmup=0.2, schedule="cosine")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    (share,) = get_cosine_schedule_with_warmup(optimizer, 4, 20).lr_lambdas
    rates = [causal_lm.learning_rate(args, step, 20) for step in range(4, 20)]
    assert rates == pytest.approx([0.5 * share(step) for step in range(4, 20)])
