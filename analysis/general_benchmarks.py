"""Score finished runs and their base model on general benchmarks, to see what training has cost.

    torchrun analysis/general_benchmarks.py runs/seq --mmlu DIR --piqa DIR --out figures

MMLU asks multiple-choice questions on school and professional subjects, BBH (BIG-Bench Hard) sets
reasoning problems, and PIQA asks about everyday physics. `data_prep.py download` fetches them. A
question comes after a few solved examples, called shots: five in MMLU, three in BBH, none in PIQA.

MMLU is scored twice: by the likeliest of the four letters, and by what the model writes. If only
the second score falls, the model has lost the answer format and not the knowledge. This is Table 4
of the I-LoRA paper. See docs/benchmarks.md.
"""

import argparse
import re
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from matplotlib.figure import Figure
from transformers import PreTrainedTokenizerBase

import causal_lm
import data_prep
import eval
from analysis.common import runs, style
from analysis.common.benchmark_files import Subject, final_answer, read_bbh, read_mmlu, read_piqa
from analysis.common.intervals import share_interval
from data_prep import Example, InputError, bounded, say
from ilora_core.data.template import cut_middle, encode
from ilora_core.data.tokens import encode_prompts
from ilora_core.model.checks import check_logits
from ilora_core.model.fast.cache import prefixed_batches
from ilora_core.run.base_model import model_digest
from ilora_core.run.processes import rank
from ilora_core.run.report import drawable
from ilora_core.scoring.metrics import choice, exact

# The table's columns: a benchmark, and a way of scoring it.
COLUMNS = {
    "MMLU": ("mmlu", "likelihood"),
    "MMLU, generated": ("mmlu", "generation"),
    "BBH": ("bbh", "generation"),
    "PIQA": ("piqa", "likelihood"),
}


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    add = parser.add_argument
    about = (
        "the folders of finished runs; each is scored as it was after its last task (default: "
        "score only --model)"
    )
    add("runs", nargs="*", type=Path, metavar="RUN", help=about)
    about = "MMLU's folder, which holds dev/ and test/ (default: skip MMLU)"
    add("--mmlu", type=Path, metavar="DIR", help=about)
    about = "BBH's folder, which holds bbh/ and cot-prompts/ (default: skip BBH)"
    add("--bbh", type=Path, metavar="DIR", help=about)
    about = "PIQA's folder, which holds valid.jsonl and valid-labels.lst (default: skip PIQA)"
    add("--piqa", type=Path, metavar="DIR", help=about)
    about = "the subjects of MMLU and BBH to score, named as their files are (default: all)"
    add("--subjects", nargs="+", metavar="NAME", help=about)
    about = "score only this many questions from the start of each subject (default: all)"
    add("--max-test", type=bounded(int, 1), help=about)
    about = "in BBH, let the model reason step by step before it answers"
    add("--chain-of-thought", action="store_true", help=about)
    about = (
        "whether to ask through the model's chat template, with the shots and the question as one "
        "message (default: as each run was trained)"
    )
    add("--chat-template", action=argparse.BooleanOptionalAction, help=about)
    about = "the most tokens in a prompt; a subject whose prompts are longer gets fewer shots"
    add("--max-prompt-tokens", type=bounded(int, 8), default=4096, help=about)
    about = (
        "the most tokens that the model may write for an answer (default: 16 in MMLU and 128 in "
        "BBH, or 1024 with --chain-of-thought)"
    )
    add("--max-answer-tokens", type=bounded(int, 1), help=about)
    runs.add_flags(parser)
    return parser.parse_args(argv)


def read_subjects(args: argparse.Namespace) -> list[Subject]:
    if not (args.mmlu or args.bbh or args.piqa):
        raise InputError("no benchmark is named; pass --mmlu DIR, --bbh DIR or --piqa DIR")
    subjects = read_mmlu(args.mmlu) if args.mmlu else []
    if args.bbh:
        subjects += read_bbh(args.bbh, args.chain_of_thought)
    if unknown := set(args.subjects or []) - {subject.name for subject in subjects}:
        raise InputError(f"--subjects: no {min(unknown)} in --mmlu or --bbh; name it as its file")
    subjects = [s for s in subjects if not args.subjects or s.name in args.subjects]
    if args.piqa:
        subjects += read_piqa(args.piqa)
    return [replace(s, questions=s.questions[: args.max_test]) for s in subjects]


# Scoring


def few_shot(
    subject: Subject, tokenizer: PreTrainedTokenizerBase, limit: int, chat_template: bool = False
) -> tuple[list[Example], int]:
    """Put as many shots before each question as fit the longest. Also return their number."""
    for shots in range(len(subject.shots), -1, -1):
        context = subject.header + "".join(subject.shots[:shots])
        texts = [context + question.text for question in subject.questions]
        encoded = encode_prompts(tokenizer, texts, chat_template)
        if max(map(len, encoded)) <= limit:
            break
    if shots < len(subject.shots):
        say(f"{subject.name}: {shots} shots fit in {limit} tokens")
    prompts = [cut_middle(ids, limit) for ids in encoded]
    return [Example("", "", prompt_ids=prompt) for prompt in prompts], shots


@torch.no_grad()
def log_likelihoods(
    learner: causal_lm.Learner,
    examples: Sequence[Example],
    options: Sequence[Sequence[Sequence[int]]],
    max_tokens: int,
) -> list[list[float]]:
    """Return the log-probability of each option of each example. Shared shots are read once."""
    found: list[list[float]] = [[] for _ in examples]
    model, room = learner.model, max((len(ids) for own in options for ids in own), default=0)
    for indices, group, soft in learner.groups(examples, max_tokens):
        for rows, prefix in prefixed_batches(model, group, room, max_tokens, soft):
            pairs = [(i, ids) for i in rows for ids in options[indices[i]]]
            batch = [replace(group[i], answer_ids=tuple(ids)) for i, ids in pairs]
            losses = causal_lm.token_losses(model, batch, soft, prefix).cpu()
            check_logits(losses)
            parts = losses.split([len(ids) for _, ids in pairs])
            for (i, _), part in zip(pairs, parts, strict=True):
                found[indices[i]].append(-part.sum().item())
    return found


def before_next_question(text: str) -> str | None:
    return text.split("\nQ:")[0] if "\nQ:" in text else None


def _first_line(text: str) -> str | None:
    line, newline, _ = text.lstrip().partition("\n")
    return line if newline else None


def is_right(text: str, answer: str) -> bool:
    is_letter = re.fullmatch(r"[A-D]|\([A-Z]\)", answer)
    return (choice if is_letter else exact)(text, answer) > 0


def score_subject(
    load: Callable[[], causal_lm.Learner],
    tokenizer: PreTrainedTokenizerBase,
    args: argparse.Namespace,
    subject: Subject,
) -> dict[str, Any]:
    learner, reasons = load(), args.chain_of_thought and subject.benchmark == "bbh"
    ways = [way for benchmark, way in COLUMNS.values() if benchmark == subject.benchmark]
    chat = args.chat_template
    # A space comes before the answer, unless the answer starts a chat turn or a decoder's text.
    space = "" if chat or learner.model.config.is_encoder_decoder else " "
    texts = [[space + option for option in question.options] for question in subject.questions]
    options = [encode(tokenizer, own) for own in texts]
    usual = 16
    if subject.benchmark == "bbh":
        usual = 1024 if reasons else 128
    [(_, [probe], _)] = learner.groups([Example("", "", prompt_ids=(0,))], 1)
    soft = len(probe.prompt_ids) - 1  # the tokens that a prompt method puts first
    positions = (getattr(learner.model.config, "max_position_embeddings", None) or 10**9) - soft
    answer_tokens = min(args.max_answer_tokens or usual, positions // 2)
    room = max([answer_tokens, *(len(ids) for own in options for ids in own)])
    if positions - room < 8:
        raise InputError(
            f"{subject.name}: an option fills the model's positions; use another model"
        )
    limit = min(args.max_prompt_tokens, positions - room)
    examples, shots = few_shot(subject, tokenizer, limit, chat)

    share = slice(rank(), None, eval.world_size())
    rows: list[dict[str, Any]] = [{"answer": q.answer} for q in subject.questions[share]]
    if "likelihood" in ways:
        max_tokens = causal_lm.micro_batch_tokens(learner.model, args)
        found = log_likelihoods(learner, examples[share], options[share], max_tokens)
        for row, question, values in zip(rows, subject.questions[share], found, strict=True):
            best = question.options[values.index(max(values))]
            row |= {"log_likelihoods": values, "likelihood": best == question.answer}
    if "generation" in ways:
        limited = argparse.Namespace(**vars(args) | {"max_answer_tokens": answer_tokens})
        stop = before_next_question if reasons else _first_line
        for i, text in learner.predictor(tokenizer, limited)(examples[share], stop):
            stated = final_answer(text) if reasons else text
            rows[i] |= {"text": text, "generation": is_right(stated, rows[i]["answer"])}
    parts = eval.gather(rows)
    rows = [parts[i % len(parts)][i // len(parts)] for i in range(len(examples))]
    scores = {way: 100 * fmean(row[way] for row in rows) for way in ways}
    return scores | {"count": len(rows), "shots": shots, "questions": rows}


def score_learner(
    args: argparse.Namespace,
    folder: Path | None,
    subjects: Sequence[Subject],
    output: runs.Output,
    number: int,
) -> dict[str, Any]:
    tokenizer = causal_lm.load_tokenizer(args, folder)
    unlimited = argparse.Namespace(**vars(args) | {"max_answer_tokens": 0})  # set per subject
    # The model is loaded on first use, so a resumed analysis skips one that it has already scored.
    load = cache(partial(causal_lm.load_saved_learner, unlimited, [], folder))
    found: dict[str, dict[str, Any]] = {subject.benchmark: {} for subject in subjects}
    for subject in eval.progress(
        str(folder or args.model), len(subjects), subjects, unit="subject"
    ):
        measure = partial(score_subject, load, tokenizer, args, subject)
        key = f"{number}-{subject.benchmark}-{subject.name}"
        found[subject.benchmark][subject.name] = output.part(key, measure)
    scores = {}
    for column, (benchmark, way) in COLUMNS.items():
        if rows := list(found.get(benchmark, {}).values()):  # each question counts alike
            scores[column] = fmean([row[way] for row in rows], [row["count"] for row in rows])
    scores["mean"] = fmean(score for column, score in scores.items() if "," not in column)
    return {"scores": scores, "subjects": found}


# Results


def tables(results: dict[str, Any]) -> list[str]:
    """Make the table of benchmarks, and a table of subjects for each score of MMLU and BBH."""
    models = results["models"]
    rows = [["model", *models[0]["scores"]]]
    rows += [[m["label"], *(f"{score:.1f}" for score in m["scores"].values())] for m in models]
    found = [style.markdown(rows)]
    for column, (benchmark, way) in COLUMNS.items():
        if benchmark != "piqa" and column in models[0]["scores"]:
            rows = [[column, "questions", *(model["label"] for model in models)]]
            for name, first in models[0]["subjects"][benchmark].items():
                scores = [f"{model['subjects'][benchmark][name][way]:.1f}" for model in models]
                rows.append([name, str(first["count"]), *scores])
            found.append(style.markdown(rows))
    return found


def draw(results: dict[str, Any]) -> Figure:
    """Draw a dot for each score, with Wilson's 95% interval for that number of questions."""
    models = results["models"]
    columns = [column for column in COLUMNS if column in models[0]["scores"]]
    figure = style.figure(2 + 2.2 * len(columns), 1.3 + 0.35 * len(models))
    panels = figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]
    looks = style.looks([model["method"] for model in models])
    for axes, column in zip(panels, columns, strict=True):
        n = sum(row["count"] for row in models[0]["subjects"][COLUMNS[column][0]].values())
        for y, (model, look) in enumerate(zip(models, looks, strict=True)):
            p = model["scores"][column] / 100
            ends = [100 * end for end in share_interval(round(p * n), n)]
            axes.plot(ends, [y, y], color=look["color"])
            axes.plot(100 * p, y, markersize=8, **look)
        axes.axvline(models[0]["scores"][column], color="grey", linestyle=":", linewidth=1)
        axes.set_title(f"{column}\n{n} questions", fontsize=10)
        axes.set(xlabel="accuracy, 95% interval", ylim=(len(models) - 0.5, -0.5))
    labels = [drawable(model["label"], f"row {n}") for n, model in enumerate(models, 1)]
    panels[0].set_yticks(range(len(models)), labels)
    return figure


def _base_flags(given: argparse.Namespace, first: argparse.Namespace | None) -> dict[str, object]:
    """Return the base model's flags. Its name and precision are as given, or the first run's."""
    flags = runs.default_flags()
    for name in ("model", "dtype", "device", "quantize", "micro_batch_tokens"):
        flags[name] = getattr(given, name, None) or getattr(first, name, None) or flags.get(name)
    if first and not given.model:
        flags["revision"] = first.revision
    return flags | {"chat_template": False}


def main(argv: Sequence[str] | None = None) -> None:
    given = parse_flags(argv)
    finished, subjects = runs.read_runs(given.runs), read_subjects(given)
    if given.chat_template is None:
        del given.chat_template  # each run then keeps its own setting
    own = ("chain_of_thought", "chat_template", "max_prompt_tokens", "max_answer_tokens")
    changes = {name: getattr(given, name) for name in own if name in given} | {"full_text": False}
    rows: list[tuple[str, str, argparse.Namespace, Path | None]] = []
    for run in finished:
        runs.require_learners(run.learners[-1:])
        folder = run.learners[-1] if run.learners else None
        rows.append((run.label, run.flags["method"], runs.flags_of(run, given, **changes), folder))
    base = _base_flags(given, rows[0][2] if rows else None) | changes
    # The chat template alone changes scores, so the base model is asked in each way that a run is.
    forms = {args.chat_template for _, _, args, _ in rows} or {base["chat_template"]}
    for chat in sorted(forms, reverse=True):
        label = "base, chat template" if chat and len(forms) > 1 else "base"
        rows.insert(
            0, (label, "zero_shot", argparse.Namespace(**base | {"chat_template": chat}), None)
        )
    content = [model_digest(str(base["model"])), [astuple(subject) for subject in subjects]]
    if True in forms:
        content.append("chat template")
    output = runs.Output("general_benchmarks", given, finished, content)
    notes = [runs.described(run) for run in finished]
    if not output.results:
        models = []
        for number, (label, method, args, folder) in enumerate(rows):
            model = {"label": label, "method": method, "learner": str(folder or args.model)}
            models.append(model | score_learner(args, folder, subjects, output, number))
        results = {"models": models}
        output.finish(results, draw(results), md="\n\n".join([*tables(results), *notes]) + "\n")
    output.report(tables(output.results)[0], *notes)


if __name__ == "__main__":
    eval.launch(main, runs.RESUMES)
