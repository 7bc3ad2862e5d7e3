"""The benchmark's bookkeeping, and what memory depends on. No test asserts a speed."""

import json
import math
import random

import pytest
import torch
from peft import LoraConfig
from support import FAMILIES, GRADED, generate, make_tokenizer, parse, prepare, state
from transformers import AutoConfig, AutoModelForCausalLM

import causal_lm
from analysis import throughput
from analysis.common import workloads
from bert_forgetting.common import demo
from data_prep import Example, InputError
from ilora_core.model.fast.packing import is_fast
from ilora_core.model.memory import token_budget


def measured(out, *argv):
    throughput.main([*map(str, argv), "--out", str(out)])
    return json.loads((out / "throughput.json").read_text())


def test_the_sides_do_the_same_work_and_ratios_follow_from_the_times(flags, tmp_path, capsys):
    report = measured(tmp_path, *flags, *GRADED[:3], "--steps", 2, "--stock-rows", 2)
    for part, peer in [("training", "stock"), ("decoding", "generate"), ("run", "stock")]:
        rows = report[part]["tasks"].values()
        ratios = [sum(row["seconds"][peer]) / sum(row["seconds"]["ours"]) for row in rows]
        mean = math.prod(ratios) ** (1 / len(ratios))
        assert report[part]["geometric_mean"][peer] == pytest.approx(mean)
        assert all(row["agreement"] == 1 for row in rows)
    means = [
        f"{mean:.2f}"
        for part in ("training", "decoding")
        for mean in report[part]["geometric_mean"].values()
    ]
    assert capsys.readouterr().out.splitlines()[-1].replace("|", " ").split()[2:] == means
    with pytest.raises(InputError, match="exists"):
        measured(tmp_path, *flags)


def test_a_disturbed_timing_does_not_count(monkeypatch):
    clock = iter([5, 4, 1, 9, 2, 3])  # ours and the peer's, in turn
    monkeypatch.setattr(throughput, "timed", lambda work: (next(clock), work()))
    sides = {"ours": abs, "peer": abs}
    report = throughput.race("t", sides, {"a": [0]}, lambda a, b: a == b, repeats=3)
    assert report["tasks"]["a"]["seconds"] == {"ours": [1], "peer": [3]}


def test_short_rows_have_17_tokens_and_lora_on_all_seven_layers(monkeypatch):
    narrow = workloads.SHAPES["llama-2-7b-narrow"] | {"num_hidden_layers": 1}
    monkeypatch.setitem(workloads.SHAPES, "smollm2-135m", narrow)
    [task], model, _ = workloads.load(throughput.parse_flags(["--short-rows"]))
    assert sum(len(example.ids) for example in task.train) == 17 * len(task.train)
    assert sum(name.endswith("lora_A") for name, _ in model.named_modules()) == 7


def test_both_whole_runs_start_from_the_adapter(flags, trained, tmp_path):
    adapter = max((trained("seq") / "adapters").iterdir())
    argv = [*flags, *GRADED[:3], "--init-adapter", adapter, "--measure", "run"]
    argv += ["--epochs", "1,2"]
    assert measured(tmp_path, *argv)["run"]["tasks"]["seq"]["agreement"] == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's peak needs no profiler")
def test_the_profiler_sees_short_answers_and_the_clock_whole_ones(flags, tmp_path, monkeypatch):
    limits, real = [], throughput.peers.stock_texts
    monkeypatch.setattr(throughput.peers, "stock_texts", lambda *a: limits.append(a[3]) or real(*a))
    argv = [*GRADED[:3], "--measure", "decoding", "--steps", 1, "--max-answer-tokens", 12]
    tasks = measured(tmp_path, *flags, *argv)["decoding"]["tasks"]
    assert limits == [8] + [12] * 3 * len(tasks)


def test_a_fast_path_with_another_loss_gets_no_figure(flags, monkeypatch):
    real = causal_lm.answer_loss
    monkeypatch.setattr(causal_lm, "answer_loss", lambda *args: 1.01 * real(*args))
    with pytest.raises(RuntimeError, match="losses differ"):
        throughput.main(flags)


def test_the_masked_step_has_stocks_loss(tiny_bert, tmp_path):
    (tmp_path / "captions.txt").write_text("\n".join(demo.captions()))
    report = measured(tmp_path, "--model", tiny_bert, "--captions", tmp_path / "captions.txt")
    assert report["training"]["tasks"]["captions"]["agreement"] == 1


@pytest.mark.slow
def test_random_weights_need_no_file(tmp_path):
    small = ["--tasks", "NumGLUE-cm", "--steps", 1, "--batch-size", 2, "--model", "nowhere"]
    report = measured(tmp_path, "--random-weights", "llama-2-7b-narrow", *small)
    assert report["decoding"]["tasks"]["NumGLUE-cm"]["agreement"] == 1


def test_the_instruments_measure_known_work():
    def work():
        first, second = torch.ones(1000), torch.ones(500)
        del first, second
        torch.ones(1200)

    assert throughput.peak_bytes(work) == 4 * 1500
    layer, inputs = (
        torch.nn.Linear(3, 5).requires_grad_(False),
        torch.ones(7, 3, requires_grad=True),
    )
    assert throughput.count_operations(layer, layer, [inputs]) == 2 * (
        2 * 7 * 3 * 5
    )  # and backwards


def llama(shape, **options):
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**workloads.SHAPES[shape]), **options
    )


def step_peak(count, length, *flags):
    args = parse(*flags)
    model = prepare(llama("llama-2-7b-narrow"), args)
    model = causal_lm.make_trainable(model, LoraConfig(r=1))
    causal_lm.flatten_trainable(model.parameters())
    rows = [tuple(random.Random(n).choices(range(1000), k=length)) for n in range(count)]
    examples = [Example("", "", prompt_ids=row[:1], answer_ids=row[1:]) for row in rows]

    def step():
        for batch in causal_lm.micro_batches(examples, args.micro_batch_tokens):
            causal_lm.answer_loss(model, batch).backward()

    return throughput.peak_bytes(step), model, args


@pytest.mark.slow
def test_peak_memory_follows_the_budget_and_stays_within_its_estimate():
    small, _, _ = step_peak(1, 128, "--micro-batch-tokens", 128)
    assert step_peak(3, 128, "--micro-batch-tokens", 128)[0] == pytest.approx(small, rel=0.02)
    large, model, args = step_peak(4, 128, "--micro-batch-tokens", 512)
    assert large == pytest.approx(4 * small, rel=0.05)
    memory = (model.get_memory_footprint() + large) / 0.85
    assert token_budget(model, causal_lm.model_setup(args), 0.99 * memory, 9999) == 256
    # The estimate serves every model, and Llama's faster layers keep less than stock ones.
    assert token_budget(model, causal_lm.model_setup(args), 1.4 * memory, 9999) == 512
    assert step_peak(1, 128, "--gradient-checkpointing")[0] < small / 3


def test_decodings_peak_memory_follows_the_budget_and_not_the_number_of_examples(tiny_model):
    model, tokenizer = causal_lm.load_base_model(parse("--model", tiny_model), []), make_tokenizer()

    def peak(count, budget):
        args = parse("--micro-batch-tokens", budget, "--max-answer-tokens", 2)
        examples = [Example("", "", prompt_ids=(2 + n,) * 62) for n in range(count)]
        texts = generate(model, tokenizer, args, examples)
        return throughput.peak_bytes(lambda: list(texts))

    small = peak(8, 64)
    assert peak(24, 64) == pytest.approx(small, rel=0.02)
    assert peak(24, 192) > 2 * small


@pytest.mark.parametrize(("shape", "millions"), [("gemma-3-270m", 268), ("qwen3.5-0.8b", 752)])
def test_a_shape_has_the_published_models_number_of_weights(shape, millions):
    with torch.device("meta"):
        assert round(llama(shape).num_parameters() / 1e6) == millions


def test_on_a_large_vocabulary_the_padded_path_takes_little_more_memory_than_the_fast_one():
    rows = [tuple(range(n, n + length)) for n, length in enumerate([90, 60, 50, 20])]
    batch = [Example("", "", prompt_ids=row[:-4], answer_ids=row[-4:]) for row in rows]

    def peaks(family):
        config = AutoConfig.for_model(family, vocab_size=150_000, **FAMILIES[family])
        model = prepare(AutoModelForCausalLM.from_config(config), parse())
        lora = LoraConfig(r=2, **causal_lm.lora_targets(model, ["all-linear"]))
        model = causal_lm.make_trainable(model, lora)
        assert is_fast(model) == (family == "qwen3")
        decoded = generate(model, make_tokenizer(), parse("--max-answer-tokens", 3), batch)
        works = lambda: causal_lm.answer_loss(model, batch).backward(), lambda: list(decoded)
        return list(map(throughput.peak_bytes, works))

    for padded, fast in zip(peaks("qwen3_5_text"), peaks("qwen3"), strict=True):
        assert padded < 1.3 * fast


def test_llama_2_gets_a_budget_that_suits_the_card():
    with torch.device("meta"):
        model = llama("llama-2-7b", dtype=torch.bfloat16)
    assert model.num_parameters() == 6_738_415_616
    args = parse()
    assert [
        token_budget(model, causal_lm.model_setup(args), gib * 2**30, 8192) for gib in (24, 80)
    ] == [
        1280,
        8192,
    ]


@pytest.mark.parametrize("name", ["ilora", "l2p"])
def test_gradient_checkpointing_changes_no_weight(trained, name):
    ours, plain = state(trained(name, "--gradient-checkpointing")), state(trained(name))
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-6)
