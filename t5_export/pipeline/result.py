"""What an export returns, and how it reads in a terminal and in a notebook."""

import dataclasses
import html
import os
import shlex
from collections.abc import Mapping
from typing import Any

from t5_export.artifacts import changes, manifest
from t5_export.runtime.api.languages import Languages
from t5_export.runtime.api.typed_json import from_json
from t5_export.system import files
from t5_export.verification.report import Report


@dataclasses.dataclass(frozen=True, repr=False)
class ExportResult:
    path: str
    report: Report
    target: str
    engine: str
    size: int  # Bytes.
    signatures: Mapping[str, str]
    notes: tuple[str, ...]
    reused: bool
    source: str  # The checkpoint, with its step if it has one.
    changes: tuple[str, ...] = ()  # Since the version before, as lines.
    needed_flags: tuple[str, ...] = ()  # Without which `predict` could answer no row.

    @classmethod
    def of(cls, version: str, path: str, reused: bool = False) -> "ExportResult":
        record = manifest.read(version)
        assert record is not None
        location, step = record["source"]["location"], record["source"]["step"]
        # A Triton server is given the whole repository, whose path does not tell which version is new.
        where = () if path == version else (f"This is version {os.path.basename(version)}, in {version}.",)
        return cls(
            path=path,
            report=Report.from_json(record["verification"]),
            target=record["target"],
            engine=record["engine"],
            size=files.tree_size(version),
            signatures=record["signatures"],
            notes=(*record["notes"], *where),
            reused=reused,
            source=location if step is None else f"{location}, step {step}",
            changes=() if reused else changes.since_previous(version),
            needed_flags=_language_flags(record.get("decoding") or {}),
        )

    def __repr__(self) -> str:
        arguments = shlex.join([self.path, *self.needed_flags])
        return "\n".join(
            [
                f"{'Reused' if self.reused else 'Published'} {self.path} "
                f"({self.target}, {self.engine} engine, {files.format_size(self.size)})",
                f"From {self.source}",
                "Signatures:",
                *(f"  {name}: {signature}" for name, signature in self.signatures.items()),
                str(self.report),
                *self.changes,
                *(f"Note: {note}" for note in self.notes),
                f"Try it: echo 'Your text' | python -m t5_export.main predict {arguments}",
            ]
        )

    def _repr_html_(self) -> str:
        headline, _, details = repr(self).partition("\n")
        return f"<p><b>{html.escape(headline)}</b></p><pre>{html.escape(details)}</pre>"


def _language_flags(decoding: Mapping[str, Any]) -> tuple[str, ...]:
    """An example for each language that a translator must be told, and has no default for."""
    languages = from_json(Languages, decoding.get("languages", {}))
    if not languages.is_required:
        return ()
    example = zip(("source_language", "target_language"), languages.examples()[0], strict=True)
    return tuple(f"--{name}={code}" for name, code in example if code and not decoding["defaults"][name])
