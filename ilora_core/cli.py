"""Flags and messages: what a user types, and the one line that they get back."""

import argparse
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

Flags = dict[str, Any]  # values by the flag's name, as in {"batch_size": 8}


class InputError(Exception):
    """A fault that the user can correct. Its text names the place and the fix, in one line."""

    def __str__(self) -> str:
        return " ".join(super().__str__().splitlines())


class FlagParser(argparse.ArgumentParser):
    """An argument parser that takes no abbreviation and reports a bad flag in one line."""

    def __init__(self, description: str | None = None, **options: Any) -> None:
        options |= {"allow_abbrev": False, "formatter_class": _HelpFormatter}
        # A script's own flag replaces a shared one, so adding a shared flag breaks no script.
        options.setdefault("conflict_handler", "resolve")
        super().__init__(description=description, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see --help")

    def parse_flags(self, argv: Sequence[str] | None) -> tuple[Flags, Flags]:
        """Every flag's value, and separately those that the user typed."""
        argv = sys.argv[1:] if argv is None else argv
        flags, words = vars(self.parse_args(argv)), {word.split("=")[0] for word in argv}
        typed = [a for a in self._actions if not a.option_strings or words & {*a.option_strings}]
        return flags, {action.dest: flags[action.dest] for action in typed}


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        unstated = action.default in (None, argparse.SUPPRESS) or action.nargs == 0
        return (action.help or "") + ("" if unstated else " (default: %(default)s)")


def bounded(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """An argparse type: a finite int or float from `low` to `high`."""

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
    """Print a remark once, however many processes there are."""
    if os.environ.get("RANK", "0") == "0":
        print(message, file=sys.stderr, flush=True)


def show(*lines: str) -> None:
    """Print a result once, however many processes there are."""
    if os.environ.get("RANK", "0") == "0":
        print(*lines, sep="\n", flush=True)


_MODEL_FIX = "give a model's folder or Hugging Face name (a gated one needs `hf auth login`)"


def is_out_of_memory(error: Exception) -> bool:
    """Torch reports it as a RuntimeError, and the system as an OSError."""
    is_reported = re.search("out of memory|allocate memory", str(error))
    return isinstance(error, MemoryError) or is_reported is not None


@contextmanager
def loading(what: str, fix: str = _MODEL_FIX) -> Iterator[None]:
    """Turn whatever goes wrong while loading into one message."""
    try:
        yield
    except Exception as error:  # the hub, safetensors and tokenizers share no base class
        cause = str(error).strip().split("\n")[0].rstrip(".")
        if is_out_of_memory(error):
            cause, fix = "out of memory", "close other programs, or choose a smaller --model"
        elif re.search("connect|network|offline|timed out", cause, re.IGNORECASE):
            fix = "check the network, or give --model a folder"
        raise InputError(f"cannot load {what}: {cause}; {fix}") from None


# An underscore within a word, as in zero_shot, is no markup.
_MARKUP = re.compile(r"[|*<\[`\\$~]|&(?=\S)|(?<![^\W_])_|_(?![^\W_])")


def table_lines(
    rows: Sequence[Sequence[str]], markdown: bool = False, labels: int = 1
) -> list[str]:
    """Rows as aligned lines, with the first `labels` columns to the left and the rest to the right.

    In Markdown the first row is the header, and no cell's text is taken for markup.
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
    """Run `main`, and end in one message where a user can do something about it.

    `afterwards` says where a stopped command leaves them, as in "--out is as it was".
    """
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
    """Give each of these flags its default unless it has a value, and note which ones that was."""
    for name, value in defaults.items():
        if flags[name] is None and value is not None:
            flags[name] = value
            flags["chosen"] = sorted({*flags["chosen"], name})


def as_typed(flags: Flags) -> str:
    """Flags as a command line has them."""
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
