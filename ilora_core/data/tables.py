"""Files to rows."""

import csv
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ilora_core.cli import InputError
from ilora_core.data.arrow import arrow_cells
from ilora_core.data.spreadsheets import IsHeader, Unusable, csv_cells, excel_cells, field_name
from ilora_core.data.text import read_bytes, read_text

Row = dict[str, Any]
MAX_ROW_CHARACTERS, MAX_ROW_DEPTH = 2_000_000, 32
SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".arrow", ".ndjson", ".xlsx")
_SURROGATE = re.compile("[\ud800-\udfff]")


class EmptyField(InputError):
    """A field that a row needs is blank, null or absent. A few such rows are left out."""


class Number(str):
    """A JSON number, as it was spelled."""

    __slots__ = ()


class _Renamed(dict[str, Any]):
    """A row whose names were put in lower case, and the `pairs` that it was made from."""

    __slots__ = ("pairs",)
    pairs: list[tuple[str, Any]]


def file_format(path: Path) -> str:
    """A file's extension in lower case, before any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_values(
    path: Path, is_header: IsHeader, wanted: str, encoding: str | None, is_older: bool
) -> Iterator[tuple[str, Any]]:
    """A table's rows or a JSON file's values, with their places, and not yet checked.

    `is_older` asks for the rows that a run of an earlier release had.
    """
    kind = file_format(path)
    if kind in (".parquet", ".arrow"):
        cells = arrow_cells(path, kind == ".parquet", is_older)
    elif kind == ".xlsx":
        cells = excel_cells(path, read_bytes(path), is_header, wanted, is_older)
    elif kind in (".csv", ".tsv"):
        cells = csv_cells(path, read_text(path, encoding), is_header, wanted, is_older)
    else:
        text = read_text(path, encoding)
        return json_rows(
            path, text, parse_int=Number, parse_float=Number, object_pairs_hook=_record
        )
    return ((place, _record(list(pairs))) for place, pairs in cells)


def read_records(
    path: Path,
    is_header: IsHeader,
    wanted: str,
    inside: str = "",
    encoding: str | None = None,
    is_older: bool = False,
) -> Iterator[tuple[str, Row]]:
    """Each row of a file, with its place. Names are in lower case, and numbers are text.

    A table starts below the line that `is_header`, which should name `wanted`. In a JSON object the
    rows may be `inside` a field.
    """
    for place, value in read_values(path, is_header, wanted, encoding, is_older):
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
        row[name] = _named_twice(name, pairs) if name in row else value
        is_renamed |= name != key
    if not is_renamed:
        return row
    renamed = _Renamed(row)
    renamed.pairs = pairs
    return renamed


def _named_twice(name: str, pairs: list[tuple[str, Any]]) -> Unusable:
    # A sheet may have thousands of columns with no name, and no run can use those.
    keys = [key.strip() for key, _ in pairs if field_name(key) == name] if name else []
    if len(set(keys)) < 2:
        return Unusable("is there twice; remove one")
    fix = "spell out the one you mean in --prompt-field or --answer-field"
    return Unusable(f"may be {' or '.join(dict.fromkeys(keys))}; {fix}")


def spelled_exactly(row: Row, spelling: str) -> list[object]:
    """The values of the fields that the file spells like this, in the same case."""
    pairs = row.pairs if isinstance(row, _Renamed) else row.items()
    return [value for name, value in pairs if name.strip() == spelling]


def as_written(value: object) -> Any:
    """A value with the names and numbers of its file, which a tool's schema and arguments need."""
    if isinstance(value, dict):
        pairs = value.pairs if isinstance(value, _Renamed) else value.items()
        return {name: as_written(item) for name, item in pairs if not isinstance(item, Unusable)}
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
    if name not in row:
        found = ", ".join(key for key in row if row[key] is not None)[:200] or "nothing"
        raise EmptyField(f"{place}: no {name!r} (found: {found}); add or rename the field")
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas writes NaN
        raise EmptyField(f"{place}: {name!r} is null; fill it in or remove the row")
    if isinstance(value, Unusable):
        raise InputError(f"{place}: {name!r} {value.fault}")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float) and math.isfinite(value):  # from Parquet
        return str(value)
    raise InputError(f"{place}: {name!r} is a list, an object or another kind of value; write text")


def read_rows(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    inside: str = "",
    encoding: str | None = None,
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row of a file: its place, and the named fields as text."""
    is_header, wanted = set(required).issubset, " and ".join(required)
    for place, row in read_records(path, is_header, wanted, inside, encoding):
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
    for n, row in enumerate(table[rows[0][0] : rows[-1][0]], rows[0][0] + 1):
        if row and row[0].casefold() in tasks and not any(row[1:]):
            raise InputError(f"{path}, line {n}: {row[0]} has no scores; fill them in")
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
