import json
import shutil
from statistics import fmean

import pytest
import torch
from matplotlib.image import imread
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from support import (
    GRADED,
    file_bytes,
    make_model,
    results,
    script,
    stock_loss,
    tokenized_tasks,
    toy_rows,
    write_rows,
)
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

import eval
from analysis import connectivity
from analysis.common import runs
from data_prep import InputError, answer_count
from ilora_core.model.learners import Predictor


def analyse(out, *argv):
    connectivity.main([*map(str, argv), "--out", str(out)])
    return json.loads((out / "connectivity.json").read_text())


def dense(model_folder, adapter):
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    return PeftModel.from_pretrained(base, adapter).merge_and_unload()


@pytest.mark.parametrize(
    ("name", "extra", "space"),
    [
        ("ilora", ("--epochs", 3), "factor"),
        ("seq", (), "product"),
        pytest.param("l2p", (), "factor", marks=pytest.mark.slow),
        pytest.param("ilora", ("--lora-rank", 0, "--lr", 0.002), "product", marks=pytest.mark.slow),
    ],
)
@pytest.mark.usefixtures("pictures")
def test_a_path_ends_in_the_runs_own_rows(trained, name, extra, space, tmp_path):
    run = trained(name, *GRADED, *extra)
    before, R = file_bytes(run), results(run)["R"]
    paths = analyse(tmp_path, run, "--points", 2, "--space", space)["runs"][0]["paths"]
    assert len(paths) == 2 and R[1] != R[2]
    for t, path in enumerate(paths, 1):
        assert path["scores"] == [R[t - 1][: t + 1], R[t][: t + 1]]
        assert path["acc_pre"][0] == fmean(R[t - 1][:t]) and path["acc_cur"][1] == R[t][t]
        assert path["acc_all"][1] == pytest.approx(results(run)["acc"][t])
    assert imread(tmp_path / "connectivity.png").std() > 0.03 and file_bytes(run) == before
    assert sorted(p.name for p in tmp_path.iterdir()) == ["connectivity.json", "connectivity.png"]


@pytest.mark.parametrize("extra", [(), ("--lora-rank", 0, "--lr", 0.002)])
def test_an_encoder_decoders_path_ends_in_its_own_losses(trained, flags, extra, tmp_path):
    model = make_model("t5", tmp_path / "t5")
    run = trained("seq", *GRADED[:3], "--model", model, *extra)
    (path,) = analyse(tmp_path, run, "--points", 2, "--space", "product")["runs"][0]["paths"]
    examples = tokenized_tasks(*flags, "--model", model)[0].test
    for losses, end in zip(path["losses"], sorted(run.glob("adapters/*")), strict=True):
        stock, total = AutoModelForSeq2SeqLM.from_pretrained(end), 0
        for e in examples:
            loss = stock(torch.tensor([e.prompt_ids]), labels=torch.tensor([e.answer_ids])).loss
            total += loss.item() * len(e.answer_ids)
        assert losses[0] == pytest.approx(total / answer_count(examples), rel=1e-4)


@pytest.mark.parametrize("space", ["factor", "product"])
def test_the_loss_between_the_ends_is_that_of_dense_weights(
    trained, flags, tiny_model, space, tmp_path
):
    run = trained("seq", *GRADED)
    ends = [run / "adapters/1-copy", run / "adapters/2-count"]
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    old, new = (load_file(end / "adapter_model.safetensors") for end in ends)
    for key in (key for key in old if "lora_A" in key):
        (A0, B0), (A1, B1) = ((w[key], w[key.replace("lora_A", "lora_B")]) for w in (old, new))
        factor = (B0 * 2 / 3 + B1 / 3) @ (A0 * 2 / 3 + A1 / 3)
        update = factor if space == "factor" else B0 @ A0 * 2 / 3 + B1 @ A1 / 3
        name = key.removeprefix("base_model.model.").replace(".lora_A", "")
        model.get_parameter(name).data += 16 / 2 * update
    expected = [
        sum(stock_loss(model, e).item() for e in task.test) / answer_count(task.test)
        for task in tokenized_tasks(*flags)[:2]
    ]
    path = analyse(tmp_path, run, "--points", 4, "--space", space)["runs"][0]["paths"][0]
    assert path["losses"][1] == pytest.approx(expected, rel=2e-6)


@pytest.mark.parametrize("options", [{}, {"use_rslora": True, "rank_pattern": {"v_proj": 3}}])
def test_a_saved_product_is_the_mix_of_the_merged_models(tiny_model, options, tmp_path):
    for name in "ab":
        config = LoraConfig(r=2, init_lora_weights=False, **options)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), config)
        model.save_pretrained(tmp_path / name)
    mixed = connectivity.interpolate(
        *(runs.read_weights(tmp_path / n) for n in "ab"), 0.3, "product"
    )
    connectivity.save_point(tmp_path / "a", mixed, "product", tmp_path / "c")
    a, b, c = (dense(tiny_model, tmp_path / name).state_dict() for name in "abc")
    torch.testing.assert_close(c, {name: 0.7 * a[name] + 0.3 * b[name] for name in a})


def test_the_barrier_is_the_rise_above_the_line():
    assert connectivity.barrier([0, 0.5, 1], [1, 5, 3]) == 3
    assert connectivity.barrier([0, 0.5, 1], [1, 0, 3]) == 0


def test_the_best_point_is_chosen_on_the_eval_files_and_saved(flags, toy_data, tmp_path, capsys):
    data, run = shutil.copytree(toy_data, tmp_path / "data"), tmp_path / "run"
    for task in ("copy", "count"):
        write_rows(data / task / "eval.jsonl", toy_rows(task, 27)[21:])
    script("seq").main([*flags, "--data", str(data), *GRADED[:3], "--out", str(run)])
    (path,) = analyse(tmp_path / "out", run, "--points", 5, "--save-best")["runs"][0]["paths"]
    best = path["lambda"].index(path["best_lambda"])
    assert fmean(path["validation_scores"][best]) == max(map(fmean, path["validation_scores"]))
    shutil.copytree(tmp_path / "out" / path["saved"], run / "adapters/3-best")
    capsys.readouterr()
    eval.main(["run", str(run), "--split", "eval"])
    scores = list(json.loads(capsys.readouterr().out)["scores"].values())
    assert scores == path["validation_scores"][best] != path["scores"][best]


def test_it_resumes_and_overwrites_nothing(trained, tmp_path, monkeypatch):
    run, mean_loss, calls = trained("seq", *GRADED), Predictor.loss, []

    def counted(*args):
        calls.append(None)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return mean_loss(*args)

    monkeypatch.setattr(Predictor, "loss", counted)
    with pytest.raises(KeyboardInterrupt):
        analyse(tmp_path, run, "--points", 2)
    resumed = analyse(tmp_path, run, "--points", 2)
    assert analyse(tmp_path, run, "--points", 2) == resumed
    assert len(calls) == 2 * (2 + 3) + 1  # only the call that was cut off came twice
    with pytest.raises(InputError, match="holds connectivity files of other runs or flags"):
        analyse(tmp_path, run, "--points", 3)
    assert analyse(tmp_path / "whole", run, "--points", 2) == resumed


@pytest.mark.parametrize(
    ("name", "message"),
    [(name, "grows with each task") for name in ("progressive_prompts", "olora", "routed_lora")]
    + [("mtl", "no two learners")],
)
def test_a_learner_with_no_path_is_refused(trained, name, message, tmp_path):
    with pytest.raises(InputError, match=message):
        analyse(tmp_path, trained(name, *GRADED))
    assert not list(tmp_path.iterdir())


def test_another_model_is_refused(trained, tiny_bert, tmp_path):
    run = trained("seq", *GRADED)
    with pytest.raises(InputError, match="is not the base model"):
        analyse(tmp_path / "out", run, "--model", tiny_bert)
