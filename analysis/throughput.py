"""Time a training step on the fast path against stock Transformers and PEFT, in one run.

Both sides train the same weights on the same examples at the same precision, and must report the
same loss. The stock side pads each micro-batch to its longest example. Run nothing else meanwhile.

    python analysis/throughput.py
    python analysis/throughput.py --data DIR1 DIR2 --tasks A B C --out DIR
    python analysis/throughput.py --captions FILE    (a masked-language-model step of BERT)
"""

import argparse
import copy
import math
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

import causal_lm
import data_prep
import eval
from bert_forgetting import corpus, encoder
from data_prep import Example, InputError, Task, answer_count, bounded

Gradient = Callable[[list[Any]], float]  # backpropagates a batch's mean loss, and returns it
Sides = list[tuple[list[Any], Gradient]]  # ours, then stock: the weights that each trains
Batches = dict[str, list[list[Any]]]  # by task


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__, conflict_handler="resolve")
    for shared in (data_prep, causal_lm):
        shared.add_flags(parser)
    add = parser.add_argument_group("benchmark").add_argument
    add("--data", nargs="+", metavar="DIR", help="data folders (default: the generated demo)")
    add("--steps", type=bounded(int, 1), default=3, help="timed steps a task, after a warm-up")
    add("--stock-rows", type=bounded(int, 1), default=8, help="examples a stock micro-batch")
    add("--out", type=Path, metavar="DIR", help="write throughput.json there")
    add("--captions", nargs="+", type=Path, metavar="FILE", help="time BERT on these instead")
    parser.set_defaults(batch_size=16, max_answer_tokens=128)
    if parser.parse_args(argv).captions:
        parser.set_defaults(model="google-bert/bert-base-uncased", batch_size=32, dtype="float32")
    return parser.parse_args(argv)


def read_tasks(args: argparse.Namespace) -> list[Task]:
    """Each named task from the first folder that has it, or every task of every folder."""

    def read(data: str | None, names: list[str] | None) -> list[Task]:
        return data_prep.read_tasks(
            argparse.Namespace(**vars(args) | {"data": data, "tasks": names})
        )

    if not args.data or not args.tasks:
        return [task for data in args.data or [None] for task in read(data, args.tasks)]
    tasks = []
    for spec in args.tasks:
        homes = (data for data in args.data if Path(data, spec.partition(":")[0]).is_dir())
        tasks += read(next(homes, args.data[0]), [spec])
    return tasks


def padded(rows: Sequence[Sequence[int]], value: int) -> torch.Tensor:
    tensors = [torch.tensor(row) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, True, value).to(causal_lm.device())


def backpropagated(losses: Iterable[torch.Tensor]) -> float:
    total = 0.0
    for loss in losses:
        loss.backward()
        total += loss.item()
    return total


def causal_work(args: argparse.Namespace) -> tuple[Sides, Batches]:
    tasks = read_tasks(args)
    tasks = data_prep.tokenize(tasks, causal_lm.load_tokenizer(args), args)
    fast = causal_lm.load_model(args, tasks)
    stock = AutoModelForCausalLM.from_pretrained(args.model, dtype=fast.dtype).to(fast.device)
    lora = LoraConfig(r=args.lora_rank, lora_alpha=args.lora_alpha, **causal_lm.lora_targets(fast))
    fast, stock = (get_peft_model(model, copy.deepcopy(lora)).eval() for model in (fast, stock))

    def fast_gradient(examples: list[Example]) -> float:
        batches = causal_lm.micro_batches(examples, args.micro_batch_tokens)
        return backpropagated(
            causal_lm.answer_loss(fast, b) / answer_count(examples) for b in batches
        )

    def stock_loss(batch: list[Example]) -> torch.Tensor:
        return stock(
            input_ids=padded([e.ids for e in batch], 0),
            attention_mask=padded([[1] * len(e.ids) for e in batch], 0),
            labels=padded([(-100,) * len(e.prompt_ids) + e.answer_ids for e in batch], -100),
            use_cache=False,
        ).loss * answer_count(batch)

    def stock_gradient(examples: list[Example]) -> float:
        batches = (
            examples[i : i + args.stock_rows] for i in range(0, len(examples), args.stock_rows)
        )
        return backpropagated(stock_loss(batch) / answer_count(examples) for batch in batches)

    theta, _ = causal_lm.flatten_trainable(fast.parameters())
    weights = [parameter for parameter in stock.parameters() if parameter.requires_grad]
    return [([theta], fast_gradient), (weights, stock_gradient)], {
        task.name: [
            data_prep.batch_at(task.train, s, args.batch_size, (args.seed,))
            for s in range(args.steps)
        ]
        for task in tasks
    }


def masked_work(args: argparse.Namespace) -> tuple[Sides, Batches]:
    """Dropout is off on both sides, so that their losses can be compared."""
    captions = corpus.read_corpus(args.captions, 1, None, args.data_seed)
    tokenizer, fast = encoder.load_tokenizer(args, 128), encoder.load_model(args)
    stock = AutoModelForMaskedLM.from_pretrained(args.model, dtype=fast.dtype).to(fast.device)

    def fast_gradient(examples: list[encoder.Tokens]) -> float:
        batches, count = causal_lm.micro_batches(examples, 4096), encoder.target_count(examples)
        return backpropagated(encoder.masked_loss(fast, batch) / count for batch in batches)

    def stock_gradient(examples: list[encoder.Tokens]) -> float:
        ids = padded([e.ids for e in examples], tokenizer.pad_token_id)
        labels = torch.full_like(ids, -100)
        for row, e in zip(labels, examples, strict=True):
            row[list(e.positions)] = labels.new_tensor(e.targets)
        mask = padded([[1] * len(e.ids) for e in examples], 0)
        return backpropagated([stock(input_ids=ids, attention_mask=mask, labels=labels).loss])

    theta, _ = causal_lm.flatten_trainable(fast.parameters())
    texts = [corpus.texts_at(captions, s, args.batch_size, (args.seed,)) for s in range(args.steps)]
    batches = [
        corpus.masked(tokenizer, 128, batch, (args.seed, s)) for s, batch in enumerate(texts)
    ]
    return [([theta], fast_gradient), (list(stock.parameters()), stock_gradient)], {
        "captions": batches
    }


def timed_step(
    optimizer: torch.optim.Optimizer, gradient: Gradient, examples: list[Any]
) -> tuple[float, float]:
    """The seconds and the loss of one whole step."""
    started, weights = time.perf_counter(), optimizer.param_groups[0]["params"]
    optimizer.zero_grad(set_to_none=len(weights) > 1)  # each side as it is normally run
    loss = gradient(examples)
    torch.nn.utils.clip_grad_norm_(weights, 1.0)
    optimizer.step()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started, loss


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    if args.out and (args.out / "throughput.json").exists():
        raise InputError(f"{args.out / 'throughput.json'} exists; choose another --out")
    sides, work = masked_work(args) if args.captions else causal_work(args)
    # A learning rate of 0 costs the same, and keeps the two models equal.
    fast_step, stock_step = (
        partial(timed_step, torch.optim.AdamW(weights, lr=0, fused=True), gradient)
        for weights, gradient in sides
    )
    for warm_up in (fast_step, stock_step):
        warm_up(next(iter(work.values()))[0])

    rows: dict[str, dict[str, Any]] = {}
    for name, batches in work.items():
        ours, theirs, tokens = [], [], sum(map(data_prep.token_count, batches))
        for examples in tqdm(batches, name, unit="step", leave=False):
            (seconds, loss), (stock_seconds, stock_loss) = fast_step(examples), stock_step(examples)
            if not math.isclose(
                loss, stock_loss, rel_tol=1e-4 if args.dtype == "float32" else 0.05
            ):
                raise RuntimeError(f"{name}: the losses differ, {loss} and {stock_loss}")
            ours.append(seconds)
            theirs.append(stock_seconds)
        ratios = [a / b for a, b in zip(theirs, ours, strict=True)]
        ratio, speed = sum(theirs) / sum(ours), tokens / sum(ours)
        rows[name] = {"ratio": ratio, "seconds": ours, "stock_seconds": theirs, "tokens": tokens}
        spread = f"(steps {min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name:16} {ratio:.2f}x {spread}, {speed:.0f} tokens a second", flush=True)
    mean = geometric_mean(row["ratio"] for row in rows.values())
    setting = f"{args.model}, {args.dtype}, {causal_lm.device()}, {torch.get_num_threads()} threads"
    print(f"{'geometric mean':16} {mean:.2f}x as fast as stock ({setting})")
    if args.out:
        results = {"setting": setting, "training": rows, "geometric_mean": mean}
        eval.write_json(args.out / "throughput.json", results)


if __name__ == "__main__":
    eval.launch(main)
