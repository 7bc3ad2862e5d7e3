"""InfLoRA: give each task a new LoRA adapter that ignores the inputs of the old tasks.

LoRA adds B·A·x to a layer's output, where A and B are a pair of small matrices. Before a task, the
rows of its A are set to the main directions of its inputs that lie outside a basis of the old
tasks' inputs. Only B is trained, so the new pair adds nothing for an input within that basis.

The paper is Liang and Li (2024), "InfLoRA: Interference-Free Low-Rank Adaptation for Continual
Learning". The basis grows as in gpm.py. Here --energy is constant, and theirs rises with each task.

    torchrun baselines/inflora.py  # a demo, on small generated tasks
    torchrun baselines/inflora.py --model NAME --data DIR --tasks A B C --out RUN
"""

import argparse
import math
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
from causal_lm import add_earlier, all_pairs, answer_loss, learning_rate, save_pairs
from data_prep import InputError, answer_count, batch_at, bounded, draw, token_count


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    for shared in (data_prep, causal_lm, eval):
        shared.add_flags(parser)
    add = parser.add_argument_group("method").add_argument
    about = "fraction of the old inputs' squared norm that the basis must span, and so protect"
    add("--energy", type=bounded(float, 0, 1), default=0.995, help=about)
    about = "examples per task from which the directions of its inputs are computed"
    add("--basis-examples", type=bounded(int, 1), default=128, help=about)
    args = eval.parse_flags(parser, "inflora", argv)
    if args.lora_rank == 0 or args.init_adapter:
        raise InputError("each task needs a new LoRA; leave out --lora-rank 0 and --init-adapter")
    return args


def _directions_outside(basis: Tensor, moment: Tensor) -> tuple[Tensor, Tensor]:
    """Find the inputs' main directions outside the basis, strongest first.

    `moment` is Σ x·xᵀ over the inputs. Also return each direction's share of their squared norm.
    """
    old, moment = causal_lm.in_float64(basis), causal_lm.in_float64(moment)
    outside = torch.eye(len(old), device=old.device) - old @ old.T
    strengths, directions = torch.linalg.eigh(outside @ moment @ outside)
    shares, directions = strengths.flip(0) / moment.trace(), directions.flip(1)
    is_negative = directions.amax(0) < -directions.amin(0)
    directions = torch.where(is_negative, -directions, directions)  # eigh may give either sign
    is_real = shares > 1e-6  # the rest are rounding errors, and may point into the basis
    return directions[:, is_real].float().to(basis.device), shares[is_real]


def _aim(A: Tensor, basis: Tensor, moment: Tensor) -> None:
    """Set A's rows to the strongest directions outside the basis. Any rows left over are zero."""
    directions, _ = _directions_outside(basis, moment)
    rows = directions.T[: len(A)] / math.sqrt(3)  # as long as LoRA's usual random rows
    A.zero_()
    A[: len(rows)] = rows


def _grown_basis(basis: Tensor, moment: Tensor, energy: float) -> Tensor:
    """Add the fewest directions with which the basis spans `energy` of the squared norm."""
    directions, shares = _directions_outside(basis, moment)
    spanned_before = 1 - shares.sum() + shares.cumsum(0) - shares
    return torch.cat([basis, directions[:, : int((spanned_before < energy).sum())]], dim=1)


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
    layers = causal_lm.lora_layers(model)
    state |= causal_lm.no_pairs(layers)  # the frozen A and B of earlier tasks: none yet
    for name, layer in layers.items():
        layer.register_forward_hook(partial(add_earlier, state, name))
    As = causal_lm.lora_matrices(model)
    for name, A in As.items():
        A.requires_grad_(False)  # it stays in theta, with a gradient of zero
        state[name] = theta.new_zeros(A.in_features, 0)  # a basis of the old tasks' inputs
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
        sample = draw(task.train, args.basis_examples, (args.seed, "basis", task.name))
        pool = task.train
        steps = data_prep.step_count(pool, args.batch_size, task.epochs)
        optimizer = torch.optim.AdamW([theta], weight_decay=0)
        validate = partial(causal_lm.mean_loss, cross_entropy, task.validation, max_tokens)

        # The training loop. After an interruption, it starts at the last checkpoint.
        for step in eval.resume_task(run, t, task.name, steps, state, optimizer, validate):
            if step == 0:
                for name, moment in causal_lm.named_input_moments(model, As, sample):
                    _aim(As[name].weight.data, state[name], moment)
            examples = batch_at(pool, step, args.batch_size, (args.seed, t))

            grad.zero_()
            loss = backward(cross_entropy, examples, answer_count(examples))

            dist.all_reduce(grad)  # sum the gradients of all processes
            grad_norm = clip_grad_norm_(theta, 1.0)
            optimizer.param_groups[0]["lr"] = lr = learning_rate(args, step, steps)
            optimizer.step()

            eval.end_step(run, loss=loss, tokens=token_count(examples), grad_norm=grad_norm, lr=lr)

        pairs = all_pairs(layers, state)
        eval.save_learner(run, t + 1, task.name, partial(save_pairs, model, pairs, t + 1))
        eval.score_stage(run, t + 1, tasks, predict)

        if t + 1 < len(tasks):
            for name, moment in causal_lm.named_input_moments(model, As, sample):
                state[name] = _grown_basis(state[name], moment, args.energy)
        state |= pairs  # freeze this task's pair
        theta.zero_()  # the next task's B starts at zero

    return eval.finish(run, tasks, [task.name for task in tasks])


if __name__ == "__main__":
    eval.launch(main)
