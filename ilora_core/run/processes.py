"""The processes of a run: how they meet, which device each takes, and what they tell each other."""

import json
import os
import sys
import tempfile
import uuid
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from tqdm import tqdm

from ilora_core.cli import InputError
from ilora_core.run.lockstep import serve_others

_Value = TypeVar("_Value")


def rank() -> int:
    """This process's number in the group: 0 where no group has started."""
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def device(name: str | None = None) -> torch.device:
    """The device of that name, or else CUDA, MPS or the CPU. "cuda" is this process's card."""
    if not name and torch.cuda.is_available():
        name = "cuda"
    elif not name:  # no backend joins several processes on a Mac's GPU
        name = "mps" if torch.backends.mps.is_available() and world_size() == 1 else "cpu"
    try:
        chosen = torch.device(name)
        is_present = torch.get_device_module(chosen).is_available()
    except RuntimeError:
        is_present = False
    if not is_present:
        raise InputError(f"--device {name}: torch finds no such device here; try --device cpu")
    if chosen.type == "cuda":
        return _cuda_card(chosen.index)
    if chosen.type == "mps" and world_size() > 1:
        raise InputError("--device mps serves one process; start one, or pass --device cpu")
    return chosen


def _cuda_card(index: int | None) -> torch.device:
    cards = torch.cuda.device_count()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every shape
    if index is None:
        if local_rank() >= cards:
            fix = f"pass torchrun --nproc-per-node {cards}"
            raise InputError(f"this machine has {cards} GPUs; {fix}")
        return torch.device("cuda", local_rank())
    if index >= cards:
        raise InputError(f"--device cuda:{index}: the cards here are numbered 0 to {cards - 1}")
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise InputError(f"--device cuda:{index}: each process needs a card; pass --device cuda")
    torch.cuda.set_device(index)  # where the kernels of other libraries run
    return torch.device("cuda", index)


def default_dtype(device: torch.device) -> str:
    """The name of the frozen weights' type on a device."""
    if device.type in ("cpu", "mps"):
        return "float32"
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8:
        return "float16"  # a T4 or a V100 only emulates bfloat16
    return "bfloat16"


def start_processes() -> None:
    """Join torchrun's group of processes, or make a group of one."""
    if dist.is_initialized():
        return
    backend = "gloo"
    if torch.cuda.is_available() and local_rank() < torch.cuda.device_count():
        torch.cuda.set_device(local_rank())
    if torch.cuda.is_available() and dist.is_nccl_available():
        backend = "cpu:gloo,cuda:nccl"
    if "MASTER_ADDR" not in os.environ or "RANK" not in os.environ:
        _refuse_srun()
    elif int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group(backend, timeout=timedelta(hours=2))  # one may decode for long
        return
    if torch.accelerator.is_available() and not torch.cuda.is_available():
        backend = "alone"
        dist.Backend.register_backend(backend, _GroupOfOne, devices=["cpu"])
    if hasattr(dist, "HashStore"):
        store: dist.Store = dist.HashStore()
    else:  # on Windows
        store = dist.FileStore(os.path.join(tempfile.gettempdir(), uuid.uuid4().hex), 1)
    dist.init_process_group(backend, store=store, rank=0, world_size=1)


def _refuse_srun() -> None:
    """srun's tasks would be lone runs that fight over one folder."""
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS")
    if "SLURM_STEP_ID" in os.environ or os.environ.get("SLURM_PROCID", "0") != "0":
        tasks = tasks or os.environ.get("SLURM_NTASKS")  # which a batch script's own shell has too
    if int(tasks or 1) > 1:
        fix = "have it start one torchrun a node, as examples/slurm.sh does"
        raise InputError(f"srun started {tasks} copies that cannot join into one run; {fix}")


class _GroupOfOne(dist.ProcessGroup):
    """Gloo cannot reach a Mac's GPU, and a sum over one process needs no backend."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        gloo = dist.ProcessGroupGloo(store, rank, size, timeout)  # for the other collectives
        self._register_backend(torch.device("cpu"), self.BackendType.GLOO, gloo)
        self._set_default_backend(self.BackendType.GLOO)

    def allreduce(self, *arguments: object) -> None:  # type: ignore[override]
        pass


def broadcast(payload: bytes, sender: int = 0) -> bytes:
    """The sender's bytes, on every process. torch's object collectives would unpickle them."""
    if world_size() == 1:
        return payload
    size = torch.tensor(len(payload))
    dist.broadcast(size, sender)
    buffer = bytearray(payload if rank() == sender else int(size))
    if buffer:
        dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), sender)
    return bytes(buffer)


def gather(value: _Value) -> list[_Value]:
    """Every process's JSON value, on every process."""
    serve_others()  # under --shard, those still at work need this process's shards
    payload = json.dumps(value).encode()
    return [json.loads(broadcast(payload, sender)) for sender in range(world_size())]


def progress(label: str, total: int, items: Iterable[Any] | None = None, **options: Any) -> Any:
    """A bar with the time left, from the first process alone."""
    interval = 0.2 if sys.stderr.isatty() else 5  # keeps a log file short
    return tqdm(items, label, total, disable=rank() > 0, mininterval=interval, **options)
