"""Whether the answers may depend on a field that is no part of the prompt."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from ilora_core.cli import InputError
from ilora_core.data.examples import Example
from ilora_core.data.layouts import ANY_ANSWER
from ilora_core.data.tables import Row
from ilora_core.data.turns import has_text
from ilora_core.scoring.answers import word_count

# The last word in the name of a field that describes a row, or follows from its answer.
_ASIDES = {
    "id", "ids", "idx", "index", "uid", "uuid", "key", "hash", "url", "link", "file", "filename",
    "path", "source", "origin", "dataset", "subset", "split", "version", "license", "citation",
    "name", "title", "author", "annotator", "publisher", "model", "generator", "date", "time",
    "timestamp", "at", "by", "category", "subcategory", "subject", "topic", "domain", "type", "tag",
    "tags", "level", "difficulty", "meta", "metadata", "info", "score", "scores", "rating",
    "explanation", "exp", "rationale", "reasoning", "thinking", "cot", "feedback", "critique",
    "rejected", "responses", "completions", "prediction", *ANY_ANSWER,
}  # fmt: skip
_SAMPLE = 1000  # rows that are looked at, for each field


def is_aside(name: str) -> bool:
    words = re.split(r"[\W_]+", name)
    return not name or words[-1] in _ASIDES or words[0] in ("rejected", "label", "unnamed")


@dataclass
class UnusedFields:
    """The texts of one file that no prompt holds, by their field."""

    texts: dict[str, list[tuple[str, Example]]] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    rows: int = 0
    prompt_fields: dict[str, None] = field(default_factory=dict)  # an ordered set

    def note(self, row: Row, used: list[str], example: Example) -> None:
        self.rows += 1
        for name in row.keys() - used:
            # Beside a `target`, the `source` is the text to rewrite, and not where the row is from.
            is_candidate = not is_aside(name) or (name, used[-1]) == ("source", "target")
            if not is_candidate or not has_text(row[name]):
                continue
            self.counts[name] += 1
            if self.counts[name] <= _SAMPLE:
                self.texts.setdefault(name, []).append((_joined(row[name]), example))
                self.prompt_fields |= dict.fromkeys(
                    n for n in used if n != used[-1] or n == used[0]
                )

    def require_none_needed(self, path: Path, added: Sequence[str]) -> None:
        usual = sorted(name for name, count in self.counts.items() if 10 * count >= self.rows)
        needed = [name for name in usual if _may_matter(self.texts[name])]
        if needed:
            without = shlex.join(self.prompt_fields)
            plus = shlex.join(f"+{name}" for name in (*added, *needed))
            raise InputError(
                f"{path}: the answers may depend on {' and '.join(needed)}, which the prompt "
                f"lacks; if they do not, name the prompt's fields (--prompt-field {without}), "
                f"and if they do, pass --prompt-field {plus}"
            )


def _joined(value: object) -> str:
    if isinstance(value, dict | list):
        return " ".join(map(_joined, value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, str) else ""


def _may_matter(found: list[tuple[str, Example]]) -> bool:
    """Whether a field holds prose that changes from row to row, or tells like prompts apart."""
    new = [(text, example) for text, example in found if not _repeats(text, example)]
    texts = {text for text, _ in new}
    if 2 * len(new) < len(found) or (len(texts) < 2 and len(found) > 1):
        return False
    words = fmean(map(word_count, texts))
    if words >= 6 or (words >= 3 and 2 * len(texts) > len(new) > 1):
        return True
    prompts = {example.prompt for _, example in new}
    answered = {(example.prompt, example.answer) for _, example in new}
    with_field = {(example.prompt, text) for text, example in new}
    is_id = all(re.fullmatch(r"\S*\d\S*", text) for text in texts)
    return not is_id and 2 * len(prompts) <= len(answered) <= len(with_field)


def _repeats(text: str, example: Example) -> bool:
    """Whether a text is a part of the example, or the whole example over again."""
    text, prompt, answer = (
        " ".join(x.casefold().split()) for x in (text, example.prompt, example.answer)
    )
    question = example.turns[-1][1] if example.turns else example.prompt
    opening = " ".join(question.strip().split("\n")[0].casefold().split())
    return text in prompt or text == answer or (opening in text and answer in text)
