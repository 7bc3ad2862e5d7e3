"""What throughput.py measures with: a clock, peak memory, and a count of arithmetic operations."""

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle
from transformers.pytorch_utils import Conv1D

import causal_lm


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started, result = time.perf_counter(), work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def peak_bytes(work: Callable[[], Any]) -> int:
    """The most that tensors took during the work, beyond those that were there before it."""
    if torch.cuda.is_available():
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events), default=0)


def matrix_multiply_rate(model: causal_lm.Model) -> float:
    """Operations a second, at best, on a product as wide as the model's."""
    width, rows = model.config.hidden_size, 8192 if torch.cuda.is_available() else 1024
    a, b = (
        torch.randn(n, width, dtype=model.dtype, device=model.device) for n in (rows, 3 * width)
    )
    inputs = [a]
    if a.is_cpu and a.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        inputs.append(a.to_mkldnn())  # oneDNN, which beats MKL on some processors
    times = (timed(partial(torch.nn.functional.linear, x, b))[0] for x in inputs * 20)
    return 2 * rows * width * 3 * width / min(times)


def _hook_products(model: causal_lm.Model, counts: list[int]) -> list[RemovableHandle]:
    def count(layer: Any, inputs: Any, _: Any) -> None:
        passes = (
            1 + inputs[0].requires_grad + (layer.weight.requires_grad and torch.is_grad_enabled())
        )
        counts.append(2 * passes * layer.weight.numel() * inputs[0].shape[:-1].numel())

    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear | Conv1D)]
    return [layer.register_forward_hook(count) for layer in layers]


def count_operations(
    model: causal_lm.Model, do: Callable[[Any], Any], pieces: Iterable[Any]
) -> int:
    """Counted in a pass of their own, since the hooks cost time and turn --compile off."""
    counts: list[int] = []
    with ExitStack() as hooks:
        for hook in _hook_products(model, counts):
            hooks.enter_context(hook)
        for piece in pieces:
            do(piece)
    return sum(counts)
