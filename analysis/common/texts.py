"""Read the files of forgetting.py's --text, and turn them into examples to measure a loss on."""

from collections.abc import Sequence
from pathlib import Path

from transformers import PreTrainedTokenizerBase

import data_prep
from data_prep import Example, InputError, say
from ilora_core.data.template import encode, text_start


def read_texts(paths: Sequence[str]) -> dict[str, str]:
    texts = {path: data_prep.read_text(Path(path)) for path in paths}
    for path, text in texts.items():
        if len(text.strip()) < 2:
            raise InputError(f"--text {path} is empty; give a file with some text")
    return texts


def text_windows(
    tokenizer: PreTrainedTokenizerBase, name: str, text: str, most: int, size: int
) -> list[Example]:
    """Cut a text into examples of `size` tokens, each with the start token as its prompt.

    For an encoder-decoder model, the first half of each piece is the prompt.
    """
    [ids] = encode(tokenizer, [text])
    if len(ids) > most:
        say(f"{name}: the loss is on its first {most} tokens; --text-tokens reads more")
    ids, end = ids[:most], tokenizer.eos_token_id
    windows = []
    for first in range(0, len(ids), size):
        prompt, answer = [text_start(tokenizer)], ids[first : first + size]
        if getattr(tokenizer, "is_encoder_decoder", False):
            prompt, answer = [*answer[: len(answer) // 2], end], answer[len(answer) // 2 :]
        windows.append(Example("", "", prompt_ids=tuple(prompt), answer_ids=tuple(answer)))
    return windows
