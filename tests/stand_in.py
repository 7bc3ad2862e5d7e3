"""A stand-in accelerator on the CPU: plain tensors on device "gpu:0", whose bytes are host memory.

Every ATen operator with a CPU kernel is registered for torch's spare backend (PrivateUse1). A call
is refused if it mixes host and device tensors as CUDA would refuse it, and counted in `counts`.
It is no tensor subclass, so `.data = view`, Parameters, hooks and inference mode work as on CUDA.
Past `memory.cap` bytes of live tensors it runs out of memory, with no allocator's overhead.
It cannot show CUDA's own kernels, rounding, streams or NCCL.
It uses private torch calls, and cannot be undone within a process: run it in a subprocess.
"""

import math
import sys
import weakref
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten, counts, sites = torch.ops.aten, Counter(), Counter()
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_NO_KERNEL = {"empty", "empty_strided", "set_", "resize_", "is_set_to"}
_WAITS = {"_local_scalar_dense", "nonzero", "_unique2", "_unique", "unique_dim", "equal",
          "bincount", "unique_consecutive", "masked_select", "_linalg_eigh",
          "repeat_interleave"}  # fmt: skip
_INDEXED = {"index", "_index_put_impl_"}  # their indices may be on the host


class _Module:
    is_initialized = is_available = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device, device_count = staticmethod(lambda: 0), staticmethod(lambda: 1)
    manual_seed_all = staticmethod(lambda seed: None)  # it draws from the host's generator
    get_rng_state = staticmethod(lambda *_: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, *_: torch.set_rng_state(state))
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16, torch.float16])
    device = staticmethod(contextmanager(lambda _: (yield)))
    _initialized = True


_setup_privateuseone_for_python_backend("gpu", _Module())
DEVICE = torch.device("gpu", 0)


class _Memory:
    cap, used, peak, refusals = math.inf, 0, 0, 0

    def take(self, storage):
        if self.used + storage.nbytes() > self.cap:
            self.refusals += 1
            raise torch.OutOfMemoryError("the stand-in is out of memory")
        self.used += storage.nbytes()
        self.peak = max(self.peak, self.used)
        weakref.finalize(storage, self._give_back, storage.nbytes())

    def _give_back(self, size):
        self.used -= size


memory = _Memory()


def _is_here(x):
    return isinstance(x, Tensor) and x.device.type == "gpu"


def host(x):
    """A host tensor on the same bytes."""
    storage = getattr(x.untyped_storage(), "host", None)
    if storage is None:
        return torch.empty(x.shape, dtype=x.dtype, device="cpu")
    y = torch.empty(0, dtype=x.dtype, device="cpu")
    y.set_(storage, x.storage_offset(), x.shape, x.stride())
    torch._C._set_conj(y, x.is_conj())
    return y


def _placed(y, known, x=None):
    """Point a device tensor at the bytes of host tensor y."""
    bytes_ = y.untyped_storage()
    storage = known.get(bytes_._cdata)
    if storage is None or storage.nbytes() != bytes_.nbytes():
        make = torch._C._construct_storage_from_data_pointer
        storage = make(bytes_.data_ptr(), DEVICE, bytes_.nbytes())
        storage.host = bytes_
        memory.take(bytes_)
    x = torch._C._acc.create_empty_tensor((0,), y.dtype) if x is None else x
    place = aten.set_.source_Storage_storage_offset
    place.redispatch(_CPU_KEY, x, storage, y.storage_offset(), y.shape, y.stride())
    return x


def _wait(kind):
    counts[kind] += 1
    frame = sys._getframe(1)
    while frame.f_back and ("/torch/" in (n := frame.f_code.co_filename) or n == __file__):
        frame = frame.f_back
    sites[f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno} {kind}"] += 1


def _kernel(op):
    name = op.__name__.split(".")[0]
    if op.is_view:  # it touches no bytes, so the CPU's kernel serves as it is
        return lambda *args, **kwargs: op.redispatch(_CPU_KEY, *args, **kwargs)
    is_pointwise = torch.Tag.pointwise in op.tags or name in ("fill_", "masked_fill_", "where")

    def run(*args, **kwargs):
        pairs, known = {}, {}

        def down(x, may_be_host=False):
            if isinstance(x, list | tuple):
                return [down(item, name in _INDEXED) for item in x]
            if _is_here(x):
                y = host(x)
                pairs[id(y)], known[y.untyped_storage()._cdata] = (x, y), x.untyped_storage()
                if may_be_host and x.dtype == torch.bool:
                    _wait("sync")  # a mask becomes indices by nonzero
                return y
            if isinstance(x, Tensor):
                if may_be_host:
                    _wait("upload")
                elif x.dim() or not (is_pointwise or name in _INDEXED):
                    raise RuntimeError(f"{op}: expected all tensors on {DEVICE}, but one is on cpu")
            if isinstance(x, torch.Generator):
                raise RuntimeError(f"{op}: expected a generator on {DEVICE}, but it is on cpu")
            return torch.device("cpu") if isinstance(x, torch.device) else x

        def up(y):
            if isinstance(y, list | tuple):
                return type(y)(map(up, y)) if type(y) in (list, tuple) else tuple(map(up, y))
            if not isinstance(y, Tensor):
                return y
            return pairs[id(y)][0] if id(y) in pairs else _placed(y, known)

        if name.endswith("_") and isinstance(args[0], Tensor) and not _is_here(args[0]):
            raise RuntimeError(f"{op}: writes a {DEVICE} result into a tensor on cpu")
        if name == "index" and not _is_here(args[0]):
            raise RuntimeError(f"{op}: indices on {DEVICE} for a tensor on cpu")
        with torch._C._AutoDispatchBelowADInplaceOrView():
            result = op(*map(down, args), **{k: down(v) for k, v in kwargs.items()})
            for x, y in pairs.values():  # an `out` or `resize_` may have changed it
                if (x.shape, x.stride()) != (y.shape, y.stride()):
                    _placed(y, known, x)
            counts["ops"] += name not in _NO_KERNEL
            counts[f"op {name}"] += name not in _NO_KERNEL
            if name in _WAITS:
                _wait("sync")
            return up(result)

    return run


def _copy(source, target, non_blocking=False):
    if _is_here(source) and _is_here(target):
        counts["ops"] += 1
        counts["op copy_"] += 1
    elif not non_blocking:  # CUDA waits for its stream after a blocking copy, in either direction
        _wait("sync" if _is_here(source) else "upload")
    with torch._C._AutoDispatchBelowADInplaceOrView():
        (host(target) if _is_here(target) else target).copy_(
            host(source) if _is_here(source) else source
        )
    return target


_library = torch.library.Library("aten", "IMPL")
for _name in torch._C._dispatch_get_all_op_names():
    _has = lambda key: torch._C._dispatch_has_kernel_for_dispatch_key(_name, key)  # noqa: B023, E731
    if _name.startswith("aten::") and _has("CPU") and not _has("CompositeImplicitAutograd"):
        _base, _, _overload = _name[6:].partition(".")
        _op = getattr(getattr(aten, _base), _overload or "default")
        _library.impl(_op, _kernel(_op), "PrivateUse1")
_library.impl("_copy_from", _copy, "PrivateUse1")
_library.impl("_copy_from", torch.library.fallthrough_kernel, "Conjugate")  # else it recurses

_sdpa, _all_reduce = F.scaled_dot_product_attention, dist.all_reduce


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """One fused call, counted under the kernel that CUDA's rules (sdp_utils.cpp, sm80) choose."""
    if not _is_here(query) or dropout_p:
        return _sdpa(query, key, value, attn_mask, dropout_p, is_causal, **options)
    is_grouped = query.shape[1] != key.shape[1]
    is_flash = attn_mask is None and query.dtype != torch.float32
    counts["sdpa " + ("flash" if is_flash else "math" if is_grouped else "efficient")] += 1
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
        if attn_mask.dtype != query.dtype:
            raise RuntimeError("invalid dtype for bias - should match query's dtype")
        if any(stride % 8 for stride in attn_mask.stride()[:-1]):  # CUDA pads a copy, each call
            counts["sdpa mask padded"] += 1
            counts["ops"] += 2
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    return fused(
        query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=options.get("scale")
    )[0]


def install():
    """Let the libraries that know only real devices work with `--device gpu:0`."""
    import peft.peft_model
    from transformers import PreTrainedModel

    torch.autograd.set_multithreading_enabled(False)
    F.scaled_dot_product_attention = _attention
    dist.all_reduce = lambda x, *a, **k: _all_reduce(host(x) if _is_here(x) else x, *a, **k)
    torch.serialization.register_package(  # so that a checkpoint needs its map_location
        0, lambda storage: "cuda:0" if storage.device.type == "gpu" else None, lambda *_: None
    )
    torch.UntypedStorage.cpu = lambda storage: getattr(storage, "host", storage)
    load = PreTrainedModel.from_pretrained.__func__

    def load_then_move(cls, *args, device_map=None, **options):
        if isinstance(device_map, dict):  # a chat model's head alone, which stays on the host
            return load(cls, *args, device_map=device_map, **options)
        loaded = load(cls, *args, **options)
        (loaded[0] if isinstance(loaded, tuple) else loaded).to(device_map or "cpu")
        return loaded

    PreTrainedModel.from_pretrained = classmethod(load_then_move)
    peft.peft_model.infer_device = lambda: "cpu"
