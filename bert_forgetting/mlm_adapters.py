"""Train BERT on image captions through adapters: small new layers in a frozen model.

    torchrun bert_forgetting/mlm_adapters.py --captions captions.json --general wiki.txt --out RUN

An adapter follows each attention block and each feed-forward block. It normalises its input,
projects it down to a few dimensions and up again, and adds the result to the input. At the start it
adds zero. The pretrained weights never change, but the model is scored with its adapters, so it can
still lose what it knew.

The method is from Houlsby et al. (2019), "Parameter-Efficient Transfer Learning for NLP". They also
train the base model's layer norms, which stay frozen here.

With no flags, it trains on generated text. docs/bert.md has the results.
"""

import argparse
from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.utils import clip_grad_norm_

import data_prep
import eval
from bert_forgetting.common import corpus, encoder, probes, training
from bert_forgetting.common.encoder import masked_loss, target_count
from bert_forgetting.common.training import learning_rate
from data_prep import bounded, token_count


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    encoder.add_flags(parser)
    corpus.add_flags(parser, lr=3e-4)
    probes.add_flags(parser)
    add = parser.add_argument_group("method").add_argument
    about = "the number of dimensions that each adapter projects down to"
    add("--bottleneck", type=bounded(int, 1), default=64, help=about)
    return encoder.resolve_flags(parser, "mlm_adapters", argv)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    corpora = corpus.read_corpora(args)
    run = corpus.open_run(args, corpora)
    if run.results:
        return corpus.report(run)
    tokenizer = encoder.load_tokenizer(args, args.max_tokens)
    mask = partial(corpus.masked, tokenizer, args.max_tokens)
    measures = training.read_measures(tokenizer, args, corpora)
    model = encoder.load_model(args)

    torch.manual_seed(args.seed)
    model.requires_grad_(False)
    for adapter in encoder.add_adapters(model, args.bottleneck):
        adapter.requires_grad_(True)
    model.enable_input_require_grads()  # on a Mac, attention has dropout only if it has gradients
    # theta holds all trainable weights as one vector, and grad holds their gradients.
    theta, grad = training.flatten_trainable(model.parameters())
    state = {"theta": theta}  # a checkpoint saves these tensors and the optimiser
    learner = theta  # the weights that are scored and saved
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
        grad_norm = clip_grad_norm_(theta, 1.0)
        optimizer.param_groups[0]["lr"] = lr = learning_rate(args, step, steps)
        optimizer.step()

        scores = monitor.after_step(step)
        tokens = token_count(examples)
        eval.end_step(run, loss=loss, tokens=tokens, grad_norm=grad_norm, lr=lr, **scores)

    results = monitor.restore_kept_weights()
    eval.write_once(run.folder / "model", partial(encoder.save_model, model, tokenizer))
    eval.finish_with(run, results)
    corpus.report(run)


if __name__ == "__main__":
    eval.launch(main)
