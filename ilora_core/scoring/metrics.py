"""The metrics, each from 0 to 100. docs/scores.md defines them."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import cache
from statistics import fmean
from typing import Any

from ilora_core.scoring.answers import (
    NUMBER,
    UNSPACED,
    after_thinking,
    json_values,
    marked_answer,
    short_answer,
    stated_letter,
)

_Grams = Counter[tuple[str, ...]]
_UNIT = r"[a-z]{0,2}\$|[¢£¥฿\u20a0-\u20c0%°]|°[cf]"  # currencies, per cent and degrees
_QUANTITY = re.compile(rf"([-+]?)({_UNIT})? ?({NUMBER}) ?({_UNIT})?")
_LOOKALIKES = str.maketrans("−\xa0\u202f", "-  ")  # the minus sign, and no-break spaces


def score(metric: str, prediction: str, answers: Sequence[str], source: str = "") -> float:
    """The best score against any of the right answers. Think blocks do not count.

    `source` is the prompt, with its options, or the original text that SARI needs. A 20Minuten
    prompt stands for its paragraph.
    """
    prediction, answers = after_thinking(prediction), [after_thinking(a) for a in answers]
    if metric == "sari":
        paragraph = re.search(r"Paragraph:\n(.*)\n\nSimplification:", source, re.DOTALL)
        return max(sari(prediction, a, paragraph[1] if paragraph else source) for a in answers)
    if metric == "choice":
        return max(choice(prediction, answer, source) for answer in answers)
    return max(_METRICS[metric](prediction, answer) for answer in answers)


def choice(prediction: str, answer: str, prompt: str = "") -> float:
    letter = stated_letter(prediction, prompt)
    return 100.0 if letter is not None and letter == stated_letter(answer) else 0.0


def exact(prediction: str, answer: str) -> float:
    return 100.0 if _is_same(short_answer(prediction), short_answer(answer)) else 0.0


def same_json(prediction: str, answer: str) -> float:
    """Whether both hold the same JSON. An answer that is none is compared as by `exact`."""
    wanted = json_values(answer, is_whole=True)
    if not wanted:
        return exact(prediction, answer)
    return 100.0 if json_values(prediction) == wanted else 0.0


def final(prediction: str, answer: str) -> float:
    """Whether two solutions end in the same result: the marked one, or else the last number."""
    ours, theirs = _result(prediction), _result(answer)
    is_same = _is_same(ours.replace(" ", ""), theirs.replace(" ", ""))
    return 100.0 if is_same else 0.0


def _result(solution: str) -> str:
    solution = solution.replace("−", "-")
    marked = marked_answer(solution)
    if marked is None:
        numbers = re.findall(rf"(?<![\w.])(?:-\$)?{NUMBER}(?:/\d+)?", solution)
        return numbers[-1] if numbers else short_answer(solution)
    marked = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", marked.strip("* "))
    return re.sub(r"(?<=\d)( +[a-z]{2,})+\.?$", "", marked)  # "30 figs" is 30


def match(prediction: str, answer: str) -> float:
    """O-LoRA's exact match: the whole text, without case or ASCII punctuation."""
    no_punctuation = str.maketrans("", "", string.punctuation)
    ours, theirs = (text.lower().translate(no_punctuation).split() for text in (prediction, answer))
    return 100.0 if ours == theirs else 0.0


def _is_same(prediction: str, answer: str) -> bool:
    """Equal but for case and a final full stop, or the same number."""
    ours, theirs = (
        text.removesuffix(".").removesuffix("。").strip().casefold().translate(_LOOKALIKES)
        for text in (prediction, answer)
    )
    our_quantity, their_quantity = _quantity(ours), _quantity(theirs)
    if our_quantity is None or their_quantity is None:
        return bool(prediction) and ours == theirs
    (a, our_unit), (b, their_unit) = our_quantity, their_quantity
    if our_unit and their_unit and our_unit != their_unit:
        return False
    # Only a fraction can carry a float's rounding: long whole numbers must match exactly.
    slack = abs(b) * Decimal("1e-14") if re.search("[.e]", ours + theirs) else 0
    return abs(a - b) <= slack


def _quantity(text: str) -> tuple[Decimal, str | None] | None:
    """The value and the unit sign of a text such as "-$1,200" or "50 %"."""
    found = _QUANTITY.fullmatch(text)
    if not found:
        return None
    minus, before, digits, after = found.groups()
    value = Decimal(digits.replace(",", ""))
    return (value.copy_negate() if minus == "-" else value), before or after


def rouge_l(prediction: str, answer: str) -> float:
    return _overlap(_rouge_words(prediction), _rouge_words(answer))


def _rouge_words(text: str) -> list[str]:
    """Runs of letters, marks and digits. Scripts without spaces split by character."""
    text = unicodedata.normalize("NFC", text).lower()
    kept = "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in text)
    return re.sub(f"([{''.join(UNSPACED)}])", r" \1 ", kept).split()


def contains(prediction: str, answer: str) -> float:
    """Whether the answer's words stand in the prediction, whatever the case and punctuation.

    As in SQuAD's own scoring, the English articles do not count.
    """
    ours, theirs = (
        " ".join(word for word in _rouge_words(text) if word not in ("a", "an", "the"))
        for text in (prediction, answer)
    )
    if not theirs:  # the answer is an article or a sign
        return exact(prediction, answer)
    return 100.0 if f" {theirs} " in f" {ours} " else 0.0


def edit(prediction: str, answer: str) -> float:
    return _overlap(prediction.strip(), answer.strip())


def _overlap(a: Sequence[str], b: Sequence[str]) -> float:
    """100 · 2·LCS / (sum of lengths), which is the F1 of the longest common subsequence."""
    # The usual table, a row at a time in one integer: a 0 bit marks where the row steps up.
    places: dict[str, int] = {}
    for i, item in enumerate(a):
        places[item] = places.get(item, 0) | 1 << i
    row = ones = (1 << len(a)) - 1
    for item in b:
        matches = row & places.get(item, 0)
        row = ((row + matches) | (row - matches)) & ones
    return 200 * (len(a) - row.bit_count()) / max(len(a) + len(b), 1)


def sari(prediction: str, answer: str, source: str) -> float:
    """SARI (Xu et al., 2016) as Hugging Face `evaluate` defines it, for one reference."""

    def ratio(part: float, whole: float) -> float:
        return part / whole if whole else 1.0

    def f1(precision: float, recall: float) -> float:
        return 2 * precision * recall / (precision + recall) if precision + recall else 0.0

    def precision(done: _Grams, right: _Grams) -> float:
        return ratio(sum(right[gram] / done[gram] for gram in done), len(done))

    texts, parts = [_13a_tokens(text) for text in (source, prediction, answer)], []
    for n in (1, 2, 3, 4):
        old, new, wanted = (
            Counter(tuple(words[i : i + n]) for i in range(len(words) - n + 1)) for words in texts
        )
        kept, deleted = old & new, old - new
        keep_recall = ratio((kept & wanted).total(), (old & wanted).total())
        added, to_add = new.keys() - old.keys(), wanted.keys() - old.keys()
        well_added = len(added & to_add)
        parts += [
            f1(precision(kept, kept & wanted), keep_recall),
            precision(deleted, deleted - wanted),
            f1(ratio(well_added, len(added)), ratio(well_added, len(to_add))),
        ]
    return 100 * fmean(parts)


def _13a_tokens(text: str) -> list[str]:
    """Lower-case tokens by the rules of NIST's mteval-v13a. An empty text is one empty token."""
    text = text.lower().replace("<skipped>", "").replace("-\n", "").replace("\n", " ")
    for entity, sign in {"&quot;": '"', "&amp;": "&", "&lt;": "<", "&gt;": ">"}.items():
        text = text.replace(entity, sign)
    text = re.sub(r"([!-&(-+/:-@\[-`{-~])", r" \1 ", f" {text} ")
    text = re.sub(r"([^0-9])([.,])", r"\1 \2 ", text)  # these stay inside a number
    text = re.sub(r"([.,])([^0-9])", r" \1 \2", text)
    return re.sub(r"([0-9])-", r"\1 - ", text).split() or [""]


_METRICS = {
    "exact": exact,
    "final": final,
    "match": match,
    "rouge-l": rouge_l,
    "edit": edit,
    "json": same_json,
    "contains": contains,
}


# Telling a lost answer format from lost knowledge, where a task has a fixed set of answers.
#
# A model that answers in another task's format scores 0, which is worse than any guess. Such a
# score says nothing of what the model still knows.

_MOST_LABELS = 200


def fixed_answers(metric: str, answers: Sequence[str]) -> list[str]:
    """The option letters or the labels of a task. It has none if its answers seldom repeat."""
    if metric == "choice":
        return sorted(filter(None, {stated_letter(answer) for answer in set(answers)}))
    counts = Counter(answer.strip() for answer in answers)
    singles = sum(count == 1 for count in counts.values())
    is_fixed = len(counts) <= _MOST_LABELS and singles <= len(answers) / 50
    return sorted(counts) if metric in ("exact", "match") and is_fixed else []


def commonest_score(metric: str, labels: Sequence[str], answers: Sequence[Sequence[str]]) -> float:
    """The score of giving the same label every time: the one that is right most often."""
    counts = Counter(map(tuple, answers)).items()
    totals = [sum(n * score(metric, label, own) for own, n in counts) for label in labels]
    return max(totals) / len(answers)


def valid_share(metric: str, labels: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> float:
    """The percentage of scored predictions that are any of the labels, right or wrong."""
    is_label = cache(lambda prediction: score(metric, prediction, labels))
    return fmean(row["score"] or is_label(row["prediction"]) for row in rows)
