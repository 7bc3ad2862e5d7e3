"""A model that thinks by default is trained, guarded, judged and served on its answers."""

import io
import json

import pytest
from support import make_model, make_tokenizer, read_lines, script, write_rows
from transformers import AutoTokenizer

import export
from analysis import chat
from ilora_core.data.template import without_thinking
from ilora_core.model import learners

TURNS = (
    "{% for m in messages %}{{ m.role }}: {% if m.role == 'assistant' and loop.last %}BEFORE"
    "{% endif %}{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: CUE{% endif %}\n"
)
BLOCK = "<think>\n{{ m.reasoning_content or '' }}\n</think>\n\n"
CLOSED, FINAL = "<think>\n\n</think>\n\n", "<|channel|>final<|message|>"
SWITCH = "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
# What stands before the last answer, what ends a prompt, and how that must end with no thinking.
KINDS = {
    "a switch": (BLOCK, SWITCH, CLOSED),
    "always opens a thought": ("", "{{ '<think>\\n' }}", CLOSED),
    "always writes a block": (BLOCK, "", CLOSED),
    "channels": (FINAL, "", FINAL),
    "never thinks": ("", "", ""),
}


def tokenizer_of(kind):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = TURNS.replace("BEFORE", KINDS[kind][0]).replace("CUE", KINDS[kind][1])
    return tokenizer


def asked(tokenizer, **options):
    turns = [{"role": "user", "content": "a"}]
    return tokenizer.apply_chat_template(
        turns, add_generation_prompt=True, tokenize=False, **options
    )


@pytest.mark.parametrize("kind", KINDS)
def test_the_changed_template_asks_for_the_answer_and_changes_no_further(kind):
    tokenizer = tokenizer_of(kind)
    original, tokenizer.chat_template = tokenizer.chat_template, without_thinking(tokenizer)
    assert asked(tokenizer) == f"user: a</s>assistant: {KINDS[kind][2]}"
    assert without_thinking(tokenizer) == tokenizer.chat_template
    assert (tokenizer.chat_template == original) == (kind == "never thinks")


@pytest.mark.parametrize("has_reasoning", [False, True])
@pytest.mark.parametrize("kind", ["a switch", "always opens a thought"])
def test_only_rows_with_reasoning_are_asked_with_thinking(
    kind, has_reasoning, tmp_path, monkeypatch
):
    model, tokenizer, prompts = make_model("llama", tmp_path / "model"), tokenizer_of(kind), []
    tokenizer.save_pretrained(model)
    answer = {"role": "assistant", "content": "b"} | ({"reasoning": "hm"} if has_reasoning else {})
    rows = [{"messages": [{"role": "user", "content": f"row {n}"}, answer]} for n in range(10)]
    generate = learners.generate

    def watched(model, tokenizer, examples, *others):
        prompts.extend(tokenizer.decode(example.prompt_ids) for example in examples)
        return generate(model, tokenizer, examples, *others)

    monkeypatch.setattr(learners, "generate", watched)
    monkeypatch.setattr("sys.stdin", io.StringIO("row 0\n"))
    run, data = tmp_path / "run", write_rows(tmp_path / "a.jsonl", rows)
    flags = f"--model {model} --data {data} --epochs 1 --max-answer-tokens 2 --own-samples 4"
    script("ilora").main([*flags.split(), "--out", str(run)])
    chat.main([str(run), "--answer-tokens", "2"])
    export.main([str(run), "--out", str(tmp_path / "out")])

    assert json.loads((run / "config.json").read_bytes())["thinking"] == has_reasoning
    own = [text for text in prompts if text.startswith("user: row")]
    own.append(asked(AutoTokenizer.from_pretrained(tmp_path / "out")))
    assert {text.endswith(CLOSED) for text in own} == {not has_reasoning}
    [samples] = map(read_lines, run.glob("samples/*"))
    others = [text for text in prompts if not text.startswith("user: row")]
    others += [tokenizer.decode(row["prompt_ids"]) for row in samples]
    assert len(others) > 120 and all(text.endswith(CLOSED) for text in others)
