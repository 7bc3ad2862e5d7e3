"""Surprise replay: replay the old examples that had the highest loss, and average the weights.

Before a task is learned, its examples with the highest loss (the most "surprising") are picked for
the replay buffer. Later tasks train on their own data mixed with that buffer, as in er.py. The
model that is scored is a "slow learner", an exponential moving average (EMA) of the trained
weights. Unlike in ilora.py, it has no part in the loss.

It follows Hazard et al. (2025), "SuRe: Surprise-Driven Prioritised Replay for Continual LLM
Learning". Here surprise is the mean loss of the answer's tokens, and theirs is a whole sequence's.

    torchrun baselines/surprise_replay.py  # a demo, on small generated tasks
    torchrun baselines/surprise_replay.py --model NAME --data DIR --tasks A B C --out RUN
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
    add("--memory-size", type=bounded(int, 0), metavar="N", help=data_prep.MEMORY_SIZE_HELP)
    about = "fill the replay buffer evenly over the distinct answers, so that no label is lost"
    add("--balanced-memory", action=argparse.BooleanOptionalAction, default=True, help=about)
    about = "fraction of its own weights that the slow learner keeps at each update"
    add("--beta", type=bounded(float, 0, 1), default=0.9, help=about)
    paper = {"memory_fraction": 0.1}
    return eval.parse_flags(parser, "surprise_replay", argv, paper)


def _mean_losses(model: causal_lm.Model, batch: Sequence[Example]) -> list[torch.Tensor]:
    losses = causal_lm.token_losses(model, batch).cpu()
    return [own.mean() for own in losses.split([len(example.trained) for example in batch])]


def most_surprising(
    model: causal_lm.Model, examples: Sequence[Example], count: int, max_tokens: int, balanced: bool
) -> torch.Tensor:
    """Return the indices of the `count` examples of highest mean loss, in the file's order."""
    if not count:
        return torch.zeros(0, dtype=torch.long)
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
    state["slow"] = slow = theta.clone()
    state["k"] = k = torch.tensor(0)  # steps so far, over all tasks
    state |= {f"kept {task.name}": torch.zeros(0, dtype=torch.long) for task in tasks}
    state |= {f"rows {task.name}": torch.tensor(len(task.train)) for task in tasks}

    def cross_entropy(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        return answer_loss(model, batch)

    def loss_as_scored(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        """The validation loss, which is taken on the learner that will be scored."""
        with weights_swapped(theta, slow):
            return answer_loss(model, batch)

    max_tokens = causal_lm.micro_batch_tokens(model, args)
    backward = causal_lm.backward_into(grad, model, args)
    predict = causal_lm.Learner(model).predictor(tokenizer, args)
    eval.begin(run)
    eval.score_stage(run, 0, tasks, predict)  # the scores before any training
    tasks = causal_lm.with_questions(model, tokenizer, tasks, args)  # for plain documents only

    for t, task in list(enumerate(tasks))[run.first_task :]:
        eval.restore_weights(run, state)  # a resumed run needs the kept indices just below
        for seen in tasks[: t + 1]:  # pick from the new task, and again from one that was corrected
            rows, kept = seen.train, state[f"kept {seen.name}"].tolist()
            count = len(draw_fraction(rows, args.memory_fraction, (), args.memory_size))  # as er.py
            is_corrected = state[f"rows {seen.name}"] != len(rows) or max([0, *kept]) >= len(rows)
            if not kept or is_corrected:
                picked = most_surprising(model, rows, count, max_tokens, args.balanced_memory)
                state[f"kept {seen.name}"] = picked
                state[f"rows {seen.name}"].fill_(len(rows))
        memory = [old.train[i] for old in tasks[:t] for i in state[f"kept {old.name}"].tolist()]
        pool = task.train + memory
        steps = data_prep.step_count(pool, args.batch_size, task.epochs)
        optimizer = torch.optim.AdamW([theta], weight_decay=0)
        validate = partial(causal_lm.mean_loss, loss_as_scored, task.validation, max_tokens)

        # The training loop. After an interruption, it starts at the last checkpoint.
        for step in eval.resume_task(run, t, task.name, steps, state, optimizer, validate):
            examples = batch_at(pool, step, args.batch_size, (args.seed, t))

            grad.zero_()
            loss = backward(cross_entropy, examples, answer_count(examples))

            dist.all_reduce(grad)  # sum the gradients of all processes
            grad_norm = clip_grad_norm_(theta, 1.0)
            optimizer.param_groups[0]["lr"] = lr = learning_rate(args, step, steps)
            optimizer.step()

            k += 1
            # β rises as 0, 1/2, 2/3, ... up to --beta, so the untrained weights never count.
            beta = min(1 - 1 / int(k), args.beta)
            slow.lerp_(theta, 1 - beta)

            eval.end_step(run, loss=loss, tokens=token_count(examples), grad_norm=grad_norm, lr=lr)

        with weights_swapped(theta, slow):
            eval.save_learner(run, t + 1, task.name, partial(causal_lm.save_adapter, model))
            eval.score_stage(run, t + 1, tasks, predict)

    return eval.finish(run, tasks, [task.name for task in tasks], buffer=len(memory))


if __name__ == "__main__":
    eval.launch(main)
