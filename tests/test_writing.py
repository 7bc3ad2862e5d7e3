"""Whole files, tables and a command's last message."""

import pytest

from ilora_core.cli import table_lines
from ilora_core.files import draft_of


def test_a_write_that_fails_leaves_the_old_file_and_no_draft(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), draft_of(path) as draft:
        draft.write_text("new")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.parametrize("is_current", [True, False])
def test_an_empty_folder_is_filled_and_a_full_one_is_never_replaced(
    tmp_path, monkeypatch, is_current
):
    if is_current:
        monkeypatch.chdir(tmp_path)

    def fill(name):
        with draft_of(tmp_path) as draft:
            draft.mkdir()
            (draft / name).write_text("text")

    inode = tmp_path.stat().st_ino
    fill("first")
    with pytest.raises(OSError):
        fill("second")
    assert [p.name for p in tmp_path.iterdir()] == ["first"]
    assert not is_current or tmp_path.stat().st_ino == inode  # a shell stands in it


def test_a_table_is_aligned_and_its_text_stays_text():
    rows = [["task", "score"], ["a|*b", "1.0"]]
    assert table_lines(rows) == ["task  score", "a|*b    1.0"]
    marked = ["| task   | score |", "| ---    | ---   |", r"| a\|\*b | 1.0   |"]
    assert table_lines(rows, markdown=True) == marked


def test_markdown_keeps_dollars_and_underscores_as_text():
    *_, row = table_lines([["a"], ["$x$ _it_ ~~no~~ &amp; zero_shot"]], markdown=True)
    assert row == r"| \$x\$ \_it\_ \~\~no\~\~ \&amp; zero_shot |"
