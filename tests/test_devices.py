"""Choosing a device and starting a group, with the hardware and the system played by patches."""

import os

import pytest
import torch
import torch.distributed as dist
from support import run_forked, run_script, script, script_path

from bert_forgetting.common import encoder
from bert_forgetting.common import packing as encoder_packing
from data_prep import InputError
from ilora_core.model.fast import packing
from ilora_core.run import processes
from ilora_core.run.processes import default_dtype, device, start_processes


@pytest.fixture
def two_cards(monkeypatch):
    """A T4 and an A100."""
    capabilities = [(7, 5), (8, 0)]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda d: capabilities[d.index or 0])


def test_each_process_takes_its_own_card(two_cards, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert device() == device("cuda") == torch.device("cuda:1")
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert device("cpu").type == "cpu"
    with pytest.raises(InputError, match="--nproc-per-node 2"):
        device()


def test_the_default_dtype_follows_the_device(two_cards):
    names = ("cpu", "cuda:0", "cuda:1")
    dtypes = [script("seq").parse_flags(["--device", name]).dtype for name in names]
    assert dtypes == ["float32", "float16", "bfloat16"]
    assert script("seq").parse_flags(["--device", "cuda", "--dtype", "float32"]).dtype == "float32"


@pytest.mark.parametrize("name", ["gpu7", "cuda:2", "cuda:x", "meta", "xpu"])
def test_a_device_that_is_not_there_is_named(two_cards, name):
    with pytest.raises(InputError, match=f"--device {name}: "):
        device(name)


def test_a_mac_uses_its_gpu_for_one_process(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    assert device().type == "cpu"  # the tests hide every GPU
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert device().type == "mps" and default_dtype(device()) == "float32"
    monkeypatch.setattr(processes, "world_size", lambda: 2)
    assert device().type == "cpu"


def sum_and_gather(system):
    tensor = torch.ones(2)
    if system == "windows":
        del dist.HashStore
    else:  # gloo has no kernel for this layout, as it has none for MPS
        torch.accelerator.is_available = lambda: True
        tensor = tensor.to_mkldnn()
    start_processes()
    dist.all_reduce(tensor)
    dist.all_gather_object(found := [None], tensor.to_dense().tolist())
    print(found)


@pytest.mark.parametrize("system", ["windows", "mac"])
def test_a_group_of_one_starts_on_other_systems(system):
    done = run_forked(sum_and_gather, system)
    assert "[[1.0, 1.0]]" in done.stdout, done.stderr


def test_srun_without_torchrun_is_refused_and_a_batch_script_is_not(flags, tmp_path):
    command = [script_path("zero_shot"), *flags, "--out", tmp_path / "run"]
    batch = {"SLURM_NTASKS": "2", "SLURM_PROCID": "0"}
    done = run_script(*command, env=batch | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"})
    assert done.returncode == 1 and "srun started 2" in done.stderr and "slurm.sh" in done.stderr
    assert not (tmp_path / "run").exists()
    assert run_script(*command, env=batch).returncode == 0


def watch_process_1():
    os.getppid, processes._init_is_a_launcher = lambda: 1, lambda: False
    processes._exit_with_parent(1, "it resumes")


def test_a_worker_with_no_torchrun_says_why_it_ends():
    done = run_forked(watch_process_1)
    assert done.returncode == 1 and "torchrun is gone" in done.stderr


@pytest.mark.parametrize(("kind", "waits"), [("mps", True), ("xpu", False)])
def test_an_upload_waits_on_a_mac_alone_in_both_studies(kind, waits, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda _, device, non_blocking: not non_blocking)
    for module in (packing, encoder_packing, encoder):
        assert module.upload([1, 2], torch.device(kind)) == waits
