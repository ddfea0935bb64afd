"""Runs an export on the lines of stdin or --input_file, and prints one line for each.

A model that gives vectors prints JSON, or writes an --output_file that ends in .npz."""

from collections.abc import Mapping
from typing import Any

from t5_export.cli.flags import Flag

FLAGS = (
    Flag("input_file", str, None, "One input a line. For score, an input and its target with a tab between."),
    Flag("output_file", str, None, "Write here, not to stdout. A name that ends in .npz gets NumPy arrays."),
    Flag("json", bool, False, "Print every output of the signature, as one JSON object a line."),
    Flag("signature", str, None, "generate, score, embed or any other that the export has."),
    Flag("options", str, "", "Decoding options, such as beam_size=4,n_best=2."),
    Flag("beam_size", int, None, "Short for --options=beam_size=N."),
    Flag("temperature", float, None, "Short for --options=temperature=X."),
    Flag("max_decode_length", int, None, "Short for --options=max_decode_length=N."),
    Flag("threads", int, None, "How many CPU threads to use; by default, all."),
)


def run(path: str, options: Mapping[str, Any]) -> int:
    from t5_export.bulk import predict

    shorthands = [
        f"{name}={options[name]}"
        for name in ("beam_size", "temperature", "max_decode_length")
        if options[name] is not None
    ]
    predict.predict_lines(
        path,
        predict.PredictSettings(
            input_file=options["input_file"],
            output_file=options["output_file"],
            as_json=options["json"],
            signature=options["signature"],
            options=",".join(filter(None, [options["options"], *shorthands])),
            threads=options["threads"],
        ),
    )
    return 0
