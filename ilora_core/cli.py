"""What every command shares: its flag parser, its --help, and how it prints results and errors."""

import argparse
import io
import json
import math
import os
import re
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NoReturn

Flags = dict[str, Any]  # values by the flag's name, as in {"batch_size": 8}
# The flags that most people need. A command that has any of them lists them first in its --help.
_MAIN_FLAGS = (
    "model",
    "data",
    "captions",
    "out",
    "tasks",
    "methods",
    "continue_from",
    "epochs",
    "lr",
)


class InputError(Exception):
    """An error that the user can correct. Its one line says what is wrong, and how to fix it."""

    def __str__(self) -> str:
        return " ".join(super().__str__().splitlines())


class FlagParser(argparse.ArgumentParser):
    """An argument parser whose --help starts with the description and the main flags.

    It accepts no abbreviated flag, and it reports a bad flag in one line.
    """

    def __init__(self, description: str | None = None, **options: Any) -> None:
        options |= {"allow_abbrev": False, "formatter_class": _HelpFormatter}
        # A script's own flag replaces a shared one, so adding a shared flag breaks no script.
        options.setdefault("conflict_handler", "resolve")
        super().__init__(description=description, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see --help")

    def parse_flags(self, argv: Sequence[str] | None) -> tuple[Flags, Flags]:
        """Return the values of all flags, and separately the values that the user typed."""
        argv = sys.argv[1:] if argv is None else argv
        flags, words = vars(self.parse_args(argv)), {word.split("=")[0] for word in argv}
        typed = [a for a in self._actions if not a.option_strings or words & {*a.option_strings}]
        return flags, {action.dest: flags[action.dest] for action in typed}

    @cached_property
    def _commands(self) -> Any:
        return self.add_subparsers(dest="command", required=True)

    def add_command(self, name: str, summary: str, example: str) -> Callable[..., argparse.Action]:
        """Add a subcommand, and return its `add_argument`. `example` holds typical arguments."""
        description = f"{summary}.\n\n    python {self.prog} {name} {example}"
        return self._commands.add_parser(name, help=summary, description=description).add_argument

    def format_help(self) -> str:
        """Lay out --help: the description, the main flags, the method's flags, then the rest."""
        needed = [a for a in self._actions if a.required or not a.option_strings]
        common = [a for name in _MAIN_FLAGS for a in self._actions if a.dest == name]
        first = needed + [action for action in common if action not in needed]
        _, ungrouped, *groups = self._action_groups  # argparse itself makes the first two
        groups.sort(key=lambda group: group.title != "method")

        formatter = self._get_formatter()
        formatter.add_text(self.description)
        # The usual usage line names every flag, and fills a screen. This one just says "[flags]".
        formatter.add_usage(self.usage, [*needed, argparse.Action([], "flags", nargs="?")], [])
        formatter.start_section("main arguments")
        formatter.add_arguments(first)
        formatter.end_section()
        for group in [*groups, ungrouped]:
            formatter.start_section("other flags" if group is ungrouped else group.title)
            formatter.add_text(group.description)
            formatter.add_arguments([a for a in group._group_actions if a not in first])
            formatter.end_section()
        formatter.add_text(self.epilog)
        return formatter.format_help()


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    """Ends each flag's help with its default.

    A default of None is worked out during the run, so that flag's help has to state it in words.
    """

    def _get_help_string(self, action: argparse.Action) -> str:
        text, default = action.help or "", action.default
        if action.required and action.option_strings:
            return f"{text} (required)"
        if "default:" in text or default in (None, argparse.SUPPRESS):
            return text
        if isinstance(default, bool):
            default = "on" if default else "off"
        elif isinstance(default, list | tuple):
            default = " ".join(map(str, default)) or "none"
        return f"{text} (default: {str(default).replace('%', '%%')})"

    def _split_lines(self, text: str, width: int) -> list[str]:
        """Wrap at spaces only, so that a flag or a model's name can be copied in one piece."""
        return textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)


def bounded(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """Make an argparse type that accepts a finite int or float from `low` to `high`."""

    def parse(text: str) -> Any:
        try:
            value = kind(text)
            if low <= value <= high and abs(value) < 2**63:
                return value
        except ValueError:
            pass
        noun = "a whole number" if kind is int else "a number"
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise argparse.ArgumentTypeError(f"give {noun} {span}, not {text!r}")

    return parse


def say(message: str) -> None:
    """Print a remark to stderr. Under torchrun, only the first process prints it."""
    if os.environ.get("RANK", "0") == "0":
        print(message, file=sys.stderr, flush=True)


def show(*lines: str) -> None:
    """Print a result to stdout. Under torchrun, only the first process prints it."""
    if os.environ.get("RANK", "0") == "0":
        print(*lines, sep="\n", flush=True)


def show_json(value: object) -> None:
    is_unicode = "utf" in (sys.stdout.encoding or "utf-8").lower()
    show(json.dumps(value, indent=2, ensure_ascii=not is_unicode))


_MODEL_FIX = "give a model's folder or Hugging Face name (a gated one needs `hf auth login`)"


def is_out_of_memory(error: Exception) -> bool:
    """Whether memory ran out. The text tells, since torch and the system raise generic errors."""
    is_reported = re.search("out of memory|allocate memory", str(error))
    return isinstance(error, MemoryError) or is_reported is not None


@contextmanager
def loading(what: str, fix: str = _MODEL_FIX) -> Iterator[None]:
    """Turn any error in the `with` block into one line: "cannot load `what`: the cause; `fix`"."""
    try:
        yield
    except Exception as error:  # the hub, safetensors and tokenizers share no base class
        cause = str(error).strip().split("\n")[0].rstrip(".")
        if is_out_of_memory(error):
            cause, fix = "out of memory", "close other programs, or choose a smaller --model"
        elif re.search("connect|network|offline|timed out", cause, re.IGNORECASE):
            fix = "check the network, or give --model a folder"
        raise InputError(f"cannot load {what}: {cause}; {fix}") from None


# The characters that Markdown would read as markup. It ignores an underscore inside a word.
_MARKUP = re.compile(r"[|*<\[`\\$~]|&(?=\S)|(?<![^\W_])_|_(?![^\W_])")


def table_lines(
    rows: Sequence[Sequence[str]], markdown: bool = False, labels: int = 1
) -> list[str]:
    """Format a table. The first `labels` columns are aligned left, and the others right.

    With `markdown`, the first row is the header, and any markup in a cell is escaped.
    """
    if markdown:
        rows = [[_MARKUP.sub(r"\\\g<0>", " ".join(cell.split())) for cell in row] for row in rows]
        rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    if markdown:
        return ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    lines = []
    for row in rows:
        left = map(str.ljust, row[:labels], widths)
        right = map(str.rjust, row[labels:], widths[labels:])
        lines.append("  ".join([*left, *right]).rstrip())
    return lines


def run_command(main: Callable[[], object], afterwards: str) -> None:
    """Run `main`. An error that the user can correct ends it with one line, and no traceback.

    `afterwards` tells the user what a stopped command has left behind, as in "nothing was written".
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file or pipe on Windows lacks many letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main()
    except KeyboardInterrupt:
        say(f"\nInterrupted; {afterwards}.")
        sys.exit(130)
    except InputError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error}; {afterwards}")
    except MemoryError:
        sys.exit(f"error: out of memory; {afterwards}")


def choose(flags: Flags, **defaults: object) -> None:
    """Give each flag that is still None its default, and list its name under "chosen"."""
    for name, value in defaults.items():
        if flags[name] is None and value is not None:
            flags[name] = value
            flags["chosen"] = sorted({*flags["chosen"], name})


def as_typed(flags: Flags) -> str:
    """Write flags as they would be typed, as in "--batch-size 8 --no-shard"."""
    words = []
    for name, value in flags.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list):
            separator = "," if isinstance(value[0], int) else " "
            words.append(f"--{flag} {separator.join(map(str, value))}")
        else:
            words.append(f"--{flag} {value}")
    return " ".join(words)
