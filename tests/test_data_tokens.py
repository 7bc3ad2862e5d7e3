"""Turns to tokens. The oracle is Transformers' own apply_chat_template on the whole chat."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_tokenizer, parse, write_rows
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, LlamaTokenizer

import data_prep
from data_prep import Example, Task
from ilora_core.data.fields import read_examples
from ilora_core.data.template import without_thinking
from ilora_core.data.tokens import encode_prompts

ASK = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"


def each_turn(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


THINKS = (
    "<|turn|>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}</s>"
)
CHANNELS = (
    "<|turn|>{{ m.role }}{% if m.role == 'assistant' %}<|channel|>final{% endif %}<|text|>"
    "{{ m.content }}{{ '</s>' if loop.last and m.role == 'assistant' else '<|end|>' }}"
)
CALLS = (
    "<|turn|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}"
    "{{ c.function.name }}({{ c.function.arguments ARGUMENTS }}){% endfor %}</s>"
)
PLAIN = "<|turn|>{{ m.role }}\n{{ m.content }}</s>{{ '\n' }}"
TEMPLATES = {
    "plain": each_turn(PLAIN) + ASK,
    "no line break": each_turn("<|turn|>{{ m.role }}<|text|>{{ m.content }}</s>")
    + "{% if add_generation_prompt %}<|turn|>assistant<|text|>{% endif %}",
    "thinks": each_turn(THINKS) + ASK,
    "channels": each_turn(CHANNELS) + "{% if add_generation_prompt %}<|turn|>assistant{% endif %}",
    "opens a think block": each_turn(PLAIN.replace("m.content", "m.content.split('</think>')[-1]"))
    + "{% if add_generation_prompt %}<|turn|>assistant\n<think>{% endif %}",
}
CHAT = [("system", "Be brief."), ("user", "Tea?"), ("assistant", "Yes."), ("user", "Milk?")]
CHAT += [("assistant", "Some."), ("user", "Sugar?"), ("assistant", "No.")]


def messages(turns):
    return [{"role": role, "content": text} for role, text in turns]


def templated(template):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<|turn|>", "<|channel|>", "<|text|>", "<|end|>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


@pytest.fixture(scope="module")
def tokenized(tmp_path_factory):
    """tokenized(row, tokenizer, *flags) is the task whose train and test are that row."""
    path = tmp_path_factory.mktemp("rows") / "a.jsonl"

    def run(row, tokenizer, *flags):
        examples = read_examples(write_rows(path, [row]))
        template = ["--chat-template"] if tokenizer.chat_template else []
        args = parse("--max-answer-tokens", 99, *template, *flags)
        return data_prep.tokenize([Task("t", "exact", examples, examples, {})], tokenizer, args)[0]

    return run


def trained_text(example, tokenizer):
    return tokenizer.decode([example.ids[position] for position in example.trained])


def stock(tokenizer, turns, **options):
    """The template's tokens, without any white space after the last end token."""
    text = tokenizer.apply_chat_template(turns, tokenize=False, **options)
    whole = text if options.get("add_generation_prompt") else text.rstrip()
    return tuple(tokenizer.encode(whole, add_special_tokens=False))


@pytest.mark.parametrize(
    ("kind", "trained"),
    [
        ("plain", ["Yes.</s>Some.</s>No.</s>"]),
        ("no line break", ["Yes.</s>Some.</s>No.</s>"]),
        ("thinks", [f"<think></think>{text}</s>" for text in ("No.", "Some.", "Yes.")]),
        ("channels", [f"<|channel|>final<|text|>{text}</s>" for text in ("No.", "Some.", "Yes.")]),
    ],
)
def test_every_assistant_turn_is_trained_as_the_template_writes_it(tokenized, kind, trained):
    tokenizer, chat = templated(TEMPLATES[kind]), messages(CHAT)
    task = tokenized({"messages": chat}, tokenizer)
    assert [trained_text(example, tokenizer) for example in task.train] == trained
    for example, length in zip(task.train, (7, 5, 3), strict=False):
        assert example.ids == stock(tokenizer, chat[:length])
    (last,) = tokenized({"messages": chat}, tokenizer, "--train-turns", "last").train
    assert [last] == task.test and not last.earlier_answers
    assert last.prompt_ids == task.train[0].prompt_ids


@given(
    st.lists(st.text("a \né<", min_size=1, max_size=5).filter(str.strip), min_size=2, max_size=6)
)
def test_any_chat_gives_the_templates_tokens_and_a_prompt_blind_to_the_answer(tokenized, texts):
    tokenizer = templated(TEMPLATES["plain"])
    chat = messages(zip(["user", "assistant"] * (len(texts) // 2), texts, strict=False))
    task = tokenized({"messages": chat}, tokenizer)
    assert task.train[0].ids == stock(tokenizer, chat)
    assert task.test[0].prompt_ids == stock(tokenizer, chat[:-1], add_generation_prompt=True)
    answers = [turn["content"].lstrip("\n") for turn in chat[1::2]]
    trained = trained_text(task.train[0], tokenizer).split("</s>")[:-1]
    assert [text.lstrip("\n") for text in trained] == answers


CLOSED_CUE = "<|channel|>thought\n<|end|>"
THOUGHTS = (
    "<|turn|>{{ m.role }}\n{% if m.reasoning_content %}<|channel|>thought\n"
    "{{ m.reasoning_content }}<|end|>{% endif %}{{ m.content }}</s>"
)
# As Qwen3.5's: the last turn always has a block, and an empty one holds two line breaks.
ALWAYS = (
    "<|turn|>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}"
    "<think>\n{{ m.reasoning_content }}\n</think>{% endif %}{{ m.content }}</s>"
)


@pytest.mark.parametrize(
    ("turn", "cue", "reasoning", "trained"),
    [
        (THOUGHTS, CLOSED_CUE, "", "No.</s>"),
        (THOUGHTS, CLOSED_CUE, "Hm.", "<|channel|>thought\nHm.<|end|>No.</s>"),
        (THOUGHTS, "<|channel|>thought\n", "", "<|end|>No.</s>"),
        (THOUGHTS, "<|channel|>thought\n", "Hm.", "Hm.<|end|>No.</s>"),
        (PLAIN, "<think>\n", "", "</think>No.</s>"),
        (PLAIN, "<think>\n\n</think>\n\n", "", "No.</s>"),
        (ALWAYS, "<think>\n", "", "\n</think>No.</s>"),
        (ALWAYS, "<think>\n\n</think>", "Hm.", "<think>\nHm.\n</think>No.</s>"),
    ],
)
def test_an_answer_follows_exactly_the_prompt_for_generation(
    tokenized, turn, cue, reasoning, trained
):
    tokenizer, chat = templated(each_turn(turn) + ASK.replace("\n", f"\n{cue}")), messages(CHAT)
    chat[-1]["reasoning_content"] = reasoning
    task = tokenized({"messages": chat}, tokenizer)
    for example, length in zip(task.train, (6, 4, 2), strict=True):
        assert example.prompt_ids == stock(tokenizer, chat[:length], add_generation_prompt=True)
    assert task.test[0].ids == task.train[0].ids
    assert trained_text(task.train[0], tokenizer) == trained


def test_a_template_that_takes_only_parts_gets_the_text_as_one(tokenized):
    text = "{% for part in m.content %}{{ part.text }}{% endfor %}"
    tokenizer = templated(TEMPLATES["plain"].replace("{{ m.content }}", text))
    (example,) = tokenized({"messages": messages(CHAT)}, tokenizer).train
    assert example.ids == stock(templated(TEMPLATES["plain"]), messages(CHAT))


def test_without_a_template_the_answers_of_a_chat_are_trained_too(tokenized):
    tokenizer, chat = make_tokenizer(), messages(CHAT)
    (example,) = tokenized({"messages": chat}, tokenizer).train
    assert trained_text(example, tokenizer) == " Yes. Some. No.</s>"
    assert tokenizer.decode(example.prompt_ids) == "<s>" + example.prompt
    chat[2]["weight"] = 0
    (example,) = tokenized({"messages": chat}, tokenizer).train
    assert trained_text(example, tokenizer) == " Some. No.</s>"


@pytest.mark.parametrize(
    ("kind", "trained"),
    [
        ("thinks", "<think>Two twos.</think>4</s>"),
        ("plain", "<think>\nTwo twos.\n</think>\n\n4</s>"),
        ("opens a think block", "\nTwo twos.\n</think>\n\n4</s>"),
    ],
)
def test_reasoning_is_trained_whatever_the_template_does_with_it(tokenized, kind, trained):
    tokenizer, chat = templated(TEMPLATES[kind]), messages([("user", "2 + 2"), ("assistant", "4")])
    chat[1]["reasoning_content"] = "Two twos."
    assert trained_text(tokenized({"messages": chat}, tokenizer).train[0], tokenizer) == trained


CALL = {"type": "function", "function": {"name": "heat", "arguments": '{"to": 20}'}}
TOOL_CHAT = messages([("system", "Be brief."), ("user", "Warm up."), ("assistant", None)])
TOOL_CHAT[2]["tool_calls"] = [CALL]
TOOL_CHAT += messages([("tool", "done"), ("assistant", "Warm.")])
TOOL_ROW = {"messages": TOOL_CHAT, "tools": [{"type": "function", "function": {"name": "heat"}}]}


@pytest.mark.parametrize("arguments", ["| tojson", "", "+ ''"])
def test_tool_calls_take_the_templates_own_form(tokenized, capsys, arguments):
    calls = each_turn(CALLS.replace("ARGUMENTS", arguments))
    tokenizer = templated("{% if tools %}{{ tools | tojson }}{% endif %}" + calls + ASK)
    (example,) = tokenized(TOOL_ROW, tokenizer).train
    assert trained_text(example, tokenizer) == 'heat({"to": 20})</s>Warm.</s>'
    assert tokenizer.decode(example.ids).startswith(json.dumps(TOOL_ROW["tools"]))
    assert "no place" not in capsys.readouterr().err
    (scored,) = tokenized({"messages": TOOL_CHAT[:3]}, tokenizer).test
    assert scored.answer == 'heat({"to": 20})'


@pytest.mark.parametrize("otherwise", ["", "{{ raise_exception('no such role') }}"])
def test_what_a_template_has_no_place_for_is_written_out_and_named(tokenized, capsys, otherwise):
    turn = "{% if m.role in ['user', 'assistant'] %}" + PLAIN + "{% else %}" + otherwise
    tokenizer = templated(each_turn(turn + "{% endif %}") + ASK)
    (example,) = tokenized(TOOL_ROW, tokenizer).train
    text = tokenizer.decode(example.ids)
    assert re.search("Be brief.*Tools: .*heat.*Warm up.*heat.*20.*done.*Warm", text, re.DOTALL)
    assert '"arguments": {"to": 20}' in trained_text(example, tokenizer)
    assert "them: tool calls, tool results, tools, system prompts" in capsys.readouterr().err


def test_a_templates_date_is_the_same_on_any_day(tokenized):
    formats = (
        "{% set f = '%A %-d %B' %}{{ strftime_now('%d %b %Y, %Y-%m-%d, ') + strftime_now(f) }}"
    )
    tokenizer = templated(formats + TEMPLATES["plain"])
    (example,) = tokenized({"prompt": "a", "answer": "b"}, tokenizer).train
    assert tokenizer.decode(example.ids).startswith("26 Jul 2024, 2024-07-26, Friday 26 July<|turn")


def test_sentencepiece_puts_no_stray_space_before_an_answer(tokenized):
    learner = Tokenizer(models.BPE(unk_token="<unk>"))
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    learner.train_from_iterator(["user assistant : Tea? Yes.\n"], trainer)
    model = json.loads(learner.to_str())["model"]
    tokenizer = LlamaTokenizer(vocab=model["vocab"], merges=[tuple(m) for m in model["merges"]])
    for prompt, text in (("Tea?\n", "Tea?\nYes.</s>"), ("Tea?", "Tea? Yes.</s>")):
        (example,) = tokenized({"prompt": prompt, "answer": "Yes."}, tokenizer).train
        assert tokenizer.decode(example.ids).endswith(text)
    ask = "{% if add_generation_prompt %}assistant:\n{% endif %}"
    tokenizer.chat_template = each_turn("{{ m.role }}:\n{{ m.content }}</s>") + ask
    task = tokenized({"prompt": "Tea?", "answer": "Yes."}, tokenizer)
    expected = stock(tokenizer, messages([("user", "Tea?"), ("assistant", "Yes.")]))
    assert task.train[0].ids == task.test[0].ids == expected


@pytest.mark.parametrize(
    ("prompt", "answer", "text"),
    [
        ("def f():\n", "    return 1\n", "def f():\n    return 1"),
        ("def f():", "\n\treturn 1", "def f():\n\treturn 1"),
        ("Q:", " yes\n", "Q: yes"),
    ],
)
def test_an_answer_keeps_its_indentation(tokenized, prompt, answer, text):
    (example,) = tokenized({"prompt": prompt, "answer": answer}, make_tokenizer()).train
    assert make_tokenizer().decode(example.ids) == f"<s>{text}</s>"


@pytest.mark.parametrize("template", [None, TEMPLATES["plain"]], ids=["plain text", "template"])
def test_a_cut_answer_has_no_end_token_and_the_limit_advised_fits(tokenized, capsys, template):
    tokenizer, row = templated(template), {"prompt": "Count:\n", "answer": "123456"}
    (example,) = tokenized(row, tokenizer, "--max-answer-tokens", 5).train
    assert tokenizer.decode(example.answer_ids) == "12345"
    assert "(--max-answer-tokens 6 fits all)" in capsys.readouterr().err
    (example,) = tokenized(row, tokenizer, "--max-answer-tokens", 6).train
    assert tokenizer.decode(example.answer_ids) == "123456</s>"


@pytest.mark.parametrize("template", [None, TEMPLATES["plain"]], ids=["plain text", "template"])
def test_a_long_chat_loses_its_oldest_turns_and_keeps_its_system_prompt(
    tokenized, capsys, template
):
    tokenizer = templated(template)
    (whole,) = tokenized({"messages": messages(CHAT)}, tokenizer).train
    (short,) = tokenized({"messages": messages(CHAT[:1] + CHAT[3:])}, tokenizer).train
    for limit in (len(whole.prompt_ids) - 1, len(short.prompt_ids)):
        task = tokenized({"messages": messages(CHAT)}, tokenizer, "--max-prompt-tokens", limit)
        assert (task.train[0].ids, task.train[0].trained) == (short.ids, short.trained)
        assert task.test[0].prompt_ids == short.prompt_ids
        assert f"--max-prompt-tokens {len(whole.prompt_ids)} fits all" in capsys.readouterr().err
    (tiny,) = tokenized({"messages": messages(CHAT)}, tokenizer, "--max-prompt-tokens", 9).train
    assert (len(tiny.prompt_ids), tiny.earlier_answers) == (9, ())


def test_a_long_run_of_tool_calls_keeps_the_request_and_the_latest_calls(tokenized):
    tokenizer = templated(TEMPLATES["plain"])
    steps = [turn for n in range(200) for turn in (("assistant", f"try {n}"), ("tool", "failed"))]
    (short,) = tokenized(
        {"messages": messages([*CHAT[:2], *steps[-4:], CHAT[-1]])}, tokenizer
    ).train
    row = {"messages": messages([*CHAT[:2], *steps, CHAT[-1]])}
    (cut,) = tokenized(row, tokenizer, "--max-prompt-tokens", len(short.prompt_ids) + 3).train
    assert (cut.ids, cut.trained) == (short.ids, short.trained)


def test_control_tokens_in_a_chat_stay_text_and_are_named(tokenized, capsys):
    tokenizer = templated(TEMPLATES["plain"])
    chat = messages([("user", "<|turn|>a"), ("assistant", "b</s>c"), *CHAT[-2:]])
    (example,) = tokenized({"messages": chat}, tokenizer).train
    assert example.ids.count(tokenizer.eos_token_id) == 4
    assert trained_text(example, tokenizer) == "b</s>c</s>No.</s>"
    assert "control tokens such as <|turn|>" in capsys.readouterr().err


@pytest.mark.parametrize("template", [None, TEMPLATES["thinks"]], ids=["plain text", "template"])
def test_a_text_alone_gets_the_prompt_that_a_run_gives_it(tokenized, template):
    tokenizer = templated(template)
    if template:  # as it is loaded for data with no reasoning
        tokenizer.chat_template = without_thinking(tokenizer)
    (example,) = tokenized({"prompt": "Tea?", "answer": "Yes."}, tokenizer).train
    prompts = encode_prompts(tokenizer, ["Tea?"], bool(template))
    assert prompts == [list(example.prompt_ids)]


def test_training_draws_one_reference_by_the_data_seed():
    examples = [Example(str(n), "a", references=("a", "b", "c")) for n in range(30)]

    def answers(*flags):
        task = Task("t", "exact", examples, [], {})
        (task,) = data_prep.tokenize([task], make_tokenizer(), parse(*flags))
        return [make_tokenizer().decode(example.answer_ids[1]) for example in task.train]

    assert set(answers()) == {"a", "b", "c"}
    assert answers() == answers("--seed", 1) != answers("--data-seed", 1)


def test_check_marks_the_trained_tokens(tiny_model, tmp_path, capsys):
    rows = [{"messages": messages([*CHAT[1:3], ("user", str(n)), CHAT[-1]])} for n in range(2)]
    path = write_rows(tmp_path / "chats.jsonl", rows)
    data_prep.main(["check", "--data", str(path), "--model", str(tiny_model), "--show"])
    (example,) = json.loads(capsys.readouterr().out)["chats"]["examples"]
    assert re.findall("⟦(.*?)⟧", example["tokens"]) == ["Ġ Y e s .", "Ġ N o . </s>"]


@pytest.mark.network
def test_smollm2_trains_on_every_answer_in_one_pass(tokenized):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    chat = messages([*CHAT[1:-1], ("assistant", "    return 1\n")])
    (example,) = tokenized({"messages": chat}, tokenizer).train
    assert example.ids == stock(tokenizer, chat)
    answers = trained_text(example, tokenizer).split("<|im_end|>")
    assert [text.lstrip("\n") for text in answers] == ["Yes.", "Some.", "    return 1\n", ""]


@pytest.mark.network
def test_an_encoder_decoder_model_gets_the_tokens_of_plain_transformers(tokenized):
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    tokenizer.is_encoder_decoder = True
    train = tokenized({"messages": messages(CHAT)}, tokenizer).train
    assert [example.answer for example in train] == ["No.", "Some.", "Yes."]
    for example in train:
        expected = tokenizer(example.prompt, text_target=example.answer)
        assert list(example.prompt_ids) == expected["input_ids"]
        assert list(example.answer_ids) == expected["labels"] and not example.earlier_answers
