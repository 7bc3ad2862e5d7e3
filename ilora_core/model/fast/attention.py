"""Attention as a layer asks for it: plain, in a sliding window, soft-capped, or with sinks."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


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
    return F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=mask is None, scale=rule.scale, enable_gqa=q.is_cpu
    )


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
