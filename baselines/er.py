"""Experience replay (ER): train on each new task mixed with a small sample of the old ones.

When a task ends, a random sample of it joins the replay buffer. An epoch is one shuffle of the new
task and the buffer together, as in the I-LoRA paper.

The buffer holds nothing of what the model knew before the first task. So the model can first write
--own-samples, and a KL divergence (a distance between predictions) then keeps its answers to them
as they were. With --own-samples 0 this is plain replay.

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
from causal_lm import answer_logits, answer_loss, learning_rate, weights_swapped
from data_prep import answer_count, batch_at, bounded, draw, draw_fraction, token_count


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    for shared in (data_prep, causal_lm, eval):
        shared.add_flags(parser)
    add = parser.add_argument_group("method").add_argument
    add("--memory-fraction", type=bounded(float, 0, 1), help=data_prep.MEMORY_HELP)
    about = "fill the replay buffer evenly over the distinct answers, so that no label is lost"
    add("--balanced-memory", action="store_true", help=about)
    add("--replay-share", type=bounded(float, 0, 0.99), help=data_prep.REPLAY_HELP)
    add("--own-samples", type=bounded(int, 0), metavar="N", help=causal_lm.OWN_SAMPLES_HELP)
    about = "weight in the loss of the KL divergence on the model's --own-samples"
    add("--kl-weight", type=bounded(float, 0), default=3.0, help=about)
    paper = {"memory_fraction": 0.1}
    return eval.parse_flags(parser, "er", argv, paper)


def main(argv: Sequence[str] | None = None) -> eval.Results:
    args = parse_flags(argv)
    tasks = data_prep.read_tasks(args)
    run = eval.open_run(args, tasks)
    if run.results:  # this run has already finished
        return eval.report(run)
    tokenizer = causal_lm.load_tokenizer(args)
    tasks = data_prep.tokenize(tasks, tokenizer, args)
    model = causal_lm.load_base_model(args, tasks)
    # By default, the KL guards a chat model's skills, and a single task, where nothing is replayed.
    eval.choose(args, own_samples=128 if args.chat_template or len(tasks) == 1 else 0)

    torch.manual_seed(args.seed)
    targets = causal_lm.lora_targets(model, args.lora_targets)
    lora = LoraConfig(r=args.lora_rank, lora_alpha=args.lora_alpha, **targets)
    model = causal_lm.make_trainable(model, lora)
    theta, grad = causal_lm.flatten_trainable(model.parameters())  # the weights as one vector
    state = {"theta": theta}  # a checkpoint saves these tensors and the optimiser
    recall_size = max(args.batch_size // 4, 1)
    keep = data_prep.draw_balanced if args.balanced_memory else draw_fraction
    start = theta.clone()  # the weights before any training, which are the target of the KL

    def cross_entropy(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        return answer_loss(model, batch)

    def divergence(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        """KL(model before training ‖ model now). This term is not in the paper."""
        with torch.no_grad(), weights_swapped(theta, start):
            target = answer_logits(model, batch)
        return causal_lm.kl_divergence(target, answer_logits(model, batch))

    max_tokens = causal_lm.micro_batch_tokens(model, args)
    backward = causal_lm.backward_into(grad, model, args)
    predict = causal_lm.Learner(model).predictor(tokenizer, args)
    eval.begin(run)
    eval.score_stage(run, 0, tasks, predict)  # the scores before any training
    tasks = causal_lm.with_questions(model, tokenizer, tasks, args)  # for plain documents only
    samples = causal_lm.samples_by_task(model, tokenizer, tasks, args)  # the data for the KL

    for t, task in list(enumerate(tasks))[run.first_task :]:
        memory = []  # the replay buffer: a sample of each finished task
        for old in tasks[:t]:
            memory += keep(old.train, args.memory_fraction, (args.seed, "keep", old.name))
        pool = data_prep.with_replay(task.train, memory, args.replay_share)
        steps = data_prep.step_count(pool, args.batch_size, task.epochs)
        optimizer = torch.optim.AdamW([theta], weight_decay=0)
        validate = partial(causal_lm.mean_loss, cross_entropy, task.validation, max_tokens)

        for step in eval.resume_task(run, t, task.name, steps, state, optimizer, validate):
            examples = batch_at(pool, step, args.batch_size, (args.seed, t))
            own = draw(samples[t], recall_size, (args.seed, "own", t, step))

            grad.zero_()
            loss = backward(cross_entropy, examples, answer_count(examples))
            kl = backward(divergence, own, answer_count(own), weight=args.kl_weight)

            dist.all_reduce(grad)  # sum the gradients of all processes
            grad_norm = clip_grad_norm_(theta, 1.0)
            optimizer.param_groups[0]["lr"] = lr = learning_rate(args, step, steps)
            optimizer.step()

            tokens = token_count(examples + own)
            eval.end_step(run, loss=loss, tokens=tokens, kl=kl, grad_norm=grad_norm, lr=lr)

        eval.save_learner(run, t + 1, task.name, partial(causal_lm.save_adapter, model))
        eval.score_stage(run, t + 1, tasks, predict)

    return eval.finish(run, tasks, [task.name for task in tasks])


if __name__ == "__main__":
    eval.launch(main)
