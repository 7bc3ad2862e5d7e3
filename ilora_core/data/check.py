"""`python data_prep.py check`: what a run would read from --data."""

import itertools
from collections.abc import Iterator, Sequence
from statistics import median
from typing import TYPE_CHECKING

from ilora_core.data.documents import with_title
from ilora_core.data.examples import Example, Task
from ilora_core.data.layouts import Fields
from ilora_core.data.splits import Splits, read_splits, split_files, task_sources
from ilora_core.data.tasks import (
    Sampling,
    check_answers,
    chosen_tasks,
    document_task,
    training_rows,
    with_test,
)
from ilora_core.scoring.answers import infer_metric

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def describe_tasks(
    data: Sequence[str], specs: Sequence[str] | None, fields: Fields, seed: int
) -> Iterator[tuple[Task, dict[str, object]]]:
    """Each task as a run reads it, before any sampling, with its counts and lengths."""
    sources = task_sources(data)
    metrics = chosen_tasks(specs, [], list(sources), " ".join(data))
    for name, splits in read_splits(sources, metrics, {"test", "eval"}, fields).items():
        if "copy of test" in splits:
            splits["eval"] = splits.pop("copy of test")
        if splits["train"][0].is_text:
            task = document_task(name, metrics[name], splits, Sampling(seed=seed))
            counts = {split: len(examples) for split, examples in splits.items()}
            lengths = _lengths([window.answer for window in task.train])
            yield task, {"counts": counts, "metric": task.metric, "window_characters": lengths}
            continue
        splits = with_test(splits, seed)
        metric = metrics[name] or infer_metric([example.answer for example in splits["train"]])
        check_answers(name, metric, splits["test"] + splits.get("eval", []))
        train, split = training_rows(name, splits["train"], splits["test"], "test")
        task = Task(name, metric, train, splits["test"], {}, split=split)
        yield task, _describe(splits, metric, not split_files(sources[name], "test"))


def _describe(splits: Splits, metric: str, is_held_out: bool) -> dict[str, object]:
    splits = {name: splits[name] for name in ("train", "test", "eval") if name in splits}
    trained = {example.prompt for example in splits["train"]}
    examples = splits["train"] + splits["test"]
    return {
        "counts": {name: len(rows) for name, rows in splits.items()},
        "test_is_held_out": is_held_out,
        "metric": metric,
        "prompt_characters": _lengths([example.prompt for example in examples]),
        "answer_characters": _lengths([example.answer for example in examples]),
        "repeats": {name: len(rows) - len(set(rows)) for name, rows in splits.items()},
        "overlap_with_train": {
            name: sum(example.prompt in trained for example in rows)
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
