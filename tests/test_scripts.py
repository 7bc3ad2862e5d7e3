"""What every script promises: the run folder, resuming, refusals and bad input."""

import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import torch
from matplotlib.image import imread
from peft import PeftModel
from support import (
    GRADED,
    MLM_SCRIPTS,
    SCRIPTS,
    TRAINING_SCRIPTS,
    file_bytes,
    make_model,
    make_tokenizer,
    predictions,
    read_lines,
    results,
    script,
    script_path,
    slow_except,
    state,
    stock_text,
    tokenized_tasks,
    toy_rows,
    write_rows,
)
from transformers import AutoModelForCausalLM

import causal_lm
import eval
from data_prep import InputError

TWO_TASKS = ("--tasks", "copy", "count")


@pytest.fixture
def quick_run(flags, tmp_path):
    """For a run that one test alone reads: it scores next to nothing."""

    def run(name, *extra):
        own = [*extra, "--skip-untrained", "--max-test", 1, "--out", tmp_path]
        script(name).main([*flags, *map(str, own)])
        return tmp_path

    return run


def steps(folder):
    return [line | {"seconds": 0} for line in read_lines(folder / "log.jsonl")]


@pytest.mark.parametrize("name", TRAINING_SCRIPTS)
def test_the_run_folder_is_format_3(trained, name):
    run = trained(name, *GRADED)
    files = "adapters checkpoint.pt config.json data heatmap.png log.jsonl loss.png predictions"
    files += " results.json samples" if name == "self_replay" else " results.json"
    assert " ".join(sorted(path.name for path in run.iterdir())) == files
    config, scores = json.loads((run / "config.json").read_text()), results(run)
    assert (config["format"], config["batch_size"], scores["method"]) == (3, 5, name)
    assert "torch" in config["versions"] and "count/train" in config["digests"]
    for k, row in enumerate([scores["zero_shot"], *scores["R"]]):
        saved = [predictions(run)[f"{k}-{task}.jsonl"] for task in scores["tasks"]]
        assert row == [fmean(line["score"] for line in lines) for lines in saved]
        assert list(saved[0][0]) == ["prompt", "answer", "prediction", "score"]
    assert scores["acc"][-1] == pytest.approx(fmean(scores["R"][-1]))
    assert len(scores["acc"]) == len(scores["bwt"]) == len(scores["fwt"]) == len(scores["R"])
    assert all(line.keys() >= {"task", "step", "loss", "lr", "tokens"} for line in steps(run))


@pytest.mark.parametrize("name", ["ilora", "mtl"])
def test_a_run_draws_its_scores_and_its_losses(quick_run, name, pictures):
    run = quick_run(name, "--eval-every", 2)
    assert all(imread(run / file).std() > 0.05 for file in ("heatmap.png", "loss.png"))


@pytest.mark.parametrize(("name", "soft_tokens"), [("l2p", 15), ("progressive_prompts", 20)])
def test_the_logged_tokens_count_soft_prompts(trained, name, soft_tokens):
    own, plain = (steps(trained(method, *GRADED))[0]["tokens"] for method in (name, "seq"))
    assert own == plain + 5 * soft_tokens  # both start on the same five examples


@pytest.mark.parametrize("name", ["ilora", "seq"])
def test_peft_loads_each_adapter_to_the_recorded_predictions(trained, flags, tiny_model, name):
    run, tasks, tokenizer = trained(name, *GRADED), tokenized_tasks(*flags), make_tokenizer()
    for k, task in enumerate(tasks, 1):
        base = AutoModelForCausalLM.from_pretrained(tiny_model)
        model = PeftModel.from_pretrained(base, run / f"adapters/{k}-{task.name}")
        texts = [stock_text(model, tokenizer, e.prompt_ids, 6) for e in task.test]
        assert texts == [row["prediction"] for row in predictions(run)[f"{k}-{task.name}.jsonl"]]
        assert texts != [row["prediction"] for row in predictions(run)[f"0-{task.name}.jsonl"]]


@pytest.mark.parametrize("name", SCRIPTS)
def test_eval_run_gives_the_last_row_again_and_writes_nothing(trained, name, capsys):
    run = trained(name, *GRADED)
    before, _ = file_bytes(run), capsys.readouterr()
    eval.main(["run", str(run)])
    assert list(json.loads(capsys.readouterr().out)["scores"].values()) == results(run)["R"][-1]
    assert max(results(run)["R"][-1]) > 0 and file_bytes(run) == before


@pytest.mark.parametrize(
    ("name", "flag"),
    [("ewc", "--ewc-weight"), ("gpm", "--energy"), ("lwf", "--kl-weight"), ("er", "--replay-share")]
    + [(name, "--memory-fraction") for name in ("er", "gem", "agem", "gpm", "derpp")],
)
def test_with_no_penalty_or_memory_a_method_is_seq_bit_for_bit(trained, quick_run, name, flag):
    ours, seq = quick_run(name, flag, 0), trained("seq", *GRADED)
    assert file_bytes(ours, "adapters/**/*") == file_bytes(seq, "adapters/**/*")


PROMPT_METHODS = ("l2p", "progressive_prompts")


@pytest.mark.parametrize("name", PROMPT_METHODS)
def test_a_prompt_method_learns_and_changes_what_the_frozen_model_says(trained, name):
    learned, unmoved = trained(name, *GRADED), trained(name, *GRADED, "--lr", 0)
    assert (state(learned)["theta"] - state(unmoved)["theta"]).abs().max() > 0.01
    assert steps(learned)[-1]["loss"] < steps(unmoved)[-1]["loss"]
    assert predictions(learned)["3-reverse.jsonl"] != predictions(unmoved)["3-reverse.jsonl"]


@pytest.mark.parametrize("name", sorted({*TRAINING_SCRIPTS} - {"seq", *PROMPT_METHODS}))
def test_with_its_defaults_a_method_differs_from_seq(trained, name):
    # Distillation pulls only once the predictions have moved, which four slow steps hardly do.
    extra = ("--lr", 0.02) if name in ("lwf", "self_replay") else GRADED
    ours, seq = (state(trained(method, *extra))["theta"] for method in (name, "seq"))
    assert (ours - seq).abs().max() > 1e-4


@pytest.mark.parametrize("name", ["gem", "agem", "derpp", "surprise_replay"])
def test_a_replay_method_with_nothing_to_replay_says_so(flags, name, tmp_path, capsys, monkeypatch):
    def said(*extra):
        with pytest.raises(AttributeError, match="load_base_model"):  # before the slow work
            script(name).main([*flags, *extra, "--out", str(tmp_path)])
        return capsys.readouterr().err

    monkeypatch.delattr(causal_lm, "load_base_model")
    assert "ilora.py" in said("--tasks", "copy")
    assert "ilora.py" in said("--memory-fraction", "0")
    assert "ilora.py" not in said()


@pytest.mark.parametrize("name", ["olora", "inflora"])
def test_several_pairs_on_an_embedding_are_refused(quick_run, name, tmp_path):
    with pytest.raises(InputError, match="embed_tokens is no linear layer"):
        quick_run(name, "--lora-targets", "q_proj", "embed_tokens")
    assert not file_bytes(tmp_path)


@pytest.mark.parametrize("name", ["olora", "inflora", "routed_lora"])
def test_a_method_with_a_new_lora_for_each_task_refuses_an_init_adapter(name, tmp_path):
    with pytest.raises(InputError, match="leave out --lora-rank 0 and --init-adapter"):
        script(name).main(["--init-adapter", str(tmp_path), "--out", str(tmp_path / "run")])


def test_eval_run_takes_other_data(trained, toy_data, tmp_path, capsys):
    run = trained("seq", *GRADED)
    shutil.copytree(toy_data / "reverse", tmp_path / "renamed")
    capsys.readouterr()
    eval.main(["run", str(run), "--data", str(tmp_path), "--tasks", "renamed:edit"])
    assert json.loads(capsys.readouterr().out)["scores"] == {"renamed": results(run)["R"][-1][2]}


class Killed(BaseException):
    pass


def test_a_run_cut_off_before_every_rename_ends_with_the_same_bits(
    trained, flags, tmp_path, monkeypatch
):
    """The disk changes only by renames and log lines, so these are all the moments that differ."""
    whole, rename, allowed, deaths = trained("ilora"), Path.replace, 0, 0

    def rename_or_die(partial, target):
        nonlocal allowed
        if target.name != "config.json" and (allowed := allowed - 1) < 0:
            raise Killed
        return rename(partial, target)

    monkeypatch.setattr(Path, "replace", rename_or_die)
    while not (tmp_path / "results.json").exists():
        assert deaths < 99, "the run makes no progress"
        # Both pictures are drawn again on each try, before results.json.
        allowed = 3 if (tmp_path / "heatmap.png").exists() else min(deaths, 1)
        try:
            script("ilora").main([*flags, "--checkpoint-every", "3", "--out", str(tmp_path)])
        except Killed:
            deaths += 1
    assert deaths >= len(predictions(whole))
    for pattern in ("adapters/**/*", "predictions/*", "results.json"):
        assert file_bytes(tmp_path, pattern) == file_bytes(whole, pattern)
    assert steps(tmp_path) == steps(whole)
    assert not list(tmp_path.rglob("*.partial"))


def test_a_finished_run_prints_its_result_without_a_model(trained, capsys, monkeypatch):
    run = trained("ilora", *GRADED)
    before, _ = file_bytes(run), capsys.readouterr()
    monkeypatch.delattr(causal_lm, "load_base_model")
    script("ilora").main(["--out", str(run)])  # every flag left out takes its stored value
    printed = capsys.readouterr().out
    assert f"Acc {results(run)['acc'][-1]:.1f}   BWT {results(run)['bwt'][-1]:.1f}" in printed
    assert "after reverse" in printed and str(run) in printed and file_bytes(run) == before


def test_another_run_is_refused_by_what_differs(trained, flags, toy_data, tmp_path):
    run, edited = trained("ilora"), shutil.copytree(toy_data, tmp_path / "edited")
    write_rows(edited / "count/train.jsonl", toy_rows("count", 15))
    shutil.copytree(toy_data / "copy", tmp_path / "other/new")
    before = file_bytes(run)
    for name, extra, message in [
        ("er", [], "its script is ilora, not er"),
        ("ilora", ["--beta", "0.5", "--seed", "1"], "--beta is 0.9 there, not 0.5; --seed is 0"),
        ("ilora", ["--tasks", "count", "copy", "reverse"], "--tasks is"),
        ("ilora", ["--data", tmp_path / "other"], "the content of .*other/new differs"),
        ("ilora", ["--data", tmp_path / "other", "--tasks", "copy"], "--data lacks its task copy"),
        ("ilora", ["--data", toy_data / "copy"], "--data lacks its task count"),
        ("ilora", ["--data", edited], "the content of .*edited/count differs"),
        ("ilora", ["--model", make_model("gpt2", tmp_path / "gpt2")], "--model .*gpt2 is not"),
    ]:
        with pytest.raises(InputError, match=message):
            script(name).main([*flags, *map(str, extra), "--out", str(run)])
    assert file_bytes(run) == before


def test_paths_and_budgets_may_change_on_a_resume(trained, tiny_model, toy_data, tmp_path):
    run = shutil.copytree(trained("seq"), tmp_path / "moved")
    for path in [run / "results.json", *run.glob("predictions/3-*")]:
        path.unlink()
    model, data = (str(shutil.copytree(p, tmp_path / p.name)) for p in (tiny_model, toy_data))
    script("seq").main(
        ["--out", str(run), "--model", model, "--data", data, "--micro-batch-tokens", "9"]
    )
    assert predictions(run) == predictions(trained("seq"))


def test_a_folder_of_other_files_is_left_alone(flags, tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(InputError, match="holds files but no run"):
        script("seq").main([*flags, "--out", str(tmp_path)])
    assert file_bytes(tmp_path) == {"results.json": b"mine"}


def test_a_damaged_checkpoint_is_named_and_kept(trained, tmp_path):
    run = shutil.copytree(trained("seq"), tmp_path / "run")
    (run / "results.json").unlink()
    (run / "checkpoint.pt").write_bytes((run / "checkpoint.pt").read_bytes()[:999])
    with pytest.raises(InputError, match="checkpoint.pt is damaged"):
        script("seq").main(["--out", str(run)])
    assert (run / "checkpoint.pt").stat().st_size == 999


def test_without_out_each_command_has_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = [[], ["--checkpoint-every", "7"], ["--seed", "1"], ["--data", "some/trace"]]
    plain, free, seeded, other = (script("ilora").parse_flags(c).out for c in commands)
    assert plain == free == "runs/ilora" != seeded and other == "runs/ilora-trace"


def test_a_diverging_run_stops_and_keeps_a_good_checkpoint(flags, tmp_path):
    with pytest.raises(InputError, match="finite.*lower --lr"):
        script("seq").main(
            [*flags, "--lr", "1e18", "--checkpoint-every", "1", "--out", str(tmp_path)]
        )
    assert state(tmp_path)["theta"].isfinite().all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", slow_except(TRAINING_SCRIPTS, "ilora", "ewc", "gem"))
def test_16_bits_train_float32_weights_to_nearly_the_same_loss(trained, quick_run, name, dtype):
    tasks = GRADED if name == "mtl" else TWO_TASKS  # the others begin alike, whatever follows
    half, full = quick_run(name, *tasks, "--dtype", dtype), trained(name, *GRADED)
    assert state(half)["theta"].dtype == torch.float32
    ours = [line["loss"] for line in steps(half)]
    exact = [line["loss"] for line in steps(full)][: len(ours)]
    assert ours != exact and ours == pytest.approx(exact, rel=0.03)


@pytest.fixture(scope="module")
def tiny_t5(tmp_path_factory):
    return make_model("t5", tmp_path_factory.mktemp("t5"))


@pytest.mark.parametrize(
    "name", slow_except(TRAINING_SCRIPTS, "ilora", "l2p", "olora", "self_replay")
)
def test_every_script_trains_and_validates_an_encoder_decoder(quick_run, tiny_t5, name):
    controls = ("--lora-targets", "q", "wo", "--eval-every", 4, "--patience", 9)
    run = quick_run(name, "--model", tiny_t5, *TWO_TASKS, *controls)
    log = steps(run)
    assert log[-1]["grad_norm"] > 0 and results(run)["acc"][-1] is not None
    assert sum("validation_loss" in line for line in log) >= 2
    for path in run.glob("adapters/*/adapter_config.json"):
        config = json.loads(path.read_text())
        assert config["task_type"] == "SEQ_2_SEQ_LM"
        assert config["peft_type"] != "LORA" or config["target_modules"] == ["q", "wo"]


@pytest.mark.filterwarnings("error:Glyph")
def test_any_task_name_can_be_drawn(flags, toy_data, tmp_path, pictures):
    for name in ("法律", "cost $_$"):
        shutil.copytree(toy_data / "copy", tmp_path / "data" / name)
    script("seq").main([*flags, "--data", str(tmp_path / "data"), "--out", str(tmp_path / "run")])
    assert results(tmp_path / "run")["tasks"] == ["cost $_$", "法律"]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--data nowhere", "--data nowhere: no such folder"),
        ("--data .", "holds no task folder"),
        ("--tasks copy nope", "no 'nope' in .*choose from copy, count, reverse"),
        ("--tasks copy copy", "copy twice"),
        ("--tasks copy:bleu", "choose a metric from choice"),
        ("--tasks count:choice", "is no option letter"),
        ("--model ./nowhere", "cannot load --model ./nowhere"),
        ("--batch-size 0", "--batch-size: give a whole number of at least 1"),
        ("--beta 1.5", "--beta: give a number from 0 to 1"),
        ("--lr nan", "--lr: give a number"),
        ("--gam 1", "unrecognized arguments: --gam"),
    ],
)
def test_bad_input_is_named_before_the_model_loads(flags, extra, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(causal_lm, "load_base_model")
    with pytest.raises(SystemExit, match=f"^error: .*{message}") as stopped:
        eval.launch(lambda: script("ilora").main([*flags, *extra.split()]))
    assert "\n" not in str(stopped.value) and not file_bytes(tmp_path)


@pytest.mark.parametrize("name", [*SCRIPTS, *MLM_SCRIPTS, "study"])
def test_torchrun_takes_no_flag_of_a_script_for_its_own(name, tmp_path):
    from torch.distributed.run import parse_args

    names = vars(script(name).parse_flags(["--out", str(tmp_path)]))
    words = [word for flag in names for word in ("--" + flag.replace("_", "-"), "1")]
    assert parse_args([script_path(name), *words]).training_script_args == words


@pytest.mark.parametrize("name", ["seq", "mtl", "zero_shot"])
def test_skipping_untrained_tasks_leaves_acc_and_bwt_as_they_are(trained, name):
    ours, whole = (
        results(trained(name, *GRADED, "--skip-untrained")),
        results(trained(name, *GRADED)),
    )
    assert (ours["acc"], ours["bwt"]) == (whole["acc"], whole["bwt"])
    assert sum(row.count(None) for row in ours["R"]) == (3 if name == "seq" else 0)
