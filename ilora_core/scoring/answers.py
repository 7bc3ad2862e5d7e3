"""What a prediction states, and which metric suits a task's answers."""

import json
import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from statistics import fmean

METRIC_NAMES = ("choice", "exact", "rouge-l", "sari", "edit", "final", "match", "json", "contains")
# A loss is no score, so it enters no score matrix. "own" stands for a function in a user's script.
TASK_METRICS = (*METRIC_NAMES, "loss", "own")
KNOWN_METRICS = {
    "C-STANCE": "choice",
    "FOMC": "choice",
    "MeetingBank": "rouge-l",
    "ScienceQA": "choice",
    "NumGLUE-cm": "exact",
    "NumGLUE-ds": "exact",
    "20Minuten": "sari",
    "Py150": "edit",
    "MedMCQA": "choice",
    "JEC-QA": "choice",
}
# Scripts that are written without spaces, and about how many characters make a word.
UNSPACED = {
    "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff": 2,  # Chinese characters
    "\u3040-\u30ff\uff66-\uff9f": 3,  # Japanese kana
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff": 4,  # Thai, Lao, Tibetan, Burmese and Khmer
}
NUMBER = r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:e[-+]?\d{1,3})?"

# The last of each is gpt-oss's channel, with its control tokens and without.
_THINK_START = re.compile(r"\s*(<think(ing)?>|<reasoning>|\[THINK\]|<\|channel\|>analysis)")
_THINK_END = re.compile(
    r"</think(?:ing)?>|</reasoning>|\[/THINK\]|<\|channel\|>final<\|message\|>|assistantfinal"
)
_MARKS = [
    re.compile(r"\\(?:boxed|fbox)\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}"),
    re.compile(r"<answer>([^<]*)</answer>"),
    # Markdown's headings start with #### too, so only a number or a letter may have text below it.
    re.compile(r"(?<!#)####(?!#)\s*(.+)\Z"),
    re.compile(
        r"(?<!#)####\s*([^\w\n]{0,4}(?:\d[\d,./]*(?<!\.)(?: \w+)?|[A-Za-z])[^\w\n]*)$", re.M
    ),
]
_ONE_LETTER = re.compile(r"[\W_]*([A-Za-z])[\W_]*")
_ONE_WORD = re.compile(rf"[$€£]?{NUMBER}%?|\(?[A-Za-z][.)]?|[A-Za-z]+")

# "A stone sinks" and "I think" open a sentence; "B hawkish" and "A because" name an option.
_CAPITAL = r"(?![AI] +(?!because\b|is\b|and\b|or\b)[a-z])[A-Z](?![A-Za-z0-9]|['’.\-][A-Za-z])"
# A small letter needs a sign after it, or else must be one that is no word: "b cork", not "a cork".
_SMALL = (
    r"(?:[a-z](?=[.,:\]*\"'](?!\w)|\)|[ \t]*(?:\n|\Z)| [-–—] | because\b| since\b)"
    r"|[b-h](?= +[\w(]|\.\w\w))"
)
_LETTER = rf"[\W_]*(?<![A-Za-z'’])({_CAPITAL}|{_SMALL})"
_SAYS_ANSWER = r"(?i:\banswer(?:\W{0,4}:| is| (?:would|should|must) be)(?: option)?|答案[是为]?)"
_SAYS_OPTION = r"(?i:\b(?:answer|option|choice|stance|letter)(?: is)?|选项|选择?|态度)"
_SAYS_PICK = r"(?i:\b(?:choose|pick|select|go with|think|it is|it['’]s))"
_ENDS_THERE = r"(?=[)\]*]*(?:[.!]|[ \t]*(?:\n|\Z)| because\b| instead\b)|[):] )"
# Each of these commits to an option, so the last of them in a text overrules all that came before.
_STATEMENTS = [
    rf"(?<![Ii]f the ){_SAYS_ANSWER}{_LETTER}(?!\W* is (?:not|wrong|incorrect))",
    rf"(?i:\b(?:correct|right|best|final|my) (?:option|choice)(?: is|\W{{0,4}}:)){_LETTER}",
    r"(?i:\b(?:I|we)(?:['’](?:ll|d)| will| would)? (?:choose|pick|select|go with)(?: option)?"
    rf"|\b(?:change|switch) (?:my answer |that |it )?to|故选|应选){_LETTER}",
    r"(?i:\b(?:so|therefore|thus|hence|actually|wait|no|sorry|correction|thoughts?)\b[\W_]*"
    rf"(?:it is|it['’]s|it (?:must|should) be|I mean|make that)?(?: ?option)?)"
    rf"{_LETTER}{_ENDS_THERE}",
    r"(?<![A-Z] and )(?<!or )(?<![A-Z], )\b([A-Z])\)? is (?:the )?(?:correct|right|answer)\b"
    r"(?! (?:only|if)\b)",
    r"\n[^\w\n]*([A-Za-z])[^\w\n]*\Z",  # a last line with nothing but the letter
]
# A base model may run on, into a question of its own making.
_NEXT_QUESTION = re.compile(r"\n(?:Question|Q|Problem|问题):|\?\s*\n(?=\W*A[.)] )")
_JSON_WRAPPERS = re.compile(r"(?:\s|```(?:json)?|</?tool_call>)*", re.IGNORECASE)
_ONE_MORE = rf"(?:[ ()\[\]*,;/&+、和或与]|\b(?:and|or|option)\b)+({_CAPITAL}|{_SMALL})"


def after_thinking(text: str) -> str:
    """The text after a think block, which the prompt may have opened. An open one has none."""
    answer = _THINK_END.split(text)[-1]
    return "" if _THINK_START.match(answer) else answer


def first_line(text: str) -> str:
    return text.strip().split("\n")[0].strip()


def marked_answer(text: str) -> str | None:
    r"""The last answer that a text marks as final: after ####, in \boxed{} or in <answer> tags."""
    for part in _NEXT_QUESTION.split(text):
        marks = [found for mark in _MARKS for found in mark.finditer(part.strip())]
        if marks:
            answer = max(marks, key=lambda found: found.start())[1]
            answer = re.sub(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}", r"\1", answer)
            return re.sub(r"\\(?=[$% ])|\\[,!]", "", answer).replace("{,}", ",").strip()
    return None


def short_answer(text: str) -> str:
    """A first line of one word or number; else the marked final answer; else the first line."""
    text = after_thinking(text)
    line = first_line(text)
    return line if _ONE_WORD.fullmatch(line) else marked_answer(text) or line


def stated_letter(text: str, prompt: str = "") -> str | None:
    """The one option letter that a text states: "B", "(B)", "B. hawkish" or "The answer is B".

    Only the `prompt` can tell whether "a cork" is option A with its text.
    """
    text = after_thinking(text).strip()
    lone = _ONE_LETTER.fullmatch(first_line(text))
    if lone:
        return lone[1].upper()
    text = unicodedata.normalize("NFKC", text)  # full-width letters and commas
    for letter, word in re.findall(r"(?<![\w'’])([AIai])[.):] +(\w+)", prompt):
        text = re.sub(rf"(?i)\b({letter}) (?={word}\b)", r"\1) ", text)
    for part in _NEXT_QUESTION.split(text):
        if found := _last_statement(part.strip()) or _first_mention(part.strip()):
            return (
                None if _names_another(found[1], found.string[found.end() :]) else found[1].upper()
            )
    return None


def _last_statement(text: str) -> re.Match[str] | None:
    statements = [found for pattern in _STATEMENTS for found in re.finditer(pattern, text)]
    last = max(statements, key=lambda found: found.start(1), default=None)
    marks = [found for mark in _MARKS for found in mark.finditer(text)]
    if marks and (last is None or max(mark.end() for mark in marks) > last.start(1)):
        return re.match(_LETTER, marked_answer(text) or "") or last
    return last


def _first_mention(text: str) -> re.Match[str] | None:
    """The letter that a text opens with, or names in passing, or puts before its last line."""
    option_lines = list(re.finditer(r"\n\W*([A-Za-z])(?=[.):]\W* \S)", text))
    is_last = len(option_lines) == 1 and "\n" not in text[option_lines[0].end() :]
    return (
        re.match(_LETTER + r"(?!\W* is (?:not|wrong|incorrect))", text)
        or (option_lines[0] if is_last else None)
        or re.search(_SAYS_OPTION + _LETTER, text)
        or re.search(_SAYS_PICK + _LETTER, text)
    )


def _names_another(letter: str, rest: str) -> bool:
    """Whether more options follow, as in "A, B", "A or B" or an echoed "A. lead B. cork"."""
    another = re.match(_ONE_MORE, rest)
    # In "C) A and B" and "B) E. coli" the other letters are the option's own text.
    is_own_text = re.match(r"\) +[A-Za-z](?!\))", rest) and not re.match(r"\) +(and|or) ", rest)
    if another and not is_own_text:
        return another[1].upper() != letter.upper()
    following = re.escape(chr(ord(letter) + 1))
    echoed = rf"[.):] *(?:{following}\b[.)]?(?: *[A-Z]\b\.?)*$|\S.*[\s(]{following}[.):] +\S)"
    return re.match(echoed, rest) is not None


def json_values(text: str, is_whole: bool = False) -> list[object]:
    """The first JSON object or list in a text, and any that follow it at once, as tool calls do.

    With `is_whole` the text may hold nothing else, but for a code fence or tool call tags.
    """
    decoder = json.JSONDecoder(parse_int=_number, parse_float=_number)
    values: list[object] = []
    opening = re.search(r"```(?:json)?\s*[\[{]", text) or re.search(r"[\[{]", text)
    end = 0 if is_whole or not opening else opening.start()
    while True:
        wrappers = _JSON_WRAPPERS.match(text, end)
        end = wrappers.end() if wrappers else end
        if not text.startswith(("[", "{"), end):
            return [] if is_whole and end < len(text) else values
        try:
            value, end = decoder.raw_decode(text, end)
        except (ValueError, ArithmeticError, RecursionError):
            return [] if is_whole else values
        values.append(value)


def _number(digits: str) -> tuple[Decimal]:
    """A number by its value, and wrapped, since Python takes true and 1 for equal."""
    return (Decimal(digits),)


def complete_answer(metric: str, text: str) -> str | None:
    """A growing prediction up to the line that decides its score, once that line has ended.

    That is a first line of one letter, word or number. A longer one may be reasoning that leads to
    a final answer.
    """
    decisive = {"choice": _ONE_LETTER, "exact": _ONE_WORD}.get(metric)
    line, line_break, rest = after_thinking(text).lstrip().partition("\n")
    if not (decisive and line_break and decisive.fullmatch(line.strip())):
        return None
    return text.removesuffix(line_break + rest).lstrip()


def infer_metric(answers: Sequence[str]) -> str:
    """`choice` for letters, `json`, `final` for worked solutions, else `exact` or `rouge-l`."""
    answers = [after_thinking(answer).strip() for answer in answers]
    if all(map(_is_option, set(answers))):
        return "choice"
    if 2 * sum(bool(json_values(answer, is_whole=True)) for answer in answers) > len(answers):
        return "json"
    if 2 * sum(map(_is_worked_solution, answers)) > len(answers):
        return "final"
    is_short = (
        not any("\n" in answer for answer in answers) and fmean(map(word_count, answers)) <= 4
    )
    return "exact" if is_short else "rouge-l"


def _is_option(answer: str) -> bool:
    opening = r"\(?[A-Za-h](\)|\.?$|[.:]?\s*\n|[.:] )"
    has_letter = re.match(opening, answer) or re.match(opening, marked_answer(answer) or "")
    return has_letter is not None and stated_letter(answer) is not None


def _is_worked_solution(answer: str) -> bool:
    has_mark = any(sign in answer for sign in ("####", "\\boxed", "<answer>"))  # a quick look first
    return has_mark and 0 < word_count(marked_answer(answer) or "") <= 8


def word_count(text: str) -> float:
    count: float = len(text.split())
    if not text.isascii():
        count += sum(len(re.findall(f"[{s}]", text)) / size for s, size in UNSPACED.items())
    return count
