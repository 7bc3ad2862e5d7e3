"""All of I-LoRA (interpolation-based LoRA) in one file, beside plain fine-tuning.

    python examples/minimal.py [the name of a Hugging Face model]

A model that is fine-tuned on a new task tends to lose the tasks that it learned before. This script
makes up three tasks, and prints the model's score on all of them after it has learned each one.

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
the project's main script, ilora.py, and uses the same random seeds.
"""

import copy
import itertools
import math
import random
import sys

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH_SIZE, LR, WARMUP, TEST_SIZE = 8, 2e-3, 0.2, 20  # LR is reached after 20% of a task
WORDS = ["dog cat horse lion sheep tiger wolf", "red blue green pink black white brown"]
WORDS += ["apple banana lemon cherry grape peach pear"]
Examples = list[tuple[list[int], list[int]]]  # the tokens of each prompt and its answer


def draw(items: list, count: int, *seed: int | str) -> list:
    """Pick `count` of the items at random.

    All further arguments together are the seed, so the same arguments always pick the same items.
    """
    return random.Random(repr(seed)).sample(items, min(count, len(items)))


def make_stream(tokenizer: PreTrainedTokenizerBase, size: int = 260) -> dict[str, Examples]:
    """Make three tasks, which ask for the first, the second and the last word of a list.

    One prompt is "List: pear dog red\\nThe second word:", and its answer is " dog". The tasks
    use the same lists and want different answers, so each tends to overwrite the one before.
    """
    lists = draw(list(itertools.product(*map(str.split, WORDS))), size, "lists")
    lists = [draw(list(words), 3, "order", n) for n, words in enumerate(lists)]
    stream: dict[str, Examples] = {"first": [], "second": [], "last": []}
    for (place, name), words in itertools.product(enumerate(stream), lists):
        prompt = tokenizer.encode(f"List: {' '.join(words)}\nThe {name} word:")
        answer = tokenizer.encode(f" {words[place]}", add_special_tokens=False)
        stream[name].append((prompt, [*answer, tokenizer.eos_token_id]))
    return stream


def padded(rows: list[list[int]], value: int) -> torch.Tensor:
    """Pad the rows on the right. No mask is needed, since a token sees only those before it."""
    tensors = [torch.tensor(row) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=value).to(DEVICE)


def inputs(batch: Examples) -> dict[str, torch.Tensor]:
    """Build the model's inputs. The loss ignores the label -100, so it covers the answers alone."""
    ids = [prompt + answer for prompt, answer in batch]
    labels = [[-100] * len(prompt) + answer for prompt, answer in batch]
    return {"input_ids": padded(ids, 0), "labels": padded(labels, -100)}


def hidden_states(model: torch.nn.Module, batch: Examples) -> torch.Tensor:
    """Return the last layer's output at every token but the padding. The paper calls it f_o."""
    ids = padded([prompt + answer for prompt, answer in batch], -1)  # -1 marks the padding
    return model(ids.clamp(min=0), output_hidden_states=True).hidden_states[-1][ids >= 0]


@torch.no_grad()
def accuracy(model: torch.nn.Module, examples: Examples) -> float:
    """Return the percentage of examples where the model would write exactly the right answer.

    That is so when each token of the answer is the likeliest one, which one forward pass shows.
    """
    batch = inputs(examples)
    # The logits at one position predict the token at the next.
    guesses, labels = model(batch["input_ids"]).logits[:, :-1].argmax(-1), batch["labels"][:, 1:]
    return 100 * ((guesses == labels) | (labels == -100)).all(1).float().mean().item()


def learn(
    model_name: str, stream: dict[str, Examples], fraction: float, beta: float, gamma: float = 1
) -> tuple[torch.nn.Module, list[list[float]]]:
    """Learn the tasks in turn, and keep `fraction` of each in the replay buffer.

    Returns the slow learner, and its scores: after each task, one row with a score for every task.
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
    k, scores = 0, []  # k counts the steps of all tasks together

    for t, (name, examples) in enumerate(stream.items()):  # 2: for each task
        train = examples[TEST_SIZE:]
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
            if replay_buffer:  # 8: it takes a small batch x_m of its own, of old examples alone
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
        replay_buffer += draw(train, round(fraction * len(train)), 0, "keep", name)  # 16: M grows
        scores.append([accuracy(slow, task[:TEST_SIZE]) for task in stream.values()])
    return slow, scores  # 17: all tasks are learned


def main(model_name: str = "HuggingFaceTB/SmolLM2-135M") -> None:
    stream = make_stream(AutoTokenizer.from_pretrained(model_name))
    # With no replay buffer and β = 0, the slow learner equals the fast one. That is plain LoRA.
    for method, fraction, beta in [("plain tuning", 0, 0), ("I-LoRA", 0.1, 0.9)]:
        print(f"\nLearning three tasks in turn by {method}", flush=True)
        _, scores = learn(model_name, stream, fraction, beta)
        print(f"{'% right on':14}", *(f"{name:>6}" for name in stream))
        for name, row in zip(stream, scores, strict=True):
            print(f"after {name:8}", *(f"{score:6.0f}" for score in row))


if __name__ == "__main__":
    main(*sys.argv[1:])
