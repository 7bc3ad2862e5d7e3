import torch
from support import make_model, make_tokenizer, parse

import causal_lm
from ilora_core.model import sampling

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def loaded(folder):
    args = parse("--model", folder)
    return causal_lm.load_base_model(args, []), causal_lm.load_tokenizer(args)


def own(model, tokenizer, count=12, seed=(0,), chat=False, max_tokens=2048):
    options = {"limit": 12, "max_tokens": max_tokens, "chat_template": chat}
    return sampling.own_samples(model, tokenizer, count, seed, **options)


def test_a_base_model_writes_free_text_and_questions_as_the_seed_alone_says(tiny_model):
    model, tokenizer = loaded(tiny_model)
    samples = own(model, tokenizer)
    texts = [example for example in samples if example.prompt_ids == (0,)]
    asked = [example for example in samples if example.prompt.startswith("Question: ")]
    assert 3 < len(texts) <= 6 and asked and len(texts) + len(asked) == len(samples)
    torch.manual_seed(5)
    assert own(model, tokenizer, max_tokens=4) == samples
    assert not set(own(model, tokenizer, seed=(1,))) & set(samples)


def test_a_chat_model_writes_the_users_turn_inside_its_template(tiny_model):
    model, tokenizer = loaded(tiny_model)
    tokenizer.chat_template = TEMPLATE
    samples = own(model, tokenizer, chat=True)
    assert len({example.prompt for example in samples}) > 8
    for example in samples:
        opening, _, rest = tokenizer.decode(example.prompt_ids).partition(":")
        assert opening == "<s>user" and rest.endswith("</s><s>assistant:")
        assert rest.removesuffix("</s><s>assistant:").strip() == example.prompt


def writes(monkeypatch, *calls):
    """Have the model's calls give these texts in turn. Returns the starts that it is given."""
    starts, texts = [], iter(calls)

    def sample(model, prompts, *_):
        starts.extend(prompts)
        return [make_tokenizer().encode(text)[1:] for text in next(texts)] if prompts else []

    monkeypatch.setattr(sampling, "sample", sample)
    return starts


def test_an_encoder_decoder_answers_questions_that_it_wrote_on_request(tmp_path, monkeypatch):
    model, tokenizer = loaded(make_model("t5", tmp_path))
    starts = writes(monkeypatch, ["Why is the sky blue? And</s>", "Who is he?</s>"], ["Air.</s>"])
    [example] = own(model, tokenizer, 1)
    assert tokenizer.decode(starts[0]) == "Write a question about animals.</s>"
    assert tokenizer.decode(example.prompt_ids) == "Question: Why is the sky blue?\nAnswer:</s>"
    assert example.answer == "Air."


def test_a_question_of_the_verdict_is_never_a_sample(tiny_model, monkeypatch):
    model, tokenizer = loaded(tiny_model)
    tokenizer.chat_template = TEMPLATE
    writes(monkeypatch, [" capital of france?", " longest river of them all?"], ["The Nile.</s>"])
    [example] = own(model, tokenizer, 1, chat=True)
    assert example.prompt == "What is the name of the longest river of them all?"


def test_empty_looping_and_repeated_samples_are_left_out(tiny_model, monkeypatch):
    texts = ["fine words</s>", "</s>", " \n</s>", "ha" * 6, "fine words</s>", "aha, aha"]
    model, tokenizer = loaded(tiny_model)
    monkeypatch.setattr(sampling._Writer, "questions", lambda *_: [])
    writes(monkeypatch, texts)
    assert [e.answer for e in own(model, tokenizer, 12)] == ["fine words", "aha, aha"]
    writes(monkeypatch, texts[1:4])
    assert len(own(model, tokenizer, 6)) == 3  # since it wrote nothing better
