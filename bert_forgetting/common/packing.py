"""Sequence packing for an encoder: a micro-batch is one row of real tokens, with no padding.

Attention cuts the row into its sequences again. An encoder that this cannot serve exactly takes the
padded path, in stock Transformers calls. Either way the layout is worked out on the host, so a
forward pass never waits for the device.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from numpy.typing import ArrayLike
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.utils import ModelOutput

from ilora_core.model.inputs import mixed_precision, upload

Model = transformers.PreTrainedModel


@dataclass(frozen=True)
class Tokens:
    ids: Sequence[int]
    types: Sequence[int] = ()  # 0 in the first text and 1 in the second, if the model has types
    positions: Sequence[int] = ()  # the masked tokens
    targets: Sequence[int] = ()  # what stood there


class _Rows(NamedTuple):
    """How the packed row becomes right-padded rows, and back."""

    sources: Tensor  # [rows × width]: each place's token in the packed row
    is_real: Tensor  # [rows, 1, 1, width]
    places: Tensor  # [tokens]: each token's place in the flattened rows


def _attention(
    layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Transformers calls this in each layer. A stock call works as ever."""
    if "lengths" not in options:
        return sdpa_attention_forward(layer, q, k, v, mask, **options)
    if options.get("sliding_window") is not None:
        raise NotImplementedError
    qkv = [x[0].transpose(0, 1) for x in (q, k, v)]  # each [tokens, heads, head width]
    settings = {"dropout_p": options.get("dropout", 0.0), "scale": options.get("scaling")}

    if rows := options.get("padded_rows"):  # an accelerator pays by the call, so it gets one
        shape = (len(options["lengths"]), -1)
        q, k, v = (x.index_select(0, rows.sources).unflatten(0, shape).transpose(1, 2) for x in qkv)
        output = F.scaled_dot_product_attention(q, k, v, rows.is_real, **settings)
        return output.transpose(1, 2).flatten(0, 1).index_select(0, rows.places)[None], None

    # A CPU pays by the token. Neighbours of one length make a batch with no padding and no mask.
    shapes = [(len(list(equal)), length) for length, equal in groupby(options["lengths"])]
    sizes = [count * length for count, length in shapes]
    outputs = []
    for shape, *piece in zip(shapes, *(x.split(sizes) for x in qkv), strict=True):
        q, k, v = (x.unflatten(0, shape).transpose(1, 2) for x in piece)
        output = F.scaled_dot_product_attention(q, k, v, **settings)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)[None], None


transformers.AttentionInterface.register("packed_encoder", _attention)
transformers.AttentionMaskInterface.register("packed_encoder", sdpa_mask)


def is_fast(model: Model) -> bool:
    return model.config._attn_implementation == "packed_encoder"


@torch.no_grad()
def try_packing(encoder: Model) -> bool:
    """Switch to the packed row if a trial gives the stock hidden states."""
    trial = [Tokens((5, 6, 7, 8, 9)), Tokens((9, 5, 7))]
    stock = str(encoder.config._attn_implementation)
    expected = torch.cat([forward(encoder, [tokens])["last_hidden_state"][0] for tokens in trial])
    try:
        encoder.set_attn_implementation("packed_encoder")
        packed = forward(encoder, trial)["last_hidden_state"][0]
        if is_fast(encoder) and torch.allclose(packed, expected, atol=1e-4):
            return True
    except Exception:  # whatever a model raises, it does not take this layout
        pass
    encoder.set_attn_implementation(stock)
    return False


def _padded(row: ArrayLike, is_real: np.ndarray, padding: int = 0) -> np.ndarray:
    rows = np.full(is_real.shape, padding)
    rows[is_real] = row
    return rows


def _padded_rows(lengths: np.ndarray, device: torch.device) -> _Rows:
    width = -(-lengths.max() // 8) * 8  # CUDA would copy a mask of any other width in every layer
    is_real = np.arange(width) < lengths[:, None]
    sources = _padded(np.arange(lengths.sum()), is_real)
    return _Rows(
        upload(sources.flatten(), device),
        upload(is_real[:, None, None], device, torch.bool),
        upload(np.flatnonzero(is_real), device),
    )


def forward(
    model: Model, batch: Sequence[Tokens], keep: Sequence[int] | None = None
) -> ModelOutput:
    """The model's output as one row: for all tokens in turn, or those whose place is in `keep`."""
    encoder, device = model.base_model, model.device
    lengths = np.array([len(tokens.ids) for tokens in batch])
    is_real = np.arange(lengths.max()) < lengths[:, None]
    columns = {"input_ids": [i for tokens in batch for i in tokens.ids]}
    if getattr(model.config, "type_vocab_size", 0) > 1:
        columns["token_type_ids"] = [t for x in batch for t in x.types or [0] * len(x.ids)]

    inputs: dict[str, object] = {}
    if is_fast(model):
        first = getattr(encoder.embeddings, "padding_idx", -1) + 1  # RoBERTa counts from 2
        columns["position_ids"] = (first + is_real.nonzero()[1]).tolist()
        inputs |= {name: upload([row], device) for name, row in columns.items()}
        # Transformers passes a 4-D mask on as it is, where it would build one for the whole row.
        inputs["attention_mask"] = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device)
        inputs["lengths"] = lengths.tolist()
        if device.type != "cpu":
            inputs["padded_rows"] = _padded_rows(lengths, device)
        places = np.arange(lengths.sum())
    else:
        pads = {"input_ids": model.config.pad_token_id or 0, "token_type_ids": 0}
        for name, row in columns.items():
            inputs[name] = upload(_padded(row, is_real, pads[name]), device)
        inputs["attention_mask"] = upload(is_real, device)
        places = np.flatnonzero(is_real)

    kept = places if keep is None else places[list(keep)]
    with _narrowed(model, upload(kept, device)), mixed_precision(model):
        return model(**inputs)


@contextmanager
def _narrowed(model: Model, index: Tensor) -> Iterator[None]:
    """Drop all tokens but these, once the last attention has read the others."""

    def narrow(states: Tensor) -> Tensor:
        return states.flatten(0, 1).index_select(0, index)[None]

    def narrow_output(_: nn.Module, __: object, output: ModelOutput) -> None:
        output["last_hidden_state"] = narrow(output["last_hidden_state"])

    encoder = model.base_model
    if len(index) and model.config.model_type in ("bert", "roberta", "xlm-roberta", "electra"):
        last = model.config.num_hidden_layers - 1
        after_attention = encoder.get_submodule(f"encoder.layer.{last}.attention.output")
        hook = after_attention.register_forward_pre_hook(lambda _, xs: tuple(map(narrow, xs)))
    else:
        hook = encoder.register_forward_hook(narrow_output)
    with hook:
        yield
