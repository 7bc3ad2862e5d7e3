"""Opening what earlier releases stored. No other file knows of formats.

`upgrade` gives a stored config.json every setting that came later, with the value that the run
really had. So a new flag, or a changed default, needs one line in the tables below.

The rest is how the first release read data files, which its runs' digests still describe.
"""

import csv
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ilora_core.cli import Flags, InputError
from ilora_core.data.examples import Example
from ilora_core.data.holdout import held_by_position
from ilora_core.data.layouts import ANSWER_FIELDS, PROMPT_FIELDS, Fields, named_fields
from ilora_core.data.splits import split_files, task_sources
from ilora_core.data.tables import Row, json_rows, read_records, read_rows, text_field
from ilora_core.data.tasks import digest, task_name
from ilora_core.data.text import read_text
from ilora_core.data.turns import Chat, example_of, turn

FORMAT = 2
UNKNOWN = "unknown"  # in place of a digest that the run did not record

# What a run of format 1 had, where its config.json does not say: by study, and by method.
_REPLAY = {"replay_share": None, "balanced_memory": False, "own_samples": 0, "kl_weight": 3.0}
_PROMPTS = {"with_lora": False, "lora_lr_ratio": 0.07}
_FORMAT_1: dict[str, Flags] = {
    "both": {"revision": None, "encoding": None, "chosen": []},
    "continual": {
        "train_turns": "last",
        "device": None,
        "quantize": None,
        "shard": False,
        "mixed_precision": False,
        "compile": False,
        "lora_targets": None,
        "eval_every": None,
        "patience": None,
        "order": None,
        "keeps_best": False,
        "verdict": False,
        "questions": None,
    },
    "bert": {
        "device": None,
        "dtype": "float32",
        "general_test": None,
        "blimp": None,
        "lama": None,
        "memory_colors": None,
        "max_probe": 30,
        "reader": 2,
    },
    "ilora": _REPLAY | {"mse_layers": "last"},
    "er": _REPLAY,
    "surprise_replay": {"balanced_memory": False},
    "l2p": _PROMPTS | {"diversify": False},
    "progressive_prompts": _PROMPTS,
    "study": {
        "max_pairs": None,
        "max_facts": None,
        "adapters_lr": None,
        "ilora_lr": None,
        "demo": False,
    },
}
# The flags that a run of either format may lack, by method.
_NEWEST: dict[str, Flags] = {"lama": {"own_answers": False}}


def upgrade(config: Flags, folder: Path) -> Flags:
    """A stored config.json, as today's code would have written it for the same run."""
    if config["format"] not in (1, FORMAT):
        found = f"{folder} has format {config['format']}, and this version reads up to {FORMAT}"
        raise InputError(f"{found}; upgrade, or use another folder")
    config = _NEWEST.get(config["method"], {}) | config
    if config["format"] == FORMAT:
        return config
    study = "continual" if "max_answer_tokens" in config else "bert"
    config = _FORMAT_1["both"] | _FORMAT_1[study] | _FORMAT_1.get(config["method"], {}) | config
    versions, new_digests = config.get("versions", {}) | {"is_shipped": True}, ["tokenizer"]
    if study == "continual":
        config["data"] = config["data"] and [config["data"]]
        config["reader"] = int(versions.get("reader", 1))
        new_digests += [f"{task_name(spec)}/turns" for spec in config["tasks"]]
    digests = config["digests"] | dict.fromkeys(new_digests, UNKNOWN)
    return config | {"format": FORMAT, "study": study, "versions": versions, "digests": digests}


# How the first release read a task's file. It passed over system prompts, histories, options, tool
# calls, reasoning and marks of bad answers.


def first_release_digest(name: str, stored: Flags, settings: Flags) -> str | None:
    """The digest that the first release gave "<task>/<split>", if the stored run is one of its."""
    if stored.get("reader") != 1 or "/" not in name:
        return None
    task, _, split = name.rpartition("/")
    folder = task_sources(settings["data"] or []).get(task, Path())
    fields = named_fields(
        settings["prompt_field"], settings["answer_field"], settings["encoding"], 1
    )
    prompts = set(fields.prompt or [names[-1] for names in PROMPT_FIELDS])
    answers = {fields.answer} if fields.answer else set(ANSWER_FIELDS)
    try:
        is_held_out = split != "eval" and not split_files(folder, "test")
        examples = [
            _example_then(row, place, task, fields)
            for path in split_files(folder, "train" if is_held_out else split)
            for place, row in read_records(
                path,
                lambda names: bool(names & prompts and names & answers),
                "",
                "data",
                fields.encoding,
                True,
            )
        ]
        if is_held_out:
            held = held_by_position(examples, settings["data_seed"])
            examples = [e for e in examples if (e.prompt in held) == (split == "test")]
    except (InputError, LookupError, TypeError, AttributeError):  # it could not read this file
        return None
    return digest(examples)


def _example_then(row: Row, place: str, task: str, fields: Fields) -> Example:
    names = fields.prompt or _prompt_fields_then(row)
    if isinstance(row[names[0]], list):
        turns = _turns_then(row[names[0]], place)
    else:
        texts = [text_field(row, name, place) for name in names if row[name] is not None]
        turns = [turn("user", "\n".join(filter(str.strip, texts)))]
    if turns[-1]["role"] != "assistant":
        name = fields.answer or [name for name in ANSWER_FIELDS if name in row][0]
        if isinstance(row[name], list):
            turns += _turns_then(row[name], place)
        else:
            turns.append(turn("assistant", text_field(row, name, place)))
    source = str(row["source"]) if isinstance(row.get("source"), str) else ""
    return example_of(Chat(turns, []), source, task)


def _prompt_fields_then(row: Row) -> tuple[str, ...]:
    if "prompt" in row and ("answer" in row or "messages" not in row):
        return ("prompt",)
    present = [names for names in PROMPT_FIELDS[1:] if row.keys() >= set(names)]
    return sorted(present, key=len, reverse=True)[0]


def _turns_then(items: list[Row], place: str) -> list[Row]:
    return [turn(i["role"].strip().lower(), text_field(i, "content", place)) for i in items]


# How the first release read captions: by a file's suffix alone, and with fewer names for a field.

_TEXT_FIELDS = ("caption", "phrase", "text")
_IMAGE_FIELDS = ("image_id", "image", "image_url", "url")


def first_release_texts(path: Path, add: Callable[[str, object], None], encoding: str) -> None:
    """Hand each text of a file to `add`, with its image or None."""

    def take(pairs: list[tuple[str, Any]]) -> bool:
        row = {key.strip().lower(): value for key, value in pairs}
        image = next((row[name] for name in _IMAGE_FIELDS if name in row), None)
        texts = next((row[name] for name in (*_TEXT_FIELDS, "captions") if name in row), None)
        texts = texts if isinstance(texts, list) else [texts]
        images = row.get("image_urls") or [image] * len(texts)
        for text, its_image in zip(texts, images, strict=False):
            if isinstance(text, str):
                add(text, its_image)
        return True

    content, suffix = read_text(path, encoding), path.suffix.lower()
    lines = content.split("\n")
    head = [row for sign in ",;\t" for row in csv.reader(lines[:20], delimiter=sign)]
    names = [name for name in _TEXT_FIELDS if name in (c.strip().lower() for r in head for c in r)]
    if suffix in (".json", ".jsonl"):
        for _, row in json_rows(path, content, object_pairs_hook=take):
            take([("text", row)])
    elif suffix in (".csv", ".tsv") and names:
        for _, row in read_rows(path, names[:1], _IMAGE_FIELDS, encoding=encoding):
            take(list(row.items()))
    elif suffix in (".csv", ".tsv"):  # Conceptual Captions: a caption and a URL, in either order
        for line in filter(str.strip, lines):
            cells = [cell.strip() for cell in line.split("\t") if cell.strip()]
            cells.sort(key=lambda cell: re.match(r"\w+://", cell) is not None)
            add(cells[0], cells[-1])
    else:
        for line in lines:
            if not re.fullmatch(r"\s*(= .* =\s*)?", line):  # WikiText's headings, then its marks
                add(re.sub(r" @([-,.])@ ", r"\1", line).replace("<unk>", ""), None)
