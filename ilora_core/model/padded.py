"""The padded path: plain Transformers calls, for encoder-decoders and all that cannot be packed."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, GenerationConfig
from transformers.modeling_outputs import BaseModelOutput

from ilora_core.data.examples import Example
from ilora_core.model.inputs import Ids, embedded, mixed_precision, upload
from ilora_core.model.weights import Model, unwrapped, without_head


def logits(model: Model, batch: Sequence[Example], soft: Tensor | None) -> Tensor:
    """The logits that predict each example's trained tokens in turn."""
    if model.config.is_encoder_decoder:
        inputs = _masked_inputs(model, [example.prompt_ids for example in batch], soft)
        inputs["decoder_input_ids"] = _shifted(model, batch)
        return _logits_at(model, inputs, [range(len(example.answer_ids)) for example in batch])
    parts = []
    for group in _of_like_length(model, batch):
        columns = [[i - 1 for i in example.trained] for example in group]
        parts.append(_logits_at(model, _causal_inputs(model, group, soft), columns))
    return torch.cat(parts)


def _logits_at(model: Model, inputs: dict[str, Tensor], columns: Sequence[Ids]) -> Tensor:
    """The logits at these columns of each row. The vocabulary head runs nowhere else."""
    head = model.get_output_embeddings()
    # A hook keeps whatever a model does around its head, such as scaling or capping the logits.
    with head.register_forward_pre_hook(lambda _, states: _pick(states[0], columns)[None]):
        return model(**inputs, use_cache=False).logits.squeeze(0)


def states(model: Model, batch: Sequence[Example], soft: Tensor | None, all_layers: bool) -> Tensor:
    """The hidden states at each example's tokens in turn. An encoder's stand for its prompt."""
    options = {"output_hidden_states": all_layers, "use_cache": False}
    if not model.config.is_encoder_decoder:
        parts = []
        for group in _of_like_length(model, batch):
            output = without_head(unwrapped(model))(**_causal_inputs(model, group, soft), **options)
            parts.append(_pick(states_of(output), [range(len(e.ids)) for e in group]))
        return torch.cat(parts)
    inputs = _masked_inputs(model, [example.prompt_ids for example in batch], soft)
    encoded = model.get_encoder()(**inputs, output_hidden_states=all_layers)
    sides = [states_of(encoded)]
    if any(example.answer_ids for example in batch):
        decoded = model.get_decoder()(
            input_ids=_shifted(model, batch),
            encoder_hidden_states=encoded.last_hidden_state,
            encoder_attention_mask=inputs["attention_mask"],
            **options,
        )
        sides.append(states_of(decoded))
    width, start = max(side.shape[2] for side in sides), sides[0].shape[1]  # depths may differ
    both = torch.cat([F.pad(side, (0, width - side.shape[2])) for side in sides], dim=1)
    columns = [[*range(len(e.prompt_ids)), *range(start, start + len(e.answer_ids))] for e in batch]
    return _pick(both, columns)


def states_of(output: Any) -> Tensor:
    """Every layer's hidden states side by side if the model returned them, or else the last."""
    if output.hidden_states:
        return torch.cat(output.hidden_states[1:], dim=-1)  # the first are the embeddings
    return output.last_hidden_state


class Batch:
    """Prompts that are being decoded: the steps of `generate`, but rows can leave between them."""

    drafts_a_step = 0  # a recurrent state cannot take a wrong draft back

    def __init__(self, model: Any, prompts: Sequence[Ids], room: int, soft: Tensor | None) -> None:
        self.model = model
        self.prompts = prompts
        inputs = _masked_inputs(model, prompts, soft, left=not model.config.is_encoder_decoder)
        start = getattr(model.config, "decoder_start_token_id", None)
        saved = model.generation_config  # it may ask for beams, or for a cache of fixed size
        model.generation_config = GenerationConfig(decoder_start_token_id=start, pad_token_id=0)
        try:  # `generate` prepares the cache, the positions and any encoder's states
            model.generate(**inputs, max_new_tokens=room, custom_generate=self._take_over)
        finally:
            model.generation_config = saved
        if hasattr(model.base_model, "rope_deltas"):  # Qwen's would outlive this batch's rows
            model.base_model.rope_deltas = None

    def _take_over(
        self,
        model: Model,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **state: Any,
    ) -> None:
        self.ids, self.state = input_ids, state

    def prefill(self) -> Tensor:
        """Read the prompts, and return each one's next logits."""
        return self._forward(is_first_iteration=True)

    def step(self, ids: Tensor, columns: Sequence[range] = ()) -> Tensor:
        """The logits after one more token in each row. Transformers counts the columns itself."""
        self.ids = torch.cat([self.ids, ids[:, None]], dim=1)
        return self._forward(next_sequence_length=1)

    def _forward(self, **options: Any) -> Tensor:
        model = self.model
        inputs = model.prepare_inputs_for_generation(self.ids, **options, **self.state)
        output = model(**inputs, return_dict=True)
        self.state = model._update_model_kwargs_for_generation(
            output, self.state, is_encoder_decoder=model.config.is_encoder_decoder
        )
        return output.logits[:, -1]

    def keep(self, rows: Sequence[int]) -> None:
        """Go on with these rows, in this order."""
        index: Any = upload(rows, self.ids.device)
        self.ids = self.ids[index]
        for name, value in self.state.items():
            if isinstance(value, Cache):
                value.reorder_cache(index)
            elif name == "encoder_outputs":
                self.state[name] = BaseModelOutput(value.last_hidden_state[index])
            elif isinstance(value, Tensor):  # Qwen's positions have several axes before the rows
                self.state[name] = value.index_select(-2 if name == "position_ids" else 0, index)


def can_batch(model: Model, length: int) -> bool:
    """Whether a prompt that may grow to this length decodes among others as it does alone."""
    if model.config.is_encoder_decoder:
        return True
    if not hasattr(model, "takes_batches"):
        vars(model)["takes_batches"] = _takes_batches(model)
    return bool(model.takes_batches) and length <= _rope_switch(model)


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def _takes_batches(model: Model) -> bool:
    """Whether a padded row gets its own logits, also once another has left. In RWKV it does not."""

    def last_rows_logits(prompts: list[Ids]) -> Tensor:
        batch = Batch(model, prompts, 3, None)
        first, second = batch.prefill(), batch.step(upload([5] * len(prompts), model.device))
        batch.keep([len(prompts) - 1])
        [third] = batch.step(upload([7], model.device))
        return torch.stack([first[-1], second[-1], third]).float()

    with mixed_precision(model):
        alone = last_rows_logits([(9, 3)])
        try:
            beside = last_rows_logits([range(1, 9), (9, 3)])
        except (RuntimeError, ValueError):  # it holds its state where `keep` cannot reach
            return False
    is_float32 = model.dtype == torch.float32 and not hasattr(model, "autocast_dtype")
    tolerance = 1e-4 if is_float32 else 5e-2  # a wrong "no" costs time alone
    return bool((beside - alone).norm() <= tolerance * alone.norm())


def _rope_switch(model: Model) -> float:
    """The length beyond which LongRoPE, as in Phi-3, turns a whole batch at other frequencies."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    is_long_rope = rope.get("rope_type") == "longrope"
    return rope["original_max_position_embeddings"] if is_long_rope else math.inf


def _of_like_length(model: Model, batch: Sequence[Example]) -> list[list[Example]]:
    """Runs of examples that take little padding, and lie on one side of LongRoPE's length."""
    switch = _rope_switch(model)
    most_padding = 64 if model.device.type == "cpu" else 2048  # about what another pass costs
    runs = [[batch[0]]]
    for example in batch[1:]:
        lengths = [len(other.ids) for other in [*runs[-1], example]]
        padding = len(lengths) * max(lengths) - sum(lengths)
        if padding > most_padding or min(lengths) <= switch < max(lengths):
            runs.append([])
        runs[-1].append(example)
    return runs


def _causal_inputs(
    model: Model, batch: Sequence[Example], soft: Tensor | None
) -> dict[str, Tensor]:
    """No token sees the padding on its right, so there is no mask, and attention is the faster."""
    ids = upload(_pad([example.ids for example in batch], left=False), model.device)
    return embedded(model, ids, soft)


def _masked_inputs(
    model: Model, rows: Sequence[Ids], soft: Tensor | None, left: bool = False
) -> dict[str, Tensor]:
    ids = upload(_pad(rows, left), model.device)
    mask = upload(_pad([[1] * len(row) for row in rows], left), model.device)
    return {**embedded(model, ids, soft), "attention_mask": mask}


def _shifted(model: Model, batch: Sequence[Example]) -> Tensor:
    """What a decoder reads while it predicts the answers."""
    rows = [(model.config.decoder_start_token_id, *e.answer_ids[:-1]) for e in batch]
    return upload(_pad(rows, left=False), model.device)


def _pad(rows: Sequence[Ids], left: bool) -> list[list[int]]:
    longest = max(map(len, rows))
    if left:
        return [[0] * (longest - len(row)) + list(row) for row in rows]
    return [list(row) + [0] * (longest - len(row)) for row in rows]


def _pick(x: Tensor, columns: Sequence[Ids]) -> Tensor:
    """These columns of each row of x in turn."""
    cells = [row * x.shape[1] + column for row, own in enumerate(columns) for column in own]
    return x.flatten(0, 1).index_select(0, upload(cells, x.device))
