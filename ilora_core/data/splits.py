"""Which tasks --data holds, and which files are their splits."""

import os
import re
from collections.abc import Sequence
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


def task_sources(data: Sequence[str]) -> dict[str, Path]:
    """Each task that these paths hold, in order, with its file or its folder."""
    sources: dict[str, Path] = {}
    for source in (source for path in data for source in _sources_in(Path(path))):
        if any(source.samefile(earlier) for earlier in sources.values()):
            continue
        name = _stem(source) if source.is_file() else Path(os.path.abspath(source)).name
        if name in sources:  # as with march/chats.jsonl and april/chats.jsonl
            name = f"{source.resolve().parent.name}-{name}"
        if name in sources:
            raise InputError(f"--data: {source} and {sources[name]} have one name; rename one")
        sources[name] = source
    files = [source for source in sources.values() if source.is_file()]
    for file in files if len(files) > 1 else []:
        if re.fullmatch(f"(.*[-_.])?({_STEMS['test']}|{_STEMS['eval']})", _stem(file).lower()):
            fix = "for one task, pass a folder whose files are named train, test and eval"
            raise InputError(f"--data: {file} would be trained on as a task of its own; {fix}")
    return sources


def _sources_in(path: Path) -> list[Path]:
    """A file is a task, as is a folder with a train file. Any other folder holds tasks."""
    if path.is_file():
        if file_format(path) not in SUFFIXES:
            raise InputError(f"--data {path} is not a file that a run can read; use {_FORMATS}")
        return [path]
    if not path.is_dir():
        raise InputError(f"--data {path}: no such folder or file; give the place where it is now")
    inside = sorted(p for p in path.iterdir() if not p.name.startswith((".", "__", "~")))
    folders = [p for p in inside if p.is_dir()]
    if _named_files(path, "train") and not any(_named_files(f, "train") for f in folders):
        return [path]
    files = sorted((p for p in inside if file_format(p) in SUFFIXES), key=_with_numbers_in_order)
    if not folders and not files:
        raise InputError(f"--data {path} holds no task folder and no data file; use {_FORMATS}")
    return folders or files


def _with_numbers_in_order(path: Path) -> str:
    """A name that sorts week-2 before week-10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), path.name)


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
