"""The entry point: `python -m t5_export.main [COMMAND] [FLAGS]`."""

import errno
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType

from absl import flags

from t5_export.cli import flags as our_flags
from t5_export.errors import ExportError, InputError
from t5_export.system import isolation

COMMANDS = {
    "export": "read a checkpoint, write a model, verify it and publish it (the default)",
    "predict": "run an export on lines of text",
    "inspect": "describe a checkpoint or a SavedModel, and check it against a platform",
    "repair": "rewrite anyone's SavedModel so that servers accept it",
    "verify": "check an export's files, and compare it with its checkpoint again",
    "serve": "answer HTTP requests locally",
    "upload": "copy an export to a bucket and register it with Vertex AI",
}
_COMMON = (our_flags.Flag("verbose", bool, False, "Show the logs of TensorFlow, Mesh-TF and transformers."),)


def _help(name: str, command: ModuleType) -> str:
    usage = "[COMMAND]" if name == "export" else f"{name} PATH"
    listing = "\n".join(f"  {other:<9}{summary}" for other, summary in COMMANDS.items())
    sections = [
        f"usage: t5-export {usage} [FLAGS]",
        (command.__doc__ or "").strip(),
        f"Commands (each has its own --help):\n{listing}" if name == "export" else "",
        f"Flags of {name}:\n{our_flags.describe((*command.FLAGS, *_COMMON))}",
    ]
    return "\n\n".join(filter(None, sections))


def _set_verbosity(verbose: bool) -> None:
    if verbose:
        os.environ.update({isolation.VERBOSE_VARIABLE: "1", "TF_CPP_MIN_LOG_LEVEL": "0"})
    else:
        warnings.simplefilter("ignore")
    for name, value in isolation.QUIET_ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def _dispatch(arguments: list[str]) -> int:
    # The command is the first word, leaving aside flags that have no word of their own.
    first = next((word for word in arguments if not word.startswith("-")), None)
    name = first if first in COMMANDS else "export"
    if name == first:
        arguments.remove(name)
    command = importlib.import_module(f"t5_export.cli.{name}")
    if {"--help", "-h", "-help", "--helpfull"} & set(arguments):
        print(_help(name, command))
        return 0
    wanted, values = (*command.FLAGS, *_COMMON), flags.FlagValues()
    our_flags.define(wanted, values)
    try:
        paths = values([name, *arguments])[1:]
        options = our_flags.read(wanted, values)
    except flags.Error as error:
        raise InputError(f"{error}\n`t5-export {name} --help` lists the flags.") from error
    _set_verbosity(options.pop("verbose"))
    if name == "export":
        if paths:
            raise InputError(
                f"{paths[0]!r} is not a command.\n"
                f"The commands are {', '.join(COMMANDS)}; a checkpoint is named with --model_dir."
            )
        return command.run(options)
    if not paths and (implied := os.environ.get(getattr(command, "PATH_VARIABLE", ""))):
        paths = [implied]
    if len(paths) != 1:
        raise InputError(f"{name} takes one PATH, and got {len(paths)}.\nRun `t5-export {name} PATH`.")
    return command.run(os.path.expanduser(paths[0]), options)


def main(arguments: Sequence[str]) -> int:
    """Returns the exit status: 0 done, 1 a check failed, 2 bad input or usage."""
    try:
        return _dispatch(list(arguments))
    except ExportError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    except OSError as error:
        if error.errno == errno.EPIPE:  # As in `predict | head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        print(f"error: {error}\nCheck the path, its permissions and the free disk space.", file=sys.stderr)
        return InputError.exit_status
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 130


def run() -> None:
    sys.exit(main(sys.argv[1:]))


if __name__ == "__main__":
    run()
