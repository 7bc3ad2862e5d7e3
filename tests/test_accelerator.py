"""Every script's accelerator branch, on a stand-in that refuses mixed devices and counts work."""

import json

import pytest
import torch
from support import (
    MLM_SCRIPTS,
    ROOT,
    SCRIPTS,
    file_bytes,
    predictions,
    results,
    run_script,
    write_rows,
)
from test_defaults import chat_model

TASKS = ["FOMC", "ScienceQA"]
SMALL = ("--tasks", "copy:edit", "count:edit", "--max-train", 6, "--max-test", 2)
SMALL += ("--max-answer-tokens", 3, "--skip-untrained", "--dtype", "float32")
LESS = {"self_replay": ("--sample-tokens", 6), "mlm_ewc": ("--fisher-examples", 4)}
# The stand-in and the CPU are compared within rounding, which AdamW magnifies at its first steps.
CLOSE = {"rtol": 0, "atol": 1e-3}


def state(folder):
    return torch.load(folder / "checkpoint.pt", "cpu", weights_only=True)["state"]


@pytest.fixture(scope="module")
def on_stand_in(flags, mlm_flags, tmp_path_factory):
    """One process does all the work, since the stand-in cannot be taken out of one."""
    folder = tmp_path_factory.mktemp("stand-in")
    runs = {name: [name, *flags, *SMALL] for name in SCRIPTS}
    runs |= {name: [name, *mlm_flags, "--dtype", "float32"] for name in MLM_SCRIPTS}
    runs = {name: [*argv, *LESS.get(name, ())] for name, argv in runs.items()}
    runs["float16"] = [*runs["ilora"], "--dtype", "float16"]
    runs["prefix"] = [*runs["ilora"], "--micro-batch-tokens", 20]
    runs = {label: [*map(str, argv), "--out", str(folder / label)] for label, argv in runs.items()}
    rows = [{"prompt": f"{n} " * 20, "answer": "abcd"[n % 4]} for n in range(24)]
    chat = ["--model", chat_model(folder / "model"), "--data", write_rows(folder / "a.jsonl", rows)]
    chat += ["--train-all", "--epochs", 2, "--batch-size", 24, "--own-samples", 32, "--no-verdict"]
    chat += ["--sample-tokens", 3, "--max-answer-tokens", 3, "--dtype", "float32"]
    chat = [*map(str, chat), "--out", str(folder / "chat")]
    (folder / "plan.json").write_text(json.dumps({"tasks": TASKS, "runs": runs, "chat": chat}))
    files = folder / "plan.json", folder / "report.json"
    done = run_script(ROOT / "tests/on_stand_in.py", *files)
    assert done.returncode == 0, done.stderr
    report = json.loads(files[1].read_text())

    def outcome(label):
        assert "error" not in report[label], report[label]["error"]
        return report[label], folder / label

    return outcome


@pytest.mark.parametrize("label", [*SCRIPTS, "prefix"])
def test_a_script_runs_there_and_gives_the_cpus_results(on_stand_in, trained, label):
    counts, folder = on_stand_in(label)
    assert counts["operations"] > 100 and counts["attention"]["efficient"] > 0
    on_cpu = trained("ilora" if label == "prefix" else label, *SMALL, *LESS.get(label, ()))
    assert predictions(folder) == predictions(on_cpu)
    if label != "zero_shot":
        torch.testing.assert_close(state(folder)["theta"], state(on_cpu)["theta"], **CLOSE)


@pytest.mark.parametrize("name", MLM_SCRIPTS)
def test_a_bert_script_runs_there_and_gives_the_cpus_losses(on_stand_in, trained, name):
    counts, folder = on_stand_in(name)
    assert counts["operations"] > 100
    on_cpu = trained(name, *LESS.get(name, ()))
    assert results(folder)["after"] == pytest.approx(results(on_cpu)["after"], rel=1e-3)


def test_a_chat_model_that_runs_out_of_memory_halves_its_passes_and_ends_the_same(on_stand_in):
    refusals, roomy = on_stand_in("chat")
    capped = roomy.with_name("chat-capped")
    assert refusals["generate"] and refusals["add_gradient"]
    assert not refusals["sample"]  # it starts from the size that scoring has found to fit
    assert predictions(capped) == predictions(roomy)
    assert file_bytes(capped, "samples/*") == file_bytes(roomy, "samples/*")
    torch.testing.assert_close(state(capped)["theta"], state(roomy)["theta"], **CLOSE)


def test_float16_takes_flash_attention_and_learns_as_float32_does(on_stand_in):
    counts, folder = on_stand_in("float16")
    half, full = state(folder)["theta"], state(on_stand_in("ilora")[1])["theta"]
    assert counts["attention"]["flash"] > 0 and 0 < (half - full).norm() < 0.01 * full.norm()


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("work", "ratio", "waits"), [("training", 1.2, 2), ("prefill", 1.3, 4)])
def test_a_pass_makes_one_unmasked_attention_call_a_layer(on_stand_in, task, work, ratio, waits):
    ours, stock = on_stand_in(task)[0][work]
    assert ours["attention"] == {"flash": 32, "efficient": 0, "math": 0}
    assert 1000 < ours["operations"] <= ratio * stock["operations"]
    assert ours["waits"] <= waits, ours["sites"]


@pytest.mark.parametrize("task", TASKS)
def test_a_decoded_token_costs_no_more_than_stocks_and_not_a_wait_of_its_own(on_stand_in, task):
    report = on_stand_in(task)[0]
    pairs = list(zip(report["two more tokens"], report["prefill"], strict=True))
    ours, stock = (longer["operations"] - first["operations"] for longer, first in pairs)
    assert 2000 < ours <= stock
    assert pairs[0][0]["waits"] - pairs[0][1]["waits"] == 1
