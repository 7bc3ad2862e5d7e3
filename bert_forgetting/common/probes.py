"""Read and score the probes, which are tests of a model that need no fine-tuning.

BLiMP tests grammar, LAMA facts, and Memory Colors the usual colours of things. The commands of
those names score a saved model, and the training scripts score a sample during training.
"""

import argparse
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Generic, TypeVar

import numpy as np

import data_prep
import eval
from bert_forgetting.common.encoder import Model, Tokenizer, Tokens
from bert_forgetting.common.scoring import Items, Measure, best_words, digest_of, text_losses
from bert_forgetting.common.text_files import stored_as
from data_prep import InputError, bounded, draw, say

_Row = TypeVar("_Row")
Questions = dict[str, list[tuple[str, str]]]  # by template, every object's sentence and colour
COLORS = ["black", "blue", "brown", "green", "grey", "orange"]
COLORS += ["pink", "purple", "red", "white", "yellow"]


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("probes (tests during training)").add_argument
    about = (
        "the folder of the Memory Colors data, to test whether the model knows the usual colours "
        "of things (default: skip this test)"
    )
    add("--memory-colors", metavar="DIR", help=about)
    about = (
        "the folder of the LAMA data, to test the model's knowledge of facts (default: skip this "
        "test)"
    )
    add("--lama", metavar="DIR", help=about)
    about = "the folder of the BLiMP data, to test the model's grammar (default: skip this test)"
    add("--blimp", metavar="DIR", help=about)
    about = (
        "during training, test this many facts of each kind in LAMA, and a tenth as many sentence "
        "pairs for each rule of grammar in BLiMP"
    )
    add("--max-probe", type=bounded(int, 1), default=30, help=about)


def read_probes(tokenizer: Tokenizer, args: argparse.Namespace) -> dict[str, Measure]:
    """Read the probes that were asked for. Each is returned as a function that scores a model."""
    probes: dict[str, Measure] = {}
    if args.memory_colors:
        questions = read_questions(Path(args.memory_colors))
        probes["memory_colors"] = partial(score_colors, tokenizer, questions)
        color_tokens(tokenizer)  # refuses a tokenizer that lacks one, before any training
    if args.lama:
        relations, words = read_lama(Path(args.lama), tokenizer)
        relations = sampled(relations, args.max_probe, args.data_seed)
        probes["lama"] = partial(score_lama, relations, {group.name: words for group in relations})
    if args.blimp:
        pairs = -(-args.max_probe // 10)  # a pair takes a forward pass for each of its tokens
        paradigms = sampled(read_blimp(Path(args.blimp)), pairs, args.data_seed)
        probes["blimp"] = partial(score_blimp, tokenizer, paradigms)
    return probes


@dataclass(frozen=True)
class Group(Generic[_Row]):
    """A paradigm of BLiMP, or a relation of LAMA. Each counts the same, whatever its size."""

    name: str
    category: str
    rows: list[_Row]


def sampled(groups: Sequence[Group[_Row]], limit: int | None, seed: int) -> list[Group[_Row]]:
    if not limit:
        return list(groups)
    return [Group(g.name, g.category, draw(g.rows, limit, (seed, g.name))) for g in groups]


def _items(groups: Sequence[Group[_Row]], is_right: Iterable[bool]) -> Items:
    weights = [1 / len(group.rows) for group in groups for _ in group.rows]
    return Items([100.0 if right else 0.0 for right in is_right], weights, digest_of(groups))


def breakdown(
    groups: Sequence[Group[_Row]], items: Items
) -> tuple[dict[str, float], dict[str, float]]:
    """Return each group's score, and each category's score as the mean over its groups."""
    values = iter(items.values)
    scores = {group.name: fmean([next(values) for _ in group.rows]) for group in groups}
    categories = {}
    for name in sorted({group.category for group in groups}):
        categories[name] = fmean(scores[group.name] for group in groups if group.category == name)
    return scores, categories


def _row_files(folder: Path) -> dict[str, Path]:
    """Find a folder's JSON Lines files, keyed by their name up to the first dot."""
    endings = (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz")
    files = [path for path in sorted(folder.glob("[!.]*")) if path.name.lower().endswith(endings)]
    return {path.name.split(".")[0]: path for path in files}


def _fitting(tokenizer: Tokenizer, ids: list[int], text: str) -> list[int]:
    if len(ids) > tokenizer.model_max_length:
        limit = f"this --model takes {tokenizer.model_max_length}"
        raise InputError(f"{text[:40]!r}... has {len(ids)} tokens, and {limit}; shorten it")
    return ids


# BLiMP


def read_blimp(folder: Path) -> list[Group[tuple[str, str]]]:
    """Read each paradigm's pairs of a grammatical and an ungrammatical sentence."""
    files = _row_files(folder) or _row_files(folder / "data")
    if not files:
        raise InputError(f"{folder} has no .jsonl file of BLiMP; see `data_prep.py download blimp`")
    paradigms = []
    for name, path in files.items():
        pairs, category = [], name
        sentences = ["sentence_good", "sentence_bad"]
        for place, row in data_prep.read_rows(path, sentences, ["linguistics_term"]):
            if not (row["sentence_good"].strip() and row["sentence_bad"].strip()):
                raise InputError(f"{place}: a sentence is empty; write it, or remove the pair")
            pairs.append((row["sentence_good"].strip(), row["sentence_bad"].strip()))
            category = row.get("linguistics_term", name).strip()
        if not pairs:
            raise InputError(f"{path} has no pairs; use the published file")
        if category == "s-selection":  # the paper's twelve phenomena count it here
            category = "argument_structure"
        paradigms.append(Group(name, category, pairs))
    return paradigms


def pseudo_log_likelihoods(
    tokenizer: Tokenizer, sentences: list[str], model: Model, max_tokens: int
) -> np.ndarray:
    """Rate each sentence: mask each of its tokens in turn, and sum their log-probabilities."""
    encoded = tokenizer(sentences, split_special_tokens=True, return_special_tokens_mask=True)
    copies, owners = [], []
    for n, sentence in enumerate(sentences):
        ids = _fitting(tokenizer, encoded["input_ids"][n], sentence)
        for i, is_special in enumerate(encoded["special_tokens_mask"][n]):
            if not is_special:
                masked = [*ids[:i], tokenizer.mask_token_id, *ids[i + 1 :]]
                copies.append(Tokens(masked, positions=[i], targets=[ids[i]]))
                owners.append(n)
    return -np.bincount(owners, text_losses(model, copies, max_tokens), len(sentences))


def score_blimp(
    tokenizer: Tokenizer, paradigms: list[Group[tuple[str, str]]], model: Model, max_tokens: int
) -> Items:
    """A pair is right if its good sentence has the higher pseudo-log-likelihood."""
    pairs = [pair for paradigm in paradigms for pair in paradigm.rows]
    is_right = []
    starts = range(0, len(pairs), 256)
    for start in eval.progress("BLiMP", len(starts), starts, leave=False):
        chunk = pairs[start : start + 256]
        sentences = list(dict.fromkeys(sentence for pair in chunk for sentence in pair))
        scores = pseudo_log_likelihoods(tokenizer, sentences, model, max_tokens)
        score = dict(zip(sentences, scores, strict=True))
        is_right += [score[good] > score[bad] for good, bad in chunk]
    return _items(paradigms, is_right)


# LAMA


def read_lama(folder: Path, tokenizer: Tokenizer) -> tuple[list[Group[Tokens]], list[int]]:
    """Read each relation's facts with the answer masked, and the tokens to choose answers from.

    Those tokens are the words of LAMA's common vocabulary that are a single token for this model.
    If the folder has no such vocabulary, any token can be the answer.
    """

    @cache
    def token_of(word: str) -> int | None:
        ids = tokenizer.encode(f" {word.strip()}", add_special_tokens=False)
        return ids[0] if len(ids) == 1 and ids[0] not in special else None

    special = set(tokenizer.all_special_ids)
    files = _row_files(folder / "TREx") | _row_files(folder)
    templates = next((path for name, path in files.items() if name.endswith("relations")), None)
    if not templates:
        raise InputError(f"{folder} has no relations.jsonl; see `data_prep.py download lama`")
    if vocabulary := min(folder.glob("common_vocab*"), default=None):
        tokens = map(token_of, data_prep.read_text(vocabulary).split())
        words = {token for token in tokens if token is not None}
    else:
        words = set(range(len(tokenizer))) - special

    relations, left_out = [], 0
    for place, row in data_prep.read_rows(templates, ["relation", "template"], ["type"]):
        name, template = row["relation"].strip(), row["template"].strip()
        if template.count("[Y]") != 1 or "[X]" not in template:
            raise InputError(f"{place}: put [X] and one [Y] in the template")
        if name not in files:  # LAMA lists five relations that T-REx has no facts for
            continue
        facts = [fact for _, fact in data_prep.read_rows(files[name], ["sub_label", "obj_label"])]
        answers = [(fact["sub_label"].strip(), token_of(fact["obj_label"])) for fact in facts]
        known = [(subject, token) for subject, token in answers if token and token in words]
        left_out += len(facts) - len(known)
        if known:
            clozes = _clozes(tokenizer, template, known)
            relations.append(Group(name, row.get("type", "all").strip(), clozes))
    if not relations:
        raise InputError(f"{folder} has no fact whose object is one token; add T-REx's P*.jsonl")
    if left_out:
        say(f"{folder}: left out {left_out} facts whose object is not one of the answer tokens")
    return relations, sorted(words)


def _clozes(tokenizer: Tokenizer, template: str, facts: list[tuple[str, int]]) -> list[Tokens]:
    """Fill in the template for each fact, with a mask in place of the answer.

    The two sides of the mask are tokenised separately, so a "[MASK]" in a subject stays plain text.
    """
    sides = []
    for side in template.split("[Y]"):
        texts = [side.replace("[X]", subject).rstrip() for subject, _ in facts]
        sides.append(tokenizer(texts, split_special_tokens=True, verbose=False)["input_ids"])
    clozes = []
    for (subject, answer), before, after in zip(facts, *sides, strict=True):
        ids = _fitting(tokenizer, [*before[:-1], tokenizer.mask_token_id, *after[1:]], subject)
        clozes.append(Tokens(ids, positions=[len(before) - 1], targets=[answer]))
    return clozes


def score_lama(
    relations: list[Group[Tokens]], words: dict[str, list[int]], model: Model, max_tokens: int
) -> Items:
    """A fact is right if its object is the likeliest of its relation's `words` at the mask."""
    is_right = []
    for relation in eval.progress("LAMA", len(relations), relations, leave=False):
        answers = best_words(model, relation.rows, words[relation.name], max_tokens)
        is_right += [w == fact.targets[0] for w, fact in zip(answers, relation.rows, strict=True)]
    return _items(relations, is_right)


def own_answers(relations: list[Group[Tokens]]) -> dict[str, list[int]]:
    """List, for each relation, the tokens that answer at least one of its facts."""
    return {group.name: sorted({fact.targets[0] for fact in group.rows}) for group in relations}


# Memory Colors


def read_questions(folder: Path) -> Questions:
    """For each template, list every object's sentence and its right colour."""
    objects, path = [], stored_as(folder / "memory_colors.jsonl")
    for place, row in data_prep.read_rows(path, ["item", "label"], ["descriptor"]):
        color = row["label"].strip().lower().replace("gray", "grey")
        if color not in COLORS:
            raise InputError(f"{place}: {row['label']!r} is no colour; use {', '.join(COLORS)}")
        objects.append((row.get("descriptor", ""), row["item"], color))
    questions: Questions = {}
    for n, line in enumerate(data_prep.read_text(folder / "templates.txt").split("\n"), 1):
        if not (template := line.strip()):
            continue
        if template.count("[MASK]") != 1 or "[ITEM]" not in template:
            raise InputError(f"{folder / 'templates.txt'}, line {n}: put in [ITEM] and one [MASK]")
        questions[template] = []
        for word, item, color in objects:
            sentence = template.replace("[DESCRIPTOR]", word).replace("[ITEM]", item)
            questions[template].append((" ".join(sentence.split()), color))
    if not objects or not questions:
        raise InputError(f"{folder} has no objects or no templates; use the published files")
    return questions


def color_tokens(tokenizer: Tokenizer) -> list[int]:
    pieces = [tokenizer.encode(f" {color}", add_special_tokens=False) for color in COLORS]
    for color, ids in zip(COLORS, pieces, strict=True):
        if len(ids) != 1 or ids[0] == tokenizer.unk_token_id:
            raise InputError(f"{color!r} is not one token of this --model; choose one where it is")
    return [ids[0] for ids in pieces]


def encode(tokenizer: Tokenizer, sentence: str) -> Tokens:
    """Tokenise a question. Its "[MASK]" and "[SEP]" become special tokens, unlike in a corpus."""
    text = sentence.replace("[MASK]", tokenizer.mask_token).replace("[SEP]", tokenizer.sep_token)
    ids = tokenizer(text, split_special_tokens=False)["input_ids"]
    return Tokens(ids, positions=[ids.index(tokenizer.mask_token_id)])


def answer_colors(
    tokenizer: Tokenizer, questions: Questions, model: Model, max_tokens: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the likeliest colour for each template and object, and whether it is right."""
    colors = color_tokens(tokenizer)
    inputs = [encode(tokenizer, sentence) for rows in questions.values() for sentence, _ in rows]
    best = [COLORS[colors.index(word)] for word in best_words(model, inputs, colors, max_tokens)]
    labels = np.array([[color for _, color in rows] for rows in questions.values()])
    answers = np.reshape(best, labels.shape)
    return answers, answers == labels


def color_items(questions: Questions, is_right: np.ndarray) -> Items:
    """Make one item of each object, since its answers to the templates are not independent."""
    scores = (100 * is_right.mean(0)).tolist()
    return Items(scores, [1.0] * len(scores), digest_of(questions))


def score_colors(
    tokenizer: Tokenizer, questions: Questions, model: Model, max_tokens: int
) -> Items:
    return color_items(questions, answer_colors(tokenizer, questions, model, max_tokens)[1])
