"""I-LoRA: experience replay with a fast LoRA learner and a slow one that averages it.

The fast learner trains on the new task mixed with a replay buffer of the old ones. The slow learner
is an exponential moving average (EMA) of its weights, and so lies between the old optimum and the
new. On replayed examples, the fast learner's hidden states are pulled towards the slow learner's.

"Analyzing and Reducing Catastrophic Forgetting in Parameter Efficient Tuning" (2024). The comments
name the lines of its Algorithm 1, and docs/methods.md lists what the paper leaves open. One term is
added to it: a KL divergence on --own-samples keeps what the model knew before the first task.

    torchrun ilora.py
    torchrun ilora.py --model NAME --data FILE --out RUN
"""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from peft import LoraConfig
from torch.nn.utils import clip_grad_norm_

import causal_lm
import data_prep
import eval
from causal_lm import answer_logits, answer_loss, hidden_states, learning_rate, weights_swapped
from data_prep import answer_count, batch_at, bounded, draw, draw_fraction, token_count


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    for shared in (data_prep, causal_lm, eval):
        shared.add_flags(parser)
    add = parser.add_argument_group("method").add_argument
    add("--memory-fraction", type=bounded(float, 0, 1), help=data_prep.MEMORY_HELP)
    add("--balanced-memory", action="store_true", help="keep each answer equally often")
    add("--replay-share", type=bounded(float, 0, 0.99), help=data_prep.REPLAY_HELP)
    add("--own-samples", type=bounded(int, 0), metavar="N", help=causal_lm.OWN_SAMPLES_HELP)
    add("--kl-weight", type=bounded(float, 0), default=3.0, help="weight of the KL on own samples")
    add("--memory-batch-size", type=bounded(int, 1), help="for the MSE (default: batch size / 4)")
    add("--gamma", type=bounded(float, 0), default=1.0, help="weight of the MSE, Eq. 4")
    add("--mse-layers", choices=["last", "all"], default="last", help="whose states it compares")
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


def main(argv: Sequence[str] | None = None) -> eval.Results:
    args = parse_flags(argv)
    tasks = data_prep.read_tasks(args)
    run = eval.open_run(args, tasks)
    if run.results:
        return eval.report(run)
    tokenizer = causal_lm.load_tokenizer(args)
    tasks = data_prep.tokenize(tasks, tokenizer, args)
    data_prep.require_within_each_task("--slow-every", args.slow_every, tasks, args.batch_size)
    model = causal_lm.load_base_model(args, tasks)
    eval.choose(args, own_samples=128 if args.chat_template or len(tasks) == 1 else 0)

    torch.manual_seed(args.seed)
    targets = causal_lm.lora_targets(model, args.lora_targets)
    lora = LoraConfig(r=args.lora_rank, lora_alpha=args.lora_alpha, **targets)
    model = causal_lm.make_trainable(model, lora)
    theta, grad = causal_lm.flatten_trainable(model.parameters())
    state = {"theta": theta}  # with the optimiser, all that a checkpoint needs
    state["slow"] = slow = theta.clone()  # the long-term memory θ^l; theta is the working one, θ^w
    state["k"] = k = torch.tensor(0)  # steps so far, over all tasks
    recall_size = args.memory_batch_size or max(args.batch_size // 4, 1)
    keep = data_prep.draw_balanced if args.balanced_memory else draw_fraction
    start = theta.clone()  # the model as it came, whose answers to its own samples are kept

    def cross_entropy(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        return answer_loss(model, batch)

    def divergence(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        with torch.no_grad(), weights_swapped(theta, start):
            target = answer_logits(model, batch)
        return causal_lm.kl_divergence(target, answer_logits(model, batch))

    def loss_as_scored(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        with weights_swapped(theta, slow if args.learner == "slow" else theta):
            return answer_loss(model, batch)

    def hidden_state_mse(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        """The memorisation loss of Eq. 4: the fast learner's hidden states against the slow's."""
        with torch.no_grad(), weights_swapped(theta, slow):
            target = hidden_states(model, batch, layers=args.mse_layers)  # line 9: z_m
        states = hidden_states(model, batch, layers=args.mse_layers)
        return (states - target).square().mean(-1).sum()

    max_tokens = causal_lm.micro_batch_tokens(model, args)
    backward = causal_lm.backward_into(grad, model, args)
    predict = causal_lm.Learner(model).predictor(tokenizer, args)
    eval.begin(run)
    eval.score_stage(run, 0, tasks, predict)
    tasks = causal_lm.with_questions(model, tokenizer, tasks, args)
    samples = causal_lm.samples_by_task(model, tokenizer, tasks, args)

    for t, task in list(enumerate(tasks))[run.first_task :]:  # lines 2 and 3: each task, each step
        memory = []  # line 16: the replay buffer M has a sample of each finished task
        for old in tasks[:t]:
            memory += keep(old.train, args.memory_fraction, (args.seed, "keep", old.name))
        pool = data_prep.with_replay(task.train, memory, args.replay_share)  # D_t ∪ M
        steps = data_prep.step_count(pool, args.batch_size, task.epochs)
        optimizer = torch.optim.AdamW([theta], weight_decay=0)
        validate = partial(causal_lm.mean_loss, loss_as_scored, task.validation, max_tokens)

        for step in eval.resume_task(run, t, task.name, steps, state, optimizer, validate):
            examples = batch_at(pool, step, args.batch_size, (args.seed, t))  # line 5: from D_t ∪ M
            recalled = draw(memory, recall_size, (args.seed, "recall", t, step))  # line 8: from M
            own = draw(samples[t], recall_size, (args.seed, "own", t, step))

            grad.zero_()  # line 12: L = L_CE + γ·L_MSE, from lines 6 and 10
            loss = backward(cross_entropy, examples, answer_count(examples))
            mse = backward(hidden_state_mse, recalled, token_count(recalled), weight=args.gamma)
            kl = backward(divergence, own, answer_count(own), weight=args.kl_weight)

            dist.all_reduce(grad)
            grad_norm = clip_grad_norm_(theta, 1.0)
            optimizer.param_groups[0]["lr"] = lr = learning_rate(args, step, steps)
            optimizer.step()  # line 13: θ^w ← θ^w − η·∇L

            k += 1
            if k % args.slow_every == 0:  # line 14: θ^l ← β·θ^l + (1 − β)·θ^w
                beta = min(1 - args.slow_every / int(k), args.beta)  # early on, a plain mean
                slow.lerp_(theta, 1 - beta)

            tokens = token_count(examples + recalled + own)
            terms: eval.Terms = {"mse": mse, "kl": kl, "slow_distance": torch.dist(slow, theta)}
            eval.end_step(run, loss=loss, tokens=tokens, grad_norm=grad_norm, lr=lr, **terms)

        learners = {"fast": theta.clone(), "slow": slow}
        with weights_swapped(theta, learners[args.learner]):
            eval.save_learner(run, t + 1, task.name, partial(save_learners, model, theta, learners))
            eval.score_stage(run, t + 1, tasks, predict)

    return eval.finish(run, tasks, [task.name for task in tasks])


if __name__ == "__main__":
    eval.launch(main)
