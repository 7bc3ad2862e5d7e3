"""Compute 95% intervals over seeds, over orders of tasks, and over the sample of test examples.

A run's score matrix R holds its score on each task after each task's training. A measure such as
Acc or BWT (see docs/scores.md) is a weighted sum of entries of R, and each entry is a mean over
test examples. The test set's sampling error can therefore be computed from the examples' own
scores.
"""

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, TypedDict

import numpy as np

from data_prep import InputError
from ilora_core.run.config import Finished
from ilora_core.scoring.seeds import t_interval


class Estimate(TypedDict):
    mean: float | None
    interval: float | None  # half the width of the 95% interval
    values: list[float]  # one for each seed


class Term(NamedTuple):
    """One term of a measure: `weight` times the entry R[row][task] of one run's score matrix."""

    weight: float
    run: Finished
    row: int
    task: str

    @property
    def score(self) -> float | None:
        return self.run.results["R"][self.row][self.run.results["tasks"].index(self.task)]

    @property
    def predictions(self) -> Path:
        stage = self.row + 1 if self.run.results["stages"] else 0
        return self.run.folder / "predictions" / f"{stage}-{self.task}.jsonl"


def estimate(values: Iterable[float | None]) -> Estimate:
    known = [value for value in values if value is not None]
    interval = t_interval(known) if len(known) > 1 else None
    return {"mean": fmean(known) if known else None, "interval": interval, "values": known}


def terms_of(measure: str, run: Finished, per_task: Sequence[Finished] = ()) -> list[Term]:
    """Write a measure after the last task as a list of terms. It is empty if it is undefined.

    Forward transfer is each task's score just after its training, minus its score in the `per_task`
    runs, which learn each task alone.
    """
    tasks, last = run.results["tasks"], len(run.results["R"]) - 1
    if measure == "Acc":
        return [Term(1 / len(tasks), run, last, task) for task in tasks]
    if last + 1 < len(tasks):
        return []
    if measure == "forward transfer":
        alone = [
            other for other in per_task if other.flags["seed"] == run.flags["seed"]
        ] or per_task
        references = [term for other in alone for term in _diagonal(other)]
        return _diagonal(run) + scaled(references, -1 / len(alone)) if alone else []
    changes = []
    for j, task in enumerate(tasks[:-1]):
        earlier = [Term(-1 / last, run, row, task) for row in range(j, last)]
        if measure != "BWT" and total(earlier) is None:  # its best score may not have been taken
            return []
        before = earlier[0] if measure == "BWT" else max(earlier, key=lambda term: term.score or 0)
        changes += [Term(1 / last, run, last, task), before]
    return changes if measure == "BWT" else scaled(changes, -1)  # forgetting counts a fall


def _diagonal(run: Finished) -> list[Term]:
    tasks = run.results["tasks"]
    return [Term(1 / len(tasks), run, j, task) for j, task in enumerate(tasks)]


def scaled(terms: Iterable[Term], factor: float) -> list[Term]:
    return [term._replace(weight=factor * term.weight) for term in terms]


def total(terms: Sequence[Term]) -> float | None:
    products = [term.weight * term.score for term in terms if term.score is not None]
    return math.fsum(products) if terms and len(products) == len(terms) else None


def overall(measured: Sequence[tuple[Finished, list[Term]]]) -> Estimate:
    """Estimate a measure's mean over runs, with an interval for seeds, orders and test examples.

    The three intervals are combined as the root of the sum of their squares. A single run gives no
    interval, since the spread between runs is then unknown.
    """
    measured = [(run, terms) for run, terms in measured if total(terms) is not None]
    by_seed: dict[int, list[float]] = {}
    by_order: dict[tuple[str, ...], list[float]] = {}
    for run, terms in measured:
        value = total(terms) or 0.0
        by_seed.setdefault(run.flags["seed"], []).append(value)
        by_order.setdefault(run.order, []).append(value)
    found = estimate(map(fmean, by_seed.values()))
    if len(measured) < 2:
        return found
    # If each seed has a single order, the spread over seeds already includes that over orders.
    over_orders = None
    if len(measured) > len(by_seed):
        over_orders = estimate(map(fmean, by_order.values()))["interval"]
    mean_terms = scaled((term for _, terms in measured for term in terms), 1 / len(measured))
    parts = [found["interval"] or 0, over_orders or 0, 1.96 * _sampling_error(mean_terms)]
    found["interval"] = math.hypot(*parts)
    return found


def _sampling_error(terms: Sequence[Term]) -> float:
    """Return the standard error of a sum of terms that comes from the choice of test examples."""
    variance = 0.0
    for task in dict.fromkeys(term.task for term in terms):
        own = [term for term in terms if term.task == task]
        scores = [_example_scores(term.predictions) for term in own]
        if len(set(map(len, scores))) > 1:
            files = f"{own[0].predictions} and the other runs' files of {task}"
            raise InputError(f"{files} differ in length; restore them")
        by_example = np.array([term.weight for term in own]) @ np.array(scores)
        if len(by_example) > 1:
            variance += by_example.var(ddof=1) / len(by_example)
    return math.sqrt(variance)


def _example_scores(path: Path) -> list[float]:
    try:
        return [float(json.loads(line)["score"]) for line in path.read_bytes().splitlines()]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{path} is missing or damaged; restore it") from None


def share_interval(count: int, total: int) -> tuple[float, float]:
    """Return Wilson's 95% interval for the share count / total. It holds for small counts too."""
    z = 1.959964
    middle = (count + z**2 / 2) / (total + z**2)
    half = z * math.sqrt(count * (total - count) / total + z**2 / 4) / (total + z**2)
    return max(middle - half, 0.0), min(middle + half, 1.0)
