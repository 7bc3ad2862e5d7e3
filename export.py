"""Merge a run's LoRA adapter into its base model, and write a model that loads without PEFT.

    python export.py RUN --out DIR

The result is the base model with new weights. It keeps the same class, tokenizer and generation
settings, and its README.md says what it was tuned on. To export the model as it was after an
earlier task, give RUN/adapters/1-TASK in place of RUN. Any PEFT adapter's folder works too.

The merge runs on the CPU, in float32. The export is written to a temporary folder, reloaded, and
compared with the adapter. It is renamed only if they agree. docs/fine-tune.md shows all the
steps from your data to the exported model.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
import torch.nn.functional as F
from peft import PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

import causal_lm
import data_prep
import eval
from data_prep import Example, InputError, bounded
from ilora_core.cli import show
from ilora_core.data.template import PLAIN_TEMPLATE, encode, start_tokens
from ilora_core.files import new_folder
from ilora_core.model import plain
from ilora_core.model.loading import load_outline
from ilora_core.model.memory import free_main_memory
from ilora_core.model.saving import base_folder, copy_base_files, save_model, unused_weights
from ilora_core.model.tokenizer import load_tokenizer
from ilora_core.model.weights import end_tokens, unwrapped
from ilora_core.run.base_model import original_of, run_of
from ilora_core.run.card import write_card
from ilora_core.run.config import read_finished
from ilora_core.run.processes import rank
from ilora_core.run.storage import write_atomically

# How far the export's predictions may be from the adapter's: a KL divergence, in nats per token.
_TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
_PROBE = Example("Name three colours, and say which you like best.", "Red, green and blue. Blue.")
_BYTES_A_WEIGHT = 10  # at the peak: the model in float32, its files, and the copy that is checked
_CPU = torch.device("cpu")


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="folder of a finished run, or of a PEFT adapter")
    add("--out", type=Path, required=True, metavar="DIR", help="new or empty folder for the model")
    about = "how much of the fine-tuning to apply: 0 gives the base model, and 1 the tuned one"
    add("--scale", type=bounded(float, 0), default=1.0, help=about)
    about = "number format of the weights (default: the run's, or float32 if there is no run)"
    add("--dtype", choices=list(_TOLERANCES), help=about)
    about = "name or folder of the base model, if it has moved (default: where it was in training)"
    add("--model", help=about)
    return parser.parse_args(argv)


def _read_source(given: argparse.Namespace) -> tuple[argparse.Namespace, Path]:
    """Find the saved adapter or model (the learner). Return its training flags and its folder."""
    path, moved = given.run.resolve(), {"model": given.model, "dtype": given.dtype}
    if folder := run_of(path):
        return eval.stored_flags(folder, moved), path
    if (path / "adapter_config.json").is_file():
        settings = plain.adapter_settings(path)
        model = given.model or settings.get("base_model_name_or_path")
        if not model:
            raise InputError(f"{given.run} does not name its base model; pass --model")
        if not given.model and Path(str(model)).is_absolute() and not Path(str(model)).exists():
            raise InputError(f"its base model is no longer at {model}; pass its place as --model")
        if not given.model and not Path(str(model)).exists() and original_of(str(model)) != model:
            model, settings["revision"] = original_of(str(model)), None
            data_prep.say(f"The adapter names a quantised copy of {model}, which is merged into")
        flags = {"model": model, "dtype": given.dtype or "float32"}
        flags["revision"] = None if given.model else settings.get("revision")
        flags["chat_template"] = (path / "chat_template.jinja").is_file()
        return argparse.Namespace(**flags, quantize=None, thinking=True), path
    run = read_finished(given.run)
    if not run.learners:
        raise InputError(
            f"{given.run} trained nothing; use its model, {run.flags['model']}, as it is"
        )
    return eval.stored_flags(run.folder, moved), run.learners[-1]


def _require_mergeable(learner: Path) -> None:
    """Refuse a learner that is not one fixed change to the model's weights."""

    def refuse(reason: str, fix: str = "score it with eval.py, or train a LoRA method") -> None:
        raise InputError(f"{learner} cannot be merged: {reason}; {fix}")

    if (learner / "1" / "adapter_config.json").is_file():
        refuse("each example picks its own adapter", f"export one of them, such as {learner / '1'}")
    if (learner / "selector.safetensors").is_file():
        refuse("each example picks its own soft prompts, which are inputs and not weights")
    if (learner / "config.json").is_file() and not (learner / "adapter_config.json").is_file():
        return
    settings = plain.adapter_settings(learner)
    if settings.get("num_virtual_tokens") or settings.get("adapter_len"):
        refuse("a soft prompt is an input, and does not change the weights", "load it with PEFT")
    if len(own := sorted(learner.glob("tasks/*"))) > 1:
        refuse("each task has its own adapter", f"export one of them, such as {own[0]}")
    if settings.get("alora_invocation_tokens"):
        refuse("activated LoRA acts on some tokens only", "load it with PEFT")


def _probes(run: Path, tokenizer: PreTrainedTokenizerBase, chat_template: bool) -> list[Example]:
    """Pick the examples that check the export: a general one, and one each from up to 3 tasks."""
    examples = [_PROBE]
    for path in sorted(run.glob("predictions/1-*.jsonl"))[:3]:
        for _, row in islice(data_prep.read_rows(path, ["prompt", "answer"]), 1):
            examples.append(Example(row["prompt"], row["answer"]))
    prompts = causal_lm.prompt_examples(tokenizer, [e.prompt for e in examples], chat_template, 64)
    answers = encode(tokenizer, [example.answer for example in examples])
    return [
        replace(prompt, answer_ids=(*answer[:16], tokenizer.eos_token_id))
        for prompt, answer in zip(prompts, answers, strict=True)
    ]


def _log_probabilities(model: causal_lm.Model, probes: Sequence[Example]) -> torch.Tensor:
    return torch.cat([plain.plain_logits(model, probe) for probe in probes]).log_softmax(-1)


def _merged(model: causal_lm.Model) -> causal_lm.Model:
    if not isinstance(model, PeftModel):
        return model
    embeddings = model.get_input_embeddings(), model.get_output_embeddings()
    if any(hasattr(layer, "base_layer") for layer in embeddings):
        # The input and output embeddings may be one tensor. Copy it, so each gets its own update.
        head = getattr(embeddings[1], "base_layer", embeddings[1])
        head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)
    try:
        model = model.merge_and_unload(safe_merge=True)
    except (AttributeError, NotImplementedError, ValueError) as error:
        raise InputError(f"PEFT cannot merge this adapter: {error}; load it with PEFT") from None
    if not model.get_input_embeddings().weight.equal(model.get_output_embeddings().weight):
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False
    return model


def _write_model(
    folder: Path,
    args: argparse.Namespace,
    learner: Path,
    scale: float,
    tokenizer: PreTrainedTokenizerBase,
    probes: Sequence[Example],
) -> torch.Tensor:
    """Write the merged model, and return what the learner predicted before the merge."""
    base: dict[str, torch.Tensor] = {}
    if (learner / "adapter_config.json").is_file():
        model = plain.load_plain(
            args.model, args.revision, "float32", _CPU, learner, bool(args.quantize)
        )
        if scale != 1 and not plain.is_plain_lora(model):
            raise InputError(f"{learner} is not a plain LoRA adapter; leave out --scale")
    else:
        model = plain.load_plain(str(learner), None, "float32", _CPU)
        if scale != 1:
            base = plain.named_weights(plain.load_plain(args.model, args.revision, "float32", _CPU))
    with plain.scaled(model, scale, base):
        expected = _log_probabilities(model, probes)
        model = _merged(model).to(getattr(torch, args.dtype))
        _save_like_the_base(unwrapped(model), tokenizer, args, folder)
    return expected


def _save_like_the_base(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    args: argparse.Namespace,
    folder: Path,
) -> None:
    """Write the weights, and copy the base model's other files, edited only where needed."""
    original = load_tokenizer(args.model, args.revision, chat_template=False)
    end, own = tokenizer.eos_token_id, model.generation_config.eos_token_id
    if end in end_tokens(model, original.eos_token_id):
        tokenizer.eos_token = original.eos_token
    else:  # answers were trained to end with a token at which the base model would not stop
        model.config.get_text_config().eos_token_id = end
    if end not in (own if isinstance(own, list) else [own]):
        model.generation_config.eos_token_id = end_tokens(model, end)
    weights = model.state_dict() | unused_weights(model, args.model, args.revision)
    save_model(model, folder, weights)
    copy_base_files(base_folder(args.model, args.revision), folder, model, tokenizer)


def _require_memory(args: argparse.Namespace) -> None:
    needed = _BYTES_A_WEIGHT * load_outline(args.model, args.revision, "float32").num_parameters()
    if needed > (free := free_main_memory()):
        sizes = (
            f"about {needed / 2**30:.1f} GiB of main memory, and {free / 2**30:.1f} GiB are free"
        )
        fix = "export on a larger machine, or serve the adapter with its base model"
        raise InputError(f"merging into {args.model} takes {sizes}; {fix}")


def main(argv: Sequence[str] | None = None) -> None:
    given = parse_flags(argv)
    args, learner = _read_source(given)
    _require_mergeable(learner)
    if rank() > 0:
        return
    tokenizer = load_tokenizer(
        args.model, args.revision, args.chat_template, learner, args.thinking
    )
    probes = _probes(given.run, tokenizer, args.chat_template)
    _require_memory(args)
    if run_of(learner) and not args.chat_template and not tokenizer.is_encoder_decoder:
        # A server puts each prompt into some chat template, so give it one that changes nothing.
        start = "{{ bos_token }}" if start_tokens(tokenizer) else ""
        tokenizer.chat_template = start + PLAIN_TEMPLATE

    def write_and_check(folder: Path) -> None:
        data_prep.say(f"Merging {learner} into {args.model}")
        expected = _write_model(folder, args, learner, given.scale, tokenizer, probes)
        title = given.out.resolve().name
        write_card(folder, title, args.model, args.revision, learner, given.scale)
        found = _log_probabilities(plain.load_plain(str(folder), None, "float32", _CPU), probes)
        kl = F.kl_div(found, expected, reduction="batchmean", log_target=True).item()
        if not kl <= _TOLERANCES[args.dtype]:
            fix = "load the adapter with PEFT" if args.dtype == "float32" else "try --dtype float32"
            cause = f"the merged model is a KL of {kl:.2g} from the adapter"
            raise InputError(f"{cause}, so their predictions differ too much; {fix}")
        show(f"Checked: the export predicts as the tuned model does (KL divergence {abs(kl):.1e})")

    with new_folder(given.out):
        write_atomically(given.out, write_and_check)
    show(f"Wrote {given.out} in {args.dtype}. Transformers' from_pretrained loads it.")


if __name__ == "__main__":
    eval.launch(main, "--out is as it was", "close other programs, or use a larger machine")
