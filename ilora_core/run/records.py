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


def predictions_path(folder: Path, stage: int, task: Task) -> Path:
    return folder / "predictions" / f"{stage}-{task.name}.jsonl"


def loss_path(folder: Path, stage: int, task: Task) -> Path:
    return folder / "predictions" / f"{stage}-{task.name}.loss.json"


def _stored_rows(folder: Path, stage: int, task: Task) -> list[dict[str, Any]]:
    path = predictions_path(folder, stage, task)
    try:
        rows = map(json.loads, broadcast_file(path).splitlines())
        return [{"score": float(row["score"]), "prediction": row["prediction"]} for row in rows]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged; restore it, or use another --out") from None


def stored_score(folder: Path, stage: int, task: Task) -> float | None:
    rows = _stored_rows(folder, stage, task)
    return fmean(row["score"] for row in rows) if rows else None


def stored_loss(folder: Path, stage: int, task: Task) -> float | None:
    return broadcast_json(loss_path(folder, stage, task), "loss").get("loss")


def stored_general_answers(folder: Path, when: str) -> list[bool]:
    """Which of the general questions the model answered rightly, "before" or "after" training."""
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
        if labels := metrics.fixed_answers(task.metric, every):
            by_stage = [_stored_rows(folder, stage, task) for stage in range(stages + 1)]
            answers = [example.answers for example in task.test]
            found[task.name] = {
                "commonest": metrics.commonest_score(task.metric, labels, answers),
                "valid_by_stage": [
                    metrics.valid_share(task.metric, labels, rows) if rows else None
                    for rows in by_stage
                ],
            }
    return found
