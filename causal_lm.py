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
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from peft import PeftModel, PromptTuningConfig
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.pytorch_utils import Conv1D

from data_prep import Example, HasIds, InputError, Task, bounded, say

Model = Any  # a Transformers causal model, bare or wrapped by PEFT
Predict = Callable[[Sequence[Example]], Iterable[tuple[int, str]]]  # `generate`, for one task
_Ids = Sequence[int]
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
    add("--micro-batch-tokens", type=bounded(int, 1), default=2048, help="bounds the memory used")
    add("--lora-rank", type=bounded(int, 1), default=8, help="rank r of the update B·A")
    add("--lora-alpha", type=bounded(int, 1), default=16, help="the update is scaled by alpha / r")
    add("--lr", type=bounded(float, 0), default=2e-3, help="AdamW's peak learning rate")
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
    return tokenizer


def load_model(args: argparse.Namespace, tasks: Sequence[Task], soft_tokens: int = 0) -> Model:
    """The frozen base model, on this process's device, with dropout off.

    `soft_tokens` is the room that the method needs before each prompt.
    """
    with loading(f"--model {args.model}"):
        config = AutoConfig.from_pretrained(args.model, trust_remote_code=False)
    longest = max((len(e.prompt_ids) for task in tasks for e in task.train + task.test), default=0)
    needed = soft_tokens + longest + args.max_answer_tokens + 1
    if needed > (positions := getattr(config, "max_position_embeddings", None) or math.inf):
        raise InputError(
            f"--model {args.model} has {positions} positions, and the longest example may need "
            f"{needed}; lower --max-prompt-tokens or --max-answer-tokens"
        )
    transformers.logging.disable_progress_bar()
    say(f"Loading {args.model} in {args.dtype} on {device()} (the first use downloads it)")
    with loading(f"--model {args.model}"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            args.model,
            dtype=getattr(torch, args.dtype),
            trust_remote_code=False,
            output_loading_info=True,
        )
        model, report = loaded
        if report["missing_keys"]:  # Transformers would fill them with noise
            raise ValueError(f"its files lack the weight {min(report['missing_keys'])}")
    model = model.to(device()).eval().requires_grad_(False)
    if reason := use_fast_path(model):
        say(f"Taking the padded path, which is slower: {reason}")
    return model


@contextmanager
def loading(what: str, fix: str = _MODEL_FIX) -> Iterator[None]:
    """Turn whatever goes wrong while loading into one message."""
    try:
        yield
    except Exception as error:  # the hub, safetensors and tokenizers share no base class
        cause = str(error).strip().split("\n")[0].rstrip(".")
        raise InputError(f"cannot load {what}: {cause}; {fix}") from None


def device() -> torch.device:
    """This process's GPU where there is one."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every shape
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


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
    model = _unwrapped(model)
    rows = [example.ids[:-1] for example in batch]
    # Position i predicts token i + 1, so a prompt's last token predicts the answer's first.
    starts = [len(example.prompt_ids) - 1 for example in batch]
    if is_fast(model):
        layout = _pack(rows, model.device)
        keep = torch.cat([path[start:] for path, start in zip(layout.paths, starts, strict=True)])
        logits = model(**layout.inputs(model, soft), logits_to_keep=keep).logits[0]
    else:
        padded = model(**_padded_inputs(model, rows, soft), use_cache=False).logits
        logits = torch.cat([padded[i, starts[i] : len(row)] for i, row in enumerate(rows)])
    targets = torch.tensor([t for example in batch for t in example.answer_ids])
    return F.cross_entropy(logits.float(), targets.to(logits.device), reduction="sum")


def hidden_states(model: Model, batch: Sequence[Example], soft: Tensor | None = None) -> Tensor:
    """The last hidden state at every token of each example in turn, as [tokens, width].

    Each example has its own copy of a shared prefix, so no sum depends on how a batch was split.
    """
    model = _unwrapped(model)
    rows = [example.ids for example in batch]
    if is_fast(model):
        layout = _pack(rows, model.device)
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
class _Packed:
    """Sequences as a tree of tokens, laid out in one row: a shared prefix is there once."""

    ids: Tensor
    positions: Tensor
    paths: list[Tensor]  # per sequence, where each of its tokens lies in the row
    added: list[int]  # per sequence, how many tokens it added to the row: its last ones
    masks: list[Tensor | None]
    cache: _Cache | None = None

    def inputs(self, model: Model, soft: Tensor | None) -> dict[str, Any]:
        return _one_row(model, self.ids, self.positions, soft, self.attend)

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Each sequence's added tokens attend to that sequence. Shapes: [tokens, heads, width]."""
        index, lengths = torch.cat(self.paths), [len(path) for path in self.paths]
        k, v = k.index_select(0, index), v.index_select(0, index)
        if self.cache:
            self.cache.fill(layer, k, v)
        if q.is_cuda:  # CUDA's kernel for masks cannot share a key head among query heads
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        outputs = []
        pieces = zip(q.split(self.added), k.split(lengths), v.split(lengths), strict=True)
        for piece, mask in zip(pieces, self.masks, strict=True):
            if len(piece[0]):  # a repeat of an earlier sequence adds nothing
                query, key, value = (x.transpose(0, 1)[None] for x in piece)
                output = F.scaled_dot_product_attention(
                    query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
                )
                outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)


def _pack(rows: Sequence[_Ids], device: torch.device) -> _Packed:
    places: dict[tuple[int, int], int] = {}  # (place of the token before, token) -> place
    positions: list[int] = []
    paths, added, masks = [], [], []
    for row in rows:
        path, before = [-1], len(places)
        for token in row:
            path.append(places.setdefault((path[-1], token), len(places)))
        shared = len(row) - (len(places) - before)
        positions += range(shared, len(row))
        paths.append(torch.tensor(path[1:], device=device))
        added.append(len(row) - shared)
        visible = torch.ones(added[-1], len(row), dtype=torch.bool, device=device).tril(shared)
        masks.append(visible if shared else None)
    ids = torch.tensor([token for _, token in places], device=device)
    return _Packed(ids, torch.tensor(positions, device=device), paths, added, masks)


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
    stock, layout, layers = config._attn_implementation, _pack(rows, model.device), []

    def attend(layer: nn.Module, *tensors: Any) -> Tensor:
        layers.append(layer)
        return layout.attend(layer, *tensors)

    try:
        model.set_attn_implementation("packed")
        inputs = _one_row(model, layout.ids, layout.positions, None, attend)
        logits = model(**inputs, logits_to_keep=torch.cat(layout.paths)).logits[0].float()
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


# Decoding


@dataclass
class _Cache:
    """Keys and values, [rows, heads, columns, width] a layer. All prompts end at one column."""

    visible: Tensor  # [rows, columns], false left of each prompt
    used: int  # columns so far
    layers: dict[nn.Module, list[Tensor]] = field(default_factory=dict)

    def fill(self, layer: nn.Module, k: Tensor, v: Tensor) -> None:
        rows, columns = self.visible.shape
        self.layers[layer] = [x.new_zeros(rows, x.shape[1], columns, x.shape[2]) for x in (k, v)]
        for store, x in zip(self.layers[layer], (k, v), strict=True):
            store.transpose(1, 2)[:, : self.used][self.visible[:, : self.used]] = x

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """One new token a row attends to its row."""
        keys, values = (store[:, :, : self.used] for store in self.layers[layer])
        keys[:, :, -1], values[:, :, -1] = k, v
        grouped = q.unflatten(1, (k.shape[1], -1))  # the query heads of a key head, as a sequence
        mask = self.visible[:, None, None, : self.used]
        return F.scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).flatten(
            1, 2
        )

    def keep(self, rows: Tensor) -> None:
        self.visible = self.visible[rows]
        for stores in self.layers.values():
            stores[:] = [store[rows] for store in stores]


@torch.no_grad()
def generate(
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    args: argparse.Namespace,
    examples: Sequence[Example],
    soft: Tensor | None = None,
) -> Iterator[tuple[int, str]]:
    """Decode greedily. Yields each example's index and its text, batch by batch."""
    model, limit = _unwrapped(model), args.max_answer_tokens
    decode = _decode_packed if is_fast(model) else _decode_padded
    lengths = [len(example.prompt_ids) + limit for example in examples]
    # Decoding keeps a token's keys and values alone: far less than a backward pass needs.
    for group in _group_by_length(lengths, 8 * args.micro_batch_tokens):
        prompts = [examples[i].prompt_ids for i in group]
        answers = decode(model, prompts, limit, tokenizer.eos_token_id, soft)
        for i, answer in zip(group, answers, strict=True):
            yield i, str(tokenizer.decode(answer, skip_special_tokens=True)).strip()


def _decode_packed(
    model: Model, prompts: Sequence[_Ids], limit: int, end: int, soft: Tensor | None
) -> list[list[int]]:
    positions = torch.tensor([len(prompt) for prompt in prompts], device=model.device)
    longest = max(map(len, prompts))
    columns = torch.arange(longest + limit, device=model.device)
    layout = _pack(prompts, model.device)
    layout.cache = cache = _Cache(columns >= longest - positions[:, None], longest)
    last = torch.stack([path[-1] for path in layout.paths])
    logits = model(**layout.inputs(model, soft), logits_to_keep=last).logits[0]
    answers: list[list[int]] = [[] for _ in prompts]
    active = answers
    while True:
        tokens = logits.argmax(-1)
        if not (going := tokens != end).all():  # a finished row costs nothing more
            active = [answer for answer, goes in zip(active, going.tolist(), strict=True) if goes]
            tokens, positions = tokens[going], positions[going]
            cache.keep(going)
        for answer, token in zip(active, tokens.tolist(), strict=True):
            answer.append(token)
        if not active or len(active[0]) == limit:
            return answers
        cache.used += 1
        logits = model(**_one_row(model, tokens, positions, None, cache.attend)).logits[0]
        positions = positions + 1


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


def generate_from_prompt(
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    args: argparse.Namespace,
    soft: Tensor,
    own: dict[str, Tensor],
    examples: Sequence[Example],
) -> Iterator[tuple[int, str]]:
    """`generate` for one task's examples, behind its `own` soft prompt or else the common one."""
    soft = own.get(examples[0].task, soft) if examples else soft
    prompted = [with_soft_prompt(example, range(len(soft))) for example in examples]
    return generate(model, tokenizer, args, prompted, soft)


@dataclass
class PromptPool:
    prompts: Tensor  # [pool size, tokens, width]
    selector: Tensor  # [pool size, width]; its product with `prompt_features` ranks the prompts
    top: int  # how many of the best an example takes


@torch.no_grad()
def prompt_features(model: Model, batch: Sequence[Example]) -> Tensor:
    """Each example's mean last hidden state over its prompt. The answer is never seen."""
    states = hidden_states(model, [replace(example, answer_ids=()) for example in batch])
    return torch.stack([part.mean(0) for part in states.split([len(e.prompt_ids) for e in batch])])


def with_pool_prompts(batch: Sequence[Example], prompts: Tensor, chosen: Tensor) -> list[Example]:
    """Each example behind its `chosen` prompts, as rows of `prompts.flatten(0, 1)`.

    They stand in the pool's order, so that examples with the same choice share a prefix.
    """
    rows = torch.arange(prompts.shape[:2].numel()).view(prompts.shape[:2])
    picks = rows[chosen.sort().values.cpu()].flatten(1).tolist()
    return [with_soft_prompt(example, pick) for example, pick in zip(batch, picks, strict=True)]


def generate_from_pool(
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    args: argparse.Namespace,
    pool: PromptPool,
    examples: Sequence[Example],
) -> Iterator[tuple[int, str]]:
    """`generate`, with each example behind the prompts that the selector ranks best for it."""
    prompted: dict[int, Example] = {}
    for group in _group_by_length([len(e.prompt_ids) for e in examples], args.micro_batch_tokens):
        batch = [examples[i] for i in group]
        chosen = (prompt_features(model, batch) @ pool.selector.T).topk(pool.top).indices
        prompted.update(zip(group, with_pool_prompts(batch, pool.prompts, chosen), strict=True))
    in_order = [prompted[i] for i in range(len(examples))]
    return generate(model, tokenizer, args, in_order, pool.prompts.flatten(0, 1))


# Saved learners


def save_adapter(model: Model, folder: Path) -> None:
    """Write the LoRA weights for `PeftModel.from_pretrained`."""
    model.save_pretrained(str(folder), save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card
    path = folder / "adapter_config.json"
    config = json.loads(path.read_text(encoding="utf-8"))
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


def load_predictor(
    args: argparse.Namespace,
    tasks: Sequence[Task],
    tokenizer: PreTrainedTokenizerBase,
    folder: Path | None,
) -> Predict:
    """`generate` for the learner in a folder, whatever method saved it, or for the base model."""
    if folder is None:
        return partial(generate, load_model(args, tasks), tokenizer, args)
    if (selector := folder / "selector.safetensors").exists():
        prompts = _read_tensors(folder / "prompts.safetensors")["prompts"]
        ranking = _read_tensors(selector)
        pool = PromptPool(prompts, ranking["weight"], int(ranking["top"]))
        model = load_model(args, tasks, pool.top * prompts.shape[1])
        return partial(generate_from_pool, model, tokenizer, args, pool)
    soft = _read_tensors(folder / "adapter_model.safetensors").get("prompt_embeddings")
    if soft is not None:
        paths = folder.glob("tasks/*/adapter_model.safetensors")
        own = {path.parent.name: _read_tensors(path)["prompt_embeddings"] for path in paths}
        model = load_model(args, tasks, len(soft))
        return partial(generate_from_prompt, model, tokenizer, args, soft, own)
    model = load_model(args, tasks)
    with loading(str(folder), "restore its files, or give the --model that it was trained on"):
        return partial(generate, PeftModel.from_pretrained(model, str(folder)), tokenizer, args)


def _read_tensors(path: Path) -> dict[str, Tensor]:
    with loading(str(path), "restore the file"):
        return load_file(path, str(device()))
