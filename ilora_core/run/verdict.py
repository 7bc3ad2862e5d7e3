"""The verdict on a run, in plain words: what the model learned, and what it kept."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from ilora_core.cli import Flags

_ENOUGH_KEPT = 0.85  # of an earlier score; below that, the run advises against using the model
_FEWEST_RIGHT = 10  # a model that knows fewer of the general questions cannot be judged by them


def verdict(
    config: Flags,
    results: Mapping[str, Any],
    log: Sequence[Mapping[str, Any]],
    before: Sequence[bool],
    after: Sequence[bool],
) -> dict[str, object]:
    """The sentences, and whether the model lost much.

    `before` and `after` say which general questions were answered rightly.
    """
    sentences: list[str] = []
    advice: list[str] = []
    tasks, R = results["tasks"], results["R"]
    for j, task in enumerate(tasks):
        if loss := results.get("losses", {}).get(task):
            losses = [value for value in loss["by_stage"] if value is not None]
            change = f"went from {losses[0]:.2f} to" if len(losses) > 1 else "is"
            sentences.append(f"{task}: its {loss['kind']} {change} {losses[-1]:.2f}.")
        if results["metrics"][j] == "loss":
            sentences.append("A loss does not show what it can answer; see docs/documents.md.")
            continue
        kind = "training score" if task in results["training_scores"] else "score on unseen rows"
        measure, now = f"{kind} ({results['metrics'][j]})", R[-1][j]
        if j == len(tasks) - 1 or len(R) == 1:
            start = results["zero_shot"][j]
            change = "is" if start is None else f"went from {start:.0f} to"
            sentences.append(f"{task}: its {measure} {change} {now:.0f}.")
        elif then := R[j][j]:
            change = f"{then:.0f} when it was learned, and {now:.0f} now"
            sentences.append(f"{task} keeps {now / then:.0%} of its {measure}: {change}.")
            if now / then < _ENOUGH_KEPT and not advice:
                advice.append(f"Much of an earlier task is lost. {_more_replay(config)}")
    if _is_still_improving([line["loss"] for line in log if line["task"] == log[-1]["task"]]):
        sentences.append("The loss was still falling fast at the end, so more --epochs would help.")

    if sum(before) < _FEWEST_RIGHT:
        known = f"Before training it answered only {sum(before)} of {len(before)} general questions"
        sentences.append(f"{known}, so they cannot show whether it forgot.")
    else:
        counts = f"{sum(after)} of {len(after)} general questions, against {sum(before)}"
        sentences.append(f"The model answers {counts} before training.")
        if sum(after) / sum(before) < _ENOUGH_KEPT:
            advice.append(f"It has lost much of what it knew. {_more_guard(config)}")
    return {"verdict": sentences + advice, "lost_much": bool(advice)}


def _is_still_improving(losses: Sequence[float]) -> bool:
    """Whether the mean loss of the last fifth of the steps lies well below the fifth before it."""
    fifth = len(losses) // 5
    if not fifth:
        return False
    earlier, last = fmean(losses[-2 * fifth : -fifth]), fmean(losses[-fifth:])
    return earlier - last > max(0.1, 0.15 * earlier)


def _more_replay(config: Flags) -> str:
    if "replay_share" not in config:
        return "Train with ilora.py, which replays the earlier tasks."
    share = (1 + (config["replay_share"] or 0)) / 2
    return f"Train again in another --out, with --replay-share {min(share, 0.9):g}."


def _more_guard(config: Flags) -> str:
    if "kl_weight" not in config:
        return "Train with ilora.py, which holds the model to its own answers."
    if config.get("own_samples") == 0:
        return "Train again in another --out, with --own-samples 128."
    return f"Train again in another --out, with --kl-weight {max(3 * config['kl_weight'], 3):g}."
