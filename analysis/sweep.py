"""Run methods over seeds and orders of tasks, and end in compare.py's tables.

A method is a script's name, in quotes with any flags of its own. Flags that are not listed here go
to every run. The same command resumes, and a finished run is not repeated when the lists grow.

    torchrun analysis/sweep.py --methods seq er ilora "ilora --beta 0.25" --seeds 0 1 2 \\
        --data DIR --tasks A B C --out DIR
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
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import data_prep
import eval
from analysis import compare
from data_prep import InputError, bounded, say

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = {path.stem: path for path in [ROOT / "ilora.py", *sorted(ROOT.glob("baselines/*.py"))]}


def parse_flags(argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[str]]:
    parser = data_prep.FlagParser(__doc__)
    add = parser.add_argument
    add("--methods", nargs="+", default=list(SCRIPTS), metavar="METHOD", help="or a path of yours")
    add("--seeds", "--seed", nargs="+", type=bounded(int, 0), default=[0, 1, 2])
    add("--tasks", nargs="+", metavar="NAME[:METRIC]", help="in their first order")
    add("--orders", type=bounded(int, 1), default=1, help="that one, then seeded shuffles of it")
    add("--out", type=Path, required=True, metavar="DIR")
    return parser.parse_known_args(argv)


def task_orders(tasks: list[str], count: int) -> list[list[str]]:
    if count > math.factorial(len(tasks)):
        raise InputError(f"--orders {count}: name enough --tasks to have that many orders")
    orders = [tasks]
    for attempt in itertools.takewhile(lambda _: len(orders) < count, itertools.count()):
        if (order := data_prep.draw(tasks, len(tasks), ("order", attempt))) not in orders:
            orders.append(order)
    return orders


def plan(args: argparse.Namespace, common: list[str]) -> dict[Path, tuple[Any, list[str]]]:
    """Each run's folder, `main` and flags. All flags are checked before any run starts."""
    runs, orders = {}, task_orders(args.tasks or [], args.orders)
    for seed, (number, order), method in itertools.product(
        args.seeds, enumerate(orders, 1), args.methods
    ):
        name, *own = shlex.split(method) or [""]
        if not (path := SCRIPTS.get(name, Path(name))).is_file():
            raise InputError(f"--methods: no {name!r}; choose from {', '.join(SCRIPTS)}")
        label = re.sub(r"[^\w.+]+", "-", " ".join([path.stem, *own]))
        folder = args.out / label / f"seed-{seed}-order-{number}"
        flags = [*common, *own, *["--tasks"] * bool(order), *order, "--seed", str(seed)]
        script = runpy.run_path(str(path))
        script["parse_flags"](flags := [*flags, "--out", str(folder)])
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
