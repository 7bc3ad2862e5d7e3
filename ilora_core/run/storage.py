"""Reading and writing a run's files. Only the first process touches them, and tells the others."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from ilora_core.cli import InputError
from ilora_core.files import draft_of
from ilora_core.run.processes import broadcast, rank


def broadcast_file(path: Path) -> bytes:
    """A file's bytes on every process: none if it is absent."""
    return broadcast(path.read_bytes() if rank() == 0 and path.is_file() else b"")


def broadcast_json(path: Path, *keys: str) -> dict[str, Any]:
    """The object in a file, which must have these keys: empty if the file is absent."""
    if not (raw := broadcast_file(path)):
        return {}
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(raw), dict) and value.keys() >= set(keys):
            return value
    raise InputError(f"{path} is damaged or is not a run's; restore it, or use another folder")


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Have `write` make a file or folder beside its place, then rename it: all or nothing."""
    if rank() > 0:
        return
    try:
        with draft_of(path) as draft:
            write(draft)
    except (OSError, RuntimeError, SafetensorError) as error:  # a full disk comes as any of these
        cause: BaseException = error
        while cause.__context__ and not isinstance(cause, OSError):
            cause = cause.__context__
        raise OSError(f"cannot write {path}: {cause}") from None


def write_once(path: Path, write: Callable[[Path], object]) -> None:
    """`write_atomically`, unless it was done before a resume."""
    if not path.exists():
        write_atomically(path, write)


def write_text(path: Path, text: str) -> None:
    write_atomically(path, lambda draft: draft.write_bytes(text.encode()))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")
