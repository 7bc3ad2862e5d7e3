"""The key-value cache: prefill, and attention for the tokens of a decoding step."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, takewhile
from os.path import commonprefix

import torch
from torch import Tensor, nn

from ilora_core.data.examples import Example
from ilora_core.model.fast.attention import Rule, attention, visible
from ilora_core.model.fast.packing import Prefix, gather_rows, is_fast, logits_at, one_row, pack
from ilora_core.model.inputs import Ids, mixed_precision, upload
from ilora_core.model.weights import Model, unwrapped
from ilora_core.run.gradients import group_by_length

DECODING_FACTOR = 8  # decoding keeps keys and values alone, so takes that many times the tokens
_ALIGNMENT = 16  # a GPU copies an attention mask whose rows are no multiple of this


def prefixed_batches(
    model: Model, examples: Sequence[Example], room: int, max_tokens: int, soft: Tensor | None
) -> Iterator[tuple[list[int], Prefix]]:
    """Groups of indices, each with what all prompts start with, which is read just once.

    A row counts against `max_tokens` with the rest of its prompt, and `room` for an answer.
    """
    prompts = [example.prompt_ids for example in examples]
    for family, prefix in prefixed_families(unwrapped(model), prompts, soft, 0):
        saved = prefix.length - prefix.length // DECODING_FACTOR  # attention still copies it
        for group in group_by_length([len(prompts[i]) - saved + room for i in family], max_tokens):
            yield [family[i] for i in group], prefix


@torch.no_grad()
def prefixed_families(
    model: Model, prompts: Sequence[Ids], soft: Tensor | None, max_tokens: int
) -> Iterator[tuple[list[int], Prefix]]:
    """The prompts behind each soft prompt, with the keys and values of what they all start with.

    Prompts that fit `max_tokens` together get no prefix: packing shares it without another pass.
    """
    families = defaultdict(list)
    for i, prompt in enumerate(prompts):
        families[tuple(takewhile(lambda token: token < 0, prompt))].append(i)
    for family in families.values():
        common = commonprefix([tuple(prompts[i][:-1]) for i in family])
        fits = len(family) * max(len(prompts[i]) for i in family) <= max_tokens
        is_useful = common and is_fast(model) and not fits
        yield family, _read_prefix(model, common, soft) if is_useful else Prefix()


def _read_prefix(model: Model, ids: Ids, soft: Tensor | None) -> Prefix:
    layout, prefix = pack([ids], model.device), Prefix(len(ids))
    layout.store = lambda layer, k, v: prefix.layers.update({layer: (k[0], v[0])})
    with mixed_precision(model):
        model.base_model(**layout.inputs(model, soft))
    return prefix


class Cache:
    """Keys and values, each [rows, heads, columns, width] a layer. A column is a position."""

    drafts_a_step = 64  # over all rows: with more tokens, a step costs what it saves

    def __init__(self, model: Model, prompts: Sequence[Ids], room: int) -> None:
        self.model, self.prompts = model, prompts
        self.columns = _aligned(max(map(len, prompts)) + room)
        self.stores: dict[nn.Module, list[Tensor]] = {}  # made once a layer shows their shapes

    def prefill(self, prefix: Prefix, max_tokens: int, soft: Tensor | None) -> Tensor:
        """Read the prompts, which come longest first, and return each one's next logits."""
        rests, logits = [prompt[prefix.length :] for prompt in self.prompts], []
        for group in group_by_length([len(rest) for rest in rests], max_tokens):
            rows = slice(group[0], group[-1] + 1)
            layout = pack(rests[rows], self.model.device, prefix)
            layout = replace(layout, store=partial(self._fill, rows))
            logits.append(logits_at(self.model, layout, [path[-1] for path in layout.paths], soft))
        return torch.cat(logits)

    def _fill(self, rows: slice, layer: nn.Module, k: Tensor, v: Tensor) -> None:
        if layer not in self.stores:
            sizes = [(len(self.prompts), x.shape[2], self.columns, x.shape[3]) for x in (k, v)]
            self.stores[layer] = [k.new_zeros(size) for size in sizes]
        for store, x in zip(self.stores[layer], (k, v), strict=True):
            store[rows, :, : x.shape[1]] = x.transpose(1, 2)

    def step(self, ids: Tensor, columns: Sequence[range]) -> Tensor:
        """The logits after each new token. `ids` fill the `columns` of each row in turn."""
        places: list[tuple[int, int, int]] = []  # each token's row, column and cell
        most, table = max(map(len, columns)), []
        for row, own in enumerate(columns):
            table.append([len(places) + min(i, len(own) - 1) for i in range(most)])
            places += [(row, column, row * most + i) for i, column in enumerate(own)]
        used = _aligned(max(own.stop for own in columns))
        return self._forward(ids, upload(places, ids.device), upload(table, ids.device), used)

    def _forward(self, ids: Tensor, places: Tensor, table: Tensor, used: int) -> Tensor:
        """`table` lays the tokens out as [rows, most in a row], as in packing."""
        rows, columns, cells = places.T.contiguous()
        is_ragged = table.shape[1] > 1

        @cache
        def seen(window: int | None) -> Tensor:
            return visible(columns[table], used, window)[:, None]

        @cache
        def bias(window: int | None, sharing: int, dtype: torch.dtype) -> Tensor:
            mask = torch.where(seen(window), 0, -torch.inf).to(dtype)
            return mask.repeat_interleave(sharing, dim=2)

        def attend(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
            keys, values = (store[: len(table), :, :used] for store in self.stores[layer])
            keys[rows, :, columns], values[rows, :, columns] = k, v
            q = gather_rows(q, table) if is_ragged else q[:, None]
            if rule.is_fused:
                # Query heads that share a key head count as more queries, so no key is copied.
                sharing = q.shape[2] // k.shape[1]
                q = q.unflatten(2, (-1, sharing)).transpose(1, 2).flatten(2, 3)
                mixed = attention(q, keys, values, bias(rule.window, sharing, q.dtype), rule)
                mixed = mixed.unflatten(2, (-1, sharing)).transpose(1, 2).flatten(2, 3)
            else:
                mixed = attention(q.transpose(1, 2), keys, values, seen(rule.window), rule)
                mixed = mixed.transpose(1, 2)
            return mixed.flatten(0, 1).index_select(0, cells) if is_ragged else mixed[:, 0]

        return self.model(**one_row(self.model, ids, columns, None, attend)).logits[0]

    def keep(self, rows: Sequence[int]) -> None:
        """Go on with these rows, in this order. Only those that change their place are copied."""
        if moves := [(new, old) for new, old in enumerate(rows) if new != old]:
            to, source = upload(moves, self.model.device).T.contiguous()
            for store in chain(*self.stores.values()):
                store[to] = store[source]


def _aligned(length: int) -> int:
    return -(-length // _ALIGNMENT) * _ALIGNMENT
