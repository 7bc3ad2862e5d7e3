"""Add I-LoRA to a transformers.Trainer, or to a subclass such as TRL's SFTTrainer.

Copy this file into your project, and train on one data set after another like this:

    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM"))
    ilora = ILoRA(model)
    for dataset in tasks:
        ilora.train(Trainer(model, args, train_dataset=dataset, data_collator=collator))
    ilora.load_slow_learner()
    model.save_pretrained("adapter")

The Trainer trains the model's LoRA weights, the fast learner, with its own loss, optimiser and
schedule. This file adds a replay buffer of earlier examples, a moving average of the weights (the
slow learner), and a loss that keeps the two learners' hidden states close on replayed examples.
examples/minimal.py explains the method. The comments name the lines of the paper's Algorithm 1.

The Trainer's checkpoints hold only the fast learner. If you need to resume a run, use ilora.py.
"""

import random
from collections.abc import Iterable
from typing import cast

import torch
from torch.func import functional_call
from transformers import Trainer, TrainerCallback


class ILoRA(TrainerCallback):
    """Holds the slow learner and the replay buffer from one task's Trainer to the next.

    `gamma` is the weight of the extra loss, a mean squared error (MSE) between hidden states, and
    `memory_batch_size` is the number of replayed examples that it is taken on. `beta` is the share
    of its own weights that the slow learner keeps at each step. `memory_fraction` is the share of
    each task's examples that goes into the replay buffer.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        gamma: float = 1.0,
        beta: float = 0.9,
        memory_fraction: float = 0.1,
        memory_batch_size: int = 2,
        seed: int = 0,
    ) -> None:
        self.model, self.gamma, self.beta = model, gamma, beta
        self.memory_fraction, self.memory_batch_size = memory_fraction, memory_batch_size
        self.random = random.Random(seed)
        self.slow: dict[str, torch.Tensor] = {}  # θ^l, an exponential moving average (EMA) of θ^w
        self.replay_buffer: list[dict] = []
        self.steps = 0

    def train(self, trainer: Trainer) -> None:
        """Learn the trainer's data set as the next task."""
        rows = list(cast(Iterable[dict], trainer.train_dataset))  # the rows are already tokenised
        trainer.train_dataset = rows + self.replay_buffer  # line 5: the task D_t and the buffer M
        self.accelerator = trainer.accelerator
        trainer.add_callback(self)
        trainer.train()
        self.replay_buffer += self.random.sample(rows, round(self.memory_fraction * len(rows)))

    def on_step_begin(self, *_: object, **__: object) -> None:
        """Lines 8-12: compute the gradient of γ·MSE. The Trainer adds that of its own loss."""
        count = min(self.memory_batch_size, len(self.replay_buffer))
        recalled = [self._tokens(row) for row in self.random.sample(self.replay_buffer, count)]
        token_count = sum(len(ids) for ids in recalled)
        # Dropout would make even equal learners differ. The Trainer turns it on again afterwards.
        self.model.eval()
        for ids in recalled:
            inputs = {"input_ids": ids[None], "output_hidden_states": True}
            with torch.no_grad():
                target = functional_call(self.model, self.slow, (), inputs).hidden_states[-1]
            drift = (self.model(**inputs).hidden_states[-1] - target).float().square().mean(-1)
            self.accelerator.backward(self.gamma * drift.sum() / token_count)

    def on_optimizer_step(self, *_: object, **__: object) -> None:
        """Line 14: θ^l ← β·θ^l + (1 − β)·θ^w. In the first steps, θ^l is the plain mean of θ^w."""
        self.steps += 1
        beta = min(1 - 1 / self.steps, self.beta)
        for name, weight in self.model.named_parameters():
            if weight.requires_grad:
                fast = weight.detach()
                self.slow[name] = self.slow.get(name, fast).lerp(fast, 1 - beta)

    def load_slow_learner(self) -> None:
        """Overwrite the fast learner with the slow one, which is the one to score and save."""
        self.model.load_state_dict(self.slow, strict=False)

    def _tokens(self, row: dict) -> torch.Tensor:
        ids = torch.as_tensor(row["input_ids"])
        if "attention_mask" in row:  # the row may be padded
            ids = ids[torch.as_tensor(row["attention_mask"]).bool()]
        return ids.to(self.accelerator.device)
