"""Faster layers: by hand for a CPU, or by torch.compile."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ilora_core.cli import InputError, say
from ilora_core.model.fast.packing import Packed
from ilora_core.model.inputs import upload
from ilora_core.model.weights import Model, all_layers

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


# --compile: torch.compile on the stock layers, with one graph for all of them and every length.


def compile_layers(model: Model, backend: str = "inductor") -> None:
    """Compile the passes of training. Layers of one kind share their code, and so a graph."""
    from torch.fx.experimental import _config as shapes

    shapes.use_duck_shape = False  # sizes that are equal in the first batch need not stay so
    # A model with several kinds of layer needs more than torch's 8 graphs.
    torch._dynamo.config.recompile_limit = 64
    vars(model)["is_compiled"] = True  # so that decoding replays CUDA graphs
    has_attention = hasattr(model.config.get_text_config(), "num_attention_heads")
    for layer in all_layers(model):
        blocks = [layer]
        # Recurrence is a Python loop over the tokens, and so would need a graph for each length.
        if not has_attention or any(isinstance(part, nn.Conv1d) for part in layer.modules()):
            blocks = [b for b in layer.children() if type(b).__name__.endswith(("MLP", "RMSNorm"))]
        for block in blocks:
            compiled = torch.compile(block.forward, dynamic=True, backend=backend)
            block.forward = partial(_forward, block, block.forward, compiled)


def _forward(
    block: nn.Module,
    plain: Callable[..., Any],
    compiled: Callable[..., Any],
    states: Tensor,
    *others: Any,
    **named: Any,
) -> Any:
    """Run the block's graph, on inputs that look to it like those of any other layer and batch."""
    layout = named.get("attend")
    # A cache, or a method's hook on a weight, is one layer's own and would need its own graph.
    has_cache = layout and (not isinstance(layout, Packed) or layout.store or layout.prefix)
    hooked = [part for part in block.modules() if part._forward_hooks or part._forward_pre_hooks]
    if has_cache or any(hasattr(part, "weight") for part in hooked):
        return plain(states, *others, **named)
    named.pop("output_hidden_states", None)  # the model collects them, and no layer reads this
    if not states.requires_grad:  # as in the first layer, or in a pass without gradient
        states = states.detach().requires_grad_()
    if layout and len(layout.table) == 1:  # torch compiles anew for a size of 1
        named["attend"] = replace(layout, table=layout.table.repeat(2, 1))
    try:
        with torch.enable_grad():
            output = compiled(states, *others, **named)
    except torch._dynamo.exc.ShortenTraceback as error:  # a failed compiler, or a missing Triton
        cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
        fix = "it needs a C++ compiler, and Triton on a GPU; or else pass --no-compile"
        raise InputError(f"--compile failed ({cause}); {fix}") from error
    return output if torch.is_grad_enabled() else tree_map_only(Tensor, Tensor.detach, output)
