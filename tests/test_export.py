import errno
import json
import os
import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from support import (
    GRADED,
    ROOT,
    file_bytes,
    lora_model,
    make_model,
    make_tokenizer,
    predictions,
    results,
    run_script,
    stock_text,
    tokenized_tasks,
)
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import export
from data_prep import InputError
from ilora_core.files import new_folder
from ilora_core.model.defaults import is_chat_model

IDS = torch.tensor([[0, 70, 71, 72, 40, 41]])
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def exported(source, out, *extra, kind=AutoModelForCausalLM):
    export.main([str(word) for word in (source, "--out", out, *extra)])
    assert not (out / "adapter_config.json").exists()
    return kind.from_pretrained(out)


def recorded(run):
    return [row["prediction"] for row in predictions(run)["3-reverse.jsonl"]]


@pytest.mark.parametrize(
    "words",
    [
        ["seq"],
        ["ilora"],
        ["olora"],
        ["seq", "--lora-rank", 0, "--lr", 0.002],
        ["seq", "--quantize", "nf4"],
    ],
    ids=lambda words: " ".join(map(str, words)),
)
def test_plain_transformers_gives_the_runs_predictions(trained, flags, words, tmp_path):
    if "--quantize" in words:
        pytest.importorskip("bitsandbytes")
    run = trained(words[0], *GRADED, *words[1:])
    model, tokenizer = exported(run, tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    examples = tokenized_tasks(*flags)[2].test
    assert [stock_text(model, tokenizer, e.prompt_ids, 6) for e in examples] == recorded(run)
    assert recorded(run) != [row["prediction"] for row in predictions(run)["0-reverse.jsonl"]]


def test_an_encoder_decoder_gives_the_runs_predictions(trained, tmp_path):
    run = trained("seq", "--model", make_model("t5", tmp_path / "t5", "abcd12345"), "--lr", 0.05)
    model = exported(run, tmp_path / "out", kind=AutoModelForSeq2SeqLM)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    for row in predictions(run)["3-reverse.jsonl"]:
        [ids] = model.generate(**tokenizer(row["prompt"], return_tensors="pt"), max_new_tokens=6)
        assert tokenizer.decode(ids, skip_special_tokens=True).strip() == row["prediction"]
    assert any(recorded(run))


def test_a_chat_keeps_its_template_and_stops_where_it_was_trained_to(trained, tmp_path):
    base, tokenizer = make_model("llama", tmp_path / "base", "abcd12345"), make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<end>"]})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(base)
    sampling = {"do_sample": True, "top_k": 1, "eos_token_id": 1}
    (base / "generation_config.json").write_text(json.dumps(sampling))
    run = trained("seq", "--model", base, "--chat-template", "--lr", 0.02)
    model, tokenizer = (
        exported(run, tmp_path / "out"),
        AutoTokenizer.from_pretrained(tmp_path / "out"),
    )
    assert tokenizer.eos_token == "<end>"
    assert model.generation_config.eos_token_id == [tokenizer.eos_token_id, 1]
    for row in predictions(run)["3-reverse.jsonl"]:
        turns = [{"role": "user", "content": row["prompt"]}]
        inputs = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.decode(ids, skip_special_tokens=True).strip() == row["prediction"]


@pytest.mark.parametrize("rank", [(), ("--lora-rank", 0, "--lr", 0.002)])
def test_the_bases_other_files_are_kept_and_no_second_copy_of_its_weights(
    trained, tiny_model, rank, tmp_path
):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    settings = {"temperature": 0.6, "repetition_penalty": 1.1, "eos_token_id": [5, 1]}
    (base / "generation_config.json").write_text(json.dumps(settings))  # save_pretrained refuses it
    config = json.loads((base / "config.json").read_bytes())  # as Transformers 4 writes it
    del config["rope_parameters"], config["dtype"]
    config |= {"rope_theta": 1e5, "torch_dtype": "float32"}
    (base / "config.json").write_text(json.dumps(config))
    kept = ["preprocessor_config.json", "processor_config.json", "LICENSE", "tokenizer.model"]
    for name in [*kept, "model.onnx", "consolidated.pth"]:
        (base / name).write_text(json.dumps({"of": name}))
    exported(trained("seq", "--model", base, "--tasks", "copy", *rank), tmp_path / "out")
    old, new = file_bytes(base), file_bytes(tmp_path / "out")
    assert old.keys() - new.keys() == {"model.onnx", "consolidated.pth"}
    same = [*kept, "tokenizer.json", "tokenizer_config.json", "generation_config.json"]
    assert all(old[name] == new[name] for name in same)
    assert json.loads(old["config.json"]) == json.loads(new["config.json"])


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_an_adapters_template_is_trained_with_and_exported(
    has_tokenizer, trained, flags, tiny_model, tmp_path
):
    base, tokenizer = shutil.copytree(tiny_model, tmp_path / "base"), make_tokenizer()
    (base / "chat_template.json").write_text('{"chat_template": "a processor would prefer this"}')
    (base / "chat_template.jinja").write_text(TEMPLATE.replace("<end>", "</s>"))
    adapter, template = tmp_path / "adapter", TEMPLATE.replace("<end>", "!</s>")
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig()).save_pretrained(
        adapter
    )
    if has_tokenizer:
        tokenizer.save_pretrained(adapter)
    (adapter / "chat_template.jinja").write_text(template)
    words = ["--model", base, "--init-adapter", adapter, "--chat-template", "--tasks", "copy"]
    example = tokenized_tasks(*flags, *words)[0].train[0]
    assert tokenizer.decode(example.prompt_ids).endswith("!</s><s>assistant:")
    for source in (adapter, trained("seq", *words)):
        exported(source, out := tmp_path / f"from-{source.name}")
        assert AutoTokenizer.from_pretrained(out).chat_template == template
        assert not (out / "chat_template.json").exists()


def test_the_card_names_the_base_the_data_and_the_verdict_as_text(trained, tiny_model, tmp_path):
    run = shutil.copytree(trained("seq", *GRADED), tmp_path / "run")
    system = "Answer in\n```json\n# <b>only</b>"
    added = {"verdict": ["It learned *my_data* <well>.", "It kept | all."], "system": system}
    (run / "results.json").write_text(json.dumps(results(run) | added))

    def card(source, *extra):
        exported(source, out := tmp_path / str(len(list(tmp_path.iterdir()))), *extra)
        return ModelCard.load(out / "README.md").text

    text = card(run)
    assert f" {tiny_model.name} " in text and str(tiny_model) not in text
    assert "copy, count, reverse" in text and f"\n````text\n{system}\n````\n" in text
    assert r"It learned \*my_data\* \<well>. It kept \| all." in text
    earlier, scaled = card(run / "adapters/2-count"), card(run, "--scale", 0.5)
    assert "copy, count " in earlier and "0.5 times" in scaled and "It kept" not in earlier + scaled


@pytest.mark.parametrize("rank", [(), ("--lora-rank", 0, "--lr", 0.002)])
def test_scale_moves_each_weight_that_share_of_the_way(trained, tiny_model, rank, tmp_path):
    run, base = trained("seq", *GRADED, *rank), AutoModelForCausalLM.from_pretrained(tiny_model)
    whole, part = exported(run, tmp_path / "1"), exported(run, tmp_path / "2", "--scale", 0.25)
    for start, end, found in zip(*(m.parameters() for m in (base, whole, part)), strict=True):
        torch.testing.assert_close(found, start + 0.25 * (end - start), rtol=0, atol=1e-6)
    assert not torch.allclose(whole(IDS).logits, part(IDS).logits, atol=1e-3)


def test_16_bits_are_the_float32_merge_rounded_once(trained, tiny_model, tmp_path):
    run = trained("seq", *GRADED)
    merged = lora_model(tiny_model, run / "adapters/1-copy").merge_and_unload()
    half = exported(run / "adapters/1-copy", tmp_path, "--dtype", "float16")
    for found, expected in zip(half.parameters(), merged.parameters(), strict=True):
        assert found.dtype == torch.float16 and found.equal(expected.half())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(r=2, target_modules=["c_attn", "lm_head"]),  # which is tied to the embeddings
        LoraConfig(r=2, target_modules=["c_attn"], modules_to_save=["lm_head"]),
        LoraConfig(r=2, target_modules=["c_attn"], use_dora=True),
        IA3Config(),
    ],
)
def test_an_outside_adapter_gives_pefts_logits(config, tmp_path):
    base = make_model("gpt2", tmp_path / "base")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "adapter")
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter"
    )
    merged = exported(tmp_path / "adapter", tmp_path / "out")
    torch.testing.assert_close(merged(IDS).logits, model(IDS).logits, rtol=0, atol=1e-4)


def test_an_adapter_is_merged_into_its_own_base_alone(trained, tiny_model, tmp_path):
    adapter = shutil.copytree(trained("seq", *GRADED) / "adapters/1-copy", tmp_path / "adapter")
    with pytest.raises(InputError, match="other is not the base model"):
        exported(adapter, tmp_path / "out", "--model", make_model("llama", tmp_path / "other"))
    exported(adapter, tmp_path / "out", "--model", shutil.copytree(tiny_model, tmp_path / "moved"))
    modes = {path.stat().st_mode for path in (tmp_path / "out").iterdir()}
    (tmp_path / "usual").touch()
    assert modes == {(tmp_path / "usual").stat().st_mode}


def test_a_second_export_to_the_same_folder_is_refused(trained, tmp_path):
    with new_folder(tmp_path / "out"):
        done = run_script(ROOT / "export.py", trained("seq"), "--out", tmp_path / "out")
    assert "another command is writing" in done.stderr and not (tmp_path / "out").exists()


def test_a_wrong_merge_is_caught_and_leaves_nothing(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_merged", lambda model: model.unload())
    with pytest.raises(InputError, match="the merged model is a KL of .* from the adapter"):
        exported(trained("seq", *GRADED), tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("l2p", "picks its own soft prompts"),
        ("progressive_prompts", "a soft prompt is an input"),
        ("routed_lora", "picks its own adapter; export one of them"),
        ("per_task", "each task has its own adapter"),
        ("zero_shot", "trained nothing"),
    ],
)
def test_a_form_that_cannot_merge_is_refused_with_the_reason(trained, name, reason, tmp_path):
    with pytest.raises(InputError, match=reason):
        exported(trained(name, *GRADED), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_bad_input_is_named_and_no_file_is_overwritten(trained, tmp_path):
    run, other = trained("seq", *GRADED), make_model("gpt2", tmp_path / "other")
    before = file_bytes(tmp_path)
    for words, message in [
        ([run, other], "is not an empty folder"),
        ([run, tmp_path / "out", "--model", other], "is not the base model"),
        ([tmp_path / "nowhere", tmp_path / "out"], "has no config.json"),
    ]:
        with pytest.raises(InputError, match=message):
            exported(*words)
    assert file_bytes(tmp_path) == before


def test_a_failed_export_says_what_is_left_and_speaks_of_no_checkpoint(trained, tmp_path):
    (tmp_path / "file").touch()
    done = run_script(ROOT / "export.py", trained("seq"), "--out", tmp_path / "file/model")
    assert done.returncode == 1 and done.stderr.endswith("; --out is as it was\n")


def test_a_model_tuned_on_plain_prompts_gets_them_through_any_chat_server(trained, flags, tmp_path):
    base, tokenizer = make_model("llama", tmp_path / "base", "abcd12345"), make_tokenizer()
    tokenizer.chat_template = TEMPLATE.replace("<end>", "</s>")
    tokenizer.save_pretrained(base)
    exported(trained("seq", "--model", base, "--no-chat-template"), tmp_path / "out")
    served = AutoTokenizer.from_pretrained(tmp_path / "out")
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "a b"}]
    for chat, plain in ((turns[1:], "a b"), (turns, "system: Be brief.\nuser: a b\nassistant:")):
        ids = served.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert ids == tokenizer.encode(plain)
    assert "plain prompts" in (tmp_path / "out/README.md").read_text("utf-8")
    assert not is_chat_model(str(tmp_path / "out"), None)


def test_an_adapter_of_a_4_bit_copy_merges_into_the_model_itself(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model, tmp_path / "Wren-1B")
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(base), LoraConfig(init_lora_weights=False)
    )
    model.active_peft_config.base_model_name_or_path = "lab/Wren-1B-unsloth-bnb-4bit"
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    merged = exported(tmp_path / "adapter", tmp_path / "out", "--model", base)
    torch.testing.assert_close(merged(IDS).logits, model(IDS).logits, rtol=0, atol=1e-4)
    with pytest.raises(InputError, match="is not the base model"):
        exported(tmp_path / "adapter", tmp_path / "other", "--model", tiny_model)


def test_too_little_memory_is_told_before_anything_is_written(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "free_main_memory", lambda: 1000)
    with pytest.raises(InputError, match="GiB of main memory"):
        exported(trained("seq"), tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_volume", [False, True])
def test_out_is_whole_or_empty_after_a_full_disk(trained, tmp_path, monkeypatch, is_volume):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    out, run = tmp_path / "out", trained("seq")
    out.mkdir()
    monkeypatch.setattr(os.path, "ismount", lambda path: is_volume and path == out)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(os, "fsync", full)
        exported(run, out)
    assert list(tmp_path.rglob("*")) == [out]
    leftover = out / ".partial" if is_volume else tmp_path / ".out.partial"  # as after a kill
    leftover.mkdir()
    exported(run, out)
    assert not leftover.exists()
