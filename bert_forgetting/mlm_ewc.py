"""Train BERT on image captions, with a penalty for changing the weights that general text needs.

    torchrun bert_forgetting/mlm_ewc.py --captions captions.json --general wiki.txt --out RUN

This is elastic weight consolidation (EWC). Before training, it measures each weight's importance F
as the mean of its squared gradient on masked general text. F is known as the diagonal of the
empirical Fisher information. Training then adds (λ/2)·Σ F·(θ − θ*)² to the loss, where θ is the
current weights and θ* the pretrained ones.

The method is from Kirkpatrick et al. (2017), "Overcoming catastrophic forgetting in neural
networks". With no flags, it trains on generated text. docs/bert.md has the results.
"""

import argparse
from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

import data_prep
import eval
from bert_forgetting.common import corpus, encoder, probes, training
from bert_forgetting.common.encoder import Tokens, masked_loss, target_count
from bert_forgetting.common.training import learning_rate
from data_prep import bounded, token_count


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    encoder.add_flags(parser)
    corpus.add_flags(parser)
    probes.add_flags(parser)
    add = parser.add_argument_group("method").add_argument
    about = "λ, the strength of the penalty for changing important weights"
    add("--ewc-weight", type=bounded(float, 0), default=100.0, help=about)
    about = "the number of general texts on which each weight's importance is measured"
    add("--fisher-examples", type=bounded(int, 1), default=256, help=about)
    return encoder.resolve_flags(parser, "mlm_ewc", argv)


def fisher_diagonal(model: encoder.Model, grad: Tensor, examples: Sequence[Tokens]) -> Tensor:
    """Return each weight's squared gradient, as a mean over the examples.

    Each example gets a backward pass of its own, since opposite gradients would cancel in a batch.
    """
    backward = training.backward_into(grad, model, max_tokens=1)
    total = torch.zeros_like(grad)
    # The processes take examples of similar length at the same time, so that none waits long.
    by_length = sorted(examples, key=lambda example: -len(example.ids))
    processes = eval.world_size()
    starts = range(0, len(examples), processes)
    for start in eval.progress("Fisher", len(starts), starts, leave=False):
        grad.zero_()
        one_each = by_length[start : start + processes]
        backward(partial(masked_loss, model), one_each, 1)
        total += grad.square()
    dist.all_reduce(total)
    return total / len(examples)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    corpora = corpus.read_corpora(args, needs_general=True)
    run = corpus.open_run(args, corpora)
    if run.results:
        return corpus.report(run)
    tokenizer = encoder.load_tokenizer(args, args.max_tokens)
    mask = partial(corpus.masked, tokenizer, args.max_tokens)
    measures = training.read_measures(tokenizer, args, corpora)
    model = encoder.load_model(args)

    torch.manual_seed(args.seed)
    # theta holds all trainable weights as one vector, and grad holds their gradients.
    theta, grad = training.flatten_trainable(model.parameters())
    state = {"theta": theta}  # a checkpoint saves these tensors and the optimiser
    learner = theta  # the weights that are scored and saved
    anchor = theta.clone()  # θ*, the pretrained weights
    state["fisher"] = fisher = torch.zeros_like(theta)
    if not run.checkpoint:
        texts = corpus.texts_at(corpora["general"], 0, args.fisher_examples, (args.seed, "fisher"))
        fisher += fisher_diagonal(model, grad, mask(texts, (args.seed, "fisher")))
    caption_count = args.batch_size
    steps = corpus.step_count(args, corpora["captions"], caption_count)
    optimizer = torch.optim.Adam([theta], fused=True)

    cross_entropy = partial(masked_loss, model)
    backward = training.backward_into(grad, model, args.micro_batch_tokens)
    eval.begin(run)
    monitor = training.Monitor(run, model, measures, state, learner, steps)

    # The training loop. After an interruption, it starts at the last checkpoint.
    for step in eval.resume_task(run, 0, "captions", steps, state, optimizer):
        texts = corpus.texts_at(corpora["captions"], step, caption_count, (args.seed,))
        examples = mask(texts, (args.seed, step))

        grad.zero_()
        encoder.start_dropout(model, args.seed, step)
        loss = backward(cross_entropy, examples, target_count(examples))

        dist.all_reduce(grad)  # sums the gradients of all processes
        # The penalty is the same on every process, so its gradient is added after that sum.
        offset = theta - anchor
        pull = fisher * offset
        grad.add_(pull, alpha=args.ewc_weight)
        penalty = args.ewc_weight / 2 * pull.mul_(offset).sum()
        grad_norm = clip_grad_norm_(theta, 1.0)
        optimizer.param_groups[0]["lr"] = lr = learning_rate(args, step, steps)
        optimizer.step()

        scores = monitor.after_step(step)
        scores["penalty"] = penalty
        tokens = token_count(examples)
        eval.end_step(run, loss=loss, tokens=tokens, grad_norm=grad_norm, lr=lr, **scores)

    results = monitor.restore_kept_weights()
    eval.write_once(run.folder / "model", partial(encoder.save_model, model, tokenizer))
    eval.finish_with(run, results)
    corpus.report(run)


if __name__ == "__main__":
    eval.launch(main)
