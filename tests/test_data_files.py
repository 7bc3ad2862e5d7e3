"""Bytes to rows: encodings, workbooks, Parquet and Arrow, and the limits on their size."""

import datetime
import gzip
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from support import parse

import data_prep
import eval
from data_prep import InputError
from ilora_core.data import tables
from ilora_core.data.fields import Remarks, read_file
from ilora_core.data.layouts import named_fields


def answers(path, encoding=None):
    fields = named_fields(None, None, encoding)
    return [example.answer for example in read_file(path, "", fields, Remarks())]


def tasks(*paths):
    return data_prep.read_tasks(parse("--data", *paths))


# Encodings


@pytest.mark.parametrize(
    ("encoding", "word"),
    [("cp1252", "£5"), ("cp1250", "żółw"), ("cp1251", "да"), ("gbk", "是的"), ("utf-16-le", "ok")],
)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, encoding, word):
    path = tmp_path / "a.csv"
    path.write_bytes(f"prompt,answer\na,{word}\n".encode(encoding))
    with pytest.raises(InputError, match=r"a.csv, line [12]: not utf-8 text.*--encoding"):
        answers(path)
    assert answers(path, encoding) == [word]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("line", [2, 431, 3000])
def test_one_stray_byte_is_refused_at_its_line(tmp_path, ending, line):
    lines = [b"prompt,answer", *(f"Где {n},é".encode() for n in range(2999))]
    lines[line - 1] += b"\x92"
    (tmp_path / "a.csv").write_bytes(ending.encode().join(lines))
    with pytest.raises(InputError, match=rf"line {line}: not utf-8 text \(byte 0x92\)"):
        answers(tmp_path / "a.csv")


def test_a_byte_order_mark_wins_and_a_wrong_name_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,answer\na,é", encoding="utf-8-sig")
    assert answers(tmp_path / "a.csv", "cp1252") == ["é"]
    (tmp_path / "a.csv").write_text("prompt,answer\na,b")
    for name in ("klingon", "base64"):
        with pytest.raises(InputError, match=f"--encoding {name} cannot read"):
            answers(tmp_path / "a.csv", name)


# Workbooks


def workbook(path, *cells):
    book = openpyxl.Workbook()
    for row in (["Sums"], [], ["Prompt", "Answer", "Check"]):
        book.active.append(row)
    for value, number_format in cells:
        book.active.append(["a", value, "#REF!"])
        book.active.cell(book.active.max_row, 2).number_format = number_format
    book.save(path)
    return book


SHOWN = {
    "25%": (0.25, "0%"),
    "00501": (501, "00000"),
    "$1,234.50": (1234.5, '"$"#,##0.00'),
    "-12.5%": (-0.12549, "0.0%"),
    "3%": (0.025, "0%"),  # Excel rounds a half up
    "7%": (7, '0"%"'),
    "1,200.00 €": (1200, r"#,##0.00\ [$€-407];[Red]\-#,##0.00\ [$€-407]"),
    "$5.00": (5, r'_("$"* #,##0.00_);_("$"* \(#,##0.00\)'),
    "2024-03-05": (datetime.date(2024, 3, 5), "dd.mm.yyyy"),
    "2024-03-04": (datetime.date(2024, 3, 4), "mm-dd-yy"),
    "2024-03-04 09:30:00": (datetime.datetime(2024, 3, 4, 9, 30), "d mmm yy h:mm"),
    "09:30:00": (datetime.time(9, 30), "h:mm"),
    "0.3": (0.1 + 0.2, "General"),
    "1234567890123": (1234567890123, "General"),
    "true": (True, "General"),
    "a\nb": ("a_x000D_\nb", "General"),
}


def test_a_workbook_is_read_as_it_is_shown(tmp_path):
    workbook(tmp_path / "a.xlsx", *SHOWN.values())
    assert answers(tmp_path / "a.xlsx") == list(SHOWN)


@pytest.mark.parametrize(
    "cell",
    [(0.5, "# ?/?"), (5551234, "000-0000"), (1e6, "0.00E+00"), (2500, '0.0,"k"')]
    + [(datetime.timedelta(hours=30), "[h]:mm")],
)
def test_a_number_in_a_format_that_is_not_understood_is_refused(tmp_path, cell):
    workbook(tmp_path / "a.xlsx", cell)
    with pytest.raises(InputError, match="row 4: 'answer' has the format .* write it as text"):
        answers(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("value", "message"), [("#N/A", "is the error #N/A"), ("=1+1", "is a formula with no stored")]
)
def test_a_cell_with_no_value_is_refused_where_it_is_used(tmp_path, value, message):
    workbook(tmp_path / "a.xlsx", *[("fine", "General")] * 20, (value, "General"))
    with pytest.raises(InputError, match=f"row 24: 'answer' {message}"):
        answers(tmp_path / "a.xlsx")


def test_a_hidden_sheet_is_passed_over_and_two_visible_ones_are_refused(tmp_path):
    book = workbook(tmp_path / "a.xlsx", ("old", "General"))
    book.create_sheet("Notes").append(["nothing to train on"])
    sheet = book.create_sheet("New")
    sheet.append(["prompt", "answer"])
    sheet.append(["a", "new"])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="the sheets Sheet and New each hold rows"):
        answers(tmp_path / "a.xlsx")
    book.active, book["Sheet"].sheet_state = 2, "hidden"
    book.save(tmp_path / "a.xlsx")
    assert answers(tmp_path / "a.xlsx") == ["new"]


def test_only_the_cells_under_the_header_count_against_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_CELLS", 1000)
    book = workbook(tmp_path / "a.xlsx", ("b", "General"))
    book.active["XFD300"] = "far away"
    book.save(tmp_path / "a.xlsx")
    assert answers(tmp_path / "a.xlsx") == ["b"]
    book.active["XFD3"] = "name"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="has over 1,000 cells"):
        answers(tmp_path / "a.xlsx")


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.xlsx", "a.parquet"])
def test_a_file_that_unpacks_to_too_much_is_refused(tmp_path, monkeypatch, name):
    rows = [{"prompt": "a", "answer": "b" * 1000}] * 100
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(json.dumps(rows).encode()))
    workbook(tmp_path / "a.xlsx", *[(f"{n:b>1000}", "General") for n in range(100)])
    pyarrow.parquet.write_table(table(rows), tmp_path / "a.parquet")
    assert len(answers(tmp_path / name)) == 100
    monkeypatch.setattr(tables, "MAX_UNPACKED_BYTES", 50_000)
    with pytest.raises(InputError, match="unpacks to over 50,000 bytes"):
        answers(tmp_path / name)


# Parquet and Arrow

MOODS = {"names": ["sad", "glad"], "_type": "ClassLabel"}


def table(rows, **features):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return pyarrow.Table.from_pylist(rows, metadata=metadata)


def labelled(labels, feature=MOODS, start=0):
    rows = [{"text": f"text {n}", "label": label} for n, label in enumerate(labels, start)]
    return table(rows, label=feature)


def save_to_disk(folder, *tables):
    folder.mkdir(parents=True)
    names = [f"data-{n:05}-of-{len(tables):05}.arrow" for n in range(len(tables))]
    for name, shard in zip([*names, "cache-1f.arrow"], [*tables, tables[0]], strict=True):
        with pyarrow.ipc.new_stream(str(folder / name), shard.schema) as stream:
            stream.write_table(shard)
    (folder / "dataset_info.json").write_text("{}")
    state = {"_data_files": [{"filename": name} for name in names]}
    (folder / "state.json").write_text(json.dumps(state))


def test_class_numbers_become_their_names_and_minus_one_is_no_label(tmp_path):
    path = tmp_path / "test.parquet"
    pyarrow.parquet.write_table(labelled([1, 0] * 5 + [-1]), path)
    assert answers(path) == ["glad", "sad"] * 5
    pyarrow.parquet.write_table(labelled([[1, 0, 1]], {"feature": MOODS, "_type": "List"}), path)
    assert answers(path) == ['["glad", "sad", "glad"]']
    for labels, message in (([-1, -1], "move the test file away"), ([0, 2], "row 2: 'label' is 2")):
        pyarrow.parquet.write_table(labelled(labels), path)
        with pytest.raises(InputError, match=message):
            answers(path)


def test_a_saved_data_set_is_one_task_of_all_its_shards(tmp_path):
    save_to_disk(tmp_path / "moods", labelled([0] * 5), labelled([1] * 5, start=5))
    for path in (tmp_path, tmp_path / "moods"):
        (task,) = tasks(path)
        assert task.name == "moods"
        assert sorted(e.answer for e in task.train + task.test) == ["glad"] * 5 + ["sad"] * 5
    (tmp_path / "moods/data-00001-of-00002.arrow").unlink()
    with pytest.raises(InputError, match="lacks the shard data-00001-of-00002"):
        tasks(tmp_path)


def test_a_saved_dictionary_of_data_sets_gives_its_splits(tmp_path):
    for split, start, count in (("train", 0, 4), ("test", 10, 3), ("validation", 20, 2)):
        save_to_disk(tmp_path / "moods" / split, labelled([0] * count, start=start))
    (tmp_path / "moods/dataset_dict.json").write_text('{"splits": ["train", "test", "validation"]}')
    for path in (tmp_path, tmp_path / "moods"):
        (task,) = tasks(path, "--eval-every", 1)
        assert [len(rows) for rows in (task.train, task.test, task.validation)] == [4, 3, 2]
    with pytest.raises(InputError, match="would be trained on as a task of its own"):
        tasks(tmp_path / "moods/train", tmp_path / "moods/test")


def test_a_matrix_whose_row_is_blank_is_refused_and_not_shifted(tmp_path):
    (tmp_path / "R.csv").write_text(",a,b\na,,\nb,40,70\n")
    with pytest.raises(InputError, match="line 2: a has no scores"):
        eval.main(["matrix", str(tmp_path / "R.csv")])
