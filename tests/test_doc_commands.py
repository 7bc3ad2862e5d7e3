"""The commands in the docs run, in their order, with a tiny model and a few rows."""

import re
import shlex
import shutil

import pytest
from support import ROOT, results, run_script, write_rows
from test_defaults import chat_model

from bert_forgetting.common import demo

COMMAND = r"(?:python|torchrun)(?: --nproc-per-node (\d))? (\S+\.py)([^`#\n]*)"
# These need a download, another program, a shell or a large machine, or have tests of their own.
NOT_RUN = r"download|LLAMA_CPP|\$|--blimp|--superglue|examples/\w+\.py|throughput"
# Each is read from top to bottom, since a later command may need what an earlier one made.
READINGS = [
    "README",
    "fine-tune",
    "methods code walkthrough",
    "runs scores",
    "models data",
    "bert",
]


def commands_of(page):
    text = (ROOT / (page if page == "README.md" else f"docs/{page}")).read_text("utf-8")
    commands = re.findall(COMMAND, text.replace("\\\n", ""))
    return [command for command in commands if not re.search(NOT_RUN, "".join(command))]


def make_users_files(folder, toy_data):
    """Make the files that the docs call by a name such as FILE or my.jsonl."""
    march = (ROOT / "examples/march.jsonl").read_text("utf-8")
    files = dict.fromkeys(["my.jsonl", "chats.jsonl"], march)
    files |= dict.fromkeys(["my-docs/shop.md", "FOLDER/shop.md"], "The shop opens at nine.")
    files |= {"prompts.txt": "Say hello.", "FILE.csv": "after,a,b\na,90,10\nb,70,80\n"}
    files |= {"wiki.txt": "\n".join(demo.general_text())}
    row = "{}\t1\t2\ta dog\ta cat\n".format
    pairs = "Quality\t#1 ID\t#2 ID\t#1 String\t#2 String\n" + row(0) + row(1)
    files |= {"GLUE/MRPC/train.tsv": pairs, "GLUE/MRPC/dev.tsv": pairs}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")
    write_rows(folder / "LAMA/relations.jsonl", [{"relation": "P", "template": "a [X] [Y]"}])
    write_rows(folder / "LAMA/P.jsonl", [{"sub_label": "dog", "obj_label": "a"}])
    write_rows(folder / "captions.json", [{"caption": text} for text in demo.captions()[:40]])
    write_rows(folder / "FILE.jsonl", [{"answer": "yes", "prediction": "yes"}])
    shutil.copytree(ROOT / "examples", folder / "examples")
    shutil.copy(ROOT / "baselines/lwf.py", folder / "mine.py")  # what code.md builds
    for task, toy in zip("ABC", ("copy", "count", "reverse"), strict=True):
        shutil.copytree(toy_data / toy, folder / "DIR" / task)
    for task in ("dbpedia", "amazon", "yahoo", "agnews"):
        shutil.copytree(toy_data / "copy", folder / "published" / task)


@pytest.mark.parametrize("reading", READINGS)
def test_the_commands_run(reading, toy_data, mlm_flags, tmp_path):
    make_users_files(tmp_path, toy_data)
    model = chat_model(tmp_path / "MODEL")
    small = f"--model {model} --max-train 4 --max-test 1 --max-answer-tokens 2 --epochs 1".split()
    tiny = {
        "ilora.py": [*small, "--own-samples", 2, "--no-verdict"],
        "baselines/self_replay.py": [*small, "--no-verdict"],
        "bert_forgetting/study.py": [*mlm_flags, "--methods", "mlm"],
        "bert_forgetting/mlm.py": mlm_flags,
        "analysis/forgetting.py": ["--samples", 2, "--answer-tokens", 2, "--scales"],
    }
    as_typed = r"chat|export|data_prep|eval|lama|glue"
    for page in reading.split():
        commands = commands_of(f"{page}.md")
        assert commands, page
        for processes, path, flags in commands:
            words = [
                {"M": "exact", "FILE": "my.jsonl"}.get(word, word) for word in shlex.split(flags)
            ]
            words += tiny.get(path, [] if re.search(as_typed, path) else small)
            if "--preset" in words:
                words += ["--data", "published"]
            if words[:1] == ["demo"]:
                words[-1] = "new-folder"
            script = tmp_path / "mine.py" if "mine" in path else ROOT / path
            done = run_script(script, *words, processes=int(processes or 1), cwd=tmp_path)
            assert done.returncode == 0, f"{page}: {path}{flags}: {done.stderr}"
    if reading == "README":
        assert results(tmp_path / "runs/april")["tasks"] == ["march", "april"]
        assert (tmp_path / "my-model/model.safetensors").exists()
