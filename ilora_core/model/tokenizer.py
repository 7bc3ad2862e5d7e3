"""Load a model's tokenizer, with the token that ends an answer as its `eos_token`."""

import json
from importlib.util import find_spec
from pathlib import Path

import transformers
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import cached_file

from ilora_core.cli import InputError, loading
from ilora_core.data.template import ChatTemplate, without_thinking


def load_config(name: str, revision: str | None) -> PreTrainedConfig:
    """The config of a causal or an encoder-decoder language model."""
    transformers.logging.set_verbosity_error()
    _refuse_run_or_adapter(name)
    with loading(f"--model {name}"):
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    # A config may name kernels, such as flash_attention_2, which would be fetched from the Hub.
    config._attn_implementation = config._experts_implementation = None
    # These formats need such kernels too, and have no gradient, so their weights are unpacked.
    quantization = getattr(config, "quantization_config", None) or {}
    if quantization.get("quant_method") in ("fp8", "mxfp4"):
        quantization["dequantize"] = True
    kind = type(config)
    if config.is_encoder_decoder:
        writes_text = kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    else:
        is_encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
        writes_text = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder
        writes_text |= kind in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
    if not writes_text:
        raise InputError(f"--model {name} is no causal language model; choose one like GPT-2 or T5")
    return config


def _refuse_run_or_adapter(name: str) -> None:
    export = f"for a whole model, use the result of `export.py {name}`"
    if Path(name, "log.jsonl").is_file() and Path(name, "predictions").is_dir():
        fix = f"to train it further, pass --continue-from {name} in its place; {export}"
        raise InputError(f"--model {name} is a run, and not a model; {fix}")
    if Path(name, "adapter_config.json").is_file() and not Path(name, "config.json").exists():
        fix = f"to train it further, pass its base as --model, with --init-adapter {name}; {export}"
        raise InputError(f"--model {name} is an adapter, and not a model; {fix}")


def read_tokenizer(name: str, revision: str | None) -> PreTrainedTokenizerBase:
    """Where mistral-common is installed, Transformers would give one that has no chat template."""
    options = {"mistral_format": False} if find_spec("mistral_common") else {}
    return AutoTokenizer.from_pretrained(
        name, revision=revision, trust_remote_code=False, **options
    )


def load_tokenizer(
    name: str,
    revision: str | None,
    chat_template: bool,
    adapter: str | Path | None = None,
    thinking: bool = True,
) -> PreTrainedTokenizerBase:
    """The model's tokenizer. An adapter's own tokenizer and chat template take the base's place."""
    config = load_config(name, revision)
    tokenizer: PreTrainedTokenizerBase
    with loading(f"--model {name}"):
        tokenizer = read_tokenizer(name, revision)
        template = tokenizer.chat_template
        if not template and config.get_text_config() is not config:
            template = _processor_template(name, revision)
    own = _adapter_tokenizer(adapter)
    if own is not None and len(own) >= len(tokenizer):
        tokenizer, template = own, own.chat_template or template
    if adapter and (path := Path(adapter, "chat_template.jinja")).is_file():
        template = path.read_text(encoding="utf-8")
    if tokenizer.eos_token_id is None or not tokenizer.encode("a", add_special_tokens=False):
        fix = "save its tokenizer in the same folder, with an eos_token"
        raise InputError(f"--model {name} has no usable tokenizer; {fix}")
    tokenizer.chat_template = template
    tokenizer.is_encoder_decoder = config.is_encoder_decoder
    if chat_template:
        with loading(f"the chat template of {name}", "pass --no-chat-template"):
            if not template:
                raise ValueError("it has none")
            tokenizer.eos_token = ChatTemplate(tokenizer).end_of_turn()
            if not thinking:
                tokenizer.chat_template = without_thinking(tokenizer)
    return tokenizer


def _processor_template(name: str, revision: str | None) -> str | None:
    """Some models with a tower keep their chat template in a file that only a processor reads."""
    options = {"revision": revision, "_raise_exceptions_for_missing_entries": False}
    path = cached_file(
        name, "chat_template.json", _raise_exceptions_for_connection_errors=False, **options
    )
    return json.loads(Path(path).read_bytes())["chat_template"] if path else None


def _adapter_tokenizer(folder: str | Path | None) -> PreTrainedTokenizerBase | None:
    if not folder or not Path(folder, "tokenizer_config.json").exists():
        return None
    with loading(f"the tokenizer in {folder}", "restore its files"):
        return read_tokenizer(str(folder), None)
