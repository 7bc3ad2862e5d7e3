import pytest
from support import results, script, toy_rows, write_rows

import data_prep
from data_prep import InputError, read_tasks
from ilora_core.datasets import streams
from ilora_core.run.settings import ORDERS


def parsed(words):
    return script("seq").parse_flags([*words.split(), "--data", ".", "--out", "absent"])


@pytest.mark.parametrize("preset", ORDERS)
def test_each_order_has_each_task_once(preset):
    first, *others = ORDERS[preset].values()
    assert len(set(first)) == len(first) == {"olora": 4, "trace": 8, "banking77": 7}.get(preset, 15)
    assert all(sorted(order) == sorted(first) and order != first for order in others)


def test_the_converter_knows_every_task_of_the_long_orders():
    assert set(ORDERS["olora-long"][4]) == set(streams._OLORA_KINDS)


def test_a_preset_gives_its_order_and_metric_and_a_given_flag_wins():
    args = parsed("--preset olora --order 3 --lr 0.5")
    assert args.tasks == ["yahoo:match", "amazon:match", "agnews:match", "dbpedia:match"]
    assert (args.lr, args.batch_size, args.model) == (0.5, 64, "google-t5/t5-large")
    own = parsed("--preset olora --tasks agnews yahoo:exact mine")
    assert own.tasks == ["agnews:match", "yahoo:exact", "mine"]


def test_traces_epochs_follow_its_tasks():
    assert list(parsed("--preset trace").epochs) == [5, 3, 7, 5, 3, 5, 5, 7]
    args = parsed("--preset trace --tasks 20Minuten FOMC")
    assert (list(args.epochs), args.tasks) == ([7, 3], ["20Minuten:sari", "FOMC:choice"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--preset olora-long --order 1", "has the orders 4, 5, 6"),
        ("--preset paper --order 1", "--order needs a --preset"),
        ("--preset olora --order 1 --tasks agnews", "leave one of them out"),
    ],
)
def test_an_order_that_does_not_exist_is_named(words, message):
    with pytest.raises(InputError, match=message):
        parsed(words)


def test_a_preset_trains_in_its_order_and_never_tunes_on_a_copy_of_test(tiny_model, tmp_path):
    for task in ORDERS["olora"][1]:
        write_rows(tmp_path / task / "train.json", toy_rows("copy", 10))
        for split in ("dev", "test"):
            write_rows(tmp_path / task / f"{split}.json", [{"prompt": "secret", "answer": "a"}])
    where = f"--model {tiny_model} --data {tmp_path} --out {tmp_path}/.run --max-answer-tokens 1"
    script("seq").main(f"--preset olora --order 2 --split eval --skip-untrained {where}".split())
    assert results(tmp_path / ".run")["stages"] == ["dbpedia", "amazon", "agnews", "yahoo"]
    scored = [path.read_text() for path in tmp_path.glob(".run/predictions/*")]
    assert len(scored) == 10 and "secret" not in "".join(scored)


def test_supernis_published_files_convert_to_the_presets_tasks(shared, tmp_path):
    data_prep.main(["superni", f"--superni={shared}/data/superni", f"--out={tmp_path}"])
    assert {path.name for path in tmp_path.iterdir()} == set(ORDERS["superni"][1])
    tasks = read_tasks(script("seq").parse_flags(["--preset=superni", f"--data={tmp_path}"]))
    assert {task.metric for task in tasks} == {"rouge-l"}
    assert len(tasks[4].test) == 100 and any(example.references for example in tasks[4].test)
