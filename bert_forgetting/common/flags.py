"""The command-line flags for training on captions, and for fine-tuning on a benchmark."""

import argparse
from collections.abc import Sequence

from data_prep import bounded

# After fewer steps, a score is mostly luck: Zhang et al. (2021), "Revisiting Few-sample BERT
# Fine-tuning".
MIN_STEPS = 400
MIN_STEPS_HELP = (
    "fine-tune a small task for more epochs, until it has had this many steps. It has no effect if "
    "you set the number of epochs, and 0 gives the thesis's setting"
)


def add_text_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("text").add_argument
    count, natural = bounded(int, 1), bounded(int, 0)
    about = (
        "the files of image captions to train on, as JSON, a table or plain text (default: "
        "generated captions and generated general text)"
    )
    add("--captions", nargs="+", metavar="FILE", help=about)
    about = (
        "files of general text, such as Wikipedia or books. The loss on a held-out part measures "
        "forgetting, and some methods train on the rest (default: none if --captions is given)"
    )
    add("--general", nargs="+", metavar="FILE", help=about)
    about = "files to take the held-out general text from (default: hold out a part of --general)"
    add("--general-test", nargs="+", metavar="FILE", help=about)
    add("--max-captions", type=count, help="train on at most this many captions (default: all)")
    about = (
        "the number of captions, and of general texts, to keep out of training and measure the "
        "loss on; at most a tenth of the training files is taken"
    )
    add("--held-out", type=count, default=512, help=about)
    about = (
        "cut each caption or general text to this many tokens (default: cut nothing, and split a "
        "text that is too long for the model)"
    )
    add("--max-tokens", type=bounded(int, 3), help=about)
    about = (
        "the character encoding of the caption and general text files, such as cp1252 (default: "
        "UTF-8)"
    )
    add("--encoding", metavar="NAME", help=about)
    about = (
        "the random seed that picks the held-out texts, their masks, and every sample of the data"
    )
    add("--data-seed", type=natural, default=0, help=about)


def add_training_flags(parser: argparse.ArgumentParser, lr: float) -> None:
    add = parser.add_argument_group("training").add_argument
    count, natural = bounded(int, 1), bounded(int, 0)
    add("--epochs", type=count, help="the number of passes over the captions (default: 1)")
    about = (
        "train for this many steps in place of --epochs, and save the weights that had the lowest "
        "loss on the held-out captions (default: use --epochs)"
    )
    add("--steps", type=count, help=about)
    about = (
        "the number of steps between two measurements of the held-out losses, and of any tests "
        "such as --lama"
    )
    add("--eval-every", type=count, default=50, help=about)
    about = (
        "the number of texts in a step, over all processes together. Small batches make BERT "
        "forget facts, whatever the text (default: 256, but 32 for generated captions)"
    )
    add("--batch-size", type=count, help=about)
    about = "the peak learning rate of the Adam optimiser"
    add("--lr", type=bounded(float, 0), default=lr, help=about)
    about = "the fraction of the steps over which the learning rate rises from zero to --lr"
    add("--warmup", type=bounded(float, 0, 1), default=0.0, help=about)
    about = (
        "whether the learning rate stays constant after the warm-up, or falls in a straight line "
        "to zero"
    )
    add("--schedule", choices=["constant", "linear"], default="constant", help=about)
    about = "the random seed for the order of the texts, their masks and dropout"
    add("--seed", type=natural, default=0, help=about)


def add_benchmark_flags(parser: argparse.ArgumentParser, names: Sequence[str]) -> None:
    add = parser.add_argument_group("benchmark").add_argument
    count, natural = bounded(int, 1), bounded(int, 0)
    about = "the benchmark's official folder, which holds a folder for each task (required)"
    add("--data", metavar="DIR", help=about)
    about = "the tasks to fine-tune on, out of %(choices)s (default: all whose folder is in --data)"
    add("--tasks", nargs="+", choices=names, metavar="TASK", help=about)
    about = "the character encoding of the files in --data, such as cp1252 (default: UTF-8)"
    add("--encoding", metavar="NAME", help=about)
    about = "fine-tune on at most this many questions of each task (default: all)"
    add("--max-train", type=count, help=about)
    about = "predict at most this many questions of each development and test set (default: all)"
    add("--max-test", type=count, help=about)
    about = (
        "cut each input to this many tokens (default: 128; in SuperGLUE, 256 for BoolQ, CB and "
        "RTE, and 512 for MultiRC and ReCoRD)"
    )
    add("--max-tokens", type=bounded(int, 8), help=about)
    about = (
        "the number of passes over each task's training set (default: 3, but 10 for SuperGLUE's "
        "CB, COPA and WSC, and more where --min-steps needs them)"
    )
    add("--epochs", type=count, help=about)
    add("--min-steps", type=natural, default=MIN_STEPS, help=MIN_STEPS_HELP)
    about = "the number of examples in a step, over all processes together"
    add("--batch-size", type=count, default=32, help=about)
    about = "the peak learning rate of the AdamW optimiser"
    add("--lr", type=bounded(float, 0), default=2e-5, help=about)
    about = "the fraction of the steps over which the learning rate rises from zero to --lr"
    add("--warmup", type=bounded(float, 0, 1), default=0.0, help=about)
    about = (
        "whether the learning rate stays constant after the warm-up, or falls in a straight line "
        "to zero"
    )
    add("--schedule", choices=["constant", "linear"], default="linear", help=about)
    about = (
        "the random seed for the classifier's first weights, the order of the examples and dropout"
    )
    add("--seed", type=natural, default=0, help=about)
    about = "the random seed that picks the samples of --max-train and --max-test"
    add("--data-seed", type=natural, default=0, help=about)


def add_probe_flags(parser: argparse.ArgumentParser, items: str = "") -> None:
    """Add --out, and for a test that can be sampled, --max-test of these `items`."""
    add = parser.add_argument
    if items:
        about = f"score at most this many {items} (default: all)"
        add("--max-test", type=bounded(int, 1), help=about)
        about = "the random seed that picks the sample of --max-test"
        add("--data-seed", type=bounded(int, 0), default=0, help=about)
    about = "the folder to write the results to (default: a new one under runs/)"
    add("--out", metavar="DIR", help=about)
