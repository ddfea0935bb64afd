"""The flags that `predict` and `evaluate` share."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from t5_export.cli.flags import Flag
from t5_export.errors import InputError

if TYPE_CHECKING:
    from t5_export.bulk.inputs import InputSettings
    from t5_export.bulk.task import TaskSettings

_SHORTHANDS = ("beam_size", "temperature", "max_decode_length")

INPUT = (
    Flag("input_file", str, None, "Read this, not stdin: one input a line, or a table."),
    Flag(
        "column", str, None, "Read a table (CSV, TSV, JSON Lines or Parquet), whose inputs are this column."
    ),
    Flag("template", str, None, "Read a table, and fill in its columns, as in 'question: {q} context: {c}'."),
    Flag("encoding", str, None, "Of text that is not UTF-8 and has no byte order mark, such as cp1252."),
)
MODEL = (
    Flag("choice", list, (), "Answer with the likeliest of these texts. Repeat it for each."),
    Flag("options", str, "", "Decoding options, such as beam_size=4,n_best=2."),
    Flag("beam_size", int, None, "Short for --options=beam_size=N."),
    Flag("temperature", float, None, "Short for --options=temperature=X."),
    Flag("max_decode_length", int, None, "Short for --options=max_decode_length=N."),
    Flag("threads", int, None, "How many CPU threads to use; by default, all."),
)


def path_of(value: str | None) -> str | None:
    """A shell leaves the ~ in --flag=~/file alone."""
    return os.path.expanduser(value) if value else None


def threads(options: Mapping[str, Any]) -> int | None:
    if (options["threads"] or 0) < 0:
        raise InputError(f"--threads cannot be {options['threads']}.\nLeave it out to use every core.")
    return options["threads"]


def input_settings(options: Mapping[str, Any]) -> "InputSettings":
    from t5_export.bulk.inputs import InputSettings

    return InputSettings(
        path_of(options["input_file"]), options["column"], options["template"], options["encoding"]
    )


def task_settings(
    options: Mapping[str, Any], signature: str | None = None, details: bool = False
) -> "TaskSettings":
    from t5_export.bulk.task import TaskSettings

    shorthands = [f"{name}={options[name]}" for name in _SHORTHANDS if options[name] is not None]
    decoding = ",".join(filter(None, [options["options"], *shorthands]))
    return TaskSettings(signature, decoding, tuple(options["choice"]), details)
