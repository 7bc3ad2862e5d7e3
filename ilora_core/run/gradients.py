"""Micro-batches that fit in memory, and a step's gradient summed over them."""

import gc
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ilora_core.cli import InputError, is_out_of_memory, say
from ilora_core.data.examples import HasIds
from ilora_core.run.processes import rank, serve_others, world_size

_Example = TypeVar("_Example", bound=HasIds)
_Result = TypeVar("_Result")
_lowered: WeakKeyDictionary[Any, dict[int, int]] = WeakKeyDictionary()  # see `in_passes`
Backward = Callable[..., Tensor]  # `add_gradient`, from its `loss_of` on
_LOSS_SCALES = (2.0**12, 2.0**8, 2.0**4, 1.0, 2.0**-4, 2.0**-8)


def add_gradient(
    model: nn.Module,
    grad: Tensor,
    max_tokens: int,
    loss_of: Callable[[list[_Example]], Tensor],
    examples: Sequence[_Example],
    count: int,
    weight: float = 1.0,
) -> Tensor:
    """Add this process's part of the gradient of weight · loss / count to `grad`.

    `loss_of` sums over a micro-batch, and `count` covers all processes, so no split of the batch
    changes the result. Returns loss / count of the whole batch, which is the same on every process.
    """
    _require_views(model, grad)

    def one_pass(scale: float, batch: list[_Example]) -> Tensor:
        before = grad.clone() if len(batch) > 1 else grad  # a single example is not tried again
        try:
            share = loss_of(batch) / count
            (weight * scale * share).backward()
        except (MemoryError, RuntimeError):
            grad.copy_(before)  # a backward pass that ran out of memory has added a part
            raise
        return share.detach()

    def accumulate(scale: float) -> Tensor:
        shares = in_micro_batches(model, partial(one_pass, scale), examples, max_tokens)
        return sum((share for _, share in shares), grad.new_zeros(()))

    if torch.float16 in (getattr(model, "dtype", None), getattr(model, "autocast_dtype", None)):
        # Small gradients round to zero in float16, so the loss is scaled up. After an overflow a
        # lower scale is tried, so that no step is skipped and a resume needs no further state.
        earlier = grad.clone()
        for scale in _LOSS_SCALES:
            grad.zero_()
            loss = accumulate(scale)
            if grad.isfinite().all():
                break
        grad.div_(scale).add_(earlier)
    else:
        loss = accumulate(1.0)
    if world_size() > 1:
        serve_others()
        dist.all_reduce(loss)
    return loss


def _require_views(model: nn.Module, grad: Tensor) -> None:
    """A weight whose gradient is no longer a part of `grad` would never be trained."""
    weight = next((weight for weight in model.parameters() if weight.requires_grad), None)
    if weight is not None and (weight.grad is None or weight.grad._base is not grad):
        cause = "the model's gradients are no longer views of `grad`, so nothing would be trained"
        fix = "write grad.zero_() for model.zero_grad(), and move no weight after flatten_trainable"
        raise InputError(f"{cause}; {fix}")


def micro_batches(examples: Sequence[_Example], max_tokens: int) -> list[list[_Example]]:
    """This process's share of the examples, which may be empty, in groups that fit the budget.

    Under --shard, a loop over them ends only when every process's loop has.
    """
    return _Batches(_own_batches(examples, max_tokens))


class _Batches(list[list[_Example]]):
    def __iter__(self) -> Iterator[list[_Example]]:
        yield from super().__iter__()
        serve_others()


def _own_share(examples: Sequence[_Example]) -> list[_Example]:
    return sorted(examples, key=lambda example: -len(example.ids))[rank() :: world_size()]


def _own_batches(examples: Sequence[_Example], max_tokens: int) -> list[list[_Example]]:
    share = _own_share(examples)
    groups = group_by_length([len(example.ids) for example in share], max_tokens)
    return [[share[i] for i in group] for group in groups]


def in_micro_batches(
    owner: object,
    run: Callable[[list[_Example]], _Result],
    examples: Sequence[_Example],
    max_tokens: int,
) -> Iterator[tuple[list[_Example], _Result]]:
    """`in_passes` over this process's share of the examples."""
    share = _own_share(examples)
    lengths = [len(example.ids) for example in share]
    for group, result in in_passes(
        owner, lambda g: run([share[i] for i in g]), lengths, max_tokens
    ):
        yield [share[i] for i in group], result


def in_passes(
    owner: object, run: Callable[[list[int]], _Result], lengths: Sequence[int], max_tokens: int
) -> Iterator[tuple[list[int], _Result]]:
    """Each group of `group_by_length`, with `run(group)`. One that runs out of memory is halved.

    No estimate is right for every architecture, and the size of a pass changes no result. The
    lower limit holds from then on for this `owner`, which is usually the model, and this budget.
    """
    lowered = _lowered.setdefault(owner, {})
    groups = group_by_length(lengths, lowered.get(max_tokens, max_tokens))[::-1]
    while groups:
        group = groups.pop()
        try:
            results = [run(group)]
        except (MemoryError, RuntimeError) as error:
            if len(group) == 1 or not is_out_of_memory(error):
                raise
            results = []
        if results:
            yield group, results.pop()
            continue
        _free_memory(owner)  # only here, since the error held the failed pass's tensors
        lowered[max_tokens] = limit = len(group) // 2 * lengths[group[0]]
        say(f"\nOut of memory, so going on with at most {limit} tokens in such a pass")
        left = group + [i for other in groups[::-1] for i in other]
        smaller = group_by_length([lengths[i] for i in left], limit)
        groups = [[left[i] for i in other] for other in smaller][::-1]


def _free_memory(owner: object) -> None:
    modules: Any = owner.modules() if isinstance(owner, nn.Module) else []
    for module in modules:
        if hasattr(module, "reset_iter_state"):  # a layer under --shard, left in mid-pass
            module.reset_iter_state()
    gc.collect()


def group_by_length(lengths: Sequence[int], max_tokens: int) -> list[list[int]]:
    """Indices, longest first, in groups of rows × longest ≤ max_tokens, or of one row."""
    groups: list[list[int]] = []
    for i in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        if groups and (len(groups[-1]) + 1) * lengths[groups[-1][0]] <= max_tokens:
            groups[-1].append(i)
        else:
            groups.append([i])
    return groups
