"""Loading a model fetches no kernel and calls no service. Mocks stand in for the Hub."""

import importlib
import json
import shutil
import sys
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import ROOT, parse, run_command, script

import causal_lm

# bitsandbytes asks for its kernel once, as it is imported, and only on some processors.
ON_SUCH_A_PROCESSOR = """
import ctypes, os
import kernels
from peft import LoraConfig, get_peft_model

kernels.get_kernel = fetch = lambda name, **_: print("fetched", name)
ctypes.CDLL.has_avx512bf16_cpu = lambda _: True
import causal_lm
from ilora_core.model.loading import read_weights

assert kernels.get_kernel is fetch
get_peft_model(read_weights("{model}", None, "float32"), LoraConfig())
import bitsandbytes.backends.cpu.ops as ops
print("kernel:", ops.gemm_4bit_forward_kernel)
assert kernels.get_kernel is fetch and not ops.logger.disabled
assert not {{"USE_HUB_KERNELS", "DISABLE_SAFETENSORS_CONVERSION"}} & os.environ.keys()
"""


def test_bitsandbytes_fetches_no_kernel_and_no_library_stays_patched(tiny_model):
    for package in ("bitsandbytes", "kernels"):
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
    done = run_command(sys.executable, "-c", ON_SUCH_A_PROCESSOR.format(model=tiny_model), cwd=ROOT)
    assert (done.stdout, done.stderr) == ("kernel: None\n", "")


@pytest.fixture(params=["continual", "bert"])
def study(request, tiny_model, tiny_bert, tmp_path):
    """A copy of a model of either study, and the function that loads it."""
    if request.param == "continual":
        folder = shutil.copytree(tiny_model, tmp_path / "model")
        return folder, lambda name: causal_lm.load_base_model(parse("--model", name), [])
    mlm, out = script("mlm"), str(tmp_path / "run")
    folder = shutil.copytree(tiny_bert, tmp_path / "model")
    return folder, lambda name: mlm.encoder.load_model(
        mlm.parse_flags(["--model", str(name), "--out", out])
    )


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
@pytest.mark.parametrize("kernel", ["flash_attention_2", "kernels-community/flash-attn2"])
def test_a_kernel_that_the_config_names_is_not_fetched(study, key, kernel, monkeypatch):
    (folder, load), fetch = study, mock.Mock(side_effect=OSError)
    hub_kernels = transformers.integrations.hub_kernels
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", fetch, raising=False)
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {key: kernel}))
    assert "flash" not in load(folder).config._attn_implementation and not fetch.called


def test_bin_weights_are_not_sent_to_the_conversion_service(study, monkeypatch):
    folder, load = study
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    loader, thread = transformers.modeling_utils, mock.Mock()
    find = loader._get_resolved_checkpoint_files

    def find_as_on_the_hub(pretrained_model_name_or_path, **options):
        return find(pretrained_model_name_or_path="someone/model", **options)

    def from_the_hub(_, file, **options):
        return str(folder / file) if (folder / file).exists() else None

    monkeypatch.setattr(loader, "_get_resolved_checkpoint_files", find_as_on_the_hub)
    monkeypatch.setattr(loader, "cached_file", from_the_hub)
    monkeypatch.setattr(loader, "has_file", lambda *_, **__: False)
    monkeypatch.setattr(loader, "is_offline_mode", lambda: False)
    monkeypatch.setattr(loader, "Thread", thread)
    load(folder)
    assert not thread.called
    transformers.AutoModel.from_pretrained(folder)
    assert thread.called, "left to itself Transformers calls the service, so these mocks see that"
