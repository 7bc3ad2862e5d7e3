"""Files to text: unpacking, with a limit on its size, and the one call that decodes."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ilora_core.cli import InputError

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
