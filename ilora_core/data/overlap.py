"""Rows that ask the same thing: keeping the scored ones from training, and later answers winning.

Case, spacing, closing punctuation and a date in the system prompt make no new prompt. A chat is
trained on its earlier answers too, so one chat may hold the prompt of another row.
"""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ilora_core.cli import InputError, say
from ilora_core.data.examples import Example, Task
from ilora_core.data.turns import chat_of, example_of

Examples = list[Example]
MOST_HELD_OUT = 300  # rows; more would make the score little surer, and take long

MONTHS = "january february march april may june july august september october november december"
_MONTH = "(?:" + "|".join(f"{name[:3]}(?:{name[3:]})?" for name in MONTHS.split()) + r"|sept)\b\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th|\.)?"
_DATE = "|".join(
    [
        r"\d{1,4}[-/.年]\d{1,2}[-/.月]\d{1,4}日?",
        r"t?\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)? ?(?:[ap]\.?m\.?)? ?(?:z\b|utc|gmt)?(?:[-+][\d:]+)?",
        rf"\b{_DAY} (?:de )?[^\W\d]+\.? (?:de )?\d{{4}}\b",  # 2 March 2026, in any language
        rf"\b(?:(?:the )?{_DAY} (?:of )?{_MONTH}|{_MONTH} {_DAY}\b)(?:,? \d{{4}}\b)?",
        rf"\b{_MONTH} \d{{4}}\b|\b(?:mon|tues|wednes|thurs|fri|satur|sun)day\b",
    ]
)
_DATE_LABEL = r"(?:today is|it is|(?:the )?(?:today's |today |current )?(?:date|time)(?: is|:))"
_DATE_STAMP = re.compile(rf"(?:\b{_DATE_LABEL} )?(?:{_DATE})[ ,.]*")
_CLOSING = re.compile(r"(?<=\S)[ \t]*[.?!。…]+[ \t]*$", re.MULTILINE)
_SPACE_BY_SIGN = re.compile(r" (?=\W)|(?<=\W) ")
_NUMBER = re.compile(r"\d+(?:[.,:]\d+)*")


def _plain(text: str) -> str:
    """A text without the differences that change nothing of what it says."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("’", "'")
    return _SPACE_BY_SIGN.sub("", " ".join(_CLOSING.sub("", text).split()))


def exchanges(example: Example) -> list[tuple[bytes, str]]:
    """Each prompt that an example answers, as a key, with its answer. Its own prompt comes last."""
    if example.is_text:  # it has no prompt, and is known by its text
        return [(example.answer.encode(), example.answer)]
    so_far, found = hashlib.sha256(), []
    for role, text in example.turns or [("user", example.prompt)]:
        if role == "assistant":
            found.append((so_far.digest(), text))
        if role == "system":
            text = _DATE_STAMP.sub("", " ".join(text.lower().split()))
        if text:
            so_far.update(f"{role}\0{_plain(text)}\0".encode())
    return [*found, (so_far.digest(), example.answer)]


def key_of(example: Example) -> bytes:
    """The same for all examples that have the same prompt."""
    return exchanges(example)[-1][0]


def _answered(examples: Iterable[Example]) -> set[bytes]:
    return {key for example in examples for key, _ in exchanges(example)}


def _pairs(example: Example) -> list[tuple[bytes, str]]:
    return [(key, _plain(answer)) for key, answer in exchanges(example)]


# Within a task


def untrained(scored: Sequence[Example], train: Iterable[Example]) -> Examples:
    """The scored examples whose prompt is answered nowhere in `train`."""
    trained = _answered(train) if scored else set()
    return [example for example in scored if key_of(example) not in trained]


def without_scored(train: Examples, scored: Sequence[Example]) -> Examples:
    """The training examples that answer no scored prompt."""
    keys = set(map(key_of, scored))
    return [example for example in train if keys.isdisjoint(_answered([example]))]


def hold_out(rows: Examples, split: str, seed: int) -> tuple[Examples, Examples]:
    """The rows to train on, and those that are held out as `split`: a tenth of the conversations.

    They are chosen by a hash of their content, so the order of the rows plays no part.
    """
    rank: dict[
        bytes, bytes
    ] = {}  # for each prompt, the hash of the longest one that goes on from it
    for example in sorted(rows, key=lambda e: (len(e.turns), len(e.prompt), e.prompt)):
        digest = hashlib.sha256(f"{seed, split}{example.prompt}".encode()).digest()
        rank |= dict.fromkeys(_answered([example]), digest)
    own = [rank[key_of(example)] for example in rows]
    distinct = sorted(set(own))
    highest = distinct[max(round(len(distinct) / 10), 1) - 1]
    highest = min(highest, sorted(own)[:MOST_HELD_OUT][-1])
    lowest = [example for example, digest in zip(rows, own, strict=True) if digest <= highest]
    others = [example for example, digest in zip(rows, own, strict=True) if digest > highest]
    held = set(untrained(lowest, others))  # chats may open alike
    return [e for e in rows if e not in held], [e for e in rows if e in held]


def require_held_out(name: str, train: Examples, held: Examples, split: str) -> None:
    if not train or not held:
        fix = f"add more, or put it in a folder as train, beside a {split} file"
        raise InputError(f"{name}: too few prompts to hold any out; {fix}")
    say(f"{name}: no {split} file, so {len(held)} of its {len(train + held)} rows are held out")


def has_own_answer(held: Examples, train: Examples) -> bool:
    """Whether a held-out row has an answer that no trained row would teach."""
    return not {_plain(e.answer) for e in held} <= {_plain(e.answer) for e in train}


# Between tasks


def without_repeats(rows: Examples, earlier: Sequence[Task]) -> Examples:
    """The rows that are new, or have a new answer."""
    parts = [part for task in earlier for part in (task.train, task.test, *task.held_out.values())]
    known = {_pairs(example)[-1] for part in parts for example in part}
    return [example for example in rows if _pairs(example)[-1] not in known]


def trained_in(earlier: Sequence[Task], rows: Examples, any_answer: bool = False) -> Examples:
    """The rows whose prompt an earlier task trains on: with the same answer, or with any."""
    trained = {pair for task in earlier for e in task.train for pair in _pairs(e)}
    if any_answer:
        keys = {key for key, _ in trained}
        return [example for example in rows if key_of(example) in keys]
    return [example for example in rows if _pairs(example)[-1] in trained]


def giving_away(rows: Examples, tasks: Sequence[Task]) -> Examples:
    """The rows that hold an unseen row of these tasks, with its answer."""
    scored = {_pairs(e)[-1] for task in tasks if task.split != "train" for e in task.test}
    return [example for example in rows if scored and not scored.isdisjoint(_pairs(example))]


def no_longer_scored(old: Task, trained: Examples) -> Task:
    """An earlier task, less its unseen rows that a later task must train on."""
    pairs = {pair for example in trained for pair in _pairs(example)}
    gone = [e for e in old.test if old.split != "train" and _pairs(e)[-1] in pairs]
    if gone:
        say(f"{old.name}: {len(gone)} rows are no longer scored, as a later task trains on them")
    return replace(old, test=without(old.test, gone), retired=old.retired + gone)


def without(rows: Examples, others: Iterable[Example]) -> Examples:
    gone = set(others)
    return [example for example in rows if example not in gone]


# Corrections


def corrected(old: Task, later: Task) -> tuple[Task, int]:
    """An earlier task without the answers that a later one replaces, and how many rows had one."""
    answers: dict[bytes, set[str]] = {}
    for example in later.train + later.test:
        for key, answer in _pairs(example):
            answers.setdefault(key, set()).add(answer)
        answers[key].update(map(_plain, example.references))
    restated = _with_other_numbers(old.train + old.test, later.train)

    def is_stale(key: bytes, texts: Iterable[str]) -> bool:
        own = set(map(_plain, texts))
        return own.isdisjoint(answers[key]) if key in answers else own <= restated

    rows = dict.fromkeys(old.train + old.test + [e for r in old.held_out.values() for e in r])
    gone = [e for e in rows if not e.is_text and is_stale(key_of(e), e.answers)]
    train, changed = without(old.train, gone), 0
    for number, example in enumerate(train):
        stale = [is_stale(key, [answer]) for key, answer in exchanges(example)[:-1]]
        if any(stale):
            train[number] = _without_loss_on(example, stale)
            changed += train[number] != example
    return replace(
        old,
        train=train,
        test=without(old.test, gone),
        validation=without(old.validation, gone),
        held_out={split: without(own, gone) for split, own in old.held_out.items()},
        retired=old.retired + gone,
    ), len(gone) + changed


def _without_loss_on(example: Example, stale: Sequence[bool]) -> Example:
    """A chat that goes on from a replaced answer still teaches its other turns."""
    chat = chat_of(example)
    answers = [message for message in chat.messages[:-1] if message["role"] == "assistant"]
    for message, is_stale in zip(answers, stale, strict=True):
        if is_stale:
            message["weight"] = 0
    return example_of(chat, example.source, example.task, example.references)


def _with_other_numbers(old: Examples, later: Examples) -> set[str]:
    """The old answers that a later one repeats with other numbers, however it is asked for.

    "Roaming is 7 dollars a day" replaces "Roaming is 3 dollars a day". To be sure that both state
    one fact, each must be its file's only answer with those words. And they must name a subject,
    here "roaming", that both files ask about, and that no other row of either mentions.
    """
    before, after = _sentences_with_numbers(old), _sentences_with_numbers(later)
    shared = before.keys() & after.keys()
    everything = old + later if shared else []
    mentions = Counter(word for e in everything for word in _asked([e]) | {*_words(e.answer)})
    replaced = set()
    for words in sorted(shared):
        rows = before[words] + after[words]
        was, now = ({_plain(e.answer) for e in own[words]} for own in (before, after))
        if len(was) > 1 or len(now) > 1 or was == now or len(rows) == len(everything):
            continue
        subjects = set(words) & _asked(before[words]) & _asked(after[words])
        has_subject = any(len(word) > 3 and mentions[word] == len(rows) for word in subjects)
        # "Shop 1 opens at 9" and "Shop 2 opens at 8" are two facts, told apart by their prompts.
        changed = set(_words(rows[0].answer)) ^ set(_words(rows[-1].answer))
        if has_subject and changed.isdisjoint(_asked(rows)):
            say(f"{rows[-1].answer!r} replaces {rows[0].answer!r}")
            replaced |= was
    return replaced


def _asked(rows: Examples) -> set[str]:
    """The words of these rows' last questions."""
    return {word for e in rows for word in _words(e.turns[-1][1] if e.turns else e.prompt)}


def _sentences_with_numbers(rows: Examples) -> dict[tuple[str, ...], Examples]:
    """The rows whose answer has a number and at least three words, by those words."""
    found: dict[tuple[str, ...], Examples] = {}
    for example in rows:
        words = tuple(_words(_NUMBER.sub(" ", example.answer)))
        if len(words) >= 3 and _NUMBER.search(example.answer) and not example.is_text:
            found.setdefault(words, []).append(example)
    return found


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
