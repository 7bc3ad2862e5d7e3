"""examples/minimal_bert.py reads, masks, trains and scores as glue.py and mlm.py do."""

import itertools
import json
import math

import pytest
import torch
from support import ROOT, make_wordpiece, results
from transformers import AutoModelForSequenceClassification, BatchEncoding

from bert_forgetting import glue, mlm
from bert_forgetting.common import corpus, demo, finetune
from data_prep import batch_at
from examples import minimal_bert

CAPTIONS = demo.captions()[:80]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """MRPC's folder and COCO's file in their official layouts, each over one batch long."""
    folder = tmp_path_factory.mktemp("minimal-bert")
    (folder / "MRPC").mkdir()
    for name, texts in {"train": CAPTIONS[:40], "dev": CAPTIONS[40:]}.items():
        lines = ["Quality\t#1 ID\t#2 ID\t#1 String\t#2 String"]
        for n, text in enumerate(texts):
            other = text if n % 3 else texts[n - 1]
            lines.append(f'{int(other == text)}\t{n}\t{n}\t"{text}\t{other}')
        (folder / f"MRPC/{name}.tsv").write_text("\n".join(lines) + "\n", encoding="utf-8-sig")
    captions = demo.captions()[:320]
    annotations = [{"image_id": n, "caption": f"{text} \n"} for n, text in enumerate(captions)]
    (folder / "coco.json").write_text(json.dumps({"annotations": annotations}), encoding="utf-8")
    return folder


def assert_reads_as_the_scripts(mrpc, coco):
    for path in (mrpc / "train.tsv", mrpc / "dev.tsv"):
        items = glue.read_items(path, glue.LAYOUTS["MRPC"])
        assert minimal_bert.read_pairs(path) == [(*item.pairs[0], item.label) for item in items]
    captions, read = minimal_bert.read_captions(coco), corpus.read_corpus([coco], 1, None, 0)
    assert [" ".join(text.split()) for text in captions] == read.texts(range(len(read.ends) - 1))


def test_it_reads_what_the_scripts_read(data):
    assert_reads_as_the_scripts(data / "MRPC", data / "coco.json")


def test_it_reads_the_official_files_as_the_scripts_do(shared):
    data = shared / "data"
    assert_reads_as_the_scripts(data / "glue/MRPC", data / "captions/captions_val2017.json")


def test_it_masks_at_berts_rates_and_spares_special_tokens():
    tokenizer, texts = make_wordpiece(), CAPTIONS * 30
    plain = tokenizer(texts, padding=True, return_special_tokens_mask=True, return_tensors="pt")
    ids, is_special = plain["input_ids"], plain["special_tokens_mask"].bool()
    torch.manual_seed(0)
    batch = minimal_bert.mask_captions(tokenizer, texts)
    is_chosen = batch["labels"] != -100
    shown = batch["input_ids"][is_chosen]
    assert not is_chosen[is_special].any()
    assert torch.equal(batch["labels"][is_chosen], ids[is_chosen])
    assert torch.equal(batch["input_ids"][~is_chosen], ids[~is_chosen])
    assert is_chosen[~is_special].float().mean() == pytest.approx(0.15, abs=0.01)
    assert (shown == tokenizer.mask_token_id).float().mean() == pytest.approx(0.8, abs=0.025)
    assert (shown == ids[is_chosen]).float().mean() == pytest.approx(0.1, abs=0.025)


def test_each_epoch_has_every_row_once_in_a_new_order():
    rows = list(range(40))
    batches = minimal_bert.shuffled_batches(rows, 2, 32)
    assert [len(batch) for batch in batches] == [32, 8, 32, 8]
    first, second = batches[0] + batches[1], batches[2] + batches[3]
    assert sorted(first) == sorted(second) == rows and first != second
    assert minimal_bert.shuffled_batches(rows, 2, 32) == batches


def use_the_scripts_random_numbers(monkeypatch, coco):
    """Give the example the batches and masks of the scripts. Its training is left as it is."""
    captions, steps_done = corpus.read_corpus([coco], 512, None, 0), itertools.count()

    def batches(rows, epochs, size):
        if isinstance(rows[0], str):
            steps = epochs * math.ceil(len(captions.train) / size)
            return [corpus.texts_at(captions, step, size, (0,)) for step in range(steps)]
        steps = epochs * math.ceil(len(rows) / size)
        return [batch_at(rows, step, size, (0,)) for step in range(steps)]

    def mask(tokenizer, texts):
        masked = corpus.masked(tokenizer, None, texts, (0, next(steps_done)))
        batch = tokenizer.pad({"input_ids": [x.ids for x in masked]}, return_tensors="pt")
        labels = torch.full_like(batch["input_ids"], -100)
        for row, tokens in zip(labels, masked, strict=True):
            row[tokens.positions] = torch.tensor(tokens.targets, dtype=torch.long)
        return BatchEncoding({**batch, "labels": labels})

    monkeypatch.setattr(minimal_bert, "shuffled_batches", batches)
    monkeypatch.setattr(minimal_bert, "mask_captions", mask)


def weights(encoder):
    """All but the keys' biases, whose true gradient is zero, so that Adam follows rounding."""
    return {name: w for name, w in encoder.state_dict().items() if "key.bias" not in name}


def test_it_ends_with_the_models_and_scores_of_the_scripts(
    tiny_bert, data, tmp_path, monkeypatch, capsys
):
    torch.manual_seed(0)
    head = AutoModelForSequenceClassification.from_pretrained(tiny_bert).classifier
    expected, found, accuracy = [], [], minimal_bert.accuracy

    class WithTheExamplesHead(finetune.Classifier):
        def __init__(self, *args):
            super().__init__(*args)
            self.output.load_state_dict(head.state_dict())
            expected.append(self)

    def recording_accuracy(model, *args):
        found.append(model)
        return accuracy(model, *args)

    monkeypatch.setattr(finetune, "Classifier", WithTheExamplesHead)
    monkeypatch.setattr(minimal_bert, "accuracy", recording_accuracy)
    monkeypatch.setattr(minimal_bert, "DEVICE", "cpu")
    coco, trained, scores = data / "coco.json", tmp_path / "mlm", []
    mlm.main(["--model", str(tiny_bert), "--captions", str(coco), "--out", str(trained)])
    for model, out in [(tiny_bert, tmp_path / "before"), (trained, tmp_path / "after")]:
        glue.main(["--model", str(model), "--data", str(data), "--epochs", "4", "--out", str(out)])
        scores.append(results(out)["scores"]["MRPC"]["accuracy"])

    use_the_scripts_random_numbers(monkeypatch, coco)
    minimal_bert.main(str(data / "MRPC"), str(coco), str(tiny_bert))

    line = "MRPC accuracy: {:.1f} before training on captions, {:.1f} after\n".format(*scores)
    assert capsys.readouterr().out.endswith(line)
    assert len(found) == len(expected) == 2
    for ours, theirs in zip(found, expected, strict=True):
        # A step moves a weight by about 2e-5, so this tolerance is a tenth of one step.
        torch.testing.assert_close(weights(ours.bert), weights(theirs.model), rtol=0, atol=2e-6)
        torch.testing.assert_close(ours.classifier.weight, theirs.output.weight, rtol=0, atol=2e-6)


def test_its_own_batches_and_masks_teach_the_captions(tiny_bert, data, monkeypatch, capsys):
    monkeypatch.setattr(minimal_bert, "CAPTION_EPOCHS", 26)  # step 51 prints a second loss
    monkeypatch.setattr(minimal_bert, "CAPTION_LR", 3e-3)
    minimal_bert.main(str(data / "MRPC"), str(data / "coco.json"), str(tiny_bert))
    lines = capsys.readouterr().out.splitlines()
    first, last = (float(line.split()[-1]) for line in lines if " of 52: " in line)
    assert last < first - 1 and lines[-1].startswith("MRPC accuracy: ")


def test_it_fits_in_150_lines():
    assert (ROOT / "examples/minimal_bert.py").read_bytes().count(b"\n") <= 150
