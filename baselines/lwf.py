"""Learning without forgetting (LwF): learn the new task, but keep predicting much as before it.

The weights at the start of a task are the "teacher". On the new task's examples, a KL divergence
(a distance between predictions) pulls the model towards the teacher, which is called distillation.
No old example is kept. The first task's teacher is the pretrained model.

The paper is Li and Hoiem (2016), "Learning without Forgetting". They give each task its own output
layer. A language model has only one, so both losses pull on the same logits.

    torchrun baselines/lwf.py  # a demo, on small generated tasks
    torchrun baselines/lwf.py --model NAME --data DIR --tasks A B C --out RUN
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
from data_prep import answer_count, batch_at, bounded, token_count


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    for shared in (data_prep, causal_lm, eval):
        shared.add_flags(parser)
    add = parser.add_argument_group("method").add_argument
    about = "weight in the loss of the KL divergence from the teacher"
    add("--kl-weight", type=bounded(float, 0), default=1.0, help=about)
    about = "number that divides both models' logits in the KL; a higher one flattens them"
    add("--temperature", type=bounded(float, 0.01), default=2.0, help=about)
    return eval.parse_flags(parser, "lwf", argv)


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
    state["teacher"] = teacher = theta.clone()  # the weights at the start of the current task

    def cross_entropy(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        return answer_loss(model, batch)

    def distillation(batch: Sequence[data_prep.Example]) -> torch.Tensor:
        with torch.no_grad(), weights_swapped(theta, teacher):
            target = answer_logits(model, batch)
        return causal_lm.kl_divergence(target, answer_logits(model, batch), args.temperature)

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
            kl = backward(distillation, examples, answer_count(examples), weight=args.kl_weight)

            dist.all_reduce(grad)  # sum the gradients of all processes
            grad_norm = clip_grad_norm_(theta, 1.0)
            optimizer.param_groups[0]["lr"] = lr = learning_rate(args, step, steps)
            optimizer.step()

            tokens = 2 * token_count(examples)
            eval.end_step(run, loss=loss, tokens=tokens, grad_norm=grad_norm, lr=lr, kl=kl)

        eval.save_learner(run, t + 1, task.name, partial(causal_lm.save_adapter, model))
        eval.score_stage(run, t + 1, tasks, predict)
        teacher.copy_(theta)

    return eval.finish(run, tasks, [task.name for task in tasks])


if __name__ == "__main__":
    eval.launch(main)
