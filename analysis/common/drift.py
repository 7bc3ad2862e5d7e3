"""Measure a model for forgetting.py: its drift from the base model, its answers and losses."""

import argparse
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedTokenizerBase

import causal_lm
import data_prep
import eval
from analysis.common.forgetting_page import Measured
from analysis.common.plain_learner import PlainLearner
from data_prep import Example, InputError, Task, say
from ilora_core.model import plain
from ilora_core.run.gradients import group_by_length
from ilora_core.run.processes import rank, world_size
from ilora_core.scoring import questions


@dataclass
class Probes:
    """The tasks, prompts and texts that every model is measured on."""

    tokenizer: PreTrainedTokenizerBase
    tasks: list[Task]
    prompts: list[Task]  # those of --ask, the built-in questions, and the built-in instructions
    texts: dict[str, list[Example]]
    samples: list[Example]  # this process's share of the texts that the base model wrote
    targets: dict[int, Tensor]  # the base's logits on each sample, so that it can be unloaded


@torch.no_grad()
def answer_logits(
    learner: causal_lm.Learner, examples: Sequence[Example], max_tokens: int
) -> Iterator[tuple[int, Tensor]]:
    """Yield each example's index, and the logits that predict its answer."""
    if isinstance(learner, PlainLearner):
        yield from enumerate(plain.plain_logits(learner.model, example) for example in examples)
        return
    for indices, group, soft in learner.groups(examples, max_tokens):
        for rows in group_by_length([len(example.ids) for example in group], max_tokens):
            logits = causal_lm.answer_logits(learner.model, [group[i] for i in rows], soft)
            parts = logits.split([len(group[i].answer_ids) for i in rows])
            yield from zip([indices[i] for i in rows], parts, strict=True)


def _per_token(total: float, examples: Sequence[Example]) -> float:
    """Turn this process's sum over its examples into a mean per token over all processes."""
    totals, counts = zip(*eval.gather([total, data_prep.answer_count(examples)]), strict=True)
    if not math.isfinite(sum(totals)):
        raise InputError("the model's logits are not finite; try --dtype float32")
    return sum(totals) / sum(counts)


def _drift(learner: causal_lm.Learner, probes: Probes, max_tokens: int) -> tuple[float, float]:
    """Return KL(base ‖ learner) on the base's texts, and how often their top tokens agree."""
    kl, agreeing = 0.0, 0.0
    for i, logits in answer_logits(learner, probes.samples, max_tokens):
        base, tuned = probes.targets[i].to(logits.device).float(), logits.float()
        width = min(base.shape[1], tuned.shape[1])  # tuning may have resized the vocabulary
        log_p, log_q = base[:, :width].log_softmax(-1), tuned.log_softmax(-1)[:, :width]
        kl += F.kl_div(log_q, log_p, reduction="sum", log_target=True).item()
        agreeing += (base.argmax(-1) == tuned.argmax(-1)).sum().item()
    return max(_per_token(kl, probes.samples), 0.0), _per_token(agreeing, probes.samples)


def _text_loss(learner: causal_lm.Learner, windows: Sequence[Example], max_tokens: int) -> float:
    share, total = windows[rank() :: world_size()], 0.0
    for i, logits in answer_logits(learner, share, max_tokens):
        tokens = torch.tensor(share[i].answer_ids).to(logits.device)
        total += F.cross_entropy(logits.float(), tokens, reduction="sum").item()
    return _per_token(total, share)


def measure(
    learner: causal_lm.Learner,
    scale: float,
    probes: Probes,
    args: argparse.Namespace,
    answer_tokens: int,
) -> Measured:
    say(f"Measuring at scale {scale:g}")
    max_tokens = causal_lm.micro_batch_tokens(learner.model, args)
    kl, agreement = _drift(learner, probes, max_tokens) if scale else (0.0, 1.0)
    limited = argparse.Namespace(**vars(args) | {"max_answer_tokens": answer_tokens})
    predict = learner.predictor(probes.tokenizer, limited)

    def answers_to(task: Task) -> list[str]:
        return [row["prediction"] for row in eval.predict_task(task, predict)]

    is_an_end = scale in (0, 1)  # the scales in between skip the slow measures
    asked, general, instructed = probes.prompts
    answers = answers_to(general)
    right = map(questions.is_right, questions.QUESTIONS, answers)
    if is_an_end:
        answers = [*answers_to(asked), *answers, *answers_to(instructed)]
    texts = probes.texts if is_an_end else {}
    measured: Measured = {
        "scale": scale,
        "kl": kl,
        "agreement": agreement,
        "questions": 100 * fmean(right),
        "text_loss": {name: _text_loss(learner, text, max_tokens) for name, text in texts.items()},
        "answers": answers,
    }
    if probes.tasks:
        predict = learner.predictor(probes.tokenizer, args)
        measured["task_score"] = fmean(eval.task_score(task, predict) for task in probes.tasks)
    return measured
