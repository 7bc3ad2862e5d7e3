"""A fault gives one clear message, and the same command then ends as if nothing had happened."""

import os
import pickle
import resource
import shutil
import socket
import sys

import pytest
import torch
from support import file_bytes, make_model, read_lines, run_command, script, script_path

import eval
from data_prep import InputError
from ilora_core.run import steps


def assert_resumes_to(expected, name, folder):
    script(name).main(["--out", str(folder)])
    assert file_bytes(folder, "adapters/**/*") == file_bytes(expected, "adapters/**/*")
    assert len(read_lines(folder / "log.jsonl")) == len(read_lines(expected / "log.jsonl"))


@pytest.mark.parametrize("step", ["end_step", "_save_checkpoint", "save_learner"])
def test_a_full_disk(trained, flags, step, tmp_path, monkeypatch):
    """A limit on the size of files fails a write halfway, as a full disk does."""
    module = steps if step == "_save_checkpoint" else eval
    real, limits = getattr(module, step), resource.getrlimit(resource.RLIMIT_FSIZE)

    def without_room(run, *args, **terms):
        if (tmp_path / "adapters/1-copy").exists():
            size = (tmp_path / "log.jsonl").stat().st_size
            resource.setrlimit(resource.RLIMIT_FSIZE, (size + 9, limits[1]))
        try:
            real(run, *args, **terms)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="too large.*resumes"):
        patch.setattr(module, step, without_room)
        eval.launch(lambda: script("ilora").main([*flags, "--out", str(tmp_path)]))
    assert not list(tmp_path.rglob("*.partial"))
    assert_resumes_to(trained("ilora"), "ilora", tmp_path)


def test_out_of_memory(trained, flags, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="--micro-batch-tokens"):
        patch.setattr(script("ilora"), "hidden_states", lambda *_, **__: torch.empty(2**60))
        eval.launch(lambda: script("ilora").main([*flags, "--out", str(tmp_path)]))
    assert_resumes_to(trained("ilora"), "ilora", tmp_path)


def test_one_changed_bit_in_a_checkpoint_costs_only_its_steps(
    trained, flags, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr(eval, "finish")
        script("ilora").main([*flags, "--checkpoint-every", "2", "--out", str(tmp_path)])
    path, log = tmp_path / "checkpoint.pt", read_lines(tmp_path / "log.jsonl")
    weights = torch.load(path, weights_only=True)["state"]["theta"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, bytes([weights[0] ^ 1]) + weights[1:]))
    with pytest.raises(InputError, match="checkpoint.pt is damaged.*delete it"):
        script("ilora").main(["--out", str(tmp_path)])
    path.unlink()
    shutil.rmtree(tmp_path / "adapters/3-reverse")
    assert_resumes_to(trained("ilora"), "ilora", tmp_path)
    assert read_lines(tmp_path / "log.jsonl")[:-2] == log[:-2]  # times and all: not redone


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_file_gets_to_run_code(trained, flags, tmp_path):
    trap, run = Trap(tmp_path / "sprung"), shutil.copytree(trained("seq"), tmp_path / "run")
    (run / "results.json").unlink()
    torch.save({"state": trap}, run / "checkpoint.pt")
    with pytest.raises(InputError, match="damaged"):
        script("seq").main(["--out", str(run)])

    pickled, remote = (make_model("llama", tmp_path / name) for name in ("pickled", "remote"))
    (pickled / "model.safetensors").unlink()
    (pickled / "pytorch_model.bin").write_bytes(pickle.dumps(trap, protocol=2))
    (remote / "own.py").write_text(f"import os; os.mkdir({str(trap.path)!r})")
    (remote / "config.json").write_text(
        '{"model_type": "own", "auto_map": {"AutoConfig": "own.C"}}'
    )
    for model in (pickled, remote):
        with pytest.raises(InputError, match="cannot load --model"):
            script("seq").main([*flags, "--model", str(model), "--out", str(tmp_path / "new")])
    assert not trap.path.exists()


@pytest.mark.slow
def test_no_network(tmp_path):
    with socket.socket() as closed:  # bound and not listening, so it refuses every connection
        closed.bind(("127.0.0.1", 0))
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "no_proxy": "127.0.0.1",
        }
        env = os.environ | hub | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
        done = run_command(sys.executable, script_path("ilora"), cwd=tmp_path, env=env)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "network" in done.stderr.splitlines()[-1] and not file_bytes(tmp_path, "runs/**/*")
