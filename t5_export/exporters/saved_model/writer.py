"""What every writer of a SavedModel does once its graph is written."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import ClassVar

from t5_export.exporters.base import Writer, Written
from t5_export.models.base import SourceModel
from t5_export.models.text import TextModel
from t5_export.runtime.api.option_strings import join_options
from t5_export.runtime.api.signatures import Signature, TensorSpec


@dataclasses.dataclass(frozen=True)
class SavedModelWriter(Writer):
    loader: ClassVar[str] = "t5_export.tf_files.model"

    model: SourceModel

    @abc.abstractmethod
    def write_graph(self, directory: str) -> tuple[str, ...]:
        """Writes the graph and its variables. Returns notes for the user."""

    def write(self, directory: str) -> Written:
        notes = self.write_graph(directory)
        from t5_export.tf_files import platform_rules, saved_model_files, warm_up

        described = saved_model_files.describe(directory)
        warnings = platform_rules.check_export(described)
        [graph] = described.meta_graphs
        signatures = dict(sorted(graph.signatures.items(), key=lambda item: item[0] != "serving_default"))
        warm_up.write_requests(directory, _sound_requests(self.model, signatures))
        return Written(signatures, (*notes, *warnings))


def _sound_requests(
    model: SourceModel, signatures: Mapping[str, Signature]
) -> dict[str, dict[str, list[str]]]:
    """A request for each signature that takes lines of text, and needs no language that it cannot be told."""
    text, languages = model.policy.example() if isinstance(model, TextModel) else ("Hello", {})
    if isinstance(model, TextModel) and model.vocabulary.masks_unknown:
        text = ""
    texts = {"inputs": text, "choices": " ", "options": join_options(languages)}
    return {
        name: {key: [texts.get(key, "")] for key in signature.inputs}
        for name, signature in signatures.items()
        if set(signature.inputs.values()) == {TensorSpec("string", (None,))}
        and ("options" in signature.inputs or not languages)
    }
