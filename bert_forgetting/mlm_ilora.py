"""Train BERT on image captions with I-LoRA, replaying general text so that it forgets less.

    torchrun bert_forgetting/mlm_ilora.py --captions captions.json --general wiki.txt --out RUN

LoRA freezes the model, and learns a change B·A to some of its weight matrices, where B and A are
thin matrices. I-LoRA keeps two copies of them. The fast learner trains on captions mixed with
general text. The slow learner is an exponential moving average of the fast one, and is the one that
is saved, merged into the model. On general text, a second loss keeps the two learners' hidden
states close: their mean squared error (MSE). For plain LoRA, pass --rehearsal-share 0 --gamma 0
--learner fast.

This is Algorithm 1 of "Analyzing and Reducing Catastrophic Forgetting in Parameter Efficient
Tuning" (2024), which docs/walkthrough.md explains. With no flags, it trains on generated text.
docs/bert.md has the results.
"""

import argparse
import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.nn.utils import clip_grad_norm_

import data_prep
import eval
from bert_forgetting.common import corpus, encoder, probes, training
from bert_forgetting.common.encoder import Tokens, hidden_states, masked_loss, target_count
from bert_forgetting.common.training import learning_rate, weights_swapped
from data_prep import bounded, token_count


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    encoder.add_flags(parser)
    corpus.add_flags(parser, lr=1e-3)
    probes.add_flags(parser)
    add = parser.add_argument_group("method").add_argument
    about = "the fraction of each batch that is general text in place of captions"
    add("--rehearsal-share", type=bounded(float, 0, 0.9), default=0.1, help=about)
    about = (
        "the number of general texts on which each step compares the two learners' hidden states "
        "(default: a quarter of --batch-size)"
    )
    add("--memory-batch-size", type=bounded(int, 1), help=about)
    about = "the weight of the loss that keeps the two learners' hidden states close"
    add("--gamma", type=bounded(float, 0), default=1.0, help=about)
    about = "the share of its own weights that the slow learner keeps at each step"
    add("--beta", type=bounded(float, 0, 1), default=0.9, help=about)
    about = "whether to score and save the moving average (slow) or the trained weights (fast)"
    add("--learner", choices=["slow", "fast"], default="slow", help=about)
    about = "the rank of LoRA's change B·A; a higher rank trains more weights"
    add("--lora-rank", type=bounded(int, 1), default=8, help=about)
    about = "LoRA's change B·A is multiplied by this number, divided by the rank"
    add("--lora-alpha", type=bounded(int, 1), default=16, help=about)
    return encoder.resolve_flags(parser, "mlm_ilora", argv)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    corpora = corpus.read_corpora(args, needs_general=args.rehearsal_share + args.gamma > 0)
    run = corpus.open_run(args, corpora)
    if run.results:
        return corpus.report(run)
    tokenizer = encoder.load_tokenizer(args, args.max_tokens)
    mask = partial(corpus.masked, tokenizer, args.max_tokens)
    measures = training.read_measures(tokenizer, args, corpora)
    model = encoder.load_model(args)

    torch.manual_seed(args.seed)
    targets = training.lora_targets(model)["target_modules"]
    lora = LoraConfig(r=args.lora_rank, lora_alpha=args.lora_alpha, target_modules=targets)
    wrapper = get_peft_model(model, lora)  # puts the LoRA layers into `model` itself
    # theta holds all trainable weights as one vector, and grad holds their gradients.
    theta, grad = training.flatten_trainable(model.parameters())
    state = {"theta": theta}  # a checkpoint saves these tensors and the optimiser
    state["slow"] = slow = theta.clone()  # the paper's θ^l; theta is its θ^w
    recall_size = args.memory_batch_size or max(args.batch_size // 4, 1)
    learner = slow if args.learner == "slow" else theta  # the weights that are scored and saved
    general_count = min(math.ceil(args.rehearsal_share * args.batch_size), args.batch_size - 1)
    caption_count = args.batch_size - general_count
    steps = corpus.step_count(args, corpora["captions"], caption_count)
    optimizer = torch.optim.Adam([theta], fused=True)

    def hidden_state_mse(batch: Sequence[Tokens]) -> torch.Tensor:
        """Eq. 4: the squared error between the two learners' hidden states, summed over tokens."""
        model.eval()  # with dropout, even two equal learners would differ
        with torch.no_grad(), weights_swapped(theta, slow):
            target = hidden_states(model, batch)
        return (hidden_states(model, batch) - target).square().mean(-1).sum()

    cross_entropy = partial(masked_loss, model)
    backward = training.backward_into(grad, model, args.micro_batch_tokens)
    eval.begin(run)
    monitor = training.Monitor(run, model, measures, state, learner, steps)

    # The training loop. After an interruption, it starts at the last checkpoint.
    for step in eval.resume_task(run, 0, "captions", steps, state, optimizer):
        texts = corpus.texts_at(corpora["captions"], step, caption_count, (args.seed,))
        if general_count:
            texts += corpus.texts_at(corpora["general"], step, general_count, (args.seed, "mix"))
        examples = mask(texts, (args.seed, step))
        recalled = []
        if args.gamma:
            texts = corpus.texts_at(corpora["general"], step, recall_size, (args.seed, "recall"))
            recalled = mask(texts, (), rate=0)

        grad.zero_()  # the two calls of backward add up to the loss: cross-entropy + γ·MSE
        encoder.start_dropout(model, args.seed, step)
        loss = backward(cross_entropy, examples, target_count(examples))
        mse = backward(hidden_state_mse, recalled, token_count(recalled), weight=args.gamma)

        dist.all_reduce(grad)  # sums the gradients of all processes
        grad_norm = clip_grad_norm_(theta, 1.0)
        optimizer.param_groups[0]["lr"] = lr = learning_rate(args, step, steps)
        optimizer.step()

        k = step + 1  # Eq. 3: θ^l ← β·θ^l + (1 − β)·θ^w
        beta = min(1 - 1 / k, args.beta)  # in the first steps, the plain mean so far
        slow.lerp_(theta, 1 - beta)

        scores = monitor.after_step(step)
        scores |= {"mse": mse, "slow_distance": torch.dist(slow, theta)}
        tokens = token_count(examples + recalled)
        eval.end_step(run, loss=loss, tokens=tokens, grad_norm=grad_norm, lr=lr, **scores)

    results = monitor.restore_kept_weights()
    wrapper.merge_and_unload()
    eval.write_once(run.folder / "model", partial(encoder.save_model, model, tokenizer))
    eval.finish_with(run, results)
    corpus.report(run)


if __name__ == "__main__":
    eval.launch(main)
