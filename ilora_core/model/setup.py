"""Which model to load, and how this process holds it."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Setup:
    name: str  # a Hugging Face name, or a folder
    device: torch.device
    revision: str | None = None  # of a Hub model
    dtype: str = "float32"
    quantize: str | None = None
    shard: bool = False
    compile: bool = False
    gradient_checkpointing: bool = False
    trains_all_weights: bool = False  # and not a LoRA beside frozen ones
    mixed_precision: bool = True  # weights that train are float32, yet the passes are in `dtype`
    as_published: bool = True  # False for a run from before towers and experts were told apart
