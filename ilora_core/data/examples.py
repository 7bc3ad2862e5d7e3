"""Examples and tasks, which examples a step gets, and the demo's generated tasks.

Each choice is a pure function of its seed, so every process makes the same one, and a resumed run
needs no random state.
"""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Protocol, TypeVar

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
    sentences: tuple[str, ...] = ()  # those of prose that start in a window, each of them whole
    ends_text: bool = False  # the last window of its document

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
    trained_sample: list[Example] = field(default_factory=list)  # likewise
    retired: list[Example] = field(default_factory=list)  # rows that a later task has taken over
    # The whole test and eval splits, for scoring more or other rows after the run.
    held_out: dict[str, list[Example]] = field(default_factory=dict)
    # The file or folder that it was read from, and a digest of that and of how it was read.
    source: str = field(default="", compare=False)
    source_digest: str = field(default="", compare=False)
    own_metric: Callable[[str, str], float] | None = None  # see `with_metric`
    # The task before a script changed it. A run stores this, and a resumed script changes it again.
    as_read: "Task | None" = field(default=None, repr=False, compare=False)

    @property
    def is_text(self) -> bool:
        """Whether it trains on documents, and not on prompts with answers."""
        return bool(self.train) and self.train[0].is_text


def with_metric(task: Task, metric: Callable[[str, str], float]) -> Task:
    """The task, scored by your own `metric(prediction, answer)`, which gives 0 to 100."""
    return replace(task, metric="own", own_metric=metric)


def system_prompt(examples: Sequence[Example]) -> str:
    """The commonest system prompt of these examples. It is empty if most of them have none."""
    openings = [example.turns[0] if example.turns else ("user", "") for example in examples]
    counts = Counter(text for role, text in openings if role == "system")
    return counts.most_common(1)[0][0] if counts.total() > len(examples) / 2 else ""


def latest_system_prompt(tasks: Sequence[Task]) -> str:
    """A task with no system prompt leaves that of an earlier task in force."""
    return next(filter(None, (system_prompt(task.train) for task in reversed(tasks))), "")


def draw(items: Sequence[_Item], count: int, seed: Seed) -> list[_Item]:
    """`count` of the items without repeats, or all of them if there are fewer."""
    return random.Random(repr(seed)).sample(items, min(count, len(items)))


def draw_fraction(
    items: Sequence[_Item], fraction: float | None, seed: Seed, size: int | None = None
) -> list[_Item]:
    """`size` of the items or, without that, a fraction: at least one unless the fraction is 0.

    With neither it is a tenth, but no fewer than 200, since a tenth of a small task is too little
    to keep that task by.
    """
    return draw(items, kept_count(len(items), fraction, size), seed)


def draw_balanced(
    examples: Sequence[Example], fraction: float | None, seed: Seed, size: int | None = None
) -> list[Example]:
    """As many as `draw_fraction` gives, but taking each distinct answer in turn."""
    by_answer: dict[str, list[Example]] = {}
    for example in draw(examples, len(examples), seed):
        by_answer.setdefault(example.answer.strip(), []).append(example)
    ranked = [pair for group in by_answer.values() for pair in enumerate(group)]
    ranked.sort(key=lambda pair: pair[0])
    return [example for _, example in ranked[: kept_count(len(examples), fraction, size)]]


def kept_count(count: int, fraction: float | None = None, size: int | None = None) -> int:
    if size is not None:
        return size
    if fraction is None:
        return max(round(count / 10), min(count, 200))
    return max(round(fraction * count), 1) if fraction > 0 else 0


def replay_count(batch_size: int, share: float | None) -> int:
    """How many replayed examples make up `share` of a step, beside a whole batch of new ones."""
    if not share:
        return 0
    return max(round(batch_size * share / (1 - share)), 1)


@dataclass(frozen=True)
class _Replayed(Example):
    """An old example that `batch_at` adds to the batches, and does not shuffle into an epoch.

    The mark is on the example, so a script may copy, sort or extend the list that holds it.
    """

    share: float = 0.0  # of each batch


def with_replay(train: list[Example], memory: list[Example], share: float | None) -> list[Example]:
    """The examples that `batch_at` draws from: a task's own, and those of the replay buffer.

    With no `share` both are shuffled together. With one, the buffer is that fraction of each batch.
    """
    if share is None:
        return train + memory
    return train + [_Replayed(**vars(example), share=share) for example in memory]


def _apart_from_replayed(items: Sequence[_Item]) -> tuple[Sequence[_Item], list[Any]]:
    if _Replayed not in map(type, items):
        return items, []
    new = [item for item in items if type(item) is not _Replayed]
    return new, [item for item in items if type(item) is _Replayed]


def step_count(examples: Sequence[object], batch_size: int, epochs: int) -> int:
    new, _ = _apart_from_replayed(examples)
    return epochs * math.ceil(len(new) / batch_size)


def batch_at(items: Sequence[_Item], step: int, batch_size: int, seed: Seed) -> list[_Item]:
    """A step's batch. Each epoch is a new shuffle, whose last batch may be short."""
    new, replayed = _apart_from_replayed(items)
    epoch, number = divmod(step, math.ceil(len(new) / batch_size))
    order = shuffled_range(len(new), (*seed, "epoch", epoch))
    batch = [new[i] for i in order[number * batch_size : (number + 1) * batch_size]]
    if replayed:
        count = replay_count(batch_size, replayed[0].share)
        batch += draw(replayed, count, (seed[0], "replay", *seed[1:], step))
    return batch


@lru_cache(maxsize=2)
def shuffled_range(length: int, seed: Seed) -> list[int]:
    return draw(range(length), length, seed)


def token_count(examples: Sequence[HasIds]) -> int:
    return sum(len(example.ids) for example in examples)


def answer_count(examples: Sequence[Example]) -> int:
    return sum(len(e.earlier_answers) + len(e.answer_ids) for e in examples)


# The generated stream that a script trains on when it is given no data.

_DEMO_WORDS = {
    "animal": ["dog", "cat", "horse", "lion", "sheep", "tiger", "rabbit", "wolf"],
    "color": ["red", "blue", "green", "yellow", "purple", "black", "white", "brown"],
    "fruit": ["apple", "banana", "lemon", "cherry", "grape", "peach", "pear", "mango"],
    "country": ["France", "Japan", "Brazil", "Canada", "Egypt", "India", "Spain", "Kenya"],
}
_DEMO_SIZES = {"train": 320, "test": 50, "eval": 50}


def demo_stream() -> dict[str, dict[str, list[Example]]]:
    """Three generated tasks that ask different things about the same lists of four words.

    With shared inputs only the instruction tells the tasks apart, so each overwrites the last.
    """
    category = {word: name for name, words in _DEMO_WORDS.items() for word in words}
    questions: dict[str, tuple[str, Callable[[list[str]], str]]] = {
        "last-word": ("Repeat the last word.", lambda words: words[-1]),
        "first-category": ("Name the category of the first word.", lambda w: category[w[0]]),
        "second-word": ("Repeat the second word.", lambda words: words[1]),
    }
    # No set of words comes twice, so no list is in two splits.
    sets = draw(
        list(itertools.product(*_DEMO_WORDS.values())), sum(_DEMO_SIZES.values()), ("demo",)
    )
    lists = (draw(words, len(words), ("demo", n)) for n, words in enumerate(sets))
    splits = {split: list(itertools.islice(lists, size)) for split, size in _DEMO_SIZES.items()}
    return {
        name: {
            split: [
                Example(f"{question}\nWords: {' '.join(words)}\nAnswer:", answer(words), task=name)
                for words in word_lists
            ]
            for split, word_lists in splits.items()
        }
        for name, (question, answer) in questions.items()
    }
