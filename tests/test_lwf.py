import copy
from functools import partial

import torch
from plain_loop import assert_saved_as, fresh_lora, plain_logits, train
from support import GRADED, lora_model, state, tokenized_tasks
from torch.distributions import Categorical, kl_divergence


def mean_kl(teacher, student, temperature, batch):
    old, new = (torch.cat([plain_logits(m, e) for e in batch]) for m in (teacher, student))
    old, new = Categorical(logits=old.detach() / temperature), Categorical(logits=new / temperature)
    return kl_divergence(old, new).mean()


def test_lwf_is_a_plain_loop_with_a_copy_of_the_model_as_teacher(trained, flags, tiny_model):
    model = fresh_lora(tiny_model)

    def distillation(teacher, batch, step):
        return 100 * mean_kl(teacher, model, 2, batch)

    for t, task in enumerate(tokenized_tasks(*flags)):
        train(model, task, t, partial(distillation, copy.deepcopy(model)))
    run = trained("lwf", "--kl-weight", 100)
    assert_saved_as(model, tiny_model, run / "adapters/3-reverse")
    assert (state(run)["theta"] - state(trained("seq", *GRADED))["theta"]).abs().max() > 1e-3


def test_its_predictions_move_less_in_a_task_than_seqs(trained, flags, tiny_model):
    def moved(name):
        folders = sorted(trained(name, "--lr", 0.02).glob("adapters/[12]-*"))
        models = [lora_model(tiny_model, folder) for folder in folders]
        return mean_kl(*models, 1, tokenized_tasks(*flags)[1].test)

    assert moved("lwf") < moved("seq")
