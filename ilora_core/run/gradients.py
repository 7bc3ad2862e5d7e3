"""A step's gradient, summed over micro-batches."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ilora_core.cli import InputError
from ilora_core.data.examples import HasIds
from ilora_core.run.processes import rank, serve_others, world_size

_Example = TypeVar("_Example", bound=HasIds)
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
    batches = _own_batches(examples, max_tokens)

    def accumulate(scale: float) -> Tensor:
        total = grad.new_zeros(())
        for batch in batches:
            share = loss_of(batch) / count
            (weight * scale * share).backward()
            total = total + share.detach()
        return total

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


def _own_batches(examples: Sequence[_Example], max_tokens: int) -> list[list[_Example]]:
    longest_first = sorted(examples, key=lambda example: -len(example.ids))
    share = longest_first[rank() :: world_size()]
    groups = group_by_length([len(example.ids) for example in share], max_tokens)
    return [[share[i] for i in group] for group in groups]


def group_by_length(lengths: Sequence[int], max_tokens: int) -> list[list[int]]:
    """Indices, longest first, in groups of rows × longest ≤ max_tokens, or of one row."""
    groups: list[list[int]] = []
    for i in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        if groups and (len(groups[-1]) + 1) * lengths[groups[-1][0]] <= max_tokens:
            groups[-1].append(i)
        else:
            groups.append([i])
    return groups
