"""Helpers that several test files use."""

import gc
import importlib
import itertools
import json
import multiprocessing
import os
import random
import re
import runpy
import signal
import socket
import string
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure
from peft import PeftModel
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForPreTraining,
    AutoModelForSeq2SeqLM,
    BertTokenizer,
    PreTrainedTokenizerFast,
)

import causal_lm
import data_prep
import eval
from bert_forgetting.common import demo, probes
from ilora_core.model import decoding
from ilora_core.model.loading import frozen_and_fast

ROOT = Path(__file__).parents[1]
FRONT_DOORS = ("data_prep", "eval", "causal_lm")
FOLDERS = ("ilora_core", "baselines", "analysis", "bert_forgetting", "examples")
SOURCES = sorted([*ROOT.glob("*.py"), *(p for f in FOLDERS for p in ROOT.glob(f"{f}/**/*.py"))])
SCRIPTS = ["ilora", *sorted(path.stem for path in ROOT.glob("baselines/*.py"))]
TRAINING_SCRIPTS = [name for name in SCRIPTS if name != "zero_shot"]
MLM_SCRIPTS = sorted(path.stem for path in ROOT.glob("bert_forgetting/mlm*.py"))
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
FORKSERVER = multiprocessing.get_context("forkserver")  # imports the libraries once for all
FORKSERVER.set_forkserver_preload(
    ["causal_lm", "eval", "matplotlib.figure", "peft.tuners.lora.bnb"]
    + ["transformers.models.llama.modeling_llama"]
)
# A tiny model gets nothing exactly right, so partial credit keeps the scores informative.
GRADED = ("--tasks", "copy:edit", "count:edit", "reverse:edit")

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
_WINDOWED = _LLAMA | {"head_dim": 8, "sliding_window": 8}
_WINDOWED |= {"layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 16},
    "gpt2": _SIZES | {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": _SIZES | {"intermediate_size": 48},
    "granite": _LLAMA | {"logits_scaling": 4.0, "embedding_multiplier": 3.0},
    "mistral": _LLAMA | {"sliding_window": 8},
    "gemma2": _WINDOWED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "gpt_oss": _WINDOWED | {"num_local_experts": 3, "num_experts_per_tok": 2},
    "bloom": _SIZES,
    "gpt_neo": _SIZES | {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "qwen3_5_text": _LLAMA
    | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8},
    "lfm2": _LLAMA | {"layer_types": ["conv", "full_attention"]},
}


def slow_except(cases, *quick):
    """The cases of a long sweep, of which CI runs the `quick` ones."""
    assert set(quick) <= set(cases)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


def make_tokenizer():
    """One token a byte, with Llama's start and end tokens, and one merge: two line breaks."""
    alphabet = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, [("Ċ", "Ċ")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def make_model(family, folder, speaks=None):
    """A random model. `speaks` narrows its output, so that it earns partial credit untrained."""
    if family == "t5":
        return _make_t5(folder, speaks)
    tokenizer = make_tokenizer()
    tokens = {"vocab_size": 264, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = AutoConfig.for_model(family, initializer_range=0.2, **tokens, **FAMILIES[family])
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("norm.weight"):  # all ones would hide a norm that forgets its weight
            weight.data += torch.linspace(-0.2, 0.2, len(weight))
    if speaks:
        model.lm_head.weight.data[list(set(range(264)) - set(tokenizer.encode(speaks)[1:]))] = 0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _make_t5(folder, speaks):
    """As in T5, a text ends with the end token, and the decoder starts from the padding token."""
    tokenizer = make_tokenizer()
    ending = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    tokenizer.backend_tokenizer.post_processor = ending
    tokenizer.bos_token, tokenizer.pad_token = None, "<s>"
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    tokens = {"vocab_size": 264, "pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}
    torch.manual_seed(0)
    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model("t5", **sizes, **tokens))
    if speaks:  # the head is the embedding too, so the other rows shrink and do not vanish
        model.shared.weight.data[list(set(range(264)) - set(tokenizer.encode(speaks)))] *= 0.1
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def make_wordpiece():
    """The generated text's words and the colours whole, and any other word letter by letter."""
    text = " ".join([*demo.captions(), *demo.general_text(), *probes.COLORS]).lower()
    letters = string.ascii_lowercase + string.digits
    pieces = {
        *re.findall(r"\w+", text),
        *letters,
        *string.punctuation,
        *(f"##{c}" for c in letters),
    }
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(pieces)]
    return BertTokenizer(vocab={piece: i for i, piece in enumerate(vocabulary)})


def make_encoder(family, folder, dropout=0.1):
    tokenizer = make_wordpiece()
    config = AutoConfig.for_model(
        family,
        **_SIZES,
        intermediate_size=48,
        hidden_dim=48,
        vocab_size=len(tokenizer),
        pad_token_id=0,
        max_position_embeddings=520,
        initializer_range=0.2,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    torch.manual_seed(0)
    auto_class = AutoModelForPreTraining if family == "bert" else AutoModelForMaskedLM  # a pooler
    auto_class.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def stock_masked_loss(model, tokens):
    """One text's summed loss, by Transformers' own labels."""
    labels = torch.full((1, len(tokens.ids)), -100)
    labels[0, tokens.positions] = torch.tensor(tokens.targets, dtype=torch.long)
    output = model(input_ids=torch.tensor([tokens.ids]), labels=labels)
    return output.loss * len(tokens.targets) if tokens.targets else 0 * output.logits.sum()


def toy_rows(task, count):
    rng, rows = random.Random(task), []
    for n in range(count):
        word = "".join(rng.choices("abcd", k=rng.randint(1, 5)))
        answer = {"copy": word, "count": str(len(word)), "reverse": word[::-1]}[task]
        rows.append({"prompt": f"{task} {n}: {word}\n=", "answer": answer})
    return rows


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def results(folder):
    return json.loads((folder / "results.json").read_text())


def script_path(name):
    return str(
        next(
            path
            for folder in (".", "baselines", "bert_forgetting")
            if (path := ROOT / folder / f"{name}.py").exists()
        )
    )


def script(name):
    return importlib.import_module(
        ".".join(Path(script_path(name)).relative_to(ROOT).with_suffix("").parts)
    )


def parse(*argv):
    parser = data_prep.FlagParser()
    data_prep.add_flags(parser)
    causal_lm.add_flags(parser)
    parser.set_defaults(max_prompt_tokens=512, max_answer_tokens=8, micro_batch_tokens=2048)
    return parser.parse_args([str(word) for word in argv])


def generate(model, tokenizer, args, examples, soft=None, settled=None):
    limits = args.max_answer_tokens, args.micro_batch_tokens
    return decoding.generate(model, tokenizer, examples, *limits, soft, settled)


def prepare(model, args):
    return frozen_and_fast(model, causal_lm.model_setup(args))


def tokenized_tasks(*argv):
    args = parse(*argv)
    return data_prep.tokenize(data_prep.read_tasks(args), causal_lm.load_tokenizer(args), args)


def state(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)["state"]


def predictions(folder):
    return {path.name: read_lines(path) for path in folder.glob("predictions/*.jsonl")}


def file_bytes(folder, pattern="**/*"):
    files = [path for path in folder.glob(pattern) if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


SAVEFIG = Figure.savefig


def cut_overheads():
    """Pictures, PEFT's model card and full garbage collections are most of a tiny run's time."""
    Figure.savefig = lambda _, path, **__: Path(path).touch()
    PeftModel.create_or_update_model_card = lambda *_, **__: None
    gc.freeze()


def run_command(*command, **options):
    command = [str(word) for word in command]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def _run_child(function, args, env, cwd, log):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    for descriptor, ending in enumerate(("out", "err"), 1):
        os.dup2(os.open(f"{log}.{ending}", os.O_WRONLY | os.O_CREAT), descriptor)
    cut_overheads()
    function(*args)


def run_forked(function, *args, processes=1, env=None, cwd=None):
    """Call a module's function in new processes that have the libraries imported already.

    That saves seconds on `run_command`. Several processes find each other as under torchrun.
    Returns the first exit code that is not 0, and the output of all.
    """
    envs = [os.environ | (env or {})]
    if processes > 1:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        group = (
            envs[0] | address | dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), f"{processes}")
        )
        envs = [group | dict.fromkeys(("RANK", "LOCAL_RANK"), str(n)) for n in range(processes)]
    with tempfile.TemporaryDirectory() as logs:
        children = [
            FORKSERVER.Process(
                target=_run_child, args=(function, args, own, cwd or os.getcwd(), f"{logs}/{rank}")
            )
            for rank, own in enumerate(envs)
        ]
        for child in children:
            child.start()
        for child in children:
            child.join(600)
            child.kill()
            child.join()
        out, err = (
            "".join(path.read_text("utf-8") for path in sorted(Path(logs).glob(f"*.{ending}")))
            for ending in ("out", "err")
        )
    code = next((child.exitcode for child in children if child.exitcode), 0)
    return subprocess.CompletedProcess(args, code, out, err)


def _run_as_main(argv):
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")


def run_script(path, *flags, **options):
    """`python PATH FLAGS` by `run_forked`, or with `processes` what torchrun would start."""
    return run_forked(_run_as_main, [str(word) for word in (path, *flags)], **options)


def _run_jobs(jobs):
    eval.launch(lambda: [runpy.run_path(path)["main"](flags) for path, *flags in jobs])


def run_on_two_processes(jobs, folder):
    """Run each script with its flags, in turn, on one pair of processes."""
    jobs = [[str(word) for word in job] for job in jobs]
    done = run_forked(_run_jobs, jobs, processes=2, cwd=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_until_killed(name, argv, steps):
    """In a child process: run a script, and send itself kill -9 after that many steps."""
    cut_overheads()
    counted = itertools.count(1)

    def then_die(function, *args, **terms):
        function(*args, **terms)
        if next(counted) == steps:
            os.kill(os.getpid(), signal.SIGKILL)

    eval.end_step = partial(then_die, eval.end_step)
    script(name).main(argv)


def stock_loss(model, example):
    """One example's summed loss, by Transformers' own labels."""
    labels = [-100] * len(example.prompt_ids) + list(example.answer_ids)
    output = model(input_ids=torch.tensor([example.ids]), labels=torch.tensor([labels]))
    return output.loss * len(example.answer_ids)


def stock_hidden(model, example):
    output = model(input_ids=torch.tensor([example.ids]), output_hidden_states=True)
    return output.hidden_states[-1][0]


def stock_text(model, tokenizer, prompt_ids, limit):
    ids, end = torch.tensor([prompt_ids]), tokenizer.eos_token_id
    ends = [end, *torch.tensor(model.generation_config.eos_token_id).view(-1).tolist()]
    output = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=limit,
        do_sample=False,
        eos_token_id=ends,
        pad_token_id=end,
    )
    answer = [token for token in output[0, ids.shape[1] :].tolist() if token not in ends]
    return tokenizer.decode(answer, skip_special_tokens=True).strip()


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def lora_model(model_folder, adapter):
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    return PeftModel.from_pretrained(base, adapter, is_trainable=True)


def assert_constrained_like(name, constrain, trained, flags, model_folder):
    """Repeat a run from its second task in stock calls, with each old task whole in memory.

    `constrain` takes the gradient, and each old task's gradient with its count of answer tokens.
    """
    run = trained(
        name, "--memory-fraction", 1, "--memory-batch-size", 99, "--warmup", 0, "--epochs", 2
    )
    model, tasks = lora_model(model_folder, run / "adapters/1-copy"), tokenized_tasks(*flags)

    def gradient(examples):
        tokens = sum(len(example.answer_ids) for example in examples)
        loss = sum(stock_loss(model, example) for example in examples) / tokens
        return flat(torch.autograd.grad(loss, trainable(model))), tokens

    for t in (1, 2):
        optimizer = torch.optim.AdamW(trainable(model), lr=2e-3, weight_decay=0)
        for step in range(8):
            g, _ = gradient(data_prep.batch_at(tasks[t].train, step, 5, (0, t)))
            g = constrain(g, [gradient(old.train) for old in tasks[:t]])
            parts = g.split([weights.numel() for weights in trainable(model)])
            for weights, part in zip(trainable(model), parts, strict=True):
                weights.grad = part.view_as(weights).clone()
            torch.nn.utils.clip_grad_norm_(trainable(model), 1.0)
            optimizer.step()
    torch.testing.assert_close(state(run)["theta"], flat(trainable(model)), rtol=0, atol=1e-5)
    assert any(line.get("correction", 0) > 0.01 for line in read_lines(run / "log.jsonl"))
