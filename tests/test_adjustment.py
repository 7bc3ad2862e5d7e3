"""Logit adjustment against Bayes' rule, and against shares that were worked out by hand."""

import math
import random

import pytest
import torch

from causal_lm import logit_offsets
from data_prep import Example, Task, batch_at, with_replay
from ilora_core.model.adjustment import with_offsets

END = 0


def rows(*label, count):
    return [
        Example(f"{label} {n}", "", prompt_ids=(9,), answer_ids=(*label, END)) for n in range(count)
    ]


def task(train):
    return Task("task", "match", train, [], {})


def test_each_branch_of_the_labels_has_its_own_offset():
    old, new = rows(1, 2, count=20) + rows(4, count=20), rows(1, 3, count=20)
    offsets = logit_offsets([task(old), task(new)], [old[0], old[-1]], None)
    assert offsets.keys() == {(), (1,)}
    assert offsets[()] == pytest.approx({1: math.log(21 / 22 * 3 / 2), 4: math.log(1 / 22 * 3)})
    assert offsets[1,] == pytest.approx({2: math.log(1 / 21 * 2), 3: math.log(20 / 21 * 2)})


@pytest.mark.parametrize("share", [None, 0.2, 0.5])
@pytest.mark.parametrize("seed", range(3))
def test_a_model_that_fits_the_batches_gives_each_label_its_share_of_all_tasks(seed, share):
    """With no prompt to go by, the best logits plus offsets are the logs of the batches' counts."""
    rng = random.Random(seed)
    groups = [rows(label, count=4 * rng.randint(2, 6)) for label in range(1, 5)]
    old, new = groups[0] + groups[1], groups[2] + groups[3]
    memory = groups[0][:1] + groups[1][:4]
    pool = with_replay(new, memory, share)
    steps = 500 * math.ceil(len(new if share else pool) / 4)
    seen = [e.answer_ids[0] for step in range(steps) for e in batch_at(pool, step, 4, (seed, 1))]
    offsets = logit_offsets([task(old), task(new)], memory, share)[()]
    logits = torch.tensor([math.log(seen.count(label)) - offsets[label] for label in range(1, 5)])
    expected = [len(group) / len(old + new) for group in groups]
    assert logits.softmax(0).tolist() == pytest.approx(expected, abs=0.01)


def test_nothing_changes_for_one_task_a_whole_buffer_or_free_text():
    old, new = rows(1, count=7) + rows(2, count=3), rows(3, count=5)
    assert not logit_offsets([task(old)], [], None)
    assert not logit_offsets([task(old), task(new)], old, None)
    once = [row for token in range(1, 9) for row in rows(token, count=1)]
    assert not logit_offsets([task(once[:4]), task(once[4:])], once[:1], None)
    long = [rows(*[token] * 16, count=5) for token in (1, 2)]
    assert not logit_offsets([*map(task, long)], long[0][:1], None)


def test_nothing_changes_for_a_task_that_shares_a_label_with_an_earlier_one():
    two_options = rows(1, count=9) + rows(2, count=9)
    three_options = two_options + rows(3, count=9)
    assert not logit_offsets([task(two_options), task(three_options)], two_options[::9], None)


@pytest.mark.parametrize("share", [None, 0, 0.5])
def test_a_label_that_is_never_replayed_gets_no_offset(share):
    old, new = rows(1, count=6), rows(2, count=2)
    offsets = logit_offsets([task(old), task(new)], old[:1] if share == 0 else [], share)
    assert offsets == {(): {2: pytest.approx(math.log(4))}}


def test_the_offsets_skip_a_chats_earlier_answers():
    chat = Example("", "", prompt_ids=(5, 6, 7), answer_ids=(1, END), earlier_answers=(-2,))
    batch, offsets = [chat, *rows(2, count=1)], {(): {1: 1.0, 2: 2.0}, (1,): {0: 3.0}}
    adjusted = with_offsets(torch.zeros(5, 3), batch, offsets)
    assert adjusted.tolist() == [[0, 0, 0], [0, 1, 2], [3, 0, 0], [0, 1, 2], [0, 0, 0]]
