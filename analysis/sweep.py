"""Run methods over seeds and orders of tasks, and end in compare.py's tables.

A method is a script's name, in quotes with any flags of its own. Flags that are not listed here go
to every run. The same command resumes, and a finished run is not repeated when the lists grow.

    torchrun analysis/sweep.py --methods seq er ilora "ilora --beta 0.25" --seeds 0 1 2 \\
        --data DIR --tasks A B C --out DIR
    torchrun analysis/sweep.py --methods seq olora --preset olora --order 1 2 3 --data DIR --out DIR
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
from ilora_core.run.presets import ORDERS

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = {path.stem: path for path in [ROOT / "ilora.py", *sorted(ROOT.glob("baselines/*.py"))]}
_Main = Callable[[list[str]], object]


def parse_flags(argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[str]]:
    parser = data_prep.FlagParser(__doc__)
    add = parser.add_argument
    add("--methods", nargs="+", default=list(SCRIPTS), metavar="METHOD", help="or a path of yours")
    add("--seeds", "--seed", nargs="+", type=bounded(int, 0), default=[0, 1, 2])
    add("--tasks", nargs="+", metavar="NAME[:METRIC]", help="in their first order")
    count = bounded(int, 1)
    add("--orders", nargs="+", type=count, help="how many: that one, then seeded shuffles of it")
    add("--order", nargs="+", type=count, metavar="N", help="the --preset's published orders")
    add("--out", type=Path, required=True, metavar="DIR")
    args, common = parser.parse_known_args(argv)
    counts = args.orders or [1]
    is_published = any(word.removeprefix("--preset=") in ORDERS for word in common)
    if args.orders and is_published and not args.tasks and not args.order:
        args.order, counts = counts, [1]  # there is nothing to shuffle, so they are numbers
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
    """The name of a method's folder: its script and its own flags."""
    return re.sub(r"[^\w.+]+", "-", " ".join([_script(method).stem, *shlex.split(method)[1:]]))


def _order_flags(args: argparse.Namespace) -> dict[int, list[str]]:
    """The flags that give each order of tasks, by its number."""
    orders = enumerate(task_orders(args.tasks or [], args.orders), 1)
    flags = {number: ["--tasks", *order] if order else [] for number, order in orders}
    published = getattr(args, "order", None) or []
    return {number: [*flags[1], "--order", str(number)] for number in published} or flags


def plan(args: argparse.Namespace, common: list[str]) -> dict[Path, tuple[_Main, list[str]]]:
    """Each run's folder, `main` and flags. All flags are checked before any run starts."""
    runs = {}
    orders = _order_flags(args)
    for seed, number, method in itertools.product(args.seeds, orders, args.methods):
        folder = args.out / _label(method) / f"seed-{seed}-order-{number}"
        own = shlex.split(method)[1:]
        flags = [*common, *own, *orders[number], "--seed", str(seed), "--out", str(folder)]
        script = runpy.run_path(str(_script(method)))
        script["parse_flags"](flags)
        runs[folder] = script["main"], flags
    return runs


def main(argv: Sequence[str] | None = None) -> None:
    args, common = parse_flags(argv)
    runs = plan(args, common)
    for number, (folder, (run, flags)) in enumerate(runs.items(), 1):
        say(f"\n== {number} of {len(runs)}: {folder}")
        with contextlib.redirect_stdout(io.StringIO()):  # the tables at the end have it all
            run(flags)
        gc.collect()  # or the last model may still be in memory when the next one loads
    names = "\n".join(str(folder.relative_to(args.out)) for folder in runs)
    tables = args.out / f"tables-{hashlib.sha256(names.encode()).hexdigest()[:6]}"
    compare.main([*map(str, runs), "--average-orders", "--out", str(tables)])


if __name__ == "__main__":
    eval.launch(main)
