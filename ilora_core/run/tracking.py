"""--report: a run's numbers, sent to TensorBoard or to Weights & Biases."""

import os
from collections.abc import Mapping
from pathlib import Path

from ilora_core.cli import InputError


class Tracker:
    def __init__(self, name: str, folder: Path, config: Mapping[str, object], steps: int) -> None:
        self.name = name
        if name == "tensorboard":
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=steps + 1)
            return
        import wandb

        project, label = os.environ.get("WANDB_PROJECT", "ilora"), str(folder)
        try:  # each resume is a run of its own, in the folder's group
            self._wandb = wandb.init(
                project=project, name=label, group=label, dir=folder, config=dict(config)
            )
        except wandb.Error as error:
            fix = "run `wandb login`, set WANDB_MODE=offline, or pass --report none"
            raise InputError(f"--report wandb: {str(error).splitlines()[0]}; {fix}") from None

    def send(self, group: str, values: Mapping[str, object], step: int) -> None:
        for name, value in values.items():
            if isinstance(value, dict):
                self.send(f"{group}/{name}", value, step)
            elif isinstance(value, int | float) and self.name == "wandb":
                self._wandb.log({f"{group}/{name}": value}, step=step)
            elif isinstance(value, int | float):
                self._writer.add_scalar(f"{group}/{name}", value, step)

    def close(self) -> None:
        if self.name == "wandb":
            self._wandb.finish()
        else:
            self._writer.close()
