"""Tables to rows: CSV and TSV, Excel and Parquet."""

import csv
import datetime
import io
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Set
from functools import lru_cache
from pathlib import Path

from ilora_core.cli import InputError, say

Cells = Iterator[tuple[str, Iterable[tuple[str, object]]]]  # each row's place, and its named cells
IsHeader = Callable[[Set[str]], bool]
_TITLE_LINES = 20  # how far down a header is looked for


@lru_cache(maxsize=256)
def field_name(name: str) -> str:
    return "_".join(name.lstrip("\ufeff").lower().split())


def csv_cells(path: Path, text: str, is_header: IsHeader, wanted: str) -> Cells:
    csv.field_size_limit(2**31 - 1)
    lines = io.StringIO(text).readlines()
    for (start, line), delimiter in itertools.product(enumerate(lines[:_TITLE_LINES]), ",\t;|"):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        header = [field_name(name) for name in cells]
        if is_header(set(header)):
            for number, cells in _split_cells(path, lines, start + 1, delimiter, len(header)):
                # Files that were joined repeat the header.
                if any(field_name(c[:99]) != name for c, name in zip(cells, header, strict=True)):
                    yield f"{path}, line {number}", zip(header, cells, strict=True)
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
    rows, number = [], start + 1
    is_spaced = f"{delimiter} " in lines[start - 1]  # as in "prompt, answer"
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    try:
        for cells in reader:
            if "".join(cells).strip():
                if len(cells) < width or "".join(cells[width:]).strip():
                    raise csv.Error(f"{len(cells)} cells under a header of {width}")
                if may_be_bare and start + reader.line_num > number:
                    return bare
                rows.append((number, cells[:width]))
            number = start + reader.line_num + 1
    except csv.Error as error:
        if may_be_bare:
            return bare
        fix = f'give each row every cell, in "quotes" (doubled inside) if it holds {delimiter!r}'
        raise InputError(f"{path}, line {number}: {error}; {fix}") from None
    return rows


def excel_cells(path: Path, raw: bytes, is_header: IsHeader, wanted: str) -> Cells:
    """The rows of the first sheet that has such a header."""
    sheets = _excel_sheets(path, raw)
    for title, rows in sheets.items():
        for start, cells in enumerate(rows[:_TITLE_LINES], 1):
            header = [field_name(name) for name in cells]
            if is_header(set(header)):
                if others := [name for name in sheets if name != title and any(sheets[name])]:
                    say(f"{path}: only the sheet {title} is read, not {', '.join(others)}")
                for number, row in enumerate(rows[start:], start + 1):
                    if "".join(row).strip():
                        padded = row + [""] * len(header)
                        yield f"{path}, row {number}", zip(header, padded, strict=False)
                return
    raise InputError(f"{path}: no header names {wanted}; add one")


def _excel_sheets(path: Path, raw: bytes) -> dict[str, list[list[str]]]:
    try:
        import openpyxl
    except ImportError:
        raise InputError(f"{path} needs the xlsx extra: pip install openpyxl") from None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions, which hold no text
            book = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=True)
            sheets = {}
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some programs store a wrong size, which would hide rows
                sheets[sheet.title] = [[_cell_text(cell) for cell in row] for row in sheet.values]
            return sheets
    except Exception as error:  # zipfile, the XML parser and openpyxl share no base class
        raise InputError(f"{path} is no readable Excel file ({error}); save it again") from None


def _cell_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.15g}"  # the digits that Excel shows
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)


def parquet_cells(path: Path, source: Path | io.BytesIO) -> Cells:
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"{path} needs the parquet extra: pip install pyarrow") from None
    numbers = itertools.count(1)
    try:
        for batch in pyarrow.parquet.ParquetFile(source).iter_batches(256):
            names = [field_name(name) for name in batch.schema.names]
            for row in zip(*(column.to_pylist() for column in batch), strict=True):
                yield f"{path}, row {next(numbers)}", zip(names, row, strict=True)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = " ".join(str(error).split())[:100]
        raise InputError(f"{path} is no readable Parquet ({cause}); save it again") from None
