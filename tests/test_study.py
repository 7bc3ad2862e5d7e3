import json
from statistics import fmean

import pytest
from matplotlib.image import imread
from support import file_bytes, read_lines, results, write_rows

from bert_forgetting import study
from bert_forgetting.common import demo, encoder
from data_prep import InputError


@pytest.mark.usefixtures("pictures")
@pytest.mark.slow
def test_the_table_is_the_stages_results_and_grows_without_repeating_one(
    mlm_flags, tmp_path, capsys
):
    command = [*mlm_flags, "--max-train", "8", "--max-test", "20", "--out", str(tmp_path)]
    study.main([*command, "--tasks", "SST-2"])
    finished = file_bytes(tmp_path, "*/seed-0/**/log.jsonl")
    study.main([*command, "--tasks", "SST-2", "CoLA", "--methods", "adapters", "--seeds", "0", "1"])
    assert len(finished) == 3 and finished.items() <= file_bytes(tmp_path).items()  # times and all

    table, text = results(tmp_path)["table"], (tmp_path / "results.md").read_text(encoding="utf-8")
    assert list(table["GLUE overall"]) == ["base", "mlm", "mlm_adapters"]
    for model, values in table["GLUE overall"].items():
        assert values == [results(tmp_path / f"{model}/seed-{s}/glue")["overall"] for s in (0, 1)]
    training = results(tmp_path / "mlm/seed-1/train")
    assert table["caption loss"]["base"][1] == training["before"]["captions_loss"]
    assert table["general-text loss"]["mlm"][1] == training["after"]["general_loss"]
    assert f"{fmean(table['caption loss']['mlm']):.3f} ±" in text
    assert "generated text and tasks" in text and text in capsys.readouterr().out
    overall = table["GLUE overall"]
    gap, _ = results(tmp_path)["task_changes"]["mlm_adapters − mlm"]["GLUE overall"]
    assert gap == pytest.approx(fmean(overall["mlm_adapters"]) - fmean(overall["mlm"]))
    assert imread(tmp_path / "results.png").std() > 0.05
    with pytest.raises(InputError, match="--max-train is 8 there"):
        study.main([*command, "--max-train", "9"])


def test_a_seed_that_is_added_to_a_stored_study_gets_that_studys_rate(mlm_flags, tmp_path):
    command = [*mlm_flags[:-2], "--captions", str(tmp_path / "captions.txt")]
    command += ["--out", str(run := tmp_path / "run")]
    (tmp_path / "captions.txt").write_text("\n".join(demo.captions()[:200]), "utf-8")
    study.main(command)
    config = json.loads((run / "config.json").read_bytes())
    assert read_lines(run / "mlm/seed-0/train/log.jsonl")[0]["lr"] == 2e-5

    del config["default_lr"]  # as it was stored when the default was 5e-5
    (run / "config.json").write_text(json.dumps(config), "utf-8")
    study.main([*command, "--seeds", "1"])
    assert read_lines(run / "mlm/seed-1/train/log.jsonl")[0]["lr"] == 5e-5


def test_fine_tuning_takes_the_fewest_steps_that_were_asked_for(mlm_flags, tmp_path):
    glue = study._write_files(tmp_path / "glue", demo.glue_files())
    flags = ["--glue", glue, "--tasks", "SST-2", "--max-train", "8", "--max-test", "8"]
    study.main([*mlm_flags, *flags, "--min-steps", "5", "--out", str(tmp_path / "run")])
    assert (tmp_path / "run/mlm/seed-0/glue/SST-2/log.jsonl").read_bytes().count(b"\n") == 5


@pytest.mark.usefixtures("pictures")
def test_the_demo_scores_probes_as_it_trains_and_pairs_them_with_the_base(
    mlm_flags, tmp_path, capsys
):
    texts = demo.captions()
    pairs = [{"sentence_good": texts[n], "sentence_bad": texts[n + 9]} for n in range(9)]
    write_rows(tmp_path / "blimp/order.jsonl", pairs)
    write_rows(tmp_path / "lama/relations.jsonl", [{"relation": "P", "template": "a [X] [Y]"}])
    write_rows(tmp_path / "lama/P.jsonl", [{"sub_label": t, "obj_label": "a"} for t in texts[:9]])
    out = tmp_path / "run"
    probes = f"--blimp {tmp_path}/blimp --lama {tmp_path}/lama --eval-every 3 --out {out}"
    study.main([*mlm_flags, *probes.split(), "--max-probe", "90"])  # all nine pairs

    summary = results(out)
    table = summary["table"]
    assert list(table) == ["caption loss", "general-text loss", "LAMA", "BLiMP"]
    assert "mlm_averaging" in summary["curves"] and len(summary["ranking"]) == len(
        summary["curves"]
    )
    curve, log = summary["curves"]["mlm"], read_lines(out / "mlm/seed-0/train/log.jsonl")
    assert [point["step"] for point in curve] == [0, 3, 4]
    for name, title in {"general_loss": "general-text loss", "blimp": "BLiMP"}.items():
        start, end = table[title]["base"][0], table[title]["mlm"][0]  # of the saved model
        assert [point[name] for point in curve] == pytest.approx([start, log[2][name], end])
        assert summary["changes"]["mlm"][name][0] == pytest.approx(end - start)
    assert "What to look at" in capsys.readouterr().out
    assert all(imread(out / name).std() > 0.05 for name in ("curves.png", "tradeoff.png"))


def test_pairs_are_sampled_apart_from_facts_which_cost_less(mlm_flags, tmp_path):
    texts = demo.captions()
    pairs = [{"sentence_good": texts[n], "sentence_bad": texts[n + 20]} for n in range(20)]
    write_rows(tmp_path / "blimp/order.jsonl", pairs)
    write_rows(tmp_path / "lama/relations.jsonl", [{"relation": "P", "template": "a [X] [Y]"}])
    write_rows(tmp_path / "lama/P.jsonl", [{"sub_label": t, "obj_label": "a"} for t in texts[:20]])
    probes = f"--blimp {tmp_path}/blimp --lama {tmp_path}/lama --methods mlm --out {tmp_path}/run"
    study.main([*mlm_flags, *f"{probes} --max-probe 11 --max-test 15 --max-pairs 4".split()])

    folder = tmp_path / "run/mlm/seed-0"
    during = json.loads((folder / "train/scores/0.json").read_bytes())
    for probe, counts in {"lama": (11, 15), "blimp": (2, 4)}.items():
        end = json.loads((folder / probe / "items.json").read_bytes())
        assert (len(during[probe]["values"]), len(end["values"])) == counts


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--glue nowhere", "--glue nowhere has no task folder"),
        ("--captions a.txt --methods ewc", "needs general text"),
        ("--tasks COPA", "--tasks COPA: pass --glue or --superglue"),
        ("--memory-colors nowhere", "cannot read nowhere"),
        ("--blimp nowhere", "nowhere has no .jsonl file"),
        ("--lama nowhere", "nowhere has no relations.jsonl"),
        ("--methods magic", "invalid choice"),
    ],
)
def test_bad_input_is_named_before_any_stage(mlm_flags, extra, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(encoder, "load_model")
    with pytest.raises(InputError, match=message):
        study.main([*mlm_flags, *extra.split()])
    assert not file_bytes(tmp_path)
