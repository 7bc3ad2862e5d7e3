"""The micro-batch's budget, and the message for a model that cannot fit."""

from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig
from support import make_tokenizer, parse
from transformers import AutoModelForCausalLM, LlamaConfig

import causal_lm
from causal_lm import model_setup
from data_prep import Example, InputError, Task
from ilora_core.model import loading, memory
from ilora_core.model.memory import token_budget

GIB = 2**30
LLAMA_2_7B = LlamaConfig(max_position_embeddings=4096)  # the class's defaults are its sizes


def outline(*targets):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LLAMA_2_7B, dtype=torch.bfloat16)
        lora = LoraConfig(r=8, **causal_lm.lora_targets(model, targets))
        return causal_lm.make_trainable(model, lora)


@pytest.fixture(scope="module")
def llama():
    return outline()


def budget(model, gib, *flags):
    return token_budget(model, model_setup(parse(*flags)), gib * GIB, 10**6)


def load_without_weights(folder, gib, monkeypatch, *flags):
    """Load Llama-2-7B from a folder that has no weights, to train on 1536 tokens."""
    LLAMA_2_7B.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    monkeypatch.setattr(loading, "device_memory", lambda _: gib * GIB)
    example = Example("", "", prompt_ids=(2,) * 1024, answer_ids=(3,) * 512)
    task = Task(name="long", metric="exact", train=[example], test=[], digests={})
    causal_lm.load_base_model(parse("--model", folder, "--dtype", "bfloat16", *flags), [task])


@pytest.mark.parametrize(
    ("gib", "flags", "message"),
    [
        (
            12,
            [],
            "needs at least 12.6 GiB, and a process has 12.0 GiB; try --quantize nf4, or --sh",
        ),
        (80, ["--lora-rank", 0], "needs at least 100.4 GiB.*--lora-rank 8"),
    ],
)
def test_a_model_that_cannot_fit_is_refused_before_it_loads(
    gib, flags, message, tmp_path, monkeypatch
):
    with pytest.raises(InputError, match=message):
        load_without_weights(tmp_path, gib, monkeypatch, *flags)


def test_the_advice_for_a_tight_fit_puts_llama_2_in_12_gib(tmp_path, monkeypatch, capsys):
    with pytest.raises(InputError, match="cannot load"):  # so it got as far as the weights
        load_without_weights(tmp_path, 16, monkeypatch)
    advice = "1536 tokens may not fit in 16.0 GiB; try --gradient-checkpointing, or --quantize nf4"
    assert advice in capsys.readouterr().err
    pytest.importorskip("bitsandbytes")
    flags = ["--gradient-checkpointing", "--quantize", "nf4"]
    with pytest.raises(InputError, match="cannot load"):
        load_without_weights(tmp_path, 12, monkeypatch, *flags)
    assert "may not fit" not in capsys.readouterr().err


def test_a_methods_own_tensors_come_out_of_the_budget():
    model = outline()
    before = budget(model, 24)
    causal_lm.reserve_memory(model, 0.85 * 4 * GIB)
    assert budget(model, 28) == before > budget(model, 24)
    with pytest.raises(InputError, match="needs at least 16.0 GiB"):
        budget(model, 15)


def test_lora_on_all_linear_layers_leaves_room_for_fewer_tokens(llama):
    # Beside 164 kB a layer, a token keeps float32 inputs of 4 * 4096 + 11008 more features.
    expected = 164 / (164 + 4 * (4 * 4096 + 11008) / 1000) * budget(llama, 800)
    assert budget(outline("all-linear"), 800) == pytest.approx(expected, rel=0.06)


def test_shards_count_as_a_share_of_the_layers_and_two_whole_ones(llama, monkeypatch):
    monkeypatch.setattr(memory, "world_size", lambda: 4)
    layer = 2 * (4 * 4096**2 + 3 * 4096 * 11008 + 2 * 4096)
    saved = memory.weight_bytes(llama, model_setup(parse())) - memory.weight_bytes(
        llama, model_setup(parse("--shard"))
    )
    assert saved == (32 - 8 - 2) * layer


def test_four_bit_weights_count_the_same_before_loading_as_after(tiny_model):
    pytest.importorskip("bitsandbytes")
    args = parse("--model", tiny_model, "--quantize", "nf4")
    setup = model_setup(args)
    plain = AutoModelForCausalLM.from_pretrained(tiny_model)
    quantized = causal_lm.load_base_model(args, [])
    assert memory.weight_bytes(plain, setup) == pytest.approx(memory.weight_bytes(quantized, setup))
    assert memory.weight_bytes(plain, setup) == pytest.approx(
        quantized.get_memory_footprint(), 0.01
    )


@pytest.mark.parametrize(
    ("own", "files", "gib"),
    [
        ("0::/", {"memory.max": 2 * GIB}, 2),
        ("0::/", {"memory.max": "max"}, 64),
        ("0::/job/step", {"job/memory.max": 3 * GIB, "job/step/memory.max": "max"}, 3),
        ("0::/job", {"other/memory.max": GIB}, 64),
        ("4:memory:/docker/1f\n1:cpu:/", {"memory/memory.limit_in_bytes": 4 * GIB}, 4),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": 2**63 - 4096}, 64),
    ],
)
def test_the_processes_share_a_containers_limit(own, files, gib, tmp_path, monkeypatch):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert memory.device_memory(torch.device("cpu")) == gib * GIB / 2
