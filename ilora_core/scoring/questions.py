"""The general questions and instructions that test a model for forgetting."""

import json
import re
from collections.abc import Callable

ANSWER_TOKENS = 24  # enough for a sentence, in which the right word must come

# Any one of the words between bars will do. None of them stands in its question.
QUESTIONS = {
    "Say hello in Spanish.": "hola",
    "What is the capital of France?": "Paris",
    "Which planet is known as the red planet?": "Mars",
    "Who wrote Romeo and Juliet?": "Shakespeare",
    "How many days are there in a week?": "7|seven",
    "What is the opposite of hot?": "cold|cool",
    "What is the capital of Japan?": "Tokyo",
    "What is the capital of Italy?": "Rome",
    "What is the capital of Germany?": "Berlin",
    "What is the capital of Egypt?": "Cairo",
    "What is the capital of Russia?": "Moscow",
    "In which city is Big Ben?": "London",
    "In which country is the Taj Mahal?": "India",
    "On which continent is Kenya?": "Africa",
    "What is the largest ocean on Earth?": "Pacific",
    "What is the highest mountain on Earth?": "Everest",
    "Which river flows through Egypt?": "Nile",
    "What language is spoken in Brazil?": "Portuguese",
    "What is the currency of Japan?": "yen",
    "Who painted the Mona Lisa?": "Leonardo|Vinci",
    "Who developed the theory of relativity?": "Einstein",
    "Who was the first president of the United States?": "Washington",
    "Who was the first person to walk on the Moon?": "Armstrong",
    "Who wrote Pride and Prejudice?": "Austen",
    "Who wrote On the Origin of Species?": "Darwin",
    "Who invented the telephone?": "Bell",
    "Who founded Microsoft?": "Gates",
    "In which year did the Second World War end?": "1945",
    "What is the largest planet in the solar system?": "Jupiter",
    "Which planet is closest to the Sun?": "Mercury",
    "Which star does the Earth orbit?": "Sun",
    "What is the chemical formula of water?": "H2O|H₂O",
    "What is the chemical symbol for gold?": "Au",
    "Which gas do humans need to breathe?": "oxygen",
    "Which organ pumps blood through the body?": "heart",
    "What is the process by which plants make food from sunlight?": "photosynthesis",
    "Which force pulls objects towards the Earth?": "gravity|gravitational",
    "At how many degrees Celsius does water boil?": "100",
    "What is the largest animal on Earth?": "whale|whales",
    "What is the fastest land animal?": "cheetah",
    "What do bees make?": "honey",
    "What is a baby dog called?": "puppy|pup",
    "What color is a ripe banana?": "yellow",
    "What color is the sky on a clear day?": "blue",
    "Which fruit is wine made from?": "grape|grapes",
    "How many legs does a dog have?": "4|four",
    "How many months are there in a year?": "12|twelve",
    "How many hours are there in a day?": "24|twenty-four",
    "How many sides does a triangle have?": "3|three",
    "What is 2 + 2?": "4|four",
    "What is 5 times 3?": "15|fifteen",
    "What is the square root of 81?": "9|nine",
    "Which day comes after Monday?": "Tuesday",
    "What is the plural of child?": "children",
    "What is the past tense of go?": "went",
    "How do you say thank you in French?": "merci",
    "What does CPU stand for?": "central processing unit",
    "What does HTML stand for?": "markup language",
    "Which keyword defines a function in Python?": "def",
    "Write a line of Python that displays the word hello.": "print",
}


def is_right(question: str, answer: str) -> bool:
    return re.search(rf"\b({QUESTIONS[question]})\b", answer, re.IGNORECASE) is not None


def is_built_in(question: str) -> bool:
    """Whether this is one of the questions above, whatever its case and punctuation."""
    words = re.findall(r"\w+", question.lower())
    return any(words == re.findall(r"\w+", own.lower()) for own in QUESTIONS)


def as_asked(question: str, chat_template: bool) -> str:
    """A model with no chat template needs a cue, or it goes on with more questions."""
    return question if chat_template else f"Question: {question}\nAnswer:"


# Instructions that code can check. Following them is the first thing that tuning breaks.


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
