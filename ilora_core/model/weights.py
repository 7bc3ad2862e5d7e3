"""A model's layers and towers, and its trainable weights as one vector θ."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import cast

import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from transformers import PreTrainedModel

from ilora_core.cli import InputError

# Many checkpoints hold a vision or audio tower beside the language model, which alone is tuned.

_PEFT = "base_model.model."  # what PEFT puts before the name of each weight


def has_towers(model: PreTrainedModel) -> bool:
    config = model.config
    return not config.is_encoder_decoder and config.get_text_config() is not config


def _name_of(part: nn.Module, model: PreTrainedModel) -> str:
    return next(name for name, module in model.named_modules() if module is part)


def _text_stack(model: PreTrainedModel) -> nn.Module:
    """The module that holds the embeddings and the layers for text."""
    return model.get_submodule(_name_of(model.get_input_embeddings(), model).rpartition(".")[0])


def without_head(model: PreTrainedModel) -> nn.Module:
    """The part that turns tokens into hidden states. Llama 4's `base_model` is the whole model."""
    return _text_stack(model) if model.base_model is model else model.base_model


def tower_pattern(model: PreTrainedModel) -> str | None:
    """A regular expression for the names of all modules outside the language model and its head."""
    if not has_towers(model) or model.get_decoder() is model:
        return None
    parts = model.get_decoder(), model.get_output_embeddings()
    names = "|".join(re.escape(_name_of(part, model)) for part in parts)
    return rf"(?!({names})(\.|$)).*"


def language_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The modules that text passes through, by name."""
    towers = tower_pattern(model)
    return {n: m for n, m in model.named_modules() if not (towers and re.fullmatch(towers, n))}


def tower_layers(model: PreTrainedModel) -> list[str]:
    """The names of the linear layers in the towers, and in what joins them to the text."""
    language = language_modules(model)
    return [n for n, m in model.named_modules() if isinstance(m, nn.Linear) and n not in language]


def without_tower_names(name: str) -> str:
    """A weight's name as it is in the language model alone."""
    return name.replace("language_model.", "")


def _renaming(model: PreTrainedModel, keys: Iterable[str]) -> dict[str, str]:
    """Patterns that make a language model's names into those in the whole model, with its towers.

    AutoModelForCausalLM drops the towers of Qwen3.5, for one, and its layers then have shorter
    names. There is no pattern if these `keys` of an adapter fit as they are.
    """
    if not tower_pattern(model):
        return {}
    decoder = _text_stack(model)
    children = "|".join(name for name, _ in decoder.named_children())
    short, full = rf"^model\.(?=({children})\b)", f"{_name_of(decoder, model)}."
    if full == "model." or not any(re.match(short, key.removeprefix(_PEFT)) for key in keys):
        return {}
    return {short: full, "^lm_head": _name_of(model.get_output_embeddings(), model)}


def _renamed(key: str, renaming: dict[str, str]) -> str:
    name = key.removeprefix(_PEFT)
    for short, full in renaming.items():
        name = re.sub(short, full, name)
    return _PEFT + name if key.startswith(_PEFT) else name


def as_named_in(model: PreTrainedModel, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Weights that may be from the language model alone, under the whole model's names."""
    renaming = _renaming(model, weights)
    return {_renamed(key, renaming): weight for key, weight in weights.items()}


def move_into_language_model(
    model: PreTrainedModel, config: LoraConfig, keys: list[str]
) -> dict[str, str] | None:
    """Aim the config of an adapter that was made on the language model alone at the whole model.

    Returns PEFT's `key_mapping` for the adapter's weights, or None if they fit as they are.
    """
    if not (renaming := _renaming(model, keys)):
        return None
    if isinstance(config.target_modules, set):
        config.target_modules = {_renamed(name, renaming) for name in config.target_modules}
    config.exclude_modules = config.exclude_modules or tower_pattern(model)
    return renaming


# A model's layers, and its trainable weights as one vector θ.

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
            return with_fast_lora(get_peft_model(model, lora))
        except ValueError as error:
            cause = str(error).split("\n")[0].rstrip(".")
            raise InputError(f"PEFT refuses this LoRA: {cause}; change --lora-targets") from None
    for module in language_modules(model).values():
        module.requires_grad_(True)
    return model


def with_fast_lora(model: PeftModel) -> PeftModel:
    """On a CPU, compute LoRA's products in the model's bfloat16, as autocast would.

    PEFT copies each layer's input to float32, which costs a fifth of a step on short rows.
    """
    if model.device.type == "cpu" and model.dtype == torch.bfloat16:
        for layer in model.modules():
            if type(layer) is LoraLinear and not layer.lora_variant:
                layer.cast_input_dtype_enabled = False
                for matrix in [*layer.lora_A.values(), *layer.lora_B.values()]:
                    matrix.__class__ = _InInputDtype
    return model


class _InInputDtype(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(input.dtype)
        return F.linear(input, self.weight.to(input.dtype), bias)


def flatten_trainable(parameters: Iterable[nn.Parameter]) -> tuple[Tensor, Tensor]:
    """Make the trainable weights views into one vector, and their gradients into another.

    Returns both. Clear the gradient with `zero_()`, which keeps the views.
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
