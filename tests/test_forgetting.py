import json
from html.parser import HTMLParser
from statistics import fmean
from unittest import mock

import pytest
import torch
from matplotlib.image import imread
from peft import LoraConfig, PeftModel, PrefixTuningConfig, get_peft_model
from support import (
    GRADED,
    ROOT,
    file_bytes,
    make_model,
    make_tokenizer,
    read_lines,
    results,
    run_forked,
    run_on_two_processes,
    script,
    stock_text,
)
from test_defaults import chat_model
from test_own_data import SYSTEM, stock_reply, write_chats
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import causal_lm
from analysis import forgetting
from analysis.common import forgetting_page
from analysis.common.intervals import share_interval
from data_prep import InputError
from ilora_core.scoring import questions

SMALL = ["--samples", 5, "--sample-tokens", 10, "--answer-tokens", 4, "--scales", 0.5]


def three_of(table):
    return mock.patch.dict(table, list(table.items())[:3], clear=True)


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Run the script on three questions. `check.samples` are those that it last measured on."""
    own_samples = causal_lm.own_samples

    def watched(*args, **options):
        run.samples = own_samples(*args, **options)
        return run.samples

    def run(*words, out="out"):
        forgetting.main([str(word) for word in (*SMALL, "--out", tmp_path / out, *words)])
        return json.loads((tmp_path / out / "forgetting.json").read_bytes())

    monkeypatch.setattr(causal_lm, "own_samples", watched)
    with three_of(questions.QUESTIONS), three_of(questions.INSTRUCTIONS):
        yield run


@torch.no_grad()
def stock_drift(base, tuned, samples):
    def log_probabilities(model, example):
        if model.config.is_encoder_decoder:
            ids, labels = torch.tensor([example.prompt_ids]), torch.tensor([example.answer_ids])
            return model(input_ids=ids, labels=labels).logits[0].log_softmax(-1)
        logits = model(input_ids=torch.tensor([example.ids])).logits[0]
        return logits[-len(example.answer_ids) - 1 : -1].log_softmax(-1)

    p, q = (torch.cat([log_probabilities(m.eval(), e) for e in samples]) for m in (base, tuned))
    kl, agreement = (
        (p.exp() * (p - q)).sum(-1).mean(),
        (p.argmax(-1) == q.argmax(-1)).double().mean(),
    )
    assert kl > 1e-4
    return pytest.approx((kl.item(), agreement.item()), rel=5e-3)


def load(folder, adapter=None, kind=AutoModelForCausalLM):
    model = kind.from_pretrained(folder)
    return PeftModel.from_pretrained(model, adapter) if adapter else model


@pytest.mark.usefixtures("pictures")
def test_a_runs_figures_are_those_of_stock_calls(trained, tiny_model, check, tmp_path):
    run, text = trained("self_replay", *GRADED), "Grüße </s> " * 30
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    found = check(run, "--ask", "copy 3: ab\n=", "--text", tmp_path / "text.txt")
    base, tuned = load(tiny_model), load(tiny_model, run / "adapters/3-reverse")
    assert (found["kl"], found["agreement"]) == stock_drift(base, tuned, check.samples)
    start, half, end = found["scales"]
    assert start["task_score"] == pytest.approx(fmean(results(run)["zero_shot"]))
    assert end["task_score"] == pytest.approx(results(run)["acc"][-1])

    tokenizer = make_tokenizer()
    ids = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
    for name, model, measured in (("base", base, start), ("tuned", tuned, end)):
        asked = tokenizer.encode("copy 3: ab\n=")
        assert found["answers"][0][name] == stock_text(model, tokenizer, asked, 4)
        windows = [torch.tensor([[0, *part]]) for part in (ids[:256], ids[256:])]
        total = sum(model(input_ids=w, labels=w).loss.item() * (w.numel() - 1) for w in windows)
        assert list(measured["text_loss"].values()) == pytest.approx([total / len(ids)], rel=1e-4)

    for name, weight in tuned.named_parameters():
        if "lora_B" in name:
            weight.data /= 2
    assert (half["kl"], half["agreement"]) == stock_drift(base, tuned, check.samples)
    seen = [tuple(row["answer_ids"]) for row in read_lines(run / "samples/1-copy.jsonl")]
    assert not any(ids[:10] == e.answer_ids for e in check.samples for ids in seen)
    assert imread(tmp_path / "out/forgetting.png").std() > 0.03


@pytest.mark.parametrize(
    ("config", "points"),
    [
        (LoraConfig(r=2, target_modules="all-linear", use_rslora=True), 3),
        (LoraConfig(r=2, init_lora_weights="pissa"), 2),  # switched off, it is not the base
        (PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), 2),
    ],
)
def test_any_peft_adapter_is_measured_as_peft_runs_it(tiny_model, check, config, points, tmp_path):
    torch.manual_seed(0)
    model = get_peft_model(load(tiny_model), config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "adapter")
    found, tuned = check("--adapter", tmp_path / "adapter", "--ask", "ab"), model.eval()
    assert (found["kl"], found["agreement"]) == stock_drift(load(tiny_model), tuned, check.samples)
    assert len(found["scales"]) == points
    tokenizer = make_tokenizer()
    assert found["answers"][0]["tuned"] == stock_text(tuned, tokenizer, tokenizer.encode("ab"), 4)


def test_a_whole_model_is_scaled_along_the_line_from_its_base(trained, tiny_model, check):
    folder = trained("seq", *GRADED, "--lora-rank", 0, "--lr", 0.002) / "adapters/3-reverse"
    found, base, tuned = (
        check("--model", tiny_model, "--tuned", folder),
        load(tiny_model),
        load(folder),
    )
    assert (found["kl"], found["agreement"]) == stock_drift(base, tuned, check.samples)
    for start, weight in zip(base.parameters(), tuned.parameters(), strict=True):
        weight.data = (start.data + weight.data) / 2
    half = found["scales"][1]
    assert (half["kl"], half["agreement"]) == stock_drift(base, tuned, check.samples)


def test_a_model_is_at_no_distance_from_itself(tiny_model, check):
    found = check("--model", tiny_model, "--tuned", tiny_model, "--max-kl", 0)
    assert (found["kl"], found["agreement"]) == (0, 1)


def test_texts_and_prompts_fit_a_model_with_few_positions(check, tmp_path):
    config = AutoConfig.from_pretrained(folder := make_model("gpt2", tmp_path / "gpt2"))
    config.n_positions = 64
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = ["--model", folder, "--tuned", folder, "--text", __file__, "--text-tokens", 99]
    with pytest.raises(InputError, match="pass --answer-tokens 32 or less"):
        check(*words, "--answer-tokens", 40)
    [loss] = check(*words, "--ask", "long " * 40)["scales"][-1]["text_loss"].values()
    assert 4 < loss < 8  # near the log of the vocabulary's size


def test_an_encoder_decoder_is_measured_as_in_stock_calls(trained, check, tmp_path):
    folder = make_model("t5", tmp_path / "t5")
    run = trained("self_replay", "--model", folder, "--tasks", "copy", "--lr", 0.05)
    found = check(run, "--text", __file__, "--text-tokens", 300)
    pair = (
        load(folder, adapter, AutoModelForSeq2SeqLM) for adapter in (None, run / "adapters/1-copy")
    )
    assert (found["kl"], found["agreement"]) == stock_drift(*pair, check.samples)


@pytest.mark.parametrize("name", ["progressive_prompts", "l2p", "routed_lora"])
def test_prompts_and_pools_are_measured_with_their_choices(trained, check, name):
    found = check(run := trained(name, *GRADED))
    assert found["kl"] > 1e-4 and [model["scale"] for model in found["scales"]] == [0, 1]
    assert found["scales"][1]["task_score"] == pytest.approx(results(run)["acc"][-1])


def test_max_kl_sets_the_exit_status_and_may_change(trained, check, tmp_path):
    run = trained("seq", *GRADED)
    with pytest.raises(SystemExit, match="is above --max-kl 0"):
        check(run, "--max-kl", 0)
    written = file_bytes(tmp_path)
    assert check(run, "--max-kl", 99)["kl"] > 0 and file_bytes(tmp_path) == written
    with pytest.raises(InputError, match="files of other runs or flags"):
        check(run, "--seed", 1)


def test_text_stays_text_in_the_page_and_the_terminal(trained, check, tmp_path, capsys):
    asked = '</td><script>alert("$x$")</script> &amp; {base} \x1b[2J'
    check(trained("seq", *GRADED), "--ask", asked)
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed((tmp_path / "out/forgetting.html").read_text(encoding="utf-8"))
    assert asked in texts and "script" not in tags and "\x1b" not in capsys.readouterr().out


def test_bad_input_is_named_before_a_model_loads(trained, tiny_model, check, tmp_path, monkeypatch):
    run, untrained = trained("seq", *GRADED), trained("zero_shot", *GRADED)
    monkeypatch.delattr(causal_lm, "load_saved_learner")
    (tmp_path / "empty.txt").write_text("\n")
    for words, message in [
        (["--model", tiny_model], "name one tuned model"),
        ([run, "--adapter", run / "adapters/1-copy"], "name one tuned model"),
        (["--tuned", tiny_model], "pass --model with the base"),
        (["--adapter", tmp_path], "cannot load the adapter"),
        ([untrained], "trained nothing"),
        ([run, "--text", tmp_path / "empty.txt"], "empty.txt is empty"),
        ([run, "--text", tmp_path / "absent.txt"], "absent.txt"),
        ([run, "--ask", " "], "--ask has an empty prompt"),
    ]:
        with pytest.raises(InputError, match=message):
            check(*words)
    assert not (tmp_path / "out").exists()


def test_no_question_gives_its_answer_away():
    assert not any(questions.is_right(text, text) for text in questions.QUESTIONS)
    assert questions.is_right("How many legs does a dog have?", "It has Four legs.")
    assert not questions.is_right("How many legs does a dog have?", "fourteen, or 14")


def on_stand_in(commands):
    import stand_in  # which changes its process for good

    stand_in.install()
    three_of(questions.QUESTIONS).start()
    three_of(questions.INSTRUCTIONS).start()
    for words in commands:
        forgetting.main([str(word) for word in (*words, "--device", "gpu:0")])


@pytest.mark.slow
def test_an_accelerator_gives_the_cpus_figures(trained, tiny_model, check, tmp_path):
    prefix = PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    get_peft_model(load(tiny_model), prefix).save_pretrained(tmp_path / "adapter")
    text = ["--text", __file__, "--text-tokens", 9, "--max-test", 1, "--dtype", "float32"]
    sources = [[trained("seq", *GRADED), *text], ["--adapter", tmp_path / "adapter", *text]]
    commands = [[*SMALL, "--out", tmp_path / str(n), *words] for n, words in enumerate(sources)]
    done = run_forked(on_stand_in, commands)
    assert done.returncode == 0, done.stderr
    for n, words in enumerate(sources):
        there = json.loads((tmp_path / f"{n}/forgetting.json").read_bytes())
        here = check(*words, out=f"cpu{n}")
        assert there["answers"] == here["answers"]
        assert there["kl"] == pytest.approx(here["kl"], rel=1e-3)


@pytest.mark.slow
def test_two_processes_sample_measure_and_export_as_one(trained, flags, tmp_path):
    run, words = trained("self_replay", *GRADED), [*SMALL, "--text", __file__, "--text-tokens", 9]
    jobs = [
        [ROOT / "baselines/self_replay.py", *flags, *GRADED, "--out", tmp_path / "run"],
        [forgetting.__file__, *words, "--out", tmp_path / "2", run],
        [ROOT / "export.py", run, "--out", tmp_path / "model"],
    ]
    run_on_two_processes(jobs, tmp_path)
    assert file_bytes(tmp_path / "run", "samples/*") == file_bytes(run, "samples/*") != {}
    assert (tmp_path / "model/model.safetensors").is_file()
    forgetting.main([str(word) for word in (*words, "--out", tmp_path / "1", run)])
    one, two = (json.loads((tmp_path / f"{n}/forgetting.json").read_bytes()) for n in "12")
    assert two["answers"] == one["answers"] and two["agreement"] == one["agreement"]
    assert two["kl"] == pytest.approx(one["kl"], rel=1e-3)
    assert two["scales"][-1]["text_loss"] == pytest.approx(one["scales"][-1]["text_loss"])


def test_it_asks_under_the_runs_system_prompt_or_the_one_given(check, tmp_path):
    model, data = chat_model(tmp_path / "model"), write_chats(tmp_path / "chats.jsonl", "first")
    script("seq").main(
        [
            "--model",
            str(model),
            "--data",
            data,
            "--epochs",
            "1",
            "--no-verdict",
            "--out",
            f"{tmp_path}/run",
        ]
    )
    for system, words in (
        (SYSTEM, []),
        ("Talk like a pirate.", ["--system", "Talk like a pirate."]),
    ):
        found = check(tmp_path / "run", *words, out=system)
        assert found["system"] == system
        for row in found["answers"]:
            assert row["base"] == stock_reply(model, [system, row["prompt"]], 4)


def test_answers_that_turn_wrong_get_wilsons_interval():
    assert share_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe, 1998
    pairs = [("ok", "ok"), ("ok", "no"), ("no", "ok"), ("no", "no"), ("ok", "ok"), ("ok", "ok")]
    answers = [{"prompt": "", "base": base, "tuned": tuned} for base, tuned in pairs]
    text = forgetting_page._turned("Questions", answers, lambda _, answer: answer == "ok")
    assert "4 of 6" in text and "1 turned wrong (25%" in text and "1 turned right" in text
