"""The other sides of throughput.py: the same work in Transformers, PEFT, TRL and Liger calls."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForMaskedLM, GenerationConfig
from transformers.models.llama import modeling_llama

import causal_lm
import data_prep
from baselines import seq
from bert_forgetting.common import encoder
from causal_lm import Model
from data_prep import Example, answer_count
from ilora_core.model.loading import read_weights
from ilora_core.model.weights import end_tokens
from ilora_core.run.processes import device
from ilora_core.run.storage import write_json
from ilora_core.scoring.metrics import score

Step = Callable[..., float]


def training_step(
    weights: list[Any], losses: Callable[[Any], Iterable[torch.Tensor]], clear: Any = None
) -> Step:
    """A whole step, which returns its loss. A rate of 0 costs the same, and keeps sides equal."""
    optimizer = torch.optim.AdamW(weights, weight_decay=0, fused=True)

    def step(examples: Any, lr: float = 0) -> float:
        (clear or optimizer.zero_grad)()
        total = 0.0
        for loss in losses(examples):
            if loss.requires_grad:  # a trainer's step has gone backwards itself
                loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        return total

    return step


def _trainable(model: Model) -> list[Any]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _chunks(items: Sequence[Any], size: int) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _padded(
    rows: Iterable[Sequence[int]], device: torch.device, value: int = 0, side: str = "right"
) -> torch.Tensor:
    tensors = [torch.tensor(row) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, True, value, side).to(device)


def _inputs(
    rows: Sequence[Sequence[int]], device: torch.device, side: str = "right"
) -> dict[str, torch.Tensor]:
    mask = _padded([[1] * len(row) for row in rows], device, 0, side)
    return {"input_ids": _padded(rows, device, 0, side), "attention_mask": mask}


def _labels(example: Example) -> list[int]:
    trained = set(example.trained)
    return [token if i in trained else -100 for i, token in enumerate(example.ids)]


def _labelled(model: Model, batch: Sequence[Example]) -> dict[str, torch.Tensor]:
    if model.config.is_encoder_decoder:
        rows, labels = [e.prompt_ids for e in batch], [list(e.answer_ids) for e in batch]
    else:
        rows, labels = [e.ids for e in batch], list(map(_labels, batch))
    return _inputs(rows, model.device) | {"labels": _padded(labels, model.device, -100)}


def stock_step(model: Model, rows: int) -> Step:
    def losses(examples: list[Example]) -> Iterable[torch.Tensor]:
        for batch in _chunks(examples, rows):
            mean = model(**_labelled(model, batch), use_cache=False).loss
            yield mean * answer_count(batch) / answer_count(examples)

    return training_step(_trainable(model), losses)


def liger_step(model: PeftModel, rows: int, unpadded_tokens: int | None = None) -> Step:
    """Liger's kernels on a Llama: on `rows` padded examples, or on that many tokens in one row."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    base: Any = model.get_base_model()
    with mock.patch.dict(vars(modeling_llama)):  # Liger patches the module, which all sides share
        apply_liger_kernel_to_llama(model=base)
        patched = dict(vars(modeling_llama))
    if unpadded_tokens:
        transformers.AttentionInterface.register("varlen", _varlen_attention)
        base.config._attn_implementation = "varlen"

    def losses(examples: list[Example]) -> Iterable[torch.Tensor]:
        batches = _filled(examples, unpadded_tokens) if unpadded_tokens else _chunks(examples, rows)
        for batch in batches:
            inputs = (_flattened if unpadded_tokens else _labelled)(model, batch)
            with mock.patch.dict(vars(modeling_llama), patched):
                mean = model(**inputs, use_cache=False, skip_logits=True).loss
            yield mean * answer_count(batch) / answer_count(examples)

    return training_step(_trainable(model), losses)


def _filled(examples: Sequence[Example], max_tokens: int) -> list[list[Example]]:
    batches: list[list[Example]] = [[]]
    for example in examples:
        if batches[-1] and data_prep.token_count([*batches[-1], example]) > max_tokens:
            batches.append([])
        batches[-1].append(example)
    return batches


def _flattened(model: Model, batch: Sequence[Example]) -> dict[str, Any]:
    lengths = [len(example.ids) for example in batch]
    return {
        "input_ids": _padded([[token for example in batch for token in example.ids]], model.device),
        "labels": _padded(
            [[label for example in batch for label in _labels(example)]], model.device
        ),
        "position_ids": _padded([[i for length in lengths for i in range(length)]], model.device),
        "starts": _padded([[0, *accumulate(lengths)]], model.device)[0].int(),
        "longest": max(lengths),
    }


def _varlen_attention(_: object, *tensors: Any, **options: Any) -> tuple[Any, None]:
    """FlashAttention over sequences in one row, as torch ships it."""
    from torch.nn.attention.varlen import varlen_attn

    q, k, v = (x[0].transpose(0, 1) for x in tensors[:3])
    if k.shape[1] < q.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    starts, longest = options["starts"], options["longest"]
    mixed: Any = varlen_attn(q, k, v, starts, starts, longest, longest, window_size=(-1, 0))
    return mixed[None], None


def trl_step(model: Model, tokenizer: Any, rows: int, padding_free: bool) -> Step:
    """SFTTrainer's own collator and step, on examples sorted by length, with no checkpointing."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    with tempfile.TemporaryDirectory() as scratch:
        config = SFTConfig(
            scratch,
            max_length=None,
            padding_free=padding_free,
            gradient_checkpointing=False,
            bf16=False,
            use_cpu=not torch.cuda.is_available(),
            report_to="none",
        )
        nothing = Dataset.from_list([{"input_ids": [1, 2], "labels": [1, 2]}])
        trainer = SFTTrainer(model, config, train_dataset=nothing, processing_class=tokenizer)
    trainer.current_gradient_accumulation_steps = 1

    def losses(examples: list[Example]) -> Iterable[torch.Tensor]:
        count = torch.tensor(answer_count(examples), device=model.device)
        for batch in _chunks(sorted(examples, key=lambda example: len(example.ids)), rows):
            features = [{"input_ids": list(e.ids), "labels": _labels(e)} for e in batch]
            yield trainer.training_step(trainer.model, trainer.data_collator(features), count)

    return training_step(_trainable(model), losses)


def stock_masked_step(name: str) -> Step:
    model = AutoModelForMaskedLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)
    model.to(device())

    def losses(examples: list[encoder.Tokens]) -> Iterable[torch.Tensor]:
        inputs = _inputs([example.ids for example in examples], model.device)
        labels = torch.full_like(inputs["input_ids"], -100)
        for row, example in zip(labels, examples, strict=True):
            row[list(example.positions)] = labels.new_tensor(example.targets)
        yield model(**inputs, labels=labels).loss

    return training_step(_trainable(model), losses)


def stock_texts(model: Model, tokenizer: Any, batch: Sequence[Example], limit: int) -> list[str]:
    has_encoder, ends = model.config.is_encoder_decoder, end_tokens(model, tokenizer.eos_token_id)
    inputs = _inputs(
        [e.prompt_ids for e in batch], model.device, "right" if has_encoder else "left"
    )
    greedy = GenerationConfig(
        max_new_tokens=limit, do_sample=False, eos_token_id=ends, pad_token_id=ends[0]
    )
    output = model.generate(**inputs, generation_config=greedy)  # type: ignore[operator]
    start = 1 if has_encoder else inputs["input_ids"].shape[1]
    answers = [[token for token in row if token not in ends] for row in output[:, start:].tolist()]
    return tokenizer.batch_decode(answers, skip_special_tokens=True)


def stock_run(rows: int, argv: list[str]) -> None:
    """What baselines/seq.py does with these flags, but for checkpoints, logs and the picture."""
    args = seq.parse_flags(argv)
    tokenizer = causal_lm.load_tokenizer(args)
    tasks = data_prep.tokenize(data_prep.read_tasks(args), tokenizer, args)
    base = read_weights(args.model, args.revision, args.dtype, device_map=device())
    if args.lr is None:
        args.lr = causal_lm.lora_rate(base, args.lora_targets)
    torch.manual_seed(args.seed)
    lora = LoraConfig(
        r=args.lora_rank,
        lora_alpha=args.lora_alpha,
        **causal_lm.lora_targets(base, args.lora_targets),
    )
    if args.init_adapter:
        model: Model = PeftModel.from_pretrained(base, args.init_adapter, is_trainable=True).eval()
    else:
        model = get_peft_model(base, lora).eval()

    def task_score(task: data_prep.Task) -> float:
        batches, limit = _chunks(task.test, args.batch_size), args.max_answer_tokens
        texts = [text for batch in batches for text in stock_texts(model, tokenizer, batch, limit)]
        pairs = zip(task.test, texts, strict=True)
        return fmean(
            score(task.metric, t.strip(), e.answers, e.source or e.prompt) for e, t in pairs
        )

    scores = [list(map(task_score, tasks))]
    for t, task in enumerate(tasks):
        step = stock_step(model, rows)
        steps = data_prep.step_count(task.train, args.batch_size, task.epochs)
        for n in range(steps):
            batch = data_prep.batch_at(task.train, n, args.batch_size, (args.seed, t))
            step(batch, causal_lm.learning_rate(args, n, steps))
        model.save_pretrained(f"{args.out}/{t}", save_embedding_layers=False)
        scores.append(list(map(task_score, tasks)))
    write_json(Path(args.out, "results.json"), {"zero_shot": scores[0], "R": scores[1:]})
