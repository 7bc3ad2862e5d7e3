"""A run's flags, and where each one's value comes from."""

import hashlib
import json
from collections.abc import Collection, Sequence
from pathlib import Path

from ilora_core.cli import Flags, InputError, choose
from ilora_core.datasets import intents
from ilora_core.run.config import (
    FOLLOW_THE_DATA,
    FREE_FLAGS,
    PATH_FLAGS,
    kept_prompts_path,
    read_config,
    require_base_model,
)
from ilora_core.run.migration import require_script
from ilora_core.run.processes import default_dtype, device
from ilora_core.run.script import is_other_code, own_name, script_version
from ilora_core.scoring.answers import KNOWN_METRICS

# The published benchmarks: each one's model, settings, orders of tasks and metric.
#
# docs/benchmarks.md gives the sources, and where a preset departs from its benchmark's code.

# The demo's settings. A preset takes those that it does not name, so neither chooses any itself.
DEMO: dict[str, object] = {
    "batch_size": 8,
    "epochs": 1,
    "max_prompt_tokens": 512,
    "max_answer_tokens": 8,
    "memory_fraction": 0.1,
}
# The I-LoRA paper's setting, as far as all methods share it. docs/benchmarks.md gives the sources.
PAPER = {
    "model": "meta-llama/Llama-2-7b-hf",
    "tasks": ["C-STANCE", "FOMC", "MeetingBank", "ScienceQA",
              "NumGLUE-cm", "20Minuten", "MedMCQA", "JEC-QA"],
    "lora_rank": 8,
    "lora_alpha": 16,
    "lr": 1e-4,
    "warmup": 0.2,
    "schedule": "constant",
    "batch_size": 16,
    "epochs": 5,
    "max_train": 5000,
    "max_test": 500,
    "max_prompt_tokens": 1024,
    "max_answer_tokens": 512,
}  # fmt: skip
_OLORA: dict[str, object] = {
    "model": "google-t5/t5-large",
    "lora_rank": 8,
    "lora_alpha": 32,
    "lr": 1e-3,
    "warmup": 0.0,
    "schedule": "constant",
    "batch_size": 64,
    "epochs": 1,
    "max_prompt_tokens": 512,
    "max_answer_tokens": 50,
}
# Sized for a CPU. Each script chooses its own rate, and a buffer holds one example of each class.
_INTENTS: dict[str, object] = {
    "model": "HuggingFaceTB/SmolLM2-135M",
    "lora_rank": 8,
    "lora_alpha": 16,
    "lora_targets": ["all-linear"],
    "warmup": 0.1,
    "schedule": "constant",
    "batch_size": 16,
    "epochs": 2,
    "max_prompt_tokens": 128,
    "max_answer_tokens": 16,
    "skip_untrained": True,
    "skip_between": True,
    "balanced_memory": True,
}
PRESETS: dict[str, dict[str, object]] = {
    **{name: _INTENTS | {"memory_size": size} for name, size in intents.CLASSES_A_TASK.items()},
    "olora": _OLORA,
    "olora-long": _OLORA,
    "superni": _OLORA | {"lora_rank": 4, "lr": 3e-4, "batch_size": 32, "epochs": 100},
    "trace": {
        "model": "meta-llama/Llama-2-7b-chat-hf",
        "lora_rank": 8,
        "lora_alpha": 32,
        "lr": 1e-4,
        "warmup": 0.0,
        "schedule": "cosine",
        "batch_size": 32,
        "max_prompt_tokens": 1024,
        "max_answer_tokens": 512,
    },
}
_METRICS = {"olora": "match", "olora-long": "match", "superni": "rouge-l"}  # TRACE's are by task
_METRICS |= dict.fromkeys(intents.TASKS, "match")

_TRACE_EPOCHS = {
    "C-STANCE": 5,
    "FOMC": 3,
    "MeetingBank": 7,
    "Py150": 5,
    "ScienceQA": 3,
    "NumGLUE-cm": 5,
    "NumGLUE-ds": 5,
    "20Minuten": 7,
}
_SUPERNI = {
    2: "task002_quoref_answer_generation",
    73: "task073_commonsenseqa_answer_generation",
    181: "task181_outcome_extraction",
    363: "task363_sst2_polarity_classification",
    511: "task511_reddit_tifu_long_text_summarization",
    591: "task591_sciq_answer_generation",
    639: "task639_multi_woz_user_utterance_generation",
    748: "task748_glucose_reverse_cause_event_detection",
    875: "task875_emotion_classification",
    1290: "task1290_xsum_summarization",
    1510: "task1510_evalution_relation_extraction",
    1572: "task1572_samsum_summary",
    1590: "task1590_diplomacy_text_generation",
    1687: "task1687_sentiment140_classification",
    1729: "task1729_personachat_generate_next",
}
_SUPERNI_ORDERS = {
    1: [1572, 363, 1290, 181, 2, 1510, 639, 1729, 73, 1590, 748, 511, 591, 1687, 875],
    2: [748, 73, 1590, 639, 1572, 1687, 591, 363, 1510, 1729, 181, 511, 2, 1290, 875],
}
# By the numbers that the papers give them.
ORDERS = {
    **{name: {1: tasks} for name, tasks in intents.TASKS.items()},
    "olora": {
        1: ["dbpedia", "amazon", "yahoo", "agnews"],
        2: ["dbpedia", "amazon", "agnews", "yahoo"],
        3: ["yahoo", "amazon", "agnews", "dbpedia"],
    },
    "olora-long": {
        4: ["MNLI", "CB", "WiC", "COPA", "QQP", "BoolQA", "RTE", "IMDB",
            "yelp", "amazon", "SST-2", "dbpedia", "agnews", "MultiRC", "yahoo"],
        5: ["MultiRC", "BoolQA", "WiC", "MNLI", "CB", "COPA", "QQP", "RTE",
            "IMDB", "SST-2", "dbpedia", "agnews", "yelp", "amazon", "yahoo"],
        6: ["yelp", "amazon", "MNLI", "CB", "COPA", "QQP", "RTE", "IMDB",
            "SST-2", "dbpedia", "agnews", "yahoo", "MultiRC", "BoolQA", "WiC"],
    },
    "superni": {n: [_SUPERNI[task] for task in order] for n, order in _SUPERNI_ORDERS.items()},
    "trace": {1: list(_TRACE_EPOCHS)},
}  # fmt: skip


def published_order(preset: str | None, order: int | None) -> list[str]:
    """The tasks of a preset's order, or of its first."""
    if preset not in ORDERS:
        raise InputError(f"--order needs a --preset with published orders: {', '.join(ORDERS)}")
    orders = ORDERS[preset]
    if order is None:
        return orders[min(orders)]
    if order not in orders:
        choices = ", ".join(map(str, orders))
        raise InputError(f"--order {order}: --preset {preset} has the orders {choices}")
    return orders[order]


def preset_flags(preset: str, order: int | None, tasks: Sequence[str] | None) -> dict[str, object]:
    """A preset's flags. Its `tasks` are those given, or else the order's, each with its metric."""
    published = published_order(preset, order)
    if tasks and order is not None:
        raise InputError("--order and --tasks both name the tasks; leave one of them out")
    specs = [
        f"{task}:{_METRICS.get(preset) or KNOWN_METRICS[task]}" if task in published else task
        for task in tasks or published
    ]
    flags = PRESETS[preset] | {"tasks": specs}
    if preset == "trace":
        flags["epochs"] = [_TRACE_EPOCHS.get(spec.split(":")[0], 5) for spec in specs]
    return flags


# A run's flags, and where each one's value comes from.


def resolve(method: str, flags: Flags, given: Flags) -> Flags:
    """Each setting as it was `given`, else as the run's folder has it, else as in `flags`."""
    name = own_name(method)
    out = given.get("out") or _default_folder(name, given)
    stored = read_config(Path(out))
    if "out" not in given and stored and is_other_code(stored):  # an edited script starts anew
        out += "-" + script_version()["script"][:6]
        stored = read_config(Path(out))
    require_script(stored, name, out)
    continues = "continue_from" in given and not stored
    if continues:
        stored = read_config(Path(given["continue_from"]), must_be_continual=True)
        require_script(stored, name, given["continue_from"])
        if stored["method"] not in (name, method):
            fix = "go on with that script, or pass its last adapter as --init-adapter"
            raise InputError(f"--continue-from gives a run of {stored['method']}; {fix}")
    if stored.get("method") in (name, method):
        require_base_model(given["continue_from"] if continues else out, stored, given)
        name = stored["method"]
        flags = flags | {key: stored[key] for key in flags if key in stored}
    if stored.get("keep_prompts") and "keep_prompts" in flags:
        copy = kept_prompts_path(Path(given["continue_from"] if continues else out), stored)
        path = Path(given.get("keep_prompts", ""))
        is_gone = not path.exists() and path.name == copy.name
        if copy.exists() and (is_gone or "keep_prompts" not in given):
            given = given | {"keep_prompts": str(copy)}
    if continues:
        flags |= dict.fromkeys(FOLLOW_THE_DATA.intersection(stored["chosen"]))
        if "thinking" in flags:  # the new data may have reasoning
            flags["thinking"] = flags["thinking"] or None
        flags["chosen"] = [key for key in stored["chosen"] if key not in FOLLOW_THE_DATA]
    if given.get("model", flags["model"]) != flags["model"]:
        flags = flags | {"revision": None}  # which was another model's
    return flags | given | {"method": name, "out": out}


def continual_settings(method: str, flags: Flags, typed: Flags, paper: Flags) -> Flags:
    """`resolve`, with presets and --continue-from. `paper` is a method's part of that preset."""
    flags = flags | {"study": "continual"}
    if flags["device"]:
        flags["dtype"] = default_dtype(device(flags["device"]))
    preset = PAPER | paper if flags["preset"] else {}
    is_benchmark = flags["preset"] in PRESETS or flags["order"] is not None
    if is_benchmark:
        preset = preset_flags(flags["preset"], flags["order"], flags["tasks"])
        preset = {name: value for name, value in preset.items() if name in flags}
        if "memory_fraction" in typed:
            preset.pop("memory_size", None)
    from_demo = []
    if preset or not (flags["data"] or flags["continue_from"]):
        from_demo = [name for name in DEMO if flags.get(name, "") is None]
        flags |= {name: DEMO[name] for name in from_demo}
    if preset:
        flags["chat_template"] = False  # no benchmark uses one
        flags["keep_old_answers"] = True  # its tasks stay as they were published
        flags |= {"own_samples": 0} if "own_samples" in flags else {}
    elif flags["data"]:
        default_to_own_data(flags, typed)
    flags["verdict"] = bool(flags["verdict"])
    if flags["lora_rank"] == 0:  # a rate for LoRA would wreck the pretrained weights
        preset.pop("lr", None)
    if flags["lora_rank"] == 0 or flags["init_adapter"]:
        preset.pop("lora_targets", None)
    settings = resolve(method, flags, preset | typed)
    if is_benchmark:
        settings["tasks"] = preset["tasks"]  # any that were given, with the benchmark's metric
        if not settings["data"]:
            raise InputError(f"--preset {settings['preset']} needs --data; see docs/benchmarks.md")
    if settings["patience"] and not settings["eval_every"]:
        raise InputError("--patience counts validation losses; add --eval-every N")
    if {"memory_fraction", "memory_size"} <= typed.keys():
        raise InputError("--memory-fraction and --memory-size both size the buffer; give one")
    return settings | {"given": list(preset | typed), "from_demo": from_demo}


def default_to_own_data(flags: Flags, given: Collection[str]) -> None:
    """Set the defaults in which a run on a user's data differs from the demo and the presets."""
    if flags["lora_rank"] and not flags["init_adapter"]:
        choose(flags, lora_targets=["all-linear"])
    if "verdict" not in given:
        flags["verdict"] = True


def _default_folder(method: str, given: Flags) -> str:
    """A name from the script, the data and a digest of the other flags that define the run."""
    parts = [method]
    paths = given.get("data", [])
    for path in [paths] if isinstance(paths, str) else paths[-2:]:  # BERT's commands take just one
        data = Path(path).resolve()
        parts.append(data.name.split(".")[0] if data.is_file() else data.name)
    unnamed = FREE_FLAGS - PATH_FLAGS | {"data"}
    defining = {name: value for name, value in given.items() if name not in unnamed}
    if defining:
        digest = hashlib.sha256(json.dumps(defining, sort_keys=True).encode())
        parts.append(digest.hexdigest()[:6])
    return "runs/" + "-".join(parts)
