"""What a prediction is read as, which metric a task gets, and where decoding may stop."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import read_lines

from data_prep import Example
from ilora_core.scoring.answers import METRIC_NAMES, complete_answer, infer_metric, stated_letter
from ilora_core.scoring.metrics import score

WORKED = "Four crates of nine hold 4*9=36 pears.\n#### 36"


def scored(metric, prediction, answer):
    return score(metric, prediction, [answer])


@pytest.mark.parametrize(
    "case",
    ["choice-wording", "final-number", "several-letters", "think-scored", "unit-sign",
     "unspaced-script"],
)  # fmt: skip
def test_the_reported_cases_get_their_scores(shared, case):
    folder = shared / "cases" / case
    train = [Example(r["prompt"], r["answer"]) for r in read_lines(folder / "task/train.jsonl")]
    expected = json.loads((folder / "expected.json").read_text())["scores"]
    for row, right in zip(read_lines(folder / "predictions.jsonl"), expected, strict=True):
        low, high = right if isinstance(right, list) else (right, right)
        assert (
            low
            <= scored(infer_metric([e.answer for e in train]), row["prediction"], row["answer"])
            <= high
        )


@pytest.mark.parametrize(
    "text",
    [
        *["Answer: c", "the answer is (c).", "**Answer:** C", "c) tin", "c. tin", "Option c", "Ｃ"],
        *[r"\boxed{C}", r"So $\boxed{\text{(C)}}$.", "Tin melts first.\n#### C", "I choose C"],
        *["<answer>C</answer>", '{"answer": "c"}', "The answer would be C", "It's C.", "C, not D"],
        *["Option A is too hard. The answer is C.", "A is wrong, so the answer is C", "C, I think"],
        *[
            "A. lead is out\nB. so is tar\n\\boxed{C}",
            "C. A and B",
            "C) A and B",
            "C. Vitamin D",
        ],
        *["C. E. coli", "C. A stone sinks", "C\n\\boxed{A}", "<think>\nA or B?\n</think>\nC"],
        *["#### Step 1\nWeigh them.\nThe answer is C", "C. tin\n\nQuestion: next\nC. x\nD. y"],
        *["The correct answer is option C", "So C is correct", "the answer is c since tin melts"],
    ],
)
def test_a_choice_is_read_in_any_wording(text):
    assert stated_letter(text) == "C"


@pytest.mark.parametrize(
    "text",
    [
        "The answer is A. Wait, lead is too dense. The answer is C.",
        "Answer: A\nOn a second look that is wrong.\nFinal answer: C",
        "A. lead. No, wait, it's C.",
        "The answer is B. Actually, C.",
        "I would choose A at first, but tin melts sooner, so I'll go with C.",
        "A is too hard and B is too dense. Therefore, C is correct.",
        "Option A is hard. Option B is dense. The correct option is C.",
        "Lead is soft, and tin melts first.\n\n**C**",
        "Tin melts first.\nC. tin",
        "A is wrong and C is right",
        "Lead melts later, so (c).",
        r"\boxed{A} Sorry, the answer is C.",
        r"The answer is A. Checking again: \boxed{C}",
        "The answer is C. Option A is wrong, so A is out. If the answer is B, tin would not melt.",
        "C. tin\nSome would choose A, but lead melts later.",
        "Answer: C\n\nQuestion: Which barks?\nAnswer: A",
        "Answer: C\n\nWhich barks?\nA. dog\nB. eel\nAnswer: A",
        *["c tin", "c - tin", "c)tin", "c.tin", "(c) tin", "The answer is c tin", "c: tin"],
    ],
)
def test_the_last_statement_of_a_choice_counts(text):
    assert stated_letter(text) == "C"


def test_a_small_a_is_an_option_only_before_that_options_text():
    prompt = "Which floats?\nA. cork\nB. stone"
    scores = [score("choice", text, ["A"], prompt) for text in ("a cork", "a stone", "b stone")]
    assert scores == [100, 0, 0]
    assert infer_metric(["a", "b) stone"]) == "choice"


RECORD = '{"name": "Ann", "legs": 1, "tags": ["a", "b"], "home": {"x": 0.5, "own": true}}'
REORDERED = '{"home":{"own":true,"x":5e-1},\n "tags":["a","b"],"legs":1.0,"name":"\\u0041nn"}'


@pytest.mark.parametrize(
    ("prediction", "expected"),
    [
        *[(REORDERED, 100), (f"See [1]:\n```json\n{REORDERED}\n```", 100)],
        *[(f"Here it is: {RECORD}\nNext: {{}}", 100), (f"[{RECORD}]", 0), (RECORD[:-1], 0)],
        *[(RECORD.replace("Ann", "ann"), 0), (RECORD.replace("1", '"1"'), 0), ("", 0)],
        *[(RECORD.replace("true", "1"), 0), (RECORD.replace('"a", "b"', '"b", "a"'), 0)],
        *[(RECORD.replace('"legs": 1, ', ""), 0), (RECORD.replace("{", '{"more": 0, '), 0)],
    ],
)
def test_json_ignores_key_order_and_spacing_and_heeds_every_value(prediction, expected):
    assert infer_metric([RECORD, "[]", "none"]) == "json"
    assert scored("json", prediction, RECORD) == expected


def test_json_compares_every_tool_call_and_answers_that_are_no_json():
    call, same = (f"<tool_call>\n{text}\n</tool_call>\n" for text in (RECORD, REORDERED))
    assert infer_metric([call]) == "json" and infer_metric(["[1] and {a} are text"]) != "json"
    assert [scored("json", text, call * 2) for text in (same * 2, same, same * 3)] == [100, 0, 0]
    assert (scored("json", "None.", "none"), scored("json", "{}", "none")) == (100, 0)


@pytest.mark.parametrize(
    "text",
    [
        *["A, B", "A,B,C,D", "A and C", "A or B", "B/C", "A B C D", "(A), (B)", "(A) or (B)", "AB"],
        *["a, b", "A、B", "A和C", "Answer: B and D", r"\boxed{A, C}", "A. B. C. D.", "B & C"],
        *["A. lead B. cork C. gold", "A) lead\nB) cork", "**A** and **B**", "Option A or option B"],
        *["The answer is a stone", "e.g. this", "<think>\nThe answer is B", "It's a pity"],
        *["Neither A nor B is right", "I think I know"],
    ],
)
def test_several_letters_or_none_are_no_choice(text):
    assert stated_letter(text) is None


@pytest.mark.parametrize("metric", METRIC_NAMES)
@pytest.mark.parametrize(
    "thought",
    ["<think>\n\n</think>\n\n", "<think>It is A.\n#### 3</think>", "Opened before.\n</think>\n",
     "[THINK]A[/THINK]", "<|channel|>analysis<|message|>A<|end|><|channel|>final<|message|>"],
)  # fmt: skip
def test_a_think_block_changes_no_score(metric, thought):
    for prediction in ("B", "C"):
        plain = scored(metric, prediction, "B")
        assert scored(metric, thought + prediction, "B") == plain
        assert scored(metric, prediction, thought + "B") == plain
    assert scored(metric, "<think>\nB", "B") == scored(metric, "", "B")


@pytest.mark.parametrize(
    ("prediction", "expected"),
    [
        *[("#### 36", 100), ("No idea why.\n####36.0", 100), (r"So $\boxed{36}$.", 100)],
        *[("#### $36", 100), ("#### 36 pears", 100), (r"\boxed{36 \text{ pears}}", 100)],
        *[
            ("There are 4*9 = 36 pears.", 100),
            ("#### 35\nNo, wait.\n#### 36\nThat is 3 dozen", 100),
        ],
        *[("#### 36\n\nQuestion: And ten?\n#### 40", 100), ("#### 1. Count\nThat makes 36", 100)],
        *[(WORKED.replace("## 36", "## 63"), 0), ("#### -36", 0), ("#### 360", 0), ("", 0)],
        *[("#### 36/5", 0), ("36 is wrong: it is 35", 0), (r"\boxed{36^2}", 0)],
    ],
)
def test_final_compares_the_results_alone(prediction, expected):
    assert scored("final", prediction, WORKED) == expected


def test_final_compares_results_that_are_no_plain_number():
    assert scored("final", r"\boxed{\dfrac{1}{2}}", "Half.\n#### 1/2") == 100
    assert scored("final", r"\boxed{x^{2} + 1}", r"So \boxed{x^{2}+1}.") == 100
    assert scored("final", r"\boxed{\frac{1}{3}}", r"So \boxed{\frac{1}{2}}.") == 0
    assert scored("final", r"\boxed{\$1{,}200}", "So.\n#### 1200") == 100


@pytest.mark.parametrize(
    ("prediction", "answer", "expected"),
    [
        *[("£1,200.", "1200", 100), ("7 €", "7", 100), ("7", "$7.00", 100), ("-$5", "−5", 100)],
        *[("40%", "40", 100), ("21°C", "21", 100), ("$7", "€7", 0), ("$-5", "5", 0), ("$", "0", 0)],
        *[("7 million", "7", 0), ("Two and five.\n#### 7", "7", 100), ("7\n#### 9", "7", 100)],
        *[(r"It is \boxed{Oslo}", "oslo", 100), ("New York\n#### Why\nIt is big", "New York", 100)],
        *[("New York", "New\xa0York", 100), ("40\u202f%", "40 %", 100), ("New\xa0York", "NY", 0)],
    ],
)
def test_exact_reads_unit_signs_and_final_answers(prediction, answer, expected):
    assert scored("exact", prediction, answer) == expected


def test_match_ignores_case_and_punctuation_and_nothing_else():
    assert scored("match", " society  culture.", "Society & Culture") == 100
    assert scored("match", "Sports\nnews", "Sports") == scored("match", "1.0", "1") == 0


@pytest.mark.parametrize("word", ["ฝนตกหนัก", "ຝົນຕົກ", "ភ្លៀងធ្លាក់", "မိုးရွာတယ်", "あめがふる", "𠮷野家"])
def test_scripts_without_spaces_get_rouge_and_credit_for_a_near_match(word):
    assert scored("rouge-l", word * 4, word * 6) == pytest.approx(80)
    assert infer_metric([word * 6]) == "rouge-l"
    assert infer_metric([word]) == "exact"


@pytest.mark.parametrize(
    ("answer", "metric"),
    [
        *[(WORKED, "final"), (r"Halve it to get $\boxed{\frac{1}{2}}$.", "final")],
        *[("<think>\nA long thought.\n</think>\n\nOslo", "exact"), ("<think>x</think>B", "choice")],
        *[("Tin melts first.\n#### C", "choice"), ("#### Notes\nSome prose below it.", "rouge-l")],
        ("A, C", "exact"),
    ],
)
def test_the_metric_follows_what_the_answers_state(answer, metric):
    assert infer_metric([answer]) == metric


@pytest.mark.parametrize("metric", METRIC_NAMES)
def test_the_best_reference_counts(metric):
    example = Example("", "A", references=("A", "B"))
    assert (
        score(metric, "B", example.answers) == scored(metric, "B", "B") > scored(metric, "B", "A")
    )


@pytest.mark.parametrize("metric", METRIC_NAMES)
@pytest.mark.parametrize(
    "text", ["<think>\n", "<think>\nB\n", "B", "Two and five.\n", "A. is out\n"]
)
def test_decoding_goes_on_while_the_answer_may_still_come(metric, text):
    assert complete_answer(metric, text) is None


def test_decoding_stops_after_an_answer_of_one_word():
    assert complete_answer("exact", " 1,200\nQuestion") == "1,200"
    assert complete_answer("choice", "<think>\nA\n</think>\n\nB\nSo") == "<think>\nA\n</think>\n\nB"


PIECES = ["A", "B", "1", "stone", " ", "\n", "\n", ", ", "#### ", r"\boxed{B}", "Answer: ", "."]
texts = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)


@given(st.sampled_from(["", "<think>\nA\n</think>\n"]), texts, texts)
@settings(max_examples=300, derandomize=True)
def test_stopping_early_gives_the_score_of_the_whole_text(thought, text, rest):
    for metric in METRIC_NAMES:
        stopped = complete_answer(metric, thought + text)
        for answer in ("A", "B", "1", "stone") if stopped is not None else ():
            assert scored(metric, stopped, answer) == scored(metric, thought + text + rest, answer)
