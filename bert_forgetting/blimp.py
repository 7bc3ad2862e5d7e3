"""Test BERT's grammar on BLiMP: does it prefer a correct sentence to a nearly equal wrong one?

    torchrun bert_forgetting/blimp.py --data blimp --max-test 100 --out RUN

To rate a sentence, the script masks each token in turn and adds up the log-probabilities that the
model gives to those tokens. The sum is called the pseudo-log-likelihood. BLiMP's pairs of sentences
come in 67 groups, called paradigms, and each group tests one rule of grammar. The score is the
percentage of pairs where the correct sentence rates higher, as a mean over the paradigms.

The data is from Warstadt et al. (2020), "BLiMP: The Benchmark of Linguistic Minimal Pairs for
English".
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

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
        "BLiMP's folder, with a .jsonl file for each paradigm, as `data_prep.py download blimp` "
        "makes it (required)"
    )
    add("--data", metavar="DIR", help=about)
    flags.add_probe_flags(parser, "pairs of each paradigm")
    args = encoder.resolve_flags(parser, "blimp", argv)
    if not args.data:
        raise InputError("--data is missing: give the folder from `data_prep.py download blimp`")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    paradigms = probes.read_blimp(Path(args.data))
    run = open_folder(vars(args), {"--data": scoring.digest_of(paradigms)})
    if not run.results:
        paradigms = probes.sampled(paradigms, args.max_test, args.data_seed)
        tokenizer = encoder.load_tokenizer(args)
        model = encoder.load_model(args)
        items = probes.score_blimp(tokenizer, paradigms, model, args.micro_batch_tokens)
        scores, categories = probes.breakdown(paradigms, items)
        results = {"pairs": len(items.values), "categories": categories, "paradigms": scores}
        scoring.finish_probe(run, items, results)
    release(run)
    mean = f"BLiMP {run.results['mean']:.1f} ± {run.results['interval']:.1f}"
    mean += f" on {run.results['pairs']:,} pairs (chance 50.0)"
    rows = [[category, f"{score:.1f}"] for category, score in run.results["categories"].items()]
    show(*table_lines(rows), "", mean, f"Files in {run.folder}")


if __name__ == "__main__":
    eval.launch(main)
