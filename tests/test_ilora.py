"""Algorithm 1 against a plain loop of Hugging Face and PEFT calls, and its limits."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from plain_loop import mean_cross_entropy
from support import (
    file_bytes,
    flat,
    lora_model,
    predictions,
    read_lines,
    script,
    state,
    stock_hidden,
    stock_loss,
    tokenized_tasks,
    trainable,
    write_rows,
)
from transformers import AutoModelForCausalLM

from data_prep import InputError, batch_at, draw, draw_fraction


def algorithm_1(model_folder, tasks, gamma, beta, every, recall):
    """Two whole models, one example at a time. Only the choice of examples is the project's."""
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    torch.manual_seed(0)
    fast = get_peft_model(base, LoraConfig(r=2, lora_alpha=16, target_modules=["q_proj", "v_proj"]))
    slow, memory, k, log = copy.deepcopy(fast), [], 0, []
    updates = itertools.count(1)
    for t, task in enumerate(tasks):
        optimizer = torch.optim.AdamW(trainable(fast), weight_decay=0)
        steps = 2 * math.ceil(len(task.train + memory) / 5)
        for step in range(steps):
            batch = batch_at(task.train + memory, step, 5, (0, t))
            ce = sum(stock_loss(fast, e) for e in batch) / sum(len(e.answer_ids) for e in batch)
            mse = torch.tensor(0.0)
            if recalled := draw(memory, recall, (0, "recall", t, step)):
                z = torch.cat([stock_hidden(slow, e) for e in recalled]).detach()
                mse = F.mse_loss(torch.cat([stock_hidden(fast, e) for e in recalled]), z)
            optimizer.zero_grad()
            (ce + gamma * mse).backward()
            torch.nn.utils.clip_grad_norm_(trainable(fast), 1.0)
            optimizer.param_groups[0]["lr"] = 2e-3 * min(1, (step + 1) / round(0.2 * steps))
            optimizer.step()
            if (k + 1) % every == 0:
                b = min(1 - 1 / next(updates), beta)
                for long_term, working in zip(trainable(slow), trainable(fast), strict=True):
                    long_term.data = b * long_term.data + (1 - b) * working.data
            k += 1
            log += [ce.item(), mse.item()]
        memory += draw_fraction(task.train, 0.25, (0, "keep", task.name))
    return flat(trainable(fast)), flat(trainable(slow)), log


@pytest.mark.parametrize(("gamma", "beta", "every", "recall"), [(1, 0.9, 1, 1), (30, 0.25, 3, 3)])
def test_ilora_is_algorithm_1(trained, flags, tiny_model, gamma, beta, every, recall):
    run = trained(
        *("ilora", "--epochs", 2, "--memory-fraction", 0.25, "--gamma", gamma, "--beta", beta),
        *("--slow-every", every, "--memory-batch-size", recall, "--no-logit-adjustment"),
    )
    fast, slow, log = algorithm_1(tiny_model, tokenized_tasks(*flags), gamma, beta, every, recall)
    for folder, expected in [("fast", fast), ("slow", slow), (".", slow)]:
        saved = flat(trainable(lora_model(tiny_model, run / "adapters/3-reverse" / folder)))
        torch.testing.assert_close(saved, expected, rtol=0, atol=1e-5)
    logged = [line[term] for line in read_lines(run / "log.jsonl") for term in ("loss", "mse")]
    assert logged == pytest.approx(log, rel=1e-3, abs=1e-7)


def test_the_authors_variant_replays_a_whole_batch_and_compares_every_layer(
    trained, flags, tiny_model
):
    own = ("--replay-share", 0.5, "--mse-layers", "all", "--memory-fraction", 0.5, "--gamma", 3)
    run, tasks = (
        trained("ilora", "--tasks", "copy", "count", *own, "--no-logit-adjustment"),
        tokenized_tasks(*flags),
    )
    fast, slow = (lora_model(tiny_model, run / "adapters/1-copy" / n) for n in ("fast", "slow"))
    memory = draw_fraction(tasks[0].train, 0.5, (0, "keep", "copy"))

    def states(model, example):
        return torch.cat(model(torch.tensor([example.ids]), output_hidden_states=True)[-1][1:], -1)

    batch = batch_at(tasks[1].train, 0, 5, (0, 1)) + draw(memory, 5, (0, "replay", 1, 0))
    [recalled] = draw(memory, 1, (0, "recall", 1, 0))
    ce = mean_cross_entropy(fast, batch)
    mse = F.mse_loss(states(fast, recalled), states(slow, recalled).detach())
    norm = flat(torch.autograd.grad(ce + 3 * mse, trainable(fast))).norm()
    line = read_lines(run / "log.jsonl")[4]
    expected = ce.item(), mse.item(), norm.item()
    assert (line["loss"], line["mse"], line["grad_norm"]) == pytest.approx(expected, rel=1e-3)


def test_the_default_loss_adjusts_the_logits(flags, tiny_model, tmp_path):
    for name, answer in {"old": "a", "new": "b"}.items():
        rows = [{"prompt": f"{name} {n}", "answer": answer} for n in range(10)]
        write_rows(tmp_path / name / "train.jsonl", rows[:4])
        write_rows(tmp_path / name / "test.jsonl", rows[4:])
    argv = [*flags, "--data", str(tmp_path), "--tasks", "old", "new", "--epochs", "3"]
    run = tmp_path / "run"
    tasks = tokenized_tasks(*argv)
    script("ilora").main([*argv, "--memory-size", "1", "--out", str(run)])
    fast, slow = (lora_model(tiny_model, run / "adapters/1-old" / n) for n in ("fast", "slow"))

    batch = tasks[1].train + draw(tasks[0].train, 1, (0, "keep", "old"))
    *start, old, _ = batch[-1].answer_ids
    *_, new, _ = batch[0].answer_ids
    ce = 0
    for e in batch:  # each label is half of the tasks, but a fifth or four fifths of this batch
        logits = fast(torch.tensor([e.ids])).logits[0, len(e.prompt_ids) - 1 : -1]
        offsets = torch.zeros_like(logits)
        offsets[len(start), [old, new]] = torch.tensor([0.2 / 0.5, 0.8 / 0.5]).log()
        ce += F.cross_entropy(logits + offsets, torch.tensor(e.answer_ids)) / len(batch)
    mse = F.mse_loss(stock_hidden(fast, batch[-1]), stock_hidden(slow, batch[-1]).detach())
    norm = flat(torch.autograd.grad(ce + mse, trainable(fast))).norm()
    line = read_lines(run / "log.jsonl")[3]
    expected = ce.item(), mse.item(), norm.item()
    assert (line["loss"], line["mse"], line["grad_norm"]) == pytest.approx(expected, rel=1e-4)


def test_gamma_zero_gives_er_bit_for_bit(trained):
    ilora = trained("ilora", "--gamma", 0, "--learner", "fast", "--no-logit-adjustment")
    er = trained("er")
    assert torch.equal(state(ilora)["theta"], state(er)["theta"])
    assert file_bytes(ilora, "adapters/*/*") == file_bytes(er, "adapters/*/*")
    assert predictions(ilora) == predictions(er)


def test_by_default_both_the_mse_and_the_average_do_something(trained):
    run = trained("ilora")
    assert (state(run)["theta"] - state(trained("er"))["theta"]).abs().max() > 1e-4
    assert (state(run)["slow"] - state(run)["theta"]).abs().max() > 1e-3
    assert (state(run)["slow"] - state(trained("ilora", "--lr", 0))["slow"]).abs().max() > 1e-3
    for line in read_lines(run / "log.jsonl"):
        assert (line["mse"] > 0) == (line["task"] != "copy")


@pytest.mark.slow
def test_micro_batches_do_not_change_the_result(trained):
    settings = ("ilora", "--memory-batch-size", 3, "--gamma", 10)
    whole, split = trained(*settings), trained(*settings, "--micro-batch-tokens", 1)
    torch.testing.assert_close(state(whole), state(split), rtol=0, atol=1e-5)


def test_the_preset_is_the_papers_setting_and_a_flag_wins(tmp_path):
    args = script("ilora").parse_flags(
        ["--preset", "paper", "--epochs", "1", "--out", str(tmp_path)]
    )
    assert (args.model, args.lora_rank, args.lora_alpha) == ("meta-llama/Llama-2-7b-hf", 8, 16)
    assert (args.lr, args.warmup, args.batch_size, args.epochs) == (1e-4, 0.2, 16, 1)
    assert (args.gamma, args.beta, args.memory_fraction) == (1, 0.25, 0.1)
    assert not args.logit_adjustment
    assert (args.max_train, args.max_test, args.max_prompt_tokens) == (5000, 500, 1024)
    order = "C-STANCE FOMC MeetingBank ScienceQA NumGLUE-cm 20Minuten MedMCQA JEC-QA"
    assert " ".join(args.tasks) == order


def test_the_slow_learners_first_update_leaves_nothing_of_the_untrained_start(trained):
    weights = state(trained("ilora", "--tasks", "copy", "--slow-every", 4))  # of its four steps
    assert weights["slow"].equal(weights["theta"])


@pytest.mark.parametrize(
    ("name", "flag"), [("ilora", "--slow-every"), ("self_replay", "--kl-every")]
)
def test_an_interval_that_a_task_never_reaches_is_refused(trained, name, flag):
    with pytest.raises(InputError, match=f"{flag} 5 is more than the 4 steps of copy"):
        trained(name, flag, 5)
