"""Who may import whom, read from the source without running it."""

import ast
import graphlib
import importlib
import json
import re
import sys
import tomllib

import pytest
from support import FOLDERS, FRONT_DOORS, MLM_SCRIPTS, ROOT, SCRIPTS, SOURCES, script_path

PLUMBING = ["ilora_core.cli", "ilora_core.files"]
TESTS = sorted(ROOT.glob("tests/*.py"))
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def imports(path, anywhere=True):
    """The dotted names that a file imports: anywhere, or only as soon as it is loaded."""
    tree = ast.parse(path.read_bytes())
    names = set()
    for node in ast.walk(tree) if anywhere else tree.body:
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names


def packages(path, anywhere=True):
    own = {*FOLDERS, "release", *(file.stem for file in [*ROOT.glob("*.py"), *TESTS])}
    return {name.split(".")[0] for name in imports(path, anywhere)} - own - sys.stdlib_module_names


def import_names(requirements):
    names = (re.match(r"[\w-]+", line)[0].lower().replace("-", "_") for line in requirements)
    return {{"scikit_learn": "sklearn"}.get(name, name) for name in names}


@pytest.mark.parametrize("paths", [SOURCES, TESTS], ids=["source", "tests"])
def test_every_imported_package_is_declared_and_no_extra_is_needed_to_start(paths):
    extras = {name: import_names(lines) for name, lines in PROJECT["optional-dependencies"].items()}
    for_tests = extras.pop("test")
    optional = set().union(*extras.values())
    needed = import_names(PROJECT["dependencies"])
    if paths is TESTS:
        needed |= for_tests | (optional - extras["bench"])
    for path in paths:
        assert packages(path) <= needed | optional, f"{path}: declare it in pyproject.toml"
        assert packages(path, anywhere=False) <= needed, f"{path}: import an extra where it is used"


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in SOURCES}


def own_imports(path):
    """The project's modules that a file imports, or takes a name from."""
    found = {name if name in MODULES else name.rpartition(".")[0] for name in imports(path)}
    return found & MODULES.keys() - {module_name(path)}


GRAPH = {name: own_imports(path) for name, path in MODULES.items()}


def within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def test_there_is_no_import_circle():
    order = list(graphlib.TopologicalSorter(GRAPH).static_order())
    assert order.index("ilora_core.data.examples") < order.index("data_prep") < order.index("ilora")


@pytest.mark.parametrize(
    ("package", "allowed"),
    [
        ("ilora_core.scoring", ["ilora_core.scoring"]),
        ("ilora_core.data", [*PLUMBING, "ilora_core.scoring", "ilora_core.data"]),
        ("ilora_core.datasets", [*PLUMBING, "ilora_core.data", "ilora_core.datasets"]),
        (
            "ilora_core.run",
            [
                *PLUMBING,
                "ilora_core.scoring",
                "ilora_core.data",
                "ilora_core.datasets",
                "ilora_core.run",
            ],
        ),
        ("ilora_core", ["ilora_core"]),
        ("export", [*FRONT_DOORS, "ilora_core"]),
        ("ilora", FRONT_DOORS),
        ("baselines", FRONT_DOORS),
        ("bert_forgetting", [*FRONT_DOORS, "ilora_core", "bert_forgetting"]),
        ("examples", []),
    ],
)
def test_each_part_imports_only_what_it_stands_on(package, allowed):
    pairs = [(name, other) for name in GRAPH if within(name, package) for other in GRAPH[name]]
    if package == "ilora_core.run":  # an old checkpoint's layout depends on the model's layers
        pairs = [p for p in pairs if not (p[0].endswith("migration") and ".model" in p[1])]
    assert any(within(name, package) for name in GRAPH)
    assert not [pair for pair in pairs if not within(pair[1], *allowed)]


def test_the_data_code_needs_no_torch():
    for name, path in MODULES.items():
        if within(
            name, "ilora_core.data", "ilora_core.datasets", "ilora_core.scoring", "data_prep"
        ):
            assert not packages(path) & {"torch", "peft"}, name
            assert "transformers" not in packages(path, anywhere=False), name


def test_nothing_depends_on_an_example():
    assert not [name for name in GRAPH if any(within(n, "examples") for n in GRAPH[name])]


def test_every_file_beside_a_common_folder_is_a_command():
    for folder in ("baselines", "analysis", "bert_forgetting"):
        for path in ROOT.glob(f"{folder}/[!_]*.py"):
            assert b'if __name__ == "__main__":' in path.read_bytes(), path


def test_args_stops_at_the_three_top_files():
    knowing = [name for name, path in MODULES.items() if "argparse" in imports(path)]
    assert [name for name in knowing if within(name, "ilora_core")] == ["ilora_core.cli"]


def names_used(source):
    """The names of the three top files that a script's or a page's text uses."""
    names = set(re.findall(rf"\b(?:{'|'.join(FRONT_DOORS)})\.(?!py\b|jsonl)\w+", source))
    for module, imported in re.findall(rf"from ({'|'.join(FRONT_DOORS)}) import (.+)", source):
        names |= {f"{module}.{name}" for name in imported.split(", ")}
    return names


def test_the_public_names_are_those_that_the_docs_and_the_training_scripts_use():
    scripts = [*SCRIPTS, *MLM_SCRIPTS, "control", "glue", "superglue"]
    paths = [*(ROOT / script_path(name) for name in scripts), *ROOT.glob("docs/*.md")]
    texts = [path.read_text("utf-8") for path in paths]
    used = set().union(*map(names_used, texts), (f"{module}.add_flags" for module in FRONT_DOORS))
    used |= json.loads((ROOT / "tests/release/documented.json").read_bytes())["names"].keys()
    public = {f"{m}.{name}" for m in FRONT_DOORS for name in importlib.import_module(m).__all__}
    assert public == used
