"""`python -m t5_runtime.serve [PATH...] [FLAGS]`: the server of `t5-export serve`, without t5_export."""

import argparse
import contextlib
import importlib
import os
import pathlib
import signal
import sys
from collections.abc import Sequence

from .server import settings
from .server.settings import CannotServe, say

_OWN_EXPORT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_SAGEMAKER_ARGUMENT, _SAGEMAKER_MODEL = "serve", "/opt/ml/model"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m t5_runtime.serve", description=settings.SUMMARY, allow_abbrev=False
    )
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help=f"An ONNX export, its versions, or a folder of models. Default: {settings.PATH_VARIABLE}, or "
        f"else this export. SageMaker passes `{_SAGEMAKER_ARGUMENT}`, for its port and the model in "
        f"{_SAGEMAKER_MODEL}.",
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


def _sagemakers_model() -> str | None:
    """Where SageMaker has unpacked the model's data, if it was given any."""
    directory = os.environ.get("SM_MODEL_DIR") or _SAGEMAKER_MODEL
    return directory if os.path.isdir(directory) and os.listdir(directory) else None


def _import_the_rest() -> None:
    """This code lies in a version, which may be moved away while it serves another."""
    package = pathlib.Path(__file__).parent
    for module in package.rglob("*.py"):
        parts = module.relative_to(package).with_suffix("").parts
        if "cuda" not in parts:  # It takes seconds, and a server that needs it has it from the start.
            with contextlib.suppress(ImportError):  # Of an extra that is not installed.
                importlib.import_module(".".join((__package__, *parts)).removesuffix(".__init__"))


def main(arguments: Sequence[str]) -> int:
    options = vars(_parser().parse_intermixed_args(arguments))
    given = options.pop("paths")
    in_sagemaker = given == [_SAGEMAKER_ARGUMENT] and not os.path.isdir(_SAGEMAKER_ARGUMENT)
    implied = _sagemakers_model() if in_sagemaker else os.environ.get(settings.PATH_VARIABLE)
    paths = [os.path.expanduser(path) for path in ([] if in_sagemaker else given) or [implied or _OWN_EXPORT]]
    try:
        from .server import loading, process

        if options["reload"]:
            _import_the_rest()
        process.serve(paths, settings.from_flags(options, in_sagemaker), loading.Loader())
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
