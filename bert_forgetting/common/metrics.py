"""The metrics that GLUE and SuperGLUE share. Each is multiplied by 100."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from statistics import fmean

import numpy as np

_Labels = Sequence[Hashable]


def accuracy(labels: _Labels, predictions: _Labels) -> float:
    return 100 * fmean(a == b for a, b in zip(labels, predictions, strict=True))


def f1(labels: _Labels, predictions: _Labels, positive: int = 1) -> float:
    hits = sum(a == b == positive for a, b in zip(labels, predictions, strict=True))
    return 200 * hits / max(labels.count(positive) + predictions.count(positive), 1)


def matthews(labels: _Labels, predictions: _Labels) -> float:
    """Matthews' correlation for any number of classes (Gorodkin, 2004); 0 for a constant."""
    n, true, predicted = len(labels), Counter(labels), Counter(predictions)
    hits = sum(a == b for a, b in zip(labels, predictions, strict=True))
    covariance = hits * n - sum(true[label] * predicted[label] for label in true)
    spreads = [n * n - sum(count**2 for count in side.values()) for side in (true, predicted)]
    return 100 * covariance / math.sqrt(math.prod(spreads)) if all(spreads) else 0.0


def pearson(labels: Sequence[float], predictions: Sequence[float]) -> float:
    """Pearson's correlation; 0 for a constant, where it is undefined."""
    if len(set(labels)) == 1 or len(set(predictions)) == 1:
        return 0.0
    return 100 * float(np.corrcoef(labels, predictions)[0, 1])


def spearman(labels: Sequence[float], predictions: Sequence[float]) -> float:
    def ranks(values: Sequence[float]) -> list[float]:
        _, which, ties = np.unique(values, return_inverse=True, return_counts=True)
        mean_ranks = ties.cumsum() - (ties - 1) / 2  # equal values share theirs
        return mean_ranks[which].tolist()

    return pearson(ranks(labels), ranks(predictions))
