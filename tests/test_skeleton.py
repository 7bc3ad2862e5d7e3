"""Every script repeats baselines/seq.py to the letter, so that a diff shows its method alone."""

import ast
from pathlib import Path

import pytest
from support import SCRIPTS, TRAINING_SCRIPTS, script_path

# The skeleton's lines that a method may finish in its own way.
OPEN_ENDED = (
    "return eval.parse_flags(parser, ",
    "tasks = data_prep.tokenize(tasks, tokenizer, args",
    "model = causal_lm.load_base_model(args, tasks",
    "theta, grad = causal_lm.flatten_trainable(",
    "return answer_loss(model, ",
    "for t, task in list(enumerate(",
    "pool = task.train",
    "eval.end_step(run, loss=loss, tokens=",
    "eval.save_learner(run, t + 1, task.name, ",
    "return eval.finish(run, tasks, ",
)
SCORED = ("mean_loss, cross_entropy", "mean_loss, loss_as_scored")
REPLAY = (
    "pool = task.train",
    "pool = data_prep.with_replay(task.train, memory, args.replay_share)",
)
# Where a script departs further: the skeleton's text, and its own.
DEPARTURES = {
    "l2p": [SCORED],
    "surprise_replay": [SCORED],
    "er": [REPLAY],
    "ilora": [REPLAY, SCORED],
    "per_task": [("(args.seed, t)", "(args.seed, 0)")],
}


def source(name):
    return Path(script_path(name)).read_text(encoding="utf-8")


def lines(text):
    """The code of `parse_flags` and `main`, a statement a line, without comments or indents."""
    functions = [
        n for n in ast.parse(text).body if getattr(n, "name", "") in ("parse_flags", "main")
    ]
    code = "\n".join(ast.unparse(function) for function in functions)
    code = code.replace("args = eval.parse_flags(", "return eval.parse_flags(")
    return [line.strip() for line in code.splitlines() if line]


def first_missing(skeleton, text):
    """The first of these lines that the script lacks, changes, or has out of order."""
    rest = iter(lines(text))
    for wanted in skeleton:
        start = next((start for start in OPEN_ENDED if wanted.startswith(start)), None)
        if not any(line.startswith(start) if start else line == wanted for line in rest):
            return wanted
    return None


@pytest.mark.parametrize("name", TRAINING_SCRIPTS)
def test_a_script_has_every_line_of_seq_in_order(name):
    skeleton = source("seq")
    for departure in DEPARTURES.get(name, []):
        skeleton = skeleton.replace(*departure)
    assert first_missing(lines(skeleton), source(name)) is None


def test_zero_shot_is_seq_with_lines_left_out():
    own = ("args.skip_untrained = False", "return args")
    kept = [line for line in lines(source("zero_shot")) if line not in own]
    assert first_missing(kept, source("seq")) is None


def test_ilora_has_every_line_of_er_in_order():
    skeleton = lines(source("er").replace(*SCORED))
    skeleton = [line for line in skeleton if not line.startswith(("paper", "data_prep.warn"))]
    assert first_missing(skeleton, source("ilora")) is None


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("theta, 1.0)", "theta, 2.0)"),
        ("dist.all_reduce(grad)", "pass"),
        ("(args.seed, t))", "(t,))"),
    ],
)
def test_a_changed_line_is_noticed(old, new):
    assert old in first_missing(lines(source("seq")), source("ewc").replace(old, new))


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_uses_only_the_public_modules_and_their_backward(name):
    nodes = list(ast.walk(ast.parse(source(name))))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    assert not {module.split(".")[0] for module in modules} & {"ilora_core", "baselines", *SCRIPTS}
    # Only the helper scales a float16 loss. These two have a term that avoids the model.
    assert source(name).count(".backward()") == (name in ("olora", "l2p"))
    assert "encoder_decoder" not in source(name)
