"""Turn caption files and general text into masked batches.

Reads COCO, Visual Genome and SBU JSON, Conceptual Captions TSV, JSON Lines and plain text. A corpus
stays in memory as one block of UTF-8, and a text is tokenised only when a step takes it.
"""

from __future__ import annotations

import argparse
import csv
import hashlib
import itertools
import math
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

import data_prep
import eval
from bert_forgetting import demo
from bert_forgetting.encoder import Tokenizer, Tokens
from data_prep import InputError, Seed, bounded, say

MASK_RATE = 0.15
_TEXT_FIELDS, _IMAGE_FIELDS = (
    ("caption", "phrase", "text"),
    ("image_id", "image", "image_url", "url"),
)
_Add = Callable[[str, object], None]  # takes a text, and its image or None


def add_flags(parser: argparse.ArgumentParser, lr: float = 5e-5) -> None:
    add = parser.add_argument_group("text").add_argument
    count, natural = bounded(int, 1), bounded(int, 0)
    add("--captions", nargs="+", metavar="FILE", help="(default: generated ones, and general text)")
    add("--general", nargs="+", metavar="FILE", help="general text, such as Wikipedia or books")
    add("--max-captions", type=count, help="how many to train on (default: all)")
    add(
        "--held-out", type=count, default=512, help="texts of each kind, or a tenth if that is less"
    )
    add("--max-tokens", type=bounded(int, 3), default=128, help="a longer text loses its end")
    add("--data-seed", type=natural, default=0, help="picks samples, hold-outs and their masks")
    add = parser.add_argument_group("training").add_argument
    add("--epochs", type=count, help="passes over the captions (default: 1)")
    add("--steps", type=count, help="instead: this many, keeping the best held-out caption loss")
    add("--eval-every", type=count, default=500, help="steps between held-out losses")
    add("--batch-size", type=count, default=32, help="texts a step, over all processes")
    add("--lr", type=bounded(float, 0), default=lr, help="Adam's peak learning rate")
    add("--warmup", type=bounded(float, 0, 1), default=0.0, help="share of the steps")
    add("--schedule", choices=["constant", "linear"], default="constant", help="after the warm-up")
    add("--seed", type=natural, default=0, help="picks batches, masks and dropout")
    eval.add_folder_flags(parser, checkpoint_every=500)


@dataclass
class Corpus:
    text: bytearray = field(default_factory=bytearray)  # every text, end to end
    ends: array[int] = field(default_factory=lambda: array("q", [0]))
    train: np.ndarray = field(default_factory=lambda: np.arange(0))  # numbers of texts
    held_out: np.ndarray = field(default_factory=lambda: np.arange(0))
    digest: str = ""

    def texts(self, numbers: Iterable[int]) -> list[str]:
        return [self.text[self.ends[n] : self.ends[n + 1]].decode() for n in numbers]


# Files to texts


def _lines(path: Path) -> Iterator[str]:
    """A file's lines. A large one is streamed, and must be UTF-8."""
    if not path.is_file() or path.stat().st_size < 2**25:
        yield from data_prep.read_text(path).split("\n")
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                yield line.decode().lstrip("\ufeff").rstrip("\r\n")
            except UnicodeDecodeError:
                raise InputError(
                    f"{path}, line {number}: not UTF-8; save the file as that"
                ) from None


def _read_json(path: Path, add: _Add) -> None:
    """Take every object with a text field, at any depth, and SBU's lists."""

    def take(pairs: list[tuple[str, Any]]) -> bool:
        """Handle an object as soon as it is parsed, so that no tree of them builds up."""
        row = {key.strip().lower(): value for key, value in pairs}
        image = next((row[name] for name in _IMAGE_FIELDS if name in row), None)
        texts = next((row[name] for name in (*_TEXT_FIELDS, "captions") if name in row), None)
        texts = texts if isinstance(texts, list) else [texts]
        images = row.get("image_urls") or [image] * len(texts)
        if not isinstance(images, list) or len(images) != len(texts):
            raise InputError(f"{path}: 'captions' and 'image_urls' differ in length; mend them")
        for text, its_image in zip(texts, images, strict=True):
            if isinstance(text, str):
                add(text, its_image)
            elif text is None and row.keys() & _TEXT_FIELDS:
                add("", None)  # a null text counts as left out
        return any(isinstance(text, str) for text in texts) or any(
            isinstance(v, list) for v in row.values()
        )

    def read(text: str, first_line: int) -> None:
        for place, row in data_prep.json_rows(path, text, first_line, object_pairs_hook=take):
            if isinstance(row, str):
                add(row, None)
            elif row is not True:
                raise InputError(f"{place}: no text; name its field {' or '.join(_TEXT_FIELDS)}")

    with path.open("rb") as file:
        is_a_row_a_line = all(re.fullmatch(rb"{.*}\s*", file.readline(2**20)) for _ in range(2))
    if is_a_row_a_line:
        for number, line in enumerate(_lines(path), 1):
            read(line, number)
    else:
        read(data_prep.read_text(path), 1)


def _read_table(path: Path, add: _Add) -> None:
    """A table whose header names a text field, or Conceptual Captions' bare caption and URL."""
    head = "\n".join(itertools.islice(_lines(path), 20)).lower()
    rows = [row for sign in ",;\t" for row in csv.reader(head.split("\n"), delimiter=sign)]
    for name in _TEXT_FIELDS:
        if any(name in map(str.strip, row) for row in rows):
            for _, row in data_prep.read_rows(path, [name], _IMAGE_FIELDS):
                add(row[name], next((row[key] for key in _IMAGE_FIELDS if key in row), None))
            return
    for number, line in enumerate(_lines(path), 1):
        if cells := [cell for cell in line.split("\t") if cell.strip()]:
            urls = [cell for cell in cells if re.match(r"\s*\w+://", cell)]
            if len(cells) != 2 or len(urls) != 1:
                fix = f"write a caption, a tab and a URL, or add a header with {_TEXT_FIELDS[0]!r}"
                raise InputError(f"{path}, line {number}: no caption with its image; {fix}")
            add(cells[1 - cells.index(urls[0])], urls[0].strip())


def _read_plain(path: Path, add: _Add) -> None:
    for line in _lines(path):
        if not re.fullmatch(r"\s*(= .* =\s*)?", line):  # WikiText's headings, then its marks
            add(re.sub(r" @([-,.])@ ", r"\1", line).replace("<unk>", ""), None)


def read_corpus(
    source: Iterable[Path | str], held_out: int, limit: int | None, seed: int
) -> Corpus:
    """A corpus of files (a `Path`) and texts (a `str`), split so that no image is on both sides."""
    corpus, images = Corpus(), bytearray()
    salt, last, skipped = str(seed).encode(), "", Counter[str]()

    def add(text: str, image: object) -> None:
        if not (text := " ".join(text.split())) or text.startswith("Category:"):
            skipped[last] += 1
        else:
            corpus.text += text.encode(errors="replace")
            corpus.ends.append(len(corpus.text))
            name = str(text if image is None else image).encode(errors="replace")
            images.extend(hashlib.blake2b(name, digest_size=8, key=salt).digest())

    readers = {".json": _read_json, ".jsonl": _read_json, ".tsv": _read_table, ".csv": _read_table}
    for item in source:
        if isinstance(item, str):
            add(item, None)
            continue
        before, last = len(images), str(item)
        if not item.is_file():
            raise InputError(f"{item} is no file; check the path")
        if item.suffix.lower() in (".gz", ".zip", ".tar", ".bz2", ".xz", ".parquet", ".xlsx"):
            raise InputError(f"{item} is no text file; unpack or export it first")
        readers.get(item.suffix.lower(), _read_plain)(item, add)
        if len(images) == before:
            raise InputError(f"{item} holds no text; give a file of captions or sentences")
        if skipped[last]:
            say(f"{item}: left out {skipped[last]} empty texts or Wikipedia category lines")
    # Each image has a random number, and those with the lowest are held out with all their texts.
    keys = np.frombuffer(images, dtype="<u8")
    count = max(min(held_out, len(keys) // 10), 1)
    is_held = keys <= np.partition(keys, count - 1)[count - 1]
    corpus.train, corpus.held_out = np.flatnonzero(~is_held), np.flatnonzero(is_held)
    if not len(corpus.train):
        raise InputError(f"{last}: too few images or texts to hold any out; add more")
    if limit:
        corpus.train = corpus.train[
            _generator((seed, "sample")).permutation(len(corpus.train))[:limit]
        ]
    digest = hashlib.sha256(corpus.text)
    for part in (corpus.ends.tobytes(), is_held.tobytes()):
        digest.update(part)
    corpus.digest = digest.hexdigest()
    return corpus


def read_corpora(args: argparse.Namespace, needs_general: bool = False) -> dict[str, Corpus]:
    """The "captions", and the "general" text if there is any."""
    if args.epochs and args.steps:
        raise InputError("--epochs and --steps are two modes of training; give one of them")
    sources: dict[str, Sequence[Path | str]] = {}
    if not args.captions:
        say("Text: generated (made-up captions and facts). Pass --captions FILE for your own.")
        sources = {"captions": demo.captions(), "general": demo.general_text()}
    for name in ("captions", "general"):
        if files := getattr(args, name):
            sources[name] = [Path(file) for file in files]
    if needs_general and "general" not in sources:
        raise InputError("this method needs general text; pass --general FILE, such as Wikipedia")
    corpora = {}
    for name, source in sources.items():
        limit = args.max_captions if name == "captions" else None
        corpora[name] = read = read_corpus(source, args.held_out, limit, args.data_seed)
        say(f"{name}: {len(read.train)} texts to train on, {len(read.held_out)} held out")
    return corpora


def open_run(args: argparse.Namespace, corpora: dict[str, Corpus]) -> eval.Run:
    digests = {f"--{name}": corpus.digest for name, corpus in corpora.items()}
    return eval.open_folder(args, digests)


# Which texts a step gets, and their masks


def _generator(seed: Seed) -> np.random.RandomState:
    return np.random.RandomState(np.frombuffer(hashlib.sha256(repr(seed).encode()).digest(), "<u4"))


@lru_cache(maxsize=4)
def _order(length: int, seed: Seed) -> np.ndarray:
    return _generator(seed).permutation(length)


def step_count(args: argparse.Namespace, captions: Corpus, per_step: int) -> int:
    return args.steps or (args.epochs or 1) * math.ceil(len(captions.train) / per_step)


def texts_at(corpus: Corpus, step: int, count: int, seed: Seed) -> list[str]:
    """A step's training texts. Each epoch is a new shuffle, whose last batch may be short."""
    epoch, batch = divmod(step, math.ceil(len(corpus.train) / count))
    order = _order(len(corpus.train), (*seed, epoch))
    return corpus.texts(corpus.train[order[batch * count : (batch + 1) * count]])


def masked(
    tokenizer: Tokenizer, max_tokens: int, texts: Sequence[str], seed: Seed, rate: float = MASK_RATE
) -> list[Tokens]:
    """BERT's masking: of the chosen tokens 80% become [MASK], 10% a random one, and 10% stay."""
    if not texts:
        return []
    options: dict[str, Any] = {"split_special_tokens": True, "return_special_tokens_mask": True}
    encoded = tokenizer(list(texts), truncation=True, max_length=max_tokens, **options)
    random, batch = _generator(seed), []
    for row, is_special in zip(encoded["input_ids"], encoded["special_tokens_mask"], strict=True):
        ids = np.array(row)
        chosen = np.flatnonzero((random.rand(len(ids)) < rate) & (np.array(is_special) == 0))
        targets, luck = ids[chosen], random.rand(len(chosen))
        others = np.where(luck < 0.9, random.randint(len(tokenizer), size=len(chosen)), targets)
        ids[chosen] = np.where(luck < 0.8, tokenizer.mask_token_id, others)
        batch.append(Tokens(ids.tolist(), (), chosen.tolist(), targets.tolist()))
    return batch


def held_out_sets(
    tokenizer: Tokenizer, args: argparse.Namespace, corpora: dict[str, Corpus]
) -> dict[str, list[Tokens]]:
    """The held-out texts, by their loss's name. Every method and seed meets the same masks."""
    return {
        f"{name}_loss": masked(
            tokenizer, args.max_tokens, c.texts(c.held_out), (args.data_seed, name)
        )
        for name, c in corpora.items()
    }


def report(run: eval.Run) -> None:
    """Print a finished training run's held-out losses, and where its model is."""
    eval.release(run)
    before, after = run.results["before"], run.results["after"]
    label = " (generated text)" * run.results["generated_data"]
    lines = [
        f"held-out {name}: {before[name]:.3f} before, {after[name]:.3f} after" for name in before
    ]
    kept = f"The model of step {run.results['kept_step']} is in {run.folder / 'model'}"
    eval.show("", run.results["method"] + label, *lines, kept)
