"""--shard on two real processes, against one process with the whole model."""

import json
import resource
import sys

import pytest
import torch
from support import (
    SCRIPTS,
    make_model,
    make_tokenizer,
    predictions,
    results,
    run_forked,
    run_on_two_processes,
    run_until_killed,
    script,
    script_path,
    state,
)
from transformers import AutoModelForCausalLM, LlamaConfig

import eval
from ilora_core.cli import show
from ilora_core.run import processes

# One example a pass, so that a batch of 3 gives one process two passes, and one of 1 gives it none.
UNEVEN = ("--micro-batch-tokens", 1, "--batch-size", 3, "--max-train", 4, "--max-test", 3)
UNEVEN += ("--max-answer-tokens", 3, "--tasks", "copy:edit", "count:edit", "--skip-untrained")


def peak_bytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def run_jobs(jobs, killed):
    """In each of two processes: run scripts with --shard, and print how much their peaks grew."""

    def main():
        for name, *flags in jobs:
            layers, peak = len(processes._layers), peak_bytes()
            script(name).main([*map(str, flags), "--shard"])
            assert len(processes._layers) > layers, "nothing was sharded"
            show(f"growth: {eval.gather(peak_bytes() - peak)}")
        if killed:
            run_until_killed("ilora", [*map(str, killed), "--shard"], 3)

    eval.launch(main)


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    """I-LoRA, whose steps mix passes with and without a gradient, in each way."""
    models = tmp_path_factory.mktemp("models")
    return {
        "ilora": ["ilora"],
        "checkpointed": ["ilora", "--gradient-checkpointing"],
        "all-linear": ["ilora", "--lora-targets", "all-linear"],
        "own-samples": ["ilora", "--own-samples", 4, "--sample-tokens", 2],
        "padded": ["ilora", "--model", make_model("mistral", models / "mistral")],
        "t5": ["ilora", "--model", make_model("t5", models / "t5")],
        "float16": ["seq", "--dtype", "float16"],
    }


@pytest.fixture(scope="module")
def sharded(variants, flags, tmp_path_factory):
    """The folder of all those runs, and of one more in which both processes were killed."""
    folder = tmp_path_factory.mktemp("sharded")
    jobs = [
        [method, *flags, *UNEVEN, *extra, "--out", folder / name]
        for name, (method, *extra) in variants.items()
    ]
    killed = [*flags, *UNEVEN, "--checkpoint-every", 1, "--out", folder / "killed"]
    done = run_forked(run_jobs, jobs, killed, processes=2)
    assert done.stdout.count("growth: ") == len(variants), done.stderr[-3000:]
    assert (folder / "killed/checkpoint.pt").exists()
    assert not (folder / "killed/results.json").exists()
    return folder


@pytest.fixture(scope="module")
def resumed_then_large(sharded, flags):
    """Resume the killed run, then train a model of 16 layers. Its bytes, and each peak's growth."""
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8}
    config = LlamaConfig(vocab_size=264, num_hidden_layers=16, **sizes)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for weight in model.to_empty(device="cpu").parameters():
        weight.data.fill_(0.01)
    model.save_pretrained(sharded / "model")
    make_tokenizer().save_pretrained(sharded / "model")
    large = ["--model", sharded / "model", "--tasks", "copy", "--max-train", 1, "--max-test", 1]
    large += ["--max-answer-tokens", 1, "--skip-untrained", "--out", sharded / "large"]
    jobs = [["ilora", "--out", sharded / "killed"], ["seq", *flags, *large]]
    done = run_forked(run_jobs, jobs, None, processes=2)
    assert done.returncode == 0, done.stderr[-3000:]
    return 4 * model.num_parameters(), json.loads(done.stdout.split("growth: ")[-1])


def assert_same_run(folder, expected):
    if (expected / "checkpoint.pt").exists():
        theta, expected_theta = state(folder)["theta"], state(expected)["theta"]
        torch.testing.assert_close(theta, expected_theta, rtol=0, atol=1e-5)
    assert predictions(folder) == predictions(expected)
    assert results(folder) == results(expected)


@pytest.mark.parametrize(
    "name", ["ilora", "checkpointed", "own-samples", "padded", "t5", "float16"]
)
def test_two_sharded_processes_match_one(sharded, variants, trained, name):
    method, *extra = variants[name]
    assert_same_run(sharded / name, trained(method, *UNEVEN, *extra))


@pytest.mark.slow
def test_every_script_matches_one_process_when_sharded(flags, trained, tmp_path):
    jobs = [[name, *flags, *UNEVEN, "--out", tmp_path / name] for name in SCRIPTS]
    done = run_forked(run_jobs, jobs, None, processes=2)
    assert done.returncode == 0, done.stderr[-3000:]
    for name in SCRIPTS:
        assert_same_run(tmp_path / name, trained(name, *UNEVEN))


def test_sharding_changes_no_bit_of_what_two_processes_train(sharded, variants, flags, tmp_path):
    job = [
        script_path("ilora"),
        *flags,
        *UNEVEN,
        *variants["all-linear"][1:],
        "--out",
        tmp_path / "2",
    ]
    run_on_two_processes([job], tmp_path)
    assert torch.equal(state(sharded / "all-linear")["theta"], state(tmp_path / "2")["theta"])


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(sharded, resumed_then_large, trained):
    assert_same_run(sharded / "killed", trained("ilora", *UNEVEN))


@pytest.mark.slow
def test_no_process_ever_holds_the_whole_model(resumed_then_large):
    whole, growth = resumed_then_large
    print(f"{whole / 2**20:.0f} MiB of weights; peaks grew by {[g // 2**20 for g in growth]} MiB")
    assert all(0.3 * whole < size < 0.9 * whole for size in growth)
