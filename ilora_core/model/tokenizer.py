"""Load a model's tokenizer, with the token that ends an answer as its `eos_token`."""

from pathlib import Path

import transformers
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from ilora_core.cli import InputError, loading


def load_config(name: str, revision: str | None) -> PreTrainedConfig:
    """The config of a causal or an encoder-decoder language model."""
    transformers.logging.set_verbosity_error()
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
    if not writes_text:
        raise InputError(f"--model {name} is no causal language model; choose one like GPT-2 or T5")
    return config


def load_tokenizer(
    name: str, revision: str | None, chat_template: bool, adapter: str | Path | None = None
) -> PreTrainedTokenizerBase:
    """The model's tokenizer, or the adapter's if that adds tokens."""
    config = load_config(name, revision)
    tokenizer: PreTrainedTokenizerBase
    with loading(f"--model {name}"):
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    own = adapter_tokenizer(adapter)
    if own is not None and len(own) > len(tokenizer):
        tokenizer = own
    if tokenizer.eos_token_id is None or not tokenizer.encode("a", add_special_tokens=False):
        fix = "save its tokenizer in the same folder, with an eos_token"
        raise InputError(f"--model {name} has no usable tokenizer; {fix}")
    tokenizer.is_encoder_decoder = config.is_encoder_decoder
    if chat_template:
        with loading(f"the chat template of {name}", "leave out --chat-template"):
            tokenizer.eos_token = _end_of_turn(tokenizer)
    return tokenizer


def adapter_tokenizer(folder: str | Path | None) -> PreTrainedTokenizerBase | None:
    if not folder or not Path(folder, "tokenizer_config.json").exists():
        return None
    with loading(f"the tokenizer in {folder}", "restore its files"):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _end_of_turn(tokenizer: PreTrainedTokenizerBase) -> str:
    """The control token with which the chat template closes the assistant's turn."""
    if not tokenizer.chat_template:
        raise ValueError("it has none")
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "\uffff"}]
    text = str(tokenizer.apply_chat_template(turns, tokenize=False))
    after_answer = text.split("\uffff")[1].lstrip()
    controls = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return next(filter(after_answer.startswith, controls), str(tokenizer.eos_token))
