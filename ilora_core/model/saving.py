"""Write a learner to a folder, and read any such folder back."""

import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from peft import PeftModel, PromptTuningConfig, set_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import (
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from ilora_core.cli import loading
from ilora_core.model.adapters import BASE_DIGEST
from ilora_core.model.learners import AdapterPool, Learner, PromptPool, TaskAdapters
from ilora_core.model.targets import task_type
from ilora_core.model.tokenizer import load_config, load_tokenizer, read_tokenizer
from ilora_core.model.weights import (
    Model,
    as_named_in,
    flatten_trainable,
    unwrapped,
    weights_swapped,
)
from ilora_core.run import processes
from ilora_core.run.base_model import local_folder, model_digest

# What an export takes over from its base model's files, beside the weights that were tuned.

# Not every file: a second copy of the old weights, as in onnx/, would pass for the tuned model.
_OTHERS = ["*processor*_config.json", "LICENSE*", "NOTICE*"]
_TOKENIZER = ["tokenizer*", "vocab*", "merges.txt", "tekken.json", "*.model", "*.tiktoken", "*.spm"]
_TOKENIZER += ["special_tokens_map.json", "added_tokens.json"]
_TEMPLATES = ["chat_template.*", "additional_chat_templates/*"]


def base_folder(name: str, revision: str | None) -> Path:
    """The base model's folder. For a Hub model, it fetches the small files that no run needed."""
    if Path(name).is_dir():
        return Path(name)
    with loading(f"the tokenizer's and processor's files of {name}"):
        patterns = ["*config.json", *_OTHERS, *_TOKENIZER, *_TEMPLATES]
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))


def _copy(source: Path, folder: Path, patterns: list[str]) -> None:
    for pattern in patterns:
        for path in filter(Path.is_file, source.glob(pattern)):
            copy = folder / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def copy_tokenizer(source: Path, folder: Path) -> None:
    _copy(source, folder, _TOKENIZER + _TEMPLATES)


def _edit(path: Path, changes: dict[str, Any], only_present: bool = False) -> None:
    """Change some keys of a JSON file. One that needs no change stays the same to the byte."""
    if path.is_file():
        old = json.loads(path.read_bytes())
        new = old | {key: value for key, value in changes.items() if key in old or not only_present}
        if new != old:
            path.write_text(json.dumps(new, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def copy_base_files(
    base: Path, folder: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> None:
    """Give saved weights the base model's other files, with only the keys changed that must change.

    This version of Transformers would write them in a form that older ones, Ollama and mlx-lm
    misread. For one, it moves `rope_theta`, and they then take a wrong value with no warning.
    """
    original, settings = load_config(str(base), None), model.generation_config
    if original.model_type == model.config.model_type:  # else it was tuned without its towers
        stored = json.loads((base / "config.json").read_bytes())
        config = _with_changes(stored, original, model.config)
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    _copy(base, folder, ["generation_config.json", *_OTHERS, *_TOKENIZER, *_TEMPLATES])
    _edit(folder / "generation_config.json", {"eos_token_id": settings.eos_token_id})

    own, path = load_tokenizer(str(base), None, False), folder / "tokenizer_config.json"
    if not path.exists():  # as in GPT-2's first files
        path.write_text("{}", encoding="utf-8")
    if own.get_vocab() != tokenizer.get_vocab():  # an adapter has added tokens
        tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
        added = {str(n): t.__getstate__() for n, t in tokenizer.added_tokens_decoder.items()}
        _edit(path, {"added_tokens_decoder": added}, only_present=True)
        _edit(folder / "added_tokens.json", tokenizer.get_added_vocab())
    roles = tokenizer.special_tokens_map.items()
    changed = {role: token for role, token in roles if own.special_tokens_map.get(role) != token}
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        _edit(folder / name, changed)
    if tokenizer.chat_template != own.chat_template:
        _write_template(folder, tokenizer.chat_template)


def _with_changes(
    stored: dict[str, Any], before: PreTrainedConfig, config: PreTrainedConfig
) -> dict[str, Any]:
    """A config.json as it was stored, with the values that merging an adapter has changed."""
    stored = {key: value for key, value in stored.items() if key != "quantization_config"}
    for key in ("tie_word_embeddings", "vocab_size", "eos_token_id"):
        if (value := config.to_dict().get(key)) != before.to_dict().get(key):
            stored[key] = value
    for key in {"dtype", "torch_dtype"} & stored.keys() or ["torch_dtype"]:
        stored[key] = str(config.dtype).removeprefix("torch.")
    for name in config.sub_configs:
        if isinstance(stored.get(name), dict):
            getattr(config, name).dtype = config.dtype
            stored[name] = _with_changes(stored[name], getattr(before, name), getattr(config, name))
    return stored


def _write_template(folder: Path, template: str | dict[str, str]) -> None:
    """Put a chat template in every place where some program looks for one."""
    templates = template if isinstance(template, dict) else {"default": template}
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    (folder / "chat_template.json").unlink(missing_ok=True)
    for name, source in templates.items():
        file = "chat_template" if name == "default" else f"additional_chat_templates/{name}"
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / f"{file}.jinja").write_text(source, encoding="utf-8")
    _edit(folder / "tokenizer_config.json", {"chat_template": templates["default"]}, True)


def unused_weights(model: PreTrainedModel, name: str, revision: str | None) -> dict[str, Tensor]:
    """The base's weights that Transformers skips on purpose, and other programs expect to find.

    Qwen3.5's head for multi-token prediction is one.
    """
    patterns, folder = model._keys_to_ignore_on_load_unexpected or [], local_folder(name, revision)
    own, weights = model.state_dict(), {}
    for path in folder.glob("model*.safetensors") if folder else []:
        with safe_open(path, "pt") as file:
            for key in set(file.keys()) - own.keys():
                if any(re.search(pattern, key) for pattern in patterns):
                    weights[key] = file.get_tensor(key)
    return weights


# Write a learner to a folder, and read any such folder back.

_WEIGHTS = "adapter_model.safetensors"


def save_adapter(model: Model, folder: Path) -> None:
    """Write the LoRA weights for PEFT's `from_pretrained`, or at rank 0 the whole model."""
    if not isinstance(model, PeftModel):
        _save_whole_model(model, folder)
        return
    has_added_tokens = getattr(model, "has_own_embeddings", False)  # from an --init-adapter
    embeddings = model.get_input_embeddings(), model.get_output_embeddings()
    has_lora = any(hasattr(layer, "base_layer") for layer in embeddings)
    model.save_pretrained(str(folder), save_embedding_layers=has_lora or has_added_tokens)
    if source := getattr(model, "loaded_from", None):
        copy_tokenizer(Path(source), folder)
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card
    if Path(model.name_or_path).is_dir():
        (folder / BASE_DIGEST).write_text(model_digest(model.name_or_path) + "\n", encoding="utf-8")
    path = folder / "adapter_config.json"
    config = json.loads(path.read_text(encoding="utf-8"))
    config["revision"] = getattr(model, "revision", None)
    for key in ("target_modules", "target_parameters", "exclude_modules"):
        if isinstance(config[key], list):
            config[key].sort()  # a set, whose order differs from process to process
    path.write_text(json.dumps(config, indent=2, sort_keys=True), encoding="utf-8")


def _save_whole_model(model: Model, folder: Path) -> None:
    weights = model.state_dict()  # views of one vector, which safetensors would not take
    copies = {w.data_ptr(): w.to("cpu", copy=True) for w in weights.values()}  # ties stay tied
    weights = {name: copies[weight.data_ptr()] for name, weight in weights.items()}
    save_model(model, folder, weights)
    read_tokenizer(str(model.name_or_path), getattr(model, "revision", None)).save_pretrained(
        folder
    )


def save_model(model: Model, folder: Path, weights: dict[str, Tensor]) -> None:
    """Write these weights with the model's config, and its generation settings as they are."""
    # save_pretrained refuses some published settings, such as a temperature without do_sample.
    settings, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.save_pretrained(str(folder), state_dict=weights)
    finally:
        model.generation_config = settings
    settings.to_json_file(folder / "generation_config.json")


def save_prompt(model: Model, soft: Tensor, own: dict[str, Tensor], folder: Path) -> None:
    """Write a soft prompt as a PEFT adapter, and each task's `own` one under tasks/<name>."""
    config = PromptTuningConfig(
        task_type=task_type(model),
        base_model_name_or_path=model.name_or_path,
        revision=getattr(model, "revision", None),
        num_virtual_tokens=len(soft),
        token_dim=soft.shape[1],
        num_transformer_submodules=1,  # of an encoder-decoder, the encoder alone
        inference_mode=True,
    )
    config.save_pretrained(str(folder))
    save_file({"prompt_embeddings": soft.clone()}, folder / _WEIGHTS)
    for name, prompt in own.items():
        save_prompt(model, prompt, {}, folder / "tasks" / name)


def save_pool(pool: PromptPool, folder: Path) -> None:
    folder.mkdir()
    save_file({"prompts": pool.prompts.clone()}, folder / "prompts.safetensors")
    selector = {"weight": pool.selector.clone(), "top": torch.tensor(pool.top)}
    save_file(selector, folder / "selector.safetensors")


def save_adapter_pool(model: Model, pool: AdapterPool, folder: Path) -> None:
    """Write the selector, and the PEFT adapter of its row n in a folder n, counted from 1."""
    for number, weights in enumerate(pool.adapters, 1):
        with weights_swapped(pool.theta, weights):
            save_adapter(model, folder / str(number))
    selector = {"weight": pool.selector.contiguous(), "top": torch.tensor(1)}
    save_file(selector, folder / "selector.safetensors")


def save_task_adapters(model: Model, pool: TaskAdapters, folder: Path) -> None:
    """Write the newest adapter, and each task's own under tasks/<name>."""
    save_adapter(model, folder)
    for name, weights in pool.own.items():
        with weights_swapped(pool.theta, weights):
            save_adapter(model, folder / "tasks" / name)


def read_learner(folder: Path, load: Callable[..., Model], device: torch.device) -> Learner:
    """The adapter, prompt or pool in a folder. `load(soft_tokens, adapter)` gives the model."""
    if (folder / "selector.safetensors").exists():
        return _read_pool(folder, load, device)
    prompt = _read_prompt(folder, device)
    task_folders = sorted(path.parent for path in folder.glob(f"tasks/*/{_WEIGHTS}"))
    if prompt is not None:
        own = {
            p.name: read_tensors(p / _WEIGHTS, device)["prompt_embeddings"] for p in task_folders
        }
        return Learner(load(len(prompt), _lora_beside_prompts(folder)), prompt, own)
    model = load(0, folder)
    if not task_folders:
        return Learner(model)
    theta, _ = flatten_trainable(model.parameters())
    own = {path.name: _read_theta(model, theta, path) for path in task_folders}
    return Learner(model, pool=TaskAdapters(theta, own))


def _read_pool(folder: Path, load: Callable[..., Model], device: torch.device) -> Learner:
    selector = read_tensors(folder / "selector.safetensors", device)
    if not (folder / "1").is_dir():
        prompts = read_tensors(folder / "prompts.safetensors", device)["prompts"]
        pool = PromptPool(prompts, selector["weight"], int(selector["top"]))
        return Learner(load(pool.top * prompts.shape[1], _lora_beside_prompts(folder)), pool=pool)
    model = load(0, folder / "1")
    theta, _ = flatten_trainable(model.parameters())
    numbers = range(1, len(selector["weight"]) + 1)
    adapters = torch.stack([_read_theta(model, theta, folder / str(n)) for n in numbers])
    return Learner(model, pool=AdapterPool(theta, adapters, selector["weight"]))


def _read_theta(model: Model, theta: Tensor, folder: Path) -> Tensor:
    """The adapter in a folder, as a vector like the model's own `theta`, which stays as it was."""
    with weights_swapped(theta, theta):
        weights = read_tensors(folder / _WEIGHTS, theta.device)
        set_peft_model_state_dict(model, as_named_in(unwrapped(model), weights))
        return theta.clone()


def _read_prompt(folder: Path, device: torch.device) -> Tensor | None:
    if (folder / "adapter_model.bin").exists():  # as older PEFT saved a LoRA
        return None
    return read_tensors(folder / _WEIGHTS, device).get("prompt_embeddings")


def _lora_beside_prompts(folder: Path) -> Path | None:
    return folder / "lora" if (folder / "lora").is_dir() else None


def read_tensors(path: Path, device: torch.device | None = None) -> dict[str, Tensor]:
    with loading(str(path), "restore the file"):
        tensors = load_file(path)
    return {name: tensor.to(device or processes.device()) for name, tensor in tensors.items()}
