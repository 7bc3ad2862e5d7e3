"""Self-replay: fine-tune without old data, and keep what the model knew by replaying its own text.

Before each task, the model writes short questions and answers them. At each step, a KL divergence
(a distance between predictions) on a few of those samples keeps the model close to what it
predicted at the start of the task. It needs no old example, so it works on a single data set.

It follows Marek et al. (2026), "Forgetting in Language Models: Capacity, Optimization, and
Self-Generated Replay", https://arxiv.org/abs/2605.26097.

    python baselines/self_replay.py --model NAME --data FILE --out RUN
    torchrun baselines/self_replay.py --model NAME --data DIR --tasks A B C --out RUN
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
from data_prep import answer_count, batch_at, bounded, draw, token_count


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    for shared in (data_prep, causal_lm, eval):
        shared.add_flags(parser)
    add, count = parser.add_argument_group("method").add_argument, bounded(int, 1)
    about = "weight in the loss of the KL divergence on the model's samples"
    add("--kl-weight", type=bounded(float, 0), default=3.0, help=about)
    add("--samples", type=count, default=128, help="most samples that the model writes per task")
    about = "most tokens that the model writes for one question, answer or free text"
    add("--sample-tokens", type=count, default=16, help=about)
    add("--kl-batch-size", type=count, help="samples per step for the KL (default: batch size / 4)")
    about = "compute the KL only every N steps, with N times the samples and the weight"
    add("--kl-every", type=count, default=1, metavar="N", help=about)
    add("--keep-prompts", metavar="FILE", help=causal_lm.KEEP_PROMPTS_HELP)
    return eval.parse_flags(parser, "self_replay", argv)


def main(argv: Sequence[str] | None = None) -> eval.Results:
    args = parse_flags(argv)
    tasks = data_prep.read_tasks(args)
    texts = data_prep.read_prompts(args.keep_prompts)
    run = eval.open_run(args, tasks)
    if run.results:  # this run has already finished
        return eval.report(run)
    tokenizer = causal_lm.load_tokenizer(args)
    tasks = data_prep.tokenize(tasks, tokenizer, args)
    data_prep.require_within_each_task("--kl-every", args.kl_every, tasks, args.batch_size)
    model = causal_lm.load_base_model(args, tasks)

    torch.manual_seed(args.seed)
    targets = causal_lm.lora_targets(model, args.lora_targets)
    lora = LoraConfig(r=args.lora_rank, lora_alpha=args.lora_alpha, **targets)
    model = causal_lm.make_trainable(model, lora)
    theta, grad = causal_lm.flatten_trainable(model.parameters())  # the weights as one vector
    state = {"theta": theta}  # a checkpoint saves these tensors and the optimiser
    state["start"] = start = theta.clone()  # the weights at the start of the current task
    prompts = causal_lm.prompt_examples(
        tokenizer, texts, args.chat_template, args.max_prompt_tokens
    )
    recall_size = args.kl_batch_size or max(args.batch_size // 4, 1)

    def cross_entropy(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        return answer_loss(model, batch)

    def divergence(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        with torch.no_grad(), weights_swapped(theta, start):
            target = answer_logits(model, batch)
        return causal_lm.kl_divergence(target, answer_logits(model, batch))

    def write_samples(t: int, steps: int) -> list[data_prep.Example]:
        with weights_swapped(theta, start):
            return causal_lm.own_samples(
                model,
                tokenizer,
                min(args.samples, steps * recall_size),  # no more than the steps can use
                (args.seed, "sample", t),
                limit=args.sample_tokens,
                max_tokens=max_tokens,
                chat_template=args.chat_template,
                prompts=prompts,
                system=data_prep.system_prompt(tasks[t].train),
            )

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
        validate = partial(causal_lm.mean_loss, cross_entropy, task.validation, max_tokens)
        samples: list[data_prep.Example] = []

        # The training loop. After an interruption, it starts at the last checkpoint.
        for step in eval.resume_task(run, t, task.name, steps, state, optimizer, validate):
            examples = batch_at(pool, step, args.batch_size, (args.seed, t))
            if not samples:  # not before the loop, since `resume_task` has to restore `start`
                path = run.folder / "samples" / f"{t + 1}-{task.name}.jsonl"
                samples = causal_lm.saved_samples(path, partial(write_samples, t, steps))
            # Every --kl-every steps, the KL of that many steps is due at once.
            due = args.kl_every if (step + 1) % args.kl_every == 0 else 0
            recalled = draw(samples, due * recall_size, (args.seed, "recall", t, step))

            grad.zero_()
            loss = backward(cross_entropy, examples, answer_count(examples))
            # Add KL(model at the start of the task ‖ model now), on its own samples.
            kl = backward(divergence, recalled, answer_count(recalled), due * args.kl_weight)

            dist.all_reduce(grad)  # sum the gradients of all processes
            grad_norm = clip_grad_norm_(theta, 1.0)
            optimizer.param_groups[0]["lr"] = lr = learning_rate(args, step, steps)
            optimizer.step()

            tokens = token_count(examples + recalled)
            eval.end_step(run, loss=loss, tokens=tokens, kl=kl, grad_norm=grad_norm, lr=lr)

        start.copy_(theta)
        eval.save_learner(run, t + 1, task.name, partial(causal_lm.save_adapter, model))
        eval.score_stage(run, t + 1, tasks, predict)

    return eval.finish(run, tasks, [task.name for task in tasks])


if __name__ == "__main__":
    eval.launch(main)
