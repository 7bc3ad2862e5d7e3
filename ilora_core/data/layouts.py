"""The names that data sets use: which fields make a prompt, and which holds the answer."""

import itertools
import shlex
from collections.abc import Sequence, Set
from typing import NamedTuple

from ilora_core.cli import InputError
from ilora_core.data.spreadsheets import field_name
from ilora_core.data.tables import EmptyField, Row
from ilora_core.data.turns import is_turns, parsed

# The rules by which files become rows and splits. A stored run goes on with the number that it has.
READER = 3
# Names that a prompt goes by. The fields of one entry are joined, in that order.
PROMPT_FIELDS = [
    ("prompt",), ("messages",), ("instruction",), ("instruction", "input"),
    ("instruction", "context"), ("question",), ("context", "question"), ("text",), ("input",),
    ("passage", "question"), ("instruction", "context", "input"),
]  # fmt: skip
# Published layouts whose prompt has other names, or a second text. The first that fits is taken.
_KNOWN_LAYOUTS = [
    ("question", "sentence"),  # QNLI
    ("word", "sentence1", "sentence2"),  # WiC
    ("sentence1", "sentence2"),  # MRPC, RTE, STS-B and PAWS
    ("question1", "question2"),  # QQP
    ("premise", "hypothesis"),  # MNLI, SNLI and CB
    ("premise", "question"),  # COPA
    ("article", "question"),  # RACE
    ("story", "question"),
    ("evidence", "claim"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
    ("title", "text"),
    ("title", "content"),  # DBpedia, and Amazon's reviews
    ("ctx",),  # HellaSwag
    ("goal",),  # PIQA
    ("question_stem",),  # OpenBookQA
]
ANSWER_FIELDS = ["answer", "output", "completion", "response", "target", "label"]
# Names that count only in a row that has none of those above.
_OTHER_PROMPTS = ("query", "problem", "inputs", "sentence", "source")
_OTHER_ANSWERS = ("chosen", "answers", "answerkey", "outputs", "targets", "references", "solution")
_LAST_ANSWERS = ("answer_index", "answer_idx", "correct_answer", "gold", "cop", "labels")
CHAT_FIELDS = ("messages", "conversations", "conversation")
SYSTEM_FIELDS = ("system", "system_prompt")
TOOL_FIELDS = ("tools", "functions")
OPTION_FIELDS = ("options", "choices")
MARK_FIELDS = ("label", "kto_tag")  # false there marks a bad answer
_PROMPT_PARTS = set(itertools.chain(*PROMPT_FIELDS))
ANY_PROMPT = {*_PROMPT_PARTS, *_OTHER_PROMPTS, *CHAT_FIELDS}
_USUAL_ANSWERS = {*ANSWER_FIELDS, *_OTHER_ANSWERS}
ANY_ANSWER = {*_USUAL_ANSWERS, *_LAST_ANSWERS}
SUPERNI_PROMPT = "Definition: {}\n\nNow complete the following example -\nInput: {}\nOutput: "


class Fields(NamedTuple):
    """How files are read: what --prompt-field, --answer-field and --encoding ask for."""

    prompt: tuple[str, ...]  # in place of those that would be found
    added: tuple[str, ...]  # beside them, written as +NAME
    answer: str
    encoding: str | None = None
    reader: int = READER
    spellings: tuple[tuple[str, str], ...] = ()  # each of those names, and how it was typed

    @property
    def is_older(self) -> bool:
        """Whether this is a stored run, which must get the rows that an earlier release read."""
        return self.reader < 3

    @property
    def separates_splits(self) -> bool:
        return self.reader >= 3


def named_fields(
    prompt_fields: Sequence[str] | None,
    answer_field: str | None,
    encoding: str | None = None,
    reader: int = READER,
) -> Fields:
    prompt = [name.strip() for name in prompt_fields or () if not name.startswith("+")]
    added = [name[1:].strip() for name in prompt_fields or () if name.startswith("+")]
    answer = (answer_field or "").strip()
    typed = sorted({*prompt, *added, answer})
    folded = [field_name(name) for name in typed]
    # Two flags that differ in case alone mean two columns, so those keep their case.
    names = {
        name: name if folded.count(field_name(name)) > 1 else field_name(name) for name in typed
    }
    return Fields(
        tuple(names[name] for name in prompt),
        tuple(names[name] for name in added),
        names[answer],
        encoding,
        reader,
        tuple((names[name], name) for name in typed if name),
    )


def is_header(names: Set[str], fields: Fields) -> bool:
    """Whether a table with these columns, or an object with these fields, can be an example."""
    if fields.prompt:
        has_prompt = names >= set(map(field_name, fields.prompt))
    else:
        layouts = [] if fields.is_older else [*_KNOWN_LAYOUTS, ("chosen", "rejected")]
        has_prompt = bool(names & ANY_PROMPT) or any(names >= set(layout) for layout in layouts)
    answers = {field_name(fields.answer)} if fields.answer else {*ANY_ANSWER, *CHAT_FIELDS}
    return has_prompt and bool(names & answers)


def prompt_fields(row: Row, place: str, fields: Fields) -> Sequence[str]:
    """The fields that hold the prompt itself, without any system prompt, history or options."""
    has_answer = has_answer_field(row, fields.answer)
    is_text = isinstance(row.get(fields.answer), str) and fields.answer not in CHAT_FIELDS
    if is_text and not fields.is_older:  # an answer is never a part of its own prompt
        row = {name: value for name, value in row.items() if name != fields.answer}
    if "prompt" in row and "answer" in row:
        return ["prompt"]
    if "messages" in row:
        return ["messages"]
    # Beside an instruction, `text` is the same example over again.
    repeat = "text" if "instruction" in row else None
    parts = [name for name in row if name in _PROMPT_PARTS and name != repeat]
    chats = [name for name in CHAT_FIELDS if name in row and is_turns(parsed(row[name]))]
    if chats and not (parts and has_answer):
        return chats[:1]
    if "prompt" in row:
        return ["prompt"]
    for layout in [] if fields.is_older else _KNOWN_LAYOUTS:
        if row.keys() >= set(layout) >= set(parts):
            return layout
    for layout in PROMPT_FIELDS:
        if set(layout) == set(parts):
            return layout
    others = [name for name in _OTHER_PROMPTS if name in row]
    if others and parts in ([], ["context"], ["passage"]):
        return [*parts, others[0]]
    if parts:
        cause = f"it is unclear how {', '.join(parts)} make a prompt"
        raise InputError(f"{place}: {cause}; pass --prompt-field {shlex.join(parts)}")
    raise EmptyField(f"{place}: no 'prompt' ({_found(row)}); name its fields with --prompt-field")


def answer_field(row: Row, place: str) -> str:
    names = [name for name in ANSWER_FIELDS if name in row]
    # WSC's `target` is an object that names the words in question, and its `label` is the answer.
    has_two = len(names) > 1 and not (names[0] == "target" and isinstance(row["target"], dict))
    if "label" in names and has_two and truth(row["label"]) is not None:
        names.remove("label")  # it marks the answer as good or bad
    names = names or [name for name in (*_OTHER_ANSWERS, *_LAST_ANSWERS) if name in row][:1]
    if not names:
        raise EmptyField(f"{place}: no 'answer' ({_found(row)}); name it with --answer-field")
    if len(names) > 1 and names[0] != "answer":
        cause = f"{' or '.join(names)} could be the answer"
        raise InputError(f"{place}: {cause}; choose, as in --answer-field {names[0]}")
    if row[names[0]] is None and len(names) > 1:
        fix = f"fill it in, or pass --answer-field {names[1]}"
        raise EmptyField(f"{place}: {names[0]!r} is null; {fix}")
    return names[0]


def has_answer_field(row: Row, named: str) -> bool:
    if named:
        return named in row
    return not _USUAL_ANSWERS.isdisjoint(row)


def _found(row: Row) -> str:
    return f"found: {', '.join(row)[:200] or 'nothing'}"


def truth(value: object) -> bool | None:
    """True or false as JSON or a table's cell has them, and None for anything else."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.strip().lower())
    return value if isinstance(value, bool) else None
