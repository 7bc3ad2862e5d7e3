"""What a model needs of a device's memory, and the micro-batch that fits in the rest."""

import os
from pathlib import Path, PurePosixPath
from typing import Any

import psutil
import torch
from peft import PeftModel

from ilora_core.cli import InputError, say
from ilora_core.model.fast.cache import DECODING_FACTOR
from ilora_core.model.inputs import Setup
from ilora_core.model.targets import lora_targets
from ilora_core.model.weights import Model, all_layers, language_modules, unwrapped
from ilora_core.run.processes import world_size

_USABLE = 0.85  # the rest is for the driver, and for the allocator's gaps
_NF4_BYTES = 4.127 / 8  # a weight with its share of the doubly quantised scales (QLoRA, section 3)
_COPIES = 6  # beside a trained weight: its gradient, Adam's two moments, and three for the method
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # in cgroups v2, and in v1


def device_memory(device: torch.device) -> float:
    """This process's bytes. Total and not free ones, so that a resume rounds as the run did."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    total = min([psutil.virtual_memory().total, *_container_limits()])
    return total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def free_main_memory() -> float:
    return min([psutil.virtual_memory().available, *_container_limits()])


def _container_limits() -> list[int]:
    """The limits that Docker, Kubernetes or Slurm set on this process's cgroup or one above it."""
    if not _OWN_CGROUPS.exists():  # only Linux has them
        return []
    files = []
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller in _LIMIT_FILES:
            group = PurePosixPath(path.lstrip("/"))
            for folder in (group, *group.parents):
                files.append(_CGROUPS / controller / folder / _LIMIT_FILES[controller])
    limits = [file.read_text().strip() for file in files if file.exists()]
    return [int(limit) for limit in limits if limit != "max"]


def reserve_memory(model: Model, size: float) -> None:
    """Keep this many bytes out of the micro-batch's budget, for a method's own large tensors."""
    vars(unwrapped(model))["reserved_bytes"] = size


def token_budget(
    model: Model, setup: Setup, memory: float, most: int, for_decoding: bool = False
) -> int:
    """The tokens of a micro-batch that fit beside the weights.

    It is a first guess: a pass that runs out of memory is halved.
    """
    _require(weight_bytes(model, setup) + getattr(model, "reserved_bytes", 0), memory, setup)
    training, decoding = _token_bytes(model, setup)
    token = max(0 if for_decoding else training, DECODING_FACTOR * decoding)
    tokens = int(_spare_bytes(model, setup, memory) / token)
    return min(max(tokens // 256 * 256, 256), most)


def require_fit(model: Model, setup: Setup, memory: float, trains_all: bool) -> None:
    weights = weight_bytes(model, setup)
    _require(4 * weights if trains_all else weights, memory, setup)  # a gradient and two moments


def check_fit(model: Model, setup: Setup, memory: float, longest: int) -> None:
    """Refuse what cannot fit, and warn of what may not. `model` may be on the meta device.

    `longest` counts the tokens of the longest example to be trained on, which is never split.
    """
    require_fit(model, setup, memory, trains_all=longest > 0 and setup.trains_all_weights)
    if longest > longest_that_fits(model, setup, memory):
        fixes = [*_ways_to_shrink(setup), "a lower --max-prompt-tokens"]
        if not setup.gradient_checkpointing:
            fixes.insert(0, "--gradient-checkpointing")
        room = f"{memory / 2**30:.1f} GiB"
        say(f"An example of {longest} tokens may not fit in {room}; try {', or '.join(fixes)}")


def longest_that_fits(model: Model, setup: Setup, memory: float) -> int:
    """The tokens of the longest example that there is room to train on, and to decode."""
    token = max(_token_bytes(model, setup))
    return max(int(_spare_bytes(model, setup, memory) / token), 0)


def _spare_bytes(model: Model, setup: Setup, memory: float) -> float:
    trained = setup.lora_rank * sum(map(sum, _lora_shapes(model, setup)))
    if setup.trains_all_weights:
        trained = model.num_parameters()
    elif isinstance(model, PeftModel):
        trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    fixed = weight_bytes(model, setup) + _COPIES * 4 * trained + getattr(model, "reserved_bytes", 0)
    return _USABLE * memory - fixed


def weight_bytes(model: Model, setup: Setup) -> float:
    """The weights that one process holds, whether they are quantised or sharded yet or not."""
    layers = all_layers(model)
    in_layers = {id(weight) for layer in layers for weight in layer.parameters()}
    splittable = whole = 0.0
    for name, weight in model.named_parameters():
        size = weight.numel() * weight.element_size()
        if id(weight) not in in_layers or "lora_" in name:
            whole += size
        elif hasattr(weight, "quant_state"):  # two weights to a byte
            splittable += 2 * size * _NF4_BYTES
        elif setup.quantize and weight.ndim == 2:
            splittable += weight.numel() * _NF4_BYTES
        else:
            splittable += size
    if setup.shard and world_size() > 1:
        gathered = 2 * splittable / len(layers)  # the layer at work, and the buffer that it came in
        return whole + splittable / world_size() + gathered
    return whole + splittable


def _token_bytes(model: Model, setup: Setup) -> tuple[float, float]:
    """What a token takes in training, and in decoding."""
    config, size = model.config.get_text_config(), model.dtype.itemsize
    width, depth = config.hidden_size, len(all_layers(model))
    inner = getattr(config, "intermediate_size", None) or getattr(config, "d_ff", 4 * width)
    if isinstance(inner, list):  # one for each layer
        inner = max(inner)
    lora_inputs = sum(inputs for inputs, _ in _lora_shapes(model, setup)) / depth
    # For its backward pass a layer keeps at most, per token: in float32 the inputs of two norms and
    # of each LoRA; queries, keys, values and their result; and three feed-forward vectors.
    layer = 4 * (2 * width + max(lora_inputs, 2 * width)) + size * (4 * width + 3 * inner)
    kept = 2 * layer + depth * size * width if setup.gradient_checkpointing else depth * layer
    # A KL holds two models' logits, and in float32 their log-probabilities and a gradient.
    logits = (2 * size + 3 * 4) * config.vocab_size
    cache = size * (2 * depth * width + 4 * width + 3 * inner)
    return kept + logits, cache


def _lora_shapes(model: Model, setup: Setup) -> list[tuple[int, int]]:
    """The inputs and outputs of each layer that has a LoRA, or is going to get one."""
    if isinstance(model, PeftModel):
        layers = [module for module in model.modules() if getattr(module, "lora_A", None)]
    elif setup.lora_rank and setup.lora_targets:
        names = tuple(
            f".{name}" for name in lora_targets(model, setup.lora_targets)["target_modules"]
        )
        layers = [
            module for name, module in language_modules(model).items() if f".{name}".endswith(names)
        ]
    else:  # on queries and values alone, which `_token_bytes` allows for anyway
        layers = []
    sized: list[Any] = [layer for layer in layers if hasattr(layer, "in_features")]
    return [(layer.in_features, layer.out_features) for layer in sized]


def _require(needed: float, memory: float, setup: Setup) -> None:
    if needed > memory:
        sizes = f"at least {needed / 2**30:.1f} GiB, and a process has {memory / 2**30:.1f} GiB"
        fixes = [*_ways_to_shrink(setup), "a smaller --model"]
        raise InputError(f"--model {setup.name} needs {sizes}; try {', or '.join(fixes)}")


def _ways_to_shrink(setup: Setup) -> list[str]:
    if setup.trains_all_weights:
        return ["LoRA (--lora-rank 8)"]
    fixes = ["--dtype bfloat16"] if setup.dtype == "float32" else []
    if setup.shard:
        return [*fixes, "more processes, each on its own GPU"]
    if setup.quantize:
        return [*fixes, "--shard on several GPUs in place of --quantize"]
    return [*fixes, "--quantize nf4", "--shard on several GPUs"]
