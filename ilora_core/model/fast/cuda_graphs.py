"""Decoding under --compile: a step's kernels are recorded once, and replayed in one call.

Launching them one by one from Python takes several times as long as a GPU needs to run them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from ilora_core.model.fast.cache import Cache
from ilora_core.model.inputs import upload
from ilora_core.model.weights import Model

# Their layers never ask the device for a value, as a mixture of experts does.
_RECORDABLE = ("llama", "mistral", "qwen2", "qwen3", "granite", "gpt2", "gpt_neox")
_PLAIN_STEPS = 4  # recording costs about as much, so short answers go without


def can_replay(model: Model) -> bool:
    rope = (getattr(model.config, "rope_parameters", None) or {}).get("rope_type")
    is_static = model.config.model_type in _RECORDABLE and rope != "dynamic"
    is_sharded = any(isinstance(module, FSDPModule) for module in model.modules())
    is_wanted = model.device.type == "cuda" and hasattr(model, "is_compiled")
    return is_wanted and is_static and not is_sharded


class GraphedCache(Cache):
    """A recording has fixed shapes: one token a row, and all the cache's columns."""

    drafts_a_step = 0
    _steps = _rows = 0

    def step(self, ids: Tensor, columns: Sequence[range]) -> Tensor:
        self._steps += 1
        if self._steps <= _PLAIN_STEPS:
            return super().step(ids, columns)
        is_stale = not self._rows or len(ids) <= self._rows // 4  # most of its rows have ended
        self._rows = len(ids) if is_stale else self._rows
        places = [(row, own.start, row) for row, own in enumerate(columns)]
        places += [(row, 0, row) for row in range(len(ids), self._rows)]  # in ended rows' places
        if is_stale:
            self._record(ids.clone(), upload(places, ids.device))
        self._ids[: len(ids)] = ids
        self._places.copy_(upload(places, ids.device))
        self._graph.replay()
        return self._logits[: len(ids)]

    def _record(self, ids: Tensor, places: Tensor) -> None:
        self._ids, self._places = ids, places
        self._table = torch.arange(len(ids), device=ids.device)[:, None]
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):  # NCCL has threads
            self._logits = self._forward(self._ids, self._places, self._table, self.columns)
