"""Plain text as data: finding documents, and cutting them into windows that a model can read."""

import bisect
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ilora_core.cli import InputError
from ilora_core.data.examples import Example
from ilora_core.data.layouts import ANY_ANSWER, ANY_PROMPT
from ilora_core.data.tables import (
    SUFFIXES,
    Row,
    file_format,
    open_unpacked,
    read_records,
    read_text,
    text_field,
)
from ilora_core.data.turns import has_text
from ilora_core.scoring.answers import word_count

DOCUMENT_SUFFIXES: tuple[str, ...] = (
    ".txt",
    ".md",
    ".markdown",
    ".mdx",
    ".qmd",
    ".rmd",
    ".text",
    ".rst",
    ".adoc",
)
DOCUMENT_SUFFIXES += (".org",)
# About 450 tokens of English. A limit in bytes gives every model the same windows.
WINDOW_BYTES = 2000
_SPLIT_NAMES = {"train": "train", "test": "test"}
_SPLIT_NAMES |= dict.fromkeys(["eval", "validation", "valid", "val", "dev"], "eval")
# The last word in the name of a field that may stand beside `text`. Any other could be an answer.
_DESCRIPTIONS = {"text", "title", "id", "idx", "url", "source", "path", "file", "date", "timestamp"}
_DESCRIPTIONS |= {"author", "license", "meta", "metadata"}
_ABBREVIATIONS = "Dr Mr Mrs Ms Prof St Mt Jr Sr No Nos Fig Vol Gen Rev vs approx ca cf e.g i.e pp"
_NO_ABBREVIATION = "".join(rf"(?<!\b{re.escape(word)}\.)" for word in _ABBREVIATIONS.split())
_STOP = rf"(?<=[.!?])(?<!\b[A-Z]\.){_NO_ABBREVIATION}|(?<=[.!?][\"”’)])"
_SENTENCE_END = rf"(?:{_STOP})(?=\s+[^\sa-z])|(?<=[。！？])"
_FRONT_MATTER = r"\A\s*(?:---|\+\+\+)[ \t]*\n(?s:.*?)\n(?:---|\+\+\+|\.\.\.)[ \t]*$"
_UNDERLINED = r"^(\S.*)\n(?:={3,}|-{3,}|~{3,})[ \t]*$"  # a heading
_NOT_PROSE = [
    _FRONT_MATTER,
    r"^[ \t]*(```+|~~~+(?=\S*\n\S))(?s:.*?)(?:^[ \t]*\1[`~]*[ \t]*$|\Z)",  # a block of code
    r"(?is:<!--.*?-->|^#\+begin_src.*?^#\+end_src|^<(script|style|pre)\b.*?</\1>)",
    _UNDERLINED,
    r"^(?:#+ |=+ |#\+|\.\. |\[.+\]: |import .* from ).*",  # a heading, or a line of markup
    r"^[ \t]*\|.*|^.* \| .* \| .*",  # a table's row
    r"(?<=\n\n)(?: {4}|\t)(?![ \t]*(?:[-*+]|\d+\.) ).*(?:\n(?: {4}|\t).*)*",  # indented code
]
# Where a text may be cut, the best first: at a paragraph, a sentence, a line, a word, anywhere.
_CUTS = (r"(?<=\S)(?=[ \t]*\n\s*\n)", _SENTENCE_END, r"(?=\n)", r"(?= )", r"(?<=.)")


def _split_name(path: Path) -> str | None:
    return _SPLIT_NAMES.get(re.split(r"\.|-\d+-of-", path.name.lower())[0])


def _is_no_content(folder: Path) -> bool:
    """Whether a folder holds runs, a model or installed packages, and nothing that a user wrote."""
    if folder.name == "runs" and any(map(_is_run, folder.iterdir())):
        return True  # with the analyses of those runs
    is_installed = any((folder / mark).exists() for mark in ("pyvenv.cfg", "conda-meta"))
    is_installed |= folder.name in ("node_modules", "site-packages")
    return is_installed or _is_run(folder) or any(folder.glob("*.safetensors"))


def _is_run(folder: Path) -> bool:
    config = folder / "config.json"
    return config.is_file() and b'"digests"' in config.read_bytes()


def visible_entries(folder: Path) -> list[Path]:
    entries = sorted(p for p in folder.iterdir() if not p.name.startswith((".", "__", "~")))
    return [path for path in entries if not (path.is_dir() and _is_no_content(path))]


def visible_files(folder: Path, walked: set[Path] | None = None) -> list[Path]:
    """The files in a folder and below it. A linked folder is followed, but only once."""
    walked = {folder.resolve()} if walked is None else walked
    files = []
    for path in visible_entries(folder):
        if not path.is_dir():
            files.append(path)
        elif path.resolve() not in walked:
            walked.add(path.resolve())
            files += visible_files(path, walked)
    return files


def _holds_rows(path: Path) -> bool:
    """Whether this is a data file, and not one of settings such as package.json."""
    if file_format(path) != ".json":
        return file_format(path) in SUFFIXES
    with open_unpacked(path) as file:
        start = file.read(4096).replace(b"\0", b"")
    names = "|".join(ANY_PROMPT - {"source", "context", "input"} | {"data", "instances"})
    return re.search(rf'\A\W*\[\s*{{|"({names})"\s*:'.encode(), start, re.IGNORECASE) is not None


def document_files(source: Path) -> dict[str, list[Path]]:
    """The files of each split, if this is a document or a folder of documents; else nothing.

    All documents are trained on, and a data file named test or eval is scored. A test.txt counts as
    a split only if there is nothing but train.txt beside it: a manual may have a page on tests.
    """
    if source.is_file():
        return {"train": [source]} if file_format(source) in DOCUMENT_SUFFIXES else {}
    files = visible_files(source)
    documents = [path for path in files if file_format(path) in DOCUMENT_SUFFIXES]
    pages = [p for p in documents if not p.name.lower().startswith(("readme", "licen"))]
    data = [path for path in files if documents and _holds_rows(path)]
    named = [path for path in data if _split_name(path) and path.parent == source]
    below = [path for path in data if _split_name(path) and path.parent != source]
    others = [path for path in data if not _split_name(path) and path.parent == source]
    holds_tasks = below and not named and source not in {path.parent for path in pages}
    if not documents or holds_tasks or "train" in map(_split_name, named + below):
        return {}  # this is a data set, or a folder of tasks
    others = [path for path in others if not path.name.lower().startswith("question")]
    if others and not pages:
        return {}
    if others:
        cause = f"{source} holds both data, as {others[0].name}, and documents, as {pages[0].name}"
        fix = "name the data files in --data, or to learn the documents, move the data away"
        raise InputError(f"{cause}; {fix}. Questions to score them by go into test.jsonl")
    if "train" in map(_split_name, pages) and all(map(_split_name, pages)):
        named += [path for path in pages if path.parent == source]
        documents = pages
    scored = {split: [p for p in named if _split_name(p) == split] for split in ("test", "eval")}
    return {"train": [p for p in documents if p not in scored["test"] + scored["eval"]], **scored}


def unread_remarks(source: Path, read: Sequence[Path]) -> list[str]:
    """Name each file in a folder of documents that is not read, and each folder that is skipped."""
    files = visible_files(source) if source.is_dir() else []
    by_format: dict[str, list[str]] = {}
    for path in sorted(set(files) - set(read)):
        by_format.setdefault(file_format(path), []).append(str(path.relative_to(source)))
    for folder in sorted({source, *(path.parent for path in files)}) if files else []:
        skipped = sorted(set(folder.iterdir()) - set(visible_entries(folder)))
        by_format.setdefault("/", []).extend(str(path.relative_to(source)) for path in skipped)
    lines = []
    for kind, names in by_format.items():
        fix = "save a document as .txt or .md"
        if kind in SUFFIXES:
            fix = f"questions are scored if they are in {source / 'test.jsonl'}"
        if kind == "/":
            fix = "hidden files, runs, models and installed packages are left out"
        more = f" and {len(names) - 20} more like them" if len(names) > 20 else ""
        if names:
            lines.append(f"not read: {', '.join(names[:20])}{more}; {fix}")
    return lines


def read_document(path: Path, task: str, encoding: str | None) -> list[Example]:
    """A file's windows. Its title is the one that it opens with, or else its name."""
    text = read_text(path, encoding or "utf-8")
    if re.match(r'\s*(\[\s*)?\{\s*"\w+"\s*:', text):
        raise InputError(f"{path} holds JSON and not plain text; rename it to end in .jsonl")
    front = re.match(_FRONT_MATTER, text, re.MULTILINE)
    body = text[front.end() if front else 0 :].lstrip()
    heading = re.match(r"# +(.+)", body) or re.match(_UNDERLINED, body, re.MULTILINE)
    heading = heading or re.search(r"(?m)^title *[:=] *[\"']?([^\"\n]+)", front[0] if front else "")
    name = re.sub(r"[-_]+", " ", Path(path.name.removesuffix(".gz")).stem)
    return windows(heading[1] if heading else name, text, task)


def _records(path: Path, encoding: str | None) -> Iterator[tuple[str, Row]]:
    return read_records(path, {"text"}.issubset, "text", "data", encoding or "utf-8")


def has_text_rows(path: Path, encoding: str | None) -> bool:
    """Whether a data file opens with a row that has a `text`, and no other prompt or answer."""
    try:
        _, row = next(_records(path, encoding))
    except (InputError, StopIteration):
        return False
    return (row.keys() & (ANY_PROMPT | ANY_ANSWER)) - {"source"} == {"text"}


def text_rows(path: Path, task: str, encoding: str | None) -> list[Example]:
    """The windows of a data file in which each row is a document."""
    examples = []
    for place, row in _records(path, encoding):
        for name in filter(None, row):
            if re.split(r"[\W_]+", name)[-1] not in _DESCRIPTIONS:
                fix = (
                    f"pass --answer-field {shlex.quote(name)}, or remove it to train on plain text"
                )
                raise InputError(f"{place}: {name!r} may be the answer to 'text'; {fix}")
        title = text_field(row, "title", place) if has_text(row.get("title")) else ""
        if row.get("text") is not None:
            examples += windows(title, text_field(row, "text", place), task)
    return examples


def windows(title: str, text: str, task: str) -> list[Example]:
    """A document in pieces that end with a paragraph, where that is possible.

    An example's `prompt` is the title, and its `answer` is the window's own text.
    """
    parts, size = [""], 0
    for piece in _pieces(text, _CUTS):
        if size + len(piece.encode()) > WINDOW_BYTES:
            parts.append("")
            size = 0
        parts[-1] += piece
        size += len(piece.encode())
    examples, start, found = [], 0, sentences(text)
    places = [place for place, _ in found]
    for part in parts:
        first, last = (bisect.bisect_left(places, end) for end in (start, start + len(part)))
        start += len(part)
        if own := re.sub(r"\A(\s*\n| (?=\S))", "", part).rstrip():  # this keeps indentation
            window = Example(title.strip()[:200], own, task=task, is_text=True)
            examples.append(replace(window, sentences=tuple(s for _, s in found[first:last])))
    return examples[:-1] + [replace(window, ends_text=True) for window in examples[-1:]]


def _pieces(text: str, cuts: Sequence[str]) -> Iterator[str]:
    if len(text.encode()) <= WINDOW_BYTES:
        yield text
        return
    for part in re.split(cuts[0], text):
        yield from _pieces(part, cuts[1:])


def with_title(window: Example) -> str:
    """A window as it is trained on: after its document's title, unless it opens with that."""
    has_title = window.answer.lstrip("# ").startswith(window.prompt)
    return window.answer if has_title else f"{window.prompt}\n\n{window.answer}"


def sentences(text: str) -> list[tuple[int, str]]:
    """The sentences and list items of a document's prose, each with the place where it starts."""
    for pattern in _NOT_PROSE:  # line breaks take their place, so that no other text moves
        text = re.sub(pattern, lambda found: "\n" * len(found[0]), text, flags=re.MULTILINE)
    breaks = re.finditer(rf"(?m)^[ \t]*(?:[-*+>]|\d+\.) |\n\s*\n|{_SENTENCE_END}|\Z", text)
    found, start = [], 0
    for end in breaks:
        part = text[start : end.start()]
        sentence = " ".join(re.sub(r"!?\[([^]]*)]\([^)]*\)", r"\1", part).split())  # no links
        if word_count(sentence) >= 3 and not sentence.endswith(":"):
            found.append((end.start() - len(part.lstrip()), sentence))
        start = end.end()
    return found
