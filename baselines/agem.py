"""A-GEM (averaged gradient episodic memory): take no step that raises the old tasks' mean loss.

A replay buffer keeps a sample of each finished task, but it is never trained on. Each step computes
the new task's gradient g, and the gradient r of a batch from the buffer. If g·r < 0, following g
would raise the old loss, so the part of g along r is removed.

The paper is Chaudhry et al. (2019), "Efficient Lifelong Learning with A-GEM". As there, the rule
constrains the gradient. It was made for plain SGD, and AdamW's rescaled step may still break it.

    torchrun baselines/agem.py  # a demo, on small generated tasks
    torchrun baselines/agem.py --model NAME --data DIR --tasks A B C --out RUN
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
    about = "old examples per step from which the gradient r is computed (default: the batch size)"
    add("--memory-batch-size", type=bounded(int, 1), help=about)
    paper = {"memory_fraction": 0.1}
    return eval.parse_flags(parser, "agem", argv, paper)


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


def project(g: Tensor, r: Tensor) -> Tensor:
    """Return the vector nearest to g whose dot product with r is not negative."""
    # On well-learned examples r is tiny, and r·r would round to zero in float32.
    nearest, r = causal_lm.in_float64(g), causal_lm.in_float64(r)
    if nearest.dot(r) < 0:
        nearest = nearest - nearest.dot(r) / r.dot(r) * r
    return nearest.float().to(g.device)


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
        memory = []  # the replay buffer: a sample of each finished task
        for old in tasks[:t]:
            seed = (args.seed, "keep", old.name)
            memory += keep(old.train, args.memory_fraction, seed, args.memory_size)
        pool = task.train
        steps = data_prep.step_count(pool, args.batch_size, task.epochs)
        optimizer = torch.optim.AdamW([theta], weight_decay=0)
        validate = partial(causal_lm.mean_loss, cross_entropy, task.validation, max_tokens)

        # The training loop. After an interruption, it starts at the last checkpoint.
        for step in eval.resume_task(run, t, task.name, steps, state, optimizer, validate):
            examples = batch_at(pool, step, args.batch_size, (args.seed, t))
            recalled = draw(memory, recall_size, (args.seed, "recall", t, step))

            grad.zero_()
            loss = backward(cross_entropy, examples, answer_count(examples))

            dist.all_reduce(grad)  # sum the gradients of all processes

            proposed = grad.clone()
            if recalled:
                grad.copy_(project(grad, gradient_on(model, grad, recalled, max_tokens)))
            correction = torch.dist(grad, proposed)  # for the log: how far the gradient moved

            grad_norm = clip_grad_norm_(theta, 1.0)
            optimizer.param_groups[0]["lr"] = lr = learning_rate(args, step, steps)
            optimizer.step()

            tokens = token_count(examples + recalled)
            terms: eval.Terms = {"correction": correction}
            eval.end_step(run, loss=loss, tokens=tokens, grad_norm=grad_norm, lr=lr, **terms)

        eval.save_learner(run, t + 1, task.name, partial(causal_lm.save_adapter, model))
        eval.score_stage(run, t + 1, tasks, predict)

    return eval.finish(run, tasks, [task.name for task in tasks], buffer=len(memory))


if __name__ == "__main__":
    eval.launch(main)
