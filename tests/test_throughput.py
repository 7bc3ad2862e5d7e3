"""The benchmark's bookkeeping. No test asserts a speed."""

import json
import math

import pytest

from analysis import throughput
from bert_forgetting import demo
from data_prep import InputError


def test_ratios_follow_from_the_recorded_times(flags, tmp_path):
    command = [
        *flags,
        "--tasks",
        "copy",
        "count",
        "--steps",
        "2",
        "--stock-rows",
        "2",
        "--out",
        str(tmp_path),
    ]
    throughput.main(command)
    report = json.loads((tmp_path / "throughput.json").read_text())
    ratios = [
        sum(row["stock_seconds"]) / sum(row["seconds"]) for row in report["training"].values()
    ]
    assert report["geometric_mean"] == pytest.approx(math.sqrt(ratios[0] * ratios[1]))
    with pytest.raises(InputError, match="exists"):
        throughput.main(command)


def test_a_fast_path_with_another_loss_gets_no_figure(flags, monkeypatch):
    real = throughput.causal_lm.answer_loss
    monkeypatch.setattr(throughput.causal_lm, "answer_loss", lambda *args: 1.01 * real(*args))
    with pytest.raises(RuntimeError, match="losses differ"):
        throughput.main(flags)


def test_the_masked_step_has_stocks_loss(tiny_bert, tmp_path):
    (tmp_path / "captions.txt").write_text("\n".join(demo.captions()))
    files = ["--captions", str(tmp_path / "captions.txt"), "--out", str(tmp_path)]
    throughput.main(["--model", str(tiny_bert), *files])  # it stops where the losses differ
    assert (
        len(
            json.loads((tmp_path / "throughput.json").read_text())["training"]["captions"][
                "seconds"
            ]
        )
        == 3
    )
