"""A task's files to its splits: train, test and eval, each of them whole."""

import contextlib
import filecmp
from pathlib import Path

from ilora_core.cli import InputError, say
from ilora_core.data.documents import document_files, unread_remarks
from ilora_core.data.examples import Example
from ilora_core.data.fields import Remarks, read_file
from ilora_core.data.holdout import hold_out
from ilora_core.data.layouts import Fields
from ilora_core.data.splits import folder_remarks, require_whole, split_files
from ilora_core.data.tables import SUFFIXES

Splits = dict[str, list[Example]]


def read_splits(
    sources: dict[str, Path], metrics: dict[str, str], wanted: set[str], fields: Fields, seed: int
) -> dict[str, Splits]:
    """Each task's train split and those `wanted`, whole. Says what it passes over."""
    tasks, found = {}, set()
    for name, metric in metrics.items():
        remarks = Remarks()
        splits = _read_task(sources[name], name, wanted, fields, remarks)
        if metric == "sari":
            remarks.unused.pop("source", None)
        for line in remarks.lines(fields):
            say(f"{name}: {line}")
        _require_one_kind(name, splits)
        # A test part is held out for --split eval too, so that tuning never sees it.
        if not splits["train"][0].is_text and not split_files(sources[name], "test"):
            splits["train"], splits["test"] = hold_out(
                splits["train"], "test", seed, fields.separates_splits
            )
        for split in wanted & splits.keys():
            if not fields.is_older and _is_unlabelled(splits[split], splits["train"]):
                fix = f"move the {split} file away, and a part of train is held out in its place"
                raise InputError(f"{name}: every {split} answer is -1, which means no label; {fix}")
        tasks[name] = splits
        found |= remarks.added
    if missing := [name for name in fields.added if name not in found]:
        raise InputError(f"--prompt-field +{missing[0]}: no row has that field; check its spelling")
    return tasks


def _read_task(
    folder: Path, name: str, wanted: set[str], fields: Fields, remarks: Remarks
) -> Splits:
    def read(paths: list[Path], remarks: Remarks) -> list[Example]:
        return [example for path in paths for example in read_file(path, name, fields, remarks)]

    if documents := document_files(folder):
        for line in unread_remarks(folder, [path for own in documents.values() for path in own]):
            say(f"{name}: {line}")
        used = [split for split in ("train", *sorted(wanted)) if documents.get(split)]
        return {split: read(documents[split], remarks) for split in used}
    if folder.is_file():
        return {"train": read([folder], remarks)}
    if not split_files(folder, "train"):
        fix = f"add train.jsonl, or another of {', '.join(SUFFIXES)}"
        raise InputError(f"{folder} has no train file; {fix}")
    files = {
        s: split_files(folder, s) for s in ("train", "test", "eval") if s in {"train", *wanted}
    }
    for split in [] if fields.is_older else files:
        require_whole(folder, split)
    for line in folder_remarks(folder):
        say(line)
    splits: Splits = {split: read(paths, remarks) for split, paths in files.items() if paths}
    # A run that does not score the test file, or does not use eval, is not stopped by its faults.
    with contextlib.suppress(InputError, OSError):
        evals, tests = split_files(folder, "eval"), split_files(folder, "test")
        if "eval" in splits:
            is_copy = set(splits["eval"]) <= set(splits.get("test") or read(tests, Remarks()))
        else:
            is_copy = bool(evals and tests) and filecmp.cmp(evals[0], tests[0], shallow=False)
        if is_copy:
            say(f"{name}: {evals[0].name} is the same as {tests[0].name}, so it is never tuned on")
            if "eval" in splits:
                splits["copy of test"] = splits.pop("eval")
    return splits


def _require_one_kind(name: str, splits: Splits) -> None:
    """Documents may be scored on text or on questions, but answers only on answers."""
    for split, examples in splits.items():
        if not examples:
            raise InputError(f"{name}: its {split} files hold no text; add some")
        is_text = {example.is_text for example in examples}
        if len(is_text) > 1 or (True in is_text and not splits["train"][0].is_text):
            fix = "give every row an answer, or move the files with none away"
            raise InputError(f"{name}: its {split} rows include text with no answer; {fix}")


def _is_unlabelled(examples: list[Example], train: list[Example]) -> bool:
    is_blank = all(example.answer.strip() in ("-1", "-1.0") for example in examples)
    return is_blank and not all(example.answer == examples[0].answer for example in train)
