"""Many checkpoints hold a vision or audio tower beside the language model, which alone is tuned."""

import re

from peft import LoraConfig
from torch import nn
from transformers import PreTrainedModel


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


def move_into_language_model(
    model: PreTrainedModel, config: LoraConfig, keys: list[str]
) -> dict[str, str] | None:
    """Aim the config of an adapter that was made on the language model alone at the whole model.

    AutoModelForCausalLM drops the towers of Qwen3.5, for one, and its layers then have shorter
    names. Returns PEFT's `key_mapping` for the adapter's weights, or None if they fit as they are.
    """
    if not tower_pattern(model):
        return None
    decoder = _text_stack(model)
    children = "|".join(name for name, _ in decoder.named_children())
    short, full = rf"^model\.(?=({children})\b)", f"{_name_of(decoder, model)}."
    names = [key.removeprefix("base_model.model.") for key in keys]
    if full == "model." or not any(re.match(short, name) for name in names):
        return None
    if isinstance(config.target_modules, set):
        config.target_modules = {re.sub(short, full, name) for name in config.target_modules}
    config.exclude_modules = config.exclude_modules or tower_pattern(model)
    return {short: full, "^lm_head": _name_of(model.get_output_embeddings(), model)}
