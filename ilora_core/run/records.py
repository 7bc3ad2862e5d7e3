"""What a run folder keeps of each stage: predictions, losses on text, and general answers."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from ilora_core.cli import InputError
from ilora_core.data.examples import Task
from ilora_core.run.storage import broadcast_file, broadcast_json
from ilora_core.scoring import metrics, questions


def predictions_path(folder: Path, stage: int | str, task: Task) -> Path:
    return folder / "predictions" / f"{stage}-{task.name}.jsonl"


def loss_path(folder: Path, stage: int, task: Task) -> Path:
    return folder / "predictions" / f"{stage}-{task.name}.loss.json"


def stored_rows(folder: Path, stage: int | str, name: str) -> list[dict[str, Any]]:
    path = folder / "predictions" / f"{stage}-{name}.jsonl"
    try:
        rows = map(json.loads, broadcast_file(path).splitlines())
        return [r | {"score": float(r["score"]), "prediction": r["prediction"]} for r in rows]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged; restore it, or use another --out") from None


def row_scores(folder: Path, stage: int | str, task: Task) -> list[float]:
    return [row["score"] for row in stored_rows(folder, stage, task.name)]


def stored_score(folder: Path, stage: int, task: Task) -> float | None:
    scores = row_scores(folder, stage, task)
    return fmean(scores) if scores else None


def stored_loss(folder: Path, stage: int, task: Task) -> float | None:
    return broadcast_json(loss_path(folder, stage, task), "loss").get("loss")


def stored_general_answers(folder: Path, when: str) -> list[bool]:
    """Which general questions were right "before" training, at this run's "start", or "after"."""
    stored = broadcast_json(folder / f"general-{when}.json", "answers")
    return [questions.is_right(row["question"], row["answer"]) for row in stored.get("answers", [])]


def losses(folder: Path, tasks: Sequence[Task], stages: int) -> dict[str, dict[str, Any]]:
    """For each task that has one, its loss before training and after each stage."""
    found = {}
    for task in tasks:
        values = [stored_loss(folder, stage, task) for stage in range(stages + 1)]
        is_held_out = task.metric == "loss" and task.split != "train"
        if any(value is not None for value in values):
            kind = f"{task.split} loss" if is_held_out else "training loss"
            found[task.name] = {"kind": kind, "by_stage": values}
    return found


def answer_formats(folder: Path, tasks: Sequence[Task], stages: int) -> dict[str, dict[str, Any]]:
    """For each task with a fixed set of answers, what guessing scores and how many were valid.

    The share of valid answers is given before training and after each stage.
    """
    found = {}
    for task in tasks:
        every = [answer for e in task.train + task.test if not e.is_text for answer in e.answers]
        if task.test and (labels := metrics.fixed_answers(task.metric, every)):
            by_stage = [stored_rows(folder, stage, task.name) for stage in range(stages + 1)]
            answers = [example.answers for example in task.test]
            found[task.name] = {
                "commonest": metrics.commonest_score(task.metric, labels, answers),
                "valid_by_stage": [
                    metrics.valid_share(task.metric, labels, rows) if rows else None
                    for rows in by_stage
                ],
            }
    return found
