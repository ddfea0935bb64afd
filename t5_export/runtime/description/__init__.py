"""What an ONNX export says about itself in runtime.json: its architecture, its policy and its weights."""

import dataclasses
import json
import os

from .. import versions
from ..api.options import Policy
from ..api.typed_json import from_json, read_json
from ..text.vocabulary import SpecialTokens
from ..versions import DESCRIPTION_FILE
from . import migration
from .architecture import Architecture
from .weights import Entry, Weights


@dataclasses.dataclass(frozen=True)
class Draft:
    """A small model that guesses tokens for the compiled back end. Its tensors lie in the same file."""

    architecture: Architecture
    index: dict[str, Entry]


@dataclasses.dataclass(frozen=True)
class AdapterTokens:
    """The part of a generation config that no request can change."""

    special: SpecialTokens
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...]


@dataclasses.dataclass(frozen=True)
class Description:
    directory: str
    architecture: Architecture
    policy: Policy
    weights: Weights
    is_portable: bool = False  # Its graphs hold standard ops only.
    # Whether two neighbouring int8 products can overflow 16 bits, in which x86 without VNNI adds them.
    may_saturate: bool = False
    attends_at_once: bool = False  # encoder.onnx holds even a long input's whole attention.
    draft: Draft | None = None
    token_rules: dict[str, AdapterTokens] = dataclasses.field(
        default_factory=dict
    )  # Of adapters that have their own.

    @classmethod
    def load(cls, directory: str | os.PathLike[str]) -> "Description":
        """Raises `versions.DamagedExport` if any of the export's files but its weights has changed."""
        directory = os.fspath(directory)
        if not os.path.exists(os.path.join(directory, versions.MANIFEST)):
            raise versions.DamagedExport(
                f"{directory} is not a whole export: {versions.MANIFEST} is missing.\n"
                "Name the numbered directory of an export, or copy it again."
            )
        hashes = versions.Contents.checked(directory).hashes
        fields = migration.current(directory, read_json(os.path.join(directory, DESCRIPTION_FILE)))
        index = {name: from_json(Entry, entry) for name, entry in fields["weights"].items()}
        return cls(
            directory,
            from_json(Architecture, fields["architecture"]),
            Policy.from_json(fields["policy"]),
            Weights(directory, index, hashes),
            fields["is_portable"],
            fields["may_saturate"],
            fields.get("attends_at_once", fields["is_portable"]),
            draft=from_json(Draft, fields["draft"]) if fields.get("draft") else None,
            token_rules={
                name: from_json(AdapterTokens, x) for name, x in fields.get("token_rules", {}).items()
            },
        )

    def save(self) -> None:
        fields = {
            "format_version": versions.FORMAT_VERSION,
            "architecture": dataclasses.asdict(self.architecture),
            "policy": dataclasses.asdict(self.policy),
            "is_portable": self.is_portable,
            "attends_at_once": self.attends_at_once,
            "may_saturate": self.may_saturate,
            "weights": {name: dataclasses.asdict(entry) for name, entry in self.weights.index.items()},
            "draft": self.draft and dataclasses.asdict(self.draft),
            "token_rules": {name: dataclasses.asdict(x) for name, x in self.token_rules.items()},
        }
        with open(os.path.join(self.directory, DESCRIPTION_FILE), "w", encoding="utf-8") as text:
            json.dump(fields, text, indent=1)
