import itertools
import weakref

import pytest
import torch
from support import (
    file_bytes,
    flat,
    lora_model,
    read_lines,
    script,
    state,
    stock_loss,
    tokenized_tasks,
    trainable,
    write_rows,
)
from torch.utils._python_dispatch import TorchDispatchMode

import data_prep
import eval
from causal_lm import kl_divergence
from data_prep import InputError, read_prompts


def stock_log_probabilities(model, row):
    ids = torch.tensor([row["prompt_ids"] + row["answer_ids"][:-1]])
    return model(input_ids=ids).logits[0, -len(row["answer_ids"]) :].log_softmax(-1)


@pytest.mark.parametrize("every", [1, 2])
def test_the_second_task_is_a_plain_loop_on_ce_and_the_kl_from_its_start(
    trained, flags, tiny_model, every
):
    words = ["--tasks", "copy", "count", "--warmup", 0, "--kl-weight", 3, "--kl-batch-size", 2]
    run = trained("self_replay", *words, "--kl-every", every)
    model, teacher = (lora_model(tiny_model, run / "adapters/1-copy") for _ in range(2))
    task, samples = tokenized_tasks(*flags)[1], read_lines(run / "samples/2-count.jsonl")
    optimizer = torch.optim.AdamW(trainable(model), lr=2e-3, weight_decay=0)
    for step in range(4):
        batch = data_prep.batch_at(task.train, step, 5, (0, 1))
        loss = sum(stock_loss(model, e) for e in batch) / sum(len(e.answer_ids) for e in batch)
        if step % every == every - 1:
            rows = data_prep.draw(samples, 2 * every, (0, "recall", 1, step))
            p = torch.cat([stock_log_probabilities(teacher, row) for row in rows]).detach()
            q = torch.cat([stock_log_probabilities(model, row) for row in rows])
            kl = (p.exp() * (p - q)).sum(-1).mean()
            loss = loss + 3 * every * kl
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable(model), 1.0)
        optimizer.step()
    torch.testing.assert_close(state(run)["theta"], flat(trainable(model)), rtol=0, atol=2e-5)
    assert kl > 1e-4
    assert read_lines(run / "log.jsonl")[-1]["kl"] == pytest.approx(kl.item(), rel=0.01)


def test_a_zero_weight_gives_seq_bit_for_bit(trained):
    ours, seq = trained("self_replay", "--kl-weight", 0), trained("seq")
    assert file_bytes(ours, "adapters/**/*") == file_bytes(seq, "adapters/**/*")


def test_the_kl_term_lowers_the_kl_on_a_single_task(trained):
    words = ["--tasks", "copy", "--epochs", 6, "--samples", 8, "--kl-batch-size", 8]
    free, held = (trained("self_replay", *words, "--kl-weight", weight) for weight in (0, 100))
    last = [sum(line["kl"] for line in read_lines(r / "log.jsonl")[-8:]) for r in (free, held)]
    assert last[1] < last[0] / 2


def test_lost_samples_are_drawn_again_from_the_weights_as_the_task_began(
    trained, flags, tmp_path, monkeypatch
):
    words = ["--tasks", "copy", "count", "--checkpoint-every", "2", "--lr", "0.05"]
    whole, steps, end_step = trained("self_replay", *words), itertools.count(1), eval.end_step

    def stop_in_the_second_task(run, **terms):
        if next(steps) == 7:
            raise KeyboardInterrupt
        end_step(run, **terms)

    monkeypatch.setattr(eval, "end_step", stop_in_the_second_task)
    with pytest.raises(KeyboardInterrupt):
        script("self_replay").main([*flags, *words, "--out", str(tmp_path)])
    (tmp_path / "samples/2-count.jsonl").write_text("{")
    with pytest.raises(InputError, match="2-count.jsonl is damaged; delete it"):
        script("self_replay").main(["--out", str(tmp_path)])
    (tmp_path / "samples/2-count.jsonl").unlink()
    script("self_replay").main(["--out", str(tmp_path)])
    for pattern in ("samples/*", "adapters/**/*"):
        assert file_bytes(tmp_path, pattern) == file_bytes(whole, pattern)


def test_half_the_samples_answer_the_users_prompts(flags, tmp_path):
    (tmp_path / "keep.txt").write_bytes("\ufeffGrüß dich\r\n\r\nsay <s> twice\r\n".encode())
    words = [*flags, "--tasks", "copy", "--kl-batch-size", "2", "--out", str(tmp_path / "run")]
    script("self_replay").main([*words, "--keep-prompts", str(tmp_path / "keep.txt")])
    samples = read_lines(tmp_path / "run/samples/1-copy.jsonl")
    asked = [row["prompt"] for row in samples if row["prompt"][:9] not in ("", "Question:")]
    assert set(asked) == {"Grüß dich", "say <s> twice"} and len(asked) <= 4 < len(samples)
    assert all(row["prompt_ids"].count(0) == 1 for row in samples)  # "<s>" stays text
    (tmp_path / "keep.txt").write_text("other words")
    with pytest.raises(InputError, match="holds another run.*keep.prompts"):
        script("self_replay").main([*words, "--keep-prompts", str(tmp_path / "keep.txt")])


def test_prompts_come_from_a_table_too_and_a_bad_file_is_named(tmp_path):
    path = write_rows(tmp_path / "keep.jsonl", [{"prompt": "two\nlines"}, {"prompt": "one"}])
    assert read_prompts(path) == ["two\nlines", "one"]
    (tmp_path / "blank.txt").write_text("\n \n")
    for name in ("blank.txt", "absent.txt"):
        with pytest.raises(InputError, match=name):
            read_prompts(tmp_path / name)


class PeakBytes(TorchDispatchMode):
    """The most that the tensors made under it ever hold together."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.alive.add(result.untyped_storage())
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result


def test_the_kl_stays_near_the_12_bytes_a_logit_that_the_budget_allows():
    tokens, vocabulary = 1024, 1000
    states, head = torch.randn(tokens, 4, requires_grad=True), torch.randn(4, vocabulary)
    with PeakBytes() as memory:
        kl_divergence(torch.randn(tokens, vocabulary), states @ head).backward()
    assert 8 < memory.peak / (tokens * vocabulary) < 13
