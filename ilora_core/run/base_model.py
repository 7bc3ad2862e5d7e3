"""Which base model a run or an adapter rests on, wherever its files are now."""

import contextlib
import hashlib
import re
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from ilora_core.cli import InputError, say

_WEIGHT_FILES = "config.json adapter_config.json tokenizer.json *.safetensors *model*.bin"
_TOKENIZER_FILES = "chat_template.* *_config.json *_map.json vocab.* merges.txt *.model"


def model_digests(model: str) -> dict[str, str]:
    return {"model": model_digest(model), "tokenizer": model_digest(model, _TOKENIZER_FILES)}


def model_digest(model: str, patterns: str = _WEIGHT_FILES) -> str:
    """A hub model's name, or a digest of a folder's files from 64 evenly spaced blocks of each."""
    if not Path(model).is_dir():
        return model
    digest = hashlib.sha256()
    folder = Path(model, "model") if Path(model, "model").is_dir() else Path(model)  # in a run
    for pattern in patterns.split():
        for path in sorted([*folder.glob(pattern), *folder.glob(f"base/{pattern}")]):
            size = path.stat().st_size
            with path.open("rb") as file:
                for start in range(0, size, max(size // 64, 65536)):
                    file.seek(start)
                    digest.update(file.read(65536))
    return digest.hexdigest()


def run_of(learner: str | Path) -> Path | None:
    """The folder of the run that a saved adapter or model lies in, if it lies in one."""
    for parent in Path(learner).resolve().parents:
        if parent.name == "adapters" and (parent.parent / "log.jsonl").is_file():
            return parent.parent
    return None


def hub_commit(model: str) -> str | None:
    """The commit at which a Hub model stands now. A folder has none."""
    if not Path(model).exists():
        with contextlib.suppress(Exception):  # loading the model then says what is wrong
            return Path(hf_hub_download(model, "config.json")).parent.name
    return None


def local_folder(model: str, revision: str | None = None) -> Path | None:
    """A model's own folder, or that of its download if the weights have been downloaded."""
    folder = Path(model)
    if not folder.is_dir() and _is_hub_name(model):
        config = try_to_load_from_cache(model, "config.json", revision=revision)
        folder = Path(config).parent if isinstance(config, str) else folder
    has_weights = any(folder.glob("*.safetensors")) or any(folder.glob("*model*.bin"))
    return folder if has_weights else None


def _is_hub_name(model: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model) is not None


def original_of(model: str) -> str:
    """The model that a name such as lab/Model-7B-bnb-4bit is a 4-bit or 8-bit copy of."""
    return re.sub(r"(?i)(-unsloth)?(-bnb)?-([48]-?bit|nf4)$", "", model)


def require_same_base(
    what: str, model: str, trained_on: str, revision: str | None, digest: str | None = None
) -> None:
    """Refuse a `model` other than the one that `what` was trained on. It may have moved since.

    `digest` is that model's `model_digest`, where a run has recorded it.
    """
    folder, original = local_folder(model), local_folder(trained_on, revision)
    fix = f"pass --model {trained_on}, or the place that it has moved to"
    if digest and digest != trained_on:  # it was a folder
        is_same = digest == model_digest(str(folder or model))
    elif (
        model == trained_on
        or original_of(trained_on) != trained_on
        and Path(model).name == Path(original_of(trained_on)).name
    ):
        is_same = True
    elif folder and original:
        is_same = _has_same_weights(folder, original)
    elif "/" in trained_on and _is_hub_name(trained_on):  # only its name is at hand
        name = Path(trained_on).name.lower()  # the whole of it: Model-7B-Instruct is another model
        is_same = Path(model).name.lower() == name or f"--{name}/snapshots/" in model.lower()
        fix += f"; if this is a copy of it, name its folder {Path(trained_on).name}"
    else:  # an adapter from elsewhere records nothing that could tell a moved base from another
        say(f"{what} was trained on {trained_on}, which is gone; taking {model} for that model")
        is_same = True
    if not is_same:
        raise InputError(f"--model {model} is not the base model that {what} was trained on; {fix}")


def require_same_commit(what: str, model: str, commit: str | None, trained_on: str | None) -> None:
    """Refuse another commit of a Hub model, unless both are downloaded and have equal weights."""
    are_commits = all(re.fullmatch("[0-9a-f]{40}", name or "") for name in (commit, trained_on))
    if not are_commits or commit == trained_on:
        return
    folder, original = local_folder(model, commit), local_folder(model, trained_on)
    if not (folder and original and _has_same_weights(folder, original)):
        cause = f"{what} was trained on another commit of {model}"
        raise InputError(f"{cause}; pass --revision {trained_on}")


def _has_same_weights(folder: Path, other: Path) -> bool:
    first, second = (model_digest(str(f), "*.safetensors *model*.bin") for f in (folder, other))
    return first == second
