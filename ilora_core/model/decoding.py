"""Greedy decoding and sampling, in one loop for the fast and the padded path."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, zip_longest

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ilora_core.data.examples import Example, Seed
from ilora_core.data.template import reply_reader
from ilora_core.model import padded
from ilora_core.model.checks import check_logits
from ilora_core.model.fast.cache import (
    DECODING_FACTOR,
    Cache,
    Drafter,
    GraphedCache,
    can_replay,
    prefixed_families,
)
from ilora_core.model.fast.packing import Prefix, is_fast
from ilora_core.model.inputs import Ids, mixed_precision, upload
from ilora_core.model.weights import Model, end_tokens, unwrapped
from ilora_core.run.gradients import in_passes

Settled = Callable[[str], str | None] | None  # the part of a text that a metric reads, once whole
# Takes logits, and for each the number of its prompt and the length of its answer so far.
Perturb = Callable[[Tensor, list[tuple[int, int]]], Tensor]
_MOST_STEPS_AHEAD = 8  # that an accelerator takes before the host reads their tokens
_NOISE_WINDOWS = 2**20
# An answer's text is looked at whenever it has grown by a quarter, which takes linear time in all.
_CHECKED_LENGTHS = {math.ceil(1.25**n) for n in range(64)}


def generate(
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    examples: Sequence[Example],
    limit: int,
    max_tokens: int,
    soft: Tensor | None = None,
    settled: Settled = None,
) -> Iterator[tuple[int, str]]:
    """Decode up to `limit` tokens greedily. Yields each example's index and its text.

    A row stops early, with that text, once `settled` finds in it all that will be read.
    """
    end = tokenizer.eos_token_id
    replies = reply_reader(tokenizer, end_tokens(model, end))
    is_thinking = all(replies.is_thinking(example.prompt_ids) for example in examples)
    text_of = partial(replies.text, is_thinking=is_thinking)

    def is_read(answer: list[int]) -> bool:
        if settled is None or len(answer) not in _CHECKED_LENGTHS:
            return False
        return settled(text_of(answer)) is not None

    limits = [min(example.answer_limit or limit, limit) for example in examples]
    for own_limit in sorted(set(limits)):
        group = [i for i in range(len(examples)) if limits[i] == own_limit]
        prompts = [examples[i].prompt_ids for i in group]
        for i, answer in _answers(model, prompts, own_limit, end, max_tokens, soft, is_read):
            text = text_of(answer)
            part = settled(text) if settled else None
            yield group[i], (text if part is None else part).strip()


def sample(
    model: Model,
    prompts: Sequence[Ids],
    seeds: Sequence[Seed],
    limit: int,
    end: int,
    max_tokens: int,
    temperature: float = 1.0,
) -> list[list[int]]:
    """Each prompt's continuation at this temperature, with its end token if it gets there.

    It takes the best logit after adding Gumbel noise. The noise is a window of one table, which a
    row's own seed picks at each step, so no sample depends on the rest of the batch.
    At temperature 0 there is no noise, so it takes the likeliest token.
    """
    if not temperature:
        return [answer for _, answer in sorted(_answers(model, prompts, limit, end, max_tokens))]
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    generator = torch.Generator().manual_seed(0)
    table = torch.empty(_NOISE_WINDOWS + vocabulary).exponential_(generator=generator)
    table = -temperature * table.clamp(min=1e-20).log().to(model.device)
    windows = [random.Random(repr(seed)).choices(range(_NOISE_WINDOWS), k=limit) for seed in seeds]

    def perturb(logits: Tensor, places: list[tuple[int, int]]) -> Tensor:
        starts = upload([windows[i][step] for i, step in places], logits.device)
        return logits + table[starts[:, None] + torch.arange(logits.shape[1], device=starts.device)]

    answers = dict(_answers(model, prompts, limit, end, max_tokens, perturb=perturb))
    return [answers[i] for i in range(len(prompts))]


def _answers(
    model: Model,
    prompts: Sequence[Ids],
    limit: int,
    end: int,
    max_tokens: int,
    soft: Tensor | None = None,
    is_read: Callable[[list[int]], bool] = lambda _: False,
    perturb: Perturb | None = None,
) -> Iterator[tuple[int, list[int]]]:
    """Each prompt's index and its answer's tokens, in batches of prompts of like length."""
    model, ends = unwrapped(model), end_tokens(model, end)
    highest: list[Tensor] = []  # each step's largest logit, which shows an overflow

    def is_done(answer: list[int]) -> bool:
        return answer[-1] in ends or len(answer) == limit or is_read(answer)

    def choose(batch: list[int], logits: Tensor, places: list[tuple[int, int]]) -> Tensor:
        highest.append(logits.amax())
        if perturb:
            logits = perturb(logits, [(batch[i], step) for i, step in places])
        return logits.argmax(-1)

    def decode(prefix: Prefix, family: list[int], group: list[int]) -> list[list[int]]:
        batch = [family[i] for i in group]
        rows = [prompts[i] for i in batch]
        highest.clear()
        with torch.no_grad(), mixed_precision(model), torch.compiler.set_stance("force_eager"):
            cache: Cache | padded.Batch
            if is_fast(model):
                cache = (GraphedCache if can_replay(model) else Cache)(model, rows, limit)
                logits = cache.prefill(prefix, max_tokens, soft)
            else:
                cache = padded.Batch(model, rows, limit, soft)
                logits = cache.prefill()
            answers = _decode(cache, logits, limit, max_tokens, is_done, partial(choose, batch))
        check_logits(torch.stack(highest))
        return answers

    for family, prefix in _families(model, prompts, limit, max_tokens, soft):
        lengths = [len(prompts[i]) + limit for i in family]
        run = partial(decode, prefix, family)
        for group, answers in in_passes(model, run, lengths, DECODING_FACTOR * max_tokens):
            yield from zip([family[i] for i in group], answers, strict=True)


def _families(
    model: Model, prompts: Sequence[Ids], limit: int, max_tokens: int, soft: Tensor | None
) -> Iterator[tuple[list[int], Prefix]]:
    """The indices of the prompts that may be decoded together, with the prefix that they share."""
    for family, prefix in prefixed_families(model, prompts, soft, max_tokens):
        together = []
        for i in family:
            if is_fast(model) or padded.can_batch(model, len(prompts[i]) + limit):
                together.append(i)
            else:
                yield [i], prefix
        yield together, prefix


def _decode(
    cache: Cache | padded.Batch,
    logits: Tensor,
    limit: int,
    max_tokens: int,
    is_done: Callable[[list[int]], bool],
    choose: Callable[[Tensor, list[tuple[int, int]]], Tensor],
) -> list[list[int]]:
    """The answers to the cache's prompts, from the logits after them. A row leaves when it ends.

    In each round the device checks a draft of each row's next tokens, or takes some plain steps.
    """
    prompts, device = cache.prompts, logits.device
    drafter = Drafter(prompts, limit, min(cache.drafts_a_step, max_tokens), logits.is_cpu)
    answers: list[list[int]] = [[] for _ in prompts]
    active = list(range(len(prompts)))  # the prompt in each row of the cache
    drafts: list[list[int]] = [[] for _ in active]

    def places(ahead: int) -> list[tuple[int, int]]:
        pairs = zip(active, drafts, strict=True)
        return [(i, len(answers[i]) + ahead + n) for i, own in pairs for n in range(len(own) + 1)]

    def step(ids: Tensor, ahead: int) -> Tensor:
        starts = [len(prompts[i]) + len(answers[i]) + ahead - 1 for i in active]
        columns = [range(at, at + len(own) + 1) for at, own in zip(starts, drafts, strict=True)]
        return cache.step(ids, columns)

    while True:
        longest = max(len(answers[i]) for i in active)
        steps = 1 if any(drafts) or logits.is_cpu else _steps_ahead(longest, limit)
        tokens = [choose(logits, places(0))]
        for ahead in range(1, steps):
            tokens.append(choose(step(tokens[-1], ahead), places(ahead)))
        chosen = iter(torch.stack(tokens, dim=1).flatten().tolist())  # the round's one wait

        ended, right = [], 0
        for row, (i, draft) in enumerate(zip(active, drafts, strict=True)):
            for token, drafted in zip_longest(list(islice(chosen, len(draft) + steps)), draft):
                answers[i].append(token)
                if is_done(answers[i]):
                    ended.append(row)
                    break
                if draft and token != drafted:
                    break
                right += token == drafted
        drafter.settle(drafts, steps, right)
        if len(ended) == len(active):
            return answers
        if ended:
            rows = _rows_without(len(active), ended)
            cache.keep(rows)
            active = [active[row] for row in rows]

        drafts = drafter.drafts(active, answers)
        new = [[answers[i][-1], *draft] for i, draft in zip(active, drafts, strict=True)]
        logits = step(upload([token for own in new for token in own], device), 0)


def _steps_ahead(length: int, limit: int) -> int:
    """The tokens that an accelerator chooses, after `length` of them, before the host reads any.

    Steps past the last row's end are wasted, so they grow with the answers. The first two tokens go
    together, since nearly every answer has a token before its end.
    """
    steps = max(length // 2, 1) if length else 2
    return min(steps, _MOST_STEPS_AHEAD, limit - length)


def _rows_without(count: int, ended: list[int]) -> list[int]:
    """The other rows. The last ones take the places of the ended ones, so that few have to move."""
    rows = list(range(count))
    for row in reversed(ended):
        rows[row] = rows[-1]
        rows.pop()
    return rows
