"""Files to rows: text in any encoding, JSON, CSV, workbooks, Parquet and Arrow."""

import codecs
import csv
import datetime
import gzip
import io
import itertools
import json
import math
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import lru_cache
from pathlib import Path
from typing import Any

from ilora_core.cli import InputError

# Files to text: unpacking, with a limit on its size, and the one call that decodes.

MAX_UNPACKED_BYTES = 2**30
# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


def require_unpacked_size(path: Path, size: int, fix: str = "split it into smaller files") -> None:
    if size > MAX_UNPACKED_BYTES:
        raise InputError(f"{path} unpacks to over {MAX_UNPACKED_BYTES:,} bytes; {fix}")


@contextmanager
def open_unpacked(path: Path) -> Iterator[Any]:
    """A file's bytes, or those inside it if it is a .gz."""
    is_packed = path.suffix.lower() == ".gz"
    try:
        with gzip.open(path) if is_packed else path.open("rb") as file:
            if is_packed:  # seeking unpacks the file and keeps none of it
                size = file.seek(MAX_UNPACKED_BYTES + 1)
                require_unpacked_size(path, size, "if that is right, unpack it first")
                file.seek(0)
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot unpack it ({error}); fetch or pack it again") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None


def read_bytes(path: Path) -> bytes:
    with open_unpacked(path) as file:
        return bytes(file.read())


def read_lines(
    path: Path, encoding: str | None = None, newline: str | None = None
) -> Iterator[str]:
    """A file's lines, in the encoding of its byte-order mark, else `encoding`, else UTF-8.

    A command that has --encoding always passes one, and only then do messages offer that flag.
    """
    fix = "correct that line, or save the file as UTF-8"
    if encoding:
        fix += ", or name its encoding, as in --encoding cp1252"
    with open_unpacked(path) as file:
        marked = [name for mark, name in _BYTE_ORDER_MARKS.items() if file.peek(4).startswith(mark)]
        name, number = marked[0] if marked else encoding or "utf-8", 0
        try:
            for number, line in enumerate(io.TextIOWrapper(file, name, newline=newline), 1):
                if number == 1 and "\0" in line.rstrip("\0\r\n"):  # UTF-16 can pass for UTF-8
                    raise InputError(f"{path}, line 1: not {name} text, as it has a NUL; {fix}")
                yield line.removeprefix("\ufeff") if number == 1 else line
        except UnicodeDecodeError as error:
            # The error is in a block that starts within the line after the last one read.
            before = error.object[: error.start].decode(name, errors="replace")
            number += 1 + len(re.findall(r"\r\n?|\n", before))
            cause = f"not {name} text (byte {error.object[error.start]:#04x})"
            raise InputError(f"{path}, line {number}: {cause}; {fix}") from None
        except (LookupError, UnicodeError) as error:
            fix = "give a name that Python knows, such as cp1252, gbk or utf-16-le"
            raise InputError(f"--encoding {name} cannot read {path}: {error}; {fix}") from None


def read_text(path: Path, encoding: str | None = None) -> str:
    """A file's text, with every line ending as \\n."""
    return "".join(read_lines(path, encoding))


# Tables to rows: CSV and TSV, and Excel's workbooks.

Cells = Iterator[tuple[str, Iterable[tuple[str, object]]]]  # each row's place, and its named cells
IsHeader = Callable[[Set[str]], bool]
MAX_CELLS = 50_000_000
_TITLE_LINES = 20  # how far down a header is looked for
# Excel's formats for money, percentages and padded numbers, as in $#,##0.00, 0.0% and 00000.
_NUMBER_FORMAT = re.compile(r"([^\d#?.,%]*)(#,##)?(0+)(?:\.(0+))?([^\d#?.,]*)")
_ERRORS = {"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}


@dataclass(frozen=True)
class Unusable:
    """Stands for a faulty value. It stops a run only if its field is used."""

    fault: str  # what follows the field's name in the message


@lru_cache(maxsize=256)
def field_name(name: str) -> str:
    return "_".join(name.lstrip("\ufeff").lower().split())


def require_cell_count(path: Path, count: int) -> None:
    if count > MAX_CELLS:
        fix = "remove the columns that are not needed, or split it into smaller files"
        raise InputError(f"{path} has over {MAX_CELLS:,} cells; {fix}")


def _error(code: str) -> Unusable:
    return Unusable(f"is the error {code}; correct the cell, or keep such a text in JSON Lines")


# CSV and TSV


def csv_cells(path: Path, text: str, is_header: IsHeader, wanted: str) -> Cells:
    csv.field_size_limit(2**31 - 1)
    lines = io.StringIO(text).readlines()
    for (start, line), delimiter in itertools.product(enumerate(lines[:_TITLE_LINES]), ",\t;|"):
        header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        names = [field_name(name) for name in header]
        if is_header(set(names)):
            rows = _split_cells(path, lines, start + 1, delimiter, len(names))
            for number, cells in rows:
                values = [_error(c) if c in _ERRORS else c for c in cells]
                # Files that were joined repeat the header.
                if any(field_name(c[:99]) != name for c, name in zip(cells, names, strict=True)):
                    yield f"{path}, line {number}", zip(header, values, strict=True)
            return
    if text.strip():
        first = text.strip().split("\n")[0][:80]
        raise InputError(f"{path}: no header names {wanted} (it starts {first!r}); add one")


def _split_cells(
    path: Path, lines: list[str], start: int, delimiter: str, width: int
) -> list[tuple[int, list[str]]]:
    # A TSV may have no quoting at all, and then a stray quote must not swallow the rows below it.
    bare = [(n, line.rstrip("\n").split("\t")) for n, line in enumerate(lines[start:], start + 1)]
    bare = [(n, cells) for n, cells in bare if "".join(cells).strip()]
    may_be_bare = delimiter == "\t" and all(len(cells) == width for _, cells in bare)
    rows, number, spanning = [], start + 1, []
    is_spaced = f"{delimiter} " in lines[start - 1]  # as in "prompt, answer"
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    try:
        for cells in reader:
            if "".join(cells).strip():
                if len(cells) < width or "".join(cells[width:]).strip():
                    raise csv.Error(f"{len(cells)} cells under a header of {width}")
                if start + reader.line_num > number:
                    spanning.append(number)
                rows.append((number, cells[:width]))
            number = start + reader.line_num + 1
    except csv.Error as error:
        if may_be_bare:
            return bare
        fix = f'give each row every cell, in "quotes" (doubled inside) if it holds {delimiter!r}'
        raise InputError(f"{path}, line {number}: {error}; {fix}") from None
    if not (may_be_bare and spanning):
        return rows
    # Both readings fit. A writer that quotes would have left no quote bare in any other row.
    whole = {number for number, _ in rows}.difference(spanning)
    if any('"' in c and c[0] != '"' for n, cells in bare if n in whole for c in cells):
        return bare
    cause = "its quote may open a cell of several lines, or be plain text"
    raise InputError(f"{path}, line {spanning[0]}: {cause}; save the table as CSV or JSON Lines")


# Excel


def excel_cells(path: Path, raw: bytes, is_header: IsHeader, wanted: str) -> Cells:
    """The rows of the visible sheet that has such a header, with each value as text."""
    try:
        import openpyxl
    except ImportError:
        raise InputError(f"{path} needs the xlsx extra: pip install openpyxl") from None
    try:
        members = zipfile.ZipFile(io.BytesIO(raw)).infolist()
        require_unpacked_size(path, sum(member.file_size for member in members))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions, which hold no text
            # One view of a workbook has its stored values, and the other its formulas.
            book, formulas = (
                openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=has_values)
                for has_values in (True, False)
            )
            sheet, start, header = _data_sheet(path, book, is_header, wanted)
            return iter(_sheet_rows(path, sheet, formulas[sheet.title], start, header))
    except InputError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl share no base class
        raise InputError(f"{path} is no readable Excel file ({error}); save it again") from None


def _data_sheet(
    path: Path, book: Any, is_header: IsHeader, wanted: str
) -> tuple[Any, int, dict[int, str]]:
    """The sheet with the rows, the number of its header's row, and the names by their column."""
    found = []
    for sheet in book.worksheets:
        if sheet.sheet_state != "visible":
            continue
        sheet.reset_dimensions()  # some programs store a wrong size, which would hide rows
        for start, cells in enumerate(itertools.islice(sheet.values, _TITLE_LINES), 1):
            header = {n: _plain_text(name) for n, name in enumerate(cells) if name is not None}
            if is_header({field_name(name) for name in header.values()}):
                found.append((sheet, start, header))
                break
    if not found:
        raise InputError(f"{path}: no header names {wanted} in a visible sheet; add one")
    if len(found) > 1:
        titles = " and ".join(sheet.title for sheet, _, _ in found)
        fix = "save each as a file of its own, or hide all but one"
        raise InputError(f"{path}: the sheets {titles} each hold rows; {fix}")
    return found[0]


def _sheet_rows(
    path: Path, sheet: Any, formulas: Any, start: int, header: dict[int, str]
) -> list[tuple[str, list[tuple[str, object]]]]:
    formulas.reset_dimensions()
    rows, width = [], max(header) + 1  # a stray cell far to the right must not widen every row
    both = (view.iter_rows(min_row=start + 1, max_col=width) for view in (sheet, formulas))
    for number, (cells, written) in enumerate(zip(*both, strict=True), start + 1):
        require_cell_count(path, number * width)
        values = [_shown(cells[n], written[n].data_type) for n in header]
        if any(str(value).strip() for value in values):
            rows.append((f"{path}, row {number}", list(zip(header.values(), values, strict=True))))
    return rows


def _shown(cell: Any, written_type: str) -> object:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if cell.data_type == "e":
        return _error(value)
    if value is None and written_type == "f" and cell.data_type == "n":
        return Unusable("is a formula with no stored result; open the workbook, and save it again")
    if isinstance(value, str):  # Excel stores a carriage return as _x000D_
        return unescape(value).replace("\r\n", "\n").replace("\r", "\n")
    is_date = isinstance(value, datetime.date | datetime.time)  # written as ISO 8601, in any format
    if value is None or isinstance(value, bool) or is_date:
        return _plain_text(value)
    return _formatted_number(value, cell.number_format)


def _formatted_number(value: float, number_format: str) -> str | Unusable:
    """A number as its cell shows it. A format that is not understood is refused, not guessed."""
    if number_format.lower() in ("general", "@"):
        return _plain_text(value)
    pattern = re.sub(r"\[\$([^]-]*)[^]]*]", r"\1", number_format.split(";")[0])  # [$€-407] is €
    pattern = re.sub(r'[_*].|["\\]', "", pattern)  # these only align or quote
    parts = _NUMBER_FORMAT.fullmatch(pattern)
    if not parts or "[" in pattern:
        return Unusable(f"has the format {number_format}, which is not read; write it as text")
    before, thousands, digits, decimals, after = parts.groups("")
    number = Decimal(_plain_text(abs(value)))
    if "%" in re.sub(r'".*?"|\\.', "", number_format):  # and not a quoted sign
        number *= 100
    width = len(digits) + (len(decimals) + 1 if decimals else 0)
    with localcontext(rounding=ROUND_HALF_UP):
        shown = f"{number:0{width}{',' if thousands else ''}.{len(decimals)}f}"
    return f"{'-' if value < 0 else ''}{before}{shown}{after}".strip()


def _plain_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.15g}"  # the digits that Excel keeps
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)


# Parquet and Arrow files to rows, with the class names that Hugging Face stores in them.


def arrow_cells(path: Path, is_parquet: bool) -> Cells:
    try:
        import pyarrow.ipc
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"{path} needs the parquet extra: pip install pyarrow") from None
    source = io.BytesIO(read_bytes(path)) if path.suffix.lower() == ".gz" else str(path)
    numbers, size = itertools.count(1), 0
    try:
        if is_parquet:
            file = pyarrow.parquet.ParquetFile(source)
            require_cell_count(path, file.metadata.num_rows * file.metadata.num_columns)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            require_unpacked_size(path, sum(group.total_byte_size for group in groups))
            schema, batches = file.schema_arrow, file.iter_batches(256)
        else:
            batches = pyarrow.ipc.open_stream(source)
            schema = batches.schema
        features = _features(schema.metadata or {})
        for batch in batches:
            size += batch.nbytes  # repeated values unpack to more than the metadata says
            require_unpacked_size(path, size)
            columns = [
                _with_class_names(column.to_pylist(), features.get(name))
                for name, column in zip(schema.names, batch.columns, strict=True)
            ]
            for row in zip(*columns, strict=True):
                yield f"{path}, row {next(numbers)}", zip(schema.names, row, strict=True)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        kind, cause = "Parquet" if is_parquet else "Arrow stream", " ".join(str(error).split())
        raise InputError(f"{path} is no readable {kind} ({cause[:100]}); save it again") from None


def _features(metadata: dict[bytes, bytes]) -> dict[str, Any]:
    try:
        return dict(json.loads(metadata[b"huggingface"])["info"]["features"])
    except (LookupError, TypeError):
        return {}


def _with_class_names(values: list[Any], feature: Any) -> list[Any]:
    """A column with names for its class numbers. Any other column stays as it is."""
    inner = feature.get("feature") if isinstance(feature, dict) else None
    if isinstance(feature, list) and feature:  # how older versions describe a list
        inner = feature[0]
    if names := _class_names(feature):
        return [_class_name(value, names) for value in values]
    if names := _class_names(inner):
        # All of a row's tags make one answer, where a bare list would be a choice of answers.
        return [_tag_list(value, names) for value in values]
    return values


def _class_names(feature: Any) -> list[str]:
    is_class = isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    return [str(name) for name in feature.get("names") or []] if is_class else []


def _class_name(value: object, names: list[str]) -> object:
    if not isinstance(value, int):
        return value
    if value == -1:  # Hugging Face's mark of a row with no label
        return None
    if value not in range(len(names)):
        return Unusable(f"is {value}, and the file names {len(names)} classes; correct it")
    return names[value]


def _tag_list(value: object, names: list[str]) -> object:
    if not isinstance(value, list):
        return value
    tags = [_class_name(number, names) for number in value]
    faults = [tag for tag in tags if isinstance(tag, Unusable)]
    return faults[0] if faults else json.dumps(tags, ensure_ascii=False)


# Files to rows.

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
    path: Path, is_header: IsHeader, wanted: str, encoding: str | None
) -> Iterator[tuple[str, Any]]:
    """A table's rows or a JSON file's values, with their places, and not yet checked."""
    kind = file_format(path)
    if kind in (".parquet", ".arrow"):
        cells = arrow_cells(path, kind == ".parquet")
    elif kind == ".xlsx":
        cells = excel_cells(path, read_bytes(path), is_header, wanted)
    elif kind in (".csv", ".tsv"):
        cells = csv_cells(path, read_text(path, encoding), is_header, wanted)
    else:
        text = read_text(path, encoding)
        return json_rows(
            path, text, parse_int=Number, parse_float=Number, object_pairs_hook=_record
        )
    return ((place, _record(list(pairs))) for place, pairs in cells)


def read_records(
    path: Path, is_header: IsHeader, wanted: str, inside: str = "", encoding: str | None = None
) -> Iterator[tuple[str, Row]]:
    """Each row of a file, with its place. Names are in lower case, and numbers are text.

    A table starts below the line that `is_header`, which should name `wanted`. In a JSON object the
    rows may be `inside` a field.
    """
    for place, value in read_values(path, is_header, wanted, encoding):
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
