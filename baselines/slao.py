"""SLAO: keep one LoRA adapter, and merge each new task into it by averaging.

LoRA adds B·A·x to a layer's output, and trains only the small matrices A and B. Each task starts
from the last task's B, and from the last A with its rows made orthonormal. The adapter that is
scored has the newest A, and a running average of the Bs, which task i enters with the weight 1/√i.
No example is kept, and the adapter does not grow.

The paper is Qiao and Mahdavi (2025), "Merge before Forget: A Single LoRA Continual Learning via
Continual Merging".

    torchrun baselines/slao.py  # a demo, on small generated tasks
    torchrun baselines/slao.py --model NAME --data DIR --tasks A B C --out RUN
"""

import argparse
import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from peft import LoraConfig
from torch.nn.utils import clip_grad_norm_

import causal_lm
import data_prep
import eval
from causal_lm import answer_loss, learning_rate, weights_swapped
from data_prep import answer_count, batch_at, token_count


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    for shared in (data_prep, causal_lm, eval):
        shared.add_flags(parser)
    args = eval.parse_flags(parser, "slao", argv)
    if args.lora_rank == 0:
        raise data_prep.InputError("SLAO merges LoRA's matrices; leave out --lora-rank 0")
    return args


def _orthonormalize(A: torch.Tensor) -> None:
    """Make A's rows orthonormal, in place: A ← Qᵀ, where Aᵀ = Q·R is the QR decomposition."""
    Q, R = torch.linalg.qr(A.T.cpu())
    rows = torch.where(R.diagonal() < 0, -Q, Q).T  # fixing the signs makes Q unique
    A[: len(rows)].copy_(rows)  # if the rank exceeds the layer's width, the other rows stay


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
    state["merged"] = merged = theta.clone()  # the running average; only its Bs are used
    As = [A.weight.data for A in causal_lm.lora_matrices(model).values()]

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
            if t > 0 and step == 0:
                for A in As:
                    _orthonormalize(A)
            examples = batch_at(pool, step, args.batch_size, (args.seed, t))

            grad.zero_()
            loss = backward(cross_entropy, examples, answer_count(examples))

            dist.all_reduce(grad)  # sum the gradients of all processes
            grad_norm = clip_grad_norm_(theta, 1.0)
            optimizer.param_groups[0]["lr"] = lr = learning_rate(args, step, steps)
            optimizer.step()

            eval.end_step(run, loss=loss, tokens=token_count(examples), grad_norm=grad_norm, lr=lr)

        merged.lerp_(theta, 1 / math.sqrt(t + 1))  # average += (B − average) / √i
        newest = [A.clone() for A in As]
        with weights_swapped(theta, merged):
            for A, weights in zip(As, newest, strict=True):  # A is not averaged
                A.copy_(weights)
            eval.save_learner(run, t + 1, task.name, partial(causal_lm.save_adapter, model))
            eval.score_stage(run, t + 1, tasks, predict)

    return eval.finish(run, tasks, [task.name for task in tasks])


if __name__ == "__main__":
    eval.launch(main)
