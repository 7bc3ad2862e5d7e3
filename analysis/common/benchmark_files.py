"""Read the official files of MMLU, BBH and PIQA into questions for general_benchmarks.py."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

import data_prep
from data_prep import InputError

LETTERS = ("A", "B", "C", "D")
THINK = "Let's think step by step."


@dataclass(frozen=True)
class Question:
    text: str
    answer: str
    options: tuple[str, ...] = ()  # for scoring by likelihood


@dataclass(frozen=True)
class Subject:
    benchmark: str
    name: str
    header: str
    shots: list[str]  # solved examples, shown before each question
    questions: list[Question]


def listed(folder: Path, pattern: str, flag: str) -> list[Path]:
    if not (paths := sorted(folder.glob(pattern))):
        raise InputError(f"{flag} {folder} has no {pattern}; give the folder as it is published")
    return paths


def read_mmlu_file(path: Path) -> list[Question]:
    text, questions = data_prep.read_text(path), []
    delimiter = max(",;\t", key=lambda sign: len(re.findall(f"(?m){sign} ?[A-D]{sign}*$", text)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    try:
        for cells in (row for row in reader if "".join(row).strip()):
            letter = "".join(cells[5:]).strip()
            if letter not in LETTERS or not cells[5].strip():
                raise csv.Error("not a question, four options and then a letter")
            options = "".join(f"\n{a}. {b}" for a, b in zip(LETTERS, cells[1:], strict=False))
            questions.append(Question(f"{cells[0].strip()}{options}\nAnswer:", letter, LETTERS))
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}; use MMLU's file") from None
    if not questions:
        raise InputError(f"{path} has no questions; use MMLU's file")
    return questions


def read_mmlu(folder: Path) -> list[Subject]:
    subjects = []
    for path in listed(folder, "test/[!.]*_test.csv", "--mmlu"):
        name = path.name.removesuffix("_test.csv")
        topic = name.replace("_", " ")
        header = f"The following are multiple choice questions (with answers) about {topic}.\n\n"
        solved = read_mmlu_file(folder / "dev" / f"{name}_dev.csv")[:5]
        shots = [f"{question.text} {question.answer}\n\n" for question in solved]
        subjects.append(Subject("mmlu", name, header, shots, read_mmlu_file(path)))
    return subjects


def read_bbh(folder: Path, reasons: bool) -> list[Subject]:
    subjects = []
    for path in listed(folder, "bbh/[!.]*.json", "--bbh"):
        prompt = folder / "cot-prompts" / f"{path.stem}.txt"
        header, *solved = data_prep.read_text(prompt).split("\n-----\n")[-1].split("\n\nQ: ")
        if not solved or not all(THINK in shot and "the answer is" in shot for shot in solved):
            raise InputError(f"{prompt} lacks the solved examples; use BBH's file")
        if not reasons:
            solved = [shot.split(THINK)[0] + final_answer(shot) for shot in solved]
        cue = f"\nA: {THINK}" if reasons else "\nA:"
        rows = data_prep.read_rows(path, ["input", "target"], inside="examples")
        questions = [Question(f"Q: {row['input']}{cue}", row["target"]) for _, row in rows]
        if not questions:
            raise InputError(f"{path} has no examples; use BBH's file")
        shots = [f"Q: {shot.strip()}\n\n" for shot in solved]
        subjects.append(Subject("bbh", path.stem, header.strip() + "\n\n", shots, questions))
    return subjects


def final_answer(reasoning: str) -> str:
    found = re.findall(r"the answer is (.*)", reasoning, re.IGNORECASE)
    return found[-1].strip().removesuffix(".") if found else ""


def read_piqa(folder: Path) -> list[Subject]:
    path = folder / "valid.jsonl"
    rows = [row for _, row in data_prep.read_rows(path, ["goal", "sol1", "sol2"])]
    labels = data_prep.read_text(folder / "valid-labels.lst").split()
    if not rows or len(labels) != len(rows) or set(labels) - {"0", "1"}:
        wanted = f"a 0 or 1 for each of the {len(rows)} rows of {path.name}"
        raise InputError(f"{folder / 'valid-labels.lst'} lacks {wanted}; use PIQA's files")
    questions = []
    for row, label in zip(rows, labels, strict=True):
        options = row["sol1"], row["sol2"]
        questions.append(
            Question(f"Question: {row['goal']}\nAnswer:", options[int(label)], options)
        )
    return [Subject("piqa", "piqa", "", [], questions)]
