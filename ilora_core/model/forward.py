"""A model's loss, logits and hidden states on a micro-batch, by the fast or the padded path."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ilora_core.data.examples import Example, answer_count
from ilora_core.model import padded
from ilora_core.model.fast.packing import Prefix, is_fast, logits_at, pack
from ilora_core.model.inputs import mixed_precision, upload
from ilora_core.model.towers import without_head
from ilora_core.model.weights import Model, unwrapped
from ilora_core.run.gradients import micro_batches


def answer_loss(model: Model, batch: Sequence[Example], soft: Tensor | None = None) -> Tensor:
    """Cross-entropy, summed over each answer and its end-of-text token."""
    return token_losses(model, batch, soft).sum()


def token_losses(
    model: Model, batch: Sequence[Example], soft: Tensor | None = None, prefix: Prefix | None = None
) -> Tensor:
    """The cross-entropy of each example's trained tokens in turn."""
    logits, tokens = answer_logits(model, batch, soft, prefix), []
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
    for batch in micro_batches(examples, max_tokens):
        total += loss_of(batch).item()
    dist.all_reduce(total)
    return total.item() / answer_count(examples)
