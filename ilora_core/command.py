"""Run or copy the scripts of the I-LoRA package.

    ilora [flags]                   ilora.py, the main job
    ilora baselines/er.py [flags]   any other script; a file of yours at that path comes first
    ilora --copy DIR                write all the code into a new folder, for editing

On several processes: torchrun --nproc-per-node 2 --no-python ilora baselines/er.py
"""

import runpy
import shutil
import sys
from pathlib import Path

_HERE = Path(__file__).resolve().parents[1]
_SCRIPTS = _HERE / "ilora_scripts" if (_HERE / "ilora_scripts").is_dir() else _HERE
_FOLDERS = ("baselines", "analysis", "bert_forgetting", "examples")


def _packaged() -> dict[Path, Path]:
    """Each file of the package, by its place in a checkout."""
    files = {Path(path.name): path for path in _SCRIPTS.glob("*.py")}
    for folder in [_HERE / "ilora_core", *(_SCRIPTS / name for name in _FOLDERS)]:
        for pattern in ("*.py", "*.ipynb", "*.jsonl", "*.sh", "*.sha256"):
            files |= {path.relative_to(folder.parent): path for path in folder.rglob(pattern)}
    return dict(sorted(files.items()))


def _copy(folder: Path) -> None:
    try:
        if folder.exists() and any(folder.iterdir()):
            sys.exit(f"error: --copy {folder} is not empty; choose a new folder")
        for place, path in _packaged().items():
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / place)
    except OSError as error:
        sys.exit(f"error: --copy {folder}: {error.strerror}; choose another folder")
    print(f"Wrote the scripts. Run your copies as in: ilora {folder / 'baselines/er.py'}")


def _find_script(name: str) -> Path:
    for path in (Path(name), _SCRIPTS / name):
        if path.is_file():
            return path
    is_script = b'\nif __name__ == "__main__"'
    names = [str(place) for place, path in _packaged().items() if is_script in path.read_bytes()]
    names = [name for name in names if not name.startswith("ilora_core")]
    sys.exit(f"error: no script {name}; choose from {', '.join(names)}")


def main() -> None:
    words = sys.argv[1:]
    if words[:1] == ["--copy"]:
        if len(words) != 2:
            sys.exit("error: write --copy DIR")
        _copy(Path(words[1]))
        return
    if words in (["--help"], ["-h"]):
        print(__doc__)
    script = _SCRIPTS / "ilora.py"
    if words and not words[0].startswith("-"):
        script = _find_script(words.pop(0))
    sys.path.insert(0, str(_SCRIPTS))
    for folder in script.resolve().parents[:2]:
        if (folder / "causal_lm.py").exists():
            sys.path.insert(0, str(folder))  # the files beside a copied script may be edited too
            sys.modules.pop("ilora_core", None)
            break
    sys.argv[1:] = words
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()
