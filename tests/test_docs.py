"""The docs, followed to the letter."""

import re

import pytest
from support import ROOT, SCRIPTS

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
README = PAGES[0].read_text(encoding="utf-8")


def test_the_new_method_page_turns_seq_into_lwf():
    def code(name):
        return (ROOT / "baselines" / name).read_text(encoding="utf-8").split('"""\n', 1)[1]

    source, page = code("seq.py"), (ROOT / "docs/code.md").read_text(encoding="utf-8")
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
