"""Build streams in which new classes arrive task by task: BANKING77 and CLINC150.

A row is a user's short request, and its answer is the name of the request's intent. No prompt lists
the classes or names its task. The tasks are cut as in Zheng, Qiu and Ma (2024), "Learn or Recall?".
"""

import json
from pathlib import Path
from typing import Any

from ilora_core.cli import InputError
from ilora_core.data.examples import Example, draw
from ilora_core.data.overlap import key_of, untrained
from ilora_core.data.tables import read_rows, read_text

CLASSES_A_TASK = {"banking77": 11, "clinc150": 10}
TASKS = {
    "banking77": [f"banking-{n}" for n in range(1, 8)],
    "clinc150": [f"clinc-{n}" for n in range(1, 16)],
}
EVAL_ROWS = 6  # of each class

Splits = dict[str, list[Example]]


def stream(name: str, source: Path, train_rows: int, seed: int) -> dict[str, Splits]:
    """Each task has `train_rows` of each class, a few to tune on, and all the test rows."""
    try:
        classes, published = _banking77(source) if name == "banking77" else _clinc150(source)
    except (ValueError, LookupError, TypeError, AttributeError):
        fix = f"give the folder that `data_prep.py download {name}` writes"
        raise InputError(f"--source {source} is not laid out as {name} is; {fix}") from None
    tasks: dict[str, Splits] = {task: {"train": [], "eval": [], "test": []} for task in TASKS[name]}
    if len(classes) != len(tasks) * CLASSES_A_TASK[name]:
        raise InputError(f"--source {source} lists {len(classes)} classes; download {name} again")
    # A few requests stand in two splits, or twice in one. Each is kept once, and test comes first.
    tested = published["test"]
    held = untrained(_distinct(published.get("eval", [])), tested)
    others = untrained(_distinct(published["train"]), tested + held)
    for number, label in enumerate(classes):
        train, validation, test = (
            [e for e in r if e.answer == label] for r in (others, held, tested)
        )
        if not train or not test:
            raise InputError(f"--source {source} has no rows of {label!r}; download {name} again")
        train = draw(train, len(train), (seed, label))
        if not validation:  # BANKING77 has no such split
            validation, train = train[:EVAL_ROWS], train[EVAL_ROWS:]
        task = tasks[TASKS[name][number // CLASSES_A_TASK[name]]]
        task["train"] += train[:train_rows]
        task["eval"] += draw(validation, EVAL_ROWS, (seed, label, "eval"))
        task["test"] += test
    return tasks


def _banking77(source: Path) -> tuple[list[str], Splits]:
    splits = {}
    for split in ("train", "test"):
        rows = read_rows(source / f"{split}.csv", ["text", "category"])
        splits[split] = [_example(row["text"], row["category"]) for _, row in rows]
    return list(map(_label, _json(source / "categories.json"))), splits


def _clinc150(source: Path) -> tuple[list[str], Splits]:
    """Its out-of-scope rows belong to no class, and are left out."""
    rows, places = _json(source / "data_full.json"), _json(source / "class_order.json")
    names = {"train": "train", "eval": "val", "test": "test"}
    splits = {split: [_example(*row) for row in rows[name]] for split, name in names.items()}
    return [_label(name) for name in sorted(places, key=places.get) if name != "oos"], splits


def _json(path: Path) -> Any:
    return json.loads(read_text(path))


def _example(request: str, intent: str) -> Example:
    return Example(" ".join(request.split()) + "\nIntent:", _label(intent))


def _label(intent: str) -> str:
    return intent.replace("_", " ").lower().removesuffix("?")


def _distinct(rows: list[Example]) -> list[Example]:
    return list({key_of(example): example for example in rows}.values())
