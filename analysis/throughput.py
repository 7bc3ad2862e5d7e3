"""Time a training step on the fast path against stock Transformers and PEFT, in one run.

Both sides train the same LoRA on the same examples at the same precision, and must report the
same loss. The stock side pads each micro-batch to its longest example. Run nothing else meanwhile.

    python analysis/throughput.py
    python analysis/throughput.py --data DIR --tasks A B --out DIR
    python analysis/throughput.py --data DIR1 DIR2 --tasks A B C
"""

import argparse
import copy
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from tqdm import tqdm
from transformers import AutoModelForCausalLM

import causal_lm
import data_prep
import eval
from data_prep import Example, InputError, Task, answer_count, bounded


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__, conflict_handler="resolve")
    for shared in (data_prep, causal_lm):
        shared.add_flags(parser)
    add = parser.add_argument_group("benchmark").add_argument
    add("--data", nargs="+", metavar="DIR", help="data folders (default: the generated demo)")
    add("--steps", type=bounded(int, 1), default=3, help="timed steps a task, after a warm-up")
    add("--stock-rows", type=bounded(int, 1), default=8, help="examples a stock micro-batch")
    add("--out", type=Path, metavar="DIR", help="write throughput.json there")
    parser.set_defaults(batch_size=16, max_answer_tokens=128)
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


def fast_gradient(model: causal_lm.Model, max_tokens: int, examples: list[Example]) -> float:
    loss = 0.0
    for batch in causal_lm.micro_batches(examples, max_tokens):
        share = causal_lm.answer_loss(model, batch) / answer_count(examples)
        share.backward()
        loss += share.item()
    return loss


def stock_gradient(model: causal_lm.Model, rows: int, examples: list[Example]) -> float:
    def pad(lists: list[Sequence[int]], value: int) -> torch.Tensor:
        tensors = [torch.tensor(row) for row in lists]
        return torch.nn.utils.rnn.pad_sequence(tensors, True, value).to(model.device)

    loss = 0.0
    for start in range(0, len(examples), rows):
        batch = examples[start : start + rows]
        share = model(
            input_ids=pad([e.ids for e in batch], 0),
            attention_mask=pad([[1] * len(e.ids) for e in batch], 0),
            labels=pad([(-100,) * len(e.prompt_ids) + e.answer_ids for e in batch], -100),
            use_cache=False,
        ).loss * (answer_count(batch) / answer_count(examples))
        share.backward()
        loss += share.item()
    return loss


def timed_step(
    gradient: Callable[[list[Example]], float],
    optimizer: torch.optim.Optimizer,
    examples: list[Example],
) -> tuple[float, float]:
    """The seconds and the loss of one whole step."""
    started = time.perf_counter()
    optimizer.zero_grad(set_to_none=False)
    loss = gradient(examples)
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started, loss


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    if args.out and (args.out / "throughput.json").exists():
        raise InputError(f"{args.out / 'throughput.json'} exists; choose another --out")
    tasks = read_tasks(args)
    tasks = data_prep.tokenize(tasks, causal_lm.load_tokenizer(args), args)
    fast = causal_lm.load_model(args, tasks)
    stock = AutoModelForCausalLM.from_pretrained(args.model, dtype=fast.dtype).to(fast.device)
    lora = LoraConfig(r=args.lora_rank, lora_alpha=args.lora_alpha, **causal_lm.lora_targets(fast))
    fast, stock = (get_peft_model(model, copy.deepcopy(lora)).eval() for model in (fast, stock))
    theta, _ = causal_lm.flatten_trainable(fast.parameters())
    weights = [parameter for parameter in stock.parameters() if parameter.requires_grad]
    # A learning rate of 0 costs the same, and keeps the two models equal.
    fast_step = partial(
        timed_step,
        partial(fast_gradient, fast, args.micro_batch_tokens),
        torch.optim.AdamW([theta], lr=0),
    )
    stock_step = partial(
        timed_step, partial(stock_gradient, stock, args.stock_rows), torch.optim.AdamW(weights, 0)
    )
    for warm_up in (fast_step, stock_step):
        warm_up(tasks[0].train[: args.stock_rows])

    rows: dict[str, dict[str, Any]] = {}
    for task in tasks:
        ours, theirs, tokens = [], [], 0
        for step in tqdm(range(args.steps), task.name, unit="step", leave=False):
            examples = data_prep.batch_at(task.train, step, args.batch_size, (args.seed,))
            (seconds, loss), (stock_seconds, stock_loss) = fast_step(examples), stock_step(examples)
            if not math.isclose(
                loss, stock_loss, rel_tol=1e-4 if args.dtype == "float32" else 0.05
            ):
                raise RuntimeError(f"{task.name}: the losses differ, {loss} and {stock_loss}")
            ours.append(seconds)
            theirs.append(stock_seconds)
            tokens += data_prep.token_count(examples)
        ratios = [a / b for a, b in zip(theirs, ours, strict=True)]
        ratio, speed = sum(theirs) / sum(ours), tokens / sum(ours)
        rows[task.name] = {
            "ratio": ratio,
            "seconds": ours,
            "stock_seconds": theirs,
            "tokens": tokens,
        }
        spread = f"(steps {min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{task.name:16} {ratio:.2f}x {spread}, {speed:.0f} tokens a second", flush=True)
    mean = geometric_mean(row["ratio"] for row in rows.values())
    setting = f"{args.model}, {args.dtype}, {fast.device}, {torch.get_num_threads()} threads"
    print(f"{'geometric mean':16} {mean:.2f}x as fast as stock ({setting})")
    if args.out:
        results = {"setting": setting, "training": rows, "geometric_mean": mean}
        eval.write_json(args.out / "throughput.json", results)


if __name__ == "__main__":
    eval.launch(main)
