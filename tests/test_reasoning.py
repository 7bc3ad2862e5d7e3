"""Reasoning is skipped in scoring, whatever marks a model puts around it."""

import json
from unittest import mock

import pytest
from families import TEMPLATE, make_checkpoint
from support import generate, make_tokenizer, parse

import causal_lm
from data_prep import Example
from ilora_core.data.template import reply_reader
from ilora_core.data.tokens import Formatter
from ilora_core.model import decoding
from ilora_core.scoring.metrics import score


def tokenizer_with(controls, opening=None, closing=None):
    """With these control tokens and, if marks are given, a template that writes them."""
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([*controls.split(), "<|other|>"], special_tokens=True)
    if closing:
        block = "{% if m.thinking %}" + opening + "{{ m.thinking }}" + closing + "{% endif %}"
        tokenizer.chat_template = TEMPLATE.replace("{{ m.content", block + "{{ m.content")
    return tokenizer


def ids(tokenizer, text):
    return tuple(tokenizer.encode(text, add_special_tokens=False))


@pytest.mark.parametrize(
    ("controls", "opening", "closing", "is_in_template"),
    [
        ("<|channel> <channel|>", "<|channel>thought\n", "<channel|>", False),
        ("<seed:think> </seed:think>", "<seed:think>", "</seed:think>", False),
        ("<|START_THINKING|> <|END_THINKING|>", "<|START_THINKING|>", "<|END_THINKING|>", False),
        ("[THINK] [/THINK]", "[THINK]", "[/THINK]", False),
        ("<|in|> <|out|>", "<|in|>", "<|out|>", True),
        ("", "Let me see:\n", "\nMy reply:\n", True),
        (
            "<|channel|> <|message|> <|end|> <|start|>",
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
            True,
        ),
    ],
)
def test_only_what_follows_the_reasoning_is_scored(controls, opening, closing, is_in_template):
    tokenizer = tokenizer_with(controls, *((opening, closing) if is_in_template else ()))
    replies = reply_reader(tokenizer, [1])
    whole = replies.text(ids(tokenizer, f"{opening}red\nor not{closing}blue<|other|></s>"))
    assert (score("exact", whole, ["blue"]), score("exact", whole, ["red"])) == (100, 0)
    assert score("match", replies.text(ids(tokenizer, f"{opening}red")), ["red"]) == 0
    assert replies.text(ids(tokenizer, "blue</s>")) == "blue"
    written = Example("Sky?", f"{opening}red{closing}blue")  # a right answer may show reasoning too
    [one] = Formatter(tokenizer, chat_template=False).passes([written], 99, "score")
    assert score("exact", "blue", one.example.answers) == 100


@pytest.mark.parametrize(
    ("reply", "expected"),
    [("4\nor 5", 0), ("4\nor 5<|out|>5</s>", 0), ("5<|out|>4</s>", 100), ("4</s>", 100)],
)
def test_reasoning_that_the_prompt_opened_is_no_answer(reply, expected, monkeypatch):
    tokenizer = tokenizer_with("<|in|> <|out|>", "<|in|>", "<|out|>")
    monkeypatch.setattr(decoding, "_answers", lambda *_: [(0, list(ids(tokenizer, reply)))])
    model = mock.Mock(generation_config=mock.Mock(eos_token_id=1))
    example = Example("", "", prompt_ids=ids(tokenizer, "u:2 + 2</s>a:<|in|>\n"))
    [(_, text)] = generate(model, tokenizer, parse(), [example])
    assert score("exact", text, ["4"]) == expected


def test_a_template_that_only_the_processor_has_is_found(tmp_path):
    (make_checkpoint("Mistral 3", tmp_path) / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    args = parse("--model", tmp_path)
    assert causal_lm.load_tokenizer(args).chat_template == TEMPLATE and args.chat_template
