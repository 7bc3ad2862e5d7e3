"""Zero-shot inference: score the pretrained model on every task, with no training.

This shows what the model can do before any method changes it. The score matrix has one row, and the
average accuracy (Acc) is its mean. The training flags are accepted and ignored, so that one command
line works for every script. The I-LoRA paper calls this "ZSI".

    torchrun baselines/zero_shot.py  # a demo, on small generated tasks
    torchrun baselines/zero_shot.py --model NAME --data DIR --tasks A B C --out RUN
"""

import argparse
from collections.abc import Sequence

import causal_lm
import data_prep
import eval


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    for shared in (data_prep, causal_lm, eval):
        shared.add_flags(parser)
    args = eval.parse_flags(parser, "zero_shot", argv)
    args.skip_untrained = False  # no task is ever trained, so nothing would be scored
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

    predict = causal_lm.Learner(model).predictor(tokenizer, args)
    eval.begin(run)
    eval.score_stage(run, 0, tasks, predict)  # the scores before any training

    return eval.finish(run, tasks, [])


if __name__ == "__main__":
    eval.launch(main)
