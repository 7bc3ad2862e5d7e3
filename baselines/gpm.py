"""Gradient projection memory (GPM): change a layer only for inputs that old tasks did not use.

LoRA adds B·A·x to a layer's output, and trains only the small matrices A and B. After a task, each
A stores a basis of the inputs x that it saw. Later changes to A lose their part along that basis,
so A·x stays the same for an old input. No example is kept. B has so few inputs that one task uses
them all, so it gets no basis, and is frozen instead.

The paper is Saha et al. (2021), "Gradient Projection Memory for Continual Learning", which the
I-LoRA paper cites as GEM. AdamW rescales each coordinate, so here its step is projected as well.

    torchrun baselines/gpm.py  # a demo, on small generated tasks
    torchrun baselines/gpm.py --model NAME --data DIR --tasks A B C --out RUN
"""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
import torch.distributed as dist
from peft import LoraConfig
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

import causal_lm
import data_prep
import eval
from causal_lm import answer_loss, input_moments, learning_rate
from data_prep import answer_count, batch_at, bounded, draw_fraction, token_count


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    for shared in (data_prep, causal_lm, eval):
        shared.add_flags(parser)
    add = parser.add_argument_group("method").add_argument
    about = "fraction of a finished task's examples from which its basis is computed"
    add("--memory-fraction", type=bounded(float, 0, 1), default=0.1, help=about)
    about = "fraction of the old inputs' squared norm that the basis must span, and so protect"
    add("--energy", type=bounded(float, 0, 1), default=0.97, help=about)
    about = "whether LoRA's matrix B is frozen after the first task, or goes on training"
    add("--lora-b", choices=["frozen", "free"], default="frozen", help=about)
    paper = {"memory_fraction": 0.1}
    args = eval.parse_flags(parser, "gpm", argv, paper)
    if args.lora_rank == 0:
        raise data_prep.InputError("GPM projects LoRA's matrices; leave out --lora-rank 0")
    return args


def grown_basis(basis: Tensor, moment: Tensor, energy: float) -> Tensor:
    """Add the fewest columns with which the basis spans `energy` of the inputs' squared norm.

    `moment` is Σ x·xᵀ over the inputs, so its eigenvectors are their main directions.
    """
    if energy == 0:
        return basis
    old, moment = causal_lm.in_float64(basis), causal_lm.in_float64(moment)
    outside = torch.eye(len(old), device=old.device) - old @ old.T
    strengths, directions = torch.linalg.eigh(outside @ moment @ outside)  # weakest first
    # Leave out the weakest directions, which together hold 1 − energy, or only rounding errors.
    free = int((strengths.cumsum(0) <= max(1 - energy, 1e-6) * moment.trace()).sum())
    return torch.cat([basis, directions[:, free:].float().to(basis.device)], dim=1)


def project_off(change: Tensor, basis: Tensor) -> Tensor:
    """Remove from each row of `change` its part along the columns of `basis`."""
    return change - change @ basis @ basis.T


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
    As = causal_lm.lora_matrices(model)
    gradients = {name: cast(Tensor, A.weight.grad) for name, A in As.items()}  # views of grad
    state |= {name: theta.new_zeros(A.in_features, 0) for name, A in As.items()}  # empty bases
    causal_lm.reserve_memory(model, causal_lm.basis_bytes(As))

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

            before = {name: A.weight.data.clone() for name, A in As.items() if state[name].numel()}
            projected = {name: project_off(gradients[name], state[name]) for name in before}
            if projected and args.lora_b == "frozen":
                grad.zero_()  # this freezes B and any embeddings; only A's gradient is put back
            for name, gradient in projected.items():
                gradients[name].copy_(gradient)

            grad_norm = clip_grad_norm_(theta, 1.0)
            optimizer.param_groups[0]["lr"] = lr = learning_rate(args, step, steps)
            optimizer.step()

            for name, start in before.items():  # AdamW's rescaling undoes the projection
                weight = As[name].weight.data
                weight.copy_(start + project_off(weight - start, state[name]))

            eval.end_step(run, loss=loss, tokens=token_count(examples), grad_norm=grad_norm, lr=lr)

        eval.save_learner(run, t + 1, task.name, partial(causal_lm.save_adapter, model))
        eval.score_stage(run, t + 1, tasks, predict)

        sample = draw_fraction(task.train, args.memory_fraction, (args.seed, "keep", task.name))
        if sample and t + 1 < len(tasks):
            for group in causal_lm.moment_groups(As):  # all at once take 4 GiB in a 7B model
                moments = input_moments(model, list(group.values()), sample)
                for name in group:
                    state[name] = grown_basis(state[name], moments.pop(0), args.energy)

    return eval.finish(run, tasks, [task.name for task in tasks])


if __name__ == "__main__":
    eval.launch(main)
