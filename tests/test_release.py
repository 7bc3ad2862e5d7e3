"""What the last release documents keeps working, and what any release stored opens whole.

release/record.py says what is recorded, and how.
"""

import argparse
import importlib
import json
import pkgutil
import re
import runpy
import shlex
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from release import interface
from safetensors.torch import load_file
from support import (
    ROOT,
    SCRIPTS,
    file_bytes,
    predictions,
    read_lines,
    results,
    script,
    slow_except,
    toy_rows,
    write_rows,
)

import causal_lm
import eval
import export
from analysis import compare
from data_prep import InputError

RECORDED = Path(__file__).parent / "release"
FLAGS = json.loads((RECORDED / "flags.json").read_bytes())
DOCUMENTED = json.loads((RECORDED / "documented.json").read_bytes())
RELEASES = ["8730a69", "bab7cce", "eebeda4"]  # the commits of 0.1.0, 0.2.0 and 0.3.0
OWN_SAMPLE_FLAGS = ("--own-samples", "--kl-weight")
ER_WITH_OWN_SAMPLES = ("er-own-samples", "no-template")  # in 0.3.0, by its flag and by default
# 0.2.0 passed over a field of these rows, showed their numbers otherwise, or kept the last weights.
CHANGED = ["bab7cce/half/no-template", "bab7cce/half/workbook", "bab7cce/continued/patience"]
ARCHIVES = [*RELEASES, "bab7cce-families"]


def cases(kind):
    """Each recorded run of that kind, as RELEASE/KIND/NAME."""
    found = set()
    for release in ARCHIVES:
        with tarfile.open(RECORDED / f"{release}.tar.xz") as archive:
            folders = [name.split("/")[:2] for name in archive.getnames() if "/" in name]
        found |= {f"{release}/{kind}/{name}" for top, name in folders if top == kind}
    return sorted(found)


FINISHED = cases("finished")


def takes_every_released_call(released, today):
    """The released arguments stand where they stood, and each new one can be left out."""

    def by_position(words):
        end = next((n for n, word in enumerate(words) if word.startswith("*")), len(words))
        return [word.partition("=")[0] for word in words[:end]]

    names = [word.partition("=")[0] for word in today]
    # A required argument may gain a default; a default stays as it was.
    are_kept = all(word in today or word in names for word in released if word != "*")
    are_optional = all("=" in word or word[0] == "*" or word in released for word in today)
    old, new = by_position(released), by_position(today)
    return are_kept and are_optional and old == (new if "*args" in released else new[: len(old)])


@pytest.mark.parametrize(
    ("today", "is_fine"),
    [("a b=1 c=2", True), ("a=0 b=1", True), ("a b=1 * c=2", True), ("a b=2", False)]
    + [("a b", False), ("a c=2 b=1", False), ("a * b=1", False), ("a b=1 * c", False)],
)
def test_the_comparison_of_arguments_tells_a_break_from_an_addition(today, is_fine):
    assert takes_every_released_call(["a", "b=1"], today.split()) == is_fine


@pytest.mark.parametrize("name", DOCUMENTED["names"])
def test_every_documented_name_takes_its_released_arguments(name):
    value, released = pkgutil.resolve_name(name), DOCUMENTED["names"][name]
    if name == "eval.launch":  # the default of this argument is a message, which may be reworded
        released = [re.sub("^less_memory=.*", "less_memory", word) for word in released]
    assert released is None or takes_every_released_call(released, interface.arguments(value))


@pytest.mark.parametrize("module", FLAGS)
def test_every_released_flag_takes_its_released_values(module):
    released, today = FLAGS[module], interface.flags(importlib.import_module(module).main)
    if module == "baselines.er":  # the changelog has the upgrade step
        released = {f: old for f, old in released.items() if f not in OWN_SAMPLE_FLAGS}
    assert released.keys() <= today.keys()
    for flag, old in released.items():
        new = today[flag]
        assert new["nargs"] in ([None, "?", "+"] if old["nargs"] is None else [old["nargs"]]), flag
        assert new["choices"] is None or set(old["choices"] or [None]) <= set(new["choices"]), flag
        assert old["required"] or not new["required"], flag
    commands = {flag.rpartition("--")[0] for flag in released if "--" in flag}
    added = [flag for flag in today.keys() - released if flag.rpartition("--")[0] in commands]
    assert not [flag for flag in added if "--" in flag and today[flag]["required"]]


def test_every_documented_command_is_understood(monkeypatch):
    class Parsed(BaseException):
        pass

    def parse_then_stop(parser, *arguments):
        _, unknown = parse(parser, *arguments)
        raise Parsed(unknown)

    parse = argparse.ArgumentParser.parse_known_args
    monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", parse_then_stop)
    # The docs' shell variables and placeholders, and a command that a sentence only names.
    stand_ins = {"$n": "1", "$b": "0.5", "$T5": "", "$EACH": "--out SWEEP", "$SMALL": ""}
    stand_ins |= {"; done": "", "--metric M": "--metric exact", "mine.py": "lwf.py"}
    stand_ins |= {"$TEXT": "", "download NAME": "download olora"}
    own = [command for command in DOCUMENTED["commands"] if not command.startswith("LLAMA_CPP")]
    for command in set(own) - {"data_prep.py download"}:
        for word, stand_in in stand_ins.items():
            command = command.replace(word, stand_in)
        path, *argv = shlex.split(command)
        assert (ROOT / path).is_file()
        if argv and not path.startswith("examples"):  # an example has no flags
            with pytest.raises(Parsed) as parsed:
                runpy.run_path(str(ROOT / path))["main"](argv)
            if path.endswith("sweep.py"):  # it passes the other flags on to each run
                others = parsed.value.args[0]
                with pytest.raises(Parsed) as parsed:
                    script("ilora").main(others)
            assert parsed.value.args[0] == [], command


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    for release in ARCHIVES:
        with tarfile.open(RECORDED / f"{release}.tar.xz") as archive:
            for entry in archive:
                content, path = archive.extractfile(entry).read(), folder / release / entry.name
                if entry.name.endswith(".json"):
                    content = content.replace(b"/stored", (folder / release).as_posix().encode())
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
    return folder


def finished(recorded):
    """The finished run of the same command."""
    return recorded.parents[1] / "finished" / recorded.name


def command(recorded, out, is_upgraded=True):
    commands = json.loads((recorded.parents[1] / "commands.json").read_bytes())
    name, *argv = commands[recorded.name].split()
    if is_upgraded and recorded.parts[-3] == "eebeda4" and recorded.name in ER_WITH_OWN_SAMPLES:
        name, argv = "ilora", [*argv, "--gamma", "0", "--learner", "fast", "--no-logit-adjustment"]
    return name, [*argv, "--out", str(out)]


# The changelog's upgrade steps, with which a new run is what the same command gave in the release.
OLD_DEFAULTS = ["--epochs", "1", "--lora-targets", "query-value"]


def old_epochs(recorded):
    """The --epochs that 0.3.0 chose for a run, which today's rule would raise."""
    config = json.loads((recorded / "config.json").read_bytes())
    if "epochs" not in config.get("chosen", []):
        return []
    return ["--epochs", re.sub(r"[][ ]", "", str(config["epochs"]))]


@pytest.fixture(autouse=True)
def _released_samples(request, monkeypatch):
    """A model now writes other samples, so `self_replay` is compared on those that it wrote."""
    case = getattr(getattr(request.node, "callspec", None), "params", {}).get("case", "")
    if case.endswith("self-replay"):
        run = request.getfixturevalue("stored") / case.replace("half", "finished")
        read = causal_lm.saved_samples
        monkeypatch.setattr(causal_lm, "saved_samples", lambda p, _: read(run / "samples" / p.name))


def assert_close(ours, theirs):
    """JSON values, to the rounding of another processor. Ours may hold more keys."""
    if isinstance(theirs, dict):
        for key in theirs:
            assert_close(ours[key], theirs[key])
    elif isinstance(theirs, list):
        for our_item, their_item in zip(ours, theirs, strict=True):
            assert_close(our_item, their_item)
    elif isinstance(theirs, float):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    else:
        assert ours == theirs


LABELS = ("format", "method", "verdict", "lost_much")  # a verdict is now worded otherwise


def assert_same_run(ours, theirs):
    assert_close(results(ours), {k: v for k, v in results(theirs).items() if k not in LABELS})
    assert_close(predictions(ours), predictions(theirs))
    logs = [path.relative_to(theirs) for path in theirs.rglob("log.jsonl")]
    for path in logs:
        keys = ("task", "step", "loss", "lr", "grad_norm")
        lines = [{key: line[key] for key in keys} for line in read_lines(theirs / path)]
        assert_close(read_lines(ours / path), lines)
    assert logs
    assert_same_weights(ours, theirs)


def weights(path):
    """By the names that they have in a model which is loaded without its towers."""
    return {name.replace(".language_model.", "."): w for name, w in load_file(path).items()}


def assert_same_weights(ours, theirs):
    for path in theirs.rglob("*.safetensors"):
        their_weights, our_weights = weights(path), weights(ours / path.relative_to(theirs))
        # The towers never trained, and neither does the LoRA that experts have gained.
        for name in our_weights.keys() ^ their_weights.keys():
            assert re.search("vis|experts|gate", name) and "families" in str(theirs)
            assert "lora_" not in name or not our_weights.get(name, torch.zeros(1)).any()
            their_weights.pop(name, None)
        gaps = torch.cat([(our_weights[n] - w).abs().flatten() for n, w in their_weights.items()])
        # Where a gradient is nearly zero, Adam turns its rounding into a whole step.
        assert (gaps > 2e-4).float().mean() < 0.01, path


@pytest.mark.parametrize("case", sorted({*cases("half")} - {*CHANGED}))
def test_a_half_finished_run_resumes_to_the_end_that_the_release_reached(stored, case, tmp_path):
    half = shutil.copytree(stored / case, tmp_path / "run")
    log = next(half.rglob("log.jsonl"))
    kept = log.read_bytes().splitlines()[:-1]  # with their seconds: these steps are not taken again
    name, argv = command(stored / case, half)
    script(name).main(argv)
    assert log.read_bytes().splitlines()[: len(kept)] == kept
    assert_same_run(half, finished(stored / case))


@pytest.mark.parametrize("case", FINISHED)
def test_the_command_of_a_finished_run_reports_it_and_changes_nothing(stored, case, capsys):
    run = stored / case
    before = file_bytes(run)
    name, argv = command(run, run)
    script(name).main(argv)
    assert str(run) in capsys.readouterr().out
    assert file_bytes(run) == before


@pytest.mark.parametrize("case", sorted({*cases("continued")} - {*CHANGED}))
def test_a_finished_run_continues_as_it_did_in_the_release(stored, case, tmp_path):
    name, _ = command(stored / case, tmp_path)
    earlier = ["--continue-from", str(shutil.copytree(finished(stored / case), tmp_path / "old"))]
    earlier += old_epochs(stored / case)
    script(name).main([*earlier, "--tasks", "reverse:edit", "--out", str(tmp_path / "run")])
    assert_same_run(tmp_path / "run", stored / case)


def stored_rows(run, task, part):
    return [(row["prompt"], row["answer"]) for row in read_lines(run / "data" / task / part)]


@pytest.mark.parametrize(
    ("case", "task", "read_today"),
    [
        ("no-template", "questions", lambda prompt, answer: (f"{prompt}\na b", answer)),
        ("workbook", "shares", lambda prompt, answer: (prompt, f"{float(answer):.0%}")),
    ],
)
def test_a_misread_run_goes_on_with_the_right_reading_of_the_rows_that_it_scored(
    stored, case, task, read_today, tmp_path, capsys
):
    half = shutil.copytree(stored / "bab7cce/half" / case, tmp_path / "run")
    name, argv = command(stored / "bab7cce/half" / case, half)
    script(name).main(argv)
    assert "now gives other rows" in capsys.readouterr().err
    scored = [read_today(r["prompt"], r["answer"]) for r in predictions(half)[f"0-{task}.jsonl"]]
    assert stored_rows(half, task, "scored.jsonl") == scored
    assert len(train := stored_rows(half, task, "train.jsonl")) > 17 and not {*train} & {*scored}


def test_a_run_of_format_3_from_before_logit_adjustment_goes_on_without_it(trained, tmp_path):
    plain = "--no-logit-adjustment"
    run = shutil.copytree(trained("ilora", "--tasks", "copy", plain), tmp_path / "run")
    config = json.loads((run / "config.json").read_bytes())
    del config["logit_adjustment"]
    (run / "config.json").write_text(json.dumps(config))
    more = tmp_path / "more"
    script("ilora").main(["--continue-from", str(run), "--tasks", "count", "--out", str(more)])
    assert json.loads((more / "config.json").read_bytes())["logit_adjustment"] is False


def test_a_retired_setting_is_named(stored, tmp_path, capsys):
    earlier = ["--continue-from", str(stored / "bab7cce/finished/patience")]
    script("seq").main([*earlier, "--tasks", "reverse:edit", "--out", str(tmp_path / "more")])
    assert "--patience now keeps the best" in capsys.readouterr().err
    run = str(stored / "eebeda4/finished/no-template")
    more = ["--continue-from", run, "--out", str(tmp_path / "er")]
    for argv in (["--out", run], more, ["--own-samples", "6"]):
        with pytest.raises(InputError, match="own-samples.*ilora.py --gamma 0 --learner fast"):
            script("er").main(argv)


@pytest.mark.parametrize(
    ("case", "file"), [("bab7cce/finished/chats", "chats"), ("eebeda4/finished/one-file", "march")]
)
def test_an_old_run_gets_its_rows_and_no_later_file_leaks_into_them(stored, case, file, tmp_path):
    run, old = shutil.copytree(stored / case, tmp_path / "run"), stored / case.split("/")[0]
    config, path = json.loads((run / "config.json").read_bytes()), tmp_path / f"{file}.jsonl"
    data = str(path) if config["format"] == 1 else [str(path)]
    (run / "config.json").write_text(json.dumps(config | {"data": data}))
    rows = read_lines(shutil.copy(old / path.name, path))
    again = write_rows(tmp_path / "again.jsonl", rows[::-1] + toy_rows("count", 20))
    more = ["--continue-from", str(run), "--data", str(again), "--no-train-all"]
    script("ilora").main([*more, "--out", str(tmp_path / "more")])
    scored, trained = (
        {row for task in (file, "again") for row in stored_rows(tmp_path / "more", task, part)}
        for part in ("scored.jsonl", "train.jsonl")
    )
    first = {(row["prompt"], row["answer"]) for row in predictions(run)[f"0-{file}.jsonl"]}
    assert first <= scored and not scored & trained
    path.unlink()
    script("ilora").main([*more, "--out", str(tmp_path / "after")])
    assert predictions(tmp_path / "after") == predictions(tmp_path / "more")


def test_an_old_run_whose_file_was_edited_continues_but_is_not_reported_as_new(stored, tmp_path):
    run = shutil.copytree(stored / "eebeda4/finished/one-file", tmp_path / "run")
    rows = read_lines(stored / "eebeda4/march.jsonl")
    path = write_rows(tmp_path / "march.jsonl", [*toy_rows("count", 5), *rows])
    config = json.loads((run / "config.json").read_bytes())
    (run / "config.json").write_text(json.dumps(config | {"data": [str(path)]}))
    with pytest.raises(InputError, match="differs from the rows.*--continue-from"):
        script("ilora").main(["--data", str(path), "--out", str(run)])
    april, more = str(stored / "eebeda4/april.jsonl"), tmp_path / "more"
    script("ilora").main(["--continue-from", str(run), "--data", april, "--out", str(more)])
    scored = [(row["prompt"], row["answer"]) for row in predictions(run)["0-march.jsonl"]]
    assert stored_rows(more, "march", "scored.jsonl") == scored
    assert not {*scored} & {*stored_rows(more, "march", "train.jsonl")}
    assert not (run / "data").exists()  # the edited rows are not those that it had


SCORED = [c for c in cases("half") if "bert" not in c and c not in CHANGED]


@pytest.mark.parametrize("case", SCORED)
def test_each_saved_form_scores_as_it_did(stored, case, capsys):
    run = finished(stored / case)
    eval.main(["run", str(run)])
    scores = json.loads(capsys.readouterr().out)["scores"]
    assert_close(list(scores.values()), results(run)["R"][-1])


@pytest.mark.parametrize("case", cases("exported"))
def test_a_finished_run_exports_the_weights_that_it_did(stored, case, tmp_path):
    export.main([str(finished(stored / case)), "--out", str(tmp_path)])
    assert (stored / case / "model.safetensors").exists()
    assert_same_weights(tmp_path, stored / case)


def test_an_adapter_stored_without_the_tower_starts_a_run_and_exports_with_it(stored, tmp_path):
    run = stored / "bab7cce/finished/vision-tower"
    name, argv = command(run, tmp_path / "new")
    script(name).main(
        [*argv, "--init-adapter", str(run / "adapters/2-count"), "--tasks", "count:edit"]
    )
    assert_close(predictions(tmp_path / "new")["0-count.jsonl"], predictions(run)["2-count.jsonl"])
    export.main([str(run), "--out", str(tmp_path / "model")])
    old, new = (
        load_file(f / "model.safetensors") for f in (stored / "bab7cce/qwen", tmp_path / "model")
    )
    assert {key.split(".")[-2] for key in old if not old[key].equal(new[key])} == {
        "q_proj",
        "v_proj",
    }


@pytest.mark.parametrize("release", RELEASES)
def test_stored_runs_compare_as_they_did(stored, release, tmp_path):
    theirs = json.loads((stored / release / "compared/compare.json").read_bytes())
    compare.main(
        [*(run for runs in theirs["runs"].values() for run in runs), "--out", str(tmp_path)]
    )
    ours = json.loads((tmp_path / "compare.json").read_bytes())
    assert_close(ours, {key: theirs[key] for key in ("tasks", "against", "tables", "matrices")})


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_run_and_a_new_one_are_two_seeds_of_one_row(stored, release, tmp_path):
    old = stored / release / "finished/two-learners"
    name, argv = command(old, tmp_path / "new")
    defaults = old_epochs(old) if release == "eebeda4" else OLD_DEFAULTS
    script(name).main([*defaults, "--no-logit-adjustment", *argv, "--seed", "1"])
    runs = [str(old), str(tmp_path / "new")]
    compare.main([*runs, "--out", str(tmp_path / "tables")])
    assert json.loads((tmp_path / "tables/compare.json").read_bytes())["runs"] == {"ilora": runs}


# These runs rest on defaults, which a later version may choose otherwise.
ON_DEFAULTS = ("chats", "no-template", "workbook", "bert-photos", "patience", "documents")
ON_DEFAULTS += ("one-file", "next-file")  # which of a file's rows are held out


COPIED = [c for c in FINISHED if c.startswith("bab7cce/") and not c.endswith(ON_DEFAULTS)]
COPIED += [c for c in FINISHED if c.startswith("eebeda4") and not c.endswith(ON_DEFAULTS)]


@pytest.mark.parametrize("case", slow_except(COPIED, *COPIED[::5]))
def test_a_copy_of_a_released_script_gives_its_run_on_todays_shared_code(stored, case, tmp_path):
    name, argv = command(stored / case, tmp_path, is_upgraded=False)
    release = case.split("/")[0]
    argv = [*OLD_DEFAULTS, *argv] if name in SCRIPTS and release == "bab7cce" else argv
    argv += old_epochs(stored / case) if name in SCRIPTS and release == "eebeda4" else []
    runpy.run_path(str(stored / release / "scripts" / f"{name}.py"))["main"](argv)
    assert_same_run(tmp_path, stored / case)
