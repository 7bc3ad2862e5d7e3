"""Both paths of the encoder against stock Transformers, run on one text at a time."""

import json
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import (
    flat,
    make_encoder,
    make_wordpiece,
    run_forked,
    stock_masked_loss,
    write_rows,
)
from transformers import AutoModel, AutoModelForMaskedLM, PreTrainedModel

from bert_forgetting import study
from bert_forgetting.common import corpus, demo, encoder, packing
from data_prep import InputError

FAST = {"bert": True, "roberta": True, "distilbert": True, "albert": True, "deberta-v2": False}


def load(folder, **options):
    return encoder.load_model(
        Namespace(model=str(folder), revision=None, dtype="float32", device=None), **options
    )


def batch():
    texts = [*demo.captions()[:3], "a", *demo.general_text()[:3], "zebra crossing"]
    return corpus.masked(make_wordpiece(), 128, texts, (0,), rate=0.3)


@pytest.fixture(scope="module", params=FAST)
def pair(request, tmp_path_factory):
    folder = make_encoder(request.param, tmp_path_factory.mktemp(request.param))
    ours = load(folder)
    assert packing.is_fast(ours) == FAST[request.param]
    return ours, AutoModelForMaskedLM.from_pretrained(folder, attn_implementation="eager")


def test_loss_and_gradient_equal_stock(pair):
    ours, stock = pair
    losses = [encoder.masked_loss(ours, batch()), sum(stock_masked_loss(stock, t) for t in batch())]
    torch.testing.assert_close(*losses)
    gradient, expected = (
        flat(torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True))
        for loss, model in zip(losses, pair, strict=True)
    )
    assert (gradient - expected).norm() < 1e-4 * expected.norm()


def test_hidden_states_equal_stock(pair):
    ours, stock = pair
    expected = torch.cat([stock.base_model(torch.tensor([t.ids]))[0][0] for t in batch()])
    torch.testing.assert_close(encoder.hidden_states(ours, batch()), expected, rtol=0, atol=1e-4)
    kept = encoder.hidden_states(ours, batch(), keep=[30, 0, 30])
    torch.testing.assert_close(kept, expected[[30, 0, 30]], rtol=0, atol=1e-4)


def test_a_batch_with_no_mask_has_a_zero_loss_that_backpropagates(pair):
    unmasked = [replace(tokens, positions=[], targets=[]) for tokens in batch()]
    loss = encoder.masked_loss(pair[0], unmasked)
    loss.backward()
    assert loss == 0


def test_layers_see_no_padding_and_the_head_only_masks(tiny_bert):
    model, seen = load(tiny_bert), []
    for module in (model.bert.encoder.layer[0].intermediate, model.cls):
        module.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape[:2].numel()))
    encoder.masked_logits(model, batch())
    assert seen == [sum(len(t.ids) for t in batch()), sum(len(t.targets) for t in batch())]


@pytest.mark.parametrize("family", ["bert", "distilbert"])
def test_adapters_start_as_the_identity_and_survive_saving(family, tmp_path):
    model = load(make_encoder(family, tmp_path / "base"))
    plain = encoder.hidden_states(model, batch())
    adapters = encoder.add_adapters(model, 4)
    assert len(adapters) == 4 and torch.equal(encoder.hidden_states(model, batch()), plain)
    for adapter in adapters:
        torch.nn.init.normal_(adapter.up.weight)
    adapted = encoder.hidden_states(model, batch())
    encoder.save_model(model, make_wordpiece(), tmp_path / "saved")
    reloaded = load(tmp_path / "saved", with_vocabulary_head=False)
    assert torch.equal(encoder.hidden_states(reloaded, batch()), adapted)
    assert (adapted - plain).abs().max() > 0.1


def test_a_saved_model_keeps_the_pretrained_pooler(tiny_bert, tmp_path):
    encoder.save_model(load(tiny_bert), make_wordpiece(), tmp_path)
    poolers = [AutoModel.from_pretrained(f).pooler.dense.weight for f in (tiny_bert, tmp_path)]
    assert torch.equal(*poolers)


def check_on_the_stand_in(folder, out):
    import stand_in

    stand_in.install()
    on_cpu, there = (
        encoder.load_model(Namespace(model=folder, revision=None, dtype="float32", device=name))
        for name in ("cpu", "gpu:0")
    )
    stand_in.counts.clear()
    losses = [encoder.masked_loss(model, batch()) for model in (on_cpu, there)]
    for loss in losses:
        loss.backward()
    counts = stand_in.counts.copy()
    assert counts["sdpa efficient"] == 2 and not counts["sdpa mask padded"], counts
    assert not counts["sync"] and not counts["upload"], stand_in.sites
    expected, gradient = (flat(w.grad.cpu() for w in m.parameters()) for m in (on_cpu, there))
    assert (gradient - expected).norm() < 1e-4 * expected.norm()

    write_rows(Path(out, "order.jsonl"), [{"sentence_good": "a dog", "sentence_bad": "dog a"}])
    write_rows(Path(out, "colors/memory_colors.jsonl"), [{"item": "snow", "label": "white"}])
    Path(out, "colors/templates.txt").write_text("[ITEM] is [MASK]")
    flags = f"--model {folder} --device gpu:0 --methods control --max-captions 8 --held-out 4"
    flags += f" --tasks CoLA --max-train 4 --max-test 4 --blimp {out} --memory-colors {out}/colors"
    study.main([*flags.split(), "--out", f"{out}/run"])
    devices = [
        json.loads(path.read_text())["device"]
        for path in Path(out).rglob("config.json")
        if path.parent.name != "model"
    ]
    assert set(devices) == {"gpu:0"} and stand_in.counts["sdpa efficient"] > len(devices) > 10


def test_an_accelerator_gets_one_attention_call_a_layer_no_wait_and_runs_the_study(
    tiny_bert, tmp_path
):
    done = run_forked(check_on_the_stand_in, str(tiny_bert), str(tmp_path))
    assert done.returncode == 0, done.stderr


def test_no_load_lets_transformers_fetch_kernels(tiny_bert, tmp_path, monkeypatch):
    stock, seen = PreTrainedModel.from_pretrained.__func__, []

    def recording(cls, *args, **options):
        seen.append(options.get("use_kernels"))
        return stock(cls, *args, **options)

    monkeypatch.setattr(PreTrainedModel, "from_pretrained", classmethod(recording))
    encoder.save_model(load(tiny_bert), make_wordpiece(), tmp_path)
    assert seen == [False, False]


def test_a_causal_model_or_too_long_a_text_is_refused(tiny_model, tiny_bert):
    with pytest.raises(InputError, match="no BERT-like encoder"):
        encoder.load_tokenizer(Namespace(model=str(tiny_model), revision=None), 128)
    with pytest.raises(InputError, match="--max-tokens 520"):
        encoder.load_tokenizer(Namespace(model=str(tiny_bert), revision=None), 600)


def test_a_model_with_no_head_or_with_too_few_embeddings_is_refused(tmp_path):
    folder = make_encoder("bert", tmp_path / "whole")
    AutoModel.from_pretrained(folder).save_pretrained(tmp_path / "body")
    with pytest.raises(InputError, match="no head that predicts masked tokens"):
        load(tmp_path / "body")
    tokenizer = make_wordpiece()
    tokenizer.add_tokens(["axolotl"])
    tokenizer.save_pretrained(folder)
    with pytest.raises(InputError, match="no embeddings for 1 tokens.*resize_token_embeddings"):
        encoder.load_tokenizer(Namespace(model=str(folder), revision=None, chosen=[]))
