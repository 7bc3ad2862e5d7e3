"""Turn files into examples, and decide which examples a step gets.

    python data_prep.py check --data PATH          what a run would read there, as JSON
    python data_prep.py demo --out DIR             write the generated demo stream, as a model
    python data_prep.py download NAME --out DIR    fetch a published data set
    python data_prep.py paper --trace DIR --medmcqa FILE --jecqa FILE --out DIR
    python data_prep.py titles --olora DIR --out DIR

--data is one file, or a folder with one folder per task, each with `train` and perhaps `test` and
`eval`. Every row becomes a list of turns, and those become tokens. See docs/data.md.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

if not find_spec("ilora_core"):
    raise SystemExit("error: ilora_core/ is missing; copy it beside this file, or install ilora")

from ilora_core.data.added_flags import note_shared_flags
from ilora_core.data.answers import (
    KNOWN_METRICS,
    METRIC_NAMES,
    infer_metric,
    settled_text,
    stated_letter,
)
from ilora_core.data.cli import FlagParser, InputError, bounded, say
from ilora_core.data.demo import demo_stream
from ilora_core.data.encoding import cut_middle, encode, start_tokens
from ilora_core.data.examples import (
    Example,
    HasIds,
    Seed,
    Task,
    answer_count,
    batch_at,
    draw,
    draw_balanced,
    draw_fraction,
    replay_count,
    step_count,
    token_count,
)
from ilora_core.data.fields import add_field_flags, read_examples
from ilora_core.data.layouts import ANSWER_FIELDS, PROMPT_FIELDS
from ilora_core.data.splits import split_files
from ilora_core.data.tables import (
    MAX_ROW_CHARACTERS,
    MAX_ROW_DEPTH,
    Row,
    json_rows,
    read_matrix,
    read_records,
    read_rows,
    read_text,
    text_field,
)
from ilora_core.data.tasks import read_tasks, task_name
from ilora_core.data.tokens import encode_prompts, tokenize

__all__ = [
    "ANSWER_FIELDS", "Example", "FlagParser", "HasIds", "InputError", "KNOWN_METRICS",
    "MAX_ROW_CHARACTERS", "MAX_ROW_DEPTH", "METRIC_NAMES", "PROMPT_FIELDS", "Row", "Seed", "Task",
    "add_field_flags", "add_flags", "answer_count", "batch_at", "bounded", "cut_middle",
    "demo_stream", "draw", "draw_fraction", "encode", "infer_metric", "json_rows", "read_examples",
    "read_matrix", "read_records", "read_rows", "read_tasks", "read_text", "say", "settled_text",
    "split_files", "start_tokens", "stated_letter", "step_count", "task_name", "text_field",
    "token_count", "tokenize",
    "draw_balanced", "replay_count", "warn_if_nothing_to_replay", "encode_prompts",
]  # fmt: skip


def _epochs(text: str) -> int | list[int]:
    numbers: list[int] = [bounded(int, 1)(number) for number in text.split(",")]
    return numbers if len(numbers) > 1 else numbers[0]


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    count, natural = bounded(int, 1), bounded(int, 0)
    add("--data", metavar="PATH", help="a file, or one folder per task (default: the demo stream)")
    add("--tasks", nargs="+", metavar="NAME[:METRIC]", help="in order (default: all, by name)")
    add("--already-learned", nargs="+", metavar="NAME", help="score and remember, but do not train")
    add_field_flags(add)
    add("--chat-template", action="store_true", help="wrap prompts in the model's own template")
    add(
        "--train-turns", choices=["all", "last"], default="all", help="a chat's answers to train on"
    )
    add("--split", choices=["test", "eval"], default="test", help="score on this; tune on eval")
    add("--max-train", type=count, help="training examples per task (default: all)")
    add("--max-test", type=count, help="scored examples per task (default: all)")
    add("--max-prompt-tokens", type=bounded(int, 2), default=512, help="longer ones are cut")
    add("--max-answer-tokens", type=count, help="trained or decoded (default: 128; 8 in the demo)")
    add("--data-seed", type=natural, default=0, help="picks samples and hold-outs")
    add("--seed", type=natural, default=0, help="picks first weights, batches and memory")
    add("--epochs", type=_epochs, default=1, help="passes: one number, or one a task, as in 5,3,7")
    add("--batch-size", type=count, default=8, help="examples a step, over all processes")
    note_shared_flags(parser)


def warn_if_nothing_to_replay(tasks: Sequence[Task], memory_fraction: float) -> None:
    if len(tasks) > 1 and memory_fraction > 0:
        return
    cause = "there is only one task" if len(tasks) == 1 else "--memory-fraction is 0"
    fix = "To keep what it knows without old data, use baselines/self_replay.py"
    say(f"Nothing to replay: {cause}, so no old example guards the model. {fix}")


def main(argv: Sequence[str] | None = None) -> None:
    from data_tools import commands

    commands.main(argv)


if __name__ == "__main__":
    if not Path(__file__).with_name("data_tools").is_dir():
        sys.exit("error: these commands need the data_tools folder; copy it beside this file")
    from data_tools.commands import launch

    launch()
