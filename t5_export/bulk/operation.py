"""What is done with each record, whichever command asks and wherever the model runs."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from t5_export.bulk.records import Record
from t5_export.bulk.runners import Runner
from t5_export.runtime.service import Usage


@dataclasses.dataclass(slots=True)
class Outcome:
    """Of one record. A blank record's has neither outputs nor an error."""

    outputs: dict[str, Any] | None = None
    error: str = ""
    usage: Usage | None = None

    @property
    def best(self) -> Any:
        """The best text, or else the score, or else all outputs."""
        if self.outputs is None:
            return None
        plain = self.outputs.get("outputs", self.outputs.get("scores", self.outputs))
        return plain[0] if isinstance(plain, list) else plain


class Operation(abc.ABC):
    second_input: str | None = None  # What each record must bring beside its text.
    prefix = ""  # Goes before each record's text.
    labels: Sequence[str] = ()  # The choices, where all records have the same.
    output_names: Sequence[str] = ("outputs",)
    wants_details = False  # Every output is written, and not only the best.
    can_cut = True
    cuts = False  # Whether it was asked to read only the start of a long input.
    needs_trial: bool  # Whether a setting could make every record fail.
    rows_per_batch: int
    options: Mapping[str, Any]
    identity: Any  # All that decides its answers, in JSON's types.

    @property
    def gives_text(self) -> bool:
        return "outputs" in self.output_names

    @abc.abstractmethod
    def start(self, runner: Runner, records: Sequence[Record]) -> Future[Any]: ...

    @abc.abstractmethod
    def outcomes(self, result: Any) -> list[Outcome]:
        """One for each record that was started. It runs on the main thread, and not on the model's."""
