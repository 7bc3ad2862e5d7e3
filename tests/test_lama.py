import json

import pytest
from support import file_bytes, make_wordpiece, results, write_rows
from transformers import AutoTokenizer, pipeline

from bert_forgetting import lama
from bert_forgetting.common import demo, probes
from data_prep import InputError

WORDS = ["Dog", "cat", "horse", "museum", "railway", "snow"]
RELATIONS = [
    {"relation": "P1", "template": "[X] was sold in [Y] .", "type": "N-1"},
    {"relation": "P2", "template": "[Y] is near [X]", "type": "1-1"},
    {"relation": "P3", "template": "[X] has no facts [Y]", "type": "1-1"},
]


def facts(*pairs):
    return [{"sub_label": subject, "obj_label": answer} for subject, answer in pairs]


def test_answers_are_the_fill_mask_pipelines_among_the_common_words(tiny_bert, tmp_path, capsys):
    fill = pipeline("fill-mask", str(tiny_bert), targets=[word.lower() for word in WORDS])
    first = [
        (x, fill(f"{x} was sold in [MASK] .")) for x in ("a cow", "the old bird", "war", "law")
    ]
    right = [(x, best[0]["token_str"].title()) for x, best in first[:3]]
    wrong = [("law", first[3][1][1]["token_str"])]
    unanswerable = [("a", "two words"), ("a", "grass")]
    write_rows(tmp_path / "TREx/P1.jsonl", facts(*right, *wrong, *unanswerable))
    write_rows(tmp_path / "TREx/P2.jsonl", facts(("a", fill("[MASK] is near a")[0]["token_str"])))
    write_rows(tmp_path / "relations.jsonl", RELATIONS)
    (tmp_path / "common_vocab_cased.txt").write_text("\n".join([*WORDS, "dog", "zebra"]))
    command = f"--model {tiny_bert} --data {tmp_path}".split()
    lama.main([*command, "--out", str(tmp_path / "all")])
    scores = results(tmp_path / "all")
    assert scores["relations"] == {"P1": 75, "P2": 100} and scores["mean"] == pytest.approx(87.5)
    assert scores["categories"] == {"1-1": 100, "N-1": 75} and scores["candidates"] == 6
    assert "left out 2 facts" in capsys.readouterr().err
    lama.main([*command, "--max-test", "2", "--out", str(tmp_path / "few")])
    assert results(tmp_path / "few")["facts"] == 3


def test_own_answers_are_ranked_among_those_of_the_whole_relation(tiny_bert, tmp_path):
    fill = pipeline("fill-mask", str(tiny_bert), targets=[word.lower() for word in WORDS])
    ranked = [x["token_str"] for x in fill("a cow was sold in [MASK] .", top_k=6)]
    write_rows(tmp_path / "P1.jsonl", facts(*[("a cow", word) for word in ranked[2:]]))
    write_rows(tmp_path / "P2.jsonl", facts(("a", ranked[0]), ("a", ranked[1])))
    write_rows(tmp_path / "relations.jsonl", RELATIONS)
    (tmp_path / "common_vocab_cased.txt").write_text("\n".join(WORDS))
    command = f"--model {tiny_bert} --data {tmp_path}".split()
    lama.main([*command, "--out", str(tmp_path / "all")])
    lama.main([*command, "--own-answers", "--out", str(tmp_path / "own")])
    assert results(tmp_path / "all")["relations"]["P1"] == 0
    assert results(tmp_path / "own")["relations"] == {"P1": 25, "P2": 50}
    scores = set()
    for seed in range(6):  # a lone sampled fact must still have its rivals
        sample = f"--own-answers --max-test 1 --data-seed {seed} --out {tmp_path}/{seed}"
        lama.main([*command, *sample.split()])
        scores.add(results(tmp_path / str(seed))["relations"]["P1"])
    assert 0 in scores


@pytest.mark.parametrize("stored_format", [1, 2])
def test_a_run_from_before_own_answers_opens_as_one_without(tiny_bert, tmp_path, stored_format):
    write_rows(tmp_path / "relations.jsonl", RELATIONS[:1])
    write_rows(tmp_path / "P1.jsonl", facts(("a cow", "dog")))
    out = tmp_path / "run"
    command = f"--model {tiny_bert} --data {tmp_path} --out {out}".split()
    lama.main(command)
    config = json.loads((out / "config.json").read_bytes()) | {"format": stored_format}
    del config["own_answers"]
    (out / "config.json").write_text(json.dumps(config))
    stored = file_bytes(out)
    lama.main(command)
    assert file_bytes(out) == stored
    with pytest.raises(InputError, match="--own-answers is False there"):
        lama.main([*command, "--own-answers"])


def test_a_mask_in_a_subject_stays_text(tmp_path):
    write_rows(tmp_path / "relations.jsonl", RELATIONS[:1])
    write_rows(tmp_path / "P1.jsonl", facts(("[MASK] [Y]", "dog")))
    (fact,) = probes.read_lama(tmp_path, make_wordpiece())[0][0].rows
    assert [i for i, token in enumerate(fact.ids) if token == 4] == [len(fact.ids) - 3]
    assert fact.positions == [len(fact.ids) - 3]


def test_bad_data_is_named(tmp_path):
    with pytest.raises(InputError, match="has no relations.jsonl"):
        probes.read_lama(tmp_path, make_wordpiece())
    write_rows(tmp_path / "relations.jsonl", RELATIONS)
    with pytest.raises(InputError, match="has no fact"):
        probes.read_lama(tmp_path, make_wordpiece())
    write_rows(tmp_path / "relations.jsonl", [{"relation": "P1", "template": "[X] is"}])
    with pytest.raises(InputError, match=r"relations.jsonl, line 1: put \[X\] and one \[Y\]"):
        probes.read_lama(tmp_path, make_wordpiece())


@pytest.mark.network
def test_bert_base_has_a_token_for_each_of_the_demos_facts(tmp_path):
    for name, text in demo.fact_files().items():
        (tmp_path / name).write_text(text)
    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    capitals, languages = probes.read_lama(tmp_path, tokenizer)[0]
    assert len(capitals.rows) == len(languages.rows) == 32
    assert tokenizer.decode(capitals.rows[0].ids).startswith(
        "[CLS] the capital of france is [MASK]"
    )
