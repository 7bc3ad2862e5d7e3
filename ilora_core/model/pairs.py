"""A new LoRA pair for each task, with the earlier pairs frozen beside it in a method's `state`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import torch
from peft.tuners.lora import Linear, LoraLayer
from safetensors.torch import save_file
from torch import Tensor, nn

from ilora_core.cli import InputError
from ilora_core.model.saving import save_adapter
from ilora_core.model.weights import Model


def lora_matrices(model: Model) -> dict[str, nn.Linear]:
    """LoRA's A in each linear layer, by the layer's name. Embeddings are left out."""
    if any(type(module).__name__ == "ParamWrapper" for module in model.modules()):
        attention = {
            name.split(".")[-1] for name, m in model.named_modules() if _is_attention(name, m)
        }
        raise InputError(
            "this method works on each layer's own LoRA pair, but those of experts are stacked in "
            f"one; pass --lora-targets {' '.join(sorted(attention)) or 'with attention layers'}"
        )
    return {
        name.removesuffix(".lora_A.default"): module
        for name, module in model.named_modules()
        if name.endswith(".lora_A.default") and isinstance(module, nn.Linear)
    }


def _is_attention(name: str, module: nn.Module) -> bool:
    return isinstance(module, Linear) and "attn" in name


def lora_layers(model: Model) -> dict[str, Linear]:
    """The layers with LoRA, by name. Only linear ones can have several pairs."""
    names = [name for name, module in model.named_modules() if isinstance(module, LoraLayer)]
    if others := set(names) - lora_matrices(model).keys():
        raise InputError(f"--lora-targets: {min(others)} is no linear layer; leave it out")
    return {name: cast(Linear, model.get_submodule(name)) for name in names}


def no_pairs(layers: dict[str, Linear]) -> dict[str, Tensor]:
    """The earlier pairs before the first task: a pair of rank 0 for each layer."""
    return {key: weight.narrow(axis, 0, 0).clone() for key, weight, axis in _matrices(layers)}


def add_earlier(
    state: dict[str, Tensor], name: str, layer: Linear, inputs: tuple[Tensor], output: Tensor
) -> Tensor:
    """A hook that adds the frozen pairs' update, Σ B_i·A_i·x, to a LoRA layer's output."""
    A, B = state[f"{name}.lora_A.weight"], state[f"{name}.lora_B.weight"]
    return output + (layer.scaling["default"] * (inputs[0].float() @ A.T) @ B.T).to(output.dtype)


def all_pairs(layers: dict[str, Linear], state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The earlier pairs and the new one as one pair of the summed rank, under PEFT's names."""
    return {key: torch.cat([state[key], new], axis) for key, new, axis in _matrices(layers)}


def _matrices(layers: dict[str, Linear]) -> Iterator[tuple[str, Tensor, int]]:
    """Each A and B in training, with its name in a PEFT adapter and the axis of its rank."""
    for name, layer in layers.items():
        for part, axis in (("lora_A", 0), ("lora_B", 1)):
            yield f"{name}.{part}.weight", getattr(layer, part)["default"].weight.detach(), axis


def save_pairs(model: Model, pairs: dict[str, Tensor], count: int, folder: Path) -> None:
    """Write `count` pairs a layer, from `all_pairs`, as one PEFT adapter."""
    save_adapter(model, folder)
    save_file(pairs, folder / "adapter_model.safetensors")
    path = folder / "adapter_config.json"
    config = json.loads(path.read_text(encoding="utf-8"))
    config |= {key: count * config[key] for key in ("r", "lora_alpha")}  # alpha / r stays
    path.write_text(json.dumps(config, indent=2), encoding="utf-8")
