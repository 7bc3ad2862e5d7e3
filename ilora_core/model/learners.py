"""What a method has after a task: an adapter, a soft prompt, or a pool of either."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ilora_core.data.examples import Example, answer_count
from ilora_core.model.decoding import Settled, generate
from ilora_core.model.fast.cache import DECODING_FACTOR
from ilora_core.model.forward import answer_loss, hidden_states, mean_loss
from ilora_core.model.weights import Model, vocabulary_size, weights_swapped
from ilora_core.run.gradients import in_passes


def with_soft_prompt(example: Example, rows: Iterable[int]) -> Example:
    """Put these rows of a `soft` table of embeddings before the prompt. Row r is token -1 - r."""
    return replace(example, prompt_ids=(*(-1 - row for row in rows), *example.prompt_ids))


@torch.no_grad()
def random_embeddings(model: Model, count: int) -> Tensor:
    """The embeddings of random tokens: a start for soft prompts at the scale the model knows."""
    tokens = torch.randint(vocabulary_size(model), (count,))
    return model.get_input_embeddings()(tokens.to(model.device)).float()


@dataclass
class PromptPool:
    prompts: Tensor  # [pool size, tokens, width]
    selector: Tensor  # [pool size, width]; its product with `prompt_features` ranks the prompts
    top: int  # how many of the best an example takes


@torch.no_grad()
def prompt_features(model: Model, batch: Sequence[Example]) -> Tensor:
    """The base model's mean last hidden state over each prompt. The answer is never seen."""
    with model.disable_adapter() if isinstance(model, PeftModel) else nullcontext():
        states = hidden_states(model, [replace(example, answer_ids=()) for example in batch])
    return torch.stack([part.mean(0) for part in states.split([len(e.prompt_ids) for e in batch])])


def with_pool_prompts(batch: Sequence[Example], prompts: Tensor, chosen: Tensor) -> list[Example]:
    """Each example behind its `chosen` prompts, as rows of `prompts.flatten(0, 1)`.

    They stand in the pool's order, so that examples with the same choice share a prefix.
    """
    rows = torch.arange(prompts.shape[:2].numel()).view(prompts.shape[:2])
    picks = rows[chosen.sort().values.cpu()].flatten(1).tolist()
    return [with_soft_prompt(example, pick) for example, pick in zip(batch, picks, strict=True)]


@dataclass
class AdapterPool:
    theta: Tensor  # the model's LoRA weights, whose place the chosen ones take
    adapters: Tensor  # [pool size, len(theta)]
    selector: Tensor  # as a PromptPool's, but an example takes the best one alone


@dataclass
class TaskAdapters:
    theta: Tensor  # as an AdapterPool's; they serve any task that has none of its own
    own: dict[str, Tensor]  # by the task's name, which must be known at test time


@dataclass
class Learner:
    """A model, bare or with LoRA; or a frozen one behind a soft prompt, or with a pool."""

    model: Model
    prompt: Tensor | None = None
    own: dict[str, Tensor] = field(default_factory=dict)  # prompts of tasks that have their own
    pool: PromptPool | AdapterPool | TaskAdapters | None = None

    def groups(
        self, examples: Sequence[Example], max_tokens: int
    ) -> Iterator[tuple[Sequence[int], Sequence[Example], Tensor | None]]:
        """One task's examples, in groups that the model is set up for until the next one comes.

        Each is its indices, its examples behind their soft tokens, and the table of those.
        """
        everyone, pool = range(len(examples)), self.pool
        if pool is None:
            soft = self.own.get(examples[0].task, self.prompt) if examples else None
            rows = range(0 if soft is None else len(soft))
            yield everyone, [with_soft_prompt(example, rows) for example in examples], soft
            return
        if isinstance(pool, TaskAdapters):
            weights = pool.own.get(examples[0].task, pool.theta) if examples else pool.theta
            with weights_swapped(pool.theta, weights):
                yield everyone, examples, None
            return
        ranks = pool.selector.new_zeros(len(examples), len(pool.selector))
        lengths = [len(example.prompt_ids) for example in examples]

        def features_of(group: list[int]) -> Tensor:
            return prompt_features(self.model, [examples[i] for i in group])

        for group, features in in_passes(
            self.model, features_of, lengths, DECODING_FACTOR * max_tokens
        ):
            ranks[group] = features @ pool.selector.T
        if isinstance(pool, PromptPool):
            prompted = with_pool_prompts(examples, pool.prompts, ranks.topk(pool.top).indices)
            yield everyone, prompted, pool.prompts.flatten(0, 1)
            return
        for number, weights in enumerate(pool.adapters):
            if group := (ranks.argmax(1) == number).nonzero()[:, 0].tolist():
                with weights_swapped(pool.theta, weights):
                    yield group, [examples[i] for i in group], None

    def predict(
        self,
        tokenizer: PreTrainedTokenizerBase,
        limit: int,
        max_tokens: int,
        examples: Sequence[Example],
        settled: Settled = None,
    ) -> Iterator[tuple[int, str]]:
        """`generate` for one task's examples, each with the prompt or adapter that it gets."""
        for indices, group, soft in self.groups(examples, max_tokens):
            for i, text in generate(self.model, tokenizer, group, limit, max_tokens, soft, settled):
                yield indices[i], text


@dataclass
class Predictor:
    """A learner as it is scored: by its answers, or on plain text by its loss."""

    learner: Learner
    tokenizer: PreTrainedTokenizerBase
    limit: int  # of tokens in an answer
    max_tokens: int  # in a forward pass
    full_text: bool

    def __call__(
        self, examples: Sequence[Example], settled: Settled = None, limit: int | None = None
    ) -> Iterator[tuple[int, str]]:
        settled, limit = None if self.full_text else settled, limit or self.limit
        return self.learner.predict(self.tokenizer, limit, self.max_tokens, examples, settled)

    def loss(self, examples: Sequence[Example]) -> float:
        """The mean loss a token, in nats. Every process passes all the examples."""
        total = 0.0
        for _, group, soft in self.learner.groups(examples, self.max_tokens):
            loss_of = partial(answer_loss, self.learner.model, soft=soft)
            total += mean_loss(loss_of, group, self.max_tokens) * answer_count(group)
        return total / answer_count(examples)
