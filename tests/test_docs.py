"""The docs, followed to the letter."""

import re
import runpy

import torch
from support import ROOT, state


def test_the_new_method_page_gives_a_method(trained, flags, tmp_path):
    source = (ROOT / "baselines/seq.py").read_text(encoding="utf-8")
    page = (ROOT / "docs/new-method.md").read_text(encoding="utf-8")
    for block in re.findall(r"```diff\n(.*?)```", page, re.DOTALL):
        lines = block.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        assert source.count(old) == 1
        source = source.replace(old, new)
    (tmp_path / "l2.py").write_text(source, encoding="utf-8")
    main = runpy.run_path(str(tmp_path / "l2.py"))["main"]
    for weight in ("0", "10"):
        main([*flags, "--l2-weight", weight, "--out", str(tmp_path / weight)])
    seq, first = state(trained("seq"))["theta"], state(trained("seq", "--tasks", "copy"))["theta"]
    assert torch.equal(state(tmp_path / "0")["theta"], seq)
    assert torch.dist(state(tmp_path / "10")["theta"], first) < torch.dist(seq, first)


def test_every_link_between_pages_leads_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [
        (p, link) for p in pages for link in re.findall(r"\]\(([^):#]+)[)#]", p.read_text("utf-8"))
    ]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []
