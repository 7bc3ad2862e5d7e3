"""The other sides of throughput.py: the same work in stock Transformers, PEFT and TRL calls."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, GenerationConfig

import causal_lm
import data_prep
import eval
from baselines import seq
from bert_forgetting import encoder
from causal_lm import Model
from data_prep import Example, answer_count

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


def _padded(rows: Iterable[Sequence[int]], value: int, side: str = "right") -> torch.Tensor:
    tensors = [torch.tensor(row) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, True, value, side).to(causal_lm.device())


def _inputs(rows: Sequence[Sequence[int]], side: str = "right") -> dict[str, torch.Tensor]:
    mask = _padded([[1] * len(row) for row in rows], 0, side)
    return {"input_ids": _padded(rows, 0, side), "attention_mask": mask}


def _labels(example: Example) -> list[int]:
    return [-100] * len(example.prompt_ids) + list(example.answer_ids)


def stock_step(model: Model, rows: int) -> Step:
    def losses(examples: list[Example]) -> Iterable[torch.Tensor]:
        for batch in _chunks(examples, rows):
            inputs, labels = _inputs([e.ids for e in batch]), _padded(map(_labels, batch), -100)
            mean = model(**inputs, labels=labels, use_cache=False).loss
            yield mean * answer_count(batch) / answer_count(examples)

    return training_step(_trainable(model), losses)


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
        count = torch.tensor(answer_count(examples), device=causal_lm.device())
        for batch in _chunks(sorted(examples, key=lambda example: len(example.ids)), rows):
            features = [{"input_ids": list(e.ids), "labels": _labels(e)} for e in batch]
            yield trainer.training_step(trainer.model, trainer.data_collator(features), count)

    return training_step(_trainable(trainer.model), losses)


def stock_masked_step(name: str) -> Step:
    model = AutoModelForMaskedLM.from_pretrained(name, dtype=torch.float32).to(causal_lm.device())

    def losses(examples: list[encoder.Tokens]) -> Iterable[torch.Tensor]:
        inputs = _inputs([example.ids for example in examples])
        labels = torch.full_like(inputs["input_ids"], -100)
        for row, example in zip(labels, examples, strict=True):
            row[list(example.positions)] = labels.new_tensor(example.targets)
        yield model(**inputs, labels=labels).loss

    return training_step(_trainable(model), losses)


def stock_texts(model: Model, tokenizer: Any, batch: Sequence[Example], limit: int) -> list[str]:
    inputs, end = _inputs([e.prompt_ids for e in batch], "left"), tokenizer.eos_token_id
    greedy = GenerationConfig(
        max_new_tokens=limit, do_sample=False, eos_token_id=end, pad_token_id=end
    )
    output = model.generate(**inputs, generation_config=greedy)
    return tokenizer.batch_decode(
        output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
    )


def stock_run(rows: int, argv: list[str]) -> None:
    """What baselines/seq.py does with these flags, but for checkpoints, logs and the picture."""
    args = seq.parse_flags(argv)
    tokenizer = causal_lm.load_tokenizer(args)
    tasks = data_prep.tokenize(data_prep.read_tasks(args), tokenizer, args)
    base = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=args.dtype, device_map=causal_lm.device()
    )
    torch.manual_seed(args.seed)
    lora = LoraConfig(r=args.lora_rank, lora_alpha=args.lora_alpha, **causal_lm.lora_targets(base))
    if args.init_adapter:
        model: Model = PeftModel.from_pretrained(base, args.init_adapter, is_trainable=True).eval()
    else:
        model = get_peft_model(base, lora).eval()

    def score(task: data_prep.Task) -> float:
        batches, limit = _chunks(task.test, args.batch_size), args.max_answer_tokens
        texts = [text for batch in batches for text in stock_texts(model, tokenizer, batch, limit)]
        pairs = zip(task.test, texts, strict=True)
        return fmean(eval.score(task.metric, example, text.strip()) for example, text in pairs)

    scores = [list(map(score, tasks))]
    for t, task in enumerate(tasks):
        step = stock_step(model, rows)
        steps = data_prep.step_count(task.train, args.batch_size, args.epochs)
        for n in range(steps):
            batch = data_prep.batch_at(task.train, n, args.batch_size, (args.seed, t))
            step(batch, causal_lm.learning_rate(args, n, steps))
        model.save_pretrained(f"{args.out}/{t}", save_embedding_layers=False)
        scores.append(list(map(score, tasks)))
    eval.write_json(Path(args.out, "results.json"), {"zero_shot": scores[0], "R": scores[1:]})
