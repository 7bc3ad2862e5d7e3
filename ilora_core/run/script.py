"""Which script is running, and whether a stored run came from the same code.

shipped.sha256 lists the project's own scripts as they are shipped. It tells an upgrade of the
project, after which a stored run resumes, from an edit, after which it is another run.
"""

import hashlib
import inspect
from pathlib import Path

from ilora_core.cli import Flags

_LINES = Path(__file__).with_name("shipped.sha256").read_text("utf-8").splitlines()
SHIPPED = {Path(path).stem: digest for digest, path in map(str.split, _LINES)}
_SHARED_FILES = ("data_prep.py", "causal_lm.py", "eval.py")


def running_script() -> Path | None:
    """The file that called the shared code. A notebook's cell has none."""
    frame = inspect.currentframe()
    while frame:
        path = Path(frame.f_code.co_filename)
        is_helper = frame.f_globals.get("__name__", "").startswith(
            ("ilora_core.", "bert_forgetting.common.")
        )
        if not is_helper and path.name not in _SHARED_FILES:
            return path if path.is_file() else None
        frame = frame.f_back
    return None


def file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def script_version() -> Flags:
    """The running script's digest, and whether it is one of the project's, unedited."""
    script = running_script()
    digest = file_digest(script) if script else ""
    return {"script": digest, "is_shipped": digest in SHIPPED.values()}


def is_other_code(stored: Flags) -> bool:
    """Whether the script has been edited since it began the stored run."""
    then, now = stored["versions"], script_version()
    is_upgrade = then["is_shipped"] and now["is_shipped"]
    return then.get("script") not in (None, now["script"]) and not is_upgrade


def own_name(method: str) -> str:
    """A copy of one of the project's scripts goes by the name of its own file."""
    script = running_script()
    return script.stem if script and method in SHIPPED else method
