"""A model's passes: its loss, logits and hidden states, a KL divergence, and passes over a set."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ilora_core.data.examples import Example, answer_count
from ilora_core.model import padded
from ilora_core.model.adjustment import Offsets, with_offsets
from ilora_core.model.fast.packing import Prefix, is_fast, logits_at, pack
from ilora_core.model.inputs import mixed_precision, upload
from ilora_core.model.weights import Model, unwrapped, vocabulary_size, without_head
from ilora_core.run.gradients import in_micro_batches, in_passes, micro_batches
from ilora_core.run.processes import gather, progress, rank, serve_others, world_size


def answer_loss(
    model: Model,
    batch: Sequence[Example],
    soft: Tensor | None = None,
    offsets: Offsets | None = None,
) -> Tensor:
    """Cross-entropy, summed over each answer and its end-of-text token.

    Any `offsets`, which come from `logit_offsets`, are first added to the logits.
    """
    return token_losses(model, batch, soft, offsets=offsets).sum()


def token_losses(
    model: Model,
    batch: Sequence[Example],
    soft: Tensor | None = None,
    prefix: Prefix | None = None,
    offsets: Offsets | None = None,
) -> Tensor:
    """The cross-entropy of each example's trained tokens in turn."""
    logits, tokens = answer_logits(model, batch, soft, prefix), []
    if offsets:
        logits = with_offsets(logits, batch, offsets)
    for example in batch:
        tokens += [example.prompt_ids[i] for i in example.earlier_answers] + [*example.answer_ids]
    targets = upload(tokens, logits.device)
    size = 32 if logits.is_cpu else len(logits)  # in pieces, the softmax stays in a CPU's cache
    pieces = zip(logits.split(size), targets.split(size), strict=True)
    return torch.cat([F.cross_entropy(x.float(), y, reduction="none") for x, y in pieces])


def answer_logits(
    model: Model, batch: Sequence[Example], soft: Tensor | None = None, prefix: Prefix | None = None
) -> Tensor:
    """The logits that predict each example's trained tokens in turn, as [tokens, vocabulary]."""
    model, known = unwrapped(model), prefix.length if prefix else 0
    with mixed_precision(model):
        if not is_fast(model):
            return padded.logits(model, batch, soft)
        layout = pack([example.ids[known:-1] for example in batch], model.device, prefix)
        places = []
        for example, path in zip(batch, layout.paths, strict=True):
            places += [path[i - known - 1] for i in example.trained]  # token i - 1 predicts token i
        return logits_at(model, layout, places, soft)


def hidden_states(
    model: Model, batch: Sequence[Example], soft: Tensor | None = None, layers: str = "last"
) -> Tensor:
    """The hidden state at every token of each example in turn, as [tokens, width].

    It is the "last" layer's, or those of "all" `layers` side by side. Each example has its own copy
    of a shared prefix, so no sum depends on how a batch was split.
    """
    model, all_layers = unwrapped(model), layers == "all"
    with mixed_precision(model):
        if not is_fast(model):
            return padded.states(model, batch, soft, all_layers).float()
        layout = pack([example.ids for example in batch], model.device)
        output = without_head(model)(**layout.inputs(model, soft), output_hidden_states=all_layers)
    places = upload([place for path in layout.paths for place in path], model.device)
    return padded.states_of(output).squeeze(0).index_select(0, places).float()


@torch.no_grad()
def mean_loss(
    loss_of: Callable[[list[Example]], Tensor], examples: Sequence[Example], max_tokens: int
) -> float:
    """The loss per answer token over all processes, with no gradient."""
    total = torch.zeros((), dtype=torch.float64)
    for _, loss in in_micro_batches(loss_of, loss_of, examples, max_tokens):
        total += loss.item()
    serve_others()
    dist.all_reduce(total)
    return total.item() / answer_count(examples)


# The KL divergence over a whole vocabulary, within the memory that its logits take.

_KEPT_BYTES = 2**30


def kl_divergence(target: Tensor, logits: Tensor, temperature: float = 1.0) -> Tensor:
    """KL(target ‖ model), summed over tokens, from the logits of both."""

    def of_piece(p: Tensor, q: Tensor) -> Tensor:
        log_p = (p.float() / temperature).log_softmax(-1)
        log_q = (q.float() / temperature).log_softmax(-1)
        return F.kl_div(log_q, log_p, reduction="sum", log_target=True)

    # Recomputed piece by piece for the gradient, so no softmax of the whole batch is ever held.
    size = 32 if logits.is_cpu else 256
    pieces = zip(target.split(size), logits.split(size), strict=True)
    return torch.stack([checkpoint(of_piece, p, q, use_reentrant=False) for p, q in pieces]).sum()


@torch.no_grad()
def kept_logits(
    model: Model, examples: Sequence[Example], max_tokens: int
) -> dict[Example, Tensor]:
    """Each example's `answer_logits` on the host, or none if they would take over a GiB.

    Every process computes them all, so that their number changes no rounding.
    """
    if answer_count(examples) * vocabulary_size(model) * model.dtype.itemsize > _KEPT_BYTES:
        return {}

    def logits_of(group: list[int]) -> Sequence[Tensor]:
        batch = [examples[i] for i in group]
        return answer_logits(model, batch).cpu().split([len(e.trained) for e in batch])

    passes = in_passes(model, logits_of, [len(example.ids) for example in examples], max_tokens)
    return {
        examples[i]: own for group, parts in passes for i, own in zip(group, parts, strict=True)
    }


# Passes without gradient over a set of examples, shared out over the processes.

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
    own, run = {}, partial(function, model)
    count = len(range(rank(), len(places), world_size()))
    with progress(label, count, unit="example", leave=False) if label else nullcontext() as bar:
        for batch, results in in_micro_batches(model, run, list(places), max_tokens):
            for example, value in zip(batch, results, strict=True):
                own[places[example]] = value.float().cpu()
            if bar is not None:
                bar.update(len(batch))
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
