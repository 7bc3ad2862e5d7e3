"""Everything that a training script does with a language model, and the flags for it.

The model is causal, like Llama, or an encoder-decoder, like T5. A script loads it and adds LoRA
(low-rank adaptation): each chosen weight W stays frozen, and the layer computes with W + B·A, where
A and B are small and trainable. The script then sees all trainable weights as one vector θ.

Most of the code is in ilora_core/model/, and this module passes it on. Read it in this order:

    targets.py     chooses the layers that get LoRA   lora_targets
    weights.py     makes θ and its gradient           flatten_trainable, weights_swapped
    forward.py     runs the model on examples         answer_loss, hidden_states, kl_divergence
    learners.py    holds the model that is scored     Learner
    saving.py      writes that model to a folder      save_adapter
    loading.py     loads the frozen model, in 32, 16 or 4 bits
    decoding.py    generates text from prompts

Some methods also need these:

    pairs.py        keeps frozen LoRA matrices beside the ones that are trained
    adjustment.py   keeps the newest task's labels from winning by their number
    sampling.py     has the model write its own training examples

You can skip the other files there. They only save time or memory.
"""

import argparse
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import cast

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

if not find_spec("ilora_core"):
    raise SystemExit("error: ilora_core/ is missing; copy it beside this file, or install ilora")

import data_prep
import ilora_core.model.tokenizer
from ilora_core.cli import InputError, bounded, choose, say
from ilora_core.data.examples import Example, Task, answer_count, draw, latest_system_prompt
from ilora_core.data.tokens import prompt_examples
from ilora_core.model import defaults, learners
from ilora_core.model.adapters import check_repeatable
from ilora_core.model.adjustment import Offsets, logit_offsets
from ilora_core.model.checks import is_trained_token
from ilora_core.model.defaults import lora_rate
from ilora_core.model.forward import (
    answer_logits,
    answer_loss,
    basis_bytes,
    hidden_states,
    in_float64,
    input_moments,
    kept_logits,
    kl_divergence,
    map_examples,
    mean_loss,
    moment_groups,
    named_input_moments,
    token_losses,
)
from ilora_core.model.inputs import Setup
from ilora_core.model.learners import (
    AdapterPool,
    Predictor,
    PromptPool,
    TaskAdapters,
    prompt_features,
    random_embeddings,
    with_pool_prompts,
    with_soft_prompt,
)
from ilora_core.model.loading import load_model
from ilora_core.model.memory import device_memory, reserve_memory, token_budget
from ilora_core.model.pairs import (
    add_earlier,
    all_pairs,
    lora_layers,
    lora_matrices,
    no_pairs,
    save_pairs,
)
from ilora_core.model.sampling import in_parts, own_samples, questions_about, saved_samples
from ilora_core.model.saving import (
    read_learner,
    save_adapter,
    save_adapter_pool,
    save_pool,
    save_prompt,
    save_task_adapters,
)
from ilora_core.model.targets import lora_targets
from ilora_core.model.weights import (
    Model,
    flatten_trainable,
    make_trainable,
    weights_swapped,
)
from ilora_core.run.base_model import hub_commit
from ilora_core.run.gradients import Backward, add_gradient, micro_batches
from ilora_core.run.processes import default_dtype, device, gather, world_size

__all__ = [
    "AdapterPool", "KEEP_PROMPTS_HELP", "Learner", "Model", "OWN_SAMPLES_HELP", "Offsets",
    "PromptPool", "TaskAdapters", "add_earlier", "add_flags", "add_gradient",
    "add_own_sample_flags", "all_pairs", "answer_logits", "answer_loss", "backward_into",
    "basis_bytes", "flatten_trainable", "hidden_states", "in_float64", "input_moments",
    "kl_divergence", "learning_rate", "load_base_model", "load_tokenizer", "logit_offsets",
    "lora_layers", "lora_matrices", "lora_rate", "lora_targets", "make_trainable", "map_examples",
    "mean_loss", "micro_batch_tokens", "micro_batches", "moment_groups", "named_input_moments",
    "no_pairs", "own_samples", "own_samples_term", "prompt_examples", "prompt_features",
    "random_embeddings", "reserve_memory", "samples_by_task", "save_adapter", "save_adapter_pool",
    "save_pairs", "save_pool", "save_prompt", "save_task_adapters", "saved_samples", "token_losses",
    "weights_swapped", "with_pool_prompts", "with_questions", "with_soft_prompt",
]  # fmt: skip

OWN_SAMPLES_HELP = (
    "how many samples the model writes before training, such as questions with its own answers; a "
    "KL divergence on them keeps what it knew, and 0 leaves this term out (default: 128 for "
    "a chat model, a single task or --keep-prompts; otherwise, and with a --preset, 0)"
)
KEEP_PROMPTS_HELP = (
    "text file with one prompt per line, whose answers should not change; half of the samples are "
    "then answers to these (default: the model writes all the prompts)"
)
_LORA_HELP = (
    "LoRA (low-rank adaptation) freezes a weight matrix, and trains two small\n"
    "matrices A and B whose product is added to it. Together they are an adapter."
)
_DTYPE_HELP = (
    "number format of the frozen weights and the forward pass; trained weights stay float32 "
    "(default: bfloat16 on a GPU, and on a CPU that has it if the model is published in it; "
    "float16 on an older GPU such as a T4, unless the model overflows it; otherwise float32)"
)
_MICRO_BATCH_HELP = (
    "most tokens in one forward pass; a larger batch is split, and a pass that runs out of memory "
    "is halved (default: as many as fit)"
)
_TARGETS_HELP = (
    "layers that get a LoRA adapter: their names, all-linear, or query-value for the attention's "
    "query and value weights (default: all-linear; query-value in the demo and most presets)"
)
_LR_HELP = (
    "learning rate of AdamW after the warm-up (default: chosen by the model's width, from 1e-3 for "
    "a 135M model to 1e-4 for a 7B one; at most 2e-3 if LoRA is on fewer layers, as in the demo; "
    "10 to 20 times lower with --lora-rank 0; for soft prompts, chosen by the embeddings' scale)"
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags for the model, its LoRA adapter and the learning rate."""
    add = parser.add_argument_group("model and optimiser", _LORA_HELP).add_argument
    switch = partial(add, action=argparse.BooleanOptionalAction, default=False)
    about = "pretrained model to start from: its Hugging Face name, or a folder"
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help=about)
    about = "version of the model on Hugging Face (default: the latest when the run starts)"
    add("--revision", metavar="COMMIT", help=about)
    about = "torch device to run on (default: cuda if there is one, else mps, else cpu)"
    add("--device", metavar="NAME", help=about)
    dtype = default_dtype(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    add("--dtype", choices=["float32", "bfloat16", "float16"], default=dtype, help=_DTYPE_HELP)
    about = "save memory by holding the frozen weights in 4 bits, as QLoRA does (default: off)"
    add("--quantize", choices=["nf4"], help=about)
    switch("--shard", help="save memory by splitting the frozen weights over torchrun's processes")
    switch("--compile", help="apply torch.compile to each layer, for faster steps but a slow start")
    add("--micro-batch-tokens", type=bounded(int, 1), help=_MICRO_BATCH_HELP)
    about = "generate each prediction to its end, even if the metric reads only its first line"
    add("--full-text", action="store_true", help=about)
    about = "save memory by computing activations again in the backward pass, which is slower"
    switch("--gradient-checkpointing", help=about)
    about = "saved PEFT LoRA adapter to go on training, at its own rank (default: a new adapter)"
    add("--init-adapter", metavar="DIR", help=about)
    about = "rank r of LoRA's update B·A to a frozen weight; 0 trains all weights, without LoRA"
    add("--lora-rank", type=bounded(int, 0), default=8, help=about)
    about = "scale of LoRA's update, which is multiplied by alpha / rank"
    add("--lora-alpha", type=bounded(int, 1), default=16, help=about)
    add("--lora-targets", nargs="+", metavar="NAME", help=_TARGETS_HELP)
    add("--lr", type=bounded(float, 0), help=_LR_HELP)
    about = "fraction of each task's steps over which the learning rate rises to --lr"
    add("--warmup", type=bounded(float, 0, 1), default=0.2, help=about)
    about = "whether the learning rate stays constant after the warm-up, or how it falls to zero"
    add("--schedule", choices=["constant", "linear", "cosine"], default="constant", help=about)


def add_own_sample_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `own_samples_term`."""
    add = parser.add_argument_group("own samples (not in the paper)").add_argument
    add("--own-samples", type=bounded(int, 0), metavar="N", help=OWN_SAMPLES_HELP)
    about = "weight in the loss of the KL divergence on the model's --own-samples"
    add("--kl-weight", type=bounded(float, 0), default=3.0, help=about)
    add("--keep-prompts", metavar="FILE", help=KEEP_PROMPTS_HELP)
    about = "most tokens in one question or answer of the model's own samples (default: 16)"
    add("--sample-tokens", type=bounded(int, 1), help=about)


def model_setup(args: argparse.Namespace) -> Setup:
    """Collect the flags that say how the model is loaded."""
    return Setup(
        args.model,
        device(args.device),
        args.revision,
        args.dtype,
        args.quantize,
        args.shard,
        args.compile,
        args.gradient_checkpointing,
        trains_all_weights=args.lora_rank == 0,
        lora_rank=args.lora_rank,
        lora_targets=tuple(args.lora_targets or ()),
    )


def load_tokenizer(args: argparse.Namespace, folder: Path | None = None) -> PreTrainedTokenizerBase:
    """Load --model's tokenizer, or that of `folder` or --init-adapter if it adds tokens."""
    if args.revision is None:  # pin the commit, so that a resumed run loads the same weights
        choose(vars(args), revision=gather(hub_commit(args.model))[0])
    is_default = "dtype" not in vars(args).get("given", ["dtype"]) and not _has_begun(args)
    if is_default and (dtype := gather(defaults.better_dtype(model_setup(args)))[0]):
        args.dtype = None
        choose(vars(args), dtype=dtype)
    if args.chat_template is None:
        defaults.require_room(model_setup(args))  # the choice reads some weights
        is_chat = defaults.is_chat_model(args.model, args.revision, folder or args.init_adapter)
        choose(vars(args), chat_template=is_chat)
    tokenizer = ilora_core.model.tokenizer.load_tokenizer(
        args.model,
        args.revision,
        args.chat_template,
        folder or args.init_adapter,
        bool(args.thinking),
    )
    if not (args.max_prompt_tokens and args.max_answer_tokens):
        # `data_prep.tokenize` will choose the missing limits so that an example fits this length.
        tokenizer.model_max_length = min(gather(defaults.longest_example(model_setup(args))))
    return tokenizer


def load_base_model(args: argparse.Namespace, tasks: Sequence[Task], soft_tokens: int = 0) -> Model:
    """Load the frozen model and any --init-adapter, with dropout off. Choose --lr if not given.

    `soft_tokens` is how many positions a soft-prompt method needs in front of each prompt.
    """
    _check_flags(args, soft_tokens)
    if args.init_adapter and not _has_begun(args):  # a run that has begun with it goes on
        check_repeatable(args.init_adapter)
    setup, targets = model_setup(args), args.lora_targets or []
    model = load_model(
        setup, tasks, args.max_answer_tokens, soft_tokens, args.init_adapter, targets
    )
    head = model.get_output_embeddings()
    trains_head = args.lora_rank == 0 or "lm_head" in targets
    trains_head |= any(weight.requires_grad for weight in head.parameters())
    if args.chat_template and not trains_head:
        _warn_of_untrained_end(head.weight, load_tokenizer(args), args.model)
    if soft_tokens:
        choose(vars(args), lr=defaults.prompt_rate(model))
    elif args.lora_rank == 0:
        choose(vars(args), lr=defaults.full_rate(model))
    else:
        choose(vars(args), lr=defaults.lora_rate(model, targets))
    return model


def _has_begun(args: argparse.Namespace) -> bool:
    out = vars(args).get("out")
    return bool(vars(args).get("continue_from") or (out and Path(out, "log.jsonl").exists()))


def _warn_of_untrained_end(head: Tensor, tokenizer: PreTrainedTokenizerBase, name: str) -> None:
    if not is_trained_token(head, tokenizer.eos_token_id):
        say(
            f"{tokenizer.eos_token}, which closes a turn, is untrained in --model {name}, so "
            "answers may never stop; use its instruct version, leave out --chat-template, or pass "
            "--lora-targets all-linear lm_head"
        )


def _check_flags(args: argparse.Namespace, soft_tokens: int) -> None:
    if soft_tokens and (args.lora_rank == 0 or args.init_adapter or args.already_learned):
        flags = "--lora-rank 0, --init-adapter and --already-learned"
        raise InputError(f"this method trains soft prompts and replays nothing; leave out {flags}")
    if args.init_adapter and args.lora_rank == 0:
        raise InputError("with --init-adapter, only the adapter trains; leave out --lora-rank 0")
    if args.quantize and args.shard:
        raise InputError("--shard cannot split 4-bit weights; leave out --shard or --quantize")
    if args.lora_rank == 0 and (args.quantize or args.shard):
        flag = "--quantize" if args.quantize else "--shard"
        raise InputError(f"{flag} is for frozen weights; leave out --lora-rank 0 or {flag}")
    if args.shard and world_size() == 1:
        say("--shard has no effect on one process; start several with torchrun --nproc-per-node")
    if args.lora_targets and (args.init_adapter or args.lora_rank == 0):
        say("--lora-targets has no effect with --init-adapter or --lora-rank 0")


class Learner(learners.Learner):
    """What gets scored: a model, with any soft prompts or per-task adapters that go with it."""

    def predictor(self, tokenizer: PreTrainedTokenizerBase, args: argparse.Namespace) -> Predictor:
        """Make `predict(examples)`, which yields each example's index and generated answer."""
        max_tokens = micro_batch_tokens(self.model, args, for_decoding=True)
        return Predictor(self, tokenizer, args.max_answer_tokens, max_tokens, args.full_text)


def own_samples_term(
    model: Model,
    theta: Tensor,
    tokenizer: PreTrainedTokenizerBase,
    tasks: Sequence[Task],
    args: argparse.Namespace,
    count: int,
) -> Callable[[int, int], tuple[Tensor, list[Example]]]:
    """Make `add_term(t, step)`, which keeps what the model knew before its first task.

    It draws `count` of the model's own samples, and adds the gradient of --kl-weight times
    KL(model before training ‖ model now) on them. It returns that KL, and the samples.
    Call this before `eval.begin`, which stores the choice of --own-samples.
    """
    # A chat model has skills to lose, and with a single task nothing else protects the model.
    is_needed = args.chat_template or len(tasks) == 1 or args.keep_prompts
    choose(vars(args), own_samples=128 if is_needed else 0)
    if args.keep_prompts and not args.own_samples:
        raise InputError("--keep-prompts needs own samples; pass --own-samples 128")
    start = theta.clone() if args.own_samples else theta
    backward = backward_into(cast(Tensor, theta.grad), model, args)

    @cache
    def samples_of(t: int) -> tuple[Example, ...]:
        with weights_swapped(theta, start):
            return tuple(samples_by_task(model, tokenizer, tasks[: t + 1], args)[t])

    @lru_cache(maxsize=1)
    def targets_of(samples: tuple[Example, ...]) -> dict[Example, Tensor]:
        with weights_swapped(theta, start):
            return kept_logits(model, samples, micro_batch_tokens(model, args))

    def divergence(targets: dict[Example, Tensor], batch: Sequence[Example]) -> Tensor:
        if targets:
            target = torch.cat([targets[example] for example in batch]).to(model.device)
        else:  # they are too many to keep
            with torch.no_grad(), weights_swapped(theta, start):
                target = answer_logits(model, batch)
        return kl_divergence(target, answer_logits(model, batch))

    def add_term(t: int, step: int) -> tuple[Tensor, list[Example]]:
        own = draw(samples_of(t), count, (args.seed, "own", t, step))
        loss_of = partial(divergence, targets_of(samples_of(t)))
        return backward(loss_of, own, answer_count(own), weight=args.kl_weight), own

    return add_term


def samples_by_task(
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    tasks: Sequence[Task],
    args: argparse.Namespace,
) -> list[list[Example]]:
    """Have the model write its --own-samples, and return those for each task.

    Call it after `eval.begin`, with the weights from before training. Tasks with the same system
    prompt share one file of samples in the run folder.
    """
    if not args.own_samples:
        return [[] for _ in tasks]
    texts = data_prep.read_prompts(vars(args).get("keep_prompts"))
    limit = vars(args).get("sample_tokens")
    write = partial(
        own_samples,
        model,
        tokenizer,
        args.own_samples,
        (args.seed, "own"),
        max_tokens=micro_batch_tokens(model, args),
        chat_template=args.chat_template,
        limit=limit or 16,
    )
    samples = []
    for t in range(len(tasks)):
        system = latest_system_prompt(tasks[: t + 1])
        kept = prompt_examples(tokenizer, texts, args.chat_template, args.max_prompt_tokens, system)
        name = f"{args.own_samples} {system}" + (f" {limit} {texts}" if texts or limit else "")
        digest = hashlib.sha256(name.encode()).hexdigest()[:6]
        path = Path(args.out, "samples", f"own-{digest}.jsonl")
        samples.append(saved_samples(path, partial(write, system=system, prompts=kept)))
    return samples


def with_questions(
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    tasks: Sequence[Task],
    args: argparse.Namespace,
) -> list[Task]:
    """Have the model write --questions about each task of plain documents, to train on as well.

    Call it after `eval.begin`, and before any training. The questions are kept in the run folder.
    """
    extended = []
    for task in tasks:
        if args.questions and task.is_text:
            seed, max_tokens = (args.seed, "questions"), micro_batch_tokens(model, args)
            path = Path(args.out, "samples", f"questions-{args.questions}-{task.name}.jsonl")
            write = partial(questions_about, model, tokenizer, args.questions, max_tokens)
            written = saved_samples(path, partial(in_parts, write, task.train, seed, path))
            questions = [replace(example, task=task.name) for example in written]
            task = replace(task, train=task.train + questions)
        extended.append(task)
    return extended


def load_saved_learner(
    args: argparse.Namespace, tasks: Sequence[Task], folder: Path | None
) -> Learner:
    """Load the learner that any method saved in `folder`. With no folder, load the start model."""
    setup = model_setup(args)
    if folder is None:
        return Learner(load_model(setup, tasks, args.max_answer_tokens, adapter=args.init_adapter))
    if (folder / "config.json").exists():  # a fully fine-tuned model, and not an adapter
        return Learner(
            load_model(
                replace(setup, name=str(folder), revision=None), tasks, args.max_answer_tokens
            )
        )
    load = partial(load_model, setup, tasks, args.max_answer_tokens)
    return Learner(**vars(read_learner(folder, load, setup.device)))


def micro_batch_tokens(model: Model, args: argparse.Namespace, for_decoding: bool = False) -> int:
    """Return the most tokens for one forward pass: --micro-batch-tokens, or else what fits."""
    setup = model_setup(args)
    most = 2048 if setup.device.type == "cpu" else 8192  # larger passes are no faster
    memory = device_memory(setup.device)
    return args.micro_batch_tokens or token_budget(model, setup, memory, most, for_decoding)


def backward_into(grad: Tensor, model: Model, args: argparse.Namespace) -> Backward:
    """Make `backward(loss_of, examples, count, weight=1)`, which returns loss / count.

    It adds the gradient of weight · loss / count to `grad`. To save memory, it calls `loss_of` on
    a few of the examples at a time (a micro-batch), so `loss_of` must return a sum and not a mean.
    """
    return partial(add_gradient, model, grad, micro_batch_tokens(model, args))


def learning_rate(args: argparse.Namespace, step: int, steps: int) -> float:
    """Return a step's learning rate: it rises linearly to --lr, and then follows --schedule."""
    rising = round(args.warmup * steps)
    if step < rising:
        return args.lr * (step + 1) / rising
    left = (steps - step) / (steps - rising)
    if args.schedule == "linear":
        return args.lr * left
    if args.schedule == "cosine":
        return args.lr * (1 - math.cos(math.pi * left)) / 2
    return args.lr
