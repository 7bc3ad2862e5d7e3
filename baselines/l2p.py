"""Learning to prompt (L2P): freeze the model, and let each example pick soft prompts from a pool.

A soft prompt is a few trainable embeddings that go in front of the input. Each one in the pool has
a key vector. An example's query is the frozen model's mean hidden state over its text, and it picks
the prompts whose keys are nearest. The loss trains those prompts and pulls their keys to the query.

The paper is Wang et al. (2022), "Learning to Prompt for Continual Learning". Here the prompts keep
the pool's order, and a batch does not vote on them. The queries of all tasks are much alike, so
every task would pick the first task's prompts. --diversify steers a new task to other ones.

    torchrun baselines/l2p.py  # a demo, on small generated tasks
    torchrun baselines/l2p.py --model NAME --data DIR --tasks A B C --out RUN
"""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from peft import LoraConfig, PeftModel
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_

import causal_lm
import data_prep
import eval
from causal_lm import answer_loss, learning_rate, prompt_features, with_pool_prompts
from data_prep import Example, InputError, answer_count, batch_at, bounded, token_count


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    for shared in (data_prep, causal_lm, eval):
        shared.add_flags(parser)
    add = parser.add_argument_group("method").add_argument
    add("--pool-size", type=bounded(int, 1), default=10, help="number of soft prompts in the pool")
    add("--prompt-length", type=bounded(int, 1), default=5, help="tokens in each soft prompt")
    add("--top", type=bounded(int, 1), default=3, help="number of prompts that each example picks")
    about = "weight of the loss that pulls the picked prompts' keys towards the example's query"
    add("--pull-weight", type=bounded(float, 0), default=0.5, help=about)
    about = "in training, avoid the prompts that earlier tasks picked"
    add("--diversify", action=argparse.BooleanOptionalAction, default=True, help=about)
    add("--with-lora", action="store_true", help="also train one LoRA adapter, shared by all tasks")
    about = "the adapter's learning rate as a fraction of --lr (default: LoRA's usual rate / --lr)"
    add("--lora-lr-ratio", type=bounded(float, 0, 1), help=about)
    args = eval.parse_flags(parser, "l2p", argv)
    if args.top > args.pool_size:
        raise InputError(f"--top {args.top} exceeds --pool-size {args.pool_size}; lower it")
    return args


def _distances(queries: Tensor, keys: Tensor) -> Tensor:
    """Return the cosine distance from each query to each key."""
    return 1 - F.normalize(queries) @ F.normalize(keys).T


def choose_prompts(
    model: causal_lm.Model, batch: Sequence[Example], prompts: Tensor, keys: Tensor, top: int
) -> tuple[list[Example], Tensor]:
    """Put its nearest prompts in front of each example. Also sum the distances to their keys."""
    distance, chosen = _distances(prompt_features(model, batch), keys).topk(top, largest=False)
    return with_pool_prompts(batch, prompts, chosen), distance.sum()


def _save(model: causal_lm.Model, pool: causal_lm.PromptPool, folder: Path) -> None:
    causal_lm.save_pool(pool, folder)
    if isinstance(model, PeftModel):
        causal_lm.save_adapter(model, folder / "lora")


def main(argv: Sequence[str] | None = None) -> eval.Results:
    args = parse_flags(argv)
    tasks = data_prep.read_tasks(args)
    run = eval.open_run(args, tasks)
    if run.results:  # this run has already finished
        return eval.report(run)
    tokenizer = causal_lm.load_tokenizer(args)
    tasks = data_prep.tokenize(tasks, tokenizer, args, soft_tokens=args.top * args.prompt_length)
    model = causal_lm.load_base_model(args, tasks, soft_tokens=args.top * args.prompt_length)
    eval.choose(args, lora_lr_ratio=causal_lm.lora_rate(model, args.lora_targets) / (args.lr or 1))

    torch.manual_seed(args.seed)
    if args.with_lora:
        targets = causal_lm.lora_targets(model, args.lora_targets)
        lora = LoraConfig(r=args.lora_rank, lora_alpha=args.lora_alpha, **targets)
        model = causal_lm.make_trainable(model, lora)
    words = causal_lm.random_embeddings(model, args.pool_size * args.prompt_length)
    prompts = nn.Parameter(words.unflatten(0, (args.pool_size, args.prompt_length)))
    keys = nn.Parameter((2 * torch.rand(args.pool_size, words.shape[1]) - 1).to(words.device))
    theta, grad = causal_lm.flatten_trainable([prompts, keys, *model.parameters()])
    lora_weights = theta[prompts.numel() + keys.numel() :]  # empty without --with-lora
    state = {"theta": theta}  # a checkpoint saves these tensors and the optimiser
    state["taken"] = taken = theta.new_zeros(args.pool_size)  # how often each prompt was picked
    state["taken earlier"] = taken_earlier = taken.clone()  # that count, before this task

    def cross_entropy(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        return answer_loss(model, batch, prompts.flatten(0, 1))

    def loss_as_scored(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        """The validation loss. As in scoring, the prompts are picked without --diversify."""
        return cross_entropy(choose_prompts(model, batch, prompts, keys, args.top)[0])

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
        validate = partial(causal_lm.mean_loss, loss_as_scored, task.validation, max_tokens)

        # The training loop. After an interruption, it starts at the last checkpoint.
        for step in eval.resume_task(run, t, task.name, steps, state, optimizer, validate):
            examples = batch_at(pool, step, args.batch_size, (args.seed, t))
            queries = causal_lm.map_examples(model, prompt_features, examples, max_tokens)
            distances = _distances(torch.stack(queries).to(theta.device), keys)
            costs = distances * (1 + taken_earlier) if args.diversify else distances
            chosen = costs.topk(args.top, largest=False).indices
            examples = with_pool_prompts(examples, prompts, chosen)

            grad.zero_()
            loss = backward(cross_entropy, examples, answer_count(examples))

            dist.all_reduce(grad)  # sum the gradients of all processes

            # The keys' term is the same on every process, so its gradient joins after the sum.
            pull = distances.gather(1, chosen).sum() / len(examples)
            (args.pull_weight * pull).backward()

            grad_norm = clip_grad_norm_(theta, 1.0)
            optimizer.param_groups[0]["lr"] = lr = learning_rate(args, step, steps)
            before = lora_weights.clone()
            optimizer.step()
            # The prompts' learning rate is too high for LoRA, so take back most of LoRA's step.
            lora_weights.lerp_(before, 1 - args.lora_lr_ratio)

            counts = torch.bincount(chosen.flatten().cpu(), minlength=args.pool_size)
            taken += counts.to(theta.device)

            tokens = token_count(examples)
            terms: eval.Terms = {"pull": pull}
            terms |= {f"prompt_{i}": count for i, count in enumerate(counts.tolist())}
            eval.end_step(run, loss=loss, tokens=tokens, grad_norm=grad_norm, lr=lr, **terms)

        learner = causal_lm.PromptPool(prompts.detach(), F.normalize(keys.detach()), args.top)
        predict = causal_lm.Learner(model, pool=learner).predictor(tokenizer, args)
        eval.save_learner(run, t + 1, task.name, partial(_save, model, learner))
        eval.score_stage(run, t + 1, tasks, predict)
        taken_earlier.copy_(taken)

    return eval.finish(run, tasks, [task.name for task in tasks])


if __name__ == "__main__":
    eval.launch(main)
