"""Chat with the model of a finished run, or with an exported model.

    python analysis/chat.py runs/april

Type a message and press Enter. An empty line starts a new conversation, and Ctrl-D ends the chat.
The model gets the system prompt that it was trained with. It always writes its likeliest token, as
it does when it is scored.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import causal_lm
import data_prep
import eval
from analysis.common import runs
from data_prep import InputError, bounded, say
from ilora_core.cli import show
from ilora_core.data.template import cut_middle
from ilora_core.data.tokens import Formatter
from ilora_core.data.turns import Chat, example_of, turn
from ilora_core.run.card import system_prompt_in
from ilora_core.run.processes import default_dtype, device, start_processes, world_size


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = data_prep.FlagParser(__doc__)
    add = parser.add_argument
    about = "the folder of a finished run or of an exported model, or any model's Hugging Face name"
    add("source", metavar="RUN", help=about)
    about = "the system prompt to use (default: the one in the training data)"
    add("--system", metavar="TEXT", help=about)
    add("--answer-tokens", type=bounded(int, 1), default=256, help="the most tokens in a reply")
    about = "where the run's base model is, if it has moved (default: where it was during training)"
    add("--model", help=about)
    about = (
        "the torch device to run on, such as cuda or cpu (default: a CUDA GPU if there is one, "
        "else Apple's MPS, else the CPU)"
    )
    add("--device", metavar="NAME", help=about)
    return parser.parse_args(argv)


def _read_source(given: argparse.Namespace) -> tuple[argparse.Namespace, Path | None, str]:
    """Return the flags to load the model with, the run's last learner, and the system prompt."""
    folder = Path(given.source)
    limits = {"max_prompt_tokens": None, "max_answer_tokens": given.answer_tokens}
    if (folder / "log.jsonl").is_file():
        [run] = runs.read_runs([folder])
        learner = run.learners[-1] if run.learners else None
        return runs.flags_of(run, given, **limits), learner, run.results.get("system", "")
    own = {"model": given.source, "device": given.device, "thinking": True}  # as its template says
    own["dtype"] = default_dtype(device(given.device))
    args = argparse.Namespace(**runs.default_flags() | limits | own)
    return args, None, system_prompt_in(folder)


def main(argv: Sequence[str] | None = None) -> None:
    given = parse_flags(argv)
    start_processes()
    if world_size() > 1:
        raise InputError("a chat takes one process; start it with python")
    args, folder, system = _read_source(given)
    system = system if given.system is None else given.system
    tokenizer = causal_lm.load_tokenizer(args, folder)
    room = tokenizer.model_max_length - given.answer_tokens
    if room < 2:
        raise InputError(f"--answer-tokens must be below {tokenizer.model_max_length - 1}")
    predict = causal_lm.load_saved_learner(args, [], folder).predictor(tokenizer, args)
    formatter = Formatter(tokenizer, args.chat_template)

    opening = [turn("system", system)] if system else []
    messages = list(opening)
    say("Type a message. An empty line starts a new conversation, and Ctrl-D ends the chat.")
    for line in map(str.strip, sys.stdin):
        # A model with no chat template was trained on single prompts, so it gets no history.
        if not line or not args.chat_template:
            messages = list(opening)
        if not line:
            continue
        messages.append(turn("user", line))
        example = example_of(Chat([*messages, turn("assistant", "a")], []), "", "")
        [tokens] = formatter.passes([example], room, "score")  # drops old turns that do not fit
        [(_, reply)] = predict([replace(example, prompt_ids=cut_middle(tokens.prompt, room))])
        messages.append(turn("assistant", reply))
        show(reply, "")


if __name__ == "__main__":
    eval.launch(main, "nothing was written")
