"""Rows to examples. Whatever its layout, a row becomes a list of turns that ends in the answer."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ilora_core.cli import InputError, say
from ilora_core.data import layouts
from ilora_core.data.examples import Example
from ilora_core.data.layouts import Fields
from ilora_core.data.parts import Parts
from ilora_core.data.tables import Row, text_field
from ilora_core.data.turns import (
    Chat,
    Message,
    example_of,
    has_text,
    is_turns,
    parsed,
    read_turns,
    turn,
)

_BAD_ANSWER = "are marked as bad answers, and left out"


@dataclass
class Remarks:
    """What reading passed over, gathered so that it is said once. The dicts are ordered sets."""

    unused: dict[str, None] = field(default_factory=dict)
    unused_in_turns: dict[str, None] = field(default_factory=dict)
    rows: Counter[str] = field(default_factory=Counter)  # counts, by what is said of them
    added: set[str] = field(default_factory=set)  # the +NAME fields that some row has

    def lines(self, fields: Fields) -> list[str]:
        lines = [f"{count} rows {what}" for what, count in self.rows.items() if count]
        if self.unused:
            names = [*fields.prompt, *(f"+{name}" for name in (*fields.added, *self.unused))]
            fix = f"to put them in the prompt, pass --prompt-field {shlex.join(names)}"
            lines.append(f"fields not used: {', '.join(self.unused)}; {fix}")
        if self.unused_in_turns:
            names = list(self.unused_in_turns)
            lines.append(f"fields of turns not used: {', '.join(names)}; move them into 'content'")
        return lines


def read_examples(
    path: Path, task: str = "", prompt_fields: Sequence[str] = (), answer_field: str = ""
) -> list[Example]:
    """A file's examples. Fields that are not named are found by the usual names."""
    fields, remarks = layouts.named_fields(prompt_fields, answer_field), Remarks()
    examples = read_file(path, task, fields, remarks)
    for line in remarks.lines(fields):
        say(f"{path}: {line}")
    return examples


def read_file(path: Path, task: str, fields: Fields, remarks: Remarks) -> list[Example]:
    examples: list[Example] = []
    bad, answer_fields = set(), set()
    for place, row in layouts.find_rows(path, fields, remarks.unused):
        found = _chat(row, place, fields, remarks)
        if found is None:
            remarks.rows["have a list of answers with no text in it, and are left out"] += 1
            continue
        chat, references, used = found
        source = text_field(row, "source", place) if isinstance(row.get("source"), str) else ""
        example = example_of(chat, source, task, references)
        for name, text in ((used[0], example.prompt), (used[-1], example.answer)):
            if not text.strip():
                raise InputError(f"{place}: {name!r} is empty; fill it in or remove the row")
        if example.chat or len(used) > 3:  # some of its text has not been through text_field
            text_field({used[0]: example.prompt + example.answer}, used[0], place)
        if _note_other_fields(row, used, remarks) or chat.messages[-1].get("weight") == 0:
            bad.add(len(examples))
        answer_fields.add(used[-1])
        examples.append(example)
    # Beside an `answer` with two values, true and false only name its two classes again.
    if bad and answer_fields == {"answer"} and len({e.answer for e in examples}) <= 2:
        bad = set()
    remarks.rows[_BAD_ANSWER] += len(bad)
    if len(examples) == len(bad):
        cause = "only rows that are marked as bad answers" if bad else "no examples"
        raise InputError(f"{path} has {cause}; add rows with a prompt and an answer")
    return [example for n, example in enumerate(examples) if n not in bad]


def _note_other_fields(row: Row, used: list[str], remarks: Remarks) -> bool:
    """Note the row's unused text fields, and return whether one marks its answer as bad."""
    is_bad = False
    for name, value in row.items():
        if name in used or not name:
            continue
        if name in layouts.MARK_FIELDS and layouts.truth(value) is not None:
            is_bad |= not layouts.truth(value)
        elif name not in remarks.unused and has_text(value):
            remarks.unused[name] = None
    return is_bad


def _chat(
    row: Row, place: str, fields: Fields, remarks: Remarks
) -> tuple[Chat, tuple[str, ...], list[str]] | None:
    """A row's turns, its references if it has several, and the fields read, the answer's last."""
    has_answer = layouts.has_answer_field(row, fields.answer)
    main = fields.prompt or layouts.prompt_fields(row, place, has_answer)
    parts, is_chat = Parts(), False
    for name in main:
        value = row.get(name)
        if name in layouts.CHAT_FIELDS and not has_answer:
            value = parsed(value)
        if is_turns(value):
            parts.turns += read_turns(value, place, remarks.unused_in_turns)
            parts.used.append(name)
            is_chat = True
        elif len(main) > 1 and name in row and value is None:  # as an instruction's input often is
            parts.used.append(name)
        elif len(main) > 1 and isinstance(value, list | dict):
            parts.add(row, name, place)
        else:
            parts.texts.append(text_field(row, name, place))
            parts.used.append(name)
    if not is_chat and not "".join(parts.texts).strip():
        raise InputError(f"{place}: {main[0]!r} is empty; fill it in or remove the row")

    answer = _pop_answer(parts.turns, has_answer, remarks) if is_chat else []
    references: tuple[str, ...] = ()
    holder = main[0]
    if not answer:
        holder = fields.answer or layouts.answer_field(row, place)
        answer, references = _answer(row, holder, place, remarks)
    if not answer:
        return None
    parts.used.append(holder)
    if len(row) > len(main) + (holder not in main):
        parts.add_others(row, place, fields, is_chat, answer[-1]["content"])
        remarks.added |= row.keys() & fields.added
    return Chat(parts.prompt_turns() + answer, parts.tools), references, [*parts.used, holder]


def _pop_answer(turns: list[Message], has_answer: bool, remarks: Remarks) -> list[Message]:
    """Take a chat's last assistant turn out of it, unless another field answers the chat."""
    if has_answer and turns[-1]["role"] != "assistant":
        return []
    answers = [n for n, message in enumerate(turns) if message["role"] == "assistant"]
    answers = [n for n in answers if turns[n].get("weight") != 0] or answers
    if not answers:
        return []
    answer, *rest = turns[answers[-1] :]
    del turns[answers[-1] :]
    if rest:
        remarks.rows["go on after their last answer, and are cut there"] += 1
    return [answer]


def _answer(
    row: Row, name: str, place: str, remarks: Remarks
) -> tuple[list[Message], tuple[str, ...]]:
    """The turns that a field adds to the chat, and its references if it has several."""
    value = row.get(name)
    if isinstance(value, dict):  # one turn, or SQuAD's spans
        value = [value] if is_turns([value]) else value.get("text")
    if is_turns(value):
        turns = read_turns(value, place, remarks.unused_in_turns)
        turns[-1]["role"] = "assistant"
        if name == "chosen":  # which may repeat the chat so far
            turns = turns[-1:]
        return turns, ()
    if not isinstance(value, list):
        return [turn("assistant", text_field(row, name, place))], ()
    texts = [text_field({name: item}, name, place) for item in value]
    references = tuple(dict.fromkeys(filter(str.strip, texts)))
    if not references:
        return [], ()
    if len(references) == 1:
        return [turn("assistant", references[0])], ()
    remarks.rows["have several references: one is trained on, and the best one scores"] += 1
    return [turn("assistant", references[0])], references
