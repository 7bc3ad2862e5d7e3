"""A finished run, read back from its folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ilora_core.cli import Flags, InputError
from ilora_core.run.config import read_config
from ilora_core.run.processes import start_processes
from ilora_core.run.storage import broadcast_json


@dataclass
class Finished:
    folder: Path
    flags: Flags  # its config.json
    results: dict[str, Any]
    label: str = ""  # its method, and the flags that tell it from other runs of that method

    @property
    def order(self) -> tuple[str, ...]:
        return tuple(self.results["tasks"])

    @property
    def learners(self) -> list[Path]:
        """The saved learner of each stage."""
        stages = enumerate(self.results["stages"], 1)
        return [self.folder / "adapters" / f"{k}-{name}" for k, name in stages]


def read_finished(folder: Path) -> Finished:
    start_processes()
    flags = read_config(folder, must_be_continual=True)
    results = broadcast_json(folder / "results.json", "tasks", "stages", "R", "acc", "bwt")
    if not results:
        raise InputError(f"{folder} is not finished; repeat its command to resume it")
    return Finished(folder, flags, results)
