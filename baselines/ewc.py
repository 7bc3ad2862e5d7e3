"""Elastic weight consolidation (EWC): hold the weights that matter to old tasks near their values.

After a task, the diagonal Fisher information F (each weight's mean squared gradient) says how much
each weight matters to it. Later tasks add the penalty (λ/2)·Σ F·(θ − θ*)² for each earlier task,
where θ* are the weights at that task's end. No example is kept.

The paper is Kirkpatrick et al. (2017), "Overcoming catastrophic forgetting in neural networks".
Here F comes from the true answers (the "empirical" Fisher), and covers only the trained weights.

    torchrun baselines/ewc.py  # a demo, on small generated tasks
    torchrun baselines/ewc.py --model NAME --data DIR --tasks A B C --out RUN
"""

import argparse
from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from peft import LoraConfig
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

import causal_lm
import data_prep
import eval
from causal_lm import answer_loss, learning_rate
from data_prep import Example, answer_count, batch_at, bounded, draw, token_count


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    for shared in (data_prep, causal_lm, eval):
        shared.add_flags(parser)
    add = parser.add_argument_group("method").add_argument
    about = "weight λ of the penalty; a higher one forgets less, but also learns less"
    add("--ewc-weight", type=bounded(float, 0), default=100.0, help=about)
    about = "examples per task from which the Fisher information is estimated"
    add("--fisher-examples", type=bounded(int, 1), default=64, help=about)
    return eval.parse_flags(parser, "ewc", argv)


def fisher_diagonal(model: causal_lm.Model, grad: Tensor, examples: Sequence[Example]) -> Tensor:
    """Average the squared gradients of single examples. In a batch, opposite ones would cancel."""
    total = torch.zeros_like(grad)
    # Each process takes one example at a time. With similar lengths, none waits long for another.
    by_length = sorted(examples, key=lambda example: -len(example.ids))
    processes = dist.get_world_size()
    starts = range(0, len(examples), processes)
    for start in eval.progress("Fisher", len(starts), starts, leave=False):
        grad.zero_()
        one_each = by_length[start : start + processes]
        causal_lm.add_gradient(model, grad, 1, partial(answer_loss, model), one_each, count=1)
        total += grad.square()
    dist.all_reduce(total)
    return total / len(examples)


def consolidate(importance: Tensor, anchor: Tensor, fisher: Tensor, theta: Tensor) -> None:
    """Add one more task's penalty to `importance` and `anchor`, in place.

    Σ F_i·(θ − θ*_i)² is (Σ F_i)·(θ − anchor)² plus a constant, if the anchor is the mean of the
    θ*_i weighted by F_i. So a step costs the same after any number of tasks.
    """
    importance += fisher
    anchor.lerp_(theta, torch.where(importance > 0, fisher / importance, 0))


def main(argv: Sequence[str] | None = None) -> eval.Results:
    args = parse_flags(argv)
    tasks = data_prep.read_tasks(args)
    run = eval.open_run(args, tasks)
    if run.results:  # this run has already finished
        return eval.report(run)
    tokenizer = causal_lm.load_tokenizer(args)
    tasks = data_prep.tokenize(tasks, tokenizer, args)
    model = causal_lm.load_base_model(args, tasks)

    torch.manual_seed(args.seed)
    targets = causal_lm.lora_targets(model, args.lora_targets)
    lora = LoraConfig(r=args.lora_rank, lora_alpha=args.lora_alpha, **targets)
    model = causal_lm.make_trainable(model, lora)
    theta, grad = causal_lm.flatten_trainable(model.parameters())  # the weights as one vector
    state = {"theta": theta}  # a checkpoint saves these tensors and the optimiser
    state["importance"] = importance = torch.zeros_like(theta)  # the sum of the old tasks' F
    state["anchor"] = anchor = torch.zeros_like(theta)  # the mean of their θ*, weighted by F

    def cross_entropy(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        return answer_loss(model, batch)

    max_tokens = causal_lm.micro_batch_tokens(model, args)
    backward = causal_lm.backward_into(grad, model, args)
    predict = causal_lm.Learner(model).predictor(tokenizer, args)
    eval.begin(run)
    eval.score_stage(run, 0, tasks, predict)  # the scores before any training
    tasks = causal_lm.with_questions(model, tokenizer, tasks, args)  # for plain documents only

    for t, task in list(enumerate(tasks))[run.first_task :]:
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

            # The penalty is the same on every process, so its gradient joins after the sum.
            offset = theta - anchor
            pull = args.ewc_weight * importance * offset  # the gradient of the penalty
            grad += pull

            grad_norm = clip_grad_norm_(theta, 1.0)
            optimizer.param_groups[0]["lr"] = lr = learning_rate(args, step, steps)
            optimizer.step()

            tokens = token_count(examples)
            terms: eval.Terms = {"penalty": pull.dot(offset) / 2}
            eval.end_step(run, loss=loss, tokens=tokens, grad_norm=grad_norm, lr=lr, **terms)

        eval.save_learner(run, t + 1, task.name, partial(causal_lm.save_adapter, model))
        eval.score_stage(run, t + 1, tasks, predict)

        if t + 1 < len(tasks) and task.train:  # a later file may have corrected all its rows
            sample = draw(task.train, args.fisher_examples, (args.seed, "fisher", t))
            consolidate(importance, anchor, fisher_diagonal(model, grad, sample), theta)

    return eval.finish(run, tasks, [task.name for task in tasks])


if __name__ == "__main__":
    eval.launch(main)
