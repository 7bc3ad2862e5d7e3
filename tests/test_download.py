"""Downloads, from a server on loopback that stands in for every publisher."""

import hashlib
import io
import re
import tarfile
import threading
import zipfile
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support import file_bytes

import data_prep
from bert_forgetting import glue
from bert_forgetting.common import probes
from data_prep import InputError
from ilora_core.datasets import download


def zipped(*names):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "text")
    return file.getvalue()


def tarred(*names, link=None):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        if link:
            info = tarfile.TarInfo("data/dev")
            info.type, info.linkname = tarfile.SYMTYPE, str(link)
            archive.addfile(info)
        for info in map(tarfile.TarInfo, names):
            info.size = 4
            archive.addfile(info, io.BytesIO(b"text"))
    return file.getvalue()


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    """fetch(name, answer), where answer(path, attempt) is a body, a status, "page" or "cut"."""
    monkeypatch.setattr(download, "FIRST_WAIT", 0)
    monkeypatch.setattr(download, "FILE_CHECKSUMS", {})
    monkeypatch.setattr(download, "CONTENT_CHECKSUMS", {})
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            run.requests[self.path] += 1
            answer = run.answer(self.path, run.requests[self.path])
            body = answer if isinstance(answer, bytes) else b"<html>"
            self.send_response(answer if isinstance(answer, int) else 200)
            self.send_header("Content-Type", "text/html" if answer == "page" else "text/plain")
            self.send_header("Content-Length", len(body) + (answer == "cut"))
            self.end_headers()
            self.wfile.write(body)

    def run(name, answer):
        run.answer, mirror = answer, f"http://127.0.0.1:{server.server_port}"
        data_prep.main(["download", name, "--mirror", mirror, "--out", str(tmp_path / "out")])
        return sorted(file_bytes(tmp_path / "out"))

    run.requests = Counter()
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield run
        server.shutdown()


TRACE = "TRACE-Benchmark/LLM-CL-Benchmark_"


@pytest.mark.parametrize(
    ("name", "folder", "kept", "others"),
    [
        (
            "TRACE",
            f"{TRACE}5000/",
            ["20Minuten/test.json", "C-STANCE/train.json"],
            [f"{TRACE}500/FOMC/train.json", f"__MACOSX/{TRACE}5000/FOMC/._train.json"],
        ),
        ("medmcqa", "", ["dev.json", "train.json"], []),
        ("mmlu", "data/", ["dev/a_dev.csv", "test/a_test.csv"], ["data/auxiliary_train/a.csv"]),
        ("bbh", "BBH-1/", ["bbh/a.json", "cot-prompts/a.txt"], ["BBH-1/outputs/a.json"]),
        (
            "olora",
            "O-1/CL_Benchmark/",
            ["SC/amazon/train.json", "TC/agnews/labels.json", "WiC/WiC/test.json"],
            [],
        ),
        (
            "superni",
            "S-1/CL_Benchmark/SuperNI/",
            ["task1_a/test.json", "task1_a/train.json"],
            ["S-1/CL_Benchmark/SuperNI/task1_a/dev.json", "S-1/CL_Benchmark/Long/a/test.json"],
        ),
        ("blimp", "b-1/data/", ["adjunct_island.jsonl"], ["b-1/raw_results/a.jsonl"]),
        ("coco", "annotations/", ["captions_train2017.json"], ["annotations/instances_val.json"]),
        ("wikitext", "wikitext-103-raw/", ["wiki.train.raw"], []),
    ],
)
def test_an_archive_is_laid_out_as_the_scripts_take_it(fetch, name, folder, kept, others, tmp_path):
    archive = (tarred if name == "mmlu" else zipped)(*others, *(folder + path for path in kept))
    assert fetch(name, lambda *_: archive) == kept
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_glue_and_superglue_come_task_by_task_and_mrpc_is_split(fetch, tmp_path):
    def answer(path, _):
        task = path.split("/")[-1].removesuffix(".zip").removesuffix("-clean").removesuffix("v2")
        if "msr_paraphrase" in path:
            header = "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\r\n"
            return f'{header}1\t7\t8\t"a\tb\r\n0\t5\t6\tc\td\r\n'.encode()
        suffix = "jsonl" if "superglue" in path else "tsv"
        return zipped(f"{task}/train.{suffix}") if path.endswith(".zip") else b"7\t8\n"

    assert {"QNLI/train.tsv", "diagnostic/diagnostic-full.tsv"} <= set(fetch("glue", answer))
    task = glue.read_task(tmp_path / "out", "MRPC")
    assert [item.pairs for item in task.train + task.splits[0].items] == [
        (("c", "d"),),
        (('"a', "b"),),
    ]
    (tmp_path / "out").rename(tmp_path / "glue")
    assert len(fetch("superglue", answer)) == 10


def test_memory_colors_gets_each_template_of_the_published_results_once(fetch, tmp_path):
    results = b"""model,question_template,accuracy
a,"Well, [ITEM] is [MASK].",0.5
a,[ITEM]? [MASK].,0.25
b,[ITEM]? [MASK].,0.75
"""
    objects = b'{"item": "grass", "label": "green"}'
    fetch("memory_colors", lambda path, _: results if path.endswith(".csv") else objects)
    assert probes.read_questions(tmp_path / "out") == {
        "Well, [ITEM] is [MASK].": [("Well, grass is [MASK].", "green")],
        "[ITEM]? [MASK].": [("grass? [MASK].", "green")],
    }


def test_the_published_memory_colors_gives_its_13_templates(fetch, shared, tmp_path):
    folder = shared / "data/memory_colors"
    fetch("memory_colors", lambda path, _: (folder / path.split("/")[-1]).read_bytes())
    questions = probes.read_questions(tmp_path / "out")
    assert len(questions) == 13 and questions == probes.read_questions(folder)


def test_faults_are_retried_and_what_arrived_is_not_fetched_again(fetch, tmp_path):
    with pytest.raises(InputError, match="cannot download .*labels.lst: it broke off"):
        fetch(
            "piqa", lambda path, n: "cut" if "labels" in path else {1: 503, 2: "cut"}.get(n, b"x")
        )
    assert list(fetch.requests.values()) == [3, 4] and not (tmp_path / "out").exists()
    assert fetch("piqa", lambda *_: b"y") == ["valid-labels.lst", "valid.jsonl"]
    assert file_bytes(tmp_path) == {"out/valid.jsonl": b"x", "out/valid-labels.lst": b"y"}


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (404, "404"),
        ("page", "sent a web page"),
        (b"no archive", "cannot unpack"),
        (zipped("other.txt"), "its layout has changed"),
        (zipped("dev/a_dev.csv", "../test/a_test.csv"), "outside its folder"),
        (zipped("..\\dev\\a_dev.csv"), "outside its folder"),
        (tarred("/dev/a_dev.csv"), "outside its folder"),
    ],
    ids=range(7),
)
def test_a_bad_answer_is_named_at_once_and_leaves_no_result(fetch, answer, message, tmp_path):
    with pytest.raises(InputError, match=message):
        fetch("mmlu", lambda *_: answer)
    assert fetch.requests.total() == 1
    assert {path.name for path in tmp_path.iterdir()} <= {".out.downloads"}


def test_a_file_with_another_hash_is_refused_and_fetched_anew(fetch, tmp_path):
    right = tarred("data/dev/a_dev.csv", "data/test/a_test.csv")
    download.FILE_CHECKSUMS[download.SOURCES["mmlu"].files[0].url] = hashlib.sha256(
        right
    ).hexdigest()[:32]
    download.CONTENT_CHECKSUMS["piqa"] = {"valid*": hashlib.sha256(b"xx").hexdigest()[:32]}
    for name in ("mmlu", "piqa"):
        with pytest.raises(InputError, match="is not as it was published: its SHA-256"):
            fetch(name, lambda *_: right + b"\0")
        assert not list(tmp_path.iterdir())
    assert len(fetch("mmlu", lambda *_: right)) == 2
    (tmp_path / "out").rename(tmp_path / "mmlu")
    assert len(fetch("piqa", lambda *_: b"x")) == 2


@pytest.mark.parametrize("name", download.CONTENT_CHECKSUMS)
def test_the_checksums_are_those_of_the_published_files(shared, name):
    folder = shared / "data" / name.replace("olora", "olora_official")
    for pattern, checksum in download.CONTENT_CHECKSUMS[name].items():
        content = b"".join(path.read_bytes() for path in sorted(folder.glob(pattern), key=str))
        assert hashlib.sha256(content).hexdigest()[:32] == checksum


def test_every_download_from_github_names_a_commit():
    urls = [file.url for source in download.SOURCES.values() for file in source.files]
    assert set(download.FILE_CHECKSUMS) <= set(urls)
    assert all(re.search("/[0-9a-f]{40}[/.]", url) for url in urls if "github" in url)


def test_a_link_in_an_archive_is_not_followed(fetch, tmp_path):
    (tmp_path / "mine").mkdir()
    archive = tarred("data/dev/a_dev.csv", "data/test/a_test.csv", link=tmp_path / "mine")
    assert fetch("mmlu", lambda *_: archive) == ["dev/a_dev.csv", "test/a_test.csv"]
    assert not list((tmp_path / "mine").iterdir())


@pytest.mark.parametrize(("name", "message"), [("JEC-QA", "apply"), ("llama-2", "hf auth login")])
def test_a_gated_source_says_what_to_do(fetch, name, message):
    with pytest.raises(InputError, match=message):
        fetch(name, lambda *_: 500)
    assert not fetch.requests


def test_every_address_is_https_and_cocos_archive_has_a_checksum():
    urls = [file.url for source in download.SOURCES.values() for file in source.files]
    assert all(url.startswith("https://") for url in urls)
    assert download.SOURCES["coco"].files[0].url in download.FILE_CHECKSUMS


def test_an_archive_that_unpacks_to_too_much_is_refused(fetch, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "MAX_ARCHIVE_BYTES", 7)
    with pytest.raises(InputError, match="it holds over 7 bytes"):
        fetch("coco", lambda *_: zipped("captions_train2017.json", "captions_val2017.json"))
    assert not (tmp_path / "out").exists()
