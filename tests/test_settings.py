"""Where a run's flags come from, and what a stored run accepts."""

import json
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import torch.distributed as dist
from support import (
    file_bytes,
    make_model,
    read_lines,
    results,
    run_forked,
    script,
    script_path,
    write_rows,
)
from torch.distributed.run import parse_args as parse_torchrun

import data_prep
import eval
from data_prep import InputError
from ilora_core.cli import FlagParser
from ilora_core.data.examples import Example, Task
from ilora_core.run.script import SHIPPED, file_digest
from ilora_core.run.storage import write_json


def copy_without(run, folder, *keys):
    shutil.copytree(run, folder)
    config = json.loads((folder / "config.json").read_text())
    config |= {"format": 1, "data": config["data"][0]}
    write_json(folder / "config.json", {k: v for k, v in config.items() if k not in keys})
    return str(folder)


def parse_and_score(folder):
    args = script("seq").parse_flags(["--out", folder])
    task = Task("a", "exact", [], [Example("p", "yes"), Example("q", "no")], {})
    print(args.batch_size, eval.task_score(task, lambda *_: enumerate(["yes", "yes"])))
    print(dist.is_initialized())


def test_parsing_and_scoring_start_no_processes_and_need_none(trained):
    done = run_forked(parse_and_score, str(trained("seq")))
    assert done.stdout.split() == ["5", "50.0", "False"], done.stderr


def test_an_added_flag_that_a_run_lacks_has_its_old_value(trained, tmp_path):
    run = copy_without(trained("seq"), tmp_path / "run", "train_turns", "eval_every", "quantize")
    assert script("seq").parse_flags(["--out", run]).train_turns == "last"
    with pytest.raises(InputError, match="--eval-every is None there, not 2"):
        script("seq").main(["--out", run, "--eval-every", "2"])


def test_a_resume_can_turn_a_free_switch_off(trained):
    run = str(trained("seq", "--tasks", "copy", "--gradient-checkpointing"))
    assert script("seq").parse_flags(["--out", run]).gradient_checkpointing
    off = ["--out", run, "--no-gradient-checkpointing", "--device", "cpu"]
    assert not script("seq").parse_flags(off).gradient_checkpointing
    assert script("seq").main(off) == results(Path(run))


def test_a_resume_keeps_the_metric_that_a_task_was_given(trained):
    run = trained("seq", "--tasks", "copy:edit")
    assert script("seq").main(["--out", str(run), "--tasks", "copy"])["metrics"] == ["edit"]


def test_an_edited_script_never_reports_the_old_run(flags, tmp_path, monkeypatch):
    def run(*extra):
        return runpy.run_path("mine.py")["main"]([*flags, "--tasks", "copy:edit", *extra])

    monkeypatch.chdir(tmp_path)
    path = Path(shutil.copy(script_path("seq"), "mine.py"))
    assert run() == run() and run()["method"] == "mine"
    (first,) = Path("runs").glob("mine-*")
    path.write_text(path.read_text("utf-8").replace("weight_decay=0", "weight_decay=9"), "utf-8")
    with pytest.raises(InputError, match="from before this script was edited"):
        run("--out", str(first))
    assert run() == run()
    (second,) = set(Path("runs").iterdir()) - {first}
    assert file_bytes(first, "adapters/**/*") != file_bytes(second, "adapters/**/*")


def test_the_list_of_shipped_scripts_is_up_to_date():
    stale = [n for n, digest in SHIPPED.items() if file_digest(Path(script_path(n))) != digest]
    command = "sha256sum ilora.py baselines/*.py bert_forgetting/[a-z]*.py"
    assert not stale and "ilora" in SHIPPED, f"run: {command} > ilora_core/run/shipped.sha256"


def test_a_preset_gives_its_order_and_settings_and_a_flag_wins(tmp_path):
    parse, olora = script("seq").parse_flags, ["--preset", "olora", "--data", str(tmp_path)]
    args = parse([*olora, "--order", "3", "--lr", "0.5"])
    assert args.tasks == [f"{name}:match" for name in ("yahoo", "amazon", "agnews", "dbpedia")]
    assert (args.lr, args.batch_size) == (0.5, 64)
    assert parse([*olora, "--order", "2"]).out != parse([*olora, "--order", "1"]).out
    assert parse([*olora, "--tasks", "amazon"]).tasks == ["amazon:match"]
    for argv, message in [(["--order", "1"], "needs a --preset"), (olora[:2], "needs --data")]:
        with pytest.raises(InputError, match=message):
            parse(argv)


def test_torchrun_passes_on_every_flag_of_a_run():
    parser = FlagParser()
    eval.add_flags(parser)
    flags = [f"--{name.replace('_', '-')}" for name in vars(parser.parse_args([]))]
    assert parse_torchrun(["ilora.py", *flags]).training_script_args == flags


@pytest.mark.parametrize("new", ["--tasks count --epochs 2", "--tasks copy count --epochs 1,2"])
def test_epochs_by_task_hold_through_continuing_and_resuming(trained, new, tmp_path):
    whole = trained("seq", "--tasks", "reverse", "copy", "count", "--epochs", "3,1,2")
    first = trained("seq", "--tasks", "reverse", "copy", "--epochs", "3,1")
    argv = ["--continue-from", str(first), "--out", str(tmp_path)]
    script("seq").main([*argv, *new.split()])
    (tmp_path / "results.json").unlink()
    script("seq").main([*argv, *new.split()])
    assert file_bytes(tmp_path, "adapters/**/*") == file_bytes(whole, "adapters/**/*")
    assert len(read_lines(tmp_path / "log.jsonl")) == 4 * (3 + 1 + 2)
    with pytest.raises(InputError, match=r"--epochs is \[3, 1, 2\] there"):
        script("seq").main(["--out", str(tmp_path), "--epochs", "3,1,1"])


def test_a_run_on_one_file_is_named_for_it_and_resumes(
    flags, toy_data, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(toy_data / "copy/train.jsonl", "mine.jsonl")
    first = script("seq").main([*flags, "--data", "mine.jsonl", "--tasks", "mine:edit"])
    (run,) = Path("runs").glob("seq-mine-*")
    assert script("seq").main(["--out", str(run)]) == first
    capsys.readouterr()
    eval.main(["run", str(run), "--data", "mine.jsonl"])
    assert json.loads(capsys.readouterr().out)["scores"] == {"mine": first["R"][0][0]}


def test_a_runs_last_lines_name_the_commands_that_apply(trained, tmp_path, capsys):
    run = shutil.copytree(trained("seq"), tmp_path / "my run")
    script("seq").main(["--out", str(run)])
    lines = capsys.readouterr().out.splitlines()[-2:]
    check, export = (shlex.split(line.split(":", 1)[1]) for line in lines)
    assert check[1].endswith("analysis/forgetting.py") and export[1].endswith("export.py")
    assert export[2:] == [str(run), "--out", f"{run}-model"] and check[2] == str(run)
    for name in ("l2p", "progressive_prompts", "per_task", "zero_shot"):
        script(name).main(["--out", str(trained(name))])
        assert "export.py" not in capsys.readouterr().out


def test_a_run_of_berts_ilora_is_not_taken_for_a_causal_one(trained):
    with pytest.raises(InputError, match="a run of the BERT study"):
        eval.main(["run", str(trained("mlm_ilora"))])


def test_a_flag_is_typed_however_it_is_spelled():
    parser = data_prep.FlagParser()
    data_prep.add_flags(parser)
    flags, typed = parser.parse_flags(["--seed=0", "--batch-size", "8", "--data=--epochs"])
    assert typed == {"seed": 0, "batch_size": 8, "data": ["--epochs"]} and flags["split"] == "test"


def test_a_resume_notices_a_turns_weight_and_another_chat_template(tmp_path):
    def write(weight, cue):
        turns = [{"role": role, "content": role} for role in ("user", "assistant") * 2]
        turns[1]["weight"] = weight
        chats = [{"messages": [{"role": "system", "content": str(n)}, *turns]} for n in range(3)]
        write_rows(tmp_path / "chats.jsonl", chats)
        template = "{% for m in messages %}{{ m.content }}" + cue + "</s>{% endfor %}"
        (tmp_path / "model/chat_template.jinja").write_text(template)

    argv = ["--model", make_model("llama", tmp_path / "model"), "--chat-template"]
    argv += [
        "--data",
        tmp_path / "chats.jsonl",
        "--max-answer-tokens",
        2,
        "--out",
        tmp_path / "run",
    ]
    write(1, ":")
    script("seq").main([*map(str, argv)])
    for change, name in [((0, ":"), ".*chats.jsonl"), ((1, "="), "tokenizer")]:
        write(*change)
        with pytest.raises(InputError, match=f"the content of {name} differs"):
            script("seq").main([*map(str, argv)])
