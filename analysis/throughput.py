"""Time the fast path against its peers, in one run: training, decoding, a whole run, and memory.

All sides take the same examples in turn, with the same weights and precision, after a warm-up. In
training they must report the same loss. Each batch is timed several times, and its shortest time
counts, since a disturbance only ever adds to it. Run nothing else meanwhile.

    python analysis/throughput.py --data DIR1 DIR2 --tasks A B C --out DIR
    python analysis/throughput.py --data DIR --measure training decoding run --init-adapter DIR
    python analysis/throughput.py --random-weights llama-2-7b    (no download and no data)
    python analysis/throughput.py --short-rows    (the same, for a small model on a CPU)
    python analysis/throughput.py --captions FILE    (a masked-language-model step of BERT)
"""

import argparse
import io
import json
import math
import tempfile
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec
from itertools import chain, product
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

import torch

import causal_lm
import data_prep
import eval
from analysis.common import peers, runs, workloads
from analysis.common.instruments import count_operations, matrix_multiply_rate, peak_bytes, timed
from baselines import seq
from bert_forgetting.common import corpus, encoder
from data_prep import Example, InputError, Task, answer_count, bounded, say
from ilora_core.cli import table_lines
from ilora_core.model.decoding import generate
from ilora_core.run.processes import device, start_processes
from ilora_core.run.settings import DEMO
from ilora_core.run.storage import write_json
from ilora_core.scoring.answers import complete_answer

Work = Callable[[Any], Any]  # does one timed piece, and returns what the sides should agree on
Sides = dict[str, Work]  # "ours" first


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    for shared in (data_prep, causal_lm):
        shared.add_flags(parser)
    add = parser.add_argument_group("benchmark").add_argument
    count, parts = bounded(int, 1), ["training", "decoding", "run"]
    about = "folders of tasks to time (default: the generated demo stream)"
    add("--data", nargs="+", metavar="DIR", help=about)
    about = "what to time: training steps, decoding, or a whole run (default: all that is possible)"
    add("--measure", nargs="+", choices=parts, help=about)
    add("--steps", type=count, default=3, help="how many batches of each task are timed")
    add("--repeats", type=count, default=3, help="how many times each batch is timed")
    about = "time short random rows on SmolLM2-135M's shape, with LoRA on all linear layers"
    add("--short-rows", action="store_true", help=about)
    about = "how many examples plain PEFT takes in one forward pass"
    add("--stock-rows", type=count, default=8, help=about)
    about = "also time TRL's SFTTrainer, with this many examples in one pass (default: it is not)"
    add("--trl-rows", type=count, metavar="N", help=about)
    add("--trl-padding-free", action="store_true", help="run TRL with its padding_free setting")
    add("--liger", action="store_true", help="also time Liger's kernels, on a Llama on a GPU")
    about = "time a model of this shape with random weights and random tokens (default: --model)"
    add("--random-weights", choices=workloads.SHAPES, help=about)
    about = "time BERT's training on the captions in these files instead (default: none)"
    add("--captions", nargs="+", type=Path, metavar="FILE", help=about)
    about = "the folder to write throughput.json into (default: the results are only printed)"
    add("--out", type=Path, metavar="DIR", help=about)
    flags, typed = parser.parse_flags(argv)
    flags |= DEMO | {"batch_size": 16, "max_answer_tokens": 128}
    if flags["captions"]:
        flags |= {"model": "google-bert/bert-base-uncased", "batch_size": 32, "dtype": "float32"}
    elif flags["short_rows"]:
        flags |= {"random_weights": "smollm2-135m", "tasks": ["short-rows"], "stock_rows": 16}
        flags |= {"lora_targets": ["all-linear"]}
    elif flags["random_weights"]:
        flags |= {"max_prompt_tokens": 1024, "max_answer_tokens": 512}
    args = argparse.Namespace(**flags | typed)
    has_no_run = args.random_weights or len(args.data or []) > 1
    possible = parts[: 1 if args.captions else 2 if has_no_run else 3]
    if impossible := set(args.measure or []) - set(possible):
        raise InputError(f"--measure {min(impossible)} needs a real causal --model and one --data")
    if args.device or args.quantize or args.shard:
        fix = "leave out --device, --quantize and --shard"
        raise InputError(f"the benchmark times whole weights on one device; {fix}")
    if args.trl_rows and not find_spec("trl"):
        raise InputError("--trl-rows needs the bench extra: pip install trl")
    if args.liger and not (find_spec("liger_kernel") and torch.cuda.is_available()):
        raise InputError("--liger needs a GPU and the bench extra: pip install liger-kernel")
    if args.out and (args.out / "throughput.json").exists():
        raise InputError(f"{args.out / 'throughput.json'} exists; choose another --out")
    args.measure = args.measure or possible
    return args


def race(
    title: str,
    sides: Sides,
    work: dict[str, list[Any]],
    agreement: Callable[[Any, Any], float],
    model: causal_lm.Model | None = None,
    warm_up: Sides | None = None,
    repeats: int = 1,
) -> dict[str, Any]:
    """Time each side on each piece in turn, and print how many times as fast ours is.

    With our `model`, it first warms every side up, and takes their peak memory meanwhile.
    `warm_up` gives other work for that.
    """
    report: dict[str, Any] = {"tasks": {}}
    if model:
        say(f"{title}: warming up")
        first, trial = next(iter(work.values()))[0], warm_up or sides
        report["peak_bytes"] = {name: peak_bytes(partial(do, first)) for name, do in trial.items()}
    if model and not warm_up and torch.cuda.is_available():  # its allocator meets each shape first
        for do, pieces in product(sides.values(), work.values()):
            do(pieces[0])
    others = list(sides)[1:]
    print(f"\n{title}: times as fast as {' and '.join(others)} (least to most)", flush=True)
    for task, pieces in work.items():
        seconds: dict[str, list[float]] = {name: [] for name in sides}
        agreed = []
        for piece in eval.progress(task, len(pieces), pieces, leave=False):
            results, shortest = {}, dict.fromkeys(sides, math.inf)
            for name in list(sides) * repeats:
                taken, results[name] = timed(partial(sides[name], piece))
                shortest[name] = min(shortest[name], taken)
            for name in sides:
                seconds[name].append(shortest[name])
            agreed += [agreement(results["ours"], results[name]) for name in others]
        ratios, line = {}, f"  {task:16}"
        for name in others:
            ratios[name] = sum(seconds[name]) / sum(seconds["ours"])
            each = [a / b for a, b in zip(seconds[name], seconds["ours"], strict=True)]
            spread = f" ({min(each):.2f} to {max(each):.2f})" if len(each) > 1 else ""
            line += f"{ratios[name]:6.2f}{spread}"
        report["tasks"][task] = {"seconds": seconds, "ratios": ratios, "agreement": fmean(agreed)}
        print(f"{line}   {sum(seconds['ours']):.1f} s, {fmean(agreed):.0%} alike", flush=True)
    rows = report["tasks"].values()
    means = {name: geometric_mean(row["ratios"][name] for row in rows) for name in others}
    print(f"  {'geometric mean':16}" + " and".join(f"{mean:6.2f}" for mean in means.values()))
    if model and (not warm_up or model.device.type == "cpu"):  # a GPU's memory limits its decoding
        operations = count_operations(model, sides["ours"], chain(*work.values()))
        rate = matrix_multiply_rate(model)
        share = operations / sum(sum(row["seconds"]["ours"]) for row in rows) / rate
        report |= {"matrix_multiply_rate": rate, "share_of_rate": share}
        print(f"  {share:.0%} of the matrix-multiply rate, {rate / 1e9:,.0f} GFLOPS")
    if model:
        peaks = ", ".join(f"{n} {size / 2**20:,.0f}" for n, size in report["peak_bytes"].items())
        print(f"  peak MiB beside the weights, on {next(iter(work))}: {peaks}", flush=True)
    return report | {"geometric_mean": means}


def same_loss(tolerance: float, ours: float, theirs: float) -> float:
    if not math.isclose(ours, theirs, rel_tol=tolerance):
        raise RuntimeError(f"the losses differ, {ours} and {theirs}")
    return 1


def share_alike(ours: Sequence[Any], theirs: Sequence[Any]) -> float:
    return fmean(a == b for a, b in zip(ours, theirs, strict=True))


# What is timed


def our_step(model: causal_lm.Model, losses: Callable[[Any], Any]) -> Work:
    theta, grad = causal_lm.flatten_trainable(model.parameters())
    return peers.training_step([theta], losses, grad.zero_)


def batches_of(examples: Sequence[Example], args: argparse.Namespace) -> list[list[Example]]:
    return [
        data_prep.batch_at(examples, s, args.batch_size, (args.seed,)) for s in range(args.steps)
    ]


def training(
    args: argparse.Namespace, tasks: Sequence[Task], ours: causal_lm.Model, tokenizer: Any
) -> dict[str, Any]:
    def losses(examples: list[Example]) -> Any:
        for batch in causal_lm.micro_batches(examples, args.micro_batch_tokens):
            yield causal_lm.answer_loss(ours, batch) / answer_count(examples)

    stock = workloads.stock_twin(args, ours)
    sides = {"ours": our_step(ours, losses), "stock": peers.stock_step(stock, args.stock_rows)}
    if args.trl_rows:
        twin = workloads.stock_twin(args, ours)
        sides["TRL"] = peers.trl_step(twin, tokenizer, args.trl_rows, args.trl_padding_free)
    if args.liger:
        sides["Liger"] = peers.liger_step(workloads.stock_twin(args, ours), args.stock_rows)
        twin = workloads.stock_twin(args, ours)
        sides["unpadded Liger"] = peers.liger_step(twin, args.stock_rows, args.micro_batch_tokens)
    agreement = partial(same_loss, 1e-4 if args.dtype == "float32" else 0.05)
    work = {task.name: batches_of(task.train, args) for task in tasks}
    return race("training", sides, work, agreement, ours, repeats=args.repeats)


def decoding(
    args: argparse.Namespace, tasks: Sequence[Task], ours: causal_lm.Model, tokenizer: Any
) -> dict[str, Any]:
    """The sides are alike on an example if they give the same text, as far as its metric reads."""
    stock, metrics = workloads.stock_twin(args, ours), {task.name: task.metric for task in tasks}
    if not (args.init_adapter or args.random_weights):
        say("An untrained model rambles on; pass a trained --init-adapter for lifelike decoding")

    def limit(most: int, batch: list[Example]) -> int:
        """Random weights never stop, so they get the mean length."""
        return answer_count(batch) // len(batch) if args.random_weights else most

    def settled(batch: list[Example], text: str) -> str | None:
        return None if args.full_text else complete_answer(metrics[batch[0].task], text)

    def our_texts(most: int, batch: list[Example]) -> list[str]:
        limits = limit(most, batch), args.micro_batch_tokens
        texts = generate(ours, tokenizer, batch, *limits, None, partial(settled, batch))
        return [text for _, text in sorted(texts)]

    def stock_texts(most: int, batch: list[Example]) -> list[str]:
        texts = peers.stock_texts(stock, tokenizer, batch, limit(most, batch))
        return [(settled(batch, text) or text).strip() for text in texts]

    def sides(most: int) -> Sides:
        return {"ours": partial(our_texts, most), "generate": partial(stock_texts, most)}

    work = {task.name: batches_of(task.test, args) for task in tasks}
    most = args.max_answer_tokens
    # Under the CPU's profiler, memory grows with every step: 128 of `generate` took over 20 GiB.
    brief = most if torch.cuda.is_available() else min(most, 8)
    return race("decoding", sides(most), work, share_alike, ours, sides(brief), args.repeats)


def whole_run(args: argparse.Namespace) -> dict[str, Any]:
    """baselines/seq.py, from its files to its scores. The sides are alike on each equal score."""
    flags, argv = vars(args) | {"data": args.data and args.data[:1]}, []
    if isinstance(args.epochs, list):
        flags["epochs"] = ",".join(map(str, args.epochs))
    for name in runs.default_flags().keys() - {"chosen"}:  # which is no flag
        value = flags[name]
        if value is not None and value is not False:
            values = [] if value is True else value if isinstance(value, list) else [value]
            argv += [f"--{name.replace('_', '-')}", *map(str, values)]

    def scores(run: Callable[[list[str]], Any], _: None) -> list[float]:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
            run([*argv, "--no-verdict", "--out", folder])
            results = json.loads(Path(folder, "results.json").read_bytes())
        return [round(score, 6) for row in [results["zero_shot"], *results["R"]] for score in row]

    stock = partial(peers.stock_run, args.stock_rows)
    sides: Sides = {"ours": partial(scores, seq.main), "stock": partial(scores, stock)}
    return race("a whole run", sides, {"seq": [None]}, share_alike)


def masked_training(args: argparse.Namespace) -> dict[str, Any]:
    """Dropout is off on both sides, so that their losses can be compared."""
    captions = corpus.read_corpus(args.captions, 1, None, args.data_seed)
    tokenizer, ours = encoder.load_tokenizer(args, 128), encoder.load_model(args)

    def losses(examples: list[encoder.Tokens]) -> Any:
        for batch in causal_lm.micro_batches(examples, args.micro_batch_tokens or 4096):
            yield encoder.masked_loss(ours, batch) / encoder.target_count(examples)

    texts = [corpus.texts_at(captions, s, args.batch_size, (args.seed,)) for s in range(args.steps)]
    batches = [corpus.masked(tokenizer, 128, part, (args.seed, s)) for s, part in enumerate(texts)]
    sides = {"ours": our_step(ours, losses), "stock": peers.stock_masked_step(args.model)}
    agreement = partial(same_loss, 1e-4)
    return race("training", sides, {"captions": batches}, agreement, ours, repeats=args.repeats)


def summary(results: dict[str, Any]) -> list[str]:
    """A Markdown table of how many times as fast ours is: a row a task, and a column a peer."""
    parts = [part for part in ("training", "decoding") if part in results]
    columns = [(part, peer) for part in parts for peer in results[part]["geometric_mean"]]
    rows = [["task", *(f"{part}, against {peer}" for part, peer in columns)]]
    for task in results[parts[0]]["tasks"]:
        ratios = [results[part]["tasks"][task]["ratios"][peer] for part, peer in columns]
        rows.append([task, *(f"{ratio:.2f}" for ratio in ratios)])
    means = [results[part]["geometric_mean"][peer] for part, peer in columns]
    rows.append(["geometric mean", *(f"{mean:.2f}" for mean in means)])
    return table_lines(rows, markdown=True)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    start_processes()
    if torch.distributed.get_world_size() > 1:
        raise InputError("the benchmark times one process; start it with python")
    machine = f"{device()}, {torch.get_num_threads()} threads"
    if device().type == "cuda":
        machine = torch.cuda.get_device_name()
    machine += f", torch {torch.__version__}" + (", --compile" if args.compile else "")
    results: dict[str, Any] = {
        "setting": f"{args.random_weights or args.model}, {args.dtype}, {machine}"
    }
    print(results["setting"])
    if args.captions:
        results["training"] = masked_training(args)
    elif parts := [part for part in (training, decoding) if part.__name__ in args.measure]:
        loaded = workloads.load(args)
        results |= {part.__name__: part(args, *loaded) for part in parts}
        del loaded
    if "run" in args.measure:
        results["run"] = whole_run(args)
    if results.keys() & {"training", "decoding"}:
        print("", results["setting"], "", *summary(results), sep="\n")
    if args.out:
        write_json(args.out / "throughput.json", results)


if __name__ == "__main__":
    eval.launch(main, "nothing was written")
