"""Which of a model's weights get a LoRA."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from peft import LoraConfig, PeftModel
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ilora_core.cli import InputError
from ilora_core.model.weights import language_modules, tower_pattern

# What each family of models calls its query and value weights, or the layer that holds both.
_QUERY_AND_VALUE = [
    ["q_proj", "v_proj"], ["query", "value"], ["q_lin", "v_lin"], ["q", "v"],
    ["c_attn"], ["query_key_value"], ["qkv_proj"], ["Wqkv"],
]  # fmt: skip
# Transformers stacks all experts' weights in one tensor, and PEFT finds them by their old names.
_EXPERTS = [["gate", "gate_proj", "up_proj", "down_proj"], ["gate", "w1", "w2", "w3"]]
# PEFT allows no LoRA on out_proj in these, since Mamba's fused kernel would pass it by.
_MAMBA_FAMILIES = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


def task_type(model: PreTrainedModel | PeftModel) -> str:
    """PEFT's name for this kind of model."""
    return "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"


def lora_targets(
    model: PreTrainedModel | PeftModel, names: Sequence[str] | None = None
) -> dict[str, Any]:
    """LoraConfig's arguments for the layers of these names, or else for queries and values."""
    if isinstance(model, PeftModel):  # an --init-adapter keeps its own
        return {"task_type": task_type(model)}
    modules = language_modules(model)
    linear = {name: module for name, module in modules.items() if _is_linear(module)}
    if names:
        targets = named_targets(model, names, modules, expert_names(model))
    else:
        targets = _default_targets(linear)
    return {
        "target_modules": targets,
        "exclude_modules": tower_pattern(model),
        "fan_in_fan_out": any(isinstance(module, Conv1D) for module in linear.values()),
        "task_type": task_type(model),
    }


def _is_linear(module: nn.Module) -> bool:
    """Llama 4's router is an nn.Linear that returns a pair, to which no update can be added."""
    return isinstance(module, nn.Linear | Conv1D) and not type(module).__name__.endswith("Router")


def _leaf(name: str) -> str:
    return name.split(".")[-1]


def _default_targets(linear: Iterable[str]) -> list[str]:
    leaves = set(map(_leaf, linear))
    for group in _QUERY_AND_VALUE:
        if leaves.issuperset(group):
            return list(group)
    attention = [name for name in linear if "attn" in name.lower() or "attention" in name.lower()]
    mixer_inputs = [name for name in linear if name.endswith(".in_proj")]  # of a recurrent model
    if not attention and not mixer_inputs:
        raise InputError("LoRA finds no attention weights in this --model; pass --lora-targets")
    return attention or mixer_inputs


def expert_names(model: PreTrainedModel) -> list[str]:
    """The names that PEFT takes for this model's router and experts, if its all-linear has them."""
    if not any(name.endswith("experts.gate_up_proj") for name, _ in model.named_parameters()):
        return []
    # This is private to PEFT, so only a model with experts depends on it.
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    for names in _EXPERTS:
        trial = LoraConfig(target_modules=names)
        convert_peft_config_for_transformers(trial, model, conversions=None)
        if "gate_up_proj" in (trial.target_parameters or []):
            return names
    return []


def _all_linear(model: PreTrainedModel, modules: Mapping[str, nn.Module]) -> set[str]:
    """Each linear layer but the head: by its last name, unless another kind of module has that."""
    head = model.get_output_embeddings()
    linear = {name for name, module in modules.items() if _is_linear(module) and module is not head}
    taken = set(map(_leaf, modules.keys() - linear))
    if model.config.model_type in _MAMBA_FAMILIES:
        linear = {name for name in linear if _leaf(name) != "out_proj"}
    return {name if _leaf(name) in taken else _leaf(name) for name in linear}


def named_targets(
    model: PreTrainedModel,
    names: Sequence[str],
    modules: Mapping[str, nn.Module],
    experts: Sequence[str],
) -> list[str]:
    """The names, with the two keywords spelled out. PEFT would ignore one that matches nothing."""
    everything = sorted({*_all_linear(model, modules), *experts})
    paths = [n for n, m in modules.items() if _is_linear(m) or isinstance(m, nn.Embedding)]
    targets = []
    for name in names:
        if name == "all-linear":
            targets += everything
        elif name == "query-value":
            targets += _default_targets([n for n, m in modules.items() if _is_linear(m)])
        elif name in experts or any(f".{path}".endswith(f".{name}") for path in paths):
            targets.append(name)
        else:
            leaves = " ".join(sorted(set(map(_leaf, everything))))
            fix = f"give all-linear, query-value, or some of {leaves}"
            raise InputError(f"--lora-targets {name} is no linear layer of this --model; {fix}")
    return targets
