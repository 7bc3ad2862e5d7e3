"""Today's families in the classes that they are published in, against plain Transformers.

test_causal_lm.py has the families that come without a tower. Every window here is 8 tokens long.
"""

import copy
from dataclasses import replace

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from support import (
    FAMILIES,
    generate,
    make_model,
    make_tokenizer,
    parse,
    prepare,
    stock_hidden,
    stock_text,
)
from test_causal_lm import assert_same_value_and_gradient, awkward_batch

import causal_lm
from analysis.throughput import peak_bytes
from ilora_core.model.fast import packing
from ilora_core.model.fast.cache import prefixed_batches
from ilora_core.model.fast.packing import is_fast, use_fast_path

TEXT = {"vocab_size": 264, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
TEXT |= {"initializer_range": 0.2, "head_dim": 8} | FAMILIES["llama"]
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
# Its last two layers read the keys of the first two, and its full layers have wider heads.
GEMMA_4 = TEXT | WINDOWS | {"num_hidden_layers": 4, "layer_types": 2 * WINDOWS["layer_types"]}
GEMMA_4 |= {"num_kv_shared_layers": 2, "global_head_dim": 16, "final_logit_softcapping": 9.0}
GEMMA_4 |= {"vocab_size_per_layer_input": 264, "hidden_size_per_layer_input": 4}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_TOWER = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1}
CLASSES = {
    "Gemma3ForConditionalGeneration": {
        "text_config": TEXT | WINDOWS,
        "vision_config": TOWER | {"image_size": 32},
        "mm_tokens_per_image": 4,
    },
    "Gemma4ForCausalLM": GEMMA_4,
    "Gemma4ForConditionalGeneration": {
        "text_config": GEMMA_4,
        "vision_config": TOWER | {"num_key_value_heads": 1, "position_embedding_size": 4},
        **{f"{kind}_token_id": 263 for kind in ("image", "video", "audio")},
    },
    "Mistral3ForConditionalGeneration": {
        "text_config": TEXT | {"model_type": "mistral", "sliding_window": 8},
        "vision_config": TOWER | {"model_type": "pixtral", "image_size": 32},
    },
    "Qwen3_5ForConditionalGeneration": {
        "text_config": TEXT | FAMILIES["qwen3_5_text"],
        "vision_config": QWEN_TOWER | {"out_hidden_size": 32},
    },
}


def ours_and_stock(name):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    stock = kind(kind.config_class(**copy.deepcopy(CLASSES[name])))
    stock.set_attn_implementation("eager")
    stock.generation_config.eos_token_id = 1
    for model in (prepare(copy.deepcopy(stock), parse()), stock):
        torch.manual_seed(1)
        targets = r"model\.(language_model\.)?layers.*\.(q_proj|v_proj|in_proj_qkv)"
        lora = LoraConfig(r=2, init_lora_weights=False, target_modules=targets)
        yield get_peft_model(model, lora).eval()


@pytest.fixture(scope="module", params=CLASSES)
def pair(request):
    ours, stock = ours_and_stock(request.param)
    assert is_fast(ours) == ("Qwen3_5" not in request.param)
    return ours, stock


def short_batch():
    """Rows that fit in the window, answer and all."""
    return [replace(e, prompt_ids=e.prompt_ids[-3:], answer_ids=(9, 1)) for e in awkward_batch()]


def stock_losses(stock, example, **inputs):
    logits = stock(**(inputs or {"input_ids": torch.tensor([example.ids])})).logits[0]
    logits, targets = logits[-len(example.answer_ids) - 1 : -1], torch.tensor(example.answer_ids)
    return torch.nn.functional.cross_entropy(logits, targets, reduction="none")


@pytest.mark.parametrize("batch", [short_batch(), awkward_batch()], ids=["short", "long"])
def test_loss_gradient_and_states_equal_stock_within_and_beyond_the_window(pair, batch):
    ours, stock = pair
    expected = sum(stock_losses(stock, example).sum() for example in batch)
    assert_same_value_and_gradient(causal_lm.answer_loss(ours, batch), ours, expected, stock)
    states = torch.cat([stock_hidden(stock, example) for example in batch[:3]])
    torch.testing.assert_close(causal_lm.hidden_states(ours, batch[:3]), states, rtol=0, atol=1e-3)


def test_text_equals_stock_as_rows_grow_out_of_the_window_and_end_apart(pair):
    (ours, stock), tokenizer = pair, make_tokenizer()
    batch = [*awkward_batch()[:3], *short_batch()[:2]]
    end = stock.generate(input_ids=torch.tensor([batch[1].prompt_ids]), max_new_tokens=3)[0, -1]
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(int(end)) or "a"
    texts = dict(generate(ours, tokenizer, parse("--max-answer-tokens", 10), batch))
    assert texts == {i: stock_text(stock, tokenizer, e.prompt_ids, 10) for i, e in enumerate(batch)}


@torch.no_grad()
def test_a_prefix_that_was_read_apart_slides_out_of_the_window(pair):
    (ours, stock), batch = pair, awkward_batch()[0:6:2]
    [(rows, prefix)] = prefixed_batches(ours, batch, 8, 2048, None)
    assert prefix.length == (9 if is_fast(ours) else 0)
    losses = causal_lm.token_losses(ours, batch, None, prefix)
    expected = torch.cat([stock_losses(stock, example) for example in batch])
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-4)


def test_the_padding_tokens_embedding_as_a_soft_prompt_is_that_token(pair):
    (ours, stock), batch = pair, awkward_batch()[:3]
    soft = stock.get_input_embeddings()(torch.tensor([0])).detach()
    prompted = [causal_lm.with_soft_prompt(example, [0]) for example in batch]
    spelled = [replace(example, prompt_ids=(0, *example.prompt_ids)) for example in batch]
    texts = dict(generate(ours, make_tokenizer(), parse(), prompted, soft))
    assert texts == dict(generate(ours, make_tokenizer(), parse(), spelled))
    expected = torch.cat([stock_losses(stock, example) for example in spelled[:2]])
    losses = causal_lm.token_losses(ours, prompted[:2], soft)
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-4)


def test_a_window_that_only_the_models_own_mask_knows_keeps_it_on_the_padded_path():
    sizes = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    config = transformers.Qwen2MoeConfig(**TEXT | WINDOWS | sizes, use_sliding_window=True)
    assert "window" in use_fast_path(transformers.Qwen2MoeForCausalLM(config).eval())


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_a_capped_or_sinking_model_still_takes_stock_calls(family, tmp_path):
    ours = causal_lm.load_base_model(parse("--model", make_model(family, tmp_path)), [])
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    for mask in (torch.ones(1, 5).long(), torch.tensor([[0, 0, 1, 1, 1]])):
        inputs = {"input_ids": torch.arange(5, 10)[None], "attention_mask": mask}
        logits = [model.generate(**inputs, **options).logits for model in (ours, stock)]
        torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


def test_unfused_attention_keeps_no_weights_for_the_backward_pass():
    q, kept = torch.randn(1, 2, 256, 4, requires_grad=True), []

    def layers(count):
        kept[:] = [packing.attention(q, q, q, None, packing.Rule(softcap=5.0)) for _ in count]

    weights = 4 * 2 * 256**2
    assert peak_bytes(lambda: layers(range(4))) < peak_bytes(lambda: layers(range(1))) + weights
