"""Atomic writes, so that no file is left half written, and locks on folders."""

import atexit
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ilora_core.cli import InputError

_UMASK = os.umask(0o022)  # the only way to read it is to set it
os.umask(_UMASK)


@contextmanager
def new_folder(out: Path) -> Iterator[None]:
    """Keep other commands out of --out, which must be new or empty, while this one fills it."""
    is_new = not out.exists()
    if is_new or out.is_dir():
        out.mkdir(parents=True, exist_ok=True)
        lock(out)
    try:
        if not out.is_dir() or any(out.iterdir()):
            raise InputError(f"--out {out} is not an empty folder; choose a new one")
        yield
    finally:
        unlock(out)
        if is_new and not any(out.iterdir()):
            out.rmdir()


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A place to make a file or a folder, which becomes `path` only if nothing goes wrong."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove(draft)
    try:
        yield draft
        for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
            file.chmod(0o666 & ~_UMASK)  # safetensors lets only the owner read its files
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        if draft.is_dir() and path.is_dir() and not any(path.iterdir()):
            for entry in draft.iterdir():  # a shell may stand in the empty folder, so it stays
                shutil.move(entry, path)
        else:
            draft.replace(path)
    finally:
        _remove(draft)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


_locks: dict[Path, int] = {}


def lock(folder: Path) -> None:
    """Keep other runs out of a folder. The system lifts the lock when this process dies."""
    if sys.platform != "win32":
        import fcntl

        unlock(folder)
        _locks[folder] = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(_locks[folder], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            unlock(folder)
            fix = "wait for it, or choose another --out"
            raise InputError(f"another command is writing to {folder}; {fix}") from None
        except OSError:
            pass  # some network file systems have no locks


def unlock(folder: Path) -> None:
    if folder in _locks:
        os.close(_locks.pop(folder))


@atexit.register
def _remove_unused_folders() -> None:
    for folder in _locks:
        with suppress(OSError):
            folder.rmdir()  # only if empty, as after bad input
