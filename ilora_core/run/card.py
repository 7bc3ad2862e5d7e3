"""An export's model card: its base, what it was tuned on, and how that went."""

import json
import re
from pathlib import Path
from typing import Any

from ilora_core.cli import table_lines
from ilora_core.data.tables import read_text
from ilora_core.data.tasks import task_name
from ilora_core.run.base_model import run_of
from ilora_core.run.migration import system_prompt_in_card

_SYSTEM_FILE = "system_prompt.txt"
_SYSTEM_ADVICE = f"Start each chat with the system prompt that it was tuned under ({_SYSTEM_FILE}):"
_CHAT_ADVICE = "Prompt it through its chat template, as `apply_chat_template` and most servers do."
_PLAIN_ADVICE = "It was tuned on plain prompts, so give it a prompt as it is, with no chat markup."
_GREEDY = (
    "Its scores are those of greedy decoding, which always takes the likeliest token. For the same "
    "answers, pass `do_sample=False` or a temperature of 0, and no repetition penalty."
)


def write_card(
    export: Path, title: str, base: str, revision: str | None, learner: Path, scale: float
) -> None:
    """Write README.md for the export of a learner, which may lie in a run."""
    is_local = Path(base).is_dir()
    header = ["library_name: transformers"]
    if not is_local:
        header.append(f"base_model: {json.dumps(base)}")
    # A card may be published, so it names a local model by its folder and not by the whole path.
    name = Path(base).resolve().name if is_local else base
    rows = [["Model", title], ["Base model", f"{name}, at {revision}" if revision else name]]
    facts = _facts(learner)
    if "method" in facts:
        rows += [["Method", facts["method"]], ["Tuned on", ", ".join(facts["tasks"])]]
    if scale != 1:  # the verdict is on the whole change, so it does not hold here
        rows.append(["Scale", f"{scale:g} times the tuned change"])
    elif facts.get("verdict"):
        rows.append(["Verdict", " ".join(facts["verdict"])])
    lines = ["---", *header, "---", "", *table_lines(rows, markdown=True)]
    if "method" in facts:
        lines += ["", _CHAT_ADVICE if facts["chat_template"] else _PLAIN_ADVICE, "", _GREEDY]
    if system := facts.get("system"):
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", system))])
        lines += ["", _SYSTEM_ADVICE, "", f"{fence}text", system, fence]
        (export / _SYSTEM_FILE).write_bytes(system.encode())
    (export / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


def system_prompt_in(export: Path) -> str:
    """The system prompt that an export was tuned under, or an empty one."""
    path = export / _SYSTEM_FILE
    return read_text(path) if path.is_file() else system_prompt_in_card(export)


def _facts(learner: Path) -> dict[str, Any]:
    """What the learner's run says of it. Empty for an adapter from elsewhere."""
    if not (run := run_of(learner)):
        return {}
    stage = run / "adapters" / learner.resolve().relative_to(run / "adapters").parts[0]
    config, path = json.loads((run / "config.json").read_bytes()), run / "results.json"
    results = json.loads(path.read_bytes()) if path.is_file() else {}
    tasks = [task_name(spec) for spec in config["tasks"]]
    number, _, name = stage.name.partition("-")
    if name in tasks:  # else one stage learned them all
        tasks = tasks[: tasks.index(name) + 1]
    facts = {"method": config["method"], "tasks": tasks, "system": results.get("system")}
    facts["chat_template"] = config["chat_template"]
    if learner.resolve() == stage and number == str(len(results.get("stages", []))):
        facts["verdict"] = results.get("verdict")  # which is on the run's last learner alone
    return facts
