"""A stream for a CPU: O-LoRA's four tasks, cut down to a title and a one-word answer.

An example has about a dozen tokens, so a CPU can afford every method on several seeds. No prompt
lists its options, so the labels are held by the weights alone, and can be forgotten.
"""

import re
from pathlib import Path

from ilora_core.cli import InputError
from ilora_core.data.examples import Example, draw_fraction
from ilora_core.data.splits import split_files
from ilora_core.data.tables import read_rows
from ilora_core.datasets.streams import Splits

MAX_WORDS, EVAL_SHARE = 12, 0.2
CUES = {"dbpedia": "Type", "amazon": "Rating", "yahoo": "Topic", "agnews": "Section"}
# A label becomes its first word in lower case, unless that would be unclear.
WORDS = {
    "educational institution": "school",
    "office holder": "politician",
    "mean of transportation": "vehicle",
    "natural place": "nature",
    "written work": "book",
    "very negative": "terrible",
    "negative": "bad",
    "neutral": "okay",
    "positive": "good",
    "very positive": "great",
}


def build(olora: Path, seed: int) -> dict[str, Splits]:
    stream = {}
    for name in CUES:
        train, test = (_read_split(olora / name, split) for split in ("train", "test"))
        # Titles such as "Great" repeat. Each stays in one split, and test has the first claim.
        tested = {example.prompt for example in test}
        prompts = list(dict.fromkeys(e.prompt for e in train if e.prompt not in tested))
        if len(prompts) < 2:
            raise InputError(f"{olora / name}: train has too few titles of its own; add rows")
        held = set(draw_fraction(prompts, EVAL_SHARE, (seed, name, "eval")))
        stream[name] = splits = {
            "train": [e for e in train if e.prompt not in tested and e.prompt not in held],
            "test": test,
            "eval": [example for example in train if example.prompt in held],
        }
        print(f"{name}:", ", ".join(f"{len(rows)} {split}" for split, rows in splits.items()))
    return stream


def _read_split(folder: Path, split: str) -> list[Example]:
    fix = "give --olora the folder that `data_prep.py olora` writes"
    files = split_files(folder, split) if folder.is_dir() else []
    if not files:
        raise InputError(f"{folder} has no {split} file; {fix}")
    examples = []
    for path in files:
        for place, row in read_rows(path, ["prompt", "answer"]):
            prompt = row["prompt"].rstrip().removesuffix("Answer:")
            text = re.search(r"\nOption:.*\n\s*(?:Title:|Question:)?\s*(\S.*)", prompt)
            label = " ".join(row["answer"].lower().split())
            if not text or not label:
                raise InputError(f"{place}: no text below an 'Option:' line, or no answer; {fix}")
            title = " ".join(text[1].split()[:MAX_WORDS])
            word = WORDS.get(label, label.split()[0])
            examples.append(Example(f"{title} {CUES[folder.name]}:", word))
    if not examples:
        raise InputError(f"{files[0]} has no rows; {fix}")
    return examples
