"""The command-line flags for training on captions, and for fine-tuning on a benchmark."""

import argparse
from collections.abc import Sequence

from data_prep import bounded


def add_text_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("text").add_argument
    count, natural = bounded(int, 1), bounded(int, 0)
    add(
        "--captions",
        nargs="+",
        metavar="FILE",
        help="the files of image captions to train on, as JSON, a table or plain text (default: "
        "generated captions and generated general text)",
    )
    add(
        "--general",
        nargs="+",
        metavar="FILE",
        help="files of general text, such as Wikipedia or books. The loss on a held-out part "
        "measures forgetting, and some methods train on the rest (default: none if "
        "--captions is given)",
    )
    add(
        "--general-test",
        nargs="+",
        metavar="FILE",
        help="files to take the held-out general text from (default: hold out a part of --general)",
    )
    add("--max-captions", type=count, help="train on at most this many captions (default: all)")
    add(
        "--held-out",
        type=count,
        default=512,
        help="the number of captions, and of general texts, to keep out of training and measure "
        "the loss on; at most a tenth of the training files is taken",
    )
    add(
        "--max-tokens",
        type=bounded(int, 3),
        help="cut each caption or general text to this many tokens (default: cut nothing, and "
        "split a text that is too long for the model)",
    )
    add(
        "--encoding",
        metavar="NAME",
        help="the character encoding of the caption and general text files, such as cp1252 "
        "(default: UTF-8)",
    )
    add(
        "--data-seed",
        type=natural,
        default=0,
        help="the random seed that picks the held-out texts, their masks, and every sample of the "
        "data",
    )


def add_training_flags(parser: argparse.ArgumentParser, lr: float) -> None:
    add = parser.add_argument_group("training").add_argument
    count, natural = bounded(int, 1), bounded(int, 0)
    add("--epochs", type=count, help="the number of passes over the captions (default: 1)")
    add(
        "--steps",
        type=count,
        help="train for this many steps in place of --epochs, and save the weights that had the "
        "lowest loss on the held-out captions (default: use --epochs)",
    )
    add(
        "--eval-every",
        type=count,
        default=500,
        help="the number of steps between two measurements of the held-out losses, and of any "
        "tests such as --lama",
    )
    add(
        "--batch-size",
        type=count,
        default=32,
        help="the number of texts in a step, over all processes together",
    )
    add(
        "--lr",
        type=bounded(float, 0),
        default=lr,
        help="the peak learning rate of the Adam optimiser",
    )
    add(
        "--warmup",
        type=bounded(float, 0, 1),
        default=0.0,
        help="the fraction of the steps over which the learning rate rises from zero to --lr",
    )
    add(
        "--schedule",
        choices=["constant", "linear"],
        default="constant",
        help="whether the learning rate stays constant after the warm-up, or falls in a straight "
        "line to zero",
    )
    add(
        "--seed",
        type=natural,
        default=0,
        help="the random seed for the order of the texts, their masks and dropout",
    )


def add_benchmark_flags(parser: argparse.ArgumentParser, names: Sequence[str]) -> None:
    add = parser.add_argument_group("benchmark").add_argument
    count, natural = bounded(int, 1), bounded(int, 0)
    add(
        "--data",
        metavar="DIR",
        help="the benchmark's official folder, which holds a folder for each task (required)",
    )
    add(
        "--tasks",
        nargs="+",
        choices=names,
        metavar="TASK",
        help="the tasks to fine-tune on, out of %(choices)s (default: all whose folder is in "
        "--data)",
    )
    add(
        "--encoding",
        metavar="NAME",
        help="the character encoding of the files in --data, such as cp1252 (default: UTF-8)",
    )
    add(
        "--max-train",
        type=count,
        help="fine-tune on at most this many questions of each task (default: all)",
    )
    add(
        "--max-test",
        type=count,
        help="predict at most this many questions of each development and test set (default: all)",
    )
    add(
        "--max-tokens",
        type=bounded(int, 8),
        help="cut each input to this many tokens (default: 128; in SuperGLUE, 256 for BoolQ, CB "
        "and RTE, and 512 for MultiRC and ReCoRD)",
    )
    add(
        "--epochs",
        type=count,
        help="the number of passes over each task's training set (default: 3, but 10 for "
        "SuperGLUE's CB, COPA and WSC)",
    )
    add(
        "--batch-size",
        type=count,
        default=32,
        help="the number of examples in a step, over all processes together",
    )
    add(
        "--lr",
        type=bounded(float, 0),
        default=2e-5,
        help="the peak learning rate of the AdamW optimiser",
    )
    add(
        "--warmup",
        type=bounded(float, 0, 1),
        default=0.0,
        help="the fraction of the steps over which the learning rate rises from zero to --lr",
    )
    add(
        "--schedule",
        choices=["constant", "linear"],
        default="linear",
        help="whether the learning rate stays constant after the warm-up, or falls in a straight "
        "line to zero",
    )
    add(
        "--seed",
        type=natural,
        default=0,
        help="the random seed for the classifier's first weights, the order of the examples and "
        "dropout",
    )
    add(
        "--data-seed",
        type=natural,
        default=0,
        help="the random seed that picks the samples of --max-train and --max-test",
    )
