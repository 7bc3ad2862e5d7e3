"""The README's export gives its run's answers in other programs. Each test skips without its own.

SERVED_RUN      a finished run of the README's commands; without it, the first one is trained
OLD_PYTHON      a Python that has torch and Transformers 4.57
LLAMA_CPP       the folder of convert_hf_to_gguf.py; llama-server must be on the PATH
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from support import ROOT, predictions, read_lines, results, script

import export

pytestmark = pytest.mark.slow

WITH_TRANSFORMERS_4 = """
import json, sys, transformers as t
assert t.__version__.startswith("4.57")
model = t.AutoModelForCausalLM.from_pretrained(sys.argv[1])
tokenizer = t.AutoTokenizer.from_pretrained(sys.argv[1])
for chat in json.load(sys.stdin):
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(ids, do_sample=False, max_new_tokens=128)[0, ids.shape[1] :]
    print(json.dumps(tokenizer.decode(answer, skip_special_tokens=True)))
"""
MODELFILE = '''FROM ./my-model
SYSTEM """{system}"""
PARAMETER temperature 0
PARAMETER repeat_penalty 1
'''


def needs(*variables, program=None):
    is_missing = not all(map(os.environ.get, variables)) or (program and not shutil.which(program))
    return pytest.mark.skipif(bool(is_missing), reason=f"needs {variables or ''} {program or ''}")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The export, the run's test chats, and its answers to them."""
    folder = tmp_path_factory.mktemp("served")
    run = Path(os.environ.get("SERVED_RUN", folder / "run"))
    if not run.exists():
        flags = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--out", str(run)]
        script("ilora").main([*flags, "--data", str(ROOT / "examples/march.jsonl")])
    export.main([str(run), "--out", str(folder / "my-model")])
    chats, answers, tasks = [], [], results(run)["tasks"]
    for task in tasks:
        for row in read_lines(run / "data" / task / "scored.jsonl"):
            chats.append([{"role": role, "content": text} for role, text in row["turns"]])
        answers += [row["prediction"] for row in predictions(run)[f"{len(tasks)}-{task}.jsonl"]]
    assert len(set(answers)) > 3
    return folder / "my-model", chats, answers


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def fetch(port, path, body=None):
    data = body and json.dumps(body).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", data, headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)


@contextmanager
def server(command, port, ready_path, env=None):
    with subprocess.Popen(command, env=env) as process:
        try:
            for _ in range(120):
                with suppress(OSError):
                    fetch(port, ready_path)
                    break
                time.sleep(1)
            yield
        finally:
            process.terminate()


@needs("OLD_PYTHON")
def test_transformers_4(served):
    model, chats, answers = served
    command = [os.environ["OLD_PYTHON"], "-c", WITH_TRANSFORMERS_4, model]
    lines = subprocess.check_output(command, input=json.dumps(chats), text=True).splitlines()
    assert [json.loads(line).strip() for line in lines] == answers


@needs("LLAMA_CPP", program="llama-server")
def test_llama_cpp(served, tmp_path):
    (model, chats, answers), file, port = served, tmp_path / "my-model.gguf", free_port()
    converter = Path(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py")
    python = os.environ.get("OLD_PYTHON", sys.executable)
    subprocess.run([python, converter, model, "--outtype", "f16", "--outfile", file], check=True)
    with server(["llama-server", "-m", file, "--port", str(port), "--temp", "0"], port, "health"):
        replies = [fetch(port, "v1/chat/completions", {"messages": chat}) for chat in chats]
    assert [reply["choices"][0]["message"]["content"].strip() for reply in replies] == answers


@needs(program="ollama")
def test_ollama(served, tmp_path):
    (model, chats, answers), port = served, free_port()
    own = {"HOME": str(tmp_path), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    system = (model / "system_prompt.txt").read_text().strip()
    (model.parent / "Modelfile").write_text(MODELFILE.format(system=system))
    with server(["ollama", "serve"], port, "api/version", os.environ | own):
        create = ["ollama", "create", "my-model"]
        subprocess.run(create, cwd=model.parent, env=os.environ | own, check=True)
        asked = [{"model": "my-model", "messages": chat[1:], "stream": False} for chat in chats]
        replies = [fetch(port, "api/chat", body) for body in asked]
    assert [reply["message"]["content"].strip() for reply in replies] == answers
