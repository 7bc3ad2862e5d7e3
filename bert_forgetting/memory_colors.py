"""Test whether BERT knows the usual colours of things, on the Memory Colors data set.

    python data_prep.py download memory_colors --out data/memory_colors
    torchrun bert_forgetting/memory_colors.py --data data/memory_colors --out RUN

The script asks for each object's colour in several wordings, called templates, with the colour
masked. The model's answer is the likeliest of eleven colour words, and the score is the percentage
of right answers. Captions state colours more often than other text does, so this measures what the
model gains from training on them.

The data is by Norlund, Hagström and Johansson.
"""

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, pstdev

import data_prep
import eval
from bert_forgetting.common import encoder, flags, probes, scoring
from data_prep import InputError
from ilora_core.cli import show, table_lines
from ilora_core.run.folder import open_folder, release


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    encoder.add_flags(parser)
    about = "the folder that holds memory_colors.jsonl and templates.txt (required)"
    parser.add_argument("--data", metavar="DIR", help=about)
    flags.add_probe_flags(parser)
    args = encoder.resolve_flags(parser, "memory_colors", argv)
    if not args.data:
        raise InputError("--data is missing: give the folder that holds memory_colors.jsonl")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    questions = probes.read_questions(Path(args.data))
    run = open_folder(vars(args), {"--data": scoring.digest_of(questions)})
    if not run.results:
        tokenizer = encoder.load_tokenizer(args, max_tokens=32)
        model = encoder.load_model(args)
        budget = args.micro_batch_tokens
        answers, is_right = probes.answer_colors(tokenizer, questions, model, budget)
        scores = dict(zip(questions, (100 * is_right.mean(1)).tolist(), strict=True))
        labels = Counter(color for rows in questions.values() for _, color in rows)
        results = {
            "mean": fmean(scores.values()),
            "deviation": pstdev(scores.values()),
            "majority": 100 * max(labels.values()) / labels.total(),
            "templates": scores,
            "answers": dict(Counter(answers.flatten().tolist()).most_common()),
        }
        scoring.finish_probe(run, probes.color_items(questions, is_right), results)
    release(run)
    mean = f"Memory Colors {run.results['mean']:.1f}"
    mean += f" (always answering the commonest colour scores {run.results['majority']:.1f})"
    rows = [[template, f"{score:.1f}"] for template, score in run.results["templates"].items()]
    show(*table_lines(rows), "", mean, f"Files in {run.folder}")


if __name__ == "__main__":
    eval.launch(main)
