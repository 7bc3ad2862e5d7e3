"""Which tasks --data holds, and which files are their splits."""

import re
from pathlib import Path

from ilora_core.cli import InputError
from ilora_core.data.tables import SUFFIXES, file_format

SPLITS = ("train", "test", "eval")
_STEMS = {"train": "train", "test": "test", "eval": "(?:eval|validation|valid|val|dev)"}
_SHARD = r"-(\d+)-of-(\d+)"
_FORMATS = f"{', '.join(SUFFIXES)}, with or without .gz"


def _stem(path: Path) -> str:
    unpacked = path.with_suffix("") if path.suffix.lower() == ".gz" else path
    return unpacked.stem


def available_tasks(data: Path) -> list[str]:
    """The names of a folder's task folders, or the one task that a file is."""
    layout = "give a file, or the folder that holds one folder per task, each with a train file"
    if data.is_file():
        if file_format(data) not in SUFFIXES:
            raise InputError(f"--data {data} is not a file that a run can read; use {_FORMATS}")
        return [_stem(data)]
    if not data.is_dir():
        raise InputError(f"--data {data}: no such folder or file; {layout}")
    paths = sorted(path for path in data.iterdir() if not path.name.startswith((".", "__")))
    if names := [path.name for path in paths if path.is_dir()]:
        return sorted(names)
    fix = layout
    if any(_named_files(data, "train")):
        fix = f"pass --data {data.resolve().parent} --tasks {data.resolve().name}"
    elif files := [path for path in paths if file_format(path) in SUFFIXES]:
        fix = f"pass one file, as in --data {files[0]}"
    raise InputError(f"--data {data} holds no task folder; {fix}")


def _named_files(folder: Path, split: str) -> list[Path]:
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    name = rf"{_STEMS[split]}({_SHARD}.*)?"
    return [p for p in paths if re.fullmatch(name, _stem(p).lower()) and file_format(p) in SUFFIXES]


def split_files(folder: Path, split: str) -> list[Path]:
    """A split's file, or its shards as Hugging Face names them, or none."""
    files = _named_files(folder, split)
    # A workbook or an archive often lies beside the file that was made from it.
    files = [p for p in files if p.suffix.lower() not in (".xlsx", ".gz", ".ndjson")] or files
    if not files and (misnamed := _meant_for(folder, split)):
        path, kind = misnamed[0], file_format(misnamed[0])
        if kind in SUFFIXES:
            name = split + path.name[len(_stem(path)) :]
            raise InputError(f"{path} is not read, because of its name; rename it to {name}")
        fix = f"save it as {split} with one of {_FORMATS}, or move it away"
        raise InputError(f"{path} is not a file that a run can read; {fix}")
    if len({re.sub(rf"{_SHARD}[^.]*", "-", path.name) for path in files}) > 1:
        raise InputError(f"{folder} has both {files[0].name} and {files[-1].name}; keep one")
    return files


def _meant_for(folder: Path, split: str) -> list[Path]:
    """The files whose name opens with the split's, as a word: train_2.jsonl, but not values.txt."""
    word = rf"{_STEMS[split]}(ing|uation|elopment|set|data)?(?![a-z])"
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return [path for path in paths if re.match(word, path.name.lower())]


def folder_remarks(folder: Path) -> list[str]:
    """A line for each split with missing shards, and for each data file that is passed over."""
    remarks = []
    for split in SPLITS:
        named = _named_files(folder, split)
        try:
            files = split_files(folder, split)
        except InputError as error:  # it stops only a run that reads this split
            remarks += [str(error)] if split == "eval" else []
            continue
        if missing := _missing_shards(files):
            remarks.append(f"{folder} lacks {missing}; fetch the missing shards, or go on without")
        word = re.compile(rf"(?<![a-z]){_STEMS[split]}(?![a-z])")
        similar = [p for p in folder.iterdir() if word.search(p.name.lower())]
        for path in sorted({*named, *similar, *_meant_for(folder, split)} - set(files)):
            if file_format(path) in SUFFIXES and not path.name.startswith((".", "~")):
                fix = f"move its rows into {files[0].name}" if files else f"name it {split}"
                remarks.append(f"{path} is not read; to use it, {fix}")
    return remarks


def _missing_shards(files: list[Path]) -> str:
    shards = [found for path in files if (found := re.search(_SHARD, path.name))]
    if not shards:
        return ""
    numbers, count = {int(shard[1]) for shard in shards}, int(shards[0][2])
    if len(numbers) >= count:
        return ""
    first = 1 if count in numbers else 0  # some count from 1
    number = next(n for n in range(first, count + first) if n not in numbers)
    shard = shards[0]
    name = f"{shard.string[: shard.start()]}-{number:0{len(shard[1])}}-of-{shard[2]}"
    more = count - len(numbers) - 1
    return f"the shard {name} and {more} more" if more else f"the shard {name}"
