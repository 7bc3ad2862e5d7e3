"""A model's layers, and its trainable weights as one vector θ."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import cast

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn
from transformers import PreTrainedModel

from ilora_core.cli import InputError
from ilora_core.model.towers import has_towers, language_modules

Model = PreTrainedModel | PeftModel  # a language model, bare or with LoRA


def unwrapped(model: Model) -> PreTrainedModel:
    if isinstance(model, PeftModel):
        return cast(PreTrainedModel, model.get_base_model())
    return model


def vocabulary_size(model: Model) -> int:
    """The rows of the table of input embeddings."""
    return len(cast(Tensor, model.get_input_embeddings().weight))


def decoder_layers(model: nn.Module) -> nn.ModuleList:
    """The first stack of layers in a model, which in a causal one is the only stack for text."""
    if isinstance(model, PreTrainedModel) and has_towers(model):
        model = model.get_decoder()
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList))


def all_layers(model: Model) -> list[nn.Module]:
    """The decoder's layers, after the encoder's where there is one."""
    model = unwrapped(model)
    decoder = list(decoder_layers(model.get_decoder()))
    if model.config.is_encoder_decoder:
        return [*decoder_layers(model.get_encoder()), *decoder]
    return decoder


def end_tokens(model: Model, end: int) -> list[int]:
    """The token that answers are trained to end with, and then the model's own end tokens."""
    own = model.generation_config.eos_token_id
    tokens = [end, *(own if isinstance(own, list) else [own])]
    return [token for token in dict.fromkeys(tokens) if token is not None]


def make_trainable(model: Model, lora: LoraConfig) -> Model:
    """The model with this LoRA, unless it has an --init-adapter. Rank 0 frees its own weights."""
    if isinstance(model, PeftModel):
        return model
    if lora.r:
        try:
            return get_peft_model(model, lora)
        except ValueError as error:
            cause = str(error).split("\n")[0].rstrip(".")
            raise InputError(f"PEFT refuses this LoRA: {cause}; change --lora-targets") from None
    modules = language_modules(model).values() if getattr(model, "as_published", True) else [model]
    for module in modules:
        module.requires_grad_(True)
    return model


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
