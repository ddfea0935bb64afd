"""The entry point: `python -m t5_export.main [COMMAND] [FLAGS]`."""

import difflib
import errno
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from t5_export.cli import (
    evaluate,
    export,
    inspect,
    predict,
    repair,
    serve,
    summarize,
    translate,
    upload,
    verify,
)
from t5_export.cli.command import Command, Paths
from t5_export.errors import ExportError, InputError
from t5_export.system import packages, streams

_INTERRUPTED = 130
_DEFAULT = Command(
    "export",
    export,
    "read a checkpoint, write a model, verify it and publish it (the default)",
    Paths.FROM_AND_TO,
)
COMMANDS = {
    command.name: command
    for command in (
        _DEFAULT,
        Command("predict", predict, "run an export on lines of text or a table"),
        Command("translate", translate, "translate a document, or a table's column, and keep its form"),
        Command("summarize", summarize, "summarize a document of any length, or a table's column"),
        Command("evaluate", evaluate, "score exports against references, and compare them", Paths.SEVERAL),
        Command("inspect", inspect, "describe a checkpoint or a SavedModel, and check it against a platform"),
        Command("repair", repair, "rewrite anyone's SavedModel so that servers accept it"),
        Command("verify", verify, "check an export's files, and compare it with its checkpoint again"),
        Command("serve", serve, "answer HTTP requests", Paths.SEVERAL, serve.PATH_VARIABLE),
        Command("upload", upload, "copy an export to a bucket and register it with Vertex AI"),
    )
}


def _help(command: Command) -> str:
    if command is not _DEFAULT:
        return command.help()
    listing = "\n".join(f"  {other.name:<10}{other.summary}" for other in COMMANDS.values())
    return command.help(f"Commands (each has its own --help, and --version prints the version):\n{listing}")


def _require_streams(options: Mapping[str, Any], closed: Collection[str]) -> None:
    """Most commands can do without a stream, but not one whose data would pass through it."""
    for stream, flag in (("stdin", "input_file"), ("stdout", "output_file")):
        if stream in closed and flag in options and not options[flag]:
            raise InputError(f"{stream} is closed.\nName a file with --{flag}.")


def _take_command(arguments: list[str]) -> Command:
    """Removes the command's name, which is the first word that is neither a flag nor a flag's value."""
    flags = [flag for command in COMMANDS.values() for flag in command.module.FLAGS]
    valued = {flag.name for flag in flags if flag.kind is not bool}
    switches = {
        "h",
        "help",
        "helpfull",
        "verbose",
        "version",
        *(no + flag.name for flag in flags for no in ("", "no")),
    }
    words = enumerate(arguments)
    for index, word in words:
        if word in COMMANDS:
            return COMMANDS[arguments.pop(index)]
        if not word.startswith("-"):
            before = arguments[index - 1] if index else ""
            if before.startswith("-") and "=" not in before and before.lstrip("-") not in switches:
                break  # The value of an unknown flag, which the parser names.
            close = difflib.get_close_matches(word.lower(), COMMANDS, n=1)
            advice = (
                f"Did you mean {close[0]}?"
                if close
                else "To export it, run `t5-export export MODEL EXPORT_DIR`."
            )
            raise InputError(f"{word!r} is not a command.\nThe commands are {', '.join(COMMANDS)}. {advice}")
        if word.lstrip("-") in valued:
            next(words, None)
    return _DEFAULT


def _dispatch(arguments: list[str], closed_streams: Collection[str]) -> int:
    command = _take_command(arguments)
    if {"--help", "-h", "-help", "--helpfull"} & set(arguments):
        print(_help(command))
        return 0
    if "--version" in arguments and "version" not in {flag.name for flag in command.module.FLAGS}:
        print(f"t5-export {packages.own_version()}")
        return 0
    words, options = command.parse(arguments)
    _require_streams(options, closed_streams)
    return command.run(words, options)


def main(arguments: Sequence[str]) -> int:
    """Returns the exit status: 0 done, 1 a check failed, 2 bad input or usage."""
    status = 0
    try:
        with packages.explaining_a_light_install():
            status = _dispatch(list(arguments), streams.replace_closed())
        sys.stdout.flush()  # At exit, it would be too late to report a failure.
        return status
    except ExportError as error:
        streams.warn(f"error: {error}")
        return error.exit_status
    except OSError as error:
        streams.flush_or_discard(sys.stdout)
        if error.errno == errno.EPIPE:  # As in `predict | head`.
            return status
        streams.warn(f"error: {error}\nCheck the path, its permissions and the free disk space.")
        return InputError.exit_status
    except KeyboardInterrupt:
        streams.warn("\nInterrupted.")
        return _INTERRUPTED


def run() -> None:
    status = main(sys.argv[1:])
    if status == _INTERRUPTED:  # Files are tidied by now, and a model's threads may be in a long step.
        os._exit(status)
    sys.exit(status)


if __name__ == "__main__":
    run()
