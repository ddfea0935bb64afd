"""Describes what a user's program can name, as JSON. `tests/data/surface_*.json` hold what was released."""

import contextlib
import inspect
import io
import re

import t5_export
from t5_export import main


def parameters(function):
    """Each parameter as `name`, `name=default`, `*name=default` (keyword only) or `**name`."""
    marks = {inspect.Parameter.KEYWORD_ONLY: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return [
        marks.get(found.kind, "") + name + ("" if found.default is found.empty else f"={found.default!r}")
        for name, found in inspect.signature(function).parameters.items()
    ]


def help_of(*command):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main.main([*command, "--help"]) == 0
    return printed.getvalue()


def flags_of(command):
    """Each flag's kind of value, or its choices, as --help gives them."""
    found = re.findall(r"(?m)^  --(\w+)(?:=(\S+))?$", help_of(command))
    return {name: value.split("|") for name, value in found}


def describe():
    public = {name: getattr(t5_export, name) for name in t5_export.__all__}
    errors = {name: x for name, x in public.items() if inspect.isclass(x) and issubclass(x, Exception)}
    listing = help_of().partition("Commands")[2].partition("Flags")[0]
    return {
        "callables": {name: parameters(x) for name, x in public.items() if name not in errors},
        "errors": {name: x.exit_status for name, x in errors.items() if not issubclass(x, Warning)},
        "commands": {command: flags_of(command) for command in re.findall(r"(?m)^  (\w+) ", listing)},
    }
