"""Sequence packing with a shared prefix: a micro-batch as one row of distinct tokens.

No layer but attention sees padding, or a second copy of an instruction. Attention gathers the row
into right-padded sequences, makes one causal call, and gathers the result back. docs/speed.md has
a picture.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ilora_core.model.inputs import Ids, embedded, upload
from ilora_core.model.weights import Model, unwrapped

# (layer, queries, keys, values, scale) to the layer's result; each is [tokens, heads, width].
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, float | None], Tensor]


@dataclass
class Prefix:
    """The keys and values of tokens that were read before, [tokens, heads, width] a layer."""

    length: int = 0
    layers: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)


@dataclass
class Packed:
    """Sequences in one row, in which a prefix that they share is there once."""

    ids: Tensor
    positions: Tensor
    paths: list[list[int]]  # for each sequence, the places of its tokens in the row
    table: Tensor  # the paths, padded on the right: [sequences, longest]
    cells: Tensor  # for each place in the row, a cell of the flattened table that holds it
    prefix: Prefix | None = None  # stands before every sequence
    store: Callable[[nn.Module, Tensor, Tensor], object] | None = None  # takes keys and values

    def inputs(self, model: Model, soft: Tensor | None = None) -> dict[str, Any]:
        return one_row(model, self.ids, self.positions, soft, self)

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float | None
    ) -> Tensor:
        """Attention within each sequence. It is causal, so no token sees the padding."""
        q, k, v = (gather_rows(x, self.table) for x in (q, k, v))
        longest, mask = q.shape[1], None
        if self.prefix:
            keys, values = (x.expand(len(q), *x.shape) for x in self.prefix.layers[layer])
            k, v = torch.cat([keys, k], dim=1), torch.cat([values, v], dim=1)
            if q.is_cpu:
                mask = torch.ones(longest, k.shape[1], dtype=torch.bool).tril(self.prefix.length)
            else:  # FlashAttention takes no mask, so idle queries stand in for the prefix's
                q = F.pad(q, (0, 0, 0, 0, self.prefix.length, 0))
        if self.store:
            self.store(layer, k, v)
        if not q.is_cpu and k.shape[2] < q.shape[2]:  # not every GPU kernel can share key heads
            k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        mixed = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=q.is_cpu
        ).transpose(1, 2)
        if self.prefix:
            mixed = mixed[:, -longest:]
        return mixed.flatten(0, 1).index_select(0, self.cells)


def gather_rows(x: Tensor, table: Tensor) -> Tensor:
    """x[table], by the operation whose gradient needs no sorting."""
    return x.index_select(0, table.flatten()).unflatten(0, table.shape)


def pack(rows: Sequence[Ids], device: torch.device, prefix: Prefix | None = None) -> Packed:
    """Lay the sequences out on the host, so that the device never has to report back."""
    longest, first_position = max(map(len, rows)), prefix.length if prefix else 0
    places: dict[tuple[int, int], int] = {}  # (place of the token before, token) -> place
    positions: list[int] = []
    cells, paths = [], []
    for number, row in enumerate(rows):
        path, place = [], -1
        for column, token in enumerate(row):
            place = places.setdefault((place, token), len(places))
            if place == len(positions):  # no earlier sequence starts with these tokens
                positions.append(first_position + column)
                cells.append(number * longest + column)
            path.append(place)
        paths.append(path)
    table = [list(islice(cycle(path), longest)) for path in paths]  # padded with its own tokens
    return Packed(
        ids=upload([token for _, token in places], device),
        positions=upload(positions, device),
        paths=paths,
        table=upload(table, device),
        cells=upload(cells, device),
        prefix=prefix if first_position else None,
    )


def one_row(
    model: Model, ids: Tensor, positions: Tensor, soft: Tensor | None, attend: Attend
) -> dict[str, Any]:
    """The arguments with which a model runs on one row of tokens, and leaves attention to us."""
    return {
        **embedded(model, ids[None], soft),
        "position_ids": positions[None],
        # Transformers passes a 4-D mask on as it is, and so builds none over the whole row.
        "attention_mask": torch.ones(1, 1, 1, 1, dtype=torch.bool, device=ids.device),
        "use_cache": False,
        "attend": attend,
    }


def logits_at(model: Model, layout: Packed, places: list[int], soft: Tensor | None) -> Tensor:
    """The logits at these places of the row. The vocabulary head runs nowhere else."""
    keep = upload(places, model.device)
    return model(**layout.inputs(model, soft), logits_to_keep=keep).logits.squeeze(0)


def _attention(
    layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Transformers calls this in each layer. A stock call, as from `generate`, works as ever."""
    if "attend" not in options:
        return sdpa_attention_forward(layer, q, k, v, mask, **options)
    for name in ("sliding_window", "softcap", "s_aux", "position_bias"):
        if options.get(name) is not None:
            raise NotImplementedError(f"its attention has a {name}")
    if mask is not None and mask.numel() > 1:
        raise NotImplementedError("its attention makes a mask of its own")
    q, k, v = (x.squeeze(0).transpose(0, 1).to(v.dtype) for x in (q, k, v))  # autocast mixes types
    return options["attend"](layer, q, k, v, options.get("scaling"))[None], None


transformers.AttentionInterface.register("packed", _attention)
transformers.AttentionMaskInterface.register("packed", sdpa_mask)


def is_fast(model: Model) -> bool:
    return unwrapped(model).config._attn_implementation == "packed"


@torch.no_grad()
def use_fast_path(model: Model) -> str | None:
    """Switch a stock model to the fast path if that is exact; if not, return the reason."""
    config = model.config
    layer_types = set(getattr(config, "layer_types", None) or [])
    has_window = not layer_types and getattr(config, "sliding_window", None)
    if config.is_encoder_decoder:
        return "the model has an encoder"
    if has_window or layer_types - {"full_attention"}:  # too far-reaching for a short trial to see
        return "the model has sliding-window or recurrent layers"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        return "the model's position encoding depends on the longest sequence"
    stock = config._attn_implementation
    try:
        _switch_and_try(model)
        return None
    except NotImplementedError as unsupported:
        reason = str(unsupported)
    except Exception:  # whatever else a model raises, it does not take this layout
        reason = "the model does not use Transformers' attention interface"
    model.set_attn_implementation(stock)
    return reason


def _switch_and_try(model: Model) -> None:
    """Raise unless packing leaves each sequence as it is alone. No rounding can move the answer."""
    rows = [(1, 2, 3, 4, 5, 6), (-1, 9, 3), (1, 2, 7, 8)]
    layout, calls = pack(rows, model.device), []
    embeddings = model.get_input_embeddings()(upload([1], model.device))
    poison = torch.full_like(embeddings, torch.nan)  # token -1: it marks all that it reaches
    others = upload(layout.paths[0] + layout.paths[2], model.device)
    alone = torch.cat([model(upload([rows[i]], model.device)).logits[0] for i in (0, 2)])

    def attend(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        calls.append((layer, k.shape, v.shape))
        return layout(layer, q, k, v, scale)

    def logits(positions: Tensor) -> Tensor:
        inputs = one_row(model, layout.ids, positions, poison, attend)
        return model(**inputs, logits_to_keep=others).logits[0]

    model.set_attn_implementation("packed")
    packed = logits(layout.positions)
    layers, shapes = {call[0] for call in calls}, {call[1:] for call in calls}
    is_regular = len(calls) == len(layers) == model.config.num_hidden_layers and len(shapes) == 1
    if not is_regular or packed.shape != alone.shape or packed.isnan().any():
        raise NotImplementedError("the model mixes tokens outside standard attention")
    if torch.equal(packed, logits(2 * layout.positions)):
        raise NotImplementedError("the model takes no position_ids")
    if model.dtype == torch.float32 and (packed - alone).norm() > 1e-3 * alone.norm():
        raise NotImplementedError("packing changes the model's logits")
