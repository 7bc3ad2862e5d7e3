"""Test BERT's knowledge of facts on LAMA, with sentences such as "Dante was born in [MASK]".

    torchrun bert_forgetting/lama.py --data lama --max-test 100 --out RUN

The model's answer is the word that it finds likeliest at the mask, out of a list of words that
comes with LAMA. The facts are those of LAMA's T-REx part, and are grouped by relation, such as
"place of birth". The score is the percentage of right answers, as a mean over the relations.

The data is from Petroni et al. (2019), "Language Models as Knowledge Bases?".
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import data_prep
import eval
from bert_forgetting.common import encoder, flags, probes, scoring
from data_prep import InputError
from ilora_core.cli import show, table_lines
from ilora_core.run.folder import open_folder, release


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    encoder.add_flags(parser)
    add = parser.add_argument
    about = (
        "LAMA's folder, with relations.jsonl, the facts and the list of words, as `data_prep.py "
        "download lama` makes it (required)"
    )
    add("--data", metavar="DIR", help=about)
    about = (
        "let the model choose only among the answers that occur in a fact's relation, such as "
        "places of birth. If a lost score comes back, the model had only come to prefer other "
        "kinds of word"
    )
    add("--own-answers", action="store_true", help=about)
    flags.add_probe_flags(parser, "facts of each relation")
    args = encoder.resolve_flags(parser, "lama", argv)
    if not args.data:
        raise InputError("--data is missing: give the folder from `data_prep.py download lama`")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    relations, words = probes.read_lama(Path(args.data), encoder.load_tokenizer(args))
    run = open_folder(vars(args), {"--data": scoring.digest_of((relations, words))})
    if not run.results:
        choices = probes.own_answers(relations)  # of all the facts, and not only of the sample
        if not args.own_answers:
            choices = dict.fromkeys(choices, words)
        relations = probes.sampled(relations, args.max_test, args.data_seed)
        model = encoder.load_model(args)
        items = probes.score_lama(relations, choices, model, args.micro_batch_tokens)
        scores, categories = probes.breakdown(relations, items)
        results = {"facts": len(items.values), "categories": categories, "relations": scores}
        candidates = round(fmean(map(len, choices.values())))
        scoring.finish_probe(run, items, results | {"candidates": candidates})
    release(run)
    mean = f"LAMA {run.results['mean']:.1f} ± {run.results['interval']:.1f}"
    mean += f" on {run.results['facts']:,} facts, among {run.results['candidates']:,} words"
    mean += " for the average relation" if args.own_answers else ""
    rows = [[category, f"{score:.1f}"] for category, score in run.results["categories"].items()]
    show(*table_lines(rows), "", mean, f"Files in {run.folder}")


if __name__ == "__main__":
    eval.launch(main)
