"""Load, save and run an encoder: BERT, or a model like it that predicts masked tokens.

This file also has the model's flags, the adapters of mlm_adapters.py, and the masked-token loss.
"""

import argparse
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, AutoTokenizer

from bert_forgetting.common import packing
from bert_forgetting.common.packing import Model, Tokens
from ilora_core.cli import FlagParser, Flags, InputError, bounded, choose, loading, say
from ilora_core.model.inputs import upload
from ilora_core.model.loading import no_unasked_downloads, show_only_download_bars
from ilora_core.run.base_model import hub_commit
from ilora_core.run.processes import default_dtype, device, gather, rank
from ilora_core.run.settings import resolve

Tokenizer = transformers.PreTrainedTokenizerBase


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    about = (
        "the model to use: a Hugging Face name, a model's folder, or the folder of a finished "
        "training run"
    )
    add("--model", default="google-bert/bert-base-uncased", help=about)
    about = (
        "the commit of a Hugging Face model to load (default: the latest one when the run starts)"
    )
    add("--revision", metavar="COMMIT", help=about)
    about = (
        "the most tokens in one forward pass. A larger batch is split into several passes, so "
        "lower this if you run out of memory"
    )
    add("--micro-batch-tokens", type=bounded(int, 1), default=4096, help=about)
    about = (
        "the torch device to run on, such as cuda or cpu (default: a CUDA GPU if there is one, "
        "else Apple's MPS, else the CPU)"
    )
    add("--device", metavar="NAME", help=about)
    dtypes = ["float32", "bfloat16", "float16"]
    about = (
        "the precision of the matrix products; the weights always stay in float32 (default: "
        "bfloat16 on a CUDA or Intel GPU, float16 on a T4 or V100, and else float32)"
    )
    add("--dtype", choices=dtypes, help=about)


def resolve_flags(
    parser: FlagParser, method: str, argv: Sequence[str] | None
) -> argparse.Namespace:
    """Parse the flags. One that is not typed comes from the stored run, or else is the default."""
    return resolved(method, *parser.parse_flags(argv))


def resolved(method: str, flags: Flags, typed: Flags) -> argparse.Namespace:
    """Fill in the stored run's flags. For a new run, choose --batch-size and --dtype."""
    args = argparse.Namespace(**resolve(method, flags | {"study": "bert", "chosen": []}, typed))
    if "captions" in flags and not args.batch_size:
        args.batch_size = 256 if args.captions else 32  # there are few generated captions
    chosen = device(args.device)
    if not args.dtype:  # not every backend has kernels for autocast
        args.dtype = default_dtype(chosen) if chosen.type in ("cuda", "xpu") else "float32"
    return args


# Loading and saving


def _base_folder(name: str) -> str:
    """Find the folder of the weights: a run's model/, or its model/base/ if it has adapters."""
    for inner, sign in (("model", "model"), ("base", "adapters.safetensors")):
        if Path(name, sign).exists():
            name = str(Path(name, inner))
    return name


def load_tokenizer(args: argparse.Namespace, max_tokens: int | None = None) -> Tokenizer:
    """Load the model's tokenizer, and check that the model can read `max_tokens` tokens."""
    transformers.logging.set_verbosity_error()
    if args.revision is None:  # so that every later load gets the same weights
        choose(vars(args), revision=gather(hub_commit(args.model))[0])
    source = {"revision": args.revision, "trust_remote_code": False}
    with loading(f"--model {args.model}"):
        config = AutoConfig.from_pretrained(_base_folder(args.model), **source)
        tokenizer = AutoTokenizer.from_pretrained(_base_folder(args.model), **source)
    if type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING or config.is_encoder_decoder:
        raise InputError(f"--model {args.model} is no BERT-like encoder; choose one that is")
    if tokenizer.mask_token_id is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"--model {args.model} has no usable tokenizer; save it in that folder")
    if (extra := len(tokenizer) - config.vocab_size) > 0:
        fix = "call resize_token_embeddings(len(tokenizer)) on the model, and save it again"
        raise InputError(f"--model {args.model} has no embeddings for {extra} tokens; {fix}")
    positions = getattr(config, "max_position_embeddings", 512)
    if "roberta" in config.model_type:
        positions -= 2  # RoBERTa numbers its positions from 2
    tokenizer.model_max_length = limit = min(positions, tokenizer.model_max_length)
    if max_tokens and max_tokens > limit:
        raise InputError(f"--model {args.model} takes {limit} tokens; pass --max-tokens {limit}")
    return tokenizer


def load_model(args: argparse.Namespace, with_vocabulary_head: bool = True) -> Model:
    """Load the model in float32 with dropout off, and with its adapters if it has any."""
    show_only_download_bars()
    base = _base_folder(args.model)
    auto_class = AutoModelForMaskedLM if with_vocabulary_head else AutoModel
    adapters = Path(base).parent / "adapters.safetensors"
    with loading(f"--model {args.model}"):
        model, missing = _pretrained(auto_class, base, args.revision)
        missing = {name for name in missing if "pooler" not in name}
        body = f"{model.base_model_prefix}." if with_vocabulary_head else ""
        lacks_head = missing and not any(name.startswith(body) for name in missing)
        if missing and not lacks_head:
            raise ValueError(f"its files lack the weight {min(missing)}")
        if Path(base).name == "base" and adapters.exists():
            weights = load_file(adapters)
            add_adapters(model, min(w.shape[0] for n, w in weights.items() if ".down." in n))
            model.base_model.load_state_dict(weights, strict=False)
    if lacks_head:  # a random one would make every loss and probe meaningless
        fix = "choose a checkpoint that has one; glue.py and superglue.py need none"
        raise InputError(f"--model {args.model} has no head that predicts masked tokens; {fix}")
    # Packing is tried while the model is in float32 on the CPU, so that rounding cannot fail it.
    if not packing.try_packing(model.eval().base_model):
        say("Taking the padded path, which is slower: the model has no standard attention")
    if args.dtype != "float32":
        model.autocast_dtype = model.base_model.autocast_dtype = getattr(torch, args.dtype)
    vars(model)["revision"] = args.revision  # for `save_model`
    count = len(list(model.parameters()))
    model.to(device(args.device))
    if len(list(model.parameters())) > count:  # on some devices, a move unties head and embeddings
        model.tie_weights()
    return model


@no_unasked_downloads()
def _pretrained(auto_class: Any, name: str, revision: str | None) -> tuple[Model, set[str]]:
    model, report = auto_class.from_pretrained(
        name,
        revision=revision,
        dtype=torch.float32,
        trust_remote_code=False,
        use_kernels=False,  # on CUDA, Transformers would download and run code from the Hub
        attn_implementation=None,  # one that the config names may be such a download too
        output_loading_info=True,
    )
    return model, set(report["missing_keys"])


def save_model(model: Model, tokenizer: Tokenizer, folder: Path) -> None:
    """Save the model for `load_model`. Without adapters, `from_pretrained` can load it too."""
    weights = {name: w for name, w in model.state_dict().items() if ".adapter." not in name}
    # A masked language model has no pooler, the layer that reads the first token for a classifier.
    # Save the base model's, since fine-tuning from a random one would look like forgetting.
    source, missing = _pretrained(AutoModel, str(model.name_or_path), vars(model).get("revision"))
    for name, weight in source.state_dict().items():
        if name.startswith("pooler.") and name not in missing:
            weights[f"{model.base_model_prefix}.{name}"] = weight
    copies = {w.data_ptr(): w.to("cpu", copy=True) for w in weights.values()}  # keeps tied weights
    weights = {name: copies[weight.data_ptr()] for name, weight in weights.items()}
    own = model.base_model.state_dict()
    adapters = {name: w.to("cpu", copy=True) for name, w in own.items() if ".adapter." in name}
    if adapters:
        folder.mkdir()
        save_file(adapters, folder / "adapters.safetensors")
        folder = folder / "base"  # so that from_pretrained cannot load it without its adapters
    model.save_pretrained(folder, state_dict=weights)
    tokenizer.save_pretrained(folder)


class Adapter(nn.Module):
    """A small layer that projects down and up again, and adds the result to its input.

    Its last weights start at zero, so at first it leaves its input unchanged.
    """

    def __init__(self, width: int, bottleneck: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.down, self.up = nn.Linear(width, bottleneck), nn.Linear(bottleneck, width)
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.up(F.gelu(self.down(self.norm(x))))


def add_adapters(model: Model, bottleneck: int) -> list[Adapter]:
    """Put an adapter after every attention and feed-forward block that has none. Returns all."""
    endings = ("output.dense", "attention.dense", "out_lin", "lin2", "ffn_output", ".Wo")
    ends = [module for name, module in model.base_model.named_modules() if name.endswith(endings)]
    if not ends:
        raise InputError("found no place for adapters in this --model; choose one like BERT")
    for end in ends:
        if not hasattr(end, "adapter"):
            end.adapter = Adapter(end.out_features, bottleneck).to(model.device)
            end.register_forward_hook(lambda module, _, output: module.adapter(output))
    return [end.adapter for end in ends]


# Hidden states and the loss


def hidden_states(
    model: Model, batch: Sequence[Tokens], keep: Sequence[int] | None = None
) -> Tensor:
    """Return the last layer's state at each token of the batch, or at the indices in `keep`."""
    encoder = cast(Model, model.base_model)
    return packing.forward(encoder, batch, keep)["last_hidden_state"][0].float()


def masked_logits(model: Model, batch: Sequence[Tokens]) -> Tensor:
    """Return the logits over the vocabulary, at the masked positions only."""
    starts = accumulate((len(tokens.ids) for tokens in batch), initial=0)
    keep = [
        start + i for tokens, start in zip(batch, starts, strict=False) for i in tokens.positions
    ]
    return packing.forward(model, batch, keep)["logits"][0].float()


def masked_loss(model: Model, batch: Sequence[Tokens]) -> Tensor:
    """Return the cross-entropy, summed over the masked tokens."""
    batch = [tokens for tokens in batch if tokens.targets] or batch[:1]  # skip unmasked texts
    targets = [target for tokens in batch for target in tokens.targets]
    labels = upload(targets, model.device)
    return F.cross_entropy(masked_logits(model, batch), labels, reduction="sum")


def target_count(batch: Sequence[Tokens]) -> int:
    """Count the masked tokens, to divide the loss by. It is 1 if by chance none was masked."""
    return max(sum(len(tokens.targets) for tokens in batch), 1)


def start_dropout(model: nn.Module, seed: int, step: int) -> None:
    """Switch dropout on, seeded by the step, so that a resumed run drops the same units."""
    model.train()
    torch.manual_seed(hash((seed, step, rank())) % 2**63)
