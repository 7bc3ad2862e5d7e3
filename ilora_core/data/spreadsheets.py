"""Tables to rows: CSV and TSV, and Excel's workbooks."""

import csv
import datetime
import io
import itertools
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from ilora_core.cli import InputError
from ilora_core.data.text import require_unpacked_size

Cells = Iterator[tuple[str, Iterable[tuple[str, object]]]]  # each row's place, and its named cells
IsHeader = Callable[[Set[str]], bool]
MAX_CELLS = 50_000_000
_TITLE_LINES = 20  # how far down a header is looked for
# General shows what fits the column, and the last two show a date as the reader's country does.
_OPEN_FORMATS = ("general", "@", "mm-dd-yy", "m/d/yy h:mm")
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


def csv_cells(path: Path, text: str, is_header: IsHeader, wanted: str, is_older: bool) -> Cells:
    csv.field_size_limit(2**31 - 1)
    lines = io.StringIO(text).readlines()
    for (start, line), delimiter in itertools.product(enumerate(lines[:_TITLE_LINES]), ",\t;|"):
        header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        names = [field_name(name) for name in header]
        if is_header(set(names)):
            rows = _split_cells(path, lines, start + 1, delimiter, len(names), is_older)
            for number, cells in rows:
                values = [_error(c) if c in _ERRORS and not is_older else c for c in cells]
                # Files that were joined repeat the header.
                if any(field_name(c[:99]) != name for c, name in zip(cells, names, strict=True)):
                    yield f"{path}, line {number}", zip(header, values, strict=True)
            return
    if text.strip():
        first = text.strip().split("\n")[0][:80]
        raise InputError(f"{path}: no header names {wanted} (it starts {first!r}); add one")


def _split_cells(
    path: Path, lines: list[str], start: int, delimiter: str, width: int, is_older: bool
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
    if is_older or any('"' in c and c[0] != '"' for n, cells in bare if n in whole for c in cells):
        return bare
    cause = "its quote may open a cell of several lines, or be plain text"
    raise InputError(f"{path}, line {spanning[0]}: {cause}; save the table as CSV or JSON Lines")


# Excel


def excel_cells(path: Path, raw: bytes, is_header: IsHeader, wanted: str, is_older: bool) -> Cells:
    """The rows of the visible sheet that has such a header, with each value as it is shown."""
    try:
        import openpyxl
        import xlfmt  # noqa: F401  (so that its absence is told before the first formatted cell)
    except ImportError:
        raise InputError(f"{path} needs the xlsx extra: pip install openpyxl xlfmt") from None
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
            sheet, start, header = _data_sheet(path, book, is_header, wanted, is_older)
            return iter(_sheet_rows(path, sheet, formulas[sheet.title], start, header, is_older))
    except InputError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl share no base class
        raise InputError(f"{path} is no readable Excel file ({error}); save it again") from None


def _data_sheet(
    path: Path, book: Any, is_header: IsHeader, wanted: str, is_older: bool
) -> tuple[Any, int, dict[int, str]]:
    """The sheet with the rows, the number of its header's row, and the names by their column."""
    found = []
    for sheet in book.worksheets:
        if sheet.sheet_state != "visible" and not is_older:
            continue
        sheet.reset_dimensions()  # some programs store a wrong size, which would hide rows
        for start, cells in enumerate(itertools.islice(sheet.values, _TITLE_LINES), 1):
            header = {n: _plain_text(name) for n, name in enumerate(cells) if name is not None}
            if is_header({field_name(name) for name in header.values()}):
                found.append((sheet, start, header))
                break
    if not found:
        raise InputError(f"{path}: no header names {wanted} in a visible sheet; add one")
    if len(found) > 1 and not is_older:
        titles = " and ".join(sheet.title for sheet, _, _ in found)
        fix = "save each as a file of its own, or hide all but one"
        raise InputError(f"{path}: the sheets {titles} each hold rows; {fix}")
    return found[0]


def _sheet_rows(
    path: Path, sheet: Any, formulas: Any, start: int, header: dict[int, str], is_older: bool
) -> list[tuple[str, list[tuple[str, object]]]]:
    formulas.reset_dimensions()
    rows, width = [], max(header) + 1  # a stray cell far to the right must not widen every row
    both = (view.iter_rows(min_row=start + 1, max_col=width) for view in (sheet, formulas))
    for number, (cells, written) in enumerate(zip(*both, strict=True), start + 1):
        require_cell_count(path, number * width)
        values = [
            _plain_text(cells[n].value) if is_older else _shown(cells[n], written[n].data_type)
            for n in header
        ]
        if any(str(value).strip() for value in values):
            rows.append((f"{path}, row {number}", list(zip(header.values(), values, strict=True))))
    return rows


def _shown(cell: Any, written_type: str) -> object:
    from openpyxl.utils.escape import unescape
    from xlfmt import format_value

    value = cell.value
    if cell.data_type == "e":
        return _error(value)
    if value is None and written_type == "f" and cell.data_type == "n":
        return Unusable("is a formula with no stored result; open the workbook, and save it again")
    if isinstance(value, str):  # Excel stores a carriage return as _x000D_
        return unescape(value).replace("\r\n", "\n").replace("\r", "\n")
    if value is None or isinstance(value, bool) or cell.number_format.lower() in _OPEN_FORMATS:
        return _plain_text(value)
    if isinstance(value, datetime.timedelta):
        value /= datetime.timedelta(days=1)
    try:
        shown = format_value(value, cell.number_format).strip()
    except (ArithmeticError, ValueError):
        shown = "#"
    if set(shown) == {"#"}:
        return Unusable(f"does not fit its format, {cell.number_format}; write it as text")
    return shown


def _plain_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.15g}"  # the digits that Excel keeps
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)
