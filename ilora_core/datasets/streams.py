"""Build streams of tasks from published files: the I-LoRA paper's, O-LoRA's and SuperNI's.

The dev.json of the last two is a copy of test.json, so it is never read.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ilora_core.cli import InputError, say
from ilora_core.data.examples import Example, draw, draw_fraction
from ilora_core.data.fields import read_examples
from ilora_core.data.layouts import SUPERNI_PROMPT
from ilora_core.data.splits import split_files
from ilora_core.data.tables import Row, json_rows, read_records, read_rows, read_text, text_field
from ilora_core.files import draft_of

Splits = dict[str, list[Example]]
Question = tuple[str, Example] | str  # its own text and its example, or why it is left out

TRACE_TASKS = ["C-STANCE", "FOMC", "MeetingBank", "ScienceQA", "NumGLUE-cm", "20Minuten"]
# The instructions are the paper's Table 3, and the rest is laid out as TRACE lays out ScienceQA.
MEDMCQA = (
    "Solve the following medical problem by choosing the correct answer from the following four "
    "choices.\n\nQuestion:\n{}\n\nChoices:\nA. {}\nB. {}\nC. {}\nD. {}\n\nAnswer:"
)
JECQA = (
    "根据以下法律问题，从选项A, B, C, D中选择一项正确的答案\n\n"
    "问题：\n{}\n\n选项：\nA. {}\nB. {}\nC. {}\nD. {}\n\n答案："
)
# Each task's type, which is its folder and picks its question. COPA's texts hold their own.
_OLORA_KINDS = {
    "dbpedia": "TC", "amazon": "SC", "yahoo": "TC", "agnews": "TC",
    "yelp": "SC", "IMDB": "SC", "SST-2": "SC", "MNLI": "NLI", "CB": "NLI", "RTE": "NLI",
    "QQP": "QQP", "COPA": "COPA", "BoolQA": "BoolQA", "MultiRC": "MultiRC", "WiC": "WiC",
}  # fmt: skip
_OLORA_QUESTIONS = {
    "TC": "What is the topic of the following paragraph?",
    "SC": "What is the sentiment of the following paragraph?",
    "NLI": 'What is the logical relationship between the "sentence 1" and the "sentence 2"?',
    "QQP": 'Whether the "first sentence" and the "second sentence" have the same meaning?',
    "BoolQA": "According to the following passage, is the question true or false?",
    "MultiRC": "According to the following passage and question, is the candidate answer true or "
    "false?",
    "WiC": "Given a word and two sentences, whether the word is used with the same sense in both "
    "sentence?",
}


class Sizes(NamedTuple):
    """The most examples that a task keeps, and the seed that picks them."""

    train: int
    test: int  # and as many for eval
    seed: int


def paper(
    trace: Path, medmcqa: Sequence[Path], jecqa: Sequence[Path], cop_base: int | None, sizes: Sizes
) -> dict[str, Splits]:
    questions = {
        "MedMCQA": [q for path in medmcqa for q in _medmcqa_questions(path, cop_base)],
        "JEC-QA": [q for path in jecqa for q in _jecqa_questions(path)],
    }
    stream = {}
    for name in TRACE_TASKS:
        folder = trace / name
        if not folder.is_dir():
            raise InputError(f"--trace {trace} has no {name}; give the folder of TRACE's tasks")
        files = {split: split_files(folder, split) for split in ("train", "test", "eval")}
        if not files["train"] or not files["test"]:
            raise InputError(f"{folder} lacks its train or test file; use TRACE's folder whole")
        splits = {s: [e for f in files[s] for e in read_examples(f)] for s in files}
        stream[name] = _sampled(name, splits, Counter(), sizes)
    for name, own in questions.items():
        stream[name] = _sampled(name, *_cut(name, own, sizes), sizes)
    return stream


def _medmcqa_questions(path: Path, base: int | None) -> list[Question]:
    fields = ["question", "opa", "opb", "opc", "opd"]
    rows = list(read_rows(path, [*fields, "choice_type"], ["cop"]))
    if base is None:  # the authors' files count from 1, and Hugging Face's copy from 0
        ends = {row.get("cop") for _, row in rows} & {"0", "4"}
        if len(ends) != 1 and any(row.get("cop", "") not in ("", "-1") for _, row in rows):
            raise InputError(f"{path}: unclear whether 'cop' counts from 0 or 1; pass --cop-base")
        base = 0 if "0" in ends else 1
    letters = {str(number): letter for number, letter in enumerate("ABCD", base)}
    questions: list[Question] = []
    for place, row in rows:
        number = row.get("cop", "")
        if number in ("", "-1"):
            questions.append("without an answer")
        elif number not in letters:
            raise InputError(f"{place}: 'cop' is {number!r}; write one of {', '.join(letters)}")
        elif row["choice_type"].strip().lower() != "single":
            questions.append("not single-choice")
        else:
            questions.append(_question(MEDMCQA, [row[name] for name in fields], letters[number]))
    return questions


def _jecqa_questions(path: Path) -> Iterator[Question]:
    for place, row in read_records(path, lambda _: False, "statement and option_list"):
        options: Row = row.get("option_list") or {}
        letters = row.get("answer") or []
        if not isinstance(options, dict) or not isinstance(letters, list | str):
            raise InputError(f"{place}: 'option_list' or 'answer' is not as in JEC-QA; correct it")
        texts = [text_field(row, "statement", place)]
        texts += [text_field(options, letter, place) for letter in "abcd"]
        if any(letter not in ("A", "B", "C", "D") for letter in letters):
            raise InputError(f"{place}: 'answer' is {letters!r}; write a list of letters, A to D")
        if len(letters) == 1:
            yield _question(JECQA, texts, letters[0])
        else:
            yield "not single-choice" if letters else "without an answer"


def _question(template: str, texts: Sequence[str], letter: str) -> Question:
    stem, *options = (text.strip() for text in texts)
    if not stem or not all(options):
        return "with an empty question or option"
    if options.count(options["ABCD".index(letter)]) > 1:
        return "with the right option twice"
    return stem, Example(template.format(stem, *options), letter)


def _cut(name: str, questions: Iterable[Question], sizes: Sizes) -> tuple[Splits, Counter[str]]:
    """Splits from one pool of labelled questions, and the counts of those left out."""
    distinct: dict[str, Example] = {}
    left_out: Counter[str] = Counter()
    for question in questions:
        if isinstance(question, str):
            left_out[question] += 1
        elif (key := "".join(question[0].casefold().split())) in distinct:
            left_out["repeating an earlier question"] += 1
        else:
            distinct[key] = question[1]
    if len(distinct) < 10:
        reasons = "".join(f", {count} {reason}" for reason, count in left_out.items())
        fix = "give files with answers, which its test files lack"
        raise InputError(f"{name}: only {len(distinct)} usable questions{reasons}; {fix}")
    pool = draw(list(distinct.values()), len(distinct), (sizes.seed, name))
    # Of too small a pool, test takes a fifth and eval a tenth.
    test, held = (min(sizes.test, len(pool) // share) for share in (5, 10))
    splits = {"train": pool[test + held :], "test": pool[:test], "eval": pool[test : test + held]}
    return splits, left_out


def _sampled(name: str, splits: Splits, left_out: Counter[str], sizes: Sizes) -> Splits:
    """Sample each split, with no prompt in two of them, and print what was kept."""
    kept: Splits = {}
    seen: set[str] = set()
    short = []
    for split in ("test", "eval", "train"):
        apart = [example for example in splits[split] if example.prompt not in seen]
        seen |= {example.prompt for example in apart}
        wanted = sizes.train if split == "train" else sizes.test
        chosen = draw(range(len(apart)), wanted, (sizes.seed, name, split))
        kept[split] = [apart[i] for i in sorted(chosen)]
        left_out["also in another split"] += len(splits[split]) - len(apart)
        left_out["beyond the sample"] += len(apart) - len(chosen)
        if splits[split] and len(chosen) < wanted:
            short.append(f"{wanted} {split}")
    if not kept["train"]:
        raise InputError(f"{name}: every training prompt is also in test or eval; check its files")
    counts = ", ".join(f"{len(kept[split])} {split}" for split in ("train", "test", "eval"))
    reasons = ", ".join(f"{count} {reason}" for reason, count in left_out.items() if count)
    line = f"{name}: kept {counts}; left out {reasons or 'none'}"
    if short:
        line += f"; fewer than the {', '.join(reversed(short))} asked for"
    print(line)
    return kept


def olora(benchmark: Path, names_dataset: bool, sizes: Sizes) -> dict[str, Splits]:
    """Those of O-LoRA's 15 tasks that --benchmark holds."""
    stream, absent = {}, []
    for name, kind in _OLORA_KINDS.items():
        folder = benchmark / kind / name
        lacking = [f for f in ("train.json", "test.json") if not (folder / f).is_file()]
        if lacking:
            absent.append(f"{name} (no {lacking[0]})" if folder.is_dir() else name)
            continue
        opening = f"Task:{kind}\nDataset:{name}\n" if names_dataset else ""
        if kind in _OLORA_QUESTIONS:
            path = folder / "labels.json"
            labels = ", ".join(str(label) for _, label in json_rows(path, read_text(path)))
            opening += f"{_OLORA_QUESTIONS[kind]} Choose one from the option.\nOption: {labels} \n"
        splits: Splits = {"eval": []}  # without a file, --split eval holds some of train out
        for split in ("train", "test"):
            rows = read_rows(folder / f"{split}.json", ["sentence", "label"])
            splits[split] = [
                Example(f"{opening}{row['sentence']}\nAnswer:", row["label"]) for _, row in rows
            ]
        stream[name] = _sampled(name, splits, Counter(), sizes)
    if not stream:
        fix = "give O-LoRA's CL_Benchmark folder, which has TC/agnews/train.json and the like"
        raise InputError(f"--benchmark {benchmark} holds no whole task; {fix}")
    if absent:
        say(f"Not in {benchmark}, so left out: {', '.join(absent)}")
    return stream


def superni(benchmark: Path, sizes: Sizes) -> dict[str, Splits]:
    """Each task folder of --superni, with SAPT's prompt."""
    folders = sorted(path.parent for path in benchmark.glob("[!.]*/train.json"))
    if not folders:
        fix = "give SAPT's CL_Benchmark/SuperNI folder, or that of `data_prep.py download superni`"
        raise InputError(f"--superni {benchmark} holds no TASK/train.json; {fix}")
    stream = {}
    for folder in folders:
        splits: Splits = {"eval": []}
        left_out: Counter[str] = Counter()
        for split in ("train", "test"):
            splits[split] = []
            for i, (prompt, answers) in enumerate(_superni_rows(folder / f"{split}.json")):
                if not answers:
                    left_out["without an answer"] += 1
                    continue
                if split == "train":  # training takes the first
                    answers = draw(answers, len(answers), (sizes.seed, folder.name, i))
                references = tuple(answers) if len(answers) > 1 else ()
                splits[split].append(Example(prompt, answers[0], references=references))
        stream[folder.name] = _sampled(folder.name, splits, left_out, sizes)
    return stream


def _superni_rows(path: Path) -> list[tuple[str, list[str]]]:
    """Each instance's prompt and references."""

    def texts(value: str | list[str]) -> list[str]:
        listed = value if isinstance(value, list) else [value]
        return [text.strip() for text in listed if text.strip()]

    try:
        task = json.loads(read_text(path))
        definition = texts(task["Definition"])[0]
        return [
            (SUPERNI_PROMPT.format(definition, instance["input"]), texts(instance["output"]))
            for instance in task["Instances"]
        ]
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: {error.msg}; fetch it again") from None
    except (LookupError, TypeError, AttributeError):
        layout = "a 'Definition', and 'Instances' that each have an 'input' and an 'output'"
        raise InputError(f"{path} is no SuperNI task; it needs {layout}") from None


@contextmanager
def whole_folder(out: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `out` only if nothing goes wrong."""
    with draft_of(out) as draft:
        draft.mkdir()
        yield draft


def write(stream: dict[str, Splits], out: Path) -> None:
    with whole_folder(out) as folder:
        for name, splits in stream.items():
            (folder / name).mkdir()
            for split in filter(splits.get, splits):
                rows = [
                    {"prompt": example.prompt, "answer": example.references or example.answer}
                    for example in splits[split]
                ]
                text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
                (folder / name / f"{split}.jsonl").write_text(text, "utf-8", newline="\n")


# A stream for a CPU: O-LoRA's four tasks, cut down to a title and a one-word answer.
#
# An example has about a dozen tokens, so a CPU can afford every method on several seeds. No prompt
# lists its options, so the labels are held by the weights alone, and can be forgotten.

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


def titles(olora: Path, seed: int) -> dict[str, Splits]:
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
