"""I-LoRA for a masked language model: a fast LoRA learner, a slow one, and general text as memory.

The fast learner trains on captions mixed with general text. The slow learner is a moving average
of its weights. On general text, the fast learner's hidden states are pulled towards the slow's.
With --rehearsal-share 0 --gamma 0 --learner fast it is plain LoRA.

"Analyzing and Reducing Catastrophic Forgetting in Parameter Efficient Tuning" (2024), Algorithm 1,
as in ilora.py. The saved model has its LoRA merged into the weights.

    torchrun bert_forgetting/mlm_ilora.py
    torchrun bert_forgetting/mlm_ilora.py --captions FILE... --general FILE... --out RUN
"""

import argparse
import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model

import causal_lm
import data_prep
import eval
from bert_forgetting import corpus, encoder
from bert_forgetting.encoder import hidden_states, masked_loss, target_count
from causal_lm import learning_rate, micro_batches
from data_prep import bounded, token_count


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    encoder.add_flags(parser)
    corpus.add_flags(parser, lr=1e-3)
    add = parser.add_argument_group("method").add_argument
    add("--rehearsal-share", type=bounded(float, 0, 0.9), default=0.1, help="of each batch")
    add("--memory-batch-size", type=bounded(int, 1), help="for the MSE (default: batch size / 4)")
    add("--gamma", type=bounded(float, 0), default=1.0, help="weight of the MSE, Eq. 4")
    add("--beta", type=bounded(float, 0, 1), default=0.9, help="the slow learner's inertia, Eq. 3")
    add("--learner", choices=["slow", "fast"], default="slow", help="the one that is saved")
    add("--lora-rank", type=bounded(int, 1), default=8, help="rank r of the update B·A")
    add("--lora-alpha", type=bounded(int, 1), default=16, help="the update is scaled by alpha / r")
    return eval.resolve_flags(parser, "mlm_ilora", argv)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    corpora = corpus.read_corpora(args, needs_general=args.rehearsal_share + args.gamma > 0)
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
    targets = causal_lm.lora_targets(model)["target_modules"]
    lora = LoraConfig(r=args.lora_rank, lora_alpha=args.lora_alpha, target_modules=targets)
    wrapper = get_peft_model(model, lora)  # puts the LoRA layers into `model` itself
    theta, grad = causal_lm.flatten_trainable(model.parameters())
    state = {"theta": theta}  # with the optimiser, all that a checkpoint needs
    state["slow"] = slow = theta.clone()  # the paper's θ^l; theta is its θ^w
    recall_size = args.memory_batch_size or max(args.batch_size // 4, 1)
    learner = slow if args.learner == "slow" else theta  # the weights that are scored and saved
    if args.steps:
        state |= {
            "best": theta.clone(),
            "best_loss": torch.tensor(1e9),
            "best_step": torch.tensor(0),
        }
    general_count = min(math.ceil(args.rehearsal_share * args.batch_size), args.batch_size - 1)
    caption_count = args.batch_size - general_count
    steps = corpus.step_count(args, corpora["captions"], caption_count)
    optimizer = torch.optim.Adam([theta], fused=True)
    eval.begin(run)

    for step in eval.steps_left(run, "captions", steps, state, optimizer):
        grad.zero_()
        encoder.start_dropout(model, args.seed, step)
        texts = corpus.texts_at(corpora["captions"], step, caption_count, (args.seed,))
        if general_count:
            texts += corpus.texts_at(corpora["general"], step, general_count, (args.seed, "mix"))
        examples = mask(texts, (args.seed, step))
        loss = theta.new_zeros(())
        for batch in micro_batches(examples, args.micro_batch_tokens):
            share = masked_loss(model, batch) / target_count(examples)
            share.backward()
            loss += share.detach()
        terms: eval.Terms = {"loss": loss, "tokens": token_count(examples)}

        # Lines 8-12, Eq. 4: on general text, stay close to the slow learner's hidden states.
        if args.gamma:
            model.eval()  # dropout would set the two learners apart by itself
            texts = corpus.texts_at(corpora["general"], step, recall_size, (args.seed, "recall"))
            recalled = mask(texts, (), rate=0)
            mse = theta.new_zeros(())
            for batch in micro_batches(recalled, args.micro_batch_tokens):
                with torch.no_grad(), causal_lm.weights_swapped(theta, slow):
                    target = hidden_states(model, batch)
                drift = (hidden_states(model, batch) - target).square().mean(-1)
                share = drift.sum() / token_count(recalled)
                (args.gamma * share).backward()
                mse += share.detach()
            terms |= {"mse": mse, "tokens": token_count(examples + recalled)}

        dist.all_reduce(grad)
        terms["grad_norm"] = torch.nn.utils.clip_grad_norm_(theta, 1.0).item()
        terms["lr"] = optimizer.param_groups[0]["lr"] = learning_rate(args, step, steps)
        optimizer.step()

        # Line 14, Eq. 3: θ^l ← β·θ^l + (1 − β)·θ^w. Early on, β makes it a plain mean.
        slow.lerp_(theta, 1 - min(1 - 1 / (step + 1), args.beta))
        terms["slow_distance"] = torch.dist(slow, theta).item()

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
    wrapper.merge_and_unload()
    results = {"generated_data": not args.captions, "before": before, "after": held_out_losses()}
    eval.write_once(run.folder / "model", partial(encoder.save_model, model, tokenizer))
    eval.finish_with(run, results | {"kept_step": int(state.get("best_step", steps))})
    corpus.report(run)


if __name__ == "__main__":
    eval.launch(main)
