"""Fine-tune a copy of BERT on each task of a benchmark, and score it.

Every model is fine-tuned in the same way, whichever method trained it on captions: all its weights
are trained, with the settings of Hugging Face's GLUE example. glue.py and superglue.py read their
files into the `Task`s defined here, and supply their own metrics and leaderboard formats.
"""

import argparse
import hashlib
import json
import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_

import data_prep
import eval
from bert_forgetting.common import corpus, encoder, flags, training
from data_prep import InputError, batch_at, token_count
from ilora_core.cli import show, table_lines
from ilora_core.model.checks import check_logits
from ilora_core.model.inputs import upload
from ilora_core.run.folder import Run, open_folder, release, write_config
from ilora_core.run.gradients import micro_batches
from ilora_core.run.migration import FORMAT
from ilora_core.run.storage import write_json, write_text

Scores = dict[str, float]  # by metric, from 0 to 100; a correlation may be negative
PARTS = 200  # for its interval, a task is scored this many times, each without a part of its items


@dataclass(frozen=True, slots=True)
class Item:
    """One example of a task. In multiple choice, it has one input for each option."""

    pairs: tuple[tuple[str, ...], ...]  # each is one text or two
    label: float | None  # a class, an option or a value; None in a test set
    question: Hashable  # its id in the file; MultiRC and ReCoRD have several items a question
    spans: tuple[tuple[int, int, int], ...] = ()  # (which text, first character, end)
    extra: Any = None  # what else the metric or the submission needs
    as_written: tuple[tuple[str, ...], ...] = ()  # `pairs` with a spreadsheet's quotes still on


@dataclass(frozen=True)
class Split:
    """Items to predict. It is scored if it has a `metric`, and saved if a `submission`."""

    task: str  # the name that its scores go under
    items: list[Item]
    metric: Callable[[list[Item], list[float]], Scores] | None = None
    submission: str = ""  # the leaderboard's name for the file
    format: Callable[[list[Item], list[float]], str] | None = None


@dataclass(frozen=True)
class Task:
    name: str
    classes: int  # 1 for regression, and for multiple choice, which scores each option
    train: list[Item]
    splits: list[Split] = field(default_factory=list)
    epochs: int = 3
    max_tokens: int = 128
    passage: int | None = None  # the text that a cut shortens; None for the longer one
    ranks: bool = False  # if set, predict how far class 1 leads class 0, to rank candidates by


def hub_files(data: Path, name: str, split: str) -> list[Path]:
    """Find a task's Parquet files, where Hugging Face has them: SST-2's are in sst2/."""
    return sorted(data.glob(f"{name.lower().replace('-', '')}/{split}-*.parquet"))


def present_tasks(data: Path, names: Sequence[str]) -> list[str]:
    return [name for name in names if (data / name).is_dir() or hub_files(data, name, "train")]


def parse_flags(
    doc: str | None, method: str, names: Sequence[str], argv: Sequence[str] | None
) -> argparse.Namespace:
    parser = data_prep.FlagParser(doc)
    encoder.add_flags(parser)
    flags.add_benchmark_flags(parser, names)
    eval.add_folder_flags(parser, checkpoint_every=500)
    args = encoder.resolve_flags(parser, method, argv)
    if not (args.data and Path(args.data).is_dir()):
        fix = "give the folder that holds the tasks' folders"
        raise InputError(f"--data {args.data or 'is missing'}: {fix}")
    args.tasks = args.tasks or present_tasks(Path(args.data), names)
    if not args.tasks:
        raise InputError(f"--data {args.data} has none of the folders {', '.join(names)}; check it")
    return args


# From text to logits


@dataclass(frozen=True)
class _Encoded:
    inputs: list[encoder.Tokens]
    spans: list[list[int]]  # the positions of each span's tokens
    label: float | None
    place: int  # the item's index in its split

    @property
    def ids(self) -> list[int]:
        return [i for tokens in self.inputs for i in tokens.ids]


def _encode(tokenizer: encoder.Tokenizer, task: Task, item: Item, place: int = 0) -> _Encoded:
    inputs, spans = [], []
    for pair in item.pairs:
        whole = tokenizer(
            *pair, split_special_tokens=True, return_offsets_mapping=True, verbose=False
        )
        owners, offsets = whole.sequence_ids(), whole["offset_mapping"]
        texts = [[i for i, owner in enumerate(owners) if owner == n] for n in (0, 1)]
        spans = [
            [i for i in texts[n] if offsets[i][0] < end and offsets[i][1] > start] or [0]
            for n, start, end in item.spans
        ]
        # Shorten the passage, or else the longer text, from its end. A span's tokens are never cut.
        spared = {i for span in spans for i in span}
        loose, cut = [[i for i in text if i not in spared] for text in texts], set[int]()
        while len(owners) - len(cut) > task.max_tokens and any(loose):
            passage = [] if task.passage is None else loose[task.passage]
            shortened = passage or max(reversed(loose), key=len)
            cut.add(shortened.pop())
        kept = [i for i in range(len(owners)) if i not in cut]
        types = whole.get("token_type_ids") or [0] * len(owners)
        inputs.append(
            encoder.Tokens([whole["input_ids"][i] for i in kept], [types[i] for i in kept])
        )
        spans = [[kept.index(i) for i in span] for span in spans]
    return _Encoded(inputs, spans, item.label, place)


class Classifier(nn.Module):
    """BERT's usual classifier, which reads the first token's state. ModernBERT's takes the mean.

    WiC and WSC ask about marked words, called spans. For them it also reads each span's mean state.
    """

    def __init__(self, model: encoder.Model, classes: int, spans: int) -> None:
        super().__init__()
        width, pooler = model.config.hidden_size, getattr(model, "pooler", None)
        self.model, self.pooler = model, getattr(pooler, "dense", pooler) or nn.Linear(width, width)
        self.dropout = nn.Dropout(getattr(model.config, "hidden_dropout_prob", 0.1))
        self.output = nn.Linear((1 + spans) * width, classes)
        nn.init.normal_(self.output.weight, std=0.02)
        nn.init.zeros_(self.output.bias)

    def forward(self, batch: Sequence[_Encoded]) -> Tensor:
        inputs, groups, start = [], [], 0
        takes_mean = getattr(self.model.config, "classifier_pooling", None) == "mean"
        for item in batch:
            for tokens in item.inputs:
                inputs.append(tokens)
                pooled = range(len(tokens.ids) if takes_mean else 1)
                groups += [[start + i for i in span] for span in (pooled, *item.spans)]
                start += len(tokens.ids)
        states = encoder.hidden_states(self.model, inputs, [i for group in groups for i in group])
        means = torch.stack([part.mean(0) for part in states.split([len(g) for g in groups])])
        means = means.unflatten(0, (len(inputs), -1))
        features = torch.cat([self.pooler(means[:, 0]).tanh(), means[:, 1:].flatten(1)], dim=1)
        return self.output(self.dropout(features)).view(len(batch), -1)  # options become classes


def _summed_loss(logits: Tensor, batch: Sequence[_Encoded]) -> Tensor:
    labels = [item.label for item in batch]
    if logits.shape[1] == 1:
        values = upload(np.array(labels), logits.device, torch.float32)
        return F.mse_loss(logits[:, 0], values, reduction="sum")
    return F.cross_entropy(logits, upload(np.array(labels), logits.device), reduction="sum")


@torch.no_grad()
def _predict(
    model: Classifier, tokenizer: encoder.Tokenizer, task: Task, split: Split, max_tokens: int
) -> list[float]:
    model.eval()
    found: list[tuple[int, float]] = []
    starts = range(0, len(split.items), 256)
    for start in eval.progress(f"predict {split.task}", len(starts), starts, leave=False):
        chunk = enumerate(split.items[start : start + 256], start)
        encoded = [_encode(tokenizer, task, item, place) for place, item in chunk]
        for batch in micro_batches(encoded, max_tokens):
            logits = model(batch)
            check_logits(logits)
            if task.ranks:
                values = logits[:, 1] - logits[:, 0]
            elif logits.shape[1] == 1:
                values = logits[:, 0]
            else:
                values = logits.argmax(-1)
            found += zip([item.place for item in batch], values.tolist(), strict=True)
    return [value for _, value in sorted(pair for part in eval.gather(found) for pair in part)]


# One task


def _fine_tune(
    args: argparse.Namespace, run: Run, task: Task, tokenizer: encoder.Tokenizer
) -> Classifier:
    torch.manual_seed(args.seed)
    base = encoder.load_model(args, with_vocabulary_head=False)
    model = Classifier(base, task.classes, len(task.train[0].spans)).to(base.device)
    theta, grad = training.flatten_trainable(model.parameters())
    state = {"theta": theta}
    steps = data_prep.step_count(task.train, args.batch_size, task.epochs)
    optimizer = torch.optim.AdamW([theta], weight_decay=0, fused=True)

    def task_loss(batch: Sequence[_Encoded]) -> Tensor:
        return _summed_loss(model(batch), batch)

    backward = training.backward_into(grad, base, args.micro_batch_tokens)
    eval.begin(run)

    for step in eval.resume_task(run, 0, task.name, steps, state, optimizer):
        items = batch_at(task.train, step, args.batch_size, (args.seed,))
        examples = [_encode(tokenizer, task, item) for item in items]

        grad.zero_()
        encoder.start_dropout(model, args.seed, step)
        loss = backward(task_loss, examples, len(examples))

        dist.all_reduce(grad)
        grad_norm = clip_grad_norm_(theta, 1.0)
        optimizer.param_groups[0]["lr"] = lr = training.learning_rate(args, step, steps)
        optimizer.step()

        eval.end_step(run, loss=loss, tokens=token_count(examples), grad_norm=grad_norm, lr=lr)
    return model


def jackknife(split: Split, predictions: list[float]) -> list[float]:
    """Score the predictions once for each part of the questions, leaving that part out.

    How much these scores vary shows how much the split's score depends on the choice of questions.
    This method gives an interval for any metric, even F1 or a correlation, which are not means.
    """
    assert split.metric
    questions = dict.fromkeys(item.question for item in split.items)
    part_of = {question: n % PARTS for n, question in enumerate(questions)}
    scores = []
    for part in range(PARTS):
        kept = [i for i, item in enumerate(split.items) if part_of[item.question] != part]
        kept = kept or list(range(len(predictions)))  # a lone question cannot be left out
        metrics = split.metric([split.items[i] for i in kept], [predictions[i] for i in kept])
        scores.append(fmean(metrics.values()))
    return scores


def _score_task(
    args: argparse.Namespace, run: Run, task: Task, tokenizer: encoder.Tokenizer
) -> None:
    model = _fine_tune(args, run, task, tokenizer)
    labels = [item.label or 0 for item in task.train]
    is_regression = task.classes == len(task.train[0].pairs) == 1
    majority = fmean(labels) if is_regression else Counter(labels).most_common(1)[0][0]
    results: dict[str, Any] = {"scores": {}, "majority": {}, "constant": [], "predictions": {}}
    by_split: dict[str, list[list[float]]] = {}  # MNLI has two scored splits
    for split in task.splits:
        predictions = _predict(model, tokenizer, task, split, args.micro_batch_tokens)
        if split.metric:
            baseline = split.metric(split.items, [majority] * len(split.items))
            results["scores"].setdefault(split.task, {}).update(
                split.metric(split.items, predictions)
            )
            results["majority"].setdefault(split.task, {}).update(baseline)
            results["predictions"].setdefault(split.task, []).extend(predictions)
            by_split.setdefault(split.task, []).append(jackknife(split, predictions))
        if split.format:
            text = split.format(split.items, predictions)
            write_text(Path(args.out, "submission", split.submission), text)
    results["constant"] = [
        n for n, values in results["predictions"].items() if len(set(values)) == 1
    ]
    results["jackknife"] = {name: np.mean(rows, 0).tolist() for name, rows in by_split.items()}
    eval.finish_with(run, results)


# A benchmark


def overall(scores: dict[str, Scores]) -> float:
    """Average as the leaderboards do: within each task, then across the tasks, without AX sets."""
    return fmean(fmean(row.values()) for name, row in scores.items() if not name.startswith("AX"))


def _sample(items: list[Item], limit: int | None, seed: data_prep.Seed) -> list[Item]:
    """Draw at most `limit` questions, and return all the items of each."""
    questions = list(dict.fromkeys(item.question for item in items))
    kept = set(data_prep.draw(questions, limit or len(questions), seed))
    return [item for item in items if item.question in kept]


def _prepared(task: Task, args: argparse.Namespace, limit: int) -> Task:
    seed = (args.data_seed, task.name)
    train = _sample(task.train, args.max_train, seed)
    needed = math.ceil(args.min_steps / data_prep.step_count(train, args.batch_size, epochs=1))
    return replace(
        task,
        train=train,
        splits=[replace(s, items=_sample(s.items, args.max_test, seed)) for s in task.splits],
        epochs=args.epochs or max(task.epochs, needed),
        max_tokens=args.max_tokens or min(task.max_tokens, limit),
    )


def _digest(task: Task) -> str:
    digest = hashlib.sha256()
    for items in (task.train, *(split.items for split in task.splits)):
        for item in items:
            pairs = item.as_written or item.pairs
            digest.update(json.dumps([pairs, item.label, item.spans, item.extra]).encode())
    return digest.hexdigest()


def run_benchmark(args: argparse.Namespace, tasks: Sequence[Task]) -> None:
    """Fine-tune and score each task, and print a table of all the scores.

    Each task has a run folder of its own, so a finished task is never trained again.
    """
    tokenizer = encoder.load_tokenizer(args, args.max_tokens)
    whole = open_folder(vars(args), {}, free={"tasks"})
    runs = []
    for task in tasks:
        own = vars(args) | {"out": str(whole.folder / task.name)}
        runs.append(open_folder(own, {task.name: _digest(task)}, free={"tasks"}))
    if not all(run.results for run in runs):
        write_config(whole)
    results: dict[str, Any] = {"format": FORMAT, "method": args.method}
    results |= {"scores": {}, "majority": {}, "constant": [], "jackknife": {}}
    for task, run in zip(tasks, runs, strict=True):
        if not run.results:
            task = _prepared(task, args, tokenizer.model_max_length)
            inputs = [pair for item in task.train for pair in item.pairs]
            sample = data_prep.draw(inputs, corpus.CUT_SAMPLE, ("cuts",))
            corpus.say_cuts(tokenizer, task.name, sample, len(inputs), task.max_tokens)
            _score_task(args, run, task, tokenizer)
        release(run)
        results["scores"] |= run.results["scores"]
        results["majority"] |= run.results["majority"]
        results["constant"] += run.results["constant"]
        results["jackknife"] |= run.results.get("jackknife", {})  # format 1 has none
    results["overall"] = overall(results["scores"])
    if results["scores"] != whole.results.get("scores"):
        write_json(whole.folder / "results.json", results)
    release(whole)
    _report(results, whole.folder)


def _report(results: dict[str, Any], folder: Path) -> None:
    rows = [["task", "metric", "score", "majority", ""]]
    for task, row in results["scores"].items():
        remark = (
            "(a constant predictor: always the same answer)" if task in results["constant"] else ""
        )
        for metric, score in row.items():
            baseline = results["majority"][task][metric]
            rows.append([task, metric, f"{score:.1f}", f"{baseline:.1f}", remark])
    overall = f"Overall {results['overall']:.1f} on the development sets"
    note = "The column majority is the score of always answering the commonest training label."
    show("", *table_lines(rows, labels=2), "", note, overall, f"Files in {folder}")
