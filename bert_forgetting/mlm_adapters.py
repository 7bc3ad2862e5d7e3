"""Adapters: freeze the model, and train small bottlenecks after its attention and feed-forward.

Each adapter has its own layer norm and starts as the identity. The pretrained weights keep their
bits, but the model that is scored runs with its adapters, and can still lose what it knew.

Houlsby et al. (2019), "Parameter-Efficient Transfer Learning for NLP". They also train the base
model's layer norms, which stay frozen here.

    torchrun bert_forgetting/mlm_adapters.py
    torchrun bert_forgetting/mlm_adapters.py --captions FILE... --general FILE... --out RUN
"""

import argparse
from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist

import causal_lm
import data_prep
import eval
from bert_forgetting import corpus, encoder
from bert_forgetting.encoder import masked_loss, target_count
from causal_lm import learning_rate, micro_batches
from data_prep import bounded, token_count


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    encoder.add_flags(parser)
    corpus.add_flags(parser, lr=3e-4)
    add = parser.add_argument_group("method").add_argument
    add("--bottleneck", type=bounded(int, 1), default=64, help="an adapter's inner width")
    return eval.resolve_flags(parser, "mlm_adapters", argv)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    corpora = corpus.read_corpora(args)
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
    model.requires_grad_(False)
    for adapter in encoder.add_adapters(model, args.bottleneck):
        adapter.requires_grad_(True)
    theta, grad = causal_lm.flatten_trainable(model.parameters())
    state = {"theta": theta}  # with the optimiser, all that a checkpoint needs
    learner = theta  # the weights that are scored and saved
    if args.steps:
        state |= {
            "best": theta.clone(),
            "best_loss": torch.tensor(1e9),
            "best_step": torch.tensor(0),
        }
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
