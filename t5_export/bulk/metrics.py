"""Scores outputs against references, from 0 to 100, and tells how sure a difference between two is.

Every score follows from sums over the rows, so no row is kept.
"""

import abc
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from t5_export.bulk.references import MAX_CLASSES, Script, Survey
from t5_export.errors import InputError
from t5_export.system import packages

References = Sequence[Sequence[str]]  # For each row, one or more. Some of a row's may be empty.

RESAMPLES = 1000
GROUPS = 4096  # Past this many rows, the bootstrap draws groups of rows.
_SEED = 12345
_ROUGES = ("rouge1", "rouge2", "rougeL")
_NAMES = {
    **{name.lower(): (name,) for name in ("bleu", "chrf", "accuracy", "f1", *_ROUGES)},
    "rouge": _ROUGES,
}


class Metric(abc.ABC):
    signature: str  # What someone else needs to get the same figure.

    @abc.abstractmethod
    def statistics(self, outputs: Sequence[str], references: References) -> np.ndarray:
        """[rows, any]: their sum over any rows gives the score of those rows."""

    def score(self, total: np.ndarray) -> float:
        """By default a mean, of statistics that are a value and a 1."""
        return float(100 * total[0] / total[1])


class Measurement:
    """One metric of one export."""

    def __init__(self, metric: Metric) -> None:
        self.metric, self.rows = metric, 0
        self._sums = np.zeros((GROUPS, 0))
        self._subset_sums: Any = 0

    def add(self, outputs: Sequence[str], references: References, subsets: np.ndarray | None = None) -> None:
        """`subsets` is [subsets, rows]: whether a row is in each of those that are also scored apart."""
        statistics = self.metric.statistics(outputs, references)
        if subsets is not None:
            self._subset_sums += subsets @ statistics
        if not self.rows:
            self._sums = np.zeros((GROUPS, statistics.shape[1]))
        np.add.at(self._sums, np.arange(self.rows, self.rows + len(outputs)) % GROUPS, statistics)
        self.rows += len(outputs)

    @property
    def groups(self) -> np.ndarray:
        return self._sums[: self.rows]

    def score_of(self, subset: int) -> float:
        return self.metric.score(self._subset_sums[subset])

    @property
    def score(self) -> float:
        return self.metric.score(self.groups.sum(axis=0))


def interval_of_difference(first: Measurement, other: Measurement) -> tuple[float, float]:
    """95%, by the paired bootstrap: both are scored on the same resampled rows."""
    count, random = len(first.groups), np.random.default_rng(_SEED)
    differences = []
    for _ in range(RESAMPLES):
        times_drawn = np.bincount(random.integers(count, size=count), minlength=count).astype(float)
        before, after = (side.metric.score(times_drawn @ side.groups) for side in (first, other))
        differences.append(after - before)
    low, high = np.percentile(differences, [2.5, 97.5])
    return float(low), float(high)


def spelled(names: Sequence[str]) -> list[str]:
    if unknown := [name for name in names if name.lower() not in _NAMES]:
        raise InputError(f"{unknown[0]!r} is not a metric.\nThey are bleu, chrf, rouge, accuracy and f1.")
    return list(dict.fromkeys(own for name in names for own in _NAMES[name.lower()]))


def named(name: str, survey: Survey) -> Metric:
    if name in _ROUGES:
        return _Rouge(name, survey.script)
    if name == "bleu":
        # Split only at spaces, such references would score every export near 0, and so pass any gate.
        tokenizers = {Script.CHINESE: "zh", Script.UNSPACED: "char"}
        return _FromSacrebleu("BLEU", tokenize=tokenizers.get(survey.script))
    if name == "chrf":
        return _FromSacrebleu("CHRF")
    return _Accuracy() if name == "accuracy" else F1(survey.classes)


class _FromSacrebleu(Metric):
    """sacrebleu's paired test resamples through the same two private methods, but gives only a p-value."""

    def __init__(self, class_name: str, **settings: Any) -> None:
        self._metric = getattr(packages.import_extra("sacrebleu", "evaluate", class_name), class_name)(
            **settings
        )

    def statistics(self, outputs: Sequence[str], references: References) -> np.ndarray:
        found = self._metric._extract_corpus_statistics(outputs, list(zip(*references, strict=True)))
        self.signature = str(self._metric.get_signature())
        return np.array(found, float)

    def score(self, total: np.ndarray) -> float:
        return self._metric._compute_score_from_stats(total.tolist()).score


class _Words:
    """For rouge-score, whose own tokenizer sees only a to z and digits."""

    def __init__(self, script: Script) -> None:
        self._pattern = re.compile(r"[^\s!-/:-@\[-`{-~]+" if script is Script.OTHER else r"[a-z0-9]+|\w")

    def tokenize(self, text: str) -> list[str]:
        return self._pattern.findall(text.casefold())


class _Rouge(Metric):
    def __init__(self, kind: str, script: Script) -> None:
        scorer = packages.import_extra("rouge_score.rouge_scorer", "evaluate", "ROUGE").RougeScorer
        words = None if script is Script.LATIN else _Words(script)
        self._kind, self._scorer = kind, scorer([kind], use_stemmer=True, tokenizer=words)
        units = {Script.LATIN: "stemmed", Script.OTHER: "words of any script"}.get(script, "characters")
        self.signature = f"rouge-score, {units}, mean F1"

    def statistics(self, outputs: Sequence[str], references: References) -> np.ndarray:
        pairs = zip(references, outputs, strict=True)
        return np.array([(self._scorer.score_multi(*pair)[self._kind].fmeasure, 1) for pair in pairs], float)


def _filled(references: Sequence[str]) -> Sequence[str]:
    """Beside others, an empty reference is only a gap in its column."""
    return list(filter(None, references)) or references


class _Accuracy(Metric):
    signature = "exact match, but for white space at the ends"

    def statistics(self, outputs: Sequence[str], references: References) -> np.ndarray:
        pairs = zip(outputs, references, strict=True)
        return np.array([(output.strip() in _filled(own), 1) for output, own in pairs], float)


@dataclasses.dataclass(frozen=True)
class ClassScore:
    precision: float
    recall: float
    f1: float
    support: int  # How many rows have it as their reference.


class F1(Metric):
    signature = "mean of the classes' F1 (macro)"

    def __init__(self, classes: Sequence[str] | None) -> None:
        if classes is None:
            raise InputError(
                f"f1 is for labels, and there are over {MAX_CLASSES:,} different references.\n"
                "Choose another --metric."
            )
        self._index = {name: index for index, name in enumerate(classes)}

    def statistics(self, outputs: Sequence[str], references: References) -> np.ndarray:
        """For each class: whether it was rightly given, whether it was given, and whether it was due."""
        counts = np.zeros((len(outputs), 3, len(self._index)))
        for row, output, own in zip(counts, map(str.strip, outputs), references, strict=True):
            due = output if output in _filled(own) else _filled(own)[0]
            if due:
                row[2, self._index[due]] = 1
            if output in self._index:
                row[:2, self._index[output]] = output == due, 1
        return counts.reshape(len(outputs), -1)

    def score(self, total: np.ndarray) -> float:
        right, given, due = total.reshape(3, -1)
        occurs = given + due > 0
        return float(np.sum(200 * right[occurs] / (given + due)[occurs]) / max(occurs.sum(), 1))

    def by_class(self, total: np.ndarray) -> dict[str, ClassScore]:
        return {
            name: ClassScore(
                100 * right / (given or 1), 100 * right / (due or 1), 200 * right / (given + due), int(due)
            )
            for name, (right, given, due) in zip(self._index, total.reshape(3, -1).T.tolist(), strict=True)
            if given + due
        }
