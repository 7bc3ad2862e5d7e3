"""The helpers around the training scripts' loop: the backward pass, and scoring during training."""

import argparse
import json
from dataclasses import asdict, dataclass, field
from functools import partial

import torch
from torch import Tensor

import eval
from bert_forgetting.common import corpus, probes
from bert_forgetting.common.encoder import Model, Tokenizer
from bert_forgetting.common.scoring import Measure, held_out_loss
from causal_lm import flatten_trainable, learning_rate, lora_targets, weights_swapped
from ilora_core.run.folder import Run
from ilora_core.run.gradients import Backward, add_gradient
from ilora_core.run.storage import write_text

__all__ = [
    "Monitor", "backward_into", "flatten_trainable", "learning_rate", "lora_targets",
    "read_measures", "weights_swapped",
]  # fmt: skip


def backward_into(grad: Tensor, model: Model, max_tokens: int) -> Backward:
    """Make the function `backward(loss_of, examples, count)`, which adds a gradient to `grad`.

    The gradient is that of `loss_of(examples) / count`. To bound the memory used, it is computed in
    parts of at most `max_tokens` tokens.
    """
    return partial(add_gradient, model, grad, max_tokens)


def read_measures(
    tokenizer: Tokenizer, args: argparse.Namespace, corpora: dict[str, corpus.Corpus]
) -> dict[str, Measure]:
    """List what to score during training: the held-out losses, and the probes asked for."""
    corpus.fit_to_model(tokenizer, args, corpora)
    held_out = corpus.held_out_sets(tokenizer, args, corpora)
    losses = {name: partial(held_out_loss, texts) for name, texts in held_out.items()}
    return {**losses, **probes.read_probes(tokenizer, args)}


@dataclass
class Monitor:
    """Scores the model at the start, every --eval-every steps and at the end, and writes scores/.

    With --steps, it also keeps the weights that had the lowest held-out caption loss. It keeps them
    in `state`, so that checkpoints hold them too. Create the monitor before restoring a checkpoint.
    """

    run: Run
    model: Model
    measures: dict[str, Measure]
    state: dict[str, Tensor]
    learner: Tensor  # the weights that are scored and saved
    steps: int
    keeps_last: bool = False
    _before: dict[str, float] = field(init=False)

    def __post_init__(self) -> None:
        self._before = self._score(0)
        if self.run.config["steps"] and not self.keeps_last:
            self.state["best"] = self.learner.clone()
            self.state["best_loss"] = torch.tensor(1e9)
            self.state["best_step"] = torch.tensor(0)

    def after_step(self, step: int) -> eval.Terms:
        """Score the model if it is time to, and return the scores."""
        done = step + 1
        if done % self.run.config["eval_every"] and done < self.steps:
            return {}
        with weights_swapped(self.state["theta"], self.learner):
            scores = self._score(done)
        if "best" in self.state and scores["captions_loss"] < self.state["best_loss"]:
            self.state["best"].copy_(self.learner)
            self.state["best_loss"].fill_(scores["captions_loss"])
            self.state["best_step"].fill_(done)
        return dict(scores)

    def restore_kept_weights(self) -> dict[str, object]:
        """Load the weights to save, the best or else the last, and return the run's results."""
        self.state["theta"].copy_(self.state.get("best", self.learner))
        losses = [name for name in self.measures if name.endswith("_loss")]
        budget = self.run.config["micro_batch_tokens"]
        return {
            "generated_data": not self.run.config["captions"],
            "before": {name: self._before[name] for name in losses},
            "after": {name: self.measures[name](self.model, budget).mean() for name in losses},
            "kept_step": int(self.state.get("best_step", self.steps)),
        }

    def _score(self, steps_done: int) -> dict[str, float]:
        budget = self.run.config["micro_batch_tokens"]
        scores = {name: measure(self.model, budget) for name, measure in self.measures.items()}
        path = self.run.folder / "scores" / f"{steps_done}.json"
        write_text(path, json.dumps({name: asdict(x) for name, x in scores.items()}))
        return {name: items.mean() for name, items in scores.items()}
