"""Passes without gradient over a set of examples, shared out over the processes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ilora_core.data.examples import Example
from ilora_core.model.forward import hidden_states
from ilora_core.model.weights import Model
from ilora_core.run.gradients import micro_batches
from ilora_core.run.processes import gather, progress

_GROUP_BYTES = 2**30


@torch.no_grad()
def map_examples(
    model: Model,
    function: Callable[[Model, list[Example]], Iterable[Tensor]],
    examples: Sequence[Example],
    max_tokens: int,
    label: str | None = None,
) -> list[Tensor]:
    """A tensor for each example, from `function(model, micro-batch)`, on every process's host."""
    places = {example: place for place, example in enumerate(dict.fromkeys(examples))}
    batches = micro_batches(list(places), max_tokens)
    own = {}
    for batch in progress(label, len(batches), batches, leave=False) if label else batches:
        for example, value in zip(batch, function(model, batch), strict=True):
            own[places[example]] = value.float().cpu()
    values = _from_all_processes(own)
    return [values[places[example]] for example in examples]


def _from_all_processes(own: dict[int, Tensor]) -> list[Tensor]:
    """Every process's numbered tensors, in order. Each adds its own to the others' zeros."""
    parts = gather([(place, value.shape) for place, value in own.items()])
    shapes = sorted(pair for part in parts for pair in part)
    values = [own[place] if place in own else torch.zeros(shape) for place, shape in shapes]
    flat = torch.cat([value.flatten() for value in values])
    dist.all_reduce(flat)
    pieces = flat.split([value.numel() for value in values])
    return [piece.view_as(value) for piece, value in zip(pieces, values, strict=True)]


@torch.no_grad()
def input_moments(
    model: Model,
    layers: Sequence[nn.Linear],
    examples: Sequence[Example],
    dtype: torch.dtype = torch.float32,
) -> list[Tensor]:
    """Σ x·xᵀ over each layer's inputs. Its eigenvectors are the inputs' singular vectors."""
    moments = {A: A.weight.new_zeros(A.in_features, A.in_features, dtype=dtype) for A in layers}

    def record(layer: nn.Linear, inputs: tuple[Tensor]) -> None:
        x = inputs[0].flatten(0, -2).to(dtype)
        moments[layer].addmm_(x.T, x)

    hooks = [layer.register_forward_pre_hook(record) for layer in layers]
    singles = micro_batches(examples, max_tokens=1)  # alone, no token is shared and none is padding
    for single in progress("inputs", len(singles), singles, unit="example", leave=False):
        hidden_states(model, single)
    for hook, moment in zip(hooks, moments.values(), strict=True):
        hook.remove()
        dist.all_reduce(moment)
    return list(moments.values())


def moment_groups(layers: Mapping[str, nn.Linear]) -> list[dict[str, nn.Linear]]:
    """The layers, in groups whose input moments fit _GROUP_BYTES, or of one layer."""
    groups: list[dict[str, nn.Linear]] = []
    for name, layer in layers.items():
        if not groups or _moment_bytes(groups[-1] | {name: layer}) > _GROUP_BYTES:
            groups.append({})
        groups[-1][name] = layer
    return groups


def named_input_moments(
    model: Model, layers: Mapping[str, nn.Linear], examples: Sequence[Example]
) -> Iterator[tuple[str, Tensor]]:
    """Each layer's name and input moment, from one pass for each of the `moment_groups`."""
    # float32's rounding turns the weakest directions, but only a CPU always has a fast float64.
    dtype = torch.float64 if model.device.type == "cpu" else torch.float32
    for group in moment_groups(layers):
        moments = input_moments(model, list(group.values()), examples, dtype)
        for name in group:
            yield name, moments.pop(0)


def basis_bytes(layers: Mapping[str, nn.Linear]) -> int:
    """The most memory that a full basis of each layer's inputs and one group's moments take."""
    return _moment_bytes(layers) + max(map(_moment_bytes, moment_groups(layers)), default=0)


def _moment_bytes(layers: Mapping[str, nn.Linear]) -> int:
    return sum(4 * layer.in_features**2 for layer in layers.values())


def in_float64(tensor: Tensor) -> Tensor:
    """The tensor in float64: on the host, unless its device is known to have that type."""
    return tensor.double() if tensor.is_cuda else tensor.cpu().double()
