"""The commands of `python data_prep.py`. No method script needs this folder."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import data_prep
from data_prep import Example, InputError, bounded
from data_tools import download, streams, titles


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(data_prep.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, writes: bool = True) -> Any:
        add = commands.add_parser(name, help=summary, description=summary).add_argument
        if writes:
            add("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
        return add

    add = command("check", "print what a run would read from a data folder", writes=False)
    add("--data", required=True, metavar="DIR")
    add("--tasks", nargs="+", metavar="NAME[:METRIC]", help="(default: all)")
    add("--show", type=bounded(int, 0), default=1, metavar="N", help="examples of each task")
    add("--data-seed", type=bounded(int, 0), default=0, help="picks hold-outs")
    data_prep.add_field_flags(add)
    command("demo", "write the generated demo stream")
    add = command("download", "fetch a data set from its publisher")
    add("name", type=str.lower, choices=[*download.SOURCES, *download.BY_HAND])
    add("--mirror", metavar="URL", help="fetch HOST/PATH from URL/HOST/PATH instead")
    paper = command("paper", "build the I-LoRA paper's eight tasks")
    paper("--trace", type=Path, required=True, metavar="DIR", help="with TRACE's task folders")
    paper("--medmcqa", type=Path, nargs="+", required=True, metavar="FILE", help="labelled rows")
    paper("--jecqa", type=Path, nargs="+", required=True, metavar="FILE", help="labelled rows")
    paper("--cop-base", type=int, choices=[0, 1], help="MedMCQA's number for A (default: found)")
    olora = command("olora", "build O-LoRA's four tasks from its own files")
    olora("--benchmark", type=Path, required=True, metavar="DIR", help="its CL_Benchmark folder")
    for add in (paper, olora):
        add("--max-train", type=bounded(int, 1), default=5000, help="examples per task")
        add("--max-test", type=bounded(int, 1), default=500, help="per task, and as many for eval")
        add("--data-seed", "--seed", type=bounded(int, 0), default=0, help="picks the samples")
    add = command("titles", "cut O-LoRA's four tasks down to titles, for a CPU")
    add("--olora", type=Path, required=True, metavar="DIR", help="with prompts and answers")
    add("--data-seed", "--seed", type=bounded(int, 0), default=0, help="picks the eval split")
    return parser.parse_args(argv)


def check(args: argparse.Namespace) -> dict[str, Any]:
    """Each task as a run reads it, before any sampling."""

    def read(tasks: list[str] | None, split: str) -> list[data_prep.Task]:
        whole = {"max_train": None, "max_test": None, "already_learned": None}
        flags = vars(args) | whole | {"tasks": tasks, "split": split}
        return data_prep.read_tasks(argparse.Namespace(**flags))

    def lengths(texts: list[str]) -> dict[str, float]:
        counts = [len(text) for text in texts]
        return {"min": min(counts), "median": median(counts), "max": max(counts)}

    def shown(example: Example) -> dict[str, str]:
        return {"prompt": example.prompt, "answer": example.answer}

    report = {}
    for task in read(args.tasks, "test"):
        folder, splits = Path(args.data, task.name), {"train": task.train, "test": task.test}
        if data_prep.split_files(folder, "eval"):
            splits["eval"] = read([f"{task.name}:{task.metric}"], "eval")[0].test
        trained, examples = {e.prompt for e in task.train}, task.train + task.test
        report[task.name] = {
            "counts": {name: len(rows) for name, rows in splits.items()},
            "test_is_held_out": not data_prep.split_files(folder, "test"),
            "metric": task.metric,
            "prompt_characters": lengths([example.prompt for example in examples]),
            "answer_characters": lengths([example.answer for example in examples]),
            "repeats": {name: len(rows) - len(set(rows)) for name, rows in splits.items()},
            "overlap_with_train": {
                name: sum(example.prompt in trained for example in rows)
                for name, rows in splits.items()
                if name != "train"
            },
            "examples": [shown(example) for example in task.train[: args.show]],
        }
    return report


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    if args.command == "check":
        readable = "utf" in (sys.stdout.encoding or "utf-8").lower()
        return print(json.dumps(check(args), indent=2, ensure_ascii=not readable))
    if args.out.exists() and (args.out.is_file() or any(args.out.iterdir())):
        raise InputError(f"--out {args.out} is not empty; choose a new folder")
    if args.command == "download":
        return download.fetch(args.name, args.out, args.mirror)
    if args.command == "demo":
        stream = data_prep.demo_stream()
    else:
        builders = {"paper": streams.paper, "olora": streams.olora, "titles": titles.build}
        stream = builders[args.command](args)
    streams.write(stream, args.out)
    kind = "generated demo" if args.command == "demo" else args.command
    print(f"Wrote the {kind} stream. Use it with: --data {args.out} --tasks", *stream)


def launch() -> None:
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("\nInterrupted; --out is as it was.")
    except (InputError, OSError, MemoryError) as problem:
        sys.exit(f"error: {str(problem) or 'out of memory; split the file'}")
