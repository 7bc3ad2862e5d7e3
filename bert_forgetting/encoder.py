"""Run a BERT-like encoder on token sequences: loading, hidden states, masked-token loss, adapters.

On the fast path a micro-batch is one row of real tokens, which attention cuts into its sequences
again. An encoder that it cannot serve exactly takes the padded path, in stock Transformers calls.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from causal_lm import Model, device, loading, micro_batches
from data_prep import InputError, bounded, say

Tokenizer = transformers.PreTrainedTokenizerBase


@dataclass(frozen=True)
class Tokens:
    ids: Sequence[int]
    types: Sequence[int] = ()  # 0 in the first text and 1 in the second, if the model has types
    positions: Sequence[int] = ()  # the masked tokens
    targets: Sequence[int] = ()  # what stood there


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", default="google-bert/bert-base-uncased", help="Hugging Face name, folder or run")
    add("--micro-batch-tokens", type=bounded(int, 1), default=4096, help="bounds the memory used")


# Loading and saving


def _base_folder(name: str) -> str:
    """Where the base weights are: a run keeps them in model/, and beside adapters in base/."""
    for inner, sign in (("model", "model"), ("base", "adapters.safetensors")):
        if Path(name, sign).exists():
            name = str(Path(name, inner))
    return name


def load_tokenizer(args: argparse.Namespace, max_tokens: int | None = None) -> Tokenizer:
    """The model's tokenizer, whose `model_max_length` must allow `max_tokens`."""
    transformers.logging.set_verbosity_error()
    with loading(f"--model {args.model}"):
        config = AutoConfig.from_pretrained(_base_folder(args.model), trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(_base_folder(args.model), trust_remote_code=False)
    if type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING or config.is_encoder_decoder:
        raise InputError(f"--model {args.model} is no BERT-like encoder; choose one that is")
    if tokenizer.mask_token_id is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"--model {args.model} has no usable tokenizer; save it in that folder")
    positions = getattr(config, "max_position_embeddings", 512) - 2 * (
        "roberta" in config.model_type
    )
    tokenizer.model_max_length = limit = min(positions, tokenizer.model_max_length)
    if max_tokens and max_tokens > limit:
        raise InputError(f"--model {args.model} takes {limit} tokens; pass --max-tokens {limit}")
    return tokenizer


def load_model(args: argparse.Namespace, with_vocabulary_head: bool = True) -> Model:
    """The model in float32, with its adapters if it was saved with some, and dropout off."""
    transformers.logging.disable_progress_bar()
    base = _base_folder(args.model)
    with loading(f"--model {args.model}"):
        model, missing = _pretrained(
            AutoModelForMaskedLM if with_vocabulary_head else AutoModel, base
        )
        if missing := {name for name in missing if "pooler" not in name}:
            raise ValueError(f"its files lack the weight {min(missing)}")
        if Path(base).name == "base" and (file := Path(base, "../adapters.safetensors")).exists():
            weights = load_file(file)
            add_adapters(model, min(w.shape[0] for n, w in weights.items() if ".down." in n))
            model.base_model.load_state_dict(weights, strict=False)
    model = model.to(device()).eval()
    if not _use_fast_path(model.base_model):
        say(
            "Taking the padded path, which is slower: the model's attention is not the standard one"
        )
    return model


def _pretrained(auto_class: Any, name: str) -> tuple[Model, set[str]]:
    model, report = auto_class.from_pretrained(
        name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    return model, set(report["missing_keys"])


def save_model(model: Model, tokenizer: Tokenizer, folder: Path) -> None:
    """Write a masked language model for `load_model`, and for `from_pretrained` if it is plain."""
    weights = {name: w for name, w in model.state_dict().items() if ".adapter." not in name}
    # A masked language model drops the pooler. Without it, fine-tuning would start from a random
    # one here and from a trained one in the base model, and that would pass for forgetting.
    source, missing = _pretrained(AutoModel, model.name_or_path)
    for name, weight in source.state_dict().items():
        if name.startswith("pooler.") and name not in missing:
            weights[f"{model.base_model_prefix}.{name}"] = weight
    copies = {w.data_ptr(): w.to("cpu", copy=True) for w in weights.values()}  # ties stay tied
    weights = {name: copies[weight.data_ptr()] for name, weight in weights.items()}
    if adapters := {
        n: w.clone() for n, w in model.base_model.state_dict().items() if ".adapter." in n
    }:
        folder.mkdir()
        save_file(adapters, folder / "adapters.safetensors")
        folder = folder / "base"  # out of from_pretrained's way, which would ignore the adapters
    model.save_pretrained(folder, state_dict=weights)
    tokenizer.save_pretrained(folder)


class Adapter(nn.Module):
    """A bottleneck beside a skip connection. It starts as the identity."""

    def __init__(self, width: int, bottleneck: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.down, self.up = nn.Linear(width, bottleneck), nn.Linear(bottleneck, width)
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.up(F.gelu(self.down(self.norm(x))))


def add_adapters(model: Model, bottleneck: int) -> list[Adapter]:
    """Put an adapter after every attention and feed-forward block that has none, and list all."""
    endings = ("output.dense", "attention.dense", "out_lin", "lin2", "ffn_output", ".Wo")
    ends = [module for name, module in model.base_model.named_modules() if name.endswith(endings)]
    if not ends:
        raise InputError("found no place for adapters in this --model; choose one like BERT")
    for end in ends:
        if not hasattr(end, "adapter"):
            end.adapter = Adapter(end.out_features, bottleneck).to(model.device)
            end.register_forward_hook(lambda module, _, output: module.adapter(output))
    return [end.adapter for end in ends]


# The fast path


def _attention(
    layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Transformers calls this in each layer. A stock call works as ever."""
    if "lengths" not in options:
        return sdpa_attention_forward(layer, q, k, v, mask, **options)
    if options.get("sliding_window") is not None:
        raise NotImplementedError
    # Neighbours of one length make a batch that needs neither padding nor a mask.
    shapes = [(len(list(equal)), length) for length, equal in groupby(options["lengths"])]
    sizes, outputs = [rows * length for rows, length in shapes], []
    pieces = (x[0].transpose(0, 1).split(sizes) for x in (q, k, v))
    for shape, *piece in zip(shapes, *pieces, strict=True):
        query, key, value = (x.unflatten(0, shape).transpose(1, 2) for x in piece)
        output = F.scaled_dot_product_attention(
            query, key, value, dropout_p=options.get("dropout", 0.0), scale=options.get("scaling")
        )
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)[None], None


transformers.AttentionInterface.register("packed_encoder", _attention)
transformers.AttentionMaskInterface.register("packed_encoder", sdpa_mask)


def is_fast(model: Model) -> bool:
    return model.config._attn_implementation == "packed_encoder"


@torch.no_grad()
def _use_fast_path(encoder: Model) -> bool:
    """Switch to the fast path if a trial gives the stock hidden states."""
    trial, stock = [Tokens((5, 6, 7, 8, 9)), Tokens((9, 5, 7))], encoder.config._attn_implementation
    expected = torch.cat([hidden_states(encoder, [tokens]) for tokens in trial])
    try:
        encoder.set_attn_implementation("packed_encoder")
        if is_fast(encoder) and torch.allclose(hidden_states(encoder, trial), expected, atol=1e-4):
            return True
    except Exception:  # whatever a model raises, it does not take this layout
        pass
    encoder.set_attn_implementation(stock)
    return False


def _run(model: Model, batch: Sequence[Tokens], keep: Sequence[int] | None) -> Any:
    """The model's output as one row: for all tokens in turn, or those whose place is in `keep`."""
    encoder, lengths = model.base_model, torch.tensor([len(tokens.ids) for tokens in batch])
    is_real = (torch.arange(int(lengths.max())) < lengths[:, None]).to(model.device)
    columns = {"input_ids": [i for tokens in batch for i in tokens.ids]}
    if getattr(model.config, "type_vocab_size", 0) > 1:
        columns["token_type_ids"] = [t for x in batch for t in x.types or [0] * len(x.ids)]
    inputs: dict[str, Any] = {n: torch.tensor([x], device=model.device) for n, x in columns.items()}
    rows, places = is_real.nonzero().T
    if is_fast(model):
        first = getattr(encoder.embeddings, "padding_idx", -1) + 1  # RoBERTa counts from 2
        no_mask = is_real.new_ones(1, 1, 1, 1)  # Transformers passes a 4-D mask on as it is
        inputs |= {
            "position_ids": first + places[None],
            "attention_mask": no_mask,
            "lengths": lengths.tolist(),
        }
        index = torch.arange(len(rows), device=model.device)
    else:
        pads = {"input_ids": model.config.pad_token_id or 0, "token_type_ids": 0}
        for name, row in inputs.items():
            inputs[name] = row.new_full(is_real.shape, pads[name]).masked_scatter(is_real, row)
        inputs["attention_mask"] = is_real.long()
        index = rows * is_real.shape[1] + places
    with _narrowed(encoder, index if keep is None else index[list(keep)]):
        return model(**inputs)


@contextmanager
def _narrowed(encoder: Model, index: Tensor) -> Iterator[None]:
    """Drop all tokens but these, once the last attention has read the others."""

    def narrow(states: Tensor) -> Tensor:
        return states.flatten(0, 1).index_select(0, index)[None]

    def narrow_output(_: nn.Module, __: Any, output: Any) -> None:
        output.last_hidden_state = narrow(output.last_hidden_state)

    if len(index) and encoder.config.model_type in ("bert", "roberta", "xlm-roberta", "electra"):
        after_attention = encoder.encoder.layer[-1].attention.output
        hook = after_attention.register_forward_pre_hook(lambda _, xs: tuple(map(narrow, xs)))
    else:
        hook = encoder.register_forward_hook(narrow_output)
    with hook:
        yield


# Hidden states and the loss


def hidden_states(
    model: Model, batch: Sequence[Tokens], keep: Sequence[int] | None = None
) -> Tensor:
    """The last hidden state of all tokens in turn, or of those whose place is in `keep`."""
    return _run(model.base_model, batch, keep).last_hidden_state[0]


def masked_logits(model: Model, batch: Sequence[Tokens]) -> Tensor:
    """The vocabulary's logits at the masked positions alone."""
    starts = accumulate((len(tokens.ids) for tokens in batch), initial=0)
    keep = [
        start + i for tokens, start in zip(batch, starts, strict=False) for i in tokens.positions
    ]
    return _run(model, batch, keep).logits[0]


def masked_loss(model: Model, batch: Sequence[Tokens]) -> Tensor:
    """Cross-entropy, summed over the masked tokens."""
    batch = [tokens for tokens in batch if tokens.targets] or batch[:1]  # the others add nothing
    targets = [target for tokens in batch for target in tokens.targets]
    labels = torch.tensor(targets, dtype=torch.long, device=model.device)
    return F.cross_entropy(masked_logits(model, batch), labels, reduction="sum")


def target_count(batch: Sequence[Tokens]) -> int:
    """The loss's divisor: the masked tokens, or 1 if chance masked none."""
    return max(sum(len(tokens.targets) for tokens in batch), 1)


@torch.no_grad()
def held_out_losses(
    model: Model, sets: dict[str, list[Tokens]], max_tokens: int
) -> dict[str, float]:
    """The mean loss on each set, over all processes, without dropout."""
    model.eval()
    losses = {}
    for name, texts in sets.items():
        total = torch.zeros((), device=model.device)
        for batch in micro_batches(texts, max_tokens):
            total += masked_loss(model, batch)
        dist.all_reduce(total)
        losses[name] = total.item() / target_count(texts)
    return losses


def start_dropout(model: nn.Module, seed: int, step: int) -> None:
    """Switch dropout on, seeded by the step, so that a resumed run drops the same units."""
    model.train()
    torch.manual_seed(hash((seed, step, dist.get_rank())) % 2**63)
