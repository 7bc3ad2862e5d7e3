"""checkpoint.pt: tensors and plain values, with the checkpoint before it kept in reserve."""

import contextlib
import io
import os
import zipfile
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor

from ilora_core.cli import InputError
from ilora_core.run.processes import gather
from ilora_core.run.storage import broadcast_file, write_atomically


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
