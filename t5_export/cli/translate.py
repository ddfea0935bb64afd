"""Translates a document from stdin or --input_file, sentence by sentence, and puts it together again.

It reads plain text, Markdown and HTML. Code, URLs, tags and placeholders come through unchanged.
With --column or --template it translates the cells of a table, and with --lines each line by itself.
It needs the package's `translate` extra. `t5-export predict --help` lists the decoding options."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from t5_export.cli import bulk_flags
from t5_export.cli.flags import Flag

FLAGS = (
    *bulk_flags.INPUT,
    bulk_flags.OUTPUT_FILE,
    *bulk_flags.OUTPUT,
    *bulk_flags.TRANSLATION,
    Flag("review_file", str, None, "List the sentences that a person should read here, as in doubts.csv."),
    *bulk_flags.MODEL,
    *bulk_flags.LONG_RUNS,
)

_NOT_FOR_A_WHOLE_PAGE = ("output_encoding", "column", "template", "lines")


def run(path: str, options: Mapping[str, Any]) -> int:
    from t5_export.bulk import predict, review

    translation = bulk_flags.translation_settings(options)
    if translation.format == "html" and not any(options[name] for name in _NOT_FOR_A_WHOLE_PAGE):
        options = {**options, "output_encoding": options["encoding"]}  # The page declares its encoding.
    settings = bulk_flags.predict_settings(options, translation, document=translation.format)
    review_file, glossary = map(bulk_flags.path_of, (options["review_file"], options["glossary"]))
    review.check_name(review_file, [settings.output.file, glossary])
    predict.predict(path, dataclasses.replace(settings, review_file=review_file))
    return 0
