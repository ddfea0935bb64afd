"""`python -m t5_runtime.serve [PATH] [FLAGS]`: the server of `t5-export serve`, without t5_export."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from .server import settings
from .server.errors import CannotServe
from .server.log import say

_OWN_EXPORT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m t5_runtime.serve", description=settings.SUMMARY, allow_abbrev=False
    )
    parser.add_argument(
        "path",
        nargs="?",
        metavar="PATH",
        help=f"An ONNX export, or its versions. Default: {settings.PATH_VARIABLE}, or else this export.",
    )
    for name, kind, default, text in settings.FLAGS:
        if kind is not bool:
            parser.add_argument(
                f"--{name}",
                type=kind,
                default=default,
                help=f"{text} Default: {default}." if default else text,
            )
            continue
        parser.add_argument(f"--{name}", action="store_true", help=text)
        # The other spellings that `t5-export serve` takes.
        parser.add_argument(f"--{name}=true", dest=name, action="store_true", help=argparse.SUPPRESS)
        parser.add_argument(
            f"--no{name}", f"--{name}=false", dest=name, action="store_false", help=argparse.SUPPRESS
        )
    return parser


def main(arguments: Sequence[str]) -> int:
    options = vars(_parser().parse_args(arguments))
    path = options.pop("path") or os.environ.get(settings.PATH_VARIABLE) or _OWN_EXPORT
    try:
        from .server import loading, process

        process.serve(os.path.expanduser(path), settings.from_flags(options), loading.Loader())
    except ModuleNotFoundError as error:
        say(f"error: {error.name} is not installed.\nRun `pip install -r requirements.txt`.")
        return 2
    except (CannotServe, OSError) as error:
        say(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    # A container's first process ignores a signal that it has no handler for, even while it loads.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    sys.exit(main(sys.argv[1:]))
