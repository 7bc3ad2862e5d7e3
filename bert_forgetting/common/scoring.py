"""Scores that keep each item's value, so that two models can be compared item by item."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import eval
from bert_forgetting.common.encoder import Model, Tokens, masked_logits
from ilora_core.model.checks import check_logits
from ilora_core.model.inputs import upload
from ilora_core.run.folder import Run, write_config
from ilora_core.run.gradients import group_by_length
from ilora_core.run.processes import rank
from ilora_core.run.storage import write_text


@dataclass(frozen=True)
class Items:
    """A value for each text, pair, fact or object. The score is their weighted mean."""

    values: list[float]
    weights: list[float]
    digest: str  # a hash of the items; two scores can be paired only if it is the same

    def mean(self) -> float:
        return fmean(self.values, self.weights) if self.values else 0.0

    def interval(self) -> float:
        """Return half the width of the mean's 95% interval, taking the items as a random sample."""
        count = len(self.values)
        if count < 2:
            return 0.0
        residuals = np.multiply(self.weights, np.subtract(self.values, self.mean()))
        variance = count / (count - 1) * np.square(residuals).sum() / sum(self.weights) ** 2
        return 1.96 * math.sqrt(variance)

    def minus(self, other: Items) -> Items:
        return replace(self, values=np.subtract(self.values, other.values).tolist())


Measure = Callable[[Model, int], Items]  # takes a model and the most tokens in a forward pass


def digest_of(items: object) -> str:
    return hashlib.sha256(repr(items).encode()).hexdigest()


@torch.no_grad()
def _at_masks(
    model: Model,
    texts: Sequence[Tokens],
    max_tokens: int,
    value_of: Callable[[Tensor, list[Tokens]], Tensor],
) -> list[float]:
    """For each text, sum `value_of` its logits over its masks. The processes share the texts."""
    model.eval()
    share = range(rank(), len(texts), eval.world_size())
    sums = []
    for group in group_by_length([len(texts[i].ids) for i in share], max_tokens):
        batch = [texts[share[i]] for i in group]
        logits = masked_logits(model, batch)
        check_logits(logits)
        values = iter(value_of(logits, batch).tolist())
        for i, tokens in zip(group, batch, strict=True):
            sums.append((share[i], sum(next(values) for _ in tokens.positions)))
    return [value for _, value in sorted(pair for part in eval.gather(sums) for pair in part)]


def text_losses(model: Model, texts: Sequence[Tokens], max_tokens: int) -> list[float]:
    """Return each text's cross-entropy, summed over its masked tokens."""

    def losses(logits: Tensor, batch: list[Tokens]) -> Tensor:
        targets = upload([target for tokens in batch for target in tokens.targets], logits.device)
        return F.cross_entropy(logits, targets, reduction="none")

    return _at_masks(model, texts, max_tokens, losses)


def best_words(
    model: Model, texts: Sequence[Tokens], candidates: Sequence[int], max_tokens: int
) -> list[int]:
    """For each text, which must have one mask, return the likeliest of the candidate tokens."""
    ids = upload(candidates, model.device)
    best = _at_masks(model, texts, max_tokens, lambda logits, _: logits[:, ids].argmax(-1))
    return [candidates[int(place)] for place in best]


def held_out_loss(texts: Sequence[Tokens], model: Model, max_tokens: int) -> Items:
    """Measure the mean loss per masked token. Each text is an item, weighted by its masks."""
    texts = [tokens for tokens in texts if tokens.targets]
    counts = [len(tokens.targets) for tokens in texts]
    means = np.divide(text_losses(model, texts, max_tokens), counts).tolist()
    return Items(means, list(counts), digest_of(texts))


def finish_probe(run: Run, items: Items, results: dict[str, object]) -> None:
    """Write a probe's run folder: its settings, every item's value, and its results."""
    write_config(run)
    write_text(run.folder / "items.json", json.dumps(asdict(items)))
    eval.finish_with(run, {"mean": items.mean(), "interval": items.interval()} | results)
