"""Any tuned model in plain Transformers and PEFT calls, and its change from the base, scaled."""

import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel
from peft.helpers import rescale_adapter_scale
from torch import Tensor
from transformers import GenerationConfig

from ilora_core.cli import loading
from ilora_core.data.examples import Example
from ilora_core.model.adapters import (
    change_of_base,
    check_adapter,
    check_base,
    check_repeatable,
    with_adapter,
)
from ilora_core.model.loading import read_weights
from ilora_core.model.weights import Model, without_tower_names


def adapter_settings(folder: Path) -> dict[str, object]:
    with loading(f"the adapter {folder}", "give a folder that PEFT's save_pretrained wrote"):
        settings = json.loads((folder / "adapter_config.json").read_bytes())
        if "peft_type" not in settings:
            raise ValueError("its adapter_config.json names no peft_type")
        return dict(settings)


def is_lora(folder: Path) -> bool:
    """LoRA in any variant that acts on all tokens alike, which activated LoRA does not."""
    settings = adapter_settings(folder)
    return settings["peft_type"] == "LORA" and not settings.get("alora_invocation_tokens")


def load_plain(
    name: str,
    revision: str | None,
    dtype: str,
    device: torch.device,
    adapter: Path | None = None,
    nf4: bool = False,
) -> Model:
    """A model with no layer replaced, and perhaps an adapter of any kind.

    With `nf4` its weights are rounded to 4 bits and back, as a --quantize run met them.
    """
    if adapter:
        check_base(adapter, name, revision)
    if adapter and is_lora(adapter):
        check_adapter(adapter, is_quantized=nf4, is_sharded=False)
        check_repeatable(adapter)
    model = read_weights(name, revision, dtype, dtype if nf4 else None, device_map=device)
    if getattr(model, "is_quantized", False):  # no update can be added to packed weights
        with loading(f"--model {name}"):
            model = model.dequantize(getattr(torch, dtype))
    if adapter and is_lora(adapter):
        model = with_adapter(model, adapter)
    elif adapter:
        fix = "give the --model that it was trained on"
        with loading(f"the adapter {adapter}", fix), warnings.catch_warnings():
            warnings.filterwarnings("error", "(?s).*Found missing adapter keys")
            model = PeftModel.from_pretrained(model, str(adapter), torch_device="cpu")
    return model.eval().requires_grad_(False)


@torch.no_grad()
def plain_logits(model: Model, example: Example) -> Tensor:
    """The logits that predict each of an example's answer tokens."""
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": example.prompt_ids, "labels": example.answer_ids}
    else:
        inputs = {"input_ids": example.ids[:-1]}
    tensors = {name: torch.tensor([ids]).to(model.device) for name, ids in inputs.items()}
    mask = torch.ones_like(tensors["input_ids"])
    return model(**tensors, attention_mask=mask).logits[0, -len(example.answer_ids) :]


def greedy_settings(model: Model, ends: Sequence[int]) -> GenerationConfig:
    """The model's control tokens and these end tokens, with no sampling and no penalty."""
    own = model.generation_config
    return GenerationConfig(
        bos_token_id=own.bos_token_id,
        decoder_start_token_id=own.decoder_start_token_id,
        eos_token_id=list(ends),
        pad_token_id=ends[0] if own.pad_token_id is None else own.pad_token_id,
    )


def is_plain_lora(model: Model) -> bool:
    """Whether B·A is all that sets the model apart from its base, so that scale 0 is the base."""
    config = model.active_peft_config if isinstance(model, PeftModel) else None
    if not isinstance(config, LoraConfig) or config.alora_invocation_tokens:
        return False
    trains_more = config.use_dora or config.modules_to_save or config.trainable_token_indices
    keeps_base = not change_of_base(vars(config)) and not config.layer_replication
    return keeps_base and config.bias == "none" and not trains_more


def named_weights(model: Model) -> dict[str, Tensor]:
    """By names that are the same whether or not the model was saved with its towers."""
    return {without_tower_names(name): weight for name, weight in model.named_parameters()}


def host_weights(model: Model) -> dict[str, Tensor]:
    return {name: w.detach().to("cpu", copy=True) for name, w in named_weights(model).items()}


def has_same_shapes(model: Model, weights: dict[str, Tensor]) -> bool:
    own = named_weights(model).items()
    return all(name in weights and weights[name].shape == weight.shape for name, weight in own)


@contextmanager
def scaled(model: Model, scale: float, base: dict[str, Tensor]) -> Iterator[None]:
    """Run a plain LoRA as W + scale·B·A, or a whole model that far along the line from `base`."""
    if scale == 1:
        yield
    elif isinstance(model, PeftModel):
        with rescale_adapter_scale(model, scale):
            yield
    else:
        tuned = host_weights(model)
        for name, weight in named_weights(model).items():
            weight.data.copy_(base[name].float().lerp(tuned[name].float(), scale))
        try:
            yield
        finally:
            for name, weight in named_weights(model).items():
                weight.data.copy_(tuned[name])
