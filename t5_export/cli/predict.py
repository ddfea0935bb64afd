"""Runs an export on the lines of stdin or --input_file, and prints one line for each.
With --column or --template it reads a table, and writes it again with one more column.

A model that gives vectors prints JSON, or writes an --output_file that ends in .npz.

The names that --options takes, with transformers' names for them, which work too:
  beam_size (num_beams)               above 1, beam search
  n_best (num_return_sequences)       how many outputs; --json shows them all
  temperature (do_sample=true is 1)   above 0, sampling
  top_k, top_p                        cut the distribution before sampling
  seed                                makes sampling repeatable
  min_decode_length (min_new_tokens)  the fewest tokens to write
  max_decode_length (max_new_tokens)  the most, the end token included
  repetition_penalty                  above 1, discourages tokens that were written already
  no_repeat_ngram_size                no run of this many tokens comes twice
  length_penalty                      higher favours longer beams
  early_stopping                      true, false or never"""

from collections.abc import Mapping
from typing import Any

from t5_export.cli import bulk_flags
from t5_export.cli.flags import Flag

FLAGS = (
    *bulk_flags.INPUT,
    Flag(
        "output_file",
        str,
        None,
        "Write here, not to stdout. A name that ends in .npz gets NumPy arrays, and .csv, .tsv, .jsonl or "
        ".parquet chooses a table's format.",
    ),
    Flag("output_column", str, None, "The name of a table's new column; by default, output."),
    Flag("json", bool, False, "Print every output of the signature, as one JSON object a line."),
    Flag(
        "signature",
        str,
        None,
        "generate, score, rank, embed or any other that the export has. For score a line is an input, a tab "
        "and its target; for rank, an input and a tab before each choice.",
    ),
    *bulk_flags.MODEL,
    Flag("resume", bool, False, "Continue an interrupted run with the same --input_file and --output_file."),
    Flag("scheduler", str, None, "Run on the workers of this Dask scheduler, as in tcp://HOST:8786."),
)


def run(path: str, options: Mapping[str, Any]) -> int:
    from t5_export.bulk import predict

    settings = predict.PredictSettings(
        bulk_flags.input_settings(options),
        bulk_flags.task_settings(options, options["signature"], options["json"]),
        output_file=bulk_flags.path_of(options["output_file"]),
        output_column=options["output_column"],
        resume=options["resume"],
        threads=bulk_flags.threads(options),
        scheduler=options["scheduler"],
    )
    predict.predict(path, settings)
    return 0
