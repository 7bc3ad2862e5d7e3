"""Keeping the examples that are scored apart from those that are trained on.

A chat is trained on its earlier answers too. So one chat may hold the prompt of another row, as
when a conversation is saved with one row for each turn.
"""

import hashlib
from collections.abc import Iterable, Sequence

from ilora_core.cli import InputError, say
from ilora_core.data.examples import Example, draw_fraction
from ilora_core.data.turns import plain_prompt, turn

Examples = list[Example]


def prompts_in(example: Example) -> list[str]:
    """Every prompt whose answer an example holds: those of its earlier turns, and its own."""
    if example.is_text:  # it has no prompt, and is known by its text
        return [example.answer]
    turns = [turn(role, text) for role, text in example.turns]
    answers = [n for n, message in enumerate(turns) if n and message["role"] == "assistant"]
    return [*(plain_prompt(turns[:n]) for n in answers), example.prompt]


def untrained(scored: Sequence[Example], train: Iterable[Example]) -> Examples:
    """The scored examples whose prompt is answered nowhere in `train`."""
    keys = [example.answer if example.is_text else example.prompt for example in scored]
    unseen = set(keys)
    for example in train:
        unseen.difference_update(prompts_in(example))
    return [example for example, key in zip(scored, keys, strict=True) if key in unseen]


def without_scored(train: Examples, scored: Sequence[Example]) -> Examples:
    """The training examples that answer no scored prompt."""
    prompts = {example.prompt for example in scored}
    return [example for example in train if prompts.isdisjoint(prompts_in(example))]


def hold_out(rows: Examples, split: str, seed: int, by_content: bool) -> tuple[Examples, Examples]:
    """The rows to train on, and about a tenth that is held out as `split`."""
    name = rows[0].task
    held = _held_by_content(rows, (seed, split)) if by_content else held_by_position(rows, seed)
    train = [example for example in rows if example.prompt not in held]
    if not train or not held:
        fix = f"add more, or put it in a folder as train, beside a {split} file"
        raise InputError(f"{name}: too few prompts to hold any out; {fix}")
    count = len({example.prompt for example in rows})
    say(f"{name}: no {split} file, so {len(held)} of its {count} prompts are held out")
    return train, [example for example in rows if example.prompt in held]


def _held_by_content(rows: Examples, seed: tuple[int, str]) -> set[str]:
    """The prompts of a tenth of the conversations. The order of the rows plays no part."""
    conversation = {}  # for each prompt, the longest one that goes on from it
    for example in sorted(rows, key=lambda example: (len(example.prompt), example.prompt)):
        for prompt in prompts_in(example):
            conversation[_digest(prompt, seed)] = _digest(example.prompt, seed)
    own = [conversation[_digest(example.prompt, seed)] for example in rows]
    distinct = sorted(set(own))
    lowest = set(distinct[: max(round(len(distinct) / 10), 1)])
    held = [example for example, key in zip(rows, own, strict=True) if key in lowest]
    others = (example for example, key in zip(rows, own, strict=True) if key not in lowest)
    return {example.prompt for example in untrained(held, others)}  # chats may open alike


def _digest(prompt: str, seed: tuple[int, str]) -> bytes:
    return hashlib.sha256(f"{seed}{prompt}".encode()).digest()


def held_by_position(rows: Examples, seed: int) -> set[str]:
    """A tenth of the distinct prompts, by their place in the file, as older runs have it."""
    prompts = list(dict.fromkeys(example.prompt for example in rows))
    return set(draw_fraction(prompts, 0.1, (seed, rows[0].task, "hold-out")))
