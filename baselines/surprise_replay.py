"""Surprise replay: remember the examples of highest loss, and score an average of the weights.

Before a task is learned, the model's loss on each of its examples decides which join the memory.
Training is that of er.py. A slow learner averages the weights, as in I-LoRA, but pulls on nothing.

After Hazard et al. (2025), "SuRe: Surprise-Driven Prioritised Replay for Continual LLM Learning".
Surprise here is the mean loss of the answer's tokens, where theirs is that of a sequence.

    torchrun baselines/surprise_replay.py
    torchrun --nproc-per-node 2 baselines/surprise_replay.py --data DIR --tasks A B C --out RUN
"""

import argparse
from collections import Counter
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
from data_prep import Example, answer_count, batch_at, bounded, draw_fraction, token_count


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    for shared in (data_prep, causal_lm, eval):
        shared.add_flags(parser)
    add = parser.add_argument_group("method").add_argument
    add("--memory-fraction", type=bounded(float, 0, 1), help=data_prep.MEMORY_HELP)
    balanced = "rank the examples of each answer apart, so that every label is kept"
    add("--balanced-memory", action=argparse.BooleanOptionalAction, default=True, help=balanced)
    add("--beta", type=bounded(float, 0, 1), default=0.9, help="the slow learner's inertia")
    paper = {"memory_fraction": 0.1}
    return eval.parse_flags(parser, "surprise_replay", argv, paper)


def _mean_losses(model: causal_lm.Model, batch: Sequence[Example]) -> list[torch.Tensor]:
    losses = causal_lm.token_losses(model, batch).cpu()
    return [own.mean() for own in losses.split([len(example.trained) for example in batch])]


def most_surprising(
    model: causal_lm.Model, examples: Sequence[Example], count: int, max_tokens: int, balanced: bool
) -> torch.Tensor:
    """The places of the `count` examples with the highest mean loss, in the file's order."""
    surprise = causal_lm.map_examples(model, _mean_losses, examples, max_tokens, "surprise")
    ranked = torch.stack(surprise).argsort(descending=True, stable=True)
    if balanced:  # the most surprising example of each answer, then the second, and so on
        seen: Counter[str] = Counter()
        turns = []
        for i in ranked.tolist():
            turns.append(seen[examples[i].answer])
            seen[examples[i].answer] += 1
        ranked = ranked[torch.tensor(turns).argsort(stable=True)]
    return ranked[:count].sort().values


def main(argv: Sequence[str] | None = None) -> eval.Results:
    args = parse_flags(argv)
    tasks = data_prep.read_tasks(args)
    run = eval.open_run(args, tasks)
    if run.results:
        return eval.report(run)
    data_prep.warn_if_nothing_to_replay(tasks, args.memory_fraction)
    tokenizer = causal_lm.load_tokenizer(args)
    tasks = data_prep.tokenize(tasks, tokenizer, args)
    model = causal_lm.load_base_model(args, tasks)

    torch.manual_seed(args.seed)
    targets = causal_lm.lora_targets(model, args.lora_targets)
    lora = LoraConfig(r=args.lora_rank, lora_alpha=args.lora_alpha, **targets)
    model = causal_lm.make_trainable(model, lora)
    theta, grad = causal_lm.flatten_trainable(model.parameters())
    state = {"theta": theta}  # with the optimiser, all that a checkpoint needs
    state["slow"] = slow = theta.clone()
    state["k"] = k = torch.tensor(0)  # steps so far, over all tasks
    state |= {f"kept {task.name}": torch.zeros(0, dtype=torch.long) for task in tasks}

    def cross_entropy(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        return answer_loss(model, batch)

    def loss_as_scored(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        with weights_swapped(theta, slow):
            return answer_loss(model, batch)

    max_tokens = causal_lm.micro_batch_tokens(model, args)
    backward = causal_lm.backward_into(grad, model, args)
    predict = causal_lm.Learner(model).predictor(tokenizer, args)
    eval.begin(run)
    eval.score_stage(run, 0, tasks, predict)
    tasks = causal_lm.with_questions(model, tokenizer, tasks, args)

    for t, task in list(enumerate(tasks))[run.first_task :]:
        eval.restore_weights(run, state)  # what the replay buffer keeps is among them
        count = len(draw_fraction(task.train, args.memory_fraction, ()))
        if len(state[f"kept {task.name}"]) < count:
            kept = most_surprising(model, task.train, count, max_tokens, args.balanced_memory)
            state[f"kept {task.name}"] = kept
        memory = [old.train[i] for old in tasks[:t] for i in state[f"kept {old.name}"].tolist()]
        pool = task.train + memory
        steps = data_prep.step_count(pool, args.batch_size, task.epochs)
        optimizer = torch.optim.AdamW([theta], weight_decay=0)
        validate = partial(causal_lm.mean_loss, loss_as_scored, task.validation, max_tokens)

        for step in eval.resume_task(run, t, task.name, steps, state, optimizer, validate):
            examples = batch_at(pool, step, args.batch_size, (args.seed, t))

            grad.zero_()
            loss = backward(cross_entropy, examples, answer_count(examples))

            dist.all_reduce(grad)
            grad_norm = clip_grad_norm_(theta, 1.0)
            optimizer.param_groups[0]["lr"] = lr = learning_rate(args, step, steps)
            optimizer.step()

            k += 1
            beta = min(1 - 1 / int(k), args.beta)  # early on, a plain mean
            slow.lerp_(theta, 1 - beta)

            eval.end_step(run, loss=loss, tokens=token_count(examples), grad_norm=grad_norm, lr=lr)

        with weights_swapped(theta, slow):
            eval.save_learner(run, t + 1, task.name, partial(causal_lm.save_adapter, model))
            eval.score_stage(run, t + 1, tasks, predict)

    return eval.finish(run, tasks, [task.name for task in tasks])


if __name__ == "__main__":
    eval.launch(main)
