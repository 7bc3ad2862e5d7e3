"""The training scripts: against plain loops, against each other, and across interruptions."""

import copy
import difflib
from argparse import Namespace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from support import (
    MLM_SCRIPTS,
    file_bytes,
    flat,
    make_encoder,
    make_wordpiece,
    read_lines,
    results,
    run_on_two_processes,
    script,
    script_path,
    slow_except,
    stock_masked_loss,
    trainable,
)
from transformers import AutoModelForMaskedLM

import eval
from bert_forgetting import mlm_ewc
from bert_forgetting.common import corpus, demo, encoder, training
from data_prep import InputError
from ilora_core.run.processes import start_processes

CAPTIONS = corpus.read_corpus(demo.captions(), 9, 22, seed=0)
GENERAL = corpus.read_corpus(demo.general_text(), 9, None, seed=0)
SCRIPTS = [*MLM_SCRIPTS, "control"]
QUICK = {"mlm_ewc": ("--fisher-examples", "6")}


def mask(texts, seed, **options):
    return corpus.masked(make_wordpiece(), 128, texts, seed, **options)


def mean_loss(model, examples):
    count = sum(len(tokens.targets) for tokens in examples)
    return sum(stock_masked_loss(model, tokens) for tokens in examples) / max(count, 1)


def plain_loop(model, steps, general_count=0, penalty=lambda step: 0, after_step=lambda step: None):
    optimizer = torch.optim.Adam(trainable(model), lr=0.002)
    for step in range(steps):
        texts = corpus.texts_at(CAPTIONS, step, 7 - general_count, (0,))
        texts += corpus.texts_at(GENERAL, step, general_count, (0, "mix")) if general_count else []
        optimizer.zero_grad()
        (mean_loss(model, mask(texts, (0, step))) + penalty(step)).backward()
        torch.nn.utils.clip_grad_norm_(trainable(model), 1.0)
        optimizer.step()
        after_step(step)
    return model


def weights(run):
    return {
        name: w
        for path in run.glob("model/**/*.safetensors")
        for name, w in load_file(path).items()
    }


def assert_same_weights(ours, expected):
    # A key's bias has no gradient but rounding, which Adam scales up; it changes no output.
    for name in [name for name in ours.keys() & expected.keys() if not name.endswith("key.bias")]:
        torch.testing.assert_close(
            ours[name], expected[name], rtol=0, atol=5e-5, msg=lambda m, n=name: n + m
        )
    assert len(ours.keys() & expected.keys()) > 30


def stock_fisher(model, examples):
    gradients = [
        flat(torch.autograd.grad(stock_masked_loss(model, t), trainable(model))) for t in examples
    ]
    return torch.stack(gradients).square().mean(0)


@pytest.fixture
def stock(tiny_bert):
    return AutoModelForMaskedLM.from_pretrained(tiny_bert)


def test_mlm_is_a_plain_loop(trained, stock):
    assert_same_weights(weights(trained("mlm")), plain_loop(stock, 4).state_dict())


def test_rehearsal_is_a_plain_loop_with_a_quarter_of_general_text(trained, stock):
    assert_same_weights(weights(trained("mlm_rehearsal")), plain_loop(stock, 5, 2).state_dict())


@pytest.mark.parametrize("beta", [1, 0.5])
def test_averaging_keeps_the_mean_of_the_weights_along_a_plain_loop(trained, stock, beta):
    path = []
    plain_loop(stock, 4, after_step=lambda _: path.append(copy.deepcopy(stock.state_dict())))
    shares = [1 / 4] * 4 if beta == 1 else [1 / 8, 1 / 8, 1 / 4, 1 / 2]
    mean = {n: sum(s * w[n] for s, w in zip(shares, path, strict=True)) for n in path[0]}
    assert_same_weights(weights(trained("mlm_averaging", "--beta", beta)), mean)


def test_the_control_spends_mlms_steps_and_tokens_on_general_training_text(
    trained, mlm_flags, tmp_path, monkeypatch
):
    control, trained_on = script("control"), []

    def recording_loss(model, batch):
        for tokens in batch:
            originals = dict(zip(tokens.positions, tokens.targets, strict=True))
            trained_on.append([originals.get(i, token) for i, token in enumerate(tokens.ids)])
        return encoder.masked_loss(model, batch)

    monkeypatch.setattr(control, "masked_loss", recording_loss)
    control.main([*mlm_flags, "--steps", "4", "--eval-every", "1", "--out", str(tmp_path)])
    logs = [read_lines(run / "log.jsonl") for run in (trained("mlm"), tmp_path)]
    assert all(0 <= a["tokens"] - b["tokens"] <= 2 for a, b in zip(*logs, strict=True))
    allowed = make_wordpiece()(GENERAL.texts(GENERAL.train))["input_ids"]
    assert len(trained_on) > 12 and results(tmp_path)["kept_step"] == 4
    assert all(any(row[: len(ids) - 1] == ids[:-1] for row in allowed) for ids in trained_on)


def test_fisher_is_a_loop_over_single_texts(tiny_bert, stock):
    start_processes()
    model, examples = (
        encoder.load_model(
            Namespace(model=str(tiny_bert), revision=None, dtype="float32", device=None)
        ),
        mask(demo.general_text()[:9], (0,)),
    )
    _, grad = training.flatten_trainable(model.parameters())
    fisher = mlm_ewc.fisher_diagonal(model, grad, examples)
    torch.testing.assert_close(fisher, stock_fisher(stock, examples), rtol=1e-3, atol=1e-6)


def test_ewc_is_a_plain_loop_with_the_penalty_in_the_loss(trained, stock):
    texts = corpus.texts_at(GENERAL, 0, 6, (0, "fisher"))
    fisher, anchor = stock_fisher(stock, mask(texts, (0, "fisher"))), flat(trainable(stock))

    def penalty(_):
        return (
            50
            / 2
            * (fisher * (torch.cat([w.flatten() for w in trainable(stock)]) - anchor) ** 2).sum()
        )

    run = trained("mlm_ewc", *QUICK["mlm_ewc"], "--ewc-weight", 50)
    assert_same_weights(weights(run), plain_loop(stock, 4, penalty=penalty).state_dict())


def with_lora(model):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules=["query", "value"]))


def test_mlm_ilora_is_algorithm_1(trained, stock):
    fast = with_lora(stock)
    slow = copy.deepcopy(fast)

    def drift(step):
        recalled = mask(corpus.texts_at(GENERAL, step, 1, (0, "recall")), (), rate=0)[0]
        ours, target = (
            m.base_model.model.bert(torch.tensor([recalled.ids]))[0] for m in (fast, slow)
        )
        return 20 * F.mse_loss(ours, target.detach())

    def average(step):
        beta = min(1 - 1 / (step + 1), 0.7)
        for long_term, working in zip(trainable(slow), trainable(fast), strict=True):
            long_term.data = beta * long_term.data + (1 - beta) * working.data

    plain_loop(fast, 8, 1, drift, average)
    run = trained("mlm_ilora", "--epochs", 2, "--gamma", 20, "--beta", 0.7)
    assert_same_weights(weights(run), slow.merge_and_unload().state_dict())


def test_flags_reduce_mlm_ilora_to_plain_lora(trained, stock):
    run = trained("mlm_ilora", "--rehearsal-share", 0, "--gamma", 0, "--learner", "fast")
    assert_same_weights(
        weights(run), plain_loop(with_lora(stock), 4).merge_and_unload().state_dict()
    )


def test_adapters_train_and_the_base_keeps_its_bits(trained, stock):
    saved = weights(trained("mlm_adapters"))
    assert all(torch.equal(saved[name], w) for name, w in stock.named_parameters())
    ups = [w for name, w in saved.items() if name.endswith("adapter.up.weight")]
    assert len(ups) == 4 and all(w.any() for w in ups)


@pytest.mark.parametrize(
    ("name", "flag"), [("mlm_ewc", "--ewc-weight"), ("mlm_rehearsal", "--rehearsal-share")]
)
def test_a_zero_penalty_or_share_gives_mlm_and_the_default_does_not(trained, name, flag):
    plain, quick = file_bytes(trained("mlm"), "model/*.safetensors"), QUICK.get(name, ())
    assert file_bytes(trained(name, *quick, flag, 0), "model/*.safetensors") == plain
    assert file_bytes(trained(name, *quick), "model/*.safetensors") != plain


@pytest.mark.parametrize("name", slow_except(MLM_SCRIPTS, "mlm", "mlm_ilora"))
def test_steps_keep_the_best_checkpoint_and_the_saved_model_has_its_losses(trained, name):
    lr = 1 if name == "mlm_averaging" else 0.1  # enough for the loss to rise again
    run = trained(name, *QUICK.get(name, ()), "--steps", 12, "--eval-every", 1, "--lr", lr)
    best = min(read_lines(run / "log.jsonl"), key=lambda line: line["captions_loss"])
    assert results(run)["kept_step"] == best["step"] + 1 < 12
    if name == "mlm_adapters":
        model = encoder.load_model(
            Namespace(model=str(run), revision=None, dtype="float32", device=None)
        )
    else:
        model = AutoModelForMaskedLM.from_pretrained(run / "model")
    for kind, texts in {"captions": CAPTIONS, "general": GENERAL}.items():
        loss = mean_loss(model, mask(texts.texts(texts.held_out), (0, kind))).item()
        assert [best[f"{kind}_loss"], results(run)["after"][f"{kind}_loss"]] == pytest.approx(
            [loss] * 2, rel=1e-4
        )


@pytest.mark.parametrize("name", SCRIPTS)
def test_attention_has_dropout_only_with_gradients_as_a_mac_demands(
    mlm_flags, name, tmp_path, monkeypatch
):
    attention, with_gradients = F.scaled_dot_product_attention, []

    def watched(q, k, v, *mask, dropout_p=0.0, **options):
        if dropout_p:
            with_gradients.append(
                torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
            )
        return attention(q, k, v, *mask, dropout_p=dropout_p, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    model = str(make_encoder("bert", tmp_path / "bert"))  # this one has dropout
    command = [*mlm_flags, *QUICK.get(name, ()), "--model", model, "--steps", "2"]
    script(name).main([*command, "--out", str(tmp_path / "run")])
    assert with_gradients and all(with_gradients)


# The scripts that add to the checkpoint's state, and the one that draws its own texts.
@pytest.mark.parametrize("name", ["mlm_ewc", "mlm_ilora", "mlm_averaging", "control"])
def test_a_run_with_dropout_resumes_to_the_same_bits(mlm_flags, name, tmp_path, monkeypatch):
    model = str(make_encoder("bert", tmp_path / "bert"))
    command = [*mlm_flags, *QUICK.get(name, ()), "--model", model, "--steps", "6"]
    command += ["--eval-every", "2"]
    script(name).main([*command, "--out", str(tmp_path / "whole")])
    command += ["--checkpoint-every", "3", "--out", str(tmp_path / "cut")]
    end_step = eval.end_step

    def interrupt(run, **terms):
        end_step(run, **terms)
        if len(read_lines(run.folder / "log.jsonl")) == 5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(eval, "end_step", interrupt)
        script(name).main(command)
    script(name).main(command)
    for pattern in ("model/**/*", "scores/*"):
        assert file_bytes(tmp_path / "cut", pattern) == file_bytes(tmp_path / "whole", pattern)
    assert [line["step"] for line in read_lines(tmp_path / "cut/log.jsonl")] == list(range(6))


@pytest.mark.slow
def test_two_processes_match_one_in_every_script(trained, mlm_flags, tiny_bert, tmp_path):
    for name, text in demo.glue_files().items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    glue = (
        f"--model {tiny_bert} --data {tmp_path} --tasks SST-2 --max-train 33 --max-test 9".split()
    )
    study = [*mlm_flags, *QUICK["mlm_ewc"], "--methods", *SCRIPTS]  # it calls each script's main
    jobs = [[script_path("study"), *study, "--out", tmp_path / "study"]]
    jobs += [[script_path("glue"), *glue, "--out", tmp_path / "two"]]
    run_on_two_processes(jobs, tmp_path)

    script("control").main([*mlm_flags, "--out", str(tmp_path / "control")])
    for name in SCRIPTS:
        one = tmp_path / name if name == "control" else trained(name, *QUICK.get(name, ()))
        two = tmp_path / f"study/{name}/seed-0/train"
        assert_same_weights(weights(two), weights(one))
        assert results(two)["after"] == pytest.approx(results(one)["after"], rel=1e-4)
    script("glue").main([*glue, "--out", str(tmp_path / "one")])
    one, two = (tmp_path / count / "SST-2" for count in ("one", "two"))
    assert results(two) == results(one)
    losses = [[line["loss"] for line in read_lines(run / "log.jsonl")] for run in (one, two)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.03), ("float16", 0.005)])
def test_mixed_precision_follows_float32_and_saves_float32(trained, dtype, tolerance):
    runs = [trained("mlm"), trained("mlm", "--dtype", dtype)]
    for key in ("loss", "grad_norm"):
        full, mixed = ([line[key] for line in read_lines(run / "log.jsonl")] for run in runs)
        assert mixed == pytest.approx(full, rel=3 * tolerance) and mixed != full
    assert {weight.dtype for weight in weights(runs[1]).values()} == {torch.float32}


def test_float16_keeps_a_gradient_that_would_round_to_zero(tiny_bert):
    gradients = []
    for dtype in ("float32", "float16"):
        model = encoder.load_model(
            Namespace(model=str(tiny_bert), revision=None, dtype=dtype, device=None)
        )
        _, grad = training.flatten_trainable(model.parameters())
        backward = training.backward_into(grad, model, 4096)
        backward(partial(encoder.masked_loss, model), mask(demo.captions()[:9], (0,)), 10**7)
        gradients.append(grad)
    assert torch.dist(*gradients) < 0.02 * gradients[0].norm()


# The lines of mlm.py that a method may finish in its own way.
OPEN_ENDED = (
    "corpus.add_flags(parser",
    "return encoder.resolve_flags(parser, ",
    "corpora = corpus.read_corpora(args",
    "learner = ",
    "caption_count = args.batch_size",
    "monitor = training.Monitor(run, model, measures, state, learner, steps",
    "for step in eval.resume_task(run, 0, ",
    "tokens = token_count(examples",
)


def lines_lost_from_mlm(source):
    def skeleton(text):
        lines = [
            line.split("  #")[0].strip() for line in text.split("def parse_flags")[1].split("\n")
        ]
        return [next(filter(line.startswith, OPEN_ENDED), line) for line in lines if line]

    plain = Path(script_path("mlm")).read_text(encoding="utf-8")
    return [line for line in difflib.ndiff(skeleton(plain), skeleton(source)) if line[0] == "-"]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_has_every_line_of_mlm_in_order(name):
    source = Path(script_path(name)).read_text(encoding="utf-8")
    assert lines_lost_from_mlm(source) == []
    assert lines_lost_from_mlm(source.replace("(theta, 1.0)", "(theta, 2.0)"))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--epochs 1 --steps 5", "give one of them"),
        ("--captions nowhere.json", "nowhere.json is no file"),
        ("--captions a.txt", "needs general text; pass --general"),
    ],
)
def test_bad_input_is_named_before_the_model_loads(extra, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(encoder, "load_model")
    with pytest.raises(InputError, match=message):
        script("mlm_ewc").main(
            [*extra.split(), *(["--general", "a.txt"] if "nowhere" in extra else [])]
        )
