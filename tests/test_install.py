"""The wheel, unpacked away from the checkout."""

import os
import shutil
import sys
import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder
from support import FRONT_DOORS, ROOT, SOURCES, predictions, run_command


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(folder)
    os.remove(wheel)
    return folder


def python(*words, cwd, site=None):
    # -S skips the file that puts the checkout on the path; the packages come by PYTHONPATH.
    paths = [path for path in sys.path if path.endswith("-packages")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *paths] if site else paths)}
    return run_command(sys.executable, "-S", *words, cwd=cwd, env=env)


@pytest.fixture
def ilora(site, tmp_path):
    return lambda *words: python("-m", "ilora_core.command", *words, cwd=tmp_path, site=site)


def test_it_adds_no_common_name(site):
    names = {path.name for path in site.glob("[!_]*") if path.suffix != ".dist-info"}
    assert names == {"ilora_core", "ilora_scripts"}
    assert "ilora = ilora_core.command:main" in next(site.glob("*/entry_points.txt")).read_text()


def test_it_runs_a_script_by_its_path(ilora, trained, flags, tmp_path):
    done = ilora("baselines/er.py", *flags, "--out", "run")
    assert done.returncode == 0, done.stderr
    assert predictions(tmp_path / "run") == predictions(trained("er"))
    message = ilora("er").stderr
    assert "error: no script er; choose from" in message
    assert "baselines/er.py" in message and "ilora_core" not in message


def test_a_copy_runs_with_its_own_edits_and_is_never_overwritten(ilora, tmp_path):
    assert ilora("--copy", "mine").returncode == 0
    assert ilora("mine/data_prep.py", "demo", "--out", "demo").returncode == 0
    (tmp_path / "mine/data_prep.py").write_text("raise SystemExit('edited')")
    (tmp_path / "mine/baselines/own.py").write_text("import data_prep")
    assert "is not empty" in ilora("--copy", "mine").stderr
    assert ilora("mine/baselines/own.py").stderr == "edited\n"
    (tmp_path / "mine/ilora_core/__init__.py").write_text("raise SystemExit('core edited')")
    (tmp_path / "mine/baselines/own.py").write_text("import ilora_core")
    assert ilora("mine/baselines/own.py").stderr == "core edited\n"


def test_a_copy_holds_every_source_file(ilora, tmp_path):
    ilora("--copy", ".")
    for path in {*SOURCES, *ROOT.glob("examples/*.*")}:
        assert (tmp_path / path.relative_to(ROOT)).read_bytes() == path.read_bytes()


@pytest.mark.slow
def test_a_script_runs_beside_the_front_doors_once_installed(site, trained, flags, tmp_path):
    for name in ("ilora", *FRONT_DOORS):
        shutil.copy(ROOT / f"{name}.py", tmp_path)
    done = python("ilora.py", *flags, "--out", "run", cwd=tmp_path, site=site)
    assert done.returncode == 0, done.stderr
    assert predictions(tmp_path / "run") == predictions(trained("ilora"))


def test_without_ilora_core_each_front_door_says_so_in_one_line(tmp_path):
    for name in FRONT_DOORS:
        shutil.copy(ROOT / f"{name}.py", tmp_path)
    code = "import sys\nfor name in sys.argv[1:]:\n  try: __import__(name)\n"
    code += "  except SystemExit as stop: print(stop)"
    lines = python("-c", code, *FRONT_DOORS, cwd=tmp_path).stdout.splitlines()
    assert len(lines) == 3 and all("ilora_core/ is missing; copy it" in line for line in lines)
