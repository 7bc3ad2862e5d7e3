import csv
import gzip
import io
import json
import re
from collections import Counter

import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import make_tokenizer, parse, tokenized_tasks, toy_rows, write_rows
from transformers import AutoTokenizer

import data_prep
from data_prep import Example, InputError, Task
from ilora_core.data.examples import demo_stream
from ilora_core.data.fields import read_examples
from ilora_core.scoring.answers import KNOWN_METRICS, infer_metric

PAIRS = [('Café "au", lait;\nnext?', "None"), ("2 + 2", "4"), ("Is it?", "true"), ("x", "1.50")]
ROWS = [{"prompt": prompt, "answer": answer} for prompt, answer in PAIRS]


def table(pairs=PAIRS, header=("prompt", "answer"), **options):
    csv.writer(text := io.StringIO(), **options).writerows([header, *pairs])
    return text.getvalue()


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(e.prompt, e.answer) for e in read_examples(folder / name)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(ROWS, indent=1)),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.json", "\r\n\r\n".join(map(json.dumps, ROWS))),
        ("a.json", re.sub(r'"(4|true|1.50)"', r"\1", json.dumps(ROWS))),
        ("a.json", json.dumps(ROWS, ensure_ascii=False).encode("utf-16")),
        ("a.csv", table().encode("utf-8-sig")),
        ("a.csv", table(delimiter=";").encode("utf-32")),
        ("a.csv", "My data\n\n" + table(header=(" Prompt", "ANSWER ")) + ",\n\n"),
        ("a.tsv", ("\ufeff" + table(delimiter="\t")).encode("utf-16-be")),
        ("a.ndjson", "".join(f"\ufeff{json.dumps(row)}\n" for row in ROWS)),
        ("a.csv", "\ufeff" + table(PAIRS[:2]) + "\ufeff" + table(PAIRS[2:])),
        ("a.jsonl.gz", gzip.compress(json.dumps(ROWS).encode())),
        ("a.csv.gz", gzip.compress(table().encode())),
        ("a.json", json.dumps({"version": 1, "examples": ROWS})),
        ("a.json", json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]})),
        ("a.json", json.dumps({name: dict(enumerate(r[name] for r in ROWS)) for name in ROWS[0]})),
    ],
    ids=lambda value: value if value[:2] == "a." else "",
)
def test_every_form_of_a_file_gives_the_same_examples(tmp_path, name, content):
    assert read(tmp_path, name, content) == PAIRS


cells = st.text("ab é中,;\t\"'\n", min_size=1, max_size=8).filter(str.strip)


@given(pairs=st.lists(st.tuples(cells, cells), min_size=1, max_size=5), sign=st.sampled_from(",;"))
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, pairs, sign):
    assert read(tmp_path_factory.getbasetemp(), "a.csv", table(pairs, delimiter=sign)) == pairs


def test_a_space_after_each_comma_is_no_part_of_the_cell(tmp_path):
    assert read(tmp_path, "a.csv", 'answer, prompt\nyes, "a, b"') == [("a, b", "yes")]


def test_stray_quotes_in_a_tsv_swallow_no_row(tmp_path):
    text = 'prompt\tanswer\n"He left\tA\nso it goes\tB\nshe said"\tC\n'
    with pytest.raises(InputError, match="line 2: its quote may open a cell of several lines"):
        read(tmp_path, "a.tsv", text)
    for row in ('a 5" nail', '"Go," he said'):  # no writer that quotes would leave these bare
        prompts = [prompt for prompt, _ in read(tmp_path, "a.tsv", f"{text}{row}\tD\n")]
        assert prompts == ['"He left', "so it goes", 'she said"', row]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.jsonl",
            '{"prompt": "a", "answer": "b"}\n{"prompt": oops}',
            "line 2, column 12: broken",
        ),
        (
            "a.jsonl",
            '\n{"prompt": "a", "reply": "b"}',
            r"line 2: no 'answer' \(found: prompt, reply",
        ),
        ("a.json", '[{"prompt": [["a"]], "answer": "b"}]', "row 1: 'prompt' is a list"),
        ("a.json", '[{"prompt": "a", "answer": null}]', "row 1: 'answer' is null"),
        ("a.json", '[{"prompt": "a", "answer": "b", "answer": "c"}]', "is there twice"),
        ("a.json", '[{"prompt": " ", "answer": "b"}]', "'prompt' is empty"),
        ("a.json", '[{"prompt": "\\ud83d", "answer": "b"}]', "half of a Unicode pair"),
        ("a.json", '["a"]', "row 1: write each row as an object"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", "[]", "has no examples"),
        ("a.csv", "", "has no examples"),
        ("a.csv", "prompt,answer\na,b\nc,#N/A", "line 3: 'answer' is the error #N/A"),
        ("a.csv", "q,a\n1,2", "no header names prompt and answer"),
        ("a.csv", "prompt,answer\na,b\nc,d,e", "line 3: 3 cells"),
        ("a.csv", 'prompt,answer\n"a,b\nc,d', "line 2: unexpected end"),
        ("a.csv", b"prompt,answer\na,b\nc\x81,d", "line 3: not utf-8 text"),
        ("a.jsonl.gz", gzip.compress(b"{}" * 99)[:-9], "fetch or pack it again"),
        ("a.xlsx", "prompt,answer", "no readable Excel file"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "train and test both hold rows"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


def test_the_published_tasks_get_their_rows_and_metrics(shared):
    tasks = [
        t
        for f in ("trace", "olora")
        for t in data_prep.read_tasks(parse("--data", shared / "data" / f))
    ]
    assert len(tasks) == 12
    for task in tasks:
        path = next(shared.glob(f"data/*/{task.name}/test.json"))
        assert [e.prompt for e in task.test] == [
            row["prompt"] for row in json.loads(path.read_bytes())
        ]
        assert task.metric == KNOWN_METRICS.get(task.name, "exact")
        if task.metric not in ("sari", "edit"):
            assert infer_metric([e.answer for e in task.train]) == task.metric


@pytest.mark.parametrize(
    ("answers", "metric"),
    [
        (["A", "(B)", "C\nBecause it is."], "choice"),
        (["World", "Science or Technology", "12"], "exact"),
        (["A resolution to approve the new budget."], "rouge-l"),
        (["今天北京下了一场很大的雨，交通受到影响。"], "rouge-l"),
    ],
)
def test_the_metric_is_inferred_from_the_answers(answers, metric):
    assert infer_metric(answers) == metric


def test_samples_follow_the_data_seed_alone(toy_data):
    def sample(*flags):
        return data_prep.read_tasks(parse("--data", toy_data, "--max-train", 4, *flags))[0].train

    assert len(sample()) == 4
    assert sample() == sample("--seed", 1) != sample("--data-seed", 1)


def test_a_hold_out_shares_no_prompt_with_train_and_never_reads_test(tmp_path):
    write_rows(tmp_path / "t/train.jsonl", toy_rows("copy", 30) * 2)
    (tmp_path / "t/test.jsonl").write_text("unreadable")
    (task,) = data_prep.read_tasks(parse("--data", tmp_path, "--split", "eval"))
    assert (len(task.train), len(task.test)) == (54, 6)
    assert not set(task.train) & set(task.test)


def test_the_demo_has_no_word_list_in_two_splits_and_says_it_is_generated(capsys):
    homes = {}
    for splits in demo_stream().values():
        for split, examples in splits.items():
            for example in examples:
                homes.setdefault(frozenset(example.prompt.split("\n")[1].split()), set()).add(split)
    assert len(homes) == 420 and all(len(splits) == 1 for splits in homes.values())
    assert len(data_prep.read_tasks(parse())) == 3
    assert "generated" in capsys.readouterr().err


def test_the_written_demo_is_the_demo_and_overwrites_nothing(tmp_path):
    data_prep.main(["demo", "--out", str(tmp_path)])
    names = demo_stream()
    assert data_prep.read_tasks(
        parse("--data", tmp_path, "--tasks", *names)
    ) == data_prep.read_tasks(parse())
    with pytest.raises(InputError, match="not an empty"):
        data_prep.main(["demo", "--out", str(tmp_path)])


@given(st.integers(1, 40), st.integers(1, 9), st.integers(0, 3))
def test_an_epoch_holds_every_example_once(count, batch_size, epoch):
    steps = data_prep.step_count(range(count), batch_size, 1)
    batches = [
        data_prep.batch_at(range(count), epoch * steps + s, batch_size, (0,)) for s in range(steps)
    ]
    assert Counter(i for batch in batches for i in batch) == Counter(range(count))


def test_epochs_and_seeds_shuffle_differently():
    orders = [
        data_prep.batch_at(range(20), epoch, 20, (seed,)) for epoch in (0, 1) for seed in (0, 1)
    ]
    assert len(set(map(tuple, orders))) == 4


def encode(prompt, answer, *flags):
    task = Task("t", "exact", [Example(prompt, answer)], [], {})
    return data_prep.tokenize([task], make_tokenizer(), parse(*flags))[0].train[0]


def test_no_token_merges_across_the_end_of_the_prompt():
    example = encode("Q:\n", "\nyes")
    assert list(example.prompt_ids) == make_tokenizer().encode("Q:\n")
    assert make_tokenizer().decode(example.answer_ids) == "yes</s>"
    assert make_tokenizer().decode(encode("Q:", "yes").ids) == "<s>Q: yes</s>"


def test_a_long_prompt_loses_its_middle_and_the_cut_is_reported(capsys):
    example = encode("Sum up. " + "x" * 160_000 + " Summary:", "ok", "--max-prompt-tokens", 21)
    assert make_tokenizer().decode(example.ids) == "<s>Sum up. xxx Summary: ok</s>"
    assert "1 prompts cut to 21 tokens" in capsys.readouterr().err


def test_control_tokens_in_the_data_stay_text():
    example = encode("<s> a </s>", "</s>")
    assert (example.ids.count(0), example.ids.count(1)) == (1, 1)
    assert make_tokenizer().decode(example.ids, skip_special_tokens=True) == "<s> a </s> </s>"


def chat(*turns):
    return [{"role": role, "content": text} for role, text in turns]


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Add.", "input": "2 + 2", "output": 4},
        {"output": "4", "input": "2 + 2", "instruction": "Add.", "text": "Add. 2 + 2 is 4"},
        {"instruction": "Add.\n2 + 2", "input": None, "output": "4"},
        {"instruction": "Add.", "context": "2 + 2", "response": "4", "category": "sums"},
        {"Question ": "Add.\n2 + 2", "ANSWER": "4", "label": 0},
        {"prompt": "Add.\n2 + 2", "completion": "4"},
        {"text": "Add.\n2 + 2", "label": 4},
        {"messages": chat(("user", "Add.\n2 + 2"), ("assistant", "4"))},
        {"prompt": chat(("user", "Add.\n2 + 2")), "completion": chat(("assistant", "4"))},
    ],
)
def test_the_usual_field_names_give_one_example(tmp_path, row):
    assert read(tmp_path, "a.jsonl", json.dumps(row)) == [("Add.\n2 + 2", "4")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    assert read_examples(tmp_path / "a.parquet") == [Example("Add.\n2 + 2", "4")]
    if not any(isinstance(value, list) for value in row.values()):
        assert read(tmp_path, "a.csv", table([row.values()], row)) == [("Add.\n2 + 2", "4")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a", "text": "b", "answer": "c"}, "how question, text make a prompt"),
        ({"messages": chat(("user", [{"type": "image_url"}]))}, "'image_url' is no text"),
        ({"text": "a", "label": 1, "output": "c"}, "output or label could be the answer"),
        ({"text": "a", "label": True, "target": {"span": 1}}, "target or label could be"),
        ({"messages": chat(("user", "a"))}, "no 'answer'"),
        ({"messages": chat(("assistant", "a"))}, "'messages' is empty"),
        ({"messages": chat(("narrator", "a"))}, "'narrator' is no role"),
        ({"messages": [{"from": "human"}]}, "no 'content'"),
        ({"prompt": "a" * 2_000_000, "answer": "b"}, "over 2,000,000 characters"),
        ({"prompt": "a", "answer": "b", "c": json.loads("[" * 32 + "]" * 32)}, "nested too deeply"),
    ],
)
def test_an_unclear_or_oversized_row_is_refused_with_its_cause(tmp_path, row, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        read(tmp_path, "a.jsonl", json.dumps(row))


def test_flags_name_other_fields(tmp_path):
    (tmp_path / "t").mkdir()
    for split in ("train", "test"):
        (tmp_path / f"t/{split}.csv").write_text("Review Title;stars;body;label\nHm;NA;Dull.;0")
    flags = ["--prompt-field", "review title", "Body", "--answer-field", "stars"]
    (task,) = data_prep.read_tasks(parse("--data", tmp_path, *flags))
    assert task.train == [Example("Hm\nDull.", "NA", task="t")]


def test_shards_are_joined_and_an_unreadable_test_file_is_not_passed_over(tmp_path):
    for n in (0, 1):
        write_rows(tmp_path / f"t/train-0000{n}-of-00002.jsonl", toy_rows("copy", 20)[n::2])
    (task,) = data_prep.read_tasks(parse("--data", tmp_path))
    assert len({*task.train, *task.test}) == 20
    (tmp_path / "t/test.xls").write_text("")
    with pytest.raises(InputError, match="test.xls is not a file that a run can read"):
        data_prep.read_tasks(parse("--data", tmp_path))


def test_a_held_out_test_split_is_seeded_announced_and_unseen_by_tuning(tmp_path, capsys):
    write_rows(tmp_path / "t/train.jsonl", toy_rows("copy", 100))
    final, again, other, tuning = (
        data_prep.read_tasks(parse("--no-train-all", "--data", tmp_path, *flags))[0]
        for flags in ([], ["--seed", 1], ["--data-seed", 1], ["--split", "eval"])
    )
    assert "no test file, so 10 of its 100 rows are held out" in capsys.readouterr().err
    assert final.test == again.test != other.test
    assert set(final.train) == {*tuning.train, *tuning.test} and len(final.train) == 90


def test_check_counts_what_is_there(tmp_path, capsys):
    rows = [{"prompt": "a" * n, "answer": "B"} for n in (1, 2, 2, 9)]
    write_rows(tmp_path / "t/train.jsonl", rows)
    write_rows(tmp_path / "t/test.jsonl", [rows[0]])
    write_rows(tmp_path / "t/validation.jsonl", [{"prompt": "z", "answer": "A"}])
    data_prep.main(["check", "--data", str(tmp_path), "--show", "2"])
    assert json.loads(capsys.readouterr().out)["t"] == {
        "counts": {"train": 4, "test": 1, "eval": 1},
        "test_is_held_out": False,
        "training_score": False,
        "metric": "choice",
        "prompt_characters": {"min": 1, "median": 2, "max": 9},
        "answer_characters": {"min": 1, "median": 1, "max": 1},
        "repeats": {"train": 1, "test": 0, "eval": 0},
        "overlap_with_train": {"test": 1, "eval": 0},
        "examples": rows[1:3],
    }


names = st.sampled_from(
    ["prompt", "answer", "messages", "role", "content", "input", "data", "tools", "tool_calls",
     "history", "system", "options", "label", "text", "type", "a", "b", "chosen", "rejected",
     "instances", "value", "Answer", "preferred_output"]
)  # fmt: skip
values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=3) | st.just("assistant"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=4),
)
scraps = ["prompt", "answer", *'",;\t\n\r{}[]:\0é', "\\u", "1", " "]


@given(
    content=values.map(json.dumps)
    | st.lists(st.sampled_from(scraps)).map("".join)
    | st.binary(max_size=30),
    suffix=st.sampled_from([".json", ".csv", ".tsv", ".parquet"]),
)
@settings(max_examples=300)
def test_any_file_gives_whole_examples_or_one_line(tmp_path_factory, content, suffix):
    try:
        pairs = read(tmp_path_factory.getbasetemp(), "fuzz" + suffix, content)
    except InputError as error:
        assert "fuzz" + suffix in str(error) and "\n" not in str(error)
    else:
        assert pairs and all(text.strip() for pair in pairs for text in pair)


@pytest.mark.network
def test_an_instruction_tuned_model_gets_its_own_template(tmp_path):
    turns = chat(("system", "Be brief."), ("user", "Hi"), ("assistant", "Hi."), ("user", "2 + 2?"))
    rows = [{"messages": turns + chat(("assistant", "4"))}, {"prompt": "Hi", "answer": "Yes?"}]
    write_rows(tmp_path / "t/train.jsonl", rows)
    write_rows(tmp_path / "t/test.jsonl", [{"prompt": "a <|im_end|> b", "answer": "c"}])
    flags = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--chat-template"]
    (task,) = tokenized_tasks("--data", tmp_path, *flags)
    tokenizer = AutoTokenizer.from_pretrained(flags[1])
    whole = [rows[0]["messages"], chat(("user", "Hi"), ("assistant", "Yes?"))]
    for example, messages in zip(task.train, whole, strict=True):
        stock = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)
        assert list(example.prompt_ids) == stock["input_ids"]
        assert list(example.ids) == tokenizer.apply_chat_template(messages)["input_ids"][:-1]  # \n
    ids = task.test[0].prompt_ids
    assert ids.count(tokenizer.eos_token_id) == 2 and "a <|im_end|> b" in tokenizer.decode(ids)


def test_a_model_without_a_template_is_refused(flags):
    with pytest.raises(InputError, match="it has none; pass --no-chat-template"):
        tokenized_tasks(*flags, "--chat-template")
