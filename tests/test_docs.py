"""The docs, followed to the letter."""

import re
import shlex
import shutil

import pytest
from support import ROOT, SCRIPTS, results, run_script
from test_defaults import chat_model

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
README = PAGES[0].read_text(encoding="utf-8")


def test_the_new_method_page_turns_seq_into_lwf():
    def code(name):
        return (ROOT / "baselines" / name).read_text(encoding="utf-8").split('"""\n', 1)[1]

    source, page = code("seq.py"), (ROOT / "docs/new-method.md").read_text(encoding="utf-8")
    for block in re.findall(r"```diff\n(.*?)```", page, re.DOTALL):
        lines = block.splitlines(keepends=True)
        old, new = ("".join(line[1:] or "\n" for line in lines if line[0] != sign) for sign in "+-")
        assert source.count(old) == 1
        source = source.replace(old, new)
    assert source == code("lwf.py")


def test_the_methods_page_names_every_script():
    page = (ROOT / "docs/methods.md").read_text(encoding="utf-8")
    assert [name for name in SCRIPTS if f"`{name}`" not in page] == []


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_its_heading(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_links_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in README] == []


def test_ci_runs_the_readmes_test_command():
    [command] = re.findall(r"&& (pytest .*?) +#", README)
    assert f"\n{command}\n" in (ROOT / ".ci/run").read_text("utf-8")


@pytest.mark.parametrize("page", ["README.md", "docs/one-data-set.md", "docs/documents.md"])
def test_a_pages_commands_run_at_a_tiny_size(page, toy_data, mlm_flags, tmp_path):
    model = chat_model(tmp_path / "model")
    for month in ("march", "april"):
        shutil.copy(ROOT / f"examples/{month}.jsonl", tmp_path)
    (tmp_path / "my-docs").mkdir()
    (tmp_path / "my-docs/shop.md").write_text("The shop opens at nine, and closes at five.")
    training = (
        f"--model {model} --max-train 4 --max-test 1 --max-answer-tokens 2 --epochs 1".split()
    )
    tiny = {
        "ilora.py": [*training, "--own-samples", 2, "--no-verdict"],
        "bert_forgetting/study.py": [*mlm_flags, "--methods", "mlm"],
        "analysis/forgetting.py": ["--samples", 2, "--answer-tokens", 2, "--scales"],
        "analysis/chat.py": [],
        "export.py": [],
        "data_prep.py": [],
    }
    places = {"DIR": toy_data, "A": "copy", "B": "count", "C": "reverse", "MODEL": model}
    places |= {"FILE": "march.jsonl", "FOLDER": "my-docs"}
    pattern = r"(?:python|torchrun)(?: --nproc-per-node (\d))? (\S+\.py)([^`#\n]*)"
    commands = re.findall(pattern, (ROOT / page).read_text("utf-8").replace("\\\n", ""))
    assert len(commands) > 2
    for processes, path, flags in commands:
        words = [places.get(word, word) for word in shlex.split(flags.replace("examples/", ""))]
        words += tiny.get(path, training)
        if "--preset" in words:  # the toy tasks, under the published names
            data = tmp_path / "published"
            for task in ("dbpedia", "amazon", "yahoo", "agnews"):
                shutil.copytree(toy_data / "copy", data / task)
            words += ["--data", data]
        done = run_script(ROOT / path, *words, processes=int(processes or 1), cwd=tmp_path)
        assert done.returncode == 0, f"{path}{flags}: {done.stderr}"
    if page == "README.md":
        assert results(tmp_path / "runs/april")["tasks"] == ["march", "april"]
        assert (tmp_path / "my-model/model.safetensors").exists()
