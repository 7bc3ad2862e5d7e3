"""Today's models, with towers, experts or Mamba layers, against plain Transformers and PEFT."""

import json
import re
from unittest import mock

import pytest
import torch
from families import FAMILIES, as_published, make_checkpoint
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from support import (
    ROOT,
    file_bytes,
    parse,
    predictions,
    script,
    slow_except,
    stock_loss,
    stock_text,
)
from transformers import AutoModelForCausalLM, AutoTokenizer, Gemma3nConfig

import causal_lm
import eval
import export
from analysis import connectivity
from data_prep import Example, InputError
from ilora_core.model.checks import check_soft_prompts

pytestmark = pytest.mark.filterwarnings("error:.*Found (missing|unexpected) adapter keys")
BATCH = [Example("", "", prompt_ids=(0, 70, 71, 72), answer_ids=(70, 1))]
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
TOWER = re.compile("vis(ion|ual)|audio|projector")
SMALL = ["--max-train", 6, "--max-test", 2, "--batch-size", 2, "--epochs", 1, "--lr", 0.05]
SMALL += ["--max-answer-tokens", 4, "--lora-targets", "all-linear", "--checkpoint-every", 1]


def train(name, out, *words):
    script(name).main([*map(str, words), "--out", str(out)])
    return out


def load(folder, *flags):
    return causal_lm.load_base_model(parse("--model", folder, *flags), [])


def answers(model, folder, rows):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    return [stock_text(model, tokenizer, prompt, 4) for prompt in prompts]


@pytest.mark.parametrize("family", slow_except(FAMILIES, "Gemma 4", "Qwen3.5", "Nemotron-H"))
def test_a_family_trains_resumes_continues_and_exports(family, flags, tmp_path):
    base = make_checkpoint(family, tmp_path / "base")
    words = [*flags, *SMALL, "--model", base, "--memory-fraction", 0.5, "--tasks", "copy"]
    whole = train("ilora", tmp_path / "whole", *words, "count")

    def end_then_stop(*run, end_step=eval.end_step, **terms):
        end_step(*run, **terms)
        raise KeyboardInterrupt

    with mock.patch.object(eval, "end_step", end_then_stop), pytest.raises(KeyboardInterrupt):
        train("ilora", tmp_path / "first", *words)
    first = train("ilora", tmp_path / "first", *words)
    run = train("ilora", tmp_path / "second", "--continue-from", first, "--tasks", "count")
    assert file_bytes(run, "adapters/**/*") == file_bytes(whole, "adapters/**/*")

    before, after = (predictions(whole)[f"{stage}-count.jsonl"] for stage in (0, 2))
    texts = [row["prediction"] for row in after]
    assert answers(as_published(base), base, before) == [row["prediction"] for row in before]
    adapted = PeftModel.from_pretrained(as_published(base), run / "adapters/2-count")
    assert answers(adapted, base, after) == texts

    export.main([str(run), "--out", str(tmp_path / "export")])
    merged, original = as_published(tmp_path / "export"), as_published(base)
    assert type(merged) is type(original) and answers(merged, tmp_path / "export", after) == texts
    torch.testing.assert_close(stock_loss(merged, BATCH[0]), stock_loss(adapted, BATCH[0]), **CLOSE)
    old, new = original.state_dict(), merged.state_dict()
    changed = [name for name in old if not old[name].equal(new[name])]
    assert changed and not any(map(TOWER.search, changed))


def test_the_docs_list_these_families():
    page = (ROOT / "docs/models.md").read_text(encoding="utf-8")
    section = page.partition("## Families")[2].partition("\n## ")[0]
    cells = [line.split("|")[2] for line in section.splitlines() if line.startswith("|")][2:]
    assert {name.strip() for cell in cells for name in cell.split(",")} == set(FAMILIES)


def lora_shapes(model):
    return {name: weight.shape for name, weight in model.named_parameters() if "lora_" in name}


@pytest.mark.parametrize("family", FAMILIES)
def test_all_linear_is_what_peft_means_by_it_within_the_language_model(family, tmp_path):
    model = as_published(make_checkpoint(family, tmp_path))
    lora = LoraConfig(r=2, **causal_lm.lora_targets(model, ["all-linear"]))
    # PEFT refuses these mixers' out_proj, and cannot run its LoRA on Llama 4's router.
    refused = {"Nemotron-H": "out_proj", "Falcon-H1": "out_proj", "Llama 4": "router"}
    skipped = rf".*({TOWER.pattern}|{refused.get(family, 'nothing')}).*"
    theirs = LoraConfig(r=2, target_modules="all-linear", exclude_modules=skipped)
    expected = lora_shapes(get_peft_model(as_published(tmp_path), theirs))
    assert lora_shapes(causal_lm.make_trainable(model, lora)) == expected
    has_experts = family in ("Qwen3 MoE", "Mixtral", "DeepSeek-V3")
    assert any(".experts.lora_A" in name for name in expected) == has_experts


@pytest.mark.parametrize(
    ("family", "names", "message"),
    [
        ("Nemotron-H", "out_proj", "PEFT refuses this LoRA.*Mamba"),
        ("Qwen3 MoE", "up_proj", "PEFT refuses this LoRA.*without also targeting gate_proj"),
        ("Gemma 3", "fc1", "fc1 is no linear layer"),  # but of the vision tower
    ],
)
def test_targets_that_cannot_work_are_refused(family, names, message, flags, tmp_path):
    base = make_checkpoint(family, tmp_path / "base")
    with pytest.raises(InputError, match=message):
        train("seq", tmp_path / "run", *flags, "--model", base, "--lora-targets", names)


@pytest.mark.parametrize("name", ["olora", "inflora", "gpm", "slao"])
def test_a_method_that_needs_single_pairs_refuses_experts_and_its_fix_works(name, flags, tmp_path):
    words = [*flags, *SMALL, "--model", make_checkpoint("Qwen3 MoE", tmp_path / "base")]
    with pytest.raises(InputError, match="experts.*pass --lora-targets k_proj o_proj") as refusal:
        train(name, tmp_path / "run", *words)
    assert not file_bytes(tmp_path / "run")
    fix = str(refusal.value).partition("; pass ")[2].split()
    train(name, tmp_path / "run", *words, *fix, "--tasks", "copy", "count", "--skip-untrained")


def test_connectivity_mixes_experts_factors_and_refuses_their_product(flags, tmp_path):
    base = make_checkpoint("Qwen3 MoE", tmp_path / "base")
    words = [*flags, *SMALL, "--model", base, "--no-chat-template", "--tasks", "copy", "count"]
    run = train("seq", tmp_path / "run", *words)
    words = [str(run), "--points", "2", "--out", str(tmp_path / "out")]
    with pytest.raises(InputError, match="experts.*pass --space factor"):
        connectivity.main([*words, "--space", "product"])
    connectivity.main(words)
    [path] = json.loads((tmp_path / "out/connectivity.json").read_bytes())["runs"][0]["paths"]
    model = PeftModel.from_pretrained(as_published(base), run / "adapters/2-count")
    tokenizer, rows = AutoTokenizer.from_pretrained(base), predictions(run)["2-count.jsonl"]
    examples = [
        Example("", "", prompt_ids=tuple(tokenizer.encode(row["prompt"])), answer_ids=(*ids[1:], 1))
        for row, ids in zip(
            rows, tokenizer([f" {r['answer']}" for r in rows]).input_ids, strict=True
        )
    ]
    total = sum(stock_loss(model, example).item() for example in examples)
    expected = total / sum(len(example.answer_ids) for example in examples)
    assert path["losses"][1][1] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("family", ["Qwen3.5", "Llama 4"])
@pytest.mark.parametrize("loader", [as_published, AutoModelForCausalLM.from_pretrained])
def test_an_adapter_made_with_or_without_the_towers_loads(family, loader, tmp_path):
    base = make_checkpoint(family, tmp_path / "base")
    lora = LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    theirs = get_peft_model(loader(base), lora)
    theirs.save_pretrained(tmp_path / "adapter")
    expected = stock_loss(theirs, BATCH[0])
    ours = load(base, "--init-adapter", tmp_path / "adapter")
    torch.testing.assert_close(causal_lm.answer_loss(ours, BATCH), expected, **CLOSE)
    causal_lm.save_adapter(ours, tmp_path / "again")
    again = PeftModel.from_pretrained(as_published(base), tmp_path / "again")
    torch.testing.assert_close(stock_loss(again, BATCH[0]), expected, **CLOSE)


@pytest.mark.parametrize("extra", ["--lora-rank 0 --lr 0.002", "--quantize nf4"])
def test_the_towers_and_unused_weights_reach_an_export_unchanged(extra, flags, tmp_path):
    if "nf4" in extra:
        pytest.importorskip("bitsandbytes")
    base = make_checkpoint("Qwen3.5", tmp_path / "base")
    old = load_file(base / "model.safetensors") | {"mtp.fc.weight": torch.randn(2, 2)}
    save_file(old, base / "model.safetensors", {"format": "pt"})
    words = [*flags, *SMALL, "--model", base, "--tasks", "copy", *extra.split()]
    export.main([str(train("seq", tmp_path / "run", *words)), "--out", str(tmp_path / "export")])
    new = load_file(tmp_path / "export/model.safetensors")
    changed = [name for name in old if not old[name].equal(new[name])]
    assert changed and not [name for name in changed if TOWER.search(name) or "mtp" in name]


def test_a_soft_prompt_is_refused_where_every_layer_needs_the_tokens():
    check_soft_prompts(Gemma3nConfig(), soft_tokens=0)
    with pytest.raises(InputError, match="a soft prompt cannot"):
        check_soft_prompts(Gemma3nConfig(), soft_tokens=2)


def test_a_checkpoint_in_8_bit_floats_is_unpacked_and_has_a_gradient(tmp_path):
    base = make_checkpoint("Qwen3", tmp_path)
    weights, expected = load_file(base / "model.safetensors"), as_published(base)
    for name in [name for name in weights if name.endswith("proj.weight")]:
        weights[name] = (4 * weights[name]).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([n // 16 for n in weights[name].shape], 0.25)
        expected.get_parameter(name).data = weights[name].float() / 4
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    config = json.loads((base / "config.json").read_bytes())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    (base / "config.json").write_text(json.dumps(config))
    model = load(base, "--lora-targets", "all-linear")
    model = causal_lm.make_trainable(model, LoraConfig(**causal_lm.lora_targets(model)))
    loss = causal_lm.answer_loss(model, BATCH)
    torch.testing.assert_close(loss, stock_loss(expected, BATCH[0]), **CLOSE)
    assert loss.requires_grad
