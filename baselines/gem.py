"""Gradient episodic memory (GEM): take no step that raises the loss of any old task.

A replay buffer keeps a sample of each finished task, but it is never trained on. Each step computes
one gradient per old task from it. The new task's gradient is then replaced by the nearest vector
that opposes none of them, which means that no dot product with them is negative.

The paper is Lopez-Paz and Ranzato (2017), "Gradient Episodic Memory for Continual Learning". Here
an old task's gradient comes from one batch, and there is no margin. As there, the rule constrains
the gradient. It was made for plain SGD, and AdamW's rescaled step may still break it.

    torchrun baselines/gem.py  # a demo, on small generated tasks
    torchrun baselines/gem.py --model NAME --data DIR --tasks A B C --out RUN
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
from data_prep import Example, answer_count, batch_at, bounded, draw, draw_fraction, token_count


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    for shared in (data_prep, causal_lm, eval):
        shared.add_flags(parser)
    add = parser.add_argument_group("method").add_argument
    add("--memory-fraction", type=bounded(float, 0, 1), help=data_prep.MEMORY_HELP)
    add("--memory-size", type=bounded(int, 0), metavar="N", help=data_prep.MEMORY_SIZE_HELP)
    about = "fill the replay buffer evenly over the distinct answers, so that no label is lost"
    add("--balanced-memory", action="store_true", help=about)
    about = "examples per step from which each old task's gradient comes (default: the batch size)"
    add("--memory-batch-size", type=bounded(int, 1), help=about)
    paper = {"memory_fraction": 0.1}
    return eval.parse_flags(parser, "gem", argv, paper)


def gradient_on(
    model: causal_lm.Model, grad: Tensor, examples: Sequence[Example], max_tokens: int
) -> Tensor:
    """Return the loss's gradient on these examples, over all processes. `grad` is unchanged."""
    kept = grad.clone()
    grad.zero_()
    cross_entropy = partial(answer_loss, model)
    causal_lm.add_gradient(model, grad, max_tokens, cross_entropy, examples, answer_count(examples))
    dist.all_reduce(grad)
    result = grad.clone()
    grad.copy_(kept)
    return result


def project(g: Tensor, references: Tensor) -> Tensor:
    """Return the vector nearest to g that opposes no row of `references`.

    Call those rows G. The answer is g + Gᵀv, where v ≥ 0 minimises ½·vᵀGGᵀv + (Gg)ᵀv. This is the
    paper's dual problem, and it is small, since it has only one unknown per old task.
    """
    # Only directions matter. Unit vectors let the solver use one tolerance for all of them.
    G = torch.nn.functional.normalize(causal_lm.in_float64(references), dim=1, eps=1e-100)
    exact = causal_lm.in_float64(g)
    length = exact.norm().clamp(min=1e-100)
    v = solve_dual((G @ G.T).cpu(), (G @ exact / length).cpu())
    return (exact + length * v.to(G.device) @ G).float().to(g.device)


def solve_dual(gram: Tensor, slopes: Tensor) -> Tensor:
    """Find the v ≥ 0 that minimises ½·vᵀ·gram·v + slopesᵀv, by Lawson and Hanson's method."""
    v = torch.zeros_like(slopes)
    for _ in range(10 * len(v)):  # about len(v) rounds do, but rounding errors could loop forever
        active = v > 0  # the old tasks whose constraint is changing the gradient
        margins = (gram @ v + slopes).masked_fill(active, 0)
        if margins.min() > -1e-10:
            break
        active[margins.argmin()] = True  # add the constraint that is violated most
        while True:
            best = torch.zeros_like(v)  # the optimum that meets the active constraints exactly
            best[active] = -torch.linalg.pinv(gram[active][:, active]) @ slopes[active]
            if (best >= 0).all():
                break
            # Move towards `best` until an entry of v reaches zero, and drop that constraint.
            reach = torch.where(best < 0, v / (v - best), torch.inf)
            v = v.lerp(best, reach.min()).clamp(min=0)
            active[reach.argmin()] = False
        v = best
    return v


def main(argv: Sequence[str] | None = None) -> eval.Results:
    args = parse_flags(argv)
    tasks = data_prep.read_tasks(args)
    run = eval.open_run(args, tasks)
    if run.results:  # this run has already finished
        return eval.report(run)
    data_prep.warn_if_nothing_to_replay(tasks, args.memory_fraction, args.memory_size)
    tokenizer = causal_lm.load_tokenizer(args)
    tasks = data_prep.tokenize(tasks, tokenizer, args)
    model = causal_lm.load_base_model(args, tasks)

    torch.manual_seed(args.seed)
    targets = causal_lm.lora_targets(model, args.lora_targets)
    lora = LoraConfig(r=args.lora_rank, lora_alpha=args.lora_alpha, **targets)
    model = causal_lm.make_trainable(model, lora)
    theta, grad = causal_lm.flatten_trainable(model.parameters())  # the weights as one vector
    state = {"theta": theta}  # a checkpoint saves these tensors and the optimiser
    recall_size = args.memory_batch_size or args.batch_size
    keep = data_prep.draw_balanced if args.balanced_memory else draw_fraction

    def cross_entropy(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        return answer_loss(model, batch)

    max_tokens = causal_lm.micro_batch_tokens(model, args)
    backward = causal_lm.backward_into(grad, model, args)
    predict = causal_lm.Learner(model).predictor(tokenizer, args)
    eval.begin(run)
    eval.score_stage(run, 0, tasks, predict)  # the scores before any training
    tasks = causal_lm.with_questions(model, tokenizer, tasks, args)  # for plain documents only

    for t, task in list(enumerate(tasks))[run.first_task :]:
        memories = []  # the replay buffer: a separate sample of each finished task
        for old in tasks[:t]:
            seed: data_prep.Seed = (args.seed, "keep", old.name)
            memories.append(keep(old.train, args.memory_fraction, seed, args.memory_size))
        pool = task.train
        steps = data_prep.step_count(pool, args.batch_size, task.epochs)
        optimizer = torch.optim.AdamW([theta], weight_decay=0)
        validate = partial(causal_lm.mean_loss, cross_entropy, task.validation, max_tokens)

        # The training loop. After an interruption, it starts at the last checkpoint.
        for step in eval.resume_task(run, t, task.name, steps, state, optimizer, validate):
            examples = batch_at(pool, step, args.batch_size, (args.seed, t))
            seed = (args.seed, "recall", t, step)
            recalled = [draw(memory, recall_size, seed) for memory in memories if memory]

            grad.zero_()
            loss = backward(cross_entropy, examples, answer_count(examples))

            dist.all_reduce(grad)  # sum the gradients of all processes

            proposed = grad.clone()
            if recalled:
                references = [gradient_on(model, grad, part, max_tokens) for part in recalled]
                grad.copy_(project(grad, torch.stack(references)))
            correction = torch.dist(grad, proposed)  # for the log: how far the gradient moved

            grad_norm = clip_grad_norm_(theta, 1.0)
            optimizer.param_groups[0]["lr"] = lr = learning_rate(args, step, steps)
            optimizer.step()

            tokens = token_count(examples) + sum(token_count(part) for part in recalled)
            terms: eval.Terms = {"correction": correction}
            eval.end_step(run, loss=loss, tokens=tokens, grad_norm=grad_norm, lr=lr, **terms)

        eval.save_learner(run, t + 1, task.name, partial(causal_lm.save_adapter, model))
        eval.score_stage(run, t + 1, tasks, predict)

    return eval.finish(run, tasks, [task.name for task in tasks], buffer=sum(map(len, memories)))


if __name__ == "__main__":
    eval.launch(main)
