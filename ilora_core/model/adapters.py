"""Put a saved PEFT LoRA adapter on a model, and say what is wrong with one."""

import json
import re
import warnings
from pathlib import Path
from typing import Any, cast

import torch
from peft import LoraConfig, PeftModel, load_peft_weights
from torch import Tensor

from ilora_core.cli import InputError, loading
from ilora_core.model.weights import (
    Model,
    move_into_language_model,
    unwrapped,
    vocabulary_size,
    with_fast_lora,
)
from ilora_core.run.base_model import require_same_base, require_same_commit, run_of

_FIX = "restore its files, or give the --model that it was trained on"
# The other ways to initialise LoRA take a part out of the base weights, again at every load.
_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_NOT_REPEATABLE = ("pissa_niter", "corda", "astra", "lora_ga")  # by a random SVD, or from data
BASE_DIGEST = "base_digest.txt"  # beside a saved adapter, so that a copy of it knows its base too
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


def change_of_base(config: dict[str, Any]) -> str | None:
    """The name of what changes the base weights as this LoRA is loaded, if anything does."""
    if config.get("kasa_config") is not None:  # KaSA drops their smallest singular values
        return "KaSA"
    init = str(config.get("init_lora_weights", True)).lower()
    return None if init in _KEEP_THE_BASE else init


def check_adapter(folder: str | Path, is_quantized: bool, is_sharded: bool) -> None:
    """Refuse an adapter that needs the base's whole weights, where those are packed or split."""
    config = read_adapter_config(folder)
    if (is_quantized or is_sharded) and (change := change_of_base(config)):
        flag = "--shard" if is_sharded else "--quantize"
        raise InputError(f"the adapter {folder} changes the base ({change}); leave out {flag}")
    if is_sharded and (trains_base_weights(config) or config.get("use_dora")):
        parts = "DoRA, trained biases or modules_to_save"
        raise InputError(f"the adapter {folder} has {parts}; leave out --shard")


def check_repeatable(folder: str | Path) -> None:
    """Refuse an adapter whose base weights cannot be rebuilt as they were in its training.

    A run's own adapters were trained on the weights that `with_adapter` rebuilds, so they pass.
    """
    change = change_of_base(read_adapter_config(folder)) or ""
    if change.startswith(_NOT_REPEATABLE) and not run_of(folder):
        cause = f"{change} changed the base weights in a way that loading cannot repeat"
        raise InputError(f"the adapter {folder} would give wrong results: {cause}; {_CONVERT}")


def check_base(folder: str | Path, base: str, revision: str | None) -> None:
    """Refuse an adapter that was trained on another model, or on another commit of this one."""
    if (home := run_of(folder)) and (home / "config.json").is_file():
        run = json.loads((home / "config.json").read_bytes())
        named, commit, digest = run["model"], run.get("revision"), run["digests"]["model"]
    else:
        config = json.loads(Path(folder, "adapter_config.json").read_bytes())
        named, commit = config.get("base_model_name_or_path"), config.get("revision")
        if not named:
            return
        # A relative path was written from some folder above the adapter.
        places = [parent / named for parent in Path(folder).resolve().parents]
        named = next((str(place) for place in places if place.is_dir()), named)
        path = Path(folder, BASE_DIGEST)
        digest = path.read_text(encoding="utf-8").strip() if path.is_file() else None
    require_same_base(f"the adapter {folder}", base, named, commit, digest)
    if base == named:
        require_same_commit(f"the adapter {folder}", base, revision, commit)


def _read_weights(folder: str | Path) -> dict[str, Tensor]:
    with loading(f"the adapter {folder}", _FIX):
        return load_peft_weights(str(folder), device="cpu", local_files_only=True)


def saved_embedding_rows(model: Model, folder: str | Path) -> int | None:
    """The size of the vocabulary, if the adapter brings embeddings of its own."""
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    names = [name.split(".")[-1] for name, module in model.named_modules() if module in tables]
    pattern = rf"\.({'|'.join(names)})\.((token_adapter\.)?base_layer\.)?weight$"
    return next(
        (len(w) for key, w in _read_weights(folder).items() if re.search(pattern, key)), None
    )


def with_adapter(model: Model, folder: str | Path) -> PeftModel:
    rows, keys = saved_embedding_rows(model, folder), list(_read_weights(folder))
    with loading(f"the adapter {folder}", _FIX), warnings.catch_warnings():
        # PEFT only warns of LoRA weights that the files lack, or that the model has no place for.
        warnings.filterwarnings("error", "(?s).*Found (missing adapter keys|unexpected.*lora_)")
        config = cast(LoraConfig, LoraConfig.from_pretrained(str(folder)))
        renaming = move_into_language_model(unwrapped(model), config, keys)
        with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
            torch.manual_seed(0)  # for whatever the adapter's files leave to chance
            if rows and rows != vocabulary_size(model):
                model.resize_token_embeddings(rows, mean_resizing=False)
            adapted = PeftModel.from_pretrained(
                model,
                str(folder),
                is_trainable=True,
                config=config,
                key_mapping=renaming,
                torch_device="cpu",  # left to itself, it reads the file onto GPU 0 in every process
            )
    # Its own tokenizer and embeddings must be saved with it again.
    vars(adapted).update(loaded_from=folder, has_own_embeddings=bool(rows))
    return with_fast_lora(adapted).eval()
