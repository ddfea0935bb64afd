"""Translates a document from stdin or --input_file, sentence by sentence, and puts it together again.

It reads plain text, Markdown, HTML, subtitles, gettext catalogs and JSON messages. Code, URLs, tags and
placeholders come through unchanged. --input_file and --output_file may be two folders.
With --column or --template it translates the cells of a table, and with --lines each line by itself.
It needs the package's `translate` extra. `t5-export predict --help` lists the decoding options."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from t5_export.cli import bulk_flags
from t5_export.cli.flags import Flag
from t5_export.errors import InputError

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
    from t5_export.bulk import folders, hand_work, predict, review

    is_folder = os.path.isdir(bulk_flags.path_of(options["input_file"]) or "")
    is_whole = not (is_folder or any(options[name] for name in ("column", "template", "lines")))
    format = options["format"] or (_format_of(options["input_file"]) if is_whole else None)
    translation = bulk_flags.translation_settings(options, format)
    if translation.format == "html" and not any(options[name] for name in _NOT_FOR_A_WHOLE_PAGE):
        options = {**options, "output_encoding": options["encoding"]}  # The page declares its encoding.
    settings = bulk_flags.predict_settings(options, translation, document=translation.format)
    review_file, glossary = map(bulk_flags.path_of, (options["review_file"], options["glossary"]))
    review.check_name(review_file, [settings.output.file, glossary])
    settings = dataclasses.replace(settings, review_file=review_file)
    if is_folder:
        folders.translate(path, settings, format, glossary)
    else:
        if format == "po" and is_whole:
            hand_work.check_catalog(settings.output.file, settings.input.file, settings.input.encoding)
        predict.predict(path, settings)
    return 0


def _format_of(path: str | None) -> str:
    from t5_export.bulk import compression, tables
    from t5_export.runtime.documents import FORMATS, SUFFIXES

    suffix = compression.suffix_inside(path)
    if suffix and suffix not in SUFFIXES and not tables.kind_of(path):  # A table has a refusal of its own.
        raise InputError(
            f"translate has no reader for {suffix} files, and could damage {path}.\n"
            f"If it is one of {', '.join(FORMATS)}, say so, as in --format=text. "
            "Or put its texts in a table, and pass --column."
        )
    return SUFFIXES.get(suffix, "text")
