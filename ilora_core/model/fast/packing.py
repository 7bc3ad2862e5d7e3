"""Sequence packing with a shared prefix: a micro-batch as one row of distinct tokens.

No layer but attention sees padding, or a second copy of an instruction. Attention gathers the row
into right-padded sequences, makes one causal call, and gathers the result back. docs/models.md has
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
from torch.utils.checkpoint import checkpoint
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ilora_core.model.inputs import Ids, embedded, upload
from ilora_core.model.weights import Model, unwrapped

# Attention as a layer asks for it: plain, in a sliding window, soft-capped, or with sinks.


@dataclass
class Rule:
    """How one layer turns queries and keys into attention weights."""

    scale: float | None = None
    window: int | None = None  # a token sees that many tokens, itself included
    softcap: float | None = None  # scores are squashed to within this size, as in Gemma 2
    sinks: Tensor | None = None  # a score for each head that takes weight and adds no value

    @property
    def is_fused(self) -> bool:
        """Whether torch's fused kernels can compute it."""
        return self.softcap is None and self.sinks is None


# (layer, queries, keys, values, rule) to the layer's result; each tensor is [tokens, heads, width].
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, Rule], Tensor]


def visible(positions: Tensor, keys: int, window: int | None) -> Tensor:
    """For the query at each position, which of the first `keys` positions it sees."""
    distance = positions[..., None] - torch.arange(keys, device=positions.device)
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, rule: Rule) -> Tensor:
    """Attention on tensors of [rows, heads, tokens, width]. With no mask it is causal."""
    if not rule.is_fused:
        if mask is None:
            mask = visible(torch.arange(q.shape[2], device=q.device), k.shape[2], None)
        # The weights take tokens² of memory in each layer, so the backward pass makes them again.
        if torch.is_grad_enabled():
            return checkpoint(_unfused, q, k, v, mask, rule, use_reentrant=False)
        return _unfused(q, k, v, mask, rule)
    if not q.is_cpu and k.shape[1] < q.shape[1]:  # not every GPU kernel can share key heads
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    dtype = v.dtype
    if q.is_cpu and torch.is_grad_enabled():  # in 16 bits, a CPU's backward pass is far slower
        q, k, v = q.float(), k.float(), v.float()
    return F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=mask is None, scale=rule.scale, enable_gqa=q.is_cpu
    ).to(dtype)


def _unfused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, rule: Rule) -> Tensor:
    rows, heads, queries, width = q.shape
    # Query heads that share a key head count as more queries, so no key is copied.
    by_key_head = rows, k.shape[1], heads // k.shape[1] * queries, -1
    by_query_head = rows, heads, queries, -1
    scores = (q.reshape(by_key_head) @ k.transpose(2, 3)).view(by_query_head).float()
    scores = scores * (width**-0.5 if rule.scale is None else rule.scale)
    if rule.softcap is not None:
        scores = rule.softcap * torch.tanh(scores / rule.softcap)
    scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
    if rule.sinks is None:
        weights = scores.softmax(-1)
    else:
        total = torch.logaddexp(scores.logsumexp(-1, keepdim=True), rule.sinks[:, None, None])
        weights = (scores - total).exp()
    return (weights.to(v.dtype).reshape(by_key_head) @ v).view(by_query_head)


# Sequence packing with a shared prefix: a micro-batch as one row of distinct tokens.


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

    def __call__(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        """Attention within each sequence. It is causal, so no token sees the padding."""
        q, k, v = (gather_rows(x, self.table) for x in (q, k, v))
        longest, mask = q.shape[1], None
        if self.prefix:
            keys, values = (x.expand(len(q), *x.shape) for x in self.prefix.layers[layer])
            k, v = torch.cat([keys, k], dim=1), torch.cat([values, v], dim=1)
        if self.store:
            self.store(layer, k, v)
        length = k.shape[1]
        # A window changes nothing for sequences that fit in it.
        if (
            not rule.is_fused
            or (self.prefix and q.is_cpu)
            or (rule.window and length > rule.window)
        ):
            positions = torch.arange(length - longest, length, device=q.device)
            mask = visible(positions, length, rule.window)
        elif self.prefix:  # FlashAttention takes no mask, so idle queries stand in for the prefix's
            q = F.pad(q, (0, 0, 0, 0, self.prefix.length, 0))
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        mixed = attention(q, k, v, mask, rule).transpose(1, 2)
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
    rule = Rule(
        scale=options.get("scaling"),
        window=options.get("sliding_window"),
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
    )
    if "attend" not in options and rule.is_fused:
        return sdpa_attention_forward(layer, q, k, v, mask, **options)
    if "attend" not in options:
        if mask is None and q.shape[2] == 1:  # a decoding step, which sees all of its cache
            mask = torch.ones((), dtype=torch.bool, device=q.device)
        return attention(q, k, v, mask, rule).transpose(1, 2), None
    if options.get("position_bias") is not None:
        raise NotImplementedError("its attention has a position bias")
    if mask is not None and mask.numel() > 1:
        raise NotImplementedError("its attention makes a mask of its own")
    q, k, v = (x.squeeze(0).transpose(0, 1).to(v.dtype) for x in (q, k, v))  # autocast mixes types
    return options["attend"](layer, q, k, v, rule)[None], None


transformers.AttentionInterface.register("packed", _attention)
transformers.AttentionMaskInterface.register("packed", sdpa_mask)


def is_fast(model: Model) -> bool:
    return unwrapped(model).config.get_text_config()._attn_implementation == "packed"


@torch.no_grad()
def use_fast_path(model: Model) -> str | None:
    """Switch a stock model to the fast path if that is exact; if not, return the reason."""
    if model.config.is_encoder_decoder:
        return "the model has an encoder"
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or [])
    if others := kinds - {"full_attention", "sliding_attention"}:
        return f"the model has {min(others)} layers"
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
    _set_attention(model, stock)
    return reason


def _set_attention(model: Model, name: str) -> None:
    """Set the language model's attention. A vision or audio tower keeps its own."""
    has_towers = model.config.get_text_config() is not model.config
    model.set_attn_implementation({"text_config": name} if has_towers else name)


def _configured_windows(model: Model) -> list[int | None]:
    """Each layer's sliding window, as Transformers' own masks have it."""
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _switch_and_try(model: Model) -> None:
    """Raise unless packing leaves each sequence as it is alone. No rounding can move the answer."""
    rows = [(1, 2, 3, 4, 5, 6), (-1, 9, 3), (1, 2, 7, 8)]
    layout, calls = pack(rows, model.device), []
    embeddings = model.get_input_embeddings()(upload([1], model.device))
    poison = torch.full_like(embeddings, torch.nan)  # token -1: it marks all that it reaches
    others = upload(layout.paths[0] + layout.paths[2], model.device)
    alone = torch.cat([model(upload([rows[i]], model.device)).logits[0] for i in (0, 2)])

    def attend(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        calls.append((layer, rule.window))
        return layout(layer, q, k, v, rule)

    def logits(ids: Tensor, positions: Tensor, soft: Tensor | None = None) -> Tensor:
        inputs = one_row(model, ids, positions, soft, attend)
        return model(**inputs, logits_to_keep=others).logits[0]

    _set_attention(model, "packed")
    poisoned = logits(layout.ids, layout.positions, poison)
    windows, configured = dict(calls), _configured_windows(model)
    is_regular = len(calls) == len(windows) == len(configured)  # one call a layer
    if not is_regular or poisoned.shape != alone.shape or poisoned.isnan().any():
        raise NotImplementedError("the model mixes tokens outside standard attention")
    if list(windows.values()) != configured:  # a window is too long for these rows to show it
        raise NotImplementedError("the model does not tell its attention of its sliding window")
    packed = logits(layout.ids.abs(), layout.positions)
    if torch.equal(packed, logits(layout.ids.abs(), 2 * layout.positions)):
        raise NotImplementedError("the model takes no position_ids")
    if model.dtype == torch.float32 and (packed - alone).norm() > 1e-3 * alone.norm():
        raise NotImplementedError("packing changes the model's logits")
