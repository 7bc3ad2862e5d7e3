"""Plain text as data: the files, their windows, the loss, and the model's questions."""

import json
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    TRAINING_SCRIPTS,
    lora_model,
    make_model,
    make_tokenizer,
    read_lines,
    results,
    script,
    slow_except,
    tokenized_tasks,
    write_rows,
)
from test_defaults import chat_model, config
from transformers import AutoModelForCausalLM, AutoTokenizer

import data_prep
import eval
import export
from analysis import compare
from data_prep import InputError
from ilora_core.data.documents import WINDOW_BYTES, sentences, windows
from ilora_core.model import sampling
from ilora_core.scoring.metrics import contains

OWL = "# Owls\n\nAn owl sleeps all day in a barn. It hunts mice when the sun has set."
FOX = "A red fox lives in a den under the oak."
QUESTIONS = [{"question": "Where does an owl sleep?", "answer": "a barn"}]
QUICK = ["--max-answer-tokens", 4, "--no-verdict", "--epochs", 2]


@pytest.fixture
def docs(tmp_path):
    (tmp_path / "docs/wild").mkdir(parents=True)
    (tmp_path / "docs/test.md").write_text(OWL)  # a page like any other
    (tmp_path / "docs/wild/red_fox.txt").write_text(FOX)
    return tmp_path / "docs"


def train(name, out, *words):
    script(name).main([*map(str, [*QUICK, *words]), "--out", str(out)])
    return results(out)


def trained_texts(model, data):
    [task] = tokenized_tasks("--model", model, "--data", data)
    assert {example.prompt_ids for example in task.train} == {(0,)}
    assert {example.answer_ids[-1] for example in task.train} == {1}  # the end token
    return [make_tokenizer().decode(example.answer_ids[:-1]) for example in task.train]


def test_a_folder_is_one_task_with_loss_on_every_token_and_each_title(tiny_model, docs):
    assert trained_texts(tiny_model, docs) == [OWL, f"red fox\n\n{FOX}"]
    assert trained_texts(tiny_model, docs / "test.md") == [OWL]


def test_rows_of_text_are_documents_unless_a_field_may_be_their_answer(tiny_model, tmp_path):
    rows = [{"id": 1, "text": FOX, "title": "Foxes"}, {"id": 2, "text": OWL}]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    assert trained_texts(tiny_model, path) == [f"Foxes\n\n{FOX}", OWL]
    write_rows(path, [row | {"category": "animal"} for row in rows])
    with pytest.raises(InputError, match="--answer-field"):
        trained_texts(tiny_model, path)


@given(st.lists(st.tuples(st.sampled_from(["word ", "字", "A b. ", "x"]), st.integers(1, 1500))))
def test_no_text_is_lost_and_a_paragraph_that_fits_is_never_cut(kinds):
    paragraphs = [(unit * count).strip() for unit, count in kinds]
    texts = [window.answer for window in windows("t", "\n\n".join(paragraphs), "")]
    assert re.sub(r"\s", "", "".join(texts)) == re.sub(r"\s", "", "".join(paragraphs))
    assert all(len(text.encode()) <= WINDOW_BYTES for text in texts)
    whole = [part for text in texts for part in text.split("\n\n")]
    assert all(p in whole for p in paragraphs if len(p.encode()) <= WINDOW_BYTES - 2)


def test_a_window_beyond_the_models_context_goes_on_in_another(tmp_path):
    (tmp_path / "long.md").write_text("# T\n" + "word " * 380 + "end")
    script("seq").main(
        ["--model", str(make_model("gpt2", tmp_path / "m")), "--data", str(tmp_path / "long.md")]
        + ["--no-verdict", "--out", str(tmp_path / "run")]
    )
    [step] = read_lines(tmp_path / "run/log.jsonl")
    assert step["tokens"] == 4 + 5 * 380 + 3 + 3  # a token a byte, two starts and an end


def test_check_shows_the_windows(docs, capsys):
    (docs / "manual.pdf").touch()
    data_prep.main(["check", "--data", str(docs), "--show", "5"])
    printed = capsys.readouterr()
    shown = json.loads(printed.out)["docs"]["examples"]
    assert [example["answer"] for example in shown] == [OWL, f"red fox\n\n{FOX}"]
    assert "manual.pdf" in printed.err


@torch.no_grad()
def stock_text_loss(model, texts):
    rows = [torch.tensor([make_tokenizer().encode(f"{text}</s>")]) for text in texts]
    total = sum(model(input_ids=ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows)
    return total / sum(ids.numel() - 1 for ids in rows)


def test_the_loss_is_that_of_transformers_and_enters_no_mean(tiny_model, docs, toy_data, tmp_path):
    run, model = tmp_path / "run", ["--model", tiny_model, "--own-samples", 0]
    train("ilora", tmp_path / "first", *model, "--data", docs)
    found = train("ilora", run, "--continue-from", tmp_path / "first", "--data", toy_data / "copy")
    adapters = [run / "adapters/1-docs", run / "adapters/2-copy"]
    models = [AutoModelForCausalLM.from_pretrained(tiny_model)]
    models += [lora_model(tiny_model, adapter) for adapter in adapters]
    expected = [stock_text_loss(model, [OWL, f"red fox\n\n{FOX}"]) for model in models]
    assert found["losses"] == {
        "docs": {"kind": "training loss", "by_stage": pytest.approx(expected, 1e-4)}
    }
    assert [row[0] for row in found["R"]] == [None, None] and found["acc"] == [
        None,
        found["R"][1][1],
    ]
    export.main([str(run), "--out", str(tmp_path / "model")])
    with pytest.raises(InputError, match="a loss and no score"):
        compare.main([str(run), "--out", str(tmp_path / "tables")])


def test_the_measures_pass_over_a_task_with_no_score():
    found = eval.summarize([[80, None, 0], [70, None, 5], [60, None, 90]], [10, None, 20], {1})
    assert (found["acc"], found["bwt"]) == ([80, 70, 75], [None, -10, -20])


def test_text_in_a_test_file_is_held_out(tiny_model, tmp_path, capsys):
    write_rows(tmp_path / "d/train.jsonl", [{"text": OWL}, {"text": FOX}])
    write_rows(tmp_path / "d/test.jsonl", [{"text": FOX}])
    assert trained_texts(tiny_model, tmp_path / "d") == [OWL]
    loss = train("seq", tmp_path / "run", "--model", tiny_model, "--data", tmp_path / "d")["losses"]
    expected = stock_text_loss(AutoModelForCausalLM.from_pretrained(tiny_model), [FOX])
    assert loss["d"]["kind"] == "test loss"
    assert loss["d"]["by_stage"][0] == pytest.approx(expected, 1e-4)
    capsys.readouterr()
    eval.main(["run", str(tmp_path / "run")])
    assert json.loads(capsys.readouterr().out)["losses"]["d"] == pytest.approx(
        loss["d"]["by_stage"][1], 1e-4
    )


@pytest.mark.parametrize("name", slow_except(TRAINING_SCRIPTS, "er", "mtl", "l2p", "gem"))
def test_every_method_lowers_the_loss_on_documents(name, tiny_model, docs, tmp_path):
    found = train(name, tmp_path / "run", "--model", tiny_model, "--data", docs, "--epochs", 6)
    before, after = found["losses"]["docs"]["by_stage"]
    assert after < before


def test_the_models_questions_are_trained_on_and_the_users_are_only_scored(
    docs, tmp_path, monkeypatch
):
    model = chat_model(tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    rest = tokenizer.encode(" is it about? Next", add_special_tokens=False)
    monkeypatch.setattr(sampling, "sample", lambda _, starts, *__: [rest] * len(starts))
    write_rows(docs / "test.jsonl", QUESTIONS)
    run, words = tmp_path / "run", ["--model", model, "--data", docs, "--batch-size", 99]
    found = train("seq", run, *words, "--questions", 2)
    rows = read_lines(run / "samples/questions-2-docs.jsonl")
    facts = ["An owl sleeps all day in a barn.", "It hunts mice when the sun has set.", FOX]
    asked = [(f"{word} is it about?", fact) for fact in facts for word in ("What", "Which")]
    assert [(row["prompt"], row["answer"]) for row in rows] == asked
    chats = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in asked
    ]
    expected = tokenizer.apply_chat_template(chats)["input_ids"]
    assert [row["prompt_ids"] + row["answer_ids"] for row in rows] == expected
    text_tokens = sum(map(len, tokenizer([OWL, f"red fox\n\n{FOX}"])["input_ids"]))
    assert read_lines(run / "log.jsonl")[0]["tokens"] == text_tokens + 2 + sum(map(len, expected))
    assert found["metrics"] == ["contains"] and None not in found["zero_shot"] + found["R"][0]
    train("seq", tmp_path / "default", *words)
    assert config(tmp_path / "default")["questions"] > 0


def test_sentences_leave_out_headings_and_code():
    text = "# A heading that is quite long\nJ. R. Tolkien wrote it\nin 1937. "
    text += "It sold well, e.g. in Oslo.\n\n- the first item of a list\n- the second item of it\n"
    text += "```\nprint('a line of code here')\n```"
    text += "\nAsk Dr. Okafor at St. Anne's [desk](a.b). Type this:\n\n    code to type\n\n"
    text += "| a table | with some | cells in it |\n\n"
    text += "An underlined heading\n---\nIt is shut on Sundays."
    assert [
        sentence for _, sentence in sentences(f"---\ntitle: A few more words\n---\n{text}")
    ] == [
        "J. R. Tolkien wrote it in 1937.",
        "It sold well, e.g. in Oslo.",
        "the first item of a list",
        "the second item of it",
        "Ask Dr. Okafor at St. Anne's desk.",
        "It is shut on Sundays.",
    ]


def test_sentences_stay_whole_and_code_stays_out_across_windows():
    code, long = "\n\n".join(["print('a line of code')"] * 120), "The " + "very " * 500 + "end."
    found = windows("t", f"It starts here.\n\n```python\n{code}\n```\n\n{long} It stops here.", "")
    assert [s for w in found for s in w.sentences] == ["It starts here.", long, "It stops here."]
    assert [window.ends_text for window in found] == [False] * (len(found) - 1) + [True]


def pages(folder, capsys):
    data_prep.main(["check", "--data", str(folder), "--show", "99"])
    printed = capsys.readouterr()
    [task] = json.loads(printed.out).values()
    return sorted(example["answer"].split()[-1] for example in task["examples"]), printed.err


def write_pages(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        rows = name.endswith(".jsonl")
        (folder / name).write_text(json.dumps(QUESTIONS[0]) if rows else f"The text of {name}")


@pytest.mark.parametrize(
    ("read", "unread"),
    [
        ("README.md", ""),
        ("README.md a/README.md", "package.json"),
        ("a.md", "questions.jsonl"),
        ("dev.md install.md test.md train.md", ""),
        ("guide/a.md index.md", "guide/test.jsonl config/dev.json"),
        ("a.Rmd b.adoc c.markdown d.rst", "NOTES e.pptx f.ipynb .hidden.md"),
    ],
)
def test_every_file_is_read_or_named(tmp_path, capsys, read, unread):
    write_pages(tmp_path, *read.split(), *unread.split(), *([] if unread else ["test.jsonl"]))
    found, remarks = pages(tmp_path, capsys)
    assert found == read.split() and all(name in remarks for name in unread.split())


def test_a_mix_of_data_and_notes_is_refused(tmp_path, capsys):
    write_pages(tmp_path, "march.jsonl", "notes.txt", "todo.md")
    with pytest.raises(InputError, match="both data, as march.jsonl, and documents"):
        pages(tmp_path, capsys)


def test_links_are_followed_and_runs_and_packages_left_out(
    tiny_model, tmp_path, monkeypatch, capsys
):
    write_pages(tmp_path, "site/a.md", "other/b.md", "site/node_modules/x/c.md", "site/env/d.txt")
    (tmp_path / "site/env/pyvenv.cfg").touch()
    (tmp_path / "site/linked").symlink_to(tmp_path / "other")
    (tmp_path / "other/circle").symlink_to(tmp_path / "site")
    monkeypatch.chdir(tmp_path / "site")
    first = train("seq", Path("runs/docs"), "--model", tiny_model, "--data", ".")
    export.main(["runs/docs", "--out", "model"])
    assert train("seq", Path("runs/docs"), "--model", tiny_model, "--data", ".") == first
    capsys.readouterr()
    found, remarks = pages(".", capsys)
    assert found == ["other/b.md", "site/a.md"] and "env, model, node_modules, runs" in remarks


def test_questions_that_are_written_survive_an_interruption(docs, tmp_path, monkeypatch):
    model, calls = chat_model(tmp_path / "model"), []
    rest = AutoTokenizer.from_pretrained(model).encode(" is it about?", add_special_tokens=False)

    def sample(_, starts, *__):
        calls.append(len(starts))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return [rest] * len(starts)

    monkeypatch.setattr(sampling, "sample", sample)
    monkeypatch.setattr(sampling, "_SENTENCES_A_PART", 1)
    words = [tmp_path / "run", "--model", model, "--data", docs, "--questions", 1]
    with pytest.raises(KeyboardInterrupt):
        train("seq", *words)
    train("seq", *words)
    [path] = (tmp_path / "run/samples").iterdir()
    assert len(read_lines(path)) == 3 and len(calls) == 4


@pytest.mark.parametrize(
    "text",
    [
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n",
        "<s>[INST] Hi [/INST]",
        "<bos><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n",
        "<|begin_of_text|><|start_header_id|>user<|end_header_id|>Hi<|start_header_id|>assistant",
        "<|user|>\nHi<|end|>\n<|assistant|>\n",
    ],
)
def test_rows_from_a_chat_template_are_refused_but_may_be_quoted(text, tmp_path):
    for row in ({"prompt": text, "answer": "Hello"}, {"text": f"{text}Hello"}):
        with pytest.raises(InputError, match="already been put through a chat template"):
            data_prep.main(["check", "--data", str(write_rows(tmp_path / "a.jsonl", [row]))])
    row = {"prompt": f"What does {text} mean?", "answer": "A turn."}
    data_prep.main(["check", "--data", str(write_rows(tmp_path / "a.jsonl", [row]))])


@pytest.mark.parametrize(
    ("prediction", "answer", "expected"),
    [
        ("It was won by the Denver Broncos.", "denver broncos", 100),
        ("In a barn.", "the barn", 100),
        ("It had 180 rooms.", "18", 0),
        ("Broncos of Denver", "Denver Broncos", 0),
        ("它在北京。", "北京", 100),
        ("anything", "the", 0),
    ],
)
def test_an_answer_counts_if_its_words_stand_in_the_reply(prediction, answer, expected):
    assert contains(prediction, answer) == expected


@pytest.mark.parametrize(
    ("family", "words", "message"),
    [
        ("t5", [], "encoder-decoder"),
        ("llama", ["--questions", 2], "needs a chat model"),
        ("llama", ["--split", "eval"], "eval.jsonl"),
        ("llama", ["--tasks", "docs:exact"], "needs answers"),
    ],
)
def test_what_documents_cannot_do_is_refused(family, words, message, docs, tmp_path):
    model = make_model(family, tmp_path / "model")
    with pytest.raises(InputError, match=message):
        train("seq", tmp_path / "run", "--model", model, "--data", docs, *words)


def test_rows_saved_as_txt_and_an_unlabelled_test_file_are_no_documents(tiny_model, tmp_path):
    with pytest.raises(InputError, match="rename it to end in .jsonl"):
        trained_texts(tiny_model, write_rows(tmp_path / "rows.txt", QUESTIONS))
    write_rows(tmp_path / "t/train.jsonl", [{"text": FOX, "label": "fox"}])
    write_rows(tmp_path / "t/test.jsonl", [{"text": OWL}])
    with pytest.raises(InputError, match="no answer"):
        trained_texts(tiny_model, tmp_path / "t")
