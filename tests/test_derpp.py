from functools import partial

import pytest
import torch
import torch.nn.functional as F
from plain_loop import assert_saved_as, fresh_lora, mean_cross_entropy, plain_logits, train
from support import read_lines, tokenized_tasks

from data_prep import draw, draw_fraction


@pytest.mark.parametrize("top", [3, 9999])  # more than the vocabulary gives DER++ as published
def test_derpp_is_a_plain_loop_on_stored_logits_and_answers(trained, flags, tiny_model, top):
    weights = ("--logit-weight", 0.8, "--replay-weight", 0.3)
    run = trained("derpp", "--memory-fraction", 0.25, "--top-logits", top, *weights)
    model, stored = fresh_lora(tiny_model), {}

    def replay(t, batch, step):
        if not stored:
            return 0
        recalled, replayed = (draw([*stored], 5, (0, n, t, step)) for n in ("recall", "replay"))
        old = torch.cat([stored[e] for e in recalled])
        new = torch.cat([plain_logits(model, e) for e in recalled])
        is_stored = old >= old.sort(descending=True).values[:, :top][:, -1:]
        mse = F.mse_loss(new[is_stored], old[is_stored])
        return 0.8 * mse + 0.3 * mean_cross_entropy(model, replayed)

    for t, task in enumerate(tokenized_tasks(*flags)):
        train(model, task, t, partial(replay, t))
        for example in draw_fraction(task.train, 0.25, (0, "keep", task.name)):
            stored[example] = plain_logits(model, example).detach()
    assert_saved_as(model, tiny_model, run / "adapters/3-reverse")
    assert read_lines(run / "log.jsonl")[-1]["mse"] > 1e-4
