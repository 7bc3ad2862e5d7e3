"""Load a frozen model: in 32, 16 or 4 bits, whole or sharded, with or without an adapter."""

import contextlib
import importlib
import importlib.util
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoModelForSeq2SeqLM,
    BitsAndBytesConfig,
    PreTrainedConfig,
)

from ilora_core.cli import InputError, loading, say
from ilora_core.data.examples import Task
from ilora_core.model import adapters, checks
from ilora_core.model.fast.kernels import compile_layers, use_faster_layers
from ilora_core.model.fast.packing import use_fast_path
from ilora_core.model.inputs import Setup
from ilora_core.model.memory import check_fit, device_memory
from ilora_core.model.sharding import load_sharded
from ilora_core.model.targets import lora_targets
from ilora_core.model.tokenizer import load_config
from ilora_core.model.weights import (
    Model,
    all_layers,
    has_towers,
    tower_layers,
    unwrapped,
    vocabulary_size,
)
from ilora_core.run.processes import rank, world_size

# Keep the libraries from fetching or sending anything but the named model's own files.

_SWITCHES = {
    # For .bin weights, Transformers would ask a service on the Hub to convert the repository.
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    # A kernel from the Hub is code, which would be downloaded and run.
    "USE_HUB_KERNELS": "NO",
}


@contextlib.contextmanager
def no_unasked_downloads() -> Iterator[None]:
    """Load a model inside this block. Afterwards the libraries are as they were."""
    if find_spec("bitsandbytes") and "bitsandbytes" not in sys.modules:
        _import_bitsandbytes()
    with mock.patch.dict(os.environ, _SWITCHES):
        yield


def show_only_download_bars() -> None:
    """Transformers' switch for its own progress bars turns those of a download off too."""
    was_shown = not are_progress_bars_disabled()
    transformers.logging.disable_progress_bar()
    if was_shown and rank() == 0:
        enable_progress_bars()


def _import_bitsandbytes() -> None:
    """It has no such switch, and fetches a kernel as it is imported, which PEFT would do next."""
    with contextlib.ExitStack() as patches:
        # When it gets no kernel it uses its own, and logs advice to fetch one.
        logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
        patches.enter_context(mock.patch.object(logger, "disabled", True))
        if find_spec("kernels"):
            patches.enter_context(mock.patch("kernels.get_kernel", side_effect=ImportError))
        importlib.import_module("bitsandbytes")


# Load a frozen model: in 32, 16 or 4 bits, whole or sharded, with or without an adapter.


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
        trains_base = adapters.trains_base_weights(adapters.read_adapter_config(adapter))
    dtype = "float32" if trains_base else setup.dtype  # small updates would round away in 16 bits
    is_mixed = dtype != setup.dtype

    outline = load_outline(name, setup.revision, dtype)
    config = outline.config
    checks.check_positions(config, tasks, soft_tokens, answer_tokens)
    checks.check_soft_prompts(config, soft_tokens)
    rows = adapters.saved_embedding_rows(outline, adapter) if adapter else None
    checks.check_tokens(tasks, rows or vocabulary_size(outline), name)
    if lora_names:
        lora_targets(outline, lora_names)
    if not is_packed(config):  # else the outline's sizes are not its own
        lengths = [soft_tokens + len(e.ids) for task in tasks for e in task.train if will_train]
        check_fit(outline, setup, device_memory(setup.device), max(lengths, default=0))
    if getattr(config, "quantization_config", None) and (setup.shard or setup.quantize):
        flag = "--shard" if setup.shard else "--quantize"
        raise InputError(f"--model {name} is quantised already; leave out {flag}")

    if setup.dtype == "bfloat16" and setup.device.type == "cpu" and not cpu_has_bfloat16():
        say("This processor only emulates bfloat16: --dtype float32 is several times as fast")
    precision = f"{dtype}, computing in {setup.dtype}," if is_mixed else setup.quantize or dtype
    say(f"Loading {name} in {precision} on {setup.device} (the first use downloads it)")
    nf4 = setup.dtype if setup.quantize else None
    read = partial(read_weights, name, setup.revision, dtype, nf4)
    if setup.shard and world_size() > 1:
        model = load_sharded(read, outline, setup.device)
    else:
        model = read(device_map=setup.device)  # so that no whole copy passes through main memory
    checks.check_finite(model, f"--model {name}")
    if has_towers(unwrapped(model)):
        with loading(f"--model {name} for text alone", "choose one that needs no image or sound"):
            model(input_ids=torch.ones(1, 2, dtype=torch.long, device=model.device))
    model = frozen_and_fast(model, setup)
    if is_mixed:
        vars(model)["autocast_dtype"] = getattr(torch, setup.dtype)
    if adapter:
        model = adapters.with_adapter(model, adapter)
        checks.check_finite(model, f"the adapter {adapter}", trainable_only=True)
    return model


def is_packed(config: PreTrainedConfig) -> bool:
    """Whether the checkpoint is quantised, and stays so when it is loaded."""
    quantization = getattr(config, "quantization_config", None)
    return bool(quantization and not quantization.get("dequantize"))


def _auto_class(config: PreTrainedConfig) -> Any:
    """The loader that gives the class which the checkpoint names, with any towers that it has.

    AutoModelForCausalLM would drop some models' towers, and so rename their layers.
    """
    kind = type(config)
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    if kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForMultimodalLM
    whole: Any = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING.get(kind, None)
    is_named = whole is not None and whole.__name__ in (config.architectures or [])
    return AutoModelForMultimodalLM if is_named else AutoModelForCausalLM


def load_outline(name: str, revision: str | None, dtype: str) -> Model:
    """The model's shapes, with no weights."""
    config = load_config(name, revision)
    auto_class = _auto_class(config)
    with loading(f"--model {name}"), no_unasked_downloads(), torch.device("meta"):
        outline = auto_class.from_config(config, dtype=dtype, trust_remote_code=False)
    return outline


def read_head(name: str, revision: str | None) -> Tensor | None:
    """The weights of the vocabulary head, read without the layers. None if they are quantised."""
    outline = load_outline(name, revision, "float32")
    if getattr(outline.config, "quantization_config", None):
        return None
    tables = outline.get_input_embeddings().weight, outline.get_output_embeddings().weight
    weights = outline.named_parameters(remove_duplicate=False)
    places = {key: "cpu" if any(w is table for table in tables) else "meta" for key, w in weights}
    places |= {key: "cpu" for key, _ in outline.named_buffers()}
    # Accelerate would warn of the weights that are left out, which is what is wanted here.
    logging.getLogger("accelerate.big_modeling").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        model = read_weights(name, revision, "float32", device_map=places)
    return model.get_output_embeddings().weight


def read_weights(
    name: str,
    revision: str | None,
    dtype: str,
    nf4: str | None = None,
    **options: Any,
) -> Model:
    """`from_pretrained`, which here runs no downloaded code, and makes up no missing weight.

    With `nf4` the layers' weights are held in 4 bits, and computed with in that type.
    """
    show_only_download_bars()
    config = load_config(name, revision)
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        # Transformers 5.17 would choose torch's fused attention, which leaves Gemma 2's cap out.
        options["attn_implementation"] = "eager"
    if nf4:
        outline = load_outline(name, revision, dtype)
        options["quantization_config"] = _nf4_config(getattr(torch, nf4), outline)
    with loading(f"--model {name}"), no_unasked_downloads():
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


def _nf4_config(dtype: torch.dtype, outline: Model) -> BitsAndBytesConfig:
    """QLoRA's frozen weights (Dettmers et al., 2023): NF4, with the scales quantised too."""
    if importlib.util.find_spec("bitsandbytes") is None:
        raise InputError("--quantize needs the extra `quantize`; run pip install bitsandbytes")
    towers = tower_layers(unwrapped(outline))  # left whole, so that an export has them as they were
    return BitsAndBytesConfig(
        llm_int8_skip_modules=[*towers, "lm_head"] if towers else None,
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


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
