"""O-LoRA: give each task a new LoRA adapter, and keep it orthogonal to the frozen earlier ones.

LoRA adds B·A·x to a layer's output, where A and B are a pair of small matrices. The rows of A are
the input directions that the pair responds to. A penalty on the dot products between the new A's
rows and the earlier ones steers the new pair to inputs that the earlier pairs ignore. All pairs
stay active, so the model does not need to be told which task an example is from.

The paper is Wang et al. (2023), "Orthogonal Subspace Learning for Language Model Continual
Learning".

    torchrun baselines/olora.py  # a demo, on small generated tasks
    torchrun baselines/olora.py --model NAME --data DIR --tasks A B C --out RUN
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
from causal_lm import add_earlier, all_pairs, answer_loss, learning_rate, save_pairs
from data_prep import InputError, answer_count, batch_at, bounded, token_count


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    for shared in (data_prep, causal_lm, eval):
        shared.add_flags(parser)
    add = parser.add_argument_group("method").add_argument
    about = "weight λ of the penalty on the overlap between the new adapter and the earlier ones"
    add("--orthogonal-weight", type=bounded(float, 0), default=0.5, help=about)
    args = eval.parse_flags(parser, "olora", argv)
    if args.lora_rank == 0 or args.init_adapter:
        raise InputError("each task needs a new LoRA; leave out --lora-rank 0 and --init-adapter")
    return args


def main(argv: Sequence[str] | None = None) -> eval.Results:
    args = parse_flags(argv)
    tasks = data_prep.read_tasks(args)
    run = eval.open_run(args, tasks)
    if run.results:  # this run has already finished
        return eval.report(run)
    tokenizer = causal_lm.load_tokenizer(args)
    tasks = data_prep.tokenize(tasks, tokenizer, args)
    model = causal_lm.load_base_model(args, tasks)

    torch.manual_seed(args.seed)
    targets = causal_lm.lora_targets(model, args.lora_targets)
    lora = LoraConfig(r=args.lora_rank, lora_alpha=args.lora_alpha, **targets)
    model = causal_lm.make_trainable(model, lora)
    theta, grad = causal_lm.flatten_trainable(model.parameters())  # the weights as one vector
    state = {"theta": theta}  # a checkpoint saves these tensors and the optimiser
    layers = causal_lm.lora_layers(model)
    As = causal_lm.lora_matrices(model)
    state |= causal_lm.no_pairs(layers)  # the frozen A and B of earlier tasks: none yet
    for name, layer in layers.items():
        layer.register_forward_hook(partial(add_earlier, state, name))

    def cross_entropy(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        return answer_loss(model, batch)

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

        # The training loop. After an interruption, it starts at the last checkpoint.
        for step in eval.resume_task(run, t, task.name, steps, state, optimizer, validate):
            examples = batch_at(pool, step, args.batch_size, (args.seed, t))

            grad.zero_()
            loss = backward(cross_entropy, examples, answer_count(examples))

            dist.all_reduce(grad)  # sum the gradients of all processes

            # The penalty is the same on every process, so its gradient joins after the sum.
            overlap = theta.new_zeros(())
            for name, A in As.items():
                overlap = overlap + (state[f"{name}.lora_A.weight"] @ A.weight.T).abs().sum()
            (args.orthogonal_weight * overlap).backward()

            grad_norm = clip_grad_norm_(theta, 1.0)
            optimizer.param_groups[0]["lr"] = lr = learning_rate(args, step, steps)
            optimizer.step()

            tokens = token_count(examples)
            terms: eval.Terms = {"overlap": overlap}
            eval.end_step(run, loss=loss, tokens=tokens, grad_norm=grad_norm, lr=lr, **terms)

        pairs = all_pairs(layers, state)
        eval.save_learner(run, t + 1, task.name, partial(save_pairs, model, pairs, t + 1))
        eval.score_stage(run, t + 1, tasks, predict)

        state |= pairs  # freeze this task's pair, and start another
        torch.manual_seed(hash((args.seed, t)) % 2**63)
        theta.zero_()  # B starts at zero
        # A is random, as in PEFT. It is drawn on the CPU, so that every device gets the same one.
        for A in As.values():
            A.weight.data.copy_(torch.nn.Linear(A.in_features, A.out_features, False).weight.data)

    return eval.finish(run, tasks, [task.name for task in tasks])


if __name__ == "__main__":
    eval.launch(main)
