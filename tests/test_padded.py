"""Encoder-decoders, and models that a batch would change, against stock on one example alone."""

import pytest
import torch
from support import (
    generate,
    make_model,
    make_tokenizer,
    parse,
    stock_hidden,
    stock_loss,
    stock_text,
)
from test_causal_lm import assert_same_value_and_gradient, awkward_batch, with_random_lora
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import causal_lm

TOKENS = {"vocab_size": 264, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
SIZES = {"hidden_size": 32, "num_hidden_layers": 2}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0] * 4,
    "long_factor": [8.0] * 4,
    "original_max_position_embeddings": 16,
}
BATCH_SENSITIVE = {
    "rwkv": SIZES,
    "phi3": SIZES
    | {
        "num_attention_heads": 4,
        "intermediate_size": 48,
        "max_position_embeddings": 128,
        "original_max_position_embeddings": 16,
        "rope_parameters": LONG_ROPE,
    },
}
BART = {
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 1,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "decoder_start_token_id": 1,
    "forced_eos_token_id": None,
}


def saved(auto_class, family, settings, folder):
    torch.manual_seed(0)
    model = auto_class.from_config(AutoConfig.for_model(family, **TOKENS, **settings))
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=["t5", "bart"])
def seq2seq(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "t5":
        make_model("t5", folder)
    else:
        saved(AutoModelForSeq2SeqLM, "bart", BART, folder)
    ours = causal_lm.load_base_model(parse("--model", folder), [])
    return with_random_lora(ours), with_random_lora(AutoModelForSeq2SeqLM.from_pretrained(folder))


def alone(stock, example, **options):
    ids, labels = torch.tensor([example.prompt_ids]), torch.tensor([example.answer_ids])
    return stock(input_ids=ids, labels=labels, **options)


def test_an_encoder_decoders_loss_and_gradient_equal_stock(seq2seq):
    (ours, stock), batch = seq2seq, awkward_batch()
    expected = sum(alone(stock, example).loss * len(example.answer_ids) for example in batch)
    assert_same_value_and_gradient(causal_lm.answer_loss(ours, batch), ours, expected, stock)


def test_in_bfloat16_on_a_cpu_its_attention_is_unfused_and_still_ignores_padding(
    seq2seq, monkeypatch
):
    folder, batch = seq2seq[1].name_or_path, awkward_batch()
    stock = AutoModelForSeq2SeqLM.from_pretrained(folder)
    expected = torch.cat([alone(stock, example).logits[0] for example in batch])
    ours = causal_lm.load_base_model(parse("--model", folder, "--dtype", "bfloat16"), [])
    monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")
    assert (causal_lm.answer_logits(ours, batch) - expected).norm() < 0.05 * expected.norm()


def test_its_hidden_states_are_the_encoders_and_then_the_decoders(seq2seq):
    (ours, stock), batch, expected = seq2seq, awkward_batch(), []
    for example in batch:
        output = alone(stock, example, output_hidden_states=True)
        expected += [output.encoder_hidden_states[-1][0], output.decoder_hidden_states[-1][0]]
    close = {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(causal_lm.hidden_states(ours, batch), torch.cat(expected), **close)
    every_layer = causal_lm.hidden_states(ours, batch[-1:], layers="all")
    torch.testing.assert_close(
        every_layer[:1], torch.cat(output.encoder_hidden_states[1:], -1)[0], **close
    )
    with stock.disable_adapter():
        means = [alone(stock, e).encoder_last_hidden_state[0].mean(0) for e in batch]
    torch.testing.assert_close(causal_lm.prompt_features(ours, batch), torch.stack(means), **close)


def test_its_text_equals_stock_and_a_soft_prompt_goes_to_the_encoder(seq2seq):
    (ours, stock), batch, tokenizer = seq2seq, awkward_batch(), make_tokenizer()
    soft = 3 * torch.randn(2, 32, generator=torch.Generator().manual_seed(0))
    prompted = [causal_lm.with_soft_prompt(example, range(2)) for example in batch]
    plain = dict(generate(ours, tokenizer, parse(), batch))
    behind = dict(generate(ours, tokenizer, parse(), prompted, soft))
    for i, example in enumerate(batch):
        words = stock.get_input_embeddings()(torch.tensor(example.prompt_ids))
        for texts, embedded in ((plain, words), (behind, torch.cat([soft, words]))):
            tokens = stock.generate(inputs_embeds=embedded[None], max_new_tokens=8)[0]
            assert texts[i] == tokenizer.decode(tokens, skip_special_tokens=True).strip()
    assert plain != behind


@pytest.mark.parametrize("family", BATCH_SENSITIVE)
def test_a_batch_changes_neither_text_nor_loss_nor_states(family, tmp_path):
    folder = saved(AutoModelForCausalLM, family, BATCH_SENSITIVE[family], tmp_path)
    ours, batch = causal_lm.load_base_model(parse("--model", folder), []), awkward_batch()
    stock, tokenizer = AutoModelForCausalLM.from_pretrained(folder), make_tokenizer()
    assert min(len(e.ids) for e in batch) < 16 - 8 and max(len(e.prompt_ids) for e in batch) > 16
    texts = dict(generate(ours, tokenizer, parse(), batch))
    assert texts == {i: stock_text(stock, tokenizer, e.prompt_ids, 8) for i, e in enumerate(batch)}
    with torch.no_grad():
        expected = sum(stock_loss(stock, example) for example in batch)
        states = torch.cat([stock_hidden(stock, example) for example in batch])
    torch.testing.assert_close(causal_lm.answer_loss(ours, batch), expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(causal_lm.hidden_states(ours, batch), states, rtol=1e-4, atol=1e-4)


def test_a_model_that_takes_padding_is_decoded_in_one_batch(tmp_path):
    model, rows = causal_lm.load_base_model(parse("--model", make_model("bloom", tmp_path)), []), []
    model.lm_head.register_forward_hook(lambda _, x, __: rows.append(len(x[0])))
    dict(generate(model, make_tokenizer(), parse(), awkward_batch()))
    assert max(rows) == len(awkward_batch())


def test_a_whole_model_keeps_its_end_token_through_decoding(tmp_path):
    model = causal_lm.load_base_model(parse("--model", make_model("bloom", tmp_path / "base")), [])
    dict(generate(model, make_tokenizer(), parse(), awkward_batch()))
    causal_lm.save_adapter(model, tmp_path / "tuned")
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert reloaded.generation_config.eos_token_id == 1


@pytest.mark.parametrize("family", ["llama", "gpt_neo"])
def test_either_path_stops_at_any_end_token_of_the_generation_config(family, tmp_path):
    stock = AutoModelForCausalLM.from_pretrained(make_model(family, tmp_path))
    batch, tokenizer = awkward_batch()[:1], make_tokenizer()
    prompt = torch.tensor([batch[0].prompt_ids])
    tokens = stock.generate(prompt, max_new_tokens=8)[0, prompt.shape[1] :].tolist()
    length = next(n for n, token in enumerate(tokens) if token != tokens[0])
    stock.generation_config.eos_token_id = [1, tokens[length]]
    stock.save_pretrained(tmp_path)
    ours = causal_lm.load_base_model(parse("--model", tmp_path), [])
    expected = tokenizer.decode(tokens[:length]).strip()
    assert dict(generate(ours, tokenizer, parse(), batch)) == {0: expected}
