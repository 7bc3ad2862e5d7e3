"""BLiMP: does a masked language model prefer a grammatical sentence to its ungrammatical twin?

The sentence of higher pseudo-log-likelihood wins: each token is masked in turn, and its
log-probability is summed. The score is the mean over the paradigms, of which BLiMP has 67.

Warstadt et al. (2020), "BLiMP: The Benchmark of Linguistic Minimal Pairs for English".

    torchrun bert_forgetting/blimp.py --data DIR --out RUN
    torchrun bert_forgetting/blimp.py --model MLM_RUN --data DIR --max-test 100 --out RUN
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import data_prep
import eval
from bert_forgetting.common import encoder, probes, scoring
from data_prep import InputError, bounded
from ilora_core.cli import show, table_lines
from ilora_core.run.folder import open_folder, release


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    encoder.add_flags(parser)
    add = parser.add_argument
    add("--data", metavar="DIR", help="with a .jsonl file for each paradigm")
    add("--max-test", type=bounded(int, 1), help="pairs per paradigm (default: all)")
    add("--data-seed", type=bounded(int, 0), default=0, help="picks that sample")
    add("--out", metavar="DIR", help="the run folder (default: one under runs/)")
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
