"""DER++ (dark experience replay): replay old examples, and the logits that the model gave them.

When a task ends, a random sample of it joins the replay buffer, along with the model's logits. Each
later step draws two batches from the buffer. On one, a mean squared error (MSE) pulls the logits
towards the stored ones. The other is trained on its answers with the usual cross-entropy.

The paper is Buzzega et al. (2020), "Dark Experience for General Continual Learning". Their buffer
fills during training, and holds all logits. A vocabulary is large, so only the highest are kept.

    torchrun baselines/derpp.py  # a demo, on small generated tasks
    torchrun baselines/derpp.py --model NAME --data DIR --tasks A B C --out RUN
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
from causal_lm import answer_logits, answer_loss, learning_rate
from data_prep import Example, answer_count, batch_at, bounded, draw, draw_fraction, token_count


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    for shared in (data_prep, causal_lm, eval):
        shared.add_flags(parser)
    add = parser.add_argument_group("method").add_argument
    add("--memory-fraction", type=bounded(float, 0, 1), help=data_prep.MEMORY_HELP)
    add("--memory-size", type=bounded(int, 0), metavar="N", help=data_prep.MEMORY_SIZE_HELP)
    about = "fill the replay buffer evenly over the distinct answers, so that no label is lost"
    add("--balanced-memory", action="store_true", help=about)
    about = "examples in each of the two batches from the replay buffer (default: the batch size)"
    add("--memory-batch-size", type=bounded(int, 1), help=about)
    about = "weight α of the MSE between the current logits and the stored ones"
    add("--logit-weight", type=bounded(float, 0), default=0.5, help=about)
    about = "weight β of the cross-entropy on replayed examples"
    add("--replay-weight", type=bounded(float, 0), default=0.5, help=about)
    about = "how many of the highest logits are stored for each answer token"
    add("--top-logits", type=bounded(int, 1), default=32, help=about)
    paper = {"memory_fraction": 0.1}
    return eval.parse_flags(parser, "derpp", argv, paper)


def _top_logits(k: int, model: causal_lm.Model, batch: Sequence[Example]) -> Sequence[Tensor]:
    """Return each example's k highest logits and their token ids, as [answer tokens, 2, k]."""
    logits = answer_logits(model, batch)
    values, ids = logits.topk(min(k, logits.shape[1]))
    pairs = torch.stack([values.float(), ids.float()], dim=1)  # float32 holds any id exactly
    return pairs.split([len(example.trained) for example in batch])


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
    state |= {f"logits {task.name}": torch.zeros(0) for task in tasks}  # kept on the CPU
    state |= {f"rows {task.name}": torch.tensor(len(task.train)) for task in tasks}
    stored: dict[Example, Tensor] = {}  # the same logits, looked up by example
    recall_size = args.memory_batch_size or args.batch_size
    keep = data_prep.draw_balanced if args.balanced_memory else draw_fraction

    def cross_entropy(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        return answer_loss(model, batch)

    def logit_distance(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        target, ids = torch.cat([stored[example] for example in batch]).to(theta.device).unbind(1)
        logits = answer_logits(model, batch).gather(1, ids.long()).float()
        return (logits - target).square().mean(-1).sum()

    max_tokens = causal_lm.micro_batch_tokens(model, args)
    backward = causal_lm.backward_into(grad, model, args)
    predict = causal_lm.Learner(model).predictor(tokenizer, args)
    eval.begin(run)
    eval.score_stage(run, 0, tasks, predict)  # the scores before any training
    tasks = causal_lm.with_questions(model, tokenizer, tasks, args)  # for plain documents only

    for t, task in list(enumerate(tasks))[run.first_task :]:
        eval.restore_weights(run, state)  # a resumed run needs the stored logits just below
        memory = []  # the replay buffer: a sample of each finished task
        for old in tasks[:t]:
            seed, key = (args.seed, "keep", old.name), f"logits {old.name}"
            sample = keep(old.train, args.memory_fraction, seed, args.memory_size)
            # Store the logits of a task that has just ended, or whose rows a later file corrected.
            is_corrected = state[f"rows {old.name}"] != len(old.train)
            if sample and (len(state[key]) != answer_count(sample) or is_corrected):
                top_logits = partial(_top_logits, args.top_logits)
                parts = causal_lm.map_examples(model, top_logits, sample, max_tokens, "logits")
                state[key] = torch.cat(parts)
                state[f"rows {old.name}"].fill_(len(old.train))
            logits = state[key].split([len(example.trained) for example in sample])
            stored.update(zip(sample, logits, strict=True))
            memory += sample
        pool = task.train
        steps = data_prep.step_count(pool, args.batch_size, task.epochs)
        optimizer = torch.optim.AdamW([theta], weight_decay=0)
        validate = partial(causal_lm.mean_loss, cross_entropy, task.validation, max_tokens)

        # The training loop. After an interruption, it starts at the last checkpoint.
        for step in eval.resume_task(run, t, task.name, steps, state, optimizer, validate):
            examples = batch_at(pool, step, args.batch_size, (args.seed, t))
            recalled = draw(memory, recall_size, (args.seed, "recall", t, step))
            replayed = draw(memory, recall_size, (args.seed, "replay", t, step))

            grad.zero_()  # L = cross-entropy + α·MSE + β·cross-entropy on replayed examples
            loss = backward(cross_entropy, examples, answer_count(examples))
            mse = backward(logit_distance, recalled, answer_count(recalled), args.logit_weight)
            replay = backward(cross_entropy, replayed, answer_count(replayed), args.replay_weight)

            dist.all_reduce(grad)  # sum the gradients of all processes
            grad_norm = clip_grad_norm_(theta, 1.0)
            optimizer.param_groups[0]["lr"] = lr = learning_rate(args, step, steps)
            optimizer.step()

            tokens = token_count(examples + recalled + replayed)
            terms: eval.Terms = {"mse": mse, "replay_loss": replay}
            eval.end_step(run, loss=loss, tokens=tokens, grad_norm=grad_norm, lr=lr, **terms)

        eval.save_learner(run, t + 1, task.name, partial(causal_lm.save_adapter, model))
        eval.score_stage(run, t + 1, tasks, predict)

    return eval.finish(run, tasks, [task.name for task in tasks], buffer=len(memory))


if __name__ == "__main__":
    eval.launch(main)
