"""Every command's --help starts with an example, and gives each flag's meaning and default."""

import argparse
import importlib
import re
from unittest import mock

import pytest
from support import ROOT

from ilora_core.cli import FlagParser

FOLDERS = ("baselines", "analysis", "bert_forgetting")
COMMANDS = ["ilora", "data_prep", "eval", "export"]
COMMANDS += sorted(f"{f}.{path.stem}" for f in FOLDERS for path in ROOT.glob(f"{f}/[!_]*.py"))


class Built(BaseException):
    """Stops a command as soon as its parser is complete."""


def parsers_of(command):
    """The command's parser, followed by those of its subcommands."""

    def stop(parser, *_):
        raise Built(parser)

    main = importlib.import_module(command).main
    with mock.patch.object(FlagParser, "parse_known_args", stop), pytest.raises(Built) as built:
        main([])
    parsers = [built.value.args[0]]
    for action in parsers[0]._actions:
        if isinstance(action, argparse._SubParsersAction):
            parsers += action.choices.values()
    return parsers


def entries(parser):
    """The printed text of each flag, on one line, by the flag's name and in the printed order."""
    body = parser.format_help().split("\nusage: ")[1]
    found = re.findall(r"^  (--[\w-]+)(.*(?:\n {3,}.*)*)", body, re.MULTILINE)
    return {flag: " ".join(text.split()) for flag, text in found}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_has_a_help_text_and_shows_its_default(command):
    for parser in parsers_of(command):
        flags = [a for a in parser._actions if a.option_strings and a.dest != "help"]
        printed = entries(parser)
        assert sorted(printed) == sorted(action.option_strings[0] for action in flags)
        assert [a.dest for a in flags if not a.help or a.help.startswith("(")] == []
        stated = {flag: re.findall(r"default: |\(required\)", t) for flag, t in printed.items()}
        assert [flag for flag in stated if len(stated[flag]) != 1] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_the_help_opens_with_a_description_and_an_example(command):
    for parser in parsers_of(command):
        opening = parser.format_help().split("\nusage: ")[0]
        assert re.match(r"[A-Z].*^    (python|torchrun) ", opening, re.DOTALL | re.MULTILINE)


def test_the_main_flags_come_first_and_then_those_of_the_method():
    first = ["--model", "--data", "--out", "--tasks", "--continue-from", "--epochs", "--lr"]
    assert list(entries(parsers_of("ilora")[0]))[:8] == [*first, "--memory-fraction"]


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({"default": 0}, "size (default: 0)"),
        ({"default": "5%"}, "size (default: 5%)"),
        ({"default": [1, 2], "nargs": "+"}, "size (default: 1 2)"),
        ({"action": "store_true"}, "size (default: off)"),
        ({"action": argparse.BooleanOptionalAction, "default": True}, "size (default: on)"),
        ({"required": True}, "size (required)"),
        ({"default": 8, "help": "size (default: what fits)"}, "size (default: what fits)"),
    ],
)
def test_a_default_is_shown_as_a_user_would_say_it(options, ending):
    parser = FlagParser("Do something.")
    parser.add_argument("--size", **{"help": "size"} | options)
    assert entries(parser)["--size"].endswith(ending)
