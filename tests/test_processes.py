"""Real processes: torchrun, two nodes, kill -9 and Ctrl-C."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch
from support import (
    FORKSERVER,
    ROOT,
    SCRIPTS,
    TORCHRUN,
    TRAINING_SCRIPTS,
    file_bytes,
    predictions,
    read_lines,
    results,
    run_command,
    run_on_two_processes,
    run_script,
    run_until_killed,
    script,
    script_path,
    slow_except,
    state,
)

import eval
from ilora_core.files import lock, unlock

LONG = ("--epochs", "12", "--checkpoint-every", "7")


@contextmanager
def started(*command):
    # A suite started in the background ignores Ctrl-C, and its children would inherit that.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen([str(word) for word in command], stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, handler)
    try:
        yield process
    finally:
        process.kill()
        process.communicate(timeout=60)  # returns once the workers, who share the pipe, are gone


def wait_for(path, process):
    deadline = time.monotonic() + 300
    while not path.exists():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.005)


def assert_same_run(folder, expected):
    if (expected / "checkpoint.pt").exists():
        torch.testing.assert_close(
            state(folder)["theta"], state(expected)["theta"], rtol=0, atol=1e-5
        )
    assert predictions(folder) == predictions(expected) and results(folder) == results(expected)
    for ours, theirs in zip(
        *(read_lines(f / "log.jsonl") for f in (folder, expected)), strict=True
    ):
        ignored = {"seconds": 0, "task": 0}
        assert ours | ignored == pytest.approx(theirs | ignored, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("name", slow_except(SCRIPTS, "ilora", "gpm"))
def test_two_processes_match_one(trained, flags, name, tmp_path):
    job = [script_path(name), *flags, "--out", tmp_path / "run"]
    assert run_on_two_processes([job], tmp_path).count("Acc") == 1
    assert_same_run(tmp_path / "run", trained(name))


def free_job_id():
    """One for which the job's port is free."""
    for job in range(10000):
        with suppress(OSError), socket.create_server(("127.0.0.1", 20000 + job)):
            return job


@pytest.mark.slow
def test_the_slurm_job_resumes_on_two_nodes_that_share_no_disk(
    trained, flags, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr(eval, "save_learner")  # pre-empted at the end of the first task
        script("ilora").main([*flags, "--out", str(tmp_path / "0/run")])
    unlock(tmp_path / "0/run")
    (tmp_path / "1").mkdir()
    stubs = {
        "scontrol": "echo 127.0.0.1; echo other",
        "srun": 'for n in 0 1; do (cd $n; SLURM_NODEID=$n "$@") & done; wait %1 && wait %2',
        "torchrun": f'exec {shlex.join(TORCHRUN)} "$@"',
    }
    for name, body in stubs.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_STEP_NUM_TASKS": "2"}
    env |= {"SLURM_JOB_NODELIST": "n[0-1]", "SLURM_JOB_NUM_NODES": "2"}
    env |= {"SLURM_JOB_ID": str(free_job_id())}
    job = ["bash", ROOT / "examples/slurm.sh", script_path("ilora"), "--out", "run"]
    done = run_command(*job, cwd=tmp_path, env=env)
    assert done.returncode == 0 and done.stderr.count("Resuming run") == 1, done.stderr
    assert_same_run(tmp_path / "0/run", trained("ilora"))
    assert not list((tmp_path / "1").iterdir())


@pytest.mark.parametrize(
    ("launcher", "stop"),
    [
        ([sys.executable], signal.SIGINT),
        (TORCHRUN, signal.SIGKILL),
    ],
    ids=["ctrl-c", "kill-torchrun"],
)
@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_bits(trained, flags, launcher, stop, tmp_path):
    command = [*flags, *LONG, "--out", str(tmp_path)]
    with started(*launcher, script_path("ilora"), *command) as process:
        wait_for(tmp_path / "adapters/1-copy", process)
        process.send_signal(stop)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode != 0 and not (tmp_path / "results.json").exists()
    if stop == signal.SIGINT:
        assert "the same command resumes" in errors and "Traceback" not in errors
    script("ilora").main(command)
    whole = trained("ilora", *LONG)
    assert file_bytes(tmp_path, "adapters/**/*") == file_bytes(whole, "adapters/**/*")
    assert len(read_lines(tmp_path / "log.jsonl")) == len(read_lines(whole / "log.jsonl"))


@pytest.mark.parametrize("name", slow_except(TRAINING_SCRIPTS, "ilora", "gpm"))
def test_every_script_resumes_with_its_own_state_after_kill_9(trained, flags, name, tmp_path):
    command, whole = [*flags, "--checkpoint-every", "2", "--out", str(tmp_path)], trained(name)
    last_but_one = len(read_lines(whole / "log.jsonl")) - 1
    process = FORKSERVER.Process(target=run_until_killed, args=(name, command, last_but_one))
    process.start()
    process.join(300)
    assert process.exitcode == -signal.SIGKILL
    kept = read_lines(tmp_path / "log.jsonl")[:-2]
    script(name).main(command)
    assert read_lines(tmp_path / "log.jsonl")[: len(kept)] == kept  # times and all: not redone
    assert file_bytes(tmp_path, "adapters/**/*") == file_bytes(whole, "adapters/**/*")
    assert predictions(tmp_path) == predictions(whole)


@pytest.mark.slow
def test_when_one_of_two_processes_dies_the_run_ends_and_resumes_on_one(trained, flags, tmp_path):
    run, moved = tmp_path / "run", tmp_path / "moved"
    command = [script_path("ilora"), *flags, *LONG, "--out", run]
    with started(*TORCHRUN, "--nproc-per-node", 2, *command) as process:
        wait_for(run / "adapters/1-copy", process)
        psutil.Process(process.pid).children()[0].kill()
        errors = process.communicate(timeout=60)[1]
    assert process.returncode != 0 and "another process" in errors and "command resumes" in errors
    script("ilora").main(["--out", str(run.rename(moved))])
    whole = trained("ilora", *LONG)
    torch.testing.assert_close(state(moved), state(whole), rtol=0, atol=1e-4)
    assert len(read_lines(moved / "log.jsonl")) == len(read_lines(whole / "log.jsonl"))


def test_a_second_run_in_a_busy_folder_is_refused(flags, tmp_path):
    lock(tmp_path)
    done = run_script(script_path("seq"), *flags, "--out", tmp_path)
    unlock(tmp_path)
    assert done.returncode == 1 and "another command is writing" in done.stderr


def test_two_processes_report_bad_input_once(flags, tmp_path):
    command = [script_path("seq"), *flags, "--tasks", "nope", "--out", tmp_path / "run"]
    done = run_command(*TORCHRUN, "--nproc-per-node", 2, *command)
    assert done.returncode != 0 and done.stderr.count("error: --tasks: no 'nope'") == 1
    assert "InputError" not in done.stderr and not (tmp_path / "run").exists()
