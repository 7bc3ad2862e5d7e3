"""Progressive prompts: freeze the model, and train a new soft prompt for each task.

A soft prompt is a few trainable embeddings that go in front of the input. The new one goes before
the frozen earlier ones, so it can build on them and cannot change them. Every task is scored with
all the prompts so far, as the I-LoRA paper's table implies. With --task-known, a task is scored
with the prompts that it was trained with, as published, and then nothing is forgotten.

The paper is Razdaibiedina et al. (2023), "Progressive Prompts: Continual Learning for Language
Models". They pass a prompt through a small residual network, but here it is trained directly.

    torchrun baselines/progressive_prompts.py  # a demo, on small generated tasks
    torchrun baselines/progressive_prompts.py --model NAME --data DIR --tasks A B C --out RUN
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_

import causal_lm
import data_prep
import eval
from causal_lm import answer_loss, learning_rate, with_soft_prompt
from data_prep import answer_count, batch_at, bounded, token_count


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    for shared in (data_prep, causal_lm, eval):
        shared.add_flags(parser)
    add = parser.add_argument_group("method").add_argument
    add("--prompt-length", type=bounded(int, 1), default=20, help="tokens in each task's prompt")
    about = "score each task with the prompts that it was trained with, and not with later ones"
    add("--task-known", action="store_true", help=about)
    add("--with-lora", action="store_true", help="also train one LoRA adapter, shared by all tasks")
    about = "the adapter's learning rate as a fraction of --lr (default: LoRA's usual rate / --lr)"
    add("--lora-lr-ratio", type=bounded(float, 0, 1), help=about)
    return eval.parse_flags(parser, "progressive_prompts", argv)


def _behind_prompts(task: data_prep.Task, length: int) -> data_prep.Task:
    """Put `length` soft tokens in front of each of the task's training and validation examples."""
    train = [with_soft_prompt(example, range(length)) for example in task.train]
    validation = [with_soft_prompt(example, range(length)) for example in task.validation]
    return replace(task, train=train, validation=validation)


def _save(model: causal_lm.Model, soft: Tensor, own: dict[str, Tensor], folder: Path) -> None:
    causal_lm.save_prompt(model, soft, own, folder)
    if isinstance(model, PeftModel):
        causal_lm.save_adapter(model, folder / "lora")


def main(argv: Sequence[str] | None = None) -> eval.Results:
    args = parse_flags(argv)
    tasks = data_prep.read_tasks(args)
    run = eval.open_run(args, tasks)
    if run.results:  # this run has already finished
        return eval.report(run)
    tokenizer = causal_lm.load_tokenizer(args)
    tasks = data_prep.tokenize(tasks, tokenizer, args, soft_tokens=len(tasks) * args.prompt_length)
    model = causal_lm.load_base_model(args, tasks, soft_tokens=len(tasks) * args.prompt_length)
    eval.choose(args, lora_lr_ratio=causal_lm.lora_rate(model, args.lora_targets) / (args.lr or 1))

    torch.manual_seed(args.seed)
    if args.with_lora:
        targets = causal_lm.lora_targets(model, args.lora_targets)
        lora = LoraConfig(r=args.lora_rank, lora_alpha=args.lora_alpha, **targets)
        model = causal_lm.make_trainable(model, lora)
    starts = [causal_lm.random_embeddings(model, args.prompt_length) for _ in tasks]
    prompt = nn.Parameter(starts[0])
    theta, grad = causal_lm.flatten_trainable([prompt, *model.parameters()])
    lora_weights = theta[prompt.numel() :]  # empty without --with-lora
    state = {"theta": theta}  # a checkpoint saves these tensors and the optimiser
    state["earlier"] = theta.new_zeros(0, prompt.shape[1])  # the frozen prompts, newest first

    def cross_entropy(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        return answer_loss(model, batch, torch.cat([prompt, state["earlier"]]))

    max_tokens = causal_lm.micro_batch_tokens(model, args)
    backward = causal_lm.backward_into(grad, model, args)
    predict = causal_lm.Learner(model).predictor(tokenizer, args)
    eval.begin(run)
    eval.score_stage(run, 0, tasks, predict)  # the scores before any training
    tasks = causal_lm.with_questions(model, tokenizer, tasks, args)  # for plain documents only

    for t, task in list(enumerate(tasks))[run.first_task :]:
        prompt.data.copy_(starts[t])
        task = _behind_prompts(task, (t + 1) * args.prompt_length)
        pool = task.train
        steps = data_prep.step_count(pool, args.batch_size, task.epochs)
        optimizer = torch.optim.AdamW([theta], weight_decay=0)
        validate = partial(causal_lm.mean_loss, cross_entropy, task.validation, max_tokens)

        # The training loop. After an interruption, it starts at the last checkpoint.
        for step in eval.resume_task(run, t, task.name, steps, state, optimizer, validate):
            examples = batch_at(pool, step, args.batch_size, (args.seed, t))

            grad.zero_()
            loss = backward(cross_entropy, examples, answer_count(examples))

            dist.all_reduce(grad)  # sum the gradients of all processes
            grad_norm = clip_grad_norm_(theta, 1.0)
            optimizer.param_groups[0]["lr"] = lr = learning_rate(args, step, steps)
            before = lora_weights.clone()
            optimizer.step()
            # The prompts' learning rate is too high for LoRA, so take back most of LoRA's step.
            lora_weights.lerp_(before, 1 - args.lora_lr_ratio)

            eval.end_step(run, loss=loss, tokens=token_count(examples), grad_norm=grad_norm, lr=lr)

        state["earlier"] = soft = torch.cat([prompt.detach(), state["earlier"]])
        known = tasks[: t + 1] if args.task_known else []
        own = {old.name: soft[(t - j) * args.prompt_length :] for j, old in enumerate(known)}
        predict = causal_lm.Learner(model, soft, own).predictor(tokenizer, args)
        eval.save_learner(run, t + 1, task.name, partial(_save, model, soft, own))
        eval.score_stage(run, t + 1, tasks, predict)

    return eval.finish(run, tasks, [task.name for task in tasks])


if __name__ == "__main__":
    eval.launch(main)
