"""Read the texts of a file, each with the name of its image if the file gives one.

The layouts understood are the JSON of COCO, Visual Genome, SBU and Karpathy, JSON Lines, Conceptual
Captions, Flickr's lists, tables with a header, Parquet, and plain text. Each may be packed as .gz.
"""

import contextlib
import csv
import itertools
import json
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import data_prep
from data_prep import InputError, say
from ilora_core.data.fields import MAX_EMPTY_SHARE
from ilora_core.data.tables import read_lines, read_records, text_field

_TEXT_FIELDS = ("caption", "phrase", "text")
_IMAGE_FIELDS = ["image_id", "image", "image_url", "url", "filename", "file_name", "image_name"]
_IMAGE_FIELDS += ["image_path", "img", "img_id", "imgid"]
_OTHER_IMAGE_FIELD = re.compile(
    r"(image|img|photo|picture|pic|file|video|coco|flickr)_?(id|name|path|url|key|file|filename)?"
    r"|path|link|uri"
)
_MORE_TEXT_FIELDS = ("raw", "sentence", "sentences")
_NUMBERED_FIELD = re.compile(r"caption_?\d+")
_IMAGE = r"""[^\s,;|"]+\.(?:jpe?g|png|gif|webp|bmp)"""
_URL = r"\w+://\S+"
# "a.jpg#0<tab>A dog", "a.jpg,A dog" and "a.jpg| 0| A dog"; "A dog<tab>http://..."
_IMAGE_THEN_TEXT = re.compile(
    rf'\s*"?(?P<image>{_IMAGE}|{_URL}(?=\t))(#\d+"?[\t,;| ]|"?[\t,;|] *(\d+[\t|])?)(?P<text>.*)',
    re.IGNORECASE,
)
_TEXT_THEN_IMAGE = re.compile(rf"(?P<text>[^\t]*)\t *(?P<image>{_IMAGE}|{_URL})\s*", re.IGNORECASE)
_NOT_TEXT = (".gz", ".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".xlsx")


def stored_as(path: Path) -> Path:
    """Return the path or, if only its .gz or .ndjson form exists, the path of that form."""
    names = [path.name, path.name.replace(".jsonl", ".ndjson")]
    forms = [path.with_name(name + packed) for name in names for packed in ("", ".gz")]
    return next((form for form in forms if form.exists()), path)


def is_quoted(cell: str) -> bool:
    """Tell whether a cell is quoted as a spreadsheet does it, with inner quotes doubled."""
    return bool(re.fullmatch(r'"(?:[^"]|"")*"', cell))


def unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if is_quoted(cell) else cell


@dataclass
class _Found:
    """A summary that replaces each parsed JSON object, so that a large file takes little memory."""

    may_hold_text: bool
    without_image: list[str]  # texts whose image an enclosing object may still name
    image: object = None  # as in {"image": {"path": "a.jpg"}, "caption": ...}


def read_texts(path: Path, add: Callable[[str, object], None], encoding: str = "utf-8") -> None:
    """Call `add(text, image)` for each text of a file. The image is None if the file names none."""
    _Reader(path, add, encoding).read()


@dataclass
class _Reader:
    path: Path
    add: Callable[[str, object], None]
    encoding: str

    def read(self) -> None:
        if not self.path.is_file():
            raise InputError(f"{self.path} is no file; check the path")
        suffix = Path(self.path.name.lower().removesuffix(".gz")).suffix
        if suffix in _NOT_TEXT:
            raise InputError(f"{self.path} is no text file; unpack or export it first")
        if suffix in (".json", ".jsonl", ".ndjson"):
            self._read_json()
        elif suffix == ".parquet":
            self._read_parquet()
        else:
            self._read_lines(is_table=suffix in (".csv", ".tsv"))

    def _is_large(self) -> bool:
        return self.path.stat().st_size >= (2**23 if self.path.suffix.lower() == ".gz" else 2**25)

    def _lines(self) -> Iterator[str]:
        # Scraped captions may hold a lone carriage return, which then ends no line.
        lines = read_lines(self.path, self.encoding, newline="\n" if self._is_large() else None)
        return (line.rstrip("\r\n") for line in lines)

    def _image_of(self, row: Mapping[str, object], text_fields: Container[str]) -> object:
        """Find a row's image: a usual field, else an image's file name, else a likely field."""
        names = [name for name in _IMAGE_FIELDS if name in row]
        if not names:
            others = [name for name in row if name not in text_fields]
            names = [name for name in others if _is_image_name(row[name])]
            names += filter(_OTHER_IMAGE_FIELD.fullmatch, others)
        images = (row[name] for name in names)
        images = (image.image if isinstance(image, _Found) else image for image in images)
        return next((image for image in images if image not in (None, "")), None)

    # JSON

    def _read_json(self) -> None:
        """Take every object with a text field, at any depth."""
        parts: Iterable[str]
        head = list(itertools.islice(self._lines(), 2)) if self._is_large() else []
        if [bool(re.fullmatch(r"{.*}\s*", line)) for line in head] == [True, True]:
            parts = self._lines()
        else:
            parts = [data_prep.read_text(self.path, self.encoding)]
        for line, part in enumerate(parts, 1):
            rows = data_prep.json_rows(self.path, part, line, object_pairs_hook=self._take_object)
            for place, row in rows:
                if not (isinstance(row, str) or (isinstance(row, _Found) and row.may_hold_text)):
                    fix = f"name its field {' or '.join(_TEXT_FIELDS)}"
                    raise InputError(f"{place}: no text; {fix}")
                for text in [row] if isinstance(row, str) else row.without_image:
                    self.add(text, None)

    def _take_object(self, pairs: list[tuple[str, object]]) -> _Found:
        row = {key.strip().lower(): value for key, value in pairs}
        text_fields = [*_TEXT_FIELDS, "captions", *_MORE_TEXT_FIELDS]
        image = self._image_of(row, text_fields)
        own = next((_listed(row[name]) for name in text_fields if name in row), None)
        if own is None:
            own = [value for name, value in row.items() if _NUMBERED_FIELD.fullmatch(name)]
        if row.keys() & _TEXT_FIELDS:
            own = ["" if text is None else text for text in own]  # counted as left out
        inner = [x for value in row.values() for x in _listed(value) if isinstance(x, _Found)]

        images = row.get("image_urls") or [image] * len(own)  # SBU has two lists side by side
        if not isinstance(images, list) or len(images) != len(own):
            raise InputError(f"{self.path}: 'captions' and 'image_urls' differ in length; fix them")
        texts = [(text, image) for found in inner for text in found.without_image]
        texts += [(x, name) for x, name in zip(own, images, strict=True) if isinstance(x, str)]
        if not texts:  # {"a.jpg": ["A dog", ...], ...}
            for name in filter(re.compile(_IMAGE).fullmatch, row):
                texts += [(text, name) for text in _listed(row[name]) if isinstance(text, str)]

        has_list = any(isinstance(value, list) for value in row.values())
        found = _Found(bool(texts) or has_list or any(x.may_hold_text for x in inner), [], image)
        for text, its_image in texts:
            if its_image is None:
                found.without_image.append(text)
            else:
                self.add(text, its_image)
        return found

    # Tables and plain text

    def _read_parquet(self) -> None:
        for place, row in read_records(self.path, bool, "text"):
            if not (columns := _text_columns(list(row))):
                fix = f"name it one of {', '.join(_TEXT_FIELDS)}"
                raise InputError(f"{place} has no column of text; {fix}")
            if list(row) == ["text"]:  # as WikiText is published
                self._take_prose(str(row["text"] or ""), None)
                continue
            image = self._image_of(row, columns)
            for text in (text for name in columns for text in _listed(row[name])):
                self.add(text if isinstance(text, str) else "", image)

    def _read_lines(self, is_table: bool) -> None:
        lines = self._lines()
        head = list(itertools.islice(lines, 20))
        numbered = enumerate(itertools.chain(head, lines), 1)
        header = self._header(head, is_table)
        if re.match(r'\s*(\[\s*)?{\s*"[^"\n]*"\s*:', "\n".join(head)):
            self._read_json()
        elif header:
            number, delimiter, names = header
            if is_table and delimiter != "|":
                rows = self._table_rows(names)
            else:
                rows = self._loose_rows(itertools.islice(numbered, number, None), delimiter, names)
            for row in rows:
                self._take_row(row)
        else:
            for number, line in numbered:
                self._take_line(number, line, is_table)

    def _header(self, head: list[str], is_table: bool) -> tuple[int, str, list[str]] | None:
        """Find a header with a column of text, and return its line number, delimiter and names."""
        for (number, line), delimiter in itertools.product(enumerate(head, 1), ",;\t|"):
            cells = next(csv.reader([line[:2000]], delimiter=delimiter, skipinitialspace=True))
            names = ["_".join(cell.lower().split()) for cell in cells]
            if not _text_columns(names) or "://" in line:
                continue
            # A line of prose may hold "text" between commas, so a header needs more evidence.
            has_image = bool(set(names) & {"id", *_IMAGE_FIELDS})
            if len(names) == 2:
                has_image |= any(map(_OTHER_IMAGE_FIELD.fullmatch, names))
            opens_a_list = number == 1 and (is_table or delimiter == "\t" or len(names) == 1)
            if has_image or opens_a_list or (is_table and set(names) & set(_TEXT_FIELDS)):
                return number, delimiter, names
        return None

    def _table_rows(self, names: list[str]) -> Iterator[dict[str, str]]:
        texts = _text_columns(names)
        is_header, wanted = set(texts).issubset, " and ".join(texts)
        for place, row in read_records(self.path, is_header, wanted, "", self.encoding):
            cells = {name: cell for name, cell in row.items() if isinstance(cell, str)}
            yield cells | {name: text_field(row, name, place) for name in texts}

    def _loose_rows(
        self, lines: Iterable[tuple[int, str]], delimiter: str, names: list[str]
    ) -> Iterator[dict[str, str]]:
        """Read one row from each line. As in Flickr's lists, the last cell may hold commas."""
        ends_in_text, odd, count = _text_columns(names) == names[-1:], [], 0
        for number, line in lines:
            if ends_in_text:
                cells = [unquoted(c.strip()) for c in line.split(delimiter, len(names) - 1)]
            else:
                cells = [c.strip() for c in next(csv.reader([line], delimiter=delimiter))]
            if not "".join(cells).strip(delimiter) or [c.lower() for c in cells] == names:
                continue
            count += 1
            if len(cells) == len(names):
                yield dict(zip(names, cells, strict=True))
            else:
                odd.append(number)
        if len(odd) > MAX_EMPTY_SHARE * count:
            cause = f"this and {len(odd) - 1} more of {count} rows are unlike the header"
            raise InputError(f"{self.path}, line {odd[0]}: {cause}; give each row every cell")
        if odd:
            say(f"{self.path}: left out {len(odd)} rows unlike the header, first at line {odd[0]}")

    def _take_row(self, row: dict[str, str]) -> None:
        columns = _text_columns(list(row))
        image = self._image_of(row, columns)
        if image is None:  # beside captions, a repeated id is their image's
            image = row.get("id") or None
        for name in columns:
            texts = [row[name]]
            if re.match(r'\[\s*"', row[name]):  # an image's captions as JSON
                with contextlib.suppress(ValueError):
                    texts = [str(text) for text in json.loads(row[name])]
            for text in texts:
                self.add(text, image)

    def _take_line(self, number: int, line: str, is_table: bool) -> None:
        cells = [cell for cell in line.split("\t") if cell.strip()]
        urls = [cell for cell in cells if re.match(r"\s*\w+://", cell)]
        match = _IMAGE_THEN_TEXT.fullmatch(line) or _TEXT_THEN_IMAGE.fullmatch(line)
        if is_table and len(cells) == 2 and len(urls) == 1:  # Conceptual Captions
            self.add(cells[1 - cells.index(urls[0])], urls[0].strip())
        elif match:
            self.add(unquoted(match["text"].strip()), match["image"])
        elif is_table and cells:
            fix = f"write a caption, a tab and a URL, or add a header with {_TEXT_FIELDS[0]!r}"
            raise InputError(f"{self.path}, line {number}: no caption with its image; {fix}")
        else:  # In Multi30K, line n of train.1.en to train.5.en describes the same image.
            parallel = re.fullmatch(r"(.+)\.\d\.[a-z]{2}(\.gz)?", self.path.name)
            self._take_prose(line, (parallel[1], number) if parallel else None)

    def _take_prose(self, line: str, image: object) -> None:
        if not re.fullmatch(r"\s*(= .* =\s*)?", line):  # WikiText's headings, then its marks
            self.add(re.sub(r" @([-,.])@ ", r"\1", line), image)


def _is_image_name(value: object) -> bool:
    return (
        isinstance(value, str)
        and re.search(r"(?i)\.(jpe?g|png|gif|webp|bmp)\s*$", value) is not None
    )


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _text_columns(names: list[str]) -> list[str]:
    """Return the one column of text, or else the numbered ones: caption_0, caption_1 and so on."""
    for name in (*_TEXT_FIELDS, "captions", "comment", *_MORE_TEXT_FIELDS):
        if name in names:
            return [name]
    numbered = [name for name in names if _NUMBERED_FIELD.fullmatch(name)]
    return numbered if len(numbered) > 1 else []
