"""The BERT forgetting study in one file: does training on image captions make BERT worse at a task?

    python data_prep.py download glue --out data/glue
    python data_prep.py download coco --out data/coco
    python examples/minimal_bert.py data/glue/MRPC data/coco/captions_val2017.json [MODEL]

The task is MRPC, from the GLUE benchmark: say whether two sentences mean the same. The arguments
are its folder, and a file of image captions from the COCO data set. The script

1. fine-tunes the pretrained BERT on MRPC, and scores it;
2. goes back to the pretrained BERT, and trains it to predict hidden tokens of the captions;
3. fine-tunes that BERT on MRPC in the same way, and scores it.

On an H100 it took a minute, and scored 81.9 and then 81.6. Expect hours on a CPU. The captions
are too few to change this score much. A small gap can be luck, so try other seeds. The file
needs only torch and transformers. docs/bert.md has the full study, after Peng and Tayefeh (2025).
"""

import json
import random
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from transformers import (
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BatchEncoding,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SEED, MAX_TOKENS = 0, 128
TASK_EPOCHS, TASK_BATCH, TASK_LR = 4, 32, 2e-5
# Small batches make BERT forget facts, whatever the text. One of 256 needs 8 GiB or more.
CAPTION_EPOCHS, CAPTION_BATCH, CAPTION_LR = 1, 256, 2e-5
Pair = tuple[str, str, int]  # two sentences, and 1 if they mean the same or 0 if they do not


def read_pairs(path: Path) -> list[Pair]:
    """Read a file of MRPC. Its quotation marks are plain text, so a CSV reader would misread it."""
    _header, *lines = path.read_text(encoding="utf-8").strip().split("\n")
    rows = [line.split("\t") for line in lines]
    return [(first, second, int(label)) for label, _, _, first, second in rows]


def read_captions(path: Path) -> list[str]:
    annotations = json.loads(path.read_text(encoding="utf-8"))["annotations"]
    return [annotation["caption"].strip() for annotation in annotations]


def encode_pairs(tokenizer: PreTrainedTokenizerBase, pairs: list[Pair]) -> BatchEncoding:
    texts = [(first, second) for first, second, _ in pairs]
    batch = tokenizer(texts, padding=True, truncation=True, max_length=MAX_TOKENS)
    batch["labels"] = [label for _, _, label in pairs]
    return batch.convert_to_tensors("pt")


def mask_captions(tokenizer: PreTrainedTokenizerBase, captions: list[str]) -> BatchEncoding:
    """Choose 15% of the tokens for the model to predict, as in BERT's pretraining."""
    batch = tokenizer(captions, padding=True, truncation=True, max_length=MAX_TOKENS)
    ids = batch.convert_to_tensors("pt")["input_ids"]
    is_special = torch.isin(ids, torch.tensor(tokenizer.all_special_ids))  # such as padding
    is_chosen = (torch.rand(ids.shape) < 0.15) & ~is_special
    batch["labels"] = torch.where(is_chosen, ids, -100)  # the loss ignores the label -100

    # Of the chosen tokens, 80% become [MASK], 10% become a random token, and 10% stay as they are.
    luck = torch.rand(ids.shape)
    is_random = is_chosen & (luck >= 0.8) & (luck < 0.9)
    ids = torch.where(is_random, torch.randint_like(ids, len(tokenizer)), ids)
    batch["input_ids"] = torch.where(is_chosen & (luck < 0.8), tokenizer.mask_token_id, ids)
    return batch


def shuffled_batches(rows: list, epochs: int, size: int) -> list[list]:
    """Return the batches of all epochs. Steps 1 and 3 get the same ones, in the same order."""
    generator, batches = random.Random(SEED), []
    for _ in range(epochs):
        order = generator.sample(rows, len(rows))
        batches += [order[i : i + size] for i in range(0, len(rows), size)]
    return batches


def train(
    model: PreTrainedModel, batches: list[list], encode: Callable, lr: float, decay: bool
) -> None:
    """Train all the weights. With `decay`, the learning rate falls in a straight line to zero.

    A falling rate is usual for fine-tuning. The captions are trained on at a constant rate.
    """
    model.train()
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    for step, rows in enumerate(batches):
        if decay:
            optimizer.param_groups[0]["lr"] = lr * (1 - step / len(batches))
        loss = model(**encode(rows).to(DEVICE)).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step + 1} of {len(batches)}: loss {loss.item():.3f}", flush=True)


@torch.no_grad()
def accuracy(model: PreTrainedModel, pairs: list[Pair], encode: Callable) -> float:
    model.eval()
    right = 0
    for start in range(0, len(pairs), TASK_BATCH):
        batch = encode(pairs[start : start + TASK_BATCH]).to(DEVICE)
        right += (model(**batch).logits.argmax(-1) == batch["labels"]).sum().item()
    return 100 * right / len(pairs)


def main(mrpc: str, coco: str, model_name: str = "google-bert/bert-base-uncased") -> None:
    train_pairs, dev_pairs = read_pairs(Path(mrpc, "train.tsv")), read_pairs(Path(mrpc, "dev.tsv"))
    captions = read_captions(Path(coco))
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    encode, mask = partial(encode_pairs, tokenizer), partial(mask_captions, tokenizer)
    bert = AutoModelForMaskedLM.from_pretrained(model_name).to(DEVICE)

    def fine_tuned_accuracy() -> float:
        """Fine-tune a copy of `bert` as it is now, and score the copy on the pairs of dev.tsv."""
        torch.manual_seed(SEED)  # both fine-tunings start with the same random output layer
        classifier = AutoModelForSequenceClassification.from_pretrained(model_name).to(DEVICE)
        # Copy the weights of `bert` into the classifier. A classifier has one more pretrained
        # layer, the pooler, which `bert` lacks. strict=False leaves that layer as it was loaded.
        classifier.base_model.load_state_dict(bert.base_model.state_dict(), strict=False)
        batches = shuffled_batches(train_pairs, TASK_EPOCHS, TASK_BATCH)
        train(classifier, batches, encode, TASK_LR, decay=True)
        return accuracy(classifier, dev_pairs, encode)

    print("1. Fine-tuning the pretrained BERT on MRPC")
    before = fine_tuned_accuracy()
    print(f"2. Training the pretrained BERT on {len(captions)} captions")
    batches = shuffled_batches(captions, CAPTION_EPOCHS, CAPTION_BATCH)
    train(bert, batches, mask, CAPTION_LR, decay=False)
    print("3. Fine-tuning that BERT on MRPC")
    after = fine_tuned_accuracy()
    print(f"MRPC accuracy: {before:.1f} before training on captions, {after:.1f} after")


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
