"""Instructions that code can check. Following them is the first thing that tuning breaks."""

import json
import re
from collections.abc import Callable


def _is_json_object(answer: str) -> bool:
    try:  # models often put JSON into a Markdown code block
        return isinstance(json.loads(answer.strip("`\n ").removeprefix("json")), dict)
    except (ValueError, RecursionError):
        return False


def _lines_that_start(pattern: str, answer: str) -> int:
    return len(re.findall(rf"^\s*{pattern} ", answer, re.MULTILINE))


_RULES: dict[str, Callable[[str], bool]] = {
    "Use no commas.": lambda answer: "," not in answer,
    "Use exactly three short bullet points.": lambda answer: (
        _lines_that_start("[-*•]", answer) == 3
    ),
    "Use a numbered list.": lambda answer: _lines_that_start(r"\d+[.)]", answer) >= 2,
    "Answer with a short JSON object and nothing else.": _is_json_object,
    "Use lower-case letters only.": str.islower,
    "Use capital letters only.": str.isupper,
    "Use fewer than 20 words.": lambda answer: len(answer.split()) < 20,
    "Include the word wonderful.": lambda answer: "wonderful" in answer.lower(),
}
INSTRUCTIONS = {
    f"Describe {subject}. {rule}": (subject, rule)
    for rule in _RULES
    for subject in ("Paris", "coffee", "chess")
}


def is_followed(instruction: str, answer: str) -> bool:
    """The answer must name its subject too, or any short label would pass most of the rules."""
    subject, rule = INSTRUCTIONS[instruction]
    return subject.lower() in answer.lower() and _RULES[rule](answer)
