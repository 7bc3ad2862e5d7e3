"""I-LoRA (interpolation-based LoRA): fine-tune a model on tasks in turn, and forget less.

    torchrun ilora.py  # a demo, on small generated tasks
    torchrun ilora.py --model NAME --data FILE --out RUN

The model is frozen, and only a LoRA adapter (small matrices added to its weights) is trained. This
"fast learner" trains on the new task mixed with a replay buffer, or memory: a sample of old tasks.
The "slow learner" is an exponential moving average (EMA) of it, and is the result. On replayed
examples, a mean squared error (MSE) pulls the fast learner's hidden states towards the slow one's.
docs/walkthrough.md explains each step. "Line N" and "Eq. N" below refer to Algorithm 1 and the
equations of "Analyzing and Reducing Catastrophic Forgetting in Parameter Efficient Tuning" (2024).

By default, this script adds two things to the paper's loss:

- If the answers are labels, it corrects for old ones being rare in the replay buffer.
  `causal_lm.logit_offsets` has that, and --no-logit-adjustment leaves it out.
- For a chat model or a single task, a third term keeps what the model knew before.
  `causal_lm.own_samples_term` has it, and --own-samples 0 leaves it out.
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
from causal_lm import answer_loss, hidden_states, learning_rate, weights_swapped
from data_prep import answer_count, batch_at, bounded, draw, draw_fraction, token_count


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
    about = "correct the cross-entropy for old labels being rare in the replay buffer"
    add("--logit-adjustment", action=argparse.BooleanOptionalAction, default=True, help=about)
    about = "replayed examples per step for the MSE, and own samples (default: batch size / 4)"
    add("--memory-batch-size", type=bounded(int, 1), help=about)
    add("--gamma", type=bounded(float, 0), default=1.0, help="weight of the MSE in the loss, Eq. 4")
    about = "layers whose hidden states the MSE compares"
    add("--mse-layers", choices=["last", "all"], default="last", help=about)
    about = "fraction of its own weights that the slow learner keeps at each update, Eq. 3"
    add("--beta", type=bounded(float, 0, 1), default=0.9, help=about)
    about = "steps between updates of the slow learner"
    add("--slow-every", type=bounded(int, 1), default=1, help=about)
    add("--learner", choices=["slow", "fast"], default="slow", help="the learner to score and use")
    causal_lm.add_own_sample_flags(parser)
    # These take the place of the defaults above under --preset paper.
    paper = {"memory_fraction": 0.1, "gamma": 1.0, "beta": 0.25, "slow_every": 1, "learner": "slow"}
    paper["logit_adjustment"] = False
    return eval.parse_flags(parser, "ilora", argv, paper)


def save_learners(
    model: causal_lm.Model, theta: torch.Tensor, learners: dict[str, torch.Tensor], folder: Path
) -> None:
    """Save the scored learner in `folder`, and both learners in its fast/ and slow/ subfolders."""
    causal_lm.save_adapter(model, folder)
    for name, weights in learners.items():
        with weights_swapped(theta, weights):
            causal_lm.save_adapter(model, folder / name)


def main(argv: Sequence[str] | None = None) -> eval.Results:
    args = parse_flags(argv)
    tasks = data_prep.read_tasks(args)
    run = eval.open_run(args, tasks)
    if run.results:  # this run has already finished
        return eval.report(run)
    tokenizer = causal_lm.load_tokenizer(args)
    tasks = data_prep.tokenize(tasks, tokenizer, args)
    data_prep.require_within_each_task("--slow-every", args.slow_every, tasks, args.batch_size)
    model = causal_lm.load_base_model(args, tasks)

    torch.manual_seed(args.seed)
    targets = causal_lm.lora_targets(model, args.lora_targets)
    lora = LoraConfig(r=args.lora_rank, lora_alpha=args.lora_alpha, **targets)
    model = causal_lm.make_trainable(model, lora)
    theta, grad = causal_lm.flatten_trainable(model.parameters())  # the weights as one vector
    state = {"theta": theta}  # a checkpoint saves these tensors and the optimiser
    state["slow"] = slow = theta.clone()  # the slow learner θ^l; theta is the fast learner θ^w
    state["k"] = k = torch.tensor(0)  # steps so far, over all tasks
    recall_size = args.memory_batch_size or max(args.batch_size // 4, 1)
    keep = data_prep.draw_balanced if args.balanced_memory else draw_fraction
    offsets: causal_lm.Offsets = {}  # what logit adjustment adds to each label's logits

    def cross_entropy(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        return answer_loss(model, batch, offsets=offsets)

    def loss_as_scored(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        """The validation loss, which is taken on the learner that will be scored."""
        with weights_swapped(theta, slow if args.learner == "slow" else theta):
            return answer_loss(model, batch)

    def hidden_state_mse(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        """The MSE of Eq. 4, between the fast learner's hidden states and the slow learner's."""
        with torch.no_grad(), weights_swapped(theta, slow):
            target = hidden_states(model, batch, layers=args.mse_layers)  # line 9
        states = hidden_states(model, batch, layers=args.mse_layers)
        return (states - target).square().mean(-1).sum()

    max_tokens = causal_lm.micro_batch_tokens(model, args)
    backward = causal_lm.backward_into(grad, model, args)
    predict = causal_lm.Learner(model).predictor(tokenizer, args)
    add_own_samples = causal_lm.own_samples_term(model, theta, tokenizer, tasks, args, recall_size)
    eval.begin(run)
    eval.score_stage(run, 0, tasks, predict)  # the scores before any training
    tasks = causal_lm.with_questions(model, tokenizer, tasks, args)  # for plain documents only

    for t, task in list(enumerate(tasks))[run.first_task :]:  # line 2
        memory = []  # line 16: the replay buffer M has a sample of each finished task
        for old in tasks[:t]:
            seed = (args.seed, "keep", old.name)
            memory += keep(old.train, args.memory_fraction, seed, args.memory_size)
        pool = data_prep.with_replay(task.train, memory, args.replay_share)  # task data D_t ∪ M
        if args.logit_adjustment:  # not in the paper
            offsets = causal_lm.logit_offsets(tasks[: t + 1], memory, args.replay_share)
        steps = data_prep.step_count(pool, args.batch_size, task.epochs)
        optimizer = torch.optim.AdamW([theta], weight_decay=0)
        validate = partial(causal_lm.mean_loss, loss_as_scored, task.validation, max_tokens)

        # The training loop. After an interruption, it starts at the last checkpoint.
        for step in eval.resume_task(run, t, task.name, steps, state, optimizer, validate):
            examples = batch_at(pool, step, args.batch_size, (args.seed, t))  # line 5: from D_t ∪ M
            recalled = draw(memory, recall_size, (args.seed, "recall", t, step))  # line 8: from M

            grad.zero_()
            # Lines 6 to 12: each call divides a loss by a count of tokens, and adds its gradient.
            loss = backward(cross_entropy, examples, answer_count(examples))
            mse = backward(hidden_state_mse, recalled, token_count(recalled), weight=args.gamma)
            kl, own = add_own_samples(t, step)  # not in the paper; --own-samples 0 turns it off

            dist.all_reduce(grad)  # sum the gradients of all processes
            grad_norm = clip_grad_norm_(theta, 1.0)
            optimizer.param_groups[0]["lr"] = lr = learning_rate(args, step, steps)
            optimizer.step()  # line 13: θ^w ← θ^w − η·∇L

            k += 1
            if k % args.slow_every == 0:  # line 14: θ^l ← β·θ^l + (1 − β)·θ^w
                # β rises as 0, 1/2, 2/3, ... up to --beta, so the untrained weights never count.
                beta = min(1 - args.slow_every / int(k), args.beta)
                slow.lerp_(theta, 1 - beta)

            tokens = token_count(examples + recalled + own)
            terms: eval.Terms = {"mse": mse, "kl": kl, "slow_distance": torch.dist(slow, theta)}
            eval.end_step(run, loss=loss, tokens=tokens, grad_norm=grad_norm, lr=lr, **terms)

        learners = {"fast": theta.clone(), "slow": slow}
        with weights_swapped(theta, learners[args.learner]):
            eval.save_learner(run, t + 1, task.name, partial(save_learners, model, theta, learners))
            eval.score_stage(run, t + 1, tasks, predict)

    return eval.finish(run, tasks, [task.name for task in tasks], buffer=len(memory))


if __name__ == "__main__":
    eval.launch(main)
