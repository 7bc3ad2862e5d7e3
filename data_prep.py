"""Check, download or convert the data that the training scripts read.

    python data_prep.py check --data my-data.jsonl

Each command has its own --help. The training scripts also import this module, which turns files
into examples and decides which examples each step gets.

A task is one data set to learn, and a stream is several tasks that are learned in turn. --data
takes a file, or a folder with one folder per task. A task's folder holds a `train` file, and may
hold `test` and `eval` files. docs/data.md describes the formats.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

if not find_spec("ilora_core"):
    raise SystemExit("error: ilora_core/ is missing; copy it beside this file, or install ilora")

import ilora_core.data.tokens
from ilora_core.cli import FlagParser, InputError, bounded, choose, run_command, say, show_json
from ilora_core.data.check import describe_tasks, shown_texts, shown_tokens
from ilora_core.data.examples import (
    Example,
    Seed,
    Task,
    answer_count,
    batch_at,
    demo_stream,
    draw,
    draw_balanced,
    draw_fraction,
    latest_system_prompt,
    replay_count,
    step_count,
    system_prompt,
    token_count,
    with_metric,
    with_replay,
)
from ilora_core.data.tables import json_rows, read_rows, read_text
from ilora_core.data.tasks import (
    epochs_per_task,
    has_reasoning,
    own_sources,
    usual_batch_size,
    usual_epochs,
)
from ilora_core.data.tokens import TokenRules, as_scored, general_questions
from ilora_core.datasets import download, intents, streams
from ilora_core.files import new_folder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = [
    "Example", "FlagParser", "InputError", "MEMORY_HELP", "MEMORY_SIZE_HELP", "REPLAY_HELP", "Seed",
    "Task", "add_flags", "answer_count", "batch_at", "bounded", "draw", "draw_balanced",
    "draw_fraction", "json_rows", "read_prompts", "read_rows", "read_tasks", "read_text",
    "replay_count", "require_within_each_task", "say", "step_count", "system_prompt", "token_count",
    "tokenize", "warn_if_nothing_to_replay", "with_metric", "with_replay",
]  # fmt: skip

MEMORY_HELP = (
    "fraction of each finished task's examples that is kept in the replay buffer (default: a "
    "tenth, but at least 200 examples; exactly 0.1 in the demo and most presets)"
)
MEMORY_SIZE_HELP = (
    "keep N examples of each finished task in the replay buffer (default: use --memory-fraction)"
)
REPLAY_HELP = (
    "fraction of each step's examples that comes from the replay buffer, on top of a full batch of "
    "new ones (default: mix the buffer into the task's data and shuffle)"
)
_DATA_HELP = "data files, or a folder with one folder per task"
_TASKS_HELP = (
    "names of the tasks in --data to use, in order; NAME:METRIC also sets how a task is scored "
    "(default: all; the tasks of a folder go by the numbers, months and letters in their names)"
)
_QUESTIONS_HELP = (
    "if the data is plain documents: how many questions the model writes about each sentence, to "
    "train on beside the text (default: 6 for a chat model, otherwise 0)"
)
_EPOCHS_HELP = (
    "passes over each task's data: one number, or one per task, as in 5,3,7 (default: enough to "
    "see 1,600 examples, but at most 20; facts and documents with --questions get more, as in "
    "docs/methods.md; 1 for plain text and in the demo)"
)
_TRAIN_ALL_HELP = (
    "hold no row of a file out, so that all its facts are learned; its score is then a training "
    "score (default: only for a file of under 200 rows, if a held-out answer would be in no other)"
)
_BATCH_HELP = (
    "examples per step, over all processes (default: 8; 16 if every task has 4,000 examples; 32 if "
    "every task has 16,000)"
)
_PATIENCE_HELP = (
    "end a task early, with its best weights, after N validation losses in a row bring no new "
    "best; needs --eval-every (default: never stop early)"
)
_VERDICT_HELP = (
    "ask the model 60 general questions before and after training, and say in words what it "
    "learned and what it kept (default: on with --data, unless there is a --preset)"
)
_PROMPT_FIELD_HELP = (
    "columns that hold the prompt, which are joined by line breaks; +NAME adds a column to those "
    "that were recognised (default: recognise them by their names)"
)
_CHAT_HELP = (
    "format each prompt as a chat, with the model's own template (default: on for a chat model, "
    "unless there is a --preset)"
)
_THINKING_HELP = (
    "let a model such as Qwen3 think before it answers (default: only if the data has reasoning)"
)
_PROMPT_TOKENS_HELP = (
    "longest prompt, in tokens; a longer one loses its middle (default: enough for the longest "
    "prompt, as far as the model and the memory allow; 512 in the demo)"
)
_ANSWER_TOKENS_HELP = (
    "longest answer that is trained on or generated, in tokens (default: enough for the longest "
    "answer and at least 128, as far as the model and the memory allow; 8 in the demo)"
)


def _epochs(text: str) -> int | list[int]:
    numbers: list[int] = [bounded(int, 1)(number) for number in text.split(",")]
    return numbers if len(numbers) > 1 else numbers[0]


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that choose the tasks and say how long each one is trained."""
    add = parser.add_argument_group("data").add_argument
    count = bounded(int, 1)
    about = f"{_DATA_HELP} (default: the demo, a few small generated tasks)"
    add("--data", nargs="+", metavar="PATH", help=about)
    add("--tasks", nargs="+", metavar="NAME[:METRIC]", help=_TASKS_HELP)
    about = "tasks that the model knows already: scored and replayed, not trained (default: none)"
    add("--already-learned", nargs="+", metavar="NAME", help=about)
    _add_reading_flags(add)
    add("--questions", type=bounded(int, 0), metavar="N", help=_QUESTIONS_HELP)
    about = "replay and score an earlier task's answers, even where a later task has other ones"
    add("--keep-old-answers", action="store_true", help=about)
    about = "part of the data that is scored; use eval while you tune the settings"
    add("--split", choices=["test", "eval"], default="test", help=about)
    add("--max-train", type=count, help="most training examples per task (default: all)")
    add("--max-test", type=count, help="most scored examples per task (default: all)")
    about = "random seed for LoRA's initial weights, the batches and the replay buffer"
    add("--seed", type=bounded(int, 0), default=0, help=about)
    add("--epochs", type=_epochs, help=_EPOCHS_HELP)
    add("--batch-size", type=count, help=_BATCH_HELP)
    about = "log the loss on validation data every N steps (default: never)"
    add("--eval-every", type=count, metavar="N", help=about)
    add("--patience", type=count, metavar="N", help=_PATIENCE_HELP)
    add("--verdict", action=argparse.BooleanOptionalAction, help=_VERDICT_HELP)
    parser.set_defaults(chosen=[])  # the flags whose values the run chooses itself


def add_field_flags(add: Callable[..., object]) -> None:
    """Add the flags that say where a file keeps its prompts and answers."""
    add("--prompt-field", nargs="+", metavar="NAME", help=_PROMPT_FIELD_HELP)
    about = "column that holds the answer (default: recognise it by its name)"
    add("--answer-field", metavar="NAME", help=about)
    about = "character encoding of the data files, such as cp1252 (default: UTF-8)"
    add("--encoding", metavar="NAME", help=about)


def _add_reading_flags(add: Callable[..., object]) -> None:
    """Add the flags that decide how a file becomes tokens. A run and `check` share them."""
    add_field_flags(add)
    add("--chat-template", action=argparse.BooleanOptionalAction, help=_CHAT_HELP)
    add("--thinking", action=argparse.BooleanOptionalAction, help=_THINKING_HELP)
    about = "train on all the assistant's turns of a chat, or only on the last one"
    add("--train-turns", choices=["all", "last"], default="all", help=about)
    add("--max-prompt-tokens", type=bounded(int, 2), help=_PROMPT_TOKENS_HELP)
    add("--max-answer-tokens", type=bounded(int, 1), help=_ANSWER_TOKENS_HELP)
    add("--train-all", action=argparse.BooleanOptionalAction, help=_TRAIN_ALL_HELP)
    about = "random seed for which examples are sampled, and which are held out for scoring"
    add("--data-seed", type=bounded(int, 0), default=0, help=about)


def read_tasks(
    args: argparse.Namespace, examples: Mapping[str, Mapping[str, Sequence[Example]]] | None = None
) -> list[Task]:
    """Read the tasks that the flags name, and choose any missing --batch-size and --epochs.

    A run that is resumed or continued takes its earlier tasks from its folder. In place of --data,
    a script may pass `examples` of its own, as {"task name": {"train": [...], "test": [...]}}.
    """
    from ilora_core.run.stream import read_stream  # it needs torch, which is slow to import

    read_prompts(vars(args).get("keep_prompts"))  # so that a fault in it shows before the slow work
    tasks = read_stream(vars(args), None if examples is None else own_sources(examples))
    if args.thinking is None:
        args.thinking = has_reasoning(tasks)
    choose(vars(args), batch_size=usual_batch_size(tasks))
    epochs = epochs_per_task(args.epochs, len(tasks), len(args.already_learned or []))
    # Where --epochs gives no number, 0 stands until `tokenize` chooses one.
    pairs = zip(tasks, epochs, strict=True)
    return [replace(task, epochs=count or 0, as_read=task) for task, count in pairs]


def read_prompts(path: str | None) -> list[str]:
    """Read the lines of a --keep-prompts text file, or the `prompt` column of a table."""
    if not path:
        return []
    if Path(path).suffix.lower() in (".txt", ""):
        texts = read_text(Path(path)).splitlines()
    else:
        texts = [row["prompt"] for _, row in read_rows(Path(path), ["prompt"])]
    if not any(text.strip() for text in texts):
        raise InputError(f"--keep-prompts {path} is empty; write one prompt a line")
    return [text.strip() for text in texts if text.strip()]


def _with_usual_epochs(tasks: Sequence[Task], args: argparse.Namespace) -> list[Task]:
    questions = args.questions or 0
    epochs = [
        task.epochs or usual_epochs(task, tasks[:t], questions) for t, task in enumerate(tasks)
    ]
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

    `soft_tokens` is how many positions a soft-prompt method needs in front of each prompt.
    """
    if "questions" in args and any(task.is_text for task in tasks):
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
    as_text = tasks
    tasks, prompt_limit, answer_limit = ilora_core.data.tokens.tokenize(tasks, tokenizer, rules)
    choose(vars(args), max_prompt_tokens=prompt_limit, max_answer_tokens=answer_limit)
    if vars(args).get("verdict"):
        questions = general_questions(tokenizer, rules, latest_system_prompt(tasks))
        tasks[-1] = replace(tasks[-1], general_questions=questions)
        for t, task in enumerate(as_text):
            if task.train and task.split != "train" and not task.is_text:
                rows = draw(task.train, min(args.max_test or 30, 30), ("trained",))
                sample = as_scored(
                    rows, tokenizer, rules.chat_template, (prompt_limit, answer_limit)
                )
                tasks[t] = replace(tasks[t], trained_sample=sample)
    return tasks


def require_within_each_task(flag: str, interval: int, tasks: Sequence[Task], size: int) -> None:
    """Refuse an "every N steps" flag if some task has fewer than N batches of this `size`."""
    for task in tasks:
        if task.train and interval > (steps := step_count(task.train, size, task.epochs)):
            fix = f"pass {flag} {steps} or less"
            raise InputError(
                f"{flag} {interval} is more than the {steps} steps of {task.name}; {fix}"
            )


def warn_if_nothing_to_replay(
    tasks: Sequence[Task], memory_fraction: float | None, memory_size: int | None = None
) -> None:
    """Warn if a replay method will have an empty buffer, and so cannot prevent forgetting."""
    if len(tasks) > 1 and draw_fraction(tasks[-1].train, memory_fraction, (), memory_size):
        return
    flag = "--memory-fraction" if memory_size is None else "--memory-size"
    cause = "there is only one task" if len(tasks) == 1 else f"{flag} is 0"
    fix = "To keep what the model knows without old data, use ilora.py"
    say(f"Nothing to replay: {cause}, so the replay buffer stays empty. {fix}")


# The rest of this file is the command line of `python data_prep.py`.


def _add_check_command(parser: FlagParser) -> None:
    summary = "Print, as JSON, what a training run would read from your data"
    add = parser.add_command("check", summary, "--data my-data.jsonl")
    add("--data", required=True, nargs="+", metavar="PATH", help=_DATA_HELP)
    add("--tasks", nargs="+", metavar="NAME[:METRIC]", help=_TASKS_HELP)
    about = "how many examples of each task to print"
    add("--show", type=bounded(int, 0), nargs="?", const=1, default=1, metavar="N", help=about)
    about = "also print this model's tokens, and mark those that are trained on (default: none)"
    add("--model", help=about)
    _add_reading_flags(add)


def _parse_command(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = FlagParser(__doc__)
    _add_check_command(parser)

    def command(name: str, summary: str, *example: str) -> Callable[..., argparse.Action]:
        add = parser.add_command(name, summary, " ".join([*example, "--out DIR"]))
        add("--out", type=Path, required=True, metavar="DIR", help="new or empty folder to write")
        return add

    command("demo", "Write the demo's generated tasks to files, as an example of the format")

    add = command("download", "Download a published data set from its publisher", "olora")
    names = [*download.SOURCES, *download.BY_HAND]
    add("name", type=str.lower, choices=names, help="the data set; see docs/benchmarks.md")
    about = "download each HOST/PATH from URL/HOST/PATH instead (default: no mirror)"
    add("--mirror", metavar="URL", help=about)

    summary = "Build the I-LoRA paper's eight tasks from downloaded files"
    paper = command("paper", summary, "--trace DIR --medmcqa FILE --jecqa FILE")
    about = "folder of the TRACE benchmark, as `download trace` writes it"
    paper("--trace", type=Path, required=True, metavar="DIR", help=about)
    about = "files of MedMCQA's medical questions that include the answers"
    paper("--medmcqa", type=Path, nargs="+", required=True, metavar="FILE", help=about)
    about = "files of JEC-QA's legal questions that include the answers"
    paper("--jecqa", type=Path, nargs="+", required=True, metavar="FILE", help=about)
    about = "number that means option A in MedMCQA's `cop` column (default: tell from the file)"
    paper("--cop-base", type=int, choices=[0, 1], help=about)

    olora = command("olora", "Build the O-LoRA benchmark's tasks, up to 15", "--benchmark DIR")
    about = "O-LoRA's CL_Benchmark folder, as `download olora` writes it"
    olora("--benchmark", type=Path, required=True, metavar="DIR", help=about)
    about = "start each prompt with the name of its data set, as O-LoRA's own code does"
    olora("--name-dataset", action="store_true", help=about)

    summary = "Build the SuperNI benchmark's tasks, with the prompt of the SAPT paper"
    superni = command("superni", summary, "--superni DIR")
    about = "folder with one folder per task, as `download superni` writes it"
    superni("--superni", type=Path, required=True, metavar="DIR", help=about)

    for add in (paper, olora, superni):
        count = bounded(int, 1)
        add("--max-train", type=count, default=5000, help="most training examples per task")
        about = "most test examples per task, and most eval examples"
        add("--max-test", type=count, default=500, help=about)
        about = "random seed for which examples are kept"
        add("--data-seed", "--seed", type=bounded(int, 0), default=0, help=about)

    for name, tasks in intents.TASKS.items():
        summary = f"Build {len(tasks)} tasks of new intents from {name.upper()}"
        add = command(name, summary, "--source DIR")
        about = f"folder that `download {name}` wrote"
        add("--source", type=Path, required=True, metavar="DIR", help=about)
        about = "most training rows of each class"
        add("--train-rows", type=bounded(int, 1), default=20, metavar="N", help=about)
        about = "random seed for which rows are kept"
        add("--data-seed", "--seed", type=bounded(int, 0), default=0, help=about)

    summary = "Shorten O-LoRA's four tasks to titles, so that a CPU can train on them"
    add = command("titles", summary, "--olora DIR")
    about = "folder that the `olora` command wrote"
    add("--olora", type=Path, required=True, metavar="DIR", help=about)
    about = "random seed for which training examples become the eval split"
    add("--data-seed", "--seed", type=bounded(int, 0), default=0, help=about)
    return parser.parse_args(argv)


def _check(args: argparse.Namespace) -> dict[str, dict[str, object]]:
    if args.chat_template and not args.model:
        raise InputError("--chat-template takes the template from a model; pass --model")
    as_in_a_run: dict[str, object] = {"split": "test", "keep_old_answers": False}
    as_in_a_run |= dict.fromkeys(["already_learned", "max_train", "max_test", "eval_every"])
    report, tasks = {}, []
    for task, facts in describe_tasks(vars(args) | as_in_a_run):
        report[task.name] = facts | {"examples": [*map(shown_texts, task.train[: args.show])]}
        tasks.append(task)
    if args.model:
        from ilora_core.model.defaults import context_length, is_chat_model  # slow to import
        from ilora_core.model.tokenizer import load_tokenizer

        args.chosen = []
        if args.chat_template is None:
            args.chat_template = is_chat_model(args.model, None)
        thinking = has_reasoning(tasks) if args.thinking is None else args.thinking
        tokenizer = load_tokenizer(args.model, None, args.chat_template, None, thinking)
        tokenizer.model_max_length = context_length(args.model, None)
        for task in tokenize(tasks, tokenizer, args):
            shown = [shown_texts(e) | shown_tokens(e, tokenizer) for e in task.train[: args.show]]
            report[task.name]["examples"] = shown
    return report


def _build_stream(args: argparse.Namespace) -> dict[str, streams.Splits]:
    if args.command == "demo":
        return demo_stream()
    if args.command in intents.TASKS:
        return intents.stream(args.command, args.source, args.train_rows, args.data_seed)
    if args.command == "titles":
        return streams.titles(args.olora, args.data_seed)
    sizes = streams.Sizes(args.max_train, args.max_test, args.data_seed)
    if args.command == "paper":
        return streams.paper(args.trace, args.medmcqa, args.jecqa, args.cop_base, sizes)
    if args.command == "olora":
        return streams.olora(args.benchmark, args.name_dataset, sizes)
    return streams.superni(args.superni, sizes)


def main(argv: Sequence[str] | None = None) -> None:
    args = _parse_command(argv)
    if args.command == "check":
        show_json(_check(args))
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
        print("O-LoRA's own prompts also name their data set. To do the same, pass --name-dataset.")


if __name__ == "__main__":
    run_command(main, "--out is as it was")
