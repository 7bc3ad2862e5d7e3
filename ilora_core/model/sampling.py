"""Text that a model writes by itself, which stands in for the data that it was trained on."""

import json
import math
from collections.abc import Callable, Sequence
from itertools import cycle, islice, takewhile
from os.path import commonprefix
from pathlib import Path

from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from ilora_core.cli import InputError, say
from ilora_core.data.encoding import cut_middle
from ilora_core.data.examples import Example, Seed, draw
from ilora_core.data.tokens import encode_prompts
from ilora_core.model.decoding import sample
from ilora_core.model.weights import Model
from ilora_core.run.processes import gather
from ilora_core.run.storage import broadcast_file, write_text

_CUE_TOKENS = 8  # random ones, from which an encoder-decoder writes a prompt


def prompt_examples(
    tokenizer: PreTrainedTokenizerBase, texts: Sequence[str], chat_template: bool, limit: int
) -> list[Example]:
    """Texts as prompts with no answer, tokenised and cut as a run's are."""
    pairs = zip(texts, encode_prompts(tokenizer, texts, chat_template), strict=True)
    return [Example(text, "", prompt_ids=cut_middle(ids, limit)) for text, ids in pairs]


def own_samples(
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    count: int,
    seed: Seed,
    *,
    limit: int,
    max_tokens: int,
    chat_template: bool,
    prompts: Sequence[Example] = (),
) -> list[Example]:
    """`count` texts at temperature 1, less the empty, looping and repeated ones.

    A base model goes on from its start token. A chat or encoder-decoder model first writes a prompt
    and then the reply, each of at most `limit` tokens. Half the texts answer any `prompts`.
    Every process draws them all, so that the number of processes changes no batch and no rounding.
    """
    end = tokenizer.eos_token_id
    positions = getattr(model.config, "max_position_embeddings", None) or math.inf

    def go_on(starts: Sequence[tuple[int, ...]], part: str) -> list[list[int]]:
        if max(map(len, starts), default=0) + limit > positions:
            raise InputError(f"the model has {positions} positions; lower --sample-tokens")
        seeds = [(*seed, part, row) for row in range(len(starts))]
        return gather(sample(model, starts, seeds, limit, end, max_tokens))[0]

    def text_of(ids: Sequence[int]) -> str:
        return str(tokenizer.decode(list(ids), skip_special_tokens=True)).strip()

    shuffled = draw(prompts, len(prompts), (*seed, "given"))
    asked = list(islice(cycle(shuffled), math.ceil(count / 2)))
    free = count - len(asked)
    # What two unlike prompts share is the template around a user's words.
    one, other = encode_prompts(tokenizer, ["What", "how"], chat_template)
    opening = tuple(commonprefix([one, other]))
    closing = tuple(commonprefix([one[::-1], other[::-1]]))[::-1]
    if chat_template or model.config.is_encoder_decoder:
        control = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        starts = [opening] * free
        if model.config.is_encoder_decoder:  # given an empty input, T5 writes nothing
            ordinary = [token for token in range(len(tokenizer)) if token not in control]
            cues = [draw(ordinary, _CUE_TOKENS, (*seed, "cue", row)) for row in range(free)]
            starts = [(*opening, *cue, *closing) for cue in cues]
        for ids in go_on(starts, "prompt"):
            words = tuple(takewhile(lambda token: token not in control, ids))
            if text_of(words) and not _is_looping(words):
                asked.append(Example(text_of(words), "", prompt_ids=opening + words + closing))
    else:
        first = end if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        asked += [Example("", "", prompt_ids=opening or (first,))] * free

    replies = go_on([example.prompt_ids for example in asked], "reply")
    samples = [
        Example(example.prompt, text_of(ids), prompt_ids=example.prompt_ids, answer_ids=tuple(ids))
        for example, ids in zip(asked, replies, strict=True)
        if text_of(ids) and not _is_looping(ids)
    ]
    samples = list(dict.fromkeys(samples))
    if not samples:
        raise InputError(
            f"all {count} of the model's own samples are empty or loop; raise --samples"
        )
    with tqdm.external_write_mode():  # above a training bar, and not inside it
        say(f"The model wrote {count} samples; {count - len(samples)} were empty, loops or repeats")
    return samples


def _is_looping(ids: Sequence[int]) -> bool:
    """Whether most of a text's runs of three tokens have come before in it."""
    trigrams = list(zip(ids, ids[1:], ids[2:], strict=False))
    return len(set(trigrams)) < len(trigrams) / 2


def saved_samples(path: Path, write_anew: Callable[[], list[Example]] = list) -> list[Example]:
    """The samples in a JSON Lines file, which the first process fills if it is absent."""
    try:
        rows = [json.loads(line) for line in broadcast_file(path).splitlines()]
        samples = [
            Example(
                row["prompt"],
                row["answer"],
                prompt_ids=tuple(row["prompt_ids"]),
                answer_ids=tuple(row["answer_ids"]),
            )
            for row in rows
        ]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged; delete it, and it is sampled again") from None
    if not samples and (samples := write_anew()):
        fields = ("prompt", "answer", "prompt_ids", "answer_ids")
        rows = [{name: getattr(example, name) for name in fields} for example in samples]
        write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return samples
