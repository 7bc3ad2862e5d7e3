from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support import make_tokenizer, parse, predictions, read_lines, script, state, tokenized_tasks
from transformers import AutoModelForCausalLM

import causal_lm
from baselines import l2p
from data_prep import InputError


def saved_pool(folder):
    selector = load_file(folder / "selector.safetensors")
    prompts = load_file(folder / "prompts.safetensors")["prompts"]
    return causal_lm.PromptPool(prompts, selector["weight"], int(selector["top"]))


def stock_prompted(model, pool, example, ids):
    """The embeddings of `ids` behind the example's prompts, and the distance to their keys."""
    query = model.model(torch.tensor([example.prompt_ids])).last_hidden_state[0].mean(0)
    best = F.cosine_similarity(pool.selector, query[None]).topk(3)
    prompts = [pool.prompts[i] for i in sorted(best.indices.tolist())]
    embedded = torch.cat([*prompts, model.get_input_embeddings()(torch.tensor(ids))])
    return embedded[None], (1 - best.values).sum()


def test_each_prediction_is_the_stock_models_on_that_example_alone(trained, flags, tiny_model):
    run, stock = trained("l2p"), AutoModelForCausalLM.from_pretrained(tiny_model)
    pool = saved_pool(run / "adapters/3-reverse")
    assert pool.prompts.shape == (10, 5, 32)
    for task in tokenized_tasks(*flags):
        for example, row in zip(task.test, predictions(run)[f"3-{task.name}.jsonl"], strict=True):
            embedded, _ = stock_prompted(stock, pool, example, example.prompt_ids)
            tokens = stock.generate(inputs_embeds=embedded, max_new_tokens=6)[0]
            assert (
                row["prediction"]
                == make_tokenizer().decode(tokens, skip_special_tokens=True).strip()
            )


def test_neither_the_batch_nor_the_answer_changes_prompts_or_prediction(trained, flags):
    args, pool = parse(*flags), saved_pool(trained("l2p") / "adapters/1-copy")
    model = causal_lm.load_base_model(args, [])
    batch = [example for task in tokenized_tasks(*flags) for example in task.test]

    def outcome(examples):
        chosen, _ = l2p.choose_prompts(model, examples, pool.prompts, pool.selector, 3)
        texts = dict(
            causal_lm.Learner(model, pool=pool).predictor(make_tokenizer(), args)(examples)
        )
        return [(example.prompt_ids[:15], texts[i]) for i, example in enumerate(chosen)]

    together = outcome(batch)
    assert len({prompts for prompts, _ in together}) > 1
    assert together == [outcome([example])[0] for example in batch]
    assert together == outcome([replace(e, answer="x", answer_ids=(9,) * 40) for e in batch])


def test_training_is_a_plain_loop_on_the_loss_and_the_pull(trained, flags, tiny_model):
    settings = ("l2p", "--tasks", "copy", "--batch-size", 16, "--epochs", 3, "--warmup", 0)
    start = state(trained(*settings, "--lr", 0))["theta"].requires_grad_()
    run, examples = trained(*settings, "--lr", 0.01), tokenized_tasks(*flags)[0].train
    stock = AutoModelForCausalLM.from_pretrained(tiny_model)
    optimizer = torch.optim.AdamW([start], lr=0.01, weight_decay=0)
    for line in read_lines(run / "log.jsonl"):
        pool = causal_lm.PromptPool(start[:1600].view(10, 5, 32), start[1600:].view(10, 32), 3)
        loss = pull = 0
        for e in examples:
            embedded, distance = stock_prompted(stock, pool, e, e.ids)
            labels = torch.tensor([[-100] * (15 + len(e.prompt_ids)) + list(e.answer_ids)])
            loss += stock(inputs_embeds=embedded, labels=labels).loss * len(e.answer_ids)
            pull += distance / len(examples)
        loss /= sum(len(e.answer_ids) for e in examples)
        assert (line["loss"], line["pull"]) == pytest.approx((loss.item(), pull.item()), rel=1e-4)
        optimizer.zero_grad()
        (loss + 0.5 * pull).backward()
        torch.nn.utils.clip_grad_norm_(start, 1.0)
        optimizer.step()
    torch.testing.assert_close(state(run)["theta"], start.detach(), rtol=0, atol=1e-4)


def test_diversify_gives_the_second_task_prompts_that_the_first_did_not_take(trained):
    def shared_choices(*extra):
        run = trained("l2p", "--tasks", "copy", "count", "--epochs", 3, "--pool-size", 20, *extra)
        counts = {"copy": 0, "count": 0}
        for line in read_lines(run / "log.jsonl"):
            counts[line["task"]] += torch.tensor([line[f"prompt_{i}"] for i in range(20)])
        assert counts["copy"].sum() == counts["count"].sum() == 3 * 16 * 3
        return counts["count"][counts["copy"] > 0].sum() / counts["count"].sum()

    assert shared_choices() < 0.1 and shared_choices("--no-diversify") > 0.5


def test_taking_more_prompts_than_there_are_is_refused(tmp_path):
    with pytest.raises(InputError, match="--top 11 exceeds --pool-size 10"):
        script("l2p").main(["--top", "11", "--out", str(tmp_path)])
