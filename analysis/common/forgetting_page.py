"""Present the results of forgetting.py as a table, a picture and a web page."""

import json
from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import Any, NotRequired, TypedDict

from matplotlib.figure import Figure

from analysis.common import style
from analysis.common.intervals import share_interval
from ilora_core.scoring.questions import INSTRUCTIONS, QUESTIONS, is_followed, is_right


class Measured(TypedDict):
    """The results of one model: the base (scale 0), the tuned one (scale 1), or a blend of them."""

    scale: float
    kl: float  # KL(base ‖ this model), in nats per token
    agreement: float  # the share of tokens at which both rank the same one first
    questions: float  # the percentage of the built-in questions that it gets right
    task_score: NotRequired[float]
    text_loss: dict[str, float]  # by file
    answers: list[str]


class Answer(TypedDict):
    prompt: str
    base: str
    tuned: str


_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>How much the model changed</title>
<style>
body {{ font: 15px/1.45 system-ui, sans-serif; max-width: 64em; margin: 2em auto; padding: 0 1em }}
table {{ border-collapse: collapse; margin: 1em 0; width: 100%; table-layout: fixed }}
th, td {{ border-bottom: 1px solid #ccc; padding: .35em .7em; text-align: left;
  vertical-align: top; white-space: pre-wrap; overflow-wrap: anywhere }}
img {{ max-width: 100% }}
</style>
<h1>How much the model changed</h1>
<p><b>{tuned}</b> against its base, <b>{base}</b>.</p>
{scores}
{meaning}
<img src="forgetting.png" alt="The table's scores, drawn against the KL">
<h2>Answers</h2>
{answers}
</html>
"""


def score_rows(models: Sequence[Measured]) -> list[list[str]]:
    """Make the table, with a row for each measure and a column for each scale."""
    names = {0.0: "base", 1.0: "tuned"}
    rows = [
        ["", *(names.get(m["scale"], f"scale {m['scale']:g}") for m in models)],
        ["KL from the base", *(f"{m['kl']:.3f}" for m in models)],
        ["same top token, %", *(f"{100 * m['agreement']:.1f}" for m in models)],
        ["general questions right, %", *(f"{m['questions']:.1f}" for m in models)],
    ]
    if "task_score" in models[0]:
        rows.append(["task score", *(f"{m['task_score']:.1f}" for m in models)])
    for name in models[0]["text_loss"]:
        losses = [m["text_loss"].get(name) for m in models]
        rows.append([f"loss on {name}", *("" if x is None else f"{x:.3f}" for x in losses)])
    return rows


def meaning(results: Mapping[str, Any]) -> list[str]:
    """Say how many answers turned from right to wrong, and how to read the table."""
    system = json.dumps(results["system"], ensure_ascii=False)
    answers = {answer["prompt"]: answer for answer in results["answers"]}
    return [
        f"The system prompt was {system}." if results["system"] else "No system prompt was given.",
        _turned("General questions", [answers[text] for text in QUESTIONS], is_right),
        _turned("Instructions", [answers[text] for text in INSTRUCTIONS], is_followed),
        f"The KL divergence is taken on {results['samples']} texts that the base model wrote. It "
        "is 0 if both models predict every token alike, and grows as they differ.",
        "A column such as scale 0.5 is the base model with that share of the change.",
    ]


def _turned(name: str, answers: Sequence[Answer], is_good: Callable[[str, str], bool]) -> str:
    pairs = [(is_good(a["prompt"], a["base"]), is_good(a["prompt"], a["tuned"])) for a in answers]
    lost, gained = pairs.count((True, False)), pairs.count((False, True))
    known = lost + pairs.count((True, True))
    if not known:
        return f"{name}: the base model got none of {len(pairs)} right, and the tuned one {gained}."
    low, high = share_interval(lost, known)
    share = f"{lost / known:.0%}, with a 95% interval from {low:.0%} to {high:.0%}"
    return (
        f"{name}: the base model got {known} of {len(pairs)} right. Of those, {lost} turned wrong "
        f"({share}). Of the others, {gained} turned right."
    )


def answer_lines(answers: Sequence[Answer]) -> list[str]:
    """Format answers for a terminal. They are quoted, so that escape codes have no effect."""
    lines = []
    for answer in answers:
        prompt, base, tuned = (json.dumps(text, ensure_ascii=False) for text in answer.values())
        lines += ["", prompt, f"  base:  {base}", f"  tuned: {tuned}"]
    return lines


def _html_table(rows: Sequence[Sequence[str]]) -> str:
    lines = ["".join(f"<th>{escape(cell)}</th>" for cell in rows[0])]
    lines += ["".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows[1:]]
    return "<table>\n" + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table>"


def page(results: Mapping[str, Any]) -> str:
    rows = [[answer["prompt"], answer["base"], answer["tuned"]] for answer in results["answers"]]
    return _PAGE.format(
        base=escape(results["base"]),
        tuned=escape(results["tuned"]),
        scores=_html_table(score_rows(results["scales"])),
        meaning="\n".join(f"<p>{escape(sentence)}</p>" for sentence in meaning(results)),
        answers=_html_table([["prompt", "base model", "tuned model"], *rows]),
    )


def draw(models: Sequence[Measured]) -> Figure:
    """Draw the task's score and the general questions' score against the KL, for each scale."""
    curves = {"general questions right, %": [m["questions"] for m in models]}
    if "task_score" in models[0]:
        curves = {"task score": [m["task_score"] for m in models]} | curves
    figure = style.figure(1 + 4 * len(curves), 3.6)
    drifts = [m["kl"] for m in models]
    panels = figure.subplots(1, len(curves), squeeze=False)[0]
    for axes, (label, scores) in zip(panels, curves.items(), strict=True):
        axes.plot(drifts, scores, color="#c1272d", marker="o", clip_on=False)
        for n, (model, point) in enumerate(
            zip(models, zip(drifts, scores, strict=True), strict=True)
        ):
            offset = (4, 6) if n % 2 else (4, -13)  # neighbours may nearly coincide
            axes.annotate(f"×{model['scale']:g}", point, offset, textcoords="offset points")
        axes.set(xlabel="KL from the base, nats per token", ylabel=label, ylim=(-8, 108))
        axes.margins(x=0.12)
        axes.grid(alpha=0.3)
    figure.suptitle("From the base model (×0) to the tuned one (×1)", fontsize=11)
    return figure
