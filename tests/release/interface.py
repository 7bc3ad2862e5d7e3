"""A function's arguments and a script's flags, as plain values."""

import argparse
import inspect
from unittest import mock


def arguments(function):
    """As a signature writes them, without types. A default that is no literal shows as `...`."""
    words = []
    for name, parameter in inspect.signature(function).parameters.items():
        if name.startswith("_"):
            continue
        if parameter.kind is parameter.VAR_POSITIONAL:
            words.append("*args")
        elif parameter.kind is parameter.VAR_KEYWORD:
            words.append("**options")
        else:
            if parameter.kind is parameter.KEYWORD_ONLY and not {"*", "*args"} & set(words):
                words.append("*")
            if parameter.default is parameter.empty:
                words.append(name)
            elif isinstance(parameter.default, None | int | float | str):
                words.append(f"{name}={parameter.default!r}")
            else:
                words.append(f"{name}=...")
    return words


class _Parsed(BaseException):
    pass


def flags(main):
    """Each flag of a script, a command's after the command's name, from the parser it builds."""

    def stop(parser, *_):
        raise _Parsed(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
            main([])
    except _Parsed as parsed:
        return _flags_of(parsed.args[0], "")
    raise AssertionError(f"{main} reads no flags")


def _flags_of(parser, prefix):
    found, positionals = {}, 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, subparser in action.choices.items():
                found |= _flags_of(subparser, f"{prefix}{command} ")
        elif not isinstance(action, argparse._HelpAction):
            positionals += not action.option_strings
            for name in action.option_strings or [f"argument {positionals}"]:
                found[prefix + name] = {
                    "nargs": action.nargs,
                    "required": action.required,
                    "choices": action.choices and list(action.choices),
                }
    return found
