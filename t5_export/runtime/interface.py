"""What every loaded export offers, whichever runtime is underneath."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .instance_key import with_key
from .options import MAX_ROWS, NO_SCORE, OptionError, format_options

Arrays = dict[str, np.ndarray]
Text = str | bytes

_WARM_UP_TEXTS = {"options": "", "targets": "Guten Morgen."}


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    dtype: str  # NumPy's name, or "string".
    shape: tuple[int | None, ...] | None  # None for an unknown dimension, or an unknown rank.


@dataclasses.dataclass(frozen=True)
class Signature:
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]

    def __str__(self) -> str:
        return f"{', '.join(self.inputs)} -> {', '.join(self.outputs)}"

    def warm_up_request(self) -> dict[str, list[str]] | None:
        """A sound request of one row, if every input is a column of text."""
        if any(spec.dtype != "string" or len(spec.shape or ()) != 1 for spec in self.inputs.values()):
            return None
        return {name: [_WARM_UP_TEXTS.get(name, "Good morning.")] for name in self.inputs}


class LoadedExport(abc.ABC):
    """An export, ready to answer. Safe to use from several threads."""

    signatures: Mapping[str, Signature]

    @abc.abstractmethod
    def _run(self, signature: str, inputs: Mapping[str, Any]) -> Arrays: ...

    def run(self, signature: str, inputs: Mapping[str, Any]) -> Arrays:
        """Calls one signature as a server would. Strings come back as object arrays of bytes.

        Raises ValueError, with the cause, for a request that is at fault.
        """
        if signature not in self.signatures:
            raise OptionError(
                f"this export has no signature {signature!r}, only {', '.join(self.signatures)}"
            )
        expected = self.signatures[signature].inputs
        if set(inputs) != set(expected):
            raise OptionError(f"{signature} takes the inputs {sorted(expected)}, not {sorted(inputs)}")
        return self._run(signature, inputs)

    def warm_up(self) -> None:
        """Pays the first request's extra cost now."""
        default = self.signatures.get("serving_default")
        if default and (request := default.warm_up_request()):
            self.run("serving_default", request)

    def predict(self, texts: Sequence[Text], **options: Any) -> list[str]:
        """The best output for each text. `options` are decoding options, such as `beam_size=4`."""
        if options:
            return [row["outputs"][0] for row in self.generate(texts, **options)]
        if "outputs" not in self.signatures["serving_default"].outputs:
            raise OptionError("this export does not generate text: call embed()")
        return [row["outputs"] for row in self._rows("serving_default", inputs=texts)]

    def generate(self, texts: Sequence[Text], **options: Any) -> list[dict[str, Any]]:
        """For each text: its `outputs` and `scores`, best first, and its token counts."""
        rows = self._rows("generate", inputs=texts, options=[format_options(options)] * len(texts))
        return [without_padding(row) for row in rows]

    def score(self, texts: Sequence[Text], targets: Sequence[Text]) -> list[float]:
        """The log-likelihood of each target, given its text."""
        if len(texts) != len(targets):
            raise OptionError(f"there are {len(texts)} texts and {len(targets)} targets: pass one of each")
        return [row["scores"] for row in self._rows("score", inputs=texts, targets=targets)]

    def embed(self, texts: Sequence[Text]) -> np.ndarray:
        """One vector for each text."""
        parts = self._in_parts("embed", {"inputs": texts})
        return np.concatenate([part["embeddings"] for part in parts])

    def _in_parts(self, signature: str, columns: Mapping[str, Sequence[Text]]) -> list[Arrays]:
        if any(isinstance(column, str | bytes) for column in columns.values()):
            raise OptionError("pass a list of texts, not one string")
        count = len(columns["inputs"])
        if signature in self.signatures:
            columns = with_key(columns, self.signatures[signature].inputs)
        return [
            self.run(signature, {name: column[start : start + MAX_ROWS] for name, column in columns.items()})
            for start in range(0, max(count, 1), MAX_ROWS)
        ]

    def _rows(self, signature: str, **columns: Sequence[Text]) -> list[dict[str, Any]]:
        return [row for part in self._in_parts(signature, columns) for row in to_rows(part)]


def to_rows(outputs: Arrays) -> list[dict[str, Any]]:
    """Turns a signature's columns into one dictionary of plain Python values for each row."""

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return [plain(item) for item in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    columns = [plain(column.tolist()) for column in outputs.values()]
    return [dict(zip(outputs, values, strict=True)) for values in zip(*columns, strict=True)]


def without_padding(row: dict[str, Any]) -> dict[str, Any]:
    """One row of any signature, less what it was padded with to match its longer neighbours."""
    lengths = {}
    if "output_tokens" in row:
        found = sum(score > NO_SCORE / 2 for score in row["scores"])
        lengths = dict.fromkeys(("outputs", "scores"), max(found, 1))
    if "target_ids" in row:
        lengths = dict.fromkeys(("target_ids", "token_log_probs", "top_ids"), _unpadded(row["target_ids"]))
        lengths["input_ids"] = _unpadded(row["input_ids"])
    if "sequence_len" in row:
        lengths = {name: row["sequence_len"] for name, value in row.items() if np.ndim(value) == 2}
    return {name: value[: lengths[name]] if name in lengths else value for name, value in row.items()}


def _unpadded(ids: Sequence[int]) -> int:
    return len(np.trim_zeros(np.asarray(ids), "b"))
