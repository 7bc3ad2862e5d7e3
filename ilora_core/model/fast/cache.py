"""Fast decoding: the key-value cache, replaying a step as a CUDA graph, and drafting tokens."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, cycle, islice, takewhile
from os.path import commonprefix

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from ilora_core.data.examples import Example
from ilora_core.model.fast.packing import (
    Prefix,
    Rule,
    attention,
    gather_rows,
    is_fast,
    logits_at,
    one_row,
    pack,
    visible,
)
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


# Decoding under --compile: a step's kernels are recorded once, and replayed in one call.
#
# Launching them one by one from Python takes several times as long as a GPU needs to run them.

# Their layers never ask the device for a value, as a mixture of experts does.
_RECORDABLE = ("llama", "mistral", "qwen2", "qwen3", "granite", "gpt2", "gpt_neox")
_PLAIN_STEPS = 4  # recording costs about as much, so short answers go without


def can_replay(model: Model) -> bool:
    rope = (getattr(model.config, "rope_parameters", None) or {}).get("rope_type")
    is_static = model.config.model_type in _RECORDABLE and rope != "dynamic"
    is_sharded = any(isinstance(module, FSDPModule) for module in model.modules())
    is_wanted = model.device.type == "cuda" and hasattr(model, "is_compiled")
    return is_wanted and is_static and not is_sharded


class GraphedCache(Cache):
    """A recording has fixed shapes: one token a row, and all the cache's columns."""

    drafts_a_step = 0
    _steps = _rows = 0

    def step(self, ids: Tensor, columns: Sequence[range]) -> Tensor:
        self._steps += 1
        if self._steps <= _PLAIN_STEPS:
            return super().step(ids, columns)
        is_stale = not self._rows or len(ids) <= self._rows // 4  # most of its rows have ended
        self._rows = len(ids) if is_stale else self._rows
        places = [(row, own.start, row) for row, own in enumerate(columns)]
        places += [(row, 0, row) for row in range(len(ids), self._rows)]  # in ended rows' places
        if is_stale:
            self._record(ids.clone(), upload(places, ids.device))
        self._ids[: len(ids)] = ids
        self._places.copy_(upload(places, ids.device))
        self._graph.replay()
        return self._logits[: len(ids)]

    def _record(self, ids: Tensor, places: Tensor) -> None:
        self._ids, self._places = ids, places
        self._table = torch.arange(len(ids), device=ids.device)[:, None]
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):  # NCCL has threads
            self._logits = self._forward(self._ids, self._places, self._table, self.columns)


# Prompt-lookup decoding: guess the next tokens from earlier text, and check them in one step.


class Drafter:
    """It keeps an account of the time that its drafts save and cost, and drafts while in credit.

    Time is counted in tokens and not by a clock, so that a run repeats exactly.
    """

    def __init__(self, prompts: Sequence[Ids], limit: int, most: int, is_cpu: bool) -> None:
        """An answer has up to `limit` tokens, and a step's drafts have `most` in all."""
        self.prompts, self.limit, self.most = list(map(_as_text, prompts)), limit, most
        # Roughly how many more tokens cost as much as a step does, and as a wait for the device.
        self.step_cost, self.wait_cost = (32, 0) if is_cpu else (256, 64)
        self.credit = self.step_cost / 2

    def drafts(self, rows: Sequence[int], answers: Sequence[Ids]) -> list[list[int]]:
        """A guess at how each of these prompts' answers goes on, if checking it may pay."""
        share, drafts = self.most // len(rows), []
        if share and self.credit > 0:
            for i in rows:
                room = self.limit - len(answers[i]) - 1
                drafts.append(_draft(self.prompts[i] + _as_text(answers[i]), min(share, room)))
            if self._gain(drafts, right=sum(map(len, drafts))) > 0:
                return drafts
        return [[] for _ in rows]

    def settle(self, drafts: Sequence[Ids], steps: int, right: int) -> None:
        """Book some steps, in which `right` tokens of the drafts were kept."""
        # Plain steps earn a little, so that a new trial comes now and then, for 3% of their time.
        gain = self._gain(drafts, right) if any(drafts) else steps * self.step_cost / 32
        self.credit = min(self.credit + gain, self.step_cost)

    def _gain(self, drafts: Sequence[Ids], right: int) -> float:
        """A right token saves its row's share of a step. Each drafted one has to be read."""
        saved = right * (self.step_cost / len(drafts) + 1)
        return saved - sum(map(len, drafts)) - self.wait_cost


def _as_text(tokens: Ids) -> str:
    """A character a token, so that Python's string search finds repeats. Soft tokens have none."""
    return "".join(chr(token) for token in tokens if token >= 0)


def _draft(text: str, most: int) -> list[int]:
    """What followed the last tokens when they came before. A longer match earns a longer draft."""
    for length in (32, 16, 8, 4, 2) if most else ():
        start = text.rfind(text[-length:], 0, -1)
        if start >= 0:
            return list(map(ord, islice(cycle(text[start + length :]), min(length // 2, most))))
    return []
