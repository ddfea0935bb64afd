"""Reads gin text as syntax. Nothing is imported, looked up or called, so a stranger's file is safe."""

import dataclasses
import re
import tokenize
from typing import Any

from gin import config_parser

from t5_export.errors import InputError
from t5_export.system import files

MAX_GIN_BYTES = 2**20  # Real operative configs have about 15 kB.


@dataclasses.dataclass(frozen=True)
class GinReference:
    """`@name` or `@name()`."""

    name: str
    evaluate: bool

    def __repr__(self) -> str:
        return f"@{self.name}{'()' if self.evaluate else ''}"


@dataclasses.dataclass(frozen=True)
class Macro:
    """`%name`."""

    name: str

    def __repr__(self) -> str:
        return f"%{self.name}"


@dataclasses.dataclass(frozen=True)
class Binding:
    """`scope/selector.argument = value`. A macro's definition has no argument."""

    scope: str
    selector: str
    argument: str
    value: Any
    location: str = dataclasses.field(default="", compare=False)

    @property
    def name(self) -> str:
        scoped = f"{self.scope}/{self.selector}" if self.scope else self.selector
        return f"{scoped}.{self.argument}" if self.argument else scoped

    @property
    def origin(self) -> str:
        """The file or the flag that it came from."""
        return self.location.rpartition(", line ")[0]

    @property
    def configurable(self) -> str:
        """The selector without its module."""
        return self.selector.rpartition(".")[2]

    def __str__(self) -> str:
        return f"{self.name} = {self.value!r}"


@dataclasses.dataclass(frozen=True)
class Import:
    module: str


@dataclasses.dataclass(frozen=True)
class Include:
    path: str


Statement = Binding | Import | Include


class _Inert(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> GinReference:
        return GinReference(scoped_configurable_name, evaluate)

    def macro(self, macro_name: str) -> Macro:
        return Macro(macro_name)


def parse(text: str, origin: str) -> list[Statement]:
    """Returns the statements in order. `origin` names the text in errors."""
    statements: list[Statement] = []
    # Editors leave blanks after a continuation mark, which Python's tokenizer refuses.
    text = re.sub(r"\\[ \t]+\n", "\\\\\n", text)
    try:
        for parsed in config_parser.ConfigParser(text + "\n", _Inert()):
            if isinstance(parsed, config_parser.BindingStatement):
                location = f"{origin}, line {parsed.location.line_num}"
                statements.append(
                    Binding(parsed.scope, parsed.selector, parsed.arg_name, parsed.value, location)
                )
            elif isinstance(parsed, config_parser.ImportStatement):
                statements.append(Import(parsed.module))
            elif isinstance(parsed, config_parser.IncludeStatement):
                statements.append(Include(parsed.filename))
    except RecursionError as error:
        raise InputError(
            f"{origin} is nested too deeply to be a gin config.\nIs it the right file?"
        ) from error
    except (SyntaxError, tokenize.TokenError, ValueError, TypeError) as error:
        line = f", line {error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
        cause = str(error.args[0]).splitlines()[0].rstrip(".")
        raise InputError(
            f"{origin}{line} is not valid gin: {cause}.\n"
            "Write each binding as name.argument = value, with quotes around text."
        ) from error
    return statements


def parse_file(path: str) -> list[Statement]:
    return parse(files.read_text(path, MAX_GIN_BYTES), path)


def expand_macros(bindings: list[Binding]) -> list[Binding]:
    """Returns the bindings other than macro definitions, with every defined macro replaced by its value."""
    macros = {binding.name: binding.value for binding in bindings if not binding.argument}
    budget = MAX_GIN_BYTES  # Macros that double each other would otherwise fill the memory.

    def expand(value: Any, depth: int) -> Any:
        nonlocal budget
        budget -= 1
        if depth > 50 or budget < 0:
            raise InputError(f"{binding.location}: macros refer to each other without end.\nBreak the cycle.")
        if isinstance(value, Macro) and value.name in macros:
            return expand(macros[value.name], depth + 1)
        if isinstance(value, list | tuple):
            return type(value)(expand(item, depth + 1) for item in value)
        if isinstance(value, dict):
            return {key: expand(item, depth + 1) for key, item in value.items()}
        return value

    expanded = []
    for binding in bindings:
        if binding.argument:
            expanded.append(dataclasses.replace(binding, value=expand(binding.value, 0)))
    return expanded
