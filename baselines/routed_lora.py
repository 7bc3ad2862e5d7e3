"""Routed LoRA: train one adapter for each task, and a router that picks one for each prompt.

A LoRA adapter is a set of small trainable matrices, added to the frozen model's weights. A finished
one never changes. The router predicts the task from the frozen model's mean hidden state, by ridge
regression (least squares with an L2 penalty). Two running sums give its exact fit on all tasks at
once, so no example is kept.

It follows Any-SSR: Tong et al. (2025), "Analytic Subspace Routing". They take a middle layer's
features, expand them at random, and set λ = 100. Here the last layer's are used as they are.

    torchrun baselines/routed_lora.py  # a demo, on small generated tasks
    torchrun baselines/routed_lora.py --model NAME --data DIR --tasks A B C --out RUN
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
from data_prep import Example, InputError, answer_count, batch_at, bounded, token_count


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    for shared in (data_prep, causal_lm, eval):
        shared.add_flags(parser)
    add = parser.add_argument_group("method").add_argument
    about = "weight λ of the L2 penalty on the router's weights"
    add("--ridge", type=bounded(float, 1e-9), default=1.0, help=about)
    args = eval.parse_flags(parser, "routed_lora", argv)
    if args.lora_rank == 0 or args.init_adapter:
        raise InputError("each task needs a new LoRA; leave out --lora-rank 0 and --init-adapter")
    return args


def feature_sums(
    model: causal_lm.Model, examples: Sequence[Example], max_tokens: int
) -> tuple[Tensor, Tensor]:
    """Return HᵀH and the sum of H's rows. A row is one prompt's mean frozen hidden state."""
    rows = causal_lm.map_examples(model, causal_lm.prompt_features, examples, max_tokens, "router")
    H = torch.stack(rows).double()
    return H.T @ H, H.sum(0)[:, None]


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
    start = theta.clone()  # every task's adapter starts from these weights
    width = model.get_input_embeddings().get_parameter("weight").shape[1]
    state["adapters"] = theta.new_zeros(0, len(theta))  # one row for each finished task
    # The router's sums are G = Σ HᵀH and C = Σ HᵀY, where a row of Y is a prompt's task, one-hot.
    # They stay on the CPU, because some devices have no float64.
    state["G"] = torch.zeros(width, width, dtype=torch.float64)
    state["C"] = torch.zeros(width, 0, dtype=torch.float64)

    def cross_entropy(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        return answer_loss(model, batch)

    max_tokens = causal_lm.micro_batch_tokens(model, args)
    backward = causal_lm.backward_into(grad, model, args)
    predict = causal_lm.Learner(model).predictor(tokenizer, args)
    eval.begin(run)
    eval.score_stage(run, 0, tasks, predict)  # the scores before any training
    tasks = causal_lm.with_questions(model, tokenizer, tasks, args)  # for plain documents only

    for t, task in list(enumerate(tasks))[run.first_task :]:
        theta.copy_(start)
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
            optimizer.step()

            eval.end_step(run, loss=loss, tokens=token_count(examples), grad_norm=grad_norm, lr=lr)

        # The router's weights are W = (G + λI)⁻¹·C. The new task adds to G, and gives C a column.
        gram, column = torch.zeros(width, width), torch.zeros(width, 1)
        if task.train:  # a later file may have corrected all its rows
            gram, column = feature_sums(model, task.train, max_tokens)
        state["G"] = G = state["G"] + gram
        state["C"] = C = torch.cat([state["C"], column], dim=1)
        W = torch.linalg.solve(G + args.ridge * torch.eye(width), C)
        state["adapters"] = torch.cat([state["adapters"], theta[None]])
        learner = causal_lm.AdapterPool(theta, state["adapters"], W.T.float().to(theta.device))
        predict = causal_lm.Learner(model, pool=learner).predictor(tokenizer, args)
        save = partial(causal_lm.save_adapter_pool, model, learner)
        eval.save_learner(run, t + 1, task.name, save)
        eval.score_stage(run, t + 1, tasks, predict)

    return eval.finish(run, tasks, [task.name for task in tasks])


if __name__ == "__main__":
    eval.launch(main)
