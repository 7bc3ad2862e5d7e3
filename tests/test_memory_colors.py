import pytest
from support import results, write_rows
from transformers import pipeline

from bert_forgetting import memory_colors
from bert_forgetting.common import probes
from data_prep import InputError


def test_answers_are_those_of_the_fill_mask_pipeline(tiny_bert, tmp_path):
    things = [("a", "dog"), ("", "snow"), ("the", "old tree"), ("a", "car")]
    fill = pipeline("fill-mask", str(tiny_bert), targets=probes.COLORS)
    best = [fill(f"{word} {item} ? [SEP] it is [MASK] .")[0]["token_str"] for word, item in things]
    best[0] = "red" if best[0] != "red" else "blue"  # one that the model gets wrong
    rows = [
        {"descriptor": w, "item": item, "label": c}
        for (w, item), c in zip(things, best, strict=True)
    ]
    write_rows(tmp_path / "memory_colors.jsonl", rows)
    (tmp_path / "templates.txt").write_text("[DESCRIPTOR] [ITEM]? [SEP] It is [MASK].\n")
    memory_colors.main(f"--model {tiny_bert} --data {tmp_path} --out {tmp_path}/run".split())
    assert results(tmp_path / "run")["mean"] == 75


def test_a_bad_colour_or_template_is_named(tmp_path):
    write_rows(tmp_path / "memory_colors.jsonl", [{"item": "sky", "label": "teal"}])
    with pytest.raises(InputError, match="line 1: 'teal' is no colour"):
        probes.read_questions(tmp_path)
    write_rows(tmp_path / "memory_colors.jsonl", [{"item": "sky", "label": "blue"}])
    (tmp_path / "templates.txt").write_text("[ITEM] is [MASK].\n[ITEM] is.")
    with pytest.raises(InputError, match=r"templates.txt, line 2"):
        probes.read_questions(tmp_path)


@pytest.mark.network
@pytest.mark.slow
def test_bert_base_gets_its_published_mean(shared, tmp_path):
    memory_colors.main(["--data", str(shared / "data/memory_colors"), "--out", str(tmp_path)])
    assert results(tmp_path)["mean"] == pytest.approx(25.2, abs=0.1)
