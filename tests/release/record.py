"""Record what a release offers and stores, for test_release.py.

    git worktree add ../release eebeda4
    pip install xlfmt==0.1.0    # that release reads workbooks with it
    PYTHONPATH=../release:../release/tests python tests/release/record.py eebeda4

flags.json lists the release's flags, and documented.json gains the commands and names in its docs.
COMMIT.tar.xz holds its training scripts, tiny models, their data, and what it made of each command
in commands.json:

    finished/NAME    the run, less its pictures
    half/NAME        the same run, interrupted one step after a checkpoint
    continued/NAME   the results, log and last learner of --continue-from with a third task
    exported/NAME    the weights that export.py wrote

Paths inside start with /stored, which the tests replace by the folder that they unpack into.
The earlier releases' archives have the same layout, and fewer commands. CHANGELOG.md gives each
commit's version.
"""

import contextlib
import importlib
import inspect
import json
import pkgutil
import re
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import interface
import openpyxl
import support
import torch
import transformers
from support import MLM_SCRIPTS, ROOT, SCRIPTS, SOURCES, script, script_path, toy_rows, write_rows

import eval
import export
from analysis import compare

HERE = Path(__file__).parent
STEPS = "--batch-size 3 --lora-rank 2 --checkpoint-every 2"
# Few and small steps, or training would magnify the rounding in which processors differ.
CAUSAL = (
    f"--model /stored/llama --data /stored/data --tasks copy:edit count:edit {STEPS}"
    " --epochs 2 --max-answer-tokens 8 --lr 0.005"
)
OWN = f"{STEPS} --chat-template --own-samples 6 --epochs 2 --max-answer-tokens 8 --lr 0.02"
MASKED = (
    "--model /stored/bert --max-captions 22 --held-out 9 --batch-size 7 --lr 0.002"
    " --checkpoint-every 2"
)
# These are also interrupted and, where they learn a stream of tasks, continued.
COMMANDS = {
    "lora": f"er {CAUSAL} --replay-share 0.5 --balanced-memory",
    "two-learners": f"ilora {CAUSAL} --memory-fraction 0.5",
    "olora": f"olora {CAUSAL}",
    "whole-model": f"seq {CAUSAL} --lora-rank 0 --lr 0.002",
    "soft-prompt": f"progressive_prompts {CAUSAL} --prompt-length 4 --task-known --lr 0.2",
    "prompt-pool": f"l2p {CAUSAL} --pool-size 4 --prompt-length 2 --top 2 --with-lora",
    "adapter-pool": f"routed_lora {CAUSAL}",
    "task-adapters": f"per_task {CAUSAL}",
    "t5": f"ilora {CAUSAL} --model /stored/t5",
    "4-bits": f"er {CAUSAL} --quantize nf4",
    "self-replay": f"self_replay {CAUSAL} --samples 6 --sample-tokens 6",
    "surprise": f"surprise_replay {CAUSAL} --memory-fraction 0.3",
    "patience": f"seq {CAUSAL} --epochs 4 --eval-every 2 --patience 1 --lr 0.01",
    "vision-tower": f"seq {CAUSAL} --model /stored/qwen",
    # One file each, so that test rows are held out, and the settings that are not given.
    "chats": f"ilora --model /stored/chat --chat-template --data /stored/chats.jsonl {STEPS}",
    "no-template": f"er --model /stored/chat --data /stored/questions.jsonl {STEPS} --max-test 1",
    "workbook": f"seq --model /stored/llama --data /stored/shares.xlsx {STEPS} --max-test 1",
    "one-file": f"ilora --model /stored/chat --data /stored/march.jsonl {OWN} --max-train 15",
    "next-file": "ilora --continue-from /stored/finished/one-file --data /stored/april.jsonl",
    "er-own-samples": f"er {CAUSAL} --own-samples 6",
    "documents": f"ilora --model /stored/chat --data /stored/notes {OWN} --questions 0",
    "bert": f"mlm {MASKED}",
    "bert-adapters": f"mlm_adapters {MASKED}",
    "bert-ilora": f"mlm_ilora {MASKED} --steps 4 --eval-every 1",
    "bert-photos": f"mlm {MASKED} --captions /stored/photos.csv",
    "bert-glue": "glue --model /stored/finished/bert-adapters --data /stored/glue --tasks SST-2"
    " --batch-size 3 --epochs 1 --lr 0.002 --checkpoint-every 2",
}
EXPORTED = ["lora", "two-learners", "olora", "whole-model", "t5", "4-bits", "chats"]
EXPORTED += ["next-file", "er-own-samples", "documents"]
# Every other script has a finished run alone.
USED = {command.split()[0] for command in COMMANDS.values()}
FINISHED = {name: f"{name} {CAUSAL}" for name in SCRIPTS if name not in USED}
FINISHED |= {name: f"{name} {MASKED}" for name in ["control", *MLM_SCRIPTS] if name not in USED}
FINISHED["mlm_ewc"] += " --fisher-examples 4"


def write_by_line(path, modules):
    """JSON with one flag a line."""
    blocks = []
    for module, entries in modules.items():
        lines = [f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items()]
        blocks.append(f'"{module}": {{\n' + ",\n".join(lines) + "\n}")
    path.write_text("{\n" + ",\n".join(blocks) + "\n}\n")


def record_interface():
    flags = {}
    for path in SOURCES:
        if b"eval.launch(main" in path.read_bytes() or path.name in ("eval.py", "data_prep.py"):
            dotted = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            flags[dotted] = interface.flags(importlib.import_module(dotted).main)
    write_by_line(HERE / "flags.json", flags)

    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "examples/tutorial.ipynb"]
    text = "\n".join(page.read_text("utf-8") for page in pages).replace("\\\n", "")
    commands = re.findall(r"(?:python|torchrun)[^`|\n]*? ([\w/]+\.py[^`#|\n]*)", text)
    earlier, names = json.loads((HERE / "documented.json").read_bytes()), {}
    modules = [importlib.import_module(name) for name in support.FRONT_DOORS]
    for name in sorted(f"{m.__name__}.{name}" for m in modules for name in m.__all__):
        value = pkgutil.resolve_name(name)
        names[name] = interface.arguments(value) if inspect.isfunction(value) else None
    commands = sorted({*earlier["commands"], *(" ".join(c.split()) for c in commands)})
    documented = {"commands": commands, "names": names}
    (HERE / "documented.json").write_text(json.dumps(documented, indent=1) + "\n")


def make_models(folder):
    support._SIZES.update(hidden_size=16, num_attention_heads=2)
    support.FAMILIES["llama"].update(support._SIZES, intermediate_size=24, num_key_value_heads=1)
    for name, family in {"llama": "llama", "chat": "llama", "t5": "t5"}.items():
        support.make_model(family, folder / name, speaks="abcd1234</s>")
    tokenizer = support.make_tokenizer()
    tokenizer.save_pretrained(folder / "qwen")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    tokenizer.save_pretrained(folder / "chat")
    support.make_encoder("bert", folder / "bert", dropout=0)

    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}
    text = support.FAMILIES["llama"] | {"vocab_size": 264, "head_dim": 16, "eos_token_id": 1}
    text |= {"rope_parameters": rope | {"mrope_section": [3, 3, 2]}, "initializer_range": 0.2}
    text |= {"layer_types": ["linear_attention", "full_attention"]}
    text |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    tower = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    tower |= {"out_hidden_size": 16, "patch_size": 2, "num_position_embeddings": 4}
    torch.manual_seed(0)
    config = transformers.Qwen3_5Config(text_config=text, vision_config=tower)
    model = transformers.Qwen3_5ForConditionalGeneration(config)
    model.lm_head.weight.data[list(set(range(264)) - set(tokenizer.encode("abcd1234")[1:]))] = 0
    model.save_pretrained(folder / "qwen")


def make_data(folder):
    for task in ("copy", "count", "reverse"):
        rows = toy_rows(task, 16)
        write_rows(folder / "data" / task / "train.jsonl", rows[:12])
        write_rows(folder / "data" / task / "test.jsonl", rows[12:])
    rows, chats, book = toy_rows("copy", 20), [], openpyxl.Workbook()
    book.active.append(["prompt", "answer"])
    for n, row in enumerate(rows):
        turns = [("user", "hi"), ("assistant", "ab"), ("user", row["prompt"])]
        messages = [{"role": role, "content": content} for role, content in turns]
        messages[1]["weight"] = n % 2
        chats.append({"messages": [*messages, {"role": "assistant", "content": row["answer"]}]})
        book.active.append([row["prompt"], n / 100])
        book.active.cell(n + 2, 2).number_format = "0%"
    write_rows(folder / "chats.jsonl", chats)
    book.save(folder / "shares.xlsx")
    questions = [{"question": r["prompt"], "sentence": "a b", "label": r["answer"]} for r in rows]
    write_rows(folder / "questions.jsonl", questions)
    rows = toy_rows("copy", 30)
    write_rows(folder / "march.jsonl", rows[:20])
    write_rows(folder / "april.jsonl", rows[12:])  # it repeats some of March's rows
    write_rows(folder / "notes/test.jsonl", [{"question": "Who eats?", "answer": "a"}])
    for n in range(9):
        (folder / f"notes/page-{n}.md").write_text(f"# Page {n}\n\nThe dog eats {n} bones a day.\n")
    captions = [f"{n // 2}.jpg,{text}\n" for n, text in enumerate(support.demo.captions()[:40])]
    (folder / "photos.csv").write_text("photo,caption\n" + "".join(captions))
    (folder / "glue/SST-2").mkdir(parents=True)
    for split, numbers in {"train": range(12), "dev": range(12, 20)}.items():
        lines = [f"a {('bad', 'good')[n % 2]} film {n}\t{n % 2}\n" for n in numbers]
        (folder / f"glue/SST-2/{split}.tsv").write_text("sentence\tlabel\n" + "".join(lines))


def interrupted(main, argv):
    """Stop after the third step of the last task."""
    end_step = eval.end_step

    def end_then_stop(run, **terms):
        end_step(run, **terms)
        if run._step == 2 and run._task != "copy":
            raise KeyboardInterrupt

    with mock.patch.object(eval, "end_step", end_then_stop), contextlib.suppress(KeyboardInterrupt):
        main(argv)


def record_runs(folder):
    (folder / "scripts").mkdir()
    for case, command in (COMMANDS | FINISHED).items():
        name, *argv = command.replace("/stored", str(folder)).split()
        main, finished = script(name).main, folder / "finished" / case
        shutil.copy(script_path(name), folder / "scripts")
        main([*argv, "--out", str(finished)])
        if case in FINISHED:
            continue
        interrupted(main, [*argv, "--out", str(folder / "half" / case)])
        if "count:edit" in argv:
            scores = support.results(finished)
            assert scores["R"][-1] != scores["zero_shot"], f"{case}: no test could tell them apart"
            out = folder / "continued" / case
            main(["--continue-from", str(finished), "--tasks", "reverse:edit", "--out", str(out)])
            (out / "checkpoint.pt").unlink()
            for path in out.glob("adapters/[12]-*"):
                shutil.rmtree(path)
        if case in EXPORTED:
            export.main([str(finished), "--out", str(folder / "exported" / case)])
    runs = [str(folder / "finished" / case) for case in ("lora", "two-learners", "olora", "ewc")]
    compare.main([*runs, "--out", str(folder / "compared")])
    (folder / "commands.json").write_text(json.dumps(COMMANDS | FINISHED, indent=2))


def pack(folder, commit):
    with tarfile.open(HERE / f"{commit}.tar.xz", "w:xz") as archive:
        for path in sorted(folder.rglob("*"), key=lambda path: (path.name, path)):
            if path.is_file() and path.suffix != ".png":
                if path.suffix in (".json", ".md"):
                    path.write_text(path.read_text().replace(str(folder), "/stored"))
                assert str(folder).encode() not in path.read_bytes(), path
                entry = tarfile.TarInfo(str(path.relative_to(folder)))
                entry.size = path.stat().st_size
                with path.open("rb") as file:
                    archive.addfile(entry, file)


if __name__ == "__main__":
    assert ROOT not in HERE.parents, "put the release on PYTHONPATH"
    support.cut_overheads()
    record_interface()
    with tempfile.TemporaryDirectory() as scratch:
        make_models(Path(scratch))
        make_data(Path(scratch))
        record_runs(Path(scratch))
        pack(Path(scratch), sys.argv[1])
