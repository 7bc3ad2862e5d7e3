"""--shard: each process keeps a slice of every layer's frozen weights, by FSDP2.

Only the layers are sharded. The embeddings stay whole, and LoRA is added afterwards, so FSDP2 never
sees it and θ stays one plain vector. ilora_core/run/processes.py keeps the processes in step.
"""

import ctypes
import platform
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ilora_core.model.checks import check_finite
from ilora_core.model.weights import Model, all_layers
from ilora_core.run.processes import gather_layer, number_layer

_M_MMAP_THRESHOLD = -3  # from glibc's malloc.h


def load_sharded(read: Callable[..., Model], outline: Model, device: torch.device) -> Model:
    """Read the layers one at a time, so that no process ever holds the whole model.

    `read` is `from_pretrained`, which knows each family's files and skips what is sent to "meta".
    """
    from torch.distributed.fsdp import fully_shard  # slow to import

    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # Else malloc keeps the memory of each gathered layer, and soon more than the whole model.
        ctypes.CDLL("libc.so.6").mallopt(_M_MMAP_THRESHOLD, 2**19)
    everything = dict(outline.named_parameters(remove_duplicate=False))
    in_layer = [_names_in(layer, everything) for layer in all_layers(outline)]
    model = read(device_map={name: "meta" for names in in_layer for name in names})
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    for number, layer in enumerate(all_layers(model)):
        skipped = dict.fromkeys(everything.keys() - in_layer[number], "meta")
        source = read(device_map=skipped, local_files_only=True)
        layer.load_state_dict(all_layers(source)[number].state_dict(), assign=True)
        del source
        check_finite(layer.to(device), f"layer {number} of --model {model.name_or_path}")
        fully_shard(layer.requires_grad_(False), mesh=mesh, reshard_after_forward=True)
        _gather_in_step(layer)
    return model.to(device)


def _names_in(layer: nn.Module, weights: dict[str, nn.Parameter]) -> set[str]:
    own = set(layer.parameters())
    return {name for name, weight in weights.items() if weight in own}


def _gather_in_step(layer: nn.Module) -> None:
    """Gather the layer before each pass through it, ahead of FSDP2's hooks, which then need not."""
    number = number_layer(layer)

    def gather(*_: Any) -> None:
        gather_layer(number)

    def gather_before_backward(_: nn.Module, __: Any, output: Tensor | tuple[Any, ...]) -> None:
        for part in output if isinstance(output, tuple | list) else [output]:
            if isinstance(part, Tensor) and part.requires_grad:
                part.register_hook(gather)

    layer.register_forward_pre_hook(gather, prepend=True)
    layer.register_forward_hook(gather_before_backward, prepend=True)
