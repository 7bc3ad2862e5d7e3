import csv
import json
from statistics import fmean

import pytest
import torch
from peft import PeftModel
from support import GRADED, make_model, make_tokenizer, run_on_two_processes, stock_text, write_rows
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

import causal_lm
from analysis import connectivity, general_benchmarks, geometry
from data_prep import InputError

SHOT = "One?\nA. x\nB. None\nC. y, z\nD. 4\nAnswer: B\n\n"
HEADER = "The following are multiple choice questions (with answers) about number sense.\n\n"
GOALS = [("Dry it", "wipe", "soak it well"), ("Cut", "a saw", "a sock"), ("Sit", "up", "down")]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    solved = [["One?", "x", "None", "y, z", "4", "B"]] * 5
    asked = [[f"Is\n{n}?" * n, "a", "b", "c", "d", "ABCD"[n % 4]] for n in range(1, 6)]
    for name, rows in {"dev/number_sense_dev": solved, "test/number_sense_test": asked}.items():
        (folder / name).parent.mkdir()
        with (folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)
    examples = [{"input": f"Say {n}", "target": "(A)"} for n in range(3)]
    write_rows(folder / "bbh/say.json", [{"canary": "", "examples": examples}])
    (folder / "cot-prompts").mkdir()
    shot = "\n\nQ: Why?\nA: Let's think step by step.\nHm. So the answer is (B)."
    (folder / "cot-prompts/say.txt").write_text("canary\n-----\nSay it." + 3 * shot)
    write_rows(folder / "valid.jsonl", [{"goal": g, "sol1": a, "sol2": b} for g, a, b in GOALS])
    (folder / "valid-labels.lst").write_text("0\n0\n1\n")
    return folder


def command(files, *extra):
    words = ["--mmlu", files, "--bbh", files, "--piqa", files, "--max-answer-tokens", 5, *extra]
    return [str(word) for word in words]


def scored(out, files, *extra):
    general_benchmarks.main(command(files, "--out", out, *extra))
    return json.loads((out / "general_benchmarks.json").read_text(encoding="utf-8"))["models"]


@torch.no_grad()
def stock_likelihood(model, context, option):
    ids = make_tokenizer().encode(context)
    target = make_tokenizer().encode(option, add_special_tokens=False)
    logits = model(input_ids=torch.tensor([ids + target[:-1]])).logits[0, -len(target) :]
    return logits.log_softmax(-1)[range(len(target)), target].sum().item()


@pytest.mark.parametrize("name", ["seq", "progressive_prompts", "padded"])
def test_each_question_scores_as_it_does_whole_in_stock_calls(
    trained, tiny_model, files, name, tmp_path
):
    if name == "padded":
        model = AutoModelForCausalLM.from_pretrained(make_model("mistral", tmp_path / "model"))
        (ours,) = scored(tmp_path, files, "--model", tmp_path / "model")
    else:
        run, model = trained(name, *GRADED), AutoModelForCausalLM.from_pretrained(tiny_model)
        model = PeftModel.from_pretrained(model, run / "adapters/3-reverse")
        base, ours = scored(tmp_path, files, "--micro-batch-tokens", 100, "--", run)
        assert base["subjects"] != ours["subjects"]
    mmlu, right = ours["subjects"]["mmlu"]["number_sense"], []
    for n, row in enumerate(mmlu["questions"], 1):
        context = HEADER + 5 * SHOT + f"Is\n{n}?" * n + "\nA. a\nB. b\nC. c\nD. d\nAnswer:"
        expected = [stock_likelihood(model, context, f" {letter}") for letter in "ABCD"]
        assert row["log_likelihoods"] == pytest.approx(expected, abs=1e-3)
        right.append(expected.index(max(expected)) == n % 4)
    assert ours["scores"]["MMLU"] == 100 * fmean(right) and mmlu["shots"] == 5
    for (goal, *options), row in zip(
        GOALS, ours["subjects"]["piqa"]["piqa"]["questions"], strict=True
    ):
        expected = [stock_likelihood(model, f"Question: {goal}\nAnswer:", f" {o}") for o in options]
        assert row["log_likelihoods"] == pytest.approx(expected, abs=1e-3)
    for n, row in enumerate(ours["subjects"]["bbh"]["say"]["questions"] if name == "seq" else []):
        ids = make_tokenizer().encode("Say it." + 3 * "\n\nQ: Why?\nA: (B)" + f"\n\nQ: Say {n}\nA:")
        assert row["text"] == stock_text(model, make_tokenizer(), ids, 5)


def test_a_chat_run_and_its_base_are_asked_through_the_template(trained, files, tmp_path):
    folder, tokenizer = make_model("llama", tmp_path / "model"), make_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant:{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    words = ["seq", "--model", folder, "--tasks", "copy"]
    plain, chat = trained(*words, "--no-chat-template"), trained(*words, "--chat-template")
    rows = scored(tmp_path / "out", files, "--max-test", 1, "--", plain, chat)
    assert [row["label"] for row in rows[:2]] == ["base", "base, chat template"]
    question = "Question: Dry it\nAnswer:"
    forms = {0: (question, " "), 1: (f"user:{question}</s><s>assistant:", "")}
    for row, run, form in zip(rows, [None, None, plain, chat], [0, 1, 0, 1], strict=True):
        model, (context, space) = AutoModelForCausalLM.from_pretrained(folder), forms[form]
        model = PeftModel.from_pretrained(model, run / "adapters/1-copy") if run else model
        expected = [stock_likelihood(model, context, space + option) for option in GOALS[0][1:]]
        [found] = row["subjects"]["piqa"]["piqa"]["questions"]
        assert found["log_likelihoods"] == pytest.approx(expected, abs=1e-3)


def test_an_encoder_decoder_scores_as_in_stock_calls(files, tmp_path):
    folder = make_model("t5", tmp_path / "model")
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(folder), make_tokenizer()
    [row] = scored(tmp_path / "out", files, "--max-test", 1, "--model", folder)
    ids = torch.tensor([tokenizer.encode("Question: Dry it\nAnswer:</s>")[1:]])
    options = [torch.tensor([tokenizer.encode(option)[1:]]) for option in GOALS[0][1:]]
    expected = [-model(input_ids=ids, labels=o).loss.item() * o.numel() for o in options]
    [found] = row["subjects"]["piqa"]["piqa"]["questions"]
    assert found["log_likelihoods"] == pytest.approx(expected, abs=1e-3)


def test_the_shots_pass_through_the_model_once(tiny_model, files, tmp_path, monkeypatch):
    seen, load = [], causal_lm.load_saved_learner

    def watched(*args):
        learner = load(*args)
        embedding = learner.model.get_input_embeddings()
        embedding.register_forward_hook(lambda _, x, __: seen.append(x[0].numel()))
        return learner

    monkeypatch.setattr(causal_lm, "load_saved_learner", watched)
    argv = f"--mmlu {files} --model {tiny_model} --micro-batch-tokens 1 --out {tmp_path}"
    general_benchmarks.main(argv.split())
    assert sum(count > 200 for count in seen) == 2  # once for each way of scoring, of 5 questions


def test_shots_give_way_to_a_limit(tiny_model, files, tmp_path):
    (row,) = scored(tmp_path, files, "--model", tiny_model, "--max-prompt-tokens", 230)
    assert row["subjects"]["mmlu"]["number_sense"]["shots"] == 2  # 79 + 2 × 43 + 53 tokens


@pytest.mark.parametrize(
    ("text", "answer", "right"),
    [
        ("It is (A) or (B). So the answer is (B).\n\nQ: x So the answer is (C).", "(B)", True),
        ("So the answer is no.\n\nQ:", "No", True),
        ("So the answer is ] ) .\nQ:", "] )", True),
        ("So the answer is 12.\nQ:", "-12", False),
        ("(B)\nQ:", "(B)", False),
    ],
)
def test_a_chain_of_thought_is_scored_by_its_last_words(text, answer, right):
    stated = general_benchmarks.final_answer(general_benchmarks.before_next_question(text))
    assert general_benchmarks.is_right(stated, answer) == right


def test_the_published_files_are_read_whole(shared):
    flags = [f"--{name}={shared / 'data' / name}" for name in ("mmlu", "bbh", "piqa")]
    subjects = general_benchmarks.read_subjects(general_benchmarks.parse_flags([*flags, "--out=x"]))
    for name, questions, shots in [("mmlu", 1140, 285), ("bbh", 1354, 81), ("piqa", 1838, 0)]:
        own = [subject for subject in subjects if subject.benchmark == name]
        assert sum(len(s.questions) for s in own) == questions
        assert sum(len(s.shots) for s in own) == shots
    assert not any("canary" in s.header or "Let's think" in "".join(s.shots) for s in subjects)


def test_bad_files_are_named(files, tmp_path):
    write_rows(tmp_path / "valid.jsonl", [{"goal": "a", "sol1": "b", "sol2": "c"}])
    (tmp_path / "valid-labels.lst").write_text("0\n1\n")
    for flags, message in [
        ([], "no benchmark is named"),
        ([f"--mmlu={tmp_path}"], "--mmlu .* has no test/"),
        ([f"--piqa={tmp_path}"], "valid-labels.lst lacks"),
        ([f"--bbh={files}", "--subjects", "art"], "--subjects: no art"),
    ]:
        with pytest.raises(InputError, match=message):
            general_benchmarks.main([*flags, "--out", str(tmp_path / "out")])


def leaves(value):
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in leaves(item)]
    return [value]


@pytest.mark.slow
def test_every_analysis_gives_on_two_processes_what_it_gives_on_one(trained, files, tmp_path):
    ilora, *pools = (str(trained(name, *GRADED)) for name in ("ilora", "l2p", "routed_lora"))
    jobs = {
        connectivity: [ilora, "--points", "3"],
        geometry: [ilora, "--points", "3", "--examples", "1"],
        general_benchmarks: [*pools, *command(files, "--chain-of-thought")],
    }
    two = [[module.__file__, *flags, "--out", tmp_path / "2"] for module, flags in jobs.items()]
    run_on_two_processes(two, tmp_path)
    for module, flags in jobs.items():
        module.main([*flags, "--out", str(tmp_path / "1")])
        name = module.__name__.split(".")[1]
        one, two = (leaves(json.loads((tmp_path / f"{n}/{name}.json").read_bytes())) for n in "12")
        assert two == [pytest.approx(x, rel=1e-3, abs=1e-5) if type(x) is float else x for x in one]
