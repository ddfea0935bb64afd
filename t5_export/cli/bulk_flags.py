"""The flags that `predict`, `translate` and `evaluate` share."""

import contextlib
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from t5_export.cli import backend_flags
from t5_export.cli.flags import Flag
from t5_export.errors import InputError
from t5_export.runtime.api.errors import OptionError
from t5_export.runtime.api.option_strings import split_options

if TYPE_CHECKING:
    from t5_export.bulk.inputs import InputSettings
    from t5_export.bulk.outputs import OutputSettings
    from t5_export.bulk.predict import OperationSettings, PredictSettings
    from t5_export.bulk.runners import RunnerSettings
    from t5_export.bulk.translation import TranslationSettings

INPUT = (
    Flag("input_file", str, None, "Read this, not stdin. It may be compressed, as in in.csv.gz."),
    Flag(
        "column",
        str,
        None,
        "Read a table (CSV, TSV, JSON, JSON Lines, Parquet or .xlsx), whose inputs are this column.",
    ),
    Flag("template", str, None, "Read a table, and fill in its columns, as in 'question: {q} context: {c}'."),
    Flag("lines", bool, False, "Take each whole line as an input, even if the file looks like a table."),
    Flag("encoding", str, None, "Of text that is not UTF-8, such as cp1252 or utf-16."),
    Flag(
        "quoting",
        str,
        "auto",
        "Whether the quotes of a CSV or TSV file enclose cells (csv) or are only text (none).",
        ("auto", "csv", "none"),
    ),
    Flag("sheet", str, None, "The workbook's sheet to read; by default, the one that has the column."),
)
OUTPUT = (
    Flag("output_column", str, None, "The name of a table's new column; by default, output."),
    Flag("output_encoding", str, None, "Of lines, CSV or TSV; by default UTF-8, or the table's own."),
)
OUTPUT_FILE = Flag(
    "output_file",
    str,
    None,
    "Write here, not to stdout. A name that ends in .csv, .tsv, .jsonl, .json, .parquet or .xlsx chooses a "
    "table's format, and .gz after that compresses it.",
)
CHOICE = Flag("choice", list, (), "Answer with the likeliest of these texts. Repeat it for each.")
TRUNCATE = Flag("truncate", bool, None, "Cut an input that is too long for the export, and do not refuse it.")
_SHORTHANDS = (
    Flag("source_language", str, None, "The input's language, such as en, where the export has several."),
    Flag("target_language", str, None, "The language to write, such as de, where the export has several."),
    Flag("beam_size", int, None, "Short for --options=beam_size=N."),
    Flag("temperature", float, None, "Short for --options=temperature=X."),
    Flag("max_decode_length", int, None, "Short for --options=max_decode_length=N."),
)
MODEL = (
    Flag("prefix", str, None, "Put this before each input, as in 'translate English to German: '."),
    Flag("options", str, "", "Decoding options, such as beam_size=4,n_best=2."),
    *_SHORTHANDS,
    Flag("threads", int, None, "How many CPU threads to use; by default, all."),
    *backend_flags.FLAGS,
)
TRANSLATION = (
    Flag(
        "format",
        str,
        None,
        "How the texts are marked up; by default as the input's suffix says, or else text.",
        ("text", "markdown", "html"),
    ),
    Flag("glossary", str, None, "A table of two columns: terms, and the translations that they must get."),
)
LONG_RUNS = (
    Flag("resume", bool, False, "Continue an interrupted run that had the same --output_file."),
    Flag("scheduler", str, None, "Run on the workers of this Dask scheduler, as in tcp://HOST:8786."),
)
_UNREAD_MARKUP = (
    ".po",
    ".pot",
    ".xlf",
    ".xliff",
    ".xml",
    ".resx",
    ".strings",
    ".properties",
    ".yaml",
    ".yml",
    ".tex",
)


def path_of(value: str | None) -> str | None:
    """A shell leaves the ~ in --flag=~/file alone."""
    return os.path.expanduser(value) if value else None


def decoding_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    names = [flag.name for flag in (*_SHORTHANDS, TRUNCATE) if flags.get(flag.name) is not None]
    try:
        listed = split_options(flags["options"])
    except OptionError as error:
        raise InputError(f"{error}.\nChange --options.") from error
    if twice := [name for name in names if name in listed]:
        raise InputError(f"--{twice[0]} is in --options too.\nGive it once.")
    return listed | {name: flags[name] for name in names}


def input_settings(flags: Mapping[str, Any], document: str | None = None) -> "InputSettings":
    from t5_export.bulk import tables
    from t5_export.bulk.inputs import InputSettings

    reads_text = flags.get("glossary") or flags.get("reference_file")
    if flags["encoding"] and tables.kind_of(flags["input_file"]) in tables.BINARY_KINDS and not reads_text:
        raise InputError(f"{flags['input_file']} has an encoding of its own.\nLeave out --encoding.")
    return InputSettings(
        path_of(flags["input_file"]),
        flags["column"],
        flags["template"],
        flags["encoding"],
        flags["lines"],
        document,
        tables.TableSettings(flags["quoting"], flags["sheet"]),
    )


def output_settings(flags: Mapping[str, Any]) -> "OutputSettings":
    from t5_export.bulk.outputs import OutputSettings

    return OutputSettings(path_of(flags["output_file"]), flags["output_column"], flags["output_encoding"])


def runner_settings(flags: Mapping[str, Any]) -> "RunnerSettings":
    from t5_export.bulk.runners import RunnerSettings

    if (flags["threads"] or 0) < 0:
        raise InputError(f"--threads cannot be {flags['threads']}.\nLeave it out to use every core.")
    if flags["threads"] and flags["device"].startswith("cuda"):
        raise InputError(f"--threads has no effect with --device={flags['device']}.\nLeave it out.")
    return RunnerSettings(flags["threads"], backend_flags.placement(flags), flags.get("scheduler"))


def translation_settings(flags: Mapping[str, Any]) -> "TranslationSettings":
    from t5_export.bulk import compression, glossary
    from t5_export.bulk.translation import TranslationSettings
    from t5_export.runtime import documents

    path, options = path_of(flags["glossary"]), decoding_options(flags)
    with contextlib.suppress(OSError):  # One of the two is not there.
        if path and os.path.samefile(path, path_of(flags["output_file"]) or ""):
            raise InputError(f"{flags['output_file']} is the glossary too.\nChoose another --output_file.")
    languages = [options.get(name, "") for name in ("source_language", "target_language")]
    suffix = compression.suffix_inside(flags["input_file"])
    if suffix in _UNREAD_MARKUP and not flags["format"]:
        raise InputError(
            f"translate has no reader for {suffix} files, and would damage them as plain text.\n"
            "Put the texts in a table's column and pass --column, or insist with --format=text."
        )
    return TranslationSettings(
        flags["format"] or documents.format_of(f"input{suffix}"),
        glossary.read(path, flags["encoding"], languages) if path else None,
        flags["prefix"],
        options,
    )


def predict_settings(
    flags: Mapping[str, Any], operation: "OperationSettings", document: str | None = None
) -> "PredictSettings":
    from t5_export.bulk.predict import PredictSettings

    return PredictSettings(
        input_settings(flags, document),
        operation,
        output_settings(flags),
        runner_settings(flags),
        flags["resume"],
    )
