"""Elastic weight consolidation: hold each weight as firmly as it matters to general text.

Before training, the diagonal Fisher information F of all weights is measured on masked general
text. Training on captions then pays (λ/2)·Σ F·(θ − θ*)², where θ* is the pretrained weights.

Kirkpatrick et al. (2017), "Overcoming catastrophic forgetting in neural networks". F here is the
empirical Fisher, from the true tokens.

    torchrun bert_forgetting/mlm_ewc.py
    torchrun bert_forgetting/mlm_ewc.py --captions FILE... --general FILE... --out RUN
"""

import argparse
from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

import causal_lm
import data_prep
import eval
from bert_forgetting import corpus, encoder
from bert_forgetting.encoder import Tokens, masked_loss, target_count
from causal_lm import learning_rate, micro_batches
from data_prep import bounded, token_count


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    encoder.add_flags(parser)
    corpus.add_flags(parser)
    add = parser.add_argument_group("method").add_argument
    add("--ewc-weight", type=bounded(float, 0), default=1e4, help="λ, the penalty's weight")
    add("--fisher-examples", type=bounded(int, 1), default=256, help="texts for estimating F")
    return eval.resolve_flags(parser, "mlm_ewc", argv)


def fisher_diagonal(model: causal_lm.Model, grad: Tensor, examples: Sequence[Tokens]) -> Tensor:
    """The mean of squared per-example gradients. Within a batch, opposite ones would cancel."""
    total = torch.zeros_like(grad)
    singles = micro_batches(examples, max_tokens=1)
    for single in eval.progress("Fisher", len(singles), singles, unit="example", leave=False):
        grad.zero_()
        masked_loss(model, single).backward()
        total.addcmul_(grad, grad)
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
    held_out = corpus.held_out_sets(tokenizer, args, corpora)
    model = encoder.load_model(args)
    held_out_losses = partial(encoder.held_out_losses, model, held_out, args.micro_batch_tokens)
    before = held_out_losses()

    torch.manual_seed(args.seed)
    theta, grad = causal_lm.flatten_trainable(model.parameters())
    state = {"theta": theta}  # with the optimiser, all that a checkpoint needs
    learner = theta  # the weights that are scored and saved
    if args.steps:
        state |= {
            "best": theta.clone(),
            "best_loss": torch.tensor(1e9),
            "best_step": torch.tensor(0),
        }
    anchor = theta.clone()
    state["fisher"] = fisher = torch.zeros_like(theta)
    if not run.checkpoint:
        texts = corpus.texts_at(corpora["general"], 0, args.fisher_examples, (args.seed, "fisher"))
        fisher += fisher_diagonal(model, grad, mask(texts, (args.seed, "fisher")))
    caption_count = args.batch_size
    steps = corpus.step_count(args, corpora["captions"], caption_count)
    optimizer = torch.optim.Adam([theta], fused=True)
    eval.begin(run)

    for step in eval.steps_left(run, "captions", steps, state, optimizer):
        grad.zero_()
        encoder.start_dropout(model, args.seed, step)
        texts = corpus.texts_at(corpora["captions"], step, caption_count, (args.seed,))
        examples = mask(texts, (args.seed, step))
        loss = theta.new_zeros(())
        for batch in micro_batches(examples, args.micro_batch_tokens):
            share = masked_loss(model, batch) / target_count(examples)
            share.backward()
            loss += share.detach()
        terms: eval.Terms = {"loss": loss, "tokens": token_count(examples)}

        dist.all_reduce(grad)

        # The penalty is the same on every process, so its gradient joins after the sum.
        offset = theta - anchor
        pull = fisher * offset
        grad.add_(pull, alpha=args.ewc_weight)
        terms["penalty"] = args.ewc_weight / 2 * pull.mul_(offset).sum().item()

        terms["grad_norm"] = torch.nn.utils.clip_grad_norm_(theta, 1.0).item()
        terms["lr"] = optimizer.param_groups[0]["lr"] = learning_rate(args, step, steps)
        optimizer.step()

        if (step + 1) % args.eval_every == 0 or step + 1 == steps:
            with causal_lm.weights_swapped(theta, learner):
                terms |= held_out_losses()
            if args.steps and terms["captions_loss"] < state["best_loss"]:
                state["best"].copy_(learner)
                state["best_loss"].fill_(terms["captions_loss"])
                state["best_step"].fill_(step + 1)
        eval.log_step(run, "captions", step, terms)
        if (step + 1) % args.checkpoint_every == 0 or step + 1 == steps:
            eval.save_checkpoint(run, 0, step + 1, state, optimizer)

    theta.copy_(state.get("best", learner))
    results = {"generated_data": not args.captions, "before": before, "after": held_out_losses()}
    eval.write_once(run.folder / "model", partial(encoder.save_model, model, tokenizer))
    eval.finish_with(run, results | {"kept_step": int(state.get("best_step", steps))})
    corpus.report(run)


if __name__ == "__main__":
    eval.launch(main)
