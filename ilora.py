"""I-LoRA: experience replay with a fast LoRA learner and a slow one that averages it.

The fast learner trains on the new task mixed with a small memory of the old ones. The slow
learner is a moving average of its weights, and so lies on the path between the old optimum and
the new. On remembered examples, the fast learner's hidden states are pulled towards the slow's.

"Analyzing and Reducing Catastrophic Forgetting in Parameter Efficient Tuning" (2024), Algorithm 1.
The default β is larger than the paper's 0.25; docs/methods.md lists what the paper leaves open.

    torchrun ilora.py
    torchrun --nproc-per-node 2 ilora.py --data DIR --tasks A B C --out RUN
"""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from peft import LoraConfig

import causal_lm
import data_prep
import eval
from causal_lm import answer_loss, hidden_states, learning_rate, micro_batches, weights_swapped
from data_prep import answer_count, batch_at, bounded, draw, draw_fraction, token_count


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    for shared in (data_prep, causal_lm, eval):
        shared.add_flags(parser)
    add = parser.add_argument_group("method").add_argument
    add("--memory-fraction", type=bounded(float, 0, 1), default=0.1, help="share of a task kept")
    add("--memory-batch-size", type=bounded(int, 1), help="for the MSE (default: batch size / 4)")
    add("--gamma", type=bounded(float, 0), default=1.0, help="weight of the MSE, Eq. 4")
    add("--beta", type=bounded(float, 0, 1), default=0.9, help="the slow learner's inertia, Eq. 3")
    add("--slow-every", type=bounded(int, 1), default=1, help="steps between its updates")
    add("--learner", choices=["slow", "fast"], default="slow", help="the one that is scored")
    paper = {"memory_fraction": 0.1, "gamma": 1.0, "beta": 0.25, "slow_every": 1, "learner": "slow"}
    return eval.parse_flags(parser, "ilora", argv, paper)


def save_learners(
    model: causal_lm.Model, theta: torch.Tensor, learners: dict[str, torch.Tensor], folder: Path
) -> None:
    """Save the scored learner, with both learners in folders inside it."""
    causal_lm.save_adapter(model, folder)
    for name, weights in learners.items():
        with weights_swapped(theta, weights):
            causal_lm.save_adapter(model, folder / name)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    tasks = data_prep.read_tasks(args)
    run = eval.open_run(args, tasks)
    if run.results:
        return eval.report(run)
    tokenizer = causal_lm.load_tokenizer(args)
    tasks = data_prep.tokenize(tasks, tokenizer, args)
    model = causal_lm.load_model(args, tasks)

    torch.manual_seed(args.seed)
    lora = LoraConfig(r=args.lora_rank, lora_alpha=args.lora_alpha, **causal_lm.lora_targets(model))
    model = causal_lm.make_trainable(model, lora)
    theta, grad = causal_lm.flatten_trainable(model.parameters())
    state = {"theta": theta}  # with the optimiser, all that a checkpoint needs
    state["slow"] = slow = theta.clone()  # the paper's θ^l; theta is its θ^w
    state["k"] = k = torch.tensor(0)  # steps so far, over all tasks
    recall_size = args.memory_batch_size or max(args.batch_size // 4, 1)

    predict = causal_lm.Learner(model).predictor(tokenizer, args)
    eval.begin(run)
    eval.score_stage(run, 0, tasks, predict)

    for t, task in list(enumerate(tasks))[run.first_task :]:
        memory = []  # a sample of each finished task
        for old in tasks[:t]:
            memory += draw_fraction(old.train, args.memory_fraction, (args.seed, "keep", old.name))
        pool = task.train + memory
        steps = data_prep.step_count(pool, args.batch_size, args.epochs)
        optimizer = torch.optim.AdamW([theta], weight_decay=0)

        for step in eval.steps_left(run, task.name, steps, state, optimizer):
            grad.zero_()
            examples = batch_at(pool, step, args.batch_size, (args.seed, t))
            loss = theta.new_zeros(())
            for batch in micro_batches(examples, args.micro_batch_tokens):
                share = answer_loss(model, batch) / answer_count(examples)
                share.backward()
                loss += share.detach()
            terms: eval.Terms = {"loss": loss, "tokens": token_count(examples)}

            # Lines 8-12, Eq. 4: on old examples, stay close to the slow learner's hidden states.
            recalled = draw(memory, recall_size, (args.seed, "recall", t, step))
            mse = theta.new_zeros(())
            for batch in micro_batches(recalled, args.micro_batch_tokens):
                with torch.no_grad(), weights_swapped(theta, slow):
                    target = hidden_states(model, batch)
                drift = (hidden_states(model, batch) - target).square().mean(-1)
                share = drift.sum() / token_count(recalled)
                (args.gamma * share).backward()
                mse += share.detach()
            terms |= {"mse": mse, "tokens": token_count(examples + recalled)}

            dist.all_reduce(grad)
            terms["grad_norm"] = torch.nn.utils.clip_grad_norm_(theta, 1.0).item()
            terms["lr"] = optimizer.param_groups[0]["lr"] = learning_rate(args, step, steps)
            optimizer.step()

            # Line 14, Eq. 3: θ^l ← β·θ^l + (1 − β)·θ^w. Early on, β makes it a plain mean.
            if (k + 1) % args.slow_every == 0:
                beta = min(1 - 1 / (int(k) + 1), args.beta)
                slow.lerp_(theta, 1 - beta)
            k += 1
            terms["slow_distance"] = torch.dist(slow, theta).item()

            eval.log_step(run, task.name, step, terms)
            if (step + 1) % args.checkpoint_every == 0 or step + 1 == steps:
                eval.save_checkpoint(run, t, step + 1, state, optimizer)

        learners = {"fast": theta.clone(), "slow": slow}
        with weights_swapped(theta, learners[args.learner]):
            eval.save_learner(run, t + 1, task.name, partial(save_learners, model, theta, learners))
            eval.score_stage(run, t + 1, tasks, predict)

    eval.finish(run, tasks, [task.name for task in tasks])


if __name__ == "__main__":
    eval.launch(main)
