"""Experience replay (ER): train on each new task mixed with a small sample of the old ones.

When a task ends, a random sample of it joins the replay buffer. An epoch is one shuffle of the new
task and the buffer together, as in the I-LoRA paper.

The paper is Chaudhry et al. (2019), "On Tiny Episodic Memories in Continual Learning". They add a
batch from the buffer to every step, as --replay-share 0.5 does.

    torchrun baselines/er.py  # a demo, on small generated tasks
    torchrun baselines/er.py --model NAME --data DIR --tasks A B C --out RUN
"""

import argparse
from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from peft import LoraConfig
from torch.nn.utils import clip_grad_norm_

import causal_lm
import data_prep
import eval
from causal_lm import answer_loss, learning_rate
from data_prep import answer_count, batch_at, bounded, draw_fraction, token_count


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    for shared in (data_prep, causal_lm, eval):
        shared.add_flags(parser)
    add = parser.add_argument_group("method").add_argument
    add("--memory-fraction", type=bounded(float, 0, 1), help=data_prep.MEMORY_HELP)
    add("--memory-size", type=bounded(int, 0), metavar="N", help=data_prep.MEMORY_SIZE_HELP)
    about = "fill the replay buffer evenly over the distinct answers, so that no label is lost"
    add("--balanced-memory", action="store_true", help=about)
    add("--replay-share", type=bounded(float, 0, 0.99), help=data_prep.REPLAY_HELP)
    paper = {"memory_fraction": 0.1}
    return eval.parse_flags(parser, "er", argv, paper)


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
        pool = data_prep.with_replay(task.train, memory, args.replay_share)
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

        eval.save_learner(run, t + 1, task.name, partial(causal_lm.save_adapter, model))
        eval.score_stage(run, t + 1, tasks, predict)

    return eval.finish(run, tasks, [task.name for task in tasks], buffer=len(memory))


if __name__ == "__main__":
    eval.launch(main)
