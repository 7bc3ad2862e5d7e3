"""The generated stream that a script trains on when it is given no data."""

import itertools
from collections.abc import Callable

from ilora_core.data.examples import Example, draw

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
