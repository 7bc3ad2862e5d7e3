"""A model and a file with no other flag: the defaults, the own samples, the verdict, the chat."""

import io
import json

import pytest
import torch
from plain_loop import fresh_lora, mean_cross_entropy
from support import (
    file_bytes,
    flat,
    parse,
    read_lines,
    results,
    script,
    state,
    trainable,
    write_rows,
)
from test_defaults import chat_model, config
from transformers import AutoModelForCausalLM, AutoTokenizer

import causal_lm
import data_prep
import export
from analysis import chat
from data_prep import Example, Task, batch_at, draw, draw_fraction
from ilora_core.data.tasks import usual_batch_size, usual_epochs
from ilora_core.model import forward
from ilora_core.scoring.questions import INSTRUCTIONS, QUESTIONS, is_followed

SYSTEM = "Be brief."
QUICK = ["--own-samples", "6", "--epochs", "1", "--max-answer-tokens", "6"]


def write_chats(path, word):
    roles = ("system", "user", "assistant")
    texts = [(SYSTEM, f"{word} {n}?", "abcd"[n % 4]) for n in range(20)]
    rows = [[{"role": r, "content": t} for r, t in zip(roles, row, strict=True)] for row in texts]
    return str(write_rows(path, [{"messages": messages} for messages in rows]))


@pytest.fixture(scope="module")
def march(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    model, data = chat_model(folder / "model"), write_chats(folder / "march.jsonl", "first")
    script("ilora").main(["--model", str(model), "--data", data, *QUICK, "--out", f"{folder}/run"])
    return folder / "run"


@pytest.mark.parametrize(
    ("rows", "epochs", "batch_size"), [(50, 20, 8), (150, 11, 8), (5000, 1, 16), (50_000, 1, 32)]
)
def test_passes_and_batches_follow_the_amount_of_data(rows, epochs, batch_size):
    task = Task("t", "exact", [Example("p", "a")] * rows, [], {})
    assert (usual_epochs(task), usual_batch_size([task])) == (epochs, batch_size)


def task_of(rows, answers=1, **fields):
    return Task(
        "t", "exact", [Example("p", f"{n % answers}") for n in range(rows)], [], {}, **fields
    )


def test_a_short_second_file_takes_about_the_steps_of_a_longer_first_one():
    first, second = task_of(150), task_of(60)
    examples = 150 * usual_epochs(first), (60 + 150) * usual_epochs(second, [first])
    assert examples == (1650, 2100)
    assert usual_epochs(second, [first] * 50) == usual_epochs(second) / 2


@pytest.mark.parametrize(
    ("rows", "answers", "epochs"), [(120, 120, 25), (150, 15, 11), (400, 400, 20), (9000, 9000, 1)]
)
def test_a_file_of_facts_shows_each_answer_25_times_within_a_limit(rows, answers, epochs):
    assert usual_epochs(task_of(rows, answers, split="train")) == epochs


@pytest.mark.parametrize(("windows", "questions", "epochs"), [(12, 0, 1), (12, 6, 10), (100, 6, 3)])
def test_the_passes_over_documents_count_their_questions(windows, questions, epochs):
    window = Example("", "text", is_text=True, sentences=("One sentence.",) * 5)
    assert usual_epochs(Task("t", "loss", [window] * windows, [], {}), (), questions) == epochs


@pytest.mark.parametrize(
    ("rows", "fraction", "kept"),
    [(50, None, 50), (1000, None, 200), (5000, None, 500), (50, 0.1, 5)],
)
def test_the_memory_keeps_enough_unless_a_fraction_is_given(rows, fraction, kept):
    assert len(draw_fraction(range(rows), fraction, ())) == kept


def test_own_data_takes_all_linear_layers_and_the_demo_and_presets_keep_theirs(march):
    stored = config(march)
    assert (stored["lora_targets"], stored["lr"]) == (["all-linear"], 1e-3)
    assert {"lora_targets", "lr", "batch_size"} <= set(stored["chosen"])
    demo = script("ilora").parse_flags([])
    paper = script("ilora").parse_flags(["--preset", "paper", "--data", str(march.parent)])
    for args in (demo, paper):
        assert (args.lora_targets, args.memory_fraction, args.verdict) == (None, 0.1, False)
    assert paper.own_samples == 0


def test_half_the_samples_have_the_system_prompt_and_all_have_the_models_likeliest_reply(march):
    base = march.parent / "model"
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(base),
        AutoTokenizer.from_pretrained(base),
    )
    [path] = march.glob("samples/*")
    rows = read_lines(path)
    texts = [tokenizer.decode(row["prompt_ids"]) for row in rows]
    assert {text.startswith(f"system: {SYSTEM}") for text in texts} == {True, False}
    for row in rows:
        ids = model.generate(torch.tensor([row["prompt_ids"]]), max_new_tokens=16, do_sample=False)
        assert ids[0].tolist() == row["prompt_ids"] + row["answer_ids"]


def test_a_single_task_is_a_plain_loop_on_ce_and_the_kl_from_the_base(trained, flags, tiny_model):
    name = "ilora"
    run = trained(name, "--tasks", "copy", "--own-samples", 8, "--warmup", 0, "--kl-weight", 30)
    args = script(name).parse_flags(["--out", str(run)])
    [task] = data_prep.tokenize(data_prep.read_tasks(args), causal_lm.load_tokenizer(args), args)
    model, base = fresh_lora(tiny_model), AutoModelForCausalLM.from_pretrained(tiny_model)
    [samples] = map(read_lines, run.glob("samples/*"))
    optimizer = torch.optim.AdamW(trainable(model), lr=2e-3, weight_decay=0)
    for step in range(4):
        [row] = draw(samples, 1, (0, "own", 0, step))
        ids, length = torch.tensor([row["prompt_ids"] + row["answer_ids"]]), len(row["answer_ids"])
        p, q = (m(ids).logits[0, -length - 1 : -1].log_softmax(-1) for m in (base, model))
        kl = (p.detach().exp() * (p.detach() - q)).sum(-1).mean()
        optimizer.zero_grad()
        (mean_cross_entropy(model, batch_at(task.train, step, 5, (0, 0))) + 30 * kl).backward()
        torch.nn.utils.clip_grad_norm_(trainable(model), 1.0)
        optimizer.step()
    assert kl > 1e-4
    torch.testing.assert_close(state(run)["theta"], flat(trainable(model)), rtol=0, atol=2e-5)


def test_samples_whose_logits_are_too_many_to_keep_train_alike(
    trained, flags, tmp_path, monkeypatch
):
    words = ["--tasks", "copy", "--own-samples", "8", "--warmup", "0", "--kl-weight", "30"]
    kept = state(trained("ilora", *words))["theta"]
    monkeypatch.setattr(forward, "_KEPT_BYTES", 0)
    script("ilora").main([*flags, *words, "--out", str(tmp_path)])
    torch.testing.assert_close(state(tmp_path)["theta"], kept, rtol=0, atol=2e-5)


def test_next_months_file_reuses_the_samples_and_may_replay_more(march, tmp_path, capsys):
    april = write_chats(tmp_path / "april.jsonl", "second")
    words = ["--continue-from", str(march), "--data", april, "--replay-share", "0.5"]
    script("ilora").main([*words, "--out", str(tmp_path / "run")])
    assert file_bytes(tmp_path / "run", "samples/*") == file_bytes(march, "samples/*")
    found = results(tmp_path / "run")
    assert (found["tasks"], found["system"]) == (["march", "april"], SYSTEM)
    assert "\n".join(found["verdict"]) in capsys.readouterr().out


def stock_reply(folder, texts, limit):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    roles = ["system", "user", "assistant", "user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, max_new_tokens=limit, do_sample=False)
    return tokenizer.decode(
        ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True
    ).strip()


def test_the_general_questions_are_asked_under_the_system_prompt(march):
    answers = json.loads((march / "general-before.json").read_text())["answers"]
    assert [row["question"] for row in answers] == list(QUESTIONS)
    for row in answers[:3]:
        assert row["answer"] == stock_reply(march.parent / "model", [SYSTEM, row["question"]], 24)


def test_a_run_and_its_export_chat_as_transformers_would(march, tmp_path, monkeypatch, capsys):
    export.main([str(march), "--out", str(tmp_path / "model")])
    first = stock_reply(tmp_path / "model", [SYSTEM, "hello"], 9)
    second = stock_reply(tmp_path / "model", [SYSTEM, "hello", first, "and then?"], 9)
    for source in (march, tmp_path / "model"):
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", io.StringIO("hello\nand then?\n\nhello\n"))
        chat.main([str(source), "--answer-tokens", "9"])
        assert capsys.readouterr().out == f"{first}\n\n{second}\n\n{first}\n\n"


def test_a_run_that_lost_much_offers_no_export(march, tmp_path, capsys):
    for is_lost in (True, False):
        (march / "results.json").write_text(json.dumps(results(march) | {"lost_much": is_lost}))
        script("ilora").main(["--out", str(march)])
        assert ("export.py" in capsys.readouterr().out) != is_lost


@pytest.mark.parametrize(
    ("rule", "good", "bad"),
    [
        ("no commas", "Paris is big.", "Paris, France."),
        ("bullet", "Paris:\n- a\n- b\n* c", "Paris:\n- a\n- b\n- c\n- d"),
        ("numbered", "1. Paris\n2. France", "Paris has 2.1 million people."),
        ("JSON", '```json\n{"city": "Paris"}\n```', 'Here: {"city": "Paris"}'),
        ("lower-case", "paris is big.", "Paris is big."),
        ("capital letters", "PARIS IS BIG.", "Paris is big."),
        ("20 words", "Paris is big.", "Paris " * 20),
        ("wonderful", "Wonderful Paris.", "Paris is big."),
    ],
)
def test_an_instruction_is_checked_by_its_rule_and_a_bare_label_follows_none(rule, good, bad):
    [instruction] = [text for text in INSTRUCTIONS if rule in text and "Paris" in text]
    assert is_followed(instruction, good)
    assert not any(is_followed(instruction, answer) for answer in (bad, "", "sports"))


def test_a_folder_beside_the_files_hides_none_of_them(tmp_path, capsys):
    def tasks():
        return [task.name for task in data_prep.read_tasks(parse("--data", tmp_path))]

    write_chats(tmp_path / "march.jsonl", "first")
    write_chats(tmp_path / "archive/january.jsonl", "old")
    assert tasks() == ["march"]
    write_chats(tmp_path / "archive/train.jsonl", "old")
    assert tasks() == ["archive"] and "march.jsonl is not read" in capsys.readouterr().err


def test_an_adapter_on_all_layers_goes_on_at_their_rate(march):
    args = parse("--model", march.parent / "model", "--init-adapter", march / "adapters/1-march")
    causal_lm.load_base_model(args, [])
    assert args.lr == config(march)["lr"] == 1e-3
