import pytest
import torch
from support import (
    file_bytes,
    flat,
    lora_model,
    script,
    state,
    stock_loss,
    tokenized_tasks,
    trainable,
)
from transformers import AutoModelForCausalLM

import causal_lm


@pytest.mark.parametrize("balanced", ["--balanced-memory", "--no-balanced-memory"])
def test_it_replays_what_had_the_highest_loss_before_its_task(
    balanced, flags, tiny_model, tmp_path, monkeypatch
):
    seen = []

    def spy(model, batch):
        seen.extend(batch)
        return causal_lm.answer_loss(model, batch)

    monkeypatch.setattr(script("surprise_replay"), "answer_loss", spy)
    own = ["--memory-fraction", "0.25", "--beta", "0", balanced, "--out", str(tmp_path)]
    script("surprise_replay").main([*flags, *own])
    base = AutoModelForCausalLM.from_pretrained(tiny_model)
    models = base, lora_model(tiny_model, tmp_path / "adapters/1-copy")
    for task, model in zip(tokenized_tasks(*flags), models, strict=False):
        losses = {e: stock_loss(model, e).item() / len(e.answer_ids) for e in task.train}
        ranked = sorted(losses, key=losses.get)
        if balanced == "--balanced-memory":  # the highest of each answer, of which there are five
            ranked = sorted({e.answer: e for e in ranked}.values(), key=losses.get)
        highest = ranked[-4:]
        assert {e for e in seen[-24:] if e.task == task.name} == set(highest)


def test_with_no_memory_and_no_average_it_is_seq(trained):
    ours = trained("surprise_replay", "--memory-fraction", 0, "--beta", 0)
    assert file_bytes(ours, "adapters/**/*") == file_bytes(trained("seq"), "adapters/**/*")


def test_the_scored_learner_is_ilora_s_average(trained, tiny_model):
    ours = trained("surprise_replay", "--memory-fraction", 0)
    ilora = trained("ilora", "--memory-fraction", 0, "--no-logit-adjustment")
    saved = flat(trainable(lora_model(tiny_model, ours / "adapters/3-reverse")))
    assert torch.equal(saved, state(ilora)["slow"]) and not torch.equal(saved, state(ours)["theta"])
