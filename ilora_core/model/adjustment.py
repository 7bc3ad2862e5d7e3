"""Logit adjustment (Menon et al., 2021), which stops the newest task's labels winning by number.

A small replay buffer makes an old label rare in training, and the model learns to avoid it. So
while the model trains, each label's logit gets an offset:

    log(its share of what is trained on now / its share of all the tasks so far)

A rare label then has to beat a handicap, and wins its fair share once the offset is gone. A label
may have several tokens, so each token has its own offset, given the tokens before it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from ilora_core.data.examples import Example, Task
from ilora_core.model.inputs import upload

Tokens = tuple[int, ...]
Offsets = Mapping[Tokens, Mapping[int, float]]  # by the answer so far, and by the next token
LABEL_TOKENS = 16  # a label is an answer that occurs more than once, and is no longer than this


def logit_offsets(
    tasks: Sequence[Task], memory: Sequence[Example], replay_share: float | None
) -> Offsets:
    """The offsets for learning the last of the `tasks`, mixed with `memory` by `with_replay`."""
    answers = Counter(example.answer_ids for task in tasks for example in task.train)
    labels = {ids: n for ids, n in answers.items() if n > 1 and len(ids) <= LABEL_TOKENS}
    new = tasks[-1].train
    old_labels = labels.keys() & {e.answer_ids for task in tasks[:-1] for e in task.train}
    if any(example.answer_ids in old_labels for example in new):
        return {}  # the offsets would favour the shared labels over the new task's other ones

    repeats = 1.0  # how often a stored example is replayed in one pass over the new ones
    if memory and replay_share is not None:
        repeats = replay_share / (1 - replay_share) * len(new) / len(memory)
    trained = [(e.answer_ids, 1.0) for e in new] + [(e.answer_ids, repeats) for e in memory]
    now = _next_token_shares((ids, n) for ids, n in trained if n and ids in labels)
    overall = _next_token_shares(labels.items())
    return {
        start: {token: math.log(share / overall[start][token]) for token, share in shares.items()}
        for start, shares in now.items()
        if shares != overall[start]
    }


def _next_token_shares(counts: Iterable[tuple[Tokens, float]]) -> dict[Tokens, dict[int, float]]:
    """For each start of these labels, the share of them that goes on with each token."""
    following: dict[Tokens, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for label, count in counts:
        for place, token in enumerate(label):
            following[label[:place]][token] += count
    shares = {}
    for start, tokens in following.items():
        total = sum(tokens.values())
        shares[start] = {token: count / total for token, count in tokens.items()}
    return shares


def with_offsets(logits: Tensor, batch: Sequence[Example], offsets: Offsets) -> Tensor:
    """Add the offsets to the `answer_logits` of a batch."""
    rows, tokens, values, end = [], [], [], 0
    for example in batch:
        end += len(example.trained)
        first = end - len(example.answer_ids)  # a chat's earlier answers come before this row
        for place in range(min(len(example.answer_ids), LABEL_TOKENS)):
            for token, offset in offsets.get(example.answer_ids[:place], {}).items():
                rows.append(first + place)
                tokens.append(token)
                values.append(offset)
    if not rows:
        return logits
    places = upload(rows, logits.device), upload(tokens, logits.device)
    return logits.index_put(places, upload(values, logits.device, logits.dtype), accumulate=True)
