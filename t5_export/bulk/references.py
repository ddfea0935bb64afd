"""The right answers that `evaluate` compares with: pairs them with the inputs, and looks them over."""

import collections
import enum
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from t5_export.bulk import tables
from t5_export.bulk.input_file import InputFile
from t5_export.bulk.inputs import Inputs, is_blank
from t5_export.bulk.tables import base
from t5_export.bulk.tables.base import Record
from t5_export.bulk.tables.plain import Plain
from t5_export.errors import InputError
from t5_export.runtime.api.calls import Call, Kind, Row
from t5_export.runtime.api.model import Model
from t5_export.system.tally import Tally

MAX_CLASSES = 1000

_LABEL = re.compile(r"\S{1,64}( \S{1,32}){0,4}")
_CHINESE = re.compile(r"[\u3400-\u9fff]")
_OTHER_UNSPACED = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff]")


class Script(enum.Enum):
    LATIN = enum.auto()
    CHINESE = enum.auto()
    UNSPACED = enum.auto()  # Japanese, Thai and others that put no spaces between words.
    OTHER = enum.auto()


def composed(text: str) -> str:
    """An accent as a character of its own, as macOS stores it, must match the same accented letter."""
    return unicodedata.normalize("NFC", text)


class Examples:
    """The input's records with their references, as often as they are asked for."""

    def __init__(
        self, inputs: Inputs, columns: int, files: Sequence[InputFile], labels: Sequence[str]
    ) -> None:
        self._inputs, self._files, self._count = inputs, files, columns or len(files)
        self._labels = labels = [composed(label.strip()) for label in labels]
        loose = collections.Counter(map(base.loosely, labels))
        self._label_of = {base.loosely(x): x for x in labels if loose[base.loosely(x)] == 1}
        if files:
            self._check_lengths()

    def records(self, tally: Tally) -> Iterator[Record]:
        lines = [itertools.chain(file.text().lines(), itertools.repeat("")) for file in self._files]
        for record in self._inputs.records(tally):
            if record.cells:
                record.cells = [*record.cells, *map(next, lines)]
            yield record

    def references(self, record: Record) -> Sequence[str]:
        """Nothing for a record that is blank altogether."""
        texts = ["" if is_blank(text) else composed(text.strip()) for text in record.cells[-self._count :]]
        if not (any(texts) or record.texts or record.fault):
            return ()
        return [text and self._as_label(text, record.number) for text in texts] if self._labels else texts

    def _as_label(self, text: str, number: int) -> str:
        if label := text if text in self._labels else self._label_of.get(base.loosely(text)):
            return label
        raise InputError(
            f"the reference of {self._inputs.table.unit} {number} is {text[:40]!r}, which no answer can "
            f"match: the choices are {base.listed(self._labels)}.\n"
            "Spell it as one of them, or add it with --choice."
        )

    def _check_lengths(self) -> None:
        """Blank lines at the end of a file do not count."""
        rows = (record for record in self._inputs.records(Tally()) if record.cells)
        is_plain = isinstance(self._inputs.table, Plain)
        count, most = _filled_and_all(bool(x.texts or x.fault or not is_plain) for x in rows)
        for file in self._files:
            if tables.binary_kind(file) or tables.kind_of(file.path) in (".csv", ".json"):
                raise InputError(
                    f"{file.name} looks like a table.\nGive references as a .txt file with one on each line, "
                    "or as a --reference_column of the input."
                )
            filled, lines = _filled_and_all(not is_blank(line) for line in file.text().lines())
            if count and (filled > most or lines < count):
                raise InputError(
                    f"there are {count:,} inputs, and {file.name} has {filled:,} lines.\n"
                    "Give one reference for each input, in the same order."
                )


def _filled_and_all(are_filled: Iterable[bool]) -> tuple[int, int]:
    """The number of the last that is filled, and of the last of all."""
    last = number = 0
    for number, is_filled in enumerate(are_filled, 1):
        last = number if is_filled else last
    return last, number


class Survey:
    """What kind of references they are."""

    def __init__(self, rows: Iterable[Sequence[str]], labels: Sequence[str] = ()) -> None:
        self.rows = self.filled_rows = 0
        self.characters: collections.Counter[str] = collections.Counter()
        distinct = {composed(label.strip()) for label in labels}
        for references in filter(None, rows):
            self.rows, self.filled_rows = self.rows + 1, self.filled_rows + any(references)
            self.characters.update("".join(references))
            if len(distinct) <= MAX_CLASSES:
                distinct.update(filter(None, references))
        self.classes = sorted(distinct) if len(distinct) <= MAX_CLASSES else None
        self.script = self._script()
        self.are_labels = bool(labels) or self._look_like_labels()

    def scores(self, references: Sequence[str]) -> bool:
        """An empty text is a reference, as it is to sacrebleu. An empty label is none."""
        return any(references) if self.are_labels else bool(references)

    @property
    def scored_rows(self) -> int:
        return self.filled_rows if self.are_labels else self.rows

    def _script(self) -> Script:
        letters = {letter: count for letter, count in self.characters.items() if letter.isalpha()}
        total = sum(letters.values())
        chinese, other = (
            sum(n for x, n in letters.items() if y.match(x)) for y in (_CHINESE, _OTHER_UNSPACED)
        )
        if 2 * (chinese + other) > total:
            return Script.CHINESE if chinese > 9 * other else Script.UNSPACED
        return Script.OTHER if 2 * sum(n for x, n in letters.items() if x.isascii()) < total else Script.LATIN

    def _look_like_labels(self) -> bool:
        """Short texts that come again and again, or lone words, of which BLEU can say nothing."""
        if not self.classes or not all(map(_LABEL.fullmatch, self.classes)):
            return False
        is_spaced = self.script in (Script.LATIN, Script.OTHER)
        are_words = is_spaced and not any(" " in name for name in self.classes)
        return are_words or 2 * len(self.classes) <= self.filled_rows


def unwritable(model: Model, characters: Iterable[str], rows_per_call: int) -> set[str]:
    """Those that do not come back from the tokenizer. An export without `score` cannot be asked."""
    signature, lost = model.signatures.get("score"), set()
    if not signature or signature.kind is not Kind.SCORE or "targets" not in signature.outputs:
        return set()
    wanted = sorted(character for character in characters if not is_blank(character))
    options = model.options(model.policy.example()[1], Kind.SCORE)
    for start in range(0, len(wanted), rows_per_call):
        rows = [Row("a", options, [character]) for character in wanted[start : start + rows_per_call]]
        results = model.submit(Call(Kind.TOKENIZE, rows, echoes=True, row_errors=True)).result()
        pairs = zip(wanted[start:], results, strict=False)
        lost |= {character for character, x in pairs if not x.error and character not in x.text}
    return lost
