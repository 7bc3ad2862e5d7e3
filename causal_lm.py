"""All that a script does with a language model, and the flags for it.

The model is causal, like Llama, or an encoder-decoder, like T5. A script loads it, adds LoRA, and
sees the trainable weights as one vector θ. The code is in ilora_core/model/; in reading order:

    targets.py     where LoRA goes       lora_targets
    weights.py     θ and its gradient    make_trainable, flatten_trainable, weights_swapped
    forward.py     a micro-batch's pass  answer_loss, answer_logits, hidden_states
    learners.py    what gets scored      Learner, soft prompts, pools
    saving.py      learners as folders   save_adapter
    loading.py     the frozen model      in 32, 16 or 4 bits
    decoding.py    text from prompts     greedily, or by sampling

Some methods need more:

    pairs.py        frozen LoRA pairs beside the one that trains
    activations.py  forward passes outside a training step, such as for a layer's inputs
    divergence.py   the KL between two models
    sampling.py     a model's own text, as examples

A reader may skip the rest: it makes all that fast (fast/), and makes it fit in memory.
"""

import argparse
import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

if not find_spec("ilora_core"):
    raise SystemExit("error: ilora_core/ is missing; copy it beside this file, or install ilora")

import ilora_core.model.tokenizer
from ilora_core.cli import InputError, bounded, choose, say
from ilora_core.data.examples import Example, Task, system_prompt
from ilora_core.data.tokens import prompt_examples
from ilora_core.model import defaults, learners
from ilora_core.model.activations import (
    basis_bytes,
    in_float64,
    input_moments,
    map_examples,
    moment_groups,
    named_input_moments,
)
from ilora_core.model.checks import is_trained_token
from ilora_core.model.defaults import lora_rate
from ilora_core.model.divergence import kl_divergence
from ilora_core.model.forward import (
    answer_logits,
    answer_loss,
    hidden_states,
    mean_loss,
    token_losses,
)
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
from ilora_core.model.sampling import own_samples, questions_about, saved_samples
from ilora_core.model.saving import (
    read_learner,
    save_adapter,
    save_adapter_pool,
    save_pool,
    save_prompt,
    save_task_adapters,
)
from ilora_core.model.setup import Setup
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
    "AdapterPool", "Learner", "Model", "OWN_SAMPLES_HELP", "PromptPool", "TaskAdapters",
    "add_earlier", "add_flags", "add_gradient", "all_pairs", "answer_logits", "answer_loss",
    "backward_into", "basis_bytes", "flatten_trainable", "hidden_states", "in_float64",
    "input_moments", "kl_divergence", "learning_rate", "load_base_model", "load_tokenizer",
    "lora_layers", "lora_matrices", "lora_rate", "lora_targets", "make_trainable", "map_examples",
    "mean_loss", "micro_batch_tokens", "micro_batches", "moment_groups", "named_input_moments",
    "no_pairs", "own_samples", "prompt_examples", "prompt_features", "random_embeddings",
    "reserve_memory", "samples_by_task", "save_adapter", "save_adapter_pool", "save_pairs",
    "save_pool", "save_prompt", "save_task_adapters", "saved_samples", "token_losses",
    "weights_swapped", "with_pool_prompts", "with_questions", "with_soft_prompt",
]  # fmt: skip

OWN_SAMPLES_HELP = (
    "how many questions the model writes and answers before training, so that it keeps what it "
    "knew (default: 128 for a chat model or a single task; else 0, which is the published method)"
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model and optimiser").add_argument
    switch = partial(add, action=argparse.BooleanOptionalAction, default=False)
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="Hugging Face name or folder")
    add("--revision", metavar="COMMIT", help="of a Hub model (default: its latest, then kept)")
    add("--device", metavar="NAME", help="any torch device (default: CUDA, else MPS, else the CPU)")
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        default=default_dtype(torch.device("cuda" if torch.cuda.is_available() else "cpu")),
        help="of the frozen weights and the passes; what is trained stays float32",
    )
    add("--quantize", choices=["nf4"], help="hold the frozen weights in 4 bits, as QLoRA does")
    switch("--shard", help="split the frozen weights over the processes")
    switch("--compile", help="torch.compile each layer")
    add("--micro-batch-tokens", type=bounded(int, 1), help="bounds memory (default: what fits)")
    add("--full-text", action="store_true", help="decode on, past all that the metric reads")
    switch("--gradient-checkpointing", help="less memory, for a second pass")
    add("--init-adapter", metavar="DIR", help="start from this PEFT LoRA adapter, at its own rank")
    add("--lora-rank", type=bounded(int, 0), default=8, help="of the update B·A; 0: all weights")
    add("--lora-alpha", type=bounded(int, 1), default=16, help="the update is scaled by alpha / r")
    add(
        "--lora-targets",
        nargs="+",
        metavar="NAME",
        help="the layers that get a LoRA adapter: their names, all-linear, or query-value for the "
        "attention's query and value weights (default: all-linear; in the demo and the presets, "
        "query-value)",
    )
    add("--lr", type=bounded(float, 0), help="AdamW's peak rate (default: by the model's width)")
    add("--warmup", type=bounded(float, 0, 1), default=0.2, help="share of each task's steps")
    schedules = ["constant", "linear", "cosine"]
    add("--schedule", choices=schedules, default="constant", help="after the warm-up")
    parser.set_defaults(mixed_precision=True)  # no flag changes it, but a stored run keeps its own


def model_setup(args: argparse.Namespace) -> Setup:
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
        mixed_precision=args.mixed_precision,
        as_published=args.reader >= 3,
    )


def load_tokenizer(args: argparse.Namespace, folder: Path | None = None) -> PreTrainedTokenizerBase:
    """The tokenizer of --model, or that of --init-adapter or a saved `folder` if it adds tokens."""
    if args.revision is None:  # so that every later load gets the same weights
        choose(vars(args), revision=gather(hub_commit(args.model))[0])
    if args.chat_template is None:
        is_chat = defaults.is_chat_model(args.model, args.revision, folder or args.init_adapter)
        choose(vars(args), chat_template=is_chat)
    tokenizer = ilora_core.model.tokenizer.load_tokenizer(
        args.model, args.revision, args.chat_template, folder or args.init_adapter, args.reader >= 3
    )
    if not (args.max_prompt_tokens and args.max_answer_tokens):  # `tokenize` chooses them within it
        tokenizer.model_max_length = min(gather(defaults.longest_example(model_setup(args))))
    return tokenizer


def load_base_model(args: argparse.Namespace, tasks: Sequence[Task], soft_tokens: int = 0) -> Model:
    """The frozen base model, with any --init-adapter, on this process's device. Dropout is off.

    `soft_tokens` is the room that the method needs before each prompt.
    """
    _check_flags(args, soft_tokens)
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
        choose(vars(args), lr=defaults.lora_rate(model, "all-linear" in targets))
    return model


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
        raise InputError(f"a prompt method trains no weights and has no memory; leave out {flags}")
    if args.init_adapter and args.lora_rank == 0:
        raise InputError("--init-adapter trains that adapter alone; leave out --lora-rank 0")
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
    def predictor(self, tokenizer: PreTrainedTokenizerBase, args: argparse.Namespace) -> Predictor:
        """`predict(examples)`, which yields each example's index and the learner's answer to it."""
        max_tokens = micro_batch_tokens(self.model, args)
        return Predictor(self, tokenizer, args.max_answer_tokens, max_tokens, args.full_text)


def samples_by_task(
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    tasks: Sequence[Task],
    args: argparse.Namespace,
) -> list[list[Example]]:
    """The --own-samples for each task. Call it after `eval.begin`, and before any training.

    Tasks with the same system prompt share one file of samples in the run folder.
    """
    if not args.own_samples:
        return [[] for _ in tasks]
    write = partial(
        own_samples,
        model,
        tokenizer,
        args.own_samples,
        (args.seed, "own"),
        max_tokens=micro_batch_tokens(model, args),
        chat_template=args.chat_template,
    )
    samples = []
    for task in tasks:
        system = system_prompt(task.train)
        digest = hashlib.sha256(f"{args.own_samples} {system}".encode()).hexdigest()[:6]
        path = Path(args.out, "samples", f"own-{digest}.jsonl")
        samples.append(saved_samples(path, partial(write, system=system)))
    return samples


def with_questions(
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    tasks: Sequence[Task],
    args: argparse.Namespace,
) -> list[Task]:
    """The tasks, with the model's --questions added to the training examples of any documents.

    Call it after `eval.begin`, and before any training. The questions are kept in the run folder.
    """
    extended = []
    for task in tasks:
        if args.questions and task.train[0].is_text:
            seed, max_tokens = (args.seed, "questions"), micro_batch_tokens(model, args)
            write = partial(
                questions_about, model, tokenizer, task.train, args.questions, seed, max_tokens
            )
            path = Path(args.out, "samples", f"questions-{args.questions}-{task.name}.jsonl")
            questions = [replace(e, task=task.name) for e in saved_samples(path, write)]
            task = replace(task, train=task.train + questions)
        extended.append(task)
    return extended


def load_saved_learner(
    args: argparse.Namespace, tasks: Sequence[Task], folder: Path | None
) -> Learner:
    """The learner in a folder, whatever method saved it, or else the model that a run starts as."""
    setup = model_setup(args)
    if folder is None:
        return Learner(load_model(setup, tasks, args.max_answer_tokens, adapter=args.init_adapter))
    if (folder / "config.json").exists():  # a whole model
        return Learner(
            load_model(
                replace(setup, name=str(folder), revision=None), tasks, args.max_answer_tokens
            )
        )
    load = partial(load_model, setup, tasks, args.max_answer_tokens)
    return Learner(**vars(read_learner(folder, load, setup.device)))


def micro_batch_tokens(model: Model, args: argparse.Namespace) -> int:
    """--micro-batch-tokens, or else what fits this device."""
    setup = model_setup(args)
    most = 2048 if setup.device.type == "cpu" else 8192  # more gains no speed
    return args.micro_batch_tokens or token_budget(model, setup, device_memory(setup.device), most)


def backward_into(grad: Tensor, model: Model, args: argparse.Namespace) -> Backward:
    """`backward(loss_of, examples, count, weight=1)`, which adds to `grad` in micro-batches."""
    return partial(add_gradient, model, grad, micro_batch_tokens(model, args))


def learning_rate(args: argparse.Namespace, step: int, steps: int) -> float:
    """A linear rise to --lr, then constant, or a fall that reaches zero after the end."""
    rising = round(args.warmup * steps)
    if step < rising:
        return args.lr * (step + 1) / rising
    left = (steps - step) / (steps - rising)
    if args.schedule == "linear":
        return args.lr * left
    if args.schedule == "cosine":
        return args.lr * (1 - math.cos(math.pi * left)) / 2
    return args.lr
