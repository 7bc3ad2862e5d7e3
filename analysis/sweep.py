"""Train several methods with several seeds and orders of tasks, and then compare all the runs.

    torchrun analysis/sweep.py --methods seq er ilora "ilora --beta 0.25" --seeds 0 1 2 \\
        --data DIR --tasks A B C --out SWEEP

Any flag that is not listed here, such as --data, --model or --preset, is passed on to every run. At
the end, compare.py writes its tables into the folder. If the sweep is interrupted, run the same
command again. You can also add methods or seeds later, and no finished run is repeated.

No method trains on the model's own samples, unless you ask, as in "ilora --own-samples 128".
"""

import argparse
import contextlib
import gc
import hashlib
import io
import itertools
import math
import re
import runpy
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

import data_prep
import eval
from analysis import compare
from data_prep import InputError, bounded, say
from ilora_core.run.settings import ORDERS

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = {path.stem: path for path in [ROOT / "ilora.py", *sorted(ROOT.glob("baselines/*.py"))]}
_Main = Callable[[list[str]], object]


def parse_flags(argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[str]]:
    parser = data_prep.FlagParser(__doc__)
    add = parser.add_argument
    about = (
        "the methods to run. Each is the name of a training script, or the path of your own "
        "script. To give one its own flags, put them in quotes with its name (default: ilora and "
        "every script in baselines/)"
    )
    add("--methods", nargs="+", default=list(SCRIPTS), metavar="METHOD", help=about)
    about = "the random seeds; every method is run once with each"
    add("--seeds", "--seed", nargs="+", type=bounded(int, 0), default=[0, 1, 2], help=about)
    about = (
        "the tasks to learn, in order, each with its metric after a colon if you want to set it "
        "(default: as the training scripts choose)"
    )
    add("--tasks", nargs="+", metavar="NAME[:METRIC]", help=about)
    count = bounded(int, 1)
    about = (
        "the number of orders to learn --tasks in: the given order, and then shuffles of it "
        "(default: 1)"
    )
    add("--orders", nargs="+", type=count, help=about)
    about = (
        "with --preset, the numbers of its published orders of tasks to run (default: the preset's "
        "first order)"
    )
    add("--order", nargs="+", type=count, metavar="N", help=about)
    about = "the folder that holds all the runs and the tables"
    add("--out", type=Path, required=True, metavar="DIR", help=about)
    args, common = parser.parse_known_args(argv)
    counts = args.orders or [1]
    is_published = any(word.removeprefix("--preset=") in ORDERS for word in common)
    if args.orders and is_published and not args.tasks and not args.order:
        # With a preset and no --tasks there is nothing to shuffle, so --orders means --order.
        args.order, counts = counts, [1]
    if len(counts) > 1 or (args.order and counts != [1]):
        raise InputError("--orders takes one count of shuffles; for published orders use --order")
    args.orders = counts[0]
    return args, common


def task_orders(tasks: list[str], count: int) -> list[list[str]]:
    if count > math.factorial(len(tasks)):
        raise InputError(f"--orders {count}: name enough --tasks to have that many orders")
    orders = [tasks]
    for attempt in itertools.takewhile(lambda _: len(orders) < count, itertools.count()):
        order = data_prep.draw(tasks, len(tasks), ("order", attempt))
        if order not in orders:
            orders.append(order)
    return orders


def _script(method: str) -> Path:
    try:
        name = (shlex.split(method) or [""])[0]
    except ValueError:
        raise InputError(f"--methods {method}: a quotation mark is not closed; close it") from None
    path = SCRIPTS.get(name, Path(name))
    if not path.is_file():
        raise InputError(f"--methods: no {name!r}; choose from {', '.join(SCRIPTS)}")
    return path


def _label(method: str) -> str:
    """Name a method's folder after its script and its own flags."""
    return re.sub(r"[^\w.+]+", "-", " ".join([_script(method).stem, *shlex.split(method)[1:]]))


def _order_flags(args: argparse.Namespace) -> dict[int, list[str]]:
    """Return the flags that select each order of tasks, by the order's number."""
    orders = enumerate(task_orders(args.tasks or [], args.orders), 1)
    flags = {number: ["--tasks", *order] if order else [] for number, order in orders}
    published = getattr(args, "order", None) or []
    return {number: [*flags[1], "--order", str(number)] for number in published} or flags


def plan(args: argparse.Namespace, common: list[str]) -> dict[Path, tuple[_Main, list[str]]]:
    """List each run's folder, `main` function and flags, and check all flags before any run."""
    runs = {}
    orders = _order_flags(args)
    for seed, number, method in itertools.product(args.seeds, orders, args.methods):
        folder = args.out / _label(method) / f"seed-{seed}-order-{number}"
        own = shlex.split(method)[1:]
        flags = [*common, *own, *orders[number], "--seed", str(seed), "--out", str(folder)]
        script = runpy.run_path(str(_script(method)))
        parsed = vars(script["parse_flags"](flags))
        # ilora.py would choose own samples for a chat model, which is unfair to the other rows.
        if parsed.get("own_samples", 0) is None and not parsed.get("keep_prompts"):
            flags += ["--own-samples", "0"]
        runs[folder] = script["main"], flags
    return runs


def main(argv: Sequence[str] | None = None) -> None:
    args, common = parse_flags(argv)
    runs = plan(args, common)
    for number, (folder, (run, flags)) in enumerate(runs.items(), 1):
        say(f"\n== {number} of {len(runs)}: {folder}")
        with contextlib.redirect_stdout(io.StringIO()):  # the final tables repeat these scores
            run(flags)
        gc.collect()  # or the last model may still be in memory when the next one loads
    names = "\n".join(str(folder.relative_to(args.out)) for folder in runs)
    tables = args.out / f"tables-{hashlib.sha256(names.encode()).hexdigest()[:6]}"
    compare.main([*map(str, runs), "--average-orders", "--out", str(tables)])


if __name__ == "__main__":
    eval.launch(main)
