"""Load a frozen model: in 32, 16 or 4 bits, whole or sharded, with or without an adapter."""

from __future__ import annotations

import argparse
import importlib.util
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, BitsAndBytesConfig

from ilora_core.data.added_flags import with_added_flags
from ilora_core.data.cli import InputError, loading, say
from ilora_core.data.examples import Task
from ilora_core.model import adapters, checks
from ilora_core.model.kernels import compile_layers, use_faster_layers
from ilora_core.model.memory import check_fit, device_memory, micro_batch_tokens
from ilora_core.model.packing import use_fast_path
from ilora_core.model.sharding import load_sharded
from ilora_core.model.tokenizer import load_config, load_tokenizer
from ilora_core.model.weights import Model, all_layers, lora_targets, vocabulary_size
from ilora_core.run.processes import device, world_size


def load_base_model(args: argparse.Namespace, tasks: Sequence[Task], soft_tokens: int = 0) -> Model:
    """The frozen base model, with any --init-adapter, on this process's device. Dropout is off.

    `soft_tokens` is the room that the method needs before each prompt.
    """
    args = with_added_flags(args)
    _check_flags(args, soft_tokens)
    model = load_with_adapter(args, tasks, soft_tokens, args.init_adapter, will_train=True)
    head = model.get_output_embeddings()
    trains_head = args.lora_rank == 0 or "lm_head" in (args.lora_targets or [])
    trains_head |= any(weight.requires_grad for weight in head.parameters())
    if getattr(args, "chat_template", False) and not trains_head:
        checks.check_end_token(head.weight, load_tokenizer(args), args.model)
    return model


def load_with_adapter(
    args: argparse.Namespace,
    tasks: Sequence[Task],
    soft_tokens: int = 0,
    adapter: str | Path | None = None,
    will_train: bool = False,
) -> Model:
    """--model with this adapter or none. All that can be checked is, before any weight is read."""
    args = with_added_flags(args)
    target = device(args.device)
    is_sharded = args.shard and world_size() > 1
    trains_base = args.lora_rank == 0
    if adapter:
        adapters.check_adapter(adapter, args.model, bool(args.quantize), args.shard)
        trains_base = adapters.trains_base_weights(adapters.read_adapter_config(adapter))
    dtype = "float32" if trains_base else args.dtype  # small updates would round away in 16 bits
    is_mixed = dtype != args.dtype and args.mixed_precision

    config = load_config(args.model)
    auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    with loading(f"--model {args.model}"), torch.device("meta"):  # the shapes, with no weights
        outline = auto_class.from_config(config, dtype=dtype, trust_remote_code=False)
    checks.check_positions(config, tasks, soft_tokens, args.max_answer_tokens or 0)
    rows = adapters.saved_embedding_rows(outline, adapter) if adapter else None
    checks.check_tokens(tasks, rows or vocabulary_size(outline), args.model)
    if args.lora_targets and will_train:
        lora_targets(outline, args.lora_targets)
    if not hasattr(config, "quantization_config"):  # else the outline's sizes are not its own
        lengths = [soft_tokens + len(e.ids) for task in tasks for e in task.train if will_train]
        check_fit(outline, args, device_memory(target), max(lengths, default=0))
    elif args.shard or args.quantize:
        flag = "--shard" if args.shard else "--quantize"
        raise InputError(f"--model {args.model} is quantised already; leave out {flag}")

    if args.dtype == "bfloat16" and target.type == "cpu" and not _cpu_has_bfloat16():
        say("This processor only emulates bfloat16: --dtype float32 is several times as fast")
    precision = f"{dtype}, computing in {args.dtype}," if is_mixed else args.quantize or dtype
    say(f"Loading {args.model} in {precision} on {target} (the first use downloads it)")
    read = partial(_from_pretrained, auto_class, args.model, dtype=getattr(torch, dtype))
    if args.quantize:
        model = read(device_map=target, quantization_config=nf4_config(getattr(torch, args.dtype)))
    elif is_sharded:
        model = load_sharded(read, outline, target)
    else:
        model = read(device_map=target)  # so that no whole copy passes through main memory
    checks.check_finite(model, f"--model {args.model}")
    model = _frozen_and_fast(model, args)
    if is_mixed:
        vars(model)["autocast_dtype"] = getattr(torch, args.dtype)
    if adapter:
        model = adapters.with_adapter(model, adapter)
        checks.check_finite(model, f"the adapter {adapter}", trainable_only=True)
    return model


def _check_flags(args: argparse.Namespace, soft_tokens: int) -> None:
    if soft_tokens and (args.lora_rank == 0 or args.init_adapter or args.already_learned):
        flags = "--lora-rank 0, --init-adapter and --already-learned"
        raise InputError(f"a prompt method trains no weights and has no memory; leave out {flags}")
    if args.init_adapter and args.lora_rank == 0:
        raise InputError("--init-adapter trains that adapter alone; leave out --lora-rank 0")
    if args.quantize and args.shard:
        raise InputError("--shard cannot split 4-bit weights; leave out --shard or --quantize")
    if args.lora_rank == 0 and (args.quantize or args.shard):
        flag = "--quantize" if args.quantize else "--shard"
        raise InputError(f"{flag} is for frozen weights; leave out --lora-rank 0 or {flag}")
    if args.shard and world_size() == 1:
        say("--shard has no effect on one process; start several with torchrun --nproc-per-node")
    if args.lora_targets and (args.init_adapter or args.lora_rank == 0):
        say("--lora-targets has no effect with --init-adapter or --lora-rank 0")


def _from_pretrained(auto_class: Any, name: str, **options: Any) -> Model:
    transformers.logging.disable_progress_bar()
    with loading(f"--model {name}"):
        model, report = auto_class.from_pretrained(
            name,
            trust_remote_code=False,
            use_kernels=False,  # else, on CUDA, it downloads code from the Hub and runs it
            output_loading_info=True,
            **options,
        )
        if report["missing_keys"]:  # Transformers would fill them with noise
            raise ValueError(f"its files lack the weight {min(report['missing_keys'])}")
    return model


def nf4_config(dtype: torch.dtype) -> BitsAndBytesConfig:
    """QLoRA's frozen weights (Dettmers et al., 2023): NF4, with the scales quantised too."""
    if importlib.util.find_spec("bitsandbytes") is None:
        raise InputError("--quantize needs the extra `quantize`; run pip install bitsandbytes")
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )


def _frozen_and_fast(model: Model, args: argparse.Namespace) -> Model:
    model = model.eval().requires_grad_(False)
    for module in model.modules():
        # On such a CPU, bitsandbytes repacks a 4-bit layer in eval mode for a kernel that has no
        # gradient, and training then learns nothing, with no error.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    use_faster_layers(model)
    reason = use_fast_path(model)
    if reason and not model.config.is_encoder_decoder:
        say(f"Taking the padded path, which is slower: {reason}")
    is_cpu_bfloat16 = model.device.type == "cpu" and model.dtype == torch.bfloat16
    if model.config.is_encoder_decoder and is_cpu_bfloat16:
        model.set_attn_implementation("eager")  # there, the fused kernel's backward is the slower
    if args.compile and reason:
        say(f"--compile has no effect: {reason}")
    elif args.compile:
        compile_layers(model)
    if args.gradient_checkpointing:  # Transformers' own switch needs training mode, so dropout
        for layer in all_layers(model)[:-1]:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return model


def _cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def load_model(args: argparse.Namespace, tasks: Sequence[Task], soft_tokens: int = 0) -> Model:
    """`load_base_model`, which also fills in an unset `args.micro_batch_tokens`."""
    model = load_base_model(args, tasks, soft_tokens)
    args.micro_batch_tokens = micro_batch_tokens(model, args)
    return model


def prepare(model: Model, args: argparse.Namespace) -> Model:
    """Freeze a stock model and make it fast. It also fills in `args.micro_batch_tokens`."""
    model = _frozen_and_fast(model, with_added_flags(args))
    args.micro_batch_tokens = micro_batch_tokens(model, args)
    return model
