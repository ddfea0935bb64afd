"""Runs an export on the lines of stdin or --input_file, and prints one line for each.
With --column or --template it reads a table, and writes it again with one more column.

This gives the checkpoint's own answer. A translation model drops sentences from a paragraph, and tags and
placeholders from a sentence: for paragraphs and documents, use `t5-export translate`.

A blank input gets a blank answer. So does a row that cannot be answered: its line is named on stderr,
and the exit status is 1.
A model that gives vectors prints JSON, or writes an --output_file that ends in .npy (one matrix) or .npz."""

from collections.abc import Mapping
from typing import Any

from t5_export.cli import bulk_flags
from t5_export.cli.flags import Flag
from t5_export.errors import InputError

__doc__ = f"""{__doc__}

The names that --options takes, with transformers' names for them, which work too:
{bulk_flags.described_options()}
Repeat a name for each text of a list. Put a text in double quotes, and write its own twice:
--options='target_prefix="Well, ",beam_size=4'."""

FLAGS = (
    *bulk_flags.INPUT,
    bulk_flags.OUTPUT_FILE,
    *bulk_flags.OUTPUT,
    Flag("json", bool, False, "Print every output of the signature, as one JSON object a line."),
    Flag(
        "confidence",
        bool,
        False,
        "Add how sure the model is of each answer, from 0 to 1: as the column output_confidence, or on a "
        "line after a tab.",
    ),
    Flag(
        "signature",
        str,
        None,
        "generate, score, rank, embed or any other that the export has. For score a line is an input, a tab "
        "and its target; for rank, an input and a tab before each choice.",
    ),
    bulk_flags.CHOICE,
    bulk_flags.TRUNCATE,
    *bulk_flags.MODEL,
    *bulk_flags.LONG_RUNS,
)


def run(path: str, options: Mapping[str, Any]) -> int:
    from t5_export.bulk import predict
    from t5_export.bulk.operations import PredictionSettings

    output = bulk_flags.output_settings(options)
    if output.writes_matrix and options["json"]:
        raise InputError("a .npy file holds one output.\nLeave out --json, or end --output_file in .npz.")
    prediction = PredictionSettings(
        options["signature"],
        bulk_flags.decoding_options(options),
        tuple(options["choice"]),
        options["prefix"],
        wants_details=options["json"],
        wants_confidence=options["confidence"],
        keeps_arrays=output.writes_arrays,
        wants_matrix=output.writes_matrix,
    )
    predict.predict(path, bulk_flags.predict_settings(options, prediction))
    return 0
