"""The published benchmarks: each one's model, settings, orders of tasks and metric.

docs/datasets.md gives the sources, and where a preset departs from its benchmark's code.
"""

from collections.abc import Sequence

from ilora_core.cli import InputError
from ilora_core.scoring.answers import KNOWN_METRICS

# The demo's settings. A preset takes those that it does not name, so neither chooses any itself.
DEMO: dict[str, object] = {
    "batch_size": 8,
    "epochs": 1,
    "max_prompt_tokens": 512,
    "max_answer_tokens": 8,
    "memory_fraction": 0.1,
}
# The I-LoRA paper's setting, as far as all methods share it. docs/methods.md gives the sources.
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
PRESETS: dict[str, dict[str, object]] = {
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
