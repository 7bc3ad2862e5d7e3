"""--data to splits: which tasks it holds, which files are their splits, and reading those."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ilora_core.cli import InputError, say
from ilora_core.data.documents import (
    DOCUMENT_SUFFIXES,
    document_files,
    unread_remarks,
    visible_entries,
    visible_files,
)
from ilora_core.data.examples import Example
from ilora_core.data.fields import Remarks, read_file
from ilora_core.data.layouts import Fields
from ilora_core.data.overlap import MONTHS
from ilora_core.data.tables import SUFFIXES, file_format, read_text

SPLITS = ("train", "test", "eval")
_STEMS = {"train": "train", "test": "test", "eval": "(?:eval|validation|valid|val|dev)"}
_SHARD = r"-(\d+)-of-(\d+)"
_FORMATS = f"{', '.join(SUFFIXES + DOCUMENT_SUFFIXES)}, with or without .gz"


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
    files = [source for source in sources.values() if source.is_file() or _saved_files(source)]
    for file in files if len(files) > 1 else []:
        if re.fullmatch(f"(.*[-_.])?({_STEMS['test']}|{_STEMS['eval']})", _stem(file).lower()):
            fix = "for one task, pass a folder whose files are named train, test and eval"
            raise InputError(f"--data: {file} would be trained on as a task of its own; {fix}")
    return sources


def _sources_in(path: Path) -> list[Path]:
    """A file is a task, as is a folder of documents or with a train file. Others hold tasks."""
    if path.is_file():
        if file_format(path) not in SUFFIXES + DOCUMENT_SUFFIXES:
            raise InputError(f"--data {path} is not a file that a run can read; use {_FORMATS}")
        return [path]
    if not path.is_dir():
        raise InputError(f"--data {path}: no such folder or file; give the place where it is now")
    inside = sorted(visible_entries(path), key=_natural_order)
    folders = [p for p in inside if p.is_dir()]
    if (path / "dataset_dict.json").is_file() or _saved_files(path / "train"):
        return [path]
    if _named_files(path, "train") and not any(_named_files(f, "train") for f in folders):
        return [path]
    if document_files(path):
        return [path]
    files = [p for p in inside if file_format(p) in SUFFIXES]
    if not folders and not files:
        raise InputError(f"--data {path} holds no task folder and no data file; use {_FORMATS}")
    has_tasks = any(_named_files(folder, "train") or document_files(folder) for folder in folders)
    return folders if has_tasks else files or folders


def unread_files(data: Sequence[str]) -> list[str]:
    """A line for each data file or document that lies beside a folder's task folders."""
    return [
        f"{file} is not read, since it lies beside folders of tasks; to use it, name it in --data"
        for path in map(Path, data)
        if (sources := _sources_in(path))[0].is_dir() and sources != [path]
        for file in sorted(path.glob("[!.~]*"))
        if file_format(file) in SUFFIXES + DOCUMENT_SUFFIXES and str(file) not in data
    ]


def _natural_order(path: Path) -> tuple[list[str], str]:
    """A key that sorts week-2 before week-10, march before april, and first of all by any year."""
    name = path.name.lower()
    years = re.findall(r"(?<!\d)20\d\d(?!\d)", name)
    for number, month in enumerate(MONTHS.split(), 1):
        name = re.sub(rf"(?<![a-z]){month[:3]}({month[3:]})?(?![a-z])", f"{number} ", name)
    return years, re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def _saved_files(folder: Path) -> list[Path]:
    """The Arrow files of a folder that Hugging Face's `save_to_disk` wrote, or none."""
    state = folder / "state.json"
    if not (state.is_file() and (folder / "dataset_info.json").is_file()):
        return []
    try:
        listed = json.loads(read_text(state))["_data_files"]
        return [folder / Path(entry["filename"]).name for entry in listed]
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{state} lists no data files; call save_to_disk again") from None


def _named_files(folder: Path, split: str) -> list[Path]:
    if saved := _saved_files(folder):
        return saved if split == "train" else []
    files = []
    for path in sorted(folder.iterdir()) if folder.is_dir() else []:
        if re.fullmatch(rf"{_STEMS[split]}({_SHARD}.*)?", _stem(path).lower()):
            files += [path] if file_format(path) in SUFFIXES else _saved_files(path)
    return files


def split_files(folder: Path, split: str) -> list[Path]:
    """A split's file, or its shards as Hugging Face names them, or none."""
    files = _named_files(folder, split)
    # A workbook or an archive often lies beside the file that was made from it.
    originals = (".xlsx", ".gz", ".ndjson", ".arrow")
    files = [p for p in files if p.suffix.lower() not in originals] or files
    if not files and (misnamed := _meant_for(folder, split)):
        path, kind = misnamed[0], file_format(misnamed[0])
        if kind in SUFFIXES or _saved_files(path):
            name = split + path.name[len(_stem(path)) :]
            raise InputError(f"{path} is not read, because of its name; rename it to {name}")
        fix = f"save it as {split} with one of {', '.join(SUFFIXES)}, or move it away"
        raise InputError(f"{path} is not a file that a run can read; {fix}")
    if len({path.with_name(re.sub(rf"{_SHARD}[^.]*", "-", path.name)) for path in files}) > 1:
        first, last = (path.relative_to(folder) for path in (files[0], files[-1]))
        raise InputError(f"{folder} has both {first} and {last}; keep one")
    return files


def _meant_for(folder: Path, split: str) -> list[Path]:
    """The files whose name opens with the split's, as a word: train_2.jsonl, but not values.txt."""
    word = rf"{_STEMS[split]}(ing|uation|elopment|set|data)?(?![a-z])"
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return [path for path in paths if re.match(word, path.name.lower())]


def folder_remarks(folder: Path) -> list[str]:
    """A line for each data file that is passed over."""
    remarks = []
    for split in SPLITS:
        named = _named_files(folder, split)
        try:
            files = split_files(folder, split)
        except InputError as error:  # it stops only a run that reads this split
            remarks += [str(error)] if split == "eval" else []
            continue
        word = re.compile(rf"(?<![a-z]){_STEMS[split]}(?![a-z])")
        similar = [p for p in folder.iterdir() if word.search(p.name.lower())]
        for path in sorted({*named, *similar, *_meant_for(folder, split)} - set(files)):
            if file_format(path) in SUFFIXES and not path.name.startswith((".", "~")):
                fix = f"move its rows into {files[0].name}" if files else f"name it {split}"
                remarks.append(f"{path} is not read; to use it, {fix}")
    return remarks


def require_whole(folder: Path, split: str) -> None:
    """Refuse a split that lacks a shard, has one twice, or has a further part that is not read."""
    files = split_files(folder, split)
    for path in _meant_for(folder, split) if files else []:
        is_part = re.fullmatch(
            r"[a-z]+[-_. ]*(part|shard|split)?[-_ ]?\d{1,2}", _stem(path).lower()
        )
        if is_part and file_format(path) in SUFFIXES:
            fix = f"move its rows into {files[0].name}, or move it out of the folder"
            raise InputError(f"{path} is not read, because of its name; {fix}")
    shards = [found for path in files if path.exists() and (found := re.search(_SHARD, path.name))]
    if not shards:
        return
    first, count = shards[0], int(shards[0][2])
    numbers = {int(shard[1]) for shard in shards}
    if len(numbers) < len(shards) or any(int(shard[2]) != count for shard in shards):
        raise InputError(f"{files[0].parent} has two sets of {split} shards; keep one")
    if len(numbers) < count:
        start = 1 if count in numbers else 0  # some count from 1
        number = next(n for n in range(start, count + start) if n not in numbers)
        name = f"{first.string[: first.start()]}-{number:0{len(first[1])}}-of-{first[2]}"
        more = f" and {count - len(numbers) - 1} more" if count - len(numbers) > 1 else ""
        fix = "fetch what is missing, or pass one shard as --data"
        raise InputError(f"{files[0].parent} lacks the shard {name}{more}; {fix}")


# A task's files to its splits: train, test and eval, each of them whole.

Splits = dict[str, list[Example]]


def read_splits(
    sources: dict[str, Path], metrics: dict[str, str], wanted: set[str], fields: Fields
) -> dict[str, Splits]:
    """Each task's splits, whole. Says what it passes over.

    A faulty test or eval file stops the run only if that split is `wanted`, and is else empty.
    """
    tasks, found = {}, set()
    for name, metric in metrics.items():
        remarks = Remarks()
        tasks[name] = _read_task(sources[name], name, wanted, fields, remarks)
        if metric == "sari":
            remarks.unused.pop("source", None)
        for line in remarks.lines(fields):
            say(f"{name}: {line}")
        found |= remarks.added
    if tasks and (missing := [name for name in fields.added if name not in found]):
        raise InputError(f"--prompt-field +{missing[0]}: no row has that field; check its spelling")
    return tasks


def _read_task(
    source: Path, name: str, wanted: set[str], fields: Fields, remarks: Remarks
) -> Splits:
    documents = document_files(source)
    if documents:
        for line in unread_remarks(source, [path for own in documents.values() for path in own]):
            say(f"{name}: {line}")
    elif source.is_dir():
        if not split_files(source, "train"):
            fix = f"add train.jsonl, or another of {', '.join(SUFFIXES)}"
            raise InputError(f"{source} has no train file; {fix}")
        for line in folder_remarks(source):
            say(line)

    def files_of(split: str) -> list[Path]:
        if documents:
            return documents.get(split, [])
        if source.is_file():
            return [source] if split == "train" else []
        require_whole(source, split)
        return split_files(source, split)

    splits: Splits = {}
    for split in SPLITS:
        is_wanted = split == "train" or split in wanted
        own = remarks if is_wanted else Remarks(first_option=remarks.first_option)
        try:
            if paths := files_of(split):
                splits[split] = [e for path in paths for e in read_file(path, name, fields, own)]
                _check_split(name, split, splits)
        except (InputError, OSError):
            if is_wanted:
                raise
            splits[split] = []
    if not documents and splits.get("eval") and set(splits["eval"]) <= set(splits.get("test", [])):
        eval_file, test_file = (files_of(split)[0].name for split in ("eval", "test"))
        say(f"{name}: {eval_file} is the same as {test_file}, so it is never tuned on")
        splits["copy of test"] = splits.pop("eval")
    return splits


def _check_split(name: str, split: str, splits: Splits) -> None:
    examples, train = splits[split], splits["train"]
    if not examples:
        raise InputError(f"{name}: its {split} files hold no text; add some")
    # Documents may be scored on text or on questions, but answers only on answers.
    is_text = {example.is_text for example in examples}
    if len(is_text) > 1 or (True in is_text and not train[0].is_text):
        fix = "give every row an answer, or move the files with none away"
        raise InputError(f"{name}: its {split} rows include text with no answer; {fix}")
    is_unlabelled = all(example.answer.strip() in ("-1", "-1.0") for example in examples)
    if split != "train" and is_unlabelled and any(e.answer != examples[0].answer for e in train):
        fix = f"move the {split} file away, and a part of train is held out in its place"
        raise InputError(f"{name}: every {split} answer is -1, which means no label; {fix}")


def source_digest(source: Path, fields: Fields) -> str:
    """A digest of a task's files, and of the flags that say how they are read."""
    digest = hashlib.sha256(repr((fields.prompt, fields.added, fields.answer)).encode())
    digest.update(repr(fields.encoding).encode())
    for path in [source] if source.is_file() else visible_files(source):
        with contextlib.suppress(OSError), path.open("rb") as file:  # reading it says what is wrong
            digest.update(os.fsencode(path.relative_to(source).as_posix()))
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
