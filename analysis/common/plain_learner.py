"""Score an adapter that only PEFT knows how to apply, such as one from prefix tuning."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

import causal_lm
from data_prep import Example
from ilora_core.data.template import reply_reader
from ilora_core.model.decoding import Settled
from ilora_core.model.plain import greedy_settings
from ilora_core.model.weights import end_tokens


class PlainLearner(causal_lm.Learner):
    def predict(
        self,
        tokenizer: PreTrainedTokenizerBase,
        limit: int,
        max_tokens: int,
        examples: Sequence[Example],
        settled: Settled = None,
    ) -> Iterator[tuple[int, str]]:
        """Answer one example at a time, with PEFT's own `generate`."""
        model: Any = self.model  # a type checker cannot see that PEFT has `generate`
        bare = model.get_base_model()
        bare.generation_config = greedy_settings(bare, end_tokens(bare, tokenizer.eos_token_id))
        replies = reply_reader(tokenizer, bare.generation_config.eos_token_id)
        for i, example in enumerate(examples):
            ids = torch.tensor([example.prompt_ids]).to(model.device)
            mask = torch.ones_like(ids)
            [output] = model.generate(
                input_ids=ids, attention_mask=mask, max_new_tokens=limit
            ).tolist()
            answer = output[1:] if model.config.is_encoder_decoder else output[ids.shape[1] :]
            text = replies.text(answer, replies.is_thinking(example.prompt_ids))
            part = settled(text) if settled else None
            yield i, (text if part is None else part).strip()
