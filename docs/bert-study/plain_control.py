"""The BERT study's control in plain Transformers, as a check on bert_forgetting/control.py.

    python docs/bert-study/plain_control.py sentences.txt runs/plain

It trains BERT for 100 steps on a file with one WikiText sentence on each line, and saves the model
in the given folder. It uses no code of this project, and no sentence twice.
"""

import random
import re
import sys
from pathlib import Path

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer, DataCollatorForLanguageModeling

STEPS, TOKENS = 100, 420  # a step gets about as many tokens as 32 captions have


def main(sentences: str, out: str, model_name: str = "google-bert/bert-base-uncased") -> None:
    torch.manual_seed(0)
    lines = Path(sentences).read_text(encoding="utf-8").split("\n")
    # WikiText marks its headings with =, rare words with <unk>, and some punctuation with @.
    lines = [re.sub(r" @([-,.])@ ", r"\1", line).replace("<unk>", "").strip() for line in lines]
    texts = list(dict.fromkeys(line for line in lines if line and not line.startswith("=")))
    random.Random(0).shuffle(texts)
    unused = iter(texts)

    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForMaskedLM.from_pretrained(model_name).train()
    mask = DataCollatorForLanguageModeling(tokenizer)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-5, fused=True)
    for step in range(STEPS):
        rows: list[list[int]] = []
        while sum(map(len, rows)) < TOKENS:
            rows.append(tokenizer(next(unused)).input_ids)
        # The short and the long sentences go in separately, since padding costs time.
        rows.sort(key=len)
        cut = 2 * len(rows) // 3
        parts = [mask([{"input_ids": row} for row in part]) for part in (rows[:cut], rows[cut:])]
        counts = [(part["labels"] != -100).sum() for part in parts]
        optimizer.zero_grad()
        for part, count in zip(parts, counts, strict=True):
            if count:
                (model(**part).loss * count / sum(counts)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        print(f"step {step + 1} of {STEPS}: {len(rows)} sentences", flush=True)
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
