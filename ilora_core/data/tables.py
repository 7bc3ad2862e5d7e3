"""Files to rows."""

import csv
import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import chardet

from ilora_core.cli import InputError, say
from ilora_core.data.spreadsheets import IsHeader, csv_cells, excel_cells, field_name, parquet_cells

Row = dict[str, Any]
MAX_ROW_CHARACTERS, MAX_ROW_DEPTH = 2_000_000, 32
SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".ndjson", ".xlsx")
# With more to choose from, a file with a lone "£" or "ï" is taken for another script's.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
_SURROGATE = re.compile("[\ud800-\udfff]")
_TWICE = object()  # the value of a field that a row names twice


class Number(str):
    """A JSON number, as it was spelled."""

    __slots__ = ()


class _Renamed(dict[str, Any]):
    """A JSON object whose names were put in lower case, and the `pairs` that it was made from."""

    __slots__ = ("pairs",)
    pairs: list[tuple[str, Any]]


def file_format(path: Path) -> str:
    """A file's extension in lower case, before any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_bytes(path: Path) -> bytes:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None
    try:
        return gzip.decompress(raw) if path.suffix.lower() == ".gz" else raw
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot unpack {path}: {error}; fetch or pack it again") from None


def read_text(path: Path) -> str:
    """A file's text, from UTF-8, UTF-16 or Windows-1252, with every line ending as \\n."""
    raw = _read_bytes(path)
    found = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS)
    encoding = (found["encoding"] or "utf-8").lower()
    try:
        text = raw.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not readable text; save it as UTF-8") from None
    if not encoding.startswith("utf-8") and text.encode() != raw:
        sample = re.search(r"[^\x00-\x7f].{0,20}", text)
        example = f", as in {sample[0]!r}" if sample else ""
        say(f"{path} is read as {encoding}{example}; if that is wrong, save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_values(path: Path, is_header: IsHeader, wanted: str) -> Iterator[tuple[str, Any]]:
    """A table's rows or a JSON file's values, with their places, and not yet checked."""
    kind = file_format(path)
    if kind == ".parquet":
        is_packed = path.suffix.lower() == ".gz"
        cells = parquet_cells(path, io.BytesIO(_read_bytes(path)) if is_packed else path)
    elif kind == ".xlsx":
        cells = excel_cells(path, _read_bytes(path), is_header, wanted)
    elif kind in (".csv", ".tsv"):
        cells = csv_cells(path, read_text(path), is_header, wanted)
    else:
        text = read_text(path)
        return json_rows(
            path, text, parse_int=Number, parse_float=Number, object_pairs_hook=_record
        )
    return ((place, _record(list(pairs))) for place, pairs in cells)


def read_records(
    path: Path, is_header: IsHeader, wanted: str, inside: str = ""
) -> Iterator[tuple[str, Row]]:
    """Each row of a file, with its place. Names are in lower case, and numbers are text.

    A table starts below the line that `is_header`, which should name `wanted`. In a JSON object the
    rows may be `inside` a field.
    """
    for place, value in read_values(path, is_header, wanted):
        if isinstance(value, dict) and isinstance(value.get(inside), list):
            yield from checked_rows(path, value[inside], wanted)
        else:
            yield place, checked_row(value, place, wanted)


def checked_rows(path: Path, values: Iterable[object], wanted: str) -> Iterator[tuple[str, Row]]:
    for number, value in enumerate(values, 1):
        place = f"{path}, row {number}"
        yield place, checked_row(value, place, wanted)


def checked_row(value: object, place: str, wanted: str) -> Row:
    if not isinstance(value, dict):
        raise InputError(f"{place}: write each row as an object with {wanted}")
    if _size(value, place) > MAX_ROW_CHARACTERS:
        raise InputError(f"{place}: over {MAX_ROW_CHARACTERS:,} characters; split the row")
    return value


def _record(pairs: list[tuple[str, Any]]) -> Row:
    row: Row = {}
    is_renamed = False
    for key, value in pairs:
        name = field_name(key)
        row[name] = _TWICE if name in row else value
        is_renamed |= name != key
    if not is_renamed:
        return row
    renamed = _Renamed(row)
    renamed.pairs = pairs
    return renamed


def as_written(value: object) -> Any:
    """A value with the names and numbers of its file, which a tool's schema and arguments need."""
    if isinstance(value, dict):
        pairs = value.pairs if isinstance(value, _Renamed) else value.items()
        return {name: as_written(item) for name, item in pairs if item is not _TWICE}
    if isinstance(value, list):
        return [as_written(item) for item in value]
    if isinstance(value, Number):
        return int(value) if re.fullmatch(r"-?\d{1,4000}", value) else float(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def _size(value: Row | list[object], place: str, depth: int = 1) -> int:
    if depth > MAX_ROW_DEPTH:
        raise InputError(f"{place}: nested too deeply (over {MAX_ROW_DEPTH}); write flat rows")
    size = 1
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, str):
            size += len(item)
        elif isinstance(item, dict | list):
            size += _size(item, place, depth + 1)
        else:
            size += 1
    return size


def text_field(row: Row, name: str, place: str) -> str:
    value = row.get(name)
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            fault = "holds half of a Unicode pair (\\ud800)"
            raise InputError(f"{place}: {name!r} {fault}; remove it")
        return str(value)
    if value is None and name in row:
        raise InputError(f"{place}: {name!r} is null; fill it in or remove the row")
    if value is None:
        found = ", ".join(key for key in row if row[key] is not None)[:200] or "nothing"
        raise InputError(f"{place}: no {name!r} (found: {found}); add or rename the field")
    if value is _TWICE:
        raise InputError(f"{place}: the field {name!r} is there twice; remove one")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float) and math.isfinite(value):  # from Parquet
        return str(value)
    raise InputError(f"{place}: {name!r} is a list, an object or NaN; write it as text")


def read_rows(
    path: Path, required: Sequence[str], optional: Sequence[str] = (), inside: str = ""
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row of a file: its place, and the named fields as text."""
    for place, row in read_records(path, set(required).issubset, " and ".join(required), inside):
        names = [*required, *(name for name in optional if row.get(name) is not None)]
        yield place, {name: text_field(row, name, place) for name in names}


def json_rows(path: Path, text: str, line: int = 1, **options: Any) -> Iterator[tuple[str, Any]]:
    """Each row and its place, from one array or a row a line, whatever the extension."""
    decoder = json.JSONDecoder(**options)
    visible = re.compile(r"[^\s\ufeff]")  # files that were joined repeat the byte-order mark
    lines_before, counted, end = line - 1, 0, 0
    while start := visible.search(text, end):
        line += text.count("\n", counted, start.start())
        counted = start.start()
        try:
            value, end = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            place = f"{path}, line {lines_before + error.lineno}, column {error.colno}"
            raise InputError(f"{place}: broken JSON ({error.msg}); correct it there") from None
        except RecursionError:
            raise InputError(f"{path}, line {line}: nested too deeply; write flat rows") from None
        if isinstance(value, list):
            yield from ((f"{path}, row {n}", row) for n, row in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def read_matrix(path: Path) -> list[list[float | None]]:
    """A score matrix from a table. A cell above the diagonal may be blank."""
    lines = read_text(path).split("\n")
    delimiter = max("\t;,", key=lambda sign: sum(sign in line for line in lines))
    table = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter)]
    rows = [(n, row) for n, row in enumerate(table, 1) if any(row[1:])]  # no titles, no blanks
    layout = "put the task names in the first row and column, and one row after each task"
    tasks = [name.casefold() for name in rows[0][1][1:] if name] if rows else []
    if not 1 < len(rows) <= len(tasks) + 1:
        raise InputError(
            f"{path} has {max(len(rows) - 1, 0)} rows for {len(tasks)} tasks; {layout}"
        )
    R: list[list[float | None]] = []
    for t, (n, (label, *cells)) in enumerate(rows[1:]):
        if label.casefold() in tasks and label.casefold() != tasks[t] and len(rows) > 2:
            raise InputError(f"{path}, line {n}: {label} is out of turn; order rows as the columns")
        if any(cells[len(tasks) :]):
            raise InputError(f"{path}, line {n}: more scores than tasks; {layout}")
        R.append([None] * len(tasks))
        for j, cell in enumerate((cells + [""] * len(tasks))[: len(tasks)]):
            if cell not in ("", "-", "null") or j <= t:
                if not re.fullmatch(r"\d*[.,]?\d+([eE][-+]?\d+)?", cell):
                    raise InputError(
                        f"{path}, line {n}: {cell!r} is no score; write a plain number"
                    )
                R[t][j] = float(cell.replace(",", "."))
    return R
