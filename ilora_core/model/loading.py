"""Load a frozen model: in 32, 16 or 4 bits, whole or sharded, with or without an adapter."""

import importlib.util
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    BitsAndBytesConfig,
    PreTrainedConfig,
)

from ilora_core.cli import InputError, loading, say
from ilora_core.data.examples import Task
from ilora_core.model import adapters, checks
from ilora_core.model.fast.compiling import compile_layers
from ilora_core.model.fast.kernels import use_faster_layers
from ilora_core.model.fast.packing import use_fast_path
from ilora_core.model.memory import check_fit, device_memory
from ilora_core.model.setup import Setup
from ilora_core.model.sharding import load_sharded
from ilora_core.model.tokenizer import load_config
from ilora_core.model.weights import Model, all_layers, lora_targets, vocabulary_size
from ilora_core.run.processes import world_size


def load_model(
    setup: Setup,
    tasks: Sequence[Task],
    answer_tokens: int,
    soft_tokens: int = 0,
    adapter: str | Path | None = None,
    lora_names: Sequence[str] | None = None,
) -> Model:
    """The frozen model, with this adapter or none. It checks all it can before reading a weight.

    `soft_tokens` is the room needed before each prompt. `lora_names` is None unless it will train.
    """
    name, will_train = setup.name, lora_names is not None
    trains_base = setup.trains_all_weights
    if adapter:
        adapters.check_adapter(adapter, bool(setup.quantize), setup.shard)
        adapters.check_base(adapter, name, setup.revision)
        if setup.as_published:
            adapters.check_repeatable(adapter)
        trains_base = adapters.trains_base_weights(adapters.read_adapter_config(adapter))
    dtype = "float32" if trains_base else setup.dtype  # small updates would round away in 16 bits
    is_mixed = dtype != setup.dtype and setup.mixed_precision

    outline = load_outline(name, setup.revision, dtype)
    config = outline.config
    checks.check_positions(config, tasks, soft_tokens, answer_tokens)
    rows = adapters.saved_embedding_rows(outline, adapter) if adapter else None
    checks.check_tokens(tasks, rows or vocabulary_size(outline), name)
    if lora_names:
        lora_targets(outline, lora_names)
    if not hasattr(config, "quantization_config"):  # else the outline's sizes are not its own
        lengths = [soft_tokens + len(e.ids) for task in tasks for e in task.train if will_train]
        check_fit(outline, setup, device_memory(setup.device), max(lengths, default=0))
    elif setup.shard or setup.quantize:
        flag = "--shard" if setup.shard else "--quantize"
        raise InputError(f"--model {name} is quantised already; leave out {flag}")

    if setup.dtype == "bfloat16" and setup.device.type == "cpu" and not _cpu_has_bfloat16():
        say("This processor only emulates bfloat16: --dtype float32 is several times as fast")
    precision = f"{dtype}, computing in {setup.dtype}," if is_mixed else setup.quantize or dtype
    say(f"Loading {name} in {precision} on {setup.device} (the first use downloads it)")
    read = partial(
        read_weights, name, setup.revision, dtype, setup.dtype if setup.quantize else None
    )
    if setup.shard and world_size() > 1:
        model = load_sharded(read, outline, setup.device)
    else:
        model = read(device_map=setup.device)  # so that no whole copy passes through main memory
    checks.check_finite(model, f"--model {name}")
    model = frozen_and_fast(model, setup)
    if is_mixed:
        vars(model)["autocast_dtype"] = getattr(torch, setup.dtype)
    if adapter:
        model = adapters.with_adapter(model, adapter)
        checks.check_finite(model, f"the adapter {adapter}", trainable_only=True)
    return model


def _auto_class(config: PreTrainedConfig) -> Any:
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


def load_outline(name: str, revision: str | None, dtype: str) -> Model:
    """The model's shapes, with no weights."""
    config = load_config(name, revision)
    with loading(f"--model {name}"), torch.device("meta"):
        return _auto_class(config).from_config(config, dtype=dtype, trust_remote_code=False)


def read_head(name: str, revision: str | None) -> Tensor | None:
    """The weights of the vocabulary head, read without the layers. None if they are quantised."""
    outline = load_outline(name, revision, "float32")
    if hasattr(outline.config, "quantization_config"):
        return None
    tables = outline.get_input_embeddings().weight, outline.get_output_embeddings().weight
    weights = outline.named_parameters(remove_duplicate=False)
    places = {key: "cpu" if any(w is table for table in tables) else "meta" for key, w in weights}
    return read_weights(name, revision, "float32", device_map=places).get_output_embeddings().weight


def read_weights(
    name: str, revision: str | None, dtype: str, nf4: str | None = None, **options: Any
) -> Model:
    """`from_pretrained`, which here runs no downloaded code, and makes up no missing weight.

    With `nf4` the layers' weights are held in 4 bits, and computed with in that type.
    """
    transformers.logging.disable_progress_bar()
    config = load_config(name, revision)
    if nf4:
        options["quantization_config"] = _nf4_config(getattr(torch, nf4))
    with loading(f"--model {name}"):
        model, report = _auto_class(config).from_pretrained(
            name,
            config=config,
            revision=revision,
            dtype=getattr(torch, dtype),
            trust_remote_code=False,
            use_kernels=False,
            output_loading_info=True,
            **options,
        )
        if report["missing_keys"]:  # Transformers would fill them with noise
            raise ValueError(f"its files lack the weight {min(report['missing_keys'])}")
    vars(model)["revision"] = revision  # for what is saved from it
    return model


def _nf4_config(dtype: torch.dtype) -> BitsAndBytesConfig:
    """QLoRA's frozen weights (Dettmers et al., 2023): NF4, with the scales quantised too."""
    if importlib.util.find_spec("bitsandbytes") is None:
        raise InputError("--quantize needs the extra `quantize`; run pip install bitsandbytes")
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )


def frozen_and_fast(model: Model, setup: Setup) -> Model:
    """Freeze a plain Transformers model, switch its dropout off, and speed it up."""
    model = model.eval().requires_grad_(False)
    for module in model.modules():
        # On such a CPU, bitsandbytes repacks a 4-bit layer in eval mode for a kernel that has no
        # gradient, and training then learns nothing, with no error.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    if not setup.compile:  # the compiler does more with the stock layers
        use_faster_layers(model)
    reason = use_fast_path(model)
    if reason and not model.config.is_encoder_decoder:
        say(f"Taking the padded path, which is slower: {reason}")
    is_cpu_bfloat16 = model.device.type == "cpu" and model.dtype == torch.bfloat16
    if model.config.is_encoder_decoder and is_cpu_bfloat16:
        model.set_attn_implementation("eager")  # there, the fused kernel's backward is the slower
    if setup.compile:
        compile_layers(model)
    if setup.gradient_checkpointing:  # Transformers' own switch needs training mode, so dropout
        for layer in all_layers(model)[:-1]:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return model


def _cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
