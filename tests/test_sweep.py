import json
from statistics import fmean

import pytest
from release import interface
from support import GRADED, SCRIPTS, file_bytes, predictions, results, script, state

from analysis import compare, sweep
from data_prep import InputError


@pytest.mark.slow
def test_a_sweep_grows_without_repeating_a_run_and_averages_orders(trained, flags, tmp_path):
    command = [*flags, *GRADED[:3], "--out", str(tmp_path), "--seeds", "0", "--methods", "seq"]
    sweep.main(command)
    first = file_bytes(tmp_path)
    assert predictions(tmp_path / "seq/seed-0-order-1") == predictions(trained("seq", *GRADED[:3]))
    sweep.main([*command, "ilora --beta 0.5", "--orders", "2"])
    assert first.items() <= file_bytes(tmp_path).items()  # times and all
    tables = [json.loads(p.read_text())["tables"] for p in tmp_path.glob("tables-*/compare.json")]
    orders = [results(folder) for folder in sorted(tmp_path.glob("ilora-beta-0.5/*"))]
    assert [order["tasks"] for order in orders] == [["copy", "count"], ["count", "copy"]]
    acc = max(tables, key=len)["summary"]["ilora"]["Acc"]["mean"]
    assert acc == fmean(order["acc"][-1] for order in orders)


def test_a_sweep_refuses_runs_of_an_edited_script_and_an_open_quote(flags, tmp_path, capsys):
    mine = tmp_path / "mine.py"
    mine.write_bytes(sweep.SCRIPTS["zero_shot"].read_bytes())
    command = [*flags, *GRADED[:2], f"--out={tmp_path}/out", "--seeds=0", f"--methods={mine}"]
    sweep.main(command)
    mine.write_bytes(mine.read_bytes() + b"EDITED = True\n")
    with pytest.raises(InputError, match="from before this script was edited"):
        sweep.main(command)
    with pytest.raises(InputError, match="quotation mark is not closed"):
        sweep.main([*command, "--methods", "seq '"])


@pytest.mark.parametrize("flag", ["--order", "--orders"])
def test_a_sweep_takes_published_orders_by_number(flag, tmp_path):
    command = ["--preset", "olora", flag, "1", "3", f"--data={tmp_path}", f"--out={tmp_path}"]
    planned = sweep.plan(*sweep.parse_flags([*command, "--methods=seq", "--seeds=0"]))
    first = {
        path.name: script("seq").parse_flags(own).tasks[0] for path, (_, own) in planned.items()
    }
    assert first == {"seed-0-order-1": "dbpedia:match", "seed-0-order-3": "yahoo:match"}


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--methods", "seq", "magic"], "no 'magic'"),
        (["--methods", "ilora", "seq --beta 1"], "unrecognized arguments: --beta"),
        (["--tasks", "copy", "count", "--orders", "3"], "--orders 3"),
        (["--order", "1"], "--order needs a --preset"),
        (["--preset", "olora", "--order", "1", "4"], "has the orders 1, 2, 3"),
    ],
)
def test_bad_input_is_named_before_any_run(flags, extra, message, tmp_path):
    with pytest.raises(InputError, match=message):
        sweep.main([*flags, *extra, "--out", str(tmp_path)])
    assert not list(tmp_path.iterdir())


def test_a_sweep_gives_own_samples_only_where_asked_and_its_tables_say_so(flags, tmp_path):
    rows = ["seq", "ilora", "ilora --own-samples 4"]
    command = [*flags, *GRADED[:2], "--seeds", "0", "--out", str(tmp_path), "--methods", *rows]
    sweep.main(command)  # a single task, for which ilora.py would choose 128
    configs = sorted(tmp_path.glob("*/seed-0-order-1/config.json"), key=str)
    assert [json.loads(path.read_bytes())["own_samples"] for path in configs] == [4, 0, 0]
    [tables] = tmp_path.glob("tables-*")
    for path in [tables / "compare.md", tables / "compare.csv", *tables.glob("*.tex")]:
        assert "4 own samples" in path.read_text("utf-8"), path


def test_every_script_with_a_buffer_keeps_memory_size_examples_of_each_task(trained, tmp_path):
    names = [n for n in SCRIPTS if "--memory-size" in interface.flags(script(n).main)]
    assert names == ["ilora", "agem", "derpp", "er", "gem", "surprise_replay"]
    runs = [trained(name, "--memory-size", 4) for name in names]
    for name, run in zip(names, runs, strict=True):  # each task has 16 examples
        assert state(run)["theta"].equal(state(trained(name, "--memory-fraction", 0.25))["theta"])
    compare.main([*map(str, [*runs, trained("er"), trained("seq")]), "--out", str(tmp_path)])
    rows = json.loads((tmp_path / "compare.json").read_bytes())["rows"]
    assert [row["buffer"] for row in rows.values()] == [8] * 6 + [32, 0]
    assert "None" not in (tmp_path / "compare.md").read_text("utf-8")
