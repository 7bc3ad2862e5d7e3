"""Score a finished run again, a file of predictions, or a score matrix. Each command prints JSON.

    python eval.py run RUN --data DIR

A score matrix holds every task's score after each task was learned. Average accuracy (Acc) is the
mean of its last row. Backward transfer (BWT) is the mean change in a task's score since it was
learned, so below zero it means forgetting. docs/scores.md defines every metric. The training
scripts also import this module, to score their model and to write their run folder (docs/runs.md).
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

if not find_spec("ilora_core"):
    raise SystemExit("error: ilora_core/ is missing; copy it beside this file, or install ilora")

import data_prep
import ilora_core.cli
from ilora_core.cli import FlagParser, Flags, InputError, bounded, say, show_json
from ilora_core.data.examples import Example, Task, draw, latest_system_prompt
from ilora_core.data.tables import Row, as_written, read_matrix, read_records, text_field
from ilora_core.data.tasks import LOSS_WINDOWS
from ilora_core.run import folder as run_folder
from ilora_core.run import records
from ilora_core.run.base_model import require_same_base
from ilora_core.run.config import read_config, require_base_model
from ilora_core.run.folder import Run, begin, finish_with, last_learner, save_learner, track
from ilora_core.run.migration import FORMAT, refuse_retired_flags
from ilora_core.run.processes import gather, launch, progress, rank, start_processes, world_size
from ilora_core.run.report import (
    MEASURES,
    Results,
    Scores,
    print_results,
    write_pictures,
)
from ilora_core.run.settings import PRESETS, continual_settings
from ilora_core.run.steps import Terms, end_step, is_already_learned, restore_weights, resume_task
from ilora_core.run.storage import (
    broadcast_file,
    broadcast_json,
    write_json,
    write_once,
    write_text,
)
from ilora_core.run.stream import tasks_to_score
from ilora_core.run.verdict import verdict
from ilora_core.scoring import questions
from ilora_core.scoring.answers import METRIC_NAMES, complete_answer
from ilora_core.scoring.metrics import score

if TYPE_CHECKING:  # it is slow to import
    from ilora_core.model.learners import Predictor

__all__ = [
    "Results", "Terms", "add_flags", "begin", "choose", "end_step", "finish", "finish_with",
    "gather", "launch", "open_run", "parse_flags", "progress", "report", "restore_weights",
    "resume_task", "save_learner", "score_stage", "world_size", "write_once",
]  # fmt: skip

Matrix = Sequence[Sequence[float | None]]


def add_folder_flags(parser: argparse.ArgumentParser, checkpoint_every: int) -> None:
    add = parser.add_argument_group("run folder").add_argument
    about = "folder for the results; repeat a command to resume it (default: a folder under runs/)"
    add("--out", metavar="DIR", help=about)
    about = "steps between the checkpoints from which an interrupted run resumes"
    add("--checkpoint-every", type=bounded(int, 1), default=checkpoint_every, help=about)
    about = "also send the losses and scores to TensorBoard or to Weights & Biases"
    add("--report", choices=["none", "tensorboard", "wandb"], default="none", help=about)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_folder_flags(parser, checkpoint_every=50)
    add = parser.add_argument
    about = "take the defaults from the I-LoRA paper or a published benchmark (default: none)"
    add("--preset", choices=["paper", *PRESETS], help=about)
    about = "which of the --preset's published task orders to use (default: its first)"
    add("--order", type=bounded(int, 1), metavar="N", help=about)
    about = "finished run to go on from, with the new --data or --tasks (default: start afresh)"
    add("--continue-from", metavar="RUN", help=about)
    about = "score no task before it has been trained"
    add("--skip-untrained", action=argparse.BooleanOptionalAction, default=False, help=about)
    about = (
        "until the last stage, score only the task just trained, which is enough for Acc and BWT"
    )
    add("--skip-between", action=argparse.BooleanOptionalAction, default=False, help=about)


def parse_flags(
    parser: FlagParser, method: str, argv: Sequence[str] | None, paper: Flags | None = None
) -> argparse.Namespace:
    """Parse the flags. One that is not typed comes from --preset, the stored run or its default.

    `paper` holds the values that this method's own flags take under `--preset paper`.
    """
    words = sys.argv[1:] if argv is None else argv
    refuse_retired_flags(method, parser.get_default("kl_weight"), words)
    return argparse.Namespace(**continual_settings(method, *parser.parse_flags(argv), paper or {}))


def choose(args: argparse.Namespace, **defaults: object) -> None:
    """Set each of these flags that has no value yet. `begin` prints them, and stores them."""
    ilora_core.cli.choose(vars(args), **defaults)


def open_run(args: argparse.Namespace, tasks: Sequence[Task]) -> Run:
    """Start a new run in the --out folder, or resume the run that is already there."""
    return run_folder.open_run(vars(args), tasks)


def stored_flags(folder: Path, given: Flags) -> argparse.Namespace:
    """Read a stored run's flags, to score it on this machine. The `given` flags override them."""
    start_processes()
    stored = read_config(folder, must_be_continual=True)
    here = {"device": None, "shard": False, "compile": False}  # the machine may differ now
    given = {name: value for name, value in given.items() if value is not None}
    # The run's dtype counts as given, so that no other is chosen for this machine.
    args = argparse.Namespace(**stored | here | given, given=[*given, "dtype"])
    require_base_model(folder, stored, given)
    trained_on = stored["model"], stored["revision"], stored["digests"]["model"]
    require_same_base(str(folder), args.model, *trained_on)
    if args.model != stored["model"]:
        args.revision = None
    return args


def summarize(
    R: Matrix, zero_shot: Sequence[float | None] | None = None, unscored: Set[int] = frozenset()
) -> dict[str, Scores]:
    """Compute Acc, BWT, forward transfer (FWT) and forgetting after each task.

    R[t][j] is the score on task j after learning task t. A measure is None if one of its scores
    is missing. If R has one row, Acc spans all tasks. The `unscored` tasks, which have only a loss,
    are left out. The equation numbers are those of the I-LoRA paper.
    """
    base = zero_shot or [None] * len(R)
    measures: dict[str, Scores] = {name: [] for name in MEASURES}
    for t in range(len(R)):
        seen = [j for j in range(t + 1 if len(R) > 1 else len(R[t])) if j not in unscored]
        # Eq. 5: Acc = mean over j ≤ t of R[t][j]
        measures["acc"].append(_mean([R[t][j] for j in seen]))
        # Eq. 6: BWT = mean over j < t of R[t][j] − R[j][j]
        measures["bwt"].append(_mean([_minus(R[t][j], R[j][j]) for j in seen if j < t]))
        # FWT: a task's score just before it is learned, minus its score before any training
        measures["fwt"].append(_mean([_minus(R[j - 1][j], base[j]) for j in seen if 0 < j <= t]))
        measures["forgetting"].append(_mean([_drop(R, t, j) for j in seen if j < t]))
    return measures


def _drop(R: Matrix, t: int, j: int) -> float | None:
    """Task j's best earlier score since it was learned, minus its score at stage t."""
    earlier = [value for row in R[j:t] if (value := row[j]) is not None]
    return _minus(max(earlier), R[t][j]) if len(earlier) == t - j else None


def _minus(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a - b


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known and len(known) == len(values) else None


def predict_task(
    task: Task, predict: Callable[..., Iterable[tuple[int, str]]]
) -> list[dict[str, Any]]:
    """Predict and score a task's test examples, split over the processes. Return a row each."""
    by_length = sorted(range(len(task.test)), key=lambda i: len(task.test[i].prompt_ids))
    share, rows = by_length[rank() :: world_size()], []
    predictions = predict([task.test[i] for i in share], partial(complete_answer, task.metric))
    label = f"score {task.name}"
    for i, text in progress(label, len(share), predictions, unit="example", leave=False):
        example = task.test[share[i]]
        row: Row = {"prompt": example.prompt, "answer": example.answer, "prediction": text}
        if example.source:
            row["source"] = example.source
        if example.references:
            row["references"] = example.references
        row["score"] = _score_of(task, example, text)
        rows.append((share[i], row))
    gathered = dict(pair for part in gather(rows) for pair in part)
    return [gathered[i] for i in range(len(task.test))]


def _score_of(task: Task, example: Example, prediction: str) -> float:
    if task.metric != "own":
        return score(task.metric, prediction, example.answers, example.source or example.prompt)
    assert task.own_metric, "opening a run has checked this"
    scores = [task.own_metric(prediction, answer) for answer in example.answers]
    if not all(isinstance(value, Real) and 0 <= value <= 100 for value in scores):
        raise InputError(f"the metric of {task.name} gave {scores}; return a number from 0 to 100")
    return float(max(scores))


def task_score(task: Task, predict: Predictor) -> float:
    return fmean(row["score"] for row in predict_task(task, predict))


def _ask_general_questions(run: Run, when: str, task: Task, predict: Predictor) -> None:
    if records.stored_general_answers(run.folder, when):
        return
    metric = "edit" if run.settings["chat_template"] else "exact"  # "exact" stops after one line
    asked = replace(task, name="general questions", metric=metric, test=task.general_questions)
    rows = predict_task(asked, partial(predict, limit=questions.ANSWER_TOKENS))
    answers = [
        {"question": question, "answer": row["prediction"]}
        for question, row in zip(questions.QUESTIONS, rows, strict=True)
    ]
    write_json(run.folder / f"general-{when}.json", {"answers": answers})


def _measure_loss(run: Run, stage: int, task: Task, predict: Predictor) -> None:
    """Store the loss on a task's plain documents, even if it is scored on questions as well."""
    windows = draw([example for example in task.train if example.is_text], LOSS_WINDOWS, ("loss",))
    examples = task.test if task.metric == "loss" else windows
    if examples and records.stored_loss(run.folder, stage, task) is None:
        write_json(records.loss_path(run.folder, stage, task), {"loss": predict.loss(examples)})


def _as_lines(rows: Iterable[Row]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def score_stage(run: Run, stage: int, tasks: Sequence[Task], predict: Predictor) -> None:
    """Score every task, once `stage` tasks are learned. A resumed run keeps its stored scores."""
    is_in_turn = run._task in [task.name for task in tasks]  # False if all are trained at once
    start = run.config["inherited_tasks"]
    if tasks[-1].general_questions and (stage in (0, start, len(tasks)) or not is_in_turn):
        when = {start: "start", 0: "before"}.get(stage, "after")
        _ask_general_questions(run, when, tasks[-1], predict)
    if stage > start:  # for the verdict, on whether what was just trained on is learned
        for task in tasks[stage - 1 : stage] if is_in_turn else tasks:
            if task.trained_sample and not records.row_scores(run.folder, "trained", task):
                rows = predict_task(replace(task, test=task.trained_sample), predict)
                write_text(records.predictions_path(run.folder, "trained", task), _as_lines(rows))
    if run.config["skip_between"] and is_in_turn and start < stage < len(tasks):
        tasks = tasks[stage - 1 : stage]
    elif run.config["skip_untrained"] and (not stage or is_in_turn):
        tasks = tasks[:stage]
    tasks = [task for task in tasks if task.test]  # later tasks may have corrected all its rows
    for task in tasks:
        _measure_loss(run, stage, task, predict)
        if task.metric == "loss" or records.stored_score(run.folder, stage, task) is not None:
            continue
        text = ""
        if is_already_learned(run):  # no step was taken, so the weights are those of the start
            text = broadcast_file(records.predictions_path(run.folder, 0, task)).decode()
        if not text:
            text = _as_lines(predict_task(task, predict))
        write_text(records.predictions_path(run.folder, stage, task), text)
    if tasks := [task for task in tasks if task.metric != "loss"]:
        scores = {task.name: records.stored_score(run.folder, stage, task) for task in tasks}
        track(run, "score", scores)
        label = f"stage {stage}" if stage else "zero-shot"
        marks = {task.name: " (a training score)" for task in tasks if task.split == "train"}
        shown = [f"{name} {value:.1f}{marks.get(name, '')}" for name, value in scores.items()]
        say(f"{label}: {', '.join(shown)}")


def finish(
    run: Run, tasks: Sequence[Task], stages: Sequence[str], buffer: int | None = None
) -> Results:
    """Write and print the results. `stages` names what was learned at stage 1, 2 and so on.

    `buffer` is how many examples the replay buffer held during the last task, if there is one.
    """
    folder, count = run.folder, len(stages)
    scores = [[records.stored_score(folder, k, task) for task in tasks] for k in range(count + 1)]
    run.results = {
        "format": FORMAT,
        "method": run.config["method"],
        "generated_data": run.config["data"] is None,
        "split": run.config["split"],
        "tasks": [task.name for task in tasks],
        "metrics": [task.metric for task in tasks],
        "training_scores": [task.name for task in tasks if task.split == "train"],
        "stages": list(stages),
        "zero_shot": scores[0],
        "R": scores[1:] or scores,
        "losses": records.losses(folder, tasks, count),
        "answer_formats": records.answer_formats(folder, tasks, count),
    }
    run.results |= _measures(run.results)
    if buffer is not None:
        run.results["buffer"] = buffer
    if system := latest_system_prompt(tasks):
        run.results["system"] = system
    if records.stored_general_answers(folder, "after"):
        run.results |= verdict(
            folder, run.settings, run.config["inherited_tasks"], tasks, run.results
        )
    if rank() == 0:
        write_pictures(folder, run.results)
    write_json(folder / "results.json", run.results)  # last, as it marks the run as finished
    track(run, "result", {name: run.results[name][-1] for name in MEASURES})
    if rank() == 0:
        (folder / "checkpoint.previous.pt").unlink(missing_ok=True)
    return report(run)


def _measures(results: dict[str, Any]) -> dict[str, Scores]:
    unscored = {j for j, metric in enumerate(results["metrics"]) if metric == "loss"}
    unscored |= {j for j, score in enumerate(results["R"][-1]) if score is None}
    return summarize(results["R"], results["zero_shot"], unscored)


def report(run: Run) -> Results:
    """Print a finished run's score matrix and measures, its files, and what to do next."""
    run.results |= _measures(run.results)
    return print_results(run)


def _score_matrix(path: Path) -> dict[str, object]:
    by_row = summarize(read_matrix(path))
    names = ("acc", "bwt", "forgetting")
    return {n: by_row[n][-1] for n in names} | {f"{n}_by_row": by_row[n] for n in names}


def _answers(row: Row, place: str) -> tuple[str, ...]:
    """A row's right answers: its `answer`, which may be a list, and any list of `references`."""
    if isinstance(row.get("answer"), dict):
        return (json.dumps(as_written(row["answer"])),)
    lists = [name for name in ("answer", "references") if isinstance(row.get(name), list)]
    answers = [text_field({name: item}, name, place) for name in lists for item in row[name]]
    if not answers or ("answer" in row and "answer" not in lists):
        answers.insert(0, text_field(row, "answer", place))
    return tuple(answers)


def _score_predictions(path: Path, metric: str) -> dict[str, object]:
    scores = []
    is_header = {"answer", "prediction"}.issubset
    for place, row in read_records(path, is_header, "answer and prediction"):
        given = [name for name in ("prompt", "source") if row.get(name) is not None]
        texts = {name: text_field(row, name, place) for name in given}
        answers, source = _answers(row, place), texts.get("source") or texts.get("prompt", "")
        if metric == "sari" and not source:
            raise InputError(f"{place}: sari needs the original text; add 'source' or 'prompt'")
        scores.append(score(metric, text_field(row, "prediction", place), answers, source))
    if not scores:
        raise InputError(f"{path} has no rows; add some with an answer and a prediction")
    return {"score": fmean(scores), "count": len(scores)}


def _score_run(folder: Path, given: Flags) -> dict[str, object]:
    import causal_lm  # slow to import, and only this command runs a model

    args = stored_flags(folder, given)
    learner = last_learner(folder)
    if learner is None and broadcast_json(folder / "results.json").get("stages") != []:
        raise InputError(f"{folder} has no saved learner; resume the run until a task ends")
    tasks = tasks_to_score(folder, vars(args))
    tokenizer = causal_lm.load_tokenizer(args, learner)
    tasks = data_prep.tokenize(tasks, tokenizer, args)
    predict = causal_lm.load_saved_learner(args, tasks, learner).predictor(tokenizer, args)
    scores = {task.name: task_score(task, predict) for task in tasks if task.metric != "loss"}
    return {
        "learner": learner and str(learner),
        "metrics": {task.name: task.metric for task in tasks},
        "scores": scores,
        "losses": {task.name: predict.loss(task.test) for task in tasks if task.metric == "loss"},
        "training_scores": [task.name for task in tasks if task.split == "train"],
        "acc": _mean(list(scores.values())),
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = FlagParser(__doc__)
    add = parser.add_command("matrix", "Compute Acc and BWT from a score matrix", "scores.csv")
    about = "table with a row of scores after each task, and task names in its first row and column"
    add("path", type=Path, metavar="FILE.csv", help=about)

    summary = "Compute the mean score of saved predictions"
    add = parser.add_command("predictions", summary, "FILE.jsonl --metric exact")
    add("path", type=Path, metavar="FILE.jsonl", help="file of rows with `answer` and `prediction`")
    add("--metric", choices=METRIC_NAMES, required=True, help="scoring rule; see docs/scores.md")

    add = parser.add_command("run", "Score the last model of a run again", "RUN --data DIR")
    add("path", type=Path, metavar="RUN", help="run folder; a flag left out keeps its value there")
    add("--data", nargs="+", metavar="PATH", help="files or folders to score (default: the run's)")
    add("--tasks", nargs="+", metavar="NAME[:METRIC]", help="tasks to score (default: the run's)")
    add("--split", choices=["test", "eval"], help="part of the data to score (default: the run's)")
    data_prep.add_field_flags(add)
    add("--model", help="name or folder of the base model, if it has moved (default: the run's)")
    add("--device", metavar="NAME", help="torch device (default: cuda, else mps, else cpu)")
    about = "number format of the frozen weights (default: the run's)"
    add("--dtype", choices=["float32", "bfloat16", "float16"], help=about)
    limit = partial(add, type=bounded(int, 1))
    limit("--max-test", help="most scored examples per task (default: the run's)")
    limit("--max-answer-tokens", help="longest generated answer, in tokens (default: the run's)")
    limit("--micro-batch-tokens", help="most tokens in one forward pass (default: the run's)")
    args = parser.parse_args(argv)
    if args.command == "matrix":
        output = _score_matrix(args.path)
    elif args.command == "predictions":
        output = _score_predictions(args.path, args.metric)
    else:
        output = _score_run(args.path, vars(args))
    show_json(output)


if __name__ == "__main__":
    launch(main, "nothing was written")
