"""Faster layers for a model that is not compiled. None changes a result beyond rounding."""

import os
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ilora_core.cli import say
from ilora_core.model.inputs import upload
from ilora_core.model.weights import Model

_GATED_BLOCKS = ("LlamaMLP", "MistralMLP", "Qwen2MLP", "Qwen3MLP", "Qwen3_5MLP", "GraniteMLP")


@torch.no_grad()
def use_faster_layers(model: Model) -> None:
    """Put the layers below into a stock model, and take them out again if its logits change."""
    is_cpu_float32 = model.device.type == "cpu" and model.dtype == torch.float32
    is_silu = getattr(model.config.get_text_config(), "hidden_act", None) == "silu"
    gated = [m for m in model.modules() if is_silu and type(m).__name__ in _GATED_BLOCKS]
    linear = [m for m in model.modules() if is_cpu_float32 and type(m) is nn.Linear]
    if linear and _onednn_is_faster():
        for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(name, "64")  # else a kernel for each row count piles up to a GiB
    ids = upload([range(1, 7)], model.device)
    inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    stock = model(ids, **inputs).logits
    for block in gated:
        block.forward = partial(_feed_forward, block)
    for layer in linear:
        layer.__class__ = _CpuLinear
    if (model(ids, **inputs).logits - stock).norm() > 1e-3 * stock.norm():
        say("Keeping the stock layers, which are a little slower: ours change this model's logits")
        for block in gated:
            del block.forward
        for layer in linear:
            layer.__class__ = nn.Linear


@lru_cache
def _onednn_is_faster() -> bool:
    """Torch gives float32 products to MKL, which is the slower on AMD's AVX-512 cores."""
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_amd and has_avx512 and hasattr(torch.ops.mkldnn, "_linear_pointwise")


class _CpuLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        rows, weight = input.shape[:-1].numel(), self.weight
        is_plain = weight.is_cpu and weight.dtype == torch.float32 and not weight.requires_grad
        if rows and is_plain and _onednn_is_faster() and not torch.is_autocast_enabled("cpu"):
            multiply = _FrozenProduct.apply if input.requires_grad else _FrozenProduct.forward
            product = multiply(input, weight)
            return product if self.bias is None else product + self.bias
        if not 1 < rows <= 64 or self.bias is not None:
            return super().forward(input)
        # For the few rows of a decoding step, MKL computes W·xᵀ faster than x·Wᵀ.
        return (weight @ input.reshape(rows, -1).T).T.contiguous().view(*input.shape[:-1], -1)


class _FrozenProduct(torch.autograd.Function):
    """x·Wᵀ by oneDNN, whose operator has no gradient of its own."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        context.save_for_backward(inputs[1])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _FrozenProduct.apply(gradient, context.saved_tensors[0].T), None


def _feed_forward(block: Any, x: Tensor) -> Tensor:
    if block.act_fn._forward_hooks or block.act_fn._forward_pre_hooks:
        return type(block).forward(block, x)
    gated = _Gated.apply if torch.is_grad_enabled() else _Gated.forward
    return block.down_proj(gated(block.gate_proj(x), block.up_proj(x)))


class _Gated(torch.autograd.Function):
    """silu(gate)·up. It keeps two of the model's widest vectors, where autograd keeps three."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate).mul_(up)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        context.save_for_backward(*inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = context.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative, which silu_backward lacks
            s = gate.sigmoid()
            return gradient * up * s * (1 + gate * (1 - s)), gradient * gate * s
        return torch.ops.aten.silu_backward(gradient, gate).mul_(up), F.silu(gate) * gradient
