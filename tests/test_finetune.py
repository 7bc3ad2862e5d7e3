"""The heads, the cuts, the loop and the metrics that glue.py and superglue.py share."""

import json
from argparse import Namespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sklearn
from support import make_wordpiece, read_lines
from transformers import AutoModel, AutoModelForMultipleChoice, AutoModelForSequenceClassification

from bert_forgetting import glue
from bert_forgetting.common import encoder, finetune, metrics
from bert_forgetting.common.finetune import Item, Task
from data_prep import batch_at

PAIRS = [
    ("a dog", "the museum was sold"),
    ("a black cat on a beach", "a cow"),
    ("by law", "a bird"),
]


def classifier(folder, classes, spans=0):
    torch.manual_seed(0)
    base = encoder.load_model(
        Namespace(model=str(folder), revision=None, dtype="float32", device=None),
        with_vocabulary_head=False,
    )
    return finetune.Classifier(base, classes, spans).eval()


def encode(item, **limits):
    return finetune._encode(make_wordpiece(), Task("t", 2, [], **limits), item)


def stock_inputs(pairs):
    return make_wordpiece()(*map(list, zip(*pairs, strict=True)), padding=True, return_tensors="pt")


def test_the_multiple_choice_head_is_transformers_own(tiny_bert):
    ours, stock = classifier(tiny_bert, 1), AutoModelForMultipleChoice.from_pretrained(tiny_bert)
    stock.classifier = ours.output
    expected = stock(**{name: x[None] for name, x in stock_inputs(PAIRS).items()}).logits
    torch.testing.assert_close(ours([encode(Item(tuple(PAIRS), 0, 0))]), expected)


def test_the_span_head_reads_the_mean_of_each_span(tiny_bert):
    ours, seen = classifier(tiny_bert, 2, spans=2), []
    ours.output.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    spans = ((0, 2, 11), (1, 2, 5))  # "black cat" and "cow"
    ours(
        [
            encode(Item((PAIRS[0],), 0, 0, ((0, 0, 1), (1, 0, 3)))),
            encode(Item((PAIRS[1],), 0, 0, spans)),
        ]
    )
    stock = ours.model(**stock_inputs(PAIRS[1:2]))
    states = stock.last_hidden_state[0]
    torch.testing.assert_close(
        seen[0][1], torch.cat([stock.pooler_output[0], states[2:4].mean(0), states[9]])
    )


@pytest.mark.parametrize(
    ("task", "classes", "column"), [("RTE", 2, "label"), ("STS-B", 1, "score")]
)
def test_fine_tuning_is_a_plain_loop(tiny_bert, tmp_path, task, classes, column):
    rows = [(*PAIRS[n % 3], n % 2) for n in range(7)]
    (tmp_path / task).mkdir()
    for split in ("train", "dev"):
        lines = ["\t".join(map(str, row)) for row in [("sentence1", "sentence2", column), *rows]]
        (tmp_path / task / f"{split}.tsv").write_text("\n".join(lines))
    places = f"--model {tiny_bert} --data {tmp_path} --out {tmp_path}/run"
    glue.main([*places.split(), "--batch-size", "4", "--lr", "0.002", "--min-steps", "0"])
    stock = AutoModelForSequenceClassification.from_pretrained(tiny_bert, num_labels=classes)
    stock.classifier = classifier(tiny_bert, classes).output
    optimizer = torch.optim.AdamW(stock.parameters(), weight_decay=0)
    for step, line in zip(range(6), read_lines(tmp_path / "run" / task / "log.jsonl"), strict=True):
        batch = batch_at(rows, step, 4, (0,))
        labels = torch.tensor(
            [row[2] for row in batch], dtype=torch.long if classes > 1 else torch.float
        )
        loss = stock(**stock_inputs([row[:2] for row in batch]), labels=labels).loss
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-3)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(stock.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = 0.002 * (1 - step / 6)
        optimizer.step()
    logits = stock(**stock_inputs([row[:2] for row in rows])).logits
    expected = logits.argmax(-1) if classes > 1 else logits[:, 0]
    saved = json.loads((tmp_path / "run" / task / "results.json").read_text())["predictions"][task]
    assert saved == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_cut_takes_the_passage_and_spares_the_question_and_the_spans():
    def text(item, **limits):
        return make_wordpiece().decode(encode(item, **limits).ids)

    item = Item((("a dog on the grass", "the museum was sold in 1905"),), 0, 0)
    assert (
        text(item, max_tokens=11, passage=0)
        == "[CLS] a dog [SEP] the museum was sold in 1905 [SEP]"
    )
    assert text(item, max_tokens=11) == "[CLS] a dog on the [SEP] the museum was sold [SEP]"
    marked = Item((("a dog on the grass near a fence",),), 0, 0, ((0, 2, 5), (0, 26, 31)))
    assert text(marked, max_tokens=6) == "[CLS] a dog on fence [SEP]"
    assert encode(marked, max_tokens=6).spans == [[2], [4]]


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=2, max_size=30))
def test_metrics_equal_scikit_learn_and_scipy(rows):
    y, p = map(list, zip(*rows, strict=True))
    expected = {
        metrics.accuracy: sklearn.accuracy_score(y, p),
        metrics.f1: sklearn.f1_score(y, p, labels=[1], average="macro"),
        metrics.matthews: sklearn.matthews_corrcoef(y, p),
        metrics.pearson: stats.pearsonr(y, p)[0],
        metrics.spearman: stats.spearmanr(y, p)[0],
    }
    for metric, value in expected.items():  # SciPy gives NaN for a constant
        assert metric(y, p) == pytest.approx(100 * value if value == value else 0, abs=1e-9)


def test_overall_is_the_mean_of_task_means_without_diagnostics():
    assert finetune.overall({"a": {"x": 10, "y": 30}, "b": {"x": 60}, "AX-g": {"x": 0}}) == 40


def test_overall_gives_the_thesis_four_scores(shared):
    benchmarks = json.loads((shared / "expected/thesis.json").read_text())
    tables = [table for both in benchmarks.values() for table in both.values()]
    printed = [table.pop("overall") for table in tables]
    ours = [finetune.overall({task: dict(enumerate(v)) for task, v in t.items()}) for t in tables]
    assert len(ours) == 4 and ours == pytest.approx(printed, abs=0.05)


def test_a_model_that_pools_by_the_mean_is_classified_by_it(tiny_bert):
    model = classifier(tiny_bert, 2)
    model.model.config.classifier_pooling = "mean"
    stock, expected = AutoModel.from_pretrained(tiny_bert), []
    for pair in PAIRS:
        states = stock(**make_wordpiece()(*pair, return_tensors="pt")).last_hidden_state
        expected.append(model.output(model.pooler(states.mean(1)).tanh()))
    batch = [encode(Item((pair,), 0, 0)) for pair in PAIRS]
    torch.testing.assert_close(model(batch), torch.cat(expected))
