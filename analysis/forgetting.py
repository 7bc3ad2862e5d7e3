"""How much has tuning changed a model? For a run, any PEFT adapter, or a whole tuned model.

The base model writes fresh samples. On them come the KL from the base to the tuned model, and how
often both rank the same token first. Both answer easy general questions and follow instructions,
under the run's system prompt, and a page shows their answers side by side.
A picture shows the task's score against the KL, as the change is scaled from 0 to 1.

    python analysis/forgetting.py RUN --out DIR --ask "Say hello in Spanish."
    python analysis/forgetting.py --model BASE --adapter DIR --out DIR --max-kl 0.1
    python analysis/forgetting.py --model BASE --tuned MODEL --out DIR --text notes.txt

docs/one-data-set.md explains the figures.
"""

import argparse
import gc
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedTokenizerBase

import causal_lm
import data_prep
import eval
from analysis.common import forgetting_page, runs
from analysis.common.forgetting_page import Answer, Measured
from analysis.common.plain_learner import PlainLearner
from analysis.common.texts import read_texts, text_windows
from data_prep import Example, InputError, Task, bounded, say
from ilora_core.cli import table_lines
from ilora_core.model import plain
from ilora_core.model.tokenizer import load_config
from ilora_core.run.base_model import model_digest
from ilora_core.run.finished import Finished
from ilora_core.run.gradients import group_by_length
from ilora_core.run.processes import default_dtype, device, rank, start_processes, world_size
from ilora_core.scoring import instructions, questions

_WINDOW = 256  # tokens of a --text that are read at a time


@dataclass
class _Probes:
    """What every model is measured on."""

    tokenizer: PreTrainedTokenizerBase
    tasks: list[Task]
    prompts: list[Task]  # those of --ask, the built-in questions, and the built-in instructions
    texts: dict[str, list[Example]]
    samples: list[Example]  # this process's share
    targets: dict[int, Tensor]  # the base model's logits on each, so that it can leave the device


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    runs.add_flags(parser)
    add, count = parser.add_argument, bounded(int, 1)
    add("run", nargs="?", type=Path, metavar="RUN", help="a finished run, for its last learner")
    add("--adapter", type=Path, metavar="DIR", help="or a PEFT adapter of --model")
    add("--tuned", metavar="MODEL", help="or a whole model that was tuned from --model")
    add("--ask", nargs="+", default=[], metavar="TEXT", help="more prompts for both to answer")
    add("--system", metavar="TEXT", help="the system prompt to ask under (default: the run's)")
    add("--text", nargs="+", default=[], metavar="FILE", help="report the loss on each")
    add("--max-kl", type=bounded(float, 0), help="exit with status 1 if the KL is above it")
    add("--data", nargs="+", metavar="PATH", help="tasks to score (default: the run's)")
    add(
        "--chat-template",
        action=argparse.BooleanOptionalAction,
        help="(default: as in the run, or else if the model has one)",
    )
    add("--scales", nargs="*", type=bounded(float, 0, 1), default=[0.25, 0.5, 0.75], help="to try")
    add("--samples", type=count, default=48, help="texts that the base model writes")
    add("--sample-tokens", type=count, default=64, help="the most in a text, or in a chat's turn")
    add("--answer-tokens", type=count, default=64, help="the most in an answer to a question")
    add("--text-tokens", type=bounded(int, 2), default=16384, help="the most read of each --text")
    add("--max-test", type=count, default=50, help="scored examples per task")
    add("--seed", type=bounded(int, 0), default=0, help="picks the samples")
    return parser.parse_args(argv)


def _read_source(given: argparse.Namespace) -> tuple[argparse.Namespace, Finished | None]:
    """The flags to load the base model and the data with, and the run if there is one."""
    if [given.run, given.adapter, given.tuned].count(None) != 2:
        raise InputError("name one tuned model: RUN, --adapter DIR or --model BASE --tuned MODEL")
    if given.run and (given.run / "adapter_config.json").is_file():
        raise InputError(f"{given.run} is an adapter and not a run; write --adapter before it")
    run = None
    if given.run:
        [run] = runs.read_runs([given.run])
        if not run.learners:
            raise InputError(f"{given.run} trained nothing; give a run that did")
        runs.require_learners(run.learners[-1:])
        args = runs.flags_of(run, given, full_text=False)
    else:
        settings = plain.adapter_settings(given.adapter) if given.adapter else {}
        args = argparse.Namespace(**runs.default_flags())
        args.model = given.model or settings.get("base_model_name_or_path")
        args.revision = None if given.model else settings.get("revision")
        if not args.model:
            raise InputError(f"pass --model with the base of {given.adapter or given.tuned}")
        args.data, args.micro_batch_tokens = given.data, given.micro_batch_tokens
        args.device, args.max_answer_tokens = given.device, None if given.data else 1
        args.dtype = given.dtype or default_dtype(device(given.device))
    if given.chat_template is not None:
        args.chat_template = given.chat_template
    causal_lm.load_tokenizer(args)  # which chooses the chat template, if nothing else has
    return args, run


def _read_tasks(
    given: argparse.Namespace, args: argparse.Namespace, run: Finished | None
) -> list[Task]:
    if not run:
        tasks = data_prep.read_tasks(args) if given.data else []
    elif args.data and not given.data and not all(Path(path).exists() for path in args.data):
        say("No task is scored, since the run's data is gone; --data gives its present place")
        tasks = []
    else:
        tasks = eval.unseen_tasks(run.folder, args)
    return [
        replace(task, test=task.test[: given.max_test]) for task in tasks if task.metric != "loss"
    ]


def _prompts(
    tokenizer: PreTrainedTokenizerBase, given: argparse.Namespace, chat: bool, limit: int
) -> list[Task]:
    def task(name: str, metric: str, texts: Sequence[str]) -> Task:
        prompts = causal_lm.prompt_examples(tokenizer, texts, chat, limit, given.system)
        return Task(name, metric, [], prompts, {})

    general = [questions.as_asked(text, chat) for text in questions.QUESTIONS]
    instructed = [questions.as_asked(text, chat) for text in instructions.INSTRUCTIONS]
    return [
        task("your prompts", "edit", given.ask),
        task("questions", "edit" if chat else "exact", general),  # exact stops at the line's end
        task("instructions", "edit", instructed),
    ]


@torch.no_grad()
def _logits(
    learner: causal_lm.Learner, examples: Sequence[Example], max_tokens: int
) -> Iterator[tuple[int, Tensor]]:
    """Each example's index, and the logits that predict its answer."""
    if isinstance(learner, PlainLearner):
        yield from enumerate(plain.plain_logits(learner.model, example) for example in examples)
        return
    for indices, group, soft in learner.groups(examples, max_tokens):
        for rows in group_by_length([len(example.ids) for example in group], max_tokens):
            logits = causal_lm.answer_logits(learner.model, [group[i] for i in rows], soft)
            parts = logits.split([len(group[i].answer_ids) for i in rows])
            yield from zip([indices[i] for i in rows], parts, strict=True)


def _per_token(total: float, examples: Sequence[Example]) -> float:
    """A sum over each process's examples, as a mean over the answer tokens of all."""
    totals, counts = zip(*eval.gather([total, data_prep.answer_count(examples)]), strict=True)
    if not math.isfinite(sum(totals)):
        raise InputError("the model's logits are not finite; try --dtype float32")
    return sum(totals) / sum(counts)


def _drift(learner: causal_lm.Learner, probes: _Probes, max_tokens: int) -> tuple[float, float]:
    """KL(base ‖ learner) and the agreement of their top tokens, on the base's samples."""
    kl, agreeing = 0.0, 0.0
    for i, logits in _logits(learner, probes.samples, max_tokens):
        base, tuned = probes.targets[i].to(logits.device).float(), logits.float()
        width = min(base.shape[1], tuned.shape[1])  # tuning may have resized the vocabulary
        log_p, log_q = base[:, :width].log_softmax(-1), tuned.log_softmax(-1)[:, :width]
        kl += F.kl_div(log_q, log_p, reduction="sum", log_target=True).item()
        agreeing += (base.argmax(-1) == tuned.argmax(-1)).sum().item()
    return max(_per_token(kl, probes.samples), 0.0), _per_token(agreeing, probes.samples)


def _text_loss(learner: causal_lm.Learner, windows: Sequence[Example], max_tokens: int) -> float:
    share, total = windows[rank() :: world_size()], 0.0
    for i, logits in _logits(learner, share, max_tokens):
        tokens = torch.tensor(share[i].answer_ids).to(logits.device)
        total += F.cross_entropy(logits.float(), tokens, reduction="sum").item()
    return _per_token(total, share)


def _measure(
    learner: causal_lm.Learner,
    scale: float,
    probes: _Probes,
    args: argparse.Namespace,
    answer_tokens: int,
) -> Measured:
    say(f"Measuring at scale {scale:g}")
    max_tokens = causal_lm.micro_batch_tokens(learner.model, args)
    kl, agreement = _drift(learner, probes, max_tokens) if scale else (0.0, 1.0)
    limited = argparse.Namespace(**vars(args) | {"max_answer_tokens": answer_tokens})
    predict = learner.predictor(probes.tokenizer, limited)

    def answers_to(task: Task) -> list[str]:
        return [row["prediction"] for row in eval.predict_task(task, predict)]

    is_an_end = scale in (0, 1)  # the scales between them get the quick measures alone
    asked, general, instructed = probes.prompts
    answers = answers_to(general)
    right = map(questions.is_right, questions.QUESTIONS, answers)
    if is_an_end:
        answers = [*answers_to(asked), *answers, *answers_to(instructed)]
    texts = probes.texts if is_an_end else {}
    measured: Measured = {
        "scale": scale,
        "kl": kl,
        "agreement": agreement,
        "questions": 100 * fmean(right),
        "text_loss": {name: _text_loss(learner, text, max_tokens) for name, text in texts.items()},
        "answers": answers,
    }
    if probes.tasks:
        predict = learner.predictor(probes.tokenizer, args)
        measured["task_score"] = fmean(eval.task_score(task, predict) for task in probes.tasks)
    return measured


def _fresh_samples(
    model: causal_lm.Model,
    tokenizer: PreTrainedTokenizerBase,
    given: argparse.Namespace,
    args: argparse.Namespace,
) -> list[Example]:
    """Samples from a seed that training never uses, less any that it met by chance."""
    samples = causal_lm.own_samples(
        model,
        tokenizer,
        given.samples,
        (given.seed, "forgetting"),
        limit=given.sample_tokens,
        max_tokens=causal_lm.micro_batch_tokens(model, args),
        chat_template=args.chat_template,
        system=given.system,
    )
    paths = [str(path) for path in given.run.glob("samples/*.jsonl")] if given.run else []
    files = [causal_lm.saved_samples(Path(path)) for path in eval.gather(paths)[0]]
    seen = {example.ids for file in files for example in file}
    if not (samples := [example for example in samples if example.ids not in seen]):
        raise InputError("training saw all of these samples; raise --sample-tokens")
    return samples


def _tuned_flags(given: argparse.Namespace, args: argparse.Namespace) -> argparse.Namespace:
    if given.tuned:
        return argparse.Namespace(**vars(args) | {"model": given.tuned, "revision": None})
    if given.adapter and plain.is_lora(given.adapter):
        return argparse.Namespace(**vars(args) | {"init_adapter": str(given.adapter)})
    return argparse.Namespace(**vars(args))


def _measure_all(
    given: argparse.Namespace,
    args: argparse.Namespace,
    folder: Path | None,
    tasks: Sequence[Task],
    texts: dict[str, str],
    output: runs.Output,
) -> tuple[list[Measured], int]:
    """The base model and then the tuned one at each scale, with the number of samples.

    One model is loaded at a time. Switching an adapter off would not always give the base back.
    """
    start, args = args.init_adapter, argparse.Namespace(**vars(args) | {"init_adapter": None})
    tokenizer = causal_lm.load_tokenizer(args)
    untokenized, tasks = tasks, data_prep.tokenize(tasks, tokenizer, args)
    tuned_args = _tuned_flags(given, argparse.Namespace(**vars(args) | {"init_adapter": start}))
    tuned_tokenizer = causal_lm.load_tokenizer(tuned_args, folder)
    if not tokenizer.get_vocab().items() <= tuned_tokenizer.get_vocab().items():
        raise InputError(f"{args.model} has another vocabulary; pass the base model as --model")
    room = (
        getattr(load_config(args.model, args.revision), "max_position_embeddings", None) or 2**20
    ) // 2
    if given.answer_tokens > room:
        raise InputError(f"{args.model} has few positions; pass --answer-tokens {room} or less")
    prompts = _prompts(tokenizer, given, args.chat_template, room)
    windows = {
        name: text_windows(tokenizer, name, text, given.text_tokens, min(_WINDOW, room))
        for name, text in texts.items()
    }

    learner = causal_lm.load_saved_learner(args, tasks, None)
    samples = _fresh_samples(learner.model, tokenizer, given, args)
    share = samples[rank() :: world_size()]
    logits = _logits(learner, share, causal_lm.micro_batch_tokens(learner.model, args))
    probes = _Probes(tokenizer, tasks, prompts, windows, share, {i: x.cpu() for i, x in logits})
    models = [output.part("0", partial(_measure, learner, 0.0, probes, args, given.answer_tokens))]
    scales = sorted(set(given.scales) - {0, 1})
    is_whole = given.tuned or (folder and (folder / "config.json").is_file())
    base = plain.host_weights(learner.model) if is_whole and scales else {}
    del learner
    gc.collect()

    if given.adapter and not plain.is_lora(given.adapter):
        model = plain.load_plain(
            args.model, args.revision, args.dtype, device(args.device), given.adapter
        )
        learner = PlainLearner(model)
    else:
        learner = causal_lm.load_saved_learner(tuned_args, tasks, folder)
    if len(tuned_tokenizer) != len(tokenizer):
        probes.tasks = data_prep.tokenize(untokenized, tuned_tokenizer, tuned_args)
    probes.tokenizer = tuned_tokenizer
    is_scalable = plain.is_plain_lora(learner.model) and learner.prompt is None and not learner.pool
    if scales and not (is_scalable or plain.has_same_shapes(learner.model, base)):
        say("This form of tuning cannot be scaled, so the picture has its two ends alone")
        scales = []
    for scale in [*scales, 1.0]:
        measure = partial(_measure, learner, scale, probes, tuned_args, given.answer_tokens)
        with plain.scaled(learner.model, scale, base):
            models.append(output.part(str(scale), measure))
    return models, len(samples)


def _open_output(
    given: argparse.Namespace,
    args: argparse.Namespace,
    run: Finished | None,
    tasks: Sequence[Task],
    texts: dict[str, str],
) -> runs.Output:
    """The folder is held to the content of models and files. --max-kl may change."""
    free = ("run", "adapter", "tuned", "max_kl")
    flags = argparse.Namespace(**{k: v for k, v in vars(given).items() if k not in free})
    models = [args.model, given.adapter or given.tuned or ""] if not run else [args.model]
    content = [[model_digest(str(m)) for m in models], [t.digests for t in tasks], texts]
    return runs.Output("forgetting", flags, [run] if run else [], content)


def main(argv: Sequence[str] | None = None) -> None:
    given = parse_flags(argv)
    start_processes()
    if not all(text.strip() for text in given.ask):
        raise InputError("--ask has an empty prompt; give each one in quotes")
    args, run = _read_source(given)
    tasks, texts = _read_tasks(given, args, run), read_texts(given.text)
    if given.system is None:
        given.system = data_prep.system_prompt(tasks[-1].train) if tasks else ""
        given.system = run.results.get("system", given.system) if run else given.system
    output = _open_output(given, args, run, tasks, texts)
    if not output.results:
        folder = run.learners[-1] if run else None
        models, count = _measure_all(given, args, folder, tasks, texts, output)
        base, tuned, name = models[0], models[-1], str(folder or given.adapter or given.tuned)
        prompts = [*given.ask, *questions.QUESTIONS, *instructions.INSTRUCTIONS]
        answers = [
            Answer(prompt=prompt, base=before, tuned=after)
            for prompt, before, after in zip(
                prompts, base["answers"], tuned["answers"], strict=True
            )
        ]
        results = {
            "base": args.model,
            "tuned": name,
            "kl": tuned["kl"],
            "agreement": tuned["agreement"],
            "samples": count,
            "system": given.system,
            "answers": answers,
            "scales": models,
        }
        page = forgetting_page.page(results)
        output.finish(results, forgetting_page.draw(models), html=page)
    results = output.results
    shown = forgetting_page.answer_lines(results["answers"][: len(given.ask) + 3])
    table = table_lines(forgetting_page.score_rows(results["scales"]))
    output.report(*table, "", *forgetting_page.meaning(results), *shown)
    if given.max_kl is not None and results["kl"] > given.max_kl and rank() == 0:
        sys.exit(f"The KL, {results['kl']:.3g}, is above --max-kl {given.max_kl:g}")


if __name__ == "__main__":
    eval.launch(main, runs.RESUMES)
