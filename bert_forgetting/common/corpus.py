"""Read captions and general text, hold some of each out, and make each step's masked batch.

Held-out texts are never trained on, and serve to measure the loss. To save memory, a corpus is kept
as one block of UTF-8, and a text is tokenised only when a step needs it.
"""

from __future__ import annotations

import argparse
import hashlib
import math
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

import eval
from bert_forgetting.common import demo, flags
from bert_forgetting.common.encoder import Tokenizer, Tokens
from bert_forgetting.common.text_files import read_texts
from data_prep import InputError, Seed, draw, say
from ilora_core.cli import Flags, choose, show
from ilora_core.run.config import read_config
from ilora_core.run.folder import Run, open_folder, release
from ilora_core.run.migration import corpus_as_held_out

MASK_RATE = 0.15
LEARNING_RATE = 2e-5  # at the thesis's 5e-5, BERT forgets many facts even on Wikipedia
MAX_CHARACTERS = {"captions": 100_000, "general": 2_000_000}  # the longest text allowed
CUT_SAMPLE = 5000  # this many texts are tokenised to estimate what --max-tokens cuts off
# A text may have one <unk> in this many characters. WikiText-2 has one in about 100.
CHARACTERS_PER_UNK = 10_000
ReadFile = Callable[[Path, Callable[[str, object], None]], None]


def add_flags(parser: argparse.ArgumentParser, lr: float = LEARNING_RATE) -> None:
    flags.add_text_flags(parser)
    flags.add_training_flags(parser, lr)
    eval.add_folder_flags(parser, checkpoint_every=500)


@dataclass
class Corpus:
    text: bytearray = field(default_factory=bytearray)  # every text, end to end
    ends: array[int] = field(default_factory=lambda: array("q", [0]))
    train: np.ndarray = field(default_factory=lambda: np.arange(0))  # indices of texts
    held_out: np.ndarray = field(default_factory=lambda: np.arange(0))
    digest: str = ""
    split_long: Callable[[list[str]], list[str]] = list  # see `fit_to_model`

    def texts(self, numbers: Iterable[int]) -> list[str]:
        return [self.text[self.ends[n] : self.ends[n + 1]].decode() for n in numbers]


# Reading files into corpora


def read_corpus(
    source: Sequence[Path | str],
    held_out: int,
    limit: int | None,
    seed: int,
    test_source: Sequence[Path] = (),
    read_file: ReadFile = read_texts,
    max_characters: float = math.inf,
) -> Corpus:
    """Read files (each a `Path`) and texts (each a `str`), and hold some of the texts out.

    All the captions of one image go to the same side, since they are nearly copies of each other.
    """
    corpus, images = Corpus(), bytearray()
    salt, counts = str(seed).encode(), Counter[str]()

    def add(text: str, image: object, file: Path | None = None) -> None:
        if len(text) > max_characters:
            cause = f"the text {text[:40]!r}... has over {max_characters:,} characters"
            raise InputError(f"{file}: {cause}; split it into shorter ones")
        text = " ".join(text.split())
        if not text or text.startswith("Category:"):
            counts["left out"] += 1
            return
        corpus.text += text.encode(errors="replace")
        corpus.ends.append(len(corpus.text))
        name = str(text if image is None else image).encode(errors="replace")
        images.extend(hashlib.blake2b(name, digest_size=8, key=salt).digest())

    def add_all(items: Sequence[Path | str]) -> int:
        for item in items:
            if isinstance(item, str):
                add(item, None)
                continue
            before, counts["left out"] = len(images), 0
            read_file(item, partial(add, file=item))
            if len(images) == before:
                raise InputError(f"{item} holds no text; give a file of captions or sentences")
            if counts["left out"]:
                say(f"{item}: left out {counts['left out']} empty texts or Wikipedia categories")
        return len(corpus.ends) - 1

    trainable, total = add_all(source), add_all(test_source)
    # Each image has a random number, and those with the lowest are held out with all their texts.
    keys = np.frombuffer(images, dtype="<u8")
    is_candidate = np.arange(total) >= (trainable if test_source else 0)
    count = min(held_out, total - trainable) if test_source else max(min(held_out, total // 10), 1)
    is_held = is_candidate & (keys <= np.partition(keys[is_candidate], count - 1)[count - 1])
    corpus.held_out = np.flatnonzero(is_held)
    corpus.train = np.flatnonzero(~np.isin(keys[:trainable], keys[is_held]))
    if not len(corpus.train):
        name = source[-1] if isinstance(source[-1], Path) else "the corpus"
        raise InputError(f"{name}: too few images or texts to hold any out; add more")
    if limit:
        order = _generator((seed, "sample")).permutation(len(corpus.train))
        corpus.train = corpus.train[order[:limit]]
    digest = hashlib.sha256(corpus.text)
    for part in (corpus.ends.tobytes(), is_held.tobytes()):
        digest.update(part)
    corpus.digest = digest.hexdigest()
    return corpus


def read_corpora(args: argparse.Namespace, needs_general: bool = False) -> dict[str, Corpus]:
    """Read the corpus "captions", and the corpus "general" if there is any general text."""
    if args.epochs and args.steps:
        raise InputError("--epochs and --steps are two modes of training; give one of them")
    sources: dict[str, Sequence[Path | str]] = {}
    if not args.captions:
        say("Text: generated (made-up captions and facts). Pass --captions FILE for your own.")
        sources = {"captions": demo.captions(), "general": demo.general_text()}
    for name in ("captions", "general"):
        if files := getattr(args, name):
            sources[name] = [Path(file) for file in files]
    general_test = [Path(file) for file in args.general_test or []]
    if "general" not in sources and (needs_general or general_test):
        who = "this method" if needs_general else "--general-test"
        raise InputError(f"{who} needs general text; pass --general FILE, such as Wikipedia")
    corpora, read_file = {}, partial(read_texts, encoding=args.encoding or "utf-8")
    stored = _stored_config(Path(args.out)) if args.out else {}
    for name, source in sources.items():
        test_source = general_test if name == "general" else []
        limit = args.max_captions if name == "captions" else None
        read = partial(read_corpus, source, args.held_out, limit, args.data_seed, test_source)
        corpus = read(read_file, MAX_CHARACTERS[name])
        corpora[name] = corpus = corpus_as_held_out(
            corpus, name, stored, vars(args), read, read_file
        )
        if name == "general" and corpus.digest != stored.get("digests", {}).get("--general"):
            _require_whole_words(corpus, [*(args.general or []), *(args.general_test or [])])
        say(f"{name}: {len(corpus.train)} texts to train on, {len(corpus.held_out)} held out")
    return corpora


def _stored_config(out: Path) -> Flags:
    """Read a run's config.json. A study's stage that has not begun gets the study's digests."""
    stored, is_stage = read_config(out), out.match("*/seed-*/train")
    if is_stage and not stored and (study := read_config(out.parents[2])):
        return {"digests": study["digests"], "versions": {}}
    return stored


def _require_whole_words(general: Corpus, files: Sequence[str]) -> None:
    """Refuse text whose rare words are cut out. Facts are mostly rare words, such as names."""
    marks = general.text.count(b"<unk>")
    if marks > len(general.text) / CHARACTERS_PER_UNK:
        cause = f"{marks:,} rare words are replaced by <unk>, so this is not text as BERT knows it"
        fix = "use the raw version, such as wiki.train.raw from `data_prep.py download wikitext`"
        raise InputError(f"{', '.join(files)}: {cause}; {fix}")


def open_run(args: argparse.Namespace, corpora: dict[str, Corpus]) -> Run:
    digests = {f"--{name}": corpus.digest for name, corpus in corpora.items()}
    return open_folder(vars(args), digests)


# Texts that are too long


def fit_to_model(
    tokenizer: Tokenizer, args: argparse.Namespace, corpora: dict[str, Corpus]
) -> None:
    """Arrange for long texts to be split to fit the model, or say how many --max-tokens cuts."""
    choose(vars(args), max_tokens=tokenizer.model_max_length)
    for name, corpus in corpora.items():
        if "max_tokens" in args.chosen:
            corpus.split_long = partial(split_to_fit, tokenizer, args.max_tokens)
            continue
        numbers = np.concatenate([corpus.train, corpus.held_out])
        sample = corpus.texts(numbers[draw(range(len(numbers)), CUT_SAMPLE, ("cuts",))])
        say_cuts(tokenizer, name, [(text,) for text in sample], len(numbers), args.max_tokens)


def split_to_fit(tokenizer: Tokenizer, limit: int, texts: list[str]) -> list[str]:
    """Halve each text that has over `limit` tokens, again and again, until its pieces fit."""
    pieces = []
    for text in texts:
        # A token takes at least a byte, so most texts need no tokenising here.
        if len(text.encode()) + 4 <= limit or len(text) < 2 or _length(tokenizer, text) <= limit:
            pieces.append(text)
            continue
        # Cut in the middle half: after a sentence if there is one, or else after a word.
        low, high = len(text) // 4, 3 * len(text) // 4
        sentences = [end.end() for end in re.compile(r"[.!?] |[。！？]").finditer(text, low, high)]
        words = [end.end() for end in re.compile(" ").finditer(text, low, high)]
        ends = sentences or words or [len(text) // 2]
        cut = ends[len(ends) // 2]
        pieces += split_to_fit(tokenizer, limit, [text[:cut].rstrip(), text[cut:].lstrip()])
    return pieces


def _length(tokenizer: Tokenizer, *texts: str) -> int:
    return len(tokenizer(*texts, split_special_tokens=True, verbose=False)["input_ids"])


def say_cuts(
    tokenizer: Tokenizer, name: str, sample: Sequence[Sequence[str]], total: int, limit: int
) -> None:
    """Say how many of `total` inputs are cut, judging by a sample. An input is a text or a pair."""
    lengths = [_length(tokenizer, *texts) for texts in sample]
    if lost := [length - limit for length in lengths if length > limit]:
        about = "about " if len(sample) < total else ""
        count, share = round(len(lost) * total / len(sample)), sum(lost) / sum(lengths)
        cut = f"{about}{count} of {total} texts are cut to {limit} tokens (--max-tokens)"
        say(f"{name}: {cut}, which drops {about}{share:.1%} of all tokens")


# Which texts a step gets, and their masks


def _generator(seed: Seed) -> np.random.RandomState:
    return np.random.RandomState(np.frombuffer(hashlib.sha256(repr(seed).encode()).digest(), "<u4"))


@lru_cache(maxsize=4)
def _order(length: int, seed: Seed) -> np.ndarray:
    return _generator(seed).permutation(length)


def step_count(args: argparse.Namespace, captions: Corpus, per_step: int) -> int:
    return args.steps or (args.epochs or 1) * math.ceil(len(captions.train) / per_step)


def texts_at(corpus: Corpus, step: int, count: int, seed: Seed) -> list[str]:
    """Return a step's training texts. Each epoch is a new shuffle; its last batch may be short."""
    epoch, batch = divmod(step, math.ceil(len(corpus.train) / count))
    order = _order(len(corpus.train), (*seed, epoch))
    numbers = corpus.train[order[batch * count : (batch + 1) * count]]
    return corpus.split_long(corpus.texts(numbers))


def masked(
    tokenizer: Tokenizer,
    max_tokens: int | None,
    texts: Sequence[str],
    seed: Seed,
    rate: float = MASK_RATE,
) -> list[Tokens]:
    """Tokenise the texts, and choose the share `rate` of their tokens for the model to predict.

    As in BERT's pretraining, 80% of the chosen tokens become [MASK], 10% become a random token, and
    10% stay as they are.
    """
    if not texts:
        return []
    encoded = tokenizer(
        list(texts),
        truncation=True,
        max_length=max_tokens,
        split_special_tokens=True,
        return_special_tokens_mask=True,
    )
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
    """Mask the held-out texts of each corpus. Every method and seed gets the same masks."""
    sets = {}
    for name, corpus in corpora.items():
        texts = corpus.split_long(corpus.texts(corpus.held_out))
        sets[f"{name}_loss"] = masked(tokenizer, args.max_tokens, texts, (args.data_seed, name))
    return sets


def report(run: Run) -> None:
    """Print a finished training run's held-out losses, and where its model is."""
    release(run)
    before, after = run.results["before"], run.results["after"]
    label = " (generated text)" if run.results["generated_data"] else ""
    lines = [
        f"held-out {name}: {before[name]:.3f} before, {after[name]:.3f} after" for name in before
    ]
    kept = f"The model of step {run.results['kept_step']} is in {run.folder / 'model'}"
    show("", run.results["method"] + label, *lines, kept)
