"""Asks seqio's registry of tasks for a vocabulary."""

import dataclasses
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any

from t5_export.errors import InputError
from t5_export.mesh_tf import patches


@dataclasses.dataclass(frozen=True)
class VocabularySpec:
    """One of: bytes, the path of a SentencePiece file, or such a file's content."""

    is_bytes: bool = False
    path: str | None = None
    content: bytes | None = dataclasses.field(default=None, repr=False)
    extra_ids: int | None = None
    is_from_task: bool = False  # Then the user's own code named it, not a stranger's config.
    notes: tuple[str, ...] = dataclasses.field(default=(), compare=False)


def import_modules(modules: Sequence[str]) -> None:
    """Imports the user's own modules, which import t5 and so need the patches."""
    patches.apply()
    sys.path.append(os.getcwd())
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise InputError(
                f"--module_import={module} failed: {type(error).__name__}: {error}\n"
                "Give the name of a module in the current directory or on PYTHONPATH, without .py."
            ) from error


def vocabulary_after_imports(modules: Sequence[str], task: str) -> VocabularySpec | None:
    """For a worker process."""
    import_modules(modules)
    return vocabulary_of(task)


def task_names() -> list[str]:
    import seqio

    return sorted(seqio.TaskRegistry.names())


def vocabulary_of(task: str) -> VocabularySpec | None:
    """None if no such task or mixture is registered."""
    import seqio

    if task not in seqio.TaskRegistry.names() and task not in seqio.MixtureRegistry.names():
        return None
    features = seqio.get_mixture_or_task(task).output_features
    sides = [features[side] for side in ("inputs", "targets") if side in features] or features.values()
    specs = {describe(feature.vocabulary) for feature in sides}
    if len(specs) != 1:
        raise InputError(
            f"the task {task!r} has different vocabularies for inputs and targets, and an export takes one.\n"
            "If they are the same after all, pass the file as --vocabulary."
        )
    return dataclasses.replace(
        specs.pop(), is_from_task=True, notes=(f"The vocabulary is that of the task {task!r}.",)
    )


def describe(vocabulary: Any) -> VocabularySpec:
    """Leaves the file unopened where it can: T5's own tasks name one in a bucket."""
    import seqio

    if isinstance(vocabulary, seqio.ByteVocabulary):
        return VocabularySpec(is_bytes=True, extra_ids=vocabulary.extra_ids)
    if not isinstance(vocabulary, seqio.SentencePieceVocabulary):
        raise InputError(
            f"the model's vocabulary is a {type(vocabulary).__name__}.\n"
            "An export takes a SentencePieceVocabulary or a ByteVocabulary."
        )
    is_usual = vocabulary._reverse_extra_ids and not vocabulary._normalizer_spec_overrides
    if is_usual and vocabulary._model is None:
        return VocabularySpec(
            path=os.fspath(vocabulary.sentencepiece_model_file), extra_ids=vocabulary.extra_ids
        )
    return VocabularySpec(content=vocabulary.sp_model, extra_ids=0)
