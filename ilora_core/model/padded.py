"""The padded path: stock Transformers calls, for encoder-decoders and all that packing refuses."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count, groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig

from ilora_core.data.examples import Example
from ilora_core.model.inputs import Ids, embedded, upload
from ilora_core.model.weights import Model

# Takes logits, and for each the number of its prompt and the length of its answer so far.
Perturb = Callable[[Tensor, list[tuple[int, int]]], Tensor]


def logits(model: Model, batch: Sequence[Example], soft: Tensor | None) -> Tensor:
    """The logits that predict each example's trained tokens in turn."""
    if model.config.is_encoder_decoder:
        inputs = _inputs(model, [example.prompt_ids for example in batch], soft)
        output = model(**inputs, decoder_input_ids=_shifted(model, batch), use_cache=False)
        return _pick(output.logits, [range(len(example.answer_ids)) for example in batch])
    parts = []
    for group in _by_rope(model, batch):
        output = model(**_inputs(model, [e.ids for e in group], soft), use_cache=False)
        parts.append(_pick(output.logits, [[i - 1 for i in e.trained] for e in group]))
    return torch.cat(parts)


def states(model: Model, batch: Sequence[Example], soft: Tensor | None, all_layers: bool) -> Tensor:
    """The hidden states at each example's tokens in turn. An encoder's stand for its prompt."""
    options = {"output_hidden_states": all_layers, "use_cache": False}
    if not model.config.is_encoder_decoder:
        parts = []
        for group in _by_rope(model, batch):
            output = model.base_model(**_inputs(model, [e.ids for e in group], soft), **options)
            parts.append(_pick(states_of(output), [range(len(e.ids)) for e in group]))
        return torch.cat(parts)
    inputs = _inputs(model, [example.prompt_ids for example in batch], soft)
    encoded = model.get_encoder()(**inputs, output_hidden_states=all_layers)
    sides = [states_of(encoded)]
    if any(example.answer_ids for example in batch):
        decoded = model.get_decoder()(
            input_ids=_shifted(model, batch),
            encoder_hidden_states=encoded.last_hidden_state,
            encoder_attention_mask=inputs["attention_mask"],
            **options,
        )
        sides.append(states_of(decoded))
    width, start = max(side.shape[2] for side in sides), sides[0].shape[1]  # depths may differ
    both = torch.cat([F.pad(side, (0, width - side.shape[2])) for side in sides], dim=1)
    columns = [[*range(len(e.prompt_ids)), *range(start, start + len(e.answer_ids))] for e in batch]
    return _pick(both, columns)


def states_of(output: Any) -> Tensor:
    """Every layer's hidden states side by side if the model returned them, or else the last."""
    if output.hidden_states:
        return torch.cat(output.hidden_states[1:], dim=-1)  # the first are the embeddings
    return output.last_hidden_state


def decode(
    model: Model,
    prompts: Sequence[Ids],
    limit: int,
    ends: list[int],
    soft: Tensor | None,
    perturb: Perturb,
) -> list[list[int]]:
    """Each prompt's answer, up to its end token. A prompt that a batch would change goes alone."""
    is_batchable = model.config.is_encoder_decoder or _takes_left_padding(model)
    longest = _rope_switch(model) - limit if is_batchable else 0
    together = [i for i, prompt in enumerate(prompts) if len(prompt) <= longest]
    alone = [[i] for i, prompt in enumerate(prompts) if len(prompt) > longest]
    answers = {}
    for group in filter(None, [together, *alone]):
        steps = count()
        process = partial(_perturbed, perturb, group, steps)
        options = {"max_new_tokens": limit, "eos_token_id": ends, "logits_processor": [process]}
        output = _generate(
            model, [prompts[i] for i in group], soft, pad_token_id=ends[0], **options
        )
        new_tokens = output.sequences[:, -next(steps) :].tolist()
        for i, row in zip(group, new_tokens, strict=True):
            answers[i] = next((row[: n + 1] for n, t in enumerate(row) if t in ends), row)
    return [answers[i] for i in range(len(prompts))]


def _perturbed(
    perturb: Perturb, group: list[int], steps: Iterator[int], ids: Tensor, scores: Tensor
) -> Tensor:
    step = next(steps)
    return perturb(scores, [(i, step) for i in group])


def _generate(model: Model, prompts: Sequence[Ids], soft: Tensor | None, **options: Any) -> Any:
    """Greedy `generate`, without the sampling and penalties that a model may be saved with."""
    inputs = _inputs(model, prompts, soft, left=not model.config.is_encoder_decoder)
    start = getattr(model.config, "decoder_start_token_id", None)
    saved = model.generation_config
    model.generation_config = GenerationConfig(decoder_start_token_id=start)
    try:
        return model.generate(**inputs, **options, return_dict_in_generate=True)  # type: ignore[operator]
    finally:
        model.generation_config = saved


def _takes_left_padding(model: Model) -> bool:
    """Whether a padded row gets the logits that it gets alone. In RWKV, for one, it does not."""
    if not hasattr(model, "takes_left_padding"):
        options = {"max_new_tokens": 2, "output_logits": True, "pad_token_id": 0}
        alone = torch.stack(_generate(model, [(9, 3)], None, **options).logits)[:, 0]
        beside = torch.stack(_generate(model, [(9, 3), range(1, 9)], None, **options).logits)[:, 0]
        is_float32 = model.dtype == torch.float32 and not hasattr(model, "autocast_dtype")
        tolerance = 1e-4 if is_float32 else 5e-2  # a wrong "no" costs time alone
        error = (beside - alone).norm() / alone.norm()
        vars(model)["takes_left_padding"] = bool(error <= tolerance)
    return bool(model.takes_left_padding)


def _rope_switch(model: Model) -> float:
    """The length beyond which LongRoPE, as in Phi-3, turns a whole batch at other frequencies."""
    rope = getattr(model.config, "rope_parameters", None) or {}
    is_long_rope = rope.get("rope_type") == "longrope"
    return rope["original_max_position_embeddings"] if is_long_rope else math.inf


def _by_rope(model: Model, batch: Sequence[Example]) -> list[list[Example]]:
    """Runs of examples on one side of that length."""
    switch = _rope_switch(model)
    return [list(run) for _, run in groupby(batch, lambda e: len(e.ids) > switch)]


def _inputs(
    model: Model, rows: Sequence[Ids], soft: Tensor | None, left: bool = False
) -> dict[str, Tensor]:
    ids = upload(_pad(rows, left), model.device)
    mask = upload(_pad([[1] * len(row) for row in rows], left), model.device)
    return {**embedded(model, ids, soft), "attention_mask": mask}


def _shifted(model: Model, batch: Sequence[Example]) -> Tensor:
    """What a decoder reads while it predicts the answers."""
    rows = [(model.config.decoder_start_token_id, *e.answer_ids[:-1]) for e in batch]
    return upload(_pad(rows, left=False), model.device)


def _pad(rows: Sequence[Ids], left: bool) -> list[list[int]]:
    longest = max(map(len, rows))
    if left:
        return [[0] * (longest - len(row)) + list(row) for row in rows]
    return [list(row) + [0] * (longest - len(row)) for row in rows]


def _pick(x: Tensor, columns: Sequence[Ids]) -> Tensor:
    """These columns of each row of x in turn."""
    cells = [row * x.shape[1] + column for row, own in enumerate(columns) for column in own]
    return x.flatten(0, 1).index_select(0, upload(cells, x.device))
