"""The processes of a run: how they start and end, their devices, and what they tell each other."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from tqdm import tqdm

from ilora_core.cli import InputError, is_out_of_memory, run_command, say

# Keep the processes in step when each holds only a shard of every layer.
#
# A layer runs only once all processes have put their shards together, yet they have uneven work:
# more micro-batches, or longer answers to decode. So they go in rounds. In a round each names the
# layer that it needs next, or none, and all gather every layer that was named. A process that has
# run out of work thus serves the others, and no pass is made on filler data.

# FSDP2's modules, under numbers that all processes agree on. Like the group, they span a process.
_layers: list[weakref.ref[Any]] = []


def number_layer(layer: torch.nn.Module) -> int:
    _layers.append(weakref.ref(layer))
    return len(_layers) - 1


@torch.inference_mode(False)  # the gathered weights' buffers are used again in training
def gather_layer(number: int | None) -> bool:
    """One round, which leaves this layer whole here. Says whether any process asked for one."""
    asked = torch.zeros(len(_layers), dtype=torch.uint8)
    if number is not None:
        asked[number] = 1
    dist.all_reduce(asked, dist.ReduceOp.MAX)
    for other in asked.nonzero().flatten().tolist():
        layer = _layers[other]()
        layer.reshard()  # a process that still had it whole would skip the all-gather
        layer.unshard()
        if other != number:
            layer.reshard()
    return bool(asked.any())


def serve_others() -> None:
    """Return once no process needs a layer. It comes between uneven work and a collective call."""
    while _layers and dist.is_initialized() and gather_layer(None):
        pass


# The processes of a run: how they meet, which device each takes, and what they tell each other.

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
    elif not name and os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        name = "cpu"  # which is how a user asks for no GPU, on a Mac too
    elif not name:  # no backend joins several processes on a Mac's GPU
        name = "mps" if torch.backends.mps.is_available() and world_size() == 1 else "cpu"
        _name_unusable_card()
    try:
        chosen = torch.device(name)
        is_present = torch.get_device_module(chosen).is_available()
    except RuntimeError:
        is_present = False
    if not is_present:
        raise InputError(f"--device {name}: torch finds no such device here; try --device cpu")
    if chosen.type == "cuda":
        card = _cuda_card(chosen.index)
        _require_kernels(card.index)
        return card
    if chosen.type == "mps" and world_size() > 1:
        raise InputError("--device mps serves one process; start one, or pass --device cpu")
    return chosen


@cache
def _name_unusable_card() -> None:
    """Say once why a run takes the CPU, if the driver lists an NVIDIA card."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        listed = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
        card, _, driver = listed.stdout.strip().split("\n")[0].rpartition(", ")
        build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        say(
            f"torch cannot use your {card}, so this runs on the CPU. It was built {build}, and the "
            f"driver is {driver}; install the torch that pytorch.org names for that driver"
        )


def _require_kernels(index: int) -> None:
    """torch offers a card that is older than all its kernels, and then fails at the first step."""
    built = [int(found[1]) for found in re.finditer(r"sm_(\d+)", str(torch.cuda.get_arch_list()))]
    if not built:  # as with AMD's cards
        return
    major, minor = torch.cuda.get_device_capability(index)
    if 10 * major + minor < min(built):
        cause = f"this build of torch has no kernels for your {torch.cuda.get_device_name(index)}"
        raise InputError(f"{cause}; install its build for CUDA 12.6, or pass --device cpu")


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


# Running a script: its processes start, and whatever stops them ends in one message.

_RESUMES = "the same command resumes from the last checkpoint"
_LESS_MEMORY = (
    "ilora.py and baselines/ take --gradient-checkpointing, --shard on several GPUs and, in a new "
    "run, --quantize nf4 or a lower --max-prompt-tokens. Other commands take --micro-batch-tokens"
)


def launch(
    main: Callable[[], object], afterwards: str = _RESUMES, less_memory: str = _LESS_MEMORY
) -> None:
    """Start the processes and run `main`. End in one message where a user can do something.

    `afterwards` says where a stopped command leaves the user, and `less_memory` how to make it fit.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ:
        watch = partial(_exit_with_parent, os.getppid(), afterwards)
        threading.Thread(target=watch, daemon=True).start()
    stopped = f"error: stopped from outside, as when another process dies; {afterwards}"
    handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit(stopped))
    try:
        run_command(partial(_run_in_group, main, afterwards, less_memory), afterwards)
    finally:
        signal.signal(signal.SIGTERM, handler)


def _run_in_group(main: Callable[[], object], afterwards: str, less_memory: str) -> None:
    try:
        start_processes()
        main()
    except (InputError, OSError):
        if local_rank() > 0:  # if the first process has the same to say, torchrun ends this one
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(10)
        raise
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise InputError(f"out of memory; {less_memory}; {afterwards}") from None
        if isinstance(error, dist.DistError) or "gloo" in str(error):
            lost = "lost contact with another process, whose output may say why"
            raise InputError(f"{lost}; {afterwards}") from None
        raise
    if dist.is_initialized():
        dist.destroy_process_group()


def _exit_with_parent(parent: int, afterwards: str) -> None:
    """A killed torchrun leaves its workers running, and they would keep the run folder busy."""
    is_orphan = parent == 1 and not _init_is_a_launcher()  # torchrun died while this one started
    while os.getppid() == parent and not is_orphan:
        time.sleep(0.1)
    fix = "If no torchrun started it, unset TORCHELASTIC_RUN_ID"
    with contextlib.suppress(OSError):  # its output may have gone with it
        os.write(2, f"error: this process's torchrun is gone; {afterwards}. {fix}\n".encode())
    os._exit(1)


def _init_is_a_launcher() -> bool:
    """In a container, process 1 may be torchrun, or a Python program that stands in for it."""
    command = Path("/proc/1/cmdline")
    return command.exists() and bool(re.match(rb"[^\0]*(python|torch)", command.read_bytes()))
