"""Fetch published data sets, and lay each out as this project's scripts take it."""

import hashlib
import re
import shutil
import tarfile
import time
import urllib.request
import zipfile
import zlib
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path, PureWindowsPath
from ssl import SSLError
from typing import IO, NamedTuple
from urllib.error import URLError

from tqdm import tqdm

from ilora_core.cli import InputError, say
from ilora_core.data.tables import read_rows, read_text
from ilora_core.datasets.streams import whole_folder

# What a download must hash to, wherever that is known: the first 128 bits of SHA-256.

# COCO's own address has no https. This is the Amazon S3 bucket behind it.
COCO = "https://s3.amazonaws.com/images.cocodataset.org/annotations/annotations_trainval2017.zip"
# Of a whole file, by its address.
FILE_CHECKSUMS = {
    "https://people.eecs.berkeley.edu/~hendrycks/data.tar": "bec563ba4bac1d6aaf04141cd7d1605d",
    COCO: "113a836d90195ee1f884e704da6304df",
}
# Of the unpacked files that match a pattern, joined in the order of their names. GitHub does not
# promise that the archive of a commit keeps its bytes.
CONTENT_CHECKSUMS = {
    "bbh": {"cot-prompts/*.txt": "d1b9ed8527ebd64ef78c4107ad141373"},
    "banking77": {"*": "a1946cd95eca6299bf19f51217fa0143"},
    "clinc150": {
        "class_order.json": "93b1e8158d741b8570611113fc9f971a",
        "data_full.json": "36923c3705a59e08fe9c3883d8bc2dd9",
    },
    "memory_colors": {"[mr]*": "b977ee5fcd70acdb3728521c575759c2"},
    "wikipedia": {"sentences.jsonl": "4675fc6ce0ce60e2a38e38a59b696301"},
    "piqa": {"valid*": "8b156af3fe45c75f316bac0ca41a5056"},
    "olora": {
        "COPA/COPA/[lt]*.json": "89de28ab3d0c2f7c360056dcdc3a71cb",
        "NLI/CB/[lt]*.json": "bf8c6a123ee9487718eb5cfb65724490",
        "NLI/RTE/[lt]*.json": "c90a929c312f8ebb8b57a22b9369f8ec",
        "SC/SST-2/[lt]*.json": "c4c55ab4cbe34059bab1bacc3200d03f",
        "SC/amazon/[lt]*.json": "124e4e36fc97e9cb79f67859fcf7129b",
        "TC/agnews/[lt]*.json": "f6813293b45f92ad204a7d1abe8b0a7d",
        "TC/dbpedia/test.json": "971c1a298668385042ce02b67444e1d4",
        "WiC/WiC/[lt]*.json": "9c1c9a9a5e8ac725f20ab046685dd169",
    },
    "superni": {
        "task002_*/t*.json": "b50482a359ee88a94f9d869b24251d98",
        "task073_*/t*.json": "010e7bf581faf29ae66e04e56144f4b4",
        "task1290_*/t*.json": "13fb3a9669a44f16b8a522ba587a5e1d",
        "task1510_*/t*.json": "cd776243f20d70571df9e70d8154028c",
        "task1572_*/t*.json": "68e4bcaec6bb09dcb9d72f645d6cb63a",
        "task1590_*/t*.json": "d7fc1376ed6ffa4c57c4a2cc077afc39",
        "task1687_*/t*.json": "a2bcadd7a7a0ff168ccbd351966724a3",
        "task1729_*/t*.json": "c09af3f5a9b66e0cf11feafd1182be06",
        "task181_*/t*.json": "194c253b67352fc344cf7f1952fc2134",
        "task363_*/t*.json": "7c04452efee9dd47b76d054916da07f4",
        "task511_*/t*.json": "35b940a868efee5bdbedaef58e98e1cc",
        "task591_*/t*.json": "30e6781803c8cb98eaf875263462cb65",
        "task639_*/t*.json": "ffd2916d9eefb9b4f7b387be0703994a",
        "task748_*/t*.json": "862f0c16c00face4113f71325b4d977d",
        "task875_*/t*.json": "de014236f7a331ec4a8e9cf48e46ced8",
    },
}


# Fetch published data sets, and lay each out as this project's scripts take it.

ATTEMPTS, FIRST_WAIT, TIMEOUT = 4, 2, 30  # the wait doubles; both are in seconds
MAX_ARCHIVE_BYTES = 2**33  # of the files that are unpacked from one archive
_NETWORK_ERRORS = (URLError, HTTPException, SSLError, ConnectionError, TimeoutError)


class File(NamedTuple):
    url: str
    name: str = ""  # a plain file's place
    members: str = ""  # for an archive: a pattern whose group is the place of a member to keep


class Source(NamedTuple):
    files: list[File]
    expected: list[str]  # patterns that the result must match
    use: str


_DRIVE = "https://drive.usercontent.google.com/download?export=download&confirm=t&id="
_GITHUB = "https://github.com/{}/archive/{}.zip"
_RAW = "https://raw.githubusercontent.com"
_PIQA = f"{_RAW}/ybisk/ybisk.github.io/21edab439af693b961be2f069e8690a88d3b4e37/piqa/data"
_OPTIPROMPT = f"{_RAW}/princeton-nlp/OptiPrompt/9450bc96f28ac3df01337c79be079a2ac3defb5c"
_BANKING = f"{_RAW}/PolyAI-LDN/task-specific-datasets/57ec275d8078af65b7731c2a98be812d844a6d6b"
_CLINC = f"{_RAW}/clinc/oos-eval/828f8093932c8fe6ca7936c3d2e52903b1c523de"
_VAG = f"{_RAW}/shaoyijia/VAG/a8a2161af3ed2c512e57d04ba569d2c9ffa3ede0"
_COLORS = "measure-visual-commonsense-knowledge/8b2cac35bd982d1f8049202aaf68879b5b7943ff"
_SENTENCES = "adapt-pre-trained-VL-models-to-text/55b0868f0f39854dc6dbdd47c78246ade0fb5f5e"
_META = "https://dl.fbaipublicfiles.com"
_GLUE = ["CoLA", "SST-2", "STS-B", "QQP", "MNLI", "QNLI", "RTE", "WNLI"]
_GLUE_ARCHIVES = {"QQP": "QQP-clean", "QNLI": "QNLIv2"}
_SUPERGLUE = ["BoolQ", "CB", "COPA", "MultiRC", "ReCoRD", "RTE", "WiC", "WSC", "AX-b", "AX-g"]

# fmt: off
SOURCES = {
    "banking77": Source(
        [File(f"{_BANKING}/banking_data/{name}", name)
         for name in ("train.csv", "test.csv", "categories.json")],
        [], "banking77 --source {0}"),
    "clinc150": Source(
        [File(f"{_CLINC}/data/data_full.json", "data_full.json"),
         File(f"{_VAG}/data/clinc150/label_dict.json", "class_order.json")],
        [], "clinc150 --source {0}"),
    "trace": Source(
        [File(_DRIVE + "1S0SmU0WEw5okW_XvP2Ns0URflNzZq6sV", members=r"LLM-CL-Benchmark_5000/(.+)")],
        ["C-STANCE/train.json", "20Minuten/test.json"], "--data {0}, or paper --trace {0}"),
    "medmcqa": Source(
        [File(_DRIVE + "15VkJdq5eyWIkfb_aoD3oS8i4tScbHYky", members=r"(\w+\.json)")],
        ["train.json", "dev.json"], "paper --medmcqa {0}/train.json"),
    "olora": Source(
        [File(_GITHUB.format("cmnfriend/O-LoRA", "07117e1fc4a5f5ad9308a815a42cee8f46502dc8"),
              members=r"CL_Benchmark/(.+)")],
        ["TC/agnews/labels.json", "SC/amazon/train.json"], "olora --benchmark {0}"),
    "superni": Source(  # without dev.json, which is a copy of test.json
        [File(_GITHUB.format("circle-hit/SAPT", "52a52b920324c656bdb6dac08e43dc600ba22f21"),
              members=r"CL_Benchmark/SuperNI/(\w+/(?:train|test)\.json)")],
        ["task*/train.json", "task*/test.json"], "superni --superni {0}"),
    "mmlu": Source(
        [File("https://people.eecs.berkeley.edu/~hendrycks/data.tar",
              members=r"((?:dev|val|test)/\w+\.csv)")],
        ["dev/*_dev.csv", "test/*_test.csv"], "--mmlu {0}"),
    "bbh": Source(
        [File(_GITHUB.format("suzgunmirac/BIG-Bench-Hard",
                             "9ee07bd481feebf959a6b59d61ea57bdcf30964d"),
              members=r"(bbh/\w+\.json|cot-prompts/\w+\.txt)")],
        ["bbh/*.json", "cot-prompts/*.txt"], "--bbh {0}"),
    "piqa": Source(
        [File(f"{_PIQA}/{name}", name) for name in ("valid.jsonl", "valid-labels.lst")],
        [], "--piqa {0}"),
    "glue": Source(
        [*(File(f"{_META}/glue/data/{_GLUE_ARCHIVES.get(task, task)}.zip",
                members=rf"({task}/\w+\.tsv)") for task in _GLUE),
         File(f"{_META}/senteval/senteval_data/msr_paraphrase_train.txt", "MRPC/labelled.txt"),
         File(f"{_META}/senteval/senteval_data/msr_paraphrase_test.txt", "MRPC/test.tsv"),
         File(f"{_META}/glue/data/mrpc_dev_ids.tsv", "MRPC/dev_ids.tsv"),
         File(f"{_META}/glue/data/AX.tsv", "diagnostic/diagnostic.tsv"),
         File("https://www.dropbox.com/s/ju7d95ifb072q9f/diagnostic-full.tsv?dl=1",
              "diagnostic/diagnostic-full.tsv")],
        [f"{task}/train.tsv" for task in _GLUE], "--glue {0}"),
    "superglue": Source(
        [File(f"{_META}/glue/superglue/data/v2/{task}.zip", members=rf"({task}/[\w-]+\.jsonl)")
         for task in _SUPERGLUE],
        [f"{task}/*.jsonl" for task in _SUPERGLUE], "--superglue {0}"),
    "blimp": Source(
        [File(_GITHUB.format("alexwarstadt/blimp", "3e56b06fcabca9b30822fc66435fca6b1aa40bb1"),
              members=r"data/(\w+\.jsonl)")],
        ["adjunct_island.jsonl"], "--blimp {0}"),
    "lama": Source(
        [File(_GITHUB.format("yanaiela/pararel", "cb5554678457beb5ac163d888f1ce8cf174b3f0b"),
              members=r"trex_lms_vocab/(P\d+\.jsonl)"),
         File(f"{_OPTIPROMPT}/relation_metainfo/LAMA_relations.jsonl", "LAMA_relations.jsonl"),
         File(f"{_OPTIPROMPT}/common_vocabs/common_vocab_cased.txt", "common_vocab_cased.txt")],
        ["P19.jsonl"], "--lama {0}"),
    "memory_colors": Source(
        [File(f"{_RAW}/lovhag/{_COLORS}/memory_colors/data/{name}", name)
         for name in ("memory_colors.jsonl", "results.csv")],
        [], "--memory-colors {0}"),
    "coco": Source(
        [File(COCO, members=r"(captions_\w+\.json)")],
        ["captions_train2017.json"], "--captions {0}/captions_train2017.json"),
    "wikitext": Source(
        [File("https://wikitext.smerity.com/wikitext-103-raw-v1.zip", members=r"(wiki\.\w+\.raw)")],
        ["wiki.train.raw"], "--general {0}/wiki.train.raw"),
    "wikipedia": Source(
        [File(f"{_RAW}/lovhag/{_SENTENCES}/data/wikipedia/finetune/train.jsonl",
              "sentences.jsonl")],
        [], "--general-test {0}/sentences.jsonl"),
}
# fmt: on
BY_HAND = {
    "jecqa": "JEC-QA is given out on request: apply as https://jecqa.thunlp.org/ says, then pass "
    "its 0_train.json and 1_train.json to `data_prep.py paper --jecqa`",
    "llama-2": "Llama-2 needs a login: accept its licence at "
    "https://huggingface.co/meta-llama/Llama-2-7b-hf and run `hf auth login`; "
    "--preset paper then downloads it",
}
BY_HAND["jec-qa"] = BY_HAND["jecqa"]


def fetch(name: str, out: Path, mirror: str | None = None) -> None:
    """Fill `out`, wholly or not at all. Files that did arrive wait beside it for another try."""
    if name in BY_HAND:
        raise InputError(BY_HAND[name])
    if mirror and not re.match(r"https?://\w", mirror):
        raise InputError(f"--mirror {mirror}: give an address that starts with https:// or http://")
    source, cache = SOURCES[name], out.resolve().with_name(f".{out.resolve().name}.downloads")
    with whole_folder(out) as folder:
        for file in source.files:
            url = f"{mirror.rstrip('/')}/{file.url.split('://')[1]}" if mirror else file.url
            path = cache / hashlib.sha256(url.encode()).hexdigest()[:16]
            if not path.exists():
                _download(url, path)
            if file.url in FILE_CHECKSUMS:
                _require_checksum(url, [path], FILE_CHECKSUMS[file.url], cache)
            if file.members:
                _unpack(url, path, file.members, folder)
            else:
                (folder / file.name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, folder / file.name)
        for pattern in source.expected:
            if not any(folder.glob(pattern)):
                fix = f"unpack the files in {cache} by hand"
                raise InputError(f"{name} came without {pattern}: its layout has changed; {fix}")
        for pattern, checksum in CONTENT_CHECKSUMS.get(name, {}).items():
            files = sorted(folder.glob(pattern), key=str)
            _require_checksum(f"{pattern} of {name}", files, checksum, cache)
        if name == "glue":
            _split_mrpc(folder / "MRPC")
        if name == "memory_colors":
            _list_templates(folder)
    shutil.rmtree(cache)
    print(f"Wrote {name}, which is under its owners' terms. Use it with: {source.use.format(out)}")


def _require_checksum(what: str, files: list[Path], expected: str, cache: Path) -> None:
    digest = hashlib.sha256()
    for path in files:
        digest.update(path.read_bytes())
    if not digest.hexdigest().startswith(expected):
        shutil.rmtree(cache)  # or another try would meet the same bytes
        found = f"its SHA-256 starts {digest.hexdigest()[: len(expected)]}, not {expected}"
        fix = "repeat the command, or use another --mirror"
        raise InputError(f"{what} is not as it was published: {found}; {fix}")


def _download(url: str, path: Path) -> None:
    for attempt in range(1, ATTEMPTS + 1):
        try:
            return _save(url, path)
        except _NETWORK_ERRORS as error:
            if getattr(error, "code", 0) in (401, 403, 404, 410) or attempt == ATTEMPTS:
                fix = "check the network and repeat the command, or fetch it in a browser"
                raise InputError(f"cannot download {url}: {error}; {fix}") from None
            say(f"{url}: {error}; trying again")
            time.sleep(FIRST_WAIT * 2 ** (attempt - 1))


def _save(url: str, path: Path) -> None:
    request = urllib.request.Request(url, headers={"User-Agent": "ilora"})
    draft, size = path.with_suffix(".partial"), 0
    with urllib.request.urlopen(request, timeout=TIMEOUT) as response:
        if response.headers.get_content_type() == "text/html":
            fix = "it may want a login or be over its quota: open it in a browser"
            raise InputError(f"{url} sent a web page and no data; {fix}")
        total, label = response.length, url.split("?")[0].rsplit("/")[-1]
        path.parent.mkdir(exist_ok=True)
        with draft.open("wb") as file, tqdm(None, label, total, unit="B", unit_scale=True) as bar:
            while block := response.read(2**16):
                size += file.write(block)
                bar.update(len(block))
    if size < (total or 1):
        raise ConnectionError(f"it broke off after {size} bytes")
    draft.replace(path)


def _members(path: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    """An archive's regular files. No link is ever made, so none can lead out of the folder."""
    if tarfile.is_tarfile(path):
        with tarfile.open(path) as tar:
            for member in tar:
                file = tar.extractfile(member) if member.isfile() else None
                if file:
                    yield member.name, member.size, file
    else:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if not entry.is_dir():
                    yield entry.filename, entry.file_size, archive.open(entry)


def _unpack(url: str, path: Path, pattern: str, folder: Path) -> None:
    total = 0
    try:
        for name, size, file in _members(path):
            parts = PureWindowsPath(name)  # it splits at either slash, and knows drives
            if parts.anchor or ".." in parts.parts or ":" in name:
                raise tarfile.TarError(f"its member {name!r} lies outside its folder")
            found = re.search(f"(?:^|/){pattern}$", "/".join(parts.parts))
            if found and not any(part.startswith((".", "__MACOSX")) for part in parts.parts):
                total += size
                if total > MAX_ARCHIVE_BYTES:
                    raise tarfile.TarError(f"it holds over {MAX_ARCHIVE_BYTES:,} bytes")
                target = folder / found[1]
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as copy:
                    shutil.copyfileobj(file, copy)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        path.unlink()
        raise InputError(f"cannot unpack {url}: {error}; repeat the command later") from None


def _split_mrpc(folder: Path) -> None:
    """GLUE publishes MRPC's development set as the ids of pairs in Microsoft's training file."""
    dev_ids = {tuple(line.split()) for line in read_text(folder / "dev_ids.tsv").split("\n")}
    header, *rows = read_text(folder / "labelled.txt").strip("\n").split("\n")
    for split in ("train", "dev"):
        own = [row for row in rows if (tuple(row.split("\t")[1:3]) in dev_ids) == (split == "dev")]
        (folder / f"{split}.tsv").write_text("\n".join([header, *own, ""]), encoding="utf-8")


def _list_templates(folder: Path) -> None:
    """Memory Colors has no file of its templates, but its table of results names each of them."""
    rows = read_rows(folder / "results.csv", ["question_template"])
    templates = dict.fromkeys(row["question_template"] for _, row in rows)
    (folder / "templates.txt").write_text("\n".join([*templates, ""]), encoding="utf-8")
