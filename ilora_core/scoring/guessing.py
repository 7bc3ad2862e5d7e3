"""Telling a lost answer format from lost knowledge, where a task has a fixed set of answers.

A model that answers in another task's format scores 0, which is worse than any guess. Such a score
says nothing of what the model still knows.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from statistics import fmean
from typing import Any

from ilora_core.scoring.answers import stated_letter
from ilora_core.scoring.metrics import score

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
