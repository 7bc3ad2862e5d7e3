import pytest
import torch
from support import flat, lora_model, read_lines, state, stock_loss, tokenized_tasks, trainable

import causal_lm
from baselines import ewc
from ilora_core.run.processes import start_processes


def stock_fisher(model, examples):
    gradients = [
        flat(torch.autograd.grad(stock_loss(model, e), trainable(model))) for e in examples
    ]
    return torch.stack(gradients).square().mean(0)


def test_fisher_is_a_loop_over_single_examples_at_each_tasks_end(trained, flags, tiny_model):
    run, tasks = trained("ewc"), tokenized_tasks(*flags)
    models = [lora_model(tiny_model, run / "adapters" / name) for name in ("1-copy", "2-count")]
    fishers = [stock_fisher(model, task.train) for model, task in zip(models, tasks, strict=False)]
    torch.testing.assert_close(state(run)["importance"], sum(fishers), rtol=1e-3, atol=1e-6)
    anchor = sum(f * flat(trainable(m)) for f, m in zip(fishers, models, strict=True)) / sum(
        fishers
    )
    torch.testing.assert_close(state(run)["anchor"], anchor, rtol=0, atol=1e-5)


def test_opposite_gradients_do_not_cancel(flags, monkeypatch):
    weight = torch.nn.Parameter(torch.ones(1))
    _, grad = causal_lm.flatten_trainable([weight])
    examples = tokenized_tasks(*flags)[0].train[:2]
    gradients = dict(zip(examples, (3, -3), strict=True))
    monkeypatch.setattr(ewc, "answer_loss", lambda _, batch: gradients[batch[0]] * weight.sum())
    start_processes()
    assert ewc.fisher_diagonal(torch.nn.ParameterList([weight]), grad, examples).item() == 9


@pytest.mark.parametrize("seed", range(5))
def test_the_folded_penalty_is_the_explicit_sum_but_for_a_constant(seed):
    torch.manual_seed(seed)
    fishers, optima = torch.randn(4, 50).double().relu(), torch.randn(4, 50).double()
    importance, anchor = torch.zeros(2, 50).double()
    for fisher, optimum in zip(fishers, optima, strict=True):
        ewc.consolidate(importance, anchor, fisher, optimum)
    gaps = [
        (fishers * (theta - optima) ** 2).sum() - (importance * (theta - anchor) ** 2).sum()
        for theta in torch.randn(9, 50).double()
    ]
    assert max(gaps) - min(gaps) < 1e-9


def test_the_second_task_trains_on_the_loss_plus_the_penalty(trained, flags, tiny_model):
    run = trained(
        "ewc",
        "--tasks",
        "copy",
        "count",
        "--ewc-weight",
        40,
        "--batch-size",
        16,
        "--epochs",
        4,
        "--warmup",
        0,
    )
    first, second = tokenized_tasks(*flags)[:2]
    model = lora_model(tiny_model, run / "adapters/1-copy")
    fisher, optimum = stock_fisher(model, first.train), flat(trainable(model))
    optimizer = torch.optim.AdamW(trainable(model), lr=2e-3, weight_decay=0)
    for line in read_lines(run / "log.jsonl")[4:]:
        theta = torch.cat([weights.flatten() for weights in trainable(model)])
        penalty = 40 / 2 * (fisher * (theta - optimum) ** 2).sum()
        loss = sum(stock_loss(model, e) for e in second.train) / sum(
            len(e.answer_ids) for e in second.train
        )
        assert line["penalty"] == pytest.approx(penalty.item(), rel=1e-2)
        optimizer.zero_grad()
        (loss + penalty).backward()
        torch.nn.utils.clip_grad_norm_(trainable(model), 1.0)
        optimizer.step()
    torch.testing.assert_close(state(run)["theta"], flat(trainable(model)), rtol=0, atol=1e-5)


def test_the_penalty_keeps_the_weights_nearer_than_seq_does(trained):
    importance, anchor = (state(trained("ewc"))[name] for name in ("importance", "anchor"))
    held, free = (
        importance @ (state(trained(name))["theta"] - anchor) ** 2 for name in ("ewc", "seq")
    )
    assert held < free / 2
