"""A question's options: where a row keeps them, their lines, and answers that give their number."""

import itertools
import re
import string
from typing import NamedTuple

from ilora_core.cli import InputError

Options = list[tuple[str, str]]  # each one's label and text; a blank one keeps its place
_COLUMN_PREFIXES = ("option_", "option", "choice_", "choice", "answer_", "ending", "op", "")
_MORE_COLUMN_PREFIXES = ("answer", "ending_", "sol")


def option_columns(names: tuple[str, ...], is_older: bool) -> tuple[str, ...]:
    """Columns such as A, B, C, D, or option_a, opa, choice1 or ending0 and those that follow."""
    for prefix in _COLUMN_PREFIXES if is_older else _COLUMN_PREFIXES + _MORE_COLUMN_PREFIXES:
        for labels in (string.ascii_lowercase, string.digits, string.digits[1:]):
            columns = tuple(itertools.takewhile(names.__contains__, (prefix + x for x in labels)))
            if len(columns) > 1 and not columns[0].isdigit():
                return columns
    return ()


def options_of(value: object) -> Options:
    """The options in a list or an object, or none if the value is no set of options."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = {key: [item.get(key) for item in value] for key in ("label", "text")}
    if isinstance(value, dict) and all(isinstance(value.get(k), list) for k in ("label", "text")):
        labels, texts = value["label"], value["text"]
    elif isinstance(value, dict):
        labels, texts = [name.upper() for name in value], list(value.values())
    elif isinstance(value, list):
        labels, texts = [], value
    else:
        return []
    if not all(isinstance(text, str | int | float | None) for text in texts):
        return []
    if len(labels) != len(texts) or None in labels:
        labels = [string.ascii_uppercase[n] if n < 26 else n + 1 for n in range(len(texts))]
    pairs = zip(labels, texts, strict=True)
    options = [(str(label), "" if text is None else str(text)) for label, text in pairs]
    while options and not options[-1][1]:
        options.pop()
    return options


def option_lines(options: Options) -> list[str]:
    """A line such as "A. text" for each option."""
    options = [(label, text) for label, text in options if text]
    if all(re.match(rf"\s*\(?{re.escape(x)}[).:]", text, re.I) for x, text in options):
        return [text for _, text in options]  # they bring their own letters
    return [f"{label}. {text}" for label, text in options]


class Numbered(NamedTuple):
    """An answer that is a whole number, beside a set of options."""

    place: str
    number: int
    labels: tuple[str, ...]
    is_written: bool  # whether it is also the text of an option, or its label
    first_column: int | None  # the number in the name of the first column, as in option1

    def label(self, first: int) -> str:
        if self.number - first not in range(len(self.labels)):
            cause = f"the answer {self.number} is none of {len(self.labels)} options, from {first}"
            fix = "correct it, or write every answer as its option's letter"
            raise InputError(f"{self.place}: {cause}; {fix}")
        return self.labels[self.number - first]


def numbered(
    answer: str, options: Options, columns: tuple[str, ...], place: str
) -> Numbered | None:
    answer = answer.strip()
    if columns and answer.lower() in columns and answer[-1].isdigit():  # COPA's class names
        labels = tuple(label for label, _ in options)
        return Numbered(place, columns.index(answer.lower()), labels, False, 0)
    if not re.fullmatch(r"-?\d{1,9}(\.0)?", answer):
        return None
    is_written = any(answer in (label, text.strip()) for label, text in options)
    first_column = int(columns[0][-1]) if columns and columns[0][-1].isdigit() else None
    labels = tuple(label for label, _ in options)
    return Numbered(place, int(float(answer)), labels, is_written, first_column)


def first_number(answers: list[Numbered], known: int | None) -> int | None:
    """Whether a file counts options from 0 or from 1, or None if its answers are their texts.

    `known` is what an earlier file of the task has shown.
    """
    if known is not None:
        return known
    if all(answer.is_written for answer in answers):
        return None
    if any(answer.number == 0 for answer in answers):
        return 0
    if any(answer.number >= len(answer.labels) for answer in answers):
        return 1
    if answers[0].first_column is not None:
        return answers[0].first_column
    cause = "no answer is the first or the last number, so options may count from 0 or from 1"
    raise InputError(f"{answers[0].place}: {cause}; write each answer as its option's letter")
