"""Opening what earlier releases stored. No other file knows of them.

    release  format  `reader`  what differs from today
    0.1.0    1       1         as below, and it passed over more fields of a row, such as `system`
    0.2.0    1       2         as below, and its hold-out rule and its LoRA layers on some models
    0.3.0    2       3         a run stored no rows, and er.py could train on the model's samples

`upgrade` gives a stored config.json every setting that came later, with the value that the run
really had. So a new flag, or a changed default, needs one line in the tables below.
`tasks_from_files` gives a run its rows, and `upgrade_checkpoint` lays its weights out as today's.
"""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from ilora_core.cli import Flags, InputError, say
from ilora_core.data.examples import Example, Task, demo_stream, draw_fraction
from ilora_core.data.layouts import Fields, UnusedField
from ilora_core.data.overlap import giving_away, trained_in, untrained, without, without_scored
from ilora_core.data.splits import Splits, read_splits, task_sources
from ilora_core.data.tables import file_format, read_text
from ilora_core.data.tasks import (
    document_task,
    fields_of,
    held_out_splits,
    sample_rows,
    sampling_of,
    split_digests,
    task_name,
    with_source,
)
from ilora_core.data.turns import plain_prompt, turn
from ilora_core.run.script import script_version
from ilora_core.run.storage import broadcast_file

FORMAT = 3
_Corpus = TypeVar("_Corpus", bound=Any)

# Settings

# What a run of format 1 had, where its config.json does not say: by study, and by method.
_REPLAY = {"replay_share": None, "balanced_memory": False, "own_samples": 0, "kl_weight": 3.0}
_PROMPTS = {"with_lora": False, "lora_lr_ratio": 0.07}
_FORMAT_1: dict[str, Flags] = {
    "both": {"revision": None, "encoding": None, "chosen": []},
    "continual": {
        "train_turns": "last",
        "device": None,
        "quantize": None,
        "shard": False,
        "mixed_precision": False,
        "compile": False,
        "lora_targets": None,
        "eval_every": None,
        "patience": None,
        "order": None,
        "keeps_best": False,
        "verdict": False,
        "questions": None,
    },
    "bert": {
        "device": None,
        "dtype": "float32",
        "general_test": None,
        "blimp": None,
        "lama": None,
        "memory_colors": None,
        "max_probe": 30,
    },
    "ilora": _REPLAY | {"mse_layers": "last"},
    "er": _REPLAY,
    "surprise_replay": {"balanced_memory": False},
    "l2p": _PROMPTS | {"diversify": False},
    "progressive_prompts": _PROMPTS,
    "study": {
        "max_pairs": None,
        "max_facts": None,
        "adapters_lr": None,
        "ilora_lr": None,
        "demo": False,
    },
}
# What a run of format 1 or 2 had, in the same way.
_FORMAT_2: dict[str, Flags] = {
    "continual": {
        "own_samples": 0,
        "takes_all_tasks": False,
        "inherited_tasks": 0,
        "train_all": None,
        "skip_between": False,
    },
    "lama": {"own_answers": False},
    **{method: {"min_steps": 0} for method in ("glue", "superglue", "study")},
    **{method: {"balanced_memory": False} for method in ("agem", "gem", "derpp")},
}
# What a run of any format had, in the same way.
_FORMAT_3: dict[str, Flags] = {"ilora": {"logit_adjustment": False}, "study": {"default_lr": 5e-5}}
# With these, ilora.py takes the steps that er.py took with own samples.
_ER_AS_ILORA = {"method": "ilora", "gamma": 0.0, "learner": "fast"}
_ER_AS_ILORA |= {"beta": 0.9, "slow_every": 1, "mse_layers": "last", "memory_batch_size": None}
_ER_STEP = "ilora.py --gamma 0 --learner fast --no-logit-adjustment"


def upgrade(config: Flags, folder: Path) -> Flags:
    """A stored config.json, as today's code would have written it for the same run.

    What only this file needs to know of the run goes under `versions`.
    """
    if config["format"] not in range(1, FORMAT + 1):
        found = f"{folder} has format {config['format']}, and this version reads up to {FORMAT}"
        raise InputError(f"{found}; upgrade, or use another folder")
    if config["format"] == 1:
        config = _to_format_2(config)
    if config["format"] == 2:
        config = _to_format_3(config)
    return _FORMAT_3.get(config["method"], {}) | config


def _to_format_2(config: Flags) -> Flags:
    study = "continual" if "max_answer_tokens" in config else "bert"
    config = _FORMAT_1["both"] | _FORMAT_1[study] | _FORMAT_1.get(config["method"], {}) | config
    versions = config.get("versions", {}) | {"is_shipped": True}
    if study == "continual":
        config["data"] = config["data"] and [config["data"]]
    config["reader"] = int(versions.get("reader", 1))
    digests = config["digests"] | {"tokenizer": None}  # it was not recorded
    return config | {"format": 2, "study": study, "versions": versions, "digests": digests}


def _to_format_3(config: Flags) -> Flags:
    config = dict(config)
    retired = {n: config.pop(n) for n in ("reader", "keeps_best", "mixed_precision") if n in config}
    config["versions"] = versions = config["versions"] | retired
    # A user's own copy of that er.py still has the flags, and goes on by itself.
    is_copy = not versions["is_shipped"] or versions.get("script") == script_version()["script"]
    if config["method"] == "er" and not is_copy:
        if config["own_samples"]:
            config |= _ER_AS_ILORA
            versions["was_er"] = True
        else:
            del config["kl_weight"]
            config["chosen"] = [name for name in config["chosen"] if name != "own_samples"]
    defaults = _FORMAT_2.get(config["study"], {}) | _FORMAT_2.get(config["method"], {})
    if config["study"] == "continual":
        defaults["keep_old_answers"] = bool(config.get("preset"))
        defaults["thinking"] = bool(config.get("chat_template"))  # its template stayed as it is
    return defaults | config | {"format": FORMAT}


def require_script(stored: Flags, method: str, folder: str) -> None:
    """Refuse er.py a run that needs what only ilora.py has now."""
    if method == "er" and stored.get("versions", {}).get("was_er"):
        cause = f"{folder} has --own-samples {stored['own_samples']}, which er.py no longer has"
        raise InputError(f"{cause}; give this command to {_ER_STEP}, with that run's folder")


def refuse_retired_flags(method: str, kl_weight: float | None, words: Sequence[str]) -> None:
    """Name the upgrade step of a typed flag that the script once had."""
    typed = {word.split("=")[0] for word in words} & {"--own-samples", "--kl-weight"}
    if method == "er" and typed and kl_weight is None:  # a copy of the earlier er.py has a default
        fix = f"leave it out for plain replay, or for replay with own samples run {_ER_STEP}"
        raise InputError(f"er.py no longer has {min(typed)}; {fix}")


def _say_retired_settings(folder: Path, config: Flags) -> None:
    versions = config["versions"]
    if config["patience"] and not versions["keeps_best"]:
        say(f"{folder} ended a task with its last weights; --patience now keeps the best ones")
    trains_more = config["lora_rank"] == 0 or config["init_adapter"]
    if trains_more and config["dtype"] != "float32" and not versions["mixed_precision"]:
        say(f"{folder} may have computed in float32; it now computes in its {config['dtype']}")


# Rows


def tasks_from_files(folder: Path, config: Flags, flags: Flags) -> list[Task]:
    """The tasks of a run from before runs stored their rows. For any other run there are none.

    Its files are read by today's reader. Its test rows are those that it scored, and no task
    trains on those. The `flags` may say where the files are now, and how to read them.
    """
    if "reader" not in config["versions"]:
        return []
    _say_retired_settings(folder, config)
    tasks: list[Task] = []
    for spec in config["tasks"]:
        name = task_name(spec)
        task = _task_from_files(folder, config, flags, name, spec.rpartition(":")[2])
        if task.split != "train" and not _scored_rows(folder, config, name):
            task = replace(task, test=without(task.test, trained_in(tasks, task.test)) or task.test)
        tasks.append(task)
    for number, task in enumerate(tasks):
        train = without(task.train, giving_away(task.train, tasks)) or task.train
        if count := len(task.train) - len(train):
            say(f"{task.name}: {count} rows are left out, as another task is scored on them")
        tasks[number] = replace(task, train=train)
    return tasks


def _task_from_files(folder: Path, config: Flags, flags: Flags, name: str, metric: str) -> Task:
    digests = {k: v for k, v in config["digests"].items() if k.rpartition("/")[0] == name}
    if config["data"] is None:
        return replace(_split_as_then(name, metric, demo_stream()[name], config), digests=digests)
    source, sampling = _source_of(name, folder, config, flags), sampling_of(config)
    fields = fields_of(config | {"encoding": flags["encoding"]})
    splits = _read(source, name, metric, sampling.splits, fields)
    task = _split_as_then(name, metric, splits, config)
    is_same = all(digests.get(key, digest) == digest for key, digest in task.digests.items())
    scored = _scored_rows(folder, config, name)
    rows = [example for split in ("test", "eval", "train") for example in splits.get(split, [])]
    found = _as_read_today(scored, task.test + rows)
    if not is_same and scored and not any(found):
        fix = "restore the file, and pass its place as --data"
        raise InputError(f"the content of {source} differs from all that {folder} scored; {fix}")
    test = [today or then for today, then in zip(found, scored, strict=True)] or task.test
    if not is_same:
        say(f"{name}: {source} now gives other rows than {folder} had, and those are used")
    if not is_same and scored and not task.is_text:
        task = _split_as_then(name, metric, splits | {config["split"]: test}, config, test)
    task = with_source(replace(task, test=test, digests=digests), source, fields)
    # Where the release read such a file as today's code does, other rows mean that it was edited.
    was_misread = config["versions"]["reader"] < 3 or file_format(source) == ".xlsx"
    is_edited = not task.is_text and not (was_misread and _differ(scored, test))
    return replace(task, source_digest="") if is_edited and not is_same else task


def _differ(rows: Sequence[Example], others: Sequence[Example]) -> bool:
    return [(e.prompt, e.answer) for e in rows] != [(e.prompt, e.answer) for e in others]


def _source_of(name: str, folder: Path, config: Flags, flags: Flags) -> Path:
    for paths in (config["data"], flags["data"] or []):
        sources = task_sources([path for path in paths if Path(path).exists()])
        if name in sources:
            return sources[name]
    cause = f"{folder} is from before runs stored their rows, and the data of {name} is gone"
    raise InputError(f"{cause} from {' '.join(config['data'])}; add its present place to --data")


def _read(source: Path, name: str, metric: str, wanted: set[str], fields: Fields) -> Splits:
    try:
        return read_splits({name: source}, {name: metric}, wanted, fields)[name]
    except UnusedField as error:  # a new run would ask about a field, but this one has done without
        fields = fields._replace(prompt=tuple(error.prompt_fields))
        return read_splits({name: source}, {name: metric}, wanted, fields)[name]


def _split_as_then(
    name: str, metric: str, splits: Splits, config: Flags, scored: Sequence[Example] = ()
) -> Task:
    """A task with the rows that its release held out, and that trains on none of those."""
    sampling, seed, split = sampling_of(config), config["data_seed"], config["split"]
    if splits["train"][0].is_text:  # its documents had no end token
        as_then = {s: [replace(e, ends_text=False) for e in rows] for s, rows in splits.items()}
        return document_task(name, metric, as_then, sampling)
    if "test" not in splits:
        train, test = _hold_out(splits["train"], "test", config)
        splits = splits | {"train": train, "test": test}
    train, held = splits["train"], splits.get("eval", [])
    if "eval" in sampling.splits and not held:
        train, held = _hold_out(train, "eval", config)
    test = held if split == "eval" else splits["test"]
    is_training_score = {e.prompt for e in train} <= {e.prompt for e in test}
    apart = [] if is_training_score else test
    if config["versions"]["reader"] == 3 or scored:  # it left rows out before it drew its sample
        prompts = {example.prompt for example in apart}
        train = [example for example in train if prompts.isdisjoint(_prompts_in(example))]
    sample = sample_rows(train, sampling.max_train, (seed, name, "train"))
    train = without_scored(sample, apart) or sample
    if len(train) < len(sample):
        say(f"{name}: {len(sample) - len(train)} rows are left out, as {split} has their prompt")
    validation = untrained(without_scored(held, test) if split == "test" else held, train) or held
    return Task(
        name,
        metric,
        train,
        sample_rows(test, sampling.max_test, (seed, name, "test")),
        split_digests(name, splits, sampling),
        validation=sample_rows(validation, sampling.max_test, (seed, name, "test")),
        split="train" if is_training_score else split,
        held_out=held_out_splits(splits | {"eval": held}),
    )


def _hold_out(
    rows: list[Example], split: str, config: Flags
) -> tuple[list[Example], list[Example]]:
    """A tenth of the prompts: until 0.2.0 by their place in the file, and then by their hashes."""
    seed = config["data_seed"]
    if config["versions"]["reader"] < 3:
        prompts = list(dict.fromkeys(example.prompt for example in rows))
        held = set(draw_fraction(prompts, 0.1, (seed, rows[0].task, "hold-out")))
    else:
        hashes: dict[str, bytes] = {}  # of the longest chat that goes on from each prompt
        for example in sorted(rows, key=lambda e: (len(e.prompt), e.prompt)):
            digest = hashlib.sha256(f"{seed, split}{example.prompt}".encode()).digest()
            hashes |= dict.fromkeys(_prompts_in(example), digest)
        distinct = sorted({hashes[example.prompt] for example in rows})
        highest = distinct[max(round(len(distinct) / 10), 1) - 1]
        others = [example for example in rows if hashes[example.prompt] > highest]
        held = {e.prompt for e in rows} - {prompt for e in others for prompt in _prompts_in(e)}
    return [e for e in rows if e.prompt not in held], [e for e in rows if e.prompt in held]


def _prompts_in(example: Example) -> list[str]:
    """Every prompt that an example answers, to the letter, which is how 0.3.0 compared them."""
    turns = [turn(role, text) for role, text in example.turns]
    answers = [n for n, message in enumerate(turns) if n and message["role"] == "assistant"]
    return [*(plain_prompt(turns[:n]) for n in answers), example.prompt]


def _scored_rows(folder: Path, config: Flags, name: str) -> list[Example]:
    """A task's rows in the run's first predictions of it, if it has any yet."""
    for stage in range(len(config["tasks"]) + 1):
        path = folder / "predictions" / f"{stage}-{name}.jsonl"
        try:
            examples = [
                Example(row["prompt"], row["answer"], row.get("source", ""), name)
                for row in map(json.loads, broadcast_file(path).splitlines())
            ]
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged; restore it") from None
        if examples:
            return examples
    return []


def _as_read_today(scored: Sequence[Example], rows: Sequence[Example]) -> list[Example | None]:
    """Each scored row among today's, whose prompt may have gained a field, such as its options."""
    by_prompt: dict[str, list[Example]] = {}
    for example in rows:
        by_prompt.setdefault(example.prompt, []).append(example)
    found = []
    for then in scored:
        same = by_prompt.get(then.prompt, [])
        if not same:
            lines = then.prompt.split("\n")
            same = [e for e in rows if all(line in e.prompt for line in lines)]
        found.append(
            min(same, key=lambda e: (e.answer != then.answer, len(e.prompt)), default=None)
        )
    return found


def corpus_as_held_out(
    corpus: _Corpus,
    name: str,
    config: Flags,
    flags: Flags,
    read: Callable[..., _Corpus],
    read_file: Callable[..., None],
) -> _Corpus:
    """A BERT run's corpus, with the held-out texts that the run in `config` has been scored on.

    Before 0.3.0 fewer names marked a caption's image, and such captions were held out one by one.
    Before 0.4.0 the mark <unk> was deleted from a text.
    """
    stored = config.get("digests", {}).get(f"--{name}")
    if stored in (None, corpus.digest):
        return corpus

    def read_as_then(has_images: bool, path: Path, add: Callable[[str, object], None]) -> None:
        def add_as_then(text: str, image: object) -> None:
            add(text.replace("<unk>", ""), image if has_images else None)

        read_file(path, add_as_then)

    for has_images in (True, False):
        earlier = read(partial(read_as_then, has_images))
        if earlier.digest == stored:
            return earlier
    is_old = config["versions"].get("reader", 3) < 3
    if is_old and [str(Path(path).resolve()) for path in flags[name] or []] == config[name]:
        say(f"--{name} now gives other texts than {flags['out']} had, and those are used")
        corpus.digest = stored
    return corpus


# Weights


def upgrade_checkpoint(checkpoint: dict[str, Any], config: Flags) -> None:
    """Lay the weights in a checkpoint from before 0.3.0 out as today's are.

    Then, a model was loaded without its vision tower where Transformers could do that. Elsewhere
    the tower got LoRA too, which never trained. Experts got none, so theirs starts and stays at 0.
    """
    is_lora_method = config["study"] == "continual" and "theta" in checkpoint["state"]
    if checkpoint.get("format", 1) == FORMAT or not is_lora_method:
        return
    then, now, names = _layouts(config)
    state, size = checkpoint["state"], sum(then.values())

    def laid_out(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.shape[-1:] != (size,):
            return value
        parts = dict(zip(then, value.split(list(then.values()), -1), strict=True))
        zeros = {name: value.new_zeros(*value.shape[:-1], count) for name, count in now.items()}
        return torch.cat([parts.get(name, zeros[name]) for name in now], -1)

    if then != now:
        for values in (
            state,
            checkpoint.get("best", {}),
            *checkpoint["optimizer"]["state"].values(),
        ):
            values |= {key: laid_out(value) for key, value in values.items()}
    for values in (state, checkpoint.get("best", {})):  # O-LoRA and others name tensors by layer
        for key in list(values):
            values[names(key)] = values.pop(key)


def _layouts(config: Flags) -> tuple[dict[str, int], dict[str, int], Callable[[str], str]]:
    """The size of each trained weight then and now, and what gives a name of then today's form."""
    # These are slow to import, and the rest of this file is read by every command.
    from peft import LoraConfig, get_peft_model
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

    from ilora_core.model import loading, targets, weights

    outline: Any = loading.load_outline(config["model"], config["revision"], "float32")
    is_plain = not weights.has_towers(outline) and not targets.expert_names(outline)
    if is_plain or type(outline.config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return {}, {}, str
    with torch.device("meta"):
        old = AutoModelForCausalLM.from_config(outline.config, trust_remote_code=False)
        rank, names = config["lora_rank"], config["lora_targets"] or ["query-value"]
        new = weights.make_trainable(
            outline.requires_grad_(False),
            LoraConfig(r=rank, **targets.lora_targets(outline, names)),
        )
        if rank:
            layers = targets.named_targets(old, names, dict(old.named_modules()), experts=[])
            old = get_peft_model(old, LoraConfig(r=rank, target_modules=layers))

    def renamed(key: str) -> str:
        return next(iter(weights.as_named_in(outline, {key: torch.empty(0)})))

    then, now = (
        {renamed(name): w.numel() for name, w in model.named_parameters() if w.requires_grad}
        for model in (old, new)
    )
    return ({}, {}, renamed) if config["init_adapter"] else (then, now, renamed)


# Exports


def system_prompt_in_card(export: Path) -> str:
    """An export of 0.3.0 has its system prompt in its model card alone."""
    card = read_text(export / "README.md") if (export / "README.md").is_file() else ""
    found = re.search(r"so start each chat with it:\n\n(`+)text\n(.*?)\n\1\n", card, re.DOTALL)
    return found[2] if found else ""
