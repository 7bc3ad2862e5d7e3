"""The look of the analyses' pictures and tables. Each method has its own colour and marker."""

import zlib
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from ilora_core.cli import table_lines
from ilora_core.run.report import drawable

_LOOKS = {
    "ilora": ("#c1272d", "o"),
    "seq": ("#222222", "s"),
    "er": ("#56b4e9", "^"),
    "ewc": ("#e69f00", "D"),
    "gem": ("#009e73", "v"),
    "agem": ("#0072b2", "P"),
    "gpm": ("#8c564b", "X"),
    "l2p": ("#cc79a7", "<"),
    "progressive_prompts": ("#7b4fa3", ">"),
    "mtl": ("#666666", "*"),
    "zero_shot": ("#aaaaaa", "h"),
    "olora": ("#999933", "p"),
    "surprise_replay": ("#44aa99", "d"),
    "routed_lora": ("#332288", "H"),
    "self_replay": ("#882255", "o"),
    "lwf": ("#d55e00", "s"),
    "derpp": ("#117733", "^"),
    "inflora": ("#6699cc", "D"),
    "slao": ("#aa4499", "v"),
    "per_task": ("#888888", "P"),
}
_DASHES = ["-", "--", ":", "-."]


def looks(methods: Sequence[str]) -> list[dict[str, Any]]:
    """Choose a line style for each run. Runs of one method share a colour, and differ in dashes."""
    styles = []
    for i, method in enumerate(methods):
        colour, marker = _LOOKS.get(method, (f"C{zlib.crc32(method.encode()) % 10}", "8"))
        earlier = methods[:i].count(method)
        fill = ["full", "none", "left"][earlier % 3]
        dashes = _DASHES[earlier % len(_DASHES)]
        styles.append({"color": colour, "marker": marker, "linestyle": dashes, "fillstyle": fill})
    return styles


def figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), dpi=150, layout="constrained")


def task_names(names: Sequence[str]) -> list[str]:
    return [drawable(name, f"task {k}") for k, name in enumerate(names, 1)]


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """Format a Markdown table whose first row is its header."""
    return "\n".join(table_lines(rows, markdown=True))
