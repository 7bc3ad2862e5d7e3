"""Run a causal language model on examples: loading, loss, hidden states and decoding.

The fast path lays a micro-batch out as one row of distinct tokens, so that no layer works on
padding or on a second copy of a shared instruction. docs/speed.md explains it with a picture.
A model that it cannot serve exactly takes the padded path, in stock Transformers calls.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import chain, cycle, islice, pairwise, takewhile, zip_longest
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from peft import (
    LoraConfig,
    PeftModel,
    PromptTuningConfig,
    get_peft_model,
    set_peft_model_state_dict,
)
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.pytorch_utils import Conv1D

from data_prep import Example, HasIds, InputError, Task, bounded, say

Model = Any  # a Transformers causal model, bare or wrapped by PEFT
Predict = Callable[..., Iterable[tuple[int, str]]]  # `generate`, for one task
_DECODING_FACTOR = 8  # it keeps keys and values alone, so takes that many times the tokens
_GUESSES_A_STEP = 64  # over all rows: with more tokens, a step costs what it saves
_BLOCK = 128  # queries an attention call: fewer pay for calls, more for keys that they cannot see
_LIKE_LLAMA = ("Llama", "Qwen2", "Qwen3", "Granite")  # whose layers have faster forms below
_Ids = Sequence[int]
_Settled = Callable[[str], str | None] | None
_Example = TypeVar("_Example", bound=HasIds)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model and optimiser").add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="Hugging Face name or folder")
    add(
        "--dtype",
        choices=["float32", "bfloat16"],
        default="bfloat16" if torch.cuda.is_available() else "float32",
        help="of the frozen weights; what is trained stays float32",
    )
    add("--micro-batch-tokens", type=bounded(int, 1), help="bounds memory (default: what fits)")
    add("--full-text", action="store_true", help="decode on, past all that the metric reads")
    add("--gradient-checkpointing", action="store_true", help="less memory, for a second pass")
    add("--init-adapter", metavar="DIR", help="start from this PEFT LoRA adapter, at its own rank")
    add("--lora-rank", type=bounded(int, 0), default=8, help="of the update B·A; 0: all weights")
    add("--lora-alpha", type=bounded(int, 1), default=16, help="the update is scaled by alpha / r")
    add("--lr", type=bounded(float, 0), default=2e-3, help="AdamW's peak rate; 1e-4 at rank 0")
    add("--warmup", type=bounded(float, 0, 1), default=0.2, help="share of each task's steps")
    add("--schedule", choices=["constant", "linear"], default="constant", help="after the warm-up")


def learning_rate(args: argparse.Namespace, step: int, steps: int) -> float:
    """A linear rise to --lr, then constant, or a linear fall that reaches zero after the end."""
    rising = round(args.warmup * steps)
    if step < rising:
        return args.lr * (step + 1) / rising
    return args.lr * ((steps - step) / (steps - rising) if args.schedule == "linear" else 1)


# Loading

_MODEL_FIX = "give a model's folder or Hugging Face name (a gated one needs `hf auth login`)"


def load_tokenizer(args: argparse.Namespace) -> PreTrainedTokenizerBase:
    transformers.logging.set_verbosity_error()
    with loading(f"--model {args.model}"):
        config = AutoConfig.from_pretrained(args.model, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(args.model, trust_remote_code=False)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_causal or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        raise InputError(f"--model {args.model} is no causal language model; choose one like GPT-2")
    if tokenizer.eos_token_id is None or not tokenizer.encode("a", add_special_tokens=False):
        fix = "save its tokenizer in the same folder, with an eos_token"
        raise InputError(f"--model {args.model} has no usable tokenizer; {fix}")
    if args.chat_template:  # an answer ends with the token that closes the assistant's turn
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "\uffff"}]
        with loading(f"the chat template of {args.model}", "leave out --chat-template"):
            if not tokenizer.chat_template:
                raise ValueError("it has none")
            text = str(tokenizer.apply_chat_template(turns, tokenize=False))
            after = text.split("\uffff")[1].lstrip()
        signs = [
            token.content for token in tokenizer.added_tokens_decoder.values() if token.special
        ]
        tokenizer.eos_token = next(filter(after.startswith, signs), tokenizer.eos_token)
    return tokenizer


def load_model(args: argparse.Namespace, tasks: Sequence[Task], soft_tokens: int = 0) -> Model:
    """The frozen base model, with any --init-adapter, on this process's device. Dropout is off.

    `soft_tokens` is the room that the method needs before each prompt. An unset
    `args.micro_batch_tokens` is filled in.
    """
    if soft_tokens and (args.lora_rank == 0 or args.init_adapter or args.already_learned):
        flags = "--lora-rank 0, --init-adapter and --already-learned"
        raise InputError(f"a prompt method trains no weights and has no memory; leave out {flags}")
    trains_base = _check_adapter(args) if args.init_adapter else args.lora_rank == 0
    with loading(f"--model {args.model}"):
        config = AutoConfig.from_pretrained(args.model, trust_remote_code=False)
    longest = max((len(e.prompt_ids) for task in tasks for e in task.train + task.test), default=0)
    needed = soft_tokens + longest + (args.max_answer_tokens or 0) + 1
    if needed > (positions := getattr(config, "max_position_embeddings", None) or math.inf):
        raise InputError(
            f"--model {args.model} has {positions} positions, and the longest example may need "
            f"{needed}; lower --max-prompt-tokens or --max-answer-tokens"
        )
    transformers.logging.disable_progress_bar()
    dtype = "float32" if trains_base else args.dtype
    if dtype == "bfloat16" and device().type == "cpu" and not _cpu_has_bfloat16():
        say("This processor only emulates bfloat16: --dtype float32 is several times as fast")
    say(f"Loading {args.model} in {dtype} on {device()} (the first use downloads it)")
    with loading(f"--model {args.model}"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            args.model,
            dtype=getattr(torch, dtype),
            device_map=device(),  # so that no whole copy passes through main memory
            trust_remote_code=False,
            output_loading_info=True,
        )
        model, report = loaded
        if report["missing_keys"]:  # Transformers would fill them with noise
            raise ValueError(f"its files lack the weight {min(report['missing_keys'])}")
    model = prepare(model, args)
    return _with_adapter(model, args.init_adapter) if args.init_adapter else model


def prepare(model: Model, args: argparse.Namespace) -> Model:
    """Freeze a stock model, switch it to the fast path, and fit it to the memory that is there."""
    model = model.eval().requires_grad_(False)
    _use_faster_layers(model)
    if reason := use_fast_path(model):
        say(f"Taking the padded path, which is slower: {reason}")
    if args.gradient_checkpointing:  # Transformers' own switch needs training mode, so dropout
        for layer in _layers(model)[:-1]:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    args.micro_batch_tokens = args.micro_batch_tokens or token_budget(model, args, *_memory())
    return model


def _memory() -> tuple[float, int]:
    """This process's bytes, and the micro-batch beyond which its device gains no speed."""
    if device().type == "cuda":
        return torch.cuda.get_device_properties(device()).total_memory, 8192
    return psutil.virtual_memory().total / int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 2048


def token_budget(model: Model, args: argparse.Namespace, memory: float, most: int) -> int:
    """The tokens of a micro-batch that fit beside the weights, in training and in decoding.

    It goes by total memory, not free memory, so that a resumed run rounds as the first did.
    """
    config, size = model.config.get_text_config(), model.dtype.itemsize
    width, layers = config.hidden_size, config.num_hidden_layers
    inner = getattr(config, "intermediate_size", None) or 4 * width
    # For its backward pass a layer keeps at most, per token: in float32 the inputs of two norms and
    # two LoRA matrices; queries, keys, values and their result; and three feed-forward vectors.
    layer = 4 * 4 * width + size * (4 * width + 3 * inner)
    kept = 2 * layer + layers * size * width if args.gradient_checkpointing else layers * layer
    cache = _DECODING_FACTOR * size * (2 * layers * width + 4 * width + 3 * inner)
    weights = model.get_memory_footprint() * (1 if args.lora_rank else 7)  # Adam, and copies
    tokens = (0.85 * memory - weights) / max(kept + 12 * config.vocab_size, cache)
    return min(max(int(tokens) // 256 * 256, 256), most)


def _check_adapter(args: argparse.Namespace) -> bool:
    """Refuse all but LoRA, and say whether it trains some of the model's own weights too."""
    path = Path(args.init_adapter, "adapter_config.json")
    with loading(f"--init-adapter {args.init_adapter}", "give the folder of a PEFT LoRA adapter"):
        config = json.loads(path.read_text(encoding="utf-8"))
        if config.get("peft_type") != "LORA" or config.get("alora_invocation_tokens"):
            raise ValueError(f"{path} describes another kind of adapter")
    if args.lora_rank == 0:
        raise InputError("--init-adapter trains that adapter alone; leave out --lora-rank 0")
    return bool(config.get("modules_to_save")) or config.get("bias", "none") != "none"


def _with_adapter(model: Model, folder: str | Path) -> Model:
    fix = "restore its files, or give the --model that it was trained on"
    with loading(f"the adapter {folder}", fix), warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")  # else they stay untrained
        return PeftModel.from_pretrained(model, str(folder), is_trainable=True).eval()


@contextmanager
def loading(what: str, fix: str = _MODEL_FIX) -> Iterator[None]:
    """Turn whatever goes wrong while loading into one message."""
    try:
        yield
    except Exception as error:  # the hub, safetensors and tokenizers share no base class
        cause = str(error).strip().split("\n")[0].rstrip(".")
        if re.search("connect|network|offline|timed out", cause, re.IGNORECASE):
            fix = "check the network, or give --model a folder"
        raise InputError(f"cannot load {what}: {cause}; {fix}") from None


def device() -> torch.device:
    """This process's GPU where there is one."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every shape
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def _cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def _unwrapped(model: Model) -> Model:
    return model.get_base_model() if isinstance(model, PeftModel) else model


def lora_targets(model: Model) -> dict[str, Any]:
    """LoraConfig's arguments for the query and value weights, or the layers that hold them."""
    linear = {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D)}
    leaves = {name.split(".")[-1] for name in linear}
    apart = [["q_proj", "v_proj"], ["query", "value"], ["q_lin", "v_lin"]]
    known = [*apart, ["c_attn"], ["query_key_value"], ["qkv_proj"], ["Wqkv"]]
    targets = next((names for names in known if leaves.issuperset(names)), None)
    if targets is None:
        targets = [n for n in linear if "attn" in n.lower() or "attention" in n.lower()]
    if not targets:  # a recurrent model: its mixer's input stands in for attention
        targets = [name for name in linear if name.endswith(".in_proj")]
    if not targets:
        raise InputError("LoRA finds no attention weights in this --model; choose another")
    is_transposed = any(isinstance(module, Conv1D) for module in linear.values())
    return {"target_modules": targets, "fan_in_fan_out": is_transposed, "task_type": "CAUSAL_LM"}


# The trainable weights as one vector


def make_trainable(model: Model, lora: LoraConfig) -> Model:
    """The model with this LoRA, unless it has an --init-adapter. Rank 0 frees all its weights."""
    if isinstance(model, PeftModel):
        return model
    return get_peft_model(model, lora) if lora.r else model.requires_grad_(True)


def flatten_trainable(parameters: Iterable[nn.Parameter]) -> tuple[Tensor, Tensor]:
    """Make the trainable weights views into one vector, and their gradients into another.

    Returns both. Clear the gradient with `zero_()`: `zero_grad()` would cut the views.
    """
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    theta = torch.cat([parameter.detach().float().flatten() for parameter in trainable])
    theta.grad = grad = torch.zeros_like(theta)
    sizes = [parameter.numel() for parameter in trainable]
    for parameter, values, slopes in zip(
        trainable, theta.split(sizes), grad.split(sizes), strict=True
    ):
        parameter.data, parameter.grad = values.view_as(parameter), slopes.view_as(parameter)
    return theta, grad


@contextmanager
def weights_swapped(theta: Tensor, other: Tensor) -> Iterator[None]:
    """Run the model with `other` as its trainable weights. Not between a forward and backward."""
    kept = theta.clone()
    theta.copy_(other)
    try:
        yield
    finally:
        theta.copy_(kept)


# Micro-batches


def micro_batches(examples: Sequence[_Example], max_tokens: int) -> list[list[_Example]]:
    """This process's share of the examples, which may be empty, in groups that fit the budget."""
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    share = sorted(examples, key=lambda example: -len(example.ids))[rank::world]
    groups = _group_by_length([len(example.ids) for example in share], max_tokens)
    return [[share[i] for i in group] for group in groups]


def _group_by_length(lengths: Sequence[int], max_tokens: int) -> list[list[int]]:
    """Indices, longest first, in groups of rows × longest ≤ max_tokens, or of one row."""
    groups: list[list[int]] = []
    for i in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        if groups and (len(groups[-1]) + 1) * lengths[groups[-1][0]] <= max_tokens:
            groups[-1].append(i)
        else:
            groups.append([i])
    return groups


# Loss and hidden states


def answer_loss(model: Model, batch: Sequence[Example], soft: Tensor | None = None) -> Tensor:
    """Cross-entropy, summed over each answer and its end-of-text token."""
    return token_losses(model, batch, soft).sum()


def token_losses(
    model: Model, batch: Sequence[Example], soft: Tensor | None = None, prefix: Prefix | None = None
) -> Tensor:
    """The cross-entropy of each example's answer tokens in turn."""
    model, known = _unwrapped(model), prefix.length if prefix else 0
    rows = [example.ids[known:-1] for example in batch]
    # Position i predicts token i + 1, so a prompt's last token predicts the answer's first.
    starts = [len(example.prompt_ids) - known - 1 for example in batch]
    if is_fast(model):
        layout = _pack(rows, model, prefix)
        keep = torch.cat([path[start:] for path, start in zip(layout.paths, starts, strict=True)])
        logits = _logits_at(model, layout.inputs(model, soft), keep)
    else:
        padded = model(**_padded_inputs(model, rows, soft), use_cache=False).logits
        logits = torch.cat([padded[i, starts[i] : len(row)] for i, row in enumerate(rows)])
    targets = torch.tensor([t for example in batch for t in example.answer_ids]).to(logits.device)
    # In pieces, the softmax and its gradient reuse one small block of memory.
    pieces = zip(logits.split(32), targets.split(32), strict=True)
    return torch.cat([F.cross_entropy(x.float(), y, reduction="none") for x, y in pieces])


def hidden_states(model: Model, batch: Sequence[Example], soft: Tensor | None = None) -> Tensor:
    """The last hidden state at every token of each example in turn, as [tokens, width].

    Each example has its own copy of a shared prefix, so no sum depends on how a batch was split.
    """
    model = _unwrapped(model)
    rows = [example.ids for example in batch]
    if is_fast(model):
        layout = _pack(rows, model)
        states = model.base_model(**layout.inputs(model, soft)).last_hidden_state
        return states[0].index_select(0, torch.cat(layout.paths)).float()
    inputs = _padded_inputs(model, rows, soft)
    states = model.base_model(**inputs, use_cache=False).last_hidden_state
    return states[inputs["attention_mask"].bool()].float()


def _embedded(model: Model, ids: Tensor, soft: Tensor | None) -> dict[str, Tensor]:
    if soft is None:
        return {"input_ids": ids}
    words = model.get_input_embeddings()(ids.clamp(min=0))
    learned = F.embedding((-1 - ids).clamp(min=0), soft).to(words.dtype)
    return {"inputs_embeds": torch.where(ids[..., None] < 0, learned, words)}


def _padded_inputs(
    model: Model, rows: Sequence[_Ids], soft: Tensor | None, side: str = "right"
) -> dict[str, Tensor]:
    def pad(tensors: list[Tensor]) -> Tensor:
        return nn.utils.rnn.pad_sequence(tensors, True, padding_side=side).to(model.device)

    ids = [torch.tensor(row) for row in rows]
    mask = pad([torch.ones_like(row) for row in ids])
    return {**_embedded(model, pad(ids), soft), "attention_mask": mask}


# The fast path


@dataclass
class Prefix:
    """The keys and values of tokens that were read before, [tokens, heads, width] a layer."""

    length: int = 0
    layers: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)


@dataclass
class _Packed:
    """Sequences as a tree of tokens, laid out in one row: a shared prefix is there once."""

    ids: Tensor
    positions: Tensor
    paths: list[Tensor]  # per sequence, where each of its tokens lies in the row
    seen: list[Tensor]  # per bundle (a sequence, or several short ones), the places on its paths
    masks: list[list[Tensor]]  # per bundle and block of its queries, -inf at unseen keys
    prefix: Prefix  # stands before every sequence
    store: Callable[[nn.Module, Tensor, Tensor], object] | None = None  # takes keys and values

    def inputs(self, model: Model, soft: Tensor | None) -> dict[str, Any]:
        return _one_row(model, self.ids, self.positions, soft, self.attend)

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Each token attends to its path in the tree. Shapes: [tokens, heads, width]."""
        if self.store:
            self.store(layer, *(x.index_select(0, torch.cat(self.paths)) for x in (k, v)))
        index, lengths = torch.cat(self.seen), [len(places) for places in self.seen]
        keys, values = (x.index_select(0, index).split(lengths) for x in (k, v))
        blocks, outputs = iter(q.split([len(mask) for mask in chain(*self.masks)])), []
        for k, v, masks in zip(keys, values, self.masks, strict=True):
            if earlier := self.prefix.layers.get(layer):
                k, v = torch.cat([earlier[0], k]), torch.cat([earlier[1], v])
            if q.is_cuda:  # CUDA's kernel for masks cannot share a key head among query heads
                k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
            for mask in masks:
                seen = (k, v) if mask is masks[-1] else (k[: mask.shape[1]], v[: mask.shape[1]])
                query, key, value = (x.transpose(0, 1)[None] for x in (next(blocks), *seen))
                output = F.scaled_dot_product_attention(
                    query, key, value, mask, scale=scale, enable_gqa=True
                )
                outputs.append(output.squeeze(0).transpose(0, 1))
        return torch.cat(outputs)


def _pack(rows: Sequence[_Ids], model: Model, prefix: Prefix | None = None) -> _Packed:
    places: dict[tuple[int, int], int] = {}  # (place of the token before, token) -> place
    positions: list[int] = []
    prefix, paths = prefix or Prefix(), []
    bundles: list[tuple[int, list[Tensor]]] = []  # the first place that each adds, and its paths
    for row in rows:
        path, before = [-1], len(places)
        for token in row:
            path.append(places.setdefault((path[-1], token), len(places)))
        length = prefix.length + len(row)
        positions += range(length - len(places) + before, length)
        paths.append(torch.tensor(path[1:], device=model.device))
        if len(places) == before:  # it lies on an earlier path
            continue
        if not bundles or len(places) - bundles[-1][0] > _BLOCK:
            bundles.append((before, []))
        bundles[-1][1].append(paths[-1])
    seen, masks = zip(*(_bundle(*bundle, model, prefix.length) for bundle in bundles), strict=True)
    ids = torch.tensor([token for _, token in places], device=model.device)
    return _Packed(ids, ids.new_tensor(positions), paths, list(seen), list(masks), prefix)


def _bundle(
    start: int, paths: list[Tensor], model: Model, earlier: int
) -> tuple[Tensor, list[Tensor]]:
    """The places on these paths, and masks for those from `start` on, behind `earlier` keys."""
    places, masks = torch.cat(paths).unique(), []
    is_on_path = torch.stack([torch.isin(places, path) for path in paths])
    owners = is_on_path.byte().argmax(0)  # a token sees what comes before it on any path through it
    edges = range(int((places < start).sum()), len(places), _BLOCK if places.is_cpu else 2048)
    for a, b in pairwise([*edges, len(places)]):
        mask = torch.where(is_on_path[owners[a:b], :b].tril(a), 0, -math.inf)
        masks.append(F.pad(mask.to(model.dtype), (earlier, 0)))
    return places, masks


def _logits_at(model: Model, inputs: dict[str, Any], keep: Tensor) -> Tensor:
    """The logits at these places of the row. No other place needs the last feed-forward block."""
    places, order = keep.unique(return_inverse=True)
    length, block = inputs["position_ids"].shape[1], getattr(_layers(model)[-1], "mlp", None)

    def widen(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return output.new_zeros(1, length, output.shape[2]).index_copy(1, places, output)

    with ExitStack() as hooks:
        if block and (hasattr(block, "down_proj") or hasattr(block, "c_proj")):
            hooks.enter_context(block.register_forward_pre_hook(lambda _, xs: xs[0][:, places]))
            hooks.enter_context(block.register_forward_hook(widen))
        logits = model(**inputs, logits_to_keep=places).logits.squeeze(0)
    return logits if torch.equal(places, keep) else logits.index_select(0, order)


def _layers(model: Model) -> nn.ModuleList:
    """The stack of decoder layers."""
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList))


def _one_row(
    model: Model, ids: Tensor, positions: Tensor, soft: Tensor | None, attend: Callable[..., Tensor]
) -> dict[str, Any]:
    return {
        **_embedded(model, ids[None], soft),
        "position_ids": positions[None],
        # Transformers passes a 4-D mask on as it is, and so builds none over the whole row.
        "attention_mask": torch.ones(1, 1, 1, 1, dtype=torch.bool, device=ids.device),
        "use_cache": False,
        "attend": attend,
    }


def _attention(
    layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Transformers calls this in each layer. A stock call, as from `generate`, works as ever."""
    if "attend" not in options:
        return sdpa_attention_forward(layer, q, k, v, mask, **options)
    for name in ("sliding_window", "softcap", "s_aux"):
        if options.get(name) is not None:
            raise NotImplementedError(f"its attention has a {name}")
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    return options["attend"](layer, q, k, v, options.get("scaling"))[None], None


transformers.AttentionInterface.register("packed", _attention)
transformers.AttentionMaskInterface.register("packed", sdpa_mask)


def is_fast(model: Model) -> bool:
    return _unwrapped(model).config._attn_implementation == "packed"


@torch.no_grad()
def use_fast_path(model: Model) -> str | None:
    """Switch a stock model to the fast path if that is exact; if not, return the reason."""
    config = model.config
    layer_types = set(getattr(config, "layer_types", None) or [])
    has_window = not layer_types and getattr(config, "sliding_window", None)
    if has_window or layer_types - {"full_attention"}:  # too far-reaching for a short trial to see
        return "the model has sliding-window or recurrent layers"
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    if rope == "longrope":
        return "the model's position encoding depends on the longest sequence"
    rows = [(1, 2, 3, 4, 5, 6), (1, 2, 7, 8), (9, 3)]
    expected = [model(torch.tensor([row], device=model.device)).logits[0] for row in rows]
    stock, layout, layers = config._attn_implementation, _pack(rows, model), []

    def attend(layer: nn.Module, *tensors: Any) -> Tensor:
        layers.append(layer)
        return layout.attend(layer, *tensors)

    try:
        model.set_attn_implementation("packed")
        inputs = _one_row(model, layout.ids, layout.positions, None, attend)
        logits = _logits_at(model, inputs, torch.cat(layout.paths)).float()
        error = (logits - torch.cat(expected)).norm() / logits.norm()
        is_exact = error < (1e-4 if model.dtype == torch.float32 else 5e-2)
        if is_exact and len(layers) == len(set(layers)) == config.num_hidden_layers:
            return None
        reason = "the model mixes tokens outside standard attention"
    except NotImplementedError as unsupported:
        reason = str(unsupported)
    except Exception:  # whatever else a model raises, it does not take this layout
        reason = "the model does not use Transformers' attention interface"
    model.set_attn_implementation(stock)
    return reason


# Layers that compute what the stock ones do, in less time


def _use_faster_layers(model: Model) -> None:
    is_cpu_float32 = model.device.type == "cpu" and model.dtype == torch.float32
    if is_cpu_float32 and _onednn_is_faster():
        for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(name, "64")  # else a kernel for each row count piles up to a GiB
    forms: dict[str, Callable[..., Any]] = {"RMSNorm": _rms_norm, "Attention": _self_attention}
    if getattr(model.config, "hidden_act", None) == "silu":
        forms["MLP"] = _feed_forward
    by_class = {family + kind: form for family in _LIKE_LLAMA for kind, form in forms.items()}
    for module in model.modules():
        if form := by_class.get(type(module).__name__):
            module.forward = partial(form, module)
        elif type(module) is nn.Linear and is_cpu_float32:
            module.__class__ = _CpuLinear


@lru_cache
def _onednn_is_faster() -> bool:
    """Torch gives float32 products to MKL, which is the slower on AMD's AVX-512 cores."""
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_amd and has_avx512 and hasattr(torch.ops.mkldnn, "_linear_pointwise")


class _CpuLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        rows, weight = input.shape[:-1].numel(), self.weight
        is_plain = weight.is_cpu and weight.dtype == torch.float32 and not weight.requires_grad
        if rows and is_plain and _onednn_is_faster() and not torch.is_autocast_enabled("cpu"):
            multiply = _FrozenProduct.apply if input.requires_grad else _FrozenProduct.forward
            product = multiply(input, weight)
            return product if self.bias is None else product + self.bias
        if not 1 < rows <= 64 or self.bias is not None:
            return super().forward(input)
        # For the few rows of a decoding step, MKL computes W·xᵀ faster than x·Wᵀ.
        return (weight @ input.reshape(rows, -1).T).T.contiguous().view(*input.shape[:-1], -1)


class _FrozenProduct(torch.autograd.Function):
    """x·Wᵀ by oneDNN, whose operator has no gradient of its own."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        context.save_for_backward(inputs[1])

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None]:
        return _FrozenProduct.apply(slope, context.saved_tensors[0].T), None


def _self_attention(block: Any, hidden_states: Tensor, *others: Any, **options: Any) -> Any:
    """The rotary embedding as one complex product. It orders q's and k's features anew, alike."""
    if "attend" not in options:
        return type(block).forward(block, hidden_states, *others, **options)
    layers, width = (block.q_proj, block.k_proj, block.v_proj), block.head_dim
    q, k, v = (layer(hidden_states).squeeze(0).unflatten(1, (-1, width)) for layer in layers)
    if hasattr(block, "q_norm"):
        q, k = block.q_norm(q), block.k_norm(k)
    cos, sin = (x[0, :, None, : width // 2].float() for x in options["position_embeddings"])
    turn = torch.complex(cos, sin)
    q, k = (torch.view_as_complex(torch.stack(x.chunk(2, -1), -1).float()) for x in (q, k))
    q, k = (torch.view_as_real(x * turn).flatten(2).to(v.dtype) for x in (q, k))
    return block.o_proj(options["attend"](block, q, k, v, block.scaling).flatten(1)[None]), None


def _feed_forward(block: Any, x: Tensor) -> Tensor:
    if block.act_fn._forward_hooks or block.act_fn._forward_pre_hooks:  # they must still be called
        return type(block).forward(block, x)
    gated = _Gated.apply if torch.is_grad_enabled() else _Gated.forward
    return block.down_proj(gated(block.gate_proj(x), block.up_proj(x)))


class _Gated(torch.autograd.Function):
    """silu(gate)·up. It keeps two of the model's widest vectors, where autograd keeps three."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate).mul_(up)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        context.save_for_backward(*inputs)

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = context.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative, which silu_backward lacks
            s = gate.sigmoid()
            return slope * up * s * (1 + gate * (1 - s)), slope * gate * s
        return torch.ops.aten.silu_backward(slope, gate).mul_(up), F.silu(gate) * slope


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    normalise = _Normalise.apply if x.requires_grad else _Normalise.forward
    return norm.weight * normalise(x, norm.variance_epsilon)


class _Normalise(torch.autograd.Function):
    """x·s, with s = 1 / rms(x). The gradient's closed form saves most of autograd's passes."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, epsilon: float) -> Tensor:
        return (x * _inverse_rms(x, epsilon)).to(x.dtype)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
        context.save_for_backward(inputs[0])
        context.epsilon = inputs[1]

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None]:
        (x,) = context.saved_tensors
        s = _inverse_rms(x, context.epsilon)
        along_x = (slope * x).mean(-1, keepdim=True, dtype=s.dtype) * s**2
        return torch.addcmul(slope, x, -along_x).mul_(s).to(x.dtype), None


def _inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    length = torch.linalg.vector_norm(x.float(), dim=-1, keepdim=True)
    return (length**2 / x.shape[-1] + epsilon).rsqrt()


# Decoding


@torch.no_grad()
def prefixed_batches(
    model: Model, examples: Sequence[Example], room: int, max_tokens: int, soft: Tensor | None
) -> Iterator[tuple[list[int], Prefix]]:
    """Groups of indices, each with what all prompts start with, which is read just once.

    A row counts against `max_tokens` with the rest of its prompt, and `room` for an answer.
    """
    model, families = _unwrapped(model), defaultdict(list)
    for i, example in enumerate(examples):  # another soft prompt changes all that follows it
        families[tuple(takewhile(lambda token: token < 0, example.prompt_ids))].append(i)
    for family in families.values():
        prompts = [examples[i].prompt_ids for i in family]
        common = os.path.commonprefix([prompt[:-1] for prompt in prompts])
        prefix = _read_prefix(model, common, soft) if common and is_fast(model) else Prefix()
        lengths = [len(prompt) - prefix.length + room for prompt in prompts]
        for group in _group_by_length(lengths, max_tokens):
            yield [family[i] for i in group], prefix


def _read_prefix(model: Model, ids: _Ids, soft: Tensor | None) -> Prefix:
    layout, prefix = _pack([ids], model), Prefix(len(ids))
    layout.store = lambda layer, k, v: prefix.layers.update({layer: (k, v)})
    model.base_model(**layout.inputs(model, soft))
    return prefix


@dataclass
class _Cache:
    """Keys and values, [rows, heads, columns, width] a layer."""

    prefix: Prefix  # held once for all rows
    is_prompt: Tensor  # [rows, columns] at the start; each row's answer follows its prompt
    layers: dict[nn.Module, list[Tensor]] = field(default_factory=dict)

    def fill(self, rows: slice, layer: nn.Module, k: Tensor, v: Tensor) -> None:
        count, columns = self.is_prompt.shape
        if layer not in self.layers:
            self.layers[layer] = [
                x.new_zeros(count, x.shape[1], columns, x.shape[2]) for x in (k, v)
            ]
        for store, x in zip(self.layers[layer], (k, v), strict=True):
            store.transpose(1, 2)[rows][self.is_prompt[rows]] = x

    def inputs(self, model: Model, new: Sequence[_Ids], starts: list[int]) -> dict[str, Any]:
        """Each row's `new` tokens, from its position in `starts` on. They replace wrong guesses."""
        places = [
            (token, row, step, starts[row] + step - self.prefix.length)
            for row, tokens in enumerate(new)
            for step, token in enumerate(tokens)
        ]
        ids, rows, steps, columns = torch.tensor(places, device=model.device).T
        last_seen = columns.new_zeros(len(new), max(map(len, new)))
        last_seen[rows, steps] = columns
        used = 1 + max(column for *_, column in places)
        unseen = torch.arange(used, device=model.device) > last_seen[:, None, :, None, None]
        mask = torch.where(unseen, -math.inf, 0).to(model.dtype)

        def attend(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
            keys, values = (store[: len(new), :, :used] for store in self.layers[layer])
            keys[rows, :, columns], values[rows, :, columns] = k, v
            first_keys, first_values = self.prefix.layers.get(layer, (k[:0], v[:0]))
            q = q.unflatten(1, (k.shape[1], -1)) * (scale or q.shape[2] ** -0.5)
            # [rows, key heads, steps, query heads that share a key head, width]
            grid = q.new_zeros(len(new), k.shape[1], last_seen.shape[1], *q.shape[2:])
            grid[rows, :, steps] = q
            own = torch.einsum("rhsqw,rhtw->rhsqt", grid, keys).add_(mask)
            first = torch.einsum("rhsqw,thw->rhsqt", grid, first_keys)
            own, first = torch.cat([own, first], -1).softmax(-1).tensor_split([used], -1)
            mixed = torch.einsum("rhsqt,rhtw->rhsqw", own, values)
            mixed += torch.einsum("rhsqt,thw->rhsqw", first, first_values)
            return mixed[rows, :, steps].flatten(1, 2)

        return _one_row(model, ids, self.prefix.length + columns, None, attend)

    def move(self, row: int, to: int) -> None:
        for store in chain(*self.layers.values()):
            store[to] = store[row]


@torch.no_grad()
def generate(
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    args: argparse.Namespace,
    examples: Sequence[Example],
    soft: Tensor | None = None,
    settled: _Settled = None,
) -> Iterator[tuple[int, str]]:
    """Decode greedily. Yields each example's index and its text, batch by batch.

    A row stops early, with that text, once `settled` finds in it all that will be read.
    """
    model, limit, end = _unwrapped(model), args.max_answer_tokens, tokenizer.eos_token_id

    def text_of(answer: list[int]) -> str:
        return str(tokenizer.decode([t for t in answer if t != end], skip_special_tokens=True))

    def is_done(answer: list[int]) -> bool:
        is_over = answer[-1] == end or len(answer) == limit
        return is_over or (settled is not None and settled(text_of(answer)) is not None)

    budget = _DECODING_FACTOR * args.micro_batch_tokens
    for group, prefix in prefixed_batches(model, examples, limit, budget, soft):
        prompts = [examples[i].prompt_ids for i in group]
        if is_fast(model):
            cache, logits = _read_prompts(model, args, prefix, prompts, soft)
            answers = _decode_packed(model, args, cache, logits, prompts, is_done)
            del cache, logits  # or they would stand beside the next group's
        else:
            answers = _decode_padded(model, prompts, limit, end, soft)
        for i, text in zip(group, map(text_of, answers), strict=True):
            part = settled(text) if settled else None
            yield i, (text if part is None else part).strip()


@torch.inference_mode()
def _read_prompts(
    model: Model,
    args: argparse.Namespace,
    prefix: Prefix,
    prompts: Sequence[_Ids],
    soft: Tensor | None,
) -> tuple[_Cache, Tensor]:
    """The cache of these prompts, which come longest first, and each one's next logits."""
    prompts = [prompt[prefix.length :] for prompt in prompts]
    lengths, logits = [len(prompt) for prompt in prompts], []
    columns = torch.arange(lengths[0] + args.max_answer_tokens, device=model.device)
    cache = _Cache(prefix, columns < columns.new_tensor(lengths)[:, None])
    for group in _group_by_length(lengths, args.micro_batch_tokens):
        rows = slice(group[0], group[-1] + 1)
        layout = replace(_pack(prompts[rows], model, prefix), store=partial(cache.fill, rows))
        last = torch.stack([path[-1] for path in layout.paths])
        logits.append(_logits_at(model, layout.inputs(model, soft), last))
    return cache, torch.cat(logits)


@torch.inference_mode()
def _decode_packed(
    model: Model,
    args: argparse.Namespace,
    cache: _Cache,
    logits: Tensor,
    prompts: Sequence[_Ids],
    is_done: Callable[[list[int]], bool],
) -> list[list[int]]:
    """A step reads each row's last token and a guess at the next ones, and keeps what was right."""
    answers: list[list[int]] = [[] for _ in prompts]
    active = list(range(len(prompts)))  # the prompt in each row of the cache
    guesses: list[list[int]] = [[] for _ in active]
    while True:
        choices = logits.argmax(-1).cpu().split([1 + len(guess) for guess in guesses])
        for row in reversed(range(len(active))):
            answer = answers[active[row]]
            for token, guessed in zip_longest(choices[row].tolist(), guesses[row]):
                answer.append(token)
                if (has_ended := is_done(answer)) or token != guessed:
                    break
            if has_ended:  # the last row takes its place
                cache.move(len(active) - 1, to=row)
                active[row] = active[-1]
                active.pop()
        if not active:
            return answers
        share = min(_GUESSES_A_STEP, args.micro_batch_tokens) // len(active)
        rooms = [min(share, args.max_answer_tokens - len(answers[i]) - 1) for i in active]
        texts = [[*prompts[i], *answers[i]] for i in active]
        guesses = list(map(_guess, texts, rooms))
        new = [[text[-1], *guess] for text, guess in zip(texts, guesses, strict=True)]
        logits = model(**cache.inputs(model, new, [len(text) - 1 for text in texts])).logits[0]


def _guess(tokens: list[int], most: int) -> list[int]:
    """What followed the last tokens when they came before. A longer match earns a longer guess."""
    tokens = [token for token in tokens if token >= 0]  # not a soft prompt's
    text = "".join(map(chr, tokens))  # to search it as a string
    for length in (32, 16, 8, 4, 2):
        if (start := text.rfind(text[-length:], 0, -1)) >= 0:
            return list(islice(cycle(tokens[start + length :]), min(length // 2, most)))
    return []


def _decode_padded(
    model: Model, prompts: Sequence[_Ids], limit: int, end: int, soft: Tensor | None
) -> list[list[int]]:
    inputs = _padded_inputs(model, prompts, soft, side="left")
    model.generation_config = transformers.GenerationConfig()  # no sampling, no penalties
    output = model.generate(**inputs, max_new_tokens=limit, eos_token_id=end, pad_token_id=end)
    start = inputs["input_ids"].shape[1] if "input_ids" in inputs else 0
    return [row[: row.index(end)] if end in row else row for row in output[:, start:].tolist()]


# Soft prompts


def with_soft_prompt(example: Example, rows: Iterable[int]) -> Example:
    """Put these rows of a `soft` table of embeddings before the prompt. Row r is token -1 - r."""
    return replace(example, prompt_ids=(*(-1 - row for row in rows), *example.prompt_ids))


@torch.no_grad()
def random_embeddings(model: Model, count: int) -> Tensor:
    """The embeddings of random tokens: a start for soft prompts at the scale the model knows."""
    embed = model.get_input_embeddings()
    return embed(torch.randint(len(embed.weight), (count,)).to(model.device)).float()


@dataclass
class PromptPool:
    prompts: Tensor  # [pool size, tokens, width]
    selector: Tensor  # [pool size, width]; its product with `prompt_features` ranks the prompts
    top: int  # how many of the best an example takes


@torch.no_grad()
def prompt_features(model: Model, batch: Sequence[Example]) -> Tensor:
    """The base model's mean last hidden state over each prompt. The answer is never seen."""
    with model.disable_adapter() if isinstance(model, PeftModel) else nullcontext():
        states = hidden_states(model, [replace(example, answer_ids=()) for example in batch])
    return torch.stack([part.mean(0) for part in states.split([len(e.prompt_ids) for e in batch])])


def with_pool_prompts(batch: Sequence[Example], prompts: Tensor, chosen: Tensor) -> list[Example]:
    """Each example behind its `chosen` prompts, as rows of `prompts.flatten(0, 1)`.

    They stand in the pool's order, so that examples with the same choice share a prefix.
    """
    rows = torch.arange(prompts.shape[:2].numel()).view(prompts.shape[:2])
    picks = rows[chosen.sort().values.cpu()].flatten(1).tolist()
    return [with_soft_prompt(example, pick) for example, pick in zip(batch, picks, strict=True)]


# Learners: what a method has after a task, in one of three forms


@dataclass
class AdapterPool:
    theta: Tensor  # the model's LoRA weights, whose place the chosen ones take
    adapters: Tensor  # [pool size, len(theta)]
    selector: Tensor  # as a PromptPool's, but an example takes the best one alone


@dataclass
class Learner:
    """A model, bare or with LoRA; or a frozen one behind a soft prompt, or with a pool."""

    model: Model
    prompt: Tensor | None = None
    own: dict[str, Tensor] = field(default_factory=dict)  # prompts of tasks that have their own
    pool: PromptPool | AdapterPool | None = None

    def groups(
        self, examples: Sequence[Example], max_tokens: int
    ) -> Iterator[tuple[Sequence[int], Sequence[Example], Tensor | None]]:
        """One task's examples, in groups that the model is set up for until the next one comes.

        Each is its indices, its examples behind their soft tokens, and the table of those.
        """
        everyone, pool = range(len(examples)), self.pool
        if pool is None:
            soft = self.own.get(examples[0].task, self.prompt) if examples else None
            rows = range(0 if soft is None else len(soft))
            yield everyone, [with_soft_prompt(example, rows) for example in examples], soft
            return
        ranks = pool.selector.new_zeros(len(examples), len(pool.selector))
        lengths = [len(example.prompt_ids) for example in examples]
        for group in _group_by_length(lengths, _DECODING_FACTOR * max_tokens):
            features = prompt_features(self.model, [examples[i] for i in group])
            ranks[group] = features @ pool.selector.T
        if isinstance(pool, PromptPool):
            prompted = with_pool_prompts(examples, pool.prompts, ranks.topk(pool.top).indices)
            yield everyone, prompted, pool.prompts.flatten(0, 1)
            return
        for number, weights in enumerate(pool.adapters):
            if group := (ranks.argmax(1) == number).nonzero()[:, 0].tolist():
                with weights_swapped(pool.theta, weights):
                    yield group, [examples[i] for i in group], None

    def predictor(self, tokenizer: PreTrainedTokenizerBase, args: argparse.Namespace) -> Predict:
        def predict(examples: Sequence[Example], settled: _Settled = None) -> Iterator[Any]:
            settled = None if args.full_text else settled
            for indices, group, soft in self.groups(examples, args.micro_batch_tokens):
                for i, text in generate(self.model, tokenizer, args, group, soft, settled):
                    yield indices[i], text

        return predict


def save_adapter(model: Model, folder: Path) -> None:
    """Write the LoRA weights for PEFT's `from_pretrained`, or at rank 0 the whole model."""
    if not isinstance(model, PeftModel):
        weights = model.state_dict()  # views of one vector, which safetensors would not take
        copies = {w.data_ptr(): w.to("cpu", copy=True) for w in weights.values()}  # ties stay tied
        weights = {name: copies[weight.data_ptr()] for name, weight in weights.items()}
        model.save_pretrained(folder, state_dict=weights)
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
        tokenizer.save_pretrained(folder)
        return
    embeddings = model.get_input_embeddings(), model.get_output_embeddings()
    has_own = any(hasattr(layer, "base_layer") for layer in embeddings)  # an --init-adapter may
    model.save_pretrained(str(folder), save_embedding_layers=has_own)
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card
    path = folder / "adapter_config.json"
    config = json.loads(path.read_text(encoding="utf-8"))
    if isinstance(config["target_modules"], list):
        config["target_modules"].sort()  # a set, whose order differs from process to process
    path.write_text(json.dumps(config, indent=2, sort_keys=True), encoding="utf-8")


def save_prompt(model: Model, soft: Tensor, own: dict[str, Tensor], folder: Path) -> None:
    """Write a soft prompt as a PEFT adapter, and each task's `own` one under tasks/<name>."""
    config = PromptTuningConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=model.name_or_path,
        num_virtual_tokens=len(soft),
        token_dim=soft.shape[1],
        inference_mode=True,
    )
    config.save_pretrained(str(folder))
    save_file({"prompt_embeddings": soft.clone()}, folder / "adapter_model.safetensors")
    for name, prompt in own.items():
        save_prompt(model, prompt, {}, folder / "tasks" / name)


def save_pool(pool: PromptPool, folder: Path) -> None:
    folder.mkdir()
    save_file({"prompts": pool.prompts.clone()}, folder / "prompts.safetensors")
    selector = {"weight": pool.selector.clone(), "top": torch.tensor(pool.top)}
    save_file(selector, folder / "selector.safetensors")


def save_adapter_pool(model: Model, pool: AdapterPool, folder: Path) -> None:
    """Write the selector, and the PEFT adapter of its row n in a folder n, counted from 1."""
    for number, weights in enumerate(pool.adapters, 1):
        with weights_swapped(pool.theta, weights):
            save_adapter(model, folder / str(number))
    selector = {"weight": pool.selector.contiguous(), "top": torch.tensor(1)}
    save_file(selector, folder / "selector.safetensors")


def load_learner(args: argparse.Namespace, tasks: Sequence[Task], folder: Path | None) -> Learner:
    """The learner in a folder, whatever method saved it, or else the model that a run starts as.

    As with `load_model`, `args` ends up describing what was loaded.
    """
    if folder is None:
        return Learner(load_model(args, tasks))
    args.init_adapter = None  # the saved learner has taken its place
    if (folder / "config.json").exists():
        args.model = str(folder)
        return Learner(load_model(args, tasks))
    if (selector := folder / "selector.safetensors").exists():
        ranking = read_tensors(selector)
        if (folder / "1").is_dir():
            model, adapters = _with_adapter(load_model(args, tasks), folder / "1"), []
            theta, _ = flatten_trainable(model.parameters())
            for number in range(1, len(ranking["weight"]) + 1):
                path = folder / str(number) / "adapter_model.safetensors"
                set_peft_model_state_dict(model, read_tensors(path))
                adapters.append(theta.clone())
            return Learner(model, pool=AdapterPool(theta, torch.stack(adapters), ranking["weight"]))
        prompts = read_tensors(folder / "prompts.safetensors")["prompts"]
        pool = PromptPool(prompts, ranking["weight"], int(ranking["top"]))
        return Learner(load_model(args, tasks, pool.top * prompts.shape[1]), pool=pool)
    prompt = read_tensors(folder / "adapter_model.safetensors").get("prompt_embeddings")
    if prompt is not None:
        paths = folder.glob("tasks/*/adapter_model.safetensors")
        own = {path.parent.name: read_tensors(path)["prompt_embeddings"] for path in paths}
        return Learner(load_model(args, tasks, len(prompt)), prompt, own)
    return Learner(_with_adapter(load_model(args, tasks), folder))


def read_tensors(path: Path) -> dict[str, Tensor]:
    with loading(str(path), "restore the file"):
        return load_file(path, str(device()))
