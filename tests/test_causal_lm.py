"""Both paths against stock Transformers and PEFT, run on one example at a time."""

import random
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from support import (
    FAMILIES,
    flat,
    generate,
    make_model,
    make_tokenizer,
    parse,
    slow_except,
    stock_hidden,
    stock_loss,
    stock_text,
    tokenized_tasks,
    trainable,
)
from transformers import (
    AutoModelForCausalLM,
    Gemma2PreTrainedModel,
    LlamaConfig,
    get_linear_schedule_with_warmup,
)

import causal_lm
from analysis.throughput import peak_bytes
from data_prep import Example, InputError
from ilora_core.model import decoding
from ilora_core.model.fast import cache, kernels, packing
from ilora_core.model.fast.cache import Cache
from ilora_core.model.fast.packing import Prefix, Rule, is_fast, use_fast_path

FAST = {"llama", "qwen2", "qwen3", "gpt2", "gpt_neox", "granite", "mistral", "gemma2", "gpt_oss"}


def awkward_batch():
    """Two instructions, uneven lengths, a repeat, a prefix of another, and a one-token prompt."""
    rng = random.Random(0)

    def tokens(low, high):
        return tuple(rng.randrange(2, 250) for _ in range(rng.randint(low, high)))

    instructions = [tokens(9, 9), tokens(4, 4)]
    pairs = [(instructions[n % 2] + tokens(1, 20), (*tokens(1, 5), 1)) for n in range(6)]
    pairs += [pairs[0], (pairs[1][0][:-1], (pairs[1][0][-1], 1)), ((7,), (1,))]
    return [Example("", "", prompt_ids=prompt, answer_ids=answer) for prompt, answer in pairs]


def with_random_lora(model):
    torch.manual_seed(1)
    config = LoraConfig(r=2, init_lora_weights=False, **causal_lm.lora_targets(model))
    return get_peft_model(model, config).eval()


def ours_and_stock(name):
    ours = causal_lm.load_base_model(parse("--model", name), [])
    stock = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    return with_random_lora(ours), with_random_lora(stock)


@pytest.fixture(scope="module", params=FAMILIES)
def pair(request, tmp_path_factory):
    folder = make_model(request.param, tmp_path_factory.mktemp(request.param))
    return request.param, *ours_and_stock(folder)


def assert_same_value_and_gradient(value, model, expected, stock):
    torch.testing.assert_close(value, expected, rtol=1e-5, atol=1e-5)
    gradient = flat(torch.autograd.grad(value, trainable(model)))
    stock_gradient = flat(torch.autograd.grad(expected, trainable(stock)))
    assert (gradient - stock_gradient).norm() < 1e-4 * stock_gradient.norm()


def test_the_path_follows_what_the_model_does(pair):
    family, ours, _ = pair
    assert is_fast(ours) == (family in FAST)


def test_a_cap_on_attention_holds_where_transformers_would_drop_it(tmp_path, monkeypatch):
    monkeypatch.setattr(Gemma2PreTrainedModel, "_supports_sdpa", True)  # as in Transformers 5.17
    ours, _ = ours_and_stock(make_model("gemma2", tmp_path))
    assert is_fast(ours)


def test_lora_sits_on_attention_in_every_attention_layer(pair):
    family, ours, _ = pair
    names = [name for name, parameter in ours.named_parameters() if parameter.requires_grad]
    assert all(
        re.search("mixer" if family == "mamba" else "attn|attention", name) for name in names
    )
    assert any(".1." in name for name in names)
    if family == "llama":
        assert {name.split(".")[-4] for name in names} == {"q_proj", "v_proj"}


def test_loss_and_gradient_equal_stock(pair):
    _, ours, stock = pair
    batch = awkward_batch()
    expected = sum(stock_loss(stock, example) for example in batch)
    assert_same_value_and_gradient(causal_lm.answer_loss(ours, batch), ours, expected, stock)


def test_hidden_states_and_their_gradient_equal_stock(pair):
    _, ours, stock = pair
    batch = awkward_batch()
    states = causal_lm.hidden_states(ours, batch)
    expected = torch.cat([stock_hidden(stock, example) for example in batch])
    torch.testing.assert_close(states, expected, rtol=1e-4, atol=1e-4)
    assert_same_value_and_gradient(states.sin().mean(), ours, expected.sin().mean(), stock)


@pytest.mark.parametrize("budget", slow_except([1, 50, 2048], 50))
def test_text_equals_stock_whatever_shares_the_batch(pair, budget):
    _, ours, stock = pair
    batch, tokenizer = awkward_batch(), make_tokenizer()
    # A token that this model does produce ends the text, so that rows end at different steps.
    produced = stock.generate(torch.tensor([batch[2].prompt_ids]), max_new_tokens=3)[0, -1]
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(int(produced)) or "a"
    args = parse("--max-answer-tokens", 12, "--micro-batch-tokens", budget)
    texts = dict(generate(ours, tokenizer, args, batch))
    assert texts == {i: stock_text(stock, tokenizer, e.prompt_ids, 12) for i, e in enumerate(batch)}
    assert len(set(texts.values())) > 2


def test_a_soft_prompt_is_its_embeddings_put_first(pair):
    _, ours, stock = pair
    torch.manual_seed(0)
    soft, batch, expected = torch.randn(4, 32, requires_grad=True), awkward_batch()[:4], 0
    picks = [(2, 0), (2, 0), (2, 1, 3), (3,)]
    prompted = list(map(causal_lm.with_soft_prompt, batch, picks))
    texts = dict(generate(ours, make_tokenizer(), parse(), prompted, soft))
    for i, (example, pick) in enumerate(zip(batch, picks, strict=True)):
        words = stock.get_input_embeddings()(torch.tensor(example.ids))
        embedded, start = torch.cat([soft[list(pick)], words])[None], len(pick + example.prompt_ids)
        labels = torch.tensor([[-100] * start + list(example.answer_ids)])
        expected += stock(inputs_embeds=embedded, labels=labels).loss * len(example.answer_ids)
        tokens = stock.generate(inputs_embeds=embedded[:, :start], max_new_tokens=8)[0]
        assert texts[i] == make_tokenizer().decode(tokens, skip_special_tokens=True).strip()
    loss = causal_lm.answer_loss(ours, prompted, soft)
    gradients = [torch.autograd.grad(value, soft)[0] for value in (loss, expected)]
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_a_fast_model_still_takes_stock_calls_with_padding(tiny_model):
    ours, stock = ours_and_stock(tiny_model)
    inputs = {
        "input_ids": torch.tensor([[1, 1, 5, 6]]),
        "attention_mask": torch.tensor([[0, 0, 1, 1]]),
    }
    torch.testing.assert_close(ours(**inputs).logits[:, 2:], stock(**inputs).logits[:, 2:])


def test_layers_see_each_distinct_token_once_and_the_head_only_answers(tiny_model):
    model, seen = causal_lm.load_base_model(parse("--model", tiny_model), []), []
    for module in (model.model.layers[0].mlp, model.lm_head):
        module.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape[:2].numel()))
    prompts = [(2, 3, 4, 5), (2, 3, 4, 6, 7, 8, 9)]
    causal_lm.answer_loss(
        model, [Example("", "", prompt_ids=p, answer_ids=(10, 1)) for p in prompts]
    )
    assert seen == [3 + 2 + 5, 2 + 2]


def test_prompts_are_read_within_the_budget_and_then_decoded_together(tiny_model):
    model, seen = causal_lm.load_base_model(parse("--model", tiny_model), []), []
    model.model.layers[0].register_forward_hook(lambda _, x, __: seen.append(x[0].shape[1]))
    batch = [Example("", "", prompt_ids=(first,) * 20) for first in range(2, 8)]
    args = parse("--max-answer-tokens", 2, "--micro-batch-tokens", 40)
    dict(generate(model, make_tokenizer(), args, batch))
    assert seen == [40, 40, 40, 6]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 3e-2)])
def test_the_feed_forward_block_and_two_derivatives_equal_stock(tiny_model, dtype, tolerance):
    ours = causal_lm.load_base_model(parse("--model", tiny_model, "--dtype", dtype), [])
    stock = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=dtype)
    torch.manual_seed(0)
    x, upstream = torch.randn(2, 5, 32).to(stock.dtype).mul(3).requires_grad_().unbind()

    def results(model):
        block = model.model.layers[0].mlp.requires_grad_()
        y = block(x)
        first = torch.autograd.grad(y, [x, *block.parameters()], upstream, retain_graph=True)
        (by_x,) = torch.autograd.grad(y, x, upstream, create_graph=True)
        with torch.no_grad():
            without_graph = block(x)
        return y, without_graph, *first, by_x, *torch.autograd.grad(by_x.square().sum(), x)

    for value, expected in zip(results(ours), results(stock), strict=True):
        assert value.dtype == expected.dtype
        assert (value - expected).norm() <= tolerance * expected.norm()


def test_lora_in_bfloat16_is_as_near_to_the_exact_gradient_as_stock_peft_is(tiny_model):
    def result(model, add_lora, loss_of):
        torch.manual_seed(1)
        lora = LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear")
        model = add_lora(model, lora)
        loss = loss_of(model, awkward_batch())
        return loss.item(), flat(torch.autograd.grad(loss, trainable(model)))

    def stock_losses(model, batch):
        return sum(stock_loss(model, example).float() for example in batch)

    def in_float32(model, lora):
        return get_peft_model(model, lora).float()

    def stock():
        return AutoModelForCausalLM.from_pretrained(tiny_model, dtype="bfloat16")

    ours = causal_lm.load_base_model(parse("--model", tiny_model, "--dtype", "bfloat16"), [])
    loss, gradient = result(ours, causal_lm.make_trainable, causal_lm.answer_loss)
    _, stock_gradient = result(stock(), get_peft_model, stock_losses)
    right_loss, right = result(stock(), in_float32, stock_losses)
    assert loss == pytest.approx(right_loss, rel=1e-2) and gradient.dtype == torch.float32
    assert (gradient - right).norm() < 1.5 * (stock_gradient - right).norm() < 0.2 * right.norm()


def test_the_feed_forward_block_keeps_two_wide_vectors_unless_its_activation_has_a_hook(tiny_model):
    block = causal_lm.load_base_model(parse("--model", tiny_model), []).model.layers[0].mlp
    shape, watched = (5, block.gate_proj.out_features), []

    def kept():
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape), print):
            block(torch.ones(5, 32, requires_grad=True))
        return shapes.count(shape)

    assert kept() == 2
    block.act_fn.register_forward_hook(lambda _, __, output: watched.append(output.shape))
    assert (kept(), watched) == (3, [shape])


def test_a_llama_with_another_activation_keeps_it(tmp_path):
    config = LlamaConfig.from_pretrained(make_model("llama", tmp_path))
    config.hidden_act = "relu"
    config.save_pretrained(tmp_path)
    (ours, stock), batch = ours_and_stock(tmp_path), awkward_batch()
    expected = sum(stock_loss(stock, example) for example in batch)
    assert_same_value_and_gradient(causal_lm.answer_loss(ours, batch), ours, expected, stock)


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=8),
    st.integers(0, 3),
    st.none() | st.integers(1, 12),
)
def test_any_tree_attends_as_its_rows_do_alone(rows, earlier, window):
    torch.manual_seed(0)
    first_keys, first_values = torch.randn(2, earlier, 2, 4)
    prefix = Prefix(earlier, {"layer": (first_keys, first_values)})
    layout = packing.pack(rows, torch.device("cpu"), prefix)
    q, k, v = torch.randn(3, len(layout.ids), 2, 4)
    mixed = layout("layer", q, k, v, Rule(0.3, window))
    for row, path in zip(rows, layout.paths, strict=True):
        assert layout.ids[path].tolist() == row
        assert layout.positions[path].tolist() == list(range(earlier, earlier + len(row)))
        keys, values = torch.cat([first_keys, k[path]]), torch.cat([first_values, v[path]])
        weights = torch.einsum("qhw,khw->hqk", 0.3 * q[path], keys).exp().tril(earlier)
        weights = weights.triu(earlier - window + 1) if window else weights
        expected = torch.einsum("hqk,khw->qhw", weights / weights.sum(2, keepdim=True), values)
        torch.testing.assert_close(mixed[path], expected)


@pytest.fixture(params=["MKL", "oneDNN"])
def library(request, monkeypatch):
    """Each of the two that a processor may get, whichever this one would."""
    is_onednn = request.param == "oneDNN"
    if is_onednn and not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(kernels, "_onednn_is_faster", lambda: is_onednn)
    return request.param


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("shape", [(), (0,), (1, 1), (1, 5), (3, 70)])
def test_a_linear_layer_and_its_gradients_equal_float64(library, shape, has_bias, trains):
    torch.manual_seed(0)
    ours = kernels._CpuLinear(24, 40, has_bias).requires_grad_(trains)
    exact = torch.nn.Linear(24, 40, has_bias).double().requires_grad_(trains)
    exact.load_state_dict(ours.state_dict())
    x = torch.randn(*shape, 48)[..., ::2]  # not contiguous

    def results(layer, x):
        y = layer(x.requires_grad_())
        gradients = torch.autograd.grad(y.sin().sum(), [x, *trainable(layer)], create_graph=True)
        return y, *gradients, *torch.autograd.grad(gradients[0].sum(), x)

    for value, expected in zip(results(ours, x), results(exact, x.detach().double()), strict=True):
        torch.testing.assert_close(value, expected.float(), rtol=1e-4, atol=1e-4)


def test_each_library_runs_and_gives_the_stock_loss_and_gradient(library, tiny_model):
    (ours, stock), batch = ours_and_stock(tiny_model), awkward_batch()
    with torch.autograd.profiler.profile() as profile:
        loss = causal_lm.answer_loss(ours, batch)
    operators = {event.name() for event in profile.kineto_results.events()}
    assert ("mkldnn::_linear_pointwise" in operators) == (library == "oneDNN")
    expected = sum(stock_loss(stock, example) for example in batch)
    assert_same_value_and_gradient(loss, ours, expected, stock)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_linear_layer_takes_autocast_and_vmap(library):
    layer, x = kernels._CpuLinear(24, 40, False).requires_grad_(False), torch.ones(3, 5, 24)
    with torch.autocast("cpu"):
        assert layer(x).dtype == layer(x.bfloat16()).dtype == torch.bfloat16
    gradients = torch.vmap(torch.func.grad(lambda row: layer(row).sum()))(x)
    torch.testing.assert_close(gradients, layer.weight.sum(0).expand_as(x))


@pytest.mark.network
@pytest.mark.slow
def test_the_real_default_model_equals_stock_on_the_fast_path():
    ours, stock = ours_and_stock(parse().model)
    tokenizer = causal_lm.load_tokenizer(parse())
    batch = [example for task in tokenized_tasks() for example in task.test[:2]][:4]
    assert is_fast(ours)
    expected = sum(stock_loss(stock, example) for example in batch)
    assert_same_value_and_gradient(causal_lm.answer_loss(ours, batch), ours, expected, stock)
    texts = dict(generate(ours, tokenizer, parse(), batch))
    assert texts == {i: stock_text(stock, tokenizer, e.prompt_ids, 8) for i, e in enumerate(batch)}


@given(st.lists(st.integers(1, 50), max_size=30), st.integers(1, 120))
def test_micro_batches_hold_each_example_once_within_the_budget(lengths, budget):
    examples = [Example(str(i), "", prompt_ids=(0,) * n) for i, n in enumerate(lengths)]
    batches = causal_lm.micro_batches(examples, budget)
    assert sorted(int(e.prompt) for batch in batches for e in batch) == list(range(len(lengths)))
    assert all(len(b) == 1 or len(b) * max(len(e.ids) for e in b) <= budget for b in batches)


def test_linear_schedule_is_transformers_own_without_the_idle_first_step():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    factor = get_linear_schedule_with_warmup(optimizer, 4, 20).lr_lambdas[0]
    rates = [
        causal_lm.learning_rate(parse("--lr", 0.5, "--schedule", "linear"), s, 20)
        for s in range(20)
    ]
    assert rates == pytest.approx([0.5 * factor(step + (step < 4)) for step in range(20)])


def test_a_model_with_too_few_positions_is_refused(flags):
    with pytest.raises(InputError, match="has 2048 positions.*--max-answer-tokens"):
        causal_lm.load_base_model(
            parse(*flags, "--max-answer-tokens", 2040), tokenized_tasks(*flags)
        )


def test_damaged_weights_are_named(tmp_path):
    make_model("llama", tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match=f"cannot load --model {tmp_path}"):
        causal_lm.load_base_model(parse("--model", tmp_path), [])


def test_long_rows_behind_one_instruction_equal_stock(pair):
    """Prefill reads the instruction once, in a pass of its own."""
    _, ours, stock = pair
    rng = random.Random(1)
    instruction = tuple(rng.choices(range(2, 250), k=20))
    prompts = [instruction + tuple(rng.choices(range(2, 250), k=n)) for n in (0, 3, 140, 270)]
    batch = [
        Example("", "", prompt_ids=prompt, answer_ids=(*range(5, 25), 1)) for prompt in prompts
    ]
    expected = sum(stock_loss(stock, example) for example in batch)
    assert_same_value_and_gradient(causal_lm.answer_loss(ours, batch), ours, expected, stock)
    texts = dict(generate(ours, make_tokenizer(), parse("--micro-batch-tokens", 600), batch))
    assert texts == {i: stock_text(stock, make_tokenizer(), p, 8) for i, p in enumerate(prompts)}


@pytest.mark.parametrize("share_right", slow_except([0, 0.7, 1], 0.7))
def test_text_equals_stock_whatever_is_guessed(pair, share_right, monkeypatch):
    family, ours, stock = pair
    tokenizer, rng, limit, asked = make_tokenizer(), random.Random(0), 14, []
    batch = [replace(e, prompt_ids=(4, 5, *e.prompt_ids)) for e in awkward_batch()[:6]]
    prompts = [torch.tensor([example.prompt_ids]) for example in batch]
    end = int(stock.generate(prompts[2], max_new_tokens=3)[0, -1])  # so one row ends within a guess
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(end) or "a"
    truths = [stock.generate(prompt, max_new_tokens=limit)[0].tolist() for prompt in prompts]

    def guess(text, most):
        tokens = list(map(ord, text))
        asked.append(tokens)
        truth = next(truth for truth in truths if truth[: len(tokens)] == tokens)
        ahead = truth[len(tokens) :][: rng.randint(most // 2, most)]
        return [token if rng.random() < share_right else (token + 1) % 250 for token in ahead]

    monkeypatch.setattr(cache, "_draft", guess)
    texts = dict(generate(ours, tokenizer, parse("--max-answer-tokens", limit), batch))
    expected = [stock_text(stock, tokenizer, example.prompt_ids, limit) for example in batch]
    assert texts == dict(enumerate(expected))
    assert bool(asked) == (family in FAST)


@pytest.mark.parametrize(
    ("text", "most", "expected"),
    [
        ("abcd", 9, ""),
        ("abcb", 9, ""),
        ("abX abY ab", 9, "Y"),
        ("abcdXY cdZ abcd", 9, "XY"),
        ("abcdXY cdZ abcd", 1, "X"),
        ("abcdXY cdZ abcd", 0, ""),
        ("abc" * 4, 9, "abca"),
    ],
)
def test_a_guess_follows_the_longest_then_the_latest_match(text, most, expected):
    assert cache._draft(cache._as_text([-2, -1, *text.encode()]), most) == list(expected.encode())


def watch_texts(monkeypatch, watch):
    """Hand `watch` the tokens of each answer whose text is made."""
    reader = SimpleNamespace(is_thinking=lambda _: False, text=lambda ids, **_: watch(ids) or "")
    monkeypatch.setattr(decoding, "reply_reader", lambda *_: reader)
    return make_tokenizer()


@pytest.mark.parametrize(("budget", "most_steps"), [(2048, 15), (3, 35)])
def test_an_answer_that_loops_takes_few_steps_within_the_budget(
    tmp_path, budget, most_steps, monkeypatch
):
    (ours, stock), seen = ours_and_stock(make_model("llama", tmp_path)), []
    for model in (ours, stock):  # with equal logits, both say token 0 for ever
        model.lm_head.weight.data.zero_()
    ours.lm_head.register_forward_hook(lambda _, x, __: seen.append(x[0].shape[1]))
    args, answers = parse("--max-answer-tokens", 100, "--micro-batch-tokens", budget), []
    tokenizer = watch_texts(monkeypatch, answers.append)
    dict(generate(ours, tokenizer, args, [Example("", "", prompt_ids=(7, 8))]))
    assert answers == stock.generate(torch.tensor([[7, 8]]), max_new_tokens=100)[:, 2:].tolist()
    assert sum(seen) == 100 and len(seen) <= most_steps and max(seen) <= budget + 1


def test_a_row_stops_once_its_text_is_settled(tiny_model):
    model, steps = causal_lm.load_base_model(parse("--model", tiny_model), []), []
    model.lm_head.register_forward_hook(lambda *_: steps.append(None))
    learner, batch = causal_lm.Learner(model), awkward_batch()

    def texts(*flags):
        predict = learner.predictor(make_tokenizer(), parse(*flags))
        return dict(predict(batch, lambda text: text[:2] if len(text) > 2 else None))

    short, taken, whole = texts(), len(steps), texts("--full-text")
    assert taken < len(steps) - taken and short != whole
    assert all(whole[i].startswith(text) for i, text in short.items())


def test_a_bfloat16_model_loads_without_a_float32_copy(tmp_path):
    config = LlamaConfig(hidden_size=256, num_hidden_layers=8, intermediate_size=512, vocab_size=99)
    (model := AutoModelForCausalLM.from_config(config)).bfloat16().save_pretrained(tmp_path)
    args = parse("--model", tmp_path, "--dtype", "bfloat16")
    assert peak_bytes(lambda: causal_lm.load_base_model(args, [])) < 3 * model.num_parameters()


def test_earlier_turns_carry_loss_as_stock_labels_do(pair):
    _, ours, stock = pair
    batch = [replace(example, earlier_answers=(-4, -3, -1)) for example in awkward_batch()[:4]]
    expected = 0
    for example in batch:
        labels = torch.tensor([[-100] * len(example.prompt_ids) + list(example.answer_ids)])
        for back in (4, 3, 1):
            labels[0, len(example.prompt_ids) - back] = example.prompt_ids[-back]
        mean = stock(input_ids=torch.tensor([example.ids]), labels=labels).loss
        expected += mean * (3 + len(example.answer_ids))
    assert_same_value_and_gradient(causal_lm.answer_loss(ours, batch), ours, expected, stock)


def test_all_layers_states_stand_side_by_side(pair):
    _, ours, stock = pair
    batch = awkward_batch()[:3]
    outputs = [stock(torch.tensor([e.ids]), output_hidden_states=True) for e in batch]
    expected = torch.cat([torch.cat(output.hidden_states[1:], -1)[0] for output in outputs])
    states = causal_lm.hidden_states(ours, batch, layers="all")
    torch.testing.assert_close(states, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_samples_follow_the_models_distribution_whatever_shares_the_batch(family, tmp_path):
    ours, stock = ours_and_stock(make_model(family, tmp_path))
    seeds = [(0, n) for n in range(4000)]
    samples = decoding.sample(ours, [(5, 6)] * len(seeds), seeds, 2, 1, 2048)
    expected = stock(torch.tensor([[5, 6]])).logits[0, -1].softmax(-1).detach() * len(seeds)
    seen = torch.bincount(torch.tensor([tokens[0] for tokens in samples]), minlength=264)
    assert ((seen - expected).square() / expected).sum() < 264 + 5 * (2 * 264) ** 0.5  # χ²
    assert all(len(tokens) == (1 if tokens[0] == 1 else 2) for tokens in samples)
    assert sum(tokens[0] == tokens[-1] for tokens in samples) < len(seeds) / 4  # new noise a step

    prompts = [example.prompt_ids * 2 for example in awkward_batch()]  # repeats invite drafts
    together = decoding.sample(ours, prompts, seeds[: len(prompts)], 12, 1, 2048)
    for prompt, seed, tokens in zip(prompts, seeds, together, strict=False):
        assert decoding.sample(ours, [prompt], [seed], 12, 1, 1) == [tokens]


def test_looking_for_an_answers_end_takes_linear_time(tmp_path, monkeypatch):
    model, lengths = (
        causal_lm.load_base_model(parse("--model", make_model("llama", tmp_path)), []),
        [],
    )
    model.lm_head.weight.data.zero_()
    tokenizer = watch_texts(monkeypatch, lambda ids: lengths.append(len(ids)))
    batch, args = [Example("", "", prompt_ids=(7, 8))], parse("--max-answer-tokens", 500)
    dict(generate(model, tokenizer, args, batch, settled=lambda _: None))
    assert max(lengths) == 500 and sum(lengths) < 7 * 500


@pytest.mark.parametrize(("token", "text"), [("<think>", "<think>"), ("<|user|>", "")])
def test_only_the_control_tokens_that_mark_thinking_stay_in_the_text(tiny_model, token, text):
    model, tokenizer = causal_lm.load_base_model(parse("--model", tiny_model), []), make_tokenizer()
    tokenizer.add_tokens([token], special_tokens=True)
    boost = 1e4 * (torch.arange(264) == tokenizer.convert_tokens_to_ids(token))
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + boost)
    args = parse("--max-answer-tokens", 1)
    assert dict(generate(model, tokenizer, args, awkward_batch()[:1])) == {0: text}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("fault", [None, "leak", "positions"])
def test_the_trial_sees_the_faintest_leak_in_any_precision(tiny_model, dtype, fault):
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=dtype)
    if fault == "leak":  # far below rounding on a trial's few tokens
        block = model.model.layers[0].mlp
        block.register_forward_hook(lambda _, __, y: y + 1e-6 * y.cumsum(1))
    if fault == "positions":
        rotary = model.model.rotary_emb.forward
        model.model.rotary_emb.forward = lambda x, **_: rotary(x, torch.arange(x.shape[1])[None])
    assert (use_fast_path(model) is None) == is_fast(model) == (fault is None)


def test_a_wrong_faster_layer_is_seen_and_taken_out(tiny_model, monkeypatch, capsys):
    monkeypatch.setattr(kernels._Gated, "forward", lambda gate, up: gate.relu() * up)
    (ours, stock), batch = ours_and_stock(tiny_model), awkward_batch()
    assert "Keeping the stock layers" in capsys.readouterr().err
    expected = sum(stock_loss(stock, example) for example in batch)
    assert_same_value_and_gradient(causal_lm.answer_loss(ours, batch), ours, expected, stock)


def test_decoding_in_bfloat16_is_as_near_to_float32_as_stock(tmp_path):
    """Large scores, as Pythia has, lose their differences if they are rounded to bfloat16."""
    exact = AutoModelForCausalLM.from_pretrained(make_model("qwen2", tmp_path))
    for layer in exact.model.layers:
        layer.self_attn.q_proj.bias.data[:] = layer.self_attn.k_proj.bias.data[:] = 0
        layer.self_attn.q_proj.bias.data[3::8] = layer.self_attn.k_proj.bias.data[3::8] = 48
    exact.bfloat16().save_pretrained(tmp_path)
    ours = causal_lm.load_base_model(parse("--model", tmp_path, "--dtype", "bfloat16"), [])
    ids = torch.randint(2, 250, (16, 12), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        stock, truth = (
            AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)(ids).logits[:, -1]
            for dtype in ("bfloat16", "float32")
        )
        cache = Cache(ours, ids[:, :-1].tolist(), 1)
        cache.prefill(Prefix(), 2048, None)
        logits = cache.step(ids[:, -1], [range(11, 12)] * 16)
    assert (logits - truth).norm() < 1.2 * (stock - truth).norm()
