"""The five training scripts: against plain loops, against each other, and across interruptions."""

import copy
from argparse import Namespace

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from support import (
    MLM_SCRIPTS,
    TORCHRUN,
    file_bytes,
    flat,
    make_encoder,
    make_wordpiece,
    read_lines,
    results,
    run_command,
    script,
    script_path,
    stock_masked_loss,
    trainable,
)
from transformers import AutoModelForMaskedLM

import causal_lm
import eval
from bert_forgetting import corpus, demo, encoder, mlm_ewc
from data_prep import InputError

CAPTIONS = corpus.read_corpus(demo.captions(), 9, 22, seed=0)
GENERAL = corpus.read_corpus(demo.general_text(), 9, None, seed=0)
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


def test_fisher_is_a_loop_over_single_texts(tiny_bert, stock):
    eval.start_processes()
    model, examples = (
        encoder.load_model(Namespace(model=str(tiny_bert))),
        mask(demo.general_text()[:9], (0,)),
    )
    _, grad = causal_lm.flatten_trainable(model.parameters())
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


@pytest.mark.parametrize("name", MLM_SCRIPTS)
def test_steps_keep_the_best_checkpoint_and_the_saved_model_has_its_losses(trained, name):
    run = trained(name, *QUICK.get(name, ()), "--steps", 12, "--eval-every", 1, "--lr", 0.1)
    best = min(read_lines(run / "log.jsonl"), key=lambda line: line["captions_loss"])
    assert results(run)["kept_step"] == best["step"] + 1 < 12
    if name == "mlm_adapters":
        model = encoder.load_model(Namespace(model=str(run)))
    else:
        model = AutoModelForMaskedLM.from_pretrained(run / "model")
    for kind, texts in {"captions": CAPTIONS, "general": GENERAL}.items():
        loss = mean_loss(model, mask(texts.texts(texts.held_out), (0, kind))).item()
        assert [best[f"{kind}_loss"], results(run)["after"][f"{kind}_loss"]] == pytest.approx(
            [loss] * 2, rel=1e-4
        )


@pytest.mark.parametrize("name", MLM_SCRIPTS)
def test_a_run_with_dropout_resumes_to_the_same_bits(mlm_flags, name, tmp_path, monkeypatch):
    model = str(make_encoder("bert", tmp_path / "bert"))
    command = [
        *mlm_flags,
        *QUICK.get(name, ()),
        "--model",
        model,
        "--steps",
        "6",
        "--eval-every",
        "2",
    ]
    script(name).main([*command, "--out", str(tmp_path / "whole")])
    command += ["--checkpoint-every", "3", "--out", str(tmp_path / "cut")]
    log_step = eval.log_step

    def interrupt(run, task, step, terms):
        log_step(run, task, step, terms)
        if step == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(eval, "log_step", interrupt)
        script(name).main(command)
    script(name).main(command)
    assert file_bytes(tmp_path / "cut", "model/**/*") == file_bytes(
        tmp_path / "whole", "model/**/*"
    )
    assert [line["step"] for line in read_lines(tmp_path / "cut/log.jsonl")] == list(range(6))


def test_two_processes_match_one_in_every_script(trained, mlm_flags, tmp_path):
    """The study calls each script's main, so one launch serves all five."""
    command = [*mlm_flags, *QUICK["mlm_ewc"], "--methods", *MLM_SCRIPTS, "--tasks", "SST-2"]
    command += ["--max-train", "33", "--max-test", "9", "--out"]
    done = run_command(
        *TORCHRUN, "--nproc-per-node", 2, script_path("study"), *command, tmp_path / "two"
    )
    assert done.returncode == 0, done.stderr
    script("study").main([*command, str(tmp_path / "one")])
    for name in MLM_SCRIPTS:
        one, two = (tmp_path / f"{count}/{name}/seed-0" for count in ("one", "two"))
        assert_same_weights(weights(two / "train"), weights(one / "train"))
        assert results(two / "glue/SST-2") == results(one / "glue/SST-2")
        losses = [
            [line["loss"] for line in read_lines(f / "glue/SST-2/log.jsonl")] for f in (one, two)
        ]
        assert losses[0] == pytest.approx(losses[1], rel=1e-3)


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
