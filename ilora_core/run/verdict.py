"""The verdict on a run, in plain words: what the model learned, and what it kept.

It claims only what the scored rows can show. A change is measured row by row, from the model that
this run began with, and is called chance if its 95% interval includes zero.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from ilora_core.cli import Flags
from ilora_core.data.examples import Task
from ilora_core.run import records
from ilora_core.scoring.seeds import t_interval

_ENOUGH_KEPT = 0.85  # of an earlier score; below that, the run advises against using the model
_LEARNED = 70  # rows that were trained on and score less are not learned
_FEWEST_ROWS = 5  # with fewer, even a change in every row may be chance
_FEWEST_RIGHT = 10  # a model that knows fewer of the general questions cannot be judged by them


def verdict(
    folder: Path, flags: Flags, start: int, tasks: Sequence[Task], results: Mapping[str, Any]
) -> dict[str, object]:
    """The sentences, and whether the model lost much. The run began at stage `start`."""
    sentences, advice, lost_much = [], [], False
    last = len(results["stages"])
    for j, task in enumerate(tasks):
        if loss := results["losses"].get(task.name):
            first, now = loss["by_stage"][start], loss["by_stage"][-1]
            change = "is" if first is None or not last else f"went from {first:.2f} to"
            sentences.append(f"{task.name}: its {loss['kind']} {change} {now:.2f}.")
        if task.metric == "loss":
            sentences.append("A loss does not show what it can answer; see docs/fine-tune.md.")
            continue
        if not task.test:
            sentences.append(f"{task.name}: later tasks have taken over all its scored rows.")
            continue
        learned_at = min(j + 1, last)
        before, learned, now = (
            records.row_scores(folder, k, task) for k in (start, learned_at, last)
        )
        sentences.append(_change(task, before if last else [], now))
        if start != learned_at != last and learned:
            sentences[-1] += f" It was {fmean(learned):.0f} just after that task was learned."
        is_lower = learned and fmean(now) < _ENOUGH_KEPT * fmean(learned)
        if is_lower and not _is_chance(task, learned, now) and not lost_much:
            advice.append(f"Much of {task.name} is lost. {_more_replay(flags, tasks[-1], results)}")
            lost_much = True
        if last and j >= max(start, len(flags["already_learned"] or [])):
            sentences += _trained_rows(folder, task, learned)

    original, begun, after = (
        records.stored_general_answers(folder, when) for when in ("before", "start", "after")
    )
    known = max(sum(original), sum(begun))
    if known < _FEWEST_RIGHT:
        few = f"Before training it answered only {known} of {len(original)} general questions"
        sentences.append(f"{few}, so they cannot show whether it forgot.")
    else:
        counts = f"{sum(after)} of {len(after)} general questions, against"
        if begun:
            counts += f" {sum(begun)} before this run, and {sum(original)} before any training"
        else:
            counts += f" {sum(original)} before training"
        sentences.append(f"The model answers {counts}.")
        if sum(after) < _ENOUGH_KEPT * known:
            advice.append(f"It has lost much of what it knew. {_more_own_samples(flags)}")
            lost_much = True
    return {"verdict": sentences + advice, "lost_much": lost_much}


def _change(task: Task, before: Sequence[float], now: Sequence[float]) -> str:
    rows = f"{len(now)} row" if len(now) == 1 else f"{len(now)} rows"
    kind = (
        f"training score on {rows}"
        if task.split == "train"
        else f"score on {rows} unseen in training"
    )
    measure = f"{task.name}: its {kind} ({task.metric})"
    if not before:
        return f"{measure} is {fmean(now):.0f}."
    sentence = f"{measure} went from {fmean(before):.0f} to {fmean(now):.0f}."
    if round(fmean(before)) == round(fmean(now)) or not _is_chance(task, before, now):
        return sentence
    if len(now) < _FEWEST_ROWS:
        return f"{sentence} With so few rows, that change is within chance."
    changes = [b - a for a, b in zip(before, now, strict=True)]
    change = f"{fmean(changes):+.1f} ± {t_interval(changes):.1f}"
    return f"{sentence} That change, {change}, is within chance."


def _is_chance(task: Task, before: Sequence[float], now: Sequence[float]) -> bool:
    """Whether other rows of the same kind might well show no such change."""
    if task.split == "train" and len(now) >= len({example.prompt for example in task.train}):
        return False  # there are no other rows
    changes = [b - a for a, b in zip(before, now, strict=True)]
    return len(changes) < _FEWEST_ROWS or abs(fmean(changes)) <= t_interval(changes)


def _trained_rows(folder: Path, task: Task, learned: Sequence[float]) -> list[str]:
    """Say whether the trained rows are learned, and what to do if that is not enough."""
    is_whole = task.split == "train"
    scores = learned if is_whole else records.row_scores(folder, "trained", task)
    if not scores:
        return []
    rows = (
        "those rows" if is_whole else f"its trained rows: {len(scores)} score {fmean(scores):.0f}"
    )
    if fmean(scores) < _LEARNED:
        fix = f"train again in another --out, with --epochs {2 * task.epochs}"
        return [f"  It has not learned {rows}. For it to give those answers as written, {fix}."]
    if not is_whole and learned and fmean(learned) < fmean(scores) / 2:
        fix = "If each row is a fact of its own, train again with --train-all."
        return [f"  It has learned {rows}. That helps little with the unseen ones. {fix}"]
    return [f"  It has learned {rows}."]


def _more_replay(flags: Flags, last: Task, results: Mapping[str, Any]) -> str:
    if "replay_share" not in flags:
        return "Train with ilora.py, which replays the earlier tasks."
    buffer = results.get("buffer", 1)
    if not buffer:
        return "Train all tasks again in another --out, with a --memory-size above 0."
    share = flags["replay_share"]
    if share is None:  # the buffer was shuffled in with the task's rows
        share = buffer / (buffer + len(last.train))
    more = min((1 + share) / 2, 0.99)
    fix = f"Train again in another --out, with --replay-share {more:.2f}."
    return f"Old rows were {share:.0%} of each batch. {fix}"


def _more_own_samples(flags: Flags) -> str:
    if "kl_weight" not in flags:
        return "Train with ilora.py, which holds the model to its own answers."
    if flags.get("own_samples") == 0:
        return "Train again in another --out, with --own-samples 128."
    return f"Train again in another --out, with --kl-weight {max(3 * flags['kl_weight'], 3):g}."


def some_answers(folder: Path, config: Flags, results: Mapping[str, Any]) -> list[str]:
    """The last task's best, middle and worst answer, each beside that from before this run.

    They are only printed. The verdict itself goes into a model card, which must hold no row.
    """
    stages = config["inherited_tasks"], len(results["stages"])
    before, now = (records.stored_rows(folder, k, results["tasks"][-1]) for k in stages)
    if not now or not stages[1]:
        return []
    ranked = sorted(range(len(now)), key=lambda i: -now[i]["score"])
    lines = ["", "Its best answer, a middle one and its worst:"]
    for i in dict.fromkeys([ranked[0], ranked[len(ranked) // 2], ranked[-1]]):
        question = now[i]["prompt"].removesuffix("\nassistant:").rpartition("\nuser: ")[2]
        texts = {"asked": question, "wanted": now[i]["answer"]}
        if before:
            texts["before"] = before[i]["prediction"]
        texts["now"] = now[i]["prediction"]
        lines += ["", *(f"  {label:7} {_one_line(text)}" for label, text in texts.items())]
    return lines


def _one_line(text: str) -> str:
    line = "".join(sign for sign in " ".join(text.split()) if sign.isprintable())
    return line if len(line) <= 120 else line[:117] + "..."
