import json
from statistics import fmean

import pytest
from support import GRADED, file_bytes, predictions, results

from analysis import sweep
from data_prep import InputError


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


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--methods", "seq", "magic"], "no 'magic'"),
        (["--methods", "ilora", "seq --beta 1"], "unrecognized arguments: --beta"),
        (["--tasks", "copy", "count", "--orders", "3"], "--orders 3"),
    ],
)
def test_bad_input_is_named_before_any_run(flags, extra, message, tmp_path):
    with pytest.raises(InputError, match=message):
        sweep.main([*flags, *extra, "--out", str(tmp_path)])
    assert not list(tmp_path.iterdir())
