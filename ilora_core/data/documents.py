"""Plain text as data: finding documents, and cutting them into windows that a model can read."""

import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from ilora_core.cli import InputError
from ilora_core.data.examples import Example
from ilora_core.data.layouts import ANY_ANSWER, ANY_PROMPT
from ilora_core.data.tables import SUFFIXES, Row, file_format, read_records, read_text, text_field
from ilora_core.data.turns import has_text

DOCUMENT_SUFFIXES = (".txt", ".md")
# About 450 tokens of English. A limit in bytes gives every model the same windows.
WINDOW_BYTES = 2000
_SPLIT_NAMES = {"train": "train", "test": "test"}
_SPLIT_NAMES |= dict.fromkeys(["eval", "validation", "valid", "val", "dev"], "eval")
_UNREADABLE = (".pdf", ".doc", ".docx", ".odt", ".rtf", ".html", ".htm", ".rst", ".mdx", ".tex")
# The last word in the name of a field that may stand beside `text`. Any other could be an answer.
_DESCRIPTIONS = {"text", "title", "id", "idx", "url", "source", "path", "file", "date", "timestamp"}
_DESCRIPTIONS |= {"author", "license", "meta", "metadata"}
_SENTENCE_END = r"(?<=[.!?])(?<!\b[A-Z]\.)(?=\s+[^\sa-z])|(?<=[。！？])"
# Where a text may be cut, the best first: at a paragraph, a sentence, a line, a word, anywhere.
_CUTS = (r"(?<=\S)(?=[ \t]*\n\s*\n)", _SENTENCE_END, r"(?=\n)", r"(?= )", r"(?<=.)")


def _split_name(path: Path) -> str | None:
    return _SPLIT_NAMES.get(re.split(r"\.|-\d+-of-", path.name.lower())[0])


def visible_files(folder: Path) -> list[Path]:
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    hidden = (".", "__", "~")
    return [folder / p for p in sorted(paths) if not any(n.startswith(hidden) for n in p.parts)]


def document_files(source: Path) -> dict[str, list[Path]]:
    """The files of each split, if this is a document or a folder of documents; else nothing.

    All documents are trained on, and a data file named test or eval is scored. Only beside a
    train.txt does a test.txt count as a split, since a manual may well have a page on tests.
    """
    if source.is_file():
        return {"train": [source]} if file_format(source) in DOCUMENT_SUFFIXES else {}
    files = visible_files(source)
    documents = [path for path in files if file_format(path) in DOCUMENT_SUFFIXES]
    data = [path for path in files if file_format(path) in SUFFIXES]
    named = [path for path in data if _split_name(path)]
    if any(_split_name(path) == "train" or path.parent != source for path in named):
        return {}  # this is a data set, or a folder of tasks
    own = [p for p in documents if not p.name.lower().startswith(("readme", "licen"))]
    if not documents or (data and len(own) <= len(data) - len(named)):
        return {}
    on_top = [path for path in documents if path.parent == source]
    if "train" in map(_split_name, on_top):
        named += filter(_split_name, on_top)
    scored = {split: [p for p in named if _split_name(p) == split] for split in ("test", "eval")}
    return {"train": [p for p in documents if p not in scored["test"] + scored["eval"]], **scored}


def unread_remarks(source: Path, read: Sequence[Path]) -> list[str]:
    """A line for the files in a folder of documents that look like content, and are not read."""
    others = sorted(set(visible_files(source)) - set(read))
    others = [path for path in others if file_format(path) in (*_UNREADABLE, *SUFFIXES)]
    if not others:
        return []
    fix = "save documents as .txt or .md, and name a file of questions test.jsonl"
    return [f"{len(others)} files are not read, such as {others[0]}; {fix}"]


def read_document(path: Path, task: str, encoding: str | None) -> list[Example]:
    """A file's windows. Its title is its opening Markdown heading, or else its name."""
    text = read_text(path, encoding or "utf-8")
    if re.match(r'\s*(\[\s*)?\{\s*"\w+"\s*:', text):
        raise InputError(f"{path} holds JSON and not plain text; rename it to end in .jsonl")
    heading = re.match(r"\s*(?:---\n(?s:.*?)\n---\n\s*)?# +(.+)", text)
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
    texts = (re.sub(r"\A(\s*\n| (?=\S))", "", part).rstrip() for part in parts)  # keep indentation
    return [Example(title.strip()[:200], own, task=task, is_text=True) for own in texts if own]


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


def sentences(window: Example) -> list[str]:
    """The sentences and list items of a window, without its headings and its code."""
    prose = re.sub(r"(?s:```.*?(```|\Z))|(?m:^#+ .*)", "\n\n", window.answer)
    parts = re.split(rf"\n\s*(?:[-*+]|\d+\.) |\n\s*\n|\n(?=\|)|{_SENTENCE_END}", prose)
    return [" ".join(part.split()) for part in parts if len(part.strip().encode()) >= 20]
