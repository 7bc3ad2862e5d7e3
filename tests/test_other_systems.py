"""Colab, Windows, mounted buckets and old cards, each imitated here."""

import errno
import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from huggingface_hub.utils import are_progress_bars_disabled
from packaging.requirements import Requirement
from support import (
    ROOT,
    make_model,
    predictions,
    run_command,
    run_on_two_processes,
    script,
    state,
    toy_rows,
    write_rows,
)
from test_defaults import chat_model, config

import causal_lm
import export
from data_prep import InputError
from ilora_core.model import defaults, tokenizer
from ilora_core.model.loading import read_weights
from ilora_core.run import processes


@pytest.mark.parametrize(("name", "version"), [("torch", "2.11.0+cu128"), ("numpy", "2.0.2")])
def test_the_requirements_leave_colabs_packages_alone(name, version):
    lines = (ROOT / "requirements.txt").read_text("utf-8").splitlines()
    [requirement] = [Requirement(line) for line in lines if line.startswith(name)]
    assert version in requirement.specifier


def test_output_in_a_windows_code_page_ends_in_no_traceback(flags, tmp_path):
    data = write_rows(tmp_path / "λ.jsonl", toy_rows("copy", 10))
    script("seq").main([*flags, "--data", str(data), "--out", str(tmp_path / "run")])
    for argv in (["baselines/seq.py", "--out"], ["eval.py", "run"]):
        env = os.environ | {"PYTHONIOENCODING": "cp1252"}
        done = run_command(sys.executable, *argv, tmp_path / "run", cwd=ROOT, env=env)
        assert done.returncode == 0, done.stderr
    assert list(json.loads(done.stdout)["scores"]) == ["λ"]


def test_a_file_system_without_permissions_takes_a_run_and_an_export(flags, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "chmod", refuse)
    first, second = str(tmp_path / "first"), str(tmp_path / "second")
    script("seq").main([*flags, "--tasks", "copy", "--out", first])
    script("seq").main(["--continue-from", first, "--tasks", "count", "--out", second])
    export.main([second, "--out", str(tmp_path / "model")])
    assert (tmp_path / "model/model.safetensors").exists()


@pytest.mark.parametrize(
    ("family", "typed", "dtype"),
    [
        ("gemma2", [], "float32"),
        ("gemma2", ["--dtype", "float16"], "float16"),
        ("llama", [], "float16"),
    ],
)
def test_a_model_that_overflows_float16_does_not_get_it_by_default(
    flags, tmp_path, monkeypatch, family, typed, dtype
):
    monkeypatch.setattr(causal_lm, "default_dtype", lambda _: "float16")  # as on a T4
    model = ["--model", str(make_model(family, tmp_path / "model")), "--tasks", "copy"]
    for _ in range(2):
        script("zero_shot").main([*flags, *model, *typed, "--out", str(tmp_path / "run")])
    assert config(tmp_path / "run")["dtype"] == dtype


def test_a_card_that_torch_cannot_use_is_named(monkeypatch, capsys):
    listed = subprocess.CompletedProcess([], 0, "Tesla T4, 470.82\n")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: listed)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    processes._name_unusable_card.cache_clear()
    assert processes.device().type == "cpu"
    assert "cannot use your Tesla T4" in capsys.readouterr().err
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "V100")
    with pytest.raises(InputError, match="no kernels for your V100"):
        processes._require_kernels(0)


def test_mistrals_own_tokenizer_is_declined_where_it_is_installed(tiny_model, monkeypatch):
    asked = []
    monkeypatch.setattr(tokenizer, "find_spec", lambda name: name == "mistral_common")
    monkeypatch.setattr(
        transformers.AutoTokenizer, "from_pretrained", lambda _, **o: asked.append(o)
    )
    tokenizer.read_tokenizer(str(tiny_model), None)
    assert asked[0]["mistral_format"] is False


def test_a_download_has_its_bar_and_comes_after_the_check_of_fit(flags, tmp_path, monkeypatch):
    model = str(chat_model(tmp_path / "model"))
    read_weights(model, None, "float32")
    assert not are_progress_bars_disabled()
    monkeypatch.setattr(defaults, "device_memory", lambda _: 1000)
    monkeypatch.setattr(defaults, "read_head", lambda *_: pytest.fail("it read weights"))
    with pytest.raises(InputError, match="needs at least"):
        script("seq").main([*flags, "--model", model, "--out", str(tmp_path / "run")])


SHORT_OF_MEMORY = """
import os, torch, causal_lm
from baselines import {name}

load = causal_lm.load_base_model


def refuse(size):
    if size > 40 and os.environ["RANK"] == "1":
        raise torch.OutOfMemoryError("out of memory")


def check(_, inputs, output):
    size = output.shape[:2].numel()
    if {backward} and output.requires_grad:
        output.register_hook(lambda _: refuse(size))
    else:
        refuse(size)


def load_with_a_limit(*args):
    model = load(*args)
    model.model.layers[0].mlp.register_forward_hook(check)
    return model


def main(argv):
    causal_lm.load_base_model = load_with_a_limit
    {name}.main(argv)
    causal_lm.load_base_model = load
"""


def test_one_of_two_processes_that_runs_out_of_memory_changes_no_result(flags, trained, tmp_path):
    extra, jobs = ("--batch-size", 16, "--epochs", 2, "--tasks", "copy", "count"), []
    for n, (backward, shard) in enumerate([(True, []), (False, ["--shard"]), (True, ["--shard"])]):
        (tmp_path / f"{n}.py").write_text(SHORT_OF_MEMORY.format(name="er", backward=backward))
        jobs.append([tmp_path / f"{n}.py", *flags, *extra, *shard, "--out", tmp_path / str(n)])
    run_on_two_processes(jobs, tmp_path)
    roomy = trained("er", *extra)
    for n in range(3):
        assert predictions(tmp_path / str(n)) == predictions(roomy)
        ours, theirs = state(tmp_path / str(n))["theta"], state(roomy)["theta"]
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)
