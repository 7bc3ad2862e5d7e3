"""Tasks to tokens, cut to the limits on length."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ilora_core.cli import InputError, say
from ilora_core.data.encoding import control_tokens, cut_middle
from ilora_core.data.examples import Example, Task, draw
from ilora_core.data.formatter import Formatter

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass
class _Cuts:
    """The lengths that the cut prompts and answers had."""

    prompts: list[int] = field(default_factory=list)
    answers: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class TokenRules:
    """How examples become tokens."""

    chat_template: bool
    train_turns: str
    max_prompt_tokens: int
    max_answer_tokens: int
    seed: int  # picks the reference that is trained on


def tokenize(
    tasks: Sequence[Task], tokenizer: PreTrainedTokenizerBase, rules: TokenRules
) -> list[Task]:
    """Fill in each example's tokens, cut to the limits, and report the cuts."""
    formatter = Formatter(tokenizer, rules.chat_template)
    if tokenizer.chat_template and not rules.chat_template:
        say("This model has a chat template. If it is instruction-tuned, pass --chat-template")
    tokenized = []
    for task in tasks:
        _warn_of_control_tokens(task, tokenizer)
        cuts = _Cuts()
        drawn = [_with_one_reference(example, rules.seed) for example in task.train]
        try:
            train = _cut(drawn, formatter, rules, rules.train_turns, cuts)
            test = _cut(task.test, formatter, rules, "score", cuts)
            validation = _cut(task.validation, formatter, rules, rules.train_turns, cuts)
        except InputError as error:
            raise InputError(f"{task.name}: {error}") from None
        tokenized.append(replace(task, train=train, test=test, validation=validation))
        say(_summary(task, len(train), cuts, rules))
    if formatter.template and formatter.template.spelled:
        parts = ", ".join(formatter.template.spelled)
        say(f"Written into the turns' text, since the chat template has no place for them: {parts}")
    return tokenized


def encode_prompts(
    tokenizer: PreTrainedTokenizerBase, texts: Sequence[str], chat_template: bool
) -> list[list[int]]:
    """Each text's tokens as a run's prompt, uncut."""
    examples = [Example(text, "a") for text in texts]
    return [one.prompt for one in Formatter(tokenizer, chat_template).passes(examples, 0, "score")]


def _with_one_reference(example: Example, seed: int) -> Example:
    if not example.references:
        return example
    return replace(example, answer=draw(example.references, 1, (seed, example.prompt))[0])


def _cut(
    examples: Sequence[Example],
    formatter: Formatter,
    rules: TokenRules,
    purpose: str,
    cuts: _Cuts,
) -> list[Example]:
    tokenized = []
    for one in formatter.passes(examples, rules.max_prompt_tokens, purpose):
        prompt_length, answer = max(len(one.prompt), one.whole_prompt), one.answer
        if prompt_length > rules.max_prompt_tokens:
            cuts.prompts.append(prompt_length)
        if len(answer) - 1 > rules.max_answer_tokens:
            cuts.answers.append(len(answer) - 1)
            answer = answer[: rules.max_answer_tokens]  # an end token here would teach it to stop
        tokenized.append(
            replace(
                one.example,
                prompt_ids=cut_middle(one.prompt, rules.max_prompt_tokens),
                answer_ids=tuple(answer),
                earlier_answers=tuple(position - len(one.prompt) for position in one.earlier),
            )
        )
    return tokenized


def _summary(task: Task, passes: int, cuts: _Cuts, rules: TokenRules) -> str:
    counts = [f"{len(task.train)} train", f"{len(task.test)} {task.split}"]
    if passes > len(task.train):
        counts[0] += f" (as {passes} examples, since some turns need a pass of their own)"
    if task.validation:
        counts.append(f"{len(task.validation)} validation")
    clauses = [f"{task.name}: {', '.join(counts)}, scored by {task.metric}"]
    for part, lengths, limit in (
        ("prompt", cuts.prompts, rules.max_prompt_tokens),
        ("answer", cuts.answers, rules.max_answer_tokens),
    ):
        if lengths:
            fix = f"--max-{part}-tokens {max(lengths)} fits all"
            clauses.append(f"{len(lengths)} {part}s cut to {limit} tokens ({fix})")
    return "; ".join(clauses)


def _warn_of_control_tokens(task: Task, tokenizer: PreTrainedTokenizerBase) -> None:
    control = re.compile("|".join(map(re.escape, control_tokens(tokenizer))) or "(?!)")
    examples = [*task.train, *task.test]
    matches = (control.search(e.prompt) or control.search(e.answer) for e in examples)
    if found := [match[0] for match in matches if match]:
        cause = f"{len(found)} rows hold control tokens such as {found[0]}, which stay plain text"
        fix = "if a chat template put them there, remove its markup and pass --chat-template"
        say(f"{task.name}: {cause}; {fix}")
