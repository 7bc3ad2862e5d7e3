"""Where and how a model runs: its set-up, and its inputs on its device and in its precision."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from ilora_core.model.weights import Model

# Which model to load, and how this process holds it.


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
    lora_rank: int = 0  # of the LoRA that it is going to get, for the estimates of memory
    lora_targets: tuple[str, ...] = ()


# Tokens to a model's inputs, on its device and in its precision.

Ids = Sequence[int]


def upload(values: ArrayLike, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Numbers as a tensor on the device, without waiting for the work in its queue."""
    on_host = torch.as_tensor(np.asarray(values), dtype=dtype)
    if device.type == "cuda":
        on_host = on_host.pin_memory()
    return on_host.to(device, non_blocking=device.type != "mps")  # MPS may read it too late


def embedded(model: Model, ids: Tensor, soft: Tensor | None) -> dict[str, Tensor]:
    """The tokens as a model's argument. Token -1 - r stands for row r of a `soft` prompt."""
    if soft is None:
        return {"input_ids": ids}
    words = model.get_input_embeddings()(ids.clamp(min=0))
    learned = F.embedding((-1 - ids).clamp(min=0), soft).to(words.dtype)
    inputs = {"inputs_embeds": torch.where(ids[..., None] < 0, learned, words)}
    decoder: Any = model.get_decoder()
    # Gemma 4 looks each token up again for every layer. There a soft token counts as token 0, the
    # padding, as the tokens of an image do.
    if hasattr(decoder, "embed_tokens_per_layer") and decoder.config.model_type == "gemma4_text":
        inputs["per_layer_inputs"] = decoder.get_per_layer_inputs(ids.clamp(min=0), None)
    return inputs


def mixed_precision(model: Model) -> AbstractContextManager[object]:
    """Autocast, for a model that trains its own weights, which then stay float32."""
    dtype = getattr(model, "autocast_dtype", None)
    return torch.autocast(model.device.type, dtype) if dtype else nullcontext()
