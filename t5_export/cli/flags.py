"""Flags as data, so that one name can serve several commands and live beside t5's own."""

import dataclasses
import textwrap
from collections.abc import Iterable
from typing import Any

from absl import flags

from t5_export.runtime.api.options import TABLE

_DEFINERS: dict[type, Any] = {
    str: flags.DEFINE_string,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    bool: flags.DEFINE_boolean,
    list: flags.DEFINE_multi_string,
}


@dataclasses.dataclass(frozen=True)
class Flag:
    name: str
    kind: type  # str, int, float, bool, or list for a repeatable one.
    default: Any
    help: str
    choices: tuple[str, ...] = ()


def of_option(name: str, note: str = "") -> Flag:
    """For an option that is common enough to have a flag. Any other goes through --options, or gin."""
    return Flag(name, type(TABLE[name].default), None, f"{TABLE[name].help} {note}".rstrip())


def define(wanted: Iterable[Flag], values: flags.FlagValues) -> None:
    """Reuses a flag that exists, and gives way to one that t5 defines later."""
    for flag in wanted:
        if flag.name not in values:
            _DEFINERS[flag.kind](flag.name, None, flag.help, flag_values=values, allow_override=True)


def read(wanted: Iterable[Flag], values: flags.FlagValues) -> dict[str, Any]:
    """Each flag's value if it was given, and else our default: a reused flag's own default is not ours."""
    options = {}
    for flag in wanted:
        found = values[flag.name]
        is_given = found.present or not found.using_default_value
        if is_given and flag.choices and found.value not in flag.choices:
            raise flags.IllegalFlagValueError(
                f"--{flag.name} must be one of {', '.join(flag.choices)}, not {found.value!r}"
            )
        options[flag.name] = found.value if is_given else flag.default
    return options


def describe(wanted: Iterable[Flag]) -> str:
    lines = []
    for flag in wanted:
        value = "|".join(flag.choices) or {int: "N", float: "X"}.get(flag.kind, "VALUE")
        lines.append(f"  --{flag.name}" + ("" if flag.kind is bool else f"={value}"))
        default = f" Default: {flag.default}." if flag.default else ""
        lines += textwrap.wrap(flag.help + default, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)
