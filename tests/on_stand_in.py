"""python on_stand_in.py PLAN.json REPORT.json: the stand-in's half of test_accelerator.py."""

import gc
import json
import sys
import traceback
from functools import partial
from pathlib import Path

import stand_in
import torch
from peft import LoraConfig, get_peft_model
from support import generate, make_tokenizer, parse, prepare, script
from transformers import AutoModelForCausalLM, LlamaConfig

import causal_lm
from analysis.common import peers, workloads
from ilora_core.model import decoding, learners, sampling


def counted(work):
    stand_in.counts.clear()
    stand_in.sites.clear()
    work()
    counts = stand_in.counts
    return {
        "operations": counts["ops"],
        "waits": counts["sync"] + counts["upload"],
        "attention": {k: counts[f"sdpa {k}"] for k in ("flash", "efficient", "math")},
        "sites": dict(stand_in.sites),
    }


def count_work(task):
    """A Llama of 32 layers on 16 examples of a task's lengths, ours beside stock."""
    args = parse("--device", "gpu:0", "--dtype", "bfloat16", "--micro-batch-tokens", 16384)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 264}

    def llama():
        torch.manual_seed(0)
        config = LlamaConfig(num_hidden_layers=32, eos_token_id=1, **sizes)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(stand_in.DEVICE)

    ours, stock = (
        get_peft_model(model, LoraConfig(r=2)).eval() for model in (prepare(llama(), args), llama())
    )
    batch = workloads._random_task(task, 264, args).train[::4]

    def our_text(tokens):
        args.max_answer_tokens = tokens
        return counted(lambda: list(generate(ours, make_tokenizer(), args, batch)))

    def stock_text(tokens):
        prompts = peers._inputs([example.prompt_ids for example in batch], stand_in.DEVICE, "left")
        return counted(lambda: stock.generate(**prompts, max_new_tokens=tokens, pad_token_id=1))

    def stock_step():
        stock(**peers._labelled(stock, batch), use_cache=False).loss.backward()

    return {
        "training": [
            counted(lambda: causal_lm.answer_loss(ours, batch).backward()),
            counted(stock_step),
        ],
        "prefill": [our_text(1), stock_text(1)],
        "two more tokens": [our_text(3), stock_text(3)],
    }


def with_less_memory(argv):
    """Run ilora.py, and again with a third of the memory that its passes took."""
    memory, refusals = stand_in.memory, {}
    decoding._NOISE_WINDOWS = 2**10  # the usual table of noise outweighs a tiny model's passes
    gc.collect()
    memory.peak = before = memory.used
    script("ilora").main([*argv, "--device", "gpu:0"])
    gc.collect()
    memory.cap = memory.used + (memory.peak - before) / 3
    for name, module in {
        "add_gradient": causal_lm,
        "sample": sampling,
        "generate": learners,
    }.items():
        setattr(module, name, partial(counting_refusals, getattr(module, name), name, refusals))
    script("ilora").main([*argv[:-1], f"{argv[-1]}-capped", "--device", "gpu:0"])
    return refusals


def counting_refusals(function, name, refusals, *args, **options):
    before = stand_in.memory.refusals
    result = function(*args, **options)
    result = list(result) if name == "generate" else result
    refusals[name] = refusals.get(name, 0) + stand_in.memory.refusals - before
    return result


if __name__ == "__main__":
    stand_in.install()
    plan, report = json.loads(Path(sys.argv[1]).read_text()), {}
    for task in plan["tasks"]:
        report[task] = count_work(task)
    for label, (name, *argv) in plan["runs"].items():
        try:
            report[label] = counted(lambda: script(name).main([*argv, "--device", "gpu:0"]))  # noqa: B023
        except Exception:
            report[label] = {"error": traceback.format_exc()}
    report["chat"] = with_less_memory(plan["chat"])
    Path(sys.argv[2]).write_text(json.dumps(report))
