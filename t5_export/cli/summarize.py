"""Summarizes a document of any length from stdin or --input_file. The model must be one that summarizes.

A text that the model cannot read at once is cut between sentences into even parts, whose summaries are
summarized in turn. That needs the package's `translate` extra.
With --column or --template it summarizes the cells of a table, and with --lines each line by itself.
The prefix is the checkpoint's own for summaries, unless --prefix gives one.
`t5-export predict --help` lists the decoding options."""

from collections.abc import Mapping
from typing import Any

from t5_export.cli import bulk_flags

FLAGS = (
    *bulk_flags.INPUT,
    bulk_flags.OUTPUT_FILE,
    *bulk_flags.OUTPUT,
    *bulk_flags.MODEL,
    *bulk_flags.LONG_RUNS,
)


def run(path: str, options: Mapping[str, Any]) -> int:
    from t5_export.bulk import predict, tables
    from t5_export.bulk.operations import SummarySettings

    is_file = not any(options[name] for name in ("column", "template", "lines"))
    ending = "\n" if is_file and not tables.kind_of(options["output_file"]) else ""
    summary = SummarySettings(options["prefix"], bulk_flags.decoding_options(options), is_file, ending)
    predict.predict(path, bulk_flags.predict_settings(options, summary, document="text"))
    return 0
