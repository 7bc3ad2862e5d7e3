"""Learning to prompt: a frozen model, and a pool of soft prompts from which each example picks.

An example's query is the frozen model's mean hidden state over its prompt. It takes the pool's
prompts whose keys are nearest; the loss trains those prompts, and pulls their keys to the query.

Wang et al. (2022), "Learning to Prompt for Continual Learning". The chosen prompts stand in the
pool's order, and there is no vote across a batch. Queries of all tasks point much the same way, so
the first task's keys would stay nearest for every task. So training steers a task to other keys.

    torchrun baselines/l2p.py
    torchrun --nproc-per-node 2 baselines/l2p.py --data DIR --tasks A B C --out RUN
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
    add("--pool-size", type=bounded(int, 1), default=10, help="prompts in the pool")
    add("--prompt-length", type=bounded(int, 1), default=5, help="tokens in each")
    add("--top", type=bounded(int, 1), default=3, help="prompts that an example takes")
    add("--pull-weight", type=bounded(float, 0), default=0.5, help="weight of the keys' term")
    avoid = "in training, avoid the prompts that earlier tasks took"
    add("--diversify", action=argparse.BooleanOptionalAction, default=True, help=avoid)
    add("--with-lora", action="store_true", help="train one LoRA for all tasks alongside")
    add("--lora-lr-ratio", type=bounded(float, 0, 1), help="its rate as a share of --lr")
    args = eval.parse_flags(parser, "l2p", argv)
    if args.top > args.pool_size:
        raise InputError(f"--top {args.top} exceeds --pool-size {args.pool_size}; lower it")
    return args


def _distances(queries: Tensor, keys: Tensor) -> Tensor:
    """The cosine distance from each query to each key."""
    return 1 - F.normalize(queries) @ F.normalize(keys).T


def choose_prompts(
    model: causal_lm.Model, batch: Sequence[Example], prompts: Tensor, keys: Tensor, top: int
) -> tuple[list[Example], Tensor]:
    """Each example behind its own best prompts, and the summed cosine distance to their keys."""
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
    if run.results:
        return eval.report(run)
    tokenizer = causal_lm.load_tokenizer(args)
    tasks = data_prep.tokenize(tasks, tokenizer, args, soft_tokens=args.top * args.prompt_length)
    model = causal_lm.load_base_model(args, tasks, soft_tokens=args.top * args.prompt_length)
    eval.choose(args, lora_lr_ratio=causal_lm.lora_rate(model) / (args.lr or 1))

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
    state = {"theta": theta}  # with the optimiser, all that a checkpoint needs
    state["taken"] = taken = theta.new_zeros(args.pool_size)  # how often, in training so far
    state["taken earlier"] = taken_earlier = taken.clone()  # the same, as this task began

    def cross_entropy(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        return answer_loss(model, batch, prompts.flatten(0, 1))

    def loss_as_scored(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        return cross_entropy(choose_prompts(model, batch, prompts, keys, args.top)[0])

    max_tokens = causal_lm.micro_batch_tokens(model, args)
    backward = causal_lm.backward_into(grad, model, args)
    predict = causal_lm.Learner(model).predictor(tokenizer, args)
    eval.begin(run)
    eval.score_stage(run, 0, tasks, predict)
    tasks = causal_lm.with_questions(model, tokenizer, tasks, args)

    for t, task in list(enumerate(tasks))[run.first_task :]:
        pool = task.train
        steps = data_prep.step_count(pool, args.batch_size, task.epochs)
        optimizer = torch.optim.AdamW([theta], weight_decay=0)
        validate = partial(causal_lm.mean_loss, loss_as_scored, task.validation, max_tokens)

        for step in eval.resume_task(run, t, task.name, steps, state, optimizer, validate):
            examples = batch_at(pool, step, args.batch_size, (args.seed, t))
            queries = causal_lm.map_examples(model, prompt_features, examples, max_tokens)
            distances = _distances(torch.stack(queries).to(theta.device), keys)
            costs = distances * (1 + taken_earlier) if args.diversify else distances
            chosen = costs.topk(args.top, largest=False).indices
            examples = with_pool_prompts(examples, prompts, chosen)

            grad.zero_()
            loss = backward(cross_entropy, examples, answer_count(examples))

            dist.all_reduce(grad)

            # The keys' term is the same on every process, so its gradient joins after the sum.
            pull = distances.gather(1, chosen).sum() / len(examples)
            (args.pull_weight * pull).backward()

            grad_norm = clip_grad_norm_(theta, 1.0)
            optimizer.param_groups[0]["lr"] = lr = learning_rate(args, step, steps)
            before = lora_weights.clone()
            optimizer.step()
            lora_weights.lerp_(before, 1 - args.lora_lr_ratio)  # the prompts' rate would wreck them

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
