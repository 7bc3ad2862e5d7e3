"""Turn files into examples, and decide which examples a step gets.

    python data_prep.py check --data PATH          what a run would read there, as JSON
    python data_prep.py demo --out DIR             write the generated demo stream, as a model
    python data_prep.py download NAME --out DIR    fetch a published data set
    python data_prep.py paper --trace DIR --medmcqa FILE --jecqa FILE --out DIR
    python data_prep.py olora --benchmark DIR --out DIR
    python data_prep.py superni --superni DIR --out DIR
    python data_prep.py titles --olora DIR --out DIR

--data is one file, or a folder with one folder per task, each with `train` and perhaps `test` and
`eval`. Every row becomes a list of turns, and those become tokens. See docs/data.md.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

if not find_spec("ilora_core"):
    raise SystemExit("error: ilora_core/ is missing; copy it beside this file, or install ilora")

import ilora_core.data.tasks
import ilora_core.data.tokens
from ilora_core.cli import FlagParser, InputError, bounded, choose, run_command, say
from ilora_core.data.check import describe_tasks, shown_texts, shown_tokens
from ilora_core.data.demo import demo_stream
from ilora_core.data.examples import (
    Example,
    Seed,
    Task,
    answer_count,
    batch_at,
    draw,
    draw_balanced,
    draw_fraction,
    replay_count,
    step_count,
    system_prompt,
    token_count,
    with_replay,
)
from ilora_core.data.layouts import READER, Fields, named_fields
from ilora_core.data.tables import json_rows, read_rows
from ilora_core.data.tasks import Sampling, epochs_per_task, usual_batch_size, usual_epochs
from ilora_core.data.text import read_text
from ilora_core.data.tokens import TokenRules, general_questions
from ilora_core.datasets import download, streams, titles
from ilora_core.files import new_folder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = [
    "Example", "FlagParser", "InputError", "MEMORY_HELP", "REPLAY_HELP", "Seed", "Task",
    "add_flags", "answer_count", "batch_at", "bounded", "draw", "draw_balanced", "draw_fraction",
    "json_rows", "read_rows", "read_tasks", "read_text", "replay_count", "require_within_each_task",
    "say", "step_count", "system_prompt", "token_count", "tokenize", "warn_if_nothing_to_replay",
    "with_replay",
]  # fmt: skip

MEMORY_HELP = "the share of each finished task that is kept (default: 0.1, or 200 examples if more)"
REPLAY_HELP = "the share of each step that is old examples (default: old and new are shuffled)"
_QUESTIONS_HELP = (
    "how many questions the model writes about each sentence of your documents, to train on beside "
    "the text (default: 6 for a chat model, else 0)"
)
_EPOCHS_HELP = (
    "passes over each task: one number, or one for each task, as in 5,3,7 "
    "(default: from 1 for a large task to 10 for a small one)"
)


def _epochs(text: str) -> int | list[int]:
    numbers: list[int] = [bounded(int, 1)(number) for number in text.split(",")]
    return numbers if len(numbers) > 1 else numbers[0]


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    count = bounded(int, 1)
    add("--data", nargs="+", metavar="PATH", help="files or folders (default: the demo stream)")
    add("--tasks", nargs="+", metavar="NAME[:METRIC]", help="in order (default: all, by name)")
    add("--already-learned", nargs="+", metavar="NAME", help="score and remember, but do not train")
    _add_reading_flags(add)
    add("--questions", type=bounded(int, 0), metavar="N", help=_QUESTIONS_HELP)
    add("--split", choices=["test", "eval"], default="test", help="score on this; tune on eval")
    add("--max-train", type=count, help="training examples per task (default: all)")
    add("--max-test", type=count, help="scored examples per task (default: all)")
    add("--seed", type=bounded(int, 0), default=0, help="picks first weights, batches and memory")
    add("--epochs", type=_epochs, help=_EPOCHS_HELP)
    add("--batch-size", type=count, help="examples a step (default: 8; for much data 16 or 32)")
    add("--eval-every", type=count, metavar="N", help="log the validation loss every N steps")
    add("--patience", type=count, metavar="N", help="end a task after N of those with no new best")
    add(
        "--verdict",
        action=argparse.BooleanOptionalAction,
        help="ask 60 general questions before and after training, and say in words what was "
        "learned and kept (default: on with --data, unless there is a --preset)",
    )
    parser.set_defaults(reader=READER, keeps_best=True, chosen=[])  # settings that are no flags


def add_field_flags(add: Callable[..., object]) -> None:
    joined = "joined by line breaks; +NAME adds a field to those found (default: found by name)"
    add("--prompt-field", nargs="+", metavar="NAME", help=joined)
    add("--answer-field", metavar="NAME", help="(default: found by its name)")
    add("--encoding", metavar="NAME", help="of the text files, such as cp1252 (default: UTF-8)")


def _add_reading_flags(add: Callable[..., object]) -> None:
    """The flags that decide which tokens a file gives, for a run and for `check`."""
    add_field_flags(add)
    add(
        "--chat-template",
        action=argparse.BooleanOptionalAction,
        help="wrap prompts in the model's own template",
    )
    add("--train-turns", choices=["all", "last"], default="all", help="a chat's answers to train")
    add("--max-prompt-tokens", type=bounded(int, 2), help="longer ones are cut")
    decoded = "trained or decoded (default: the longest)"
    add("--max-answer-tokens", type=bounded(int, 1), help=decoded)
    add("--data-seed", type=bounded(int, 0), default=0, help="picks samples and hold-outs")


def _fields(args: argparse.Namespace) -> Fields:
    return named_fields(args.prompt_field, args.answer_field, args.encoding, args.reader)


def read_tasks(args: argparse.Namespace) -> list[Task]:
    """The tasks that the flags name, in order, sampled but not yet tokenised."""
    learned, validates = args.already_learned or [], bool(args.eval_every)
    sampling = Sampling(args.split, args.max_train, args.max_test, args.data_seed, validates)
    tasks = ilora_core.data.tasks.read_tasks(
        args.data, args.tasks, learned, _fields(args), sampling
    )
    choose(vars(args), batch_size=usual_batch_size(tasks))
    epochs = epochs_per_task(args.epochs, len(tasks), len(learned))
    # Where --epochs gives no number, 0 stands until `tokenize` chooses one.
    return [replace(task, epochs=count or 0) for task, count in zip(tasks, epochs, strict=True)]


def _with_usual_epochs(tasks: Sequence[Task], args: argparse.Namespace) -> list[Task]:
    epochs = [task.epochs or usual_epochs(task, bool(args.questions)) for task in tasks]
    args.epochs = None
    choose(vars(args), epochs=epochs if len(set(epochs)) > 1 else epochs[0])
    return [replace(task, epochs=count) for task, count in zip(tasks, epochs, strict=True)]


def tokenize(
    tasks: Sequence[Task],
    tokenizer: PreTrainedTokenizerBase,
    args: argparse.Namespace,
    soft_tokens: int = 0,
) -> list[Task]:
    """Fill in each example's tokens. Limits that were not given are chosen to fit the data.

    `soft_tokens` is the room that the method needs before each prompt.
    """
    if "questions" in args and any(e.is_text for task in tasks for e in task.train[:1]):
        choose(vars(args), questions=6 if args.chat_template else 0)
        if args.questions and not args.chat_template:
            raise InputError("--questions needs a chat model with its template; pass --questions 0")
    if not all(task.epochs for task in tasks):
        tasks = _with_usual_epochs(tasks, args)
    rules = TokenRules(
        bool(args.chat_template),
        args.train_turns,
        args.max_prompt_tokens,
        args.max_answer_tokens,
        room=tokenizer.model_max_length - soft_tokens,
        seed=args.data_seed,
        stops_early=not args.max_answer_tokens or "max_answer_tokens" in args.chosen,
    )
    tasks, prompt_limit, answer_limit = ilora_core.data.tokens.tokenize(tasks, tokenizer, rules)
    choose(vars(args), max_prompt_tokens=prompt_limit, max_answer_tokens=answer_limit)
    if vars(args).get("verdict"):
        questions = general_questions(tokenizer, rules, system_prompt(tasks[-1].train))
        tasks[-1] = replace(tasks[-1], general_questions=questions)
    return tasks


def require_within_each_task(flag: str, interval: int, tasks: Sequence[Task], size: int) -> None:
    """Refuse an interval between steps that a task of batches of this `size` would never reach."""
    for task in tasks:
        if interval > (steps := step_count(task.train, size, task.epochs)):
            fix = f"pass {flag} {steps} or less"
            raise InputError(
                f"{flag} {interval} is more than the {steps} steps of {task.name}; {fix}"
            )


def warn_if_nothing_to_replay(tasks: Sequence[Task], memory_fraction: float | None) -> None:
    if len(tasks) > 1 and memory_fraction != 0:
        return
    cause = "there is only one task" if len(tasks) == 1 else "--memory-fraction is 0"
    fix = "To keep what it knows without old data, use ilora.py"
    say(f"Nothing to replay: {cause}, so no old example guards the model. {fix}")


# The commands


def _parse_command(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = FlagParser(__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, writes: bool = True) -> Callable[..., argparse.Action]:
        add = commands.add_parser(name, help=summary, description=summary).add_argument
        if writes:
            add("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
        return add

    add = command("check", "print what a run would read", writes=False)
    add("--data", required=True, nargs="+", metavar="PATH", help="files or folders")
    add("--tasks", nargs="+", metavar="NAME[:METRIC]", help="(default: all)")
    shown = "examples of each task"
    add("--show", type=bounded(int, 0), nargs="?", const=1, default=1, metavar="N", help=shown)
    add("--model", help="also show this model's tokens, with the trained ones marked")
    _add_reading_flags(add)
    command("demo", "write the generated demo stream")
    add = command("download", "fetch a data set from its publisher")
    add("name", type=str.lower, choices=[*download.SOURCES, *download.BY_HAND])
    add("--mirror", metavar="URL", help="fetch HOST/PATH from URL/HOST/PATH instead")
    paper = command("paper", "build the I-LoRA paper's eight tasks")
    paper("--trace", type=Path, required=True, metavar="DIR", help="with TRACE's task folders")
    paper("--medmcqa", type=Path, nargs="+", required=True, metavar="FILE", help="labelled rows")
    paper("--jecqa", type=Path, nargs="+", required=True, metavar="FILE", help="labelled rows")
    paper("--cop-base", type=int, choices=[0, 1], help="MedMCQA's number for A (default: found)")
    olora = command("olora", "build O-LoRA's tasks, up to 15, from its own files")
    olora("--benchmark", type=Path, required=True, metavar="DIR", help="its CL_Benchmark folder")
    olora("--name-dataset", action="store_true", help="in each prompt, as O-LoRA's own code does")
    superni = command("superni", "build SuperNI's tasks with SAPT's prompt")
    superni("--superni", type=Path, required=True, metavar="DIR", help="with a folder per task")
    for add in (paper, olora, superni):
        add("--max-train", type=bounded(int, 1), default=5000, help="examples per task")
        add("--max-test", type=bounded(int, 1), default=500, help="per task, and as many for eval")
        add("--data-seed", "--seed", type=bounded(int, 0), default=0, help="picks the samples")
    add = command("titles", "cut O-LoRA's four tasks down to titles, for a CPU")
    add("--olora", type=Path, required=True, metavar="DIR", help="with prompts and answers")
    add("--data-seed", "--seed", type=bounded(int, 0), default=0, help="picks the eval split")
    return parser.parse_args(argv)


def _check(args: argparse.Namespace) -> dict[str, dict[str, object]]:
    if args.chat_template and not args.model:
        raise InputError("--chat-template needs the model whose template it is; pass --model")
    args.reader, report, tasks = READER, {}, []
    for task, facts in describe_tasks(args.data, args.tasks, _fields(args), args.data_seed):
        report[task.name] = facts | {"examples": [*map(shown_texts, task.train[: args.show])]}
        tasks.append(task)
    if args.model:
        from ilora_core.model.defaults import context_length, is_chat_model  # slow to import
        from ilora_core.model.tokenizer import load_tokenizer

        args.chosen = []
        if args.chat_template is None:
            args.chat_template = is_chat_model(args.model, None)
        tokenizer = load_tokenizer(args.model, None, args.chat_template)
        tokenizer.model_max_length = context_length(args.model, None)
        for task in tokenize(tasks, tokenizer, args):
            shown = [shown_texts(e) | shown_tokens(e, tokenizer) for e in task.train[: args.show]]
            report[task.name]["examples"] = shown
    return report


def _build_stream(args: argparse.Namespace) -> dict[str, streams.Splits]:
    if args.command == "demo":
        return demo_stream()
    if args.command == "titles":
        return titles.build(args.olora, args.data_seed)
    sizes = streams.Sizes(args.max_train, args.max_test, args.data_seed)
    if args.command == "paper":
        return streams.paper(args.trace, args.medmcqa, args.jecqa, args.cop_base, sizes)
    if args.command == "olora":
        return streams.olora(args.benchmark, args.name_dataset, sizes)
    return streams.superni(args.superni, sizes)


def main(argv: Sequence[str] | None = None) -> None:
    args = _parse_command(argv)
    if args.command == "check":
        readable = "utf" in (sys.stdout.encoding or "utf-8").lower()
        print(json.dumps(_check(args), indent=2, ensure_ascii=not readable))
        return
    with new_folder(args.out):
        if args.command == "download":
            download.fetch(args.name, args.out, args.mirror)
            return
        stream = _build_stream(args)
        streams.write(stream, args.out)
    kind = "generated demo" if args.command == "demo" else args.command
    print(f"Wrote the {kind} stream. Use it with: --data {args.out} --tasks", *stream)
    if args.command == "olora" and not args.name_dataset:
        print("No prompt names its data set. O-LoRA's published ones do: see --name-dataset.")


if __name__ == "__main__":
    run_command(main, "--out is as it was")
