"""What throughput.py runs: real tasks on a real model, or the paper's lengths on random weights."""

import argparse
import copy
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer, models
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedTokenizerFast,
)

import causal_lm
import data_prep
from data_prep import Example, InputError, Task
from ilora_core.data.tasks import task_name
from ilora_core.data.template import cut_middle
from ilora_core.model.loading import frozen_and_fast, read_weights
from ilora_core.run.processes import device
from ilora_core.scoring.answers import KNOWN_METRICS

# fmt: off
SHAPES: dict[str, dict[str, Any]] = {
    "llama-2-7b": {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 11008,
                   "num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 32000},
    # A 32nd as wide and as deep as ever: each token takes a 32nd of the memory, even on a laptop.
    "llama-2-7b-narrow": {"model_type": "llama", "hidden_size": 128, "intermediate_size": 344,
                          "num_hidden_layers": 32, "num_attention_heads": 1, "vocab_size": 1000},
    "smollm2-135m": {"model_type": "llama", "hidden_size": 576, "intermediate_size": 1536,
                     "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3,
                     "vocab_size": 49152, "tie_word_embeddings": True},
    # Five of each six layers have a sliding window.
    "gemma-3-270m": {"model_type": "gemma3_text", "hidden_size": 640, "intermediate_size": 2048,
                     "num_hidden_layers": 18, "num_attention_heads": 4, "num_key_value_heads": 1,
                     "head_dim": 256, "sliding_window": 512, "vocab_size": 262144},
    # A hybrid: three of each four layers are recurrent, so it takes the padded path.
    "qwen3.5-0.8b": {"model_type": "qwen3_5_text", "hidden_size": 1024, "intermediate_size": 3584,
                     "num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2,
                     "head_dim": 256, "linear_num_value_heads": 16, "vocab_size": 248320,
                     "tie_word_embeddings": True},
}
# Tokens of the shared instruction, then of prompts and answers at the middle of each eighth of a
# task's training examples. Counted with SmolLM2's tokenizer, and cut as by --preset paper.
LENGTHS = {
    "C-STANCE": (65, [176, 194, 216, 246, 280, 325, 360, 413], [2] * 8),
    "FOMC": (39, [57, 64, 70, 74, 78, 84, 92, 105], [2] * 8),
    "MeetingBank": (15, [217, 347, 481, 621, 869, 1024, 1024, 1024],
                    [33, 44, 55, 63, 77, 119, 158, 225]),
    "ScienceQA": (17, [49, 55, 61, 68, 76, 86, 99, 142], [97, 119, 142, 160, 197, 224, 305, 434]),
    "NumGLUE-cm": (11, [36, 40, 43, 46, 49, 52, 59, 71], [3, 3, 4, 4, 4, 4, 5, 6]),
    "20Minuten": (17, [338, 531, 652, 796, 912, 1024, 1024, 1024],
                  [63, 75, 85, 92, 102, 114, 131, 156]),
    "MedMCQA": (22, [62, 66, 70, 73, 77, 82, 93, 114], [2] * 8),
    "JEC-QA": (53, [164, 208, 249, 286, 321, 362, 416, 504], [2] * 8),
}
# Rows such as a bank's questions with their labels: 17 tokens on average, and no instruction.
SHORT_ROWS = {"short-rows": (0, [8, 10, 11, 12, 14, 15, 17, 21], [2, 3, 3, 3, 4, 4, 4, 5])}
# fmt: on


def load(args: argparse.Namespace) -> tuple[list[Task], causal_lm.Model, Any]:
    """The tasks, our model with its LoRA, and the tokenizer."""
    torch.manual_seed(args.seed)
    tokenizer: Any
    if args.random_weights:
        size = SHAPES[args.random_weights]["vocab_size"]
        tasks = [_random_task(name, size, args) for name in args.tasks or LENGTHS]
        words = models.WordLevel({str(token): token for token in range(size)})
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), eos_token="0")
        model = frozen_and_fast(stock_model(args), causal_lm.model_setup(args))
    else:
        tasks, tokenizer = _read_tasks(args), causal_lm.load_tokenizer(args)
        tasks = data_prep.tokenize(tasks, tokenizer, args)
        model = causal_lm.load_base_model(args, tasks)
    args.micro_batch_tokens = causal_lm.micro_batch_tokens(model, args)
    if not args.lora_rank:
        raise InputError("the benchmark times LoRA; leave out --lora-rank 0")
    targets = causal_lm.lora_targets(model, args.lora_targets)
    lora = LoraConfig(r=args.lora_rank, lora_alpha=args.lora_alpha, **targets)
    return tasks, causal_lm.make_trainable(model, lora), tokenizer


def stock_twin(args: argparse.Namespace, ours: causal_lm.Model) -> PeftModel:
    """A model of stock Transformers and PEFT, with our model's weights."""
    lora = cast(LoraConfig, copy.deepcopy(ours.peft_config["default"]))
    twin = get_peft_model(stock_model(args), lora)
    for theirs, own in zip(twin.parameters(), ours.parameters(), strict=True):
        theirs.data = own.data.clone() if own.requires_grad else own.data  # so that all sides fit
    return cast(PeftModel, twin.eval())


def stock_model(args: argparse.Namespace) -> causal_lm.Model:
    if not args.random_weights:
        return read_weights(args.model, args.revision, args.dtype, device_map=device())
    with device():
        config = AutoConfig.for_model(max_position_embeddings=4096, **SHAPES[args.random_weights])
        return AutoModelForCausalLM.from_config(config, dtype=args.dtype)


def _read_tasks(args: argparse.Namespace) -> list[Task]:
    """Each named task from the first folder that has it, or every task of every folder."""

    def read(data: str | None, names: Sequence[str] | None) -> list[Task]:
        flags = vars(args) | {"data": data and [data], "tasks": names}
        return data_prep.read_tasks(argparse.Namespace(**flags))

    if not args.data or not args.tasks:
        return [task for data in args.data or [None] for task in read(data, args.tasks)]
    tasks = []
    for spec in args.tasks:
        homes = (data for data in args.data if Path(data, task_name(spec)).is_dir())
        tasks += read(next(homes, args.data[0]), [spec])
    return tasks


def _random_task(name: str, vocabulary: int, args: argparse.Namespace) -> Task:
    lengths = LENGTHS | SHORT_ROWS
    if name not in lengths:
        raise InputError(f"--tasks: --random-weights has the lengths of {', '.join(lengths)}")
    (shared, prompts, answers), rng = lengths[name], random.Random(name)

    def tokens(count: int) -> list[int]:
        return rng.choices(range(1, vocabulary), k=count)

    instruction, examples = tokens(shared), []
    for prompt in prompts:
        for answer in answers:
            ids = cut_middle(instruction + tokens(prompt - shared), args.max_prompt_tokens)
            answer_ids = tuple(tokens(min(answer, args.max_answer_tokens + 1)))
            examples.append(Example("", "", task=name, prompt_ids=ids, answer_ids=answer_ids))
    return Task(name, KNOWN_METRICS.get(name, "exact"), examples, examples, {})
