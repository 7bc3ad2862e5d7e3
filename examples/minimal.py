"""All of I-LoRA (interpolation-based LoRA) in one file, beside plain fine-tuning and replay.

    python examples/minimal.py  # three made-up tasks
    python examples/minimal.py MODEL --data DIR --out RESULTS

A model that is fine-tuned on a new task tends to lose the tasks that it learned before. This script
learns tasks in turn, and prints the model's score on all of them after each one. It uses nothing
else of the project, so you can copy it and make it yours.

LoRA (low-rank adaptation) is a cheap way to fine-tune. It freezes a weight matrix W, and uses
W + (alpha / r)·B·A in its place. A has only r rows and B only r columns, so the two are tiny beside
W, and they are all that is trained. alpha is a fixed scale. B starts at zero, so training starts
from the original model.

I-LoRA adds three things to LoRA:

- A replay buffer M keeps some examples of each finished task, and mixes them into later tasks.
- There are two copies of the LoRA weights. The optimiser trains the fast learner θ^w. The slow
  learner θ^l is an exponential moving average (EMA) of it: after each step, it becomes β times its
  own weights plus 1 − β times the fast learner's. The slow learner is the one that is scored.
- On examples from the buffer, a second loss keeps the fast learner's hidden states near the slow
  learner's. It is their mean squared error (MSE), and γ is its weight.

The numbers in the comments are the lines of Algorithm 1 in "Analyzing and Reducing Catastrophic
Forgetting in Parameter Efficient Tuning" (2024). That paper calls the fast learner the working
memory and the slow one the long-term memory, hence θ^w and θ^l. This file takes the same steps as
the project's main script, `ilora.py --no-logit-adjustment`, and uses the same random seeds.
"""

import argparse
import copy
import csv
import itertools
import json
import math
import random
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH_SIZE, LR, WARMUP = 8, 2e-3, 0.2  # LR is reached after 20% of a task, and suits a small model
# For each method: the fraction of a task that is kept for replay, β and γ. With β = 0 the slow
# learner equals the fast one.
METHODS = {"plain-tuning": (0, 0, 0), "replay": (0.1, 0, 0), "I-LoRA": (0.1, 0.9, 1)}
WORDS = ["dog cat horse lion sheep tiger wolf", "red blue green pink black white brown"]
WORDS += ["apple banana lemon cherry grape peach pear"]
Rows = list[tuple[str, str]]  # each prompt and its answer
Stream = dict[str, tuple[Rows, Rows]]  # for each task, its training rows and its test rows
Examples = list[tuple[list[int], list[int]]]  # the tokens of each prompt and its answer


def draw(items: list, count: int, *seed: int | str) -> list:
    """Pick `count` of the items at random.

    All further arguments together are the seed, so the same arguments always pick the same items.
    """
    return random.Random(repr(seed)).sample(items, min(count, len(items)))


def make_stream(size: int = 260) -> Stream:
    """Make three tasks, which ask for the first, the second and the last word of a list.

    One prompt is "List: pear dog red\\nThe second word:", and its answer is "dog". The tasks
    use the same lists and want different answers, so each tends to overwrite the one before.
    """
    lists = draw(list(itertools.product(*map(str.split, WORDS))), size, "lists")
    lists = [draw(list(words), 3, "order", n) for n, words in enumerate(lists)]
    stream = {}
    for place, name in enumerate(["first", "second", "last"]):
        rows = [(f"List: {' '.join(words)}\nThe {name} word:", words[place]) for words in lists]
        stream[name] = rows[20:], rows[:20]
    return stream


def read_rows(path: Path) -> Rows:
    """Read a file with a row such as {"prompt": "Is it open?", "answer": "Yes."} on each line."""
    if not path.is_file():
        sys.exit(f"error: {path} is missing; a task's folder needs train.jsonl and test.jsonl")
    rows = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            if line.strip():
                row = json.loads(line)
                rows.append((row["prompt"].lstrip(), row["answer"].strip()))
        except (ValueError, LookupError, TypeError, AttributeError):
            sys.exit(f'error: {path}, line {number}: write {{"prompt": "...", "answer": "..."}}')
    return [(prompt, answer) for prompt, answer in rows if prompt and answer]


def read_stream(folder: Path, names: Sequence[str] | None) -> Stream:
    """Read each task from NAME/train.jsonl and NAME/test.jsonl, or else from NAME.jsonl."""
    paths = {path.stem: path for path in folder.glob("[!.]*.jsonl")}
    paths |= {path.parent.name: path.parent for path in folder.glob("*/*.jsonl")}
    if not paths or "test" in paths or set(names or []) - paths.keys():
        sys.exit(f"error: {folder} must hold NAME/train.jsonl or NAME.jsonl for each of --tasks")
    stream = {}
    for name in names or sorted(paths):
        if paths[name].is_dir():
            train, test = (read_rows(paths[name] / f"{split}.jsonl") for split in ("train", "test"))
        else:  # a tenth of the rows is held out
            train = read_rows(paths[name])
            test = draw(train, math.ceil(len(train) / 10), "test", name)
        scored = {prompt for prompt, _ in test}
        train = [(prompt, answer) for prompt, answer in train if prompt not in scored]
        if not train or not test:
            sys.exit(f"error: {paths[name]} needs test rows, and other rows to train on; add some")
        stream[name] = train, test
    return stream


def tokenize(tokenizer: PreTrainedTokenizerBase, rows: Rows) -> Examples:
    """An answer follows its prompt after a space, and the end token teaches the model to stop."""
    examples = []
    for prompt, answer in rows:
        spaced = answer if prompt[-1].isspace() else f" {answer}"
        answer_ids = tokenizer.encode(spaced, add_special_tokens=False, split_special_tokens=True)
        prompt_ids = tokenizer.encode(prompt, split_special_tokens=True)
        examples.append((prompt_ids, [*answer_ids, tokenizer.eos_token_id]))
    return examples


def padded(rows: list[list[int]], value: int, side: str = "right") -> torch.Tensor:
    """Padding on the right needs no mask, since a token sees only those before it."""
    tensors = [torch.tensor(row) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side).to(
        DEVICE
    )


def inputs(batch: Examples) -> dict[str, torch.Tensor]:
    """Build the model's inputs. The loss ignores the label -100, so it covers the answers alone."""
    ids = [prompt + answer for prompt, answer in batch]
    labels = [[-100] * len(prompt) + answer for prompt, answer in batch]
    return {"input_ids": padded(ids, 0), "labels": padded(labels, -100)}


def hidden_states(model: torch.nn.Module, batch: Examples) -> torch.Tensor:
    """Return the last layer's output at every token but the padding. The paper calls it f_o."""
    ids = padded([prompt + answer for prompt, answer in batch], -1)  # -1 marks the padding
    return model(ids.clamp(min=0), output_hidden_states=True).hidden_states[-1][ids >= 0]


def predict(model: Any, tokenizer: PreTrainedTokenizerBase, rows: Rows) -> list[str]:
    """Return the model's answer to each prompt. It always writes its likeliest token."""
    examples, end, answers = tokenize(tokenizer, rows), tokenizer.eos_token_id, []
    greedy = {"do_sample": False, "eos_token_id": end, "pad_token_id": end}
    greedy["max_new_tokens"] = max(len(answer) for _, answer in examples)
    for start in range(0, len(examples), 32):
        ids = padded([prompt for prompt, _ in examples[start : start + 32]], -1, side="left")
        output = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), **greedy)
        answers += tokenizer.batch_decode(output[:, ids.shape[1] :], skip_special_tokens=True)
    return [answer.strip() for answer in answers]


def learn(
    model_name: str, tasks: dict[str, Examples], fraction: float, beta: float, gamma: float
) -> Iterator[torch.nn.Module]:
    """Learn the tasks in turn, in one pass each, and keep `fraction` of each in the replay buffer.

    Yields the slow learner after each task.
    """
    base = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    torch.manual_seed(0)
    # PEFT freezes the model, and adds A and B to the query and value matrices of its attention.
    fast = get_peft_model(base, LoraConfig(r=8, lora_alpha=16)).to(DEVICE)
    fast.eval()  # no dropout, so that the two learners can be compared; the model still trains
    slow = copy.deepcopy(fast)  # ilora.py saves memory by copying only the LoRA weights
    theta_w = [weight for weight in fast.parameters() if weight.requires_grad]
    theta_l = [weight for weight in slow.parameters() if weight.requires_grad]
    replay_buffer: Examples = []  # 1: the buffer M starts empty
    k = 0  # it counts the steps of all tasks together

    for t, (name, train) in enumerate(tasks.items()):  # 2: for each task
        pool = train + replay_buffer
        pool = draw(pool, len(pool), 0, t, "epoch", 0)  # drawing all of them shuffles them
        steps = math.ceil(len(pool) / BATCH_SIZE)
        warmup_steps = max(round(WARMUP * steps), 1)
        optimizer = torch.optim.AdamW(theta_w, weight_decay=0)

        for step in range(steps):  # 3: for each step
            # 4: the first loss teaches the answers of this task and of the replayed examples
            batch = pool[step * BATCH_SIZE : (step + 1) * BATCH_SIZE]  # 5: from the task and M
            cross_entropy = fast(**inputs(batch)).loss  # 6: L_CE, the cross-entropy

            mse = torch.zeros(())  # 7: the second loss, which is zero during the first task
            if replay_buffer and gamma:  # 8: it takes a small batch x_m of old examples alone
                recalled = draw(replay_buffer, BATCH_SIZE // 4, 0, "recall", t, step)
                with torch.no_grad():
                    z = hidden_states(slow, recalled)  # 9: z_m = f_o(x_m; θ^l)
                mse = F.mse_loss(hidden_states(fast, recalled), z)  # 10: L_MSE

            optimizer.zero_grad()  # 11: update both learners
            (cross_entropy + gamma * mse).backward()  # 12: L = L_CE + γ·L_MSE
            torch.nn.utils.clip_grad_norm_(theta_w, 1.0)
            optimizer.param_groups[0]["lr"] = LR * min(1, (step + 1) / warmup_steps)
            optimizer.step()  # 13: θ^w ← θ^w − η·∇L, here by AdamW
            k += 1
            # β rises as 0, 1/2, 2/3, ... up to `beta`, so the untrained weights never count.
            kept = min(1 - 1 / k, beta)
            for slow_weight, fast_weight in zip(theta_l, theta_w, strict=True):
                slow_weight.data.lerp_(fast_weight.data, 1 - kept)  # 14: θ^l ← β·θ^l + (1−β)·θ^w
        # 15: the task's steps end
        count = max(round(fraction * len(train)), 1) if fraction else 0
        replay_buffer += draw(train, count, 0, "keep", name)  # 16: M grows
        yield slow  # 17: after the last task, this is the result


def score(predictions: list[str], rows: Rows, path: Path) -> float:
    """Return the percentage of exactly right answers, and save the answers for other metrics."""
    records = [
        {"prompt": prompt, "answer": answer, "prediction": prediction}
        for (prompt, answer), prediction in zip(rows, predictions, strict=True)
    ]
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return 100 * fmean(record["prediction"] == record["answer"] for record in records)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    add = parser.add_argument
    add("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M", help="its name, or its folder")
    add("--data", type=Path, help="folder with NAME/train.jsonl and test.jsonl for each task")
    add("--tasks", nargs="+", metavar="NAME", help="the tasks in order (default: sorted by name)")
    about = "new folder for the answers and the scores (default: one under runs/)"
    add("--out", type=Path, default=time.strftime("runs/minimal-%Y%m%d-%H%M%S"), help=about)
    args = parser.parse_args(argv)
    if args.out.exists() and (args.out.is_file() or any(args.out.iterdir())):
        sys.exit(f"error: --out {args.out} is not an empty folder; choose a new one")
    stream = read_stream(args.data, args.tasks) if args.data else make_stream()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tasks = {name: tokenize(tokenizer, train) for name, (train, _) in stream.items()}

    for method, settings in METHODS.items():
        print(f"\nLearning the tasks in turn by {method}")
        print(f"{'% right on':20}", *(f"{name:>10}" for name in stream), flush=True)
        folder, matrix = args.out / method, []
        folder.mkdir(parents=True)
        learners = zip(stream, learn(args.model, tasks, *settings), strict=True)
        for stage, (learned, model) in enumerate(learners, 1):
            scores = [
                score(predict(model, tokenizer, test), test, folder / f"{stage}-{name}.jsonl")
                for name, (_, test) in stream.items()
            ]
            print(f"after {learned:14}", *(f"{value:10.0f}" for value in scores), flush=True)
            matrix.append([learned, *scores])
        with (folder / "scores.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([["after", *stream], *matrix])
    print(f"\nFor Acc and BWT, type: python eval.py matrix {folder / 'scores.csv'}")
    print(f"For other metrics, give a .jsonl file of {folder} to: python eval.py predictions")


if __name__ == "__main__":
    main()
