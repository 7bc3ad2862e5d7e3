"""What an export takes over from its base model's files, beside the weights that were tuned."""

import re
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ilora_core.cli import loading
from ilora_core.run.base_model import local_folder

# Not every file: a second copy of the old weights, as in onnx/, would pass for the tuned model.
_OTHERS = ["*processor*_config.json", "LICENSE*", "NOTICE*"]
_TOKENIZER = ["tokenizer*", "vocab*", "merges.txt", "tekken.json", "*.model", "*.tiktoken", "*.spm"]
# A tokenizer or a processor that is saved anew has no use for these, and they would overrule it.
_OVERRULING = [
    "special_tokens_map.json", "added_tokens.json", "chat_template.*", "additional_chat_templates/*"
]  # fmt: skip


def base_folder(name: str, revision: str | None) -> Path:
    """The base model's folder. For a Hub model, it fetches the small files that no run needed."""
    if Path(name).is_dir():
        return Path(name)
    with loading(f"the tokenizer's and processor's files of {name}"):
        patterns = _OTHERS + _TOKENIZER + _OVERRULING
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))


def _copy(source: Path, folder: Path, patterns: list[str]) -> None:
    for pattern in patterns:
        for path in filter(Path.is_file, source.glob(pattern)):
            copy = folder / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def copy_tokenizer(source: Path, folder: Path) -> None:
    _copy(source, folder, _TOKENIZER + _OVERRULING)


def copy_side_files(base: Path, folder: Path, changed: PreTrainedTokenizerBase | None) -> None:
    """Copy the processor's files, the licence and the tokenizer, unless that was `changed`."""
    _copy(base, folder, _OTHERS + _TOKENIZER)
    if changed is None:
        _copy(base, folder, _OVERRULING)
    else:
        changed.save_pretrained(folder)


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
