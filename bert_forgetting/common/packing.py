"""Run an encoder without padding, by packing a batch's texts into one long sequence.

Only attention needs to know where each text ends, so it splits the sequence again. A model for
which this would change the result gets ordinary padded batches, through plain Transformers. In both
cases the layout is worked out on the CPU, so a forward pass never waits for the GPU.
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
    positions: Sequence[int] = ()  # the positions that the model must predict
    targets: Sequence[int] = ()  # the original tokens at those positions


class _Rows(NamedTuple):
    """The indices that turn the packed sequence into a padded batch, and back."""

    sources: Tensor  # [rows × width]: where each token is in the packed sequence
    is_real: Tensor  # [rows, 1, 1, width]
    places: Tensor  # [tokens]: each token's place in the flattened rows


def _attention(
    layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Attend within each packed text. A call without `lengths` gets ordinary attention."""
    if "lengths" not in options:
        return sdpa_attention_forward(layer, q, k, v, mask, **options)
    if options.get("sliding_window") is not None:
        raise NotImplementedError
    qkv = [x[0].transpose(0, 1) for x in (q, k, v)]  # each [tokens, heads, head width]
    settings = {"dropout_p": options.get("dropout", 0.0), "scale": options.get("scaling")}

    if rows := options.get("padded_rows"):
        # On a GPU each call is costly, so all the texts go into one padded call.
        shape = (len(options["lengths"]), -1)
        q, k, v = (x.index_select(0, rows.sources).unflatten(0, shape).transpose(1, 2) for x in qkv)
        output = F.scaled_dot_product_attention(q, k, v, rows.is_real, **settings)
        return output.transpose(1, 2).flatten(0, 1).index_select(0, rows.places)[None], None

    # On a CPU each token is costly, so neighbours of equal length are batched, with no padding.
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
    """Switch packing on if, in a trial, it gives the hidden states of plain Transformers."""
    trial = [Tokens((5, 6, 7, 8, 9)), Tokens((9, 5, 7))]
    stock = str(encoder.config._attn_implementation)
    expected = torch.cat([forward(encoder, [tokens])["last_hidden_state"][0] for tokens in trial])
    try:
        encoder.set_attn_implementation("packed_encoder")
        packed = forward(encoder, trial)["last_hidden_state"][0]
        if is_fast(encoder) and torch.allclose(packed, expected, atol=1e-4):
            return True
    except Exception:  # any error means that this model cannot take a packed sequence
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
    """Run the model. Its output is one sequence: all tokens, or those at the indices `keep`."""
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
        # This dummy 4-D mask stops Transformers from building a large one for the whole sequence.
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
    """Keep only the tokens at `index` after the last attention, to save work on the others."""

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
