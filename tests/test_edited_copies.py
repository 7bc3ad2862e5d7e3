"""An ordinary edit of a copied script works, or stops with the cause."""

import json
import re
import runpy
from pathlib import Path

import pytest
from support import ROOT, predictions, results, script_path, state

import eval
from data_prep import InputError


@pytest.fixture
def run_copy(flags, tmp_path):
    def run(name, old, new, *extra, flags=flags):
        source = Path(script_path(name)).read_text("utf-8")
        assert old in source
        (tmp_path / "mine.py").write_text(source.replace(old, new), "utf-8")
        argv = [*flags, *map(str, extra), "--out", str(tmp_path / "run")]
        runpy.run_path(str(tmp_path / "mine.py"))["main"](argv)
        return tmp_path / "run"

    return run


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("grad.zero_()", "optimizer.zero_grad()"),
        ("grad.zero_()", "optimizer.zero_grad(set_to_none=True)"),
        ("optimizer.step()", "optimizer.step(); optimizer.zero_grad()"),
        ("batch_at(pool,", "batch_at(list(pool),"),
        ("args.replay_share)", "args.replay_share)[:] + []"),
    ],
)
def test_an_edit_that_means_the_same_gives_the_same_weights(run_copy, trained, old, new):
    ours = run_copy("er", old, new, "--replay-share", 0.5)
    assert state(ours)["theta"].equal(state(trained("er", "--replay-share", 0.5))["theta"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("grad.zero_()", "model.zero_grad()", "write grad.zero_.. for model.zero_grad"),
        ("grad.zero_()", "theta.grad = None", "theta has lost its gradient"),
        ('{"theta": theta}', '{"theta": theta, "n": 0}', r"state\['n'\] is no tensor"),
    ],
)
def test_an_edit_that_cannot_work_stops_with_the_cause(run_copy, old, new, message):
    with pytest.raises(InputError, match=message):
        run_copy("seq", old, new)


def test_a_setting_that_the_script_has_lost_is_not_ignored(run_copy, tmp_path):
    line = '    return eval.parse_flags(parser, "seq", argv)'
    flag = '    parser.add_argument("--strength", default=2)\n'
    run = run_copy("seq", line, flag + line, "--tasks", "copy")
    (tmp_path / "mine.py").write_text(Path(script_path("seq")).read_text("utf-8"), "utf-8")
    more = ["--continue-from", str(run), "--tasks", "count", "--out", str(tmp_path / "more")]
    with pytest.raises(InputError, match="it has --strength 2, which this script lacks"):
        runpy.run_path(str(tmp_path / "mine.py"))["main"](more)


READ = "    tasks = data_prep.read_tasks(args)\n"


def documented(name):
    """The block of docs/code.md that uses this name, indented as in `main`."""
    page = (ROOT / "docs/code.md").read_text("utf-8")
    [block] = [b for b in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if name in b]
    return "".join(f"    {line}" for line in block.splitlines(keepends=True))


def test_own_examples_are_held_out_stored_and_get_the_defaults_of_own_data(run_copy, tiny_model):
    flags = ["--model", str(tiny_model), "--no-verdict", "--epochs", "1", "--max-test", "2"]
    run = run_copy("seq", READ, documented("examples ="), flags=flags)
    config = json.loads((run / "config.json").read_bytes())
    assert (config["lora_targets"], config["max_answer_tokens"]) == (["all-linear"], 128)
    assert results(run)["tasks"] == ["add", "multiply"] and not results(run)["generated_data"]
    assert run_copy("seq", READ, documented("examples ="), flags=flags) == run
    eval.main(["run", str(run)])


def test_an_own_metric_scores_every_row(run_copy, capsys):
    run = run_copy("seq", READ, READ + documented("with_metric"), "--tasks", "copy")
    rows = predictions(run)["1-copy.jsonl"]
    expected = [100 * (row["prediction"][:1] == row["answer"][:1]) for row in rows]
    assert [row["score"] for row in rows] == expected
    assert results(run)["R"] == [[sum(expected) / len(rows)]]
    with pytest.raises(InputError, match="by a function in its script.*--tasks copy:exact"):
        eval.main(["run", str(run)])
    eval.main(["run", str(run), "--tasks", "copy:exact"])


def test_a_metric_that_gives_no_score_is_refused(run_copy):
    metric = "    tasks = [data_prep.with_metric(t, lambda p, a: None) for t in tasks]\n"
    with pytest.raises(InputError, match="return a number from 0 to 100"):
        run_copy("seq", READ, READ + metric)


def test_a_change_to_the_rows_is_made_once_though_the_run_resumes(run_copy):
    change = "    from dataclasses import replace\n"
    change += "    marked = lambda rows: [replace(e, prompt='>' + e.prompt) for e in rows]\n"
    change += "    tasks = [replace(task, test=marked(task.test)) for task in tasks]\n"
    run = run_copy("seq", READ, READ + change, "--tasks", "copy")
    first = predictions(run)
    for name in ("results.json", "predictions/1-copy.jsonl"):
        (run / name).unlink()
    assert predictions(run_copy("seq", READ, READ + change, "--tasks", "copy")) == first
