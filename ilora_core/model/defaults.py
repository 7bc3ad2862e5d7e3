"""The defaults that depend on the model: its chat template, its longest example and its rates."""

from collections.abc import Sequence
from pathlib import Path

import torch
from peft import PeftModel

from ilora_core.data.template import PLAIN_TEMPLATE
from ilora_core.model.checks import is_trained_token
from ilora_core.model.inputs import Setup
from ilora_core.model.loading import cpu_has_bfloat16, is_packed, load_outline, read_head
from ilora_core.model.memory import device_memory, longest_that_fits, require_fit
from ilora_core.model.tokenizer import load_config, load_tokenizer
from ilora_core.model.weights import Model, all_layers, vocabulary_size


def is_chat_model(name: str, revision: str | None, adapter: str | Path | None = None) -> bool:
    """Whether the model has a chat template, and was trained to close a turn as that does."""
    template = load_tokenizer(name, revision, chat_template=False).chat_template
    if adapter and load_tokenizer(name, revision, False, adapter).chat_template != template:
        return True  # the adapter was trained with a template of its own
    if not template or PLAIN_TEMPLATE in template:
        return False
    end_of_turn = load_tokenizer(name, revision, chat_template=True).eos_token_id
    head = read_head(name, revision)
    return head is None or is_trained_token(head, end_of_turn)


def context_length(name: str, revision: str | None) -> int:
    """The model's positions. T5 and recurrent models have no fixed number, and get a usual one."""
    config = load_config(name, revision).get_text_config()
    usual = getattr(config, "n_positions", 512) if config.is_encoder_decoder else 8192
    return getattr(config, "max_position_embeddings", None) or usual


def require_room(setup: Setup) -> None:
    """Refuse a model that cannot fit, before any of its weights is downloaded."""
    outline = load_outline(setup.name, setup.revision, setup.dtype)
    if not is_packed(outline.config):
        require_fit(outline, setup, device_memory(setup.device), setup.trains_all_weights)


def better_dtype(setup: Setup) -> str | None:
    """The type that suits this model, where that is not the usual one for its device."""
    config = load_config(setup.name, setup.revision)
    # These were trained in bfloat16, and their activations outgrow float16's 65,504.
    if setup.dtype == "float16" and config.model_type.startswith(("gemma", "gpt_oss", "t5", "mt5")):
        return "float32"
    if setup.device.type == "cpu" and cpu_has_bfloat16() and not setup.trains_all_weights:
        # Rounding would harm a model that has more bits, and a narrow one would gain no time.
        is_wide = getattr(config.get_text_config(), "hidden_size", 0) >= 512
        if config.dtype == torch.bfloat16 and is_wide:
            return "bfloat16"
    return None


def longest_example(setup: Setup) -> int:
    """The most tokens that fit both the model's context and the device's memory."""
    outline = load_outline(setup.name, setup.revision, setup.dtype)
    fitting = longest_that_fits(outline, setup, device_memory(setup.device))
    # Where little fits, the run names the flags that save memory, and does not cut the data away.
    return min(context_length(setup.name, setup.revision), max(fitting, 1024))


def lora_rate(model: Model, targets: Sequence[str] | None = None) -> float:
    """A wider model takes a lower rate: 2e-3 for SmolLM2-135M, and 1e-4 for a 7B model.

    LoRA on all linear layers moves a model faster, and takes 1e-3 at most.
    """
    width = model.config.get_text_config().hidden_size
    is_on_all_layers = "all-linear" in (targets or [])
    if isinstance(model, PeftModel):  # an --init-adapter, which may reach beyond attention's four
        adapted = [name for name, _ in model.named_modules() if name.endswith(".lora_A")]
        is_on_all_layers = len(adapted) > 4 * len(all_layers(model))
    highest = 1e-3 if is_on_all_layers else 2e-3
    return _rounded(min(highest, 2e-3 * (576 / width) ** 1.5))


def full_rate(model: Model) -> float:
    """For training all the weights, which LoRA's rate would wreck."""
    return _rounded(lora_rate(model) / 20)


def prompt_rate(model: Model) -> float:
    """A soft prompt must move as far as embeddings lie apart, which is 100 times as far in T5."""
    table = model.get_input_embeddings()
    tokens = torch.arange(0, vocabulary_size(model), 16, device=model.device)
    return _rounded(table(tokens).float().std().item() / 4)


def _rounded(rate: float) -> float:
    return float(f"{rate:.1g}")
