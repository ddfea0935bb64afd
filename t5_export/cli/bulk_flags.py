"""The flags that `predict`, `translate`, `summarize` and `evaluate` share."""

import contextlib
import os
import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from t5_export.cli.flags import Flag, of_option
from t5_export.errors import InputError
from t5_export.runtime.api.calls import Placement
from t5_export.runtime.api.errors import OptionError
from t5_export.runtime.api.option_strings import split_options
from t5_export.runtime.api.options import ONNX_ONLY, REQUEST_TABLE

if TYPE_CHECKING:
    from t5_export.bulk.inputs import InputSettings
    from t5_export.bulk.operations import OperationSettings, TranslationSettings
    from t5_export.bulk.outputs import OutputSettings
    from t5_export.bulk.predict import PredictSettings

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
TRUNCATE = of_option("truncate")
_SHORTHANDS = (
    "adapter",
    "source_language",
    "target_language",
    "beam_size",
    "temperature",
    "max_decode_length",
)
MODEL = (
    Flag("prefix", str, None, "Put this before each input, as in 'translate English to German: '."),
    Flag("options", str, "", "Decoding options, such as beam_size=4,n_best=2."),
    *map(of_option, _SHORTHANDS),
    Flag("threads", int, None, "How many CPU threads to use; by default, all."),
    Flag("device", str, "cpu", "cpu, cuda, or cuda:N for one of several GPUs."),
    Flag("dtype", str, "auto", "On a GPU, float32 or bfloat16. auto is bfloat16 for a quantized export."),
    Flag("cache_tokens", int, None, "The most tokens that the caches hold. Default: as suits the back end."),
    Flag("backend", str, "auto", "What runs the model: auto, compiled, cuda or onnxruntime."),
)
TRANSLATION = (
    Flag(
        "format",
        str,
        None,
        "How the texts are marked up; by default as the input's suffix says, and text for stdin.",
        ("text", "markdown", "html", "srt", "vtt", "po", "json"),
    ),
    Flag("glossary", str, None, "A table of two columns: terms, and the translations that they must get."),
)
LONG_RUNS = (
    Flag("resume", bool, False, "Continue an interrupted run that had the same --output_file."),
    Flag("scheduler", str, None, "Run on the workers of this Dask scheduler, as in tcp://HOST:8786."),
)


def path_of(value: str | None) -> str | None:
    """A shell leaves the ~ in --flag=~/file alone."""
    return os.path.expanduser(value) if value else None


def described_options() -> str:
    """Each name that --options takes, with transformers' name for it."""
    lines = []
    for name, option in REQUEST_TABLE.items():
        names = f"  {name} ({option.alias})" if option.alias else f"  {name}"
        text = option.help + " ONNX only." * (name in ONNX_ONLY)
        lines += textwrap.wrap(text, 110, initial_indent=f"{names:37} ", subsequent_indent=" " * 38)
    return "\n".join(lines)


def decoding_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    names = [name for name in REQUEST_TABLE if flags.get(name) is not None]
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


def placement(flags: Mapping[str, Any]) -> Placement:
    if (flags["threads"] or 0) < 0:
        raise InputError(f"--threads cannot be {flags['threads']}.\nLeave it out to use every core.")
    if flags["threads"] and flags["device"].startswith("cuda"):
        raise InputError(f"--threads has no effect with --device={flags['device']}.\nLeave it out.")
    return Placement(
        **{name: flags[name] for name in ("threads", "device", "dtype", "backend", "cache_tokens")}
    )


def translation_settings(flags: Mapping[str, Any], format: str | None = None) -> "TranslationSettings":
    """`format` is that of a whole document. For lines and cells, a suffix can say only Markdown or HTML."""
    from t5_export.bulk import compression, glossary
    from t5_export.bulk.operations import TranslationSettings
    from t5_export.runtime import documents

    path, options = path_of(flags["glossary"]), decoding_options(flags)
    with contextlib.suppress(OSError):  # One of the two is not there.
        if path and os.path.samefile(path, path_of(flags["output_file"]) or ""):
            raise InputError(f"{flags['output_file']} is the glossary too.\nChoose another --output_file.")
    languages = [options.get(name, "") for name in ("source_language", "target_language")]
    named = documents.SUFFIXES.get(compression.suffix_inside(flags["input_file"]), "")
    return TranslationSettings(
        flags["format"] or format or (named if named in ("markdown", "html") else "text"),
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
        placement(flags),
        flags["scheduler"],
        flags["resume"],
    )
