"""Runs one or several exports on your inputs, and scores their outputs against your references.

Each export after the first is compared with the first, on the same rows, with a 95% interval.
Without references, the first export's outputs stand in for them.
Every metric but accuracy and f1 needs the package's `evaluate` extra.
`t5-export predict --help` lists the decoding options."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from t5_export.cli import bulk_flags
from t5_export.cli.flags import Flag
from t5_export.errors import CheckFailed, InputError
from t5_export.system import files

if TYPE_CHECKING:
    from t5_export.bulk.evaluate import Evaluation, Score
    from t5_export.bulk.operations import OperationSettings

FLAGS = (
    *bulk_flags.INPUT,
    Flag("reference_file", list, (), "The right answer to each input, one a line. Repeat it for several."),
    Flag("reference_column", list, (), "The table's column of right answers. Repeat it for several."),
    Flag(
        "metric",
        list,
        (),
        "bleu, chrf, rouge (or one of rouge1, rouge2 and rougeL), accuracy or f1; repeatable. By default "
        "bleu and chrf, or accuracy and f1 where the references are labels.",
    ),
    Flag("max_drop", float, None, "Exit with 1 if an export is more points than this below the first."),
    Flag("by_confidence", bool, False, "Also score the most confident 50, 80 and 90% of the rows."),
    Flag("json", bool, False, "Print the results as JSON."),
    Flag(
        "output_file",
        str,
        None,
        "Save the predictions here, as `predict` would, with a column for each export.",
    ),
    *bulk_flags.OUTPUT,
    Flag("translate", bool, False, "Score what `translate` makes of each line or cell, and not `predict`."),
    *bulk_flags.TRANSLATION,
    bulk_flags.CHOICE,
    bulk_flags.TRUNCATE,
    *bulk_flags.MODEL,
)


def run(paths: Sequence[str], options: Mapping[str, Any]) -> int:
    from t5_export.bulk import answering, evaluate

    max_drop = options["max_drop"]
    if max_drop is not None and len(paths) < 2:
        raise InputError("--max_drop compares exports with the first.\nName at least two.")
    if max_drop is not None and not max_drop >= 0:
        raise InputError(f"--max_drop cannot be {max_drop}.\nGive points out of 100, as in --max_drop=0.5.")
    settings = evaluate.EvaluateSettings(
        bulk_flags.input_settings(options),
        _operation(options),
        reference_files=[os.path.expanduser(path) for path in options["reference_file"]],
        reference_columns=options["reference_column"],
        metrics=[name.strip() for names in options["metric"] for name in names.split(",")],
        output=bulk_flags.output_settings(options),
        placement=bulk_flags.placement(options),
    )
    results = evaluate.evaluate(paths, settings)
    drops = [] if max_drop is None else _drops(results, max_drop)
    unanswered = max(result.unanswered for result in results)
    if options["json"]:
        exports = list(map(dataclasses.asdict, results))
        print(json.dumps({"exports": exports, "passed": not (drops or unanswered)}, indent=2))
    else:
        print(_table(results, settings.has_references))
    if drops:
        raise CheckFailed(
            f"{'; '.join(drops)}, which is more than --max_drop={max_drop:g}.\n"
            "Use a more precise export, or allow a larger drop."
        )
    answering.refuse_failures(unanswered, "and were scored as empty answers")
    return 0


def _operation(options: Mapping[str, Any]) -> "OperationSettings":
    from t5_export.bulk.operations import PredictionSettings

    translates = options["translate"] or options["format"] or options["glossary"]
    if translates and options["choice"]:
        raise InputError("a translation has no choices.\nLeave out --choice, or the flags of `translate`.")
    if translates and options["by_confidence"]:
        raise InputError(
            "a translation is put together from several answers, and has no confidence.\n"
            "Leave out --by_confidence, or the flags of `translate`."
        )
    if translates:
        return bulk_flags.translation_settings(options)
    decoding = bulk_flags.decoding_options(options)
    return PredictionSettings(
        None, decoding, tuple(options["choice"]), options["prefix"], wants_confidence=options["by_confidence"]
    )


def _drops(results: Sequence["Evaluation"], max_drop: float) -> list[str]:
    return [
        f"{result.path} loses {-score.difference:.2f} points of {name}"
        for result in results
        for name, score in result.metrics.items()
        if score.difference is not None and round(-score.difference, 9) > max_drop
    ]


def _table(results: Sequence["Evaluation"], has_references: bool) -> str:
    first = results[0]
    rows = [["export", *first.metrics, "same as first", "rows/s", "size"]]
    for result in results:
        same = "" if result is first else f"{result.same_as_first:,}"
        speed, size = f"{result.rows_per_second:,.1f}", files.format_size(result.bytes)
        rows.append([result.path, *map(_cell, result.metrics.values()), same, speed, size])
    if len(results) == 1:
        rows = [[*row[:-3], *row[-2:]] for row in rows]
    lines = _aligned(rows)
    for result in results:
        for table in (_class_rows(result), _confidence_rows(result)):
            if len(table) > 1:
                lines += ["", *([result.path] if len(results) > 1 else []), *_aligned(table)]
    legend = " In brackets: the difference from the first export, and its 95% interval."
    notes = [f"{first.rows:,} rows.{legend if len(results) > 1 else ''}"]
    notes += [] if has_references else ["The first export's outputs are the references."]
    return "\n".join([*lines, "", *notes, *(f"{name}: {x.signature}" for name, x in first.metrics.items())])


def _class_rows(result: "Evaluation") -> list[list[str]]:
    return [
        ["class", "precision", "recall", "f1", "rows"],
        *(
            [name, f"{x.precision:.2f}", f"{x.recall:.2f}", f"{x.f1:.2f}", f"{x.support:,}"]
            for name, x in result.classes.items()
        ),
    ]


def _confidence_rows(result: "Evaluation") -> list[list[str]]:
    rows = [["most confident", "threshold", "rows", *result.metrics]]
    for x in result.by_confidence:
        threshold = math.floor(x.threshold * 1e6) / 1e6  # Rounded up, it would leave out its own row.
        scores = (f"{score:.2f}" for score in x.metrics.values())
        rows.append([f"{x.percent}%", f"{threshold:.6f}", f"{x.rows:,}", *scores])
    return rows


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _cell(score: "Score") -> str:
    if score.interval is None:
        return f"{score.score:.2f}"
    low, high = score.interval
    return f"{score.score:.2f} ({score.difference:+.2f}, {low:+.2f} to {high:+.2f})"
