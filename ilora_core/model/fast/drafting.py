"""Prompt-lookup decoding: guess the next tokens from earlier text, and check them in one step."""

from collections.abc import Callable
from itertools import cycle, islice, zip_longest

from torch import Tensor

from ilora_core.model import padded
from ilora_core.model.fast.cache import Cache
from ilora_core.model.inputs import Ids


def decode(
    cache: Cache,
    logits: Tensor,
    limit: int,
    max_tokens: int,
    is_done: Callable[[list[int]], bool],
    perturb: padded.Perturb,
) -> list[list[int]]:
    """A step reads each row's last token and a draft of the next ones, and keeps what was right."""
    prompts = cache.prompts
    answers: list[list[int]] = [[] for _ in prompts]
    texts = [_as_text(prompt) for prompt in prompts]  # prompt and answer, to look drafts up in
    active = list(range(len(prompts)))  # the prompt in each row of the cache
    drafts: list[list[int]] = [[] for _ in active]
    while True:
        steps = [range(len(draft) + 1) for draft in drafts]
        places = [(i, len(answers[i]) + n) for i, ns in zip(active, steps, strict=True) for n in ns]
        best = iter(perturb(logits, places).argmax(-1).tolist())  # a step's one wait for the device
        choices = [list(islice(best, len(own))) for own in steps]
        for row in reversed(range(len(active))):
            i, has_ended = active[row], False
            for token, drafted in zip_longest(choices[row], drafts[row]):
                answers[i].append(token)
                texts[i] += chr(token)
                has_ended = is_done(answers[i])
                if has_ended or token != drafted:
                    break
            if has_ended:
                last = active.pop()
                if row < len(active):  # the last row takes its place
                    cache.move(len(active), to=row)
                    active[row] = last
        if not active:
            return answers
        share = min(cache.drafts_a_step, max_tokens) // len(active)
        drafts = [_draft(texts[i], min(share, limit - len(answers[i]) - 1)) for i in active]
        new = [[answers[i][-1], *draft] for i, draft in zip(active, drafts, strict=True)]
        logits = cache.step(new, [len(prompts[i]) + len(answers[i]) - 1 for i in active])


def _as_text(tokens: Ids) -> str:
    """A character a token, so that Python's string search finds repeats. Soft tokens have none."""
    return "".join(chr(token) for token in tokens if token >= 0)


def _draft(text: str, most: int) -> list[int]:
    """What followed the last tokens when they came before. A longer match earns a longer draft."""
    for length in (32, 16, 8, 4, 2) if most else ():
        start = text.rfind(text[-length:], 0, -1)
        if start >= 0:
            return list(map(ord, islice(cycle(text[start + length :]), min(length // 2, most))))
    return []
