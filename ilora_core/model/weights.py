"""A model's layers, and its trainable weights as one vector θ."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ilora_core.cli import InputError

Model = PreTrainedModel | PeftModel  # a language model, bare or with LoRA

# What each family of models calls its query and value weights, or the layer that holds both.
_QUERY_AND_VALUE = [
    ["q_proj", "v_proj"], ["query", "value"], ["q_lin", "v_lin"], ["q", "v"],
    ["c_attn"], ["query_key_value"], ["qkv_proj"], ["Wqkv"],
]  # fmt: skip


def unwrapped(model: Model) -> PreTrainedModel:
    if isinstance(model, PeftModel):
        return cast(PreTrainedModel, model.get_base_model())
    return model


def vocabulary_size(model: Model) -> int:
    """The rows of the table of input embeddings."""
    return len(cast(Tensor, model.get_input_embeddings().weight))


def decoder_layers(model: nn.Module) -> nn.ModuleList:
    """The first stack of layers in a model, which in a causal one is the only stack."""
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList))


def all_layers(model: Model) -> list[nn.Module]:
    """The decoder's layers, after the encoder's where there is one."""
    model = unwrapped(model)
    decoder = list(decoder_layers(model.get_decoder()))
    if model.config.is_encoder_decoder:
        return [*decoder_layers(model.get_encoder()), *decoder]
    return decoder


def task_type(model: Model) -> str:
    """PEFT's name for this kind of model."""
    return "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"


def lora_targets(model: Model, names: Sequence[str] | None = None) -> dict[str, Any]:
    """LoraConfig's arguments for the layers of these names, or else for queries and values."""
    linear = {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D)}
    if names and not isinstance(model, PeftModel):  # an --init-adapter keeps its own
        targets = _named_targets(model, names, linear)
    else:
        targets = _default_targets(linear)
    return {
        "target_modules": targets,
        "fan_in_fan_out": any(isinstance(module, Conv1D) for module in linear.values()),
        "task_type": task_type(model),
    }


def _default_targets(linear: Iterable[str]) -> list[str]:
    leaves = {name.split(".")[-1] for name in linear}
    for group in _QUERY_AND_VALUE:
        if leaves.issuperset(group):
            return list(group)
    attention = [name for name in linear if "attn" in name.lower() or "attention" in name.lower()]
    mixer_inputs = [name for name in linear if name.endswith(".in_proj")]  # of a recurrent model
    if not attention and not mixer_inputs:
        raise InputError("LoRA finds no attention weights in this --model; pass --lora-targets")
    return attention or mixer_inputs


def _named_targets(
    model: Model, names: Sequence[str], linear: Mapping[str, nn.Module]
) -> list[str]:
    """The names with all-linear spelled out. PEFT would pass over one that matches nothing."""
    head = model.get_output_embeddings()
    leaves = sorted({name.split(".")[-1] for name, layer in linear.items() if layer is not head})
    embeddings = [n for n, module in model.named_modules() if isinstance(module, nn.Embedding)]
    targets = []
    for name in names:
        if name == "all-linear":
            targets += leaves
        elif any(f".{path}".endswith(f".{name}") for path in [*linear, *embeddings]):
            targets.append(name)
        else:
            fix = f"give all-linear, or some of {' '.join(leaves)}"
            raise InputError(f"--lora-targets {name} is no linear layer of this --model; {fix}")
    return targets


def make_trainable(model: Model, lora: LoraConfig) -> Model:
    """The model with this LoRA, unless it has an --init-adapter. Rank 0 frees all its weights."""
    if isinstance(model, PeftModel):
        return model
    return get_peft_model(model, lora) if lora.r else model.requires_grad_(True)


def flatten_trainable(parameters: Iterable[nn.Parameter]) -> tuple[Tensor, Tensor]:
    """Make the trainable weights views into one vector, and their gradients into another.

    Returns both. Clear the gradient with `zero_()`: `zero_grad()` would cut the views.
    """
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    theta = torch.cat([parameter.detach().float().flatten() for parameter in trainable])
    theta.grad = grad = torch.zeros_like(theta)
    sizes = [parameter.numel() for parameter in trainable]
    parts = zip(trainable, theta.split(sizes), grad.split(sizes), strict=True)
    for parameter, values, gradient in parts:
        parameter.data = values.view_as(parameter)
        parameter.grad = gradient.view_as(parameter)
    return theta, grad


@contextmanager
def weights_swapped(theta: Tensor, other: Tensor) -> Iterator[None]:
    """Run the model with `other` as its trainable weights. Not between a forward and backward."""
    kept = theta.clone()
    theta.copy_(other)
    try:
        yield
    finally:
        theta.copy_(kept)
