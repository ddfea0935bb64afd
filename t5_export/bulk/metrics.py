"""Scores outputs against references, from 0 to 100, and tells how sure a difference between two is."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from t5_export.bulk import extras
from t5_export.errors import InputError

References = Sequence[Sequence[str]]  # For each row, one or more.

RESAMPLES = 1000
_SEED = 12345
_ROUGES = ("rouge1", "rouge2", "rougeL")


@dataclasses.dataclass(frozen=True)
class Measurement:
    score: float
    statistics: np.ndarray  # [rows, any]: their sum over any rows gives the score of those rows.
    score_of_sum: Callable[[np.ndarray], float]
    signature: str  # What someone else needs to get the same figure.


Metric = Callable[[Sequence[str], References], Measurement]


def named(names: Sequence[str]) -> dict[str, Metric]:
    """Imports what they need now, and not after the model has run."""
    makers: dict[str, Callable[[], dict[str, Metric]]] = {
        "bleu": lambda: {"bleu": _from_sacrebleu("BLEU")},
        "chrf": lambda: {"chrf": _from_sacrebleu("CHRF")},
        "rouge": lambda: {kind: _rouge(kind) for kind in _ROUGES},
        **{kind.lower(): (lambda kind=kind: {kind: _rouge(kind)}) for kind in _ROUGES},  # type: ignore[misc]
        "accuracy": lambda: {"accuracy": _accuracy},
    }
    chosen: dict[str, Metric] = {}
    for name in names:
        if name.lower() not in makers:
            raise InputError(f"{name!r} is not a metric.\nThe metrics are bleu, chrf, rouge and accuracy.")
        chosen |= makers[name.lower()]()
    return chosen


def _from_sacrebleu(class_name: str) -> Metric:
    kind = getattr(extras.require("sacrebleu", "evaluate", class_name), class_name)

    def measure(outputs: Sequence[str], references: References) -> Measurement:
        metric, streams = kind(), list(zip(*references, strict=True))
        score = metric.corpus_score(outputs, streams).score
        # sacrebleu's paired test resamples through these two methods too, but gives only a p-value.
        statistics = np.array(metric._extract_corpus_statistics(outputs, streams), float)
        return Measurement(
            score,
            statistics,
            lambda total: metric._compute_score_from_stats(total.tolist()).score,
            str(metric.get_signature()),
        )

    return measure


def _rouge(kind: str) -> Metric:
    scorer = extras.require("rouge_score.rouge_scorer", "evaluate", "ROUGE").RougeScorer(
        [kind], use_stemmer=True
    )

    def measure(outputs: Sequence[str], references: References) -> Measurement:
        pairs = zip(references, outputs, strict=True)
        return _mean(
            [scorer.score_multi(*pair)[kind].fmeasure for pair in pairs], "rouge-score, stemmed, mean F1"
        )

    return measure


def _accuracy(outputs: Sequence[str], references: References) -> Measurement:
    pairs = zip(outputs, references, strict=True)
    hits = [output.strip() in map(str.strip, its_references) for output, its_references in pairs]
    return _mean(hits, "exact match, but for white space at the ends")


def _mean(values: Sequence[Any], signature: str) -> Measurement:
    statistics = np.stack([np.array(values, float), np.ones(len(values))], axis=1)

    def percent(total: np.ndarray) -> float:
        return float(100 * total[0] / total[1])

    return Measurement(percent(statistics.sum(axis=0)), statistics, percent, signature)


def interval_of_difference(first: Measurement, other: Measurement) -> tuple[float, float]:
    """95%, by the paired bootstrap: both are scored on the same resampled rows."""
    rows, random = len(first.statistics), np.random.default_rng(_SEED)
    differences = []
    for _ in range(RESAMPLES):
        times_drawn = np.bincount(random.integers(rows, size=rows), minlength=rows)
        before, after = (side.score_of_sum(times_drawn @ side.statistics) for side in (first, other))
        differences.append(after - before)
    low, high = np.percentile(differences, [2.5, 97.5])
    return float(low), float(high)
