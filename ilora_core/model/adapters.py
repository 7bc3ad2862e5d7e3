"""Put a saved PEFT LoRA adapter on a model, and say what is wrong with one."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, load_peft_weights

from ilora_core.cli import InputError, loading, say
from ilora_core.model.weights import Model, vocabulary_size
from ilora_core.run.base_model import require_same_base

_FIX = "restore its files, or give the --model that it was trained on"
# These ways to initialise LoRA take a part out of the base weights, again at every load.
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_NOT_REPEATABLE = ("pissa_niter", "corda", "lora_ga")  # by a random SVD, or from data
_CONVERT = "convert it to plain LoRA (PEFT's path_initial_model_for_weight_conversion)"


def read_adapter_config(folder: str | Path) -> dict[str, Any]:
    path = Path(folder, "adapter_config.json")
    with loading(f"the adapter {folder}", "give --init-adapter the folder of a PEFT LoRA adapter"):
        config = json.loads(path.read_text(encoding="utf-8-sig"))
        if config.get("peft_type") != "LORA" or config.get("alora_invocation_tokens"):
            raise ValueError(f"{path} describes another kind of adapter")
    return config


def trains_base_weights(config: dict[str, Any]) -> bool:
    return bool(config.get("modules_to_save")) or config.get("bias", "none") != "none"


def check_adapter(folder: str | Path, is_quantized: bool, is_sharded: bool) -> None:
    """Warn of an adapter that may not give what it was trained to, and refuse one that cannot."""
    config = read_adapter_config(folder)
    init = str(config.get("init_lora_weights")).lower()
    if (is_quantized or is_sharded) and init.startswith(_CHANGE_THE_BASE):
        flag = "--shard" if is_sharded else "--quantize"
        raise InputError(f"the adapter {folder} changes the base ({init}); {_CONVERT} for {flag}")
    if is_sharded and (trains_base_weights(config) or config.get("use_dora")):
        parts = "DoRA, trained biases or modules_to_save"
        raise InputError(f"the adapter {folder} has {parts}; leave out --shard")
    if init.startswith(_NOT_REPEATABLE):
        say(
            f"The adapter {folder} cannot be loaded the same way twice: {init} rebuilds the base "
            f"weights, here from a fixed seed and not as in its training; {_CONVERT}"
        )


def check_base(folder: str | Path, base: str) -> None:
    """Refuse an adapter that was trained on another model."""
    for parent in Path(folder).resolve().parents:
        if parent.name == "adapters" and (parent.parent / "config.json").is_file():
            run = json.loads((parent.parent / "config.json").read_bytes())
            known = run["model"], run.get("revision"), run["digests"]["model"]
            return require_same_base(f"the adapter {folder}", base, *known)
    config = json.loads(Path(folder, "adapter_config.json").read_bytes())
    if named := config.get("base_model_name_or_path"):
        # A relative path was written from some folder above the adapter.
        places = [parent / named for parent in Path(folder).resolve().parents]
        named = next((str(place) for place in places if place.is_dir()), named)
        require_same_base(f"the adapter {folder}", base, named, config.get("revision"))


def saved_embedding_rows(model: Model, folder: str | Path) -> int | None:
    """The size of the vocabulary, if the adapter brings embeddings of its own."""
    with loading(f"the adapter {folder}", _FIX):
        weights = load_peft_weights(str(folder), device="cpu", local_files_only=True)
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    names = [name for name, module in model.named_modules() if module in tables]
    for name in names:
        for part in ("weight", "base_layer.weight", "token_adapter.base_layer.weight"):
            if f"base_model.model.{name}.{part}" in weights:
                return len(weights[f"base_model.model.{name}.{part}"])
    return None


def with_adapter(model: Model, folder: str | Path) -> PeftModel:
    rows = saved_embedding_rows(model, folder)
    with loading(f"the adapter {folder}", _FIX), warnings.catch_warnings():
        # PEFT only warns of LoRA weights that the files lack, or that the model has no place for.
        warnings.filterwarnings("error", "Found (missing adapter keys|unexpected.*lora_)")
        with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
            torch.manual_seed(0)  # for whatever the adapter's files leave to chance
            if rows and rows != vocabulary_size(model):
                model.resize_token_embeddings(rows, mean_resizing=False)
            # Left to itself, PEFT reads the file onto GPU 0 in every process.
            adapted = PeftModel.from_pretrained(
                model, str(folder), is_trainable=True, torch_device="cpu"
            )
    if rows:
        vars(adapted)["embeddings_from"] = folder  # they must be saved with it again
    return adapted.eval()
