"""The BERT study's control in plain Transformers, as a check on bert_forgetting/control.py.

    python docs/bert-study/plain_control.py sentences.txt runs/plain

It trains BERT on a file with one WikiText sentence on each line, and saves the model in the given
folder. It uses no code of this project.
"""

import itertools
import random
import re
import sys
from pathlib import Path

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer, DataCollatorForLanguageModeling

STEPS, TOKENS = 766, 420  # a step gets about as many tokens as 32 captions have
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def main(sentences: str, out: str, model_name: str = "google-bert/bert-base-uncased") -> None:
    torch.manual_seed(0)
    lines = Path(sentences).read_text(encoding="utf-8").split("\n")
    # WikiText marks its headings with =, rare words with <unk>, and some punctuation with @.
    lines = [re.sub(r" @([-,.])@ ", r"\1", line).replace("<unk>", "").strip() for line in lines]
    texts = list(dict.fromkeys(line for line in lines if line and not line.startswith("=")))
    random.Random(0).shuffle(texts)
    stream = itertools.cycle(texts)

    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForMaskedLM.from_pretrained(model_name).to(DEVICE).train()
    mask = DataCollatorForLanguageModeling(tokenizer)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-5, fused=True)
    for step in range(STEPS):
        rows: list[list[int]] = []
        while sum(map(len, rows)) < TOKENS:
            rows.append(tokenizer(next(stream)).input_ids)
        batch = mask([{"input_ids": row} for row in rows]).to(DEVICE)
        optimizer.zero_grad()
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        print(f"step {step + 1} of {STEPS}: {len(rows)} sentences", flush=True)
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
