"""Examples and tasks, and which examples a step gets.

Each choice is a pure function of its seed, so every process makes the same one, and a resumed run
needs no random state.
"""

import math
import random
from collections import Counter
from collections.abc import Sequence, Sized
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol, TypeVar

_Item = TypeVar("_Item")
Seed = tuple[int | str, ...]  # names one random choice, such as (args.seed, task, step)


class HasIds(Protocol):
    @property
    def ids(self) -> Sequence[int]: ...


@dataclass(frozen=True)
class Example:
    prompt: str
    answer: str
    source: str = ""  # the text that SARI compares with, where that is not the prompt
    task: str = ""
    turns: tuple[tuple[str, str], ...] = ()  # a chat's roles and texts, which `prompt` spells out
    prompt_ids: tuple[int, ...] = ()
    answer_ids: tuple[int, ...] = ()  # ends with the end token, unless the answer was cut
    # A chat's earlier assistant tokens that carry loss too, as negative indices into `prompt_ids`.
    earlier_answers: tuple[int, ...] = ()
    references: tuple[str, ...] = ()  # all the right answers, where there are several
    answer_limit: int | None = None  # of tokens to decode, where that is below the run's limit
    chat: str = ""  # the whole chat as JSON, where it has more than `turns` can hold, such as tools
    is_text: bool = False  # a window of a document: `prompt` is its title, and all tokens have loss

    @property
    def ids(self) -> tuple[int, ...]:
        return self.prompt_ids + self.answer_ids

    @property
    def answers(self) -> tuple[str, ...]:
        return self.references or (self.answer,)

    @property
    def trained(self) -> list[int]:
        """The positions in `ids` of the tokens that carry loss."""
        offsets = [*self.earlier_answers, *range(len(self.answer_ids))]
        return [len(self.prompt_ids) + offset for offset in offsets]


@dataclass(frozen=True)
class Task:
    name: str
    metric: str
    train: list[Example]
    test: list[Example]  # the split that --split names
    digests: dict[str, str]  # of each file's examples, by "<task>/<split>"
    epochs: int = 1
    validation: list[Example] = field(default_factory=list)  # for --eval-every; never test data
    split: str = "test"  # or "eval"; or "train", if the scored rows are trained on too
    general_questions: list[Example] = field(default_factory=list)  # for a run's verdict


def system_prompt(examples: Sequence[Example]) -> str:
    """The commonest system prompt of these examples. It is empty if most of them have none."""
    openings = [example.turns[0] if example.turns else ("user", "") for example in examples]
    counts = Counter(text for role, text in openings if role == "system")
    return counts.most_common(1)[0][0] if counts.total() > len(examples) / 2 else ""


def draw(items: Sequence[_Item], count: int, seed: Seed) -> list[_Item]:
    """`count` of the items without repeats, or all of them if there are fewer."""
    return random.Random(repr(seed)).sample(items, min(count, len(items)))


def draw_fraction(items: Sequence[_Item], fraction: float | None, seed: Seed) -> list[_Item]:
    """That fraction of the items, and at least one unless the fraction is 0.

    With no fraction it is a tenth, but no fewer than 200, since a tenth of a small task is too
    little to keep that task by.
    """
    return draw(items, _share(len(items), fraction), seed)


def draw_balanced(examples: Sequence[Example], fraction: float | None, seed: Seed) -> list[Example]:
    """As many as `draw_fraction` gives, but taking each distinct answer in turn."""
    by_answer: dict[str, list[Example]] = {}
    for example in draw(examples, len(examples), seed):
        by_answer.setdefault(example.answer.strip(), []).append(example)
    ranked = [pair for group in by_answer.values() for pair in enumerate(group)]
    ranked.sort(key=lambda pair: pair[0])
    return [example for _, example in ranked[: _share(len(examples), fraction)]]


def _share(count: int, fraction: float | None) -> int:
    if fraction is None:
        return max(round(count / 10), min(count, 200))
    return max(round(fraction * count), 1) if fraction > 0 else 0


def replay_count(batch_size: int, share: float | None) -> int:
    """How many replayed examples make up `share` of a step, beside a whole batch of new ones."""
    if not share:
        return 0
    return max(round(batch_size * share / (1 - share)), 1)


class _Replaying(list[_Item]):
    """A task's examples. `batch_at` adds old ones to each batch, until they are `share` of it."""

    memory: Sequence[_Item]
    share: float


def with_replay(train: list[Example], memory: list[Example], share: float | None) -> list[Example]:
    """The examples that `batch_at` draws from: a task's own, and those of the replay buffer.

    With no `share` both are shuffled together. With one, the buffer is that fraction of each batch.
    """
    if share is None:
        return train + memory
    pool = _Replaying(train)
    pool.memory, pool.share = memory, share
    return pool


def step_count(examples: Sized, batch_size: int, epochs: int) -> int:
    return epochs * math.ceil(len(examples) / batch_size)


def batch_at(items: Sequence[_Item], step: int, batch_size: int, seed: Seed) -> list[_Item]:
    """A step's batch. Each epoch is a new shuffle, whose last batch may be short."""
    epoch, number = divmod(step, math.ceil(len(items) / batch_size))
    order = shuffled_range(len(items), (*seed, "epoch", epoch))
    batch = [items[i] for i in order[number * batch_size : (number + 1) * batch_size]]
    if isinstance(items, _Replaying):
        count = replay_count(batch_size, items.share)
        batch += draw(items.memory, count, (seed[0], "replay", *seed[1:], step))
    return batch


@lru_cache(maxsize=2)
def shuffled_range(length: int, seed: Seed) -> list[int]:
    return draw(range(length), length, seed)


def token_count(examples: Sequence[HasIds]) -> int:
    return sum(len(example.ids) for example in examples)


def answer_count(examples: Sequence[Example]) -> int:
    return sum(len(e.earlier_answers) + len(e.answer_ids) for e in examples)
