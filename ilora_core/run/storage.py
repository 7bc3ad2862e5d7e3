"""Reading and writing a run's files. Only the first process touches them, and tells the others."""

import contextlib
import io
import json
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

import torch
from safetensors import SafetensorError
from torch import Tensor

from ilora_core.cli import InputError
from ilora_core.files import draft_of
from ilora_core.run.processes import broadcast, gather, rank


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


# checkpoint.pt: tensors and plain values, with the checkpoint before it kept in reserve.


class Checkpoint(TypedDict, total=False):
    format: int
    task: int  # from 0
    step: int  # the steps of that task that are done
    state: dict[str, Tensor]
    on_host: list[str]  # the keys of `state` that were kept off the accelerator
    optimizer: dict[str, Any]
    validation_losses: list[float]  # of that task so far
    best: dict[str, Tensor]  # the state at the lowest of those, under --patience
    log_bytes: int
    predictions: list[str]  # the files that had been scored
    inherited: bool  # not stored: it comes from the run that --continue-from names


def broadcast_checkpoint(folder: Path) -> Checkpoint:
    """The last checkpoint or, where that is gone, the one before it: in main memory."""
    for path in (folder / "checkpoint.pt", folder / "checkpoint.previous.pt"):
        if gather(path.exists())[0]:
            break
    else:
        return {}
    file = io.BytesIO(broadcast_file(path))
    with contextlib.suppress(Exception):  # a cut or foreign file fails in many ways
        if zipfile.ZipFile(file).testzip() is None:  # torch checks no sums
            file.seek(0)
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
            if checkpoint.keys() >= {"task", "step", "state", "optimizer"}:
                return checkpoint
    fix = "restore it, or delete it to go on from the checkpoint before it, if there is one"
    raise InputError(f"{path} is damaged; {fix}")


def write_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    def write(path: Path) -> None:
        checkpoint["log_bytes"] = (folder / "log.jsonl").stat().st_size
        checkpoint["predictions"] = sorted(p.name for p in folder.glob("predictions/[!.]*"))
        with path.open("wb") as file:  # so that a full disk is an OSError
            torch.save(checkpoint, file)
        with contextlib.suppress(FileNotFoundError):
            os.replace(folder / "checkpoint.pt", folder / "checkpoint.previous.pt")

    write_atomically(folder / "checkpoint.pt", write)


def fill_state(state: dict[str, Tensor], checkpoint: Checkpoint) -> None:
    """Copy the stored tensors into `state`, with those that the script added as it went."""
    device = next((tensor.device for tensor in state.values()), torch.device("cpu"))
    for key, saved in checkpoint.get("state", {}).items():
        if key in state:
            state[key].resize_(saved.shape).copy_(saved)  # in place: the model has views of it
        elif key in checkpoint.get("on_host", []):
            state[key] = saved
        else:
            state[key] = saved.to(device)
