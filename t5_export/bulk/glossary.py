"""Reads --glossary: a table of two columns, with or without a header, or one JSON object."""

import csv
import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from t5_export.bulk import input_file, tables
from t5_export.bulk.tables import base
from t5_export.errors import InputError
from t5_export.models import language_names

_SOURCES = {"source", "sourceterm", "sourcetext", "term", "src", "original", "from"}
_TARGETS = {"target", "targetterm", "targettext", "translation", "tgt", "to"}
_CODE = re.compile(r"[a-z]{2}([-_][A-Za-z]{2,4})?|[a-z]{3}_[A-Z][a-z]{3}")
_SHAPE = (
    "Each line has a term and its translation. If there are more columns, name the two source and target."
)

_Line = tuple[int, list[Any]]


def read(path: str, encoding: str | None = None, languages: Sequence[str] = ()) -> dict[str, str]:
    """`languages` are the source and the target, by which a header may name its columns."""
    with input_file.open_input(path, encoding) as file:
        rows = [(number, [base.as_text(cell).strip() for cell in cells]) for number, cells in _rows(file)]
    rows = [(number, cells) for number, cells in rows if any(cells)]
    below, columns = _header([cells for _, cells in rows[:10]], languages)
    terms: dict[str, str] = {}
    for number, cells in rows[below:]:
        pair = [cell for index in columns or range(len(cells)) for cell in cells[index : index + 1] if cell]
        if len(pair) != 2:
            raise InputError(f"{path}, line {number} has {base.listed(list(filter(None, cells)))}.\n{_SHAPE}")
        term, translation = pair
        if terms.setdefault(term, translation) != translation:
            raise InputError(
                f"{path}, line {number}: {term!r} is both {terms[term]!r} and {translation!r}.\nKeep one."
            )
    if not terms:
        raise InputError(f"{path} has no terms.\n{_SHAPE}")
    return terms


def _header(rows: list[list[str]], languages: Sequence[str]) -> tuple[int, list[int]]:
    """How many rows the header and its title take, and the two columns that it names, if it does."""
    for (count, cells), spell in itertools.product(enumerate(rows, 1), (_plainly, _without_subtags)):
        source, target = (set(filter(None, [spell(language)])) for language in languages or ("", ""))
        names = list(map(spell, cells))
        found = [
            [n for n, x in enumerate(names) if x in own] for own in (source | _SOURCES, target | _TARGETS)
        ]
        if all(len(columns) == 1 for columns in found) and found[0] != found[1]:
            return count, [columns[0] for columns in found]
    first = [_codes().get(cell.lower(), cell) for row in rows[:1] for cell in row if cell]
    return int(len(set(first)) > 1 and all(map(_CODE.fullmatch, first))), []


@functools.cache
def _codes() -> dict[str, str]:
    """Of languages, by their names. As a term, the header "English,German" would turn one into the other."""
    import babel

    return {
        name.lower(): code
        for locale in ("es", "fr", "de", "en")
        for code, name in babel.Locale(locale).languages.items()
        if len(code) == 2
    }


def _plainly(name: str) -> str:
    return _codes().get(name.lower(), base.loosely(name))


def _without_subtags(name: str) -> str:
    """de for de-DE and for deu_Latn."""
    found = language_names.BCP_47.fullmatch(name.lower())
    return language_names.usual_code(found[1]) if found and found[1] != found[0] else _plainly(name)


def _rows(file: input_file.InputFile) -> Iterator[_Line]:
    kind = tables.binary_kind(file) or tables.kind_of(file.path)
    if kind == ".xlsx":
        from t5_export.bulk.tables import workbook

        return iter(workbook.first_sheet(file))
    if kind == ".parquet":
        raise InputError(f"{file.name} is Parquet.\nSave the glossary as CSV, TSV, JSON or a workbook.")
    text = "".join(file.text().blocks())
    return _of_json(text, file.name) if kind in tables.JSON_KINDS else _delimited(text)


def _of_json(text: str, name: str) -> Iterator[_Line]:
    try:
        pairs = json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}.\nMend the file.") from error
    if not isinstance(pairs, tuple) or not all(isinstance(value, str) for _, value in pairs):
        raise InputError(f'{name} must be one object of texts.\nWrite it as {{"term": "translation"}}.')
    return enumerate([["term", "translation"], *map(list, pairs)])


def _delimited(text: str) -> Iterator[_Line]:
    """The delimiter is the one that splits the most lines. Quotes that do not pair up are text."""
    lines = re.split(r"\r\n?|\n", text)

    def cells(line: str, delimiter: str) -> list[str]:
        try:
            return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True), [])
        except csv.Error:
            return line.split(delimiter)

    readings = ([cells(line, delimiter) for line in lines] for delimiter in "\t;,|")
    best = max(readings, key=lambda rows: sum(sum(map(bool, row)) >= 2 for row in rows))
    return ((number, row) for number, row in enumerate(best, 1) if not lines[number - 1].startswith("sep="))
