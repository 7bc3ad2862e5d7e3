"""What goes on around the steps: validation, early stopping, the log and the state."""

import shutil

import pytest
import torch
from matplotlib.figure import Figure
from support import (
    file_bytes,
    lora_model,
    read_lines,
    run_forked,
    run_script,
    script,
    script_path,
    state,
    stock_loss,
)

import causal_lm
import data_prep
import eval
from data_prep import InputError
from ilora_core.run.folder import open_folder
from ilora_core.run.report import draw_losses

# With 14 examples to learn from, the validation loss soon stops falling.
EARLY = ("--tasks", "copy", "count", "--epochs", "6", "--lr", "0.1", "--warmup", "0")
EARLY += ("--eval-every", "1", "--patience", "1", "--checkpoint-every", "3")


def opened(folder, **flags):
    common = {"method": "own", "model": "none", "report": "none", "checkpoint_every": 1}
    common |= {"chosen": [], "keeps_best": True}
    run = open_folder({"out": str(folder)} | common | flags, {})
    eval.begin(run)
    return run


def take_steps(folder, losses, stop_at=None, **flags):
    """A task with these validation losses, one a step. Returns the steps that were taken."""
    run, theta, taken = opened(folder, **flags), torch.zeros(1), []
    optimizer = torch.optim.SGD([theta])
    for step in eval.resume_task(
        run, 0, "task", len(losses), {"theta": theta}, optimizer, lambda: losses[taken[-1]]
    ):
        if step == stop_at:
            break
        taken.append(step)
        eval.end_step(run, loss=1.0)
    return taken


@pytest.mark.parametrize(
    ("losses", "patience", "steps"),
    [
        ([5, 4, 4.5, 4.2, 1, 1], 2, 4),
        ([5, 6, 4, 7, 3, 8, 9, 1], 2, 7),
        ([5, 5, 1], 1, 2),
        ([5, 6, 7, 8], None, 4),
    ],
)
def test_patience_counts_from_the_best_loss_wherever_a_run_is_cut(
    losses, patience, steps, tmp_path
):
    for cut in range(steps + 1):
        folder, flags = tmp_path / str(cut), {"eval_every": 1, "patience": patience}
        taken = take_steps(folder, losses, cut, **flags) + take_steps(folder, losses, **flags)
        assert taken == list(range(steps))
        logged = [line["validation_loss"] for line in read_lines(folder / "log.jsonl")]
        assert logged == losses[:steps]


def test_validation_comes_every_n_steps_and_after_the_last(tmp_path):
    take_steps(tmp_path, [9, 8, 7, 6, 5], eval_every=2)
    logged = [line.get("validation_loss") for line in read_lines(tmp_path / "log.jsonl")]
    assert logged == [None, 8, None, 6, 5]


@pytest.mark.parametrize("name", ["seq", "ilora", "surprise_replay"])
def test_the_saved_learner_has_the_lowest_validation_loss(trained, flags, tiny_model, name):
    run, args = trained(name, *EARLY, "--epochs", 12), script("seq").parse_flags([*flags, *EARLY])
    tasks = data_prep.tokenize(data_prep.read_tasks(args), causal_lm.load_tokenizer(args), args)
    model, held = lora_model(tiny_model, run / "adapters/2-count"), tasks[1].validation
    expected = sum(stock_loss(model, e).item() for e in held) / data_prep.answer_count(held)
    losses = [x["validation_loss"] for x in read_lines(run / "log.jsonl") if x["task"] == "count"]
    assert min(losses) == pytest.approx(expected, rel=1e-4) and losses[-1] > 1.001 * expected
    assert not {e.prompt for e in held} & {e.prompt for e in tasks[1].train + tasks[1].test}


def test_two_processes_stop_at_the_same_steps_as_one(trained, flags, tmp_path):
    done = run_script(script_path("seq"), *flags, *EARLY, "--out", tmp_path, processes=2)
    assert done.returncode == 0 and "stopped after" in done.stderr, done.stderr
    ours, one = (read_lines(run / "log.jsonl") for run in (tmp_path, trained("seq", *EARLY)))
    assert [line["step"] for line in ours] == [line["step"] for line in one]
    assert ours[1]["validation_loss"] == pytest.approx(one[1]["validation_loss"], rel=1e-3)


def test_a_task_that_stopped_early_takes_no_more_steps_in_a_continued_run(trained, tmp_path):
    first, whole = trained("seq", *EARLY, "--tasks", "copy"), trained("seq", *EARLY)
    assert len(read_lines(first / "log.jsonl")) < 18
    script("seq").main(["--continue-from", str(first), "--tasks", "count", "--out", str(tmp_path)])
    assert file_bytes(tmp_path, "adapters/**/*") == file_bytes(whole, "adapters/**/*")


def test_patience_alone_is_refused(flags):
    with pytest.raises(InputError, match="add --eval-every"):
        script("seq").parse_flags([*flags, "--patience", "2"])


def test_the_picture_has_each_tasks_losses():
    log = [
        {"task": "a", "loss": 3.0},
        {"task": "a", "loss": 2.0, "validation_loss": 2.5},
        {"task": "$b", "loss": 4.0},
    ]
    axes = Figure().subplots()
    draw_losses(axes, log)
    drawn = [line.get_xydata().tolist() for line in axes.lines if len(line.get_xdata())]
    assert drawn == [[[1, 3], [2, 2]], [[2, 2.5]], [[3, 4]]]
    assert [text.get_text() for text in axes.texts] == ["a", r"\$b"]


def test_a_key_that_a_script_adds_to_its_state_later_comes_back(tmp_path):
    theta = torch.ones(2)
    optimizer, added = torch.optim.SGD([theta]), {"fisher": torch.tensor([3.0, 4.0])}
    list(eval.resume_task(opened(tmp_path), 0, "task", 1, {"theta": theta} | added, optimizer))
    resumed = {"theta": torch.zeros(2)}
    assert list(eval.resume_task(opened(tmp_path), 0, "task", 2, resumed, optimizer)) == [1]
    assert {k: v.tolist() for k, v in resumed.items()} == {"theta": [1, 1], "fisher": [3, 4]}


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_weights_that_are_not_finite_are_never_stored(bad, tmp_path):
    theta = torch.tensor([1.0, bad, 2.0])
    with pytest.raises(InputError, match="no longer finite"):
        list(
            eval.resume_task(opened(tmp_path), 0, "", 1, {"theta": theta}, torch.optim.SGD([theta]))
        )
    assert not (tmp_path / "checkpoint.pt").exists()


@pytest.mark.parametrize("lost", ["*", "1-reverse.jsonl"])
def test_a_resume_without_its_earlier_scores_is_refused(trained, lost, tmp_path):
    run = shutil.copytree(trained("seq"), tmp_path / "run")
    for path in [run / "results.json", *run.glob(f"predictions/{lost}")]:
        path.unlink()
    with pytest.raises(InputError, match=r"1-\w+.jsonl is missing.*delete its checkpoint"):
        script("seq").main(["--out", str(run)])
    (run / "checkpoint.pt").unlink()
    assert script("seq").main(["--out", str(run)]) == script("seq").main(
        ["--out", str(trained("seq"))]
    )
    assert torch.equal(state(run)["theta"], state(trained("seq"))["theta"])


def log_a_loss_and_a_norm(folder):
    eval.launch(lambda: _log_a_loss_and_a_norm(folder))


def _log_a_loss_and_a_norm(folder):
    run, weight = opened(folder), torch.nn.Parameter(torch.tensor([3.0, 4.0]))
    theta, grad = causal_lm.flatten_trainable([weight])
    examples = [data_prep.Example("", "", prompt_ids=(n,)) for n in (1, 2, 6)]

    def loss_of(batch):
        return sum(weight[0] * example.ids[0] for example in batch)

    for _ in eval.resume_task(run, 0, "task", 1, {"theta": theta}, torch.optim.SGD([theta])):
        loss = causal_lm.add_gradient(torch.nn.Module(), grad, 9, loss_of, examples, count=3)
        eval.end_step(run, loss=loss, norm=theta.norm())


@pytest.mark.parametrize("processes", [1, 2])
def test_a_logged_tensor_does_not_grow_with_the_number_of_processes(processes, tmp_path):
    done = run_forked(log_a_loss_and_a_norm, tmp_path, processes=processes)
    assert done.returncode == 0, done.stderr
    [line] = read_lines(tmp_path / "log.jsonl")
    assert (line["loss"], line["norm"]) == (3 * (1 + 2 + 6) / 3, 5)
