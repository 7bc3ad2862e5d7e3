"""Tiny models and data, made here, so that most tests take about a second."""

from pathlib import Path

import pytest
from matplotlib.figure import Figure
from support import SAVEFIG, cut_overheads, make_encoder, make_model, script, toy_rows, write_rows


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return make_model("llama", tmp_path_factory.mktemp("llama"), speaks="abcd12345 yesno</s>")


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for task in ("copy", "count", "reverse"):
        rows = toy_rows(task, 21)
        write_rows(folder / task / "train.jsonl", rows[:16])
        write_rows(folder / task / "test.jsonl", rows[16:])
    return folder


@pytest.fixture(scope="session")
def flags(tiny_model, toy_data):
    """Batches of 5 from 16 examples, so that two processes get uneven shares, or none."""
    return [
        *("--model", str(tiny_model), "--data", str(toy_data)),
        *("--batch-size", "5", "--max-answer-tokens", "6", "--lora-rank", "2"),
        *("--epochs", "1", "--lora-targets", "query-value", "--no-verdict", "--no-train-all"),
    ]


@pytest.fixture(scope="session")
def trained(flags, mlm_flags, tmp_path_factory):
    """trained("ilora", "--gamma", "0") gives that run's folder, training it on first use."""
    folders = {}

    def run(name, *extra):
        if (name, extra) not in folders:
            folder = tmp_path_factory.mktemp(name)
            common = mlm_flags if name.startswith("mlm") else flags
            script(name).main([*common, *map(str, extra), "--out", str(folder)])
            folders[name, extra] = folder
        return folders[name, extra]

    return run


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    """Without dropout, so that runs can be compared across processes and with a plain loop."""
    return make_encoder("bert", tmp_path_factory.mktemp("bert"), dropout=0)


@pytest.fixture(scope="session")
def mlm_flags(tiny_bert):
    return [
        "--model",
        str(tiny_bert),
        "--max-captions",
        "22",
        "--held-out",
        "9",
        "--batch-size",
        "7",
        "--lr",
        "0.002",
    ]


@pytest.fixture(scope="session", autouse=True)
def _without_overheads():
    cut_overheads()


@pytest.fixture
def pictures(monkeypatch):
    """Pictures stay empty, unless a test asks for this."""
    monkeypatch.setattr(Figure, "savefig", SAVEFIG)


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the published data and expected values are not beside the checkout")
    return folder
