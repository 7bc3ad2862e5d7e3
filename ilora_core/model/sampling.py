"""Text that a model writes by itself, which stands in for the data that it was trained on.

Tuning on short prompts harms the answers to short prompts most. So the model writes short questions
and requests, and then answers them. A base model also goes on from its start token.
"""

import json
import math
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle, islice, product, takewhile
from os.path import commonprefix
from pathlib import Path

from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from ilora_core.cli import InputError, say
from ilora_core.data.examples import Example, Seed, draw
from ilora_core.data.template import encode, text_start
from ilora_core.data.tokens import answered_examples, encode_prompts, prompt_examples
from ilora_core.model.decoding import sample
from ilora_core.model.weights import Model
from ilora_core.run.processes import gather, progress, rank
from ilora_core.run.storage import broadcast_file, write_text
from ilora_core.scoring.questions import as_asked, is_built_in

# The model is given the first words of each question, and writes the rest.
_FIRST_WORDS = [
    "What is the", "What is the name of the", "What is a", "What are the", "What", "Who", "Who was",
    "Which", "Where is", "When did", "How many", "How do you", "Why", "Name", "Write", "List",
]  # fmt: skip
# An encoder-decoder model cannot go on from first words, so it is asked for a question instead.
_SUBJECTS = [
    "animals", "art", "books", "cities", "computers", "countries", "food", "health", "history",
    "language", "money", "music", "numbers", "science", "space", "sport",
]  # fmt: skip
_REQUEST = "{title}\n{sentence}\n\nWrite one short question that this text answers."
_QUESTION_WORDS = ["What", "Which", "Who", "What", "When", "How"]
_SENTENCES_A_PART = 32
_SENTENCE_END = re.compile(r"(?<=\?)|(?<=[.!])\s|\n")


def own_samples(
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    count: int,
    seed: Seed,
    *,
    max_tokens: int,
    chat_template: bool,
    limit: int = 16,
    prompts: Sequence[Example] = (),
    system: str = "",
) -> list[Example]:
    """Up to `count` prompts with the model's replies, each of at most `limit` tokens.

    Half are drawn from any `prompts`. Of the rest, every second one follows the `system` prompt.
    Repeated samples are left out, and so are empty and looping ones if there are others.
    """
    with tqdm.external_write_mode():  # above a training bar, and not inside it
        say(f"The model writes up to {count} samples of its own")
    writer = _Writer(model, tokenizer, seed, limit, max_tokens, chat_template)
    shuffled = draw(prompts, len(prompts), (*seed, "given"))
    samples = writer.replies(list(islice(cycle(shuffled), math.ceil(count / 2))), temperature=1)
    if not chat_template and not model.config.is_encoder_decoder:
        samples += writer.free_texts(math.ceil((count - len(samples)) / 2))
    texts = [as_asked(text, chat_template) for text in writer.questions(count - len(samples))]
    asked = prompt_examples(tokenizer, texts[0::2], chat_template, writer.room, system)
    asked += prompt_examples(tokenizer, texts[1::2], chat_template, writer.room)
    written = list(dict.fromkeys(samples + writer.replies(asked)))
    # If the model does nothing but loop, that is still what there is to keep of it.
    return [e for e in written if e.answer and not _is_looping(e.answer_ids)] or written


def questions_about(
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    count: int,
    max_tokens: int,
    facts: Sequence[tuple[str, str]],
    seed: Seed,
) -> list[Example]:
    """Up to `count` questions on each sentence, as chats. A fact is a title and a sentence.

    The answer to each is that sentence itself, so that the model can invent no fact.
    """
    writer = _Writer(model, tokenizer, seed, 24, max_tokens, chat_template=True)
    requests = [_REQUEST.format(title=title, sentence=fact).lstrip() for title, fact in facts]
    words = list(islice(cycle(_QUESTION_WORDS), count))
    openings = encode(tokenizer, words)
    starts = [ids + own for ids in encode_prompts(tokenizer, requests, True) for own in openings]
    written = writer.go_on(starts, temperature=0.5)  # at 1, a small model strays from the text
    pairs = []
    for ((_, fact), word), start, ids in zip(product(facts, words), starts, written, strict=True):
        if question := re.match(r"[^\n?？]{8,}[?？]", word + writer.text_after(start, ids)):
            pairs.append(Example(question[0], fact))
    return answered_examples(tokenizer, list(dict.fromkeys(pairs)), writer.room)


def in_parts(
    write: Callable[[Sequence[tuple[str, str]], Seed], list[Example]],
    windows: Sequence[Example],
    seed: Seed,
    path: Path,
) -> list[Example]:
    """Write the questions on a text's sentences, a few at a time, which a resumed run keeps."""
    facts = list(dict.fromkeys((w.prompt, fact) for w in windows for fact in w.sentences))
    parts, questions = path.with_name(f".{path.stem}-parts"), []
    with progress("write questions", len(facts), unit="sentence") as bar:
        for first in range(0, len(facts), _SENTENCES_A_PART):
            own = facts[first : first + _SENTENCES_A_PART]
            questions += saved_samples(
                parts / f"{first}.jsonl", partial(write, own, (*seed, first))
            )
            bar.update(len(own))
    questions = saved_samples(path, lambda: questions)
    if rank() == 0:
        shutil.rmtree(parts, ignore_errors=True)
    return questions


@dataclass
class _Writer:
    """Every process writes all the text, so that their number changes no batch and no rounding."""

    model: Model
    tokenizer: PreTrainedTokenizerBase
    seed: Seed
    limit: int
    max_tokens: int
    chat_template: bool

    @property
    def room(self) -> int:
        """The longest prompt after which `limit` more tokens fit the model's positions."""
        config = self.model.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or 2**20
        if self.limit >= positions / 2:
            fix = "lower --sample-tokens, or pass --own-samples 0"
            raise InputError(
                f"the model's {positions} positions are too few for its samples; {fix}"
            )
        return positions - self.limit

    def go_on(self, starts: Sequence[Sequence[int]], temperature: float) -> list[list[int]]:
        """Each start's next tokens. At temperature 0 they are the likeliest ones."""
        starts = [tuple(start[-self.room :]) for start in starts]
        seeds = [(*self.seed, row) for row in range(len(starts))]
        end = self.tokenizer.eos_token_id
        return gather(
            sample(self.model, starts, seeds, self.limit, end, self.max_tokens, temperature)
        )[0]

    def text_of(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=True)).strip()

    def free_texts(self, count: int) -> list[Example]:
        start = Example("", "", prompt_ids=(text_start(self.tokenizer),))
        return self.replies([start] * count, temperature=1)

    def questions(self, count: int) -> list[str]:
        """Short questions. None is among those that a run's verdict is taken on.

        The model writes twice as many, since the long ones are often cut off or make no sense.
        """
        if self.model.config.is_encoder_decoder:
            cues = [f"Write a question about {s}." for s in islice(cycle(_SUBJECTS), 2 * count)]
            starts = encode_prompts(self.tokenizer, cues, self.chat_template)
            texts = [self.text_of(ids) for ids in self.go_on(starts, temperature=1)]
        else:
            texts = self._finished(list(islice(cycle(_FIRST_WORDS), 2 * count)))
        firsts = dict.fromkeys(_SENTENCE_END.split(text)[0] for text in texts)
        questions = [sentence for sentence in firsts if sentence and not is_built_in(sentence)]
        questions = questions or _FIRST_WORDS
        return sorted(questions, key=lambda text: (len(text.split()) < 4, len(text)))[:count]

    def _finished(self, first_words: Sequence[str]) -> list[str]:
        """What the model makes of a user's turn that has begun with these words."""
        unlike = [as_asked(text, self.chat_template) for text in ("What", "how")]
        one, other = encode_prompts(self.tokenizer, unlike, self.chat_template)
        closing = len(commonprefix([one[::-1], other[::-1]]))  # the tokens after a user's words
        texts = [as_asked(words, self.chat_template) for words in first_words]
        prompts = encode_prompts(self.tokenizer, texts, self.chat_template)
        starts = [ids[: len(ids) - closing] for ids in prompts]
        written = map(self.text_after, starts, self.go_on(starts, temperature=1))
        return [words + rest for words, rest in zip(first_words, written, strict=True)]

    def text_after(self, start: Sequence[int], ids: Sequence[int]) -> str:
        """The text that `ids` add to `start`, with its leading space, up to any control token."""
        rest = takewhile(lambda token: token not in self.control, ids)
        return self.text_of([*start, *rest]).removeprefix(self.text_of(start))

    @cached_property
    def control(self) -> set[int]:
        return {i for i, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    def replies(self, asked: Sequence[Example], temperature: float = 0) -> list[Example]:
        replies = self.go_on([example.prompt_ids for example in asked], temperature)
        return [
            Example(e.prompt, self.text_of(ids), prompt_ids=e.prompt_ids, answer_ids=tuple(ids))
            for e, ids in zip(asked, replies, strict=True)
        ]


def _is_looping(ids: Sequence[int]) -> bool:
    """Whether most of a text's runs of three tokens have come before in it."""
    trigrams = list(zip(ids, ids[1:], ids[2:], strict=False))
    return len(set(trigrams)) < len(trigrams) / 2


def saved_samples(path: Path, write_anew: Callable[[], list[Example]] = list) -> list[Example]:
    """The samples in a JSON Lines file, which the first process fills if it is absent."""
    try:
        rows = [json.loads(line) for line in broadcast_file(path).splitlines()]
        samples = [
            Example(
                row["prompt"],
                row["answer"],
                prompt_ids=tuple(row["prompt_ids"]),
                answer_ids=tuple(row["answer_ids"]),
            )
            for row in rows
        ]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged; delete it, and it is sampled again") from None
    if not samples and (samples := write_anew()):
        fields = ("prompt", "answer", "prompt_ids", "answer_ids")
        rows = [{name: getattr(example, name) for name in fields} for example in samples]
        write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return samples
