"""Measure how much fine-tuning has changed a model, and what general ability it has lost.

    python analysis/forgetting.py RUN --out DIR --ask "Say hello in Spanish."

Give it a finished run, any PEFT adapter (--adapter), or a whole fine-tuned model (--tuned). The
base model writes some texts, and both models predict each token of them. The KL divergence between
their predictions is 0 if nothing has changed, and grows as they differ. Both models also answer
easy questions and follow simple instructions, and forgetting.html shows their answers side by side.
docs/fine-tune.md explains the figures.
"""

import argparse
import gc
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from transformers import PreTrainedTokenizerBase

import causal_lm
import data_prep
import eval
from analysis.common import drift, forgetting_page, runs
from analysis.common.forgetting_page import Answer, Measured
from analysis.common.plain_learner import PlainLearner
from analysis.common.texts import read_texts, text_windows
from data_prep import Example, InputError, Task, bounded, say
from ilora_core.cli import table_lines
from ilora_core.data.examples import latest_system_prompt
from ilora_core.model import plain
from ilora_core.model.tokenizer import load_config
from ilora_core.run.base_model import model_digest
from ilora_core.run.config import Finished
from ilora_core.run.processes import default_dtype, device, rank, start_processes, world_size
from ilora_core.run.stream import tasks_to_score
from ilora_core.scoring import questions

_WINDOW = 256  # tokens of a --text that are read at a time


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    add, count = parser.add_argument, bounded(int, 1)
    about = "the folder of a finished run, which is measured as it was after its last task"
    add("run", nargs="?", type=Path, metavar="RUN", help=about)
    about = "the folder of a PEFT adapter to measure in place of RUN (default: none)"
    add("--adapter", type=Path, metavar="DIR", help=about)
    about = "a whole model, tuned from --model, to measure in place of RUN (default: none)"
    add("--tuned", metavar="MODEL", help=about)
    about = "prompts of your own for both models to answer"
    add("--ask", nargs="+", default=[], metavar="TEXT", help=about)
    about = "the system prompt that both models get (default: the one in the training data)"
    add("--system", metavar="TEXT", help=about)
    about = "text files on which to report both models' loss"
    add("--text", nargs="+", default=[], metavar="FILE", help=about)
    about = "exit with status 1 if the KL divergence is above this (default: no limit)"
    add("--max-kl", type=bounded(float, 0), help=about)
    about = "the tasks to score the models on (default: the run's)"
    add("--data", nargs="+", metavar="PATH", help=about)
    about = (
        "whether to ask through the model's chat template (default: as in the run, or else yes if "
        "the model has one)"
    )
    add("--chat-template", action=argparse.BooleanOptionalAction, help=about)
    about = (
        "also measure the base model with these fractions of the fine-tuning's change; give no "
        "number to skip that"
    )
    add("--scales", nargs="*", type=bounded(float, 0, 1), default=[0.25, 0.5, 0.75], help=about)
    about = "the number of texts that the base model writes, to measure the KL divergence on"
    add("--samples", type=count, default=48, help=about)
    about = "the most tokens in each of the base model's texts, or in each turn of a chat"
    add("--sample-tokens", type=count, default=64, help=about)
    about = "the most tokens in an answer to a question or an instruction"
    add("--answer-tokens", type=count, default=64, help=about)
    about = "the most tokens to read from each --text file"
    add("--text-tokens", type=bounded(int, 2), default=16384, help=about)
    add("--max-test", type=count, default=50, help="score at most this many examples of each task")
    about = "the random seed for the texts that the base model writes"
    add("--seed", type=bounded(int, 0), default=0, help=about)
    runs.add_flags(parser)
    return parser.parse_args(argv)


def _read_source(given: argparse.Namespace) -> tuple[argparse.Namespace, Finished | None]:
    """Return the flags to load the base model and the data with, and the run if there is one."""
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
    causal_lm.load_tokenizer(args)  # this also decides on the chat template, if that is still open
    return args, run


def _read_tasks(
    given: argparse.Namespace, args: argparse.Namespace, run: Finished | None
) -> list[Task]:
    if not run:
        tasks = data_prep.read_tasks(args) if given.data else []
    else:
        tasks = tasks_to_score(run.folder, vars(args))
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
    instructed = [questions.as_asked(text, chat) for text in questions.INSTRUCTIONS]
    return [
        task("your prompts", "edit", given.ask),
        task("questions", "edit" if chat else "exact", general),  # exact reads only one line
        task("instructions", "edit", instructed),
    ]


def _fresh_samples(
    model: causal_lm.Model,
    tokenizer: PreTrainedTokenizerBase,
    given: argparse.Namespace,
    args: argparse.Namespace,
) -> list[Example]:
    """Have the base model write new texts, and drop any that the run happened to train on."""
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
    """Measure the base model, and the tuned one at each scale. Also count the samples.

    The models are loaded one after the other, since switching an adapter off does not always give
    the base model back.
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
    logits = drift.answer_logits(learner, share, causal_lm.micro_batch_tokens(learner.model, args))
    targets = {i: x.cpu() for i, x in logits}
    probes = drift.Probes(tokenizer, tasks, prompts, windows, share, targets)
    measure = partial(drift.measure, learner, 0.0, probes, args, given.answer_tokens)
    models = [output.part("0", measure)]
    scales = sorted(set(given.scales) - {0, 1})
    is_whole = given.tuned or (folder and (folder / "config.json").is_file())
    base = plain.host_weights(learner.model) if is_whole and scales else {}
    del learner, measure  # frees the base model before the tuned one is loaded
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
        measure = partial(drift.measure, learner, scale, probes, tuned_args, given.answer_tokens)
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
    """Open --out. It is refused if it holds results of other models, files or flags.

    Only --max-kl may change, since it affects no result.
    """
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
        given.system = latest_system_prompt(tasks)
        given.system = run.results.get("system", given.system) if run else given.system
    output = _open_output(given, args, run, tasks, texts)
    if not output.results:
        folder = run.learners[-1] if run else None
        models, count = _measure_all(given, args, folder, tasks, texts, output)
        base, tuned, name = models[0], models[-1], str(folder or given.adapter or given.tuned)
        prompts = [*given.ask, *questions.QUESTIONS, *questions.INSTRUCTIONS]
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
