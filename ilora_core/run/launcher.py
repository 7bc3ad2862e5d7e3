"""Running a script: its processes start, and whatever stops them ends in one message."""

import contextlib
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch.distributed as dist

from ilora_core.cli import InputError, is_out_of_memory, run_command
from ilora_core.run.processes import local_rank, start_processes

_RESUMES = "the same command resumes from the last checkpoint"
_LESS_MEMORY = (
    "pass a lower --micro-batch-tokens. ilora.py and baselines/ also take "
    "--gradient-checkpointing, --shard on several GPUs and, in a new run, --quantize nf4"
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
