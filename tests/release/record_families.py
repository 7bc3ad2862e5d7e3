"""Record runs of 0.2.0 on the models whose LoRA layers it chose or named otherwise than today.

    git worktree add ../release bab7cce
    cp tests/families.py ../release/tests
    PYTHONPATH=../release:../release/tests python tests/release/record_families.py

The archive has the layout that record.py describes.
"""

import json
import tempfile
from pathlib import Path

import record
import support
from families import make_checkpoint

MODELS = {"gemma": "Gemma 3", "qwen": "Qwen3.5", "mixtral": "Mixtral"}
COMMANDS = {
    "lora-in-tower": f"ilora {record.CAUSAL} --model /stored/gemma",
    "whole-with-tower": f"seq {record.CAUSAL} --model /stored/gemma --lora-rank 0 --lr 0.002",
    "whole-without-tower": f"seq {record.CAUSAL} --model /stored/qwen --lora-rank 0 --lr 0.002",
    "pairs-without-tower": f"olora {record.CAUSAL} --model /stored/qwen",
    "pool-without-tower": f"per_task {record.CAUSAL} --model /stored/qwen",
    "no-experts": f"ewc {record.CAUSAL} --model /stored/mixtral --lora-targets all-linear",
}

if __name__ == "__main__":
    support.cut_overheads()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        record.make_data(folder)
        for name, family in MODELS.items():
            make_checkpoint(family, folder / name)
        for case, command in COMMANDS.items():
            name, *argv = command.replace("/stored", scratch).split()
            main = support.script(name).main
            main([*argv, "--out", str(folder / "finished" / case)])
            record.interrupted(main, [*argv, "--out", str(folder / "half" / case)])
        (folder / "commands.json").write_text(json.dumps(COMMANDS, indent=2))
        record.pack(folder, "bab7cce-families")
