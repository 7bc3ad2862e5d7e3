"""--compile: torch.compile on the stock layers, with one graph for all of them and every length."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ilora_core.cli import InputError
from ilora_core.model.fast.packing import Packed
from ilora_core.model.weights import Model, all_layers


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
    except torch._dynamo.exc.BackendCompilerFailed as error:
        cause = str(error.inner_exception).strip().partition("\n")[0]
        fix = "it needs a C++ compiler, and Triton on a GPU; or else pass --no-compile"
        raise InputError(f"--compile failed ({cause}); {fix}") from error
    return output if torch.is_grad_enabled() else tree_map_only(Tensor, Tensor.detach, output)
