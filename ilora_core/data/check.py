"""`python data_prep.py check`: what a run would read from --data."""

import contextlib
import io
import itertools
from collections.abc import Iterator
from statistics import median
from typing import TYPE_CHECKING

from ilora_core.cli import Flags
from ilora_core.data.documents import with_title
from ilora_core.data.examples import Example, Task
from ilora_core.data.overlap import untrained
from ilora_core.data.splits import Splits, read_splits, task_sources
from ilora_core.data.tasks import (
    check_answers,
    chosen_tasks,
    fields_of,
    read_tasks,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def describe_tasks(flags: Flags) -> Iterator[tuple[Task, dict[str, object]]]:
    """Each task as a run reads it, before any sampling, with its counts and lengths."""
    sources = task_sources(flags["data"])
    metrics = chosen_tasks(flags["tasks"], [], list(sources), " ".join(flags["data"]))
    with contextlib.redirect_stderr(io.StringIO()):  # `read_tasks` says the same again
        files = read_splits(sources, metrics, {"test", "eval"}, fields_of(flags))
    for task in read_tasks(dict(sources), flags):
        splits = files[task.name]
        if "copy of test" in splits:
            splits["eval"] = splits.pop("copy of test")
        if task.is_text:
            counts = {split: len(examples) for split, examples in splits.items()}
            lengths = _lengths([window.answer for window in task.train])
            yield task, {"counts": counts, "metric": task.metric, "window_characters": lengths}
            continue
        check_answers(task.name, task.metric, splits.get("eval", []))
        facts = {"test_is_held_out": "test" not in splits and task.split != "train"}
        facts["training_score"] = task.split == "train"
        if "test" not in splits:
            splits |= {"train": task.train, "test": task.test}
        yield task, _describe(splits, task.metric) | facts


def _describe(splits: Splits, metric: str) -> dict[str, object]:
    splits = {name: splits[name] for name in ("train", "test", "eval") if name in splits}
    examples = splits["train"] + splits["test"]
    return {
        "counts": {name: len(rows) for name, rows in splits.items()},
        "metric": metric,
        "prompt_characters": _lengths([example.prompt for example in examples]),
        "answer_characters": _lengths([example.answer for example in examples]),
        "repeats": {name: len(rows) - len(set(rows)) for name, rows in splits.items()},
        "overlap_with_train": {
            name: len(rows) - len(untrained(rows, splits["train"]))
            for name, rows in splits.items()
            if name != "train"
        },
    }


def _lengths(texts: list[str]) -> dict[str, float]:
    counts = [len(text) for text in texts]
    return {"min": min(counts), "median": median(counts), "max": max(counts)}


def shown_texts(example: Example) -> dict[str, object]:
    if example.is_text:
        return {"prompt": "", "answer": with_title(example)}
    shown: dict[str, object] = {"prompt": example.prompt, "answer": example.answer}
    if example.references:
        shown["references"] = example.references
    return shown


def shown_tokens(example: Example, tokenizer: "PreTrainedTokenizerBase") -> dict[str, object]:
    """The tokens as the tokenizer spells them, with each stretch that carries loss in ⟦ ⟧."""
    trained = set(example.trained)
    tokens = enumerate(tokenizer.convert_ids_to_tokens(list(example.ids)))
    stretches = []
    for is_trained, group in itertools.groupby(tokens, key=lambda pair: pair[0] in trained):
        text = " ".join(token for _, token in group)
        stretches.append(f"⟦{text}⟧" if is_trained else text)
    return {"tokens": " ".join(stretches), "trained_tokens": len(trained)}
