"""Compare the models of a study: during training, at its end, and at an equal caption loss.

Every difference is paired, which means that it is taken item by item, on the same texts, masks,
facts and pairs. With several seeds, an item's value is its mean over them. An interval therefore
covers the choice of items, and not the choice of seeds.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import TypedDict

import numpy as np

from bert_forgetting.common.scoring import Items

PROBES = ("memory_colors", "lama", "blimp")
Point = dict[str, Items]  # a model's items, by measure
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


def _blend(points: Sequence[Point], weights: Sequence[float] | None = None) -> Point:
    """Average the points item by item, for each measure that they all have on the same items."""
    blended = {}
    for name, first in points[0].items():
        if all(name in point and point[name].digest == first.digest for point in points):
            values = np.average([point[name].values for point in points], axis=0, weights=weights)
            blended[name] = replace(first, values=values.tolist())
    return blended


def changes(point: Point, reference: Point) -> Changes:
    """Return the paired differences, for each measure that both have on the same items."""
    found = {}
    for name, items in point.items():
        if name in reference and reference[name].digest == items.digest:
            difference = items.minus(reference[name])
            found[name] = [difference.mean(), difference.interval()]
    return found


def _read_curve(run: Path) -> Curve:
    curve = {}
    for path in run.glob("scores/[0-9]*.json"):
        stored = json.loads(path.read_bytes())
        curve[int(path.stem)] = {name: Items(**items) for name, items in stored.items()}
    return dict(sorted(curve.items()))


def _read_probes(folder: Path) -> Point:
    paths = {name: folder / name / "items.json" for name in PROBES}
    return {name: Items(**json.loads(p.read_bytes())) for name, p in paths.items() if p.exists()}


def _losses(point: Point) -> Point:
    return {name: items for name, items in point.items() if name not in PROBES}


def _read_model(folders: Sequence[Path]) -> tuple[Curve, Point]:
    """Read a model's curve and its end point, as means over the seeds' folders."""
    curves, ends = [], []
    for folder in folders:
        curves.append(curve := _read_curve(folder / "train"))
        kept_step = json.loads((folder / "train/results.json").read_bytes())["kept_step"]
        ends.append(_losses(curve.get(kept_step, {})) | _read_probes(folder))
    steps = [step for step in curves[0] if all(step in curve for curve in curves)]
    return {step: _blend([curve[step] for curve in curves]) for step in steps}, _blend(ends)


def at_caption_loss(curve: Curve, loss: float) -> tuple[float, Point]:
    """Find where a curve first falls to this caption loss, interpolating between scored steps."""
    for earlier, later in pairwise(curve):
        high, low = (curve[step]["captions_loss"].mean() for step in (earlier, later))
        if low <= loss < high:
            share = (high - loss) / (high - low)
            point = _blend([curve[earlier], curve[later]], [1 - share, share])
            return earlier + share * (later - earlier), point
    raise ValueError(f"the curve never falls to {loss}")


def rank_methods(curves: dict[str, Curve]) -> tuple[float | None, list[Rank]]:
    """Find the lowest caption loss that all methods reach, and rank them by forgetting there.

    A method that never improves on the base model's caption loss is left out.
    """
    lowest = {}
    for model, curve in curves.items():
        if model != "control" and curve.get(0, {}).keys() >= {"captions_loss", "general_loss"}:
            losses = [point["captions_loss"].mean() for point in curve.values()]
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
    base_probes = _read_probes(study / "base")
    for model in methods:
        curves[model], ends[model] = _read_model([study / model / f"seed-{s}" for s in seeds])
        from_base[model] = changes(ends[model], _losses(curves[model].get(0, {})) | base_probes)
    means: dict[str, list[dict[str, float]]] = {model: [] for model in methods}
    for model, curve in curves.items():
        for step, point in curve.items():
            means[model].append({"step": step} | {name: x.mean() for name, x in point.items()})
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
