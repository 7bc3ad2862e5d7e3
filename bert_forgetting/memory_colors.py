"""Memory Colors: does a masked language model know what colour things usually are?

Each object goes into each template, and the answer is the likeliest of eleven colour words at the
mask. Text seldom states such facts and captions do, so this measures what caption training teaches.

Norlund, Hagström and Johansson's data: a folder with memory_colors.jsonl and templates.txt.

    torchrun bert_forgetting/memory_colors.py --data DIR --out RUN
    torchrun bert_forgetting/memory_colors.py --model MLM_RUN --data DIR --out RUN
"""

import argparse
import hashlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, pstdev

import torch

import data_prep
import eval
from bert_forgetting import encoder
from causal_lm import micro_batches
from data_prep import InputError

COLORS = [
    "black",
    "blue",
    "brown",
    "green",
    "grey",
    "orange",
    "pink",
    "purple",
    "red",
    "white",
    "yellow",
]


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    encoder.add_flags(parser)
    parser.add_argument("--data", metavar="DIR", help="with memory_colors.jsonl and templates.txt")
    parser.add_argument("--out", metavar="DIR", help="the run folder (default: one under runs/)")
    args = eval.resolve_flags(parser, "memory_colors", argv)
    if not args.data:
        raise InputError("--data is missing: give the folder that holds memory_colors.jsonl")
    return args


def read_questions(folder: Path) -> dict[str, list[tuple[str, str]]]:
    """For each template, every object's sentence and colour."""
    objects, path = [], folder / "memory_colors.jsonl"
    for place, row in data_prep.read_rows(path, ["item", "label"], ["descriptor"]):
        if (color := row["label"].strip().lower().replace("gray", "grey")) not in COLORS:
            raise InputError(f"{place}: {row['label']!r} is no colour; use {', '.join(COLORS)}")
        objects.append((row.get("descriptor", ""), row["item"], color))
    questions: dict[str, list[tuple[str, str]]] = {}
    for n, line in enumerate(data_prep.read_text(folder / "templates.txt").split("\n"), 1):
        if not (template := line.strip()):
            continue
        if template.count("[MASK]") != 1 or "[ITEM]" not in template:
            raise InputError(f"{folder / 'templates.txt'}, line {n}: put in [ITEM] and one [MASK]")
        questions[template] = [
            (
                " ".join(template.replace("[DESCRIPTOR]", word).replace("[ITEM]", item).split()),
                color,
            )
            for word, item, color in objects
        ]
    if not objects or not questions:
        raise InputError(f"{folder} has no objects or no templates; use the published files")
    return questions


def color_tokens(tokenizer: encoder.Tokenizer) -> list[int]:
    pieces = [tokenizer.encode(f" {color}", add_special_tokens=False) for color in COLORS]
    for color, ids in zip(COLORS, pieces, strict=True):
        if len(ids) != 1 or ids[0] == tokenizer.unk_token_id:
            raise InputError(f"{color!r} is not one token of this --model; choose one where it is")
    return [ids[0] for ids in pieces]


def encode(tokenizer: encoder.Tokenizer, sentence: str) -> encoder.Tokens:
    """Here, unlike in a corpus, [MASK] and [SEP] are control tokens."""
    text = sentence.replace("[MASK]", tokenizer.mask_token).replace("[SEP]", tokenizer.sep_token)
    ids = tokenizer(text, split_special_tokens=False)["input_ids"]
    return encoder.Tokens(ids, positions=[ids.index(tokenizer.mask_token_id)])


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    questions = read_questions(Path(args.data))
    run = eval.open_folder(args, {"--data": hashlib.sha256(repr(questions).encode()).hexdigest()})
    if not run.results:
        tokenizer = encoder.load_tokenizer(args, max_tokens=32)
        colors, model = color_tokens(tokenizer), encoder.load_model(args)
        eval.write_json(run.folder / "config.json", run.config)
        scores, answers = {}, Counter[str]()
        for template, rows in eval.progress("templates", len(questions), questions.items()):
            inputs = [encode(tokenizer, sentence) for sentence, _ in rows]
            place = {id(tokens): i for i, tokens in enumerate(inputs)}
            found = []
            for batch in micro_batches(inputs, args.micro_batch_tokens):
                best = encoder.masked_logits(model, batch)[:, colors].argmax(-1).tolist()
                found += [(place[id(t)], COLORS[i]) for t, i in zip(batch, best, strict=True)]
            predicted = dict(pair for part in eval.gather(found) for pair in part)
            scores[template] = 100 * fmean(
                predicted[i] == color for i, (_, color) in enumerate(rows)
            )
            answers.update(predicted.values())
        labels = Counter(color for _, color in rows)
        summary = {"mean": fmean(scores.values()), "deviation": pstdev(scores.values())}
        summary["majority"] = 100 * max(labels.values()) / len(rows)
        eval.finish_with(
            run, summary | {"templates": scores, "answers": dict(answers.most_common())}
        )
    eval.release(run)
    eval.show(
        *(f"{score:5.1f}  {template}" for template, score in run.results["templates"].items()),
        f"\nMemory Colors {run.results['mean']:.1f} (majority {run.results['majority']:.1f})",
        f"Files in {run.folder}",
    )


if __name__ == "__main__":
    eval.launch(main)
