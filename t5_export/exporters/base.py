"""What the pipeline asks of an exporter."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import ClassVar

from t5_export.artifacts.publishing import Destination
from t5_export.models.base import SourceModel
from t5_export.runtime.api.signatures import Signature


@dataclasses.dataclass(frozen=True)
class Written:
    signatures: Mapping[str, Signature]
    notes: tuple[str, ...] = ()  # For the user.


@dataclasses.dataclass(frozen=True)
class Writer(abc.ABC):
    """One way to write a model. It is pickled and runs in a worker process."""

    engine: ClassVar[str]  # One of `manifest.Engine`.
    # The module that loads the artifact. The worker that will verify it imports this meanwhile.
    loader: ClassVar[str] = "t5_export.runtime.model"
    # Whether that worker may also write it, which spares importing the same library twice.
    leaves_no_state: ClassVar[bool] = False

    @abc.abstractmethod
    def write(self, directory: str) -> Written:
        """Fills an empty local directory with everything but the manifest."""

    @abc.abstractmethod
    def needs(self) -> tuple[int, int]:
        """The bytes of disk and of memory that writing the artifact and loading it will take."""


@dataclasses.dataclass(frozen=True)
class Plan:
    writers: tuple[Writer, ...]  # The first whose artifact passes verification is published.
    notes: tuple[str, ...] = ()
    is_quantized: bool = False  # Then it faces the quality gate, not the float tolerances.


@dataclasses.dataclass(frozen=True)
class Exporter(abc.ABC):
    """A target's settings. Gin binds the fields."""

    family: ClassVar[str] = "t5"
    target: ClassVar[str]
    engines: ClassVar[tuple[str, ...]] = ("auto", "native")  # The values of --engine that select it.

    @abc.abstractmethod
    def plan(self, model: SourceModel) -> Plan:
        """Raises InputError where the model and the settings do not go together."""

    def destination(self, export_dir: str) -> Destination:
        return Destination(export_dir)
