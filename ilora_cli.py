"""Run or copy the scripts of the I-LoRA package.

    ilora [flags]                   ilora.py, the main job
    ilora baselines/er.py [flags]   any other script; a file of yours at that path comes first
    ilora --copy DIR                write all the scripts into a new folder, for editing

On several processes: torchrun --nproc-per-node 2 --no-python ilora baselines/er.py
"""

import runpy
import shutil
import sys
from pathlib import Path

_HERE = Path(__file__).resolve().parent
_SCRIPTS = _HERE / "ilora_scripts" if (_HERE / "ilora_scripts").is_dir() else _HERE
_FOLDERS = (".", "baselines", "analysis", "bert_forgetting", "data_tools")


def _packaged() -> list[Path]:
    paths = (path for folder in _FOLDERS for path in sorted((_SCRIPTS / folder).glob("*.py")))
    return [path.relative_to(_SCRIPTS) for path in paths if path.name != "ilora_cli.py"]


def _copy(folder: Path) -> None:
    try:
        if folder.exists() and any(folder.iterdir()):
            sys.exit(f"error: --copy {folder} is not empty; choose a new folder")
        for path in _packaged():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(_SCRIPTS / path, folder / path)
    except OSError as error:
        sys.exit(f"error: --copy {folder}: {error.strerror}; choose another folder")
    print(f"Wrote the scripts. Run your copies as in: ilora {folder / 'baselines/er.py'}")


def main() -> None:
    words = sys.argv[1:]
    if words[:1] == ["--copy"]:
        return _copy(Path(words[1])) if len(words) == 2 else sys.exit("error: write --copy DIR")
    if words in (["--help"], ["-h"]):
        print(__doc__)
    script = _SCRIPTS / "ilora.py"
    if words and not words[0].startswith("-"):
        name = words.pop(0)
        if not (script := Path(name) if Path(name).is_file() else _SCRIPTS / name).is_file():
            sys.exit(f"error: no script {name}; choose from {', '.join(map(str, _packaged()))}")
    # A copy takes the shared files that lie with it, which may be edited too.
    homes = [
        folder for folder in script.resolve().parents[:2] if (folder / "causal_lm.py").exists()
    ]
    sys.path[:0] = map(str, [*homes[:1], _SCRIPTS])
    sys.argv[1:] = words
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()
