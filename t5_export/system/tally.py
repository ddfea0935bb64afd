"""Counts what a user should know about a long input, in flat memory."""

import collections

from t5_export.system import streams

_EXAMPLES = 5


class Tally:
    """Each finding is a sentence that has {count} and {where} in it."""

    def __init__(self) -> None:
        self.unit = "line"
        self.counts: collections.Counter[str] = collections.Counter()
        self._examples: dict[str, list[int]] = collections.defaultdict(list)

    def add(self, finding: str, number: int) -> None:
        self.counts[finding] += 1
        if len(self._examples[finding]) < _EXAMPLES:
            self._examples[finding].append(number)

    def report(self, about: str = "") -> None:
        for finding, count in list(self.counts.items()):
            examples = self._examples[finding]
            listed = ", ".join(map(str, examples)) + (", ..." if count > len(examples) else "")
            where = f"{self.unit}s {listed}" if count > 1 else f"{self.unit} {listed}"
            warn(about + finding.format(count=f"{count:,}", where=where))


def warn(message: str) -> None:
    streams.warn(f"warning: {message}")
