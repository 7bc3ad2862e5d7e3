"""Experience replay: train on the new task mixed with a small memory of the old ones.

When a task ends, a random sample of it joins the memory. An epoch is a shuffle of the new task and
the memory together, as in the I-LoRA paper.

Chaudhry et al. (2019), "On Tiny Episodic Memories in Continual Learning". They add a batch of
memory to every step; here old examples come in proportion to their number.

    torchrun baselines/er.py
    torchrun --nproc-per-node 2 baselines/er.py --data DIR --tasks A B C --out RUN
"""

import argparse
from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from peft import LoraConfig

import causal_lm
import data_prep
import eval
from causal_lm import answer_loss, learning_rate, micro_batches
from data_prep import answer_count, batch_at, bounded, draw_fraction, token_count


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    for shared in (data_prep, causal_lm, eval):
        shared.add_flags(parser)
    add = parser.add_argument_group("method").add_argument
    add("--memory-fraction", type=bounded(float, 0, 1), default=0.1, help="share of a task kept")
    paper = {"memory_fraction": 0.1}
    return eval.parse_flags(parser, "er", argv, paper)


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

            dist.all_reduce(grad)
            terms["grad_norm"] = torch.nn.utils.clip_grad_norm_(theta, 1.0).item()
            terms["lr"] = optimizer.param_groups[0]["lr"] = learning_rate(args, step, steps)
            optimizer.step()

            eval.log_step(run, task.name, step, terms)
            if (step + 1) % args.checkpoint_every == 0 or step + 1 == steps:
                eval.save_checkpoint(run, t, step + 1, state, optimizer)

        eval.save_learner(run, t + 1, task.name, partial(causal_lm.save_adapter, model))
        eval.score_stage(run, t + 1, tasks, predict)

    eval.finish(run, tasks, [task.name for task in tasks])


if __name__ == "__main__":
    eval.launch(main)
