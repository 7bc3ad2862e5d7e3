"""Compare the models of a study: during training, at its end, and at an equal caption loss.

Every difference is paired, which means that it is taken item by item, on the same texts, masks,
facts and pairs, and with the same seed. Its interval is √(a² + b²), where a is the interval over
the items and b that over the seeds, if there are several.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import TypedDict

import numpy as np

from bert_forgetting.common.scoring import Items
from ilora_core.scoring.seeds import t_interval

PROBES = ("memory_colors", "lama", "blimp")
Point = dict[str, list[Items]]  # by measure, a model's items for each seed
Curve = dict[int, Point]  # by the count of steps done
Changes = dict[str, list[float]]  # by measure: a difference, and half the width of its 95% interval


class Rank(TypedDict):
    model: str
    step: float  # where its curve first reaches the common caption loss
    changes: Changes  # from the base model


class Comparison(TypedDict):
    curves: dict[str, list[dict[str, float]]]  # by model: "step" and each measure
    changes: dict[str, Changes]  # by model, from the base model
    against_mlm: dict[str, Changes]
    equal_captions_loss: float | None
    ranking: list[Rank]  # least general-text loss first


def _mean(seeds: Sequence[Items]) -> float:
    return fmean(items.mean() for items in seeds)


def _blend(scores: Sequence[Items], weights: Sequence[float] | None = None) -> Items:
    """Average several scores of the same items, item by item."""
    values = np.average([items.values for items in scores], axis=0, weights=weights)
    return replace(scores[0], values=values.tolist())


def _shared(points: Sequence[Point]) -> list[str]:
    """List the measures that all these points have on the same items."""
    return [
        name
        for name, seeds in points[0].items()
        if all(name in point and point[name][0].digest == seeds[0].digest for point in points)
    ]


def _joined(points: Sequence[Point]) -> Point:
    """Put the points of several seeds into one."""
    return {name: [items for point in points for items in point[name]] for name in _shared(points)}


def changes(point: Point, reference: Point) -> Changes:
    """Return the paired differences, for each measure that both have on the same items."""
    found = {}
    for name in _shared([point, reference]):
        gaps = [a.minus(b) for a, b in zip(point[name], reference[name], strict=True)]
        over_seeds = t_interval([gap.mean() for gap in gaps]) if len(gaps) > 1 else 0
        found[name] = [_mean(gaps), math.hypot(_blend(gaps).interval(), over_seeds)]
    return found


def _read_curve(run: Path) -> Curve:
    curve = {}
    for path in run.glob("scores/[0-9]*.json"):
        stored = json.loads(path.read_bytes())
        curve[int(path.stem)] = {name: [Items(**items)] for name, items in stored.items()}
    return dict(sorted(curve.items()))


def _read_probes(folder: Path) -> Point:
    paths = {name: folder / name / "items.json" for name in PROBES}
    return {name: [Items(**json.loads(p.read_bytes()))] for name, p in paths.items() if p.exists()}


def _losses(point: Point) -> Point:
    return {name: seeds for name, seeds in point.items() if name not in PROBES}


def _read_model(folders: Sequence[Path]) -> tuple[Curve, Point]:
    """Read a model's curve and its end point, from the folder of each seed."""
    curves, ends = [], []
    for folder in folders:
        curves.append(curve := _read_curve(folder / "train"))
        kept_step = json.loads((folder / "train/results.json").read_bytes())["kept_step"]
        ends.append(_losses(curve.get(kept_step, {})) | _read_probes(folder))
    steps = [step for step in curves[0] if all(step in curve for curve in curves)]
    return {step: _joined([curve[step] for curve in curves]) for step in steps}, _joined(ends)


def at_caption_loss(curve: Curve, loss: float) -> tuple[float, Point]:
    """Find where a curve first falls to this caption loss, interpolating between scored steps."""
    for earlier, later in pairwise(curve):
        high, low = (_mean(curve[step]["captions_loss"]) for step in (earlier, later))
        if low <= loss < high:
            share = (high - loss) / (high - low)
            point = {}
            for name in _shared([curve[earlier], curve[later]]):
                pairs = zip(curve[earlier][name], curve[later][name], strict=True)
                point[name] = [_blend(pair, [1 - share, share]) for pair in pairs]
            return earlier + share * (later - earlier), point
    raise ValueError(f"the curve never falls to {loss}")


def rank_methods(curves: dict[str, Curve]) -> tuple[float | None, list[Rank]]:
    """Find the lowest caption loss that all methods reach, and rank them by forgetting there.

    A method that never improves on the base model's caption loss is left out.
    """
    lowest = {}
    for model, curve in curves.items():
        if model != "control" and curve.get(0, {}).keys() >= {"captions_loss", "general_loss"}:
            losses = [_mean(point["captions_loss"]) for point in curve.values()]
            if min(losses) < losses[0]:
                lowest[model] = min(losses)
    if len(lowest) < 2:
        return None, []
    common, ranking = max(lowest.values()), []
    for model in lowest:
        step, point = at_caption_loss(curves[model], common)
        ranking.append(Rank(model=model, step=step, changes=changes(point, curves[model][0])))
    return common, sorted(ranking, key=lambda rank: rank["changes"]["general_loss"][0])


def compare(study: Path, methods: Sequence[str], seeds: Sequence[int]) -> Comparison:
    """Read the finished stages of a study's folder, and compare them."""
    curves, ends, from_base = {}, {}, {}
    base_probes = _joined([_read_probes(study / "base")] * len(seeds))  # the same for every seed
    for model in methods:
        curves[model], ends[model] = _read_model([study / model / f"seed-{s}" for s in seeds])
        from_base[model] = changes(ends[model], _losses(curves[model].get(0, {})) | base_probes)
    means: dict[str, list[dict[str, float]]] = {model: [] for model in methods}
    for model, curve in curves.items():
        for step, point in curve.items():
            means[model].append({"step": step} | {name: _mean(x) for name, x in point.items()})
    common, ranking = rank_methods(curves)
    return Comparison(
        curves=means,
        changes=from_base,
        against_mlm={
            name: changes(end, ends["mlm"]) for name, end in ends.items() if name != "mlm"
        },
        equal_captions_loss=common,
        ranking=ranking,
    )
