"""Atomic writes, so that no file is left half written, and locks on folders."""

import atexit
import errno
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ilora_core.cli import InputError

_UMASK = os.umask(0o022)  # the only way to read it is to set it
os.umask(_UMASK)
_INNER_DRAFT = ".partial"


@contextmanager
def new_folder(out: Path) -> Iterator[None]:
    """Keep other commands out of --out, which must be new or empty, while this one fills it."""
    is_new = not out.exists()
    if is_new or out.is_dir():
        out.mkdir(parents=True, exist_ok=True)
        lock(out)
    try:
        if not out.is_dir() or any(path.name != _INNER_DRAFT for path in out.iterdir()):
            raise InputError(f"--out {out} is not an empty folder; choose a new one")
        yield
    finally:
        unlock(out)
        if is_new and out.is_dir() and not any(out.iterdir()):
            out.rmdir()


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A place to make a file or a folder, which becomes `path` only if nothing goes wrong."""
    path = path.resolve()
    # A folder is replaced in one step, unless it is a volume of its own or a shell stands in it.
    must_stay = path.is_dir() and (
        os.path.ismount(path) or path == Path.cwd() or not os.access(path.parent, os.W_OK)
    )
    draft = path / _INNER_DRAFT if must_stay else path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove(draft)
    try:
        yield draft
        for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
            _settle(file)
        if must_stay:  # without its config.json, no program takes a part of a model for the whole
            if list(path.iterdir()) != [draft]:
                raise FileExistsError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), str(path))
            for entry in sorted(draft.iterdir(), key=lambda entry: entry.name == "config.json"):
                entry.rename(path / entry.name)
        else:
            if draft.is_dir() and path.is_dir():
                path.rmdir()  # it is empty, and Windows replaces no folder
            draft.replace(path)
    finally:
        _remove(draft)


def _settle(file: Path) -> None:
    """Give a file the usual permissions, and wait until it is on the disk."""
    with suppress(OSError):  # a mounted bucket has no permissions
        file.chmod(0o666 & ~_UMASK)  # safetensors lets only the owner read its files
    try:
        with file.open("rb+") as handle:
            os.fsync(handle.fileno())
    except OSError as error:  # and it may not open a written file again
        if error.errno not in (errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.ENOSYS):
            raise


def copy(source: Path, target: Path) -> None:
    """Copy a file or a folder without its permissions, which not every file system can set."""
    if not source.is_dir():
        shutil.copyfile(source, target)
        return
    target.mkdir()
    for entry in source.iterdir():
        copy(entry, target / entry.name)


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
