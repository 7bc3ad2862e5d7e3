"""Faults of a model that would spoil a run, found before it trains."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ilora_core.cli import InputError
from ilora_core.data.examples import Task


def check_positions(
    config: PreTrainedConfig, tasks: Sequence[Task], soft_tokens: int, answer_tokens: int
) -> None:
    longest = max((len(e.prompt_ids) for task in tasks for e in task.train + task.test), default=0)
    prompt, answer = soft_tokens + longest, answer_tokens + 1
    needed = max(prompt, answer) if config.is_encoder_decoder else prompt + answer
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or math.inf
    if needed > positions:
        raise InputError(
            f"--model {config.name_or_path} has {positions} positions, and the longest example may "
            f"need {needed}; lower --max-prompt-tokens or --max-answer-tokens"
        )


def check_soft_prompts(config: PreTrainedConfig, soft_tokens: int) -> None:
    if soft_tokens and config.get_text_config().model_type == "gemma3n_text":
        raise InputError(
            f"--model {config.name_or_path} looks each token up again in every layer, which a soft "
            "prompt cannot do; choose a LoRA method, or another model"
        )


def check_tokens(tasks: Sequence[Task], embeddings: int, name: str) -> None:
    for task in tasks:
        highest = max((max(e.ids, default=0) for e in task.train + task.test), default=0)
        if highest >= embeddings:
            raise InputError(
                f"the tokenizer of --model {name} has more tokens than the model's {embeddings} "
                f"embeddings, and {task.name} uses token {highest}; call "
                "resize_token_embeddings(len(tokenizer)) on the model, and save it again"
            )


def check_finite(module: nn.Module, what: str, trainable_only: bool = False) -> None:
    for name, weight in module.named_parameters():
        if weight.numel() == 0 or (trainable_only and not weight.requires_grad):
            continue
        if hasattr(weight, "to_local"):  # a shard, whose layer was checked while it was whole
            continue
        values = weight.detach()
        if hasattr(weight, "quant_state"):  # in 4 bits, a NaN shows in the scales
            state = weight.quant_state
            values = state.offset if state.nested else state.absmax
        if values.dtype.itemsize > 1 and not torch.stack(values.aminmax()).isfinite().all():
            fix = "download or save it again, or use an earlier checkpoint"
            raise InputError(f"{what} has NaN or infinite values in the weight {name}; {fix}")


def check_logits(logits: Tensor) -> None:
    """After an overflow a model still picks a token, and that would be scored as its answer."""
    if not logits.isfinite().all():
        fix = "if --dtype is float16 they overflow it, so use bfloat16 or float32 in a new run"
        raise InputError(f"the model's logits are not finite; {fix}")


@torch.no_grad()
def is_trained_token(head: Tensor, token: int) -> bool:
    """Many a base model has a chat template, but has never seen the token that closes a turn.

    Its row of the frozen head is then zero, or that of the other unused tokens, so no hidden state
    can single it out. In SmolLM2-135M the gap is 1.5% of a row's length, and 14% once instructed.
    """
    row = head[token].float()
    gaps = torch.cat([(part.float() - row).norm(dim=1) for part in head.split(4096)])
    gaps[token] = row.norm()
    return bool(gaps.min() >= 0.05 * head.norm(dim=1).float().mean())
